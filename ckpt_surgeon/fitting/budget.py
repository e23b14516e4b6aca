"""The user's budgets, as limits on the stored bytes, and on the bytes and the time of a decoding step."""

from math import floor, inf
from typing import NamedTuple

from ckpt_surgeon.analysis.capacity import within_context_limit
from ckpt_surgeon.analysis.memory import Memory, draft_count, serving_memory
from ckpt_surgeon.analysis.serve_limits import budget_cautions
from ckpt_surgeon.analysis.speed import drafts_in_words, tokens_per_second
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.engines.serve import Load
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting.choices import Menu, Usage, step_of, total
from ckpt_surgeon.fitting.solver import UNLIMITED, cheapest
from ckpt_surgeon.units import FEWEST_MEANT_BYTES, counted, parse_size, size, size_at_least

Size = int | str


class Budget(NamedTuple):
    size: int | None
    per_token: int | None
    min_speed: float | None  # tokens a second; 0 asks for the least KL at any speed
    drafts: int
    load: Load  # what the serve command keeps to
    serving: Memory | None  # what `memory` counts beside the weights
    cautions: tuple[str, ...] = ()

    @property
    def memory(self) -> int | None:
        return self.load.memory

    def as_json(self) -> dict[str, float | None]:
        return {key: getattr(self, key) for key in ("size", "memory", "per_token", "min_speed", "drafts")}

    @property
    def limits(self) -> Usage:
        stored = [UNLIMITED] if self.size is None else [self.size]
        if self.memory is not None and self.serving:
            stored.append(self.memory - self.serving.beside_weights)
        time = min(UNLIMITED, tokens_per_second(1, self.drafts) / self.min_speed) if self.min_speed else UNLIMITED
        return Usage(min(stored), UNLIMITED if self.per_token is None else self.per_token, floor(time))

    def require_reachable(self, menu: Menu) -> None:
        smallest = total(menu, {unit: unit.smallest for unit in menu.units})
        if menu.why_not_smaller and (self.limits.stored < smallest.stored or self.limits.step < smallest.step):
            left = size_at_least(smallest.stored)
            raise SurgeonError(f"{menu.why_not_smaller} That leaves at least {left}, which is too much.")
        if self.size is not None and self.size < smallest.stored:
            raise _unreachable("size", self.size, smallest.stored)
        if self.memory is not None and self.serving and self.memory < smallest.stored + self.serving.beside_weights:
            serving = self.serving
            load = f"{counted(serving.streams, 'stream')} of {counted(serving.context, 'token')}"
            parts = (
                f" That is {size(smallest.stored)} of weights, {size(serving.beside_weights - serving.allowance)} "
                f"of cache for {load}, and {size(serving.allowance)} for the engine (`allowance` on each GPU)."
            )
            raise _unreachable("memory", self.memory, smallest.stored + serving.beside_weights, parts)
        # A limit on bytes read pulls against the size only where a tied LM head can be stored again, in fewer bits.
        others = self.limits._replace(step=UNLIMITED, time=UNLIMITED)
        if self.per_token is not None and self.per_token < smallest.step:
            fewest = cheapest(menu, others, lambda choice: choice.usage.step)
            if fewest and self.per_token < (least := total(menu, fewest).step):
                drafts = f" That counts {counted(self.drafts, 'draft')}; see `drafts`." if self.drafts else ""
                raise _unreachable("per_token", self.per_token, least, drafts)
        if self.limits.time < max(smallest.time, menu.least_time) or (self.min_speed and self.per_token):
            fastest = cheapest(menu, self.limits._replace(time=UNLIMITED), lambda choice: choice.usage.time)
            if fastest and self.limits.time < (least := step_of(menu, fastest)):
                most = floor(10 * tokens_per_second(least, self.drafts)) / 10
                cause = " The engine's work on the CPU sets that limit." if least == menu.least_time else ""
                raise SurgeonError(
                    f"The `min_speed` of {self.min_speed:g} tokens a second cannot be met. The highest possible is "
                    f"{most} tokens a second, at {least / 1e6:.2f} ms a step {drafts_in_words(self.drafts)}.{cause}"
                )


def budget_of(
    source: Checkpoint,
    size: Size | None,
    memory: Size | None,
    per_token: Size | None,
    context: int | None,
    streams: int | None,
    drafts: int | None,
    allowance: Size | None,
    min_speed: float | None = None,
) -> Budget:
    given = {"size": size, "memory": memory, "per_token": per_token, "allowance": allowance}
    sizes = {name: parse_size(value, name) for name, value in given.items() if value is not None}
    if min_speed is not None and (type(min_speed) not in (int, float) or not 0 <= min_speed < inf):
        raise SurgeonError(f"`min_speed` must be a number of tokens a second, not {min_speed!r:.40}.")
    if min_speed and not source.target.gpu:
        raise SurgeonError("`min_speed` needs the `gpu` on which it is to be reached, such as `gpu=spark`.")
    if not sizes.keys() - {"allowance"} and not min_speed:
        raise SurgeonError("fit needs a budget. Give `size`, `memory`, `per_token` or `min_speed`.")
    for name, value in (("context", context), ("streams", streams), ("allowance", allowance)):
        if memory is None and value is not None:
            raise SurgeonError(f"`{name}` goes with `memory`, which also counts the cache.")
    drafts = draft_count(source, drafts)
    load = Load(context, drafts, streams, sizes.get("memory"), sizes.get("allowance"))
    served, cautions = within_context_limit(source, load)
    serving = None if memory is None else serving_memory(source, served)
    if serving:
        load = load._replace(context=context or serving.context)
    cautions += budget_cautions(source.target, load.memory)
    return Budget(sizes.get("size"), sizes.get("per_token"), min_speed, drafts, load, serving, cautions)


def _unreachable(name: str, given: int, least: int, detail: str = "") -> SurgeonError:
    if given < FEWEST_MEANT_BYTES:
        detail += f" A number without a unit is bytes; for gigabytes, write {given}GB."
    return SurgeonError(
        f"The `{name}` of {size(given)} cannot be met. "
        f"The smallest that can is {least} bytes (rounded up, {size_at_least(least)}).{detail}"
    )
