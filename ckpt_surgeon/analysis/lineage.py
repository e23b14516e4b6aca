"""Whether two checkpoints hold the same model, judged by shapes and sampled values."""

from collections.abc import Set
from math import hypot, sqrt
from statistics import median
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import natural
from ckpt_surgeon.workers import in_parallel

_LINEAR = (roles.ATTENTION, roles.LINEAR_ATTENTION, roles.SHARED, roles.MLP)
# conv1d is left out, since people rescale it; routed experts, since a donor's need not be there at all.
_SAMPLES = {_LINEAR: 64, (roles.EMBEDDING, roles.HEAD): 2, (roles.ROUTER, roles.RECURRENT_STATE): 12, (roles.NORM,): 16}
_ROUNDING = 2.0**-8
# llmcompressor moves norm weights, which are stored as offsets from 1, by up to 0.004.
_NORM_ROUNDING = 0.008
_RELATED_COSINE = 0.5


class Sample(NamedTuple):
    name: str
    role: str
    cosine: float | None  # of matrices; vectors such as norms look alike in any two models
    differs: bool  # by more than quantization and rounding explain
    rescaled: bool  # column by column, as AWQ and SmoothQuant do


class Lineage(NamedTuple):
    samples: list[Sample]

    @property
    def cosine(self) -> float | None:
        cosines = [sample.cosine for sample in self.samples if sample.cosine is not None]
        return median(cosines) if cosines else None

    @property
    def unrelated(self) -> bool:
        return self.cosine is not None and self.cosine < _RELATED_COSINE

    @property
    def unrelated_samples(self) -> list[Sample]:
        return [s for s in self.samples if s.role in _LINEAR and s.cosine is not None and s.cosine < _RELATED_COSINE]

    @property
    def differing(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.differs]

    @property
    def smoothed(self) -> list[Sample]:
        """Scales were moved between the norms and the layers that follow them."""
        moved = any(sample.role == roles.NORM for sample in self.differing)
        return [sample for sample in self.samples if sample.rescaled and moved]


def shape_conflict(base: Checkpoint, other: Checkpoint, replaced: Set[object]) -> str | None:
    """The first difference in the trunk's shapes or depth. The places to be `replaced` may be damaged or absent."""
    for module in base.modules.values():
        twin = None if module.place.key in replaced else other.by_place.get(module.place.key)
        if twin and twin.shape != module.shape and not module.place.mtp and module.role != roles.VISION:
            known = all(m.scheme.codec.understood and not m.flaw for m in (module, twin))
            if known:
                return f"{module.name} has shape {list(twin.shape)} in the one and {list(module.shape)} in the other"
    ours, theirs = ({m.place.layer for m in c.modules.values() if not m.place.mtp} - {None} for c in (base, other))
    ours |= {other.by_place[key].place.layer for key in replaced} & theirs
    return f"they have {len(theirs)} and {len(ours)} layers" if theirs and len(ours) != len(theirs) else None


def compare(base: Checkpoint, other: Checkpoint) -> Lineage:
    pairs: dict[tuple[str, ...], list[tuple[Module, Module]]] = {kinds: [] for kinds in _SAMPLES}
    by_role = {role: pairs[kinds] for kinds in _SAMPLES for role in kinds}
    for module in base.modules.values():
        if module.role in by_role and not module.place.mtp and (twin := other.by_place.get(module.place.key)):
            usable = weights.decodable(module) and weights.decodable(twin)
            if usable and twin.shape == module.shape and module.parameters:
                by_role[module.role].append((module, twin))
    chosen = [pair for kinds, limit in _SAMPLES.items() for pair in _spread(pairs[kinds], limit)]
    return Lineage(in_parallel(lambda pair, _: _compare(*pair), chosen, 8))


def _spread(pairs: list[tuple[Module, Module]], limit: int) -> list[tuple[Module, Module]]:
    """Some of every kind of module, from the first layer to the last."""
    pairs = sorted(pairs, key=lambda pair: (pair[0].place.path, natural(pair[0].name)))
    return pairs if len(pairs) <= limit else [pairs[i * (len(pairs) - 1) // (limit - 1)] for i in range(limit)]


def _compare(module: Module, twin: Module) -> Sample:
    ours, theirs = (np.nan_to_num(weights.sample(m), posinf=0, neginf=0).astype(np.float64) for m in (module, twin))
    sizes = sqrt((ours**2).sum()), sqrt((theirs**2).sum())
    if not max(sizes):
        return Sample(module.name, module.role, None, False, False)
    if len(module.shape) < 2:
        slack = _NORM_ROUNDING * (module.role == roles.NORM) + 2 * _ROUNDING * np.abs(ours)
        return Sample(module.name, module.role, None, bool((np.abs(ours - theirs) > slack).any()), False)
    cosine = float((ours * theirs).sum()) / (sizes[0] * sizes[1]) if min(sizes) else 0.0
    distance = sqrt(((ours - theirs) ** 2).sum())
    tolerance = hypot(*(m.scheme.codec.usual_error(m.scheme.bits) for m in (module, twin)))
    # One factor for each input explains much of the distance only if the inputs were really rescaled.
    energy = (theirs**2).sum(axis=0)
    explained = float(((((ours - theirs) * theirs).sum(axis=0)) ** 2 / np.maximum(energy, 1e-30)).sum())
    rescaled = len(ours) >= 32 and cosine > _RELATED_COSINE and explained > max(0.05 * sizes[1], 0.35 * distance) ** 2
    return Sample(module.name, module.role, cosine, distance > tolerance * max(sizes), rescaled)
