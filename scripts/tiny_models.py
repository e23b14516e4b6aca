"""Tiny random models of transformers' architectures, for the tests and for `derive_allow_list.py`.

    python scripts/tiny_models.py FOLDER [MODEL_TYPE...]

Without a type, it writes those of `ARCHITECTURES`.

Widths are multiples of 128, so that every scheme fits, and no MLP or expert is square, so that a transposition shows.
"""

import dataclasses
import re
import sys
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

HIDDEN, MLP, EXPERT, EXPERTS, VOCABULARY, LAYERS = 128, 384, 256, 4, 1024, 3
MOST_WEIGHTS = 5_000_000  # in one tensor
Settings = dict[str, Any]

# The model types that vLLM 0.36 knows too, under the names and settings that transformers saves.
ARCHITECTURES = """
afmoe apertus arcee aria audioflamingo3 axk1 beam bloom cohere cohere2 cohere2_moe cohere2_vision cwm deepseek_v2
deepseek_v3 deepseek_v32 deepseek_v4 diffusion_gemma ernie4_5 ernie4_5_moe exaone4 exaone4_5 exaone_moe falcon falcon_h1
flex_olmo gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text glm glm4 glm4_moe glm4_moe_lite glm4v
glm4v_moe glm5_next glm_moe_dsa glm_ocr glmasr gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_docling
granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3
hy_v4 hy_v4_vl hyperclovax idefics3 internvl jais2 kimi_linear kolibri1 laguna lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl llama
llama4 llama4_text llava llava_next llava_next_video llava_onevision longcat_flash mamba2 mellum mimo_v2_flash minicpm3
minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2 minimax_m3_vl ministral3 mistral mistral3 mixtral modernbert-decoder
muse_glimmer nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe omniasr opt paddleocr_vl paligemma phi phi3 phimoe
qwen2 qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe
qwen3_next qwen3_vl qwen3_vl_moe qwen4_exp qwen4_exp_text seed_oss smollm3 smolvlm stablelm starcoder2 vaultgemma youtu
zamba2 zaya
""".split()  # noqa: SIM905

# By pattern of a setting's name. The first match wins.
_TEXT_SIZES: Settings = {
    r"(moe_)?hidden_size|n_embd|d_model|(word_embed_proj|ple_embed)_dim|embedding_size": HIDDEN,
    r"(moe|shared?)\w*_intermediate_size|expert_ffn_hidden_size|share_expert_dim": EXPERT,
    r"(\w*dense_|mlp_)?intermediate_size(_mlp)?|ffn_(dim|hidden_size)|n_inner": MLP,
    r"(moe_)?num_(local_)?experts|n_routed_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_?groups|\w+_shared_experts": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"num_(hidden_)?layers|n_layer|max_window_layers": LAYERS,
    r"mamba_n(um)?_heads|n_mamba_heads": 4,
    r"mamba_(d_head|head_?dim)": 64,
    r"mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size": 32,
    r"\w*num_\w*(attention|key|value)_heads|n_head|index_n_heads|linear_num_heads|num_kv_heads": 2,
    r"\w+_lora_rank": 128,
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"num_(nextn_predict|mtp|kv_shared)_layers": 0,
    r"max_position_embeddings|n_positions": 512,
}
_TOWER_SIZES: Settings = {
    r"(out|text)_hidden_size|projection_hidden_dim": HIDDEN,
    r"hidden_size|embed_dim|d_model|(projection_)?intermediate_size|encoder_ffn_dim": 64,
    r"num_(hidden_)?layers|depth|encoder_layers": 1,
    r"num_(attention_|key_value_)?heads|encoder_attention_heads": 2,
    r"head_dim": 32,
    r"deepstack_visual_indexes": [],
    r"fullatt_block_indexes": [0],
    r"pos_emb_(height|width)": 8,
    r"max_source_positions|position_embedding_size": 64,
}
_WRAPPER_SIZES: Settings = {
    r"(projector_|merged_)?hidden_size|alignment_intermediate_size|projection_dim": HIDDEN,
    r"vision_feature_layer": -1,
    r"vocab_size": VOCABULARY,
}


def _layers(*kinds: str, key: str = "layer_types") -> Settings:
    return {key: list(kinds), "num_hidden_layers": len(kinds)}


def _sections(*sizes: int, **more: Any) -> Settings:
    """Multimodal RoPE, whose sections must add up to half of the rotated part of a head."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": list(sizes), **more}}


_RECURRENT = _layers("linear_attention", "full_attention", "linear_attention")
_QWEN3_5 = _sections(11, 11, 10, mrope_interleaved=True, partial_rotary_factor=0.25)
_GEMMA4 = {"hidden_size_per_layer_input": 32, "global_head_dim": 256}
# What the patterns cannot give, by pattern of a model's or a tower's type. All that match apply.
_OWN_SETTINGS: dict[str, Settings] = {
    r"deepseek_v4": {"head_dim": 128, "num_key_value_heads": 1, "o_groups": 2, "partial_rotary_factor": 0.5}
    | _layers("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"),
    r"dory": _layers(*["sliding_attention", "mlp"] * 3)
    | dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    r"dots3_note_text": {"per_layer_config": {}},
    r"ernie4_5_vl_moe_text": {"moe_intermediate_size": [EXPERT, EXPERT], "head_dim": 128},
    r"clip_vision_model": {"image_size": 64, "patch_size": 16},
    r"falcon": {"new_decoder_architecture": True, "ffn_hidden_size": 4 * HIDDEN},
    r"falcon_h1": {"mamba_d_ssm": 256},
    r"gemma3n_text": {"hidden_size_per_layer_input": 32, "laurel_rank": 16},
    r"gemma4": {
        "vision_config": {
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "position_embedding_size": 64,
        }
    },
    r"gemma4_text": _GEMMA4 | {"enable_moe_block": True},
    r"glm4v?_moe(_text)?": {"head_dim": 128},
    r"granitemoehybrid": _RECURRENT,
    r"hunyuan_(v1_\w+|vl_text)": {"head_dim": 64},
    r"lfm2": _layers("conv", "full_attention", "conv") | {"block_auto_adjust_ff_dim": False},
    r"lfm2_moe": _layers("conv", "full_attention", "conv"),
    r"llama4_vision_model": dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64)
    | {"intermediate_size": 256, "image_size": 56},
    r"longcat_flash": {"num_layers": 2, "num_hidden_layers": 4, "zero_expert_num": 2},
    r"mamba2": {"num_heads": 4},
    r"mimo_v2_flash": {"num_attention_heads": 4},
    r"minimax_m2": {"rotary_dim": 128},
    r"molmo2_adapter": {"vision_feature_layer": [0]},
    r"muse_glimmer": {"out_hidden_size": 256},
    r"nemotron_h": _layers("linear_attention", "moe", "full_attention", "mlp", key="layers_block_type"),
    r"qwen2(_5)?_(vl|omni)_text": _sections(8, 12, 12),
    r"qwen3_(vl|vl_moe)_text": _sections(24, 20, 20, mrope_interleaved=True),
    r"qwen3_(vl|omni)_moe_text": {"head_dim": 128},
    r"qwen3_5(_moe)?_text|qwen4_exp_text": _QWEN3_5,
    r"qwen4_exp_text": {"hc_lowrank": 16, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    | {"output_gate_type": "sigmoid", "indexer_budget": 512, "indexer_compress_ratio": 4},
    r"step3p\w+": {"sliding_window": 512},
    r"zaya": {"num_experts_per_tok": 1},
}
# Settings of the releases that vLLM reads, and that transformers' configs lack.
_NO_AUX = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_FOR_VLLM: dict[str, Settings] = {
    r"afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    r"deepseek_v32?|glm_moe_dsa": _NO_AUX,
    r"glm4_moe_lite": _NO_AUX | {"first_k_dense_replace": 1},
    r"glm4v_moe_text": {"use_qk_norm": False},
    r"glm5_next_text": _NO_AUX | {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True},
    r"hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": EXPERT, "route_norm": True, "qk_norm": True},
    r"lfm2": {"conv_dim": HIDDEN, "block_dim": HIDDEN},
    r"longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    r"mimo_v2_flash": {"hybrid_layer_pattern": [0, 1, 1], "moe_layer_freq": [0, 1, 1], "layernorm_epsilon": 1e-5}
    | {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "sliding_window_size": 128,
    },
    r"minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True},
    r"qwen3_vl_moe_text": {"norm_topk_prob": True},
}


def tiny_config(model_type: str, **settings: Any) -> PreTrainedConfig:
    """A small config with a layer of each kind that the default one has. `settings` go to the text model."""
    default = transformers.AutoConfig.for_model(model_type)
    if getattr(default, "text_config", None) is None:
        return _shrunk(default, _TEXT_SIZES, settings)
    shared = {key: value for key, value in settings.items() if key == "tie_word_embeddings"}
    text = _shrunk(default.text_config, _TEXT_SIZES, settings)
    return _shrunk(default, _WRAPPER_SIZES, shared | {"text_config": text})


def _shrunk(default: PreTrainedConfig, sizes: Settings, own: Settings) -> PreTrainedConfig:
    for pattern, more in (*_OWN_SETTINGS.items(), *_FOR_VLLM.items()):
        own = more | own if re.fullmatch(pattern, default.model_type) else own
    old, new = default.to_dict(), {}
    old_depth = old.get("num_hidden_layers") or old.get("depth")
    depth = own.get("num_hidden_layers") or _size_for("num_hidden_layers", sizes)
    for key in (field.name for field in dataclasses.fields(default) if field.name not in own):
        value, size = old.get(key), _size_for(key, sizes)
        if isinstance(part := getattr(default, key, None) if key in default.sub_configs else None, PreTrainedConfig):
            new[key] = _shrunk(part, _TOWER_SIZES, {})
        elif depth and isinstance(value, list) and len(value) == old_depth > 4:
            kinds = [size or 2] if size or key.endswith("heads_per_layer") else list(dict.fromkeys(value))
            new[key] = (kinds + kinds[-1:] * depth)[:depth]
        elif size is not None:
            new[key] = size
        elif re.search(r"(token|patch)_(id|index)$", key) and value is not None:
            new[key] = VOCABULARY - 1 - zlib.crc32(key.encode()) % 16
    return type(default)(**new, **own)


def _size_for(key: str, sizes: Settings) -> Any:
    return next((size for pattern, size in sizes.items() if re.fullmatch(pattern, key)), None)


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that generates text. For a multimodal config, it is the one with the towers."""
    tables = [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    if hasattr(config, "text_config"):
        tables.insert(0, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
        tables.insert(0, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    return getattr(transformers, next(table[config.model_type] for table in tables if config.model_type in table))


def tiny_model(model_type: str, **settings: Any) -> PreTrainedModel:
    """A BF16 model whose weights are large enough for each layer to move the logits. A type gives one model always."""
    config = tiny_config(model_type, **settings)
    with torch.device("meta"):
        size, name = max((value.numel(), key) for key, value in model_class(config)(config).named_parameters())
    if size > MOST_WEIGHTS:
        raise ValueError(f"{name} has {size:,} weights, so a size of {model_type} was not reduced.")
    torch.manual_seed(zlib.crc32(model_type.encode()))
    model = model_class(config)._from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and not name.endswith(("A_log", "dt_bias")):
                parameter.normal_(0, 0.06)
            elif name.endswith("bias"):
                parameter.add_(torch.randn_like(parameter), alpha=0.03)
    return model


def save_tiny_model(model_type: str, folder: Path, **settings: Any) -> Path:
    """Write the weights and the config, but no tokenizer."""
    tiny_model(model_type, **settings).save_pretrained(folder)
    if model_type == "qwen3_vl_moe":  # Its releases hold [experts, inputs, outputs], and vLLM reads only that.
        stored = load_file(folder / "model.safetensors")
        stacks = {name: value.mT.contiguous() for name, value in stored.items() if ".experts." in name}
        save_file(stored | stacks, folder / "model.safetensors", {"format": "pt"})
    return folder


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for wanted in sys.argv[2:] or ARCHITECTURES:
        save_tiny_model(wanted, Path(sys.argv[1]) / wanted)
