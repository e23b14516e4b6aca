"""The user's budgets, as limits on the stored bytes and on the bytes that a decoding step reads."""

from typing import NamedTuple

from ckpt_surgeon.analysis.memory import Memory, draft_count, serving_memory
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.engines.serve import Load
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting.choices import WITHOUT_GPU, Bytes, Menu, total
from ckpt_surgeon.fitting.solver import UNLIMITED, cheapest
from ckpt_surgeon.units import counted, parse_size, size, size_at_least

Size = int | str


class Budget(NamedTuple):
    size: int | None
    memory: int | None
    per_token: int | None
    serving: Memory | None  # what `memory` counts beside the weights
    drafts: int
    allowance: int | None = None

    def as_json(self) -> dict[str, int | None]:
        return {"size": self.size, "memory": self.memory, "per_token": self.per_token, "drafts": self.drafts}

    @property
    def load(self) -> Load:
        """What the serve command keeps to."""
        if not (serving := self.serving):
            return Load(drafts=self.drafts)
        return Load(serving.context, self.drafts, serving.streams, self.memory, self.allowance)

    @property
    def limits(self) -> Bytes:
        stored = [UNLIMITED] if self.size is None else [self.size]
        if self.memory is not None and self.serving:
            stored.append(self.memory - self.serving.beside_weights)
        return Bytes(min(stored), UNLIMITED if self.per_token is None else self.per_token)

    def require_reachable(self, menu: Menu) -> None:
        smallest = total(menu, {unit: unit.smallest for unit in menu.units})
        advice = f" {WITHOUT_GPU}" if menu.lacks_slow_schemes else ""
        if menu.why_not_smaller and (self.limits.stored < smallest.stored or self.limits.step < smallest.step):
            left = size_at_least(smallest.stored)
            raise SurgeonError(f"{menu.why_not_smaller} That leaves at least {left}, which is too much.")
        if self.size is not None and self.size < smallest.stored:
            raise _unreachable("size", self.size, smallest.stored, advice)
        if self.memory is not None and self.serving and self.memory < smallest.stored + self.serving.beside_weights:
            serving = self.serving
            load = f"{counted(serving.streams, 'stream')} of {counted(serving.context, 'token')}"
            parts = (
                f" That is {size(smallest.stored)} of weights, {size(serving.beside_weights - serving.allowance)} "
                f"of cache for {load}, and {size(serving.allowance)} for the engine (`allowance` on each GPU)."
            )
            raise _unreachable("memory", self.memory, smallest.stored + serving.beside_weights, parts + advice)
        if self.per_token is not None and self.per_token < smallest.step:
            # The two limits pull apart only where a tied LM head can be stored a second time, in fewer bits.
            fastest = {unit: min(unit.choices, key=lambda c: c.nbytes.step) for unit in menu.units}
            if total(menu, fastest).stored > self.limits.stored:
                fastest = cheapest(menu, self.limits._replace(step=UNLIMITED), lambda c: c.nbytes.step) or fastest
            if self.per_token < (least := total(menu, fastest).step):
                drafts = f" That counts {counted(self.drafts, 'draft')}; see `drafts`." if self.drafts else ""
                raise _unreachable("per_token", self.per_token, least, drafts + advice)


def budget_of(
    source: Checkpoint,
    size: Size | None,
    memory: Size | None,
    per_token: Size | None,
    context: int | None,
    streams: int | None,
    drafts: int | None,
    allowance: Size | None,
) -> Budget:
    given = {"size": size, "memory": memory, "per_token": per_token, "allowance": allowance}
    sizes = {name: parse_size(value, name) for name, value in given.items() if value is not None}
    if not sizes.keys() - {"allowance"}:
        raise SurgeonError("fit needs a budget. Give `size`, `memory` or `per_token`.")
    serving = None
    if memory is not None:
        serving = serving_memory(source, context, streams, drafts, sizes.get("allowance"))
    for name, value in (("context", context), ("streams", streams), ("allowance", allowance)):
        if memory is None and value is not None:
            raise SurgeonError(f"`{name}` goes with `memory`, which also counts the cache.")
    drafts = draft_count(source, drafts)
    return Budget(
        sizes.get("size"), sizes.get("memory"), sizes.get("per_token"), serving, drafts, sizes.get("allowance")
    )


def _unreachable(name: str, given: int, least: int, detail: str) -> SurgeonError:
    return SurgeonError(
        f"The `{name}` of {size(given)} cannot be met. "
        f"The smallest that can is {least} bytes (rounded up, {size_at_least(least)}).{detail}"
    )
