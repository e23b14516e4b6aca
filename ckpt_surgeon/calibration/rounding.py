"""A projection's matrices through the solver, to the bytes that a build stores."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.calibration.matrices import (
    TOKENS_PER_COLUMN,
    WEIGHTS_AT_A_TIME,
    Joined,
    LinearProjection,
    Matrix,
    Projection,
)
from ckpt_surgeon.calibration.scratch import Pieces, Tally
from ckpt_surgeon.calibration.solver import Format, Solution
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.runtime.device import in_main_memory
from ckpt_surgeon.runtime.source import require_finite
from ckpt_surgeon.workers import AdvanceShare

_MEASURED_ROWS = 64


class Results(NamedTuple):
    """What the matrices of one stage are rounded to."""

    pieces: Pieces
    tally: Tally

    @classmethod
    def empty(cls) -> "Results":
        return cls(defaultdict(list), Tally())

    def add(self, members: Sequence[Joined], solution: Solution, format: Format, first_row: int) -> None:
        """Add the codes and scales of a band of rows. Bands must come in order."""
        codes = in_main_memory(format.packed(solution.levels)).numpy()
        scale_bytes = solution.scales.to(format.scale_dtype).flatten().view(torch.uint8)
        scales = scale_bytes.view(*codes.shape[:2], -1).cpu().numpy()
        for index, joined in enumerate(members):
            start = -first_row
            for module, _, _ in joined:
                stop = start + module.shape[0]
                rows = slice(max(0, start), max(0, stop))
                self.pieces[module.tensor_name(format.grid.codes_part)].append(codes[index, rows])
                self.pieces[module.tensor_name(format.grid.scale_part)].append(scales[index, rows])
                start = stop

    def add_scalars(self, members: Sequence[Joined], part: str, values: torch.Tensor) -> None:
        """Add one float32 for each weight, for those modules that have this part."""
        for joined, value in zip(members, values.float().cpu().numpy()[:, None], strict=True):
            for module, _, _ in joined:
                if part in module.parts:
                    self.pieces[module.tensor_name(part)].append(value.view("u1"))


def round_projection(projection: Projection, results: Results, advance: AdvanceShare = lambda share: None) -> None:
    """Round a projection that has seen the text, and let go of its inputs."""
    members: dict[bool, list[Joined]] = defaultdict(list)  # of the input side and of the output side
    peaks: dict[bool, list[torch.Tensor]] = defaultdict(list)
    for matrix in projection.matrices():
        _round(matrix, results)
        _count_tokens(matrix, results.tally)
        members[matrix.module.place.is_output] += matrix.members
        peaks[matrix.module.place.is_output].append(matrix.hessians.peak)
        advance(sum(map(len, matrix.members)) / len(projection.members))
    # Engines use one scale for the inputs of all experts of a layer, and few tokens would give one that is too narrow.
    for side, joined in members.items():
        format, peak = Format.of(joined[0][0].module), torch.stack(peaks[side]).amax()
        results.add_scalars(joined, format.grid.input_scale_part, format.global_scales(peak.expand(len(joined))))
    projection.clear()


def _round(matrix: Matrix, results: Results) -> None:
    format, weights = Format.of(matrix.module), matrix.read_weights()
    peaks = torch.maximum(weights.amax((1, 2)), -weights.amin((1, 2))).float()
    _require_solvable(matrix, weights, peaks)
    results.add_scalars(matrix.members, format.grid.global_scale_part, format.global_scales(peaks))
    rows = max(1, WEIGHTS_AT_A_TIME[weights.device.type] // weights[:, 0].numel())
    for start, stop in spans(weights.shape[1], rows):
        shortfall = None if matrix.shortfall is None else matrix.shortfall[None, start:stop]
        (solution,) = matrix.solver.solve(weights[:, start:stop], [format], peaks, shortfall)
        results.add(matrix.members, solution, format, start)
        if start == 0:
            _measure_error(matrix, weights[:, :stop], solution, results.tally)
        weights[:, start:stop] = solution.values()
    matrix.rounded = weights


def _require_solvable(matrix: Matrix, weights: torch.Tensor, peaks: torch.Tensor) -> None:
    """Refuse weights and inputs whose squares, with which the solver works, are not finite."""
    for joined, weight, is_finite in zip(matrix.members, weights, peaks.square().isfinite().tolist(), strict=True):
        if not is_finite:
            for member, rows in zip(joined, torch.split(weight, [m.module.shape[0] for m in joined]), strict=True):
                require_finite(rows.float().square(), member.module.name)
    total = matrix.hessians.hessian.diagonal(dim1=1, dim2=2).sum() + matrix.hessians.drift.sum()
    require_finite(total, f"the layer before {matrix.module.name}")


def _measure_error(matrix: Matrix, weights: torch.Tensor, solution: Solution, tally: Tally) -> None:
    """Add the error of the outputs on the calibration text, for evenly spread rows."""
    rows = slice(0, None, max(1, weights.shape[1] // _MEASURED_ROWS))
    exact = weights[:, rows].float()
    rounded = Solution(solution.levels[:, rows], solution.scales[:, rows], solution.global_scales).values()
    error, size = (float(((each @ matrix.hessians.hessian) * each).sum()) for each in (rounded - exact, exact))
    require_finite(torch.tensor(error + size, dtype=torch.float64), matrix.module.name)
    tally.add_error(matrix.module.place.title, max(0.0, error), max(0.0, size))


def _count_tokens(matrix: Matrix, tally: Tally) -> None:
    place = matrix.module.place
    if place.expert is not None and place.is_output:
        for tokens in matrix.tokens:
            tally.add_expert(tokens, TOKENS_PER_COLUMN * matrix.module.shape[0])
    elif place.expert is None and not matrix.tokens[0]:
        tally.never_run += [member.module.name for member in matrix.members[0]]


def find_last_matrix(
    decoder_layer: torch.nn.Module, projections: Sequence[Projection], run: Callable[[], torch.Tensor]
) -> LinearProjection | None:
    """The linear layer whose output is added to the hidden states at the very end, as a dense MLP's down projection is.

    `run` calls the decoder layer. Its result must be exactly that output plus the input of one of its parts.
    """
    candidates = {
        projection.owner: projection
        for projection in projections
        if isinstance(projection, LinearProjection) and len(projection.members) == 1
        if projection.module.place.is_output and projection.module.place.expert is None
    }
    if not candidates:
        return None
    inputs: list[Any] = []
    outputs: dict[torch.nn.Module, torch.Tensor] = {}
    with ExitStack() as hooks:
        for part in decoder_layer.children():
            hooks.enter_context(part.register_forward_pre_hook(lambda _, given: inputs.extend(given[:1])))
        for owner in candidates:
            hooks.enter_context(owner.register_forward_hook(lambda part, _, output: outputs.update({part: output})))
        result = run()
    states = [each for each in inputs if isinstance(each, torch.Tensor) and each.shape == result.shape]
    for owner, output in outputs.items():
        if output.shape == result.shape and output.any() and any(torch.equal(s + output, result) for s in states):
            return candidates[owner]
    return None
