"""Further names that a compressed-tensors config needs for SGLang, and for a drafter in vLLM."""

import re
from collections.abc import Sequence

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import Scheme

# SGLang takes the size of FP8 blocks from the group with this target, and from no other.
CLASS_TARGET = "Linear"
# What its drafters call their head, which they borrow. A config that ignores it was written for SGLang, and stays so.
DRAFTER_HEAD = r"re:model\.shared_head\.head$"
_DRAFTER_LAYER = "model.decoder."
_FUSED_NAMES = {"fused_qkv_a_proj": "fused_qkv_a_proj_with_mqa"}
# vLLM numbers a drafter's layers on from the model's last. Any depth serves to see whether a config allows for that.
_MODEL_DEPTH = 10_000


def as_fused(module: Module) -> Module | None:
    """The module under the name of the layer that SGLang joins it into, which is the name that it looks up."""
    place = module.place
    if not place.fused or place.role == roles.EXPERTS:
        return None
    leaf = place.fused.rpartition(".")[2]
    leaf = _FUSED_NAMES.get(leaf, leaf)
    name, path = (f"{old.rpartition('.')[0]}.{leaf}" for old in (module.name, place.path))
    return module._replace(name=name, place=place._replace(path=path))


def in_drafter(module: Module) -> Module | None:
    """A linear layer of a trailing MTP head, under the name that SGLang's drafter gives it."""
    if not module.place.in_trailing_mtp or module.role not in roles.PROJECTIONS:
        return None
    place = module.place._replace(prefix=_DRAFTER_LAYER, layer=None)
    return module._replace(name=_DRAFTER_LAYER + place.path.replace("*", "0"), place=place)


def add_names(groups: dict[Scheme, Config], ignore: list[str], modules: Sequence[Module]) -> None:
    """Extends the groups' targets and the ignored names. The modules include those from `as_fused`."""
    for module in filter(None, map(in_drafter, modules)):
        tail = r"mlp\.experts(\..*)?" if module.role == roles.EXPERTS else re.escape(module.place.path)
        pattern = f"re:{re.escape(_DRAFTER_LAYER)}{tail}$"
        patterns = groups[module.scheme]["targets"] if module.scheme in groups else ignore
        if pattern not in patterns:
            patterns.append(pattern)
    ignore.append(DRAFTER_HEAD)
    for scheme, group in groups.items():
        if scheme.in_blocks:
            # Names are matched before classes, and every other linear layer is a target or is ignored by name.
            group["targets"].append(CLASS_TARGET)
            break


def fused_aliases(module: Module) -> list[Module]:
    """The fused layer's names, which vLLM asks about for a drafter. Some EAGLE3 classes leave out `self_attn`."""
    fused = as_fused(module)
    if not fused or fused.place.path != "self_attn.qkv_proj":
        return [fused] if fused else []
    return [
        fused,
        fused._replace(name=fused.name.replace("self_attn.", ""), place=fused.place._replace(path="qkv_proj")),
    ]


def as_running(module: Module) -> Module:
    """A linear layer, named as in the running engine."""
    if module.place.layer is None:
        return module.under("model.")
    layer = _MODEL_DEPTH + module.place.layer
    place = module.place._replace(prefix="model.", layer=layer)
    return module._replace(name=f"model.layers.{layer}.{place.path.replace('*', '0')}", place=place)
