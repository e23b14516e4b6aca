"""Mending what the checkpoint alone can mend, or with its original. Each mend is a pass of its own in the manifest."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ckpt_surgeon.checkpoint import Checkpoint, is_unknown_drafter
from ckpt_surgeon.checks import other_kinds
from ckpt_surgeon.checks.against import with_comparison
from ckpt_surgeon.checks.check import check, check_model, check_small_files, true_class
from ckpt_surgeon.checks.dimensions import ModuleCensus
from ckpt_surgeon.checks.norms import mtp_norm_findings
from ckpt_surgeon.checks.other_kinds import true_lm_head_rows
from ckpt_surgeon.checks.peers import corrected_counts
from ckpt_surgeon.checks.schemes import misdeclared, mixed_groups, quantized_routers, scheme_findings, surplus_experts
from ckpt_surgeon.checks.settings import misreadings
from ckpt_surgeon.checks.structure import has_text_only_names, malformed_sizes, multimodal_names, surplus_prefixes
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.table import without_stale_parts
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.catalogue import REPAIR, REPAIR_VALUES, RESTORE, beyond_repair, usual_fix
from ckpt_surgeon.core.config import Config, quantization_of, untied, with_dtype, with_quantization, with_settings
from ckpt_surgeon.core.finding import Finding, merged
from ckpt_surgeon.dialects.layout import declare, dialect_of
from ckpt_surgeon.engines import advice
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.drafters import VOCABULARY_KEY
from ckpt_surgeon.families.family import Family, MissingDimension
from ckpt_surgeon.folder.adapter import CONFIG_FILE
from ckpt_surgeon.passes import restore
from ckpt_surgeon.passes.adapt import adapt
from ckpt_surgeon.passes.mends import (
    mend_adapter,
    mend_tokenizer,
    mend_values,
    rearrange_as_original,
    rearrange_experts,
)
from ckpt_surgeon.passes.merge_lora import merge_lora
from ckpt_surgeon.passes.modules import read_again, renamed
from ckpt_surgeon.passes.mtp import drop_mtp
from ckpt_surgeon.storage.read.opening import all_equal

_FILE_LOST = ("file-missing", "file-unreadable", "index-outside")
_SETTINGS_LOST = ("config-missing", "config-unreadable")
# Any save mends these, since it writes a true index, clean JSON and only the model's tensors.
_MENDED_BY_SAVING = {
    "index-unreadable",
    "index-missing",
    "index-wrong-file",
    "index-phantom",
    "index-metadata",
    "index-unlisted-file",
    "index-unlisted-tensor",
    "stray-weights",
    "duplicate-tensor",
    "stale-tensor",
    "config-encoding",
    "config-copies-disagree",
}
# Only the original can stand in for modules with these errors.
_VALUES_LOST = ("not-finite", "zero-scale", "zero-stretch", "weight-huge", "fp8-unscaled", "routing-table")
_MODULES_LOST = ("module-missing", "mtp-incomplete", "tensor-missing", "tensor-shape", "routing-table")
_NOT_FROM_ORIGINAL = "The original cannot mend this. Download or export the checkpoint again."
_AFTER_OTHERS = "'repair' mends this once the errors that it cannot mend are gone."
_CONFIG_FAULTS = {"mtp-undeclared", "config-tied", "config-dtype", "config-status", "architecture-stale"}


class Repair(NamedTuple):
    checkpoint: Checkpoint
    mended: list[Finding]
    remaining: list[Finding]


def repair(checkpoint: Checkpoint, in_values: list[Finding], original: Checkpoint | None = None) -> Repair:
    """Mend what can be mended. `in_values` is from `check_values`. What was lost comes back from an `original`."""
    in_headers = _faults(check(checkpoint))
    found = _faults(with_comparison(in_headers, checkpoint, original, values=True)) if original else list(in_headers)
    found += _faults(in_values)
    restorable = _restorable_files(in_headers, checkpoint, original)
    blocking = [f for f in _errors(found, *_FILE_LOST, *_SETTINGS_LOST) if f not in restorable]
    is_adapter = other_kinds.is_adapter(checkpoint)
    if blocking or (is_adapter and not original):
        return Repair(checkpoint, [], [finding for finding in found if finding.code not in _MENDED_BY_SAVING])
    if is_adapter and original:
        return Repair(merge_lora(original.changed(target=checkpoint.target), checkpoint), found, [])

    # The findings on files describe the folder as it was opened. All others can be made again from the result.
    repeatable = {*check_model(checkpoint), *check_small_files(checkpoint), *restorable}
    in_files = [finding for finding in in_headers if finding not in repeatable]
    checkpoint, in_files = _mend_files(checkpoint, in_files, found)
    shifted = _errors(in_headers, "norms-shifted")
    if shifted and not in_values:
        in_values = list(mtp_norm_findings(checkpoint))
    checkpoint, in_values = mend_values(checkpoint, [*_faults(in_values), *shifted])
    if original:
        checkpoint = _with_restored_files(checkpoint, original, restorable)
        checkpoint, in_values = _with_restored_values(checkpoint, original, in_values)
    checkpoint = mend_tokenizer(_mend_model(checkpoint, original), original)

    remaining = [*check_model(checkpoint), *check_small_files(checkpoint)]
    if original:
        remaining = with_comparison(remaining, checkpoint, original, values=True)
    remaining = _faults([*remaining, *in_files, *in_values])
    if not any(finding.severity == "error" for finding in remaining):
        # What an engine makes of a checkpoint can be told only once it is sound in itself.
        found += advice.fatal_findings(checkpoint, with_workarounds=False)
        checkpoint = adapt(declare(checkpoint))
        remaining += advice.fatal_findings(checkpoint, with_workarounds=True)
    lasting = {finding.code for finding in remaining}
    return Repair(checkpoint, [finding for finding in found if finding.code not in lasting], remaining)


def diagnose(checkpoint: Checkpoint, in_values: list[Finding] | None, original: Checkpoint | None) -> list[Finding]:
    """All findings of `check`. `in_values` is from `check_values`, or None if the values are not to be read."""
    is_stored = checkpoint.opened_as is None
    findings = [*(check(checkpoint) if is_stored else check_model(checkpoint)), *advice.findings(checkpoint)]
    if original:
        findings = with_comparison(findings, checkpoint, original, values=in_values is not None)
    findings = merged([*findings, *(in_values or ())])
    if not is_stored:
        return findings
    # A repair writes nothing before it is saved, so each one that would be advised can be tried.
    if any(finding.severity == "error" or finding.code == "experts-rearranged" for finding in findings):
        findings = _with_tried_fix(findings, REPAIR, checkpoint, [], None)
        findings = _with_tried_fix(findings, REPAIR_VALUES, checkpoint, in_values or [], None)
    if original and (in_values is not None or all(side.base.source.path for side in (checkpoint, original))):
        findings = _with_tried_fix(findings, RESTORE, checkpoint, in_values or [], original)
    return findings


def _with_tried_fix(
    findings: list[Finding], command: str, checkpoint: Checkpoint, in_values: list[Finding], original: Checkpoint | None
) -> list[Finding]:
    """The findings, with another fix for those that advise this command in vain."""
    advising = [finding for finding in _faults(findings) if (finding.fix or usual_fix(finding.code)).endswith(command)]
    if not advising:
        return findings
    try:
        remaining = repair(checkpoint, in_values, original).remaining
    except SurgeonError as error:
        fixes = dict.fromkeys(advising, f"'repair' refuses it: {error}".replace("{", "{{").replace("}", "}}"))
    else:
        is_refused, lasting = any(f.severity == "error" for f in remaining), {f.code for f in remaining}
        fixes = dict.fromkeys(advising, _AFTER_OTHERS) if is_refused else {}
        fixes |= {f: _NOT_FROM_ORIGINAL if original else beyond_repair(f.code) for f in advising if f.code in lasting}
    return [finding._replace(fix=fixes.get(finding, finding.fix)) for finding in findings]


def _faults(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity != "note"]


def _errors(findings: Iterable[Finding], *codes: str) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error" and finding.code in codes]


def _mend_files(
    checkpoint: Checkpoint, in_files: list[Finding], found: list[Finding]
) -> tuple[Checkpoint, list[Finding]]:
    """Record the faults of files that saving will mend, and return the others."""
    inventory, mendable = checkpoint.base, set(_MENDED_BY_SAVING)
    undecided = inventory.undecided_duplicates()
    if not all(all_equal(inventory.tensors[name], inventory.duplicates[name]) for name in undecided):
        mendable.remove("duplicate-tensor")
    if inventory.index is None and any(finding.code == "scheme-mismatch" for finding in found):
        # No index says which set of weights is the model, and the config speaks against the one that loaders take.
        mendable.remove("stray-weights")
    if codes := sorted({finding.code for finding in in_files} & mendable):
        checkpoint = checkpoint.edit("mend_files", parameters={"findings": codes})
    return checkpoint, [finding for finding in in_files if finding.code not in mendable]


def _restorable_files(findings: list[Finding], checkpoint: Checkpoint, original: Checkpoint | None) -> list[Finding]:
    """The findings on JSON files that are absent or do not parse, where the original has the file."""
    if not original:
        return []
    available = original.files.keys() - checkpoint.base.quantization_copies.keys()
    if checkpoint.config:
        available.discard(checkpoint.base.config_name)
    return [finding for finding in _errors(findings, *_SETTINGS_LOST) if available >= set(finding.subjects)]


def _with_restored_files(checkpoint: Checkpoint, original: Checkpoint, findings: list[Finding]) -> Checkpoint:
    names = {name for finding in findings for name in finding.subjects}
    if checkpoint.base.config_name in names:
        names.remove(checkpoint.base.config_name)
        checkpoint = read_again(restore.with_config_of(checkpoint, original))
    return restore.with_files_of(checkpoint, original, sorted(names)) if names else checkpoint


def _with_restored_values(
    checkpoint: Checkpoint, original: Checkpoint, in_values: list[Finding]
) -> tuple[Checkpoint, list[Finding]]:
    """The checkpoint with values from the original, and the findings that remain."""
    # A bad scale for a module's inputs has a fix of its own, since the module's weights are sound.
    damage = [finding for finding in _errors(in_values, *_VALUES_LOST) if not finding.fix]
    subjects = [subject for finding in damage for subject in finding.subjects]
    checkpoint, restored = restore.restore_modules(checkpoint, original, subjects)
    return checkpoint, [f for f in in_values if f not in damage or not restored >= set(f.subjects)]


def _mend_model(checkpoint: Checkpoint, original: Checkpoint | None) -> Checkpoint:
    """Mend the modules and the config. Names come first, since the config can be judged only by the right ones."""
    if any(other_kinds.unmerged_findings(checkpoint)):
        if CONFIG_FILE not in checkpoint.files:
            return checkpoint
        checkpoint = mend_adapter(checkpoint, original)
    if other_kinds.is_mlx(checkpoint):
        return checkpoint
    for mend in (_mend_method, _mend_misread_settings, _mend_prefixes, _mend_stale_tensors):
        checkpoint = mend(checkpoint)
    if not is_unknown_drafter(checkpoint):
        checkpoint = rearrange_experts(_mend_text_only_names(checkpoint), original)
        checkpoint = _mend_unpruned_mtp_head(_mend_dimensions(checkpoint))
    if original:
        checkpoint = restore.restore_lost(rearrange_as_original(checkpoint, original), original)
        checkpoint = restore.prune_routers(checkpoint, original, _subjects(checkpoint, "router-unpruned"))
        checkpoint = restore.restore_tensors(checkpoint, original)
        checkpoint, _ = restore.restore_modules(checkpoint, original, _subjects(checkpoint, *_MODULES_LOST))
    for mend in (_mend_settings, _mend_routers, _mend_fused_groups, _mend_schemes):
        checkpoint = mend(checkpoint)
    return checkpoint


def _subjects(checkpoint: Checkpoint, *codes: str) -> list[str]:
    return [subject for finding in _errors(check_model(checkpoint), *codes) for subject in finding.subjects]


def _mend_unpruned_mtp_head(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.mtp_modules or not _subjects(checkpoint, "mtp-unpruned"):
        return checkpoint
    return drop_mtp(checkpoint).with_warning("The MTP head is dropped, since it was not pruned.")


def _mend_method(checkpoint: Checkpoint) -> Checkpoint:
    dialect = dialect_of(checkpoint)
    if dialect.is_understood or not any(finding.severity == "error" for finding in dialect.findings(checkpoint)):
        return checkpoint
    method = dialect.intended_method
    config = with_quantization(checkpoint.config, dialect.config | {"quant_method": method} if method else None)
    return read_again(checkpoint.edit("mend_method", config=config, parameters={"quant_method": method}))


def _mend_misread_settings(checkpoint: Checkpoint) -> Checkpoint:
    """Correct the settings that loaders misread, one at a time, since each correction is a whole config."""
    while config := next((found.corrected for found in misreadings(checkpoint) if found.corrected), None):
        checkpoint = checkpoint.edit("mend_config", config=config, parameters={"findings": ["setting-misread"]})
    return checkpoint


def _mend_prefixes(checkpoint: Checkpoint) -> Checkpoint:
    names = surplus_prefixes(checkpoint)
    final_names = {names.get(name, name) for name in checkpoint.modules}
    # Where two modules would get one name, neither can be called the right one.
    if not names or len(final_names) < len(checkpoint.modules):
        return checkpoint
    return read_again(renamed(checkpoint, names, "mend_prefixes", {}))


def _mend_text_only_names(checkpoint: Checkpoint) -> Checkpoint:
    names = multimodal_names(checkpoint) if has_text_only_names(checkpoint) and not surplus_prefixes(checkpoint) else {}
    return read_again(renamed(checkpoint, names, "mend_prefixes", {})) if names else checkpoint


def _mend_stale_tensors(checkpoint: Checkpoint) -> Checkpoint:
    stale = [module for module in checkpoint.modules.values() if module.flaw and module.flaw.code == "stale-tensor"]
    cleaned = [without_stale_parts(module) for module in stale]
    surplus = [module for found in surplus_experts(checkpoint) if found.is_certain for module in found.modules]
    return checkpoint.edit("mend_stale_tensors", put=cleaned, drop=surplus) if cleaned or surplus else checkpoint


def _mend_dimensions(checkpoint: Checkpoint) -> Checkpoint:
    if rows := true_lm_head_rows(checkpoint):
        config = checkpoint.config | {VOCABULARY_KEY: rows}
        checkpoint = checkpoint.edit("mend_dimensions", config=config, parameters={VOCABULARY_KEY: rows})
    changes = _corrected_sizes(checkpoint, checkpoint.family) if checkpoint.family else corrected_counts(checkpoint)
    if not changes:
        return checkpoint
    config = with_settings(checkpoint.config, changes)
    return read_again(checkpoint.edit("mend_dimensions", config=config, parameters=changes))


def _corrected_sizes(checkpoint: Checkpoint, family: Family) -> Config:
    # "256" and 256.0 mean 256.
    written = {
        key: re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(checkpoint.settings[key]))
        for key in malformed_sizes(checkpoint.settings)
    }
    changes: Config = {key: int(match[1]) for key, match in written.items() if match}
    with suppress(MissingDimension):
        with_numbers = checkpoint.changed(config=with_settings(checkpoint.config, changes))
        changes |= ModuleCensus(with_numbers, family).corrections()
    return changes


def _mend_settings(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.config
    codes = {finding.code for finding in check_model(checkpoint)} & _CONFIG_FAULTS
    if "mtp-undeclared" in codes:
        config = checkpoint.with_true_mtp_key().config
    if "architecture-stale" in codes:
        config = config | {"architectures": [true_class(checkpoint)]}
    if "config-tied" in codes:
        config = untied(config)
    if "config-dtype" in codes:
        config = with_dtype(config, checkpoint.dtype)
    if quantization := quantization_of(config):
        # This also makes a copy under text_config equal to the one that counts.
        status = {"quantization_status": "compressed"} if "config-status" in codes else {}
        config = with_quantization(config, quantization | status)
    if config == checkpoint.config and not codes:
        return checkpoint
    return checkpoint.edit("mend_config", config=config, parameters={"findings": sorted(codes)})


def _mend_routers(checkpoint: Checkpoint) -> Checkpoint:
    routers = filter(weights.decodable, quantized_routers(checkpoint))
    decoded = [weights.as_floats(router, checkpoint.dtype) for router in routers]
    return checkpoint.edit("mend_routers", put=decoded) if decoded else checkpoint


def _mend_fused_groups(checkpoint: Checkpoint) -> Checkpoint:
    """Decode the fused groups of mixed schemes. That is the one way to a common scheme that changes no value."""
    groups = [group for group in mixed_groups(checkpoint) if all(map(weights.decodable, group))]
    decoded = [weights.as_floats(m, checkpoint.dtype) for group in groups for m in group if m.scheme.quantized]
    return checkpoint.edit("mend_fused_groups", put=decoded) if decoded else checkpoint


def _mend_schemes(checkpoint: Checkpoint) -> Checkpoint:
    """Make the config declare the modules as they are stored."""
    details = [f for f in scheme_findings(checkpoint) if f.code in ("scheme-undeclared", "head-target", "scale-dtype")]
    names = {module.name for module, _ in misdeclared(checkpoint)} | {name for f in details for name in f.subjects}
    if not names:
        return checkpoint
    wrong = [module for name, module in checkpoint.modules.items() if name in names]
    put = [module.scheme.codec.with_loadable_scales(module, checkpoint.dtype) for module in wrong]
    to_split = []
    has_single_experts = any(module.place.expert is not None for module in checkpoint.trunk_modules)
    if has_single_experts and dialect_of(checkpoint).needs_all_experts_unstacked:
        to_split = [module for module in put if stacks.splittable(module)]
    put = [module for module in put if module not in to_split] + stacks.split(to_split)
    return declare(checkpoint.edit("mend_schemes", put=put, drop=to_split), put)
