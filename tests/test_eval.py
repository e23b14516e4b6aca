"""`eval` on tiny random models, held against whole logits from plain transformers."""

import json
import random
import shutil
import signal
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ckpt_surgeon.analysis.intervals import clustered_mean
from ckpt_surgeon.cli.main import main
from ckpt_surgeon.runtime import loading, quality
from ckpt_surgeon.runtime.predictions import predict

transformers = pytest.importorskip("transformers", reason="needs the eval extra")
tokenizers = pytest.importorskip("tokenizers", reason="needs the eval extra")

FIXTURES = Path(__file__).parents[2] / "shared/fixtures"
WORDS = [f"w{index}" for index in range(60)]
TOKENS = random.Random(0).choices(range(2, 62), k=150)
NORM = "model.norm.weight"


def write_tokenizer(folder, words=WORDS, start=False, lowercase=False):
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if lowercase:
        tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    if start:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)


def build(noise=0.0, kind="llama", dtype=torch.float32, **options):
    torch.manual_seed(0)
    shape = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    rest = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **shape | rest | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    return model.to(dtype).eval()


def write_model(folder, noise=0.0, start=False, **options):
    build(noise, **options).save_pretrained(folder)
    write_tokenizer(folder, start=start)
    return folder


def edit(folder, tensors=None, **config):
    """Replace tensors (None drops one) and config fields."""
    merged = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {name: tensor.clone() for name, tensor in merged.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def exact(reference, candidate, windows):
    """For each window: the candidate's loss, KL and top-1 agreement, from whole logits."""
    models = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (reference, candidate)]
    for window in map(torch.tensor, windows):
        with torch.no_grad():
            p, q = (model(window[None]).logits[0, :-1].double().softmax(-1) for model in models)
        loss = -q[range(len(q)), window[1:]].log()
        yield np.array([loss.numpy(), (p * (p / q).log()).sum(-1).numpy(), (p.argmax(-1) == q.argmax(-1)).numpy()])


def assert_scores(result, values, rel=1e-4):
    loss, kl, top1 = np.concatenate(list(values), axis=1).mean(1)
    assert (result["perplexity"], result["kl"], result["top1"]) == pytest.approx((np.exp(loss), kl, top1), rel=rel)


def split(tokens, length):
    return [tokens[at : at + length] for at in range(0, len(tokens), length)]


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(WORDS[token - 2] for token in TOKENS))
    return path


@pytest.fixture
def pair(tmp_path):
    return write_model(tmp_path / "reference"), write_model(tmp_path / "candidate", 0.02)


@pytest.fixture
def run(capsys, monkeypatch, text):
    """Run the command; give its report, its error or, with `as_json=False`, its text."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def command(*args, status=0, as_json=True):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["eval", "--text", str(text), "--device", "cpu", *map(str, args), *["--json"] * as_json])
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        assert all(line.startswith(("warning: ", "error: ")) for line in err.splitlines())
        return json.loads(out)["error"] if status else json.loads(out) if as_json else out

    return command


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": True},
        {"dtype": torch.bfloat16},
        {"kind": "gemma2", "final_logit_softcapping": 2.0},
        {"kind": "granite", "logits_scaling": 4.0},
        {"kind": "cohere", "logit_scale": 0.25, "eos_token_id": 1},
    ],
    ids=str,
)
def test_scores_are_exact(run, tmp_path, options):
    pair = write_model(tmp_path / "a", **options), write_model(tmp_path / "b", 0.02, **options)
    report = run(*pair, "--context", 64)
    assert (report["tokens"], report["windows"]) == (147, 3)
    assert_scores(report["candidates"][0], exact(*pair, split(TOKENS, 64)), rel=1e-3)


def test_kl_is_exact_at_qwens_vocabulary(run, tmp_path, monkeypatch):
    options = {"vocab_size": 248_320, "tie_word_embeddings": True}
    pair = write_model(tmp_path / "a", **options), write_model(tmp_path / "b", 0.002, **options)
    store = tmp_path / "store"
    monkeypatch.setattr(quality, "TemporaryFile", lambda: store.open("w+b"))
    monkeypatch.setattr(quality, "BAND", 7 * 248_320)
    assert_scores(run(*pair, "--max-tokens", 20)["candidates"][0], exact(*pair, [TOKENS[:20]]))
    assert store.stat().st_size == 19 * 16 * 4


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


def test_one_model_is_in_memory_at_a_time(run, pair, monkeypatch):
    load, trunks, alive = loading.Source.load, [], []

    def watched(*args):
        alive.append(sum(trunk() is not None for trunk in trunks))
        model = load(*args)
        trunks.append(weakref.ref(model.model.layers[0]))
        return model

    monkeypatch.setattr(loading.Source, "load", watched)
    run(*pair, pair[1])
    assert alive == [0, 0, 0]


def test_an_offloaded_head_outlives_its_model():
    from accelerate import cpu_offload

    window = torch.tensor(TOKENS[:9])
    with torch.no_grad():
        hidden, head = predict(cpu_offload(build(), "cpu"), window)
        head.release_model()
        assert not hasattr(head.layer, "_hf_hook")
        assert torch.allclose(head.logits(hidden), build()(window[None]).logits[0, :-1], atol=1e-5)


def test_logits_that_the_head_does_not_explain_are_refused(run, pair):
    edit(pair[1], logit_scale=3.0)  # Llama ignores it.
    assert "into logits" in run(*pair, status=2)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({NORM: None}, f"1 missing tensor ({NORM})"),
        ({"model.extra.weight": torch.ones(2)}, "1 unexpected tensor (model.extra.weight)"),
        ({"model.layers.2.enorm.weight": torch.ones(16)}, "1 unexpected tensor"),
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


@pytest.mark.parametrize("name", ["mtp.norm.weight", "model.layers.2.enorm.weight"])
def test_an_mtp_head_is_not_unexpected(run, pair, name):
    before = run(*pair)["candidates"][0]["kl"]
    edit(pair[1], {name: torch.ones(16)}, num_nextn_predict_layers=1)
    assert run(*pair)["candidates"][0]["kl"] == before


def test_mismatched_tokenizers_are_refused_before_any_load(run, pair, text, monkeypatch):
    monkeypatch.delattr(loading.Source, "load")
    write_tokenizer(pair[1], [*WORDS[:-2], *WORDS[:-3:-1]])
    assert "tokenizer differs in 2 tokens, such as 'w58'" in run(*pair, status=2)
    write_tokenizer(pair[1], lowercase=True)
    text.write_text("w1 W2 w3")
    assert "splits the text differently" in run(*pair, status=2)
    write_model(pair[1], vocab_size=128)
    assert "vocabulary size is 128" in run(*pair, status=2)
    for path in pair[1].glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in run(*pair, status=2)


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
        (b"", [], "0 tokens"),
        (b"w1", [], "1 token,"),
        ("w1 w2".encode("utf-16"), [], "not UTF-8"),
        (b"w1 w2", ["--context", 257], "256 tokens at most"),
        (b"w1 w2", ["--device", "cuda:99"], "no device 'cuda:99'"),
    ],
)
def test_bad_input(run, pair, text, content, args, cause):
    text.write_bytes(content)
    assert cause in run(*pair, *args, status=2)


def test_a_text_from_windows_scores_the_same(run, pair, text):
    before = run(*pair)
    text.write_text(text.read_text().replace(" ", "\n"), encoding="utf-8-sig", newline="\r\n")
    assert run(*pair) == before


def test_the_missing_extra_is_named(run, pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[eval]"' in run(*pair, status=2)


def test_a_formats_missing_library_is_named_before_any_load(run, pair, monkeypatch):
    monkeypatch.delattr(loading.Source, "load")
    monkeypatch.setattr("transformers.quantizers.quantizer_auto_round.is_auto_round_available", lambda: False)
    edit(pair[1], quantization_config={"quant_method": "auto-round", "bits": 4, "group_size": 128})
    assert "pip install 'auto-round" in run(*pair, status=2)


def test_an_fp8_head_with_and_without_rounded_activations(run, pair, tmp_path):
    pytest.importorskip("compressed_tensors", reason="needs the eval extra")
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


@pytest.mark.skipif(not FIXTURES.is_dir(), reason="the shared fixtures are absent")
def test_qwens_fp8_layout(run, text):
    text.write_text("A function definition creates a function object and binds it to a name in the namespace. " * 2)
    (result,) = run(FIXTURES / "tiny-moe/bf16", FIXTURES / "tiny-moe/fp8")["candidates"]
    assert 0 < result["kl"] < 0.01
    assert result["top1"] > 0.8
