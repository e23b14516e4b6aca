"""Mistral Small 4 in its native layout: the NVFP4 release as a base, and the FP8 one as a donor or on its own."""

import json
import re
from pathlib import Path

import mistral
import oracles
import tiny
import torch

RECIPE = Path(__file__).parents[1] / "examples/mistral-small-4-hybrid.toml"
# vLLM's names for the layers of the multimodal model.
LAYER = "language_model.model.layers.1"


def group_of(folder, name):
    params = json.loads((folder / "params.json").read_text())
    config = params.get("quantization_config") or params["quantization"]
    return oracles.group_for(oracles.QuantizationConfig.model_validate(config), name)


def test_the_recipe_changes_only_the_attention(cli, tmp_path, out):
    before = mistral.write(tmp_path / "in")
    (tmp_path / "recipe.toml").write_text(re.sub('"mistralai/.*"', '"./in"', RECIPE.read_text()))
    report = cli("run", tmp_path / "recipe.toml", "-o", out, status=0)
    assert "--load-format mistral" in report.out and "kv_b_proj" not in report.out and "warning" not in report.err
    after = tiny.load(out)
    changed = {name for name in before if not tiny.same(before[name], after[name])}
    assert changed == {name for name in before if re.match(r"layers\.\d\.attention\.w", name)}
    for name in changed:
        scales = after[f"{name}_scale"]
        if scales.shape[0] != len(before[name]):
            scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        assert oracles.relative_error(after[name].float() * scales, before[name]) < 0.03
    # vLLM fuses these two, and the second has 320 rows, which are no whole blocks.
    for leaf in ("q_a_proj", "kv_a_proj_with_mqa"):
        assert group_of(out, f"{LAYER}.self_attn.{leaf}").weights.strategy == "channel"
    assert group_of(out, f"{LAYER}.self_attn.o_proj").weights.strategy == "block"
    for path in ("experts.3.up_proj", "shared_experts.down_proj"):
        assert group_of(out, f"{LAYER}.mlp.{path}").input_activations.num_bits == 4
    for name in ("language_model.lm_head", f"{LAYER}.mlp.gate", "vision_encoder.transformer.layers.0.attention.wo"):
        assert group_of(out, name) is None
    assert cli("check", out, "--values", "--json", status=0).json == {"findings": []}


def test_the_fp8_release_is_a_donor(cli, tmp_path, out):
    mistral.write(tmp_path / "base")
    donor = mistral.write(tmp_path / "donor", "fp8")
    report = cli("hybrid", "--int4", tmp_path / "base", "--fp8", tmp_path / "donor", "-o", out, status=0)
    assert "kv_b_proj have a fixed scale" in report.out
    result, name = tiny.load(out), "layers.1.attention.wq_b"
    assert tiny.same(result[f"{name}.weight"], donor[f"{name}.weight"])
    assert result[f"{name}.weight_scale"].item() == donor[f"{name}.qscale_weight"].item()
    assert result[f"{name}.input_scale"].item() == donor[f"{name}.qscale_act"].item()
    assert not group_of(out, f"{LAYER}.self_attn.q_b_proj").input_activations.dynamic


def test_a_16_bit_layer_moves_the_fp8_release_to_compressed_tensors(cli, tmp_path, out):
    """Its own config cannot exclude a layer."""
    before = mistral.write(tmp_path / "in", "fp8")
    assert cli("inspect", tmp_path / "in", "--json").json["dialect"] == "mistral-fp8"
    cli("quantize", tmp_path / "in", "--select", "attention", "--scheme", "bf16", "-o", out, status=0)
    after, expert = tiny.load(out), "layers.0.experts.2.w2.weight"
    assert after["layers.0.attention.wo.weight"].dtype == torch.bfloat16 and tiny.same(after[expert], before[expert])
    assert group_of(out, f"{LAYER}.self_attn.o_proj") is None
    assert group_of(out, f"{LAYER}.mlp.experts.2.down_proj").weights.num_bits == 8


def test_a_16_bit_layer_under_the_fp8_config_is_a_fault(cli, tmp_path):
    mistral.write(tmp_path / "in", "bf16")
    with oracles.editing(tmp_path / "in/params.json") as params:
        params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    assert {f["code"] for f in cli("check", tmp_path / "in", "--json", status=1).json["findings"]} == {
        "scheme-mismatch"
    }
