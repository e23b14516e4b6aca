"""The matrix whose output is added to the hidden states at the end of a layer, as a dense MLP's down projection is.

It is rounded after the others, and can make up for part of all the error that the hidden states hold by then.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from ckpt_surgeon.runtime.calibration.inputs import Sums, products_of, used_rows
from ckpt_surgeon.runtime.calibration.matrices import Matrix
from ckpt_surgeon.runtime.forward import hidden_of


def find_last_matrix(layer: torch.nn.Module, matrices: Sequence[Matrix], run: Callable[[], object]) -> Matrix | None:
    """`run` calls the layer. Its result must be exactly that matrix's output plus the input of one of its parts."""
    candidates = {
        matrix[0].owner: matrix
        for matrix in matrices
        if len(matrix) == 1 and matrix[0].module.place.is_output and matrix[0].module.place.expert is None
    }
    if not candidates:
        return None
    inputs: list[Any] = []
    outputs: dict[torch.nn.Module, torch.Tensor] = {}
    with ExitStack() as hooks:
        for part in layer.children():
            hooks.enter_context(part.register_forward_pre_hook(lambda _, given: inputs.extend(given[:1])))
        for owner in candidates:
            hooks.enter_context(owner.register_forward_hook(lambda part, _, output: outputs.update({part: output})))
        result = hidden_of(run())
    states = [each for each in inputs if isinstance(each, torch.Tensor) and each.shape == result.shape]
    for owner, output in outputs.items():
        if output.shape == result.shape and output.any() and any(torch.equal(s + output, result) for s in states):
            return candidates[owner]
    return None


class LastInputs:
    def __init__(self, layer: torch.nn.Linear) -> None:
        self._layer = layer
        self.sums = Sums(layer.in_features, layer.weight.device)
        # The sum over the tokens of what the hidden states lack, times the matrix's input.
        self.shortfall = torch.zeros_like(layer.weight, dtype=torch.float32)

    def add(self, run: Callable[[], object], wanted: torch.Tensor, used: torch.Tensor) -> None:
        """`run` sends a batch of the rounded stream through the layer, and `wanted` is the original model's result."""
        seen: list[torch.Tensor] = []
        with self._layer.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            lacking = used_rows(wanted - hidden_of(run()), used)
        inputs = used_rows(seen[-1], used)
        self.sums.add(inputs, inputs)
        with products_of(inputs):
            self.shortfall.addmm_(lacking.float().T, inputs.float())
