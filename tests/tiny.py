"""Tiny checkpoints in every dialect, made with transformers, torch and safetensors and none of the code under test."""

import json
import re
import zlib
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"
LAYERS = "model.language_model.layers"
H = 128
_COMMON = {"hidden_size": H, "vocab_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
_MOE = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_DELTA = {
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_QWEN = _COMMON | _DELTA | {"head_dim": 64, "num_hidden_layers": 4}
_QWEN_MOE = _MOE | {"num_experts": 4, "shared_expert_intermediate_size": 128}
_DEEPSEEK = _COMMON | _MOE | {"num_hidden_layers": 2, "intermediate_size": 256, "first_k_dense_replace": 1}
_DEEPSEEK |= {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 1, "out_hidden_size": H}
_VISION |= {"num_position_embeddings": 16, "patch_size": 4}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}}
_ROPE["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}

FAMILIES = {
    "moe": ("qwen3_5_moe", {"text_config": _QWEN | _QWEN_MOE | _ROPE, "vision_config": _VISION}),
    "dense": ("qwen3_5", {"text_config": _QWEN | _ROPE | {"intermediate_size": 256}, "vision_config": _VISION}),
    "qwen3_next": ("qwen3_next", _QWEN | _QWEN_MOE),
    "qwen3_moe": ("qwen3_moe", _COMMON | _MOE | {"num_experts": 4, "num_hidden_layers": 2, "head_dim": 64}),
    "llama": ("llama", _COMMON | {"num_hidden_layers": 2, "intermediate_size": 256}),
    "qwen2": ("qwen2", _COMMON | {"num_hidden_layers": 2, "intermediate_size": 256}),
    "deepseek": ("deepseek_v3", _DEEPSEEK | _LATENT),
    "glm": ("glm4_moe", _DEEPSEEK | {"head_dim": 64}),
    "nemotron": (
        "nemotron_h",
        _COMMON
        | _MOE
        | {"layers_block_type": ["mamba", "moe", "attention"], "head_dim": 64, "n_routed_experts": 4}
        | {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 16, "n_group": 1}
        | {"moe_shared_expert_intermediate_size": 128, "topk_group": 1},
    ),
    "gemma4": (
        "gemma4_text",
        _COMMON
        | {"num_hidden_layers": 2, "intermediate_size": 128, "head_dim": 64, "global_head_dim": 64}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
        | {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}
EXPERTS = r"experts\.\d+\.|mlp\.(gate|up|down)_proj"
SIDE = r"(self_attn|mixer)\.([qkvo]|q_[ab]|kv_b)_proj|kv_a_proj|in_proj(_qkvz?|_z)?$|out_proj"
SHARED = r"shared_experts?\."


def model_class(config):
    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


def _normal(name, shape, seed, sigma=0.03):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}{name}".encode()))
    return (torch.randn(shape, generator=generator) * sigma).bfloat16()


@cache
def _model(family, seed, overrides):
    from transformers.core_model_loading import revert_weight_conversion

    model_type, settings = FAMILIES[family]
    changes = json.loads(overrides)
    settings = settings | ({"text_config": settings["text_config"] | changes} if "text_config" in settings else changes)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(seed)
    model = model_class(settings).from_config(config, dtype=torch.bfloat16)
    state = dict(model.state_dict())
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    tensors = {}
    for name, tensor in split_experts(revert_weight_conversion(model, state)).items():
        if tensor.ndim > 1 or name.endswith("_proj.bias"):
            tensor = _normal(name, tensor.shape, seed, 0.06 if "conv1d" in name else 0.03)
        tensors[name] = tensor + _normal(name, tensor.shape, seed) if "norm" in name else tensor.clone()
    config = json.loads(config.to_json_string()) | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    config.pop("num_nextn_predict_layers", None)
    return tensors, config


def model(family="moe", seed=0, mtp=True, **overrides):
    """BF16 tensors, with experts one by one, and the config."""
    tensors, config = _model(family, seed, json.dumps(overrides))
    tensors, config = dict(tensors), json.loads(json.dumps(config))
    if mtp:
        _add_head(family, tensors, config, seed)
    return tensors, config


def _add_head(family, tensors, config, seed):
    def like(old, new):
        return {new + name[len(old) :]: t.shape for name, t in tensors.items() if name.startswith(old)}

    def joining(prefix, *norms):
        return {f"{prefix}eh_proj.weight": (H, 2 * H)} | {
            f"{prefix}{n}.weight": (H,) for n in ("enorm", "hnorm", *norms)
        }

    if family in ("moe", "dense", "qwen3_next"):
        shapes = like(f"{LAYERS if family != 'qwen3_next' else 'model.layers'}.3.", "mtp.layers.0.")
        shapes |= {f"mtp.{name}.weight": (H,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        shapes["mtp.fc.weight"] = (H, 2 * H)
        config.get("text_config", {})["mtp_num_hidden_layers"] = 1
    elif family in ("deepseek", "glm"):
        shapes = like("model.layers.1.", "model.layers.2.") | joining("model.layers.2.", "shared_head.norm")
        shapes["model.layers.2.shared_head.head.weight"] = (256, H)
        config["num_nextn_predict_layers"] = 1
    elif family == "nemotron":
        shapes = like("backbone.layers.2.", "mtp.layers.0.") | like("backbone.layers.1.", "mtp.layers.1.")
        shapes |= joining("mtp.layers.0.") | {"mtp.layers.1.final_layernorm.weight": (H,)}
        config["num_nextn_predict_layers"] = 1
    else:
        return
    tensors |= {name: _normal(name, shape, seed) for name, shape in shapes.items()}


def split_experts(tensors):
    result = {}
    for name, tensor in tensors.items():
        parent, _, leaf = name.rpartition(".")
        if not parent.endswith("experts") or tensor.ndim != 3:
            result[name] = tensor
            continue
        for number, expert in enumerate(tensor):
            leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            for half, part in zip(leaves, expert.chunk(len(leaves)), strict=True):
                result[f"{parent}.{number}.{half}.weight"] = part.clone()
    return result


def stack_experts(tensors, prefix=""):
    result = dict(tensors)
    for parent in {
        n.partition(".0.gate_proj")[0] for n in tensors if n.startswith(prefix) and "experts.0.gate_proj" in n
    }:
        gate, up, down = (
            torch.stack([result.pop(f"{parent}.{number}.{leaf}_proj.weight") for number in range(4)])
            for leaf in ("gate", "up", "down")
        )
        result |= {f"{parent}.gate_up_proj": torch.cat([gate, up], 1), f"{parent}.down_proj": down}
    return result


def pack(codes, bits, order=None):
    """Along the last axis, lowest bits first."""
    fields = codes.long().reshape(*codes.shape[:-1], -1, 32 // bits)
    fields = fields if order is None else fields[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32).contiguous()


def integer_parts(weight, packing, bits=4, group=128, symmetric=True):
    """The stored tensors, and the values that they stand for."""
    rows, columns = weight.shape
    groups, top = weight.float().reshape(rows, -1, columns if group == -1 else group), (1 << bits) - 1
    scale_dtype = torch.bfloat16 if packing == "compressed-tensors" else torch.float16
    if symmetric:
        # Signed, as AutoRound's are.
        scales = (-groups.gather(2, groups.abs().argmax(2, keepdim=True)) / (1 << bits - 1)).to(scale_dtype)
        zeros = torch.full(scales.shape, 1 << bits - 1)
    else:
        scales = ((groups.amax(2, keepdim=True) - groups.amin(2, keepdim=True)) / top).to(scale_dtype)
        zeros = (-groups.amin(2, keepdim=True) / scales).round().clamp(0, top)
    codes = (groups / scales + zeros).round().clamp(0, top)
    values = ((codes - zeros) * scales.float()).reshape(rows, columns)
    codes, scales, zeros = codes.reshape(rows, columns), scales[..., 0], zeros[..., 0]
    if packing == "compressed-tensors":
        parts = {"weight_packed": pack(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
        return parts | ({} if symmetric else {"weight_zero_point": pack(zeros.T, bits).T}), values
    if packing == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7] if bits == 4 else [0, 2, 1, 3]
        return {"qweight": pack(codes.T, bits, order), "qzeros": pack(zeros.T, bits, order), "scales": scales.T}, values
    stored = (zeros.T - int(packing == "gptq")) % (1 << bits)
    return {"qweight": pack(codes, bits).T, "qzeros": pack(stored, bits), "scales": scales.T}, values


def fp8_parts(weight, scale_name, block=(128, 128)):
    rows, columns = weight.shape
    tall, wide = block[0] or rows, block[1] or columns
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % wide, 0, -rows % tall))
    scales = (padded.reshape(-1, tall, padded.shape[1] // wide, wide).abs().amax((1, 3)) / 448).bfloat16()
    factors = scales.float().repeat_interleave(tall, 0).repeat_interleave(wide, 1)[:rows, :columns]
    codes = (weight.float() / factors).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, scale_name: scales.reshape(1) if block == (0, 0) else scales}, codes.float() * factors


def nvfp4_parts(weight, modelopt=False, largest=None):
    """`largest` sets the global scale, which fused modules share."""
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    groups = weight.float().reshape(len(weight), -1, 16)
    overall = (weight.abs().max() if largest is None else largest).float().reshape(1) / (448 * 6)
    scales = (groups.abs().amax(2, keepdim=True) / 6 / overall).to(torch.float8_e4m3fn)
    ratios = groups / (scales.float() * overall)
    nearest = (ratios.abs()[..., None] - table).abs().argmin(-1)
    values = (table[nearest] * ratios.sign() * scales.float() * overall).reshape(weight.shape)
    codes = pack((nearest + 8 * (ratios < 0)).reshape(weight.shape), 4).view(torch.uint8)
    if modelopt:
        return {
            "weight": codes,
            "weight_scale": scales[..., 0],
            "weight_scale_2": overall[0],
            "input_scale": overall[0],
        }, values
    return {"weight_packed": codes, "weight_scale": scales[..., 0], "weight_global_scale": 1 / overall}, values


def quantized(tensors, config, dialect, pattern=None, bits=4, group=128, symmetric=True, block=(128, 128)):
    """Tensors and config as that dialect's tool writes them. `values` holds what each weight decodes to."""
    is_fp8 = dialect in ("fp8", "ct-fp8")
    pattern = pattern or (f"{EXPERTS}|{SIDE}|{SHARED}" if is_fp8 else f"{EXPERTS}|{SIDE}")
    linear = [n[:-7] for n, t in tensors.items() if n.endswith(".weight") and t.ndim == 2 and "embed" not in n]
    chosen = [name for name in linear if re.search(pattern, name) and "visual" not in name]
    plain = [name for name in linear if name not in chosen]
    packing = {"auto-round": "gptq", "auto-round-awq": "awq", "ct": "compressed-tensors"}.get(dialect, dialect)
    result, values = dict(tensors), dict(tensors)
    largest = max((tensors[f"{name}.weight"].abs().max() for name in chosen), default=None)
    for name in chosen:
        weight = result.pop(f"{name}.weight")
        if is_fp8:
            parts, decoded = fp8_parts(weight, "weight_scale_inv" if dialect == "fp8" else "weight_scale", block)
        elif dialect in ("nvfp4", "modelopt"):
            parts, decoded = nvfp4_parts(weight, dialect == "modelopt", largest)
        else:
            parts, decoded = integer_parts(weight, packing, bits, group, symmetric)
        if dialect in ("gptq", "gptq_v2"):
            parts["g_idx"] = (torch.arange(weight.shape[1]) // (group if group > 0 else 1 << 30)).int()
        result |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        values[f"{name}.weight"] = decoded
    declaration = _declaration(dialect, chosen, plain, bits, group, symmetric, block)
    return Model(result, config | {"quantization_config": declaration}, values)


def _declaration(dialect, chosen, plain, bits, group, symmetric, block):
    settings = {"bits": bits, "group_size": group, "sym": symmetric}
    parents = list(dict.fromkeys(re.sub(r"(?<=experts)\.\d.*", "", name) for name in plain))
    if dialect.startswith("auto-round"):
        blocks = sorted({name.partition("layers")[0] + "layers" for name in chosen if "layers" in name})
        inside = [name for name in plain if name.startswith(tuple(blocks))]
        return settings | {
            "quant_method": "auto-round",
            "packing_format": "auto_round:auto_awq" if "awq" in dialect else "auto_round:auto_gptq",
            "block_name_to_quantize": ",".join(blocks),
            "extra_config": {name: {"bits": 16} for name in inside}
            | {n: {"bits": bits} for n in chosen if "layers" not in n},
        }
    if dialect.startswith("gptq"):
        dynamic = {f"-:{re.escape(name)}$": {} for name in parents}
        return settings | {"quant_method": "gptq", "checkpoint_format": dialect, "desc_act": False, "dynamic": dynamic}
    if dialect == "awq":
        excluded = [name for name in parents if not name.endswith(".gate")]
        return {
            "quant_method": "awq",
            "bits": bits,
            "group_size": group,
            "zero_point": not symmetric,
            "modules_to_not_convert": excluded,
        }
    if dialect == "fp8":
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": list(block),
            "modules_to_not_convert": plain,
        }
    if dialect == "modelopt":
        return {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "ignore": [n for n in parents if not n.endswith(".gate")],
        }
    if dialect == "ct":
        grain = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
        stored, weights, inputs = (
            "pack-quantized",
            {"type": "int", "num_bits": bits, "symmetric": symmetric} | grain,
            None,
        )
    elif dialect == "nvfp4":
        weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
        stored, weights, inputs = "nvfp4-pack-quantized", weights | {"scale_dtype": "torch.float8_e4m3fn"}, None
    else:
        grain = {(0, 0): {"strategy": "tensor"}, (1, 0): {"strategy": "channel"}}
        weights = {"type": "float", "num_bits": 8} | grain.get(
            block, {"strategy": "block", "block_structure": list(block)}
        )
        stored, inputs = "float-quantized", {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
    targets = ["Linear"] + ["re:.*lm_head"] * ("lm_head" in chosen)
    groups = {"group_0": {"targets": targets, "format": stored, "weights": weights, "input_activations": inputs}}
    return {
        "quant_method": "compressed-tensors",
        "format": stored,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": plain,
    }


class Model:
    def __init__(self, tensors, config, values=None):
        self.tensors, self.config, self.values = tensors, config, values or tensors

    def write(self, folder, shards=3, sidecar=None):
        """`sidecar` is 'indexed' or 'unindexed' to keep the head in model_extra_tensors.safetensors."""
        folder.mkdir(parents=True)
        names = sorted(name for name in self.tensors if not (sidecar and name.startswith("mtp.")))
        size = -(-len(names) // shards)
        files = {
            f"model-{i + 1:05}-of-{shards:05}.safetensors": names[i * size : (i + 1) * size] for i in range(shards)
        }
        weight_map = {name: file for file, held in files.items() for name in held}
        if sidecar:
            files["model_extra_tensors.safetensors"] = head = [name for name in self.tensors if name.startswith("mtp.")]
            weight_map |= dict.fromkeys(head * (sidecar == "indexed"), "model_extra_tensors.safetensors")
        for file, held in files.items():
            save(folder / file, {name: self.tensors[name] for name in held})
        total = sum(self.tensors[name].nbytes for name in weight_map)
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.config.get("quantization_config", {}).get("quant_method") in ("auto-round", "gptq"):
            (folder / "quantization_config.json").write_text(json.dumps(self.config["quantization_config"]))
        (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
        (folder / "tokenizer.json").write_text("{}")
        if "vision_config" in self.config:
            (folder / "preprocessor_config.json").write_text('{"patch_size": 4}')
        (folder / "LICENSE").write_text("A licence.\n")
        return folder


def make(dialect="bf16", family="moe", seed=0, mtp=True, overrides=None, **options):
    tensors, config = model(family, seed, mtp, **overrides or {})
    if dialect == "bf16":
        return Model(stack_experts(tensors, "model.") if family in ("moe", "gemma4") else tensors, config, tensors)
    return quantized(tensors, config, dialect, **options)


def save(path, tensors):
    save_file(
        {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()},
        path,
        {"format": "pt"},
    )


def load(folder):
    """What an engine reads: every tensor of every indexed file. Insists that the index is true."""
    weight_map = json.loads(next(folder.glob("*.index.json")).read_text())["weight_map"]
    tensors = {}
    for file in set(weight_map.values()):
        for name, tensor in load_file(folder / file).items():
            assert weight_map[name] == file
            tensors[name] = tensor.clone()
    assert tensors.keys() == weight_map.keys()
    return tensors


def same(a, b):
    return (
        a.dtype == b.dtype
        and a.shape == b.shape
        and torch.equal(*(t.contiguous().reshape(-1).view(torch.uint8) for t in (a, b)))
    )
