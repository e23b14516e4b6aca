"""Llama and the dense models with its layers, Gemma 4, gpt-oss and Nemotron-H."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.config import Config, count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.family import (
    QKV_PATHS,
    VALUE_BYTES,
    Cache,
    Dimensions,
    Family,
    HeadParts,
    KeyCache,
    MissingDimension,
    NameRule,
    Parts,
    Shapes,
    State,
    key_cache,
    state_bytes,
    window,
)
from ckpt_surgeon.families.layers import attention, joining_layers, mlp, norms, qwen_feed_forward

# Tools that can quantize only linear layers store the experts as lists of those.
_LISTED_EXPERT = re.compile(r"\.experts\.(gate_up_proj|down_proj)s\.([0-9]+)$")
_INNER_EXPERTS = re.compile(r"\.experts\.experts\.")


class Llama(Family):
    name = "Llama-style"
    classes: ClassVar[Mapping[str, str]] = {
        "llama": "LlamaForCausalLM",
        "mistral": "MistralForCausalLM",
        "qwen2": "Qwen2ForCausalLM",
        "qwen3": "Qwen3ForCausalLM",
        "smollm3": "SmolLM3ForCausalLM",
    }
    interchangeable_classes = ("LlamaForCausalLM", "MistralForCausalLM")
    reads_attention_bias = ("llama", "smollm3", "qwen3")

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        normed = sizes.settings.get("model_type") == "qwen3"
        return norms(sizes) | attention(sizes, normed=normed) | qwen_feed_forward(sizes, index)

    def biased_paths(self, settings: Config) -> set[str]:
        paths, model_type = super().biased_paths(settings), settings.get("model_type")
        if model_type == "qwen2":
            paths.update(QKV_PATHS)
        if model_type == "llama" and settings.get("mlp_bias"):
            paths.update(("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"))
        return paths


class Gemma4(Family):
    name = "Gemma 4"
    classes: ClassVar[Mapping[str, str]] = {
        "gemma4": "Gemma4ForConditionalGeneration",
        "gemma4_text": "Gemma4ForCausalLM",
    }
    names = (
        NameRule(r"router\.\w+", roles.ROUTER),
        NameRule(r"(?:embed_tokens_)?per_layer(?:_\w+)?", roles.PLE),
        NameRule(r"layer_scalar", roles.NORM),
    )
    ties_by_default = True
    stacks = True
    reads_attention_bias = ("gemma4_text",)

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        parts = norms(sizes) | norms(sizes, "pre_feedforward_layernorm", "post_feedforward_layernorm")
        parts |= _attention(sizes, index)
        inner = count(_own_settings(sizes, index), "intermediate_size")
        if not inner:
            is_doubled = _reuses_earlier_keys(sizes, index) and sizes.settings.get("use_double_wide_mlp")
            inner = sizes["intermediate_size"] * (2 if is_doubled else 1)
        parts |= mlp(sizes, "mlp", inner)
        if sizes.settings.get("enable_moe_block"):
            parts |= mlp(sizes, "experts.*", sizes["moe_intermediate_size"])
            parts["router.proj"] = (sizes.experts, sizes["hidden_size"])
        return parts

    def cache(self, sizes: Dimensions, index: int | None) -> Cache:
        """Values are cached even where they come from the keys' weights, since only the keys are rotated."""
        parts = _attention(sizes, index or 0)
        keys, head = parts.get("self_attn.k_proj"), parts["self_attn.q_norm"]
        if not (keys and head):
            return None
        return KeyCache(keys[0] // head[0], 2 * head[0] * VALUE_BYTES, window(sizes, index))


def _attention(sizes: Dimensions, index: int) -> Parts:
    is_full = sizes.of_layer("layer_types", index) == "full_attention"
    keys_are_values = is_full and bool(sizes.settings.get("attention_k_eq_v"))
    # Newer configs give a layer's own sizes by its number. Older ones call those of full attention "global".
    own = _own_settings(sizes, index)
    head_dim, key_value_heads = count(own, "head_dim"), count(own, "num_key_value_heads")
    if is_full:
        head_dim = head_dim or sizes.get("global_head_dim")
    if keys_are_values:
        key_value_heads = key_value_heads or sizes.get("num_global_key_value_heads")
    head_dim = head_dim or sizes["head_dim"]
    key_value_heads = key_value_heads or sizes["num_key_value_heads"]

    hidden, inner = sizes["hidden_size"], sizes["num_attention_heads"] * head_dim
    parts: Parts = {
        "self_attn.q_proj": (inner, hidden),
        "self_attn.o_proj": (hidden, inner),
        "self_attn.q_norm": (head_dim,),
    }
    if not _reuses_earlier_keys(sizes, index):
        parts["self_attn.k_proj"] = (key_value_heads * head_dim, hidden)
        if not keys_are_values:
            parts["self_attn.v_proj"] = parts["self_attn.k_proj"]
    return parts


def _reuses_earlier_keys(sizes: Dimensions, index: int) -> bool:
    return index >= sizes.layers - sizes.get("num_kv_shared_layers")


def _own_settings(sizes: Dimensions, index: int) -> Config:
    by_number = sizes.settings.get("per_layer_config")
    if not isinstance(by_number, dict):
        return {}
    own = by_number.get(str(index)) or by_number.get(f"{index:02}")
    return own if isinstance(own, dict) else {}


class GptOss(Family):
    name = "gpt-oss"
    classes: ClassVar[Mapping[str, str]] = {"gpt_oss": "GptOssForCausalLM"}
    names = (NameRule(r"self_attn\.sinks", roles.SINK), NameRule(r"mlp\.router", roles.ROUTER))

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


class NemotronH(Family):
    name = "Nemotron-H"
    classes: ClassVar[Mapping[str, str]] = {"nemotron_h": "NemotronHForCausalLM"}
    names = (
        NameRule(r"mixer\.[qkv]_proj", roles.ATTENTION, "qkv_proj"),
        NameRule(r"mixer\.(?:o_proj|qkv_proj|q_b_proj|kv_b_proj)", roles.ATTENTION),
        NameRule(r"mixer\.(?:in|out)_proj", roles.LINEAR_ATTENTION),
        NameRule(r"mixer\.(?:A_log|dt_bias|D)", roles.RECURRENT_STATE),
        NameRule(r"mixer\.conv1d", roles.CONV1D),
        NameRule(r"embeddings", roles.EMBEDDING),
    )
    final_norm = "norm_f"
    embedding = "embeddings"
    has_mtp = True
    mtp_key = "num_nextn_predict_layers"

    def layer(self, sizes: Dimensions, index: int) -> Parts:
        kinds = _block_kinds(sizes, "")
        return _block(sizes, kinds[index]) if index < len(kinds) else norms(sizes, "norm")

    def mtp_head(self, sizes: Dimensions, depth: int) -> HeadParts:
        blocks = [_block(sizes, kind) for kind in _block_kinds(sizes, "mtp_") or "*E"]
        blocks[0] |= joining_layers(sizes)
        blocks[-1] |= norms(sizes, "final_layernorm")
        return dict(enumerate(blocks))

    def cache(self, sizes: Dimensions, index: int | None) -> Cache:
        if index is None or "mixer.k_proj" in self.layer(sizes, index):
            return key_cache(sizes, None)
        if not (convolution := self.layer(sizes, index).get("mixer.conv1d")):
            return None
        values = sizes["mamba_num_heads"] * sizes["mamba_head_dim"] * sizes["ssm_state_size"]
        dtype = sizes.settings.get("mamba_ssm_cache_dtype", "float32")
        return State(values * state_bytes(dtype), convolution[0], sizes["conv_kernel"])

    def mtp_depth(self, modules: Iterable[Module]) -> int:
        """The one step of this head spans several stored layers."""
        return min(1, super().mtp_depth(modules))

    def biased_paths(self, settings: Config) -> set[str]:
        return {"mixer.conv1d"} if settings.get("use_conv_bias") else set()

    def trunk_prefixes(self, config: Config) -> tuple[str, ...]:
        return super().trunk_prefixes(config) if "text_config" in config else ("backbone.", "model.")


def _block(sizes: Dimensions, kind: object) -> Parts:
    hidden, parts = sizes["hidden_size"], norms(sizes, "norm")
    if kind in ("M", "mamba", "linear_attention"):
        heads = sizes["mamba_num_heads"]
        inner = heads * sizes["mamba_head_dim"]
        conv_channels = inner + 2 * sizes["n_groups"] * sizes["ssm_state_size"]
        parts |= {"mixer.in_proj": (inner + conv_channels + heads, hidden), "mixer.out_proj": (hidden, inner)}
        return parts | {
            "mixer.conv1d": (conv_channels, 1, sizes["conv_kernel"]),
            "mixer.A_log": (heads,),
            "mixer.D": (heads,),
            "mixer.dt_bias": (heads,),
        }
    if kind in ("*", "attention", "full_attention"):
        return parts | attention(sizes, "mixer")
    if kind in ("-", "mlp"):
        return parts | mlp(sizes, "mixer", sizes["intermediate_size"], gated=False)
    if kind not in ("E", "moe"):
        raise MissingDimension("layers_block_type")
    inner, outer = sizes["moe_intermediate_size"], sizes.get("moe_latent_size") or hidden
    parts |= {"mixer.experts.*.up_proj": (inner, outer), "mixer.experts.*.down_proj": (outer, inner)}
    parts |= mlp(sizes, "mixer.shared_experts", sizes["moe_shared_expert_intermediate_size"], gated=False)
    return parts | {"mixer.gate": (sizes.experts, hidden), "mixer.gate.e_score_correction_bias": (sizes.experts,)}


def _block_kinds(sizes: Dimensions, prefix: str) -> Any:
    kinds = sizes.settings.get(f"{prefix}layers_block_type") or sizes.settings.get(f"{prefix}hybrid_override_pattern")
    return kinds if isinstance(kinds, str | list) else ()
