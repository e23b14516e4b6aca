"""A checkpoint is an immutable value; a pass is a function from one to another."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from ckpt_surgeon.core import selectors as selecting
from ckpt_surgeon.core.config import Config, count, is_tied, text_settings, with_quantization, with_setting
from ckpt_surgeon.core.dtypes import TORCH_NAMES
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.module import Module, kinds_of, tensor_name
from ckpt_surgeon.core.names import grouped
from ckpt_surgeon.core.roles import EMBEDDING, LM_HEAD, UNKNOWN, Section
from ckpt_surgeon.core.target import ANY_TARGET, Target
from ckpt_surgeon.core.tensor import File, Tensor
from ckpt_surgeon.core.text import Calibration, combined
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.drafters import PROJECTION_NAMES, VOCABULARY_KEY, Drafter
from ckpt_surgeon.families.family import Family
from ckpt_surgeon.families.table import family_of

Value = TypeVar("Value")
_NOTABLE_SHARE = 0.05
_ANY_DRAFTER_CLASS = re.compile(r"Eagle|DFlash|DSpark|Draft|Medusa|Speculator|Assistant|MTP", re.IGNORECASE)
_ANY_DRAFTER_KEYS = (VOCABULARY_KEY, "dflash_config", "eagle_config", "speculators_model_type", "speculators_config")


class ReadOnlyDict(dict[str, Value]):
    """Unlike a MappingProxyType, it can be pickled, and its error says what to do."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise SurgeonError(
            "A checkpoint's modules and tensors cannot be changed in place. "
            "put_tensors(), drop() and Checkpoint.edit() return a changed copy."
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class Step(NamedTuple):
    """A pass, as the manifest records it."""

    name: str
    parameters: dict[str, Any]
    modules: tuple[str, ...]


class DonorSteps(NamedTuple):
    """The passes that another checkpoint had been through, without being saved, when this one drew on it."""

    sources: tuple[Inventory, ...]
    steps: tuple[Step, ...]


class Tuning(NamedTuple):
    """The request to train a checkpoint towards its original when it is saved."""

    original: Checkpoint
    data: Calibration


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """Modules by name, and a config. Passes return a new checkpoint, and leave their argument as it is.

    The members that docs/python.md lists are public. The others serve this package, and may change in any release.
    """

    modules: Mapping[str, Module]
    config: Config
    # The first source is the base, whose other files are carried over.
    sources: tuple[Inventory, ...]
    opened_as: Checkpoint | None = None  # None until a pass has run
    steps: tuple[Step, ...] = ()
    donor_steps: tuple[DonorSteps, ...] = ()
    remarks: tuple[Remark, ...] = ()
    file_changes: Mapping[str, File | None] = field(default_factory=dict)  # to the base's small files; None removes
    patched_layout: bool = False
    dialect_dropped: bool = False  # at some step nothing was quantized, so the opened config declares nothing
    must_be_whole: bool = False  # the result must be whole, even where the input was not
    open_parent_folder: Callable[[], Checkpoint] | None = None  # for a single file: the checkpoint that it lies in
    same_model_sources: tuple[Inventory, ...] = ()  # sources known to hold the same model
    target: Target = ANY_TARGET
    recipe: Callable[[], str] | None = None  # gives the text of a recipe that rebuilds it; any pass drops it
    calibration: Calibration | None = None  # set while some modules wait to be rounded with it
    tuning: Tuning | None = None
    input_files: tuple[Path, ...] = ()  # other inputs, such as a recipe or a text, which no output may replace

    def __post_init__(self) -> None:
        if not isinstance(self.modules, ReadOnlyDict):
            object.__setattr__(self, "modules", ReadOnlyDict(self.modules))
        if self.opened_as is None:
            # The inventory keeps the config as it is stored, so that saving notices an edit that was made in place.
            object.__setattr__(self, "config", _json_copy(self.config, "The config"))

    def __repr__(self) -> str:
        return f"<Checkpoint {self.label!r}: {len(self.modules):,} modules, {len(self.steps)} passes>"

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return ReadOnlyDict(
            (tensor_name(name, part), tensor)
            for name, module in self.modules.items()
            for part, tensor in module.parts.items()
        )

    @cached_property
    def files(self) -> Mapping[str, File]:
        """The base's files, as the passes have left them."""
        files: dict[str, File | None] = {**self.base.source.files, **self.file_changes}
        return {name: file for name, file in files.items() if file is not None}

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def select(self, selectors: str | Sequence[str]) -> list[Module]:
        """The modules that match roles, globs or ranges of layers. A selector that matches nothing is an error."""
        return selecting.select(self.modules.values(), selectors).modules

    def edit(
        self,
        name: str,
        *,
        put: Iterable[Module] = (),
        drop: Iterable[Module] = (),
        config: Config | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """A copy with modules dropped, added or replaced, and one more entry in its history."""
        self.require_not_tuned()
        added, dropped = {module.name: module for module in put}, {module.name for module in drop}
        modules = {key: module for key, module in self.modules.items() if key not in dropped} | added
        touched = (*added, *sorted(dropped - added.keys()))
        step = Step(name, _json_copy(dict(parameters or {}), "`parameters`"), touched)
        own_config = _json_copy(self.config if config is None else config, "The config")
        edited = self.changed(modules=modules, config=own_config, steps=(*self.steps, step), recipe=None)
        # The quantization config goes now and not on saving, so that later passes see what they would after a save.
        return edited.without_dialect() if self.is_quantized and not edited.is_quantized else edited

    def require_not_tuned(self) -> None:
        if self.tuning:
            raise SurgeonError(
                f"{self.label} is tuned when it is saved. Put tune last, or save the checkpoint and open the result."
            )

    def without_dialect(self) -> Checkpoint:
        return self.changed(config=with_quantization(self.config, None), dialect_dropped=True)

    @property
    def is_quantized(self) -> bool:
        return any(module.needs_declaring for module in self.modules.values())

    @property
    def quantization_copies(self) -> dict[str, Config]:
        return {} if self.dialect_dropped else self.base.quantization_copies

    def changed(self, **changes: Any) -> Checkpoint:
        return replace(self, opened_as=self.original, **changes)

    def for_target(self, tp: int | None = None, gpu: str | None = None, engine: str | None = None) -> Checkpoint:
        """The checkpoint with those settings of its target that are given.

        This is no pass, and leaves no entry in the history.
        """
        target = self.target.updated(tp, gpu, engine)
        return self if target == self.target else replace(self, target=target)

    def with_remarks(self, *remarks: Remark) -> Checkpoint:
        return self.changed(remarks=tuple(dict.fromkeys((*self.remarks, *remarks)))) if remarks else self

    def with_note(self, text: str) -> Checkpoint:
        return self.with_remarks(Remark.note(text))

    def with_warning(self, text: str) -> Checkpoint:
        return self.with_remarks(Remark.warning(text))

    def with_source(self, other: Checkpoint) -> Checkpoint:
        """Make another checkpoint an input, which protects its files and puts its history into the manifest."""
        other.require_not_tuned()
        new_sources = [inventory for inventory in other.sources if inventory not in self.sources]
        donor_steps = list(self.donor_steps)
        for record in (*other.donor_steps, DonorSteps(other.sources, other.steps)):
            if record.steps and record not in donor_steps:
                donor_steps.append(record)
        result = self.changed(sources=(*self.sources, *new_sources), donor_steps=tuple(donor_steps))
        return (
            result.with_remarks(*other.remarks).with_calibration(other.calibration).with_input_files(*other.input_files)
        )

    def with_input_files(self, *paths: Path) -> Checkpoint:
        return replace(self, input_files=(*self.input_files, *paths)) if paths else self

    def with_calibration(self, calibration: Calibration | None) -> Checkpoint:
        return self.changed(calibration=combined(self.calibration, calibration)) if calibration else self

    @cached_property
    def original(self) -> Checkpoint:
        """This checkpoint as it was opened."""
        return self.opened_as or replace(self, config=self.base.config)

    @property
    def base(self) -> Inventory:
        return self.sources[0]

    @property
    def label(self) -> str:
        return self.base.source.label

    @property
    def family(self) -> Family | None:
        return family_of(self.config)

    @property
    def settings(self) -> Config:
        return text_settings(self.config)

    @property
    def hidden_size(self) -> int:
        """The width of the hidden states, or 0 if the config does not state it."""
        return count(self.settings, "hidden_size")

    @property
    def trunk_prefix(self) -> str:
        places = (module.place for module in self.modules.values())
        return next((place.prefix for place in places if place.layer is not None and not place.mtp), "model.")

    def with_true_mtp_key(self) -> Checkpoint:
        """The checkpoint with a config that declares as many MTP steps as are stored."""
        family = self.family
        if not family or not family.mtp_key:
            return self
        depth, stated = family.mtp_depth(self.mtp_modules), self.settings.get(family.mtp_key)
        if (type(stated) is int and stated == depth) or (stated is None and not depth):
            return self
        # Families with a trailing head assume one step where the key is absent, so they need an explicit 0.
        value = depth if depth or family.trailing_mtp else None
        return self.changed(config=with_setting(self.config, family.mtp_key, value))

    @cached_property
    def by_place(self) -> dict[object, list[Module]]:
        """A place has several modules only where the checkpoint has several submodels."""
        return grouped(self.modules.values(), lambda module: module.place.key)

    @cached_property
    def by_section(self) -> dict[Section, list[Module]]:
        return grouped(self.modules.values(), lambda module: module.place.section)

    @cached_property
    def submodels(self) -> dict[str, str]:
        """The trunk's sets of numbered layers, such as an encoder and a decoder, each with its prefix."""
        places = (module.place for module in self.modules.values())
        return {place.submodel: place.prefix for place in places if place.layer is not None and not place.mtp}

    def counterpart(self, module: Module, owner: Checkpoint) -> Module | None:
        """This checkpoint's version of a module of `owner`, whatever prefixes the two use."""
        candidates = self.by_place.get(module.place.key, [])
        for candidate in candidates:
            if candidate.place.prefix == module.place.prefix:
                return candidate
        if len(self.submodels) > 1 or len(owner.submodels) > 1:
            candidates = [candidate for candidate in candidates if candidate.place.submodel == module.place.submodel]
        return candidates[0] if len(candidates) == 1 else None

    @cached_property
    def mtp_modules(self) -> list[Module]:
        return [module for module in self.modules.values() if module.place.mtp]

    @cached_property
    def kinds_by_layer(self) -> list[list[Module]]:
        """Each layer's modules that differ only in their expert, so that one stands for all."""
        return kinds_of(self.modules.values(), by_layer=True)

    @cached_property
    def trunk_modules(self) -> list[Module]:
        return [module for module in self.modules.values() if not module.place.mtp]

    @cached_property
    def _outside_layers(self) -> dict[str, Module]:
        return {module.role: module for module in self.trunk_modules if module.place.layer is None}

    @property
    def embedding(self) -> Module | None:
        return self._outside_layers.get(EMBEDDING)

    @property
    def lm_head(self) -> Module | None:
        return self._outside_layers.get(LM_HEAD)

    @property
    def is_tied(self) -> bool:
        family = self.family
        if family and family.never_ties:
            return False
        unstated = "tie_word_embeddings" not in self.config | self.settings
        # Many architectures tie by default. In one that has no family, an absent LM head is the only sign of that.
        by_default = family.ties_by_default if family else "model_type" in self.config and self.lm_head is None
        return is_tied(self.config) or (unstated and by_default)

    @property
    def unplaced_bytes(self) -> int:
        """Those of the modules of unknown role."""
        return sum(module.nbytes for module in self.modules.values() if module.role == UNKNOWN)

    def unplaced_cause(self) -> str:
        """A sentence for a refusal that unknown roles may have caused. It is empty where they hold few bytes."""
        if (share := self.unplaced_bytes / (self.nbytes or 1)) < _NOTABLE_SHARE:
            return ""
        largest = max((m for m in self.modules.values() if m.role == UNKNOWN), key=lambda module: module.nbytes)
        return (
            f"{share:.0%} of the bytes of {self.label} are in modules whose role is unknown, such as {largest.name}. "
            "'ckpt-surgeon quantize --select' quantizes such modules by name."
        )

    @property
    def dtype(self) -> str:
        """The embedding's dtype, since some tools write a wrong one into the config."""
        if self.embedding and self.embedding.weight.dtype in TORCH_NAMES:
            return self.embedding.weight.dtype
        stated = [config.get(key) for config in (self.config, self.settings) for key in ("dtype", "torch_dtype")]
        return "F16" if "float16" in stated and "bfloat16" not in stated else "BF16"


def _json_copy(value: dict[str, Any], what: str) -> dict[str, Any]:
    """A deep copy. Going through JSON makes a value that cannot be saved fail now, and not after the long write."""
    try:
        copy: dict[str, Any] = json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise SurgeonError(f"{what} cannot be written as JSON: {error}.") from None
    return copy


def is_known_drafter(checkpoint: Checkpoint) -> bool:
    return isinstance(checkpoint.family, Drafter)


def is_unknown_drafter(checkpoint: Checkpoint) -> bool:
    return is_any_drafter(checkpoint) and not is_known_drafter(checkpoint)


def is_any_drafter(checkpoint: Checkpoint) -> bool:
    """A model for speculative decoding, which may borrow the embedding and more from the one that it drafts for."""
    config = checkpoint.config
    if is_known_drafter(checkpoint) or any(key in config for key in _ANY_DRAFTER_KEYS):
        return True
    classes = str(config.get("architectures"))
    # NVIDIA's Eagle vision models share the name.
    if _ANY_DRAFTER_CLASS.search(classes) and "ConditionalGeneration" not in classes:
        return True
    # The first EAGLE drafters carry the config of the model that they draft for, so only the projection shows them.
    return checkpoint.family is not None and not checkpoint.modules.keys().isdisjoint(PROJECTION_NAMES)
