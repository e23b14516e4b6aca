"""Filling the parameters of a model that was built without them, and emptying them again."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from math import prod
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.codecs.weights import decode
from ckpt_surgeon.core.coded import InputRounding
from ckpt_surgeon.core.inventory import Source
from ckpt_surgeon.core.stacks import DOWN
from ckpt_surgeon.runtime import experts
from ckpt_surgeon.runtime.activations import round_input_of, round_inside_experts, shared_rounding
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.runtime.decoding import Fetched, StoredWeight
from ckpt_surgeon.runtime.placement import Conversion, Placement, Value
from ckpt_surgeon.runtime.reading import Reader
from ckpt_surgeon.runtime.tables import Table


class Prepared(NamedTuple):
    """What `Weights.read` has put in main memory for some parameters."""

    names: Sequence[str]
    fetched: Fetched
    roundings: dict[str, InputRounding]  # by parameter


class Sizes(NamedTuple):
    """The bytes of some parameters."""

    stored: int
    decoded: int


class Weights:
    """The link between a checkpoint's modules and a model's parameters, which are named as in `state_dict`."""

    def __init__(self, model: Any, placement: Placement, sources: Sequence[Source], arithmetic: Arithmetic) -> None:
        self.model, self.placement, self.arithmetic = model, placement, arithmetic
        self.tables: dict[str, Table] = {}
        self.rounded: set[str] = set()  # modules whose inputs have been rounded
        self.unrounded: set[str] = set()  # modules that declare a rounding that could not be applied
        self._sources = sources

    def read(self, names: Sequence[str]) -> Prepared:
        """This leaves the model alone, so it may run in another thread."""
        direct, conversions = self._direct(names), self._conversions(names)
        values = [value for name in direct for value in self.placement.values_of(name)]
        values += [value for conversion in conversions for _, value in conversion.values]
        reader = Reader(self._sources, pinned=self.arithmetic.on_gpu)
        return Prepared(names, Fetched([_stored(value) for value in values], reader), self._roundings(names))

    @contextmanager
    def filled(self, prepared: Prepared) -> Iterator[None]:
        with ExitStack() as undo:
            for name in prepared.names:
                undo.callback(self.put, name, self.placement.parameters[name])
                if self._is_table(name):
                    self._open_table(name, undo)
            self._decode(prepared)
            for name, rounding in prepared.roundings.items():
                owner, leaf = self._owner(name)
                if leaf == DOWN:
                    round_inside_experts(owner, rounding, undo)
                else:
                    round_input_of(owner, rounding, undo)
            yield

    def loaded(self, names: Sequence[str]) -> AbstractContextManager[None]:
        """`read` and `filled` in one step."""
        return self.filled(self.read(names))

    def stack(self, name: str) -> torch.Tensor:
        """A view of a filled weight as [matrix, outputs, inputs]."""
        return experts.as_stack(*self._owner(name))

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

    def _decode(self, prepared: Prepared) -> None:
        """The destinations are in the order in which `read` lists the values."""
        device, parameters = self.arithmetic.device, self.placement.parameters
        destinations = []
        for name in self._direct(prepared.names):
            parameter = torch.empty_like(parameters[name], device=device)
            destinations += [piece.region(parameter) for piece in self.placement.pieces[name]]
            self.put(name, parameter)
        inputs = {}
        for conversion in self._conversions(prepared.names):
            dtype = parameters[conversion.first_target].dtype
            inputs[conversion] = [
                torch.empty(value.shape, dtype=dtype, device=device) for _, value in conversion.values
            ]
            destinations += inputs[conversion]
        prepared.fetched.decode_into(destinations)
        for conversion, tensors in inputs.items():
            for name, result in conversion.apply(tensors, self.model).items():
                self.put(name, result.contiguous())

    def _owner(self, name: str) -> tuple[Any, str]:
        path, _, leaf = name.rpartition(".")
        return self.model.get_submodule(path), leaf

    def put(self, name: str, tensor: torch.Tensor) -> None:
        owner, leaf = self._owner(name)
        is_parameter = isinstance(getattr(owner, leaf), torch.nn.Parameter)
        setattr(owner, leaf, torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def _is_table(self, name: str) -> bool:
        """Other subclasses of Embedding, such as learned positions, may take something else than ids."""
        owner, leaf = self._owner(name)
        if leaf != "weight" or not isinstance(owner, torch.nn.Embedding) or name in self.placement.conversions:
            return False
        return type(owner) in (torch.nn.Embedding, type(self.model.get_input_embeddings()))

    def _open_table(self, name: str, undo: ExitStack) -> None:
        embedding, _ = self._owner(name)
        shards = [decode(value.module) for value in self.placement.values_of(name)]
        table = self.tables[name] = Table(embedding, shards, lambda: Reader(self._sources), self.arithmetic)
        undo.callback(self.tables.pop, name)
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
        owner, _ = self._owner(name)
        if isinstance(owner, torch.nn.Linear):
            return True
        # Only transformers' shared code for experts has a place for rounding between the two products.
        return experts.has_shared_code(owner) and owner.config._experts_implementation != "eager"


def _stored(value: Value) -> StoredWeight:
    module = value.module
    if value.part is not None:
        return module.parts[value.part]
    return module.scheme.codec.coded(module) or decode(module)
