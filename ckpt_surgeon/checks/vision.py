"""Findings on the vision tower. Only Qwen's is known by its shapes."""

from collections.abc import Iterator

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.peers import REQUIRED
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.family import Dimensions, MissingDimension


def vision_modules(checkpoint: Checkpoint) -> list[Module]:
    return [module for module in checkpoint.modules.values() if module.role == roles.VISION]


def vision_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    settings, subject = checkpoint.config.get("vision_config"), (checkpoint.base.config_name,)
    if not checkpoint.family or not isinstance(settings, dict):
        return
    tower = {module.place.path: module for module in vision_modules(checkpoint)}
    if not tower:
        yield Finding("warning", "vision-absent", "describes a vision tower that no file holds", subject)
    if not any(path.startswith("visual.") for path in tower):
        return
    try:
        expected = checkpoint.family.vision_tower(Dimensions(settings))
    except MissingDimension:
        return
    prefix = next(iter(tower.values())).place.prefix
    for path, shape in expected.items():
        module = tower.get(f"visual.{path}")
        if module is None:
            name = f"{prefix}visual.{path}"
            yield Finding("error", "module-missing", REQUIRED, (name,))
        elif module.parts.keys() == {"bias"} or ("bias" not in module.parts and path != "pos_embed"):
            yield Finding("error", "tensor-missing", "lacks its weight or its bias", (module.name,))
        elif module.shape != shape and module.has_known_shape:
            text = f"has shape {list(module.shape)}, while vision_config gives {list(shape or ())}"
            yield Finding("error", "tensor-shape", text, (module.name,))
        elif shape and "bias" in module.parts and module.parts["bias"].shape != shape[:1]:
            text = f"bias has shape {list(module.parts['bias'].shape)}, expected {list(shape[:1])}"
            yield Finding("error", "tensor-shape", text, (module.name,))
