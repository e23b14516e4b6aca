"""Rounding with error feedback, for a batch of matrices of one shape.

Let x be a matrix's inputs in the model that is rounded so far, and r the same inputs in the original model. The aim
is a rounded Q that makes Q x close to W r. The steps are:

1. W is moved towards the least-squares answer, so that it makes up for the errors of earlier layers (as in GPTAQ).
   For a layer's last matrix, the aim is the original model's hidden states after the layer.
2. Each group gets its scale. That happens before the columns are ordered, so no g_idx is needed.
3. The columns are rounded by falling input energy, and each error is passed on to the columns that are left (GPTQ).
4. Below 4 bits, each group's scale and levels are then improved given all others, by coordinate descent.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import gcd
from typing import NamedTuple

import torch

from ckpt_surgeon.codecs.pending import grid_of
from ckpt_surgeon.core.codec import Grid
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.runtime.activations import nearest
from ckpt_surgeon.runtime.device import TORCH_DTYPES, run_in_place

_DAMPING = 0.06  # as a share of the mean input energy. With less, text of another kind fares worse.
_DAMPING_FOR_FEW_TOKENS = 0.2  # more, for each column per token
# The share of the way to the least-squares answer. Matrices that follow each other within a layer all see the same
# drift, and each corrects it, so a share over a half overshoots.
_DRIFT_CORRECTION = 0.35
_LAST_CORRECTION = 0.7  # the same for a layer's last matrix, which sees what the others have corrected
METHOD = {
    "method": "error feedback",
    "method_version": 2,
    "damping": _DAMPING,
    "drift_correction": _DRIFT_CORRECTION,
    "last_correction": _LAST_CORRECTION,
}
# Refining doubles the solver's time, and lowers a layer's error by about 6%. That pays where errors are large.
_WIDEST_REFINED = 3
# The share of a row's shrinking that is undone. At 2 bits a half lowers an MoE's KL by about half, and raises that of
# a small dense model by 4%.
_REGROWTH = 0.5
_SYMMETRIC_BLOCK = {"cpu": 192, "cuda": 4096}
# The errors of this many columns are passed on in one product.
_BLOCK = 64
# A CPU searches fastest in what fits its cache, and a GPU with few launches.
_SEARCHED_AT_A_TIME = {"cpu": 1 << 19, "cuda": 1 << 27}


class Format(NamedTuple):
    grid: Grid
    group: int  # the columns that share a scale
    scale_dtype: torch.dtype

    @classmethod
    def of(cls, module: Module) -> "Format":
        grid = grid_of(module)
        return cls(grid, module.scheme.block[1] or module.shape[1], TORCH_DTYPES[module.parts[grid.scale_part].dtype])

    def global_scales(self, peaks: torch.Tensor) -> torch.Tensor:
        """The factors that bring these magnitudes to the end of the format's range, if it has a global scale."""
        if not self.grid.global_scale_part:
            return torch.ones_like(peaks)
        return torch.where(peaks > 2.0**-100, torch.finfo(self.scale_dtype).max * max(self.grid.levels) / peaks, 1)

    def stored(self, scales: torch.Tensor) -> torch.Tensor:
        """The nearest scales that can be stored, none of which is zero."""
        limits = torch.finfo(self.scale_dtype)
        magnitudes = scales.abs().clamp(max(limits.tiny * limits.eps, 2.0**-100), limits.max)
        return torch.where(scales == 0, 1, magnitudes.to(self.scale_dtype).float().copysign(scales))

    def packed(self, levels: torch.Tensor) -> torch.Tensor:
        """The codes of these levels as bytes, lowest bits first."""
        rising, bits = sorted(set(self.grid.levels)), self.grid.bits
        step = min(level for level in rising if level > 0)
        table = torch.zeros(round((rising[-1] - rising[0]) / step) + 1, dtype=torch.int64)
        for level in rising:
            table[round((level - rising[0]) / step)] = self.grid.levels.index(level)
        positions = (levels - rising[0]).div_(step).int().flatten()
        codes = table.to(levels.device).index_select(0, positions).view(*levels.shape[:-1], -1, 8)
        codes <<= torch.arange(0, 8 * bits, bits, device=levels.device)
        return codes.sum(-1, keepdim=True).view(torch.uint8)[..., :bits].flatten(-2).contiguous()

    @property
    def magnitudes(self) -> tuple[float, ...]:
        """The levels of a float format from 0 upwards. Empty for integers, of which only the bounds matter."""
        levels = sorted(set(self.grid.levels))
        return () if levels[-1] - levels[0] == len(levels) - 1 else tuple(levels[len(levels) // 2 :])

    def bounds(self, rows: int, device: torch.device) -> torch.Tensor:
        """The lowest and the highest level, for each of so many rows."""
        return _on_device((min(self.grid.levels), max(self.grid.levels)), device)[:, None].expand(2, rows)


@cache
def _on_device(numbers: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Cached, since a copy to a GPU waits for all work before it."""
    return torch.tensor(numbers, dtype=torch.float32, device=device)


def _nearest(values: torch.Tensor, magnitudes: tuple[float, ...], bounds: torch.Tensor) -> torch.Tensor:
    """Round to the levels, in place. The last dimension counts the rows."""
    return nearest(values, magnitudes) if magnitudes else values.round_().clamp_(bounds[0], bounds[1])


class HessianSum:
    """The sums over one matrix's inputs, added up batch by batch."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self.lower = torch.zeros(columns, columns, device=device)  # Only blocks up to the diagonal are computed.
        self.drift = torch.zeros_like(self.lower)
        self.peak = torch.zeros((), device=device)
        self.tokens = 0

    def add(self, inputs: torch.Tensor, originals: torch.Tensor, weights: torch.Tensor | None = None) -> None:
        """Add x and r, each as [token, column]. `weights` says how much each token counts."""
        if not len(inputs):
            return
        self.tokens += len(inputs)
        self.peak = torch.maximum(self.peak, inputs.abs().amax())
        differences = None if originals is inputs else originals - inputs
        if weights is not None:
            roots = weights.sqrt().to(inputs.dtype)[:, None]
            inputs, differences = inputs * roots, None if differences is None else differences * roots
        wide = inputs.float()
        with short_products(inputs):
            for start, stop in spans(wide.shape[1], _SYMMETRIC_BLOCK[wide.device.type]):
                self.lower[start:stop, :stop] += wide[:, start:stop].T @ wide[:, :stop]
            if differences is not None:
                self.drift.addmm_(differences.float().T, wide)


@contextmanager
def short_products(inputs: torch.Tensor) -> Iterator[None]:
    """Let float32 products use the processor's fast short formats, where these hold the inputs exactly."""
    before = torch.get_float32_matmul_precision()
    if inputs.dtype == torch.bfloat16:
        torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


class Hessians(NamedTuple):
    """Sums over the tokens. The first dimension counts the matrices."""

    hessian: torch.Tensor  # of x with x
    drift: torch.Tensor  # of r - x with x
    tokens: torch.Tensor
    peak: torch.Tensor  # the largest magnitude in any x

    @classmethod
    def stacked(cls, sums: Sequence[HessianSum]) -> "Hessians":
        hessian = torch.stack([each.lower.tril() + each.lower.tril(-1).T for each in sums])
        tokens = torch.tensor([each.tokens for each in sums], device=hessian.device)
        peak = torch.stack([each.peak for each in sums]).amax()
        return cls(hessian, torch.stack([each.drift for each in sums]), tokens, peak)


class Solution(NamedTuple):
    levels: torch.Tensor  # [matrix, row, column]
    scales: torch.Tensor  # [matrix, row, group], as they are stored
    global_scales: torch.Tensor  # [matrix]

    def values(self) -> torch.Tensor:
        steps = self.scales / self.global_scales[:, None, None]
        return (self.levels.reshape(*steps.shape, -1) * steps[..., None]).flatten(2)


class Solver:
    """Factors the Hessians once. Rows are independent, so a tall matrix can then be solved in bands."""

    def __init__(self, hessians: Hessians) -> None:
        hessian, columns = hessians.hessian, hessians.hessian.shape[1]
        energy = hessian.diagonal(dim1=1, dim2=2)
        # In this order the last column is rounded first. A plain Cholesky factor then serves, without an inverse.
        self._order = energy.argsort(dim=1, stable=True)
        self._places = self._order.argsort(dim=1)
        self._unit = energy.mean(1).clamp(min=torch.finfo(energy.dtype).tiny)[:, None, None]
        # Few tokens show only some directions of the inputs. More damping then leads back to plain rounding.
        columns_per_token = columns / hessians.tokens.clamp(min=1)
        ordered = _columns(_rows(hessian, self._order), self._order).div_(self._unit)
        self._factor = _damped_factor(ordered, _DAMPING + _DAMPING_FOR_FEW_TOKENS * columns_per_token)
        self._hessian, self._damped_energy = hessian, ordered.diagonal(dim1=1, dim2=2).gather(1, self._places)
        # What an error in a column costs, once the columns that are rounded after it have made up for it.
        self._costs = self._factor.diagonal(dim1=1, dim2=2).square().gather(1, self._places)
        self._drift, self._trust = hessians.drift, 1 / (1 + columns_per_token)
        self._has_drift = bool(self._drift.any())

    def solve(
        self,
        weights: torch.Tensor,
        formats: Sequence[Format],
        peaks: torch.Tensor,
        shortfall: torch.Tensor | None = None,
        refines: bool = True,
    ) -> list[Solution]:
        """Round `weights`, as [matrix, row, column], to each format. `peaks` has each matrix's largest magnitude.

        A last matrix has a `shortfall` of the weights' shape, in place of the drift.
        """
        weights = weights.float()
        if shortfall is not None:
            targets = self._corrected(weights, _LAST_CORRECTION * shortfall)
        elif self._has_drift:
            targets = self._corrected(weights, _DRIFT_CORRECTION * weights @ self._drift)
        else:
            targets = _rows(weights.mT, self._order)
        solutions, in_place = {}, _rows(targets, self._places)
        # All integer formats go through the columns side by side, which saves launches.
        for magnitudes in dict.fromkeys(format.magnitudes for format in formats):
            alike = [format for format in formats if format.magnitudes == magnitudes]
            global_scales, group = alike[0].global_scales(peaks), gcd(*(format.group for format in alike))
            scales = [_searched_scales(in_place, self._costs, format, global_scales) for format in alike]
            steps = [each.repeat_interleave(f.group // group, 1) for each, f in zip(scales, alike, strict=True)]
            all_steps = torch.cat(steps, 2) / global_scales[:, None, None]
            bounds = torch.cat([format.bounds(weights.shape[1], weights.device) for format in alike], 1)
            levels = self._round_columns(torch.cat([targets] * len(alike), 2), all_steps, magnitudes, bounds, group)
            for format, own, own_scales in zip(alike, levels.chunk(len(alike), 2), scales, strict=True):
                own = _rows(own, self._places)
                if refines and format.grid.bits <= _WIDEST_REFINED and format.group <= 2 * _BLOCK:
                    _refine(self._damped_hessian(), in_place, own, own_scales, format)
                solutions[format] = Solution(own.mT.contiguous(), own_scales.mT.contiguous(), global_scales)
        return [solutions[format] for format in formats]

    def _damped_hessian(self) -> torch.Tensor:
        """With the columns in their places."""
        return torch.diagonal_scatter(self._hessian / self._unit, self._damped_energy, dim1=1, dim2=2)

    def _corrected(self, weights: torch.Tensor, shortfall: torch.Tensor) -> torch.Tensor:
        """The weights with the shortfall made up for, as [matrix, column in rounding order, row]."""
        missing = _rows(shortfall.mT, self._order).div_(self._unit)
        halfway = torch.linalg.solve_triangular(self._factor, missing, upper=False)
        shift = torch.linalg.solve_triangular(self._factor.mT, halfway, upper=True)
        return _rows(weights.mT, self._order).addcmul_(shift, self._trust[:, None, None])

    def _round_columns(
        self,
        targets: torch.Tensor,
        steps: torch.Tensor,
        magnitudes: tuple[float, ...],
        bounds: torch.Tensor,
        group: int,
    ) -> torch.Tensor:
        """The levels, in the layout of `targets`. `steps` is [matrix, group, row]."""
        pivots = self._factor.diagonal(dim1=1, dim2=2)
        # Each column of `targets` becomes its error, and each of `levels` is its adjusted target until it is rounded.
        errors, levels = targets, targets.clone()
        for start, stop in reversed(list(spans(targets.shape[1], _BLOCK))):
            feedback = (self._factor[:, start:, start:stop] / pivots[:, None, start:stop]).mT
            width = stop - start
            levels[:, start:stop].baddbmm_(feedback[:, :, width:], errors[:, stop:])
            shares = feedback[:, :, :width].contiguous()
            block_steps = _rows(steps, self._order[:, start:stop] // group)
            changed = levels[:, start:stop], errors[:, start:stop]
            run_in_place(_round_block, magnitudes, (bounds, shares, block_steps), changed)
        return levels


def _round_block(
    magnitudes: tuple[float, ...],
    bounds: torch.Tensor,
    shares: torch.Tensor,
    steps: torch.Tensor,
    levels: torch.Tensor,
    targets: torch.Tensor,
) -> None:
    """From the last column to the first. `levels` come in as the adjusted targets, and `targets` end as the errors."""
    errors = torch.zeros_like(targets)
    columns = zip(*(torch.split(array, 1, dim=1) for array in (shares, steps, levels, targets, errors)), strict=True)
    for share, step, level, target, error in reversed(list(columns)):
        torch.div(torch.baddbmm(level, share, errors), step, out=level)
        torch.addcmul(target, _nearest(level, magnitudes, bounds), step, value=-1, out=error)
    targets.copy_(errors)


def _refine(
    hessian: torch.Tensor, targets: torch.Tensor, levels: torch.Tensor, scales: torch.Tensor, format: Format
) -> None:
    """Improve integer levels and their scales in place, one group at a time, given all others.

    The arrays are [matrix, column, row], or [matrix, group, row].
    """
    size, bounds = format.group, format.bounds(levels.shape[2], levels.device)
    errors = targets - levels * scales.repeat_interleave(size, 1)
    for start, stop in spans(targets.shape[1], size):
        own, scale, block = levels[:, start:stop], scales[:, start // size, None], hessian[:, start:stop, start:stop]
        pivots = block.diagonal(dim1=1, dim2=2)[..., None]
        # Half the loss's gradient, as it would be if this group were zero.
        pull = hessian[:, start:stop] @ errors + block @ (own * scale)
        _refit(scale, own, block, pull, format)
        values = own * scale
        adjusted = values + (pull - block @ values) / pivots
        run_in_place(_round_block, (), (bounds, block / pivots, scale.expand_as(own)), (adjusted, values))
        own.copy_(adjusted)
        _refit(scale, own, block, pull, format)
        errors[:, start:stop] = targets[:, start:stop] - own * scale
    # Least squares shrinks each row. Unlike the rest of the error, that adds up from layer to layer.
    energy = hessian @ targets
    shrunk = 1 - (energy * errors).sum(1, keepdim=True) / (energy * targets).sum(1, keepdim=True)
    scales.copy_(format.stored(scales / shrunk.nan_to_num_(1).clamp_(0.7, 1) ** _REGROWTH))


def _refit(scale: torch.Tensor, levels: torch.Tensor, block: torch.Tensor, pull: torch.Tensor, format: Format) -> None:
    """Give a group the least-squares scale for its levels, unless they are all zero."""
    best = (levels * pull).sum(1, keepdim=True) / (levels * (block @ levels)).sum(1, keepdim=True)
    scale.copy_(torch.where(best.isfinite() & (best != 0), format.stored(best), scale))


def _rows(matrices: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Each matrix's rows in its own order."""
    return matrices[torch.arange(len(matrices), device=order.device)[:, None], order].contiguous()


def _columns(matrices: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return matrices.gather(2, order[:, None, :].expand_as(matrices))


def _damped_factor(hessian: torch.Tensor, damping: torch.Tensor) -> torch.Tensor:
    """The Cholesky factor. A Hessian that has none gets more damping, and in the end gives way to the identity."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal += damping[:, None]
    for more in (1.0, 100.0, None):
        factor, status = torch.linalg.cholesky_ex(hessian)
        failed = (status != 0) | ~factor.diagonal(dim1=1, dim2=2).isfinite().all(1)
        if not failed.any():
            break
        if more is None:
            factor[failed] = torch.eye(hessian.shape[1], device=hessian.device)
        else:
            diagonal += more * failed[:, None]
    result: torch.Tensor = factor
    return result


def _searched_scales(
    weights: torch.Tensor, costs: torch.Tensor, format: Format, global_scales: torch.Tensor
) -> torch.Tensor:
    """The scales with the least weighted error, as [matrix, group, row]. `weights` is [matrix, column, row]."""
    count, columns, rows = weights.shape
    groups = weights.view(-1, format.group, rows)
    costs = costs.view(-1, 1, format.group)
    factors = global_scales.repeat_interleave(columns // format.group)[:, None, None]
    at_a_time = max(1, _SEARCHED_AT_A_TIME[weights.device.type] // (len(format.grid.peak_levels) * format.group * rows))
    parts = zip(*(torch.split(array, at_a_time) for array in (groups, costs, factors)), strict=True)
    scales = [_best_scales(some_groups, cost, factor, format) for some_groups, cost, factor in parts]
    return torch.cat(scales).view(count, -1, rows)


def _best_scales(groups: torch.Tensor, costs: torch.Tensor, factors: torch.Tensor, format: Format) -> torch.Tensor:
    peak_levels = format.grid.peak_levels
    highest, lowest = groups.amax(1, keepdim=True), groups.amin(1, keepdim=True)
    peaks = torch.where(highest > -lowest, highest, lowest)
    peaks = peaks if peak_levels[0] < 0 else peaks.abs()
    trials = format.stored(peaks * factors / _on_device(peak_levels, peaks.device)[:, None, None, None])
    exact = groups / (trials / factors)
    squares = exact.sub_(_nearest(exact.clone(), format.magnitudes, format.bounds(1, groups.device))).square_()
    # Relative to the first trial's scale, since the square of a scale can leave the range of float32.
    errors = (costs @ squares) * (trials / trials[0]).square()
    return trials.gather(0, errors.min(0, keepdim=True).indices)[0]
