"""Experts whose weights are all there, but under other names, with other axes or in another order than loaders read."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.twins import RELATED_COSINE, Twins, cosine, single_experts
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import count, expert_count
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module, is_joined
from ckpt_surgeon.core.operations import gathered, integers, transposed
from ckpt_surgeon.core.roles import Layout, Section
from ckpt_surgeon.core.stacks import DOWN, GATE, GATE_UP, UP, USUAL_FORM, StackForm
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.family import Family, MissingDimension, Shapes
from ckpt_surgeon.families.layers import expect
from ckpt_surgeon.families.naming import required_stack_form

# What trainers and engines call an expert's matrices. The first match wins.
_SPELLINGS = {
    GATE_UP: re.compile(r"gate_up|gate_and_up|w13|fc1|input_linear"),
    GATE: re.compile(r"gate|w1"),
    UP: re.compile(r"(?<![a-z])up|w3"),
    DOWN: re.compile(r"down|w2|fc2|output_linear"),
}
_OWN_SPACE = re.compile(r"latent|(moe|expert)_hidden")
_NUMBER = re.compile(r"(?<![^.])(?:weight)?([0-9]{1,9})(?![^.])")
# Pruning keeps the order of experts, so the first one was among the original's first.
_CANDIDATES = 16
_CLEARLY_BETTER_COUPLING = 0.3

# By the expert's number and the matrix's usual name.
Matrices = dict[tuple[int, str], Module]


class Reading(NamedTuple):
    """One way to read a layer's experts, in the respects that neither their names nor their shapes show."""

    squares_transposed: bool = False
    halves: str = "in order"  # gate and up; or "swapped", or "interleaved"


class Experts(NamedTuple):
    """The routed experts of one layer: the modules that hold them, and what loaders expect."""

    section: Section
    held: list[Module]
    number: int
    shapes: Shapes  # of one expert's matrices, by their usual names
    names: dict[str, str]  # of those matrices, with * for the expert's number
    form: StackForm | None  # of their stacks, or None if they belong one by one

    @property
    def usual_reading(self) -> Reading:
        return Reading(bool(self.form and self.form.layout.is_transposed and self.held[0].is_stack))

    @property
    def are_all_there(self) -> bool:
        return sum(prod(module.shape) for module in self.held) == self.number * sum(map(prod, self.shapes.values()))

    @property
    def has_gaps(self) -> bool:
        return any((module.place.expert or 0) >= self.number for module in self.held)

    @property
    def are_transposed(self) -> bool:
        """Whether shapes show a row for each input."""
        wanted = ((module, self._shape_of(module)) for module in self.held)
        return any(shape and module.shape[-2:] == shape[::-1] != shape for module, shape in wanted)

    @property
    def _has_squares(self) -> bool:
        return any(shape and shape[0] == shape[1] for shape in map(self._shape_of, self.held))

    def _shape_of(self, module: Module) -> tuple[int, ...] | None:
        if (leaf := _leaf(module)) == GATE_UP and GATE in self.shapes:
            return 2 * self.shapes[GATE][0], self.shapes[GATE][1]
        return self.shapes.get(leaf)

    def matrices(self, reading: Reading) -> Matrices:
        """Each expert's matrices, with a row for each output. Empty if the modules cannot be read so."""
        found: Matrices = {}
        for module in self.held:
            leaf, shape, numbered = _leaf(module), self._shape_of(module), _NUMBER.search(_own_name(module))
            is_turned = shape is not None and reading.squares_transposed and shape[0] == shape[1]
            if numbered and module.shape == shape and leaf != GATE_UP and not is_turned:
                found[int(numbered[1]), leaf] = module
                continue
            if module.scheme.quantized or len(module.parts) > 1:
                return {}
            numbers = [int(numbered[1])] if numbered else range(self.number)
            for position, number in enumerate(numbers):
                matrix = module.weight.nth_slice(position, len(numbers))
                if matrix.shape != shape or is_turned:
                    matrix = transposed(matrix)
                if matrix.shape != shape:
                    return {}
                for name, part in _halves(matrix, reading) if leaf == GATE_UP else [(leaf, matrix)]:
                    found[number, name] = module._replace(parts={"weight": part}, scheme=FLOAT, shape=part.shape)
        # Pruning may have left gaps in the numbers.
        ranks = {number: rank for rank, number in enumerate(sorted({number for number, _ in found}))}
        found = {(ranks[number], leaf): module for (number, leaf), module in found.items()}
        if reading.halves == "swapped":
            found = {(number, {GATE: UP, UP: GATE}.get(leaf, leaf)): m for (number, leaf), m in found.items()}
        return found if found.keys() == set(product(range(self.number), self.shapes)) else {}

    def reading_by_original(self, twins: Twins) -> Reading | None:
        """The reading under which the first expert resembles one of the original's, if there is one."""
        try:
            singles = single_experts(twins.modules(self.section))
        except SurgeonError:
            return None
        theirs: Matrices = {(twin.place.expert or 0, twin.place.leaf): twin for twin in singles}

        @cache
        def samples(reading: Reading) -> dict[str, Array]:
            first = {leaf: module for (number, leaf), module in self.matrices(reading).items() if number == 0}
            return {leaf: weights.sample(module) for leaf, module in first.items() if weights.decodable(module)}

        for number in range(_CANDIDATES):
            if all((number, leaf) in theirs and weights.decodable(theirs[number, leaf]) for leaf in self.shapes):
                wanted = {leaf: weights.sample(theirs[number, leaf]) for leaf in self.shapes}
                for reading in self._readings():
                    own = samples(reading)
                    if all(leaf in own and cosine(own[leaf], wanted[leaf]) >= RELATED_COSINE for leaf in wanted):
                        return reading
        return None

    def _readings(self) -> Iterator[Reading]:
        """All readings that the shapes allow, with the usual one first."""
        usual = self.usual_reading.squares_transposed
        for is_transposed in (usual, not usual) if self._has_squares else (usual,):
            yield from (Reading(is_transposed, halves) for halves in ("in order", "swapped", "interleaved"))

    def likely_reading(self) -> Reading | None:
        """The reading that is likely without the original.

        None for fused matrices under another name, whose halves may be in any order.
        """
        known = (GATE_UP, *(self.form.names.values() if self.form else ()))
        if any(_leaf(module) == GATE_UP and not module.name.endswith(known) for module in self.held):
            return None
        usual, other = Reading(self.are_transposed), Reading(not self.are_transposed)
        if self._has_squares and self._coupling(other) > self._coupling(usual) + _CLEARLY_BETTER_COUPLING:
            return other
        return usual

    def _coupling(self, reading: Reading) -> float:
        """How well the lengths of each neuron's input and output weights agree. Only a right reading shows that."""
        matrices = self.matrices(reading)
        if not matrices or not all(map(weights.decodable, matrices.values())):
            return 0
        numbers = range(min(self.number, 4))
        into = np.stack([np.linalg.norm(matrices[number, UP].values(), axis=1) for number in numbers])
        out_of = np.stack([np.linalg.norm(matrices[number, DOWN].values(), axis=0) for number in numbers])
        return cosine(into - into.mean(axis=1, keepdims=True), out_of - out_of.mean(axis=1, keepdims=True))


def _own_name(module: Module) -> str:
    """The part of its name that follows the layer's number, or the word "experts"."""
    return re.split(r"\.[0-9]+\.", module.name, maxsplit=1)[-1].rpartition("experts")[2]


def _leaf(module: Module) -> str:
    """The usual name of the matrices that it holds, or ""."""
    return next((leaf for leaf, spelling in _SPELLINGS.items() if spelling.search(_own_name(module))), "")


def _halves(matrix: Tensor, reading: Reading) -> Iterator[tuple[str, Tensor]]:
    """The gate and the up projection in a fused matrix."""
    for position, leaf in enumerate((GATE, UP)):
        if reading.halves == "interleaved":
            yield leaf, gathered(matrix, integers(*range(position, matrix.height, 2)))
        else:
            yield leaf, matrix.nth_slice(position, 2)


def holds_experts(module: Module) -> bool:
    # A transposed stack has a flaw if it no longer fits its bias.
    has_shape = module.has_known_shape or (module.is_stack and not module.scheme.quantized)
    if len(module.shape) < 2 or module.role in (roles.ROUTER, roles.SHARED) or not has_shape:
        return False
    is_named_so = "expert" in module.place.path or (len(module.shape) == 3 and bool(_leaf(module)))
    return module.role == roles.EXPERTS or (is_named_so and "shared" not in module.place.path)


def expert_layers(checkpoint: Checkpoint, original: Checkpoint | None = None) -> Iterator[tuple[Experts, bool]]:
    """Each layer that has all weights of its experts, and whether their names and shapes are right.

    What is right follows from the family, or else from the original, or else from the checkpoint's own first layer.
    """
    family = checkpoint.family
    layers = _by_family(checkpoint, family) if family else _by_original(checkpoint, original or checkpoint)
    return ((experts, are_right and not experts.has_gaps) for experts, are_right in layers if experts.are_all_there)


def _by_family(checkpoint: Checkpoint, family: Family) -> Iterator[tuple[Experts, bool]]:
    settings = checkpoint.settings
    with suppress(MissingDimension):
        expected = expect(family, checkpoint.config, family.mtp_depth(checkpoint.mtp_modules))
        for section, modules in checkpoint.by_section.items() if expected.experts else ():
            parts = {path: shape for path, shape in expected.sections.get(section, {}).items() if "*" in path and shape}
            if not parts or not (held := list(filter(holds_experts, modules))):
                continue
            stem = f"{held[0].place.prefix}layers.{section[1]}."
            names = {path.rpartition(".")[2]: family.release_name(stem + path, settings) for path in parts}
            shapes = {path.rpartition(".")[2]: shape for path, shape in parts.items()}
            kinds = {(m.place.path, m.shape, m.name.rpartition(".")[2]): m for m in held}.values()
            are_right = all(family.parts_in(m, settings).items() <= parts.items() for m in kinds)
            are_right = are_right and not any(_has_other_name(module, checkpoint, family) for module in kinds)
            form = required_stack_form(checkpoint.config) or (USUAL_FORM if family.stacks and not section[0] else None)
            yield Experts(section, held, expected.experts, shapes, names, form), are_right


def _has_other_name(module: Module, checkpoint: Checkpoint, family: Family) -> bool:
    """Whether the family's loaders do not find the module under its name, although its place is clear."""
    leaf = family.usual_name(module.name, checkpoint.settings).rpartition(".")[2]
    if module.is_stack:
        is_half = leaf == GATE or "weight" in module.parts
        return not module.scheme.quantized and (is_half or leaf not in _SPELLINGS)
    return leaf not in _SPELLINGS and not checkpoint.base.native and not is_joined(module.name)


def _by_original(checkpoint: Checkpoint, original: Checkpoint) -> Iterator[tuple[Experts, bool]]:
    layers = (list(filter(holds_experts, modules)) for modules in original.by_section.values())
    model = next(filter(None, layers), [])
    singles = single_experts(model)
    first = [module for module in singles if module.place.expert == singles[0].place.expert]
    is_turned = _shows_transposition(first, original)
    number, required = expert_count(checkpoint.settings), required_stack_form(checkpoint.config)
    for section, modules in checkpoint.by_section.items() if first and number else ():
        if held := list(filter(holds_experts, modules)):
            tails = {module.place.leaf: _tail(module).replace(f".{module.place.expert}.", ".*.") for module in first}
            stem = held[0].name.removesuffix(_tail(held[0]))
            names = {leaf: stem + tail for leaf, tail in tails.items()}
            shapes = {module.place.leaf: module.shape[:: -1 if is_turned else 1] for module in first}
            # Experts may be stored stacked or one by one, so only those of the same form can be compared in full.
            if required and held[0].is_stack and held[0].place.layout != Layout.UNCLEAR:
                are_right = held[0].place.layout == required.layout
            elif original is checkpoint:
                are_right = not is_turned
            elif held[0].is_stack == model[0].is_stack:
                are_right = _headers(held) == _headers(model)
            else:
                are_right = _tail(held[0]).partition(".")[0] == _tail(model[0]).partition(".")[0]
            form = required or USUAL_FORM._replace(layout=model[0].place.layout)
            yield Experts(section, held, number, shapes, names, form if model[0].is_stack else None), are_right


def _shows_transposition(expert: list[Module], checkpoint: Checkpoint) -> bool:
    """Whether each matrix of one expert has the hidden size on its wrong side only."""
    hidden_size = checkpoint.hidden_size
    sides = (module.shape if module.place.is_output else module.shape[::-1] for module in expert)
    # Some experts work in a space of their own, and may well be as wide inside as the model.
    has_own_space = any(count(checkpoint.settings, key) for key in checkpoint.settings if _OWN_SPACE.search(key))
    return not has_own_space and all(len(shape) == 2 and shape[1] == hidden_size != shape[0] for shape in sides)


def _tail(module: Module) -> str:
    return module.name.partition(f".{module.place.layer}.")[2]


def _headers(modules: list[Module]) -> set[tuple[str, tuple[int, ...]]]:
    return {(_NUMBER.sub("*", _tail(module)), module.shape[-2:]) for module in modules}


def rearranged_finding(experts: Experts, reading: Reading | None = None) -> Finding:
    """The finding on a layer's experts. A `reading` is given where their names and shapes are right."""
    is_transposed = reading.squares_transposed if reading else experts.are_transposed
    if is_transposed != experts.usual_reading.squares_transposed:
        how = "transposed"
    elif experts.has_gaps:
        how = "under numbers with gaps, as pruning leaves them"
    elif reading:
        how = f"with gate and up {reading.halves}"
    else:
        how = "under other names or in another layout than loaders read"
    text = f"all weights of the layer's experts are there, but stored {how}"
    return Finding("error", "experts-rearranged", text, tuple(module.name for module in experts.held))
