"""`eval` on tiny random models, held against whole logits from plain transformers."""

import gc
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import transformers
from mock_hub import MockHub
from safetensors.torch import load_file, save_file
from scoring import (
    TEXT,
    TOKENS,
    WORDS,
    assert_scores,
    evaluate,
    exact,
    load,
    split,
    write_model,
    write_tiny,
    write_tokenizer,
)

import ckpt_surgeon as surgeon
from ckpt_surgeon.analysis.intervals import clustered_mean
from ckpt_surgeon.evaluation import prediction
from ckpt_surgeon.runtime import memory, stream, weights

NORM = "model.norm.weight"
_SMALL_MAMBA = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 16}


def edit(folder, tensors=None, **config):
    """Replace tensors (None drops one) and config fields."""
    merged = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {name: tensor.clone() for name, tensor in merged.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture
def pair(tmp_path):
    return write_model(tmp_path / "reference"), write_model(tmp_path / "candidate", 0.02)


@pytest.fixture
def run(cli, tmp_path, text):
    return partial(evaluate, cli, tmp_path, text=text)


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if a run begins."""
    monkeypatch.delattr(prediction, "predict")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": True},
        {"dtype": torch.bfloat16},
        {"kind": "gemma2", "final_logit_softcapping": 2.0},
        {"kind": "granite", "logits_scaling": 4.0},
        {"kind": "cohere", "logit_scale": 0.25, "eos_token_id": 1},
        {"kind": "falcon_h1", "lm_head_multiplier": 0.5} | _SMALL_MAMBA,
        {"kind": "gpt_neox"},  # Its embedding has a name that is not known here.
    ],
    ids=str,
)
def test_scores_are_exact(run, tmp_path, options):
    pair = write_model(tmp_path / "a", **options), write_model(tmp_path / "b", 0.02, **options)
    report = run(*pair, "--context", 64)
    assert (report["tokens"], report["windows"]) == (147, 3)
    assert_scores(report["candidates"][0], exact(*pair, split(TOKENS, 64)), rel=1e-3 if "dtype" in options else 1e-4)


@pytest.mark.slow
def test_kl_is_exact_at_qwens_vocabulary(run, tmp_path):
    options = {"vocab_size": 248_320, "tie_word_embeddings": True}
    pair = write_model(tmp_path / "a", **options), write_model(tmp_path / "b", 0.002, **options)
    assert_scores(run(*pair, "--max-tokens", 80)["candidates"][0], exact(*pair, [TOKENS[:80]]))


def test_candidates_keep_their_order(run, pair, tmp_path):
    reference, near = pair
    report = run(reference, write_model(tmp_path / "far", 0.1), reference, near, "--context", 15)
    far, same, close = report["candidates"]
    assert far["kl"] > close["kl"] > same["kl"] == 0
    assert (same["top1"], same["perplexity_change"]) == (1, 0)
    assert same["perplexity"] == report["reference"]["perplexity"]
    assert close["kl_against_first"]["difference"] == pytest.approx(close["kl"] - far["kl"])
    assert close["kl_against_first"]["interval"][1] < 0
    assert close["bytes"] == sum(tensor.nbytes for tensor in load_file(near / "model.safetensors").values())
    assert 0 < close["bytes_per_token"] < close["bytes"]
    assert report["warnings"] == []


def test_intervals_come_from_the_windows(run, pair):
    (result,) = run(*pair, "--context", 30)["candidates"]
    means = np.array([values[1].mean() for values in exact(*pair, split(TOKENS, 30))])
    margin = 2.776 * means.std(ddof=1) / 5**0.5
    assert result["kl_interval"] == pytest.approx([means.mean() - margin, means.mean() + margin], rel=1e-3)


def test_intervals_cover_the_mean_of_correlated_tokens():
    generator = np.random.default_rng(0)
    trials = generator.normal(size=(400, 8, 1)) + generator.normal(size=(400, 8, 100))
    estimates = [clustered_mean(trial.sum(1), [100] * 8) for trial in trials]
    assert 0.92 < np.mean([abs(mean) < margin for mean, margin in estimates]) < 0.98


def test_one_window_has_no_interval(run, pair):
    report = run(*pair, "--context", 200)
    assert report["candidates"][0]["kl_interval"] is None
    assert "only 150 of the 200" in report["warnings"][0]
    assert "One window" in report["warnings"][1]


def test_results_by_position(run, pair):
    spans = run(*pair, "--context", 64)["candidates"][0]["by_position"]
    assert [(s["first"], s["last"], s["tokens"]) for s in spans] == [
        (1, 8, 24),
        (9, 16, 24),
        (17, 32, 37),
        (33, 63, 62),
    ]
    windows = list(exact(*pair, split(TOKENS, 64)))
    for span in spans:
        assert_scores(span, (values[:, span["first"] - 1 : span["last"]] for values in windows))
    assert "33-63" in run(*pair, "--context", 64, as_json=False)
    assert "by position" not in run(*pair, as_json=False)


def test_every_window_gets_the_start_token(run, tmp_path):
    pair = write_model(tmp_path / "a", start=True), write_model(tmp_path / "b", 0.02, start=True)
    windows = [[1, *window] for window in split(TOKENS, 63)]
    assert_scores(run(*pair, "--context", 64)["candidates"][0], exact(*pair, windows))


def test_one_layer_has_weights_at_a_time(run, tmp_path, monkeypatch):
    pair = [write_model(tmp_path / name, num_hidden_layers=5) for name in "ab"]
    fill, filled = weights.Weights.filled, []

    @contextmanager
    def watched(self, prepared):
        with fill(self, prepared):
            layers = enumerate(self.network.model.layers)
            filled.append([index for index, layer in layers if not all(p.is_meta for p in layer.parameters())])
            yield

    monkeypatch.setattr(weights.Weights, "filled", watched)
    run(*pair, "--context", 16)
    assert filled == 2 * [[], [0], [1], [2], [3], [4], []]


def test_no_tensor_of_a_layer_waits_for_the_garbage_collector(tmp_path, text, monkeypatch):
    model = write_model(tmp_path / "model", num_hidden_layers=4)
    fill, alive = weights.Weights.filled, []

    @contextmanager
    def watched(self, prepared):
        with fill(self, prepared):
            tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
            alive.append(sum(tensor.nbytes for tensor in tensors if not tensor.is_meta))
            del tensors
            yield

    monkeypatch.setattr(weights.Weights, "filled", watched)
    gc.disable()
    try:
        surgeon.evaluate(model, text=text, context=32, device="cpu")
    finally:
        gc.enable()
    _outside_layers, _first, second, third, fourth, _head = alive
    assert second == third == fourth


def test_states_on_disk_give_the_same_report(run, pair, monkeypatch, tmp_path):
    in_memory = run(*pair, "--context", 16, "--by-layer")
    names = (tmp_path / f"store{number}" for number in range(9))
    monkeypatch.setattr(stream, "MEMORY_BYTES", 2000)
    monkeypatch.setattr(stream, "TemporaryFile", lambda dir: next(names).open("w+b"))
    assert run(*pair, "--context", 16, "--by-layer") == in_memory
    # One layer's states take the place of those before.
    assert 0 < (tmp_path / "store0").stat().st_size <= 10 * 16 * 16 * 4


def test_too_little_memory_is_refused_before_the_run(run, pair, monkeypatch, no_weights):
    monkeypatch.setattr(memory, "free_main_memory", lambda: 1000)
    error = run(*pair, status=2)
    assert "needs about" in error and "of main memory, and 1.00 kB is free" in error


def test_too_little_scratch_space_is_refused_before_the_run(run, pair, monkeypatch, no_weights):
    monkeypatch.setattr(stream, "MEMORY_BYTES", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 100))
    assert "Hidden states need about 28.80 kB" in run(*pair, status=2)  # three times 150 states of 64 bytes


def test_by_layer_names_the_layer_that_differs(run, tmp_path):
    pair = [write_model(tmp_path / name, num_hidden_layers=4) for name in "ab"]
    name = "model.layers.2.mlp.down_proj.weight"
    edit(pair[1], {name: load_file(pair[1] / "model.safetensors")[name] * 1.5})
    changed, same = run(*pair, pair[0], "--by-layer")["candidates"]
    assert (changed["first_difference"], changed["largest_increase"], same["first_difference"]) == (2, 2, None)
    assert [row["layer"] for row in changed["by_layer"]] == ["embedding", 0, 1, 2, 3]
    wanted, found = (load(each)(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[3][0] for each in pair)
    error = ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).mean().item()
    assert [row["error"] for row in changed["by_layer"][:4]] == pytest.approx([0, 0, 0, error], rel=1e-4)


def test_models_of_other_depths_are_scored_without_layers(run, pair, tmp_path):
    report = run(pair[0], write_model(tmp_path / "deep", num_hidden_layers=3), "--by-layer")
    assert report["candidates"][0]["kl"] > 0 and report["candidates"][0]["by_layer"] is None
    assert "depth or width" in report["warnings"][-1]


def test_tables_fit_80_columns(run, pair, tmp_path):
    hopeless = write_model(tmp_path / ("long-name-" * 12), 30.0)
    output = run(*pair, hopeless, "--context", 16, "--by-layer", "--drafts", 2, as_json=False)
    assert max(map(len, output.splitlines())) <= 80
    assert str(hopeless) in output.replace("\n", "")


def test_plot(run, pair, tmp_path):
    odd = shutil.copytree(pair[1], tmp_path / "_$\\frac{$")
    run(*pair, odd, "--context", 16, "--plot", tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert "KL against size" in picture and "Error of the hidden states" in picture and odd.name in picture


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cause"), [("plot.txt", ".png or .svg"), ("reference/plot.png", "input")])
def test_a_bad_place_for_the_plot_is_refused_before_the_run(run, pair, tmp_path, no_weights, name, cause):
    assert cause in run(*pair, "--plot", tmp_path / name, status=2)


@pytest.mark.slow
def test_a_model_on_the_hub(run, pair, tmp_path, text):
    with MockHub({"org/model": pair[1]}) as hub:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = [sys.executable, "-m", "ckpt_surgeon", "eval", pair[0], "org/model", "--text", text, "--json"]
        result = subprocess.run(command, env=environment | hub.environment(tmp_path / "home"), capture_output=True)
    assert_scores(json.loads(result.stdout)["candidates"][0], exact(*pair, [TOKENS]))


def test_python_scores_a_checkpoint_that_is_not_saved(run, tmp_path, text):
    reference = write_model(tmp_path / "reference", hidden_size=64, dtype=torch.bfloat16)
    rounded = surgeon.quantize(surgeon.open(reference), select="mlp", scheme="int4", group_size=32)
    surgeon.save(rounded, tmp_path / "saved")
    (result,) = surgeon.evaluate(reference, rounded, text=text, device="cpu")["candidates"]
    assert result["kl"] == run(reference, tmp_path / "saved")["candidates"][0]["kl"] > 0
    with pytest.raises(surgeon.SurgeonError, match="`context` must be"):
        surgeon.evaluate(reference, rounded, context=1)


def test_python_uses_the_tokenizer_of_a_checkpoint_that_is_not_saved(pair, tmp_path, text):
    other = write_tokenizer(shutil.copytree(pair[1], tmp_path / "other"), WORDS[::-1])
    tokenizer = {"tokenizer.json": surgeon.open(pair[1]).files["tokenizer.json"]}
    mended = surgeon.open(other).changed(file_changes=tokenizer)
    report = surgeon.evaluate(pair[0], mended, text=text, device="cpu")
    assert_scores(report["candidates"][0], exact(*pair, [TOKENS]))


def test_paths_may_begin_with_a_tilde(cli, pair, text, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = "--text=~/text.txt", "--save-reference=~/saved", "--plot=~/plot.svg", "--device=cpu", "--json"
    (wanted,) = cli("eval", "~/reference", "~/candidate", *options, status=0).json["candidates"]
    assert (tmp_path / "saved").is_file() and (tmp_path / "plot.svg").is_file()
    surgeon.evaluate("~/reference", save_reference="~/again", text="~/text.txt", device="cpu")
    (found,) = surgeon.evaluate("~/again", "~/candidate", device="cpu")["candidates"]
    assert found["kl"] == wanted["kl"] > 0


def test_what_the_scores_do_not_show_is_warned_of(run, tmp_path):
    model = tiny.make("ct", "llama")
    sound, plain = write_tiny(tmp_path / "sound", model), write_tiny(tmp_path / "plain", tiny.make("bf16", "llama"))
    model.config["quantization_config"]["ignore"].append("model.layers.0.mlp.down_proj")
    report = run(sound, write_tiny(tmp_path / "misdeclared", model), plain, "--max-tokens", 20)
    assert report["candidates"][0]["kl"] == 0
    few_tokens, swapped, misdeclared = report["warnings"]
    assert "Raise --max-tokens" in few_tokens and "The original goes first" in swapped
    assert misdeclared.startswith(str(tmp_path / "misdeclared")) and "(scheme-mismatch)" in misdeclared


def test_another_kind_of_model_is_warned_of(run, pair, tmp_path):
    assert "granite, not llama" in run(pair[0], write_model(tmp_path / "other", kind="granite"))["warnings"][-1]


def test_the_table_shows_the_reports_figures(run, pair, tmp_path):
    models = pair[0], write_model(tmp_path / "far", 0.1), pair[1]
    far, near = run(*models, "--context", 15)["candidates"]
    output = " ".join(run(*models, "--context", 15, as_json=False).split())
    assert f"{near['perplexity_change']:+.2%} {near['kl']:#.3g} {near['kl_p99']:#.3g} {near['top1']:.1%}" in output
    assert "{:#.3g} to {:#.3g}".format(*far["kl_interval"]) in output
    assert f"KL {1 - near['kl'] / far['kl']:.0%} lower than" in output


def test_a_candidate_is_needed(run, pair):
    assert "CANDIDATE" in run(pair[0], status=2)


def test_logits_that_the_head_does_not_explain_are_refused(run, pair, monkeypatch):
    def with_shifted_logits(self, **inputs):
        output = forward(self, **inputs)
        output.logits[..., 0] -= 1
        return output

    forward = transformers.LlamaForCausalLM.forward
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", with_shifted_logits)
    assert "into logits" in run(*pair, status=2)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({NORM: None}, f"1 missing tensor ({NORM})"),
        ({"model.extra.weight": torch.ones(2)}, "1 unexpected tensor (model.extra.weight)"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(16)}, "1 unexpected tensor"),
        ({NORM: torch.ones(15)}, f"1 misshapen tensor ({NORM})"),
        ({"lm_head.weight": torch.ones(64, 16).to(torch.float8_e4m3fn)}, "lm_head: "),
        ({NORM: torch.full([16], torch.nan)}, "NaN"),
    ],
)
def test_a_faulty_load_is_no_score(run, pair, tensors, cause):
    edit(pair[1], tensors)
    for order in (pair, pair[::-1]):
        error = run(*order, status=2)
        assert error.startswith(str(pair[1]))
        assert cause in error


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mtp.norm.weight", "model.layers.2.enorm.weight"])
def test_an_mtp_head_is_not_unexpected(run, pair, name):
    before = run(*pair)["candidates"][0]["kl"]
    edit(pair[1], {name: torch.ones(16)}, num_nextn_predict_layers=1)
    assert run(*pair)["candidates"][0]["kl"] == before


def test_mismatched_tokenizers_are_refused_before_the_run(run, pair, text, no_weights):
    write_tokenizer(pair[1], [*WORDS[:-2], *WORDS[:-3:-1]])
    assert "tokenizer differs in 2 tokens, such as '6'" in run(*pair, status=2)
    write_tokenizer(pair[1], lowercase=True)
    text.write_text("b C d")
    assert "splits the text differently" in run(*pair, status=2)
    write_model(pair[1], vocab_size=128)
    assert "vocabulary size is 128" in run(*pair, status=2)
    for path in pair[1].glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in run(*pair, status=2).replace(str(pair[1]), "")


def test_code_in_a_checkpoint_never_runs(run, pair, tmp_path):
    (pair[1] / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(pair[1], model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    assert "its own Python code" in run(*pair, status=2)
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_refused(run, pair):
    torch.save(load_file(pair[1] / "model.safetensors"), pair[1] / "pytorch_model.bin")
    (pair[1] / "model.safetensors").unlink()
    assert "safetensors" in run(*pair, status=2)


@pytest.mark.parametrize(
    ("content", "args", "cause"),
    [
        (b"", [], "holds no text"),
        (b"b", [], "1 token,"),
        ("b c".encode("utf-16"), [], "not UTF-8"),
        (b"b c", ["--context", 257], "256 tokens at most"),
        (b"b c", ["--device", "cuda:99"], "no device 'cuda:99'"),
    ],
)
def test_bad_input(run, pair, text, content, args, cause):
    text.write_bytes(content)
    assert cause in run(*pair, *args, status=2)


def test_a_text_from_windows_scores_the_same(run, pair, text):
    before = run(*pair)
    text.write_text(text.read_text().replace(" ", "\n"), encoding="utf-8-sig", newline="\r\n")
    assert run(*pair) == before


@pytest.mark.parametrize("library", ["torch", "transformers"])
def test_the_missing_extra_is_named(library):
    code = f"import sys; sys.modules[{library!r}] = None; from ckpt_surgeon.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "eval", "a", "b"], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("error: ") and 'pip install ".[eval]"' in result.stderr


@pytest.mark.slow
def test_an_fp8_head_with_and_without_rounded_activations(run, pair, tmp_path):
    reference, fp8 = pair[0], shutil.copytree(pair[0], tmp_path / "fp8")
    weight = load_file(reference / "model.safetensors")["lm_head.weight"]
    scale = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    eight = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["re:.*lm_head$"],
        "weights": eight | {"strategy": "channel"},
        "input_activations": eight | {"strategy": "token", "dynamic": True},
    }
    declared = {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
    tensors = {"lm_head.weight": codes, "lm_head.weight_scale": scale}
    edit(fp8, tensors, quantization_config=declared | {"config_groups": {"head": group}})
    decoded = shutil.copytree(reference, tmp_path / "decoded")
    edit(decoded, {"lm_head.weight": codes.float() * scale})

    assert_scores(run(reference, fp8)["candidates"][0], exact(reference, fp8, [TOKENS]))
    assert_scores(run(fp8, reference)["candidates"][0], exact(fp8, reference, [TOKENS]))
    assert_scores(run(reference, fp8, "--weights-only")["candidates"][0], exact(reference, decoded, [TOKENS]))


@pytest.mark.slow
def test_the_fixtures_of_the_real_tools(run, shared):
    models = [shared / "fixtures/tiny-moe" / name for name in ("bf16", "fp8", "int4", "community-hybrid")]
    text = "A function definition creates a function object and binds it to a name in the namespace. " * 2
    fp8, int4, hybrid = run(*models, text=text)["candidates"]
    assert 0 < fp8["kl"] < int4["kl"] < 0.03 and hybrid["kl"] < 0.03
    assert (fp8["rounds_activations"], int4["rounds_activations"]) == (True, False)
