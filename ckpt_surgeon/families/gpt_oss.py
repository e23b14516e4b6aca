"""gpt-oss: attention with sinks, and experts with biases, whose stacks are transposed and interleave gate with up."""

import re
from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.dimensions import Dimensions, Parts, Shapes
from ckpt_surgeon.families.family import QKV_PATHS, Family, NameRule
from ckpt_surgeon.families.layers import attention, mlp, norms

# Tools that can quantize only linear layers store the experts as lists of those.
_LISTED_EXPERT = re.compile(r"\.experts\.(gate_up_proj|down_proj)s\.([0-9]+)$")
_INNER_EXPERTS = re.compile(r"\.experts\.experts\.")


class GptOss(Family):
    name = "gpt-oss"
    model_types = ("gpt_oss",)
    classes: ClassVar[Mapping[str, str]] = {"gpt_oss": "GptOssForCausalLM"}
    names = (NameRule(r"self_attn\.sinks", roles.SINK), NameRule(r"mlp\.router", roles.ROUTER))
    transposed_stacks = True

    def usual_name(self, name: str, settings: Config) -> str:
        name = _INNER_EXPERTS.sub(".experts.", _LISTED_EXPERT.sub(r".experts.\2.\1", name))
        for usual, joined in stacks.INTERLEAVED_NAMES.items():
            if name.endswith(f".{joined}"):
                return name.removesuffix(joined) + usual
        return name.removesuffix(".linear") if name.endswith(".router.linear") else name

    def parts_in(self, module: Module, settings: Config) -> Shapes:
        if module.is_stack or module.place.leaf != "gate_up_proj" or not module.shape:
            return super().parts_in(module, settings)
        half = (module.shape[0] // 2, *module.shape[1:])
        return {"mlp.experts.*.gate_proj": half, "mlp.experts.*.up_proj": half}

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        parts = norms(sizes) | attention(sizes) | mlp(sizes, "mlp.experts.*", sizes["intermediate_size"])
        return parts | {
            "self_attn.sinks": (sizes["num_attention_heads"],),
            "mlp.router": (sizes.experts, sizes["hidden_size"]),
        }

    def biased_paths(self, settings: Config) -> set[str]:
        paths = {"mlp.router", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
        return paths | {*QKV_PATHS, "self_attn.o_proj"} if settings.get("attention_bias", True) else paths
