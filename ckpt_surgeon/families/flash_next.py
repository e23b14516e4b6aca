"""Qwen3.8 Flash-Next: Qwen3.5's layers, with hyper-connections for their norms, and an n-gram table (PLE)."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import count as counting
from itertools import islice
from math import isqrt
from typing import ClassVar

from ckpt_surgeon import limits
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import NGRAM_TABLE
from ckpt_surgeon.families.family import (
    VALUE_BYTES,
    Cache,
    Dimensions,
    KeyCache,
    MissingDimension,
    NameRule,
    Paging,
    Parts,
    Shapes,
)
from ckpt_surgeon.families.layers import below, qwen_feed_forward
from ckpt_surgeon.families.qwen import Qwen35
from ckpt_surgeon.units import ceil_div, round_up

_USUAL_SHARDS = 512
# Far above any release, and low enough for a quick search for primes.
_MOST_SHARDS, _MOST_HEADS, _MOST_ROWS_PER_HEAD = 4096, 256, 1 << 30


class FlashNext(Qwen35):
    name = "Qwen3.8 Flash-Next"
    classes: ClassVar[Mapping[str, str]] = {
        "qwen4_exp": "Qwen4ExpForConditionalGeneration",
        "qwen4_exp_text": "Qwen4ExpForCausalLM",
    }
    names = (
        NameRule(r"ple\.ple_embedding\.ngram_embedding(?:\.shard_[0-9]+)?", roles.PLE, "ngram_embedding"),
        NameRule(r"ple\.(?:key|value)_proj", roles.PLE, "kv_proj"),
        NameRule(r"ple\..*", roles.PLE),
        NameRule(r"\w*hyper_connection\w*\.(?!\w*norm(?:_\w+)?$)\w+", roles.MIXING),
    )
    quantizable_paths = ("ple.key_proj", "ple.value_proj", "self_attn.indexer.index_qk_proj")
    final_norm = None
    reads_attention_bias = ()

    def layer(self, sizes: Dimensions, index: int | None) -> Parts:
        parts = self.token_mixer(sizes, index) | qwen_feed_forward(sizes, index)
        if "self_attn.q_proj" in parts and sizes.get("indexer_n_heads"):
            parts |= _indexer(sizes)
        for parent in ("attn_hyper_connection", "mlp_hyper_connection"):
            parts |= _hyper_connection(sizes, parent, injects=True)
        if index is not None and index in (with_table := _layers_with_table(sizes.settings)):
            parts |= _ple(sizes, with_table.index(index))
        return parts

    def outside_layers(self, sizes: Dimensions) -> Parts:
        return _hyper_connection(sizes, "hyper_connection_mixer", injects=False)

    def cache(self, sizes: Dimensions, index: int | None) -> Cache:
        cache = super().cache(sizes, index)
        if not isinstance(cache, KeyCache):
            return cache
        # The indexer keeps one key for every few tokens.
        tokens = sizes.get("indexer_compress_ratio") or 1
        return cache._replace(index_bytes=sizes.get("indexer_head_dim") * VALUE_BYTES // tokens)

    def paging(self, sizes: Dimensions) -> Paging:
        """The table's convolution has a state, and the indexer keeps its latest keys in a ring."""
        has_table, has_indexer = bool(_layers_with_table(sizes.settings)), bool(sizes.get("indexer_n_heads"))
        return Paging(further_states=int(has_table), single_pages=int(has_indexer))

    def mtp_projection(self, sizes: Dimensions) -> Parts:
        hidden, streams = sizes["hidden_size"], sizes.get("hc_count")
        return self.outside_layers(sizes) | {
            "fc_embedding": (hidden, hidden),
            "fc_hidden": (hidden, hidden),
            "pre_fc_norm_embedding": (hidden,),
            "pre_fc_norm_hidden": (streams * hidden,) if streams else None,
        }

    def parts_in(self, module: Module, settings: Config) -> Shapes:
        """A table in one tensor stands for all its shards."""
        if module.place.path == NGRAM_TABLE and module.holds_ngram_rows:
            return table_shards(settings, *module.shape)
        return super().parts_in(module, settings)

    def ngram_rows_per_token(self, settings: Config) -> int:
        """One for each hash head. Every length of n-gram from 2 on has its own heads."""
        return ((count(settings, "ngram_size") or 3) - 1) * (count(settings, "heads_per_ngram") or 8)


def _layers_with_table(settings: Config) -> list[int]:
    """The numbers of the layers that have an n-gram table. The config counts from 1, and loaders sort them."""
    stated = settings.get("ple_layer_ids")
    numbers = stated[: limits.LAYERS] if isinstance(stated, list) else []
    return sorted({number - 1 for number in numbers if type(number) is int})


def shard_count(settings: Config) -> int:
    return count(settings, "split_ngram_parts") or _USUAL_SHARDS


def shard_number(module: Module) -> int | None:
    """The number of a shard of an n-gram table, and None for any other module."""
    _, is_shard, number = module.place.path.partition(f"{NGRAM_TABLE}.shard_")
    return int(number) if is_shard and number.isdecimal() and len(number) < 10 else None


def table_shards(settings: Config, rows: int, columns: int) -> Shapes:
    """The paths and shapes of the shards in which vLLM expects a table of this size. Empty ones are left out."""
    height = ceil_div(rows, min(shard_count(settings), _MOST_SHARDS)) or 1
    starts = enumerate(range(0, rows, height))
    return {f"{NGRAM_TABLE}.shard_{number}": (min(height, rows - start), columns) for number, start in starts}


def _indexer(sizes: Dimensions) -> Parts:
    size, heads = sizes["indexer_head_dim"], sizes["indexer_n_heads"] + sizes["indexer_kv_heads"]
    return {
        "self_attn.indexer.index_qk_proj": (heads * size, sizes["hidden_size"]),
        "self_attn.indexer.q_layernorm": (size,),
        "self_attn.indexer.k_layernorm": (size,),
    }


def _hyper_connection(sizes: Dimensions, parent: str, injects: bool) -> Parts:
    streams, rank = sizes.get("hc_count"), sizes.get("hc_lowrank")
    if not streams or not rank:
        return {}
    wide = streams * sizes["hidden_size"]
    parts: Parts = {"hc_norm": (wide,), "input_mix_weight_down": (rank, wide), "input_mix_weight_up": (wide, rank)}
    if injects:
        parts["block_inject_weight"] = (streams, wide)
    return below(parent, parts)


def _ple(sizes: Dimensions, number: int) -> Parts:
    """The shapes of a layer's n-gram table and its projections. `number` is its place among the tables."""
    hidden, width = sizes["hidden_size"], sizes.get("ple_embed_dim") or sizes["hidden_size"]
    wide, heads = sizes["hc_count"] * hidden, (sizes["ngram_size"] - 1) * sizes["heads_per_ngram"]
    base, multiple = sizes["ngram_vocab_size_base"], sizes["make_ngram_vocab_size_divisible_by"]
    if not 0 < (number + 1) * heads <= _MOST_HEADS or base > _MOST_ROWS_PER_HEAD:
        raise MissingDimension("a usable size of the n-gram table")
    # Each head has a prime number of rows: the next that no earlier head has.
    rows = round_up(sum(_primes_from(base, (number + 1) * heads)[-heads:]), multiple)
    parts: Parts = {
        "ple.key_proj": (wide, width),
        "ple.value_proj": (hidden, width),
        "ple.conv1d": (wide, 1, sizes["ple_conv_kernel_size"]),
    }
    parts |= dict.fromkeys(("ple.norm_key", "ple.norm_query", "ple.norm_conv"), (wide,))
    return parts | table_shards(sizes.settings, rows, width // heads)


@lru_cache(maxsize=64)
def _primes_from(start: int, wanted: int) -> tuple[int, ...]:
    primes = (n for n in counting(max(2, start)) if all(n % divisor for divisor in range(2, isqrt(n) + 1)))
    return tuple(islice(primes, wanted))
