"""Findings from the largest magnitude in each tensor: absurd weights, and scales that do not fit their codes."""

from collections.abc import Iterator, Mapping
from statistics import median

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import LARGEST_WEIGHT, Peaks
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module, fused_groups, fused_matrices
from ckpt_surgeon.core.tensor import band_rows, spans

_MATRICES = roles.PROJECTIONS | {roles.EMBEDDING, roles.HEAD, roles.ROUTER, roles.RECURRENT_GATE, roles.MTP_PROJECTION}
# Norms, biases and the weights of unknown architectures reach the thousands in sound releases.
_LARGEST_OTHER = 1e6
_LARGEST_BY_ROLE = dict.fromkeys((*_MATRICES, roles.CONV1D), LARGEST_WEIGHT) | {roles.NORM: 5 * LARGEST_WEIGHT}
_LARGEST_INPUT = 2e4


def magnitude_findings(checkpoint: Checkpoint, peaks: Mapping[str, Peaks]) -> Iterator[Finding]:
    """`peaks` is by module. A tensor that holds NaN or infinity has no entry there."""
    modules = [module for name, module in checkpoint.modules.items() if name in peaks and not module.flaw]
    misscaled = set()
    for module in modules:
        if finding := module.scheme.codec.scale_fault(module, peaks[module.name]):
            misscaled.add(module.name)
            yield finding
        else:
            yield from _huge_values(module, peaks[module.name])
    yield from _inverted_input_scales(modules, peaks)
    for matrix in fused_scale_sharers([module for module in modules if module.name not in misscaled]):
        scales = [peaks[module.name].get(module.scheme.codec.shared_scale_part(module)) for module in matrix]
        if len(set(scales)) > 1 and all(scales):
            text = "fused by engines under one global scale, but each has its own"
            yield Finding("warning", "global-scales-unshared", text, tuple(module.name for module in matrix))


def fused_scale_sharers(modules: list[Module]) -> Iterator[list[Module]]:
    """The sets of modules to which an engine applies one global scale."""
    candidates = [m for m in modules if m.place.fused and m.scheme.codec.shared_scale_part(m)]
    for group in fused_groups(candidates):
        yield from (matrix for matrix in fused_matrices(group) if len({module.scheme for module in matrix}) == 1)


def _huge_values(module: Module, peaks: Peaks) -> Iterator[Finding]:
    # Masks and clipping bounds are stored under other names than weight and bias, and are rightly huge.
    is_buffer = module.role in (roles.UNKNOWN, roles.VISION) and module.weight_part == ""
    if is_buffer or (module.role == roles.UNKNOWN and "weight" not in module.parts):
        return
    limit = _LARGEST_BY_ROLE.get(module.role, _LARGEST_OTHER)
    largest = module.scheme.codec.weight_bound(module, peaks)
    # The bound comes from the scales alone, and a block of zeros may have any scale.
    if largest > limit and module.scheme.quantized:
        largest = _largest_decoded(module) if weights.decodable(module) else 0
    if largest > limit:
        cause = "has a scale that gives" if module.scheme.quantized else "holds"
        text = f"{cause} weights as large as {largest:.0e}, which no training produces"
        yield Finding("error", "weight-huge", text, (module.name,))
    elif peaks.get("bias", 0) > _LARGEST_OTHER:
        text = f"has a bias as large as {peaks['bias']:.0e}, which no training produces"
        yield Finding("error", "weight-huge", text, (module.name,))


def _largest_decoded(module: Module) -> float:
    values = weights.decode(module)
    with np.errstate(all="ignore"):
        bands = (values.floats(start, stop) for start, stop in spans(values.height, band_rows(values.width)))
        return max(float(np.nan_to_num(np.abs(band)).max()) for band in bands)


def _inverted_input_scales(modules: list[Module], peaks: Mapping[str, Peaks]) -> Iterator[Finding]:
    """One layer's inputs may well be huge, so only the median over the model tells."""
    ranges = {}
    for module in modules:
        if found := module.scheme.codec.input_range(module, peaks[module.name]):
            part, largest_input = found
            ranges[f"{module.name}.{part}"] = largest_input
    if ranges and median(ranges.values()) > _LARGEST_INPUT:
        text = "inverted: this global scale of the inputs is the reciprocal of what its format defines"
        yield Finding("error", "global-scale-inverted", text, tuple(ranges))
