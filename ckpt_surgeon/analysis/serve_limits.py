"""The limits in a serve command that make it start and keep it within a budget or a device's safe share."""

from bisect import bisect_right
from math import floor

from ckpt_surgeon.analysis.capacity import budget_for, savings, with_context, within_context_limit
from ckpt_surgeon.analysis.memory import allowance_of, context_limit, longest_context, serving_memory
from ckpt_surgeon.checkpoint import Checkpoint, is_any_drafter
from ckpt_surgeon.core.devices import DEVICES, SPARK
from ckpt_surgeon.core.target import SGLANG, Target
from ckpt_surgeon.engines.serve import Limits, Load, Serving, lacks_processor, serving
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import counted, size

# vLLM's default of 256 or 1,024 needs more blocks, CUDA graphs and logits than a budget leaves room for.
# The allowance was measured with few sequences. The usual number is taken only if each GPU has these bytes to spare.
_FEW_SEQUENCES, _USUAL_SEQUENCES = 8, 32
_BYTES_FOR_USUAL_SEQUENCES = 1_000_000_000
# The part of the allowance that a process takes before vLLM begins to count.
_CUDA_CONTEXT = 600_000_000
# A cache of fixed size gets this part of the allowance, since some families take a block or two more than we count.
_SPARE_SHARE = 0.02


def sized_serving(checkpoint: Checkpoint, location: str, load: Load | None = None) -> Serving:
    """The serve command for `load.memory`, or else for the target's device, or else for any GPU."""
    load, cautions = within_context_limit(checkpoint, load or Load())
    if lacks_processor(checkpoint) and checkpoint.target.engine != SGLANG:
        load = load._replace(text_only=True)
    target, budget = checkpoint.target, budget_for(checkpoint.target, load.memory)
    cautions += budget_cautions(target, load.memory)
    if target.device and budget and budget > target.ranks * target.device.memory:
        target = target._replace(device=None)  # So it is another card of that generation.

    fits = None
    if budget is not None and not is_any_drafter(checkpoint):
        load, fits, on_fitting = _within(budget, checkpoint, load)
        cautions += on_fitting
    limits = _memory_limits(target, budget, load.streams, allowance_of(checkpoint, load))
    if budget is not None and fits is not None:
        limits = _with_cache(checkpoint, load, limits, budget, is_size_known=bool(target.device))
    summary = f"It serves up to {counted(limits.sequences, 'short request')} at once, {limits.summary}"
    limits = limits._replace(summary="The model does not fit." if fits is False else summary, cautions=cautions)
    return serving(checkpoint, location, load, limits)


def budget_cautions(target: Target, memory: int | None) -> tuple[str, ...]:
    if memory is None:
        return ()
    if not (device := target.device):
        if target.engine == SGLANG:
            return ("SGLang keeps to the budget only if `gpu` names a device.",)
        on_spark = target.ranks * DEVICES[SPARK].safe_memory
        if not target.gpu and memory > on_spark:
            return (f"A DGX Spark may freeze with this budget. At most {size(on_spark)} are safe there.",)
        return ()
    if memory > (whole := target.ranks * device.memory):
        return (f"The budget is above the {size(whole)} that {counted(target.ranks, 'GPU')} of this kind can hold.",)
    if memory > (safe := target.ranks * device.safe_memory) + _CUDA_CONTEXT:
        effect = "its operating system may freeze" if device.generation == SPARK else "it may run out of memory"
        return (f"The budget is above the {size(safe)} that are safe on this device, so {effect}.",)
    return ()


def _memory_limits(target: Target, budget: int | None, streams: int | None, allowance: int) -> Limits:
    device, share, sequences = target.device, _safe_share(target), max(_USUAL_SEQUENCES, streams or 1)
    if not device or budget is None:
        return Limits(sequences, share, summary=f"in {share:.0%} of each GPU's memory.")
    if target.engine == SGLANG:  # Its share holds only the weights and the cache.
        share = round((budget / target.ranks - allowance) / device.memory, 3)
    elif budget != budget_for(target, None):
        share = floor(1000 * (budget / target.ranks - _CUDA_CONTEXT) / device.memory) / 1000
    return Limits(sequences, max(share, 0.001), summary=f"in {size(budget)} of memory.")


def _safe_share(target: Target) -> float:
    """A GPU that is not named may be a Spark's."""
    if target.gpu and not target.device:
        return min(device.safe_share for device in DEVICES.values() if device.generation == target.gpu)
    return (target.device or DEVICES[SPARK]).safe_share


def _within(budget: int, checkpoint: Checkpoint, load: Load) -> tuple[Load, bool | None, tuple[str, ...]]:
    """The load with the savings that it needs and the context that it can have, whether that fits, and cautions."""
    try:
        needed = serving_memory(checkpoint, with_context(checkpoint, load))
    except SurgeonError as error:
        return load, None, (f"It is not known whether the model fits. {error}",)
    fits, cautions = needed.total <= budget, []
    if not fits and (ways := savings(checkpoint, budget, load)):
        words, load = next(iter(ways.items()))
        fits = True
        cautions.append(f"To fit in {size(budget)}, the command has {words}.")
    elif not fits:
        cautions.append(
            f"This command is not expected to start: with {counted(needed.context, 'token')} of context it needs "
            f"{size(needed.total)} of {size(budget)}. 'ckpt-surgeon inspect' says what would fit."
        )
    if load.context and not checkpoint.family:
        cautions.append(
            "The cache of this architecture is taken for plain attention. If it needs more, shorten the context."
        )
    # Where the cache's layout or the model's limit is only a guess, vLLM finds the context better.
    if not load.context and checkpoint.family and not load.drafter and context_limit(checkpoint):
        load = load._replace(context=longest_context(checkpoint, budget, load) or None)
    return load, fits, tuple(cautions)


def _with_cache(checkpoint: Checkpoint, load: Load, limits: Limits, budget: int, is_size_known: bool) -> Limits:
    """The limits, with as many sequences as the cache holds that fits in the budget beside the weights."""
    target, needed = checkpoint.target, serving_memory(checkpoint, with_context(checkpoint, load))
    spare, most = max(budget - needed.total, 0), limits.sequences
    if spare >= (reserve := target.ranks * _BYTES_FOR_USUAL_SEQUENCES):
        spare -= reserve
    else:
        most = max(_FEW_SEQUENCES, needed.streams)
    cache = needed.cache + spare

    def cache_of_short_requests(streams: int) -> int:
        return serving_memory(checkpoint, load._replace(context=1, streams=streams)).cache

    limits = limits._replace(sequences=bisect_right(range(1, most + 1), cache, key=cache_of_short_requests))
    if is_size_known or target.engine == SGLANG:
        return limits
    # A share cannot be worked out without the size of the device.
    cache_bytes = round(cache + _SPARE_SHARE * needed.allowance) // target.ranks
    return limits._replace(cache_bytes=cache_bytes, summary=f"in {size(max(budget, needed.total))} of memory.")
