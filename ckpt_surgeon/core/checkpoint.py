"""A checkpoint is an immutable value; a pass is a function from one to another."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ckpt_surgeon.core import names
from ckpt_surgeon.core.config import Config, is_tied, text_settings, with_quantization, with_setting
from ckpt_surgeon.core.dtypes import TORCH_NAMES
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EMBEDDING, HEAD
from ckpt_surgeon.core.target import ANY_TARGET, Target
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.families.family import Family
from ckpt_surgeon.families.table import family_of


class Step(NamedTuple):
    """A pass, as the manifest records it."""

    name: str
    parameters: dict[str, Any]
    modules: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """Modules by name, and a config. Passes return a new one; neither may be changed in place.

    The members that docs/python.md lists are public. The others serve this package, and may change in any release.
    """

    modules: Mapping[str, Module]
    config: Config
    # The first source is the base, whose other files are carried over.
    sources: tuple[Inventory, ...]
    opened_as: Checkpoint | None = None
    steps: tuple[Step, ...] = ()
    remarks: tuple[Remark, ...] = ()
    patched_layout: bool = False
    dialect_dropped: bool = False  # at some step nothing was quantized, so the opened config declares nothing
    must_be_whole: bool = False  # the result must be whole, even where the input was not
    open_parent_folder: Callable[[], Checkpoint] | None = None  # for a single file: the checkpoint that it lies in
    same_model_sources: tuple[Inventory, ...] = ()  # sources known to hold the same model
    target: Target = ANY_TARGET

    def __repr__(self) -> str:
        return f"<Checkpoint {self.label!r}: {len(self.modules):,} modules, {len(self.steps)} passes>"

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return {
            f"{name}.{part}" if part else name: tensor
            for name, module in self.modules.items()
            for part, tensor in module.parts.items()
        }

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def select(self, selectors: str | Sequence[str]) -> list[Module]:
        """The modules with a role or a name that matches a glob. A selector that matches nothing is an error."""
        return names.select(self.modules.values(), selectors)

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
        added, dropped = {module.name: module for module in put}, {module.name for module in drop}
        modules = {key: module for key, module in self.modules.items() if key not in dropped} | added
        # Through JSON, so that what the manifest cannot hold fails here and not after the shards are written.
        step = Step(name, json.loads(json.dumps(dict(parameters or {}))), (*added, *sorted(dropped - added.keys())))
        edited = self.changed(
            modules=modules, config=self.config if config is None else config, steps=(*self.steps, step)
        )
        # At once and not on saving, so that later passes see what they would after a save.
        return edited.without_dialect() if self.is_quantized and not edited.is_quantized else edited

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
        """With those settings of its target that are given. This is no pass, and leaves no entry in the history."""
        target = self.target.updated(tp, gpu, engine)
        return self if target == self.target else replace(self, target=target)

    def with_remarks(self, *remarks: Remark) -> Checkpoint:
        return self.changed(remarks=tuple(dict.fromkeys((*self.remarks, *remarks)))) if remarks else self

    def with_source(self, other: Checkpoint) -> Checkpoint:
        inventories = (*self.sources, *(i for i in other.sources if i not in self.sources))
        return self.changed(sources=inventories).with_remarks(*other.remarks)

    @property
    def original(self) -> Checkpoint:
        """This checkpoint as it was opened."""
        return self.opened_as or self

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
    def trunk_prefix(self) -> str:
        places = (module.place for module in self.modules.values())
        return next((place.prefix for place in places if place.layer is not None and not place.mtp), "model.")

    def with_true_mtp_key(self) -> Checkpoint:
        family = self.family
        if not family or not family.mtp_key:
            return self
        depth, stated = family.mtp_depth(self.mtp_modules), self.settings.get(family.mtp_key)
        if (type(stated) is int and stated == depth) or (stated is None and not depth):
            return self
        # Without the key, the config classes of trailing heads assume one.
        return self.changed(
            config=with_setting(self.config, family.mtp_key, depth or (0 if family.trailing_mtp else None))
        )

    @cached_property
    def by_place(self) -> dict[object, Module]:
        return {module.place.key: module for module in self.modules.values()}

    @cached_property
    def mtp_modules(self) -> list[Module]:
        return [module for module in self.modules.values() if module.place.mtp]

    @cached_property
    def _outside_layers(self) -> dict[str, Module]:
        return {m.role: m for m in self.modules.values() if m.place.layer is None and not m.place.mtp}

    @property
    def embedding(self) -> Module | None:
        return self._outside_layers.get(EMBEDDING)

    @property
    def lm_head(self) -> Module | None:
        return self._outside_layers.get(HEAD)

    @property
    def is_tied(self) -> bool:
        family = self.family
        unstated = "tie_word_embeddings" not in self.config | self.settings
        return is_tied(self.config) or bool(unstated and family and family.ties_by_default)

    @property
    def dtype(self) -> str:
        """The embedding's dtype, since some tools write a wrong one into the config."""
        if self.embedding and self.embedding.weight.dtype in TORCH_NAMES:
            return self.embedding.weight.dtype
        stated = [config.get(key) for config in (self.config, self.settings) for key in ("dtype", "torch_dtype")]
        return "F16" if "float16" in stated and "bfloat16" not in stated else "BF16"
