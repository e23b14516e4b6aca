"""Which parameter of transformers' model each stored tensor fills. Only names and shapes are looked at."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.codecs.ngram_table import SCALE_NAMES
from ckpt_surgeon.core.module import Module, tensor_name
from ckpt_surgeon.core.stacks import DOWN, GATE, GATE_UP, UP
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime import internals
from ckpt_surgeon.runtime.internals import loading
from ckpt_surgeon.units import counted

# What a quantized module can hold beside its weight. No model has a place for the last, so it is refused.
_OUTSIDE_CODECS = ("bias", "_bias", "pre_quant_scale")
_TABLE_SHARD = re.compile(r"(.*)\.shard_[0-9]+\.weight")
_UP_TO_LAYER = re.compile(r".*?\.[0-9]+\.|")


class Value(NamedTuple):
    """A module's weight, however it is stored, or another of its tensors."""

    module: Module
    part: str | None = None  # None for the weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.module.shape if self.part is None else self.module.parts[self.part].shape


class Piece(NamedTuple):
    """A value, and the part of a parameter that it fills."""

    value: Value
    expert: int | None = None
    rows: slice = slice(None)
    is_transposed: bool = False  # the parameter holds it as [inputs, outputs]

    def region(self, parameter: torch.Tensor) -> torch.Tensor:
        """A view with the value's shape."""
        matrix = parameter if self.expert is None else parameter[self.expert]
        matrix = matrix.mT if self.is_transposed else matrix
        return matrix[self.rows] if matrix.ndim else matrix

    def region_shape(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """That of `region`, without the cost of making views. None if the parameter has no such expert."""
        if self.expert is not None and self.expert >= shape[0]:
            return None
        shape = shape if self.expert is None else shape[1:]
        shape = shape[::-1] if self.is_transposed else shape
        return (len(range(shape[0])[self.rows]), *shape[1:]) if shape else ()


@dataclass(eq=False)
class Conversion:
    """Values that one of transformers' own rules must split, join or transpose."""

    rule: Any
    first_target: str
    values: list[tuple[str, Value]] = field(default_factory=list)  # each with the rule's pattern that it matched

    @property
    def joins_rows(self) -> bool:
        """Whether it only puts matrices one below the other, as for gate and up."""
        (first, *others), values = self.rule.operations, (value for _, value in self.values)
        is_concatenation = type(first) is loading.Concatenate and first.dim == 0 and not others
        return is_concatenation and all(len(value.shape) == 2 for value in values)

    def apply(self, tensors: Sequence[torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
        rule = deepcopy(self.rule)
        for (pattern, value), tensor in zip(self.values, tensors, strict=True):
            rule.add_tensor(self.first_target, value.module.name, pattern, tensor)
        results = rule.convert(self.first_target, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class Placement:
    """`modules` are by the names under which transformers would meet them, and `rules` are how it renames those."""

    def __init__(self, model: torch.nn.Module, modules: Mapping[str, Module], rules: Sequence[Any] = ()) -> None:
        self.parameters: dict[str, torch.Tensor] = model.state_dict()
        self.pieces: dict[str, list[Piece]] = {}
        self.conversions: dict[str, Conversion] = {}
        self.unexpected: list[str] = []
        self.misshapen: set[str] = set()
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._prefix = getattr(model, "base_model_prefix", None)
        self._model = model
        self._experts_paths: dict[str, str | None] = {}
        self._shards: dict[str, list[tuple[str, Value]]] = {}

        to_convert = []
        for name, module in modules.items():
            for key, value in _values(name, module):
                if not self._place_expert(key, value) and not self._place_table_shard(key, value):
                    to_convert += self._place(key, value)
        self._join_shards()
        self._convert(to_convert, model)
        for name, pieces in self.pieces.items():
            if sum(prod(piece.value.shape) for piece in pieces) != self.parameters[name].numel():
                self.misshapen.add(name)

    def __contains__(self, parameter: str) -> bool:
        return parameter in self.pieces or parameter in self.conversions

    def values_of(self, parameter: str) -> list[Value]:
        if parameter in self.conversions:
            return [value for _, value in self.conversions[parameter].values]
        return [piece.value for piece in self.pieces[parameter]]

    def tie(self, one: str, other: str) -> None:
        """Fill whichever of two tied parameters is not stored from the one that is."""
        for target, source in ((one, other), (other, one)):
            if target not in self and source in self.pieces:
                self.pieces[target] = self.pieces[source]

    def _renamed(self, key: str, converters: Sequence[Any] = ()) -> tuple[str, str | None]:
        """The parameter's name, and the pattern of the converter that it needs, if any."""
        name, pattern = loading.rename_source_key(key, self._renamings, list(converters), self._prefix, self.parameters)
        if name not in self.parameters and key in self.parameters:
            return key, None
        return name, pattern

    def _place(self, key: str, value: Value) -> list[tuple[str, str, str, Value]]:
        """Find a value's parameter. Gives the value back if it needs a conversion."""
        name, pattern = self._renamed(key, self._converters)
        if name not in self.parameters:
            self.unexpected.append(key)
        elif pattern is not None:
            return [(key, name, pattern, value)]
        else:
            # The model's Conv1D layers have become linear ones.
            is_transposed = value.part is None and value.module.is_matrix and value.module.place.layout.is_transposed
            self._add(name, Piece(value, is_transposed=is_transposed))
        return []

    def _add(self, name: str, piece: Piece) -> None:
        self.pieces.setdefault(name, []).append(piece)
        if piece.region_shape(self.parameters[name].shape) != piece.value.shape:
            self.misshapen.add(name)

    def _place_expert(self, key: str, value: Value) -> bool:
        """Experts are decoded straight into their stack. Stacking them afterwards would take twice the memory."""
        place = value.module.place
        if place.expert is None or value.part not in (None, "bias"):
            return False
        if (path := self._experts_path(key[: key.rfind(f".{place.expert}.")])) is None:
            return False
        owner = self._model.get_submodule(path)
        is_half = place.leaf in (GATE, UP) and f"{path}.{GATE_UP}" in self.parameters
        name = f"{path}.{GATE_UP if is_half else place.leaf}{'_bias' if value.part else ''}"
        if name not in self.parameters:
            return False
        rows = slice(None)
        if is_half:
            half, height = int(place.leaf == UP), value.shape[0]
            rows = (
                slice(half, None, 2) if internals.is_interleaved(owner) else slice(half * height, (half + 1) * height)
            )
        self._add(name, Piece(value, place.expert, rows, internals.is_transposed(owner) and not value.part))
        return True

    def _experts_path(self, stored_parent: str) -> str | None:
        """The module that holds these experts as stacks. Under another name, it is the only one in their layer."""
        if stored_parent not in self._experts_paths:
            renamed = self._renamed(f"{stored_parent}.{DOWN}")[0]
            layer = _UP_TO_LAYER.findall(renamed)[0]
            found = [renamed] if renamed in self.parameters else self.parameters
            found = [name for name in found if name.startswith(layer) and name.endswith(f".experts.{DOWN}")]
            self._experts_paths[stored_parent] = found[0].rpartition(".")[0] if len(found) == 1 else None
        return self._experts_paths[stored_parent]

    def _place_table_shard(self, key: str, value: Value) -> bool:
        if not value.module.place.is_ple_table:
            return False
        if value.part in SCALE_NAMES.values() and prod(value.shape) == 1:
            return True  # The shards decode with it.
        shard = _TABLE_SHARD.fullmatch(key)
        if not shard or (name := self._renamed(f"{shard[1]}.weight")[0]) not in self.parameters:
            return False
        self._shards.setdefault(name, []).append((key, value))
        return True

    def _join_shards(self) -> None:
        for name, shards in self._shards.items():
            first_row = 0
            for _, value in sorted(shards, key=lambda shard: loading.dot_natural_key(shard[0].replace("shard_", ""))):
                self.pieces.setdefault(name, []).append(Piece(value, rows=slice(first_row, first_row + value.shape[0])))
                first_row += value.shape[0]

    def _convert(self, matched: list[tuple[str, str, str, Value]], model: torch.nn.Module) -> None:
        """Each conversion is tried on tensors without data, to learn the names and shapes of its results."""
        rules = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}
        conversions: dict[str, Conversion] = {}
        for _, name, pattern, value in sorted(matched, key=lambda match: loading.dot_natural_key(match[0])):
            conversions.setdefault(name, Conversion(rules[pattern], name)).values.append((pattern, value))
        for conversion in conversions.values():
            if conversion.joins_rows:
                self._add_in_rows(conversion)
                continue
            empty = [torch.empty(value.shape, device="meta") for _, value in conversion.values]
            for name, result in conversion.apply(empty, model).items():
                self.conversions[name] = conversion
                if name not in self.parameters or self.parameters[name].shape != result.shape:
                    self.misshapen.add(name)

    def _add_in_rows(self, conversion: Conversion) -> None:
        """Place matrices that are joined by rows as pieces, so that calibration can see and replace each."""
        patterns, first_row = conversion.rule.source_patterns, 0
        for _, value in sorted(conversion.values, key=lambda pair: patterns.index(pair[0])):
            self._add(conversion.first_target, Piece(value, rows=slice(first_row, first_row + value.shape[0])))
            first_row += value.shape[0]


def _values(name: str, module: Module) -> Iterator[tuple[str, Value]]:
    """A module's values, under the names that they have in an unquantized checkpoint."""
    is_coded = module.scheme.quantized and len(module.parts) > 1
    weight = "" if module.weight_part == "_blocks" else "weight"
    parts = [weight, *(part for part in _OUTSIDE_CODECS if part in module.parts)] if is_coded else module.parts
    for part in parts:
        yield tensor_name(name, part), Value(module, None if part in ("weight", "") else part)


def describe_faults(faults: Mapping[str, Collection[str]]) -> str:
    """`faults` has the names of tensors by their fault, such as "missing"."""
    return " and ".join(
        f"{counted(len(names), f'{kind} tensor')} ({min(names)})" for kind, names in faults.items() if names
    )


def refuse_faults(name: str, faults: Mapping[str, Collection[str]]) -> None:
    if found := describe_faults(faults):
        raise SurgeonError(f"{name} has {found}, so running it would mean nothing. Run 'ckpt-surgeon check' on it.")
