"""Mending what the checkpoint alone can mend. Each mend is a pass of its own in the manifest."""

from ckpt_surgeon.diagnose.check import check, check_model
from ckpt_surgeon.diagnose.dimensions import Stock, applied
from ckpt_surgeon.diagnose.prefixes import surplus_prefixes
from ckpt_surgeon.diagnose.schemes import misdeclared, mixed_groups, untargeted_head
from ckpt_surgeon.diagnose.zero_points import judge
from ckpt_surgeon.formats import gptq, weights
from ckpt_surgeon.formats.assembly import assemble
from ckpt_surgeon.formats.layout import declare, with_dtype
from ckpt_surgeon.model.blueprint import Unstated
from ckpt_surgeon.model.checkpoint import Checkpoint
from ckpt_surgeon.model.config import quantization_of, untied, with_quantization, with_setting
from ckpt_surgeon.model.expected import mtp_depth
from ckpt_surgeon.model.finding import Finding
from ckpt_surgeon.model.module import WEIGHTS
from ckpt_surgeon.passes.general import renamed
from ckpt_surgeon.storage.opening import all_equal

_BLOCKING = ("file-missing", "file-unreadable", "index-outside", "config-missing", "config-unreadable")
# Any save mends these, since it writes a true index, clean JSON and only the model's tensors.
_MENDED_BY_SAVING = {
    *("index-unreadable", "index-missing", "index-wrong-file", "index-phantom", "index-metadata"),
    *("index-unlisted-file", "index-unlisted-tensor", "stray-weights", "duplicate-tensor", "stale-tensor"),
    *("config-encoding", "config-copies-disagree"),
}


def repair(checkpoint: Checkpoint, in_values: list[Finding]) -> tuple[Checkpoint, list[Finding], list[Finding]]:
    """The mended checkpoint, the faults that are mended, and those that remain. `in_values` is from `check_values`."""
    inventory = checkpoint._base
    found = [finding for finding in (*check(checkpoint), *in_values) if finding.severity != "note"]
    if unreadable := [finding for finding in found if finding.severity == "error" and finding.code in _BLOCKING]:
        return (
            checkpoint,
            [],
            unreadable + [f for f in found if f not in unreadable and f.code not in _MENDED_BY_SAVING],
        )
    in_model = set(check_model(checkpoint))
    by_saving = [finding for finding in found if finding.code in _MENDED_BY_SAVING]
    if not inventory.index and not all(
        all_equal(inventory.tensors[n], copies) for n, copies in inventory.duplicates.items()
    ):
        by_saving = [finding for finding in by_saving if finding.code != "duplicate-tensor"]
    if by_saving:
        checkpoint = checkpoint.edit("mend_files", parameters={"findings": sorted({f.code for f in by_saving})})
    zero_points = {name for finding in found if finding.code == "zero-point" for name in finding.subjects}
    checkpoint, unclear = _zero_points(checkpoint, zero_points)
    for mend in (_prefixes, _stale_parts, _dimensions, _settings, _fused_groups, _schemes):
        checkpoint = mend(checkpoint)
    remaining = [finding for finding in check_model(checkpoint) if finding.severity != "note"] + [
        finding
        for finding in found
        if finding not in in_model
        and finding not in by_saving
        and (finding.code != "zero-point" or unclear & {*finding.subjects})
    ]
    lasting = {finding.code for finding in remaining}
    return checkpoint, [finding for finding in found if finding.code not in lasting], remaining


def _prefixes(checkpoint: Checkpoint) -> Checkpoint:
    if not (names := surplus_prefixes(checkpoint)):
        return checkpoint
    result = renamed(checkpoint, names, "mend_prefixes", {})
    # Under their true names, the config may have more to say about the modules.
    return result._with(modules=assemble(result.tensors, result.config, result._base.quantization_copies))


def _stale_parts(checkpoint: Checkpoint) -> Checkpoint:
    cleaned = []
    for module in checkpoint.modules.values():
        if module.flaw and module.flaw.code == "stale-tensor":
            stored = [part for part in WEIGHTS if part in module.parts]
            main = stored[0] if module.scheme.quantized else stored[-1]
            parts = {p: t for p, t in module.parts.items() if weights.belongs(p, main, module.parts[main].dtype)}
            cleaned.append(module._replace(parts=parts, flaw=None))
    return checkpoint.edit("mend_stale_tensors", put=cleaned) if cleaned else checkpoint


def _dimensions(checkpoint: Checkpoint) -> Checkpoint:
    try:
        changes = Stock(checkpoint, checkpoint._family).corrections() if checkpoint._family else {}
    except Unstated:
        changes = {}
    return (
        checkpoint.edit("mend_dimensions", config=applied(checkpoint.config, changes), parameters=changes)
        if changes
        else checkpoint
    )


def _settings(checkpoint: Checkpoint) -> Checkpoint:
    config, family = checkpoint.config, checkpoint._family
    codes = {finding.code for finding in check_model(checkpoint)} & {"mtp-undeclared", "config-tied", "config-dtype"}
    if "mtp-undeclared" in codes and family and family.mtp_key:
        config = with_setting(config, family.mtp_key, mtp_depth(family, checkpoint._mtp))
    if "config-tied" in codes:
        config = untied(config)
    if "config-dtype" in codes:
        config = with_dtype(config, checkpoint._dtype)
    if quantization := quantization_of(config):
        config = with_quantization(config, quantization) if "quantization_config" in config else config
    return (
        checkpoint.edit("mend_config", config=config, parameters={"findings": sorted(codes)})
        if config != checkpoint.config
        else checkpoint
    )


def _zero_points(checkpoint: Checkpoint, names: set[str]) -> tuple[Checkpoint, set[str]]:
    """Also returns the modules whose true zero points cannot be told."""
    mended = []
    for module in (checkpoint.modules[name] for name in sorted(names)):
        verdict = judge(module)
        if verdict and verdict.kind in ("convention", "damaged"):
            mended.append(gptq.with_symmetric_zeros(module))
        elif verdict and verdict.kind != "unclear":
            shifted = gptq.with_zeros_shifted(module, verdict.step) if verdict.step else module
            mended.append(shifted._replace(scheme=module.scheme._replace(symmetric=False)))
    unclear = names - {module.name for module in mended}
    return checkpoint.edit("mend_zero_points", put=mended) if mended else checkpoint, unclear


def _fused_groups(checkpoint: Checkpoint) -> Checkpoint:
    """Decoding is the one way to a common scheme that changes no value."""
    groups = [group for group in mixed_groups(checkpoint) if all(map(weights.decodable, group))]
    decoded = [weights.as_floats(m, checkpoint._dtype) for group in groups for m in group if m.scheme.quantized]
    return checkpoint.edit("mend_fused_groups", put=decoded) if decoded else checkpoint


def _schemes(checkpoint: Checkpoint) -> Checkpoint:
    wrong = [module for module, _ in misdeclared(checkpoint)] + [head for head in [untargeted_head(checkpoint)] if head]
    if not wrong:
        return checkpoint
    mended = declare(checkpoint, wrong)
    touched = {module.name for module in wrong} | {
        n for n, m in mended.modules.items() if m is not checkpoint.modules[n]
    }
    return mended.edit("mend_schemes", put=[module for name, module in mended.modules.items() if name in touched])
