"""Whether a checkpoint fits in a memory, what would make it fit, and how fast it runs. Only headers are read."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from ckpt_surgeon.analysis.memory import context_limit, draft_count, longest_context, serving_memory
from ckpt_surgeon.analysis.speed import ACCEPTANCE, step_time, tokens_per_second
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.target import Target
from ckpt_surgeon.engines import advice
from ckpt_surgeon.engines.rule import Deployment
from ckpt_surgeon.engines.serve import Load, requirements
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.read.opening import FATAL
from ckpt_surgeon.units import counted, shell_word

SHORTEST_USEFUL_CONTEXT = 4096
_FEWEST_BITS = 2.125  # INT2 with a scale for 128 weights
_SAVINGS: dict[str, dict[str, Any]] = {
    "an FP8 cache (vLLM's --kv-cache-dtype fp8)": {"fp8_cache": True},
    "no vision tower (vLLM's --language-model-only)": {"text_only": True},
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


def budget_for(target: Target, memory: int | None) -> int | None:
    """The user's budget, or else the safe share of the devices, if those are named."""
    return memory if memory is not None or not target.device else target.ranks * target.device.safe_memory


def with_context(checkpoint: Checkpoint, load: Load) -> Load:
    """The load with its own context, or else with the shortest that is worth serving."""
    longest = context_limit(checkpoint) or SHORTEST_USEFUL_CONTEXT
    return load._replace(context=load.context or min(longest, SHORTEST_USEFUL_CONTEXT))


def within_context_limit(checkpoint: Checkpoint, load: Load) -> tuple[Load, tuple[str, ...]]:
    """The load with a context that an engine accepts, and a caution if that is shorter than its own."""
    limit = context_limit(checkpoint)
    if type(load.context) is not int or not 0 < limit < load.context:
        return load, ()
    caution = (
        f"The context of {load.context:,} tokens is longer than the model's {limit:,}, so {limit:,} are served. "
        "For more, set RoPE scaling and max_position_embeddings in the config."
    )
    return load._replace(context=limit), (caution,)


def memory_facts(checkpoint: Checkpoint, load: Load) -> dict[str, Any]:
    """Whether the load's context fits, or else the shortest. None stands for what is not known."""
    budget = budget_for(checkpoint.target, load.memory)
    facts: dict[str, Any] = {"fits": None, "longest_context": None, "budget": budget, "needed": None, "to_fit": []}
    if budget is None or any(finding.code in FATAL for finding in checkpoint.base.findings):
        return facts
    if any(fault.rule.depends_on_tp and not fault.rule.remedy for fault in advice.faults(Deployment.of(checkpoint))):
        return facts | {"fits": False, "longest_context": 0}  # The model cannot be divided among that many GPUs.
    load = with_context(checkpoint, load)
    try:
        needed = serving_memory(checkpoint, load)
    except SurgeonError:  # The config does not show the cache's size.
        return facts | ({"fits": False, "longest_context": 0} if checkpoint.nbytes > budget else {})
    longest = longest_context(checkpoint, budget, load)
    facts |= {"fits": needed.context <= longest, "longest_context": longest, "needed": needed.total}
    if facts["fits"]:
        return facts
    ways = [f"a context of {counted(longest, 'token')}"] if longest else []
    if longest and 0 < (limit := context_limit(checkpoint)) < needed.context:  # More memory does not lift that.
        return facts | {"to_fit": [f"{ways[0]} (the model's own limit is {limit:,})"]}
    ways += _other_ways(checkpoint, budget, load)
    if not ways and needed.context > SHORTEST_USEFUL_CONTEXT:
        short = load._replace(context=SHORTEST_USEFUL_CONTEXT)
        ways = [f"{short.context:,} tokens of context and {way}" for way in _other_ways(checkpoint, budget, short)]
    return facts | {"to_fit": ways + (_more_gpus(checkpoint, load) if load.memory is None else [])}


def _other_ways(checkpoint: Checkpoint, budget: int, load: Load) -> list[str]:
    return [*savings(checkpoint, budget, load), *_smaller_weights(checkpoint, budget, load)]


def savings(checkpoint: Checkpoint, budget: int, load: Load) -> dict[str, Load]:
    """Each way to fit with the fewest of the engine's options: its words, and the load with it."""
    for number in range(1, len(_SAVINGS) + 1):
        ways = {}
        for chosen in combinations(_SAVINGS, number):
            lighter = load._replace(**{key: value for saving in chosen for key, value in _SAVINGS[saving].items()})
            if serving_memory(checkpoint, with_context(checkpoint, lighter)).total <= budget:
                ways[" and ".join(chosen)] = lighter
        if ways:
            return ways
    return {}


def _smaller_weights(checkpoint: Checkpoint, budget: int, load: Load) -> Iterator[str]:
    layers = [module for module in checkpoint.modules.values() if module.role in roles.PROJECTIONS or module.is_lm_head]
    room = budget - serving_memory(checkpoint, load).total + sum(module.nbytes for module in layers)
    bits = 8 * room / (sum(module.parameters for module in layers) or 1)
    if bits >= _FEWEST_BITS:
        is_packed = any(module.scheme.codec.is_packed for module in layers)
        path = "ORIGINAL" if is_packed else shell_word(checkpoint.label)
        machine = "".join(f" --{key} {value}" for key, value in checkpoint.target.settings.items())
        command = f"ckpt-surgeon fit {path}{machine} --memory {budget // 10**6}MB --context {load.context} -o OUT"
        yield f"about {bits:.1f} bits a weight{', from its 16-bit or FP8 original' if is_packed else ''}: {command}"


def _more_gpus(checkpoint: Checkpoint, load: Load) -> list[str]:
    """The fewest GPUs that hold it as it is, and before that the fewest that hold it in fewer bits."""
    device, needs, smaller = checkpoint.target.timed_device, requirements(checkpoint), list[str]()
    for ranks in sorted({*needs.tp_sizes, *needs.tp_sizes_after_rebuild} - {1, checkpoint.target.ranks}):
        on_more, budget = checkpoint.for_target(tp=ranks), ranks * device.safe_memory
        if serving_memory(on_more, load).total <= budget:
            return [*smaller[:1], f"{ranks} GPUs (`tp={ranks}`)"]
        if ranks > checkpoint.target.ranks:
            smaller += [f"{ranks} GPUs and {way}" for way in _smaller_weights(on_more, budget, load)]
    return smaller[:1]
