"""All checks that need only the headers, the small files and a few norms."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Set

from ckpt_surgeon.checkpoint import Checkpoint, is_any_drafter, is_known_drafter, is_unknown_drafter
from ckpt_surgeon.checks import other_kinds
from ckpt_surgeon.checks.dimensions import routing_findings
from ckpt_surgeon.checks.norms import trunk_norm_findings
from ckpt_surgeon.checks.other_kinds import vocabulary_findings, with_true_lm_head_rows
from ckpt_surgeon.checks.schemes import absent_cache_scale_findings, scheme_findings
from ckpt_surgeon.checks.settings import misread_findings
from ckpt_surgeon.checks.structure import has_text_only_names, plain_renames, structure_findings, surplus_prefixes
from ckpt_surgeon.checks.tokenizer import tokenizer_findings
from ckpt_surgeon.checks.vision import vision_modules
from ckpt_surgeon.codecs.table import split_name
from ckpt_surgeon.core.config import class_of, quantization_of
from ckpt_surgeon.core.finding import Finding, Severity, merged
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.dialects import modelopt
from ckpt_surgeon.dialects.assembly import from_copy, locator, read_dialect
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.dialects.patterns import BadConfig
from ckpt_surgeon.families.table import FAMILIES
from ckpt_surgeon.folder import files, templates, tokenizer
from ckpt_surgeon.storage import jsonfile

_LOADER_FILES = (
    files.GENERATION,
    tokenizer.SETTINGS,
    tokenizer.SPECIAL_TOKENS,
    *files.PROCESSOR_FILES,
    templates.LEGACY,
    tokenizer.MAIN,
    tokenizer.VOCABULARY,
)
_LARGE_JSON_BYTES = 2_000_000
_MULTIMODAL, _TEXT_ONLY = "ForConditionalGeneration", "ForCausalLM"
# Trainers sometimes save the name of the class in which they wrapped the model.
_WRAPPER_CLASS = re.compile(r"FSDP\w*|PeftModel\w*|OptimizedModule|DistributedDataParallel|FullyShardedDataParallel")
# Any other class may be a user's own, which an engine's plug-in provides.
_STOCK_CLASS = re.compile(rf"(Qwen|Llama|Llava|Mi[sx]tral|Gemma|Phi|Deepseek|Glm|Gpt)\w*({_TEXT_ONLY}|{_MULTIMODAL})")
_KNOWN_CLASSES = {name for family in FAMILIES for name in family.classes.values()}


def check(checkpoint: Checkpoint) -> list[Finding]:
    """The findings on a checkpoint as it was opened: on its files, its model and its tokenizer."""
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
    """The findings on the modules and config, also of an unsaved checkpoint. `excused` places may be empty."""
    # In these two cases, the other checks would only report consequences.
    if unmerged := merged(other_kinds.unmerged_findings(checkpoint)):
        return unmerged
    if other_kinds.is_mlx(checkpoint):
        return merged(other_kinds.mlx_findings(checkpoint))

    findings = list(_flaw_findings(checkpoint, excused))
    if renames := surplus_prefixes(checkpoint):
        old, new = next(iter(renames.items()))
        text = f"named with a surplus or wrong prefix ({old} should be {new})"
        findings.append(Finding("error", "surplus-prefix", text, tuple(renames)))
    if not checkpoint.config:
        return merged(findings)
    if is_unknown_drafter(checkpoint):
        text = "This is a draft model. It borrows from the model that it drafts for, so its layers were not checked"
        findings.append(Finding("note", "other-format", text))
    else:
        checkpoint = _without_wrappers(checkpoint)
        if is_known_drafter(checkpoint):
            findings += vocabulary_findings(checkpoint)
            checkpoint = with_true_lm_head_rows(checkpoint)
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
    """The findings on the tokenizer, templates and processor. A drafter needs none of its own."""
    return [] if is_any_drafter(checkpoint) else merged(tokenizer_findings(checkpoint))


def _without_wrappers(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint without wrappers or gaps in its names, so that such a module is not reported as missing too."""
    renames = plain_renames(checkpoint)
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
            elif not jsonfile.is_plain_utf8(jsonfile.start_of(file)):
                yield Finding("error", "config-encoding", jsonfile.NOT_PLAIN, (name,))


def _json_problem(file: File) -> str | None:
    """Why the file is not valid JSON, if it is not. Of a large one only the ends are read, which a cut damages."""
    if file.size >= _LARGE_JSON_BYTES:
        start, end = file.read(0, 64).tobytes(), file.read(file.size - 16, 16).tobytes()
        is_whole = start.removeprefix(BOM_UTF8).lstrip().startswith(b"{") and b"}" in end
        return None if is_whole else "is not valid JSON"
    try:
        jsonfile.parse(jsonfile.content(file))
    except jsonfile.Unreadable as error:
        return str(error)
    return None


def copy_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Findings on further quantization configs. Only other bits, groups or symmetry are worth a warning."""
    main = quantization_of(checkpoint.config)
    copies = dict(checkpoint.base.quantization_copies)
    if nested := checkpoint.settings.get("quantization_config"):
        copies["text_config.quantization_config"] = nested
    dialect = dialect_of(checkpoint)
    ours = dialect.default
    for name, copy in copies.items():
        if copy == main or (not main and dialect.has_own_file):
            continue  # This is the one that engines use.
        try:
            theirs = read_dialect(_with_method(name, copy, main)).default
        except BadConfig as error:
            yield Finding("warning", "config-copies-disagree", f"cannot be used: {error}", (name,))
            continue
        if (ours.bits, ours.block, ours.symmetric) != (theirs.bits, theirs.block, theirs.symmetric):
            text = f"says {theirs.label}, while {checkpoint.base.config_name} says {ours.label}"
            yield Finding("warning", "config-copies-disagree", text, (name,))
        elif not dialect.has_own_file:
            yield Finding("note", "config-copy-stale", "differs from the main config in details", (name,))


def _with_method(name: str, copy: object, main: object) -> object:
    """The copy, with the main config's method if it names none. ModelOpt's file has a form of its own."""
    if not isinstance(copy, dict):
        return copy
    if isinstance(main, dict) and "quant_method" in main and name != modelopt.FILE:
        copy = {"quant_method": main["quant_method"]} | copy
    return from_copy(name, copy)


def architecture_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    if right := true_class(checkpoint):
        stated, model_type = class_of(checkpoint.config), checkpoint.config.get("model_type")
        # transformers does load the text model of a multimodal checkpoint, and a class not known here may fit.
        is_text_class = stated.replace(_TEXT_ONLY, _MULTIMODAL) == right
        is_unknown = stated not in _KNOWN_CLASSES and stated.endswith(_TEXT_ONLY) and _STOCK_CLASS.fullmatch(stated)
        severity: Severity = "warning" if is_text_class or is_unknown else "error"
        text = f"architectures names {stated:.80}, but model_type ({model_type!s:.60}) and the tensors need {right:.80}"
        yield Finding(severity, "architecture-stale", text, (checkpoint.base.config_name,))


def true_class(checkpoint: Checkpoint) -> str | None:
    """The class that the config should name, if it plainly names a wrong one."""
    config, family = checkpoint.config, checkpoint.family
    stated, model_type = class_of(config), str(config.get("model_type"))
    right = family.classes.get(model_type) if family else None
    if _WRAPPER_CLASS.fullmatch(stated):
        return (stated.startswith("FSDP") and stated.removeprefix("FSDP")) or right
    if "auto_map" in config or stated == right or (family and family.true_model_type(config, checkpoint.modules)):
        return None
    has_tower = bool(vision_modules(checkpoint))
    is_text_model = not has_tower and "text_config" not in config and "vision_config" not in config
    if not family or not right:
        is_stale = is_text_model and model_type.endswith("_text") and stated.endswith(_MULTIMODAL)
        return stated.replace(_MULTIMODAL, _TEXT_ONLY) if is_stale else None
    if stated.replace(_TEXT_ONLY, _MULTIMODAL) == right:
        return right if has_tower else None
    if stated.endswith(_MULTIMODAL) and is_text_model:
        return right if right.endswith(_TEXT_ONLY) else None
    are_interchangeable = stated in family.interchangeable_classes and right in family.interchangeable_classes
    is_stock_class = stated in _KNOWN_CLASSES or _STOCK_CLASS.fullmatch(stated)
    return right if is_stock_class and not are_interchangeable else None
