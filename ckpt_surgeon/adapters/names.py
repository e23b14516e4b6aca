"""What PEFT's tensor names mean, in an adapter's file and in a whole model that was saved with its wrappers."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ckpt_surgeon.codecs.table import split_name
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.families.naming import without_wrappers

A, B = "lora_A", "lora_B"
EMBEDDING_A, EMBEDDING_B = "lora_embedding_A", "lora_embedding_B"
MAGNITUDE = "lora_magnitude_vector"  # DoRA's length for each output
TOKEN_ROWS = "trainable_tokens_delta"  # whole new rows of an embedding, despite the name
BASE = "base_layer"  # the weight that the factors are added to
SAVED = "modules_to_save"  # a module that was trained whole
UNTRAINED = "original_module"  # that module as it was before
ORDINARY = ""
FACTORS = (A, B, EMBEDDING_A, EMBEDDING_B, MAGNITUDE, TOKEN_ROWS)

_FACTOR = re.compile(rf"(.+)\.({'|'.join(FACTORS)})(?:\.(?!weight$|bias$)([^.]+))?(?:\.(weight|bias))?", re.DOTALL)
_SAVED = re.compile(rf"\.{SAVED}(?:\.(?!weight$|bias$)([^.]+))?(?=\.|$)")
_INNER_LAYER = re.compile(rf"\.(?:{BASE}|token_adapter|{UNTRAINED})(?=\.|$)")


class Entry(NamedTuple):
    kind: str
    module: str  # as the model without PEFT names it
    part: str  # such as weight or bias
    adapter: str = ""  # PEFT leaves the adapter's name out when it saves the adapter alone
    depth: int = 0  # several parameters of one module, such as stacked experts, get one wrapper inside the other

    @property
    def tensor_name(self) -> str:
        return f"{self.module}.{self.part}" if self.part else self.module


Tensors = dict[Entry, Tensor]


def parse(tensor_name: str) -> Entry:
    name = without_wrappers(tensor_name)
    if factor := _FACTOR.fullmatch(name):
        wrapped, kind, adapter, part = factor.groups()
        return Entry(kind, _INNER_LAYER.sub("", wrapped), part or "weight", adapter or "", wrapped.count(f".{BASE}"))
    if saved := _SAVED.search(name):
        return Entry(SAVED, *split_name(_SAVED.sub("", name)), saved[1] or "")
    if f".{UNTRAINED}." in f"{name}.":
        return Entry(UNTRAINED, *split_name(_INNER_LAYER.sub("", name)))
    return Entry(BASE if _INNER_LAYER.search(name) else ORDINARY, *split_name(_INNER_LAYER.sub("", name)))


def peft_entries(names: Iterable[str]) -> list[Entry]:
    """Those of the module or tensor names that show PEFT's wrappers."""
    # The test for substrings is only there for speed: a model can have 100,000 modules.
    likely = (name for name in names if "lora_" in name or "_layer" in name or "module" in name or "token_a" in name)
    return [entry for entry in map(parse, likely) if entry.kind != ORDINARY]
