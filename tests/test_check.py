import json
import subprocess
import sys

import oracles
import pytest
import tiny
import torch
from oracles import config_of, contents, editing
from tiny import INDEX, LAYERS

import ckpt_surgeon as surgeon

DIALECTS = ["auto-round", "gptq", "awq", "fp8", "ct", "ct-fp8", "nvfp4", "modelopt"]
SHARD, OTHER_SHARD = "model-00002-of-00003.safetensors", "model-00001-of-00003.safetensors"
K = f"{LAYERS}.3.self_attn.k_proj"
EXPERT = f"{LAYERS}.1.mlp.experts.2.down_proj"


@pytest.fixture
def faults(cli):
    def run(folder, *flags):
        result = cli("check", folder, "--json", *flags)
        found = [finding for finding in result.json["findings"] if finding["severity"] != "note"]
        assert result.status == any(finding["severity"] == "error" for finding in found)
        assert all(finding["fix"] and finding["symptom"] for finding in found)
        return {finding["code"]: finding["message"] for finding in reversed(found)}

    return run


@pytest.fixture
def mended(cli, faults, out):
    """Repairs, and insists that nothing is left to find and that the input is as it was."""

    def run(folder, *flags):
        before = contents(folder)
        cli("repair", folder, "-o", out, *flags, status=0)
        assert faults(out, "--values") == {} and contents(folder) == before
        return tiny.load(out)

    return run


def all_same(found, wanted):
    return found.keys() == wanted.keys() and all(tiny.same(found[name], wanted[name]) for name in wanted)


def without(model, prefix):
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(prefix)}
    return model


def mixed(model, other, prefix):
    """The model with some modules as another stores them."""
    without(model, prefix).tensors |= {name: tensor for name, tensor in other.items() if name.startswith(prefix)}
    return model


def add_to_shard(path, tensors):
    tiny.save(path, {name: tensor.clone() for name, tensor in tiny.load_file(path).items()} | tensors)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_healthy_checkpoints_have_no_fault(faults, made, family):
    for dialect in ["bf16", *DIALECTS]:
        assert faults(made(dialect, family), "--values") == {}, dialect


def test_an_unknown_architecture_gets_the_general_checks(cli, tmp_path):
    import transformers

    transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99)
    ).save_pretrained(tmp_path)
    (finding,) = cli("check", tmp_path, "--values", "--json", status=0).json["findings"]
    assert finding["code"] == "checks-skipped" and "gpt2" in finding["message"]


def test_diagnosis_imports_no_torch(made):
    script = "import sys; from ckpt_surgeon.cli.main import cli\n"
    script += "for c in ('check', 'inspect', 'audit-sigma'): cli([c, sys.argv[1]], standalone_mode=False)\n"
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules", made("auto-round")], check=True)


def test_reports_all_faults_at_once_and_not_their_consequences(faults, copy, cli, out):
    folder = copy("fp8")
    (folder / SHARD).unlink()
    (folder / OTHER_SHARD).write_text("<html>Rate limited</html>")
    with editing(folder / "config.json") as config:
        del config["text_config"]["mtp_num_hidden_layers"]
    found = faults(folder, "--values")
    assert (
        found.keys() == {"file-missing", "file-unreadable", "mtp-undeclared"} and "web page" in found["file-unreadable"]
    )
    assert SHARD in cli("repair", folder, "-o", out, status=1).out and not out.exists()
    assert SHARD in cli("diff", folder, folder).error or OTHER_SHARD in cli("diff", folder, folder).error


@pytest.mark.parametrize("path", ["../{}", "/tmp/{}", "sub/../../{}", "..\\{}"])
def test_an_index_cannot_reach_outside(faults, copy, cli, out, path):
    folder = copy("gptq")
    (folder / SHARD).rename(folder.parent / SHARD)
    with editing(folder / INDEX) as index:
        index["weight_map"] = {n: path.format(f) if f == SHARD else f for n, f in index["weight_map"].items()}
    assert faults(folder).keys() == {"index-outside"}
    assert "outside" in cli("hybrid", "--int4", folder, "-o", out).error


def reindex(change):
    def damage(folder):
        with editing(folder / INDEX) as index:
            change(index, index["weight_map"])

    return damage


def with_bom(name):
    return lambda folder: (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes())


FILE_FAULTS = [
    ("index-wrong-file", reindex(lambda _, names: names.update({"lm_head.weight": SHARD}))),
    ("index-wrong-file", lambda folder: (folder / SHARD).rename(folder / "renamed.safetensors")),
    ("index-phantom", reindex(lambda _, names: names.update({"ghost.weight": SHARD}))),
    ("index-unlisted-tensor", reindex(lambda _, names: names.pop(f"{EXPERT}.scales"))),
    ("index-unlisted-file", reindex(lambda _, names: [names.pop(n) for n, f in list(names.items()) if f == SHARD])),
    ("index-metadata", reindex(lambda index, _: index.pop("metadata"))),
    ("index-missing", lambda folder: (folder / INDEX).unlink()),
    ("index-unreadable", lambda folder: (folder / INDEX).write_text('{"weight_map": {')),
    ("duplicate-tensor", lambda folder: add_to_shard(folder / SHARD, {"lm_head.weight": torch.ones(256, 128)})),
    ("stale-tensor", lambda folder: add_to_shard(folder / SHARD, {f"{K}.weight": torch.ones(128, 128)})),
    ("stale-tensor", lambda folder: add_to_shard(folder / SHARD, {"lm_head.weight_scale": torch.ones(256, 1)})),
    ("stray-weights", lambda folder: tiny.save(folder / "model.safetensors", tiny.make().tensors)),
    ("stray-weights", lambda folder: tiny.save(folder / "model-00001-of-00002.safetensors", tiny.make("fp8").tensors)),
    *(("config-encoding", with_bom(name)) for name in ("config.json", INDEX, "tokenizer_config.json")),
    (
        "config-copies-disagree",
        lambda folder: (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}'),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "damage"), FILE_FAULTS)
def test_faults_of_files_are_found_and_mended(faults, mended, made, copy, code, damage):
    damage(folder := copy("auto-round"))
    assert code in faults(folder)
    assert all_same(mended(folder), tiny.load(made("auto-round")))


def test_two_indexed_forms_of_a_module_are_settled_by_the_config(faults, mended, made, tmp_path):
    model = tiny.make("auto-round")
    model.tensors[f"{K}.weight"] = torch.ones(128, 128)
    assert K in faults(folder := model.write(tmp_path / "in"))["stale-tensor"]
    assert all_same(mended(folder), tiny.load(made("auto-round")))


def test_differing_duplicates_without_an_index_are_not_guessed_at(cli, copy, out):
    add_to_shard((folder := copy("bf16")) / SHARD, {"lm_head.weight": torch.ones(256, 128)})
    assert "stored twice" in cli("quantize", folder, "--select", "attention", "--scheme", "int4", "-o", out).error
    (folder / INDEX).unlink()
    cli("repair", folder, "-o", out, status=1)
    assert not out.exists()


def test_a_build_names_the_damage_and_leaves_out_stale_tensors(cli, copy, out):
    add_to_shard((folder := copy("auto-round")) / SHARD, {f"{K}.weight": torch.ones(128, 128)})
    report = cli("audit-sigma", folder, "--fix", "--layers", 0, "-o", out, "--json", status=0)
    assert (
        f"{K}.weight" in report.err and f"{K}.weight" not in tiny.load(out) and report.json["inputs"][0]["dropped"] == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("prefix", ["mtp.", f"{LAYERS}.3.self_attn.o_proj", f"{LAYERS}.2.mlp.experts"])
def test_16_bit_modules_that_are_not_excluded(faults, mended, tmp_path, dialect, prefix):
    model = mixed(tiny.make(dialect), tiny.model()[0], prefix)
    found = faults(folder := model.write(tmp_path / "in"))
    assert found.keys() == {"scheme-mismatch"} and prefix in found["scheme-mismatch"]
    assert all_same(mended(folder), model.tensors)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_quantized_modules_that_are_excluded(faults, mended, tmp_path, dialect):
    model = tiny.make(dialect)
    model.config = tiny.make(dialect, pattern=tiny.EXPERTS).config
    assert "declares 16-bit" in faults(folder := model.write(tmp_path / "in"))["scheme-mismatch"]
    assert all_same(mended(folder), model.tensors)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["auto-round", "gptq", "awq", "ct"])
@pytest.mark.parametrize("stored", [{"group": 64}, {"bits": 8}])
def test_a_wrong_group_size_or_bit_width(faults, mended, tmp_path, out, dialect, stored):
    model = tiny.make(dialect, **stored)
    true_config, model.config = model.config, tiny.make(dialect).config
    assert faults(folder := model.write(tmp_path / "in")).keys() == {"scheme-mismatch"}
    assert all_same(mended(folder), model.tensors)
    assert dialect == "ct" or config_of(out) == true_config


@pytest.mark.parametrize("dialect", ["auto-round", "fp8", "ct"])
def test_a_lost_quantization_config(faults, mended, copy, made, dialect):
    with editing((folder := copy(dialect)) / "config.json") as config:
        del config["quantization_config"]
    assert "no quantization" in faults(folder)["scheme-mismatch"]
    assert all_same(mended(folder), tiny.load(made(dialect)))


def test_a_hybrid_for_a_patched_engine_becomes_a_stock_one(faults, mended, made, tmp_path, out):
    model = tiny.make("auto-round")
    for layer in range(4):
        mixed(model, tiny.make("fp8").tensors, f"{LAYERS}.{layer}.mlp.shared_expert.")
    assert "FP8 block" in faults(folder := model.write(tmp_path / "in"))["scheme-mismatch"]
    mended(folder)
    assert oracles.kl(oracles.loaded(made("bf16")), oracles.loaded(out)) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("odd", "peer"), [(K, f"{LAYERS}.3.self_attn.q_proj"), (EXPERT, f"{LAYERS}.1.mlp.experts.0.up_proj")]
)
def test_mixed_fused_groups_are_decoded(faults, mended, tmp_path, dialect, odd, peer):
    model = mixed(tiny.make(dialect), tiny.model()[0], odd)
    assert odd in faults(folder := model.write(tmp_path / "in"))["fused-mixed"]
    assert oracles.relative_error(mended(folder)[f"{peer}.weight"], model.values[f"{peer}.weight"]) < 0.003


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "module."),
        ("", "_orig_mod."),
        ("", "base_model.model."),
        ("model.l", "model.model.l"),
        ("model.visual", "model.language_model.visual"),
        ("mtp.", "model.mtp."),
    ],
)
def test_surplus_prefixes(faults, mended, made, tmp_path, old, new):
    model = tiny.make("auto-round")
    model.tensors = {(new + name[len(old) :] if name.startswith(old) else name): t for name, t in model.tensors.items()}
    assert new in faults(folder := model.write(tmp_path / "in"))["surplus-prefix"]
    assert all_same(mended(folder), tiny.load(made("auto-round")))


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_missing_or_misshapen_part_is_named(faults, tmp_path, dialect):
    parts = [name for name in tiny.make(dialect).tensors if name.startswith(f"{EXPERT}.") and "g_idx" not in name]
    for number, name in enumerate(parts):
        model = tiny.make(dialect)
        tensor = model.tensors.pop(name)
        assert EXPERT in faults(model.write(tmp_path / f"missing{number}"))["tensor-missing"], name
        if tensor.ndim == 2:
            model.tensors[name] = torch.cat([tensor] * 3)
            assert EXPERT in " ".join(faults(model.write(tmp_path / f"shape{number}")).values()), name
    assert len(parts) >= 2


@pytest.mark.parametrize(
    "lost",
    [
        f"{LAYERS}.1",
        f"{LAYERS}.3",
        f"{LAYERS}.2.mlp.experts.3",
        f"{LAYERS}.0.linear_attn.A_log",
        "lm_head",
        "model.language_model.norm",
        "mtp.fc",
        "model.visual.blocks.1",
    ],
)
def test_missing_modules_are_never_mended(faults, cli, tmp_path, out, lost):
    folder = without(tiny.make("gptq"), lost).write(tmp_path / "in")
    ((code, message),) = faults(folder).items()
    assert code == ("mtp-incomplete" if "mtp" in lost else "module-missing") and message.startswith(lost)
    cli("repair", folder, "-o", out, status=1)
    assert not out.exists()


def test_a_fault_in_every_expert_is_one_finding(cli, tmp_path):
    model = tiny.make("fp8")
    model.tensors = {name: t for name, t in model.tensors.items() if not (".experts." in name and "scale" in name)}
    (finding,) = cli("check", model.write(tmp_path / "in"), "--json", status=1).json["findings"]
    assert finding["count"] == 5 * 4 * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"vocab_size": 250},
        {"hidden_size": 256},
        {"num_experts": 8},
        {"num_experts": 2},
        {"moe_intermediate_size": 64},
        {"num_key_value_heads": 1},
        {"linear_num_key_heads": 4},
        {"num_hidden_layers": 6},
        {"num_hidden_layers": 3},
        {"vocab_size": 300, "head_dim": 128},
        {"layer_types": ["full_attention"] * 4},
    ],
)
def test_config_dimensions_that_the_tensors_contradict(faults, mended, made, copy, out, changes):
    with editing((folder := copy("ct")) / "config.json") as config:
        config["text_config"] |= changes
    assert faults(folder).keys() == {"config-dimension"}
    mended(folder)
    assert config_of(out) == config_of(made("ct"))


def test_mtp_key_against_the_tensors(faults, mended, copy, made, tmp_path, out):
    with editing((folder := copy("bf16", "glm")) / "config.json") as config:
        config["num_nextn_predict_layers"] = 0
    assert faults(folder).keys() == {"mtp-undeclared"}
    mended(folder)
    assert config_of(out) == config_of(made("bf16", "glm"))
    assert faults(without(tiny.make(), "mtp.").write(tmp_path / "headless")).keys() == {"mtp-absent"}


def with_values(dialect, name, change, **options):
    model = tiny.make(dialect, **options)
    model.tensors[name] = model.tensors[name].contiguous().clone()
    change(model.tensors[name].view(-1))
    return model


@pytest.mark.parametrize(
    ("dialect", "name", "value"),
    [
        ("bf16", "lm_head.weight", "-inf"),
        ("bf16", f"{LAYERS}.0.linear_attn.A_log", "nan"),
        ("fp8", f"{K}.weight", "nan"),
        ("fp8", f"{K}.weight", "-nan"),
        ("gptq", f"{K}.scales", "inf"),
        ("nvfp4", f"{K}.weight_global_scale", "inf"),
        ("nvfp4", f"{K}.weight_scale", "nan"),
        ("gptq", f"{K}.scales", "-0"),
        ("ct", f"{K}.weight_scale", "0"),
        ("fp8", f"{K}.weight_scale_inv", "0"),
        ("modelopt", f"{K}.input_scale", "0"),
    ],
)
def test_bad_numbers(faults, cli, tmp_path, out, dialect, name, value):
    folder = with_values(dialect, name, lambda values: values[-1:].fill_(float(value))).write(tmp_path / "in")
    assert faults(folder) == {} and name in faults(folder, "--values")["not-finite" if float(value) else "zero-scale"]
    cli("repair", folder, "--values", "-o", out, status=1)


def test_zeros_that_were_never_written_and_zeros_that_are_padding(faults, tmp_path):
    hole = with_values("gptq", f"{K}.qweight", lambda values: values[300:1400].zero_())
    assert f"{K}.qweight" in faults(hole.write(tmp_path / "hole"), "--values")["zero-stretch"]
    padded = with_values(
        "bf16", "lm_head.weight", lambda values: values[-20 * 128 :].zero_(), overrides={"vocab_size": 1024}
    )
    assert faults(padded.write(tmp_path / "padded"), "--values") == {}
    dead = with_values("ct-fp8", f"{K}.weight", lambda values: values[:128].fill_(0), block=(1, 0))
    dead.tensors[f"{K}.weight_scale"][0] = 0
    assert faults(dead.write(tmp_path / "dead"), "--values") == {}


@pytest.mark.parametrize(
    ("stored", "declared"),
    [
        (("gptq_v2", True), ("gptq", True)),
        (("gptq", True), ("gptq_v2", True)),
        (("gptq_v2", False), ("gptq", False)),
        (("gptq", False), ("gptq_v2", False)),
        (("gptq", False), ("gptq", True)),
    ],
)
def test_zero_points_against_the_declared_convention(faults, mended, cli, tmp_path, out, stored, declared):
    model = tiny.make(stored[0], "llama", symmetric=stored[1])
    model.config = tiny.make(declared[0], "llama", symmetric=declared[1]).config
    assert faults(folder := model.write(tmp_path / "in"), "--values").keys() == {"zero-point"}
    wanted = tiny.make(declared[0], "llama", symmetric=stored[1])
    assert all_same(mended(folder, "--values"), wanted.tensors) and config_of(out) == wanted.config


def test_hashes_against_the_manifest(faults, cli, made, out):
    cli("hybrid", "--int4", made("gptq"), "-o", out, status=0)
    shard = next(out.glob("*00002-of*"))
    data = bytearray(shard.read_bytes())
    data[-5000] ^= 1
    shard.write_bytes(data)
    assert shard.name in faults(out, "--values")["hash-mismatch"]


def test_tensor_parallelism(faults, made):
    assert faults(made("bf16"), "--tp", 2) == faults(made("gptq", group=32), "--tp", 2) == {}
    assert "num_" in faults(made("bf16"), "--tp", 3)["tensor-parallel"]
    assert all("multiples of 128" in faults(made(dialect), "--tp", 2)["tensor-parallel"] for dialect in ("fp8", "gptq"))


def test_nothing_to_mend(cli, made, out):
    assert "Nothing to do" in cli("repair", made("fp8"), "-o", out, status=0).out and not out.exists()


def test_a_duplicate_that_the_index_does_not_settle_is_not_guessed_at(cli, copy, out):
    add_to_shard((folder := copy("bf16")) / SHARD, {"lm_head.weight": torch.ones(256, 128)})
    reindex(lambda _, names: names.pop("lm_head.weight"))(folder)
    cli("repair", folder, "-o", out, status=1)


def renamed_copy(name, old, new):
    tensors = tiny.make("auto-round").tensors
    return lambda folder: tiny.save(
        folder / name, {new + n[len(old) :]: t for n, t in tensors.items() if n.startswith(old)}
    )


@pytest.mark.parametrize(
    ("code", "damage"),
    [
        ("stray-weights", renamed_copy("text.safetensors", "model.language_model.", "model.")),
        ("stray-weights", renamed_copy("model.safetensors", "", "module.")),
        ("stray-weights", lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs")),
        (
            "stale-tensor",
            lambda folder: add_to_shard(folder / SHARD, {f"{LAYERS}.9.input_layernorm.weight": torch.ones(128)}),
        ),
        ("index-wrong-file", reindex(lambda _, names: names.update({n: f"/elsewhere/{f}" for n, f in names.items()}))),
        (
            "index-wrong-file",
            reindex(lambda index, _: index.update(weight_map=dict.fromkeys(tiny.make().tensors, "a.safetensors"))),
        ),
    ],
)
def test_leftovers_of_other_exports(faults, mended, made, copy, code, damage):
    damage(folder := copy("auto-round"))
    assert code in faults(folder)
    assert all_same(mended(folder), tiny.load(made("auto-round")))


@pytest.mark.parametrize("beside", [True, False])
def test_a_16_bit_stack_among_int4_experts(faults, mended, tmp_path, beside):
    model, parent = tiny.make("auto-round"), f"{LAYERS}.2.mlp.experts"
    wanted = dict(model.tensors if beside else mixed(tiny.make("auto-round"), tiny.model()[0], parent).tensors)
    model.tensors = mixed(tiny.make("auto-round"), tiny.make().tensors, parent).tensors | (
        model.tensors if beside else {}
    )
    assert parent in faults(folder := model.write(tmp_path / "in"))["stale-tensor" if beside else "scheme-mismatch"]
    assert all_same(mended(folder), wanted)


@pytest.mark.parametrize(
    ("family", "old", "new"), [("llama", "model.", "model.language_model."), ("moe", f"{LAYERS}.1.", "model.layers.1.")]
)
def test_a_prefix_of_another_architecture(faults, mended, made, tmp_path, family, old, new):
    model = tiny.make("bf16", family)
    model.tensors = {name.replace(old, new, 1): tensor for name, tensor in model.tensors.items()}
    assert faults(folder := model.write(tmp_path / "in")).keys() == {"surplus-prefix"}
    assert all_same(mended(folder), tiny.load(made("bf16", family)))


def first_weights(quantization):
    return quantization["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("dialect", "code", "change"),
    [
        *((dialect, "config-method", lambda q: q.pop("quant_method")) for dialect in DIALECTS[:5]),
        ("ct", "config-method", lambda q: q.update(quant_method="compressed_tensors")),
        ("ct", "config-status", lambda q: q.update(quantization_status="frozen")),
        ("ct-fp8", "scheme-mismatch", lambda q: first_weights(q).update(num_bits=4)),
        ("nvfp4", "scheme-mismatch", lambda q: first_weights(q).update(group_size=32)),
        ("modelopt", "scheme-mismatch", lambda q: q.update(quant_algo="FP8")),
    ],
)
def test_a_broken_quantization_config(faults, mended, made, copy, dialect, code, change):
    with editing((folder := copy(dialect)) / "config.json") as config:
        change(config["quantization_config"])
    assert code in faults(folder)
    assert all_same(mended(folder), tiny.load(made(dialect)))


def test_what_loaders_of_our_own_layout_need(faults, mended, cli, made, tmp_path):
    cli("hybrid", "--int4", made("gptq"), "-o", tmp_path / "built", status=0)
    tensors, config = tiny.load(tmp_path / "built"), config_of(tmp_path / "built")
    config["quantization_config"]["ignore"] = []
    halves = {name: t.half() for name, t in tensors.items() if name == f"{EXPERT}.weight_scale"}
    assert faults(folder := tiny.Model(tensors | halves, config).write(tmp_path / "in")).keys() == {
        "scale-dtype",
        "scheme-undeclared",
    }
    assert all_same(mended(folder), tensors)


@pytest.mark.parametrize(
    ("dialect", "part", "word"), [("awq", "qzeros", 0), ("gptq", "qzeros", 0x77777777), ("ct", "weight_zero_point", 0)]
)
def test_lost_asymmetric_zero_points(faults, cli, tmp_path, out, dialect, part, word):
    folder = with_values(dialect, f"{K}.{part}", lambda words: words.fill_(word), symmetric=False).write(
        tmp_path / "in"
    )
    assert K in faults(folder, "--values")["zero-point"]
    cli("repair", folder, "--values", "-o", out, status=1)


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("deepseek", "model.layers.1.mlp.gate.e_score"),
        ("nemotron", "backbone.layers.0.mixer.dt_bias"),
        ("nemotron", "backbone.layers.0.mixer.conv1d.bias"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias"),
        ("moe", "model.visual.merger"),
        ("gemma4", "model.layers.0.self_attn.v_proj"),
        ("glm", ("model.layers.2.e", "model.layers.2.hnorm", "model.layers.2.shared_head")),
    ],
)
def test_missing_parts_of_each_family(cli, tmp_path, out, family, lost):
    folder = without(tiny.make("bf16", family), lost).write(tmp_path / "in")
    assert (lost if isinstance(lost, str) else lost[0]).removesuffix(".bias") in cli("check", folder, status=1).out
    cli("repair", folder, "-o", out, status=1)


@pytest.mark.parametrize("changes", [{"hidden_size": "128"}, {"num_hidden_layers": 3}, {"vocab_size": 256.0}])
def test_sizes_of_the_wrong_type_and_a_trailing_head_counted_as_trunk(faults, mended, made, copy, out, changes):
    with editing((folder := copy("bf16", "glm")) / "config.json") as config:
        config |= changes
    assert faults(folder).keys() == {"config-dimension"}
    mended(folder)
    assert (out / "config.json").read_text().split() == json.dumps(config_of(made("bf16", "glm")), indent=2).split()


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 99_999}, {"num_experts": 999_999}])
def test_unbelievable_dimensions_are_refused_at_once(faults, copy, changes):
    with editing((folder := copy("bf16", "qwen3_moe")) / "config.json") as config:
        config |= changes
    assert "past the limit" in faults(folder)["config-unreadable"]


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["auto-round", "gptq", "awq", "ct"])
@pytest.mark.parametrize("declared", [64, 256, -1])
def test_a_wrong_group_size_where_some_rows_are_one_group(faults, mended, tmp_path, out, dialect, declared):
    wide = {"overrides": {"moe_intermediate_size": 512}}
    model = tiny.make(dialect, **wide)
    true_config = model.config
    model.config = json.loads(json.dumps(true_config).replace('"group_size": 128', f'"group_size": {declared}'))
    assert faults(folder := model.write(tmp_path / "in")).keys() == {"scheme-mismatch"}
    assert all_same(mended(folder), model.tensors)
    assert dialect == "ct" or config_of(out) == true_config


@pytest.mark.parametrize(
    ("dialect", "wrong"),
    [
        ("ct", "float-quantized"),
        ("ct", "int-quantized"),
        ("ct-fp8", "pack-quantized"),
        ("nvfp4", "float-quantized"),
    ],
)
def test_a_group_with_the_wrong_format(faults, mended, made, copy, out, dialect, wrong):
    with editing((folder := copy(dialect)) / "config.json") as config:
        config["quantization_config"]["config_groups"]["group_0"]["format"] = wrong
    assert wrong in faults(folder)["scheme-mismatch"]
    mended(folder)
    assert all_same(oracles.decompressed(out), oracles.decompressed(made(dialect)))


def test_modelopt_fp8_that_is_declared_nvfp4(faults, mended, tmp_path, out):
    model = tiny.make("ct-fp8", "llama", block=(0, 0))
    scales = [name for name in model.tensors if name.endswith("weight_scale")]
    model.tensors |= {name.replace("weight_scale", "input_scale"): torch.ones(1) for name in scales}
    model.config = tiny.make("modelopt", "llama").config
    assert faults(folder := model.write(tmp_path / "in")).keys() == {"scheme-mismatch"}
    assert all_same(mended(folder), model.tensors) and config_of(out)["quantization_config"]["quant_algo"] == "FP8"


def test_packed_stacks_keep_their_group_when_the_config_is_amended(cli, made, tmp_path):
    model, parent = tiny.make("ct", mtp=False), f"{LAYERS}.1.mlp.experts"
    for stack, leaves in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
        for part in ("weight_packed", "weight_scale", "weight_shape"):
            experts = [
                torch.cat([model.tensors.pop(f"{parent}.{n}.{leaf}.{part}") for leaf in leaves]) for n in range(4)
            ]
            model.tensors[f"{parent}.{stack}.{part}"] = torch.stack(experts)
    cli("add-mtp", "--target", folder := model.write(tmp_path / "in"), "--source", made("fp8"), status=0)
    quantization = oracles.QuantizationConfig.model_validate(config_of(folder)["quantization_config"])
    assert oracles.group_for(quantization, f"{parent}.0.down_proj").weights.num_bits == 4


@pytest.mark.parametrize("sidecar", ["indexed", "unindexed"])
def test_a_model_safetensors_that_hides_the_trunk(faults, mended, made, copy, out, sidecar):
    folder = copy("bf16", "dense", sidecar)
    (folder / "model_extra_tensors.safetensors").rename(folder / "model.safetensors")
    (folder / INDEX).write_text((folder / INDEX).read_text().replace("model_extra_tensors", "model"))
    assert "no other file" in faults(folder)["stray-weights"]
    assert all_same(mended(folder), tiny.load(made("bf16", "dense")))
    oracles.loaded(out)


def test_two_sets_of_weights_without_an_index_are_not_guessed_at(cli, copy, out):
    tiny.save((folder := copy("auto-round")) / "model.safetensors", tiny.make().tensors)
    (folder / INDEX).unlink()
    assert "Move the files" in cli("repair", folder, "-o", out, status=1).out and not out.exists()


def test_repair_does_not_prescribe_itself(cli, copy, out):
    with editing((folder := copy("bf16")) / "config.json") as config:
        config["text_config"]["num_experts_per_tok"] = 9
    (finding,) = cli("repair", folder, "-o", out, "--json", status=1).json["findings"]
    assert "repair" not in finding["fix"]


@pytest.mark.parametrize("layer", [1, 3])
@pytest.mark.parametrize("misshapen", [False, True])
def test_take_is_a_true_fix(made, tmp_path, out, layer, misshapen):
    model = tiny.make("fp8")
    if misshapen:
        model.tensors[f"{LAYERS}.{layer}.input_layernorm.weight"] = torch.ones(64)
    else:
        without(model, f"{LAYERS}.{layer}.")
    damaged = surgeon.open(model.write(tmp_path / "in"))
    surgeon.save(surgeon.take(damaged, surgeon.open(made("fp8")), f"{LAYERS}.{layer}.*"), out)
    assert all_same(tiny.load(out), tiny.load(made("fp8")))


@pytest.mark.parametrize(
    ("family", "code", "change"),
    [
        ("dense", "config-unreadable", lambda m: m.config.pop("model_type")),
        ("dense", "config-unreadable", lambda m: m.config.update(model_type="qwen3_5_moe")),
        ("moe", "config-unreadable", lambda m: m.config.update(model_type="qwen3_5")),
        ("dense", "tensor-missing", lambda m: m.config["text_config"].update(attention_bias=True)),
        ("llama", "tensor-missing", lambda m: m.config.update(mlp_bias=True)),
        ("dense", "tensor-shape", lambda m: m.tensors.update({"model.visual.merger.linear_fc2.bias": torch.ones(3)})),
    ],
)
def test_model_types_and_biases(faults, tmp_path, family, code, change):
    change(model := tiny.make("bf16", family))
    assert faults(model.write(tmp_path / "in")).keys() == {code}


@pytest.mark.parametrize("dialect", ["bf16", "fp8"])
def test_a_text_only_trunk_under_a_multimodal_config(faults, mended, made, tmp_path, dialect):
    model = tiny.make(dialect)
    model.tensors = {name.replace("language_model.", ""): tensor for name, tensor in model.tensors.items()}
    assert "text-only-names" in faults(folder := model.write(tmp_path / "in"))
    assert all_same(mended(folder), tiny.load(made(dialect)))


def test_one_file_of_several_is_not_held_against_the_whole_config(faults, made):
    assert faults(made("gptq") / SHARD) == {}
