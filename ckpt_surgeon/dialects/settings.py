"""Typed access to the untrusted values of a quantization config."""

from collections.abc import Sequence
from typing import Any, TypeVar

from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EXPERTS
from ckpt_surgeon.core.scheme import WHOLE, Block, Scheme
from ckpt_surgeon.dialects.patterns import BadConfig, experts_parent

T = TypeVar("T")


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
    parents = [experts_parent(name) for module in modules if module.role == EXPERTS for name in _names(module)]
    return list(dict.fromkeys([*parents, *(name for m in modules if not m.is_stack for name in _names(m))]))


def _names(module: Module) -> tuple[str, ...]:
    """vLLM's drafter calls a trailing MTP layer `model.layers.N`, whatever name it is stored under.

    For GLM-5.3-Flash it renames some entries of that form, so they are also given without `model.`.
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
