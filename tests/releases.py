"""Flash-Next, GLM-5.3-Flash, DeepSeek-V4 and gpt-oss in the layouts of their releases, without the code under test.

Names and shapes come from transformers' models. The MTP heads, which transformers lacks, follow vLLM's. A model is
either tiny, with random values, or has the release's dimensions and lives on the meta device.

    python tests/releases.py FOLDER    writes the tiny ones
"""

import json
import re
import sys
from functools import cache
from pathlib import Path

import tiny
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding"
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

# The dimensions in each release's config.json. transformers' defaults are those of GLM-5.3-Flash and DeepSeek-V4-Flash.
_FLASH_NEXT = {"vocab_size": 248320, "hidden_size": 2560, "num_hidden_layers": 48, "head_dim": 256, "eos_token_id": 1}
_FLASH_NEXT |= {"num_attention_heads": 24, "num_key_value_heads": 2, "hc_count": 4, "hc_lowrank": 320}
_FLASH_NEXT |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "output_gate_type": "sigmoid"}
_FLASH_NEXT |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mtp_num_hidden_layers": 1}
_FLASH_NEXT |= {"num_experts": 512, "num_experts_per_tok": 10}
_FLASH_NEXT |= {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
_FLASH_NEXT |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
_FLASH_NEXT |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_FLASH_NEXT |= {"ple_layer_ids": [2], "ple_embed_dim": 2560, "ngram_size": 3, "heads_per_ngram": 8}
_FLASH_NEXT |= {"ngram_vocab_size_base": 20_000_000, "split_ngram_parts": 128}
_FLASH_NEXT["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_FLASH_NEXT["rope_parameters"] |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
_QWEN_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 2560}
_GLM = {"index_kpool": 4, "num_nextn_predict_layers": 1, "first_k_dense_replace": 3, "topk_method": "noaux_tc"}
_GLM |= {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True, "scoring_func": "sigmoid"}
_V4 = {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "num_hash_layers": 3, "topk_method": "noaux_tc"}
_V4 |= {"expert_dtype": "fp4", "qk_rope_head_dim": 64, "compress_rope_theta": 160000, "rope_theta": 10000}
_V4["rope_scaling"] = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
_V4["rope_scaling"] |= {"beta_fast": 32, "beta_slow": 1}
REAL = {
    "flash_next": ("qwen4_exp", {"text_config": _FLASH_NEXT, "vision_config": _QWEN_TOWER}),
    "glm5": ("glm5_next", {"text_config": _GLM, "vision_config": {}}),
    "v4": ("deepseek_v4", _V4),
    "gpt_oss": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),  # gpt-oss-20b
}

# The heads keep their real sizes, for which vLLM has kernels.
_SMALL = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 4, "num_experts_per_tok": 2, "pad_token_id": None}
_SMALL |= {"moe_intermediate_size": 256, "max_position_embeddings": 4096}
_SMALL_TEXT = {
    "flash_next": {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4, "hc_lowrank": 32}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "shared_expert_intermediate_size": 128}
    | {"ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 3},
    "glm5": {"num_attention_heads": 2, "num_key_value_heads": 2, "n_routed_experts": 4, "intermediate_size": 256}
    | {
        "q_lora_rank": 128,
        "index_n_heads": 4,
        "first_k_dense_replace": 1,
        "mlp_layer_types": ["dense", *["sparse"] * 3],
    }
    | {"linear_attn_config": {"num_heads": 2, "head_dim": 128, "short_conv_kernel_size": 4}},
    "v4": {"num_attention_heads": 2, "n_routed_experts": 4, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2}
    | {
        "index_n_heads": 2,
        "compress_ratios": [0, 4, 128, 4, 0],
        "num_hash_layers": 1,
        "max_position_embeddings": 1 << 20,
    },
    "gpt_oss": {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "intermediate_size": 256}
    | {"num_hidden_layers": 2, "max_position_embeddings": 131072},
}
_SMALL_TOWER = {
    "flash_next": tiny._VISION | {"out_hidden_size": 256},
    "glm5": {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 1, "out_hidden_size": 256}
    | {"projection_intermediate_size": 64},
}
_IN_FP32 = r"A_log|dt_bias|hc_\w+_(base|scale)|e_score|gate\.bias|attn_sink|\.ape$|^(layers|mtp|hc_head).*_fn$"


def settings_of(family, real=False):
    _, settings = REAL[family]
    if real:
        return settings
    if "text_config" not in settings:
        return settings | _SMALL | _SMALL_TEXT[family]
    return {
        "text_config": settings["text_config"] | _SMALL | _SMALL_TEXT[family],
        "vision_config": _SMALL_TOWER[family],
    }


def built(family, real=False):
    """transformers' model. A real one is on the meta device."""
    settings = json.loads(json.dumps(settings_of(family, real)))
    config = transformers.AutoConfig.for_model(REAL[family][0], **settings)
    torch.manual_seed(0)
    with torch.device("meta" if real else "cpu"):
        return tiny.model_class(settings).from_config(config, dtype=torch.bfloat16)


def _filled(name, like):
    dtype = torch.float32 if re.search(_IN_FP32, name) else torch.bfloat16
    if name.endswith("tid2eid") and not like.is_meta:
        return (torch.arange(len(like))[:, None] + torch.arange(like.shape[1])) % 4
    if not like.is_floating_point():
        return like.clone()
    if like.is_meta:
        return like.to(dtype)
    noise = tiny._normal(name, like.shape, 0)
    return (noise if like.ndim > 1 else like + noise).to(dtype)


@cache
def _plain(family, real):
    model = built(family, real)
    state = revert_weight_conversion(model, dict(model.state_dict()))
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    if family == "v4":
        renames = {r"^model\.": "", "^embed_tokens": "embed", "^lm_head": "head", r"hc_head\.hc_": "hc_head_"}
        for old, new in (renames | {r"\.attn\.norm\.": ".attn.kv_norm."}).items():
            state = {re.sub(old, new, name): tensor for name, tensor in state.items()}
        own_keys = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor")
        config = {key: value for key, value in config.items() if key not in own_keys} | settings_of(family, real)
    if family == "glm5":
        config["text_config"] |= settings_of(family, real)["text_config"]
    state |= _head(family, state, config.get("text_config", config))
    return {name: _filled(name, tensor) for name, tensor in state.items()}, config


def _head(family, state, settings):
    hidden, last = settings["hidden_size"], settings["num_hidden_layers"] - 1
    device = next(iter(state.values())).device

    def like(old, new, without="^$"):
        return {new + n[len(old) :]: t for n, t in state.items() if n.startswith(old) and not re.search(without, n)}

    def new(prefix, shapes, value=1.0):
        return {f"{prefix}{name}.weight": torch.full(shape, value, device=device) for name, shape in shapes.items()}

    if family == "flash_next":
        shapes = {"fc_embedding": (hidden, hidden), "fc_hidden": (hidden, hidden)}
        shapes |= {"pre_fc_norm_embedding": (hidden,), "pre_fc_norm_hidden": (4 * hidden,)}
        mixer = like("model.language_model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
        return like(f"{tiny.LAYERS}.3.", "mtp.layers.0.") | mixer | new("mtp.", shapes, 0.0)
    joining = dict.fromkeys(("enorm", "hnorm"), (hidden,))
    if family == "glm5":
        prefix, shapes = f"{tiny.LAYERS}.{last + 1}.", {"eh_proj": (hidden, 2 * hidden), "shared_head.norm": (hidden,)}
        return like(f"{tiny.LAYERS}.3.", prefix, without=r"\.hc_") | new(prefix, joining | shapes)
    if family == "v4":
        shapes = {"e_proj": (hidden, hidden), "h_proj": (hidden, hidden), "norm": (hidden,)}
        head = like(f"layers.{last}.", "mtp.0.", without="compressor|indexer") | like("hc_head", "mtp.0.hc_head")
        return head | new("mtp.0.", joining | shapes)
    return {}


def plain(family, real=False):
    """In 16 bits, with the MTP head. Only gpt-oss's experts are stacked."""
    tensors, config = _plain(family, real)
    tensors = dict(tensors) if family == "gpt_oss" else tiny.split_experts(tensors)
    return tiny.Model(tensors, json.loads(json.dumps(config)))


def mxfp4(weight):
    """Along the last axis: the codes, the exponents, and the values that they stand for."""
    groups = weight.float().unflatten(-1, (-1, 32))
    if weight.is_meta:
        return groups[..., :16].to(torch.uint8), groups[..., 0].to(torch.uint8), weight
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    ratios = groups / 2**exponents
    nearest = (ratios.abs()[..., None] - table).abs().argmin(-1)
    codes = nearest + 8 * (ratios < 0)
    values = (table[nearest] * ratios.sign() * 2**exponents).flatten(-2)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (exponents[..., 0] + 127).byte(), values


def _block_fp8(weight, powers_of_two):
    rows, columns = weight.shape
    if weight.is_meta:
        return weight.to(torch.float8_e4m3fn), torch.empty(rows // 128, columns // 128, device="meta"), weight
    scales = weight.float().reshape(-1, 128, columns // 128, 128).abs().amax((1, 3)) / 448
    scales = 2 ** scales.log2().ceil() if powers_of_two else scales
    factors = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    codes = (weight / factors).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * factors


def release(family, real=False, fp8_experts=False):
    """As its makers quantized it: Flash-Next and GLM in FP8, DeepSeek-V4 in FP8 and MXFP4, gpt-oss in MXFP4."""
    source = plain(family, real)
    tensors, values, config = dict(source.tensors), dict(source.tensors), source.config
    in_fp8 = {
        "flash_next": r"\.experts\.",
        "glm5": r"experts\.|language_model.*mlp\.\w+_proj|q_[ab]_proj|kv_a_proj",
        "v4": r"\.w[123]\.|attn\.(indexer\.)?w(q_[ab]|kv|o_[ab])\.|\.[eh]_proj",
    }.get(family, "^$")
    for name, weight in source.tensors.items():
        stem = name.removesuffix(".weight")
        is_latent_output = stem.endswith("o_proj") and name.replace("o_proj", "kv_b_proj") in tensors
        if family == "gpt_oss" and weight.ndim == 3:
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"], decoded = mxfp4(tensors.pop(name).mT)
            values[name] = decoded.mT
        elif family == "v4" and ".experts." in name and not fp8_experts:
            codes, exponents, values[name] = mxfp4(weight)
            tensors[name] = codes.flatten(-2).view(torch.int8)
            tensors[f"{stem}.scale"] = exponents.view(torch.float8_e8m0fnu)
        elif re.search(in_fp8, name) or is_latent_output:
            tensors[name], scales, values[name] = _block_fp8(weight, powers_of_two=family == "v4")
            if family == "v4":
                tensors[f"{stem}.scale"] = scales if fp8_experts else scales.to(torch.float8_e8m0fnu)
            else:
                tensors[f"{stem}.weight_scale_inv"] = scales
        elif ".shard_" in name:
            scale = tensors[f"{TABLE}.weight_scale"] = torch.tensor([4e-4], device=weight.device).bfloat16()
            tensors[name] = (weight.float() / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
            values[name] = tensors[name].float() * scale.float()
    kept = [n.removesuffix(".weight") for n, t in tensors.items() if t.dtype == torch.bfloat16 and t.ndim > 1]
    config["quantization_config"] = {
        "flash_next": _FP8 | {"modules_to_not_convert": kept, "modules_to_convert": [TABLE.partition(".1.")[2]]},
        "glm5": _FP8 | {"modules_to_not_convert": [name.replace("language_model.", "") for name in kept]},
        "v4": _FP8 | {"scale_fmt": "ue8m0"},
        "gpt_oss": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
        },
    }[family]
    return tiny.Model(tensors, config | ({"expert_dtype": "fp8"} if fp8_experts else {}), values)


def int4(family, pattern=r"^(?!mtp).*\.experts\.\d"):
    """As auto-round leaves it: INT4 routed experts, and all else in 16 bits."""
    source = plain(family)
    return tiny.quantized(source.tensors, source.config, "auto-round", pattern)


def modelopt(real=False):
    """Flash-Next as ModelOpt releases have it: NVFP4 routed experts in the trunk, an FP8 table, all else in 16 bits."""
    source, fp8 = plain("flash_next", real), release("flash_next", real)
    tensors, values = dict(source.tensors), dict(source.tensors)
    for name in filter(re.compile(r"^(?!mtp).*\.experts\.\d").search, source.tensors):
        (rows, columns), stem = tensors[name].shape, name.removesuffix("weight")
        if real:
            scale = torch.empty((), device="meta")
            parts = {"weight": scale.new_empty((rows, columns // 2), dtype=torch.uint8)}
            parts["weight_scale"] = scale.new_empty((rows, columns // 16), dtype=torch.float8_e4m3fn)
            parts |= {"weight_scale_2": scale, "input_scale": scale}
        else:
            parts, values[name] = tiny.nvfp4_parts(tensors[name], modelopt=True, largest=torch.tensor(0.25))
        tensors |= {stem + part: tensor for part, tensor in parts.items()}
    tensors |= {name: tensor for name, tensor in fp8.tensors.items() if name.startswith(TABLE)}
    values |= {name: tensor for name, tensor in fp8.values.items() if name.startswith(TABLE)}
    ignored = [
        "lm_head",
        "mtp*",
        "*visual*",
        "*_attn*",
        "*hyper_connection*",
        "*.ple.*",
        "*shared_expert*",
        "*mlp.gate",
    ]
    source.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored}
    source.config["text_config"]["ple_embedding_dtype"] = "float8_e4m3fn"
    return tiny.Model(tensors, source.config, values)


_DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.int32: "I32", torch.int64: "I64"}
_DTYPES |= {torch.uint8: "U8", torch.int8: "I8", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e8m0fnu: "F8_E8M0"}


def write_sparse(model, folder):
    """True headers, and holes for the values."""
    folder.mkdir(parents=True)
    headers, weight_map = {}, {}
    for name, tensor in model.tensors.items():
        part = re.search(r"shard_\d+|layers\.\d+(?!\.ple\.ple_emb|\d)|$", name)[0]
        weight_map[name] = file = f"model-{part.replace('.', '_') or 'rest'}.safetensors"
        headers.setdefault(file, {})[name] = tensor
    for file, tensors in headers.items():
        header, end = {}, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
            offsets, end = [end, end + tensor.nbytes], end + tensor.nbytes
            header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            stream.truncate(8 + len(text) + end)
    total = sum(tensor.nbytes for tensor in model.tensors.values())
    (folder / tiny.INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(model.config))
    (folder / "tokenizer.json").write_text("{}")
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


if __name__ == "__main__":
    modelopt().write(Path(sys.argv[1], "flash_next", "modelopt"))
    for each in REAL:
        plain(each).write(Path(sys.argv[1], each, "bf16"))
        release(each).write(Path(sys.argv[1], each, "release"))
        if each != "gpt_oss":
            int4(each).write(Path(sys.argv[1], each, "int4"))
