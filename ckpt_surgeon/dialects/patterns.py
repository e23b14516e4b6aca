"""Matching a config's patterns against module names, in bounded time, and writing such patterns."""

import re
import time
from collections.abc import Callable, Iterable
from functools import lru_cache
from math import prod

import regex

from ckpt_surgeon import limits
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EXPERTS, LAYER, LM_HEAD, ONLY_LAYER, VISION, Place
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.family import MULTIMODAL_PREFIXES

_EXPERTS = "experts"
_TRUNK_PREFIXES = (*MULTIMODAL_PREFIXES, "model.")
_USUAL_EXPERTS, _ANY_EXPERTS = r"(\w+\.)?experts", r"(\w+\.)*(?!share)\w*experts"
_NUMBERED_MTP = re.compile(r"^mtp\.[0-9]+\.")  # DeepSeek-V4's head, which vLLM names as a further layer


class BadConfig(SurgeonError):
    """A quantization config that no engine could read."""


def spellings(name: str, place: Place) -> tuple[str, ...]:
    """The stored name, then what vLLM and transformers call the module."""
    prefix = place.prefix
    if place.role == VISION:
        return name, f"model.{name[len(prefix) :]}", name[len(prefix) :]
    if place.mtp and not place.in_trailing_mtp:
        return (name,)
    if place.layer is None:
        return (name, "lm_head") if place.role == LM_HEAD else (name,)
    if not prefix:
        path = place.path.replace("*", str(place.expert))
        return name, f"model.layers.{place.layer}.{path}"
    others = _TRUNK_PREFIXES if prefix in _TRUNK_PREFIXES else ("model.",)
    return (name, *[other + name[len(prefix) :] for other in others if other != prefix])


def experts_parent(name: str) -> str:
    """The name of the one module in which engines hold all experts of a layer."""
    return name[: name.rfind("experts.") + len("experts")]


def parent_names(name: str, place: Place) -> tuple[str, ...]:
    """For an expert: each spelling of its parent's name. Empty for any other module."""
    return tuple(map(experts_parent, spellings(name, place))) if place.role == EXPERTS else ()


class Patterns:
    """An ordered list of regular expressions from a config."""

    def __init__(self, patterns: Iterable[str], search: bool = False, lenient: bool = False) -> None:
        """`lenient` skips what is no regular expression, for lists in which engines do."""
        self.patterns = list(patterns)
        if len(self.patterns) > limits.PATTERNS:
            raise BadConfig(f"it has more than the limit of {limits.PATTERNS:,} patterns in one list")
        self._known: dict[str, int | None] = {}
        self._matchers = [_compiled(pattern, search, lenient) for pattern in self.patterns]
        self._seconds = 0.0

    def first(self, names: Iterable[str]) -> int | None:
        """The position of the first pattern that matches any of the names."""
        known = self._known
        found = [known[n] if n in known else known.setdefault(n, self._scan(n)) for n in names] if self.patterns else []
        return min((position for position in found if position is not None), default=None)

    def _scan(self, name: str) -> int | None:
        started, position = time.thread_time(), 0
        try:
            for position, matches in enumerate(self._matchers):
                if matches and matches(name, timeout=limits.PATTERN_SECONDS):
                    return position
                if not position % 64 and self._seconds + time.thread_time() - started > limits.ALL_PATTERNS_SECONDS:
                    raise TimeoutError
        except (TimeoutError, MemoryError):
            raise BadConfig(f"the pattern '{self.patterns[position][:80]}' takes too long to match") from None
        finally:
            self._seconds += time.thread_time() - started
        return None


@lru_cache(maxsize=4096)
def _compiled(pattern: str, search: bool, lenient: bool) -> Callable[..., object] | None:
    # The library unrolls counted repeats while it compiles, where no timeout applies.
    repeats = prod(max(1, int(count[:9])) for count in re.findall(r"\{\s*([0-9]+)", pattern[: limits.PATTERN_LENGTH]))
    if len(pattern) > limits.PATTERN_LENGTH or repeats > limits.PATTERN_REPEATS:
        raise BadConfig(f"the pattern '{pattern[:80]}' is too long, or repeats too often")
    if re.search(r"\(\?(?:[-\w]*x|[R&+]|-?[0-9]|P>)", pattern):
        raise BadConfig(f"the pattern '{pattern[:80]}' is recursive or verbose, so its cost cannot be bounded")
    try:
        # Searching for a leading .* finds the same names in quadratic time.
        compiled = regex.compile(re.sub(r"^\.\*(?![?+*{])", "", pattern) if search else pattern)
    except (regex.error, RecursionError, ValueError, KeyError, OverflowError) as error:
        if lenient:
            return None
        raise BadConfig(f"'{pattern[:80]}' is no regular expression ({error})") from None
    return compiled.search if search else compiled.match


def covering(chosen: Iterable[Module], modules: Iterable[Module], parents: bool = False) -> list[str]:
    """Patterns that match the chosen modules and none of the others, under any engine's prefix.

    With `parents` they also match the one module that holds a layer's experts.
    """
    modules, chosen = list(modules), list(chosen)
    layers = _layers_by_path(modules)
    lists = sorted({re.escape(module.place.list_name) for module in chosen if module.place.layer is not None})
    list_name = lists[0] if len(lists) == 1 else f"({'|'.join(lists)})"
    is_only_layer = any(module.name.startswith(ONLY_LAYER) for module in chosen)
    # Engines rename the experts' parent and projections, and never give these different schemes.
    is_usual = all(re.match(rf"{_USUAL_EXPERTS}\.(\*|\w*$)", m.place.path) for m in chosen if m.role == EXPERTS)
    experts = (_USUAL_EXPERTS if is_usual else _ANY_EXPERTS) + (r"(\..*)?" if parents else r"\.\d+\.\w*")
    mtp = r"(.*\.)?mtp\." if any(".mtp." in module.place.prefix for module in modules) else r"mtp\."
    tails: dict[tuple[bool, str], list[str]] = {}
    for (in_mtp, path), numbers in _layers_by_path(chosen).items():
        if numbers == {None}:
            start = mtp if in_mtp else r"(.*\.)?"
        elif is_only_layer:
            start = r"(midlayer|.*layers\.\d+)\."
        else:
            listed = "|".join(map(str, sorted(number for number in numbers if number is not None)))
            layer = r"\d+" if numbers >= layers[in_mtp, path] else f"({listed})"
            start = (mtp if in_mtp else rf"(?!{mtp}).*") + rf"{list_name}\.{layer}\."
        tails.setdefault((path != _EXPERTS, start), []).append(experts if path == _EXPERTS else path)
    return [
        start + (paths[0] if len(paths) == 1 else f"({'|'.join(sorted(paths))})") + "$"
        for (_, start), paths in sorted(tails.items())
    ]


def _layers_by_path(modules: Iterable[Module]) -> dict[tuple[bool, str], set[int | None]]:
    layers: dict[tuple[bool, str], set[int | None]] = {}
    for module in modules:
        place = module.place
        for path in (_EXPERTS,) if place.role == EXPERTS else _paths(module):
            layers.setdefault(("mtp." in place.prefix, path), set()).add(place.layer)
    return layers


def _paths(module: Module) -> set[str]:
    place, in_layer = module.place, LAYER.match(module.name)
    if place.list_name != "layers":
        return {re.escape(place.path)}
    stored = in_layer[3] if in_layer and place.layer is not None else module.name[len(place.prefix) :]
    stored = stored.removeprefix(ONLY_LAYER)
    stored = _NUMBERED_MTP.sub("", stored) if place.layer is not None else stored
    return {re.escape(stored), re.escape(place.path.replace("*", str(place.expert)))}
