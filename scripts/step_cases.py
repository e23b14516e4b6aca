"""The checkpoints whose steps `step_times.py` times. They have headers and a config, and their weights are holes.

    python scripts/step_cases.py WORK [GPU]

This writes the 16-bit models under WORK/models, and under WORK/jobs the config.json of each case and a list of jobs.
Most MoEs have only 16 experts, of which a token reads the usual number. That keeps the step, and saves memory.
"""

import json
import sys
from math import prod
from pathlib import Path
from typing import NamedTuple

from synthetic import TOKEN_IDS, VISION_TOKENS, write_side_files

import ckpt_surgeon as surgeon
from ckpt_surgeon.core.text import Calibration
from ckpt_surgeon.dialects.layout import declare
from ckpt_surgeon.fitting import baselines, budget, choices, recipe, solver

SCHEMES = ("bf16", "fp8-block", "fp8-channel", "int4", "int3", "int2", "int8", "nvfp4", "int5", "int6")
_ENGINE_BYTES, _KERNEL_BYTES = 2e9, 3e9


def _plain(kind: str, layers: int, hidden: int, heads: int, kv_heads: int, vocabulary: int, **more: object) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocabulary}
    return {"model_type": kind, **sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **more}


def _qwen(layers: int, hidden: int, heads: int, kv_heads: int, linear_heads: int, inner: int, experts: int = 0) -> dict:
    kind = "qwen3_5_moe" if experts else "qwen3_5"
    text = _plain(f"{kind}_text", layers, hidden, heads, kv_heads, 248_320, head_dim=256, mtp_num_hidden_layers=1)
    text |= {"linear_num_value_heads": linear_heads, "mamba_ssm_dtype": "float32", "eos_token_id": 258}
    text |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    text |= {"linear_conv_kernel_dim": 4, "max_position_embeddings": 262_144, "dtype": "bfloat16"}
    text["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
    if experts:
        text |= {"num_experts": experts, "moe_intermediate_size": inner, "shared_expert_intermediate_size": inner}
        text["num_experts_per_tok"] = 8
    else:
        text["intermediate_size"] = inner
    vision = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304, "out_hidden_size": hidden}
    tokens = {key: TOKEN_IDS[token] for key, token in VISION_TOKENS.items()}
    return {"model_type": kind, "text_config": text, "vision_config": vision, **tokens}


_EXPERTS = {"num_experts_per_tok": 8, "intermediate_size": 512}
MODELS = {
    "qwen-2b": _qwen(24, 2048, 8, 2, 16, 6144),
    "qwen-4b": _qwen(32, 2560, 16, 4, 32, 9216),
    "qwen-27b": _qwen(64, 5120, 24, 4, 48, 17_408),
    "qwen-35b": _qwen(40, 2048, 16, 2, 32, 512, experts=16),
    "qwen-122b": _qwen(48, 3072, 32, 2, 64, 1024, experts=16),
    "qwen3-30b": _plain(
        "qwen3_moe", 48, 2048, 32, 4, 151_936, head_dim=128, num_experts=16, moe_intermediate_size=768, **_EXPERTS
    ),
    "granite-1b": _plain("granitemoe", 24, 1024, 16, 8, 49_152, num_local_experts=32, **_EXPERTS),
    "llama-small": _plain("llama", 8, 1024, 16, 4, 49_152, intermediate_size=4096),
    "llama-1b": _plain("llama", 16, 2048, 32, 8, 128_256, intermediate_size=8192, tie_word_embeddings=True),
    "llama-3b": _plain("llama", 28, 3072, 24, 8, 128_256, intermediate_size=8192, tie_word_embeddings=True),
    "llama-8b": _plain("llama", 32, 4096, 32, 8, 128_256, intermediate_size=14_336),
}


class Case(NamedTuple):
    model: str
    mix: str  # "hybrid", a scheme for all layers, "SELECTOR=SCHEME", or "fit=FACTOR" for a speed above the hybrid's
    drafts: int = 0
    held_out: bool = False

    @property
    def name(self) -> str:
        return f"{self.model}-{self.mix.replace('=', '-')}-{self.drafts}"


# They start in this order. The kernels' jobs follow the first few.
CASES = (
    Case("qwen-27b", "hybrid", 2, held_out=True),
    Case("qwen-35b", "hybrid"),
    Case("qwen-35b", "hybrid", 2),
    Case("qwen-4b", "hybrid", 2),
    Case("llama-3b", "fp8-channel"),
    Case("llama-1b", "bf16", held_out=True),
    Case("qwen-4b", "hybrid"),
    Case("qwen-27b", "int4", 2, held_out=True),
    Case("qwen3-30b", "fp8-block"),
    Case("qwen-122b", "hybrid", held_out=True),
    Case("qwen-2b", "bf16"),
    Case("llama-small", "bf16"),
    Case("qwen-27b", "int2", 2, held_out=True),
    Case("qwen-35b", "experts=int4", 3, held_out=True),
    Case("llama-8b", "int4", held_out=True),
    Case("qwen-27b", "int3", 2, held_out=True),
    Case("granite-1b", "bf16", held_out=True),
    Case("qwen-27b", "fit=1.3", 2, held_out=True),
)
_BEFORE_THE_KERNELS = 4


def write_hollow(folder: Path, settings: dict) -> None:
    """A 16-bit model as transformers builds it. Qwen3.5's MTP head, which it lacks, has the shapes of layer 3."""
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
    has_head = "text_config" in settings
    with torch.device("meta"):
        builder = transformers.AutoModelForImageTextToText if has_head else transformers.AutoModelForCausalLM
        model = builder.from_config(config)
    stored = model.state_dict() if has_head else revert_weight_conversion(model, model.state_dict())
    shapes = {name: list(tensor.shape) for name, tensor in stored.items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    if has_head:
        hidden, layer = config.text_config.hidden_size, "model.language_model.layers.3."
        shapes |= {name.replace(layer, "mtp.layers.0."): shape for name, shape in shapes.items() if layer in name}
        shapes |= {f"mtp.{norm}.weight": [hidden] for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        shapes["mtp.fc.weight"] = [hidden, 2 * hidden]
    folder.mkdir(parents=True)
    defaults = {} if has_head else config.to_diff_dict()
    stated = {"architectures": [type(model).__name__], "dtype": "bfloat16", "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(defaults | stated | settings))
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * prod(shape)]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def checkpoint_of(case: Case, work: Path, gpu: str = "h100") -> surgeon.Checkpoint:
    folder = work / "models" / case.model
    if not folder.exists():
        write_hollow(folder, MODELS[case.model])
    source = surgeon.open(folder).for_target(gpu=gpu)
    if case.mix == "hybrid":
        return declare(surgeon.hybrid(source, quantize_experts=True))
    select, _, scheme = case.mix.rpartition("=")
    if select == "fit":
        return declare(_fitted(source, case.drafts, float(scheme)))
    if scheme == "bf16":
        return source
    layers = {f"mtp:{m.role}" if m.place.mtp else m.role for m in source.modules.values() if _is_layer(m)}
    data = {"calibration": "none"} if scheme.startswith("int") else {}
    return declare(surgeon.quantize(source, select or sorted(layers), scheme, **data))


def _fitted(source: surgeon.Checkpoint, drafts: int, factor: float) -> surgeon.Checkpoint:
    """What `fit --min-speed` chooses if all weights matter alike, and each bit divides their cost by four."""

    def with_costs(unit: choices.Unit) -> choices.Unit:
        weights = sum(module.parameters for module in unit.modules)
        return unit.with_costs([1e-9 * weights / 4 ** (8 * each.usage.stored / weights) for each in unit.choices])

    menu = choices.list_units(source, [], drafts, allow_different_model=False)
    menu = menu._replace(units=list(map(with_costs, menu.units)))
    speed = factor * baselines.point(menu, baselines.plain_hybrid(menu, source), drafts)["tokens_per_second"]
    limits = budget.budget_of(source, None, None, None, None, None, drafts, None, min_speed=speed).limits
    allocation = solver.allocate(menu, limits)
    return recipe.applied(recipe.passes_for(allocation, source, [], Calibration(("self",)), False), source)


def _is_layer(module: surgeon.Module) -> bool:
    return module.role in ("routed-experts", "shared-experts", "mlp", "attention", "linear-attention", "lm-head")


def _kernel_config(scheme: str, work: Path) -> dict:
    """Layers under `own` have the scheme, but for routed experts under `own.beside_int4`. All else has 16 bits."""

    def group(scheme: str, target: str) -> dict:
        config = checkpoint_of(Case("llama-small", f"mlp={scheme}"), work).config["quantization_config"]
        return config["config_groups"]["group_0"] | {"targets": [target]}

    groups = {"int4": group("int4", r"re:own\.beside_int4\.\d+\.experts")}
    if scheme != "bf16":
        groups["own"] = group(scheme, r"re:own\.(?!beside_int4\.\d+\.experts)(?!.*gate$)")
    quantization = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    return checkpoint_of(Case("qwen3-30b", "bf16"), work).config | {"quantization_config": quantization}


def write_jobs(work: Path, gpu: str = "h100") -> None:
    def job(name: str, config: dict, memory: float, **settings: object) -> dict:
        folder = work / "jobs" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        write_side_files(folder)
        (folder / "generation_config.json").unlink()
        return {"name": name, "memory": round(memory), **settings}

    engines = []
    for case in CASES:
        checkpoint = checkpoint_of(case, work, gpu)
        # While a drafter loads, it has an embedding and an LM head of its own.
        copies = checkpoint.embedding.nbytes + checkpoint.lm_head.nbytes if case.drafts else 0
        memory = sum(m.nbytes for m in checkpoint.modules.values() if m.role != "vision") + copies + _ENGINE_BYTES
        engines.append(job(case.name, checkpoint.config, memory, drafts=case.drafts))
    kernels = [job(f"kernels-{s}", _kernel_config(s, work), _KERNEL_BYTES, scheme=s) for s in SCHEMES]
    jobs = engines[:_BEFORE_THE_KERNELS] + kernels + engines[_BEFORE_THE_KERNELS:]
    (work / "jobs" / "jobs.json").write_text(json.dumps(jobs, indent=1))


if __name__ == "__main__":
    write_jobs(Path(sys.argv[1]), *sys.argv[2:])
