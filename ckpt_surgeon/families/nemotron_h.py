"""Nemotron-H: each layer is one block of Mamba, attention, an MLP or experts."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.caches import Cache, State, key_cache, state_bytes
from ckpt_surgeon.families.dimensions import Dimensions, HeadParts, MissingDimension, Parts
from ckpt_surgeon.families.family import Family, NameRule
from ckpt_surgeon.families.layers import attention, joining_layers, mlp, norms


class NemotronH(Family):
    name = "Nemotron-H"
    model_types = ("nemotron_h",)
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
