"""Prefixes that wrappers and faulty exports leave in tensor names."""

import re
from functools import lru_cache

from ckpt_surgeon.model import roles
from ckpt_surgeon.model.checkpoint import Checkpoint

_WRAPPERS = re.compile(
    r"^(?:module\.|base_model\.model\.)+|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_TRUNKS = ("model.language_model.", "language_model.model.", "model.", "backbone.", "language_model.backbone.", "")


def surplus_prefixes(checkpoint: Checkpoint) -> dict[str, str]:
    """Module names that no loader knows, and what they should be."""
    known = checkpoint._family is not None and not checkpoint._base.native
    wrapped = known and "text_config" in checkpoint.config
    renames = {}
    for name, module in checkpoint.modules.items():
        place, prefix = module.place, module.place.prefix
        if known and (place.layer is not None or place.role != roles.UNKNOWN):
            kind = place.role if place.layer is None and place.role in (roles.VISION, roles.HEAD) else ""
            clean = _clean(prefix, kind, wrapped)
            new = name if clean == prefix else clean + name[len(prefix) :]
            new = _WRAPPERS.sub("", new) if "._" in new else new
        else:
            new = _WRAPPERS.sub("", name)
        if new != name:
            renames[name] = new
    return renames


@lru_cache(maxsize=256)
def _clean(prefix: str, role: str, multimodal: bool) -> str:
    prefix = _WRAPPERS.sub("", prefix)
    if ".mtp." in f".{prefix}":
        return "mtp."
    if role == roles.HEAD:
        return prefix if prefix == "language_model." else ""
    if role == roles.VISION:
        return prefix and "model."
    if prefix in _TRUNKS:
        return prefix
    if "backbone." in prefix:
        return "backbone."
    return "model.language_model." if multimodal else "model."
