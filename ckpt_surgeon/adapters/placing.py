"""Finding the place of each adapter tensor in a base, whose prefixes and form of experts may be other ones."""

import re
from collections.abc import Mapping

from ckpt_surgeon.adapters import names
from ckpt_surgeon.adapters.factors import Factors, checked_factors, expert_updates, fits_stack, matrix_update
from ckpt_surgeon.adapters.merging import Update, in_shape, updated, with_rows
from ckpt_surgeon.adapters.names import Entry
from ckpt_surgeon.adapters.settings import AdapterSettings
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.codecs.reading import Shape
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.arrays import finite
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.dtypes import FLOATS
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import casted, concatenated, integers
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import locate

# The classes for a text-only and a multimodal model, and different versions of transformers, differ in these.
_CONTAINERS = re.compile(r"(?:(?:model|language_model|backbone|transformer)\.)*")
_SINGLE_EXPERT = re.compile(r"(.*\bexperts)\.[0-9]+\.\w+")
# In the order in which transformers declares them. Experts without a gate, as in Nemotron-H, have up_proj.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


def _short(name: str) -> str:
    return _CONTAINERS.sub("", name, count=1)


def _finite(tensor: Tensor, module: Module) -> Tensor:
    cause = f"The adapter or the base is damaged, or the values are too large for {tensor.dtype}."
    return finite(tensor, f"Merging gives NaN or infinity in {module.name}. {cause}")


class Merger:
    """A base's modules while an adapter is applied to them."""

    def __init__(self, base: Checkpoint, settings: AdapterSettings) -> None:
        self.base, self.settings = base, settings
        self.modules = dict(base.modules)
        self._names: dict[str, set[str]] = {}
        self._split_stacks: list[list[Module]] = []
        for module in base.modules.values():
            self.put(module)

    def put(self, module: Module) -> None:
        self.modules[module.name] = module
        self._names.setdefault(_short(module.name), set()).add(module.name)

    def find(self, name: str) -> Module | None:
        if name in self.modules:
            return self.modules[name]
        candidates = self._names.get(_short(name), set()) & self.modules.keys()
        return self.modules[candidates.pop()] if len(candidates) == 1 else None

    def require(self, name: str) -> Module:
        if not self.find(name) and (single := _SINGLE_EXPERT.fullmatch(name)):
            self._split(single[1])
        if not (module := self.find(name)):
            raise SurgeonError(
                f"The adapter's {name} has no place in {self.base.label}. Was it trained on another base?"
            )
        module.require_whole()
        return module

    def _split(self, parent: str) -> None:
        """For an adapter on single experts. `restack` undoes it."""
        found = [stack for leaf in _STACKS if (stack := self.find(f"{parent}.{leaf}"))]
        experts = stacks.split(found, self.base.hidden_size)
        for stack in found:
            del self.modules[stack.name]
        for expert in experts:
            self.put(expert)
        self._split_stacks.append(experts)

    def restack(self) -> None:
        for experts in filter(None, self._split_stacks):
            for stack in stacks.stacked([self.modules.pop(expert.name) for expert in experts]):
                self.put(stack)

    # Tensors that were trained whole

    def replace(self, entry: Entry, tensor: Tensor) -> None:
        if tensor.dtype not in FLOATS or entry.part not in ("weight", "bias", ""):
            raise SurgeonError(f"The adapter's {entry.tensor_name} is quantized, so it cannot replace the base's.")
        place = locate(entry.module)
        if place.role == roles.EXPERTS and len(tensor.shape) == 3 and not self.find(entry.module):
            stack = Module(entry.module, {"": tensor}, FLOAT, tensor.shape, place)
            for expert in stacks.split([stack], self.base.hidden_size):
                self.replace(entry._replace(module=expert.name, part="weight"), expert.weight)
            return
        module = self.require(entry.module)
        if entry.part == "bias" and "bias" not in module.parts:
            raise SurgeonError(f"The adapter's {entry.tensor_name} has no place: {module.name} has no bias.")
        shape = module.parts["bias"].shape if entry.part == "bias" else module.shape
        is_table = module.role in (roles.EMBEDDING, roles.HEAD) or shape[:1] == (self.base.settings.get("vocab_size"),)
        is_resized_table = is_table and len(tensor.shape) == len(shape) and tensor.shape[1:] == shape[1:]
        if tensor.shape != shape and not is_resized_table:
            raise SurgeonError(
                f"The adapter's {entry.tensor_name} has shape {list(tensor.shape)}, and the base's {list(shape)}. "
                "Was it trained on another base?"
            )
        if entry.part == "bias":
            self.put(module.with_parts(bias=_finite(casted(tensor, module.parts["bias"].dtype), module)))
        else:
            self._put_weight(module._replace(shape=tensor.shape), casted(tensor, self._dtype(module)))

    def replace_rows(self, name: str, rows: Tensor) -> None:
        module, indices = self.require(name), self.settings.token_indices(name)
        if rows.shape != (len(indices), *module.shape[1:]) or not all(0 <= i < module.shape[0] for i in indices):
            raise SurgeonError(
                f"The adapter's trained rows {list(rows.shape)} and its trainable_token_indices do not fit "
                f"{module.name} with {list(module.shape)}. If the embedding grew, save the adapter with "
                "save_embedding_layers=True."
            )
        self._put_weight(module, with_rows(weights.decode(module), indices, rows, self._dtype(module)))

    # Low-rank factors

    def add_factors(self, tensors: Mapping[Entry, Tensor]) -> None:
        by_module: dict[str, dict[int, dict[tuple[str, str], Tensor]]] = {}
        for entry, tensor in tensors.items():
            if tensor.dtype not in FLOATS:
                raise SurgeonError(f"The adapter's {entry.module}.{entry.kind} is {tensor.dtype}, which is no float.")
            if entry.kind == names.TOKEN_ROWS:
                self.replace_rows(entry.module, tensor)
            else:
                by_module.setdefault(entry.module, {}).setdefault(entry.depth, {})[entry.kind, entry.part] = tensor
        for name, by_depth in by_module.items():
            innermost_first = sorted(by_depth, reverse=True)
            all_factors = [checked_factors(name, by_depth[depth], self.settings) for depth in innermost_first]
            if name.rpartition(".")[2] == "experts":
                self._add_to_experts(name, all_factors)
            else:
                for factors in all_factors:
                    self._add_to_module(self.require(name), factors)

    def _add_to_module(self, module: Module, factors: Factors) -> None:
        update = matrix_update(factors, module.name, module.shape, self.settings)
        if factors.bias:
            bias = module.parts.get("bias")
            if not bias or bias.shape != factors.bias.shape or len(bias.shape) != 1:
                raise SurgeonError(f"The adapter's bias for {factors.module} has no place in {module.name}.")
            # A vector is one column, so this adds the adapter's bias times the scaling.
            as_product = Update(factors.bias, integers(1), update.scaling)
            module = module.with_parts(bias=_finite(updated(bias, as_product, bias.dtype), module))
        self._apply(module, update)

    def _apply(self, module: Module, update: Update) -> None:
        matrix = in_shape(weights.decode(module), (update.left.height, update.right.width))
        self._put_weight(module, in_shape(updated(matrix, update, self._dtype(module)), module.shape))

    def _add_to_experts(self, parent: str, all_factors: list[Factors]) -> None:
        """PEFT's names do not say which of a layer's stacks a pair of factors is for, so config and shapes decide."""
        shapes = {leaf: shape for leaf in _STACKS if (shape := self._stack_shape(parent, leaf))}
        if "gate_up_proj" in shapes:
            shapes.pop("up_proj", None)
        if not shapes:
            raise SurgeonError(f"The adapter's {parent} has no place in {self.base.label}, which has no such experts.")
        chosen: dict[str, Factors] = {}
        layouts = {False, True}
        targets = [leaf for leaf in shapes if self.settings.lists_parameter(f"{parent}.{leaf}")] or list(shapes)
        for factors in all_factors:
            fitting = [leaf for leaf in targets if leaf not in chosen and fits_stack(factors, shapes[leaf]) & layouts]
            # up_proj and down_proj each fit the other's transpose. If both are adapted, PEFT wraps the first one first.
            if not fitting or (len(fitting) > 1 and len(all_factors) < len(targets)):
                raise factors.misfit("the base's experts", next(iter(shapes.values())))
            chosen[fitting[0]] = factors
            layouts &= fits_stack(factors, shapes[fitting[0]])
        is_transposed = layouts.pop() if len(layouts) == 1 else self._are_square_factors_transposed(shapes)
        for leaf, factors in chosen.items():
            updates = expert_updates(factors, leaf, shapes[leaf][0], is_transposed, self.settings)
            if stack := self.find(f"{parent}.{leaf}"):
                self._add_to_stack(stack, updates)
            else:
                self._add_to_single_experts(parent, leaf, updates)

    def _are_square_factors_transposed(self, shapes: dict[str, Shape]) -> bool:
        """Models such as gpt-oss stack their experts with a row for each input, and earlier PEFT took all for such."""
        gate_up, down = shapes.get("gate_up_proj"), shapes.get("down_proj")
        is_stored_by_input = gate_up is not None and down is not None and gate_up[1] != 2 * down[2]
        return is_stored_by_input or self.settings.predates_expert_layout

    def _stack_shape(self, parent: str, leaf: str) -> Shape | None:
        """That of the stored stack, or of the one that transformers builds from single experts."""
        if stack := self.find(f"{parent}.{leaf}"):
            return stack.shape if len(stack.shape) == 3 and stack.weight.size else None
        halves, experts = _STACKS[leaf], 0
        while self.find(f"{parent}.{experts}.{halves[0]}"):
            experts += 1
        if not experts:
            return None
        first = self.require(f"{parent}.0.{halves[0]}")
        return (experts, len(halves) * first.shape[0], first.shape[-1])

    def _add_to_stack(self, stack: Module, updates: list[Update]) -> None:
        values, height, dtype = weights.decode(stack), stack.shape[1], self._dtype(stack)
        experts = [
            updated(values.sliced(number * height, (number + 1) * height), update, dtype)
            for number, update in enumerate(updates)
        ]
        self._put_weight(stack, concatenated(experts, stack.shape))

    def _add_to_single_experts(self, parent: str, leaf: str, updates: list[Update]) -> None:
        for number, update in enumerate(updates):
            height = update.left.height // len(_STACKS[leaf])
            for position, half in enumerate(_STACKS[leaf]):
                module = self.require(f"{parent}.{number}.{half}")
                if module.shape != (height, update.right.width):
                    raise SurgeonError(f"{module.name} has another shape than its peers. See 'ckpt-surgeon check'.")
                self._apply(
                    module, update._replace(left=update.left.sliced(position * height, (position + 1) * height))
                )

    # Storing

    def _dtype(self, module: Module) -> str:
        return self.base.dtype if module.scheme.quantized else module.weight.dtype

    def _put_weight(self, module: Module, weight: Tensor) -> None:
        part = "weight" if module.scheme.quantized else module.weight_part
        self.put(module.stored_as(FLOAT, {part: _finite(weight, module)}))
