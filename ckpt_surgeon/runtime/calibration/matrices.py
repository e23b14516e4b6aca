"""Which parameters of transformers' model hold the weights that are to be rounded. Only headers are looked at."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.core.module import Module, fused_groups, fused_matrices
from ckpt_surgeon.runtime.experts import as_stack, is_experts
from ckpt_surgeon.runtime.placement import Piece
from ckpt_surgeon.runtime.weights import Weights


class Member(NamedTuple):
    """A module that waits for calibration, and where the model holds its weight."""

    module: Module
    owner: Any  # a linear layer, or a layer's experts
    parameter: str  # the owner's attribute
    piece: Piece

    @property
    def weight(self) -> torch.Tensor:
        """A view of the model's own memory, while the layer is filled."""
        return self.piece.region(getattr(self.owner, self.parameter).data)


# Modules that an engine joins into one matrix. They have one input, one scheme and one global scale.
Matrix = Sequence[Member]


class Experts(NamedTuple):
    """A layer's routed experts, which transformers holds in two stacks. Each list is by expert."""

    owner: Any
    first: list[Matrix]  # gate with up
    down: list[Matrix]

    @property
    def stacks(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the first and the down projections, as [expert, outputs, inputs]."""
        return as_stack(self.owner, self.first[0][0].parameter), as_stack(self.owner, self.down[0][0].parameter)


class Matrices(NamedTuple):
    linear: list[Matrix]
    experts: list[Experts]

    @property
    def members(self) -> list[Member]:
        of_experts = [
            matrix for each in self.experts for pair in zip(each.first, each.down, strict=True) for matrix in pair
        ]
        return [member for matrix in (*self.linear, *of_experts) for member in matrix]


def find_matrices(weights: Weights, names: Sequence[str], waiting: Mapping[str, Module]) -> Matrices:
    """Those among these parameters. A fused group is left out whole if the inputs of any member cannot be seen."""
    members = {member.module.name: member for member in _members(weights, names, waiting)}
    groups = {member.module.group for member in members.values()}
    found = Matrices([], [])
    for group in fused_groups(module for module in waiting.values() if module.group in groups):
        if not all(module.name in members for module in group):
            continue
        matrices: list[Matrix] = [[members[module.name] for module in matrix] for matrix in fused_matrices(group)]
        owner = matrices[0][0].owner
        if isinstance(owner, torch.nn.Linear):
            found.linear.extend(matrices)
            continue
        matrices.sort(key=lambda matrix: matrix[0].piece.expert or 0)
        first = [matrix for matrix in matrices if not matrix[0].module.place.is_output]
        down = [matrix for matrix in matrices if matrix[0].module.place.is_output]
        if len(first) == len(down) == len(getattr(owner, matrices[0][0].parameter)):
            in_row_order: list[Matrix] = [sorted(matrix, key=lambda m: m.piece.rows.start or 0) for matrix in first]
            found.experts.append(Experts(owner, in_row_order, down))
    return found


def _members(weights: Weights, names: Sequence[str], waiting: Mapping[str, Module]) -> Iterator[Member]:
    for name in names:
        path, _, parameter = name.rpartition(".")
        owner = weights.model.get_submodule(path)
        for piece in weights.placement.pieces.get(name, ()):
            module = waiting.get(piece.value.module.name)
            # The solver takes gate and up as two runs of rows, or as one module.
            is_whole_run = is_experts(owner) and piece.rows.step is None
            is_seen = is_whole_run if piece.expert is not None else isinstance(owner, torch.nn.Linear)
            if module and piece.value.part is None and is_seen:
                yield Member(module, owner, parameter, piece)
