"""DeepSeek-V4: attention over compressed keys, hyper-connections, and first layers that route by the token's id.

The release has short names of its own (`layers.3.attn.wq_a`, `head`), and transformers has others. Paths here are
vLLM's, since a quantization config must match those.
"""

import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.family import (
    VALUE_BYTES,
    Cache,
    Dimensions,
    Draft,
    Family,
    HeadParts,
    KeyCache,
    MissingDimension,
    NameRule,
    Parts,
    Shapes,
)
from ckpt_surgeon.families.layers import below, mlp, norms, stream_mixers
from ckpt_surgeon.units import ceil_div

_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_RELEASE_PROJECTIONS = {usual: own for own, usual in _PROJECTIONS.items()}
_MTP_LAYER = re.compile(r"(?<![^.])mtp\.([0-9]{1,4})\.")
_TOWER = re.compile(r"^(?=vision\.|aligner\.|image_)")
# In this order, from the release's names and transformers' to the usual ones.
_RENAMINGS = {
    re.compile(old): new
    for old, new in {
        r"(?<![^.])(?:embed|emb\.tok_emb)$": "embed_tokens",
        r"(?<![^.])head$": "lm_head",
        r"hc_head\.hc_": "hc_head_",
        r"\.(attn|ffn)_hc\.": r".hc_\1_",
        r"\.input_layernorm$": ".attn_norm",
        r"\.post_attention_layernorm$": ".ffn_norm",
        r"\.self_attn\.": ".attn.",
        r"\.compressor\.indexer\.(?:scorer\.)?(?=q_b_proj|wq_b|weights_proj)": ".indexer.",
        r"\.compressor\.indexer\.": ".indexer.compressor.",
        r"\.compressor\.kv_norm$": ".compressor.norm",
        r"\.compressor\.gate_proj$": ".compressor.wgate",
        r"\.attn\.norm$": ".attn.kv_norm",
        r"\.position_bias$": ".ape",
        r"\.q_a_norm$": ".q_norm",
        r"\.sinks$": ".attn_sink",
        r"\.(q_a|q_b|kv|o_a|o_b)_proj$": r".w\1",
    }.items()
}
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_DSPARK_KEY = "dspark_target_layer_ids"


class DeepSeekV4(Family):
    name = "DeepSeek-V4"
    classes: ClassVar[Mapping[str, str]] = {"deepseek_v4": "DeepseekV4ForCausalLM"}
    interchangeable_classes = ("DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration")
    names = (
        NameRule(r"attn\.(?:wq_a|wkv)", roles.ATTENTION, "fused_wqa_wkv"),
        NameRule(r"attn\.(?:wq_b|wo_a|wo_b)", roles.ATTENTION),
        NameRule(r"attn\.attn_sink", roles.SINK),
        NameRule(r"attn\.compressor\.(?:wkv|wgate|ape)", roles.COMPRESSOR),
        NameRule(r"attn\.indexer\.(?:wq_b|weights_proj|compressor\.(?:wkv|wgate|ape))", roles.INDEXER),
        NameRule(r"ffn\.gate\.(?:tid2eid|bias_vl)", roles.ROUTER),
        # The release has these in FP8, and vLLM builds them like any linear layer. So they are not `mtp-projection`.
        NameRule(r"e_proj|h_proj|main_proj", roles.MLP),
        NameRule(r"markov_head\.markov_w[12]|confidence_head\.proj", roles.MTP_PROJECTION),
    )
    replicated_leaves = ("wq_a", "wkv", "e_proj", "h_proj", "main_proj")
    looked_up = ("ffn.gate.tid2eid", "attn.compressor.ape", "attn.indexer.compressor.ape")
    has_mtp = True
    mtp_key = "num_nextn_predict_layers"
    trailing_mtp = True  # vLLM numbers `mtp.0` as the layer after the trunk's last

    def usual_name(self, name: str, settings: Config) -> str:
        if "mtp." in name:
            layers = count(settings, "num_hidden_layers")
            name = _MTP_LAYER.sub(lambda match: f"layers.{layers + int(match[1])}.", name, count=1)
        name = name.replace(".mlp.", ".ffn.")
        if "experts." in name:
            parent, _, leaf = name.rpartition(".")
            return f"{parent}.{_PROJECTIONS.get(leaf, leaf)}"
        for old, new in _RENAMINGS.items():
            name = old.sub(new, name)
        return _TOWER.sub("vision_tower.", name)

    def release_name(self, name: str, settings: Config) -> str:
        layers, in_layer = count(settings, "num_hidden_layers"), re.match(r"layers\.([0-9]+)(.*)", name)
        if in_layer and int(in_layer[1]) >= layers:
            name = f"mtp.{int(in_layer[1]) - layers}{in_layer[2]}"
        parent, dot, leaf = name.rpartition(".")
        own = {"embed_tokens": "embed", "lm_head": "head", "e_score_correction_bias": "bias", **_RELEASE_PROJECTIONS}
        return parent + dot + own.get(leaf, leaf)

    def parts_in(self, module: Module, settings: Config) -> Shapes:
        parts = super().parts_in(module, settings)
        if module.place.path == "ffn.gate" and module.bias:
            parts["ffn.gate.e_score_correction_bias"] = module.bias.shape
        return parts

    def trunk_prefixes(self, config: Config) -> tuple[str, ...]:
        return ("", "model.")

    def outside_layers(self, sizes: Dimensions) -> Parts:
        streams = sizes["hc_mult"]
        return {
            "hc_head_fn": (streams, streams * sizes["hidden_size"]),
            "hc_head_base": (streams,),
            "hc_head_scale": (1,),
        }

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        return _block(sizes, _compress_ratio(sizes, index), _routes_by_id(sizes, index))

    def cache(self, sizes: Dimensions, index: int | None) -> Cache:
        """A key is also the value. It is FP8 but for its rotated part, with 8 bytes of scales."""
        rotated = sizes.get("qk_rope_head_dim") or 64
        key_bytes = sizes["head_dim"] - rotated + rotated * VALUE_BYTES + 8
        if index is None or not (ratio := _compress_ratio(sizes, index)):
            return KeyCache(1, key_bytes, sizes.get("sliding_window"))
        # The window of such a layer is left out, since it is small beside the compressed keys.
        has_indexer = ratio == _RATIOS["compressed_sparse_attention"]
        index_bytes = ceil_div(sizes["index_head_dim"] + 4, ratio) if has_indexer else 0
        return KeyCache(1, ceil_div(key_bytes, ratio), index_bytes=index_bytes)

    def mtp_head(self, sizes: Dimensions, depth: int) -> HeadParts:
        hidden, block = sizes["hidden_size"], _block(sizes, ratio=0, routes_by_id=False)
        ending = norms(sizes, "norm") | self.outside_layers(sizes)
        tapped_layers = sizes.settings.get(_DSPARK_KEY)
        if not isinstance(tapped_layers, list):
            joining = norms(sizes, "enorm", "hnorm") | dict.fromkeys(("e_proj", "h_proj"), (hidden, hidden))
            return {sizes.layers + step: block | joining | ending for step in range(depth)}
        stages = [dict(block) for _ in range(min(sizes.get("n_mtp_layers") or 3, 64))]
        stages[0] |= norms(sizes, "main_norm") | {"main_proj": (hidden, len(tapped_layers) * hidden)}
        stages[-1] |= ending | dict.fromkeys(("markov_head.markov_w1", "markov_head.markov_w2"))
        return dict(enumerate(stages, sizes.layers))

    def mtp_depth(self, modules: Iterable[Module]) -> int:
        """Later releases store a DSpark drafter as their head. It has three layers, and their configs count it as 1."""
        head = [module for module in modules if module.place.mtp]
        is_dspark = any(module.place.path.startswith(("main_", "markov_head.")) for module in head)
        return 1 if is_dspark else super().mtp_depth(head)

    def draft(self, settings: Config) -> Draft:
        if _DSPARK_KEY in settings:
            return Draft("dspark", count(settings, "dspark_block_size"))
        return super().draft(settings)


def _compress_ratio(sizes: Dimensions, index: int) -> int:
    """How many tokens share one key in this layer; 0 if it sees only its window."""
    kind = str(sizes.of_layer("layer_types", index))
    if kind in _RATIOS:
        rates = sizes.settings.get("compress_rates")
        return (count(rates, kind) if isinstance(rates, dict) else 0) or _RATIOS[kind]
    ratio = sizes.of_layer("compress_ratios", index)
    if type(ratio) is not int:
        raise MissingDimension("compress_ratios")
    return ratio if ratio > 1 else 0


def _routes_by_id(sizes: Dimensions, index: int) -> bool:
    if kind := sizes.of_layer("mlp_layer_types", index):
        return bool(kind == "hash_moe")
    return index < (sizes.get("num_hash_layers") if "num_hash_layers" in sizes.settings else 3)


def _block(sizes: Dimensions, ratio: int, routes_by_id: bool) -> Parts:
    inner = sizes["moe_intermediate_size"]
    parts = norms(sizes, "attn_norm", "ffn_norm") | stream_mixers(sizes) | _attention(sizes, ratio)
    parts |= mlp(sizes, "ffn.experts.*", inner) | {"ffn.gate": (sizes.experts, sizes["hidden_size"])}
    if shared := sizes.get("n_shared_experts"):
        parts |= mlp(sizes, "ffn.shared_experts", shared * inner)
    if routes_by_id:
        return parts | {"ffn.gate.tid2eid": (sizes["vocab_size"], sizes["num_experts_per_tok"])}
    return parts | {"ffn.gate.e_score_correction_bias": (sizes.experts,)}


def _attention(sizes: Dimensions, ratio: int) -> Parts:
    hidden, heads, size = sizes["hidden_size"], sizes["num_attention_heads"], sizes["head_dim"]
    rank, groups = sizes["q_lora_rank"], sizes["o_groups"]
    output_rank = groups * sizes["o_lora_rank"]
    parts: Parts = {
        "attn.wq_a": (rank, hidden),
        "attn.q_norm": (rank,),
        "attn.wq_b": (heads * size, rank),
        "attn.wkv": (size, hidden),
        "attn.kv_norm": (size,),
        "attn.wo_a": (output_rank, heads * size // groups),
        "attn.wo_b": (hidden, output_rank),
        "attn.attn_sink": (heads,),
    }
    if ratio:
        parts |= _compressor(sizes, "attn.compressor", size, ratio)
    if ratio == _RATIOS["compressed_sparse_attention"]:
        index_heads, index_size = sizes["index_n_heads"], sizes["index_head_dim"]
        parts |= _compressor(sizes, "attn.indexer.compressor", index_size, ratio)
        parts["attn.indexer.wq_b"] = (index_heads * index_size, rank)
        parts["attn.indexer.weights_proj"] = (index_heads, hidden)
    return parts


def _compressor(sizes: Dimensions, parent: str, size: int, ratio: int) -> Parts:
    # The short windows overlap, so each token contributes to two keys.
    width = 2 * size if ratio == _RATIOS["compressed_sparse_attention"] else size
    projection = (width, sizes["hidden_size"])
    return below(parent, {"wkv": projection, "wgate": projection, "ape": (ratio, width), "norm": (size,)})
