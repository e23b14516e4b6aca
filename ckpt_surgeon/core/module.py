"""The unit that passes work on: `x.qweight`, `x.qzeros` and `x.scales` are one INT4 module `x`."""

from collections.abc import Iterable, Mapping
from math import prod
from sys import intern
from typing import NamedTuple

from ckpt_surgeon.core.roles import EXPERTS, PROJECTIONS, Place
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.core.tensor import Tensor

# A tensor whose name ends otherwise (`A_log`, `experts.gate_up_proj`) is a module of its own, with the part "".
WEIGHTS = ("qweight", "weight_packed", "weight", "")
GPTQ_PARTS = frozenset({"qweight", "qzeros", "scales", "g_idx"})
SCALE_PARTS = frozenset(
    {"scales", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "qscale_weight"}
    | {"input_scale", "input_global_scale", "qscale_act"}
)
PARTS = (
    frozenset({"weight", "bias", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"})
    | {"input_zero_point", "pre_quant_scale"}
    | GPTQ_PARTS
    | SCALE_PARTS
)


class Flaw(NamedTuple):
    """Why a module's tensors do not make a whole."""

    code: str
    text: str


class Module(NamedTuple):
    """The tensors of one layer or table, and how they store its weight."""

    name: str
    parts: Mapping[str, Tensor]
    scheme: Scheme
    shape: tuple[int, ...]  # of the decoded weight
    place: Place
    flaw: Flaw | None = None

    @property
    def role(self) -> str:
        return self.place.role

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {f"{self.name}.{part}" if part else self.name: tensor for part, tensor in self.parts.items()}

    @property
    def weight_part(self) -> str:
        for part in WEIGHTS:
            if part in self.parts:
                return part
        return next(iter(self.parts))

    @property
    def weight(self) -> Tensor:
        return self.parts[self.weight_part]

    @property
    def label(self) -> str:
        """The scheme as tables show it."""
        return self.weight.dtype if self.scheme.kind in ("float", "other") else self.scheme.label

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.parts.values())

    @property
    def parameters(self) -> int:
        return prod(self.shape) + (self.parts["bias"].size if "bias" in self.parts and len(self.parts) > 1 else 0)

    @property
    def needs_declaring(self) -> bool:
        """Integer buffers and PLE tables are no business of the quantization config."""
        kind = self.scheme.kind
        return kind != "float" and (kind != "other" or self.role in PROJECTIONS)

    @property
    def is_stack(self) -> bool:
        """All experts of a layer in one 3-D tensor."""
        return self.place.role == EXPERTS and self.place.expert is None

    @property
    def group(self) -> tuple[bool, int | None, str] | str:
        """Equal for the modules that engines fuse."""
        place = self.place
        return (place.mtp, place.layer, place.fused) if place.fused else self.name

    def under(self, prefix: str) -> "Module":
        """The same module, named as a checkpoint with this prefix would name it."""
        return self._replace(
            name=prefix + self.name[len(self.place.prefix) :], place=self.place._replace(prefix=prefix)
        )

    def stored_as(self, scheme: Scheme, parts: dict[str, Tensor]) -> "Module":
        """The same module with its weight in other tensors. The bias stays."""
        if "bias" in self.parts:
            parts = parts | {"bias": self.parts["bias"]}
        return Module(self.name, parts, scheme, self.shape, self.place)


def split_name(tensor_name: str) -> tuple[str, str]:
    """A tensor's module and part."""
    module, _, part = tensor_name.rpartition(".")
    return (module, intern(part)) if module and part in PARTS else (tensor_name, "")


def fused_groups(modules: Iterable[Module]) -> list[list[Module]]:
    groups: dict[object, list[Module]] = {}
    for module in modules:
        groups.setdefault(module.group, []).append(module)
    return list(groups.values())
