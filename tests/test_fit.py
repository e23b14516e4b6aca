"""`fit`: its estimates against transformers, its budgets, and the files that it writes."""

import json
import os
import random
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import scoring
import tiny
import torch
from flags import with_defaults
from oracles import contents, decompressed

import ckpt_surgeon as cs
from ckpt_surgeon.analysis import speed
from ckpt_surgeon.analysis.lineage import fingerprint
from ckpt_surgeon.analysis.summary import bytes_per_token
from ckpt_surgeon.calibration.sample import sample_of
from ckpt_surgeon.core.text import Calibration
from ckpt_surgeon.fitting import baselines, measurements, sensitivity
from ckpt_surgeon.fitting.budget import budget_of
from ckpt_surgeon.fitting.choices import list_units
from ckpt_surgeon.fitting.samples import divide_text

RELEASED = Path(__file__).parent / "released"
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "max_position_embeddings": 64}
TOKENS = 1024


def write_text(path, words, seed=0):
    path.write_text(" ".join(random.Random(seed).choices(scoring.WORDS, k=words)))
    return path


def write_prose(path):
    """The kind of text that the shared fixtures were trained on."""
    path.write_text(topics["specialnames"])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A float32 model, so that no rounding in its arithmetic hides a small KL, and a release of it."""
    home = tmp_path_factory.mktemp("fit")
    scoring.write_model_with_small_projections(home / "model", **SHAPE)
    cs.save(cs.quantize(cs.open(home / "model"), "attention,mlp", "int8", group_size=-1), home / "release")
    write_text(home / "text.txt", 4000)
    return home


@pytest.fixture(autouse=True)
def own_cache_and_short_curve(home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    monkeypatch.setattr(baselines, "_CURVE_POINTS", 4)


@pytest.fixture
def fit(cli, home):
    def run(*options, source=home / "model", text=home / "text.txt", status=0):
        data = ["--calibration", text, "--calibration-tokens", TOKENS, "--device", "cpu"]
        result = cli("fit", source, *with_defaults(options, *data), "--json", status=status)
        return result.error if status else result.json["fit"]

    return run


def smallest(error):
    return int(error.split("The smallest that can is ")[1].split()[0])


def stored_bytes(folder):
    return sum(tensor.nbytes for tensor in tiny.load(folder).values())


def samples_of(folder, text, tokens=TOKENS):
    return divide_text(cs.open(folder), [], Calibration((text,), tokens))


def test_a_dry_run_names_a_release_that_nothing_is_taken_from(fit, cli, home):
    options = ["--size", "1GB", "--with", home / "release", "--dry-run", "--calibration-tokens", TOKENS]
    shown = cli("fit", home / "model", "--calibration", home / "text.txt", *options, status=0).out
    assert "nothing is taken from release" in shown


def test_each_units_estimate_is_the_kl_that_transformers_gives(fit, home, tmp_path):
    fit("--size", "1MB", "--with", home / "release", "--measurements", tmp_path / "m.json", "--dry-run")
    costs = json.loads((tmp_path / "m.json").read_text())["kl"]
    windows = [window.tolist() for window in samples_of(home / "model", home / "text.txt").probes.windows]
    reference, release = scoring.load(home / "model"), cs.open(home / "release")
    for unit, members in {
        "model.layers.0.qkv_proj": "layers.0.self_attn.[qkv]_proj",
        "model.layers.0.mlp.down_proj": "layers.0.mlp.down_proj",
        "model.layers.1.self_attn.o_proj": "layers.1.self_attn.o_proj",
        "model.layers.1.gate_up_proj": "layers.1.mlp.gate_proj,layers.1.mlp.up_proj",
    }.items():
        changed = scoring.load(home / "model")
        for module in release.select(members):
            changed.get_submodule(module.name).weight.data = torch.from_numpy(module.values())
        kl = np.concatenate(list(scoring.exact(reference, changed, windows)), axis=1)[1].mean()
        (estimate,) = [cost for choice, cost in costs[unit].items() if choice.startswith("release")]
        assert estimate == pytest.approx(kl, rel=0.3), unit


@pytest.mark.slow
def test_a_build_is_scored_beats_the_fixed_recipe_and_is_rebuilt_by_its_recipe(fit, cli, home, tmp_path, monkeypatch):
    fixed = cs.quantize(cs.open(home / "model"), "attention", "fp8-channel")
    fixed = cs.quantize(fixed, "mlp", "int4", group_size=64, calibration=home / "text.txt", calibration_tokens=TOKENS)
    cs.save(fixed, tmp_path / "fixed")
    report = fit("--size", fixed.nbytes, "-o", tmp_path / "out", "--plot", tmp_path / "plot.svg")
    assert 0.97 * fixed.nbytes < stored_bytes(tmp_path / "out") == report["bytes"] <= fixed.nbytes
    assert "INT4, FP8 attention" in (tmp_path / "plot.svg").read_text()

    reference, windows = scoring.load(home / "model"), samples_of(home / "model", home / "text.txt").held_out.windows

    def kl(folder):
        model = scoring.load(home / "model")
        model.load_state_dict(decompressed(folder), strict=False)
        return np.concatenate(list(scoring.exact(reference, model, [w.tolist() for w in windows])), axis=1)[1].mean()

    assert report["held_out"]["kl"] == pytest.approx(kl(tmp_path / "out"), rel=0.02)
    assert report["predicted"]["kl"] == pytest.approx(report["held_out"]["kl"], rel=0.35)
    assert report["held_out"]["kl"] < kl(tmp_path / "fixed")

    monkeypatch.setattr(sensitivity, "measure", None)
    recipe = tmp_path / "out/fit-recipe.toml"
    for path in (tmp_path / "out").iterdir():
        assert home.name.encode() not in path.read_bytes() and b"text.txt" not in path.read_bytes(), path
    cli("run", recipe, "-o", tmp_path / "again", status=0)
    assert cs.diff(tmp_path / "out", tmp_path / "again")["identical"]
    assert cs.verify(tmp_path / "out")["ok"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert "Replace it with the path" in cli("run", recipe, "-o", tmp_path / "elsewhere").error
    edited = re.sub("@model-[0-9a-f]+", str(home / "model"), recipe.read_text())
    (tmp_path / "edited.toml").write_text(re.sub("@text-[0-9a-f]+", str(home / "text.txt"), edited))
    cli("run", tmp_path / "edited.toml", "-o", tmp_path / "elsewhere", "--dry-run", status=0)
    cs.save(cs.quantize(cs.open(tmp_path / "out"), "mlp", "bf16"), tmp_path / "later")
    assert not (tmp_path / "later/fit-recipe.toml").exists()


def test_other_budgets_need_no_run_and_more_bytes_are_never_worse(fit, monkeypatch):
    least = smallest(fit("--size", 1, "--dry-run", status=2))
    assert smallest(fit("--size", least - 1, "--dry-run", status=2)) == least
    assert fit("--size", least, "--dry-run")["bytes"] == least
    monkeypatch.setattr(sensitivity, "measure", None)
    assert "no device" in fit("--size", least, "--dry-run", "--device", "cuda:99", status=2)
    report = fit("--size", least + 9000, "--dry-run")
    assert not report["measured_now"] and least < report["bytes"] <= least + 9000
    curve = [point["kl"] for point in report["curve"]]
    assert curve == sorted(curve, reverse=True) and curve[0] > report["predicted"]["kl"] > curve[-1] == 0


def test_memory_counts_what_inspect_shows_and_keep_pins(fit, home, out):
    load = ["--context", 64, "--streams", 3, "--allowance", "1MB", "--keep", "layers.0.self_attn.k_proj"]
    least = smallest(fit("--memory", "1MB", *load, "--dry-run", status=2))
    report = fit("--memory", least + 5000, *load, "-o", out)
    assert report["memory"] == cs.inspect(out, context=64, streams=3, allowance="1MB")["memory"]
    assert least < report["memory"]["total"] <= least + 5000
    assert {module.label for module in cs.open(out).select("layers.0.self_attn.[qkv]_proj")} == {"F32"}


def test_a_tied_head_is_stored_again_only_to_save_reads(fit, tmp_path, out):
    source = scoring.write_model(tmp_path / "tied", tie_word_embeddings=True, **SHAPE)
    size = smallest(fit("--size", 1, "--dry-run", source=source, status=2))
    step = smallest(fit("--per-token", 1, "--dry-run", source=source, status=2))
    assert smallest(fit("--per-token", step, "--size", size, "--dry-run", source=source, status=2)) > step
    assert fit("--per-token", step, "-o", out, source=source)["bytes"] > size
    assert bytes_per_token(cs.open(out)) <= step and cs.open(out).modules["lm_head"].label == "INT2 g64"


def test_python_and_recipes_take_modules_of_a_release_unchanged(cli, home, tmp_path):
    shutil.copytree(home / "release", tmp_path / "release")
    settings = {"size": "125kB", "calibration": str(home / "text.txt"), "calibration_tokens": TOKENS}
    file = tmp_path / "m.json"

    def fitted():
        return cs.fit(cs.open(home / "model"), releases=[cs.open(tmp_path / "release")], measurements=file, **settings)

    with pytest.raises(cs.SurgeonError, match="could break the budget"):
        cs.save(fitted(), tmp_path / "out", tp=2)
    stored = json.loads(file.read_text())
    costs = stored["kl"]["model.layers.1.gate_up_proj"]
    costs |= {choice: 0.0 if choice.startswith("release") else 1.0 for choice in costs}
    file.write_text(json.dumps(stored))
    cs.save(fitted(), tmp_path / "out")
    name = "model.layers.1.mlp.up_proj.weight_packed"
    assert torch.equal(tiny.load(tmp_path / "out")[name], tiny.load(home / "release")[name])
    assert 'release1 = "@model-' in (tmp_path / "out/fit-recipe.toml").read_text()

    keys = "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())
    (tmp_path / "r.toml").write_text(
        f'[sources]\nmodel = {json.dumps(str(home / "model"))}\nint8 = "release"\n'
        f'[[pass]]\nname = "fit"\nreleases = ["int8"]\nmeasurements = "m.json"\n{keys}\n'
    )
    cli("run", tmp_path / "r.toml", "-o", tmp_path / "run", status=0)
    assert cs.diff(tmp_path / "out", tmp_path / "run")["identical"]


def test_a_source_within_the_budget_is_copied(cli, home, out):
    options = ["--calibration", home / "text.txt", "--calibration-tokens", TOKENS, "-o", out]
    result = cli("fit", home / "model", "--size", "1GB", *options, status=0)
    assert "within the budget as it is" in result.err and "held-out tokens" in result.out
    assert cs.diff(home / "model", out)["identical"]


@pytest.mark.parametrize("words", [100, 700, 2500, 40_000])
def test_no_held_out_window_is_rounded_or_measured_on(home, tmp_path, words):
    text = write_text(tmp_path / "text.txt", words)
    samples = samples_of(home / "model", text)
    of_build = sample_of(cs.open(home / "model"), Calibration((text,)), samples.tokens).windows
    assert list(map(torch.Tensor.tolist, of_build)) == list(map(torch.Tensor.tolist, samples.rounding.windows))
    assert bool(samples.warnings) == any(samples.probes.windows[0].equal(window) for window in of_build)
    seen = " ".join(str(window.tolist())[1:-1] for window in (*of_build, *samples.probes.windows))
    assert samples.held_out.windows and not any(
        str(window.tolist()[:8])[1:-1] in seen for window in samples.held_out.windows
    )


def test_a_text_that_repeats_itself_gives_no_score(cli, home, tmp_path, out):
    (tmp_path / "same.jsonl").write_text(40 * (json.dumps({"text": " ".join(scoring.WORDS)}) + "\n"))
    options = ["--size", "110kB", "--calibration", tmp_path / "same.jsonl", "-o", out, "--json"]
    report = cli("fit", home / "model", *options, status=0).json
    assert report["written"] and report["fit"]["held_out"] is None
    assert any("none of it was held out" in note for note in report["notes"])
    assert any("The predicted KL is too low" in note for note in report["notes"])


def test_refusals_come_before_the_model_runs(fit, home, tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "measure", None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before, size = contents(home / "model"), ["--size", "110kB"]
    (tmp_path / "notes.json").write_text('{"format": "mine", "version": 1}')
    (tmp_path / "link.json").symlink_to(tmp_path / "elsewhere.json")
    for options, message in [
        (["--dry-run"], "needs a budget"),
        (size, "Missing option '-o'"),
        (["--size", "big", "--dry-run"], "--size must be"),
        (["--size", "4.4", "--dry-run"], "as in 4.4GB"),
        (["--size", "21", "--dry-run"], "write 21GB"),
        (["--min-speed", 50, "--dry-run"], "--min-speed needs the --gpu"),
        (["--min-speed", "nan", "--gpu", "spark", "--dry-run"], "--min-speed must be"),
        (["--min-speed", 0, "--dry-run"], "needs a budget"),
        ([*size, "--context", 64, "--dry-run"], "--context goes with --memory"),
        ([*size, "--keep", "atention", "--dry-run"], "Did you mean 'attention'"),
        ([*size, "--keep", "mlp", "--dry-run"], "cannot be met"),
        ([*size, "-o", home / "release"], "exists"),
        ([*size, "-o", home / "release", "--force", "--with", home / "release"], "is the input"),
        ([*size, "--dry-run", "--plot", tmp_path / "plot.gif"], ".png or .svg"),
        ([*size, "--dry-run", "--measurements", home / "model/m.json"], "lies inside the input"),
        ([*size, "--dry-run", "--measurements", home / "text.txt"], "different files"),
        ([*size, "--dry-run", "--measurements", tmp_path / "notes.json"], "not a file of measurements"),
        ([*size, "--dry-run", "--measurements", tmp_path / "link.json"], "is a link"),
        ([*size, "--dry-run", "--measurements", RELEASED / "measurements-v1.json"], "another model"),
        ([*size, "-o", tmp_path / "out", "--measurements", tmp_path / "out/m.json"], "inside the output"),
    ]:
        assert message in fit(*options, status=2), options
    assert contents(home / "model") == before
    assert sorted(os.listdir(tmp_path)) == ["link.json", "notes.json"]  # noqa: PTH208


def test_measurements_belong_to_one_text_and_grow_with_the_choices(fit, home, tmp_path):
    options = ["--size", "110kB", "--dry-run", "--measurements", tmp_path / "m.json"]
    alone = fit(*options)
    assert "another text" in fit(*options, text=write_text(tmp_path / "other.txt", 4000, seed=1), status=2)
    added = fit(*options, "--with", home / "release")
    assert added["measured_now"] and added["fixed_recipes"] == alone["fixed_recipes"]
    assert added["releases"][0]["bytes"] == stored_bytes(home / "release")
    assert not fit(*options, "--with", shutil.copytree(home / "release", tmp_path / "moved"))["measured_now"]


def test_measurements_that_know_their_model_by_a_sample_are_used_only_by_name(fit, cli, home, tmp_path):
    path, options = tmp_path / "m.json", ("--size", "1GB", "--dry-run")
    shutil.copy(fit(*options)["measurements"], path)
    known = measurements.read_measurements(path)
    known.model = measurements.sampled_fingerprint(cs.open(home / "model"))
    measurements.write_measurements(path, known)
    data = "--calibration", home / "text.txt", "--calibration-tokens", TOKENS, "--device", "cpu"
    result = cli("fit", home / "model", *data, *options, "--measurements", path, "--json", status=0)
    assert not result.json["fit"]["measured_now"] and "only by the first values" in result.err


@pytest.mark.parametrize("dialect", ["bf16", "fp8"])
def test_a_change_to_the_last_byte_of_an_expert_or_a_norm_is_another_model(tmp_path, dialect):
    source = cs.open(scoring.write_tiny(tmp_path / "source", tiny.make(dialect, "moe")))
    experts = [module for _, module in sorted(source.modules.items()) if module.role == "routed-experts"]
    norm = next(module for module in source.modules.values() if module.role == "norm")
    seen = {fingerprint(source)}
    for module in (max(experts, key=lambda module: module.place.expert or 0), norm):
        weight = module.weight
        offset = weight.origin.offset + weight.nbytes - 1
        with Path(weight.origin.file.path).open("r+b") as file:
            file.seek(offset)
            byte = file.read(1)[0]
            file.seek(offset)
            file.write(bytes([byte ^ 1]))
        seen.add(fingerprint(cs.open(tmp_path / "source")))
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("engine", "drafts", "wanted"),
    [
        ("vllm", 0, ["--max-model-len 48"]),
        ("vllm", 1, ["--max-model-len 48", '"num_speculative_tokens": 1']),
        ("sglang", 3, ["--context-length 48", "--speculative-num-steps 3", "--speculative-num-draft-tokens 4"]),
    ],
)
def test_the_serve_command_keeps_to_the_load_that_was_counted(cli, tmp_path, out, monkeypatch, engine, drafts, wanted):
    monkeypatch.setattr(sensitivity, "measure", lambda *_: ({}, None, []))
    source = scoring.write_tiny(tmp_path / "source", tiny.make("bf16", "moe"))
    text = ["--calibration", write_text(tmp_path / "text.txt", 1200), "--measurements", tmp_path / "m.json"]
    load = ["--memory", "10GB", "--context", 48, "--drafts", drafts, "--engine", engine]
    command = cli("fit", source, *text, *load, "-o", out, "--dry-run", "--json", status=0).json["serve"]["command"]
    assert all(words in command for words in wanted)
    assert ("--speculative" in command) == bool(drafts)


@pytest.mark.parametrize(("context", "is_too_long"), [(64, False), (65, True)])
def test_a_context_beyond_the_models_is_warned_of(cli, tmp_path, out, monkeypatch, context, is_too_long):
    monkeypatch.setattr(sensitivity, "measure", lambda *_: ({}, None, []))
    source = scoring.write_tiny(tmp_path / "source", tiny.make("bf16", "llama"))
    config = json.loads((source / "config.json").read_text()) | {"max_position_embeddings": 64}
    (source / "config.json").write_text(json.dumps(config))
    text = ["--calibration", write_text(tmp_path / "text.txt", 1200), "--measurements", tmp_path / "m.json"]
    result = cli("fit", source, *text, "--memory", "10GB", "--context", context, "-o", out, "--dry-run", "--json")
    for shown in (result.err, " ".join(result.json["serve"]["cautions"])):
        assert ("longer than the model's 64" in shown) == is_too_long
    assert result.json["fit"]["memory"]["context"] == 64 and "--max-model-len 64 " in result.json["serve"]["command"]


def test_a_released_file_of_measurements_opens(tmp_path):
    known = measurements.read_measurements(RELEASED / "measurements-v1.json")
    assert known.kl["lm_head"]["INT4 g32"] > known.kl["lm_head"]["INT8 channel"] > 0
    assert known.acceptance is not None and known.acceptance_lost
    text = (RELEASED / "measurements-v1.json").read_text()
    (tmp_path / "next.json").write_text(text.replace('"version": 1', '"version": 2'))
    with pytest.raises(cs.SurgeonError, match="has version 2"):
        measurements.read_measurements(tmp_path / "next.json")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dialect"), [*((family, "bf16") for family in tiny.FAMILIES), ("moe", "fp8")])
def test_every_family_is_fitted_whole(cli, home, tmp_path, out, family, dialect):
    source = scoring.write_tiny(tmp_path / "source", tiny.make(dialect, family))
    text = ["--calibration", write_text(tmp_path / "text.txt", 1200), "--calibration-tokens", 256]
    least = smallest(cli("fit", source, "--size", 1, *text, "--dry-run").error)
    facts = cli("fit", source, "--size", least * 11 // 10, *text, "-o", out, "--json", status=0).json
    report = facts["fit"]
    assert least < stored_bytes(out) == report["bytes"] <= least * 11 // 10
    assert not any("cannot be measured" in note for note in facts["notes"])
    assert any("MTP head cannot be run" in note for note in facts["notes"]) == (family == "nemotron")
    assert report["predicted"]["kl"] / 3 < report["held_out"]["kl"] < report["predicted"]["kl"] * 3
    assert not [finding for finding in cs.check(out)["findings"] if finding["severity"] == "error"]


@pytest.mark.slow
def test_trained_releases_are_mixed_with_layers_rounded_here(cli, shared, tmp_path, out):
    fixtures, file = shared / "fixtures/tiny-moe", tmp_path / "m.json"
    write_prose(tmp_path / "text.txt")
    options = [fixtures / "bf16", "--with", fixtures / "int4", "--with", fixtures / "fp8", "--size", "9MB", "--json"]
    options += ["--calibration", tmp_path / "text.txt", "--calibration-tokens", 1024, "--measurements", file]
    int4, fp8 = cli("fit", *options, "--dry-run", status=0).json["fit"]["releases"]
    assert int4["kl"] > 2 * fp8["kl"] > 0

    stored = json.loads(file.read_text())
    for layer, release in ((0, "int4"), (1, "fp8")):
        key = f"release {fingerprint(cs.open(fixtures / release))[:16]}"
        costs = stored["kl"][f"model.language_model.layers.{layer}.experts"]
        costs |= {choice: float(choice != key) * 10 + 1e-9 for choice in costs}
    file.write_text(json.dumps(stored))
    report = cli("fit", *options, "-o", out, status=0).json["fit"]
    assert stored_bytes(out) == report["bytes"] <= 9_000_000
    for layer, release in ((0, "int4"), (1, "fp8")):
        name = f"model.language_model.layers.{layer}.mlp.experts.3.up_proj"
        assert np.array_equal(cs.open(out).modules[name].values(), cs.open(fixtures / release).modules[name].values())
    scored = report["held_out"]
    assert scored["kl"] < 0.01 and scored["mtp_acceptance"] > scored["mtp_acceptance_of_source"] - 0.03


@pytest.mark.slow
def test_a_release_that_spoils_the_mtp_head_loses_acceptance_and_is_not_taken(cli, shared, tmp_path):
    source, name = cs.open(shared / "fixtures/tiny-dense/bf16"), "mtp.layers.0.self_attn.o_proj"
    spoiled = cs.map_weights(source, name, lambda rows: -4 * rows, name="spoil")
    cs.save(cs.quantize(spoiled, "mtp", "int4"), tmp_path / "release")
    write_prose(tmp_path / "text.txt")
    options = ["--calibration", tmp_path / "text.txt", "--calibration-tokens", 512, "--allow-different-model"]
    options += ["--with", tmp_path / "release", "--measurements", tmp_path / "m.json", "--dry-run", "--json"]
    report = cli("fit", source.label, "--size", source.nbytes // 2, *options, status=0).json["fit"]
    stored = json.loads((tmp_path / "m.json").read_text())
    losses = stored["acceptance_lost"][name]
    (of_release,) = [loss for choice, loss in losses.items() if choice.startswith("release")]
    assert of_release > 0.05 > losses["INT4 g128"]
    assert [choice["from"] for choice in report["choices"] if choice["unit"] == name] == [None]


@pytest.fixture
def instant_processor(monkeypatch):
    """The processor decides the step of a model this small."""
    monkeypatch.setitem(speed.PROCESSOR, "step", 0)


def test_no_speed_is_bought_that_the_processor_cannot_deliver(fit, home):
    assert "CPU sets that limit" in fit("--min-speed", 1000, "--gpu", "spark", "--dry-run", status=2)
    assert fit("--size", "1GB", "--gpu", "spark", "--dry-run")["bytes"] == cs.open(home / "model").nbytes


def test_a_speed_is_a_budget_whose_refusal_names_the_most(fit, home, out, instant_processor):
    on_spark = ["--gpu", "spark", "--dry-run"]
    error = fit("--min-speed", 1e6, *on_spark, status=2)
    most = float(re.search(r"The highest possible is ([0-9.]+) tokens", error)[1])
    assert "cannot be met" in fit("--min-speed", most + 0.2, *on_spark, status=2)
    own = cs.inspect(home / "model", gpu="spark")["tokens_per_second"]
    assert own < most <= fit("--min-speed", most, *on_spark)["tokens_per_second"]
    wanted = (own + 3 * most) / 4
    report = fit("--min-speed", wanted, "--gpu", "spark", "-o", out)
    assert wanted <= report["tokens_per_second"] == cs.inspect(out, gpu="spark")["tokens_per_second"] < most


def test_the_hybrid_among_the_fixed_recipes_is_the_plain_one_where_layers_are_dense_too(made):
    source = cs.open(made("bf16", "deepseek"))
    menu, budget = list_units(source, [], 0, False), budget_of(source, "1GB", None, None, None, None, 0, None)
    plain = baselines.point(menu, baselines.plain_hybrid(menu, source), 0)
    assert {"name": "hybrid", **plain} in baselines.comparisons(menu, budget, source, [])["fixed_recipes"]


def test_with_a_gpu_the_default_is_no_slower_than_the_hybrid_and_says_what_that_costs(
    fit, cli, home, instant_processor
):
    options = ["--size", "1GB", "--gpu", "spark", "--dry-run"]
    report = fit(*options)
    assert report["step_ms"] <= report["hybrid"]["step_ms"] < report["at_any_speed"]["step_ms"]
    assert report["hybrid"]["kl"] >= report["predicted"]["kl"] > report["at_any_speed"]["kl"] == 0
    assert fit(*options, "--min-speed", 0)["bytes"] == cs.open(home / "model").nbytes
    shown = cli("fit", home / "model", "--calibration", home / "text.txt", "--calibration-tokens", TOKENS, *options)
    assert "What 'hybrid' builds" in shown.out and "With --min-speed 0" in shown.out
    assert len((shown.out + shown.err).splitlines()) <= 24


@pytest.mark.slow
def test_dropping_the_tower_and_the_mtp_head_frees_their_bytes_with_the_same_measurements(cli, tmp_path, out):
    source = scoring.write_tiny(tmp_path / "source", tiny.make("bf16", "moe"))
    options = [source, "--calibration", write_text(tmp_path / "text.txt", 5000), "--calibration-tokens", 256, "--json"]
    dropping = ["--text-only", "--mtp", "none"]
    least, less = (smallest(cli("fit", *options, *more, "--size", 1, "--dry-run").error) for more in ([], dropping))
    whole = cli("fit", *options, "--size", least, "--dry-run", status=0).json["fit"]
    assert less < least - sum(module.nbytes for module in cs.open(source).select("vision"))

    facts = cli("fit", *options, *dropping, "--size", least, "-o", out, status=0).json
    report = facts["fit"]
    assert not report["measured_now"] and report["predicted"]["kl"] < whole["predicted"]["kl"]
    assert less < stored_bytes(out) == report["bytes"] <= least
    assert not [name for name in tiny.load(out) if "visual" in name or "mtp" in name]
    assert report["predicted"]["kl"] / 3 < report["held_out"]["kl"] < report["predicted"]["kl"] * 3
    assert "--speculative" not in facts["serve"]["command"] and not cs.check(out)["findings"]
    cli("run", out / "fit-recipe.toml", "-o", tmp_path / "again", status=0)
    assert cs.diff(out, tmp_path / "again")["identical"]
    settings = {"calibration": tmp_path / "text.txt", "calibration_tokens": 2048, "text_only": True, "mtp": "none"}
    cs.save(cs.fit(cs.open(source), size=least, tune=True, **settings), tmp_path / "tuned")
    assert stored_bytes(tmp_path / "tuned") == report["bytes"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_measures_what_a_cpu_does(cli, tmp_path):
    source = scoring.write_tiny(tmp_path / "source", tiny.make("bf16", "moe"))
    release = scoring.write_tiny(tmp_path / "release", tiny.make("fp8", "moe"))
    options = [source, "--with", release, "--size", cs.open(source).nbytes // 2, "--json"]
    options += ["--calibration", write_text(tmp_path / "text.txt", 6000), "--calibration-tokens", 2048]
    reports = {}
    for device in ("cpu", "cuda"):
        places = ["--measurements", tmp_path / f"{device}.json", "-o", tmp_path / device]
        reports[device] = cli("fit", *options, *places, "--device", device, status=0).json["fit"]
    for key in ("predicted", "held_out"):
        assert reports["cuda"][key]["kl"] == pytest.approx(reports["cpu"][key]["kl"], rel=0.3)
