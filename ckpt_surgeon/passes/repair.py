"""Mending what the checkpoint alone can mend. Each mend is a pass of its own in the manifest."""

import re
from contextlib import suppress

from ckpt_surgeon.checks.check import check, check_model
from ckpt_surgeon.checks.dimensions import ModuleCensus, applied
from ckpt_surgeon.checks.prefixes import lacks_wrapper, surplus_prefixes, wrapped_names
from ckpt_surgeon.checks.schemes import doubled_experts, misdeclared, mixed_groups, scheme_findings
from ckpt_surgeon.checks.structure import malformed_sizes
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.table import without_stale_parts
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import Config, count, quantization_of, untied, with_dtype, with_quantization
from ckpt_surgeon.core.finding import Finding, merged
from ckpt_surgeon.dialects.assembly import assemble
from ckpt_surgeon.dialects.layout import declare, dialect_of
from ckpt_surgeon.engines import advice
from ckpt_surgeon.families.dimensions import MissingDimension
from ckpt_surgeon.passes.adapt import adapt
from ckpt_surgeon.passes.general import renamed
from ckpt_surgeon.storage.read.opening import all_equal

_BLOCKING = ("file-missing", "file-unreadable", "index-outside", "config-missing", "config-unreadable")
# Any save mends these, since it writes a true index, clean JSON and only the model's tensors.
_MENDED_BY_SAVING = {
    *("index-unreadable", "index-missing", "index-wrong-file", "index-phantom", "index-metadata"),
    *("index-unlisted-file", "index-unlisted-tensor", "stray-weights", "duplicate-tensor", "stale-tensor"),
    *("config-encoding", "config-copies-disagree"),
}


def repair(checkpoint: Checkpoint, in_values: list[Finding]) -> tuple[Checkpoint, list[Finding], list[Finding]]:
    """The mended checkpoint, the faults that are mended, and those that remain. `in_values` is from `check_values`."""
    inventory = checkpoint.base
    found = [finding for finding in (*check(checkpoint), *in_values) if finding.severity != "note"]
    if any(finding.severity == "error" and finding.code in _BLOCKING for finding in found):
        return checkpoint, [], [finding for finding in found if finding.code not in _MENDED_BY_SAVING]
    in_model = set(check_model(checkpoint))
    outside = [finding for finding in found if finding not in in_model]
    mendable = set(_MENDED_BY_SAVING)
    if not all(
        all_equal(inventory.tensors[name], inventory.duplicates[name]) for name in inventory.undecided_duplicates()
    ):
        mendable.remove("duplicate-tensor")
    if inventory.index is None and any(finding.code == "scheme-mismatch" for finding in found):
        # No index says which set of weights is the model, and the config speaks against the one that loaders take.
        mendable.remove("stray-weights")
    if codes := sorted({finding.code for finding in outside} & mendable):
        checkpoint = checkpoint.edit("mend_files", parameters={"findings": codes})
    for mend in (_method, _prefixes, _wrapper, _stale_tensors, _dimensions, _settings):
        checkpoint = mend(checkpoint)
    if any(finding.code == "zero-point" for finding in found):
        checkpoint, all_known = _zero_points(checkpoint)
        mendable.update(["zero-point"] * all_known)
    checkpoint = _schemes(_fused_groups(checkpoint))
    remaining = [
        f
        for f in (*check_model(checkpoint), *outside)
        if f.severity != "note" and (f not in outside or f.code not in mendable)
    ]
    if not any(finding.severity == "error" for finding in remaining):
        # What an engine makes of a checkpoint can be told only once it is sound in itself.
        found += merged(finding for finding in advice.findings(checkpoint) if finding.severity != "note")
        checkpoint = adapt(declare(checkpoint))
        remaining += merged(finding for finding in advice.findings(checkpoint) if finding.severity != "note")
    lasting = {finding.code for finding in remaining}
    return checkpoint, [finding for finding in found if finding.code not in lasting], remaining


def _read_again(checkpoint: Checkpoint) -> Checkpoint:
    """Once names and config meet, the config may have more to say about the modules."""
    return checkpoint.changed(modules=assemble(checkpoint.tensors, checkpoint.config, checkpoint.quantization_copies))


def _method(checkpoint: Checkpoint) -> Checkpoint:
    dialect = dialect_of(checkpoint)
    if dialect.is_understood or not any(finding.severity == "error" for finding in dialect.findings(checkpoint)):
        return checkpoint
    method = dialect.intended_method
    config = with_quantization(checkpoint.config, dialect.config | {"quant_method": method} if method else None)
    return _read_again(checkpoint.edit("mend_method", config=config, parameters={"quant_method": method}))


def _prefixes(checkpoint: Checkpoint) -> Checkpoint:
    names = surplus_prefixes(checkpoint)
    # Where two modules claim one name, neither can be called the right one.
    if not names or len({*checkpoint.modules.keys() - names.keys(), *names.values()}) < len(checkpoint.modules):
        return checkpoint
    return _read_again(renamed(checkpoint, names, "mend_prefixes", {}))


def _wrapper(checkpoint: Checkpoint) -> Checkpoint:
    if not lacks_wrapper(checkpoint) or surplus_prefixes(checkpoint) or not (names := wrapped_names(checkpoint)):
        return checkpoint
    return _read_again(renamed(checkpoint, names, "mend_prefixes", {}))


def _stale_tensors(checkpoint: Checkpoint) -> Checkpoint:
    stale = [module for module in checkpoint.modules.values() if module.flaw and module.flaw.code == "stale-tensor"]
    cleaned = [without_stale_parts(module) for module in stale]
    surplus = [module for modules, certain in doubled_experts(checkpoint) if certain for module in modules]
    return checkpoint.edit("mend_stale_tensors", put=cleaned, drop=surplus) if cleaned or surplus else checkpoint


def _dimensions(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.family:
        return checkpoint
    # "256" and 256.0 mean 256.
    written = {
        key: re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(checkpoint.settings[key]))
        for key in malformed_sizes(checkpoint.settings)
    }
    changes: Config = {key: int(match[1]) for key, match in written.items() if match}
    with suppress(MissingDimension):
        changes |= ModuleCensus(
            checkpoint.changed(config=applied(checkpoint.config, changes)), checkpoint.family
        ).corrections()
    if not changes:
        return checkpoint
    return _read_again(
        checkpoint.edit("mend_dimensions", config=applied(checkpoint.config, changes), parameters=changes)
    )


def _settings(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.config
    codes = {f.code for f in check_model(checkpoint)} & {
        "mtp-undeclared",
        "config-tied",
        "config-dtype",
        "config-status",
    }
    if "mtp-undeclared" in codes:
        config = checkpoint.with_true_mtp_key().config
    if "config-tied" in codes:
        config = untied(config)
    if "config-dtype" in codes:
        config = with_dtype(config, checkpoint.dtype)
    if quantization := quantization_of(config):
        status = {"quantization_status": "compressed"} if "config-status" in codes else {}
        config = with_quantization(config, quantization | status)
    if config == checkpoint.config and not codes:
        return checkpoint
    return checkpoint.edit("mend_config", config=config, parameters={"findings": sorted(codes)})


def _zero_points(checkpoint: Checkpoint) -> tuple[Checkpoint, bool]:
    """Also says whether the true zero points of every module could be told."""
    mended, all_known = [], True
    for module in checkpoint.modules.values():
        result = module if module.flaw else module.scheme.codec.with_true_zero_points(module)
        if result is None:
            all_known = False
        elif result is not module:
            mended.append(result)
    return checkpoint.edit("mend_zero_points", put=mended) if mended else checkpoint, all_known


def _fused_groups(checkpoint: Checkpoint) -> Checkpoint:
    """Decoding is the one way to a common scheme that changes no value."""
    groups = [group for group in mixed_groups(checkpoint) if all(map(weights.decodable, group))]
    decoded = [weights.as_floats(m, checkpoint.dtype) for group in groups for m in group if m.scheme.quantized]
    return checkpoint.edit("mend_fused_groups", put=decoded) if decoded else checkpoint


def _schemes(checkpoint: Checkpoint) -> Checkpoint:
    details = [f for f in scheme_findings(checkpoint) if f.code in ("scheme-undeclared", "head-target", "scale-dtype")]
    names = {module.name for module, _ in misdeclared(checkpoint)} | {name for f in details for name in f.subjects}
    if not names:
        return checkpoint
    wrong = [module for name, module in checkpoint.modules.items() if name in names]
    put = [module.scheme.codec.with_loadable_scales(module, checkpoint.dtype) for module in wrong]
    hidden = count(checkpoint.settings, "hidden_size")
    unstacked = dialect_of(checkpoint).needs_all_experts_unstacked and any(
        m.place.expert is not None and not m.place.mtp for m in checkpoint.modules.values()
    )
    cut = [module for module in put if unstacked and stacks.splittable(module, hidden)]
    put = [module for module in put if module not in cut] + stacks.split(cut, hidden)
    return declare(checkpoint.edit("mend_schemes", put=put, drop=cut), put)
