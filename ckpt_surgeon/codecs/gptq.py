"""`qweight`, `qzeros` and `scales`, as GPTQ and AutoRound write them: transposed, and packed along the inputs."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import ClassVar

import numpy as np

from ckpt_surgeon.codecs import integer
from ckpt_surgeon.codecs.integer import (
    IntegerCodec,
    ZeroPointFault,
    in_order,
    middle_code,
    require_in_order,
    split_groups,
    unpacked_zeros,
)
from ckpt_surgeon.codecs.packed_int import PACKED_INT, USUAL_GROUP
from ckpt_surgeon.core.codec import Headers, Reading, Shape, group_size, lacking, misshapen, weight_header
from ckpt_surgeon.core.coded import CodedWeight
from ckpt_surgeon.core.dtypes import Array, pack, unpack
from ckpt_surgeon.core.module import Flaw, Module
from ckpt_surgeon.core.operations import Transpose, integers, repeated, rewritten, transposed, transposition
from ckpt_surgeon.core.scheme import COMPRESSED, Scheme
from ckpt_surgeon.core.tensor import Computed, Op, Tensor, band_rows
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

# Version 1 stores each zero point minus 1, and version 2 stores it as it is.
V1, V2 = "gptq", "gptq_v2"
_MATRICES = ("qweight", "qzeros", "scales")
# Column j of those in one word is field _ORDER[bits][j].
_ORDER = {4: [0, 4, 1, 5, 2, 6, 3, 7], 8: [0, 2, 1, 3]}
_SWAPS = ((16, 0x0000FFFF), (8, 0x00FF00FF), (4, 0x0F0F0F0F))


class GptqCodec(IntegerCodec):
    """Integers of 2 to 8 bits, as GPTQ v1 and v2 and AutoRound pack them."""

    weight_parts = ("qweight",)
    scale_parts = ("scales",)
    zero_part = "qzeros"
    group_part = "g_idx"
    other_parts = (zero_part, group_part)
    usual_packing: ClassVar[str] = V1

    def usual_scheme(self, packing: str | None = None) -> Scheme:
        return Scheme(self, 4, packing or self.usual_packing, (1, USUAL_GROUP))

    def weight_shape(self, stored: Shape, bits: int) -> tuple[int, int]:
        return stored[1], stored[0] * 32 // bits

    def stored_rows(self, columns: int, bits: int) -> int:
        """The rows of `qweight` that hold this many inputs."""
        return ceil_div(columns * bits, 32)

    def words(self, module: Module) -> Tensor:
        """The codes, with one column for each output."""
        return module.parts["qweight"]

    def true_zeros(self, module: Module) -> Tensor:
        """The zero points that the declared convention gives, packed as version 2 does."""
        qzeros, scheme = module.parts["qzeros"], module.scheme
        return qzeros if scheme.packing == V2 else rewritten(qzeros, ShiftZeros(scheme.bits, scheme.borrows, 1))

    def recognises(self, parts: Headers, declared: Scheme, role: str) -> bool:
        return "qweight" in parts or (weight_header(parts) is None and not self.parts.isdisjoint(parts))

    def describe(self, parts: Headers, declared: Scheme, role: str) -> Reading:
        scheme = declared if isinstance(declared.codec, GptqCodec) else self.usual_scheme()
        if flaw := _malformed(parts):
            return Reading(scheme, (), flaw)
        flaw = lacking(parts, _MATRICES)
        if "qweight" not in parts:
            return Reading(scheme, (), flaw)
        if scheme.codec != self:
            scheme = scheme._replace(codec=self, packing=self.usual_packing, borrows=False)
        scheme = scheme._replace(bits=stored_bits(parts, scheme) or scheme.bits)
        rows, columns = self.weight_shape(parts["qweight"].shape, scheme.bits)
        if not flaw and parts["scales"].shape == (parts["qzeros"].shape[0], rows):
            scheme = scheme._replace(block=(1, group_size(columns, parts["scales"].shape[0], scheme)))
        groups = scheme.grid((rows, columns))[1]
        expected = {"scales": (groups, rows), "qzeros": (groups, ceil_div(rows * scheme.bits, 32)), "g_idx": (columns,)}
        return Reading(scheme, (rows, columns), flaw or misshapen(parts, expected))

    def agrees(self, stored: Scheme, declared: Scheme) -> bool:
        return stored == declared or stored._replace(borrows=False) == declared._replace(borrows=False)

    def coded(self, module: Module) -> CodedWeight:
        self.require_decodable(module)
        scheme = module.scheme
        zeros: Tensor | int = middle_code(scheme.bits)
        if not scheme.symmetric:
            zeros = unpacked_zeros(transposed(self.true_zeros(module)), module)
        return CodedWeight(
            module.shape,
            self.words(module),
            scheme.bits,
            _transposed_and_confirmed(module.parts["scales"], module, drops_order=False),
            scheme.block,
            zeros=zeros,
            groups=module.parts.get("g_idx"),
            transposed=True,
        )

    def first_columns(self, module: Module, count: int) -> Module:
        """The first inputs lie at the front of each stored tensor."""
        scheme, parts = module.scheme, dict(module.parts)
        columns = min(count, module.shape[1])
        parts["qweight"] = parts["qweight"].sliced(0, self.stored_rows(columns, scheme.bits))
        if "g_idx" in parts:
            parts["g_idx"] = parts["g_idx"].sliced(0, columns)
        else:
            groups = scheme.grid((1, columns))[1]
            parts |= {part: parts[part].sliced(0, groups) for part in ("scales", "qzeros")}
        return module._replace(parts=parts, shape=(module.shape[0], columns))

    def repacked(self, module: Module, packing: str, dtype: str) -> Module:
        if packing != COMPRESSED:
            return module
        self.require_decodable(module)
        parts = {
            "weight_packed": _transposed_and_confirmed(self.words(module), module, drops_order=True),
            "weight_scale": transposed(module.parts["scales"], dtype),
            "weight_shape": integers(*module.shape),
        }
        if not module.scheme.symmetric:
            parts["weight_zero_point"] = transposed(self.true_zeros(module))
        return module.stored_as(_as_packed_int(module.scheme), parts)

    def confirm(self, module: Module) -> None:
        if module.scheme.symmetric:
            _require_symmetric(module.name, module.parts["qzeros"], module.scheme.bits)
        super().confirm(module)

    def regrouped(self, module: Module, size: int) -> Module:
        scheme, times, groups = split_groups(module, size)
        parts = dict(module.parts)
        for part in ("scales", "qzeros"):
            parts[part] = repeated(parts[part], (times, 1), (groups, parts[part].width))
        if "g_idx" in parts:
            parts["g_idx"] = rewritten(parts["g_idx"], RenumberGroups(module.name, module.scheme, size))
        return module._replace(parts=parts, scheme=scheme)

    def zero_point_fault(self, module: Module) -> ZeroPointFault | None:
        scheme = module.scheme
        if not self.can_decode(module):
            return None
        if not scheme.symmetric:
            if integer.look_sound(unpack(self.true_zeros(module).rows(), scheme.bits), scheme.bits):
                return None
        elif (zero := _constant_zero(module.parts["qzeros"], scheme.bits)) is not None:
            return None if zero == _symmetric_zero(scheme) else ZeroPointFault("convention")
        return self.judge_first_group(module)

    def with_true_zero_points(self, module: Module) -> Module | None:
        fault, scheme, qzeros = self.zero_point_fault(module), module.scheme, module.parts["qzeros"]
        if fault is None:
            return module
        if fault.cause == "unclear":
            return None
        if fault.cause in ("convention", "damaged"):
            return module.with_parts(qzeros=rewritten(qzeros, Fill(_symmetric_zero(scheme), scheme.bits)))
        if fault.step:
            qzeros = rewritten(qzeros, ShiftZeros(scheme.bits, scheme.borrows, fault.step))
        return module.with_parts(qzeros=qzeros)._replace(scheme=scheme._replace(symmetric=False))

    def has_weights_under_zero_scales(self, module: Module) -> bool:
        if "g_idx" in module.parts and not in_order(module.parts["g_idx"], module.scheme):
            return True
        # Decode with the zero points as they are stored, since they may be damaged too.
        return super().has_weights_under_zero_scales(module._replace(scheme=module.scheme._replace(symmetric=False)))


def _malformed(parts: Headers) -> Flaw | None:
    for part in _MATRICES:
        if part in parts and (len(parts[part].shape) != 2 or 0 in parts[part].shape):
            return Flaw("tensor-shape", f"{part} has shape {list(parts[part].shape)}, expected a matrix")
        if part in parts and part != "scales" and parts[part].dtype != "I32":
            return Flaw("tensor-shape", f"{part} is {parts[part].dtype}, expected I32")
    return None


def stored_bits(parts: Headers, declared: Scheme) -> int | None:
    """The zero points are packed along the outputs, so their width shows the bits. None if the shapes do not fit."""
    if _malformed(parts) or lacking(parts, _MATRICES):
        return None
    rows, words = parts["scales"].shape[1], parts["qzeros"].shape[1]
    if parts["qweight"].shape[1] not in (rows, words):
        return None
    return next((bits for bits in (declared.bits, 4, 8, *integer.WIDTHS) if ceil_div(rows * bits, 32) == words), None)


@lru_cache(maxsize=256)
def _as_packed_int(scheme: Scheme) -> Scheme:
    return scheme._replace(codec=PACKED_INT, packing=COMPRESSED, borrows=False)


@dataclass(frozen=True)
class TransposeAndConfirm(Op):
    """Transposes the codes, and checks the further inputs that the result drops.

    Zero points must be symmetric, and groups in order.
    """

    transpose: Transpose
    scheme: Scheme
    dropped: tuple[str, ...]
    name: str = field(compare=False)  # only for messages, so the operations of all modules count as one

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        rows = self.transpose.rows(start, stop, inputs)
        if start == 0:
            for part, tensor in zip(self.dropped, inputs[1:], strict=True):
                if part == "qzeros":
                    _require_symmetric(self.name, tensor, self.scheme.bits)
                else:
                    require_in_order(f"{self.name}.{part}", tensor, self.scheme)
        return rows


def _transposed_and_confirmed(matrix: Tensor, module: Module, drops_order: bool) -> Tensor:
    dropped: tuple[str, ...] = ("qzeros",) if module.scheme.symmetric else ()
    if drops_order and "g_idx" in module.parts:
        dropped += ("g_idx",)
    shape, transpose = transposition(matrix.shape, matrix.dtype, matrix.dtype)
    op = TransposeAndConfirm(transpose, module.scheme, dropped, module.name)
    return Tensor(matrix.dtype, shape, Computed(op, (matrix, *map(module.parts.__getitem__, dropped)), transpose.band))


def _require_symmetric(name: str, qzeros: Tensor, bits: int) -> None:
    if _constant_zero(qzeros, bits) is None:
        raise SurgeonError(
            f"{name}.qzeros: the config says symmetric, but the zero points are not all {middle_code(bits)}. "
            "See 'check --values' and 'repair --values'."
        )


@lru_cache(maxsize=64)
def _row_of(code: int, bits: int, words: int) -> Array:
    """So many words, with this code in every field."""
    return pack(np.full(32 * words, code), bits)[:words]


def _constant_zero(qzeros: Tensor, bits: int) -> int | None:
    """The stored zero point, if it is the symmetric one throughout. Tools store it as it is, or minus 1."""
    data, middle = qzeros.rows().tobytes(), middle_code(bits)
    for zero in (middle - 1, middle):
        if data == _row_of(zero, bits, qzeros.width).tobytes() * qzeros.height:
            return zero
    return None


def _symmetric_zero(scheme: Scheme) -> int:
    """What this packing stores for the middle code."""
    return middle_code(scheme.bits) - 1 if scheme.packing == V1 else middle_code(scheme.bits)


@dataclass(frozen=True)
class ShiftZeros(Op):
    """Adds `step` to every zero point."""

    bits: int
    borrows: bool
    step: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        words = inputs[0].rows(start, stop)
        if self.borrows and 32 % self.bits == 0:
            shifted: Array = words + self.step * _row_of(1, self.bits, 1)
            return shifted
        return pack((unpack(words, self.bits).astype(np.int16) + self.step) % (1 << self.bits), self.bits)


@dataclass(frozen=True)
class Fill(Op):
    """Words in the shape of the input, with the same code in every field."""

    code: int
    bits: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        return np.tile(_row_of(self.code, self.bits, inputs[0].width), (stop - start, 1))


@dataclass(frozen=True)
class RenumberGroups(Op):
    """The g_idx for groups of `size` columns, after checking that the old one is in order."""

    name: str
    old_scheme: Scheme
    size: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        (old,) = inputs
        require_in_order(f"{self.name}.g_idx", old, self.old_scheme)
        return (np.arange(start, stop) // self.size).astype(old.rows(0, 1).dtype).reshape(-1, 1)


GPTQ = GptqCodec()


class AwqCodec(GptqCodec):
    """Integers in AWQ's GEMM packing, which AutoRound also writes."""

    usual_packing = "awq"
    widths = tuple(_ORDER)

    def recognises(self, parts: Headers, declared: Scheme, role: str) -> bool:
        """The width of `qweight` tells it from GPTQ. Where the shapes are damaged, the config does."""
        if not super().recognises(parts, declared, role):
            return False
        if stored_bits(parts, declared):
            return parts["qweight"].shape[1] != parts["scales"].shape[1]
        return declared.codec == self

    def weight_shape(self, stored: Shape, bits: int) -> tuple[int, int]:
        return stored[1] * 32 // bits, stored[0]

    def stored_rows(self, columns: int, bits: int) -> int:
        return columns

    def words(self, module: Module) -> Tensor:
        qweight, bits = module.parts["qweight"], module.scheme.bits
        per_word = 32 // bits
        shape = (qweight.height // per_word, qweight.width * per_word)
        return Tensor("I32", shape, Computed(PackAlongInputs(bits), (qweight,), band_rows(shape[1])))

    def true_zeros(self, module: Module) -> Tensor:
        return rewritten(module.parts["qzeros"], OrderFields(module.scheme.bits))


@dataclass(frozen=True)
class PackAlongInputs(Op):
    """Repacks AWQ's words as GPTQ's, without unpacking them.

    The words of 8 rows (4 for 8 bits) form a square of fields. Swapping its upper right and lower left quarters, and
    then those of each quarter in turn, transposes it.
    """

    bits: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        qweight, per_word = inputs[0], 32 // self.bits
        words = qweight.rows(start * per_word, stop * per_word).view(np.uint32).copy()
        for shift, mask in _SWAPS:
            if shift >= self.bits:
                halves = words.reshape(-1, 2, shift // self.bits, qweight.width)
                upper, lower = halves[:, 0], halves[:, 1]
                differing = ((upper >> shift) ^ lower) & mask
                lower ^= differing
                upper ^= differing << shift
        fields = words.reshape(stop - start, per_word, -1)
        result = np.empty((stop - start, qweight.width, per_word), np.uint32)
        for column, position in enumerate(_ORDER[self.bits]):
            result[:, :, column] = fields[:, position]
        return result.reshape(stop - start, -1).view("<i4")


@dataclass(frozen=True)
class OrderFields(Op):
    """Puts the fields of each word into the order of their columns."""

    bits: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        fields = unpack(inputs[0].rows(start, stop), self.bits).reshape(stop - start, -1, 32 // self.bits)
        return pack(fields[:, :, _ORDER[self.bits]].reshape(stop - start, -1), self.bits)


AWQ = AwqCodec()
