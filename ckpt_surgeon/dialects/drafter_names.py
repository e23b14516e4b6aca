"""The names under which vLLM looks up a drafter's layers in a quantization config."""

from ckpt_surgeon.core.module import Module
from ckpt_surgeon.dialects.sglang import as_fused

# vLLM numbers a drafter's layers on from its target's last. Any depth serves to see whether a config allows for that.
_TARGET_DEPTH = 10_000


def fused_aliases(module: Module) -> list[Module]:
    """For a drafter, vLLM asks only about the fused layer, and for some EAGLE3 classes also without `self_attn`."""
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
    layer = _TARGET_DEPTH + module.place.layer
    place = module.place._replace(prefix="model.", layer=layer)
    return module._replace(name=f"model.layers.{layer}.{place.path.replace('*', '0')}", place=place)
