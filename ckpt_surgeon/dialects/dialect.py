"""What every kind of quantization config can do, and the kind that is carried along unread."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module, Recognised
from ckpt_surgeon.core.roles import EXPERTS, Place
from ckpt_surgeon.core.scheme import WHOLE, Block, Scheme
from ckpt_surgeon.dialects.patterns import BadConfig, experts_parent
from ckpt_surgeon.families.table import FAMILIES

T = TypeVar("T")
_DIGIT = re.compile("[0-9]")
_QUANTIZABLE_PATHS = {path for family in FAMILIES for path in family.quantizable_paths}
_PLAIN_NAME = re.compile(r"[a-z_.]*layers\.([0-9]{1,9})\.[\w.]*")
UNNAMED = "unnamed"
# A key that only one method's configs have, and that method.
_TYPICAL_KEYS = {
    "config_groups": "compressed-tensors",
    "packing_format": "auto-round",
    "zero_point": "awq",
    "desc_act": "gptq",
    "activation_scheme": "fp8",
}


def value(config: Config, key: str, kind: type[T], default: T) -> T:
    """A setting of this type, or the default if it is absent. One of another type is refused."""
    found = config.get(key)
    if found is None:
        return default
    if not isinstance(found, kind) or (kind is int and (isinstance(found, bool) or abs(found) > 1 << 31)):  # type: ignore[arg-type]
        raise BadConfig(f"'{key}' is {str(found)[:40]!r}, expected {kind.__name__}")
    return found


def strings(config: Config, key: str) -> list[str]:
    """A list of names, which some tools nest or join with commas."""
    found = config.get(key) or []
    if isinstance(found, str):
        return [name.strip() for name in found.split(",") if name.strip()]
    names = [name for item in value(config, key, list, []) for name in (item if isinstance(item, list) else [item])]
    if not all(isinstance(name, str) for name in names):
        raise BadConfig(f"'{key}' must be a list of names")
    return names


def tables(config: Config, key: str) -> dict[str, Config]:
    found: dict[str, Any] = value(config, key, dict, {})
    if not all(isinstance(entry, dict) or not entry for entry in found.values()):
        raise BadConfig(f"every entry of '{key}' must be an object")
    return {name: entry or {} for name, entry in found.items()}


def integer_scheme(settings: Config, default: Scheme) -> Scheme:
    """`bits`, `group_size` and `sym`, as AutoRound and GPTQ spell them."""
    bits = value(settings, "bits", int, default.bits)
    if bits < 1:
        raise BadConfig(f"'bits' is {bits}")
    group = max(0, value(settings, "group_size", int, default.block[1]))
    return default._replace(bits=bits, block=(1, group), symmetric=bool(settings.get("sym", default.symmetric)))


def integer_settings(scheme: Scheme) -> Config:
    return {"bits": scheme.bits, "group_size": scheme.block[1] or -1, "sym": scheme.symmetric}


def listed_names(modules: Sequence[Module]) -> list[str]:
    """The exact names for a list of exclusions. Engines ask about experts by the name of their parent."""
    parents = [experts_parent(name) for module in modules if module.role == EXPERTS for name in _names(module)]
    return list(dict.fromkeys([*parents, *(name for m in modules if not m.is_stack for name in _names(m))]))


def plain_matrices(modules: Iterable[Module]) -> list[Module]:
    """The modules that a list of exclusions has to name: the matrices and stacks that are not quantized."""
    return [module for module in modules if not module.scheme.quantized and len(module.shape) > 1]


def without_single_experts(names: list[str]) -> list[str]:
    """The names, without those of experts whose parent is among them."""
    parents = tuple(f"{name}." for name in names if name.endswith("experts"))
    return [name for name in names if not name.startswith(parents)]


def _names(module: Module) -> tuple[str, ...]:
    """The names that a config may use for a module.

    vLLM's drafter calls a trailing MTP layer `model.layers.N`, whatever name it is stored under. For GLM-5.3-Flash it
    renames some entries of that form, so they are also given without `model.`.
    """
    place = module.place
    if not place.in_trailing_mtp or place.layer is None or place.prefix == "model.":
        return (module.name,)
    tail = f"layers.{place.layer}.{module.name.removeprefix(place.prefix).split('.', 2)[-1]}"
    return module.name, f"model.{tail}", tail


def block_of(config: Config, key: str) -> Block:
    block = config.get(key)
    if not block:
        return WHOLE
    if isinstance(block, str):
        block = [int(side) if side.isascii() and side.isdigit() and len(side) < 9 else 0 for side in block.split("x")]
    if not isinstance(block, list) or len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        raise BadConfig(f"'{key}' must be two positive integers")
    return block[0], block[1]


class Dialect:
    """A kind of quantization config.

    This base class stands for none; a real dialect overrides at least the first three methods.
    """

    name = "none"
    default = FLOAT  # of a quantized module that the config says nothing about

    is_understood: ClassVar[bool] = True
    is_convertible: ClassVar[bool] = True  # to compressed-tensors
    is_amendable: ClassVar[bool] = True  # if not, a module that it misdescribes moves all to compressed-tensors
    takes_quantized_head: ClassVar[bool] = True
    mixes_group_sizes: ClassVar[bool] = False  # engines take another group size for a layer's experts than for the rest
    has_refinable_blocks: ClassVar[bool] = False  # vLLM divides its experts' blocks by itself where a slice cuts them
    rescales_inputs: ClassVar[bool] = False  # its tools move a factor for each input between a layer and its norm
    has_own_file: ClassVar[bool] = False  # engines read a file of its own where config.json says nothing
    needs_stacked_plain_experts: ClassVar[bool] = False  # in transformers
    needs_all_experts_unstacked: ClassVar[bool] = False  # in its own loader, once those of one layer are

    def __init__(self, config: Config) -> None:
        self.config = config
        self._of_experts: dict[tuple[str, int | None, str], Scheme] = {}

    @property
    def is_present(self) -> bool:
        return bool(self.config)

    def lookup(self, name: str, place: Place) -> Scheme:
        """The scheme that the config gives this module. Callers use `declared`, which is faster."""
        return FLOAT

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        """Whether `scheme` can stand beside the modules of this checkpoint."""
        return False

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        """The config, amended so that the `wrong` ones among the modules are declared as they are stored."""
        return self.config

    def declared(self, name: str, place: Place) -> Scheme:
        """The scheme in which an engine expects this module."""
        numbered = self._layers_with_numbered_experts
        if place.expert is None or None in numbered or place.layer in numbered:
            return self.lookup(name, place)
        key = (place.prefix, place.layer, place.path)
        if key not in self._of_experts:
            self._of_experts[key] = self.lookup(name, place)
        return self._of_experts[key]

    @cached_property
    def _layers_with_numbered_experts(self) -> set[int | None]:
        """The layers of which the config names single experts. In all others, the experts have one scheme.

        None stands for a pattern, which may mean any layer.
        """
        mentions = [text for text in json.dumps(self.config).split('"') if _DIGIT.search(text.partition("experts")[2])]
        matches = [_PLAIN_NAME.fullmatch(text[:1000]) for text in mentions]
        return {int(match[1]) if match else None for match in matches}

    def usual_scheme(self, modules: Sequence[Module]) -> Scheme:
        """The default. If no module is stored that way, the commonest scheme with the same kind of number."""
        counts = Counter(module.scheme for module in modules if is_same_kind(module.scheme, self.default))
        return counts.most_common(1)[0][0] if counts and self.default not in counts else self.default

    def adopt(self, module: Module, dtype: str) -> Module:
        """The module under this dialect's tensor names, where that changes no code. `dtype` is the model's."""
        return module

    def reading_hint(self, declared: Scheme, dtypes: dict[str, str]) -> Scheme:
        """For a declaration that is not understood: what it plainly means, given the dtypes of a module's parts."""
        return declared

    @property
    def hint_for_unlisted(self) -> Scheme:
        """How to read a quantized module that the config calls 16-bit."""
        return self.default

    def recognised(self, module: Module) -> Recognised | None:
        """What the config calls the format of a module that no codec reads."""
        return None

    def has_fp8_cache(self, checkpoint: Checkpoint) -> bool:
        """Whether the config asks for an FP8 KV cache. Refuses one that a conversion could not carry over."""
        return False

    def describe(self, declared: Scheme) -> str:
        """A declared scheme, in words."""
        return declared.label if self.is_present else "no quantization"

    def completed(self, config: Config, dtype: str) -> Config:
        """The model's changed config, with any other setting that this dialect's loaders need."""
        return config

    def scheme_of_class(self, name: str) -> Scheme | None:
        """The scheme that the config gives every layer of a class, such as `Linear`, if it can say that."""
        return None

    def for_sglang(self, modules: Sequence[Module]) -> Config:
        """The config with any further names that SGLang needs."""
        return self.config

    def updated_file(self, old: Config) -> Config | None:
        """For a dialect that `has_own_file`: that file, brought into line with this config."""
        return None

    @property
    def covers_ngram_table(self) -> bool:
        """Whether vLLM asks this config for the format of Flash-Next's table."""
        return False

    @property
    def reorders_groups(self) -> bool:
        return bool(self.config.get("desc_act"))

    @property
    def rotates_activations(self) -> bool:
        return any(self.config.get(key) for key in ("transform_config", "rotation_config", "hadamard_config"))

    @property
    def library_rounds_activations(self) -> bool:
        """Whether the format's own library rounds the inputs of some layer when transformers runs the model."""
        return False

    @property
    def intended_method(self) -> str | None:
        """The right `quant_method`, if the config's is absent or misspelt."""
        return None

    def findings(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        """What this dialect's loaders need beyond the right schemes."""
        yield from ()

    def is_exempt(self, module: Module) -> bool:
        """Whether this dialect's tool is known to leave such a module undeclared, which another finding covers."""
        return False

    def is_inferred_plain(self, module: Module) -> bool:
        """Whether vLLM reads from the headers that this 16-bit module is so, and the config need not say it."""
        return False


def is_same_kind(scheme: Scheme, other: Scheme) -> bool:
    """Whether the two are in the same format, or are both integers."""
    return scheme.codec == other.codec or (scheme.codec.is_integer and other.codec.is_integer)


def is_quantizable(module: Module) -> bool:
    """Whether engines would apply a declared scheme to this module. They never do to routers, norms and the like."""
    role = module.role
    if role == roles.VISION:
        leaf = module.place.leaf
        is_table = "embed" in leaf and "proj" not in leaf
        return len(module.shape) == 2 and "weight" in module.parts and not is_table
    if role == roles.MTP_PROJECTION:
        return module.place.prefix == "mtp."
    if role == roles.LM_HEAD:
        return not module.place.mtp
    is_linear = role in roles.PROJECTIONS or role in (roles.RECURRENT_GATE, roles.DRAFT_PROJECTION)
    return is_linear or module.place.path in _QUANTIZABLE_PATHS


def is_safer_listed(module: Module) -> bool:
    """Whether it is a 16-bit layer of an indexer, which some releases of vLLM would quantize if it were unlisted."""
    return not module.scheme.quantized and module.place.path.endswith(("indexer.wq_b", "indexer.wk"))


def agrees(module: Module, declared: Scheme) -> bool:
    """Whether an engine that expects the `declared` scheme reads the module correctly."""
    stored = module.scheme
    if stored == declared:
        return True
    if not stored.quantized:
        return not is_quantizable(module)
    if not stored.codec.understood:
        # Quantized stacks are not read.
        return not module.needs_declaring or (module.is_stack and declared.quantized)
    return stored.codec.agrees(stored, declared)


class UnknownDialect(Dialect):
    is_understood = False
    is_convertible = False

    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config)
        self.name = name

    @property
    def intended_method(self) -> str | None:
        """The method that a config without a usable `quant_method` was plainly written for."""
        if self.name == UNNAMED:
            return next((method for key, method in _TYPICAL_KEYS.items() if key in self.config), None)
        respelt = self.name.lower().replace("_", "-")
        return respelt if respelt != self.name and respelt in _TYPICAL_KEYS.values() else None

    def findings(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        subject, codecs = (checkpoint.base.config_name,), {m.scheme.codec for m in checkpoint.modules.values()}
        if not any(codec.quantized for codec in codecs):
            text = f"declares quantization ({self.name:.60}), but no tensor is quantized"
            yield Finding("error", "scheme-mismatch", text, subject)
        elif self.intended_method:
            text = f"its quant_method is absent or misspelt, and should be {self.intended_method}"
            yield Finding("error", "config-method", text, subject)
        elif self.name == UNNAMED and all(codec.understood for codec in codecs):
            yield Finding("error", "config-method", "its quantization config has no quant_method", subject)
        else:
            text = f"Unknown quantization method ({self.name:.60}): skipped its config"
            yield Finding("note", "checks-skipped", text)
