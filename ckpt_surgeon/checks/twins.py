"""Which of the original's modules a checkpoint's were made from. Pruning changes numbers, so values decide."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.config import count, expert_count
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import concatenated, transposed
from ckpt_surgeon.core.roles import Section
from ckpt_surgeon.errors import SurgeonError

RELATED_COSINE = 0.5
# An expert is recognised if the nearest of the original's is this much nearer than the next.
_CLEARLY_NEARER = 0.7


def depth_of(checkpoint: Checkpoint) -> int:
    stored = (layer for in_mtp, layer in checkpoint.by_section if layer is not None and not in_mtp)
    return count(checkpoint.settings, "num_hidden_layers") or 1 + max(stored, default=-1)


def in_layer(module: Module, layer: int) -> Module:
    """The same module, named as one of that layer."""
    if layer == module.place.layer:
        return module
    name = re.sub(rf"(?<![^.]){module.place.layer}(?=\.)", str(layer), module.name, count=1)
    return module._replace(name=name, place=module.place._replace(layer=layer))


def with_own_prefix(module: Module, original: Checkpoint, checkpoint: Checkpoint) -> Module:
    """A module of the original, with the prefix that the checkpoint's trunk has."""
    is_in_trunk = module.place.prefix == original.trunk_prefix and module.role not in (roles.VISION, roles.LM_HEAD)
    return module.under(checkpoint.trunk_prefix) if is_in_trunk else module


def cosine(first: Array, second: Array) -> float:
    """The cosine of the angle between two arrays, or 0 if their shapes differ. NaN and infinity count as 0."""
    if first.shape != second.shape:
        return 0
    first, second = _finite(first), _finite(second)
    return float(first @ second / max(float(np.linalg.norm(first) * np.linalg.norm(second)), 1e-30))


def _finite(values: Array) -> Array:
    return np.nan_to_num(values.astype(np.float64).ravel(), posinf=0, neginf=0)


def single_experts(modules: Iterable[Module]) -> list[Module]:
    """The routed experts among these modules, one by one. A stack that cannot be cut is left out."""
    experts = (module for module in modules if module.role == roles.EXPERTS)
    return stacks.split([m for m in experts if not m.is_stack or stacks.splittable(m)])


class Twins:
    """Finds the original's modules that a checkpoint's came from. The values of `damaged` ones prove nothing."""

    def __init__(self, checkpoint: Checkpoint, original: Checkpoint, damaged: Iterable[str] = ()) -> None:
        self.checkpoint, self.original, self.damaged = checkpoint, original, set(damaged)
        self._own, self._theirs = checkpoint.by_section, original.by_section

    def modules(self, section: Section) -> list[Module]:
        """The original's sound modules for a section of the checkpoint. Their experts keep the original's numbers."""
        mtp, layer = section
        twins = self._theirs.get(section if layer is None else (mtp, self._layer(mtp, layer)), [])
        named = (twin if layer is None else in_layer(twin, layer) for twin in twins if not twin.flaw)
        return [with_own_prefix(twin, self.original, self.checkpoint) for twin in named]

    def _is_sound(self, module: Module) -> bool:
        return module.name not in self.damaged and weights.decodable(module) and module.parameters > 0

    # Layers

    def _layer(self, mtp: bool, layer: int) -> int:
        """The number that this layer had in the original."""
        shift = self._shift(mtp, layer)
        if shift is None and mtp:
            is_trailing = any(module.place.in_trailing_mtp for module in self.original.mtp_modules)
            shift = self._lost_layers if is_trailing else 0
        if shift is None:
            # The layer shows nothing itself, so those on both sides must agree.
            present = sorted(number for in_mtp, number in self._own if not in_mtp and number is not None)
            below = (self._shift(False, number) for number in reversed(present) if number < layer)
            above = (self._shift(False, number) for number in present if number > layer)
            shift = next((found for found in below if found is not None), 0)
            if shift != next((found for found in above if found is not None), self._lost_layers):
                raise SurgeonError(
                    f"The layers of {self.checkpoint.label} were pruned or renumbered, and it is unclear which of "
                    f"the original's its layer {layer} was. Export it again, or correct num_hidden_layers."
                )
        return layer + shift

    @cached_property
    def _lost_layers(self) -> int:
        return depth_of(self.original) - depth_of(self.checkpoint)

    def _shift(self, mtp: bool, layer: int) -> int | None:
        """The original's number of this layer less its own, if one of its matrices shows that."""
        matrices = (m for m in self._own.get((mtp, layer), []) if m.role != roles.EXPERTS and len(m.shape) == 2)
        for witness in sorted(filter(self._is_sound, matrices), key=lambda module: -module.parameters)[:2]:
            twins = {
                number: twin
                for (in_mtp, number), modules in self._theirs.items()
                for twin in modules
                if in_mtp == mtp and number is not None and twin.place.path == witness.place.path
                if weights.decodable(twin)
            }
            sample = weights.sample(witness)
            # Layers of the usual number are tried alone first, since that takes one read.
            for numbers in ({layer} & twins.keys() if not self._lost_layers else (), twins):
                likeness = {number: cosine(sample, weights.sample(twins[number])) for number in numbers}
                if likeness and max(likeness.values()) >= RELATED_COSINE:
                    return max(likeness, key=likeness.__getitem__) - layer
        return None

    # Experts

    def expert_order(self, section: Section) -> list[int] | None:
        """The original's number of each expert of a layer. None if all have kept theirs."""
        own, theirs = self._own.get(section, []), self.modules(section)
        experts, before = expert_count(self.checkpoint.settings), expert_count(self.original.settings)
        their_router = router_of(theirs)
        router = next((m for m in own if their_router and m.place.path == their_router.place.path), None)
        found = _nearest(self._expert_samples(filter(self._is_sound, own)), self._expert_samples(theirs))
        if router and their_router and router.shape[:1] == (experts,) and self._is_sound(router):
            by_router = _nearest(dict(enumerate(router.values())), dict(enumerate(their_router.values())))
            # Experts that were renumbered without their router prove it wrong.
            found = by_router if all(by_router.get(new, old) == old for new, old in found.items()) else found
        if experts and found.keys() >= set(range(experts)):
            order = [found[number] for number in range(experts)]
            return None if order == list(range(before)) else order
        has_fewer_rows = router is not None and router.has_known_shape and router.shape[:1] < (experts,)
        if experts == before and not has_fewer_rows and all(new == old for new, old in found.items()):
            return None
        raise SurgeonError(
            f"The experts in layer {section[1]} of {self.checkpoint.label} were pruned or renumbered, and it is "
            "unclear which of the original's they were. Export it again, or correct the config's number of experts."
        )

    def _expert_samples(self, modules: Iterable[Module]) -> dict[int, Array]:
        experts = single_experts(modules)
        outputs = (expert for expert in experts if expert.place.is_output and weights.decodable(expert))
        return {expert.place.expert or 0: weights.sample(expert) for expert in outputs}


def router_of(modules: Iterable[Module]) -> Module | None:
    """A layer's matrix with one row for each expert."""
    routers = (module for module in modules if module.role == roles.ROUTER and weights.decodable(module))
    return next((m for m in routers if len(m.shape) == 2 and m.shape[0] > 1 and m.place.leaf != "tid2eid"), None)


def _nearest(own: dict[int, Array], theirs: dict[int, Array]) -> dict[int, int]:
    """For each of `own` that is clearly nearest to one of `theirs`: the number of that one."""
    if len(theirs) < 2 or len({values.shape for values in (*own.values(), *theirs.values())}) > 1:
        return {}
    numbers, table, found = list(theirs), np.stack([_finite(values) for values in theirs.values()]), {}
    squares = np.square(table).sum(axis=1)
    for number, values in own.items():
        row = _finite(values)
        distances = np.sqrt(np.maximum(squares - 2 * (table @ row) + row @ row, 0))
        first, second = np.argsort(distances)[:2]
        if distances[first] < _CLEARLY_NEARER * distances[second]:
            found[number] = numbers[first]
    return found


def with_experts_in_order(modules: Iterable[Module], order: list[int], experts: int) -> list[Module]:
    """A layer of so many `experts`, pruned to those in `order`. They are numbered from 0, in the router too."""
    result = []
    for module in modules:
        old = module.place.expert
        if old is not None:
            stem, _, rest = module.name.rpartition(f".{old}.")
            result += [
                module._replace(name=f"{stem}.{new}.{rest}", place=module.place._replace(expert=new))
                for new, number in enumerate(order)
                if number == old
            ]
        elif module.role in (roles.EXPERTS, roles.ROUTER) and module.shape[:1] == (experts,):
            plain = module if module.is_stack else weights.as_floats(module, "BF16")
            parts = {
                part: concatenated([tensor.nth_slice(n, experts) for n in order], (len(order), *tensor.shape[1:]))
                for part, tensor in plain.parts.items()
                if tensor.shape[:1] == (experts,)
            }
            result.append(plain.with_parts(**parts)._replace(shape=(len(order), *module.shape[1:])))
        elif module.place.leaf != "tid2eid":
            result.append(module)
    return result


def are_alike(module: Module, twin: Module) -> bool:
    if module.shape != twin.shape or not weights.decodable(module) or not weights.decodable(twin):
        return False
    own, theirs = weights.sample(module), weights.sample(twin)
    # Any two norms point the same way, unless their means are taken out.
    return cosine(own - own.mean(), theirs - theirs.mean()) >= RELATED_COSINE


def turned_back(checkpoint: Checkpoint, original: Checkpoint, with_squares: bool = True) -> list[Module]:
    """The modules whose last two axes are swapped next to the original's, each with its axes swapped back."""
    pairs = ((module, original.counterpart(module, checkpoint)) for module in checkpoint.modules.values())
    turned = (_turned_like(module, twin, with_squares) for module, twin in pairs if twin)
    return [module for module in turned if module]


def _turned_like(module: Module, twin: Module, with_squares: bool) -> Module | None:
    """The module with its last two axes swapped, if that and only that makes it like the twin."""
    if module.scheme.quantized or twin.scheme.quantized or len(module.shape) < 2:
        return None
    if (*module.shape[:-2], *module.shape[:-3:-1]) != twin.shape:
        return None
    # Only values show a transposed square. Single experts are too many to read, and are judged by layer.
    can_read = with_squares and module.place.expert is None
    if not module.parameters or (module.shape == twin.shape and (not can_read or are_alike(module, twin))):
        return None
    weight, height = module.weight, module.shape[-2]
    matrices = [transposed(weight.sliced(start, start + height)) for start in range(0, weight.height, height)]
    turned = module.with_parts(**{module.weight_part: concatenated(matrices, twin.shape)})
    turned = turned._replace(shape=twin.shape, place=module.place._replace(layout=twin.place.layout), flaw=None)
    return turned if are_alike(turned, twin) else None
