import re

import pytest
import tiny
import torch
from tiny import LAYERS

import ckpt_surgeon as surgeon

TRUNK = re.escape(LAYERS)


@pytest.mark.parametrize(
    ("selectors", "pattern"),
    [
        ("layers.0.*", r".*layers\.0\..*"),
        ("layers.[0-1].mlp.*", r".*layers\.[01]\.mlp.*"),
        ("layers.[!0].mlp.up_proj", r".*layers\.[1-3]\.mlp.up_proj"),
        ("layers.0.*,!mtp", rf"{TRUNK}\.0\..*"),
        (["!mtp", "layers.0.*"], rf"{TRUNK}\.0\..*"),
        ("!mtp, !vision", rf"lm_head|{TRUNK}.*|model\.language_model\..*"),
        ("mlp,!down_proj,!routed-experts", rf"{TRUNK}\.\d\.mlp\.(gate|up)_proj"),
        ("layers.0", rf"{TRUNK}\.0\..*"),
        ("layers.0-1", rf"{TRUNK}\.[01]\..*"),
        ("layers.2-", rf"{TRUNK}\.[23]\..*"),
        ("layers.0-2.mlp.down_proj.weight", rf"{TRUNK}\.[0-2]\.mlp\.down_proj"),
        (f"{LAYERS}.1-99.*.o_proj", rf"{TRUNK}\.3\.self_attn\.o_proj"),
        ("layers.0-1:mlp", rf"{TRUNK}\.[01]\.mlp\..*"),
        ("mlp,!layers.1-2", rf"{TRUNK}\.[03]\.mlp\..*"),
        ("mtp.layers.0-:mlp", r"mtp\.layers\.0\.mlp\..*"),
    ],
)
def test_selects(made, selectors, pattern):
    checkpoint = surgeon.open(made("bf16", "dense"))
    wanted = [name for name in checkpoint.modules if re.fullmatch(pattern, name)]
    assert wanted and [module.name for module in checkpoint.select(selectors)] == wanted


@pytest.mark.parametrize(
    ("selectors", "words"),
    [
        ("layers.3-1", "backwards"),
        ("layers.4-9", "numbered 0 to 3"),
        ("layers.0-1:atention", "Did you mean 'attention'"),
        ("mlp,!dwon_proj", "'dwon_proj' matches no module"),
        ("mlp,!mlp", "excludes every module"),
        ("!", "must be followed"),
    ],
)
def test_refusals(made, selectors, words):
    with pytest.raises(surgeon.SurgeonError, match=words):
        surgeon.open(made("bf16", "dense")).select(selectors)


def test_a_name_that_looks_like_a_range_or_an_exclusion_is_that_name(tmp_path):
    names = ["!odd", "layers.0-1.x", "layers.0.x", "layers.1.x", "layers.10.x"]
    tiny.save(tmp_path / "x.safetensors", {f"{name}.weight": torch.ones(2) for name in names})
    checkpoint = surgeon.open(tmp_path / "x.safetensors")
    for selector, wanted in (("!odd", names[:1]), ("layers.0-1.x", names[1:2]), ("layers.1-10.x", names[3:])):
        assert [module.name for module in checkpoint.select(selector)] == wanted


def test_a_range_never_reaches_a_trailing_head(made):
    modules = surgeon.open(made("bf16", "deepseek")).select("layers.1-")
    assert {module.name.split(".")[2] for module in modules} == {"1"}


PASSES = {
    "quantize": lambda checkpoint, select: surgeon.quantize(checkpoint, select, "fp8-channel"),
    "take": lambda checkpoint, select: surgeon.take(checkpoint, checkpoint, select),
    "drop": surgeon.drop,
    "map_weights": lambda checkpoint, select: surgeon.map_weights(checkpoint, select, abs, name="abs"),
    "combine": lambda checkpoint, select: surgeon.combine_weights(checkpoint, checkpoint, select, max, name="max"),
    "rescale": lambda checkpoint, select: surgeon.rescale_conv1d(checkpoint, match=select, layers=[0], target_sigma=1),
}


@pytest.mark.parametrize("name", PASSES)
def test_a_layer_number_that_also_selects_the_head_gives_a_warning(made, name):
    checkpoint = surgeon.open(made("bf16", "dense"))

    def warnings(select):
        return [remark.text for remark in PASSES[name](checkpoint, select).remarks if remark.severity == "warning"]

    (warning,) = warnings("layers.0.mlp.*")
    assert "MTP head" in warning and "'!mtp'" in warning
    for select in ("layers.0.mlp.*,!mtp", "layers.0:mlp", "mtp.layers.0.mlp.*", "*.mlp.*"):
        assert not warnings(select)


def test_widening_never_brings_back_an_excluded_module(cli, made, out):
    def quantize(select):
        return cli("quantize", made(), "--select", select, "--scheme", "int8", "-o", out)

    assert "Nothing is left" in quantize("self_attn.q_proj,!self_attn.k_proj").error
    assert "fused with an excluded module" in quantize("attention,experts,!k_proj,!layers.1-.mlp.experts.2.*").err
    packed = {name.removesuffix(".weight_packed") for name in tiny.load(out) if name.endswith("packed")}
    experts = {f"{LAYERS}.0.mlp.experts.{n}.{leaf}_proj" for n in range(4) for leaf in ("gate", "up", "down")}
    assert packed == experts | {f"{LAYERS}.3.self_attn.o_proj"}


def test_inspect_lists_the_tensors_of_a_selection(cli, made):
    listed = cli("inspect", made("bf16", "dense"), "--tensors", "layers.1-2:mlp,!gate_proj,!up_proj", "--json").json
    assert [row["name"] for row in listed["tensors"]] == [f"{LAYERS}.{n}.mlp.down_proj.weight" for n in (1, 2)]


@pytest.mark.parametrize(("match", "layers"), [("!layers.0", [1, 2]), ("layers.1-2.mlp.gate", [1, 2])])
def test_audit_sigma_takes_selectors(cli, made, match, layers):
    assert [
        entry["layer"] for entry in cli("audit-sigma", made(), "--match", match, "--json").json["tensors"]
    ] == layers
