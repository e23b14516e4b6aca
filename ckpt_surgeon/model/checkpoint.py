"""A checkpoint is an immutable value; a pass is a function from one to another."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ckpt_surgeon.model import names
from ckpt_surgeon.model.config import Config, is_tied, text_settings, with_quantization, with_setting
from ckpt_surgeon.model.dtypes import TORCH_NAMES
from ckpt_surgeon.model.expected import mtp_depth
from ckpt_surgeon.model.families import Family, family_of
from ckpt_surgeon.model.inventory import Inventory
from ckpt_surgeon.model.module import Module
from ckpt_surgeon.model.roles import EMBEDDING, HEAD
from ckpt_surgeon.model.tensor import Tensor


class Step(NamedTuple):
    """A pass, as the manifest records it."""

    name: str
    parameters: dict[str, Any]
    modules: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """Modules by name, and a config. Passes return a new one; neither may be changed in place."""

    modules: Mapping[str, Module]
    config: Config
    # Names with an underscore are shared within the package, and are no part of the public API.
    # The first source is the base, whose other files are carried over.
    _sources: tuple[Inventory, ...]
    _opened: Checkpoint | None = None
    _steps: tuple[Step, ...] = ()
    _remarks: tuple[str, ...] = ()
    _patched_layout: bool = False
    _dialect_dropped: bool = False  # at some step nothing was quantized, so the opened config declares nothing
    _strict: bool = False  # the result must be whole, even where the input was not
    _open_folder: Callable[[], Checkpoint] | None = None  # for a single file: the checkpoint that it lies in
    _vetted: tuple[Inventory, ...] = ()  # sources known to hold the same model

    def __repr__(self) -> str:
        return f"<Checkpoint {self._label!r}: {len(self.modules):,} modules, {len(self._steps)} passes>"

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
        edited = self._with(
            modules=modules, config=self.config if config is None else config, _steps=(*self._steps, step)
        )
        # At once and not on saving, so that later passes see what they would after a save.
        return edited._without_dialect() if self._quantized and not edited._quantized else edited

    def _without_dialect(self) -> Checkpoint:
        return self._with(config=with_quantization(self.config, None), _dialect_dropped=True)

    @property
    def _quantized(self) -> bool:
        return any(module.needs_declaring for module in self.modules.values())

    @property
    def _quantization_copies(self) -> dict[str, Config]:
        return {} if self._dialect_dropped else self._base.quantization_copies

    def _with(self, **changes: Any) -> Checkpoint:
        return replace(self, _opened=self._original, **changes)

    def _remark(self, *remarks: str) -> Checkpoint:
        """Leave lines for the user, each starting with 'note:' or 'warning:'."""
        return self._with(_remarks=tuple(dict.fromkeys((*self._remarks, *remarks)))) if remarks else self

    def _drawing_on(self, other: Checkpoint) -> Checkpoint:
        inventories = (*self._sources, *(i for i in other._sources if i not in self._sources))
        return self._with(_sources=inventories)._remark(*other._remarks)

    @property
    def _original(self) -> Checkpoint:
        """This checkpoint as it was opened."""
        return self._opened or self

    @property
    def _base(self) -> Inventory:
        return self._sources[0]

    @property
    def _label(self) -> str:
        return self._base.source.label

    @property
    def _family(self) -> Family | None:
        return family_of(self.config)

    @property
    def _settings(self) -> Config:
        return text_settings(self.config)

    @property
    def _trunk_prefix(self) -> str:
        places = (module.place for module in self.modules.values())
        return next((place.prefix for place in places if place.layer is not None and not place.mtp), "model.")

    def _with_true_mtp_key(self) -> Checkpoint:
        family = self._family
        if not family or not family.mtp_key:
            return self
        depth, stated = mtp_depth(family, self._mtp), self._settings.get(family.mtp_key)
        if (type(stated) is int and stated == depth) or (stated is None and not depth):
            return self
        # Without the key, the config classes of trailing heads assume one.
        return self._with(
            config=with_setting(self.config, family.mtp_key, depth or (0 if family.trailing_mtp else None))
        )

    @cached_property
    def _by_place(self) -> dict[object, Module]:
        return {module.place.key: module for module in self.modules.values()}

    @cached_property
    def _mtp(self) -> list[Module]:
        return [module for module in self.modules.values() if module.place.mtp]

    @cached_property
    def _outside_layers(self) -> dict[str, Module]:
        return {m.role: m for m in self.modules.values() if m.place.layer is None and not m.place.mtp}

    @property
    def _embedding(self) -> Module | None:
        return self._outside_layers.get(EMBEDDING)

    @property
    def _head(self) -> Module | None:
        return self._outside_layers.get(HEAD)

    @property
    def _tied(self) -> bool:
        family = self._family
        unstated = "tie_word_embeddings" not in self.config | self._settings
        return is_tied(self.config) or bool(unstated and family and family.ties_by_default)

    @property
    def _dtype(self) -> str:
        """The embedding's dtype, since some tools write a wrong one into the config."""
        if self._embedding and self._embedding.weight.dtype in TORCH_NAMES:
            return self._embedding.weight.dtype
        stated = [config.get(key) for config in (self.config, self._settings) for key in ("dtype", "torch_dtype")]
        return "F16" if "float16" in stated and "bfloat16" not in stated else "BF16"
