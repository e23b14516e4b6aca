"""A compressed-tensors config that SGLang reads too. vLLM and transformers make the same of it as of the usual one."""

import re

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.dialects.compressed import Compressed

# SGLang takes the size of FP8 blocks from the group with this target, and from no other.
CLASS_TARGET = "Linear"
_DRAFTER = "model.decoder."
_FUSED_NAMES = {"fused_qkv_a_proj": "fused_qkv_a_proj_with_mqa"}


def as_fused(module: Module) -> Module | None:
    """The module under the name of the layer that SGLang joins it into, which is the name that it looks up."""
    place = module.place
    if not place.fused or place.role == roles.EXPERTS:
        return None
    leaf = place.fused.rpartition(".")[2]
    leaf = _FUSED_NAMES.get(leaf, leaf)
    name, path = (f"{old.rpartition('.')[0]}.{leaf}" for old in (module.name, place.path))
    return module._replace(name=name, place=place._replace(path=path))


def in_drafter(module: Module) -> Module:
    """A module of a trailing MTP layer, under the name that SGLang's drafter gives it."""
    place = module.place._replace(prefix=_DRAFTER, layer=None)
    return module._replace(name=_DRAFTER + place.path.replace("*", "0"), place=place)


def config_for_sglang(dialect: Compressed, checkpoint: Checkpoint) -> Config | None:
    """None if there are blocks of several sizes, which SGLang cannot tell apart."""
    modules = list(checkpoint.modules.values())
    if len({module.scheme.block for module in modules if module.scheme.in_blocks}) > 1:
        return None
    aliases = [alias for module in modules if (alias := as_fused(module))]
    config = dialect.declaring([], modules + aliases)
    groups = config["config_groups"].values()
    if checkpoint.family and checkpoint.family.trailing_mtp:
        _name_the_drafter(config, [module for module in modules + aliases if module.place.mtp])
    if in_blocks := [group for group in groups if group["weights"].get("strategy") == "block"]:
        # Names are matched before classes, and every other linear layer is a target or is ignored by name.
        in_blocks[0]["targets"] = [*in_blocks[0]["targets"], CLASS_TARGET]
    return config


def _name_the_drafter(config: Config, head: list[Module]) -> None:
    """Adds patterns for that name to the config, beside those for the stored one."""
    groups = Compressed(config).groups_by_scheme
    for module in head:
        if module.role in roles.PROJECTIONS:
            path = module.place.path
            tail = r"mlp\.experts(\..*)?" if module.role == roles.EXPERTS else re.escape(path)
            pattern = f"re:{re.escape(_DRAFTER)}{tail}$"
            patterns = groups[module.scheme]["targets"] if module.scheme in groups else config["ignore"]
            if pattern not in patterns:
                patterns.append(pattern)
    if head:
        config["ignore"].append(r"re:model\.shared_head\.head$")
