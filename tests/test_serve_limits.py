"""The limits in the serve command. tests/test_vllm.py puts such commands through vLLM's own parser and planner."""

import json
import shlex
from itertools import pairwise

import drafters
import pytest

import ckpt_surgeon as cs
from ckpt_surgeon.analysis.memory import serving_memory
from ckpt_surgeon.core.devices import DEVICES
from ckpt_surgeon.engines.drafting import drafting
from ckpt_surgeon.engines.serve import Load

# Of Qwen3.5-35B-A3B at 131,072 tokens with two drafts: vLLM 0.36 plans 137 blocks, or 77 in FP8.
# Its scheduler needs 3 more to finish the longest prompt at the first attempt.
BLOCK, FP8_BLOCK = 1088 * 2048 * 11, 2176 * 1024 * 11
CACHE, FP8_CACHE = (137 + 3) * BLOCK, (77 + 3) * FP8_BLOCK


@pytest.fixture
def model(made):
    """Tiny weights with the caches of Qwen3.5-35B-A3B."""
    checkpoint = cs.open(made("fp8"))
    sizes = {"num_hidden_layers": 40, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "linear_key_head_dim": 128}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_value_head_dim": 128}
    sizes |= {"max_position_embeddings": 262_144, "mamba_ssm_dtype": "float32"}
    return checkpoint.changed(config=checkpoint.config | {"text_config": checkpoint.settings | sizes})


def serve(source, **options):
    result = cs.inspect(source, serve=True, **options)["serve"]
    return result | dict(pairwise(shlex.split(result["command"]))) | {"text": " ".join(result["cautions"])}


def test_the_cache_is_what_vllm_needs(model):
    assert [serving_memory(model, Load(131_072, fp8_cache=fp8)).cache for fp8 in (False, True)] == [CACHE, FP8_CACHE]


@pytest.mark.parametrize("gpu", ["h100", "spark", "rtx4090"])
@pytest.mark.parametrize("streams", [1, 40])
def test_a_budget_that_binds_has_a_block_for_each_sequence(model, gpu, streams):
    needed = serving_memory(model.for_target(gpu=gpu), Load(2048, streams=streams))
    found = serve(model, gpu=gpu, memory=needed.total, context=2048, streams=streams)
    assert streams <= int(found["--max-num-seqs"]) <= needed.cache // BLOCK and "fit" not in found["text"]
    assert 0.6e9 <= needed.total - float(found["--gpu-memory-utilization"]) * DEVICES[gpu].memory < 0.8e9


@pytest.mark.parametrize(
    ("gpu", "share", "context"),
    [(None, "0.8", "auto"), ("hopper", "0.9", "auto"), ("spark", "0.8", "262144"), ("spark-64gb", "0.75", "262144")],
)
def test_without_a_budget_the_share_is_safe(model, gpu, share, context):
    found = serve(model, gpu=gpu)
    assert (found["--gpu-memory-utilization"], found["--max-model-len"]) == (share, context)
    assert found["--max-num-seqs"] == "32" and "freeze" not in found["text"]


def test_the_context_is_the_longest_that_inspect_names(model):
    longest = cs.inspect(model, gpu="rtx3060", streams=2)["longest_context"]
    found = serve(model, gpu="rtx3060", streams=2)
    assert int(found["--max-model-len"]) == longest < 262_144 and found["--max-num-seqs"] == "8"


@pytest.mark.parametrize("machine", [{}, {"gpu": "h100"}, {"memory": "40GB"}])
def test_a_context_that_vllm_would_refuse_gives_way_to_the_models_own(model, machine):
    found = serve(model, context=300_000, **machine)
    assert found["--max-model-len"] == "262144" and "300,000 tokens is longer" in found["text"]


def test_a_budget_without_a_device_fixes_the_cache_of_each_gpu(model):
    found = serve(model, memory=model.nbytes + 2 * 4_000_000_000 + CACHE, context=131_072, tp=2, allowance="4GB")
    assert int(found["--kv-cache-memory-bytes"]) == CACHE // 2 + 80_000_000


def test_the_engine_gets_more_memory_for_large_batches_and_for_images(model):
    """With batches of 8,192 tokens on an H100, vLLM took 5.3 GB beside the 35B's weights and cache."""

    def allowance(gpu, **load):
        return serving_memory(model.for_target(gpu=gpu), Load(**load)).allowance

    tower = sum(module.nbytes for module in model.modules.values() if module.role == "vision")
    assert allowance("h100", text_only=True) > 5.3e9 > allowance("spark", text_only=True)
    assert allowance("h100") - allowance("h100", text_only=True) == 2 * tower > 0
    assert allowance("h100", allowance=5) == 5 and allowance("hopper") == allowance("h100")


def test_a_tower_that_is_not_served_takes_no_memory(model):
    text_only = serving_memory(model.for_target(gpu="h100"), Load(131_072, text_only=True))
    without_processor = model.changed(file_changes={"preprocessor_config.json": None})
    found = serve(without_processor, gpu="h100", context=131_072, memory=text_only.total)
    assert "--language-model-only" in found and "fit" not in found["text"]


@pytest.mark.parametrize(("kind", "limit"), [("linear", 524_288), ("dynamic", 524_288), ("yarn", 262_144)])
def test_rope_scaling_lifts_the_limit_where_it_does_in_vllm(model, kind, limit):
    settings = model.settings | {"rope_parameters": {"rope_type": kind, "factor": 2.0}}
    scaled = model.changed(config=model.config | {"text_config": settings})
    assert serve(scaled, gpu="h100", context=600_000)["--max-model-len"] == str(limit)


def test_inspect_warns_of_a_budget_that_the_device_cannot_give(cli, made):
    assert "may freeze" in cli("inspect", made(), "--gpu", "spark", "--memory", "128GB", "--streams", 2, status=0).err
    assert "warning" not in cli("inspect", made(), "--gpu", "spark", status=0).err


def test_a_budget_above_a_sparks_safe_share_is_warned_of(model):
    assert "may freeze" in serve(model, gpu="spark", memory="110GB")["text"]
    assert "may freeze" in serve(model, memory="120GB")["text"]
    assert "only if" in serve(model, memory="24GB", engine="sglang")["text"]


def test_a_budget_above_the_device_is_kept_and_warned_of(model):
    found = serve(model, gpu="rtx4090", memory="48GB")
    assert "can hold" in found["text"] and 40e9 < int(found["--kv-cache-memory-bytes"]) < 44.1e9


def test_a_drafter_counts_with_its_drafts_and_its_own_cache(model, tmp_path):
    drafter = cs.open(drafters.make("dflash").write(tmp_path / "drafter"))
    own, drafts = serving_memory(model, Load(32_768, drafter=drafter)), drafting(drafter).tokens
    with_head = serving_memory(model, Load(32_768, drafts=drafts))
    assert own.drafts == drafts and own.recurrent_state == with_head.recurrent_state
    assert own.kv_cache > serving_memory(model, Load(32_768, drafts=0)).kv_cache
    assert own.weights == model.nbytes + drafter.nbytes - sum(module.nbytes for module in model.mtp_modules)


def test_what_cannot_run_is_not_said_to_fit(cli, model, copy):
    assert cs.inspect(model, gpu="h100", tp=3)["fits"] is False
    too_long = cs.inspect(model, gpu="rtx3060", context=300_000)
    assert too_long["to_fit"] == ["a context of 262,144 tokens (the model's own limit is 262,144)"]
    folder = copy("fp8")
    next(folder.glob("model*.safetensors")).write_bytes(b"cut")
    assert cs.inspect(folder, gpu="h100")["fits"] is None
    assert "24GB" in cli("inspect", folder, "--memory", 24).error


def test_a_head_that_the_command_leaves_off_adds_no_speed(made):
    checkpoint = cs.open(made("bf16"))
    assert cs.inspect(checkpoint, gpu="h100")["speed"]["drafts"] == 2
    assert cs.inspect(cs.drop(checkpoint, "mtp.fc"), gpu="h100")["speed"]["drafts"] == 0


def test_the_command_saves_memory_only_where_it_must_and_says_so(model):
    beside_cache = model.nbytes + serving_memory(model.for_target(gpu="h100"), Load()).allowance
    roomy, tight, hopeless = (
        serve(model, gpu="h100", context=131_072, memory=beside_cache + cache) for cache in (CACHE, CACHE - 1, 1)
    )
    assert "--kv-cache-dtype" not in roomy.keys() | hopeless.keys() and "not expected to start" in hopeless["text"]
    assert hopeless["summary"] == "The model does not fit." and "It serves" in tight["summary"]
    assert tight["--kv-cache-dtype"] == "fp8" and "has an FP8 cache" in tight["text"]


def test_flash_nexts_table_stays_on_disk_if_a_spark_cannot_hold_it(released):
    model = cs.open(released("plain", "flash_next")).for_target(gpu="spark")
    budget = serving_memory(model, Load(64, drafts=0, fp8_cache=True, text_only=True)).total - 1
    assert json.loads(serve(model, memory=budget, context=64)["--engram-config"]) == {"disk_offload": True}
    assert "not expected to start" in serve(model, memory=budget, context=64, engine="vllm@0.32")["text"]


def test_sglangs_share_leaves_the_allowance_free(model):
    found = serve(model, gpu="spark", engine="sglang")
    assert (found["--mem-fraction-static"], found["--max-running-requests"]) == ("0.769", "32")
    needed = serving_memory(model.for_target(gpu="h100"), Load(131_072))
    tight = serve(model, gpu="h100", engine="sglang", context=131_072, memory=needed.total)
    held = float(tight["--mem-fraction-static"]) * DEVICES["h100"].memory
    assert held == pytest.approx(needed.weights + needed.cache, abs=0.0005 * DEVICES["h100"].memory)


def test_advice_for_gpus_that_were_not_named_waits_for_verbose(cli, made):
    usual, verbose = (cli("inspect", made("fp8"), "--serve", *more, status=0).out for more in ([], ["--verbose"]))
    assert "DeepGEMM" not in usual and "- On Hopper, DeepGEMM" in verbose
    assert "needs vLLM 0.21 or later." in usual and "for draft_sample_method" in verbose
    named = serve(made("fp8"), gpu="h100")
    assert named["other_gpus"] == [] and "The command has VLLM_USE_DEEP_GEMM=0, because" in named["text"]
