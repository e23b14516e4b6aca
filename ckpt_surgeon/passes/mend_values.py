"""The mends for faults that show only in values, and that the checkpoint alone can undo."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.magnitudes import fused_scale_sharers
from ckpt_surgeon.checks.norms import Shift, head_shift
from ckpt_surgeon.codecs.table import split_name
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.dtypes import Array, from_float
from ckpt_surgeon.core.finding import Finding, Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import Reciprocal, rewritten
from ckpt_surgeon.core.tensor import Op, Tensor


def mend_values(checkpoint: Checkpoint, findings: list[Finding]) -> tuple[Checkpoint, list[Finding]]:
    """The mended checkpoint, and the findings that remain."""
    remaining = list(findings)
    for code, mend in _MENDS.items():
        subjects = [subject for finding in findings if finding.code == code for subject in finding.subjects]
        if subjects and (mended := mend(checkpoint, subjects)):
            checkpoint, remaining = mended, [finding for finding in remaining if finding.code != code]
    return checkpoint, remaining


def shifted_back(shift: Shift) -> list[Module]:
    op = Subtract(shift.amount)
    return [norm.with_parts(**{norm.weight_part: rewritten(norm.weight, op)}) for norm in shift.norms]


@dataclass(frozen=True)
class Subtract(Op):
    amount: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        return from_float(inputs[0].floats(start, stop) - np.float32(self.amount), inputs[0].dtype)


def _mend_trunk_norms(checkpoint: Checkpoint, names: list[str]) -> Checkpoint:
    return checkpoint.edit("mend_norms", put=shifted_back(Shift([checkpoint.modules[name] for name in names], 1)))


def _mend_head_norms(checkpoint: Checkpoint, names: list[str]) -> Checkpoint | None:
    shift = head_shift(checkpoint, checkpoint.mtp_modules)
    return checkpoint.edit("mend_norms", put=shifted_back(shift)) if shift else None


def _mend_tied_head(checkpoint: Checkpoint, names: list[str]) -> Checkpoint:
    return checkpoint.edit(
        "mend_config", config=untied(checkpoint.config), parameters={"findings": ["tied-head-differs"]}
    )


def _mend_inverted_scales(checkpoint: Checkpoint, tensor_names: list[str]) -> Checkpoint:
    mended: dict[str, Module] = {}
    for name, part in map(split_name, tensor_names):
        module = mended.get(name, checkpoint.modules[name])
        mended[name] = module.with_parts(**{part: rewritten(module.parts[part], Reciprocal())})
    # Whether fused modules share their scale could not be judged while it was inverted.
    return _mend_unshared_scales(checkpoint.edit("mend_inverted_scales", put=mended.values()), list(mended))


def _mend_unshared_scales(checkpoint: Checkpoint, names: list[str]) -> Checkpoint:
    chosen = [module for name in names if not (module := checkpoint.modules[name]).flaw]
    shared = [
        module for matrix in fused_scale_sharers(chosen) for module in matrix[0].scheme.codec.with_shared_scale(matrix)
    ]
    changed = [module for module in shared if module is not checkpoint.modules[module.name]]
    if not changed:
        return checkpoint
    remark = Remark.note(
        "To share a global scale, FP8 scales are rounded again, which moves those weights by about 3%."
    )
    return checkpoint.edit("mend_unshared_scales", put=changed).with_remarks(remark)


def _mend_zero_points(checkpoint: Checkpoint, names: list[str]) -> Checkpoint | None:
    """None if the true zero points of some module cannot be told."""
    mended = []
    for module in checkpoint.modules.values():
        result = module if module.flaw else module.scheme.codec.with_true_zero_points(module)
        if result is None:
            return None
        if result is not module:
            mended.append(result)
    return checkpoint.edit("mend_zero_points", put=mended) if mended else checkpoint


_MENDS: dict[str, Callable[[Checkpoint, list[str]], Checkpoint | None]] = {
    # The head comes first, since it is judged beside the trunk as that was found.
    "mtp-norms-shifted": _mend_head_norms,
    "norms-shifted": _mend_trunk_norms,
    "tied-head-differs": _mend_tied_head,
    "global-scale-inverted": _mend_inverted_scales,
    "global-scales-unshared": _mend_unshared_scales,
    "zero-point": _mend_zero_points,
}
