"""The time of a step against measurements, and what `inspect`, plans and `fit` make of it."""

import json
import re
import sys
from pathlib import Path

import pytest

import ckpt_surgeon as cs
from ckpt_surgeon.analysis import speed
from ckpt_surgeon.dialects.layout import declare
from ckpt_surgeon.fitting.baselines import plain_hybrid
from ckpt_surgeon.fitting.choices import Usage, list_units, total, usage_of
from ckpt_surgeon.fitting.solver import UNLIMITED, allocate, default_aim

SCRIPTS = Path(__file__).parents[1] / "scripts"
sys.path.append(str(SCRIPTS))
from step_cases import CASES, MODELS, checkpoint_of, write_hollow  # noqa: E402


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("hollow")


@pytest.fixture
def hollow(work):
    def write(name, **text_settings):
        folder, settings = work / "-".join([name, *map(str, text_settings.values())]), MODELS[name]
        if text_settings:
            settings = settings | {"text_config": settings["text_config"] | text_settings}
        if not folder.exists():
            write_hollow(folder, settings)
        return folder

    return write


@pytest.mark.slow
def test_steps_that_were_held_out_are_predicted_within_15_percent(work):
    lines = map(json.loads, (SCRIPTS / "step_times.jsonl").read_text().splitlines())
    measured = {line["name"]: line["ms"] for line in lines if "ms" in line}
    held_out = [case for case in CASES if case.held_out and case.name in measured]
    times = [measured[case.name] for case in held_out]
    assert len(times) >= 6 and max(times) >= 4 * min(times)
    for case in held_out:
        facts = cs.inspect(checkpoint_of(case, work), gpu="h100", drafts=case.drafts)
        assert facts["speed"]["step_ms"] == pytest.approx(measured[case.name], rel=0.15), case.name


def test_a_slow_memory_decides_the_step_and_drafts_add_tokens(hollow):
    facts = cs.inspect(hollow("qwen-27b"), gpu="spark")
    at_full_bandwidth = 273e9 / facts["bytes_per_token"]
    assert 0.85 * at_full_bandwidth < facts["speed"]["tokens_per_second_without_drafts"] < at_full_bandwidth
    assert facts["tokens_per_second"] == pytest.approx((1 + 0.7 + 0.49) * 1000 / facts["speed"]["step_ms"])
    plain = cs.inspect(hollow("qwen-27b"), gpu="spark", drafts=0)
    assert plain["tokens_per_second"] == facts["speed"]["tokens_per_second_without_drafts"]
    assert 1.9 < cs.inspect(hollow("qwen-27b"), gpu="spark", tp=2)["tokens_per_second"] / facts["tokens_per_second"] < 2


def test_the_longest_context_is_the_last_that_fits(hollow):
    source = hollow("qwen-4b")
    longest = cs.inspect(source, memory="18GB")["longest_context"]
    at, beyond = (cs.inspect(source, memory="18GB", context=context) for context in (longest, longest + 1))
    assert at["fits"] and at["memory"]["total"] <= 18e9 < beyond["memory"]["total"] and beyond["fits"] is False
    assert at["to_fit"] == [] and at["tokens_per_second"] is None
    ways = " ".join(beyond["to_fit"])
    assert all(way in ways for way in ("FP8 cache", "no vision tower", "no MTP head", f"{longest:,} tokens", "fit"))
    assert cs.inspect(source, memory="18GB", context=longest + 1, drafts=0)["fits"]
    (way,) = cs.inspect(source, gpu="h200", context=262_145)["to_fit"]
    assert way == "a context of 262,144 tokens (the model's own limit is 262,144)"


def test_a_way_to_fit_is_named_only_if_it_suffices(cli, hollow):
    source = hollow("qwen-27b")
    to_quantize, both, more_gpus = cli("inspect", source, "--gpu", "RTX 4090", "--json", status=0).json["to_fit"]
    assert to_quantize.endswith(f"ckpt-surgeon fit {source} --gpu rtx4090 --memory 22709MB --context 4096 -o OUT")
    assert both.startswith("2 GPUs and about") and "--tp 2 " in both and more_gpus == "4 GPUs (--tp 4)"
    assert [cs.inspect(source, gpu="rtx4090", tp=tp)["fits"] for tp in (2, 4)] == [False, True]
    assert "Even 2 bits a weight would not fit" in cli("inspect", source, "--memory", "12GB", status=0).out


def test_several_sources_get_a_row_each(cli, hollow, made):
    sources = [hollow("qwen-27b"), hollow("llama-8b"), made()]
    shown = cli("inspect", *sources, "--gpu", "rtx4090", "--drafts", 1, status=0).out.splitlines()
    assert [row.split()[0] for row in shown[1:4]] == list(map(str, sources))
    assert [row.split()[4] for row in shown[1:4]] == ["no", "yes", "yes"]
    rows = cli("inspect", *sources, "--gpu", "rtx4090", "--json", status=0).json["sources"]
    assert rows[1] == {"source": str(sources[1])} | cli("inspect", sources[1], "--gpu", "rtx4090", "--json").json
    assert "only one source" in cli("inspect", *sources, "--serve").error
    assert "as in 23.5GB" in cli("inspect", *sources, "--memory", 23.5).error


def test_what_is_not_known_is_not_claimed(made, copy):
    of_generation = cs.inspect(made(), gpu="hopper")
    assert of_generation["fits"] is None and of_generation["speed"]["gpu"] == "h100"
    assert "fits" not in cs.inspect(made())
    folder = copy("bf16", "llama")
    config = json.loads((folder / "config.json").read_text())
    del config["num_attention_heads"]
    (folder / "config.json").write_text(json.dumps(config))
    assert [cs.inspect(folder, memory=memory)["fits"] for memory in ("10GB", "1kB")] == [None, False]


def test_a_plan_shows_the_steps_that_inspect_predicts(cli, made, out, monkeypatch):
    monkeypatch.setattr(speed, "PROCESSOR", dict.fromkeys(speed.PROCESSOR, 0))  # It would decide both steps.
    options = [made(), "--select", "experts", "--scheme", "int4", "--group-size", 32, "-o", out]
    steps = cli("quantize", *options, "--json", status=0).json["step_ms"]
    assert [step["gpu"] for step in steps] == ["spark", "h100"]
    for step in steps:
        wanted = [cs.inspect(folder, gpu=step["gpu"])["speed"]["step_ms"] for folder in (made(), out)]
        assert [step["before"], step["after"]] == wanted
    shown = cli("quantize", *options, "--force", "--dry-run", "--gpu", "rtx5090", status=0).out
    assert re.search(r"Speed on rtx5090 .* tokens a second with drafts \([0-9.]+ -> [0-9.]+ ms a step\)", shown)


def menu_with_costly_dense_layers(source):
    """Costs fall fourfold with each bit. A dense weight counts 1,000 times an expert's, so BF16 pays for it."""
    menu = list_units(source, [], 2, False)
    units = []
    for unit in menu.units:
        weights = sum(module.parameters for module in unit.modules)
        harm = weights * (1e-10 if unit.place.role == "routed-experts" else 1e-7) * (not unit.place.mtp)
        units.append(unit.with_costs([harm * 4.0 ** -(8 * c.usage.stored / weights) * c.changes for c in unit.choices]))
    return menu._replace(units=units)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["spark", "rtx5090", "h100"])
def test_at_the_35b_shapes_the_default_is_no_slower_than_the_real_hybrid(hollow, gpu):
    source = cs.open(hollow("qwen-35b", num_experts=256)).for_target(gpu=gpu)
    menu = menu_with_costly_dense_layers(source)
    hybrid = plain_hybrid(menu, source)
    real = usage_of(declare(cs.hybrid(source, quantize_experts=True)), 2)
    assert total(menu, hybrid) == pytest.approx(real, rel=1e-6)
    limits = Usage(23 * 10**9, UNLIMITED, UNLIMITED)
    closest = allocate(menu, limits)
    chosen = total(menu, allocate(menu, *default_aim(menu, limits, closest, hybrid, hold_speed=True)))
    assert chosen.stored <= limits.stored and chosen.time <= real.time < total(menu, closest).time
