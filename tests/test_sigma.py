import json

import pytest
import tiny
import torch
from oracles import config_of
from tiny import LAYERS

LINEAR_LAYERS = [layer for layer in range(64) if layer % 4 != 3]
# The 27B's published ratios to its median, on a series that climbs with depth.
PUBLISHED = {52: 1.83, 53: 1.81, 54: 1.48, 56: 1.82, 57: 1.80, 58: 1.67, 60: 1.92, 61: 1.51, 62: 1.69}
RATIOS_27B = {layer: 0.57 + 0.43 * rank / 23 for rank, layer in enumerate(LINEAR_LAYERS)} | PUBLISHED


def series(folder, ratios, dtype=torch.bfloat16):
    torch.manual_seed(0)
    tensors = {"lm_head.weight": torch.randn(4, 4)}
    for layer, ratio in ratios.items():
        values = torch.randn(1024, 1, 4)
        tensors[f"{LAYERS}.{layer}.linear_attn.conv1d.weight"] = (values / values.std() * 0.063 * ratio).to(dtype)
    return tiny.Model(tensors, {"model_type": "series"}).write(folder, shards=2)


def flagged(result):
    return [entry["layer"] for entry in result.json["tensors"] if entry["flagged"]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_27b_series(cli, tmp_path, out, dtype):
    source = series(tmp_path / "in", RATIOS_27B, dtype)
    audit, before = cli("audit-sigma", source, "--json", status=1), tiny.load(source)
    assert flagged(audit) == [52, 53, 56, 57, 58, 60, 61, 62]
    assert 54 in [entry["layer"] for entry in audit.json["tensors"] if entry["borderline"]]
    assert "climbs with depth" in audit.err and "disputed" in audit.err
    for entry in audit.json["tensors"]:
        assert entry["sigma"] == pytest.approx(before[entry["name"]].double().std(correction=0).item(), rel=1e-9)
        assert entry["ratio"] == pytest.approx(RATIOS_27B[entry["layer"]], rel=1e-3)

    cli("audit-sigma", source, "--fix", "-o", out, status=0)
    (step,) = cli("inspect", out, "--json").json["history"][0]["passes"]
    factors, after = step["parameters"]["factors"], tiny.load(out)
    assert len(factors) == 8 and config_of(out) == config_of(source)
    for name, tensor in before.items():
        assert tiny.same(after[name], (tensor.float() * factors.get(name, {"factor": 1})["factor"]).to(tensor.dtype))
    second = cli("audit-sigma", out, "--json", status=0).json["tensors"]
    assert second[0]["baseline"] == audit.json["tensors"][0]["baseline"]
    assert all(1 <= entry["ratio"] < 1.002 for entry in second if entry["name"] in factors)


def test_two_outliers_in_a_flat_series_and_their_plot(cli, tmp_path, out):
    source = series(tmp_path / "in", {layer: 1.62 if layer in (36, 37) else 1 for layer in LINEAR_LAYERS[:30]})
    shown = cli("audit-sigma", source, "--plot", tmp_path / "plot.png", status=1)
    assert [line.split()[0] for line in shown.out.splitlines() if line.endswith("outlier")] == ["36", "37"]
    assert "climbs" not in shown.err and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    cli("audit-sigma", source, "--fix", "-o", out, "--plot", tmp_path / "plot.svg", status=0)
    assert "after the fix" in (tmp_path / "plot.svg").read_text()
    assert "inside the input" in cli("audit-sigma", source, "--plot", source / "plot.png").error
    cli("audit-sigma", source, "--threshold", 1.7, status=0)


def test_too_few_peers_flag_nothing(cli, tmp_path, out):
    source = series(tmp_path / "in", {0: 1, 1: 1, 2: 1, 4: 3})
    assert "needs 5 peers" in cli("audit-sigma", source, status=0).err
    assert "Nothing to do" in cli("audit-sigma", source, "--fix", "-o", out, status=0).out and not out.exists()


def test_against_a_reference(cli, tmp_path, out):
    reference, tuned = series(tmp_path / "base", RATIOS_27B), series(tmp_path / "tuned", RATIOS_27B | {1: 1.1, 60: 0.9})
    assert flagged(cli("audit-sigma", tuned, "--reference", reference, "--json", status=1)) == [1, 60]
    cli("audit-sigma", tuned, "--reference", reference, "--fix", "-o", out, status=0)
    ratios = [
        entry["ratio"]
        for entry in cli("audit-sigma", out, "--reference", reference, "--json", status=0).json["tensors"]
    ]
    assert ratios == pytest.approx([1] * 48, rel=2e-3)


@pytest.mark.parametrize(
    ("dialect", "scale"), [("gptq", "scales"), ("fp8", "weight_scale_inv"), ("nvfp4", "weight_global_scale")]
)
def test_quantized_tensors_are_fixed_through_their_scales(cli, made, out, dialect, scale):
    match, name = ["--match", "*.linear_attn.out_proj"], f"{LAYERS}.1.linear_attn.out_proj"
    fix = cli("audit-sigma", made(dialect), *match, "--fix", "--layers", 1, "--target-sigma", 0.02, "-o", out, "--json")
    assert fix.json["tensors"][1]["sigma"] == pytest.approx(
        tiny.make(dialect).values[f"{name}.weight"].std().item(), rel=1e-4
    )
    before, after = tiny.load(made(dialect)), tiny.load(out)
    assert [key for key in before if not tiny.same(before[key], after[key])] == [f"{name}.{scale}"]
    assert cli("audit-sigma", out, *match, "--json").json["tensors"][1]["sigma"] == pytest.approx(0.02, rel=0.01)


def test_power_of_two_scales_are_refused(cli, tmp_path, out):
    model = tiny.make("fp8")
    model.tensors |= {
        name: torch.full_like(t, 2**-12) for name, t in model.tensors.items() if name.endswith("scale_inv")
    }
    flags = ["--match", "*.out_proj", "--fix", "--layers", 1, "--target-sigma", 0.02, "-o", out]
    assert "powers of two" in cli("audit-sigma", model.write(tmp_path / "in"), *flags).error


def test_hybrid_fixes_sigma_in_the_same_write(cli, tmp_path, out):
    model, name = (
        tiny.make("gptq", mtp=False, overrides={"num_hidden_layers": 8}),
        f"{LAYERS}.5.linear_attn.conv1d.weight",
    )
    model.tensors[name] = model.tensors[name] * 2
    cli("hybrid", "--int4", model.write(tmp_path / "in"), "--fix-sigma", "-o", out, status=0)
    assert tiny.load(out)[name].std().item() == pytest.approx(0.06, rel=0.05) and "sigma_after" in json.dumps(
        cli("inspect", out, "--json").json
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--fix"], "needs -o"), (["--layers", "1"], "with --fix"), (["--threshold", "nan"], "above 1"),
        (["--fix", "-o", "x", "--layers", "3"], "Layer 3"), (["--fix", "-o", "x", "--layers", "a"], "layer numbers"),
        (["--fix", "-o", "x", "--layers", "0", "--target-sigma", "0"], "positive"), (["--match", "*.conv2d"], "conv1d"),
    ],
)  # fmt: skip
def test_refusals(cli, made, flags, words):
    assert words in cli("audit-sigma", made(), *flags).error


def test_a_dead_tensor_is_the_largest_drift(cli, tmp_path):
    sound, dead = series(tmp_path / "a", {0: 1, 1: 1}), series(tmp_path / "b", {0: 1, 1: 0})
    for first, second in ((sound, dead), (dead, sound)):
        assert flagged(cli("audit-sigma", first, "--reference", second, "--json", status=1)) == [1]


def test_layer_numbers_mean_the_trunk(cli, made, out):
    fix = cli("audit-sigma", made(), "--match", "*.mlp.gate", "--fix", "--layers", 0, "-o", out, "--dry-run", "--json")
    assert [entry["name"] for entry in fix.json["tensors"] if entry["sigma_after"]] == [f"{LAYERS}.0.mlp.gate.weight"]


def test_a_dry_run_draws_no_plot(cli, made, tmp_path, out):
    cli("audit-sigma", made(), "--fix", "--layers", 0, "-o", out, "--plot", tmp_path / "a.png", "--dry-run", status=0)
    assert not list(tmp_path.iterdir())
