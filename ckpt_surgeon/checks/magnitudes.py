"""Findings on the values of single tensors: absurd weights and scales, stretches of zeros, and a head lost to tying."""

from collections.abc import Iterator, Mapping
from statistics import median

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import LARGEST_WEIGHT, Peaks
from ckpt_surgeon.core.dtypes import BITS, Array
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.core.module import Module, fused_groups, fused_matrices
from ckpt_surgeon.core.tensor import Stored, Tensor

_TRAINED = roles.PROJECTIONS | {roles.EMBEDDING, roles.LM_HEAD, roles.ROUTER, roles.CONV1D, roles.MTP_PROJECTION}
# Norms, biases and the weights of unknown architectures reach the thousands in sound releases.
_LARGEST_OTHER = 1e6
_LARGEST_BY_ROLE = dict.fromkeys((*_TRAINED, roles.RECURRENT_GATE), LARGEST_WEIGHT) | {roles.NORM: 5 * LARGEST_WEIGHT}
_LARGEST_INPUT = 2e4
_PAGE = 4096
_WORD = 8


def magnitude_findings(checkpoint: Checkpoint, peaks: Mapping[str, Peaks]) -> Iterator[Finding]:
    """Findings on huge weights and misused scales. `peaks` is by module, and leaves out NaN and infinity."""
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
        bands = weights.decode(module).float_bands() if weights.decodable(module) else ()
        with np.errstate(all="ignore"):
            largest = max((float(np.nan_to_num(np.abs(band)).max()) for band in bands), default=0)
    if largest > limit:
        cause = "has a scale that gives" if module.scheme.quantized else "holds"
        text = f"{cause} weights as large as {largest:.0e}, which no training produces"
        yield Finding("error", "weight-huge", text, (module.name,))
    elif peaks.get("bias", 0) > _LARGEST_OTHER:
        text = f"has a bias as large as {peaks['bias']:.0e}, which no training produces"
        yield Finding("error", "weight-huge", text, (module.name,))


def _inverted_input_scales(modules: list[Module], peaks: Mapping[str, Peaks]) -> Iterator[Finding]:
    """Report inverted input scales. One layer's inputs may well be huge, so the model's median decides."""
    ranges = {}
    for module in modules:
        if found := module.scheme.codec.input_range(module, peaks[module.name]):
            part, largest_input = found
            ranges[f"{module.name}.{part}"] = largest_input
    if ranges and median(ranges.values()) > _LARGEST_INPUT:
        text = "inverted: this global scale of the inputs is the reciprocal of what its format defines"
        yield Finding("error", "global-scale-inverted", text, tuple(ranges))


class ZeroRuns:
    """Collects the runs of zeros in one tensor, whose chunks are added front to back."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, int]] = []  # start and stop, in bytes
        self._position = 0

    def add(self, chunk: Array) -> None:
        position = self._position
        self._position += len(chunk)
        words = chunk[: len(chunk) - len(chunk) % _WORD].view("<u8")
        # Any page of zeros covers one of these probes, so sound data costs next to nothing.
        if words[:: _PAGE // _WORD // 2].all() and words[-1:].all():
            return
        edges = np.flatnonzero(np.diff(words == 0, prepend=False, append=False)).reshape(-1, 2) * _WORD
        starts, stops = edges.T
        # A short run at either end may go on in the neighbouring chunk.
        kept = (stops - starts >= _PAGE) | (starts == 0) | (stops == words.nbytes)
        for start, stop in (edges[kept] + position).tolist():
            if self._runs and self._runs[-1][1] == start:
                start = self._runs.pop()[0]
            self._runs.append((start, stop))

    def findings(self, name: str, tensor: Tensor, module: Module) -> Iterator[Finding]:
        """Tell padding and dead neurons, which are whole rows, from a stretch that was never written."""
        runs = [(start, stop) for start, stop in self._runs if stop - start >= _PAGE]
        if not runs:
            return
        row_bytes = max(1, tensor.width * BITS[tensor.dtype] // 8)
        lengths = [stop - start for start, stop in runs]
        share = sum(lengths) / tensor.nbytes
        are_whole_rows = all(start % row_bytes == 0 and stop % row_bytes == 0 for start, stop in runs)
        are_few = max(lengths) <= 2 * row_bytes and share < 1 / 10
        is_table = module.role in (roles.EMBEDDING, roles.LM_HEAD, roles.PLE) or "embed" in name
        is_padding = is_table and runs[-1][1] == tensor.nbytes and share < 1 / 40
        if are_whole_rows and (are_few or is_padding):
            yield Finding("note", "zero-rows", "has rows of zeros", (name,))
            return
        is_certain = (module.role in _TRAINED and share >= 1 / 4) if are_whole_rows else module.role != roles.UNKNOWN
        severity: Severity = "error" if is_certain else "warning"
        where = f" in {tensor.origin.file.name}" if isinstance(tensor.origin, Stored) else ""
        yield Finding(severity, "zero-stretch", f"has a long stretch of zero bytes{where}", (name,))


def tied_lm_head_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    # A torch Sequential around the head adds a number to its name.
    wrapped = (module for name, module in checkpoint.modules.items() if name.endswith("lm_head.0"))
    head, embedding = checkpoint.lm_head or next(wrapped, None), checkpoint.embedding
    is_declared_tied = checkpoint.is_tied or checkpoint.settings.get("tie_word_embeddings")
    if not is_declared_tied or not head or not embedding or head.scheme.quantized or embedding.scheme.quantized:
        return
    if not have_same_values(head.weight, embedding.weight):
        # Loaders that go by the top level of the config are not misled by text_config alone.
        severity: Severity = "error" if checkpoint.family and checkpoint.is_tied else "warning"
        text = f"differs from {embedding.name}, although tie_word_embeddings is true"
        yield Finding(severity, "tied-head-differs", text, (head.name,))


def have_same_values(first: Tensor, second: Tensor) -> bool:
    """Whether the values are equal, or as near as a cast allows. Reading stops at the first difference."""
    if first.shape != second.shape:
        return False
    relative, absolute = (0.0, 0.0) if first.dtype == second.dtype else (2.0**-7, 2.0**-23)
    bands = zip(first.float_bands(), second.float_bands(), strict=True)
    return all(np.allclose(one, other, relative, absolute, equal_nan=True) for one, other in bands)
