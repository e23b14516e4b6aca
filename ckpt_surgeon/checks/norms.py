"""Norms that hold the gain 1 + w, as MLX and GGUF store it, in a family whose engines add the 1 themselves.

A head may also have had the 1 subtracted twice. Only means are judged. The thresholds rest on tiny trained models,
and on MLX projects' reports of -0.7 to -0.2 for the two `pre_fc_norm`s of the 27B and 35B heads.
"""

from collections.abc import Iterable, Iterator
from statistics import median
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.other_kinds import is_mlx
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import grouped
from ckpt_surgeon.core.operations import Subtract, rewritten

# Trained norms grow with depth, and the last ones pass 1 in sound releases. The first layers' stay near 0.
_FIRST_LAYERS = 4
# A norm with a lower mean than this is taken to hold w, since such a low gain is unheard of.
_LOWEST_GAIN = 0.6
# The exception: the two norms that damp an MTP head's inputs, whose w is at most a little above 0.
_LOWEST_INPUT_GAIN = 0.15
# What one norm has to show, alone, to count as shifted.
_CLEAR_SHIFT = 0.8

_TRAINED_DRIFT = 0.1

Means = list[tuple[Module, float]]


class Shift(NamedTuple):
    norms: list[Module]
    amount: int  # what they hold beyond w: 1 or -1

    @property
    def description(self) -> str:
        return "1 + w, as MLX stores them" if self.amount > 0 else "w - 1, as after a conversion that was done twice"

    def undone(self) -> list[Module]:
        """The norms with w in them again."""
        return [m.with_parts(**{m.weight_part: rewritten(m.weight, Subtract(self.amount))}) for m in self.norms]


def trunk_norm_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Findings on shifted norms in the trunk. Of a sound model, this reads only the first layers' norms."""
    if trunk := shifted_trunk_norms(checkpoint):
        yield _finding("error", "norms-shifted", Shift(trunk, 1))


def mtp_norm_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    if not is_mlx(checkpoint) and (shift := mtp_shift(checkpoint, checkpoint.mtp_modules)):
        yield _finding("warning", "mtp-norms-shifted", shift)


def _finding(severity: Severity, code: str, shift: Shift) -> Finding:
    text = f"norms that hold {shift.description}, while engines expect w and add 1 to it"
    return Finding(severity, code, text, tuple(module.name for module in shift.norms))


def shift_from_original(pairs: list[tuple[Module, Module]], original: Checkpoint) -> Shift | None:
    """The norms that stand 1 above or below the original's, in any family. `pairs` has each module with its twin."""
    norms = [(own, twin) for own, twin in pairs if own.role == roles.NORM and own.shape == twin.shape]
    readable = (pair for pair in norms if all(map(weights.decodable, pair)))
    with_weight = ((own, twin) for own, twin in readable if own.parameters and own.weight_part != "bias")
    kinds = grouped(with_weight, lambda pair: (pair[0].place.mtp, pair[0].place.path))
    # A converter shifts norms by name, so one of each kind tells whether to read the others.
    for amount in (1, -1):
        suspects = (pair for kind in kinds.values() if _stands_apart(*kind[0], amount) for pair in kind)
        if shifted := [own for own, twin in suspects if _stands_apart(own, twin, amount)]:
            is_original_sound = not shifted_trunk_norms(original) and not mtp_shift(original, original.mtp_modules)
            return Shift(shifted, amount) if is_original_sound and not is_mlx(original) else None
    return None


def _stands_apart(norm: Module, twin: Module, amount: int) -> bool:
    """Whether most elements differ by `amount`. Training and smoothing move each element on its own."""
    with np.errstate(all="ignore"):
        return bool(np.median(np.abs(weights.sample(norm) - weights.sample(twin) - amount)) < _TRAINED_DRIFT)


def shifted_trunk_norms(checkpoint: Checkpoint) -> list[Module]:
    trunk = checkpoint.trunk_modules
    first = _means(checkpoint, (m for m in trunk if m.place.layer is not None and m.place.layer < _FIRST_LAYERS))
    if not first or median(mean for _, mean in first) < _LOWEST_GAIN:
        return []
    # AWQ and SmoothQuant move scales into the norms before linear layers, but never into those of queries and keys.
    unscaled = [mean for module, mean in first if module.name.endswith(("q_norm", "k_norm"))]
    if checkpoint.is_quantized and min(unscaled, default=0) < _LOWEST_GAIN:
        return []
    # A converter shifts norms by name, and may have missed a kind.
    by_path = grouped(_means(checkpoint, trunk), lambda pair: pair[0].place.path)
    shifted_kinds = [kind for kind in by_path.values() if median(mean for _, mean in kind) >= _LOWEST_GAIN]
    return [module for kind in shifted_kinds for module, _ in kind]


def mtp_shift(checkpoint: Checkpoint, head: Iterable[Module]) -> Shift | None:
    """The norms of an MTP head that are shifted by 1, if it is to serve this checkpoint."""
    means = _means(checkpoint, head)
    inputs = [(module, mean) for module, mean in means if module.place.path.startswith("pre_fc_norm")]
    others = [(module, mean) for module, mean in means if not module.place.path.startswith("pre_fc_norm")]
    if not inputs or not others:
        return None
    if max(mean for _, mean in inputs) <= -_CLEAR_SHIFT and min(mean for _, mean in others) <= -_LOWEST_GAIN:
        return Shift([module for module, _ in means], -1)
    raised = _raised_in_mtp_head(checkpoint, inputs, others)
    return Shift(raised, 1) if raised else None


def _raised_in_mtp_head(checkpoint: Checkpoint, inputs: Means, others: Means) -> list[Module]:
    """The norms of an MTP head that hold 1 + w. Converters have added 1 to all of them, and also to only some."""
    lowest_input, lowest_other = min(mean for _, mean in inputs), min(mean for _, mean in others)
    if lowest_input >= _LOWEST_INPUT_GAIN and lowest_other >= _LOWEST_GAIN:
        return [module for module, _ in (*inputs, *others)]
    if lowest_other >= _CLEAR_SHIFT:
        return [module for module, _ in others]
    # Some norms hold w. Each of the rest is judged alone, and one outlier is not enough.
    shifted = [module for module, mean in inputs if mean >= _CLEAR_SHIFT]
    high = [(module, mean) for module, mean in others if mean >= _CLEAR_SHIFT]
    shifted += [module for module, mean in high if mean - _highest_in_trunk(checkpoint, module) >= _CLEAR_SHIFT]
    return shifted if len(shifted) > 1 else []


def _highest_in_trunk(checkpoint: Checkpoint, norm: Module) -> float:
    peers = (module for module in checkpoint.trunk_modules if module.place.path == norm.place.path)
    return max((mean for _, mean in _means(checkpoint, peers)), default=float("inf"))


def _means(checkpoint: Checkpoint, modules: Iterable[Module]) -> Means:
    """The mean of each norm that this family stores as offsets from 1. Damaged ones are left to other checks."""
    family = checkpoint.family
    if not family:
        return []
    norms = [m for m in modules if family.stores_offset(m) and not m.scheme.quantized and m.weight.size]
    with np.errstate(all="ignore"):
        means = [(module, float(module.weight.floats().mean())) for module in norms]
    return [(module, mean) for module, mean in means if abs(mean) < 100]
