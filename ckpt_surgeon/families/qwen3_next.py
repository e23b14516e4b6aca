"""Qwen3-Next: Qwen3.5's layers, with the inputs of linear attention stored already fused."""

from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon.core import roles
from ckpt_surgeon.families.family import NameRule
from ckpt_surgeon.families.qwen3_5 import Qwen35


class Qwen3Next(Qwen35):
    name = "Qwen3-Next"
    model_types = ("qwen3_next",)
    classes: ClassVar[Mapping[str, str]] = {"qwen3_next": "Qwen3NextForCausalLM"}
    names = (
        NameRule(r"linear_attn\.in_proj_qkvz", roles.LINEAR_ATTENTION),
        NameRule(r"linear_attn\.in_proj_ba", roles.RECURRENT_GATE),
    )
    stacks = False
    reads_attention_bias = model_types
    mtp_key = None

    def input_projections(self, qkv_size: int, values: int, heads: int) -> dict[str, int]:
        return {"in_proj_qkvz": qkv_size + values, "in_proj_ba": 2 * heads}
