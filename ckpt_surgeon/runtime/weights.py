"""Filling the parameters of a model that was built without them, and emptying them again."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.weights import decode
from ckpt_surgeon.core.coded import InputRounding
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.runtime import internals
from ckpt_surgeon.runtime.activations import round_inputs_of, shared_rounding
from ckpt_surgeon.runtime.decoding import Reader, Stack, StoredWeight, layout_key, stack_of
from ckpt_surgeon.runtime.device import Arithmetic
from ckpt_surgeon.runtime.placement import Conversion, Piece, Placement, Value

# Rows that lie this close are read together, with those between them.
_GAP_BYTES = 64 << 10
_BYTES_AT_A_TIME = 64 << 20


class Part(NamedTuple):
    """Stored weights that are alike, with their place: one piece of a parameter, or the same rows of all experts."""

    parameter: str
    pieces: list[Piece]
    stack: Stack

    def region(self, parameter: torch.Tensor) -> torch.Tensor:
        """A view with one weight for each piece."""
        first = self.pieces[0]
        if len(self.pieces) == 1:
            return first.region(parameter)[None]
        return (parameter.mT if first.is_transposed else parameter)[:, first.rows]


class Prepared(NamedTuple):
    """What `Weights.read` has put in memory for some parameters, as it is stored."""

    names: Sequence[str]
    parts: list[Part]
    conversions: dict[Conversion, list[Stack]]  # a stack of one for each value
    roundings: dict[str, InputRounding]  # by parameter

    @property
    def first_rounding(self) -> InputRounding | None:
        return next(iter(self.roundings.values()), None)

    def to(self, device: torch.device) -> "Prepared":
        parts = [part._replace(stack=part.stack.to(device)) for part in self.parts]
        conversions = {key: [stack.to(device) for stack in stacks] for key, stacks in self.conversions.items()}
        return self._replace(parts=parts, conversions=conversions)


class Sizes(NamedTuple):
    """The bytes of some parameters."""

    stored: int
    decoded: int


class Weights:
    """The link between a checkpoint's modules and a model's parameters, which are named as in `state_dict`."""

    def __init__(self, network: Any, placement: Placement, checkpoint: Checkpoint, arithmetic: Arithmetic) -> None:
        self.network, self.placement, self.arithmetic = network, placement, arithmetic
        self._tables: dict[str, Table] = {}
        self.rounded: set[str] = set()  # modules whose inputs have been rounded
        self.unrounded: set[str] = set()  # modules that declare a rounding that could not be applied
        self._sources = checkpoint.sources

    def read(self, names: Sequence[str], may_pin: bool = True) -> Prepared:
        """Read the stored bytes of these parameters. This leaves the model alone, so another thread may do it."""
        reader = Reader(self._sources, pinned=may_pin and self.arithmetic.on_gpu)
        parts = [part for name in self._direct(names) for part in self._parts(name, reader)]
        conversions = {
            conversion: [stack_of([_stored(value)], reader) for _, value in conversion.values]
            for conversion in self._conversions(names)
        }
        reader.read()
        return Prepared(names, parts, conversions, self._roundings(names))

    def decoded(self, prepared: Prepared) -> dict[str, torch.Tensor]:
        """The parameters on the device, by name."""
        device, parameters = self.arithmetic.device, self.placement.parameters
        tensors = {name: torch.empty_like(parameters[name], device=device) for name in self._direct(prepared.names)}
        for part in prepared.parts:
            part.stack.decode_into(part.region(tensors[part.parameter]))
        for conversion, stacks in prepared.conversions.items():
            dtype = parameters[conversion.first_target].dtype
            inputs = [torch.empty(value.shape, dtype=dtype, device=device) for _, value in conversion.values]
            for stack, destination in zip(stacks, inputs, strict=True):
                stack.decode_into(destination[None])
            tensors |= {name: each.contiguous() for name, each in conversion.apply(inputs, self.network).items()}
        return tensors

    @contextmanager
    def holding(self, tensors: Mapping[str, torch.Tensor], roundings: Mapping[str, InputRounding]) -> Iterator[None]:
        """Give the model these parameters for the length of a block."""
        with ExitStack() as undo:
            for name, tensor in tensors.items():
                owner, leaf = self.owner(name)
                undo.callback(internals.set_tensor, owner, leaf, getattr(owner, leaf))
                internals.set_tensor(owner, leaf, tensor)
            for name, rounding in roundings.items():
                round_inputs_of(*self.owner(name), rounding, undo)
            yield

    @contextmanager
    def filled(self, prepared: Prepared) -> Iterator[None]:
        """Decode and hold the parameters. The stored bytes are let go."""
        with self.tables(prepared.names), self.holding(self.decoded(prepared), prepared.roundings):
            prepared.parts.clear()
            prepared.conversions.clear()
            yield

    @contextmanager
    def tables(self, names: Sequence[str]) -> Iterator[None]:
        """Let the embeddings among these parameters read their rows when they are asked for them."""
        with ExitStack() as undo:
            for name in filter(self._is_table, names):
                self._open_table(name, undo)
            yield

    def loaded(self, names: Sequence[str]) -> AbstractContextManager[None]:
        """`read` and `filled` in one step."""
        return self.filled(self.read(names))

    def stack(self, name: str) -> torch.Tensor:
        """A view of a filled weight as [matrix, outputs, inputs]. A linear layer is a stack of one."""
        owner, leaf = self.owner(name)
        weight: torch.Tensor = getattr(owner, leaf).data
        return weight.mT if internals.is_transposed(owner) else weight.view(-1, *weight.shape[-2:])

    def hold_embeddings(self, ids: torch.Tensor) -> None:
        """Read the rows for these ids at once, since each batch looks its rows up again for every layer."""
        for name, table in self._tables.items():
            if self.placement.parameters[name].shape[0] > ids.max():
                table.hold(ids)

    def memory(self, names: Sequence[str]) -> Sizes:
        names = [name for name in names if not self._is_table(name)]
        values = [value for name in names for value in self.placement.values_of(name)]
        stored = sum(value.module.nbytes for value in values if value.part is None)
        decoded = sum(self.placement.parameters[name].nbytes for name in names)
        converted = sum(prod(value.shape) for each in self._conversions(names) for _, value in each.values)
        # A conversion holds its inputs and one step of its work beside its results.
        return Sizes(stored, decoded + 2 * converted * self.arithmetic.dtype.itemsize)

    def _direct(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.placement.conversions and not self._is_table(name)]

    def _conversions(self, names: Iterable[str]) -> list[Conversion]:
        by_name = self.placement.conversions
        return list(dict.fromkeys(by_name[name] for name in names if name in by_name))

    def _parts(self, name: str, reader: Reader) -> Iterator[Part]:
        alike: dict[object, list[tuple[Piece, StoredWeight]]] = {}
        for piece in sorted(self.placement.pieces[name], key=lambda piece: piece.expert or 0):
            stored = _stored(piece.value)
            key = piece.rows.start, piece.value.module.scheme, layout_key(stored)
            alike.setdefault(key, []).append((piece, stored))
        for pairs in alike.values():
            has_all_experts = len(pairs) > 1 and len(pairs) == len(self.placement.parameters[name])
            for run in [pairs] if has_all_experts else [[pair] for pair in pairs]:
                yield Part(name, [piece for piece, _ in run], stack_of([stored for _, stored in run], reader))

    def owner(self, name: str) -> tuple[Any, str]:
        """The module that holds a parameter, and the attribute under which it does."""
        path, _, leaf = name.rpartition(".")
        return self.network.get_submodule(path), leaf

    def _is_table(self, name: str) -> bool:
        """Other subclasses of Embedding, such as learned positions, may take something else than ids."""
        owner, leaf = self.owner(name)
        if leaf != "weight" or not isinstance(owner, torch.nn.Embedding) or name in self.placement.conversions:
            return False
        return type(owner) in (torch.nn.Embedding, type(self.network.get_input_embeddings()))

    def _open_table(self, name: str, undo: ExitStack) -> None:
        embedding, _ = self.owner(name)
        undo.callback(internals.set_tensor, embedding, "weight", embedding.weight)
        shards = [decode(value.module) for value in self.placement.values_of(name)]
        table = self._tables[name] = Table(embedding, shards, lambda: Reader(self._sources), self.arithmetic)
        undo.callback(self._tables.pop, name)
        undo.enter_context(embedding.register_forward_pre_hook(table.before_lookup))

    def _roundings(self, names: Sequence[str]) -> dict[str, InputRounding]:
        if not self.arithmetic.rounds_activations:
            return {}
        roundings = {}
        for name in names:
            modules = [value.module for value in self.placement.values_of(name) if value.part is None]
            declaring = [module.name for module in modules if module.scheme.activations]
            if not declaring:
                continue
            rounding = shared_rounding(module.scheme.codec.input_rounding(module) for module in modules)
            if rounding and self._can_round(name):
                roundings[name] = rounding
                self.rounded.update(declaring)
            else:
                self.unrounded.update(declaring)
        return roundings

    def _can_round(self, name: str) -> bool:
        owner, _ = self.owner(name)
        return isinstance(owner, torch.nn.Linear) or internals.can_change_down_inputs(owner)


def _stored(value: Value) -> StoredWeight:
    module = value.module
    if value.part is not None:
        return module.parts[value.part]
    return module.scheme.codec.coded(module) or decode(module)


class Table:
    """Stands in for the weight of an embedding, and reads only the rows that a text uses. The largest have 100 GB.

    `shards` are the lazy values of its rows, in order.
    """

    def __init__(
        self,
        embedding: Any,
        shards: Sequence[Tensor],
        new_reader: Callable[[], Reader],
        arithmetic: Arithmetic,
    ) -> None:
        self._embedding, self._shards, self._new_reader = embedding, shards, new_reader
        self._ids = torch.empty(0, dtype=torch.long, device=arithmetic.device)
        self._set_rows(torch.empty(0, shards[0].width, dtype=arithmetic.dtype, device=arithmetic.device))
        embedding.padding_idx = None  # It matters only for gradients, and would lie outside the rows.

    def hold(self, ids: torch.Tensor) -> None:
        """Keep these rows in memory, in place of those that were held."""
        self._ids = torch.unique(ids.to(self._ids.device))
        wanted = self._ids.cpu().numpy()
        rows = self._embedding.weight.new_empty(len(wanted), self._shards[0].width)
        filled = 0
        for runs in self._runs_by_read(wanted):
            reader = self._new_reader()
            arrays = [reader.stack([tensor])[0] for tensor, _ in runs]
            reader.read()
            picked = torch.cat([array[used].float() for array, (_, used) in zip(arrays, runs, strict=True)])
            rows[filled : filled + len(picked)] = picked
            filled += len(picked)
        if filled != len(wanted):
            raise IndexError(f"row {wanted[-1]:,} lies outside the embedding")
        self._set_rows(rows)

    def before_lookup(self, _: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """A hook that turns ids into positions among the rows that are held."""
        ids = arguments[0].contiguous()
        if not torch.isin(ids, self._ids).all():
            self.hold(ids)
        return torch.searchsorted(self._ids, ids), *arguments[1:]

    def _set_rows(self, rows: torch.Tensor) -> None:
        self._embedding.weight = torch.nn.Parameter(rows, requires_grad=False)

    def _runs_by_read(self, ids: Array) -> Iterator[list[tuple[Tensor, Array]]]:
        runs: list[tuple[Tensor, Array]] = []
        nbytes = 0
        for run, used in self._runs(ids):
            runs.append((run, used))
            nbytes += run.nbytes
            if nbytes >= _BYTES_AT_A_TIME:
                yield runs
                runs, nbytes = [], 0
        if runs:
            yield runs

    def _runs(self, ids: Array) -> Iterator[tuple[Tensor, Array]]:
        """Ranges of rows that cover the sorted ids, each with the rows in it that are wanted."""
        first_row = 0
        for shard in self._shards:
            inside = ids[(ids >= first_row) & (ids < first_row + shard.height)] - first_row
            offsets = inside * (shard.nbytes // shard.height)
            breaks = (np.diff(offsets) > _GAP_BYTES) | (np.diff(offsets // _BYTES_AT_A_TIME) > 0)
            for run in np.split(inside, np.flatnonzero(breaks) + 1):
                if len(run):
                    yield shard.sliced(int(run[0]), int(run[-1]) + 1), run - run[0]
            first_row += shard.height
