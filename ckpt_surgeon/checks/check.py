"""All checks that need only headers, index and config."""

from collections.abc import Iterator, Set

from ckpt_surgeon.checks.copies import copy_findings
from ckpt_surgeon.checks.prefixes import lacks_wrapper, surplus_prefixes
from ckpt_surgeon.checks.schemes import scheme_findings
from ckpt_surgeon.checks.structure import structure_findings
from ckpt_surgeon.codecs.table import split_name
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import Finding, merged
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.dialects.assembly import first_mtp_layer
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.storage import jsonfile

_LOADER_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
    "tokenizer.json",
    "vocab.json",
)


def check(checkpoint: Checkpoint) -> list[Finding]:
    """For a checkpoint as it was opened: its files and its model."""
    inventory = checkpoint.base
    findings = [*inventory.findings, *_total_size(inventory), *_loader_files(inventory)]
    if checkpoint.open_parent_folder and sum(name.endswith(".safetensors") for name in inventory.source.files) > 1:
        findings.append(
            Finding("note", "checks-skipped", "This is one of several files: check the folder for the rest")
        )
    elif checkpoint.config and not any(finding.code == "config-unreadable" for finding in inventory.findings):
        findings += [*copy_findings(checkpoint), *check_model(checkpoint, _excused(checkpoint))]
    else:
        findings += _flaws(checkpoint, _excused(checkpoint))
        findings.append(Finding("note", "checks-skipped", "Without a config, only the files and modules were checked"))
    return merged(findings)


def check_model(checkpoint: Checkpoint, excused: Set[object] = frozenset()) -> list[Finding]:
    """For any checkpoint, a planned one too."""
    findings = list(_flaws(checkpoint, excused))
    if renames := surplus_prefixes(checkpoint):
        old, new = next(iter(renames.items()))
        findings.append(
            Finding(
                "error",
                "surplus-prefix",
                f"named with a surplus or wrong prefix ({old} should be {new})",
                tuple(renames),
            )
        )
    if checkpoint.config:
        findings += [*structure_findings(checkpoint, excused), *scheme_findings(checkpoint), *_settings(checkpoint)]
    return merged(findings)


def _flaws(checkpoint: Checkpoint, excused: Set[object]) -> Iterator[Finding]:
    for module in checkpoint.modules.values():
        if module.flaw and module.place.key not in excused:
            yield Finding("error", module.flaw.code, module.flaw.text, (module.name,))


def _excused(checkpoint: Checkpoint) -> set[object]:
    """The places of modules that the index assigns to a file which could not be read."""
    inventory = checkpoint.base
    if inventory.index is None or not any(f.code.startswith(("file-", "index-outside")) for f in inventory.findings):
        return set()
    lost = {
        split_name(name)[0]: 0 for name, file in inventory.index["weight_map"].items() if file not in inventory.shards
    }
    first_mtp = first_mtp_layer({**checkpoint.modules, **lost}, checkpoint.config)
    return {locate(name, first_mtp, inventory.native).key for name in lost}


def _settings(checkpoint: Checkpoint) -> Iterator[Finding]:
    head, subject = checkpoint.lm_head, (checkpoint.base.config_name,)
    if head and head.scheme.quantized and (checkpoint.is_tied or checkpoint.settings.get("tie_word_embeddings")):
        yield Finding(
            "error", "config-tied", f"tie_word_embeddings is true, although {head.name} is {head.label}", subject
        )
    if lacks_wrapper(checkpoint):
        yield Finding("warning", "text-only-names", "is multimodal, but the trunk is named model.layers.N", subject)


def _total_size(inventory: Inventory) -> Iterator[Finding]:
    if inventory.index and isinstance(metadata := inventory.index.get("metadata"), dict) and not inventory.findings:
        total = sum(shard.nbytes for shard in inventory.shards.values())
        if metadata.get("total_size") != total:
            text = f"gives total_size as {metadata.get('total_size')!s:.30}; the tensors hold {total} bytes"
            yield Finding("note", "index-total-size", text, (inventory.index_name,))


def _loader_files(inventory: Inventory) -> Iterator[Finding]:
    """A large tokenizer is judged by its two ends, which is where a failed download shows."""
    for name in _LOADER_FILES:
        if file := inventory.source.files.get(name):
            data = file.read(0, file.size if file.size < 2_000_000 else 64).tobytes()
            if len(data) < file.size:
                whole = (
                    data.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{")
                    and b"}" in file.read(file.size - 16, 16).tobytes()
                )
                problem = "" if whole else "is not valid JSON"
            else:
                problem = _parse_error(data)
            if problem:
                yield Finding("error", "config-unreadable", problem, (name,))
            elif not jsonfile.is_plain_utf8(data):
                yield Finding("error", "config-encoding", jsonfile.NOT_PLAIN, (name,))


def _parse_error(data: bytes) -> str:
    try:
        jsonfile.parse(data)
    except jsonfile.Unreadable as error:
        return str(error)
    return ""
