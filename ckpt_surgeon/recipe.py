"""Recipes: TOML files that name sources and an ordered list of passes."""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import ckpt_surgeon as api
from ckpt_surgeon import limits
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.target import Target
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.storage.read.opening import open_checkpoint
from ckpt_surgeon.units import size

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
# A pass's keys are its function's parameters, so the two cannot drift apart.
PASSES: dict[str, Callable[..., Checkpoint]] = {
    name: getattr(api, name)
    for name in (
        *("hybrid", "int4_experts", "fp8_dense", "fp8_lm_head", "graft_mtp", "drop_mtp"),
        *("rescale_conv1d", "quantize", "take", "drop", "rename"),
    )
}
_TYPE_NAMES = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}


@dataclass
class Recipe:
    path: Path
    sources: dict[str, str]
    base: str
    output: Path | None
    passes: list[tuple[str, dict[str, Any]]]
    target: Target

    def open_source(self, name: str) -> Checkpoint:
        """Paths are relative to the recipe; what is no path may be a Hub id."""
        location = self.sources[name]
        path = self.path.parent / Path(location).expanduser()
        is_path = path.exists() or location.count("/") != 1 or location.startswith((".", "~", "/"))
        return open_checkpoint(path if is_path or Path(location).exists() else location)

    def apply(self) -> Checkpoint:
        opened = {name: self.open_source(name) for name in self.sources}
        checkpoint = replace(opened[self.base], target=self.target)
        for number, (name, settings) in enumerate(self.passes, 1):
            hints = get_type_hints(PASSES[name])
            arguments = {key: opened[value] if _is_source(hints[key]) else value for key, value in settings.items()}
            try:
                checkpoint = PASSES[name](checkpoint, **arguments)
            except SurgeonError as error:
                raise type(error)(f"{self.path}, pass {number} ({name}): {error}") from None
        # A source that no pass drew on is still an input, and is protected as one.
        for source in opened.values():
            checkpoint = checkpoint.with_source(source)
        return checkpoint


def read_recipe(path: Path) -> Recipe:
    if not path.is_file():
        raise SurgeonError(f"{path}: no such file.")
    if path.stat().st_size > limits.RECIPE_BYTES:
        raise SurgeonError(f"{path} is past the limit of {size(limits.RECIPE_BYTES)} for a recipe.")
    try:
        return _validated(path, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise SurgeonError(f"{path} is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise SurgeonError(f"{path} is not valid TOML: {error}.") from None
    except SurgeonError as error:
        raise SurgeonError(f"{path}: {error}") from None


def _validated(path: Path, table: dict[str, Any]) -> Recipe:
    _require_known(table, ("version", "sources", "base", "output", "tp", "gpu", "engine", "pass"), "key")
    if table.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise SurgeonError(f"version is {table['version']!r}; this ckpt-surgeon reads version {FORMAT_VERSION}.")
    sources, passes = table.get("sources"), table.get("pass")
    if not isinstance(sources, dict) or not sources:
        raise SurgeonError("a [sources] table must name at least one checkpoint.")
    if not isinstance(passes, list) or not passes or not all(isinstance(entry, dict) for entry in passes):
        raise SurgeonError("there must be at least one [[pass]] table.")
    base = table.get("base", next(iter(sources)))
    for key, value in (*sources.items(), ("base", base), ("output", table.get("output", "."))):
        if not isinstance(value, str) or not value or not value.isprintable():
            raise SurgeonError(f"'{key}' must be a line of text.")
    _require_known([base], sources, "source")
    output = path.parent / Path(table["output"]).expanduser() if "output" in table else None
    target = Target().updated(table.get("tp"), table.get("gpu"), table.get("engine"))
    steps = [_pass(number, entry, sources) for number, entry in enumerate(passes, 1)]
    return Recipe(path, sources, base, output, steps, target)


def _pass(number: int, entry: dict[str, Any], sources: dict[str, str]) -> tuple[str, dict[str, Any]]:
    settings = {key.replace("-", "_"): value for key, value in entry.items()}
    try:
        if "name" not in settings:
            raise SurgeonError(f"it needs a name, one of {', '.join(PASSES)}.")
        name = str(settings.pop("name")).replace("-", "_")
        _require_known([name], PASSES, "pass")
        hints = get_type_hints(PASSES[name])
        parameters = list(inspect.signature(PASSES[name]).parameters.values())[1:]
        _require_known(settings, [parameter.name for parameter in parameters], f"key of {name}")
        for parameter in parameters:
            key, hint = parameter.name, hints[parameter.name]
            if key not in settings:
                if parameter.default is parameter.empty:
                    raise SurgeonError(f"{name} needs the key '{key}'.")
            elif _is_source(hint):
                _require_known(
                    [settings[key] if isinstance(settings[key], str) else repr(settings[key])], sources, "source"
                )
            elif get_origin(hint) is Literal:
                _require_known([str(settings[key])], get_args(hint), f"value of {key}")
            elif not _fits(settings[key], hint):
                raise SurgeonError(f"'{key}' must be {_in_words(hint)}, not {settings[key]!r:.60}.")
    except SurgeonError as error:
        raise SurgeonError(f"pass {number}: {error}") from None
    return name, settings


def _require_known(words: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for word in words:
        if word not in known:
            raise SurgeonError(
                f"'{word:.60}' is no {what}.{suggestion(word[:60], known)} Known: {', '.join(known) or 'none'}."
            )


def _options(hint: Any) -> list[Any]:
    return (
        [option for option in get_args(hint) if option is not type(None)]
        if get_origin(hint) in (Union, UnionType)
        else [hint]
    )


def _is_source(hint: Any) -> bool:
    return Checkpoint in _options(hint)


def _fits(value: object, hint: Any) -> bool:
    return any(
        isinstance(value, list) and all(_fits(item, get_args(option)[0]) for item in value)
        if get_origin(option) is Sequence
        else type(value) is option or (option is float and type(value) is int and abs(value) < 1 << 53)
        for option in _options(hint)
    )


def _in_words(hint: Any) -> str:
    return " or ".join(_TYPE_NAMES.get(o) or f"a list, each item {_in_words(get_args(o)[0])}" for o in _options(hint))
