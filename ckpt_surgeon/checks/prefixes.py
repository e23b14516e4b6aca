"""Prefixes that wrappers and faulty exports leave in tensor names."""

import re
from collections import Counter
from functools import lru_cache

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.families.family import MULTIMODAL_PREFIXES

_WRAPPERS = re.compile(
    r"^(?:module\.|base_model\.model\.)+|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def surplus_prefixes(checkpoint: Checkpoint) -> dict[str, str]:
    """Module names that no loader knows, and what they should be."""
    known = checkpoint.family is not None and not checkpoint.base.native
    trunk, renames = _trunk_prefix(checkpoint) if known else "", {}
    for name, module in checkpoint.modules.items():
        place, prefix = module.place, module.place.prefix
        if known and (place.layer is not None or place.role != roles.UNKNOWN):
            clean = _clean(prefix, place.role if place.layer is None else "", trunk)
            new = name if clean == prefix else clean + name[len(prefix) :]
            new = _WRAPPERS.sub("", new) if "._" in new else new
        else:
            new = _WRAPPERS.sub("", name)
        if new != name:
            renames[name] = new
    return renames


def _trunk_prefix(checkpoint: Checkpoint) -> str:
    """The commonest of those that this family's loaders take."""
    assert checkpoint.family
    known = checkpoint.family.trunk_prefixes(checkpoint.config)
    counts = Counter(m.place.prefix for m in checkpoint.modules.values() if m.place.layer is not None)
    return max(known, key=counts.__getitem__)


def lacks_wrapper(checkpoint: Checkpoint) -> bool:
    """A text-only trunk under a multimodal config."""
    return (
        "text_config" in checkpoint.config and checkpoint.family is not None and _trunk_prefix(checkpoint) == "model."
    )


def wrapped_names(checkpoint: Checkpoint) -> dict[str, str]:
    """What such a trunk should be called."""
    trunk = (m for m in checkpoint.modules.values() if m.place.prefix == "model." and m.role != roles.VISION)
    return {
        m.name: m.under(MULTIMODAL_PREFIXES[0]).name
        for m in trunk
        if m.role != roles.UNKNOWN or m.place.layer is not None
    }


@lru_cache(maxsize=256)
def _clean(prefix: str, role: str, trunk: str) -> str:
    prefix = _WRAPPERS.sub("", prefix)
    if ".mtp." in f".{prefix}":
        return "mtp."
    if role == roles.HEAD:
        return prefix if prefix == "language_model." and trunk == MULTIMODAL_PREFIXES[1] else ""
    if role == roles.VISION:
        return "model." if prefix else ""
    return trunk
