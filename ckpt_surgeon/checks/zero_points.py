"""Whether stored zero points follow the declared convention. Weights average zero, so the codes show the true one."""

from typing import Literal, NamedTuple

import numpy as np

from ckpt_surgeon.codecs import gptq, packed, weights
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.module import Module


class ZeroPointFault(NamedTuple):
    # convention: the symmetric constant of the other GPTQ version. damaged: symmetric codes beside other zero points.
    kind: Literal["convention", "damaged", "asymmetric", "shifted", "unclear"]
    step: int = 0  # to add to the stored zero points


def judge(module: Module) -> ZeroPointFault | None:
    """None if all is well."""
    scheme, is_gptq = module.scheme, "qzeros" in module.parts
    if scheme.kind != "int" or not weights.decodable(module) or (scheme.symmetric and not is_gptq):
        return None
    if scheme.symmetric:
        if (zero := gptq.constant_zero(module.parts["qzeros"], scheme.bits)) is not None:
            return None if zero == gptq.symmetric_zero(scheme) else ZeroPointFault("convention")
    else:
        words = gptq.true_zeros(module) if is_gptq else module.parts["weight_zero_point"]
        stored = packed.unpack(words.rows(), scheme.bits)
        if abs(stored.mean() - ((1 << scheme.bits) - 1) / 2) < 0.6 and stored.min() < stored.max():
            return None

    codes, zeros = _first_group(module)
    means, spread = codes.mean(axis=1), codes.var(axis=1).mean()
    misfit = {step: np.mean((means - zeros - step) ** 2) for step in (0, 1, -1)}
    step = min(misfit, key=misfit.__getitem__)
    if not scheme.symmetric:
        if misfit[step] < misfit[0] / 4 and misfit[0] > 0.5:
            return ZeroPointFault("shifted" if is_gptq else "unclear", step)
        # Chance gives a group's mean a variance of the spread over the group's size.
        limit = spread * (2 if zeros.min() < zeros.max() else 0.05 + 3 / codes.shape[1])
        return ZeroPointFault("unclear") if misfit[0] > limit > 0 else None
    middle = np.mean((means - (1 << scheme.bits - 1)) ** 2)
    if misfit[step] < middle / 2:
        return ZeroPointFault("asymmetric", step if misfit[step] < misfit[0] / 4 else 0)
    return ZeroPointFault("damaged" if middle < 1.2 * misfit[step] else "unclear")


def _first_group(module: Module) -> tuple[Array, Array]:
    """The codes and the zero points that the first rows have in their first group."""
    scheme, rows = module.scheme, min(module.shape[0], 512)
    size = scheme.block[1] or module.shape[1]
    if "qzeros" in module.parts:
        module = gptq.packed_view(gptq.first_columns(module._replace(scheme=scheme._replace(symmetric=False)), size))
    codes = packed.unpack(module.parts["weight_packed"].rows(0, rows), scheme.bits)[:, :size]
    return codes, packed.zero_points(module.parts["weight_zero_point"], scheme.bits, 0, rows)[:, 0].astype(float)
