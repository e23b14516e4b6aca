"""Passes that change the config: setting its keys, and making a multimodal checkpoint a text-only one."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import SPECULATORS_KEY, Config, quantization_of, with_quantization
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.families.family import MULTIMODAL_PREFIXES
from ckpt_surgeon.families.table import family_of
from ckpt_surgeon.folder import files, templates
from ckpt_surgeon.folder.tokenizer import SETTINGS

_LANGUAGE_KEYS = ("text_config", "llm_config", "language_config", SPECULATORS_KEY)
# Settings of the whole checkpoint, or of the part that joins a tower to the language model.
_TOP_LEVEL_KEY = re.compile(
    r"auto_map|transformers_version|(torch_)?dtype|tie_word_embeddings|id2label|label2id|_?name_or_path|\w+_config"
    r"|(mm|draft|eagle|target)_\w+|\w*(image|video|vision|audio|projector|speculators)\w*"
)
_LANGUAGE_KEY = re.compile(r"rope|rotary|window|position|attention|attn|hidden|layer|head|expert|moe|vocab|norm|logit")
_ROPE_HOLDERS = ("rope_scaling", "rope_parameters")
# A multimodal config may state these for its language model at the top level.
_SHARED_KEYS = (
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "quantization_config",
    "tie_word_embeddings",
    "torch_dtype",
    "transformers_version",
)


def set_config(
    checkpoint: Checkpoint,
    values: Mapping[str, Any] | None = None,
    *,
    remove: str | Sequence[str] = (),
    file: str = "config.json",
) -> Checkpoint:
    """Remove keys of the config, or of another JSON file, and then set others. Dots lead into nested objects.

    An object in `values` is merged into the one that is there. A setting of the language model goes where
    loaders read it: into `text_config`, and under the name that this config uses.
    """
    values, removed = dict(values or {}), [remove] if isinstance(remove, str) else list(remove)
    if not values and not removed:
        raise SurgeonError("Nothing to change: give `values` or `remove`.")
    for key, value in _flattened(values).items():
        numbers: list[str] = []
        json.loads(json.dumps(value, default=str, skipkeys=True), parse_constant=numbers.append)
        # Mamba's own configs have an infinite time_step_limit.
        if "NaN" in numbers or (numbers and not key.endswith("_limit")):
            raise SurgeonError(f"'{key:.100}' must be a finite number, and is {numbers[0]}.")
    is_config = file in ("config.json", checkpoint.base.config_name)
    editable = (files.GENERATION, SETTINGS, *files.PROCESSOR_FILES)
    if not is_config and file not in editable:
        raise SurgeonError(f"`file` must be config.json or one of {', '.join(editable)}, not '{file:.60}'.")
    content = deepcopy(checkpoint.config) if is_config else files.settings(checkpoint, file)
    if not content and file in checkpoint.files and (files.read(checkpoint, file) or b"").strip() != b"{}":
        raise SurgeonError(f"{checkpoint.label}: {file} cannot be read. See 'ckpt-surgeon check'.")
    for key in removed:
        _remove(content, key, file)
    known_keys = {key.rpartition(".")[2] for key in _flattened(content)}
    settings = {_as_named_in(content, key, value): value for key, value in _flattened(values).items()}
    new_keys = [key for key, value in settings.items() if not _set(content, key, value)]
    parameters = {"file": file, "values": values, "remove": removed}
    result = checkpoint.edit("set_config", config=content if is_config else None, parameters=parameters)
    if new_keys:
        result = result.with_note(f"New in {file}: {', '.join(new_keys)}.")
    for key in new_keys:
        last_key = key.rpartition(".")[2][:100]
        if last_key not in known_keys and (similar := get_close_matches(last_key, known_keys, n=1, cutoff=0.9)):
            result = result.with_warning(f"'{last_key}' is a new key. Did you mean '{similar[0]}'?")
    return result if is_config else files.with_settings(result, file, content)


def _flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{key}.{inner}": item for inner, item in _flattened(value).items()}
        else:
            flat[str(key)] = value
    return flat


def _levels(content: Config, first_key: str) -> list[Config]:
    """The levels of the config that have the key: the top one, the language model's, or both.

    If neither has, those that it belongs to.
    """
    levels = [level for level in (content, *map(content.get, _LANGUAGE_KEYS)) if isinstance(level, dict)]
    # These two describe the level that they stand in.
    if first_key in ("model_type", "architectures"):
        return levels[:1]
    holders = [level for level in levels if first_key in level]
    if _TOP_LEVEL_KEY.fullmatch(first_key):
        return holders or levels[:1]
    if any(level is levels[-1] for level in holders):
        return holders
    # The language model reads only its own level. Who reads an unknown key is unknown, so both levels get it.
    return [*holders, levels[-1]] if _LANGUAGE_KEY.search(first_key) else levels


def _as_named_in(content: Config, key: str, value: object) -> str:
    """The key under the name that this config uses. transformers 5 renamed some, and reads only one of two names."""
    pieces: list[str] = re.findall(rf"((?:{'|'.join(_LANGUAGE_KEYS)})\.|)([^.]*)(.*)", key, re.DOTALL)[0]
    nest, name, rest = pieces
    level = content.get(nest[:-1]) if nest else _levels(content, name)[-1]
    if not isinstance(level, dict) or value is None:
        return key
    if name in ("dtype", "torch_dtype"):
        return nest + next((known for known in ("dtype", "torch_dtype") if known in level), name)
    holder = next((known for known in _ROPE_HOLDERS if level.get(known)), None)
    if not holder or not isinstance(rope := level[holder], dict):
        return key
    if name in ("rope_theta", "partial_rotary_factor") and (name in rope or holder == "rope_parameters"):
        inner_key = name
    elif name in _ROPE_HOLDERS and rest:
        inner_key = rest.removeprefix(".")
    else:
        return key
    kinds = [kind for kind, inner in rope.items() if isinstance(inner, dict)]
    if kinds and "." not in inner_key:
        example = f"{holder}.{kinds[-1]}.{inner_key}"
        raise SurgeonError(f"{holder} has settings for each kind of layer. Name one, as in {example}.")
    if inner_key == "type" and "rope_type" in rope:
        inner_key = "rope_type"
    stands_beside_holder = holder == "rope_scaling" and inner_key in level and inner_key not in rope
    return nest + (inner_key if stands_beside_holder else f"{holder}.{inner_key}")


def _set(content: Config, key: str, value: object) -> bool:
    """Set the key, and return whether it was there before."""
    path, was_there = key.split("."), False
    for level in _levels(content, path[0]):
        for parent in path[:-1]:
            if level.get(parent) is None:
                level[parent] = {}
            if not isinstance(level[parent], dict):
                raise SurgeonError(f"'{key:.100}' cannot be set, since '{parent:.60}' is no object.")
            level = level[parent]
        was_there = was_there or path[-1] in level
        level[path[-1]] = value
    return was_there


def _remove(content: Config, key: str, file: str) -> None:
    path, known = key.split("."), list(_flattened(content))
    holders: list[Any] = list(_levels(content, path[0]))
    for parent in path[:-1]:
        holders = [holder[parent] for holder in holders if isinstance(holder.get(parent), dict)]
    holders = [holder for holder in holders if path[-1] in holder]
    if not holders:
        raise SurgeonError(f"{file} has no key '{key:.100}' to remove.{suggestion(key[:100], known)}")
    for holder in holders:
        del holder[path[-1]]


def text_only(checkpoint: Checkpoint) -> Checkpoint:
    """Drop the vision tower and the processor, and give the language model the names and config of a text-only one."""
    config, settings = checkpoint.config, checkpoint.settings
    if settings is config or checkpoint.base.native:
        raise SurgeonError(
            f"{checkpoint.label} has no text_config, so it is text-only already or of an unknown layout."
        )
    family, model_type = family_of(settings), str(settings.get("model_type"))
    model_class = family.classes.get(model_type) if family else None
    classes = [model_class] if model_class else settings.get("architectures")
    if not classes:
        raise SurgeonError(f"{checkpoint.label}: the class of a text-only '{model_type:.60}' model is not known.")
    new_config = (
        settings | shared_settings(config) | {"architectures": classes, "tie_word_embeddings": checkpoint.is_tied}
    )
    for prefix in MULTIMODAL_PREFIXES:
        new_config = with_renamed_targets(new_config, prefix, "model.")
    new_config = with_renamed_targets(new_config, "language_model.lm_head", "lm_head")

    kept = [_under_text_only_name(module) for module in checkpoint.modules.values() if module.role != roles.VISION]
    moved = [module for module in kept if module.name not in checkpoint.modules]
    names = {module.name for module in kept}
    gone = [module for name, module in checkpoint.modules.items() if name not in names]
    return _without_processor(checkpoint.edit("text_only", put=moved, drop=gone, config=new_config))


def shared_settings(config: Config) -> Config:
    return {key: config[key] for key in _SHARED_KEYS if config.get(key) is not None}


def _under_text_only_name(module: Module) -> Module:
    prefix = module.place.prefix
    if prefix in MULTIMODAL_PREFIXES:
        return module.under("model.")
    return module.under(prefix.removeprefix("language_model."))


def with_renamed_targets(config: Config, old: str, new: str) -> Config:
    """The config with a prefix replaced in its quantization's module names, and in its patterns, which escape dots."""
    spellings = {old: new, old.replace(".", r"\."): new.replace(".", r"\.")}
    prefix = re.compile(rf"(?<![\w.])(?:{'|'.join(map(re.escape, spellings))})")

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {renamed(key): renamed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [renamed(item) for item in value]
        return prefix.sub(lambda match: spellings[match[0]], value) if isinstance(value, str) else value

    quantization = quantization_of(config)
    return with_quantization(config, renamed(quantization)) if quantization else config


def _without_processor(checkpoint: Checkpoint) -> Checkpoint:
    template = templates.default_template(checkpoint)
    removed = sorted(checkpoint.files.keys() & {*files.PROCESSOR_FILES, templates.LEGACY})
    result = files.changed(checkpoint, dict.fromkeys(removed))
    if template and template.file in removed:
        result = templates.with_template(result, templates.as_own_file(template))
    tokenizer_settings = files.settings(result, SETTINGS)
    if tokenizer_settings.pop("processor_class", None):
        result = files.with_settings(result, SETTINGS, tokenizer_settings)
    return result
