"""The weights that are to be rounded, with what they are multiplied with. Calibration and `fit` share this.

A projection is a fused linear layer, or all experts of a decoder layer. `find_projections` looks only at headers. Each
projection is shown the text by `watch`, and then gives its `matrices`: one if it is linear, and otherwise two for each
range of experts.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.calibration.solver import Hessians, HessianSum, Solver, short_products
from ckpt_surgeon.core.module import Module, fused_groups, fused_matrices
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.runtime import internals
from ckpt_surgeon.runtime.device import Arithmetic
from ckpt_surgeon.runtime.placement import Piece
from ckpt_surgeon.runtime.weights import Weights

# The number of weights that are solved together. Each step of the solver is one launch for all of them.
WEIGHTS_AT_A_TIME = {"cpu": 1 << 24, "cuda": 1 << 27}
# An expert with fewer tokens than this for each of its inputs borrows others from its layer, which count for less.
TOKENS_PER_COLUMN = 2
_BORROWED_WEIGHT = 0.25
_TOKENS_AT_A_TIME = 1 << 15
# An expert's error enters the output squared. A lower power keeps a few tokens from deciding its Hessian.
_SHARE_POWER = 1.5


class Member(NamedTuple):
    """A module, and where the model holds its weight."""

    module: Module
    parameter: str
    piece: Piece

    def weight(self, weights: Weights) -> torch.Tensor:
        """A view of the model's own memory, while the layer is filled."""
        return self.piece.region(weights.network.get_parameter(self.parameter).data)


# Modules that an engine joins into one weight, row after row. They have one input, one scheme and one global scale.
Joined = Sequence[Member]


@dataclass(eq=False)
class Matrix:
    """A stack of weights of one shape, with their inputs. A linear layer is a stack of one."""

    members: Sequence[Joined]  # for each weight
    experts: slice  # the part of the model's own stack that it is
    read_weights: Callable[[], torch.Tensor]  # gives [weight, row, column], which the caller may overwrite
    sum_inputs: Callable[[], list[HessianSum]]
    tokens: Sequence[int]  # that reached each weight
    shortfall: torch.Tensor | None = None  # see `LinearProjection.add_as_last`
    rounded: torch.Tensor | None = None  # If the caller sets this, the model gets it, and later matrices see that.

    @property
    def module(self) -> Module:
        """One that stands for all."""
        return self.members[0][0].module

    @cached_property
    def hessians(self) -> Hessians:
        return Hessians.stacked(self.sum_inputs())

    @cached_property
    def solver(self) -> Solver:
        return Solver(self.hessians)


class LinearProjection:
    """Linear layers that an engine fuses. Their inputs are summed up as they come."""

    def __init__(self, weights: Weights, joined: Joined) -> None:
        self._weights, self.members, self.module = weights, joined, joined[0].module
        self.owner: Any = weights.owner(joined[0].parameter)[0]
        self.clear()

    def clear(self) -> None:
        """Let go of the inputs."""
        self._sum: HessianSum | None = None
        self._shortfall: torch.Tensor | None = None

    def add(self, arguments: Sequence[torch.Tensor], originals: torch.Tensor, used: torch.Tensor) -> None:
        """Take the arguments of one call, and the input that the original model had there."""
        inputs = _used_rows(arguments[0], used)
        # An expert that is a layer of its own may get other tokens in the original model.
        is_paired = self.module.place.expert is None and originals.shape == arguments[0].shape
        self._hessian().add(
            inputs, _used_rows(originals, used) if is_paired and originals is not arguments[0] else inputs
        )

    def add_as_last(self, run: Callable[[], torch.Tensor], wanted: torch.Tensor, used: torch.Tensor) -> None:
        """Take a batch for the matrix that ends a decoder layer, which can make up for errors in the hidden states.

        `run` sends the batch through the decoder layer, and `wanted` is the original model's result. The shortfall is
        the sum over the tokens of what the hidden states lack, times the matrix's input.
        """
        seen: list[torch.Tensor] = []
        with self.owner.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            lacking = _used_rows(wanted - run(), used)
        inputs = _used_rows(seen[-1], used)
        self._hessian().add(inputs, inputs)
        if self._shortfall is None:
            self._shortfall = torch.zeros_like(self.owner.weight, dtype=torch.float32)
        with short_products(inputs):
            self._shortfall.addmm_(lacking.float().T, inputs.float())

    def matrices(self) -> Iterator[Matrix]:
        """Its one matrix."""
        views, hessian = [member.weight(self._weights) for member in self.members], self._hessian()

        def read_weights() -> torch.Tensor:
            return (views[0] if len(views) == 1 else torch.cat(views))[None]

        matrix = Matrix([self.members], slice(0, 1), read_weights, lambda: [hessian], [hessian.tokens], self._shortfall)
        yield matrix
        if matrix.rounded is not None:
            for view, rounded in zip(views, torch.split(matrix.rounded[0], list(map(len, views))), strict=True):
                view.copy_(rounded)

    def memory(self, tokens: int, arithmetic: Arithmetic) -> tuple[int, int]:
        """The bytes of what it keeps of the inputs, and those that the solver takes."""
        squares, weights = self.module.shape[1] ** 2, sum(prod(member.module.shape) for member in self.members)
        return 2 * 4 * squares, _solver_bytes(squares, weights, arithmetic)

    def _hessian(self) -> HessianSum:
        if self._sum is None:
            self._sum = HessianSum(self.owner.in_features, self.owner.weight.device)
        return self._sum


class ExpertProjections:
    """A layer's routed experts. Their tokens are kept, which takes less memory than a Hessian for each expert."""

    def __init__(self, weights: Weights, first: list[Joined], down: list[Joined]) -> None:
        """Both lists are by expert. The first matrix is gate with up."""
        self._weights, self._first, self._down, self.module = weights, first, down, first[0][0].module
        self.members = [member for pair in zip(first, down, strict=True) for joined in pair for member in joined]
        self.owner: Any = weights.owner(first[0][0].parameter)[0]
        self.clear()

    def clear(self) -> None:
        """Let go of the inputs."""
        # For each call, by token: its input, its input in the original model, its experts, and their shares.
        self._calls: list[list[torch.Tensor]] = []

    def add(self, arguments: Sequence[torch.Tensor], originals: torch.Tensor, used: torch.Tensor) -> None:
        """Take the arguments of one call, and the input that the original model had there."""
        if internals.has_shared_code(self.owner):
            inputs, experts, shares = (_used_rows(array, used).clone() for array in arguments[:3])
            originals = inputs if originals is arguments[0] else _used_rows(originals, used)
        else:
            # The original model may have routed a token elsewhere, and then shows no input for it here.
            inputs, experts, shares = internals.llama4_routing(self.owner, arguments[0], used)
            originals = inputs
        self._calls.append([inputs, originals, experts, shares])

    def matrices(self) -> Iterator[Matrix]:
        """For several experts at a time: gate with up, and then down, on what the former give once they are rounded."""
        stack, down_stack = (self._weights.stack(joined[0][0].parameter) for joined in (self._first, self._down))
        count, columns, inner = down_stack.shape
        self._calls = [_concatenated(self._calls)]
        routing = _Routing(count, *self._calls[0])

        def first_sums(numbers: range) -> list[HessianSum]:
            return [routing.hessian(expert, columns, lambda *pair: pair) for expert in numbers]

        def down_sums(numbers: range, rounded: torch.Tensor | None) -> list[HessianSum]:
            weights = [None] * len(numbers) if rounded is None else rounded
            return [
                routing.hessian(expert, inner, partial(self._down_inputs, expert, stack[expert], weight))
                for expert, weight in zip(numbers, weights, strict=True)
            ]

        for start, stop in spans(count, self._at_a_time(stack.device)):
            part, numbers = slice(start, stop), range(start, stop)
            tokens = routing.counts[part]
            matrix = Matrix(self._first[part], part, stack[part].clone, partial(first_sums, numbers), tokens)
            yield matrix
            first = matrix.rounded
            matrix = Matrix(self._down[part], part, down_stack[part].clone, partial(down_sums, numbers, first), tokens)
            yield matrix
            if first is not None and matrix.rounded is not None:
                stack[part], down_stack[part] = first, matrix.rounded

    def memory(self, tokens: int, arithmetic: Arithmetic) -> tuple[int, int]:
        """The bytes of what it keeps of the inputs, and those that the solver takes."""
        hidden, inner = self._down[0][0].module.shape
        count = min(len(self._down), self._at_a_time(arithmetic.device))
        solving = _solver_bytes(count * max(hidden, inner) ** 2, count * 2 * inner * hidden, arithmetic)
        return 3 * tokens * hidden * arithmetic.dtype.itemsize, solving

    def _at_a_time(self, device: torch.device) -> int:
        """How many experts are solved together. Each element of a Hessian counts as a weight."""
        hidden, inner = self._down[0][0].module.shape
        return max(1, WEIGHTS_AT_A_TIME[device.type] // max(2 * inner * hidden, hidden**2, inner**2))

    def _down_inputs(
        self,
        expert: int,
        exact: torch.Tensor,
        rounded: torch.Tensor | None,
        inputs: torch.Tensor,
        originals: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The inputs of an expert's down projection: in the model that is rounded so far, and in the original."""
        original = internals.down_inputs(self.owner, expert, exact, originals.to(exact.dtype))
        if rounded is None:
            return original, original
        return internals.down_inputs(self.owner, expert, rounded, inputs.to(rounded.dtype)), original


Projection = LinearProjection | ExpertProjections


class _Routing:
    """A layer's tokens, by expert."""

    def __init__(
        self, count: int, inputs: torch.Tensor, originals: torch.Tensor, experts: torch.Tensor, shares: torch.Tensor
    ) -> None:
        self._inputs, self._originals = inputs, originals
        order = experts.flatten().argsort(stable=True)
        self.counts: list[int] = torch.bincount(experts.flatten(), minlength=count).tolist()[:count]
        order = order[: sum(self.counts)]  # A higher number stands for no expert.
        self._tokens = torch.split(order // experts.shape[1], self.counts)
        # A token counts by the share that the router gives this expert.
        shares = shares.flatten().float().abs() ** _SHARE_POWER
        self._weights = torch.split((shares / shares.mean().clamp(min=1e-30))[order], self.counts)

    def hessian(self, expert: int, columns: int, convert: Callable[..., tuple[torch.Tensor, ...]]) -> HessianSum:
        """The sum over an expert's tokens. `convert` gets and gives inputs in the rounded model and in the original."""
        tokens, weights, total = self._tokens[expert], self._weights[expert], len(self._inputs)
        if (missing := min(TOKENS_PER_COLUMN * columns, total) - len(tokens)) > 0:
            tokens = torch.cat([tokens, torch.arange(missing, device=tokens.device) * total // missing])
            weights = torch.cat([weights, weights.new_full((missing,), _BORROWED_WEIGHT)])
        hessian = HessianSum(columns, tokens.device)
        for start, stop in spans(len(tokens), _TOKENS_AT_A_TIME):
            inputs = self._inputs[tokens[start:stop]]
            originals = inputs if self._originals is self._inputs else self._originals[tokens[start:stop]]
            inputs, originals = convert(inputs, originals)
            hessian.add(inputs, originals, weights[start:stop])
        return hessian


def find_projections(weights: Weights, names: Sequence[str], wanted: Mapping[str, Module]) -> list[Projection]:
    """The `wanted` modules among these parameters. A fused group is left out if any member's inputs cannot be seen."""
    members = {member.module.name: member for member in _members(weights, names, wanted)}
    groups = {member.module.group for member in members.values()}
    linear: list[Projection] = []
    experts: list[Projection] = []
    for group in fused_groups(module for module in wanted.values() if module.group in groups):
        if not all(module.name in members for module in group):
            continue
        joined = [[members[module.name] for module in matrix] for matrix in fused_matrices(group)]
        owner, attribute = weights.owner(joined[0][0].parameter)
        if isinstance(owner, torch.nn.Linear):
            linear += (LinearProjection(weights, each) for each in joined)
            continue
        joined.sort(key=lambda each: each[0].piece.expert or 0)
        first = [each for each in joined if not each[0].module.place.is_output]
        down: list[Joined] = [each for each in joined if each[0].module.place.is_output]
        if len(first) == len(down) == len(getattr(owner, attribute)):
            in_row_order: list[Joined] = [sorted(each, key=lambda m: m.piece.rows.start or 0) for each in first]
            experts.append(ExpertProjections(weights, in_row_order, down))
    return linear + experts


def _members(weights: Weights, names: Sequence[str], wanted: Mapping[str, Module]) -> Iterator[Member]:
    for name in names:
        owner, _ = weights.owner(name)
        for piece in weights.placement.pieces.get(name, ()):
            module = wanted.get(piece.value.module.name)
            # The solver takes gate and up as two runs of rows, or as one module.
            is_whole_run = internals.is_experts(owner) and piece.rows.step is None
            is_seen = is_whole_run if piece.expert is not None else isinstance(owner, torch.nn.Linear)
            if module and piece.value.part is None and is_seen:
                yield Member(module, name, piece)


def solving_bytes(projections: Sequence[Projection], tokens: int, arithmetic: Arithmetic, freed: int) -> int:
    """The memory for watching these together and solving them in turn, once `freed` bytes are free again."""
    sizes = [projection.memory(tokens, arithmetic) for projection in projections]
    return sum(inputs for inputs, _ in sizes) + max([0, *(solver - freed for _, solver in sizes)])


def _solver_bytes(squares: int, weights: int, arithmetic: Arithmetic) -> int:
    """The solver holds about 8 float32 copies of the Hessians, and as many of the weights that it works on."""
    return 8 * 4 * (squares + min(weights, WEIGHTS_AT_A_TIME[arithmetic.device.type]))


class _SeenAll(BaseException):
    """Ends a run early. It is no Exception, so that the model cannot catch it."""


def watch(
    projections: Sequence[Projection],
    used: torch.Tensor,
    run: Callable[[], object],
    run_original: Callable[[], object] | None = None,
    stop_early: bool = False,
) -> None:
    """Show one batch to the projections. With `stop_early`, `run` ends as soon as each has had its input."""
    originals: dict[Projection, deque[torch.Tensor]] = {projection: deque() for projection in projections}
    unseen = set(projections)

    def keep(projection: Projection, arguments: list[torch.Tensor]) -> None:
        originals[projection].append(arguments[0].clone())

    def add(projection: Projection, arguments: list[torch.Tensor]) -> None:
        projection.add(arguments, originals[projection].popleft() if originals[projection] else arguments[0], used)
        unseen.discard(projection)
        if stop_early and not unseen:
            raise _SeenAll

    if run_original:
        with _hooked(projections, keep):
            run_original()
    with _hooked(projections, add), suppress(_SeenAll):
        run()


@contextmanager
def _hooked(
    projections: Sequence[Projection], action: Callable[[Projection, list[torch.Tensor]], None]
) -> Iterator[None]:
    def hook(projection: Projection, _: Any, given: Any, named: Any) -> None:
        action(projection, [*given, *named.values()])

    with ExitStack() as hooks:
        for projection in projections:
            hooks.enter_context(projection.owner.register_forward_pre_hook(partial(hook, projection), with_kwargs=True))
        yield


def _used_rows(array: torch.Tensor, used: torch.Tensor) -> torch.Tensor:
    """One row for each token that is no padding. `used` is that of the batch."""
    rows = array.reshape(-1, array.shape[-1])
    return rows if len(rows) != used.numel() or used.all() else rows[used.flatten()]


def _concatenated(calls: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    """Several calls of a layer's experts as one. It empties them, so that only one array at a time exists twice."""
    if len(calls) == 1:
        return calls[0]
    has_drifted = any(inputs is not originals for inputs, originals, _, _ in calls)
    if not has_drifted:
        for call in calls:
            del call[1]
    arrays = [torch.cat([call.pop(0) for call in calls]) for _ in range(len(calls[0]))]
    return arrays if has_drifted else [arrays[0], *arrays]
