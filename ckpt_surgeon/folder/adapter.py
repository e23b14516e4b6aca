"""What a PEFT adapter's files say: its tensor names, which a whole model saved unmerged has too, and its config."""

import re
from collections.abc import Iterable
from math import isfinite, sqrt
from typing import Literal, NamedTuple

import msgspec

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.table import split_name
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.dialects.patterns import BadConfig, Patterns
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import without_wrappers
from ckpt_surgeon.folder import files
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.jsonfile import Unreadable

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
CONFIG_FILE = "adapter_config.json"
_PACKING_KEY = "unsloth_fused_expert_lora"
# With these settings, the adapter's effect is not that of adding a product of two factors to each weight.
_NOT_MERGEABLE = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
)
# These initializations move part of each weight into the adapter.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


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


class _Packing(msgspec.Struct):
    """Unsloth's record of the order in which it packed the factors of stacked experts."""

    a: Literal["grouped_by_expert"] | None = msgspec.field(default=None, name="lora_A_layout")
    b: Literal["grouped_by_expert", "rank_major"] | None = msgspec.field(default=None, name="lora_B_layout")
    parameters: "dict[str, _Packing] | None" = None


class _Stored(msgspec.Struct):
    """The keys of adapter_config.json, with PEFT's defaults."""

    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = False
    use_dora: bool | None = False
    fan_in_fan_out: bool | None = False
    ensure_weight_tying: bool | None = False
    init_lora_weights: bool | str | None = True
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    peft_version: str | None = None
    lora_bias: bool | None = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    auto_mapping: dict[str, object] | None = None


class AdapterSettings:
    def __init__(self, adapter: Checkpoint) -> None:
        self.label = f"{adapter.label}: {CONFIG_FILE}"
        try:
            data = files.read(adapter, CONFIG_FILE)
            if data is None:
                raise Unreadable("is absent, and only that file gives lora_alpha. Name the folder that PEFT saved")
            content = jsonfile.parse_settings(data)
            if str(kind := content.get("peft_type", "LORA")).upper() != "LORA":
                raise Unreadable(f"describes a {kind!s:.40} adapter, and only LoRA adapters can be merged")
            if key := next(filter(content.get, _NOT_MERGEABLE), None):
                raise Unreadable(f"sets {key}, and such an adapter cannot be merged here")
            self.stored = msgspec.convert(content, _Stored)
            notes = self.stored.auto_mapping or {}
            records = (content.get(_PACKING_KEY), notes.get(_PACKING_KEY), content, notes)
            self._packings = [msgspec.convert(record, _Packing) for record in records if record]
            self._rank_rules = _rules(self.stored.rank_pattern or {})
            self._alpha_rules = _rules(self.stored.alpha_pattern or {})
        except Unreadable as error:
            raise SurgeonError(f"{self.label} {error}.") from None
        except (msgspec.ValidationError, BadConfig) as error:
            raise SurgeonError(f"{self.label} cannot be used: {str(error).replace('`', '')}.") from None

    def scaling(self, target: str, rank: int) -> float:
        """What the product of the factors is multiplied by. `rank` is the one that the factors have."""
        stored = self.stored
        ranks, alphas = list((stored.rank_pattern or {}).values()), list((stored.alpha_pattern or {}).values())
        rank_rule, alpha_rule = self._rank_rules.first([target]), self._alpha_rules.first([target])
        stated_rank = stored.r if rank_rule is None else ranks[rank_rule]
        alpha = stored.lora_alpha if alpha_rule is None else alphas[alpha_rule]
        if stated_rank != rank or not rank:
            raise SurgeonError(f"{self.label} gives {target} the rank {stated_rank}, but its factors have rank {rank}.")
        if not isfinite(alpha):
            raise SurgeonError(f"{self.label} gives {target} an alpha of {alpha}.")
        return alpha / sqrt(rank) if stored.use_rslora else alpha / rank

    def target_name(self, module: str) -> str:
        """What the patterns are matched against: the parameter's name, if PEFT was told to adapt that."""
        parameter = f"{module}.weight"
        return parameter if self.lists_parameter(parameter) else module

    def lists_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{entry}") for entry in self.stored.target_parameters or ())

    def token_indices(self, module: str) -> list[int]:
        stated = self.stored.trainable_token_indices
        if not isinstance(stated, dict):
            return stated or []
        own = (indices for key, indices in stated.items() if f".{module}".endswith(f".{key}"))
        # A tied head follows the embedding without being named.
        return next(own, next(iter(stated.values()), []))

    def is_grouped_by_expert(self, stack: str) -> bool:
        """Whether each expert's columns of lora_B are adjacent. PEFT interleaves them, and Unsloth once did not."""
        own = [found for record in self._packings if (found := (record.parameters or {}).get(stack))]
        layout = next((record.b for record in (*own, *self._packings) if record.b), None)
        if not layout and (self.stored.auto_mapping or {}).get("unsloth_fixed"):
            raise SurgeonError(
                f"{self.label} is Unsloth's, and does not say how the factors of stacked experts are packed. Add "
                '"lora_B_layout": "grouped_by_expert" if Unsloth before 2026.9.6 trained them, and else "rank_major".'
            )
        return layout == "grouped_by_expert"

    @property
    def base_changing_initialization(self) -> str | None:
        method = str(self.stored.init_lora_weights)
        return method if method.lower().startswith(_CHANGING_THE_BASE) else None

    @property
    def predates_expert_layout(self) -> bool:
        """Whether PEFT took the rows of stacked experts for the inputs, as it did before 0.19."""
        # Before 0.18, PEFT recorded no version.
        version = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", self.stored.peft_version or "")
        return version is None or (int(version[1]), int(version[2])) < (0, 19)


def _rules(patterns: dict[str, int] | dict[str, float]) -> Patterns:
    """A key is a regular expression for a whole name, or for its end from a dot on."""
    return Patterns(rf"(.*\.)?({key})$" for key in patterns)
