"""All checks that need only the headers, the small files and a few norms."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Set

from ckpt_surgeon.checkpoint import Checkpoint, is_any_drafter, is_known_drafter, is_unknown_drafter
from ckpt_surgeon.checks import other_kinds
from ckpt_surgeon.checks.architecture import architecture_findings
from ckpt_surgeon.checks.copies import copy_findings
from ckpt_surgeon.checks.draft_vocabulary import vocabulary_findings, with_true_head_rows
from ckpt_surgeon.checks.input_scales import absent_cache_scale_findings
from ckpt_surgeon.checks.norms import trunk_norm_findings
from ckpt_surgeon.checks.prefixes import has_text_only_names, surplus_prefixes, wrapper_renames
from ckpt_surgeon.checks.routing import routing_findings
from ckpt_surgeon.checks.schemes import scheme_findings
from ckpt_surgeon.checks.settings import misread_findings
from ckpt_surgeon.checks.structure import structure_findings
from ckpt_surgeon.checks.tokenizer import tokenizer_findings
from ckpt_surgeon.codecs.table import split_name
from ckpt_surgeon.core.finding import Finding, merged
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.dialects.assembly import locator
from ckpt_surgeon.folder import files, templates, tokenizer
from ckpt_surgeon.storage import jsonfile

_LOADER_FILES = (
    files.GENERATION,
    tokenizer.SETTINGS,
    tokenizer.SPECIAL_TOKENS,
    files.IMAGE_PROCESSOR,
    files.VIDEO_PROCESSOR,
    files.PROCESSOR,
    templates.LEGACY,
    tokenizer.MAIN,
    tokenizer.VOCABULARY,
)
_LARGE_JSON_BYTES = 2_000_000


def check(checkpoint: Checkpoint) -> list[Finding]:
    """For a checkpoint as it was opened: its files, its model and its tokenizer."""
    inventory = checkpoint.base
    findings = [*inventory.findings, *_total_size_findings(inventory), *_loader_file_findings(inventory)]
    weight_files = [name for name in inventory.source.files if name.endswith(".safetensors")]
    if other_kinds.is_adapter(checkpoint):
        # An adapter rightly has neither a config nor an index, whatever its file is called.
        findings = [finding for finding in findings if finding.code not in ("config-missing", "index-missing")]
        findings.append(other_kinds.adapter_finding(checkpoint))
    elif checkpoint.open_parent_folder and len(weight_files) > 1:
        text = "This is one of several files: check the folder for the rest"
        findings.append(Finding("note", "checks-skipped", text))
    elif checkpoint.config and not any(finding.code == "config-unreadable" for finding in inventory.findings):
        findings += copy_findings(checkpoint)
        findings += check_model(checkpoint, _in_unreadable_files(checkpoint))
        findings += check_small_files(checkpoint)
    else:
        findings += _flaw_findings(checkpoint, _in_unreadable_files(checkpoint))
        findings.append(Finding("note", "checks-skipped", "Without a config, only the files and modules were checked"))
    return merged(findings)


def check_model(checkpoint: Checkpoint, excused: Set[object] = frozenset()) -> list[Finding]:
    """The modules and the config of any checkpoint, a planned one too. Modules in `excused` places may be absent."""
    # In these two cases, the other checks would only report consequences.
    if unmerged := merged(other_kinds.unmerged_findings(checkpoint)):
        return unmerged
    if other_kinds.is_mlx(checkpoint):
        return merged(other_kinds.mlx_findings(checkpoint))

    findings = list(_flaw_findings(checkpoint, excused))
    has_unknown_layers = is_unknown_drafter(checkpoint)
    renames = wrapper_renames(checkpoint) if has_unknown_layers else surplus_prefixes(checkpoint)
    if renames:
        old, new = next(iter(renames.items()))
        text = f"named with a surplus or wrong prefix ({old} should be {new})"
        findings.append(Finding("error", "surplus-prefix", text, tuple(renames)))
    if not checkpoint.config:
        return merged(findings)
    if has_unknown_layers:
        findings.append(other_kinds.unknown_drafter_finding())
    else:
        checkpoint = _without_wrappers(checkpoint)
        if is_known_drafter(checkpoint):
            findings += vocabulary_findings(checkpoint)
            checkpoint = with_true_head_rows(checkpoint)
        findings += structure_findings(checkpoint, excused)
        findings += architecture_findings(checkpoint)
    findings += scheme_findings(checkpoint)
    findings += absent_cache_scale_findings(checkpoint)
    findings += _setting_findings(checkpoint)
    findings += misread_findings(checkpoint)
    findings += routing_findings(checkpoint)
    findings += trunk_norm_findings(checkpoint)
    return merged(findings)


def check_small_files(checkpoint: Checkpoint) -> list[Finding]:
    """The tokenizer, templates and processor of any checkpoint. A drafter uses those of its target."""
    return [] if is_any_drafter(checkpoint) else merged(tokenizer_findings(checkpoint))


def _without_wrappers(checkpoint: Checkpoint) -> Checkpoint:
    """So that a module with a wrapper in its name is not reported as missing too."""
    renames = wrapper_renames(checkpoint)
    if not renames:
        return checkpoint
    modules = {renames.get(name, name): module for name, module in checkpoint.modules.items()}
    place_of = locator(modules, checkpoint.config, checkpoint.base.native)
    for name in renames.values():
        modules[name] = modules[name]._replace(name=name, place=place_of(name))
    return checkpoint.changed(modules=modules)


def _flaw_findings(checkpoint: Checkpoint, excused: Set[object]) -> Iterator[Finding]:
    for module in checkpoint.modules.values():
        if module.flaw and module.place.key not in excused:
            yield Finding("error", module.flaw.code, module.flaw.text, (module.name,))


def _in_unreadable_files(checkpoint: Checkpoint) -> set[object]:
    """The places of modules that the index assigns to a file which could not be read."""
    inventory = checkpoint.base
    if inventory.index is None or not any(f.code.startswith(("file-", "index-outside")) for f in inventory.findings):
        return set()
    weight_map = inventory.index["weight_map"]
    lost = [split_name(name)[0] for name, file in weight_map.items() if file not in inventory.shards]
    place_of = locator(dict.fromkeys([*checkpoint.modules, *lost]), checkpoint.config, inventory.native)
    return {place_of(name).key for name in lost}


def _setting_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    head, subject = checkpoint.lm_head, (checkpoint.base.config_name,)
    if head and head.scheme.quantized and (checkpoint.is_tied or checkpoint.settings.get("tie_word_embeddings")):
        text = f"tie_word_embeddings is true, although {head.name} is {head.label}"
        yield Finding("error", "config-tied", text, subject)
    if has_text_only_names(checkpoint):
        yield Finding("warning", "text-only-names", "is multimodal, but the trunk is named model.layers.N", subject)


def _total_size_findings(inventory: Inventory) -> Iterator[Finding]:
    if inventory.index and isinstance(metadata := inventory.index.get("metadata"), dict) and not inventory.findings:
        total = sum(shard.nbytes for shard in inventory.shards.values())
        if metadata.get("total_size") != total:
            text = f"gives total_size as {metadata.get('total_size')!s:.30}; the tensors hold {total} bytes"
            yield Finding("note", "index-total-size", text, (inventory.index_name,))


def _loader_file_findings(inventory: Inventory) -> Iterator[Finding]:
    for name in _LOADER_FILES:
        if file := inventory.source.files.get(name):
            if problem := _json_problem(file):
                yield Finding("error", "config-unreadable", problem, (name,))
            elif not jsonfile.is_plain_utf8(file.read(0, min(4, file.size)).tobytes()):
                yield Finding("error", "config-encoding", jsonfile.NOT_PLAIN, (name,))


def _json_problem(file: File) -> str | None:
    """A large file is judged by its two ends, which is where a failed download shows."""
    if file.size >= _LARGE_JSON_BYTES:
        start, end = file.read(0, 64).tobytes(), file.read(file.size - 16, 16).tobytes()
        is_whole = start.removeprefix(BOM_UTF8).lstrip().startswith(b"{") and b"}" in end
        return None if is_whole else "is not valid JSON"
    try:
        jsonfile.parse(jsonfile.content(file))
    except jsonfile.Unreadable as error:
        return str(error)
    return None
