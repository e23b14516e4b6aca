"""A multimodal checkpoint as a text-only one."""

import re
from typing import Any

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, quantization_of, with_quantization
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.family import MULTIMODAL_PREFIXES
from ckpt_surgeon.families.table import family_of
from ckpt_surgeon.folder import files, templates
from ckpt_surgeon.folder.tokenizer import SETTINGS

# A multimodal config may state these for its language model at the top level.
SHARED_KEYS = (
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "quantization_config",
    "tie_word_embeddings",
    "torch_dtype",
    "transformers_version",
)


def text_only(checkpoint: Checkpoint) -> Checkpoint:
    """Drop the vision tower and the processor, and give the language model the names and config of a text-only one."""
    config, settings = checkpoint.config, checkpoint.settings
    if settings is config or checkpoint.base.native:
        raise SurgeonError(
            f"{checkpoint.label} has no text_config, so it is text-only already or of an unknown layout."
        )
    family = family_of(settings)
    model_type = str(settings.get("model_type"))
    model_class = family.classes.get(model_type) if family else None
    classes = [model_class] if model_class else settings.get("architectures")
    if not classes:
        raise SurgeonError(f"{checkpoint.label}: the class of a text-only '{model_type:.60}' model is not known.")
    new_config = settings | {key: config[key] for key in SHARED_KEYS if config.get(key) is not None}
    new_config |= {"architectures": classes, "tie_word_embeddings": checkpoint.is_tied}
    for prefix in MULTIMODAL_PREFIXES:
        new_config = with_renamed_targets(new_config, prefix, "model.")
    new_config = with_renamed_targets(new_config, "language_model.lm_head", "lm_head")

    kept = [_under_text_only_name(module) for module in checkpoint.modules.values() if module.role != roles.VISION]
    moved = [module for module in kept if module.name not in checkpoint.modules]
    names = {module.name for module in kept}
    gone = [module for name, module in checkpoint.modules.items() if name not in names]
    return _without_processor(checkpoint.edit("text_only", put=moved, drop=gone, config=new_config))


def _under_text_only_name(module: Module) -> Module:
    prefix = module.place.prefix
    if prefix in MULTIMODAL_PREFIXES:
        return module.under("model.")
    return module.under(prefix.removeprefix("language_model."))


def with_renamed_targets(config: Config, old: str, new: str) -> Config:
    """With a prefix replaced in the quantization config's module names, and in its patterns, which escape dots."""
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
    removed = sorted(files.names(checkpoint) & {*files.PROCESSOR_FILES, templates.LEGACY})
    result = files.changed(checkpoint, dict.fromkeys(removed))
    if template and template.file in removed:
        result = templates.with_template(result, templates.as_own_file(template))
    tokenizer_settings = files.settings(result, SETTINGS)
    if tokenizer_settings.pop("processor_class", None):
        result = files.with_settings(result, SETTINGS, tokenizer_settings)
    return result
