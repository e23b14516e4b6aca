"""Whether stored zero points follow the declared convention. Weights average zero, so the codes show the true one."""

from typing import Literal, NamedTuple

import numpy as np

from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.scheme import Scheme

_TEXTS = {
    "convention": "its qzeros follow the other GPTQ version than the declared one (v1 stores 7, v2 stores 8)",
    "damaged": "declared symmetric, but its qzeros are not the symmetric constant",
    "asymmetric": "declared symmetric, but its codes and qzeros are asymmetric",
    "shifted": "its qzeros are off by one, as if written for the other GPTQ version",
    "unclear": "its zero points (qzeros) do not fit its codes",
}


class ZeroPointFault(NamedTuple):
    cause: Literal["convention", "damaged", "asymmetric", "shifted", "unclear"]
    step: int = 0  # to add to the stored zero points

    def finding(self, name: str) -> Finding:
        return Finding("warning" if self.cause == "convention" else "error", "zero-point", _TEXTS[self.cause], (name,))


def look_sound(zeros: Array, bits: int) -> bool:
    """True asymmetric zero points vary around the middle of the codes' range."""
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
