"""What the integer formats share: whole-number codes, and a scale and a zero point for each group of columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ckpt_surgeon.codecs import zero_points
from ckpt_surgeon.codecs.zero_points import ZeroPointFault
from ckpt_surgeon.core.codec import Codec
from ckpt_surgeon.core.coded import CodedWeight
from ckpt_surgeon.core.dtypes import Array, unpack
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import Block, Scheme, block_label
from ckpt_surgeon.core.tensor import Computed, Op, Tensor, band_rows
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

_JUDGED_ROWS = 512


class IntegerCodec(Codec):
    is_integer = True
    is_packed = True
    zero_part: ClassVar[str]
    group_part: ClassVar[str]  # each column's group, for act-order

    def label(self, bits: int, block: Block) -> str:
        return f"INT{bits} {block_label(block)}"

    def can_decode(self, module: Module) -> bool:
        return module.scheme.bits in (4, 8)

    def require_decodable(self, module: Module) -> None:
        if not self.can_decode(module):
            raise SurgeonError(f"{module.name} has {module.scheme.bits}-bit weights; only 4 and 8 bits are supported.")

    def coded(self, module: Module) -> CodedWeight:
        raise NotImplementedError

    def usual_error(self, bits: int) -> float:
        return 0.27 if bits == 4 else 0.03  # Tuned INT4 releases have an error of about 0.17.

    def confirm(self, module: Module) -> None:
        if self.group_part in module.parts:
            require_in_order(f"{module.name}.{self.group_part}", module.parts[self.group_part], module.scheme)

    def value_findings(self, module: Module, part: str, reordering_declared: bool) -> Iterator[Finding]:
        if part == self.zero_part and (fault := self.zero_point_fault(module)):
            yield fault.finding(module.name)
        elif part == self.group_part and not in_order(module.parts[part], module.scheme):
            subject = (f"{module.name}.{part}",)
            if reordering_declared:
                yield Finding("warning", "activation-order", "reorders the groups", subject)
            else:
                yield Finding("error", "activation-order", "reorders the groups, although desc_act is false", subject)

    def zero_point_fault(self, module: Module) -> ZeroPointFault | None:
        raise NotImplementedError

    def judge_first_group(self, module: Module) -> ZeroPointFault | None:
        """Compare the stored zero points of the first rows with their codes."""
        size, rows = module.scheme.block[1] or module.shape[1], min(module.shape[0], _JUDGED_ROWS)
        coded = self.coded(self.first_columns(module._replace(scheme=module.scheme._replace(symmetric=False)), size))
        assert isinstance(coded.zeros, Tensor)
        codes = unpack(coded.codes_by_row.rows(0, rows), coded.bits)[:, :size]
        return zero_points.judge(codes, coded.zeros.rows(0, rows)[:, 0].astype(float), module.scheme)


@dataclass(frozen=True)
class UnpackDownwards(Op):
    """Each input row holds the fields of several output rows."""

    bits: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        per_word = 32 // self.bits
        first = start // per_word
        fields = unpack(inputs[0].rows(first, ceil_div(stop, per_word)).T, self.bits).T
        return fields[start - first * per_word : stop - first * per_word]


def unpacked_zeros(words: Tensor, module: Module) -> Tensor:
    """One zero point for each row and group, from words that each hold those of several rows."""
    shape = (module.shape[0], words.width)
    return Tensor("U8", shape, Computed(UnpackDownwards(module.scheme.bits), (words,), band_rows(words.width)))


def middle_code(bits: int) -> int:
    return 1 << (bits - 1)


def in_order(groups: Tensor, scheme: Scheme) -> bool:
    return bool((groups.rows().ravel() == np.arange(groups.size) // (scheme.block[1] or groups.size)).all())


def require_in_order(name: str, groups: Tensor, scheme: Scheme) -> None:
    if not in_order(groups, scheme):
        raise SurgeonError(
            f"{name} reorders the groups (act-order, desc_act), which current vLLM cannot run. "
            "Use a release made with desc_act=false, or decode it with 'quantize --scheme bf16'."
        )


def split_groups(module: Module, size: int) -> tuple[Scheme, int, int]:
    """For `regrouped`: the new scheme, the number of new groups in an old one, and their number in a row."""
    present = module.scheme.block[1]
    if present % size and present < module.shape[1]:
        raise SurgeonError(f"{module.name} has groups of {present} columns, which groups of {size} do not divide.")
    scheme = module.scheme._replace(block=(1, size))
    return scheme, ceil_div(present or module.shape[1], size), scheme.grid(module.shape)[1]
