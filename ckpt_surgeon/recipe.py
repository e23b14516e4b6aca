"""Recipes: TOML files that name sources and an ordered list of passes."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

import ckpt_surgeon as api
from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.target import Target
from ckpt_surgeon.core.text import Texts
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.fitting.recipe import recalled, texts_of
from ckpt_surgeon.storage.paths import user_path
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
        *("rescale_conv1d", "quantize", "quantize_ngram_table", "take", "drop", "rename"),
        *("merge_lora", "text_only", "set_config", "trim_drafter", "fit", "tune"),
    )
}
_COMMAND_NAMES = {"add_mtp": "graft_mtp", "audit_sigma": "rescale_conv1d"}
_TYPE_NAMES = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}
_Kind = Literal["source", "sources", "texts", "file"]
_KINDS: dict[object, _Kind] = {Checkpoint: "source", Sequence[Checkpoint]: "sources", os.PathLike[str]: "file"}
_WRITTEN_AS = {"source": str, "sources": Sequence[str], "texts": str | Sequence[str], "file": str}


class _RecipeFile(msgspec.Struct, rename={"passes": "pass"}):
    """The top level of a recipe. The keys of each pass are checked against its function."""

    sources: Annotated[dict[str, Any], msgspec.Meta(min_length=1)]
    passes: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    version: Any = FORMAT_VERSION
    base: str | None = None
    output: str | None = None
    tp: int | None = None
    gpu: str | None = None
    engine: str | None = None


_IF_ABSENT_OR_WRONG = {
    "sources": "a [sources] table must name at least one checkpoint.",
    "pass": "there must be at least one [[pass]] table.",
}


@dataclass
class Recipe:
    path: Path
    sources: dict[str, str]
    base: str
    output: Path | None
    passes: list[tuple[str, dict[str, Any]]]
    target: Target

    def open_source(self, name: str) -> Checkpoint:
        """Open a path, which is relative to the recipe, or else a Hub id of the form org/model."""
        location = recalled(self.sources[name])[0]
        path = self.path.parent / user_path(location)
        is_path = path.exists() or location.count("/") != 1 or location.startswith((".", "~", "/"))
        return open_checkpoint(path if is_path or Path(location).exists() else location)

    def apply(self) -> Checkpoint:
        opened = {name: self.open_source(name) for name in self.sources}
        checkpoint = replace(opened[self.base], target=self.target)
        resolvers: dict[_Kind | None, Callable[[Any], object]] = {
            "source": opened.__getitem__,
            "sources": lambda names: [opened[name] for name in names],
            "texts": lambda texts: texts_of(texts, self.path.parent),
            "file": lambda file: self.path.parent / user_path(file),
            None: lambda value: value,
        }
        for number, (name, settings) in enumerate(self.passes, 1):
            hints = get_type_hints(PASSES[name])
            arguments = {key: resolvers[_kind(hints[key])](value) for key, value in settings.items()}
            try:
                checkpoint = PASSES[name](checkpoint, **arguments)
            except SurgeonError as error:
                raise type(error)(f"{self.path}, pass {number} ({name}): {error}") from None
        # A source that no pass drew on is still an input, and is protected as one.
        for source in opened.values():
            checkpoint = checkpoint.with_source(source)
        return checkpoint.with_input_files(self.path)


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
    # The version comes first, since a later one may have keys that this one does not know.
    if table.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise SurgeonError(f"version is {table['version']!r:.60}; this ckpt-surgeon reads version = {FORMAT_VERSION}.")
    hints = {field.encode_name: field.type for field in msgspec.structs.fields(_RecipeFile)}
    _require_known(table, hints, "key")
    for key, hint in hints.items():
        if key not in _IF_ABSENT_OR_WRONG:
            _require_type(key, table.get(key), hint)
        elif not _has_type(table.get(key), hint):
            raise SurgeonError(_IF_ABSENT_OR_WRONG[key])
    file = msgspec.convert(table, _RecipeFile)

    for key, value in (*file.sources.items(), ("output", "." if file.output is None else file.output)):
        if not (_has_type(value, str) and value and value.isprintable()):
            raise SurgeonError(f"'{key:.60}' must be a line of text.")
    base = next(iter(file.sources)) if file.base is None else file.base
    _require_known([base], file.sources, "source")
    passes = []
    for number, entry in enumerate(file.passes, 1):
        try:
            passes.append(_validated_pass(entry, file.sources))
        except SurgeonError as error:
            raise SurgeonError(f"pass {number}: {error}") from None
    output = None if file.output is None else path.parent / user_path(file.output)
    return Recipe(path, file.sources, base, output, passes, Target().updated(file.tp, file.gpu, file.engine))


def _validated_pass(entry: dict[str, Any], sources: dict[str, str]) -> tuple[str, dict[str, Any]]:
    """The name of the pass and its settings, in which a hyphen may stand for an underscore."""
    settings = {key.replace("-", "_"): value for key, value in entry.items()}
    if "name" not in settings:
        raise SurgeonError(f"it needs a name, one of {', '.join(PASSES)}.")
    name = str(settings.pop("name")).replace("-", "_")
    if name in _COMMAND_NAMES:
        raise SurgeonError(f"the pass for that command is named '{_COMMAND_NAMES[name]}'.")
    _require_known([name], PASSES, "pass")
    if misplaced := sorted(settings.keys() & {"tp", "gpu", "engine", "output"}):
        raise SurgeonError(f"'{misplaced[0]}' belongs at the top of the file, before [sources] and any [[pass]].")
    hints = get_type_hints(PASSES[name])
    _, *parameters = inspect.signature(PASSES[name]).parameters.values()
    _require_known(settings, [parameter.name for parameter in parameters], f"key of {name}")
    for parameter in parameters:
        key, hint = parameter.name, hints[parameter.name]
        if key not in settings:
            if parameter.default is parameter.empty:
                raise SurgeonError(f"{name} needs the key '{key}'.")
        elif kind := _kind(hint):
            _require_type(key, settings[key], _WRITTEN_AS[kind])
            if kind in ("source", "sources"):
                _require_known([settings[key]] if kind == "source" else settings[key], sources, "source")
        elif get_origin(hint) is Literal:
            _require_known([str(settings[key])], get_args(hint), f"value of {key}")
        else:
            _require_type(key, settings[key], hint)
    return name, settings


def _require_known(words: Iterable[str], known: Iterable[str], what: str) -> None:
    """Refuse an unknown word, and suggest another spelling, which msgspec would not."""
    known = list(known)
    for word in words:
        if word not in known:
            hint = suggestion(word[:60], known)
            raise SurgeonError(f"'{word:.60}' is not a known {what}.{hint} Known: {', '.join(known) or 'none'}.")


def _require_type(key: str, value: object, hint: Any) -> None:
    if not _has_type(value, hint):
        raise SurgeonError(f"'{key}' must be {_in_words(hint)}, not {value!r:.60}.")


def _has_type(value: object, hint: Any) -> bool:
    try:
        msgspec.convert(value, hint)
    except msgspec.ValidationError:
        return False
    return True


def _alternatives(hint: Any) -> list[Any]:
    """The members of a union without None, which TOML cannot express."""
    if get_origin(hint) not in (Union, UnionType):
        return [hint]
    return [member for member in get_args(hint) if member is not type(None)]


def _kind(hint: Any) -> _Kind | None:
    """What a parameter's value stands for, if a recipe gives it by a name or a path."""
    alternatives = _alternatives(hint)
    if alternatives == _alternatives(Texts):
        return "texts"
    return next((kind for member, kind in _KINDS.items() if member in alternatives), None)


def _in_words(hint: Any) -> str:
    """A type in the words of someone who writes TOML, where msgspec's message would use those of Python and JSON."""
    words = []
    for alternative in _alternatives(hint):
        if get_origin(alternative) is Sequence:
            words.append(f"a list, each item {_in_words(get_args(alternative)[0])}")
        elif get_origin(alternative) is Mapping:
            words.append("a table")
        else:
            words.append(_TYPE_NAMES.get(alternative, "text"))
    return " or ".join(words)
