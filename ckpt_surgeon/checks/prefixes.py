"""Surplus pieces that training wrappers and faulty exports leave in tensor names."""

from collections import Counter

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.families.family import MULTIMODAL_PREFIXES
from ckpt_surgeon.families.naming import locate, without_wrappers


def wrapper_renames(checkpoint: Checkpoint) -> dict[str, str]:
    """Module names with a training wrapper's piece in them, and what they should be."""
    # The first test is only there for speed: a model can have 100,000 modules.
    likely = (name for name in checkpoint.modules if "._" in name or name.startswith(("_", "module.", "base_model.")))
    return {name: clean for name in likely if (clean := without_wrappers(name)) != name}


def surplus_prefixes(checkpoint: Checkpoint) -> dict[str, str]:
    """Module names that no loader knows, and what they should be."""
    renames = wrapper_renames(checkpoint)
    if checkpoint.family is None or checkpoint.base.native:
        return renames
    trunk = _trunk_prefix(checkpoint)
    for name, module in checkpoint.modules.items():
        unwrapped = renames.get(name, name)
        place = locate(unwrapped) if name in renames else module.place
        # DeepSeek-V4's head is `mtp.0`, whatever the trunk's prefix is.
        if place.layer is not None and (place.prefix == trunk or (name.startswith("mtp.") and not place.prefix)):
            continue
        if place.layer is not None or place.role != roles.UNKNOWN:
            right_name = _right_prefix(place, trunk) + unwrapped.removeprefix(place.prefix)
            if right_name != name:
                renames[name] = right_name
    return renames


def _right_prefix(place: Place, trunk: str) -> str:
    if ".mtp." in f".{place.prefix}":
        return "mtp."
    if place.role == roles.HEAD and place.layer is None:
        has_vllm_names = place.prefix == "language_model." and trunk == MULTIMODAL_PREFIXES[1]
        return place.prefix if has_vllm_names else ""
    if place.role == roles.VISION:
        return "model." if place.prefix else ""
    return trunk


def _trunk_prefix(checkpoint: Checkpoint) -> str:
    """The commonest of those that this family's loaders take."""
    assert checkpoint.family
    known = checkpoint.family.trunk_prefixes(checkpoint.config)
    counts = Counter(m.place.prefix for m in checkpoint.modules.values() if m.place.layer is not None)
    return max(known, key=counts.__getitem__)


def has_text_only_names(checkpoint: Checkpoint) -> bool:
    """Whether the trunk is named as in a text-only model, while the config is multimodal."""
    is_multimodal = "text_config" in checkpoint.config
    return is_multimodal and checkpoint.family is not None and _trunk_prefix(checkpoint) == "model."


def multimodal_names(checkpoint: Checkpoint) -> dict[str, str]:
    """What the modules of such a trunk should be called."""
    trunk = (m for m in checkpoint.modules.values() if m.place.prefix == "model." and m.role != roles.VISION)
    known = (module for module in trunk if module.role != roles.UNKNOWN or module.place.layer is not None)
    return {module.name: module.under(MULTIMODAL_PREFIXES[0]).name for module in known}
