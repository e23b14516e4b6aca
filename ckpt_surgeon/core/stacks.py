"""Between the two ways to store weights: as 16-bit releases have them, and as the matrices that can be quantized.

A release may stack a layer's experts in 3-D tensors, and may store a matrix as [inputs, outputs]. A quantized
checkpoint holds each expert's gate, up and down projection on its own, and every matrix as [outputs, inputs].
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import concatenated, reshaped, transposed
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.errors import SurgeonError

GATE_UP, GATE, UP, DOWN = "gate_up_proj", "gate_proj", "up_proj", "down_proj"
# vLLM takes gpt-oss's experts one by one only under these names, and with gate and up still interleaved.
INTERLEAVED_NAMES = {GATE_UP: "w13_", DOWN: "w2_"}


class StackForm(NamedTuple):
    """How an architecture's 16-bit checkpoints store a layer's experts."""

    names: dict[str, str]  # by the projections that a stack holds: its name in the feed-forward block
    layout: Layout = Layout.USUAL
    part: str = ""  # "weight" if the tensor's name ends in that


USUAL_FORM = StackForm({GATE_UP: f"experts.{GATE_UP}", DOWN: f"experts.{DOWN}"})


def projections_in(leaf: str) -> tuple[str, ...]:
    return (GATE, UP) if leaf == GATE_UP else (leaf,)


def members(stack: Module) -> dict[str, tuple[int, int]]:
    """The per-expert paths that a stack holds, each with its shape as [outputs, inputs]."""
    parent, _, leaf = stack.place.path.rpartition(".")
    rows, columns = stack.shape[:0:-1] if stack.place.layout.is_transposed else stack.shape[1:]
    leaves = projections_in(leaf)
    return {f"{parent}.*.{each}": (rows // len(leaves), columns) for each in leaves}


def is_clear_stack(module: Module) -> bool:
    """Whether it is a 16-bit stack of a known layout, which can therefore be cut into its experts."""
    if not module.is_stack or module.scheme.quantized or module.flaw or module.place.layout == Layout.UNCLEAR:
        return False
    return len(module.shape) == 3 and module.parts.keys() <= {"", "weight", "_bias"}


def splittable(module: Module) -> bool:
    """Whether `split` changes this module: a clear stack, or a transposed matrix."""
    return is_clear_stack(module) if module.is_stack else module.place.layout.is_transposed


def split(modules: Iterable[Module]) -> list[Module]:
    """The same weights as matrices of [outputs, inputs], with every stack cut into its experts."""
    result = []
    for module in modules:
        if module.is_stack:
            result += _experts_of(module)
        else:
            result.append(turned(module, Layout.TURNED) if module.place.layout.is_transposed else module)
    return result


def turned(matrix: Module, layout: Layout) -> Module:
    """A 16-bit matrix with its two sides exchanged, after which it has this layout."""
    result = matrix.with_parts(weight=transposed(matrix.weight))
    return result._replace(shape=matrix.shape[::-1], place=matrix.place._replace(layout=layout))


def _experts_of(stack: Module) -> list[Module]:
    layout = stack.place.layout
    if not is_clear_stack(stack):
        refusal = f"{stack.name} ({stack.label} {list(stack.shape)}) cannot be split into experts"
        if layout == Layout.UNCLEAR:
            refusal += ": neither its name nor its shape shows how their matrices lie in it, or another stack is lost"
        raise SurgeonError(f"{refusal}.")
    parent = stack.name.rpartition(".")[0].removesuffix(".experts") + ".experts"
    names, experts = _member_names(stack), []
    for number in range(stack.shape[0]):
        matrix = stack.weight.nth_slice(number, stack.shape[0])
        joined = {"weight": transposed(matrix) if layout.is_transposed else matrix}
        if stack.bias:
            joined["bias"] = reshaped(transposed(stack.bias.sliced(number, number + 1)), stack.bias.shape[1:])
        rows = joined["weight"].height // len(names)
        for index, (leaf, name) in enumerate(names.items()):
            parts = {part: tensor.sliced(index * rows, (index + 1) * rows) for part, tensor in joined.items()}
            path = f"{stack.place.path.rpartition('.')[0]}.*.{leaf}"
            place = stack.place._replace(path=path, expert=number, layout=Layout.USUAL)
            experts.append(Module(f"{parent}.{number}.{name}", parts, stack.scheme, parts["weight"].shape, place))
    return experts


def _member_names(stack: Module) -> dict[str, str]:
    """The names under which one expert's matrices are stored, by the usual last piece of their paths."""
    leaf = stack.place.leaf
    if stack.place.layout == Layout.INTERLEAVED:
        return {leaf: INTERLEAVED_NAMES[leaf]}
    return {each: each for each in projections_in(leaf)}


def stacked(experts: Sequence[Module], form: StackForm = USUAL_FORM) -> list[Module]:
    """The reverse of `split`, for the 16-bit experts of one layer."""
    first = experts[0]
    block, parent = first.name.rpartition("experts.")[0], first.place.path.partition("*")[0]
    count = 1 + max(module.place.expert or 0 for module in experts)
    result = []
    for leaf, name in form.names.items():
        place = first.place._replace(path=parent + leaf, expert=None, layout=form.layout, is_output=leaf == DOWN)
        empty = Module(block + name, {form.part: first.weight}, first.scheme, (count,), place)
        result.append(restacked(empty, experts))
    return result


def restacked(stack: Module, experts: Iterable[Module]) -> Module:
    """The stack, under its name and in its layout, with the values of these 16-bit experts of its layer."""
    by_place = {(module.place.expert, module.place.leaf): module for module in experts}
    leaves, matrices, biases = list(_member_names(stack)), [], []
    for number in range(stack.shape[0]):
        if not all((number, leaf) in by_place for leaf in leaves):
            raise SurgeonError(f"{stack.name} lacks experts, so they cannot be stacked. See 'ckpt-surgeon check'.")
        own = [by_place[number, leaf] for leaf in leaves]
        matrix = concatenated([module.weight for module in own], (len(own) * own[0].shape[0], own[0].shape[1]))
        matrices.append(transposed(matrix) if stack.place.layout.is_transposed else matrix)
        if bias := own[0].bias:  # Only interleaved experts have one.
            biases.append(transposed(reshaped(bias, (bias.size, 1))))
    shape = (len(matrices), *matrices[0].shape)
    parts = {stack.weight_part: concatenated(matrices, shape)}
    if biases:
        parts["_bias"] = concatenated(biases, (len(biases), biases[0].size))
    return stack._replace(parts=parts, shape=shape)
