"""Faults in architectures without a family, which show only next to the other layers."""

import re
from functools import cache

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import ckpt_surgeon as surgeon

SIZES = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "pad_token_id": 0, "tie_word_embeddings": False}
ARCHITECTURES = {
    "mixtral": {"num_local_experts": 4},
    "starcoder2": {},
    "granitemoe": {"num_local_experts": 4},
    "deepseek_v2": {
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "num_experts_per_tok": 2,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "gemma3n_text": {
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention"] * 3,
        "vocab_size_per_layer_input": 256,
    }
    | {"intermediate_size": [256, 128, 384], "activation_sparsity_pattern": [0.0] * 3},
    "modernbert-decoder": {},
    "rwkv": {},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name, layers):
        config = transformers.AutoConfig.for_model(name, **SIZES | ARCHITECTURES[name], num_hidden_layers=layers)
        model, folder = transformers.AutoModelForCausalLM.from_config(config), tmp_path_factory.mktemp(name)
        model.bfloat16().save_pretrained(folder)
        return load_file(folder / "model.safetensors"), surgeon.open(folder).config

    return lambda name, layers=3: tiny.Model(*map(dict, save(name, layers)))


def faults(model, folder):
    findings = surgeon.check(model.write(folder))["findings"]
    return {(f["code"], name) for f in findings if f["severity"] != "note" for name in f["subjects"]}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_layers_that_differ_by_design_are_no_fault(saved, tmp_path, name):
    assert faults(saved(name), tmp_path / "model") == set()


@pytest.mark.parametrize(("name", "layers"), [("mixtral", 2), ("mixtral", 3), ("starcoder2", 2)])
def test_every_lost_tensor_is_named(saved, tmp_path, name, layers):
    for number, lost in enumerate(saved(name, layers).tensors):
        model = saved(name, layers)
        del model.tensors[lost]
        assert {subject for _, subject in faults(model, tmp_path / str(number))} == {lost.rpartition(".")[0]}


@pytest.mark.parametrize("lost", ["model.layers.1", "model.layers.2", "model.layers.0.block_sparse_moe.experts.3"])
def test_a_lost_layer_or_expert_is_named_once(saved, tmp_path, lost):
    model = saved("mixtral")
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(f"{lost}.")}
    assert faults(model, tmp_path / "model") == {("module-missing", lost)}


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("self_attn.k_proj", "tensor-shape"),
        ("block_sparse_moe.experts.1.w2", "tensor-shape"),
        ("self_attn.mine", "surplus-module"),
    ],
)
def test_a_misshapen_or_surplus_module(saved, tmp_path, path, code):
    model = saved("mixtral")
    model.tensors[f"model.layers.1.{path}.weight"] = torch.ones(64, 128, dtype=torch.bfloat16)
    assert faults(model, tmp_path / "model") == {(code, f"model.layers.1.{path}")}


@pytest.mark.parametrize("layers", [2, 3])
def test_hybrid_refuses_a_model_that_lacks_a_module(saved, cli, tmp_path, out, layers):
    model = saved("mixtral", layers)
    del model.tensors["model.layers.1.self_attn.o_proj.weight"]
    assert "layers.1.self_attn.o_proj" in cli("hybrid", "--bf16", model.write(tmp_path / "model"), "-o", out).error


def test_transposed_experts_are_turned_back(saved, cli, tmp_path, out):
    model, wanted = saved("mixtral"), saved("mixtral").tensors
    model.tensors = {name: tensor.T if ".experts." in name else tensor for name, tensor in wanted.items()}
    cli("repair", model.write(tmp_path / "model"), "-o", out, status=0)
    assert all(tiny.same(tensor, wanted[name]) for name, tensor in tiny.load(out).items())


def test_experts_under_transformers_own_names_get_their_stored_ones_back(saved, cli, tmp_path, out):
    original = saved("mixtral").write(tmp_path / "original")
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    folder = tiny.Model(model.state_dict(), saved("mixtral").config).write(tmp_path / "model")
    assert re.search("experts-rearranged", cli("check", folder, "--against", original).out)
    cli("repair", folder, "--from", original, "-o", out, status=0)
    wanted, found = tiny.load(original), tiny.load(out)
    assert found.keys() == wanted.keys() and all(tiny.same(found[name], wanted[name]) for name in wanted)


def test_a_lost_shared_expert_is_named_in_a_layer_of_any_kind(saved, tmp_path):
    model = saved("deepseek_v2")
    model.config["no_rope_layers"] = [1, 0, 1]
    lost = {name for name in model.tensors if "layers.1.mlp.shared" in name}
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if name not in lost}
    assert faults(model, tmp_path / "model") == {("module-missing", name.removesuffix(".weight")) for name in lost}


def test_a_short_stack_of_experts_is_named(saved, tmp_path):
    model = saved("granitemoe")
    short = [name for name, tensor in model.tensors.items() if tensor.ndim == 3 and "layers.1." in name]
    model.tensors |= {name: model.tensors[name][:3] for name in short}
    assert faults(model, tmp_path / "model") == {("tensor-shape", name.removesuffix(".weight")) for name in short}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mixtral", "num_local_experts", 8),
        ("granitemoe", "num_local_experts", 8),
        ("mixtral", "vocab_size", 258),
        ("mixtral", "num_hidden_layers", 2),
    ],
)
def test_a_config_that_the_tensors_contradict(saved, cli, tmp_path, out, name, key, value):
    model, folder = saved(name), tmp_path / "model"
    right, model.config[key] = model.config[key], value
    assert faults(model, folder) == {("config-dimension", "config.json")}
    assert f"{key} is {value}, but the tensors have {right}" in cli("hybrid", "--bf16", folder, "-o", out).error
    if key != "num_hidden_layers":
        cli("repair", folder, "-o", out, status=0)
        assert surgeon.open(out).config[key] == right


def test_the_original_shows_transposed_routers_and_a_size_that_all_layers_have_wrong(saved, cli, tmp_path):
    original, model = saved("mixtral").write(tmp_path / "original"), saved("mixtral")
    model.tensors |= {name: tensor.T.contiguous() for name, tensor in model.tensors.items() if ".gate." in name}
    model.tensors |= {name: tensor[:64] for name, tensor in model.tensors.items() if "k_proj" in name}
    findings = surgeon.check(model.write(tmp_path / "model"), against=original)["findings"]
    found = {(f["severity"], f["subjects"][0].rpartition(".")[2]) for f in findings if f["code"] == "tensor-shape"}
    assert found == {("error", "gate"), ("warning", "k_proj")}
