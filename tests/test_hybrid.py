import json
import re

import oracles
import pytest
import tiny
import torch
from compressed_tensors.quantization import QuantizationConfig
from oracles import config_of, contents, editing
from tiny import LAYERS

Q = f"{LAYERS}.3.self_attn.q_proj"
SHARED_UP = f"{LAYERS}.0.mlp.shared_expert.up_proj"


@pytest.fixture
def build(cli, made, out):
    def run(*flags, base=None, donor=None, status=0):
        donor = [] if donor is False else ["--fp8", donor or made("fp8")]
        return cli("hybrid", "--int4", base or made("auto-round"), *donor, "-o", out, *flags, status=status)

    return run


def test_each_module_comes_from_where_it_should(build, made, out, cli):
    before = [contents(made(dialect)) for dialect in ("auto-round", "fp8")]
    report = build("--json").json
    base, donor, result = tiny.load(made("auto-round")), tiny.load(made("fp8")), tiny.load(out)
    expected = {}
    for name, tensor in base.items():
        module, _, part = name.rpartition(".")
        if name.startswith(LAYERS) and re.search(f"{tiny.SIDE}|{tiny.SHARED}", module):
            expected[f"{module}.weight"], expected[f"{module}.weight_scale"] = (
                donor[f"{module}.weight"],
                donor[f"{module}.weight_scale_inv"],
            )
        elif part == "qweight":
            expected[f"{module}.weight_packed"], expected[f"{module}.weight_scale"] = (
                tensor.T,
                base[f"{module}.scales"].T.bfloat16(),
            )
            expected[f"{module}.weight_shape"] = torch.tensor([tensor.shape[1], tensor.shape[0] * 8])
        elif part not in ("qzeros", "scales") and module != "lm_head":
            expected[name] = tensor
    assert result.keys() - expected.keys() == {"lm_head.weight", "lm_head.weight_scale"}
    assert [name for name, tensor in expected.items() if not tiny.same(result[name], tensor)] == []

    error = oracles.relative_error(oracles.decompressed(out)["lm_head.weight"], base["lm_head.weight"])
    assert report["passes"][2]["parameters"]["relative_error"]["lm-head"] == pytest.approx(error, rel=0.01)
    assert sum(report["inputs"][0][fate] for fate in ("kept", "converted", "replaced", "dropped")) == len(base)
    assert report["inputs"][0]["kept"] == sum(
        name in result and tiny.same(result[name], t) for name, t in base.items() if "in_proj_" not in name
    )
    assert report["bytes"] == sum(path.stat().st_size for path in out.iterdir() if path.name != "provenance.json")
    assert before == [contents(made(dialect)) for dialect in ("auto-round", "fp8")]
    assert {f["code"] for f in cli("check", out, "--values", "--json", status=0).json["findings"]} == set()


@pytest.mark.parametrize(
    "flags", [[], ["--attention", "keep"], ["--shared-experts", "keep", "--lm-head", "keep"], ["--mtp", "fp8"]]
)
def test_every_linear_layer_is_a_target_or_ignored(build, out, flags):
    build(*flags)
    config, tensors = config_of(out), tiny.load(out)
    quantization = QuantizationConfig.model_validate(config["quantization_config"])
    for name in [n.rpartition(".")[0] for n, t in tensors.items() if t.ndim == 2 and "embed_tokens" not in n]:
        group = oracles.group_for(quantization, name.replace("model.language_model.", "language_model.model."))
        stored = "int" if f"{name}.weight_packed" in tensors else "float" if f"{name}.weight_scale" in tensors else None
        assert (group and group.weights.type) == stored, name
    assert config["dtype"] == "bfloat16" and quantization.format == "pack-quantized"
    assert quantization.config_groups["group_0"].weights.num_bits == 4
    assert (f"{Q}.weight_packed" in tensors) == ("--attention" in flags)
    assert (f"{SHARED_UP}.weight_scale" in tensors) == ("lm_head.weight_scale" in tensors) == ("--lm-head" not in flags)
    assert ("mtp.layers.0.self_attn.q_proj.weight_packed" in tensors) == ("--mtp" not in flags)


def test_same_bytes_for_any_number_of_threads(build, out):
    build("--jobs", 1)
    first = contents(out)
    build("--jobs", 7, "--force")
    assert contents(out) == first


def test_dry_run_shows_the_plan_and_writes_nothing(build, tmp_path):
    shown = build("--dry-run").out
    assert re.search(r"attention +INT4 g128 +FP8 block .* fp8", shown)
    assert "vLLM 0.23" in shown and "Speed on spark" in shown
    assert not list(tmp_path.iterdir())


def test_default_output_and_old_flags(cli, made, copy, tmp_path, monkeypatch):
    base = copy("auto-round").rename(tmp_path / "Model-9B-int4-AutoRound")
    monkeypatch.chdir(tmp_path)
    cli("hybrid", "--gptq-dir", base, "--fp8-repo", made("fp8"), status=0)
    cli("verify", "Model-9B-int4fp8", status=0)


@pytest.mark.parametrize("sidecar", ["indexed", "unindexed"])
def test_keeps_the_head_of_a_sidecar(build, made, out, sidecar):
    base = made("auto-round", sidecar=sidecar, pattern=f"^model.*({tiny.EXPERTS})")
    assert "speculative-config" in build(base=base).out
    head = {name: tensor for name, tensor in tiny.model()[0].items() if name.startswith("mtp.")}
    result = tiny.load(out)
    assert all(tiny.same(result[name], tensor) for name, tensor in head.items())


def test_takes_the_donors_head_if_the_base_has_none(build, made, out):
    build(base=made("auto-round", mtp=False))
    name = "mtp.layers.0.mlp.experts.2.up_proj.weight"
    assert tiny.same(tiny.load(out)[name], tiny.load(made("fp8"))[name])
    assert config_of(out)["text_config"]["mtp_num_hidden_layers"] == 1


def test_mtp_none_reports_what_it_drops(build, made, out):
    report = build("--mtp", "none", "--json").json
    assert not [name for name in tiny.load(out) if "mtp" in name] and "mtp_num" not in json.dumps(config_of(out))
    assert report["inputs"][0]["dropped"] == sum(name.startswith("mtp.") for name in tiny.load(made("auto-round")))
    assert "speculative" not in report["serve"]["command"]


@pytest.mark.parametrize("flags", [[], ["--attention", "keep"]])
def test_gates_and_mtp_fc_end_in_16_bits(build, tmp_path, out, flags):
    options = {"overrides": {"linear_num_value_heads": 8, "linear_value_head_dim": 16, "linear_key_head_dim": 32}}
    base = tiny.make("auto-round", pattern=f"{tiny.EXPERTS}|{tiny.SIDE}|in_proj_[ab]|mtp.fc", **options)
    donor = tiny.make("fp8", **options)
    build(*flags, base=base.write(tmp_path / "base"), donor=donor.write(tmp_path / "donor"))
    result, gate = tiny.load(out), f"{LAYERS}.0.linear_attn.in_proj_a.weight"
    assert tiny.same(result[gate], (base if flags else donor).values[gate].bfloat16())
    assert tiny.same(result["mtp.fc.weight"], base.values["mtp.fc.weight"].bfloat16())


def test_takes_a_donors_fp8_head(build, made, out):
    donor = made("ct-fp8", block=(1, 0), pattern=f"{tiny.SIDE}|{tiny.SHARED}|lm_head")
    build(donor=donor)
    assert all(
        tiny.same(tiny.load(out)[name], tiny.load(donor)[name]) for name in ("lm_head.weight", "lm_head.weight_scale")
    )


def test_leaves_a_tied_head_alone(build, made, out):
    options = {"family": "llama", "overrides": {"tie_word_embeddings": True}}
    assert "tied" in build(base=made("gptq", **options), donor=made("fp8", **options)).err
    assert config_of(out)["tie_word_embeddings"] and "lm_head.weight" not in tiny.load(out)
    oracles.loaded(out)


def test_without_a_donor_quantizes_only_16_bit_layers(build, out):
    assert "attention stays INT4 g128, since there is no --fp8" in build(donor=False).err
    tensors = tiny.load(out)
    assert f"{Q}.weight_packed" in tensors and tensors[f"{SHARED_UP}.weight"].dtype == torch.float8_e4m3fn


def test_ragged_layers_are_quantized_per_channel(build, made, out):
    base = made("gptq", "llama", pattern=tiny.EXPERTS, overrides={"num_key_value_heads": 1})
    assert "per channel" in build(base=base, donor=False).err
    shapes = [tuple(tiny.load(out)[f"model.layers.0.self_attn.{part}_proj.weight_scale"].shape) for part in "qko"]
    assert shapes == [(128, 1), (64, 1), (1, 1)]


def test_patched_layout(build, made, out, cli):
    assert "Stock engines cannot" in build("--layout", "patched-vllm").err
    result, quantization = tiny.load(out), config_of(out)["quantization_config"]
    expert = f"{LAYERS}.0.mlp.experts.1.up_proj.qweight"
    assert (
        tiny.same(result[expert], tiny.load(made("auto-round"))[expert])
        and result["lm_head.weight"].dtype == torch.bfloat16
    )
    assert tiny.same(result[f"{Q}.weight_scale_inv"], tiny.load(made("fp8"))[f"{Q}.weight_scale_inv"])
    assert quantization["quant_method"] == "auto-round"
    assert quantization["extra_config"][Q]["bits"] == quantization["extra_config"][SHARED_UP]["bits"] == 16
    cli("check", out, status=1)


def test_refuses_an_unrelated_model(build, made, out):
    assert "not the same model" in build(donor=made("fp8", seed=1), status=2).error and not out.exists()
    assert "warning" in build("--allow-different-model", donor=made("fp8", seed=1)).err


@pytest.mark.parametrize("overrides", [{"num_hidden_layers": 8}, {"vocab_size": 384}])
def test_refuses_other_shapes_whatever_the_flags(build, made, overrides):
    assert (
        "different models" in build("--allow-different-model", donor=made("fp8", overrides=overrides), status=2).error
    )


def test_refuses_swapped_sources(build, made):
    assert "swapped" in build(base=made("fp8"), donor=made("auto-round"), status=2).error
    assert "no FP8" in build(donor=made("gptq"), status=2).error


def altered_donor(tmp_path, change):
    tensors, config = tiny.model()
    torch.manual_seed(0)
    tensors = {name: change(name, tensor.float()).to(tensor.dtype) for name, tensor in tensors.items()}
    return tiny.quantized(tensors, config, "fp8").write(tmp_path / "donor")


@pytest.mark.parametrize("tuned", [".", "shared_expert\\.", "layernorm"])
def test_warns_of_a_fine_tune(build, tmp_path, tuned):
    donor = altered_donor(
        tmp_path,
        lambda name, t: t + torch.randn_like(t) * (0.01 if "norm" in name else 0.002) * bool(re.search(tuned, name)),
    )
    assert "fine-tune" in build(donor=donor).err


def test_rounding_conv1d_and_donor_experts_do_not_matter(build, tmp_path):
    def change(name, tensor):
        if "norm" in name:
            return tensor + 0.0039
        return torch.randn_like(tensor) if ".experts." in name else tensor * (1.6 if "conv1d" in name else 1)

    assert "warning" not in build(donor=altered_donor(tmp_path, change)).err


def test_refuses_layers_that_awq_has_rescaled(build, tmp_path):
    factors = torch.linspace(0.7, 1.4, tiny.H)

    def change(name, tensor):
        return tensor / factors if "input_layernorm" in name else tensor * factors if "in_proj" in name else tensor

    assert "AWQ" in build(donor=altered_donor(tmp_path, change), status=2).error


@pytest.mark.parametrize(
    ("dialect", "lost"),
    [
        ("auto-round", "2.mlp.experts.1.up_proj.scales"),
        ("auto-round", "2.mlp.experts.1."),
        ("fp8", "3.self_attn.q_proj.weight_scale_inv"),
    ],
)
def test_refuses_a_module_that_lacks_a_tensor(build, tmp_path, out, dialect, lost):
    model = tiny.make(dialect)
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(f"{LAYERS}.{lost}")}
    damaged = {"donor" if dialect == "fp8" else "base": model.write(tmp_path / "in")}
    assert lost.rpartition(".")[0] in build(status=2, **damaged).error and not out.exists()


def test_a_mixed_fused_group_must_end_in_one_scheme(build, made):
    base = made("auto-round", pattern=f"{tiny.EXPERTS}|^model.*[qv]_proj")
    assert "qkv_proj" in build("--attention", "keep", base=base, status=2).error
    assert "has a fault" in build(base=base).err


def test_carries_what_belongs_and_reports_the_rest(build, copy, out):
    base = copy("auto-round")
    kept = ["tokenizer.model", "chat_template.jinja", "additional_chat_templates/tools.jinja", "NOTICE"]
    stale = [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "model.sig",
        "original/consolidated.pth",
        "config.json.bak",
    ]
    for name in kept + stale:
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(name)
    (base / "README.md").write_bytes(b"---\r\nlicense: mit\r\n---\r\n# Caf\xe9\r\n")
    with editing(base / "config.json") as config:
        config["dtype"] = "float16"
    notes = build("--verbose", base=base).err
    assert all((out / name).read_text() == name for name in kept) and (out / "LICENSE").exists()
    assert all(not (out / name).exists() and name in notes for name in [*stale, "quantization_config.json"])
    card = (out / "README.md").read_bytes()
    assert card.startswith(b"---\nlicense: mit\r\n---\n") and b"# Caf\xe9\r\n" in card and b"fp8_dense" in card
    assert config_of(out)["dtype"] == "bfloat16"


def test_the_plan_for_a_dense_model_does_not_speak_of_experts(cli, made, out):
    result = cli("hybrid", "--bf16", made("bf16", "dense"), "-o", out, "--dry-run", status=0)
    assert "expert" not in (result.out + result.err).lower()
