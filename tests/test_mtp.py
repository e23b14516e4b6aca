import itertools
import json
import shutil
import subprocess
import sys

import chat
import faults
import oracles
import pytest
import tiny
import torch
from oracles import config_of, contents, editing

from ckpt_surgeon.storage.write.inplace import STAGE

EXPERT = "mtp.layers.0.mlp.experts.1.up_proj"
TARGETS = ["bf16", "auto-round", "gptq", "awq", "fp8", "ct", "ct-fp8", "modelopt"]


def faults_of(cli, folder):
    return [
        f["message"] for f in cli("check", folder, "--values", "--json").json["findings"] if f["severity"] != "note"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["bf16", "fp8", "auto-round"])
@pytest.mark.parametrize("target", TARGETS)
def test_grafts_in_place_and_keeps_the_dialect(cli, made, copy, target, source):
    folder = copy(target, mtp=False)
    before, method = contents(folder), config_of(folder).get("quantization_config", {}).get("quant_method")
    cli("add-mtp", "--target", folder, "--source", made(source), status=0)
    after, config, tensors = contents(folder), config_of(folder), tiny.load(folder)
    assert all(after[name] == digest for name, digest in before.items() if not name.endswith(".json"))
    assert after.keys() - before.keys() == {"model-mtp.safetensors", "provenance.json"}
    assert (
        config.get("quantization_config", {}).get("quant_method") == method
        and config["text_config"]["mtp_num_hidden_layers"] == 1
    )
    if "quantization_config.json" in after:
        assert json.loads((folder / "quantization_config.json").read_text()) == config["quantization_config"]

    wanted = tiny.make(source).values[f"{EXPERT}.weight"]
    stays = target.startswith("ct") or (source, target) in (
        ("fp8", "fp8"),
        ("auto-round", "auto-round"),
        ("auto-round", "gptq"),
    )
    if source == "bf16" or not stays:
        assert tiny.same(tensors[f"{EXPERT}.weight"], wanted.bfloat16())
    elif target.startswith("ct"):
        assert f"{EXPERT}.weight_scale" in tensors
        assert oracles.relative_error(oracles.decompressed(folder)[f"{EXPERT}.weight"], wanted) < 0.004
    else:
        assert all(
            tiny.same(tensors[name], t) for name, t in tiny.load(made(source)).items() if name.startswith("mtp.")
        )
    assert faults_of(cli, folder) == []
    cli("verify", folder, status=0)
    if target in ("bf16", "fp8", "ct"):
        oracles.loaded(folder)
    assert "Nothing to do" in cli("add-mtp", "--target", folder, "--source", made(source), status=0).out
    assert contents(folder) == after


@pytest.mark.parametrize("family", ["dense", "qwen3_next", "deepseek", "glm", "nemotron"])
@pytest.mark.parametrize("target", ["gptq", "ct"])
def test_grafts_each_familys_layout(cli, made, out, family, target):
    cli("add-mtp", "--target", made(target, family, mtp=False), "--source", made("bf16", family), "-o", out, status=0)
    (whole, config), trunk = tiny.model(family), tiny.model(family, mtp=False)[0]
    tensors = tiny.load(out)
    assert all(tiny.same(tensors[name], whole[name]) for name in whole.keys() - trunk.keys())
    assert config_of(out).get("num_nextn_predict_layers") == config.get("num_nextn_predict_layers")
    assert faults_of(cli, out) == []


def test_a_stacked_head_is_split_for_a_per_expert_target(cli, made, tmp_path, out):
    tensors, config = tiny.model()
    source = tiny.Model(tiny.stack_experts(tensors), config).write(tmp_path / "in")
    cli("add-mtp", "--target", made("fp8", mtp=False), "--fp8-source", source, "-o", out, status=0)
    assert tiny.same(tiny.load(out)[f"{EXPERT}.weight"], tensors[f"{EXPERT}.weight"])
    assert "mtp.layers.0.mlp.experts" in config_of(out)["quantization_config"]["modules_to_not_convert"]


@pytest.mark.parametrize("same_source", [False, True])
def test_registers_the_targets_own_head(cli, copy, same_source):
    folder = copy("auto-round", sidecar="unindexed")
    shards = set(folder.glob("*.safetensors"))
    cli("add-mtp", "--target", folder, *["--source", folder] * same_source, status=0)
    assert set(folder.glob("*.safetensors")) == shards and "mtp.fc.weight" in tiny.load(folder)


def test_takes_only_the_head_from_a_sidecar(cli, copy, tmp_path):
    head = {name: tensor for name, tensor in tiny.model()[0].items() if name.startswith("mtp.")}
    folder = copy("auto-round", mtp=False)
    trunk, other = tiny.load(folder), shutil.copytree(folder, tmp_path / "other")
    for place in (folder, tmp_path):
        tiny.save(
            place / "model_extra_tensors.safetensors", head | {"lm_head.weight": torch.ones(3), "junk": torch.ones(3)}
        )
    cli("add-mtp", "--target", folder, status=0)
    assert (
        "no trunk"
        in cli("add-mtp", "--target", other, "--source", tmp_path / "model_extra_tensors.safetensors", status=0).err
    )
    assert tiny.load(folder).keys() == tiny.load(other).keys() == (trunk | head).keys()


def test_restores_only_the_key_of_a_head_that_is_there(cli, copy):
    folder = copy("fp8")
    with editing(folder / "config.json") as config:
        del config["text_config"]["mtp_num_hidden_layers"]
    cli("add-mtp", "--target", folder, status=0)
    assert faults_of(cli, folder) == [] and len(list(folder.glob("*.safetensors"))) == 3


def test_never_writes_through_links(cli, made, tmp_path):
    original = shutil.copytree(made("gptq", mtp=False), tmp_path / "original")
    before = contents(original)
    (farm := tmp_path / "farm").mkdir()
    for number, path in enumerate(sorted(original.iterdir())):
        ((farm / path.name).symlink_to if number % 2 else (farm / path.name).hardlink_to)(path)
    cli("add-mtp", "--target", farm, "--source", made("bf16"), status=0)
    assert contents(original) == before and "mtp.fc.weight" in tiny.load(farm)


def test_what_needs_an_output(cli, made, copy, tmp_path, out):
    snapshot = shutil.copytree(made("fp8", mtp=False), tmp_path / "models--org--name/snapshots/abc")
    quantized_fc = copy("auto-round", sidecar="unindexed", pattern=f"{tiny.EXPERTS}|mtp.fc")
    for target, flags in (
        (snapshot, ["--source", made("bf16")]),
        (copy("fp8"), ["--source", made("bf16"), "--replace"]),
        (quantized_fc, []),
    ):
        before = contents(target)
        assert "-o OUT" in cli("add-mtp", "--target", target, *flags).error
        cli("add-mtp", "--target", target, *flags, "-o", out, "--force", status=0)
        assert contents(target) == before and tiny.load(out)["mtp.fc.weight"].dtype == torch.bfloat16
        assert faults_of(cli, out) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"family": "dense"}, "it is dense, and the model is MoE"),
        ({"family": "glm"}, "another model family"),
        ({"overrides": {"num_experts": 2}}, "has shape"),
        ({"mtp": False}, "no MTP tensors"),
        ({"seed": 1}, "unrelated"),
    ],
)
def test_refuses_a_head_that_does_not_belong(cli, made, copy, options, words):
    folder = copy("gptq", mtp=False)
    before = contents(folder)
    assert words in cli("add-mtp", "--target", folder, "--source", made("fp8", **options)).error
    assert contents(folder) == before


@pytest.mark.parametrize(
    "lost", ["mtp.norm", "mtp.layers.0.mlp.experts.3", "mtp.layers.0.self_attn.o_proj.weight_scale_inv"]
)
def test_refuses_an_incomplete_head(cli, made, tmp_path, out, lost):
    model = tiny.make("fp8")
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(lost)}
    damaged = model.write(tmp_path / "in")
    assert lost[:28] in cli("add-mtp", "--target", made("bf16", mtp=False), "--source", damaged, "-o", out).error
    assert "--replace" in cli("add-mtp", "--target", damaged, "--source", made("fp8")).error


def test_a_base_models_head_fits_its_fine_tune(cli, made, tmp_path):
    tensors, config = tiny.model(mtp=False)
    tuned = tiny.Model({name: t + (0.005 * torch.randn(t.shape)).to(t.dtype) for name, t in tensors.items()}, config)
    target = chat.equipped(tuned.write(tmp_path / "tuned"))
    assert "warning" not in cli("add-mtp", "--target", target, "--source", made("fp8"), status=0).err


@pytest.mark.slow
@pytest.mark.parametrize("fault", [faults.kill, faults.disk_full])
@pytest.mark.parametrize("single_file", [False, True])
def test_stopped_at_any_step_it_loads_as_before_or_after(cli, made, tmp_path, fault, single_file):
    original, folder = (
        tiny.make("auto-round", "dense", mtp=False).write(tmp_path / "original", shards=1),
        tmp_path / "target",
    )
    trunk = tiny.load(original).keys()
    if single_file:
        next(original.glob("*.safetensors")).rename(original / "model.safetensors")
        (original / tiny.INDEX).unlink()
    command = ["add-mtp", "--target", shutil.copytree(original, folder), "--source", made("bf16", "dense"), "--jobs", 1]
    cli(*command, status=0)
    finished, whole, final_config = contents(folder), tiny.load(folder).keys(), config_of(folder)
    for step in itertools.count():
        shutil.rmtree(folder)
        shutil.copytree(original, folder)
        if (status := faults.run_with_fault(command, step, fault)) is None:
            break
        assert status in (faults.KILLED, 2)
        has_index = (folder / tiny.INDEX).exists()
        names = (
            tiny.load(folder).keys()
            if has_index
            else {n for p in folder.glob("*.safetensors") for n in tiny.load_file(p)}
        )
        assert names in (trunk, whole)
        if names == whole:
            assert config_of(folder)["quantization_config"] == final_config["quantization_config"]
        else:
            assert "mtp_num_hidden_layers" not in config_of(folder)["text_config"]
        cli(*command, status=0)
        assert contents(folder) == finished and not (folder / STAGE).exists(), step
    assert step > 20


@pytest.mark.parametrize("target", TARGETS)
def test_a_complete_head_is_left_as_its_tool_declared_it(cli, copy, target):
    before = contents(folder := copy(target))
    assert "Nothing to do" in cli("add-mtp", "--target", folder, status=0).out and contents(folder) == before


def test_force_never_replaces_a_users_model_that_was_added_to(cli, made, copy, out):
    mine = copy("bf16", mtp=False)
    cli("hybrid", "--int4", made("gptq"), "--mtp", "none", "-o", out, status=0)
    for folder in (mine, out):
        cli("add-mtp", "--target", folder, "--source", made("fp8"), status=0)
    assert "not even --force" in cli("hybrid", "--int4", made("gptq"), "-o", mine, "--force").error
    cli("hybrid", "--int4", made("gptq"), "-o", out, "--force", status=0)


def test_a_dropped_trailing_head_stays_undeclared_in_transformers(cli, made, out):
    cli("hybrid", "--int4", made("gptq", "deepseek"), "--mtp", "none", "-o", out, status=0)
    assert tiny.transformers.AutoConfig.from_pretrained(out).num_nextn_predict_layers == 0


def test_a_graft_vouches_neither_for_damage_nor_for_the_users_files(cli, made, out):
    cli("hybrid", "--int4", made("gptq"), "--mtp", "none", "-o", out, status=0)
    shard = next(out.glob("*00002-of*"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    (out / "LICENSE").unlink()
    (out / "evals").mkdir()
    (out / "evals/scores.json").write_text("{}")
    before = cli("verify", out, "--json", status=1).json
    assert "warning: LICENSE" in cli("add-mtp", "--target", out, "--source", made("fp8"), status=0).err
    after = cli("verify", out, "--json", status=1).json
    assert all(after[key] == before[key] != [] for key in ("changed", "missing", "surplus"))
    assert "evals/scores.json" in cli("hybrid", "--int4", made("gptq"), "-o", out, "--force").error


def test_a_sidecar_that_joins_our_output_is_hashed_and_spared(cli, made, out):
    cli("hybrid", "--int4", made("gptq"), "--mtp", "none", "-o", out, status=0)
    shutil.copy(made("bf16", sidecar="unindexed") / "model_extra_tensors.safetensors", out)
    cli("add-mtp", "--target", out, status=0)
    cli("verify", out, status=0)
    assert "not even --force" in cli("hybrid", "--int4", made("gptq"), "-o", out, "--force").error


def test_our_own_log_in_the_target_is_no_changing_input(made, copy):
    folder = copy("gptq", mtp=False)
    command = [sys.executable, "-um", "ckpt_surgeon", "add-mtp", "--target", folder, "--source", made("fp8")]
    with (folder / "nohup.out").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log, check=True)
    assert "mtp.fc.weight" in tiny.load(folder)
