"""What the integer formats share: whole-number codes, and a scale and a zero point for each group of columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from ckpt_surgeon.core.codec import Codec
from ckpt_surgeon.core.coded import CodedWeight
from ckpt_surgeon.core.dtypes import Array, unpack
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import Block, Scheme, block_label
from ckpt_surgeon.core.tensor import Computed, Op, Tensor, band_rows
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import ceil_div

_TEXTS = {
    "convention": "its qzeros follow the other GPTQ version than the declared one (v1 stores 7, v2 stores 8)",
    "damaged": "declared symmetric, but its qzeros are not the symmetric constant",
    "asymmetric": "declared symmetric, but its codes and qzeros are asymmetric",
    "shifted": "its qzeros are off by one, as if written for the other GPTQ version",
    "unclear": "its zero points (qzeros) do not fit its codes",
}
_JUDGED_ROWS = 512
WIDTHS = (2, 3, 4, 5, 6, 7, 8)
# Tuned INT4 releases have an error of about 0.17. Tuning and calibration both move weights away from their values.
_USUAL_ERRORS = {2: 0.85, 3: 0.5, 4: 0.27, 5: 0.15, 6: 0.09, 7: 0.05}


class ZeroPointFault(NamedTuple):
    cause: Literal["convention", "damaged", "asymmetric", "shifted", "unclear"]
    step: int = 0  # to add to the stored zero points

    def finding(self, name: str) -> Finding:
        return Finding("warning" if self.cause == "convention" else "error", "zero-point", _TEXTS[self.cause], (name,))


def look_sound(zeros: Array, bits: int) -> bool:
    """Whether the zero points vary around the middle of the codes' range, as true asymmetric ones do."""
    return bool(abs(zeros.mean() - ((1 << bits) - 1) / 2) < 0.6 and zeros.min() < zeros.max())


def judge(codes: Array, zeros: Array, scheme: Scheme) -> ZeroPointFault | None:
    """`codes` has one group in each row, and `zeros` the stored zero point of each.

    A misfit is the mean squared distance between the groups' mean codes and a candidate for their zero points.
    """
    means, spread = codes.mean(axis=1), codes.var(axis=1).mean()
    misfit = {step: np.mean((means - zeros - step) ** 2) for step in (0, 1, -1)}
    step = min(misfit, key=misfit.__getitem__)
    if not scheme.symmetric:
        if misfit[step] < misfit[0] / 4 and misfit[0] > 0.5:
            return ZeroPointFault("shifted", step)
        # Chance gives a group's mean a variance of the spread over the group's size.
        limit = spread * (2 if zeros.min() < zeros.max() else 0.05 + 3 / codes.shape[1])
        return ZeroPointFault("unclear") if misfit[0] > limit > 0 else None
    misfit_of_middle = np.mean((means - (1 << (scheme.bits - 1))) ** 2)
    if misfit[step] < misfit_of_middle / 2:
        return ZeroPointFault("asymmetric", step if misfit[step] < misfit[0] / 4 else 0)
    return ZeroPointFault("damaged" if misfit_of_middle < 1.2 * misfit[step] else "unclear")


class IntegerCodec(Codec):
    is_integer = True
    is_packed = True
    widths: ClassVar[tuple[int, ...]] = WIDTHS
    zero_part: ClassVar[str]
    group_part: ClassVar[str]  # each column's group, for act-order

    def label(self, bits: int, block: Block) -> str:
        return f"INT{bits} {block_label(block)}"

    def can_decode(self, module: Module) -> bool:
        return module.scheme.bits in self.widths

    def require_decodable(self, module: Module) -> None:
        if not self.can_decode(module):
            widths = ", ".join(map(str, self.widths))
            raise SurgeonError(f"{module.name} has {module.scheme.bits}-bit weights. Its format is read at {widths}.")

    def coded(self, module: Module) -> CodedWeight:
        raise NotImplementedError

    def usual_error(self, bits: int) -> float:
        return _USUAL_ERRORS.get(bits, 0.03)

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
        return judge(codes, coded.zeros.rows(0, rows)[:, 0].astype(float), module.scheme)


@dataclass(frozen=True)
class UnpackDownwards(Op):
    """Each input row holds the fields of several output rows."""

    bits: int

    def rows(self, start: int, stop: int, inputs: tuple[Tensor, ...]) -> Array:
        # Every 32 fields begin with a new word.
        words, first = inputs[0], start - start % 32
        fields = unpack(words.rows(first * self.bits // 32, ceil_div(stop * self.bits, 32)).T, self.bits).T
        return fields[start - first : stop - first]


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
