"""Whether `architectures`, by which vLLM chooses its model class, fits the rest of the checkpoint."""

import re
from collections.abc import Iterator

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.vision import vision_modules
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.families.table import FAMILIES

_MULTIMODAL, _TEXT_ONLY = "ForConditionalGeneration", "ForCausalLM"
# Trainers sometimes save the name of the class in which they wrapped the model.
_WRAPPER_CLASS = re.compile(r"FSDP\w*|PeftModel\w*|OptimizedModule|DistributedDataParallel|FullyShardedDataParallel")
# Any other class may be a user's own, which an engine's plug-in provides.
_STOCK_CLASS = re.compile(rf"(Qwen|Llama|Llava|Mi[sx]tral|Gemma|Phi|Deepseek|Glm|Gpt)\w*({_TEXT_ONLY}|{_MULTIMODAL})")
_KNOWN_CLASSES = {name for family in FAMILIES for name in family.classes.values()}


def architecture_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    if right := true_class(checkpoint):
        stated, model_type = checkpoint.config["architectures"][0], checkpoint.config.get("model_type")
        # transformers does load the text model of a multimodal checkpoint, and a class not known here may fit.
        is_text_class = stated.replace(_TEXT_ONLY, _MULTIMODAL) == right
        is_unknown = stated not in _KNOWN_CLASSES and stated.endswith(_TEXT_ONLY) and _STOCK_CLASS.fullmatch(stated)
        severity: Severity = "warning" if is_text_class or is_unknown else "error"
        text = f"architectures names {stated:.80}, but model_type ({model_type!s:.60}) and the tensors need {right:.80}"
        yield Finding(severity, "architecture-stale", text, (checkpoint.base.config_name,))


def true_class(checkpoint: Checkpoint) -> str | None:
    """The class that the config should name, if it plainly names a wrong one."""
    config, family = checkpoint.config, checkpoint.family
    classes, model_type = config.get("architectures"), str(config.get("model_type"))
    if not isinstance(classes, list) or not classes or not isinstance(classes[0], str):
        return None
    stated, right = classes[0], family.classes.get(model_type) if family else None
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
