"""Write tests/golden: tiny checkpoints that other tools quantized, each with the values that the same tool decodes.

    pip install torch==2.13.0 transformers==5.27.1 gptqmodel==7.6.0 auto-round==0.16.1 nvidia-modelopt==0.49.0
    python scripts/make_golden.py [SAMPLE ...]

Use an environment of its own. No GPU or network is needed, and no code of ckpt-surgeon is used. A sample holds:

    model.safetensors, *.json   the weights and quantization configs, as the tool wrote them
    decoded.npz                 the weights of DECODED_MODULES, as the tool decodes them from those files
    origin.json                 the tool, its settings and the versions of the packages
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

GOLDEN = Path(__file__).resolve().parents[1] / "tests/golden"
KEPT_FILES = ("config.json", "hf_quant_config.json", "quantization_config.json", "quantize_config.json")
# One is wide and one tall. The values of every module would make the samples several times larger.
DOWN, UP = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.up_proj"
DECODED_MODULES = (DOWN, UP)
VOCABULARY, SEQUENCE_LENGTH, SEQUENCES = 16, 32, 16

SAMPLES = {
    "gptq-v1-4bit-sym": ("gptqmodel", {"format": "gptq", "bits": 4, "sym": True}),
    "gptq-v1-4bit-asym": ("gptqmodel", {"format": "gptq", "bits": 4, "sym": False}),
    "gptq-v1-8bit-sym": (
        "gptqmodel",
        {"format": "gptq", "bits": 8, "sym": True, "group_size": -1, "act_group_aware": False},
    ),
    "gptq-v1-8bit-asym": ("gptqmodel", {"format": "gptq", "bits": 8, "sym": False}),
    "gptq-v1-act-order": ("gptqmodel", {"format": "gptq", "bits": 4, "sym": False, "desc_act": True}),
    "gptq-v2-4bit-sym": ("gptqmodel", {"format": "gptq_v2", "bits": 4, "sym": True}),
    "gptq-v2-4bit-asym": ("gptqmodel", {"format": "gptq_v2", "bits": 4, "sym": False}),
    "gptq-v2-8bit-asym": ("gptqmodel", {"format": "gptq_v2", "bits": 8, "sym": False}),
    "gptq-v1-2bit-asym": ("gptqmodel", {"format": "gptq", "bits": 2, "sym": False}),
    "gptq-v1-3bit-sym": ("gptqmodel", {"format": "gptq", "bits": 3, "sym": True}),
    "gptq-v1-3bit-asym": ("gptqmodel", {"format": "gptq", "bits": 3, "sym": False}),
    "gptq-v2-3bit-asym": ("gptqmodel", {"format": "gptq_v2", "bits": 3, "sym": False}),
    "auto-round-2bit-sym": ("auto-round", {"format": "auto_round:auto_gptq", "bits": 2, "sym": True}),
    "auto-round-3bit-sym": ("auto-round", {"format": "auto_round:auto_gptq", "bits": 3, "sym": True}),
    "auto-round-3bit-asym": ("auto-round", {"format": "auto_round", "bits": 3, "sym": False}),
    "awq-gptqmodel": ("gptqmodel", {"method": "awq", "format": "gemm", "bits": 4, "sym": False}),
    "awq-auto-round": ("auto-round", {"format": "auto_awq", "bits": 4, "sym": False}),
    # With mixed bits, auto-round writes its own packing in place of AWQ's.
    "auto-round-own-mixed": (
        "auto-round",
        {"format": "auto_round", "bits": 4, "sym": False, "layer_config": {DOWN: {"bits": 8, "sym": True}}},
    ),
    "auto-round-gptq-sym": ("auto-round", {"format": "auto_round:auto_gptq", "bits": 4, "sym": True}),
    "auto-round-gptq-asym": ("auto-round", {"format": "auto_round:auto_gptq", "bits": 4, "sym": False}),
    "auto-round-gptqmodel-asym": ("auto-round", {"format": "auto_round:gptqmodel", "bits": 4, "sym": False}),
    "auto-round-awq-asym": ("auto-round", {"format": "auto_round:auto_awq", "bits": 4, "sym": False}),
    "modelopt-fp8": ("nvidia-modelopt", {"config": "FP8_DEFAULT_CFG"}),
    "modelopt-fp8-channel": ("nvidia-modelopt", {"config": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}),
    "modelopt-fp8-block": ("nvidia-modelopt", {"config": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "hidden_size": 128}),
    "modelopt-nvfp4": ("nvidia-modelopt", {"config": "NVFP4_DEFAULT_CFG"}),
    "modelopt-mxfp8": ("nvidia-modelopt", {"config": "MXFP8_DEFAULT_CFG"}),
    # As NVIDIA's mixed releases are: FP8 attention, weight-only NVFP4 for the rest, and an FP8 KV cache.
    "modelopt-mixed": (
        "nvidia-modelopt",
        {"config": "W4A16_NVFP4_CFG", "in_fp8": "*self_attn.?_proj.", "cache": "FP8_KV_CFG"},
    ),
}
GROUP_SIZE = 32


def write_original(folder, hidden_size):
    """A Llama of one layer with random weights, and a tokenizer, without which the tools do not start."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=SEQUENCE_LENGTH,
        pad_token_id=0,
        initializer_range=0.1,
    )
    model = transformers.LlamaForCausalLM(config).half()
    for name in DECODED_MODULES:
        # Rows of one sign get the lowest and the highest zero point. GPTQ v1 stores the lowest as -1.
        weight = model.get_submodule(name).weight.data
        weight[2] = weight[2].abs() + 0.1
        weight[13] = -weight[13].abs() - 0.1
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", bos_token="w1", eos_token="w2"
    )
    tokenizer.save_pretrained(folder)


def calibration_tokens():
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, VOCABULARY, (SEQUENCES, 1, SEQUENCE_LENGTH), generator=generator)


@torch.no_grad()
def weight_of(layer, inputs):
    """A linear layer turns the identity matrix into its weight, whichever way it stores that."""
    return layer(torch.eye(inputs, dtype=torch.float16)).T


def run_gptqmodel(original, output, settings):
    # On a machine with two cores its default is 1, with which it does not start.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    backend = BACKEND.AWQ_TORCH if settings.get("method") == "awq" else BACKEND.GPTQ_TORCH
    config = QuantizeConfig(**{"group_size": GROUP_SIZE, "device": "cpu", "offload_to_disk": False, **settings})
    model = GPTQModel.load(original, config, dtype=torch.float16)
    calibration = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in calibration_tokens()]
    model.quantize(calibration, backend=backend)
    model.save(output)
    loaded = GPTQModel.load(output, device="cpu", backend=backend, dtype=torch.float16).model
    layers = {name: loaded.get_submodule(name) for name in DECODED_MODULES}
    return {name: weight_of(layer, layer.in_features) for name, layer in layers.items()}


def run_auto_round(original, output, settings):
    from auto_round import AutoRound

    quantizer = AutoRound(
        original,
        bits=settings["bits"],
        sym=settings["sym"],
        layer_config=deepcopy(settings.get("layer_config")),
        group_size=GROUP_SIZE,
        iters=2,
        dataset=list(calibration_tokens()),
        nsamples=SEQUENCES,
        seqlen=SEQUENCE_LENGTH,
        device_map="cpu",
        model_dtype="float16",
    )
    quantizer.quantize_and_save("exported", format=settings["format"])
    # It chooses the name of a subfolder itself.
    (config,) = Path("exported").rglob("config.json")
    config.parent.rename(output)
    return {name: decoded_by_auto_round(Path(output), name) for name in DECODED_MODULES}


def decoded_by_auto_round(folder, name):
    """Its loader cannot run every packing on a CPU, so the stored tensors go straight to its decoder of each."""
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    bits = config.get("extra_config", {}).get(name, {}).get("bits", config["bits"])
    stored = load_file(folder / "model.safetensors")
    parts = {part: stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")}
    if config["quant_method"] == "awq" or config["packing_format"] == "auto_round:auto_awq":
        return dequantize_gemm(**parts, bits=bits, group_size=GROUP_SIZE).T
    layer_classes = {
        "auto_round": qlinear_torch.QuantLinear,
        "auto_round:gptqmodel": qlinear_torch.QuantLinear,
        "auto_round:auto_gptq": qlinear_torch_zp.QuantLinear,
    }
    groups, rows = parts["scales"].shape
    layer = layer_classes[config["packing_format"]](bits, GROUP_SIZE, groups * GROUP_SIZE, rows, bias=False)
    layer.load_state_dict(parts)
    return weight_of(layer, groups * GROUP_SIZE)


def run_modelopt(original, output, settings):
    """ModelOpt cannot load what it exports, so the stored tensors go to its `dequantize` methods."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
    shapes = {name: model.get_submodule(name).weight.shape for name in DECODED_MODULES}
    config = deepcopy(getattr(quantization, settings["config"]))
    if "in_fp8" in settings:
        for side in ("weight", "input"):
            name = f"{settings['in_fp8']}{side}_quantizer"
            config["quant_cfg"].append({"quantizer_name": name, "cfg": {"num_bits": (4, 3), "axis": None}})
    if "cache" in settings:
        config["quant_cfg"] += getattr(quantization, settings["cache"])["quant_cfg"]
    quantization.quantize(model, config, lambda model: model(calibration_tokens()[:, 0]))
    export_hf_checkpoint(model, export_dir=output)
    stored, weights = load_file(Path(output, "model.safetensors")), {}
    for name, shape in shapes.items():
        codes, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
        if codes.dtype == torch.uint8:
            weights[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=stored[f"{name}.weight_scale_2"], block_sizes={-1: 16}
            )
        elif scale.dtype == torch.uint8:
            weights[name] = MXFP8QTensor(shape, torch.float32, codes).dequantize(scale=scale)
        elif scale.ndim == 4:
            blocks = {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
            weights[name] = FP8QTensor(shape, torch.float32, codes).dequantize(**blocks)
        else:
            weights[name] = FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale.reshape(-1, 1))
    return weights


TOOLS = {"gptqmodel": run_gptqmodel, "auto-round": run_auto_round, "nvidia-modelopt": run_modelopt}


def write_sample(name):
    tool, settings = SAMPLES[name]
    sample = GOLDEN / name
    # The tools write logs into the working folder, and the paths that they are given into configs.
    with TemporaryDirectory() as scratch, chdir(scratch):
        # GPTQModel's AWQ needs a multiple of 64 outputs.
        write_original(
            "original", hidden_size=settings.get("hidden_size", 64 if settings.get("method") == "awq" else 32)
        )
        weights = TOOLS[tool]("original", "quantized", settings)
        shutil.rmtree(sample, ignore_errors=True)
        sample.mkdir(parents=True)
        for path in Path("quantized").iterdir():
            if path.suffix == ".safetensors" or path.name in KEPT_FILES:
                shutil.copyfile(path, sample / path.name)
    np.savez_compressed(sample / "decoded.npz", **{module: weight.numpy() for module, weight in weights.items()})
    versions = {package: version(package) for package in (tool, "torch", "transformers")}
    origin = {"format": "ckpt-surgeon-golden/1", "tool": tool, "settings": settings, "versions": versions}
    (sample / "origin.json").write_text(json.dumps(origin, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("samples", nargs="*", metavar="SAMPLE", help=f"of {', '.join(SAMPLES)}; the default is all")
    names = parser.parse_args().samples or list(SAMPLES)
    if unknown := [name for name in names if name not in SAMPLES]:
        parser.error(f"there is no sample called {unknown[0]}")
    torch.set_num_threads(1)
    tools = {SAMPLES[name][0] for name in names}
    if len(tools) == 1:
        for name in names:
            write_sample(name)
    else:
        # Importing a tool changes transformers, so each gets a process of its own.
        for tool in sorted(tools):
            subprocess.run(
                [sys.executable, __file__, *(name for name in names if SAMPLES[name][0] == tool)], check=True
            )
