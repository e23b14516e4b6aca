"""The solver applied to a linear layer or to a layer's experts, with the result as the bytes to store."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod

import torch

from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.runtime import AdvanceShare
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.runtime.calibration.inputs import RoutedInputs, Sums, moments_of
from ckpt_surgeon.runtime.calibration.matrices import Experts, Matrices, Matrix
from ckpt_surgeon.runtime.calibration.solver import Format, Moments, Solution, Solver
from ckpt_surgeon.runtime.experts import activate, first_bias
from ckpt_surgeon.runtime.failures import require_finite
from ckpt_surgeon.storage.write.scratch import Measures

# The number of weights that are solved together. Each step of the solver is one launch for all of them.
WEIGHTS_AT_A_TIME = {"cpu": 1 << 24, "cuda": 1 << 27}
# An expert with fewer tokens than this for each of its inputs borrows others from its layer, which count for less.
_TOKENS_PER_COLUMN = 2
_BORROWED_WEIGHT = 0.25
_TOKENS_AT_A_TIME = 1 << 15
_MEASURED_ROWS = 64


class Results:
    """What the matrices of one layer are rounded to."""

    def __init__(self) -> None:
        self.pieces: dict[str, list[Array]] = defaultdict(list)  # bytes, by tensor name
        self.measures = Measures()

    def add(self, matrices: Sequence[Matrix], solution: Solution, format: Format, first_row: int = 0) -> None:
        """`solution` may be a band of rows. Bands must come in order."""
        codes = format.packed(solution.levels).cpu().numpy()
        scales = (
            solution.scales.to(format.scale_dtype).flatten().view(torch.uint8).view(*codes.shape[:2], -1).cpu().numpy()
        )
        for index, matrix in enumerate(matrices):
            start = -first_row
            for member in matrix:
                stop = start + member.module.shape[0]
                rows = slice(max(0, start), max(0, stop))
                self.pieces[member.module.tensor_name(format.grid.codes_part)].append(codes[index, rows])
                self.pieces[member.module.tensor_name(format.grid.scale_part)].append(scales[index, rows])
                start = stop

    def add_scalars(self, matrices: Sequence[Matrix], part: str, values: torch.Tensor) -> None:
        """One float32 for each matrix, for those modules that have this part."""
        for matrix, value in zip(matrices, values.float().cpu().numpy()[:, None], strict=True):
            for member in matrix:
                if part in member.module.parts:
                    self.pieces[member.module.tensor_name(part)].append(value.view("u1"))

    def measure(self, matrix: Matrix, weights: torch.Tensor, solution: Solution, moments: Moments) -> None:
        """The error of the outputs on the calibration text, for evenly spread rows."""
        rows = slice(0, None, max(1, weights.shape[1] // _MEASURED_ROWS))
        exact = weights[:, rows].float()
        rounded = Solution(solution.levels[:, rows], solution.scales[:, rows], solution.global_scales).values()
        error, size = (float(((each @ moments.covariance) * each).sum()) for each in (rounded - exact, exact))
        require_finite(torch.tensor(error + size, dtype=torch.float64), matrix[0].module.name)
        self.measures.add_error(matrix[0].module.place.title, max(0.0, error), max(0.0, size))


def input_bytes(matrices: Matrices, tokens: int, arithmetic: Arithmetic) -> int:
    """The memory for what is collected of the inputs of these, from both streams."""
    sums = sum(2 * 4 * matrix[0].module.shape[1] ** 2 for matrix in matrices.linear)
    hidden_sizes = sum(experts.down[0][0].module.shape[0] for experts in matrices.experts)
    return sums + 2 * tokens * hidden_sizes * arithmetic.dtype.itemsize


def solver_bytes(matrices: Matrices, arithmetic: Arithmetic) -> int:
    """The solver holds about 8 float32 copies of a covariance, and as many of the weights that it works on."""
    at_a_time = WEIGHTS_AT_A_TIME[arithmetic.device.type]
    weights = [sum(prod(member.module.shape) for member in matrix) for matrix in matrices.linear]
    squares = [matrix[0].module.shape[1] ** 2 for matrix in matrices.linear]
    for experts in matrices.experts:
        hidden, inner = experts.down[0][0].module.shape
        count = min(len(experts.down), experts_at_a_time(hidden, inner, at_a_time))
        weights.append(count * 2 * inner * hidden)
        squares.append(count * max(hidden, inner) ** 2)
    return 8 * 4 * (max(squares) + min(max(weights), at_a_time))


def experts_at_a_time(hidden: int, inner: int, weights: int) -> int:
    """A covariance counts as that many weights."""
    return max(1, weights // max(2 * inner * hidden, hidden**2, inner**2))


def round_linear(matrix: Matrix, sums: Sums, results: Results, shortfall: torch.Tensor | None = None) -> None:
    """The model is left with the rounded weights."""
    module, format = matrix[0].module, Format.of(matrix[0].module)
    weights = matrix[0].weight[None] if len(matrix) == 1 else torch.cat([member.weight for member in matrix])[None]
    moments = moments_of([sums])
    solver, global_scales = _prepare([matrix], weights, moments, format, results)
    for start, stop in spans(weights.shape[1], max(1, WEIGHTS_AT_A_TIME[weights.device.type] // weights.shape[2])):
        lacking = None if shortfall is None else shortfall[None, start:stop]
        solution = solver.solve(weights[:, start:stop], format, global_scales, lacking)
        results.add([matrix], solution, format, start)
        if start == 0:
            results.measure(matrix, weights[:, :stop], solution, moments)
        weights[:, start:stop] = solution.values()
    for member, rounded in zip(matrix, torch.split(weights[0], [len(member.weight) for member in matrix]), strict=True):
        member.weight.copy_(rounded)
    results.add_scalars([matrix], format.grid.input_scale_part, format.global_scales(sums.peak[None]))
    if module.place.expert is not None and module.place.is_output:
        results.measures.add_expert(sums.tokens, _TOKENS_PER_COLUMN * module.shape[0])
    elif module.place.expert is None and not sums.tokens:
        results.measures.never_run += [member.module.name for member in matrix]


def round_experts(experts: Experts, routed: RoutedInputs, results: Results, advance: AdvanceShare) -> None:
    """Several experts at a time: gate with up first, then down on what these give once they are rounded."""
    (stack, down_stack), tokens = experts.stacks, Routing(routed, len(experts.down))
    count, columns, inner = down_stack.shape
    down_peak = stack.new_zeros((), dtype=torch.float32)
    for start, stop in spans(count, experts_at_a_time(columns, inner, WEIGHTS_AT_A_TIME[stack.device.type])):
        numbers = range(start, stop)
        sums = [tokens.sums(expert, columns, lambda inputs, originals: (inputs, originals)) for expert in numbers]
        solution = _round_stack(experts.first[start:stop], stack[start:stop], sums, results)
        sums = [
            tokens.sums(expert, inner, Activation(experts, expert, rounded))
            for expert, rounded in zip(numbers, solution.values().to(stack.dtype), strict=True)
        ]
        del solution
        down_peak = torch.maximum(down_peak, torch.stack([each.peak for each in sums]).amax())
        _round_stack(experts.down[start:stop], down_stack[start:stop], sums, results)
        advance(len(numbers) / count)
    for own_tokens in tokens.counts:
        results.measures.add_expert(own_tokens, _TOKENS_PER_COLUMN * columns)
    # Engines use one scale for the inputs of all experts of a layer, and few tokens would give one that is too narrow.
    for matrices, peak in ((experts.first, tokens.peak), (experts.down, down_peak)):
        format = Format.of(matrices[0][0].module)
        results.add_scalars(matrices, format.grid.input_scale_part, format.global_scales(peak.expand(count)))


def _round_stack(matrices: Sequence[Matrix], weights: torch.Tensor, sums: list[Sums], results: Results) -> Solution:
    format, moments = Format.of(matrices[0][0].module), moments_of(sums)
    sums.clear()  # The moments are a copy.
    solver, global_scales = _prepare(matrices, weights, moments, format, results)
    solution = solver.solve(weights, format, global_scales)
    results.add(matrices, solution, format)
    results.measure(matrices[0], weights, solution, moments)
    return solution


def _prepare(
    matrices: Sequence[Matrix], weights: torch.Tensor, moments: Moments, format: Format, results: Results
) -> tuple[Solver, torch.Tensor]:
    """The solver and the global scales."""
    name = matrices[0][0].module.name
    peaks = torch.maximum(weights.amax((1, 2)), -weights.amin((1, 2))).float()
    # The solver works with squares, which must be finite too.
    for matrix, is_finite in zip(matrices, peaks.square().isfinite().tolist(), strict=True):
        if not is_finite:
            for member in matrix:
                require_finite(member.weight.float().square(), member.module.name)
    require_finite(moments.covariance.diagonal(dim1=1, dim2=2).sum() + moments.drift.sum(), f"the layer before {name}")
    global_scales = format.global_scales(peaks)
    results.add_scalars(matrices, format.grid.global_scale_part, global_scales)
    return Solver(moments), global_scales


Pair = tuple[torch.Tensor, torch.Tensor]  # in the rounded model, and in the original


class Activation:
    """From an expert's inputs to those of its down projection."""

    def __init__(self, experts: Experts, expert: int, rounded: torch.Tensor) -> None:
        self._owner, self._bias = experts.owner, first_bias(experts.owner, expert)
        self._weights = rounded, experts.stacks[0][expert]

    def __call__(self, inputs: torch.Tensor, originals: torch.Tensor) -> Pair:
        rounded, original = (
            activate(self._owner, torch.nn.functional.linear(rows.to(weight.dtype), weight, self._bias))
            for rows, weight in zip((inputs, originals), self._weights, strict=True)
        )
        return rounded, original


class Routing:
    """A layer's tokens, by expert."""

    def __init__(self, routed: RoutedInputs, count: int) -> None:
        self._inputs, self._originals, experts, shares = routed.arrays()
        self.peak = torch.maximum(self._inputs.amax(), -self._inputs.amin()).float()
        order = experts.flatten().argsort(stable=True)
        self.counts: list[int] = torch.bincount(experts.flatten(), minlength=count).tolist()[:count]
        order = order[: sum(self.counts)]  # A higher number stands for no expert.
        self._tokens = torch.split(order // experts.shape[1], self.counts)
        # A token counts by the share that the router gives this expert.
        shares = shares.flatten().float().abs()
        self._weights = torch.split((shares / shares.mean().clamp(min=1e-30))[order], self.counts)

    def sums(self, expert: int, columns: int, convert: Callable[[torch.Tensor, torch.Tensor], Pair]) -> Sums:
        tokens, weights, total = self._tokens[expert], self._weights[expert], len(self._inputs)
        if (missing := min(_TOKENS_PER_COLUMN * columns, total) - len(tokens)) > 0:
            tokens = torch.cat([tokens, torch.arange(missing, device=tokens.device) * total // missing])
            weights = torch.cat([weights, weights.new_full((missing,), _BORROWED_WEIGHT)])
        sums = Sums(columns, tokens.device)
        for start, stop in spans(len(tokens), _TOKENS_AT_A_TIME):
            band = tokens[start:stop]
            sums.add(*convert(self._inputs[band], self._originals[band]), weights[start:stop])
        return sums
