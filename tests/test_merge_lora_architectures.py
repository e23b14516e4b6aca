"""Merging and mixing where two sources name, divide or turn their weights differently."""

from pathlib import Path
from runpy import run_path

import oracles
import pytest
import tiny
import torch
import transformers
from oracles import config_of
from test_merge_lora import adapted, assert_merged, factors, write_adapter
from tiny import LAYERS

import ckpt_surgeon as surgeon

pytestmark = pytest.mark.filterwarnings("ignore")
save_tiny_model = run_path(Path(__file__).parents[1] / "scripts/tiny_models.py")["save_tiny_model"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": STACKS}
SQUARE = {"target_modules": [], "target_parameters": STACKS[1:]}


def base_of(model_type, folder, **sizes):
    save_tiny_model(model_type, folder, **sizes)
    if model_type == "qwen3_vl_moe":  # Its releases hold the stacks transposed, and transformers does not write that.
        tensors = tiny.load_file(folder / "model.safetensors")
        turned = {name: stack.mT.contiguous() for name, stack in tensors.items() if ".experts." in name}
        tiny.save(folder / "model.safetensors", {name: t.clone() for name, t in (tensors | turned).items()})
    return folder


def merged(base, adapter, out):
    surgeon.save(surgeon.merge_lora(surgeon.open(base), surgeon.open(adapter), allow_different_model=True), out)
    return out


def model_class(base):
    return getattr(transformers, config_of(base)["architectures"][0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mixtral", EXPERTS | {"target_parameters": [*STACKS, "gate.weight"]}),
        ("granitemoe", EXPERTS | {"target_parameters": [*STACKS, "router.weight"]}),
        *((name, EXPERTS) for name in ("qwen3_vl_moe", "llama4_text", "gemma4_text", "deepseek_v4")),
        ("gpt_oss", EXPERTS | {"bias": "all"}),
        *(
            (name, {"target_modules": ["q_proj"], "modules_to_save": ["experts"]})
            for name in ("mixtral", "granitemoe", "qwen3_vl_moe", "gpt_oss")
        ),
        *((name, SQUARE) for name in ("mixtral", "llama4_text", "gpt_oss")),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("llama", {"target_modules": ["o_proj"], "fan_in_fan_out": True}),
    ],
)
def test_the_result_is_pefts(tmp_path, out, model_type, settings):
    sizes = {"intermediate_size": 128} if settings is SQUARE else {}
    base = base_of(model_type, tmp_path / "base", **sizes)
    model = adapted(base, tmp_path / "adapter", model_class(base), **settings)
    assert_merged(merged(base, tmp_path / "adapter", out), model)


def test_a_tied_embedding_of_another_name_is_parted_from_the_head(tmp_path, out):
    base = base_of("gpt2", tmp_path / "base")
    model = adapted(base, tmp_path / "adapter", model_class(base), target_modules=["wte"])
    result = model_class(base).from_pretrained(merged(base, tmp_path / "adapter", out), dtype=torch.float32)
    torch.testing.assert_close(*map(oracles.log_probabilities, (result, model)), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("model_type", "select", "settings"),
    [
        *((name, "routed-experts", EXPERTS) for name in ("mixtral", "granitemoe", "llama4_text", "gpt_oss")),
        ("gpt2", "attention", {"target_modules": ["c_attn", "attn.c_proj"]}),
    ],
)
def test_a_quantized_base_gives_what_its_decoded_twin_does(tmp_path, out, model_type, select, settings):
    base, small, twin = base_of(model_type, tmp_path / "base"), tmp_path / "small", tmp_path / "twin"
    surgeon.save(surgeon.quantize(surgeon.open(base), select, "int4"), small)
    surgeon.save(surgeon.quantize(surgeon.open(small), select, "bf16"), twin)
    model = adapted(twin, tmp_path / "adapter", model_class(base), **settings)
    found = model_class(base).from_pretrained(merged(small, tmp_path / "adapter", out), dtype=torch.float32)
    # The twin's weights were rounded once more.
    torch.testing.assert_close(found.state_dict(), model.merge_and_unload().state_dict(), rtol=2**-7, atol=2e-3)


@pytest.mark.parametrize(
    ("model_type", "select"),
    [
        *((name, "routed-experts") for name in ("mixtral", "granitemoe", "llama4_text", "gpt_oss")),
        ("gpt2", "attention"),
    ],
)
def test_take_and_combine_go_between_a_model_and_its_quantized_form(tmp_path, model_type, select):
    base = surgeon.open(base_of(model_type, tmp_path / "base"))
    surgeon.save(surgeon.quantize(base, select, "int4"), tmp_path / "small")
    small = surgeon.open(tmp_path / "small")
    decoded = surgeon.quantize(small, select, "bf16")
    results = {
        "taken": (surgeon.take(small, base, select), base),
        "into 16 bits": (surgeon.combine_weights(base, small, select, lambda _, theirs: theirs, name="x"), decoded),
        "into 4 bits": (surgeon.combine_weights(small, base, select, lambda _, theirs: theirs, name="x"), base),
    }
    for name, (result, wanted) in results.items():
        surgeon.save(result, tmp_path / name)
        torch.testing.assert_close(tiny.load(tmp_path / name), {key: t.torch() for key, t in wanted.tensors.items()})


def test_factors_for_the_parts_of_a_fused_projection(made, tmp_path, out):
    settings, block = config_of(made())["text_config"], "layers.0.linear_attn"
    name, keys = f"{LAYERS}.0.linear_attn.in_proj_qkv.weight", settings["linear_num_key_heads"]
    wanted, keys = tiny.load(made())[name].float(), keys * settings["linear_key_head_dim"]
    k, v = (
        factors(f"model.{block}.in_proj_{leaf}", n, 128) for leaf, n in (("k", keys), ("v", len(wanted) - 2 * keys))
    )
    write_adapter(tmp_path / "adapter", k | v)
    wanted[keys:] += torch.cat([b @ a for a, b in (k.values(), v.values())])
    found = tiny.load(merged(made(), tmp_path / "adapter", out))[name]
    torch.testing.assert_close(found.float(), wanted, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "gpt_oss"])
def test_factors_with_an_axis_for_experts(tmp_path, out, model_type):
    base = base_of(model_type, tmp_path / "base")

    def gate_up(folder):
        weights = model_class(base).from_pretrained(folder, dtype=torch.float32).state_dict()
        stack = next(value for key, value in weights.items() if key.endswith("experts.gate_up_proj"))
        return (stack.mT[:, ::2], stack.mT[:, 1::2]) if model_type == "gpt_oss" else stack.chunk(2, dim=1)

    gate, up = gate_up(base)
    a, b = torch.randn(1, 2, up.shape[2]), torch.randn(*up.shape[:2], 2)
    module = "model.layers.0.mlp.experts.w3"
    write_adapter(tmp_path / "adapter", {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b})
    found = gate_up(merged(base, tmp_path / "adapter", out))
    torch.testing.assert_close(found, (gate, up + b @ a), rtol=2**-8, atol=1e-5)
