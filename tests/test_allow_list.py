"""Builds quantize what vLLM is known to load, under the names by which it asks."""

import re
import shutil
from functools import cache
from pathlib import Path
from runpy import run_path

import pytest
import tiny
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from oracles import config_of, editing

import ckpt_surgeon as surgeon
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.families import allow_list

save_tiny_model = run_path(Path(__file__).parents[1] / "scripts/tiny_models.py")["save_tiny_model"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda name: save_tiny_model(name, tmp_path_factory.mktemp(name), tie_word_embeddings=False))


@pytest.fixture
def new_architecture(model, tmp_path):
    """A model whose class the list does not have."""

    def make(name):
        folder = shutil.copytree(model(name), tmp_path / "new")
        with editing(folder / "config.json") as config:
            config["architectures"] = ["NextMonthForCausalLM"]
        return folder

    return make


def built(checkpoint, out):
    """The remarks, and the label of each kind of layer."""
    remarks = " ".join(surgeon.save(checkpoint, out))
    return remarks, {allow_list.path_of(module): module.label for module in surgeon.open(out).modules.values()}


def hybrid_of(folder):
    return surgeon.hybrid(surgeon.open(folder), quantize_experts=True)


def patterns_match(folder, name):
    groups = config_of(folder)["quantization_config"]["config_groups"].values()
    return any(re.match(target[3:], name) for group in groups for target in group["targets"])


def errors(cli, folder):
    return [f["code"] for f in cli("check", folder, "--json").json["findings"] if f["severity"] == "error"]


def as_class(folder, name):
    with editing(folder / "config.json") as config:
        config["architectures"] = [name]
    return folder


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "gpt2", "gpt_oss", "falcon_h1"])
def test_the_list_names_layers_as_a_checkpoint_does(model, name):
    checkpoint = surgeon.open(model(name))
    layers = stacks.split(module for module in checkpoint.modules.values() if module.role in roles.PROJECTIONS)
    assert set(map(allow_list.path_of, layers)) <= set(allow_list.layers_of(checkpoint.config).seen)


@pytest.mark.parametrize(
    ("name", "path", "label"),
    [
        ("falcon_h1", "lm-head", "BF16"),
        ("minicpm3", "self_attn.q_a_proj", "BF16"),
        ("minicpm3", "self_attn.q_b_proj", "FP8 channel"),
        ("gpt2", "attn.c_proj", "BF16"),
        ("falcon", "self_attention.query_key_value", "FP8 channel"),
        ("gpt_oss", "self_attn.q_proj", "FP8 block"),
    ],
)
def test_a_hybrid_has_only_what_vllm_loads(cli, model, out, name, path, label):
    remarks, labels = built(hybrid_of(model(name)), out)
    assert labels[path] == label and "unverified" not in remarks and not errors(cli, out)
    assert label != "BF16" or "16 bits" in remarks


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("falcon_h1", "model.layers.1.qkv_proj"),
        ("gpt_neox", "lm_head"),
        ("gpt_oss", "model.layers.1.attn.qkv_proj"),
        ("lfm2", "model.layers.0.short_conv.in_proj"),
    ],
)
def test_the_config_has_the_names_by_which_vllm_asks(model, out, name, asked):
    built(hybrid_of(model(name)), out)
    assert patterns_match(out, asked)


def test_a_new_architecture_gets_only_its_experts_quantized(new_architecture, out):
    remarks, labels = built(hybrid_of(new_architecture("mixtral")), out)
    assert {path for path, label in labels.items() if label != "BF16"} == {
        f"block_sparse_moe.experts.*.w{number}" for number in (1, 2, 3)
    }
    assert "Left in 16 bits: self_attn" in remarks
    for text in (remarks, (out / "README.md").read_text()):
        assert "unverified" in text and "transformers is not known" in text


def test_a_selection_is_quantized_unless_it_is_known_to_fail(model, new_architecture, out):
    remarks, labels = built(surgeon.quantize(surgeon.open(new_architecture("gpt2")), "attention", "fp8-channel"), out)
    assert labels["attn.c_proj"] == "FP8 channel" and "unverified" in remarks
    with pytest.raises(surgeon.SurgeonError, match="does not load that layer"):
        surgeon.quantize(surgeon.open(model("gpt2")), "attention", "fp8-channel")
    with pytest.raises(surgeon.SurgeonError, match="only as symmetric integers"):
        surgeon.quantize(surgeon.open(model("gpt_oss")), "routed-experts", "nvfp4")


@pytest.mark.parametrize(
    ("name", "select", "code"),
    [
        ("falcon_h1", "lm-head", "lm-head-unsupported"),
        ("minicpm3", "*.q_a_proj", "scheme-unsupported"),
        ("gpt2", "attention", "scheme-unsupported"),
    ],
)
def test_check_reports_known_failures_and_repair_mends_them(
    cli, model, new_architecture, tmp_path, out, name, select, code
):
    built(surgeon.quantize(surgeon.open(new_architecture(name)), select, "fp8-channel"), out)
    assert not errors(cli, out)
    assert set(errors(cli, as_class(out, config_of(model(name))["architectures"][0]))) == {code}
    cli("repair", out, "-o", tmp_path / "mended", status=0)
    assert not errors(cli, tmp_path / "mended")


def test_the_card_names_what_transformers_misreads(model, out):
    built(hybrid_of(model("gpt_oss")), out)
    assert "transformers cannot load this architecture's quantized routed-experts" in (out / "README.md").read_text()


def test_a_pattern_that_vllm_renames_for_gpt_oss_is_no_error(cli, model, out):
    built(surgeon.quantize(surgeon.open(model("gpt_oss")), "attention", "fp8-channel"), out)
    for target, found in ((r"re:.*\.self_attn\.[qkvo]_proj$", False), (r"re:.*self_attn.*_proj$", True)):
        with editing(out / "config.json") as config:
            config["quantization_config"]["config_groups"]["group_0"]["targets"] = [target]
        assert bool(errors(cli, out)) == found


@pytest.mark.parametrize(("family", "bits", "loads"), [("llama", 4, True), ("llama", 3, False), ("dense", 4, False)])
def test_quantized_embeddings(cli, out, family, bits, loads):
    model = tiny.make("ct", family, mtp=False, pattern="o_proj", bits=4)
    (name,) = (name for name in model.tensors if name.endswith("embed_tokens.weight"))
    rows, columns = model.tensors.pop(name).shape
    model.tensors[f"{name}_packed"] = pack_to_int32(torch.ones(rows, columns, dtype=torch.int8), bits)
    model.tensors[f"{name}_scale"] = torch.ones(rows, 1, dtype=torch.bfloat16)
    model.tensors[f"{name}_shape"] = torch.tensor([rows, columns])
    groups = model.config["quantization_config"]["config_groups"]
    weights = groups["group_0"]["weights"] | {"num_bits": bits}
    groups["group_1"] = groups["group_0"] | {"targets": ["re:.*embed_tokens$"], "weights": weights}
    assert errors(cli, model.write(out)) == ([] if loads else ["scheme-unsupported"])


def test_a_donor_gives_only_what_vllm_loads_also_where_the_base_is_quantized(model, tmp_path, out):
    original = surgeon.open(model("falcon"))
    built(surgeon.quantize(original, "mlp,attention", "int4"), tmp_path / "int4")
    _, labels = built(surgeon.hybrid(surgeon.open(tmp_path / "int4"), original), out)
    assert labels["self_attention.query_key_value"] == "FP8 channel"


def test_a_class_is_found_however_a_release_spells_it():
    assert allow_list.layers_of({"architectures": ["PhiMoEForCausalLM"], "model_type": "phimoe"}).seen
