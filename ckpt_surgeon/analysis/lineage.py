"""Whether two checkpoints hold the same model: by shapes and sampled values, or by a digest."""

import json
from collections.abc import Sequence
from hashlib import sha256
from math import hypot, sqrt
from statistics import median
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import natural
from ckpt_surgeon.core.operations import casted
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.core.tensor import Stored, Tensor
from ckpt_surgeon.workers import Advance, in_parallel

_LINEAR = (roles.ATTENTION, roles.LINEAR_ATTENTION, roles.SHARED, roles.MLP)
# How many modules of which roles are sampled. conv1d is left out because people rescale it, and routed experts
# because a donor need not have them.
_SAMPLE_COUNTS = {
    _LINEAR: 64,
    (roles.EMBEDDING, roles.LM_HEAD): 2,
    (roles.ROUTER, roles.RECURRENT_STATE): 12,
    (roles.NORM,): 16,
}
_BF16_ROUNDING = 2.0**-8
# llmcompressor moves norm weights, which are stored as offsets from 1, by up to 0.004.
_NORM_ROUNDING = 0.008
_RELATED_COSINE = 0.5


class SampledModule(NamedTuple):
    name: str
    role: str
    cosine: float | None  # None for vectors such as norms, which look alike in any two models
    differs: bool  # by more than quantization and rounding explain
    rescaled: bool  # column by column, as AWQ and SmoothQuant do


class SampleComparison(NamedTuple):
    samples: list[SampledModule]

    @property
    def cosine(self) -> float | None:
        cosines = [sample.cosine for sample in self.samples if sample.cosine is not None]
        return median(cosines) if cosines else None

    @property
    def unrelated(self) -> bool:
        return self.cosine is not None and self.cosine < _RELATED_COSINE

    @property
    def unrelated_samples(self) -> list[SampledModule]:
        linear = [sample for sample in self.samples if sample.role in _LINEAR]
        return [sample for sample in linear if sample.cosine is not None and sample.cosine < _RELATED_COSINE]

    @property
    def differing(self) -> list[SampledModule]:
        return [sample for sample in self.samples if sample.differs]

    @property
    def smoothed(self) -> list[SampledModule]:
        """The layers whose scales were moved into the norms before them."""
        norms_differ = any(sample.role == roles.NORM for sample in self.differing)
        return [sample for sample in self.samples if sample.rescaled and norms_differ]


def oriented_like(twin: Module, module: Module) -> Module:
    """The twin, transposed if need be. GPT-2's linear layers have one orientation in 16 bits, and another quantized."""
    layouts = (twin.place.layout, module.place.layout)
    if set(layouts) != {Layout.TRANSPOSED, Layout.TURNED} or not weights.decodable(twin):
        return twin
    return stacks.turned(twin.stored_as(FLOAT, {"weight": casted(weights.decode(twin), "F32")}), layouts[1])


def shape_conflict(base: Checkpoint, other: Checkpoint, taken: Sequence[Module]) -> str | None:
    """The first difference in the trunk's shapes or depth. The base may lack the modules `taken` from the other."""
    taken_names = {module.name for module in taken}
    for module in base.modules.values():
        twin = other.counterpart(module, base)
        if not twin or twin.name in taken_names or module.place.mtp or module.role == roles.VISION:
            continue
        if module.has_known_shape and twin.has_known_shape and oriented_like(twin, module).shape != module.shape:
            return f"{module.name} has shape {list(twin.shape)} in the one and {list(module.shape)} in the other"
    their_layers = _trunk_layers(list(other.modules.values()))
    our_layers = _trunk_layers([*base.modules.values(), *taken])
    # A checkpoint that holds only some submodels of the other may well have fewer layers.
    are_comparable = len(base.submodels) == len(other.submodels) or not base.submodels
    if their_layers and are_comparable and len(our_layers) != len(their_layers):
        return f"they have {len(their_layers)} and {len(our_layers)} layers"
    return None


def _trunk_layers(modules: list[Module]) -> set[int | None]:
    return {module.place.layer for module in modules if not module.place.mtp} - {None}


def compare(base: Checkpoint, other: Checkpoint) -> SampleComparison:
    pairs: dict[tuple[str, ...], list[tuple[Module, Module]]] = {kinds: [] for kinds in _SAMPLE_COUNTS}
    by_role = {role: pairs[kinds] for kinds in _SAMPLE_COUNTS for role in kinds}
    for module in base.modules.values():
        if module.role in by_role and not module.place.mtp and (twin := other.counterpart(module, base)):
            usable = weights.decodable(module) and weights.decodable(twin)
            if usable and (twin := oriented_like(twin, module)).shape == module.shape and module.parameters:
                by_role[module.role].append((module, twin))
    chosen = [pair for kinds, limit in _SAMPLE_COUNTS.items() for pair in _spread(pairs[kinds], limit)]
    return SampleComparison(in_parallel(lambda pair, _: _compare(*pair), chosen, 8))


def _spread(pairs: list[tuple[Module, Module]], limit: int) -> list[tuple[Module, Module]]:
    """At most `limit` pairs, evenly spread over the kinds of module and over the layers."""
    pairs = sorted(pairs, key=lambda pair: (pair[0].place.path, natural(pair[0].name)))
    if len(pairs) <= limit:
        return pairs
    return [pairs[step * (len(pairs) - 1) // (limit - 1)] for step in range(limit)]


def _finite_sample(module: Module) -> Array:
    return np.nan_to_num(weights.sample(module), posinf=0, neginf=0).astype(np.float64)


def _compare(module: Module, twin: Module) -> SampledModule:
    ours, theirs = _finite_sample(module), _finite_sample(twin)
    our_norm, their_norm = sqrt((ours**2).sum()), sqrt((theirs**2).sum())
    if not (our_norm or their_norm):
        return SampledModule(module.name, module.role, cosine=None, differs=False, rescaled=False)
    difference = ours - theirs
    if len(module.shape) < 2:
        allowed = 2 * _BF16_ROUNDING * np.abs(ours) + (_NORM_ROUNDING if module.role == roles.NORM else 0)
        differs = bool((np.abs(difference) > allowed).any())
        return SampledModule(module.name, module.role, cosine=None, differs=differs, rescaled=False)

    cosine = float((ours * theirs).sum()) / (our_norm * their_norm) if our_norm and their_norm else 0.0
    distance = sqrt((difference**2).sum())
    tolerance = hypot(weights.usual_error(module), weights.usual_error(twin))
    # Fit one factor to each column. That explains much of the distance only if the inputs were really rescaled.
    column_squares = np.maximum((theirs**2).sum(axis=0), 1e-30)
    explained = sqrt(((difference * theirs).sum(axis=0) ** 2 / column_squares).sum())
    rescaled = len(ours) >= 32 and cosine > _RELATED_COSINE and explained > max(0.05 * their_norm, 0.35 * distance)
    return SampledModule(module.name, module.role, cosine, distance > tolerance * max(our_norm, their_norm), rescaled)


def fingerprint(checkpoint: Checkpoint) -> str:
    """Hash the settings and every byte of every tensor, so that a copy on another machine gives the same.

    A tensor on the Hub is not downloaded for this: its commit and its place stand for its bytes.
    """
    remote = {file for each in checkpoint.sources if each.source.path is None for file in each.source.files.values()}

    def digest_of(tensor: Tensor, advance: Advance) -> str:
        digest, origin = sha256(ascii([tensor.dtype, tensor.shape]).encode()), tensor.origin
        if not any(leaf.origin[0] in remote for leaf in tensor.leaves()):
            for chunk in tensor.chunks():
                digest.update(chunk.data)
                advance(len(chunk))
        elif isinstance(origin, Stored):
            digest.update(ascii([origin.file.stamp, origin.offset]).encode())
        else:
            digest.update(ascii([origin.op.fingerprint(), [digest_of(t, advance) for t in origin.inputs]]).encode())
        return digest.hexdigest()

    tensors = checkpoint.tensors
    digests = dict(zip(tensors, in_parallel(digest_of, list(tensors.values())), strict=True))
    return sha256(json.dumps([checkpoint.settings, digests], sort_keys=True).encode()).hexdigest()
