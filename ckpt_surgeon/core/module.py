"""The unit that passes work on: `x.qweight`, `x.qzeros` and `x.scales` are one INT4 module `x`."""

from collections.abc import Hashable, Iterable, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.names import grouped
from ckpt_surgeon.core.roles import EXPERTS, LM_HEAD, NGRAM_TABLE, PROJECTIONS, Place
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.core.tensor import Tensor, band_rows, spans
from ckpt_surgeon.errors import SurgeonError

# gpt-oss joins these to the name of a stack of experts without a dot, as in `gate_up_proj_blocks`.
JOINED_PARTS = ("_blocks", "_scales", "_bias")
BIAS_PARTS = ("bias", "_bias")


def tensor_name(module: str, part: str) -> str:
    return module + part if not part or part in JOINED_PARTS or is_joined(module) else f"{module}.{part}"


def is_joined(module: str) -> bool:
    """Whether this is an expert of gpt-oss as vLLM takes it in integers: `w13_weight_packed`, with no weight_shape."""
    return module.endswith((".w13_", ".w2_"))


class Flaw(NamedTuple):
    """What is wrong with a module's tensors, such as a missing scale."""

    code: str
    text: str


class Recognised(NamedTuple):
    """What is known of a module in a format that is named and counted, but never decoded."""

    label: str
    weights: int


class Module(NamedTuple):
    """The tensors of one layer or table, and how they store its weight."""

    name: str
    parts: Mapping[str, Tensor]  # by the last piece of their names, such as `weight`
    scheme: Scheme
    shape: tuple[int, ...]  # of the decoded weight
    place: Place
    flaw: Flaw | None = None
    recognised: Recognised | None = None
    table_scale: Tensor | None = None  # of a quantized shard of a table; another module stores it

    def __repr__(self) -> str:
        return f"<Module {self.name!r}: {self.role}, {self.label} {list(self.shape)}>"

    @property
    def role(self) -> str:
        return self.place.role

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The stored tensors by their full names, in a new dictionary that the caller may change."""
        return {self.tensor_name(part): tensor for part, tensor in self.parts.items()}

    def tensor_name(self, part: str) -> str:
        return tensor_name(self.name, part)

    @property
    def bias(self) -> Tensor | None:
        return self.parts.get("bias") or self.parts.get("_bias")

    @property
    def weight_part(self) -> str:
        for part in self.scheme.codec.weight_parts:
            if part in self.parts:
                return part
        return next(iter(self.parts))

    @property
    def weight(self) -> Tensor:
        return self.parts[self.weight_part]

    @property
    def label(self) -> str:
        """The scheme as tables show it."""
        if self.recognised:
            return self.recognised.label
        return self.scheme.label if self.scheme.quantized and self.scheme.codec.understood else self.weight.dtype

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.parts.values())

    @property
    def parameters(self) -> int:
        weights = self.recognised.weights if self.recognised else prod(self.shape)
        return weights + (self.bias.size if self.bias and len(self.parts) > 1 else 0)

    @property
    def needs_declaring(self) -> bool:
        """Whether a quantization config must describe it. Integer buffers and PLE tables are not listed there."""
        is_layer = self.scheme.codec.understood or self.role in PROJECTIONS
        return self.scheme.quantized and is_layer and not self.place.is_ple_table

    @property
    def is_integer_buffer(self) -> bool:
        """Whether it holds integers that are no weights, such as DeepSeek-V4's experts for each token."""
        return self.parts.keys() == {""} and self.weight.dtype in ("I64", "I32") and self.role not in PROJECTIONS

    @property
    def holds_ngram_rows(self) -> bool:
        """Whether it is Flash-Next's n-gram table or a shard of it, and not its scale or its hash constants."""
        return self.place.path.startswith(NGRAM_TABLE) and len(self.shape) == 2 and self.weight.size > 1

    @property
    def has_known_shape(self) -> bool:
        """Whether `shape` is that of the weight. For a damaged module, or one that is only copied, it may not be."""
        return not self.flaw and self.scheme.codec.understood

    @property
    def is_lm_head(self) -> bool:
        """Whether it is the trunk's LM head, and not a copy in an MTP head."""
        return self.role == LM_HEAD and not self.place.mtp

    @property
    def is_stack(self) -> bool:
        """Whether it holds all experts of a layer in one 3-D tensor."""
        return self.place.role == EXPERTS and self.place.expert is None

    @property
    def is_matrix(self) -> bool:
        """Whether it has the form of a linear layer, and is no stack, vector or bare parameter."""
        return len(self.shape) == 2 and self.weight_part != ""

    @property
    def group(self) -> tuple[str, bool, int | None, str] | str:
        """A key that is equal for the modules of one checkpoint that engines fuse."""
        place = self.place
        return (place.prefix, place.mtp, place.layer, place.fused) if place.fused else self.name

    @property
    def kind(self) -> Hashable:
        """A key that is equal for modules that differ only in their layer and expert, so that one can stand for all."""
        place = self.place
        return place.mtp, place.role, place.path, self.scheme, self.shape, len(self.parts), self.flaw and self.name

    def values(self) -> Array:
        """The decoded weight, as a new float32 array."""
        self.require_whole()
        weight = self.scheme.codec.decode(self)
        values = np.empty((weight.height, weight.width), np.float32)
        for start, stop in spans(weight.height if weight.size else 0, band_rows(weight.width)):
            values[start:stop] = weight.floats(start, stop)
        return values.reshape(self.shape)

    def require_whole(self) -> None:
        if self.flaw:
            raise SurgeonError(f"{self.name}: {self.flaw.text}. 'ckpt-surgeon check' lists all damage.")

    def with_parts(self, **parts: Tensor) -> "Module":
        return self._replace(parts={**self.parts, **parts})

    def under(self, prefix: str) -> "Module":
        """The same module, named as a checkpoint with this prefix would name it."""
        return self._replace(
            name=prefix + self.name[len(self.place.prefix) :], place=self.place._replace(prefix=prefix)
        )

    def stored_as(self, scheme: Scheme, parts: dict[str, Tensor]) -> "Module":
        """The same module with its weight in other tensors. The bias stays."""
        parts = parts | {part: self.parts[part] for part in BIAS_PARTS if part in self.parts}
        if is_joined(self.name):
            parts.pop("weight_shape", None)
        return Module(self.name, parts, scheme, self.shape, self.place)


def fused_groups(modules: Iterable[Module]) -> list[list[Module]]:
    return list(grouped(modules, lambda module: module.group).values())


def kinds_of(modules: Iterable[Module], by_layer: bool = False) -> list[list[Module]]:
    """The modules, grouped by `Module.kind`. A model can have 100,000 experts, and few kinds."""
    return list(grouped(modules, lambda m: (m.kind, m.place.prefix, m.place.layer) if by_layer else m.kind).values())


def fused_matrices(group: Iterable[Module]) -> list[list[Module]]:
    """The members of a fused group that engines join into one matrix. Each expert has two: gate with up, and down."""
    return list(grouped(group, lambda module: (module.place.expert, module.place.is_output)).values())
