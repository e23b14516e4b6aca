"""The estimate of serving memory, and sizes as users write them."""

import json

import pytest

import ckpt_surgeon as cs
from ckpt_surgeon.analysis import memory
from ckpt_surgeon.analysis.summary import bytes_per_token
from ckpt_surgeon.engines.serve import Load
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.family import Draft, Family, Paging
from ckpt_surgeon.units import parse_size, size_at_least


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        (5, 5),
        ("21GB", 21 * 10**9),
        ("20GiB", 20 << 30),
        (" 1.5 mb", 1_500_000),
        ("8.2G", 8_200_000_000),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes_are_read_exactly(text, nbytes):
    assert parse_size(text, "size") == nbytes


@pytest.mark.parametrize("text", ["", "GB", "-1", "1,5GB", "nan", "inf", "12 parsecs", True, "1e999", "9" * 5000])
def test_other_sizes_are_refused(text):
    with pytest.raises(SurgeonError, match="`size` must be"):
        parse_size(text, "size")


def _tensor_bytes(value):
    if isinstance(value, dict):
        return sum(map(_tensor_bytes, value.values()))
    return getattr(value, "nbytes", 0)


@pytest.mark.parametrize("family", ["moe", "llama", "qwen3_moe", "glm", "nemotron", "gemma4"])
def test_kv_cache_is_what_transformers_holds(made, family):
    import tiny
    import torch

    folder = made("bf16", family, mtp=False)
    config = json.loads((folder / "config.json").read_text())
    model = tiny.model_class(config).from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        layers = model(input_ids=torch.zeros(3, 24, dtype=torch.long), use_cache=True).past_key_values.layers

    def held(*names):
        return sum(_tensor_bytes(getattr(layer, name, None)) for layer in layers for name in names)

    estimate = cs.inspect(folder, context=24, streams=3)["memory"]
    assert estimate["kv_cache"] == held("keys", "values") > 0
    assert bool(estimate["recurrent_state"]) == bool(held("recurrent_states"))


def test_latent_attention_caches_its_latent_on_every_rank(made):
    folder = made("bf16", "deepseek", mtp=False)
    one, two = (cs.inspect(folder, context=100, tp=tp)["memory"] for tp in (1, 2))
    assert one["kv_cache"] == 2 * 100 * (128 + 64) * 2
    assert (two["kv_cache"], two["allowance"]) == (2 * one["kv_cache"], 2 * one["allowance"])


def _cache_of_a_stream(checkpoint, context, drafts):
    """Without the null block and the spare state, which vLLM's "maximum concurrency" does not set aside."""
    one, two = (memory.serving_memory(checkpoint, Load(context, drafts, streams)).cache for streams in (1, 2))
    return two - one


@pytest.mark.parametrize(("drafts", "streams_in_a_gibibyte"), [(0, 113.75), (2, 65.0)])
def test_the_cache_is_what_vllm_reports(shared, monkeypatch, drafts, streams_in_a_gibibyte):
    """The figures are the "maximum concurrency" that vLLM 0.32 logs on a CPU: 128 tokens a block, 2 states."""
    monkeypatch.setattr(Family, "paging", lambda *_: Paging(block_multiple=128))
    monkeypatch.setattr(memory, "_STATE_COPIES", 2)
    cache = _cache_of_a_stream(cs.open(shared / "fixtures/tiny-moe/bf16"), 2048, drafts)
    assert (1 << 30) / cache == pytest.approx(streams_in_a_gibibyte, rel=1e-3)


def test_the_cache_of_the_35b_shapes_is_what_cuda_vllm_reports(made):
    """On an H100, vLLM 0.35 logs that 2 GiB hold 90,360 tokens in requests of 32,768."""
    checkpoint = cs.open(made())
    sizes = {"num_hidden_layers": 40, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "linear_key_head_dim": 128}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_value_head_dim": 128}
    config = checkpoint.config | {"text_config": checkpoint.settings | sizes}
    cache = _cache_of_a_stream(checkpoint.changed(config=config), 32768, drafts=0)
    assert (2 << 30) / cache == pytest.approx(90_360 / 32_768, rel=1e-3)


def test_the_cache_of_flash_next_is_what_cuda_vllm_reports(released, monkeypatch):
    """Without prefix caching, vLLM 0.35 keeps one state, and logs that 256 MiB hold 80.25 such requests."""
    monkeypatch.setattr(memory, "_STATE_COPIES", 1)
    cache = _cache_of_a_stream(cs.open(released("plain", "flash_next")), 256, drafts=2)
    assert (256 << 20) / cache == pytest.approx(80.25, rel=2e-3)


@pytest.mark.parametrize("family", ["moe", "llama", "gemma4"])
def test_the_longest_context_fits_and_one_token_more_does_not(made, family):
    checkpoint = cs.open(made("bf16", family))
    most = checkpoint.settings["max_position_embeddings"]
    budget = memory.serving_memory(checkpoint, Load(40, streams=3)).total
    longest = memory.longest_context(checkpoint, budget, Load(streams=3))
    assert 40 <= longest < most and memory.serving_memory(checkpoint, Load(longest + 1, streams=3)).total > budget
    assert memory.longest_context(checkpoint, budget, Load(streams=3, fp8_cache=True)) > longest
    assert [memory.longest_context(checkpoint, budget, Load()) for budget in (checkpoint.nbytes, 1 << 50)] == [0, most]


def test_what_the_engine_does_not_load_takes_no_memory(made):
    checkpoint = cs.open(made())
    lean = memory.serving_memory(checkpoint, Load(drafts=0, text_only=True))
    assert checkpoint.nbytes - lean.weights == sum(m.nbytes for m in checkpoint.select(["mtp", "vision"])) > 0


def test_inspect_shows_the_memory_only_when_asked(cli, made):
    assert "memory" not in cli("inspect", made(), "--json", status=0).json
    facts = cli("inspect", made(), "--streams", 4, "--allowance", "1GiB", "--json", status=0).json
    parts = [facts["memory"][key] for key in ("kv_cache", "recurrent_state", "padding")]
    assert min(parts) > 0 and facts["memory"]["total"] == facts["bytes"] + sum(parts) + (1 << 30)
    assert "for 1 stream of 512 tokens and 2 drafts" in cli("inspect", made(), "--context", 512, status=0).out
    assert "--context must be" in cli("inspect", made(), "--context", 0).error
    assert "no MTP head" in cli("inspect", made("bf16", "llama"), "--drafts", 1).error


def test_a_step_with_drafts_reads_the_heads_again_and_more_experts(made):
    checkpoint = cs.open(made())

    def nbytes(selector):
        return sum(module.nbytes for module in checkpoint.select(selector))

    mtp = nbytes("mtp") - nbytes("mtp:routed-experts") / 2
    # With 2 of 4 experts for each token, 3 tokens reach 7/8 of them.
    more = 2 * (nbytes("lm-head") + mtp) + (7 / 8 - 1 / 2) * nbytes("routed-experts")
    assert bytes_per_token(checkpoint, 2) - bytes_per_token(checkpoint) == more


def test_a_head_that_allows_one_number_of_drafts_is_counted_with_it(made, monkeypatch):
    checkpoint = cs.open(made("bf16", "moe"))
    assert memory.draft_count(checkpoint, None) == 2
    monkeypatch.setattr(type(checkpoint.family), "draft", lambda *_: Draft("dspark", 5))
    assert memory.draft_count(checkpoint, None) == 5


@pytest.mark.parametrize("nbytes", [0, 999, 1000, 1001, 999_999, 4_020_000_000, 4_020_109_840, 10**12 + 1])
def test_the_smallest_budget_is_shown_as_a_size_that_is_enough(nbytes):
    assert nbytes <= parse_size(size_at_least(nbytes), "size") <= 1.01 * nbytes
