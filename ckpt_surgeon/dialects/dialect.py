"""What every config dialect can do, and typed access to its untrusted values."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EXPERTS, Place
from ckpt_surgeon.core.scheme import FLOAT, Scheme
from ckpt_surgeon.dialects.patterns import BadConfig, experts_of

T = TypeVar("T")
_DIGIT = re.compile("[0-9]")
_PLAIN_NAME = re.compile(r"[a-z_.]*layers\.([0-9]{1,9})\.[\w.]*")


class Dialect:
    """This one declares nothing; each real dialect overrides the three methods."""

    name = "none"
    default = FLOAT  # of a quantized module that the config says nothing about

    def __init__(self, config: Config) -> None:
        self.config = config
        self._of_experts: dict[tuple[str, int | None, str], Scheme] = {}

    def declared(self, name: str, place: Place) -> Scheme:
        """The scheme in which an engine expects this module."""
        numbered = self._layers_with_numbered_experts
        if place.expert is None or None in numbered or place.layer in numbered:
            return self.lookup(name, place)
        key = (place.prefix, place.layer, place.path)
        return self._of_experts.get(key) or self._of_experts.setdefault(key, self.lookup(name, place))

    @cached_property
    def _layers_with_numbered_experts(self) -> set[int | None]:
        """Elsewhere, one expert answers for its layer. None stands for a pattern, which may mean any layer."""
        mentions = [text for text in json.dumps(self.config).split('"') if _DIGIT.search(text.partition("experts")[2])]
        return {int(match[1]) if (match := _PLAIN_NAME.fullmatch(text[:1000])) else None for text in mentions}

    def lookup(self, name: str, place: Place) -> Scheme:
        return FLOAT

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        """Whether `scheme` can stand beside the modules of this checkpoint."""
        return False

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        """The config, amended so that the `wrong` ones among the modules are declared as they are stored."""
        return self.config

    def usual_scheme(self, modules: Sequence[Module]) -> Scheme:
        """The default, unless no module is stored that way and it is simply wrong."""
        counts = Counter(module.scheme for module in modules if module.scheme.kind == self.default.kind)
        return counts.most_common(1)[0][0] if counts and self.default not in counts else self.default


def value(config: Config, key: str, kind: type[T], default: T) -> T:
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
    """Exact names for a list of exclusions; engines ask about experts by their parent's."""
    parents = [experts_of(module.name) for module in modules if module.role == EXPERTS]
    return list(dict.fromkeys([*parents, *(module.name for module in modules if not module.is_stack)]))
