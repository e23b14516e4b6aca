"""Whether stored zero points follow the declared convention. Weights average zero, so the codes show the true one."""

from typing import Literal, NamedTuple

import numpy as np

from ckpt_surgeon.formats import gptq, packed, weights
from ckpt_surgeon.model.module import Module


class Verdict(NamedTuple):
    # convention: the symmetric constant of the other GPTQ version. damaged: symmetric codes beside other zero points.
    kind: Literal["convention", "damaged", "asymmetric", "shifted", "unclear"]
    step: int = 0  # to add to the stored zero points


def judge(module: Module) -> Verdict | None:
    """None if all is well."""
    scheme = module.scheme
    if "qzeros" not in module.parts or not weights.decodable(module):
        return None
    if scheme.symmetric:
        if (zero := gptq.constant_zero(module.parts["qzeros"], scheme.bits)) is not None:
            return None if zero == gptq.symmetric_zero(scheme) else Verdict("convention")
    elif abs(packed.unpack(gptq.true_zeros(module).rows(), scheme.bits).mean() - ((1 << scheme.bits) - 1) / 2) < 0.6:
        return None

    first_group = gptq.first_columns(
        module._replace(scheme=scheme._replace(symmetric=False)), scheme.block[1] or 1 << 30
    )
    parts, rows = gptq.packed_view(first_group).parts, min(module.shape[0], 512)
    means = packed.unpack(parts["weight_packed"].rows(0, rows), scheme.bits).mean(axis=1)
    zeros = packed.zero_points(parts["weight_zero_point"], scheme.bits, 0, rows)[:, 0].astype(float)
    misfit = {step: np.mean((means - zeros - step) ** 2) for step in (0, 1, -1)}
    step = min(misfit, key=misfit.__getitem__)
    if not scheme.symmetric:
        return Verdict("shifted", step) if misfit[step] < misfit[0] / 4 and misfit[0] > 0.5 else None
    middle = np.mean((means - (1 << scheme.bits - 1)) ** 2)
    if misfit[step] < middle / 2:
        return Verdict("asymmetric", step if misfit[step] < misfit[0] / 4 else 0)
    return Verdict("damaged" if middle < 1.2 * misfit[step] else "unclear")
