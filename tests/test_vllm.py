"""Confirms the output in a real vLLM, where one is installed: python -m pytest --noconftest tests/test_vllm.py

It needs only ckpt-surgeon, pytest and vLLM. CKPT_SURGEON_MODEL names a checkpoint of your own to try as well, and
CKPT_SURGEON_VLLM_OPTIONS holds more arguments for vllm.LLM, as JSON. With `-k without_a_gpu`, only the tests run that
need no GPU. They need the official wheel of the newest release that the rules know.
"""

import dataclasses
import json
import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import pytest

import ckpt_surgeon as surgeon
from ckpt_surgeon.analysis.memory import serving_memory
from ckpt_surgeon.core.devices import DEVICES
from ckpt_surgeon.engines.serve import Load

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")

# One process for each model, since vLLM does not give its memory back.
_SCORE = """
import json, sys
from vllm import LLM, SamplingParams
folder, prompt, options = sys.argv[1], json.loads(sys.argv[2]), json.loads(sys.argv[3])
# With a fixed cache, the share of memory is only a check at start-up, and the default fails on unified memory.
usual = dict(enforce_eager=True, max_model_len=256, max_num_seqs=1, enable_prefix_caching=False,
             kv_cache_memory_bytes=2 << 30, gpu_memory_utilization=0.1, language_model_only=True,
             disable_log_stats=False)
llm = LLM(folder, **usual | options)
(scored,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0))
llm.generate([prompt], SamplingParams(temperature=0, max_tokens=48, ignore_eos=True))
counts = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
result = {kind: counts.get(f"vllm:spec_decode_num_{kind}_tokens", 0) for kind in ("draft", "accepted")}
result["logprobs"] = [p[t].logprob for t, p in zip(scored.prompt_token_ids[1:], scored.prompt_logprobs[1:])]
print("\\nRESULT", json.dumps(result), flush=True)
"""
_SCRIPTS = Path(__file__).parents[1] / "scripts"
_MTP = {"method": "mtp", "num_speculative_tokens": 2}
_LARGEST_GAP = 0.1  # Misplaced scales give about 0.4.


def score(folder, prompt, with_mtp):
    options = json.loads(os.environ.get("CKPT_SURGEON_VLLM_OPTIONS", "{}"))
    drafting = _MTP | options.pop("speculative_config", {})
    options["speculative_config"] = drafting if with_mtp else None
    command = [sys.executable, "-c", _SCORE, folder, json.dumps(prompt), json.dumps(options)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "RESULT" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(done.stdout.rpartition("RESULT")[2].splitlines()[0])


def gap(one, other):
    return fmean(abs(a - b) for a, b in zip(one["logprobs"], other["logprobs"], strict=True))


def with_some_signs_flipped(rows):
    """What misplaced scales do to a weight, since about half of them are negative."""
    rows[::2] *= -1
    return rows


def test_a_hybrid_scores_like_its_decoded_twin(tmp_path):
    """The pair's experts are one group wide, which vLLM's Marlin kernel gets wrong unless the build regroups them."""
    subprocess.run([sys.executable, _SCRIPTS / "synthetic.py", tmp_path, "--size", "narrow"], check=True)
    hybrid = surgeon.hybrid(surgeon.open(tmp_path / "int4"), surgeon.open(tmp_path / "fp8"))
    twin = surgeon.quantize(hybrid, "*", "bf16")
    surgeon.save(hybrid, tmp_path / "hybrid")
    surgeon.save(twin, tmp_path / "twin")
    surgeon.save(surgeon.map_weights(twin, "experts.*.up_proj", with_some_signs_flipped, name="x"), tmp_path / "wrong")
    prompt = {"prompt_token_ids": [7 * i % 500 for i in range(128)]}
    ours, twin, wrong = (score(tmp_path / name, prompt, with_mtp=True) for name in ("hybrid", "twin", "wrong"))
    print(f"The gap to the twin is {gap(ours, twin):.3f}, and with wrong experts {gap(wrong, twin):.3f}.")
    assert gap(wrong, twin) > 2 * _LARGEST_GAP, "this test would not notice wrong experts"
    # The twin holds the same weights, so only rounded activations may part the two.
    assert gap(ours, twin) < _LARGEST_GAP and ours["draft"] > 0


@pytest.mark.skipif("CKPT_SURGEON_MODEL" not in os.environ, reason="CKPT_SURGEON_MODEL is not set")
def test_your_checkpoint_reads_english_and_accepts_drafts():
    folder = os.environ["CKPT_SURGEON_MODEL"]
    has_head = any(module.place.mtp for module in surgeon.open(folder).modules.values())
    text = "A function definition creates a function object and binds it to a name in the current namespace. " * 2
    result = score(folder, text, has_head)
    assert -sum(result["logprobs"]) / len(result["logprobs"]) < 5
    assert not has_head or result["accepted"] > 0.2 * result["draft"]


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """A small hybrid whose layers have the caches of Qwen3.5-35B-A3B."""
    folder, synthetic = tmp_path_factory.mktemp("long"), runpy.run_path(_SCRIPTS / "synthetic.py")
    size = dataclasses.replace(synthetic["SIZES"]["tiny"], heads=16, key_value_heads=2, linear_heads=32)
    synthetic["write_pair"](folder, size)
    hybrid = surgeon.hybrid(surgeon.open(folder / "int4"), surgeon.open(folder / "fp8"))
    surgeon.save(surgeon.set_config(hybrid, {"max_position_embeddings": 262_144}), folder / "hybrid")
    return surgeon.open(folder / "hybrid")


def test_printed_commands_pass_the_parser_and_the_planner_without_a_gpu(long_model, tmp_path):
    """The engine is taken to use all of its allowance, less what rounding the share to 0.1% may lose."""

    def binding(gpu=None):
        return serving_memory(long_model.for_target(gpu=gpu), Load(131_072))

    loads = [
        {"gpu": "h100", "memory": binding("h100").total, "context": 131_072},
        {"gpu": "spark", "memory": binding().total},
        {"gpu": "rtx4090", "memory": binding().total, "streams": 3, "drafts": 0},
        {"gpu": "h100", "memory": binding("h100").total, "context": 200_000},  # which fits only with an FP8 cache
        {"memory": binding().total, "context": 131_072},
        {"memory": binding().total - binding().allowance, "context": 131_072, "allowance": 0},  # no block to spare
        {"gpu": "spark"},
        {},
    ]
    cases = []
    for load in loads:
        device = DEVICES[load.get("gpu", "h100")].memory
        command = surgeon.inspect(long_model, serve=True, **load)["serve"]["command"]
        engine = load.get("allowance", binding(load.get("gpu")).allowance) - 600_000_000 - device // 1000
        taken = serving_memory(long_model, Load(drafts=load.get("drafts"))).weights + engine
        cases.append({"command": command, "device": device, "taken": taken})
    by_share, by_bytes = cases[0]["command"], cases[5]["command"]
    controls = [
        re.sub(r"--max-num-seqs \d+", "", by_share),
        by_share.replace("131072", "150000"),
        re.sub(r"(?<=-bytes )\d+", lambda cache: str(int(cache[0]) - 1), by_bytes),
    ]
    (tmp_path / "cases.json").write_text(json.dumps(cases + [cases[0] | {"command": each} for each in controls]))
    planner = [sys.executable, _SCRIPTS / "vllm_planner.py", tmp_path / "cases.json"]
    done = subprocess.run(planner, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    *plans, without_sequences, longer, smaller = map(json.loads, re.findall(r"(?m)^RESULT (.*)", done.stdout))

    assert "max_num_seqs (1024) exceeds" in without_sequences["refused"] and "max seq len" in longer["refused"]
    assert smaller["preemptions"] > 0
    for load, case, plan in zip(loads, cases, plans, strict=True):
        assert plan.get("preemptions") == 0, (case["command"], plan)
        fp8 = "--kv-cache-dtype" in case["command"]
        ours = serving_memory(long_model, Load(plan["context"], drafts=load.get("drafts"), fp8_cache=fp8))
        assert plan["cache_for_one_stream"] < ours.cache < 1.05 * plan["cache_for_one_stream"]
        assert plan["cache"] + case["taken"] + 600_000_000 <= load.get("memory", 0.8 * case["device"] + 600_000_000)
    assert [plan["context"] for plan in plans[-2:]] == [262_144, 262_144]


def test_a_hybrid_loads_with_the_weights_of_its_twin_without_a_gpu(long_model, tmp_path):
    surgeon.save(surgeon.quantize(long_model, "*", "bf16"), tmp_path / "twin")
    loader = [sys.executable, _SCRIPTS / "vllm_loader.py", tmp_path / "twin", long_model.label]
    done = subprocess.run(loader, capture_output=True, text=True)
    assert done.returncode == 0 and ": right" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
