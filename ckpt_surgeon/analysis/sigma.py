"""The standard deviation of conv1d weights, or of any other tensors, against their peers."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isfinite, nan, sqrt
from statistics import median_low

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles, selectors
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import natural, starred
from ckpt_surgeon.core.tensor import band_rows, spans
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.workers import in_parallel

THRESHOLD = 1.5
MIN_PEERS = 5
DISPUTED = (
    "Rescaling is disputed: one published test found worse perplexity, another mixed results. Compare with 'eval'."
)


@dataclass
class Measurement:
    module: Module
    layer: int | None
    sigma: float
    baseline: float = nan  # the lower median of its peers, or the same layer's sigma in the reference
    flagged: bool = False
    borderline: bool = False

    @property
    def name(self) -> str:
        return self.module.tensor_name(self.module.weight_part)

    @property
    def ratio(self) -> float:
        return self.sigma / self.baseline if self.baseline else nan


@dataclass
class Audit:
    peer_groups: dict[str, list[Measurement]]  # by their common name, with * for the layer
    match: str | Sequence[str] | None
    threshold: float
    against_reference: bool
    remarks: list[Remark]

    @property
    def entries(self) -> list[Measurement]:
        return [entry for entries in self.peer_groups.values() for entry in entries]


def sigma_of(module: Module) -> float:
    """The standard deviation of the decoded values. Bands are merged in float64, by Chan's formula."""
    values = weights.decode(module)
    count, mean, squares = 0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for start, stop in spans(values.height if values.size else 0, band_rows(values.width)):
            band = values.floats(start, stop).astype(np.float64)
            band_mean = float(band.mean())
            shift, total = band_mean - mean, count + band.size
            squares += float(((band - band_mean) ** 2).sum()) + shift * shift * count * band.size / total
            count, mean = total, mean + shift * band.size / total
    return sqrt(squares / count) if count else nan


def audit(
    checkpoint: Checkpoint,
    match: str | Sequence[str] | None = None,
    threshold: float = THRESHOLD,
    reference: Checkpoint | None = None,
) -> Audit:
    if not (isfinite(threshold) and threshold > 1):
        raise SurgeonError(f"The threshold is a ratio above 1, not {threshold}.")
    remarks: list[Remark] = []
    if match:
        wanted = selectors.listed(match)
        if wanted and all(selector.startswith("!") for selector in wanted):
            wanted.insert(0, roles.CONV1D)
        modules, _, remarks = selectors.select(checkpoint.modules.values(), wanted)
    else:
        modules = [module for module in checkpoint.modules.values() if module.role == roles.CONV1D]
    if not modules:
        raise SurgeonError(f"{checkpoint.label} has no linear-attention conv1d weights. `match` audits other tensors.")
    modules.sort(key=lambda module: natural(module.name))
    result = Audit({}, match, threshold, reference is not None, remarks)
    for module, sigma in zip(modules, _sigmas(modules), strict=True):
        numbers = [int(piece) for piece in module.name.split(".") if piece.isdecimal()]
        entry = Measurement(module, numbers[0] if numbers else None, sigma)
        result.peer_groups.setdefault(starred(module.name), []).append(entry)
    if broken := [entry.name for entry in result.entries if not isfinite(entry.sigma)]:
        raise SurgeonError(f"{broken[0]} is empty, or holds NaN or infinity. See 'check --values'.")
    if reference:
        twins = [_twin(entry.module, checkpoint, reference) for entry in result.entries]
        for entry, sigma in zip(result.entries, _sigmas(twins), strict=True):
            entry.baseline = sigma
    for pattern, entries in result.peer_groups.items():
        _flag_outliers(result, pattern, entries)
    return result


def _sigmas(modules: list[Module]) -> list[float]:
    return in_parallel(lambda module, advance: sigma_of(module), modules)


def _twin(module: Module, checkpoint: Checkpoint, reference: Checkpoint) -> Module:
    twin = reference.counterpart(module, checkpoint)
    if twin is None or twin.shape != module.shape:
        raise SurgeonError(f"The reference {reference.label} has no {module.name} of shape {list(module.shape)}.")
    return twin


def _flag_outliers(result: Audit, pattern: str, entries: list[Measurement]) -> None:
    if not result.against_reference:
        middle = median_low(entry.sigma for entry in entries)
        for entry in entries:
            entry.baseline = middle
        if len(entries) < MIN_PEERS:
            text = f"{pattern}: the rule needs {MIN_PEERS} peers and has {len(entries)}, so none is flagged."
            result.remarks.append(Remark.note(text))
            return
        if _climbs(entries):
            text = f"{pattern}: sigma climbs with depth, so high ratios in late layers may be the trend, not drift."
            result.remarks.append(Remark.note(text))
    for entry in entries:
        ratio = _larger_over_smaller(entry.sigma, entry.baseline) if result.against_reference else entry.ratio
        entry.flagged = ratio > result.threshold
        entry.borderline = not entry.flagged and ratio > 1 + (result.threshold - 1) * 0.75


def _larger_over_smaller(first: float, second: float) -> float:
    """Against a reference, a sigma that is too low counts too."""
    smaller, larger = sorted((first, second))
    if smaller:
        return larger / smaller
    return inf if larger else 1


def _climbs(entries: list[Measurement]) -> bool:
    """Whether sigma has a high rank correlation with depth, and rises by more than noise."""
    sigmas = np.array([entry.sigma for entry in entries])
    third = len(sigmas) // 3
    ranks = sigmas.argsort(kind="stable").argsort()
    rising = np.corrcoef(np.arange(len(sigmas)), ranks)[0, 1] > 0.75
    first, middle, last = (np.median(part) for part in (sigmas[:third], sigmas[third:-third], sigmas[-third:]))
    return bool(rising and middle > 1.05 * first and last > 1.05 * middle)
