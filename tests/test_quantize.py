import oracles
import pytest
import tiny
import torch
from oracles import config_of
from tiny import LAYERS


@pytest.fixture
def quantize(cli, made, out):
    return lambda select, scheme, *flags, source=None: cli(
        "quantize", source or made(), "--select", select, "--scheme", scheme, "-o", out, "--json", *flags
    )


@pytest.mark.parametrize("scheme", ["int4", "fp8-channel", "fp8-block"])
def test_everything_that_may_be_quantized(quantize, cli, made, out, scheme):
    report = quantize("*", scheme).json
    (step,), tensors, original = report["passes"], tiny.load(out), tiny.model()[0]
    for name in (
        "mtp.fc",
        f"{LAYERS}.0.mlp.gate",
        f"{LAYERS}.0.linear_attn.in_proj_a",
        "model.visual.blocks.0.attn.qkv",
    ):
        assert tiny.same(tensors[f"{name}.weight"], original[f"{name}.weight"])
    decoded = oracles.decompressed(out)
    assert decoded.keys() == original.keys()
    names = [name for name in original if name.startswith(LAYERS) and ".experts." in name]
    error = oracles.relative_error(*(torch.cat([side[name].float() for name in names]) for side in (decoded, original)))
    assert step["parameters"]["relative_error"]["routed-experts"] == pytest.approx(error, rel=0.03)
    assert error < (0.13 if scheme == "int4" else 0.03)
    assert oracles.kl(oracles.loaded(made()), oracles.loaded(out)) < 0.02
    cli("check", out, "--values", status=0)


def test_block_fp8_experts_get_qwens_config(quantize, made, out):
    source = made(overrides={"moe_intermediate_size": 256})
    quantize("routed-experts,attention", "fp8-block", source=source)
    assert config_of(out)["quantization_config"]["quant_method"] == "fp8"
    assert oracles.kl(oracles.loaded(source), oracles.loaded(out)) < 0.002


def test_one_expert_of_a_stack_widens_to_its_layer(quantize, out):
    assert "widens" in quantize("layers.1.mlp.experts.2.up_proj", "int4").err
    packed = [name for name in tiny.load(out) if name.endswith("packed")]
    assert len(packed) == 12 and all(name.startswith(f"{LAYERS}.1.") for name in packed)


def test_an_int4_head_beside_gptq_modules(quantize, made, out):
    quantize("mtp,lm-head", "int4", "--group-size", 64, source=made("gptq", pattern=f"^model.*({tiny.EXPERTS})"))
    tensors = tiny.load(out)
    assert [
        tensors[f"{name}.weight_scale"].shape[1]
        for name in ("lm_head", "mtp.layers.0.self_attn.q_proj", f"{LAYERS}.0.mlp.experts.0.up_proj")
    ] == [2, 2, 1]
    assert oracles.decompressed(out).keys() == tiny.model()[0].keys()


def test_a_tied_head_is_untied_only_when_asked(quantize, made, out):
    source = made("bf16", "llama", overrides={"tie_word_embeddings": True})
    assert "--untie" in quantize("lm-head", "fp8-channel", source=source).error
    quantize("lm_head", "fp8-channel", "--untie", source=source)
    assert config_of(out)["tie_word_embeddings"] is False
    assert oracles.kl(oracles.loaded(source), oracles.loaded(out)) < 0.002


@pytest.mark.parametrize("dialect", ["auto-round", "gptq", "awq", "fp8", "ct", "modelopt"])
def test_decoding_some_modules_keeps_the_dialect(quantize, cli, made, out, dialect):
    quantize("attention", "bf16", source=made(dialect))
    name = f"{LAYERS}.3.self_attn.v_proj.weight"
    assert oracles.relative_error(tiny.load(out)[name], tiny.make(dialect).values[name]) < 0.003
    assert (
        config_of(out)["quantization_config"]["quant_method"]
        == config_of(made(dialect))["quantization_config"]["quant_method"]
    )
    assert cli("check", out, "--json").json == {"findings": []}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("router", "int4"), "router"),
        (("attention", "bf16"), "nothing to decode"),
        (("attention", "int4", "--group-size", 96), "--group-size 128"),
    ],
)
def test_refusals(quantize, arguments, words):
    assert words in quantize(*arguments).error


@pytest.mark.parametrize(("family", "dialect", "select"), [("gemma4", "ct", "*"), ("moe", "ct", "routed-experts")])
def test_decoded_experts_are_stacked_where_transformers_needs_it(quantize, made, out, family, dialect, select):
    quantize(select, "bf16", source=made(dialect, family))
    values = {name: t.bfloat16() for name, t in tiny.make(dialect, family).values.items() if name.startswith("model.")}
    stacks = {name: t for name, t in tiny.stack_experts(values).items() if ".experts." in name}
    assert stacks and all(tiny.same(tiny.load(out)[name], stack) for name, stack in stacks.items())
    oracles.loaded(out)


@pytest.mark.parametrize(
    ("family", "dialect", "options"),
    [("gemma4", "gptq", {}), ("qwen3_moe", "awq", {"symmetric": False}), ("qwen3_moe", "nvfp4", {})],
)
def test_says_so_where_transformers_cannot_load_the_output(cli, made, out, family, dialect, options):
    assert "transformers cannot load" in cli("hybrid", "--int4", made(dialect, family, **options), "-o", out).err
    wanted = (
        tiny.make(dialect, family, **options).values["model.layers.0.mlp.experts.0.down_proj.weight"]
        if family != "gemma4"
        else None
    )
    with pytest.raises((AssertionError, RuntimeError)):
        found = oracles.loaded(out).model.layers[0].mlp.experts.down_proj[0]
        assert oracles.relative_error(found, wanted) < 0.01
