"""Whether a checkpoint fits in a memory, what would make it fit, and how fast it runs. Only headers are read."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from ckpt_surgeon.analysis.memory import draft_count, longest_context, serving_memory
from ckpt_surgeon.analysis.speed import ACCEPTANCE, step_time, tokens_per_second
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import count
from ckpt_surgeon.engines.serve import requirements
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import counted

SHORTEST_USEFUL_CONTEXT = 4096
_FEWEST_BITS = 2.125  # INT2 with a scale for 128 weights
_SAVINGS: dict[str, dict[str, Any]] = {
    "an FP8 cache (--kv-cache-dtype fp8)": {"fp8_cache": True},
    "no vision tower (--language-model-only)": {"text_only": True},
    "no MTP head (`drafts=0`)": {"drafts": 0},
    "the n-gram table on disk (--engram-config, from vLLM 0.35)": {"table_on_disk": True},
}


def speed_facts(checkpoint: Checkpoint, drafts: int | None) -> dict[str, Any]:
    """The speed of one stream on the target's GPU, with the drafts of the serve command and without any."""
    if not checkpoint.target.gpu:
        return {"tokens_per_second": None, "speed": None}
    device, drafts = checkpoint.target.timed_device, draft_count(checkpoint, drafts)
    time, plain = (step_time(checkpoint, number, device) for number in (drafts, 0))
    speed = {"gpu": device.name, "drafts": drafts, "acceptance": ACCEPTANCE, "step_ms": time / 1e6}
    speed |= {"step_ms_without_drafts": plain / 1e6, "tokens_per_second_without_drafts": tokens_per_second(plain, 0)}
    return {"tokens_per_second": tokens_per_second(time, drafts), "speed": speed}


def memory_facts(checkpoint: Checkpoint, memory: int | None, context: int | None, **load: Any) -> dict[str, Any]:
    """Whether `context` tokens fit, or else the fewest that are worth serving. None stands for what is not known.

    The budget is `memory`, or else the safe share of the target's devices. `load` goes to `serving_memory`.
    """
    target = checkpoint.target
    budget = memory if memory is not None or not target.device else target.ranks * target.device.safe_memory
    facts: dict[str, Any] = {"fits": None, "longest_context": None, "budget": budget, "needed": None, "to_fit": []}
    if budget is None:
        return facts
    most = count(checkpoint.settings, "max_position_embeddings") or SHORTEST_USEFUL_CONTEXT
    context = context or min(most, SHORTEST_USEFUL_CONTEXT)
    try:
        needed = serving_memory(checkpoint, context, **load).total
    except SurgeonError:  # The config does not show the cache's size.
        return facts | ({"fits": False, "longest_context": 0} if checkpoint.nbytes > budget else {})
    longest = longest_context(checkpoint, budget, **load)
    facts |= {"fits": context <= longest, "longest_context": longest, "needed": needed}
    if context > longest:
        ways = [f"a context of {counted(longest, 'token')}"] if longest else []
        ways += _other_ways(checkpoint, budget, context, load) if needed > budget else []
        if not ways and context > (short := SHORTEST_USEFUL_CONTEXT):
            ways = [f"{short:,} tokens of context and {way}" for way in _other_ways(checkpoint, budget, short, load)]
        facts["to_fit"] = ways + (_more_gpus(checkpoint, context, load) if memory is None and needed > budget else [])
    return facts


def _other_ways(checkpoint: Checkpoint, budget: int, context: int, load: dict[str, Any]) -> list[str]:
    needed = serving_memory(checkpoint, context, **load).total
    return [*savings(checkpoint, budget, context, load), *_smaller_weights(checkpoint, budget, context, needed)]


def savings(checkpoint: Checkpoint, budget: int, context: int, load: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each way to fit with the fewest of the engine's options: its words, and the load with it."""
    for number in range(1, len(_SAVINGS) + 1):
        ways = {}
        for chosen in combinations(_SAVINGS, number):
            lighter = load | {key: value for saving in chosen for key, value in _SAVINGS[saving].items()}
            if serving_memory(checkpoint, context, **lighter).total <= budget:
                ways[" and ".join(chosen)] = lighter
        if ways:
            return ways
    return {}


def _smaller_weights(checkpoint: Checkpoint, budget: int, context: int, needed: int) -> Iterator[str]:
    layers = [module for module in checkpoint.modules.values() if module.role in roles.PROJECTIONS or module.is_lm_head]
    room = budget - needed + sum(module.nbytes for module in layers)
    bits = 8 * room / (sum(module.parameters for module in layers) or 1)
    if bits >= _FEWEST_BITS:
        source = " on its 16-bit or FP8 release" if any(module.scheme.codec.is_packed for module in layers) else ""
        command = f"ckpt-surgeon fit --memory {budget // 10**6}MB --context {context}"
        yield f"about {bits:.1f} bits a weight, from '{command}'{source}"


def _more_gpus(checkpoint: Checkpoint, context: int, load: dict[str, Any]) -> list[str]:
    device, needs = checkpoint.target.timed_device, requirements(checkpoint)
    for ranks in sorted({*needs.tp_sizes, *needs.tp_sizes_after_rebuild}):
        if serving_memory(checkpoint.for_target(tp=ranks), context, **load).total <= ranks * device.safe_memory:
            return [f"{counted(ranks, 'GPU')} (`tp={ranks}`)"]
    return []
