"""Calibrated checkpoints, as compressed-tensors decodes them and plain transformers runs them."""

import json
import random
import shutil
import tempfile
from functools import partial
from hashlib import sha256
from types import SimpleNamespace

import numpy as np
import oracles
import pytest
import scoring
import tiny
import torch
from flags import with_defaults
from oracles import config_of, contents
from tiny import LAYERS

import ckpt_surgeon as cs
from ckpt_surgeon.calibration import run
from ckpt_surgeon.calibration.scratch import Scratch
from ckpt_surgeon.runtime import memory, stream
from ckpt_surgeon.storage.write import destination
from ckpt_surgeon.storage.write.staging import Staging

# Few distinct words, so that the inputs have directions that matter and others that do not.
IDS = random.Random(0).choices(range(2, 14), k=448)
SEEN, UNSEEN = IDS[:384], torch.tensor([IDS[384:]])


def words(ids):
    return " ".join(scoring.WORDS[token - 2] for token in ids)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folders = {}

    def make(family="llama", dialect="bf16", **options):
        key = json.dumps([family, dialect, options])
        if key not in folders:
            folder = tmp_path_factory.mktemp("made") / family
            folders[key] = scoring.write_tiny(folder, tiny.make(dialect, family, **options))
        return folders[key]

    return make


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(words(SEEN))
    return tmp_path / "text.txt"


@pytest.fixture
def calibrate(cli, model, text, out):
    def go(*flags, family="llama", select="attention,mlp", scheme="int4", source=None, output=out, status=0):
        common = ["--select", select, "--scheme", scheme, "--device", "cpu"]
        common += ["--group-size", 32] if scheme.startswith("int") else []
        source = source or model(family)
        common += ["--calibration", text, "-o", output]
        return cli("quantize", source, *with_defaults(flags, *common), "--json", status=status)

    return go


def twin_of(folder):
    """In float32, with the weights as compressed-tensors decodes them."""
    config = config_of(folder)
    values = oracles.decompressed(folder) if "quantization_config" in config else tiny.load(folder)
    values = {name: tensor for name, tensor in values.items() if not name.endswith("input_global_scale")}
    return scoring.twin(tiny.Model(values, config))


def running(folder, tmp_path):
    return scoring.load(twin_of(folder).write(tmp_path / f"twin-of-{folder.name}"))


def inputs_of(layer, network):
    kept = []
    with layer.register_forward_pre_hook(lambda _, arguments: kept.append(arguments)), torch.no_grad():
        network(input_ids=torch.tensor([SEEN]))
    return kept[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("llama", scheme) for scheme in ("int4", "int8", "nvfp4")),
        *((family, "int4") for family in ("moe", "qwen2", "deepseek", "nemotron", "gemma4")),
        ("qwen3_moe", "nvfp4"),
    ],
)
def test_it_beats_rounding_without_data_on_unseen_text(calibrate, model, out, tmp_path, cli, family, scheme):
    source = model(family, mtp=False)
    result = calibrate(source=source, select="*", scheme=scheme)
    assert "without data, since" not in result.err
    cs.save(cs.quantize(cs.open(source), "*", scheme, group_size=128 if scheme == "nvfp4" else 32), tmp_path / "plain")
    assert oracles.decompressed(out).keys() >= oracles.decompressed(tmp_path / "plain").keys()
    assert not [name for name in tiny.load(out) if "g_idx" in name]
    original, calibrated, plain = (running(folder, tmp_path) for folder in (source, out, tmp_path / "plain"))
    assert oracles.kl(original, calibrated, UNSEEN) < 0.6 * oracles.kl(original, plain, UNSEEN)
    cli("check", out, "--values", status=0)
    cli("verify", out, status=0)


@pytest.mark.parametrize(
    ("family", "wanted"),
    [("llama", "model.layers.1.mlp.down_proj"), ("gemma4", None), ("moe", None), ("deepseek", None)],
)
def test_only_a_matrix_that_is_added_as_it_is_counts_as_the_last(calibrate, monkeypatch, family, wanted):
    """Gemma has a norm after its MLP, and an MoE adds the shared experts to the routed ones."""
    found, find = [], run.find_last_matrix
    monkeypatch.setattr(run, "find_last_matrix", lambda *arguments: found.append(find(*arguments)) or found[-1])
    calibrate(family=family, select="layers.1")
    assert [layer and layer.module.name for layer in found] == [wanted]


def test_the_last_matrix_makes_up_for_the_error_before_it(model, text, out, tmp_path):
    coarse = cs.quantize(cs.open(model()), "attention", "int4", calibration=text)
    cs.save(coarse, tmp_path / "without")
    cs.save(cs.quantize(coarse, "down_proj", "int8", calibration=text), out)
    original, ours, without = (running(folder, tmp_path) for folder in (model(), out, tmp_path / "without"))
    # More is quantized, and yet the result is closer.
    seen = torch.tensor([SEEN])
    assert oracles.kl(original, ours, seen) < 0.9 * oracles.kl(original, without, seen)


def test_the_reported_error_is_that_of_the_outputs(calibrate, model, out, tmp_path):
    report = calibrate(select="lm-head").json["calibration"]
    original = running(model(), tmp_path)
    (inputs,), exact = inputs_of(original.lm_head, original), original.lm_head.weight.data
    error = oracles.relative_error(inputs @ oracles.decompressed(out)["lm_head.weight"].T, inputs @ exact.T)
    assert report["output_error"] == {"lm-head": pytest.approx(error, rel=0.2)}


def test_nvfp4_gets_scales_for_its_inputs(calibrate, model, out, tmp_path):
    calibrate(family="qwen3_moe", select="attention,routed-experts", scheme="nvfp4")
    original, tensors = running(model("qwen3_moe"), tmp_path), tiny.load(out)
    layer = original.model.layers[0]
    for name, watched in (("self_attn.k_proj", layer.self_attn.k_proj), ("mlp.experts.2.up_proj", layer.mlp.experts)):
        wanted = 448 * 6 / inputs_of(watched, original)[0].abs().max()
        assert tensors[f"model.layers.0.{name}.input_global_scale"].item() == pytest.approx(wanted.item(), rel=0.02)
    for part in ("input_global_scale", "weight_global_scale"):
        for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.experts.1.gate", "mlp.experts.1.up"]):
            assert len({tensors[f"model.layers.1.{name}_proj.{part}"].item() for name in group}) == 1
    for group in config_of(out)["quantization_config"]["config_groups"].values():
        assert group["input_activations"]["num_bits"] == 4

    calibrate("--weights-only", "--force", scheme="nvfp4")
    assert not [name for name in tiny.load(out) if "input_global_scale" in name]


def test_experts_that_see_few_tokens_or_none_are_counted(calibrate, model, out, text, tmp_path):
    source = model("qwen3_moe", overrides={"num_experts": 24, "num_local_experts": 24, "num_hidden_layers": 1})
    ids = [3] * 44 + [2] * 340
    text.write_text(words(ids))
    report = calibrate(source=source, select="routed-experts").json["calibration"]
    with torch.no_grad():
        (logits,) = running(source, tmp_path)(torch.tensor([ids]), output_router_logits=True).router_logits
    counts = torch.bincount(logits.topk(2).indices.flatten(), minlength=24)
    none, few = int((counts == 0).sum()), int(((counts > 0) & (counts < 2 * tiny.H)).sum())
    assert none > 12 and few > 0
    assert (report["experts"], report["experts_without_tokens"], report["experts_with_few_tokens"]) == (24, none, few)
    before, after = tiny.load(source), oracles.decompressed(out)
    assert max(oracles.relative_error(after[name], before[name]) for name in before if ".experts." in name) < 0.15


def test_padding_is_left_out(calibrate, model, text, out, tmp_path):
    """Padding is token 0, which the text does not have. Its embedding must not matter."""
    text.write_text("\n".join(json.dumps({"text": words(SEEN[: 100 - cut])}) for cut in range(3)))
    calibrate()
    changed = tiny.make("bf16", "llama")
    changed.tensors["model.embed_tokens.weight"] = changed.tensors["model.embed_tokens.weight"].clone()
    changed.tensors["model.embed_tokens.weight"][0] = torch.arange(tiny.H)
    calibrate(source=scoring.write_tiny(tmp_path / "changed", changed), output=tmp_path / "other")
    ours, theirs = tiny.load(out), tiny.load(tmp_path / "other")
    assert [name for name in ours if not tiny.same(ours[name], theirs[name])] == ["model.embed_tokens.weight"]


@pytest.mark.parametrize("family", ["moe", "deepseek"])
def test_the_mtp_head_is_calibrated(calibrate, model, out, tmp_path, family):
    result = calibrate(family=family, select="mtp")
    assert "without data, since" not in result.err
    # Rounding without data gives about 0.09 whatever the inputs are.
    assert (
        result.json["calibration"]["output_error"] and max(result.json["calibration"]["output_error"].values()) < 0.07
    )
    before, after = tiny.load(model(family)), oracles.decompressed(out)
    errors = [oracles.relative_error(after[name], before[name]) for name in before if before[name].any()]
    assert 0.05 < max(errors) < 0.25


def test_a_head_that_cannot_be_run_is_rounded_without_data(calibrate, model, out, tmp_path):
    result = calibrate(family="nemotron", select="mtp,attention")
    assert "Rounded without data" in result.err and "mtp.layers" in result.err
    cs.save(cs.quantize(cs.open(model("nemotron")), "mtp", "int4", group_size=32), tmp_path / "plain")
    ours, plain = tiny.load(out), tiny.load(tmp_path / "plain")
    assert all(tiny.same(ours[name], plain[name]) for name in plain if name.startswith("mtp."))


def test_a_hybrid_from_16_bits_alone(cli, model, text, out):
    source = model("moe")
    report = cli(
        "hybrid", "--bf16", source, "--calibration", text, "--lm-head", "int4", "-o", out, "--json", status=0
    ).json
    assert report["calibration"]["output_error"].keys() == {"routed-experts", "lm-head"}
    before, after = tiny.load(source), tiny.load(out)
    assert f"{LAYERS}.0.mlp.experts.0.up_proj.weight_packed" in after
    assert after[f"{LAYERS}.3.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
    assert all(tiny.same(before[name], after[name]) for name in before if name.startswith("mtp."))
    cli("check", out, "--values", status=0)


def test_hybrid_says_what_its_flags_take(cli, model, text, out):
    int4 = model("moe", "auto-round")
    assert "either --int4" in cli("hybrid", "--int4", int4, "--bf16", int4, "-o", out).error
    assert "no 16-bit model" in cli("hybrid", "--bf16", int4, "-o", out).error
    assert "no INT4 experts" in cli("hybrid", "--int4", model("moe", "fp8"), "--calibration", text, "-o", out).error
    assert "Nothing is left" in cli("hybrid", "--int4", int4, "--calibration", text, "-o", out).error
    assert "without data" in cli("hybrid", "--bf16", model("moe"), "-o", out, status=0).err


def test_a_16_bit_model_takes_only_the_mtp_head_from_a_donor(model):
    tuned = cs.open(model("moe", mtp=False))
    result = cs.hybrid(tuned, cs.open(model("moe", "fp8")), quantize_experts=True)
    alone = cs.hybrid(tuned, quantize_experts=True)
    assert result.select("mtp")
    for module in alone.select("attention,linear-attention,shared-experts"):
        assert result.modules[module.name].tensors == module.tensors


def test_groups_that_the_target_needs_smaller_are_calibrated_as_such(cli, model, text, out):
    source = model("qwen3_moe")
    cli("hybrid", "--bf16", source, "--calibration", text, "--tp", 2, "-o", out, status=0)
    scales = tiny.load(out)["model.layers.0.mlp.experts.0.down_proj.weight_scale"]
    assert scales.shape[1] == 4 and (scales[:, 0] != scales[:, 1]).float().mean() > 0.9
    cli("check", out, "--tp", 2, status=0)


def test_a_waiting_head_that_must_be_16_bit_is_not_rounded(model, text, out):
    waiting = cs.quantize(cs.open(model("moe")), "mtp", "int4", calibration=text)
    cs.save(cs.graft_mtp(cs.open(model("moe", mtp=False)), waiting), out)
    before, after = tiny.load(model("moe")), tiny.load(out)
    assert all(tiny.same(before[name], after[name]) for name in before)


def test_resuming_needs_no_space_for_what_is_written(calibrate, out, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Staging, "commit", interrupt)
        calibrate(status=2)
    monkeypatch.setattr(destination.shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    assert calibrate().json["bytes"] > 200_000


def stop_after(monkeypatch, count):
    """Gives the names of the layers that get written. The run is interrupted after `count` of them."""
    monkeypatch.undo()
    written, write = [], Scratch.write

    def stopping(self, stage, *rest):
        if len(written) == count:
            raise KeyboardInterrupt
        write(self, stage, *rest)
        written.append(stage)

    monkeypatch.setattr(Scratch, "write", stopping)
    return written


@pytest.mark.parametrize(("family", "stages"), [("llama", 3), ("deepseek", 4)])
def test_a_run_that_is_stopped_after_each_layer_gives_the_same_bytes(
    calibrate, out, tmp_path, monkeypatch, family, stages
):
    calibrate(family=family, select="*", output=tmp_path / "unbroken")
    for done in range(stages - 1):
        written = stop_after(monkeypatch, 1)
        assert calibrate(family=family, select="*", status=None).status != 0
        assert written and not out.exists() and len(list(tmp_path.glob(".out.layers/done/*"))) == done + 1
    written = stop_after(monkeypatch, 1)
    assert f"the calibration of {stages - 1} layers" in calibrate(family=family, select="*").err
    assert contents(out) == contents(tmp_path / "unbroken")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("change", ["text", "damaged layer", "weights"])
def test_layers_that_no_longer_hold_are_not_reused(calibrate, model, text, out, tmp_path, monkeypatch, change):
    source = shutil.copytree(model(), tmp_path / "source")
    stop_after(monkeypatch, 1)
    calibrate(source=source, status=None)
    if change == "text":
        text.write_text(words(SEEN[::-1]))
    elif change == "weights":
        shutil.rmtree(source)
        scoring.write_tiny(source, tiny.make("bf16", "llama", seed=1))
    else:
        layer = tmp_path / ".out.layers/new/layer-0"
        layer.write_bytes(layer.read_bytes()[::-1])
    written = stop_after(monkeypatch, 99)
    assert ("replaces it" in calibrate(source=source).err) == (change != "damaged layer")
    assert written == ["layer-0", "layer-1"]


def test_states_on_disk_give_the_same_bytes(calibrate, out, tmp_path, monkeypatch):
    calibrate()
    monkeypatch.setattr(run, "STREAM_BYTES", 0)
    folders = []
    monkeypatch.setattr(stream, "TemporaryFile", lambda dir: folders.append(dir) or tempfile.TemporaryFile(dir=dir))  # noqa: SIM115
    calibrate(output=tmp_path / "spilled")
    assert folders == [tmp_path / ".spilled.layers"] * 2
    assert contents(out) == contents(tmp_path / "spilled")


def test_the_manifest_has_a_digest_and_not_the_text(calibrate, text, out):
    calibrate("--calibration-tokens", 300)
    manifest = (out / "provenance.json").read_text()
    passes = json.loads(manifest)["predicate"]["buildDefinition"]["externalParameters"]["passes"]
    (step,) = [step for step in passes if step["name"] == "calibrate"]
    assert step["parameters"]["text_sha256"] == sha256(text.read_bytes()).hexdigest()
    assert (step["parameters"]["tokens"], step["parameters"]["method"]) == (300, "error feedback")
    assert words(SEEN[:6]) not in manifest and text.name not in manifest


def test_a_text_as_windows_saves_it_gives_the_same_bytes(calibrate, text, out, tmp_path):
    text.write_text(f"{words(SEEN[:200])}\n{words(SEEN[200:])}\n")
    calibrate()
    text.write_bytes(b"\xef\xbb\xbf" + text.read_bytes().replace(b"\n", b"\r\n"))
    calibrate(output=tmp_path / "other")
    assert contents(out) == contents(tmp_path / "other")


def test_a_recipe_with_two_schemes_is_one_run(cli, model, text, out, tmp_path):
    recipe = f"version = 1\n[sources]\nmodel = {json.dumps(str(model()))}\n"
    for select, scheme in (("attention", "int8"), ("mlp", "int4")):
        recipe += f'[[pass]]\nname = "quantize"\nselect = "{select}"\nscheme = "{scheme}"\ncalibration = "text.txt"\n'
    (tmp_path / "recipe.toml").write_text(recipe)
    report = cli("run", tmp_path / "recipe.toml", "-o", out, "--json", status=0).json
    assert [step["name"] for step in report["passes"]].count("calibrate") == 1
    checkpoint = cs.quantize(cs.open(model()), "attention", "int8", calibration=text)
    cs.save(cs.quantize(checkpoint, "mlp", "int4", calibration=text), tmp_path / "python")
    ours, theirs = tiny.load(out), tiny.load(tmp_path / "python")
    assert all(tiny.same(ours[name], theirs[name]) for name in theirs)


def test_values_that_do_not_exist_yet_are_refused(model, text, out):
    waiting = cs.quantize(cs.open(model()), "mlp", "int4", calibration=text)
    with pytest.raises(cs.SurgeonError, match="computed when the checkpoint is saved"):
        waiting.modules["model.layers.0.mlp.up_proj"].values()
    with pytest.raises(cs.SurgeonError, match="Put the calibrated pass last"):
        cs.save(cs.quantize(waiting, "mlp", "int8", calibration=text), out)
    with pytest.raises(cs.SurgeonError, match="the same `calibration`"):
        cs.quantize(waiting, "attention", "int4", calibration=text, calibration_tokens=99)
    assert not out.exists()


def test_eval_knows_the_calibration_text_in_any_container(calibrate, cli, model, text, out, tmp_path):
    records = [{"text": words(SEEN)}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "other.txt").write_text("b c d e f")
    result = calibrate("--calibration", tmp_path / "a.json", "--calibration", text)
    assert result.json["calibration"]["text_read_as"] == "2 plain documents"
    cs.save(cs.set_config(cs.open(out), {"use_cache": False}), tmp_path / "later")

    def is_warned(candidate, name):
        report = scoring.evaluate(cli, tmp_path, model(), candidate, "--max-tokens", 8, text=tmp_path / name)
        return any("was calibrated on this text" in warning for warning in report["warnings"])

    assert is_warned(out, "a.json") and is_warned(tmp_path / "later", "text.txt") and not is_warned(out, "other.txt")


def test_a_huge_weight_is_refused_by_name(calibrate, model, tmp_path):
    source = cs.open(model("moe"))
    name = next(name for name, module in source.modules.items() if "experts.down_proj" in name)
    huge = cs.map_weights(source, name, lambda rows: np.where(rows == rows.max(), np.float32(3e37), rows), name="huge")
    cs.save(huge, tmp_path / "huge")
    result = calibrate(source=tmp_path / "huge", select="routed-experts", status=2)
    assert "down_proj computes NaN" in result.json["error"]


def test_refusals_leave_nothing_behind(calibrate, cli, model, text, out, tmp_path, monkeypatch):
    assert "not with fp8-block" in calibrate(scheme="fp8-block", status=2).json["error"]
    assert "no device 'tpu'" in calibrate("--device", "tpu", status=2).json["error"]
    flags = "--select", "mlp", "--scheme", "int4", "-o", out
    assert "goes with --calibration" in cli("quantize", model(), *flags, "--calibration-tokens", 9).error
    with monkeypatch.context() as patch:
        output_bytes = calibrate("--dry-run").json["bytes"]
        patch.setattr(destination.shutil, "disk_usage", lambda path: SimpleNamespace(free=output_bytes + 99))
        assert "free" in calibrate(status=2).json["error"]
    with monkeypatch.context() as patch:
        patch.setattr(memory, "free_main_memory", lambda: 100_000)
        assert "of main memory" in calibrate("--dry-run", status=2).json["error"]
    text.write_text("")
    assert text.name in calibrate(status=2).json["error"]
    text.unlink()
    assert "no such file" in calibrate(status=2).json["error"]
    assert not list(tmp_path.iterdir())


def test_a_weight_that_is_not_finite_is_named(calibrate, tmp_path):
    broken = tiny.make("bf16", "llama")
    name = "model.layers.0.mlp.down_proj"
    broken.tensors[f"{name}.weight"] = broken.tensors[f"{name}.weight"].clone()
    broken.tensors[f"{name}.weight"][-1, -1] = torch.nan
    assert name in calibrate(source=scoring.write_tiny(tmp_path / "broken", broken), status=2).json["error"]


def test_files_of_the_user_are_never_removed(calibrate, cli, model, out, tmp_path):
    (tmp_path / ".out.layers").mkdir()
    (tmp_path / ".out.layers/notes.txt").write_text("mine")
    assert "Move it away" in calibrate(status=2).json["error"]
    (tmp_path / ".out.layers/new").mkdir()
    (tmp_path / ".out.layers/notes.txt").rename(tmp_path / ".out.layers/new/notes.txt")
    assert "Move it away" in calibrate(status=2).json["error"]
    assert (tmp_path / ".out.layers/new/notes.txt").read_text() == "mine"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_a_gpu_is_as_exact_as_the_cpu_and_repeats_itself(calibrate, out, tmp_path, scheme):
    build = partial(calibrate, family="moe", select="*", scheme=scheme)
    on_cpu = build().json["calibration"]["output_error"]
    for name in ("gpu", "again"):
        report = build("--device", "cuda", output=tmp_path / name).json["calibration"]
        assert report["device"] == "cuda" and report["output_error"] == pytest.approx(on_cpu, rel=0.2)
    assert contents(tmp_path / "gpu") == contents(tmp_path / "again")
