"""BF16 checkpoints stack a layer's experts in 3-D tensors; quantized ones store them one by one."""

from collections.abc import Iterable

from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import concatenated
from ckpt_surgeon.errors import SurgeonError


def members(stack: Module) -> dict[str, tuple[int, int]]:
    """The per-expert paths that a stack holds, with the shape of each."""
    parent, _, leaf = stack.place.path.rpartition(".")
    _, rows, columns = stack.shape
    if leaf == "gate_up_proj":
        return {f"{parent}.*.{half}_proj": (rows // 2, columns) for half in ("gate", "up")}
    return {f"{parent}.*.{leaf}": (rows, columns)}


def splittable(module: Module, hidden_size: int) -> bool:
    """Whether `split` can cut this stack. It cannot if the family stacks its experts transposed."""
    if not module.is_stack or len(module.shape) != 3 or module.scheme.quantized or len(module.parts) > 1:
        return False
    hidden_axis = 1 if module.name.endswith("down_proj") else 2
    return not hidden_size or module.shape[hidden_axis] == hidden_size


def stacked(experts: list[Module]) -> list[Module]:
    """The reverse of `split`, for the 16-bit experts of one layer."""
    parent, _, _ = experts[0].name.rpartition(".")[0].rpartition(".")
    by_leaf = {(module.place.expert, module.name.rpartition(".")[2]): module.weight for module in experts}
    numbers, result = range(len(experts) // 3), []
    for name, leaves in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        if not all((number, leaf) in by_leaf for number in numbers for leaf in leaves) or len(experts) % 3:
            raise SurgeonError(f"{parent} lacks experts, so they cannot be stacked. See 'ckpt-surgeon check'.")
        matrices = [by_leaf[number, leaf] for number in numbers for leaf in leaves]
        shape = (len(numbers), len(leaves) * matrices[0].height, matrices[0].width)
        place = experts[0].place._replace(path=experts[0].place.path.partition("*")[0] + name, expert=None)
        result.append(Module(f"{parent}.{name}", {"": concatenated(matrices, shape)}, experts[0].scheme, shape, place))
    return result


def split(modules: Iterable[Module], hidden_size: int) -> list[Module]:
    """The same modules with every stack cut into experts. Each expert is a range of its stack's bytes."""
    result = []
    for module in modules:
        if not module.is_stack:
            result.append(module)
            continue
        if not splittable(module, hidden_size):
            raise SurgeonError(f"{module.name} ({module.label} {list(module.shape)}) cannot be split into experts.")
        parent, row = module.name.rpartition(".")[0], 0
        for expert in range(module.shape[0]):
            for path, shape in members(module).items():
                name = f"{parent}.{expert}.{path.rpartition('.')[2]}"
                place = module.place._replace(path=path, expert=expert)
                parts = {"weight": module.weight.sliced(row, row + shape[0])}
                result.append(Module(name, parts, module.scheme, shape, place))
                row += shape[0]
    return result
