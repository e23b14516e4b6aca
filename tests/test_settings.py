"""Settings that loaders misread, routers that do not fit their experts, and scales that were never calibrated."""

import json

import chat
import drafters
import pytest
import tiny
import torch
import transformers
from oracles import editing
from tiny import LAYERS

import ckpt_surgeon as surgeon
from ckpt_surgeon.checks.settings import drafter_misfits

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def faults(folder, **options):
    findings = surgeon.check(folder, **options)["findings"]
    return {finding["code"]: finding for finding in findings if finding["severity"] != "note"}


@pytest.mark.parametrize("level", ["text_config", None])
def test_added_rope_scaling_ends_where_transformers_reads_it(copy, cli, out, level):
    folder = copy("bf16", "dense")
    with editing(folder / "config.json") as config:
        config["text_config"]["rope_parameters"]["rope_theta"] = 1e7
        wanted = config["text_config"]["rope_parameters"] | YARN
        config.get(level, config)["rope_scaling"] = YARN
    assert faults(folder).keys() == {"setting-misread"}
    cli("repair", folder, "-o", out, status=0)
    assert transformers.AutoConfig.from_pretrained(out).text_config.rope_parameters == wanted and faults(out) == {}


@pytest.mark.parametrize(
    ("changes", "word", "is_mended"),
    [
        ({"tie_word_embeddings": "false"}, "text", True),
        ({"rms_norm_eps": "1e-6"}, "text", True),
        ({"dtype": "float16"}, "overflow", True),
        ({"rope_theta": 5e5}, "rope_theta", False),
        ({"rope_parameters": {"rope_theta": 1e4, "factor": 4}}, "rope_type", False),
        ({"rope_parameters": {"rope_theta": 1e4, "rope_type": "default", "type": "yarn", "factor": 4}}, "yarn", False),
        ({"rope_parameters": {"rope_theta": 1e4, "rope_type": "yarn"}}, "factor", False),
        ({"pad_token_id": 256}, "pad_token_id", False),
    ],
)
def test_misread_settings(copy, cli, out, changes, word, is_mended):
    folder = copy("bf16", "llama")
    with editing(folder / "config.json") as config:
        config |= changes
    finding = faults(folder)["setting-misread"]
    assert word in finding["message"] and ("repair" in finding["fix"]) == is_mended
    assert cli("repair", folder, "-o", out).status == (0 if is_mended else 1)


def test_copies_of_rope_settings_are_no_fault(copy):
    folder = copy("bf16", "dense")
    with editing(folder / "config.json") as config:
        rope = config["text_config"]["rope_scaling"] = config["text_config"]["rope_parameters"]
        config |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [3, 3, 2]}}
    assert faults(folder) == {}


@pytest.mark.parametrize(
    ("generation", "is_fault"),
    [({"max_new_tokens": 256}, True), ({"top_p": 0}, True), ({"max_new_tokens": 2048, "top_k": 0, "top_p": 1}, False)],
)
def test_defaults_that_vllm_applies_to_requests(copy, generation, is_fault):
    folder = copy("bf16", "llama")
    (folder / "generation_config.json").write_text(json.dumps(generation))
    assert ("generation-setting" in faults(folder)) == is_fault


@pytest.mark.parametrize(
    ("groups", "kept", "active", "is_fault"),
    [(2, 1, 2, False), (3, 1, 1, True), (2, 3, 2, True), (2, 1, 3, True), (4, 2, 2, True)],
)
def test_groups_that_do_not_fit_the_experts(copy, groups, kept, active, is_fault):
    folder = copy("bf16", "glm")
    with editing(folder / "config.json") as config:
        config |= {"n_group": groups, "topk_group": kept, "num_experts_per_tok": active}
    assert ("routing-invalid" in faults(folder)) == is_fault


@pytest.mark.parametrize(
    ("table", "is_fault"),
    [([[0, 3], [1, 2]], False), ([[0, 4]], True), ([[-1, 2]], True), ([[0, 0], [0, 0]], True), ([[0.0, 3.0]], True)],
)
def test_tables_that_do_not_fit_the_experts(tmp_path, table, is_fault):
    model = tiny.make(family="glm")
    model.tensors["model.layers.1.mlp.gate.tid2eid"] = torch.tensor(table)
    assert ("routing-table" in faults(model.write(tmp_path / "model"), values=True)) == is_fault


@pytest.mark.parametrize("scale", [0.02, 0.0, -0.02, 1.0, 1e-30, 1e30, float("nan"), None])
def test_scales_of_the_kv_cache(tmp_path, scale):
    model = tiny.make("ct", "llama")
    model.config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    names = [f"model.layers.{layer}.self_attn.{part}_scale" for layer in (0, 1) for part in "kv"]
    model.tensors |= dict.fromkeys(names[1:], torch.tensor([0.02]))
    if scale is not None:
        model.tensors[names[0]] = torch.tensor([scale])
    found = faults(model.write(tmp_path / "model"), values=True)
    named = [finding["subjects"] for finding in found.values() if "calibration" in finding["fix"]]
    assert named == [(names[0],)] * (scale != 0.02) and len(found) == len(named)


def test_a_bad_scale_for_inputs_does_not_cost_the_trained_weight(made, cli, tmp_path, out):
    model = tiny.make("modelopt")
    model.tensors[f"{LAYERS}.1.mlp.experts.2.down_proj.input_scale"] = torch.tensor(0.0)
    result = cli("repair", model.write(tmp_path / "model"), "--from", made(), "-o", out, status=1)
    assert "with calibration data" in result.out


@pytest.mark.parametrize("mask", [None, 256])
def test_a_dflash_drafter_needs_its_mask_token(tmp_path, mask):
    drafter = drafters.make("dflash")
    drafter.config["dflash_config"]["mask_token_id"] = mask
    assert faults(drafters.write(drafter, tmp_path / "drafter")).keys() == {"drafter-mask"}


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({}, None),
        ({"rope_theta": 5e5}, "rope_theta"),
        ({"rope_scaling": YARN}, "factor"),
        ({"max_position_embeddings": 512}, "max_position_embeddings"),
        ({"dflash_config": {"mask_token_id": 7}}, "mask_token_id"),
    ],
)
def test_a_drafters_settings_are_held_against_its_target(copy, tmp_path, changes, word):
    drafter = drafters.make("dflash")
    drafter.config |= {"rope_theta": 1e4, "max_position_embeddings": 2048} | changes
    sides = drafters.write(drafter, tmp_path / "drafter"), chat.equipped(copy("bf16", "llama"))
    assert [word in text for text in drafter_misfits(*map(surgeon.open, sides))] == [True] * bool(word)
