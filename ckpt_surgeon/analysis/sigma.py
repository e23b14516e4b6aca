"""The standard deviation of conv1d weights, or of any other family of tensors, against their peers."""

from dataclasses import dataclass
from math import inf, isfinite, nan, sqrt
from statistics import median_low

import numpy as np

from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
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
class Entry:
    module: Module
    family: str
    layer: int | None
    sigma: float
    baseline: float = nan  # the lower median of the family, or the same layer's sigma in the reference
    flagged: bool = False
    borderline: bool = False

    @property
    def name(self) -> str:
        part = self.module.weight_part
        return f"{self.module.name}.{part}" if part else self.module.name

    @property
    def ratio(self) -> float:
        return self.sigma / self.baseline if self.baseline else nan


@dataclass
class Audit:
    families: dict[str, list[Entry]]
    threshold: float
    against_reference: bool
    notes: list[str]

    @property
    def entries(self) -> list[Entry]:
        return [entry for family in self.families.values() for entry in family]


def sigma_of(module: Module) -> float:
    """Of the decoded values, in float64."""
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
    checkpoint: Checkpoint, match: str | None = None, threshold: float = THRESHOLD, reference: Checkpoint | None = None
) -> Audit:
    if not (isfinite(threshold) and threshold > 1):
        raise SurgeonError(f"The threshold is a ratio above 1, not {threshold}.")
    modules = checkpoint.select(match) if match else [m for m in checkpoint.modules.values() if m.role == roles.CONV1D]
    if not modules:
        raise SurgeonError(f"{checkpoint.label} has no linear-attention conv1d weights. `match` audits other tensors.")
    modules.sort(key=lambda module: natural(module.name))
    result = Audit({}, threshold, reference is not None, [])
    for module, sigma in zip(modules, _sigmas(modules), strict=True):
        family, numbers = starred(module.name), [int(n) for n in module.name.split(".") if n.isdecimal()]
        result.families.setdefault(family, []).append(Entry(module, family, numbers[0] if numbers else None, sigma))
    if broken := [entry.name for entry in result.entries if not isfinite(entry.sigma)]:
        raise SurgeonError(f"{broken[0]} is empty, or holds NaN or infinity. See 'check --values'.")
    if reference:
        for entry, sigma in zip(
            result.entries, _sigmas([_twin(e.module, reference) for e in result.entries]), strict=True
        ):
            entry.baseline = sigma
    for family, entries in result.families.items():
        _judge(result, family, entries)
    return result


def _sigmas(modules: list[Module]) -> list[float]:
    return in_parallel(lambda module, advance: sigma_of(module), modules)


def _twin(module: Module, reference: Checkpoint) -> Module:
    twin = reference.by_place.get(module.place.key)
    if twin is None or twin.shape != module.shape:
        raise SurgeonError(f"The reference {reference.label} has no {module.name} of shape {list(module.shape)}.")
    return twin


def _judge(result: Audit, family: str, entries: list[Entry]) -> None:
    if not result.against_reference:
        middle = median_low(entry.sigma for entry in entries)
        for entry in entries:
            entry.baseline = middle
        if len(entries) < MIN_PEERS:
            result.notes.append(
                f"{family}: the rule needs {MIN_PEERS} peers and has {len(entries)}, so none is flagged."
            )
            return
        if _climbs(entries):
            result.notes.append(
                f"{family}: sigma climbs with depth, so high ratios in late layers may be the trend, not drift."
            )
    for entry in entries:
        # Against a reference, drift has two directions.
        low, high = sorted((entry.sigma, entry.baseline))
        drift = (high / low if low else inf if high else 1) if result.against_reference else entry.ratio
        entry.flagged = drift > result.threshold
        entry.borderline = not entry.flagged and drift > 1 + (result.threshold - 1) * 0.75


def _climbs(entries: list[Entry]) -> bool:
    """A high rank correlation with depth, and a rise that is more than noise."""
    sigmas = np.array([entry.sigma for entry in entries])
    third = len(sigmas) // 3
    ranks = sigmas.argsort(kind="stable").argsort()
    rising = np.corrcoef(np.arange(len(sigmas)), ranks)[0, 1] > 0.75
    first, middle, last = (np.median(part) for part in (sigmas[:third], sigmas[third:-third], sigmas[-third:]))
    return bool(rising and middle > 1.05 * first and last > 1.05 * middle)
