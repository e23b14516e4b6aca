"""Mistral Small 4 NVFP4 in its native layout, shrunk: the release's names, dtypes and config, with random weights."""

import json

import tiny
import torch

_NVFP4 = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "tensor_group", "group_size": 16}
_GROUP = {
    "format": "nvfp4-pack-quantized",
    "targets": ["Linear"],
    "weights": _NVFP4 | {"dynamic": False, "scale_dtype": "torch.float8_e4m3fn"},
    "input_activations": _NVFP4 | {"dynamic": "local"},
}
_IGNORE = ["model.embed_tokens", "re:patch_merger.*", "re:vision_encoder.*", "re:vision_language_adapter.*", "lm_head"]
_IGNORE += ["re:.*kv_a_proj_with_mqa$", "re:.*q_a_proj$", "re:.*gate$", "re:.*self_attn.*", "re:.*attention.*"]
PARAMS = {
    **{"dim": 256, "n_layers": 2, "n_heads": 4, "n_kv_heads": 4, "head_dim": 128, "hidden_dim": 512},
    **{"q_lora_rank": 128, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"vocab_size": 512, "norm_eps": 1e-6, "rope_theta": 1e4, "tied_embeddings": False},
    "max_position_embeddings": 16384,
    "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8192},
    "yarn": {"alpha": 1, "apply_scale": False, "beta": 32, "factor": 2, "original_max_position_embeddings": 8192},
    "moe": {
        **{"num_experts": 4, "num_experts_per_tok": 2, "expert_hidden_dim": 256, "num_shared_experts": 1},
        **{"first_k_dense_replace": 0, "route_every_n": 1, "routed_scale": 1.0},
        **{"num_expert_groups": 1, "num_expert_groups_per_tok": 1},
    },
    "vision_encoder": {
        **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1},
        **{"num_channels": 3, "image_size": 56, "max_image_size": 56, "patch_size": 14, "rope_theta": 1e4},
        **{"image_token_id": 10, "image_break_token_id": 12, "image_end_token_id": 13, "spatial_merge_size": 2},
        **{"mm_projector_id": "patch_merge", "adapter_bias": False, "add_pre_mm_projector_layer_norm": True},
    },
}
_LAYER = {
    **{"attention_norm": (256,), "ffn_norm": (256,), "gate": (4, 256)},
    **{"attention.wq_a": (128, 256), "attention.q_a_norm": (128,), "attention.wq_b": (512, 128)},
    **{"attention.wkv_a_with_mqa": (320, 256), "attention.kv_a_norm": (256,), "attention.wkv_b": (768, 256)},
    "attention.wo": (256, 512),
    **{f"{owner}.w{n}": (256, 256) for owner in ("shared_experts", *(f"experts.{e}" for e in range(4))) for n in "123"},
}
_TOWER = "vision_encoder.transformer.layers.0"
SHAPES = {
    **{"tok_embeddings": (512, 256), "norm": (256,), "output": (512, 256)},
    **{f"layers.{layer}.{path}": shape for layer in range(2) for path, shape in _LAYER.items()},
    **{f"{_TOWER}.attention.w{leaf}": (64, 64) for leaf in "qkvo"},
    **{f"{_TOWER}.feed_forward.w{leaf}": (64, 64) for leaf in "123"},
    **{f"{_TOWER}.attention_norm": (64,), f"{_TOWER}.ffn_norm": (64,), "pre_mm_projector_norm": (64,)},
    **{"vision_encoder.ln_pre": (64,), "vision_encoder.patch_conv": (64, 3, 14, 14)},
    **{"vision_language_adapter.w_in": (256, 64), "vision_language_adapter.w_out": (256, 256)},
    "patch_merger.merging_layer": (64, 256),
}


def write(folder, form="nvfp4", vision=True):
    """`form` may also be fp8, as the main release is, or bf16. Returns the stored tensors."""
    tensors, params = {}, dict(PARAMS)
    for name, shape in SHAPES.items():
        if not vision and name.startswith(("vision", "patch", "pre_mm")):
            continue
        weight = tiny._normal(name, shape, 0) + (len(shape) == 1)
        parts = {"weight": weight}
        if form == "nvfp4" and "experts" in name:
            parts, _ = tiny.nvfp4_parts(weight, largest=torch.tensor(0.2))
            parts["input_global_scale"] = torch.tensor([200.0], dtype=torch.bfloat16 if "shared" in name else None)
        elif form == "fp8" and name.startswith("layers") and len(shape) == 2 and "gate" not in name:
            parts, _ = tiny.fp8_parts(weight, "qscale_weight", (0, 0))
            parts = parts | {"qscale_weight": parts["qscale_weight"][0], "qscale_act": torch.tensor(0.02).bfloat16()}
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    if form == "nvfp4":
        params["quantization_config"] = {
            **{"quant_method": "compressed-tensors", "quantization_status": "compressed"},
            **{"format": _GROUP["format"], "config_groups": {"NVFP4": _GROUP}, "ignore": _IGNORE},
        }
    elif form == "fp8":
        params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    if not vision:
        del params["vision_encoder"]
    folder.mkdir(parents=True)
    # The release keeps the scales of the activations in a shard of their own.
    weight_map = {name: f"consolidated-0000{1 + ('input_' in name)}-of-00002.safetensors" for name in tensors}
    for file in set(weight_map.values()):
        tiny.save(folder / file, {name: tensors[name] for name in tensors if weight_map[name] == file})
    metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
    index = {"metadata": metadata, "weight_map": weight_map}
    (folder / "consolidated.safetensors.index.json").write_text(json.dumps(index))
    (folder / "params.json").write_text(json.dumps(params))
    (folder / "tekken.json").write_text("{}")
    return tensors
