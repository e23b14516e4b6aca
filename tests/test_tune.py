"""`tune`, held against plain transformers on the weights as compressed-tensors decodes them."""

import json
import random
from contextlib import contextmanager

import numpy as np
import oracles
import pytest
import releases
import scoring
import tiny
import torch
from oracles import contents

import ckpt_surgeon as cs
from ckpt_surgeon.evaluation import prediction
from ckpt_surgeon.evaluation.prediction import predict
from ckpt_surgeon.runtime import resident
from ckpt_surgeon.runtime.device import Arithmetic
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.windows import batched
from ckpt_surgeon.tuning import gains, run
from ckpt_surgeon.tuning.student import Score, Student

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "max_position_embeddings": 32}
UNSEEN = torch.randint(2, 62, (32, 32), generator=torch.Generator().manual_seed(0))
EXACT = Arithmetic(torch.device("cpu"), torch.float32, rounds_activations=False)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("tune")
    scoring.write_model_with_small_projections(home / "model", **SHAPE)
    cs.save(
        cs.quantize(cs.open(home / "model"), "attention,mlp", "int3", group_size=32, calibration="none"), home / "int3"
    )
    (home / "text.txt").write_text(" ".join(random.Random(0).choices(scoring.WORDS, k=9000)))
    return home


@pytest.fixture
def tune(cli, home, out):
    def go(*flags, source=home / "int3", original=home / "model", output=out, status=0):
        return cli("tune", source, "--from", original, *flags, "--device", "cpu", "-o", output, "--json", status=status)

    return go


def test_it_lowers_kl_on_unseen_text_and_changes_only_scales_and_norms(tune, home, out):
    before = contents(home)
    facts = tune("--calibration-tokens", 16384).json["tuning"]
    original, plain, tuned = map(oracles.loaded, (home / "model", home / "int3", out))
    assert oracles.kl(original, tuned, UNSEEN) < 0.92 * oracles.kl(original, plain, UNSEEN)
    assert facts["kl_after"] < facts["kl_before"] and facts["text_read_as"] == "the model's own writing"

    old, new = tiny.load(home / "int3"), tiny.load(out)
    assert {name: (t.dtype, t.shape) for name, t in old.items()} == {n: (t.dtype, t.shape) for n, t in new.items()}
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    assert changed == {name for name in old if name.endswith(("weight_scale", "norm.weight"))}
    assert oracles.config_of(out) == oracles.config_of(home / "int3") and contents(home) == before
    assert cs.verify(out)["ok"] and '"rounds_kept"' in (out / "provenance.json").read_text()
    assert not [f for f in cs.check(out, values=True, against=home / "model")["findings"] if f["severity"] == "error"]


@contextmanager
def student_of(checkpoint, original, is_small=True):
    windows = list(UNSEEN[:3, :12])
    teacher, (batch,) = predict(Model(original, EXACT), windows), batched(windows, 100)
    model = Model(checkpoint, EXACT, with_mtp_head=True)
    with model.running(None):
        student = Student(model, resident.Room([EXACT.device] * len(model.layers), is_small), lambda share: None)
        yield student, batch, teacher.lm_head, torch.cat([teacher.hidden[number] for number in batch.windows])


@pytest.mark.parametrize("is_small", [True, False], ids=["kept", "recomputed"])
@pytest.mark.parametrize("dialect", ["auto-round", "fp8", "nvfp4"])
def test_each_gradient_is_that_of_transformers_on_the_decoded_weights(tmp_path, monkeypatch, dialect, is_small):
    quantized = tiny.make(dialect, "qwen3_moe")
    original = cs.open(scoring.write_tiny(tmp_path / "original", tiny.make("bf16", "qwen3_moe")))
    checkpoint, found = cs.open(scoring.write_tiny(tmp_path / "quantized", quantized)), {}

    def record(self, parameter, gradient, rate):
        found[self.part.parameter] = gradient.clone()

    monkeypatch.setattr(gains.Gains, "step", record)
    with student_of(checkpoint, original, is_small) as (student, batch, head, wanted):
        student.step(batch, head, wanted, rate=1.0)
        log_p = head.logits(wanted).log_softmax(-1)
    twin = scoring.load(scoring.twin(quantized).write(tmp_path / "twin"))
    log_q = twin(batch.ids).logits[batch.scored].log_softmax(-1)
    (log_p.exp() * (log_p - log_q)).sum().backward()
    assert {"model.layers.0.mlp.experts.gate_up_proj", "model.layers.1.mlp.gate.weight", "model.norm.weight"} < set(
        found
    )
    for name, gradient in found.items():
        assert oracles.relative_error(gradient, twin.get_parameter(name).grad) < 0.01, name


@pytest.mark.parametrize("dialect", ["auto-round", "awq", "fp8", "nvfp4"])
def test_the_model_that_is_trained_is_the_one_that_is_stored(tmp_path, dialect):
    """With any gains, the decoded weights must equal those of the tensors that would be written."""
    checkpoint = cs.open(scoring.write_tiny(tmp_path / "in", tiny.make(dialect, "qwen3_moe")))
    model = Model(checkpoint, EXACT)
    layer = gains.Tunable(model.weights, model.weights.read(model.layer_names[0]), checkpoint, 0.1)
    tensors = {}
    for each in layer.gains.values():
        each.start_from(0.2 * torch.randn(each.logarithms.shape))
        tensors |= {module.tensor_name(part): values for module, part, values in each.stored_tensors()}
    stored = Model(cs.put_tensors(checkpoint, tensors), EXACT)
    wanted, plain = (each.weights.decoded(each.weights.read(each.layer_names[0])) for each in (stored, model))
    for name, values in layer.parameters(rate=0).items():
        assert torch.equal(values, wanted[name]) and not torch.equal(values, plain[name]), name


@pytest.mark.parametrize("dialect", ["auto-round", "fp8", "nvfp4"])
def test_the_sums_by_scale_are_the_gradients_at_the_scales(tmp_path, dialect):
    model = Model(cs.open(scoring.write_tiny(tmp_path / "in", tiny.make(dialect, "qwen3_moe"))), EXACT)
    parts = model.weights.read(model.layer_names[0]).parts
    stack = next(part.stack for part in parts if part.parameter.endswith("q_proj.weight"))
    whole, one_block = (torch.empty(1, *stack.layout.shape) for _ in range(2))
    stack.decode_into(whole)
    gradient, scales = torch.randn_like(whole), torch.zeros(stack.scales.shape)
    scales[0, -1, 0] = stack.scales.float()[0, -1, 0]
    stack._replace(scales=scales).decode_into(one_block)
    assert float(stack.sums_by_scale(whole * gradient)[0, -1, 0]) == pytest.approx(
        float((one_block * gradient).sum()), rel=1e-3
    )


@pytest.mark.slow
def test_a_table_inside_a_layer_is_read_while_writing_and_tuning(tmp_path, out, monkeypatch):
    monkeypatch.setitem(resident._SMALL_RUN_BYTES, "cpu", 0)
    monkeypatch.setattr("ckpt_surgeon.calibration.own_text._CONTEXT", 8)
    original = cs.open(scoring.write_tiny(tmp_path / "in", releases.plain("flash_next")))
    quantized = cs.quantize(original, "routed-experts", "int3", group_size=32, calibration_tokens=256)
    assert any("Tuning" in note for note in cs.save(cs.tune(quantized, original, calibration_tokens=256), out))


@pytest.mark.slow
def test_fit_does_not_score_on_text_that_tuning_learns_from(cli, home, tmp_path, out, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    scored, score = [], prediction.predict_and_score
    monkeypatch.setattr(prediction, "predict_and_score", lambda *a, **k: scored.extend(a[1]) or score(*a, **k))
    options = ["--size", cs.open(home / "int3").nbytes, "--calibration", home / "text.txt", "--device", "cpu"]
    cli("fit", home / "model", *options, "--tune", "-o", out, status=0)
    text, words = (home / "text.txt").read_text(), ["", "", *scoring.WORDS, "", ""]
    assert scored and not any(" ".join(words[token] for token in window[:8]) in text for window in scored)


def test_training_that_only_harms_leaves_the_values_as_they_were(tune, home, out, monkeypatch):
    monkeypatch.setitem(gains.RATES, "scale", 50.0)
    result = tune("--calibration", home / "text.txt", "--calibration-tokens", 2048)
    assert "gained nothing" in result.err and result.json["tuning"]["rounds_kept"] == 0
    assert cs.diff(home / "int3", out)["identical"]


def test_a_second_pass_sees_the_same_windows_in_other_batches_and_gains_more(tune, tmp_path, monkeypatch):
    once = tune("--calibration-tokens", 4096, output=tmp_path / "once").json["tuning"]
    batches, step = [], Student.step
    monkeypatch.setitem(run._PASSES, "cpu", 2)
    monkeypatch.setattr(Student, "step", lambda *given: batches.append(given[1].windows) or step(*given))
    twice = tune("--calibration-tokens", 4096).json["tuning"]
    first, second = batches[: len(batches) // 2], batches[len(batches) // 2 :]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second))
    assert set(first[0]) not in map(set, second)
    assert twice["kl_before"] == once["kl_before"] and twice["kl_after"] < once["kl_after"]


def test_only_a_small_models_own_text_gets_more_tokens_on_a_gpu(home, monkeypatch):
    def usual(device, **options):
        tuning = cs.tune(cs.open(home / "int3"), cs.open(home / "model"), **options).tuning
        return run._usual_tokens(tuning, torch.device(device))

    assert [usual("cuda"), usual("cpu")] == [1_048_576, 32_768]
    assert usual("cuda", calibration=[home / "text.txt", "self"]) == 262_144
    monkeypatch.setattr(run, "_SMALL_MODEL_BYTES", 1000)
    assert usual("cuda") == 262_144


def test_a_round_that_costs_acceptance_is_not_kept():
    start = Score(kl=0.1, acceptance=0.6)
    assert run._is_better(Score(0.08, 0.6), run.Progress(start, start))
    assert not run._is_better(Score(0.08, 0.59), run.Progress(start, start))
    assert not run._is_better(Score(float("nan"), 0.6), run.Progress(start, start))


@pytest.mark.slow
def test_a_stopped_run_resumes_and_gives_the_same_bytes(tune, out, tmp_path, monkeypatch):
    tune("--calibration-tokens", 8192, output=tmp_path / "whole")
    steps, step = [], Student.step

    def counted_step(*arguments, limit):
        if len(steps) == limit:
            raise KeyboardInterrupt
        steps.append(step(*arguments))

    monkeypatch.setattr(Student, "step", lambda *arguments: counted_step(*arguments, limit=9))
    tune("--calibration-tokens", 8192, status=2)
    assert not out.exists()
    steps.clear()
    monkeypatch.setattr(Student, "step", lambda *arguments: counted_step(*arguments, limit=9))
    monkeypatch.setattr(run.Writer, "write", None)
    assert "Resuming" in tune("--calibration-tokens", 8192).err
    assert contents(out) == contents(tmp_path / "whole") and not list(tmp_path.glob(".out*"))


@pytest.mark.slow
def test_a_hybrid_is_rounded_and_tuned_in_one_run_with_its_mtp_head(cli, tmp_path, out, monkeypatch):
    monkeypatch.setattr("ckpt_surgeon.calibration.own_text._CONTEXT", 16)
    source = scoring.write_tiny(tmp_path / "in", tiny.make("bf16", "moe"))
    flags = ["--experts", "int2", "--mtp", "fp8", "--tune", "--calibration-tokens", 8192, "--device", "cpu"]
    facts = cli("hybrid", "--bf16", source, *flags, "-o", out, "--json", status=0).json
    tuning = facts["tuning"]
    assert facts["calibration"]["tokens"] == tuning["tokens"] == 8192
    assert tuning["kl_after"] < tuning["kl_before"]
    assert tuning["mtp_acceptance_after"] > tuning["mtp_acceptance_before"]
    old, new = tiny.load(source), tiny.load(out)
    assert not torch.equal(old["mtp.norm.weight"], new["mtp.norm.weight"])
    cli("check", out, "--values", "--against", source, status=0)


@pytest.mark.slow
def test_fit_tunes_and_its_recipe_does_too(cli, home, tmp_path, out, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = ["--size", cs.open(home / "int3").nbytes, "--calibration-tokens", 4096, "--device", "cpu"]
    assert cli("fit", home / "model", *options, "--tune", "-o", out, "--json", status=0).json["tuning"]["rounds"]
    cli("run", out / "fit-recipe.toml", "-o", tmp_path / "again", status=0)
    assert cs.diff(out, tmp_path / "again")["identical"]


def test_a_run_that_is_tuned_also_rounds_on_more_text(cli, home, out):
    flags = ["--select", "mlp", "--scheme", "int3", "--group-size", 32, "--device", "cpu", "-o", out, "--dry-run"]
    plain, tuned = (cli("quantize", home / "model", *flags, *more, "--json").json for more in ([], ["--tune"]))
    assert (plain["calibration"]["tokens"], tuned["calibration"]["tokens"]) == (4096, 32768)


def test_refusals_come_before_any_work(tune, home, tmp_path, out, monkeypatch):
    monkeypatch.setattr(run, "tune", None)
    assert "nothing to tune" in tune(source=home / "model", original=home / "int3", status=2).error
    assert "16-bit or FP8 source" in tune(original=home / "int3", status=2).error
    assert "at least 4 windows" in tune("--calibration-tokens", 40, status=2).error
    assert "needs a text" in tune("--calibration", "none", status=2).error
    assert "not the same model" in tune(original=scoring.write_model(tmp_path / "other", 3.0, **SHAPE), status=2).error
    assert "input" in tune("--force", output=home / "model", status=2).error
    monkeypatch.setattr(resident, "free_memory", lambda device: {device: 1000})
    assert "is free" in tune(status=2).error
    assert not out.exists()


def test_a_checkpoint_that_waits_for_tuning_is_not_mistaken_for_the_result(home):
    original, quantized = cs.open(home / "model"), cs.open(home / "int3")
    tuned = cs.tune(quantized, original)
    for use in (
        lambda: cs.quantize(tuned, "mlp", "bf16"),
        lambda: cs.evaluate(original, tuned),
        lambda: cs.take(quantized, tuned, "mlp"),
        lambda: cs.tune(tuned, original),
    ):
        with pytest.raises(cs.SurgeonError, match="Put tune last"):
            use()


def test_tuning_does_not_undo_a_change_to_the_model(home):
    original = cs.open(home / "model")
    edited = cs.map_weights(original, "mlp", np.negative, name="negate")
    with pytest.raises(cs.SurgeonError, match="would undo"):
        cs.tune(cs.quantize(edited, "mlp", "int8", group_size=32), original)
    assert cs.tune(cs.quantize(edited, "mlp", "int8", group_size=32), edited).tuning


def test_layers_that_a_gpu_cannot_hold_go_to_the_next_and_then_to_main_memory(home, monkeypatch):
    model = Model(cs.open(home / "int3"), EXACT)
    layer, other = model.weights.memory(model.layer_names[0]).stored, torch.device("meta")

    def homes(own, others):
        monkeypatch.setattr(resident, "free_memory", lambda device: {device: own, other: others})
        return resident.find_room(model, "It", working=0).homes

    least = next(own for own in range(0, 10**6, 1000) if can(lambda own=own: homes(own, 10**9)))
    assert homes(least, 10**9) == [other, other]
    assert homes(least + layer, 10**9) == [EXACT.device, other]
    assert not can(lambda: homes(least, layer))


def can(action):
    try:
        action()
    except cs.SurgeonError:
        return False
    return True


def test_the_manifest_has_no_trace_of_the_text(tune, home, out):
    tune("--calibration", home / "text.txt", "--calibration-tokens", 1024)
    manifest = (out / "provenance.json").read_text()
    assert "text.txt" not in manifest and str(home) not in manifest and json.loads(manifest)
    warnings = cs.evaluate(home / "model", out, text=home / "text.txt", max_tokens=200)["warnings"]
    assert any("scores are too good" in warning for warning in warnings)


def test_leaving_out_the_text_that_a_model_was_rounded_on_gets_a_warning(tune, home, tmp_path):
    text, source = home / "text.txt", tmp_path / "int4"
    cs.save(
        cs.quantize(cs.open(home / "model"), "mlp", "int4", group_size=32, calibration=text, calibration_tokens=256),
        source,
    )
    assert "can lose on it" in tune("--dry-run", source=source).out
    assert "can lose on it" not in tune("--dry-run", "--calibration", text, source=source).out + tune("--dry-run").out


def test_an_original_that_is_itself_rounded_gets_a_warning(tune, home, tmp_path):
    cs.save(cs.quantize(cs.open(home / "model"), "attention,mlp", "int6", group_size=32), tmp_path / "int6")
    assert "learns their errors" in tune("--dry-run", original=tmp_path / "int6").out
    assert "learns their errors" not in tune("--dry-run").out
