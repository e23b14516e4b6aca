"""Qwen3.8 Flash-Next: Qwen3.5's layers, with hyper-connections for their norms, and an n-gram table (PLE)."""

from collections.abc import Mapping
from typing import ClassVar

from ckpt_surgeon.core import roles
from ckpt_surgeon.families.caches import VALUE_BYTES, Cache, KeyCache
from ckpt_surgeon.families.dimensions import Dimensions, Parts
from ckpt_surgeon.families.family import NameRule
from ckpt_surgeon.families.layers import qwen_feed_forward
from ckpt_surgeon.families.qwen3_5 import Qwen35


class FlashNext(Qwen35):
    name = "Qwen3.8 Flash-Next"
    model_types = ("qwen4_exp", "qwen4_exp_text")
    classes: ClassVar[Mapping[str, str]] = {
        "qwen4_exp": "Qwen4ExpForConditionalGeneration",
        "qwen4_exp_text": "Qwen4ExpForCausalLM",
    }
    names = (
        NameRule(r"ple\..*", roles.PLE),
        NameRule(r"\w*hyper_connection\w*\.(?!\w*norm(?:_\w+)?$)\w+", roles.MIXING),
    )
    final_norm = None
    reads_attention_bias = ()

    def layer(self, sizes: Dimensions, index: int | None) -> Parts:
        return self.token_mixer(sizes, index) | qwen_feed_forward(sizes, index)

    def cache(self, sizes: Dimensions, index: int | None) -> Cache:
        cache = super().cache(sizes, index)
        if not isinstance(cache, KeyCache):
            return cache
        # The indexer keeps one key for every few tokens.
        tokens = sizes.get("indexer_compress_ratio") or 1
        return cache._replace(index_bytes=sizes.get("indexer_head_dim") * VALUE_BYTES // tokens)

    def mtp_projection(self, sizes: Dimensions) -> Parts:
        return dict.fromkeys(("fc_embedding", "fc_hidden", "pre_fc_norm_embedding", "pre_fc_norm_hidden"))
