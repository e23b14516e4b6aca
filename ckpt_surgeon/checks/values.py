"""The checks that need values. Each file is read once, front to back; then norms and a tied head are read again."""

from collections.abc import Iterator
from hashlib import sha1, sha256
from math import inf

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.dimensions import table_findings
from ckpt_surgeon.checks.magnitudes import ZeroRuns, magnitude_findings, tied_lm_head_findings
from ckpt_surgeon.checks.norms import mtp_norm_findings
from ckpt_surgeon.checks.schemes import input_scale_findings, is_input_scale
from ckpt_surgeon.codecs.table import SCALE_PARTS, split_name
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import WEIGHT_PARTS
from ckpt_surgeon.core.dtypes import BITS, CARRIERS, Array, to_float
from ckpt_surgeon.core.finding import Finding, Severity, merged
from ckpt_surgeon.core.inventory import MANIFEST, Inventory
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import CHUNK_BYTES, File, Tensor
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.dialects.modelopt import ModelOpt
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write.plan import whole_file
from ckpt_surgeon.workers import Advance, in_parallel

# The smallest bit pattern, sign aside, that is infinity or NaN.
_FIRST_NOT_FINITE = {
    "BF16": 0x7F80,
    "F16": 0x7C00,
    "F32": 0x7F800000,
    "F64": 0x7FF << 52,
    "F8_E4M3": 0x7F,
    "F8_E5M2": 0x7C,
}
_ONLY_NAN = {"F8_E8M0": 0xFF, "F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80}


def files_to_read(inventory: Inventory) -> list[File]:
    """The shards, and every other file whose hash is known. Large ones go first, so that threads end together."""
    listed = manifest.subjects(inventory.manifest)
    files = inventory.source.files.values()
    with_known_hash = [f for f in files if f.name in listed or (isinstance(f, LocalFile) and f.blob)]
    chosen = {*with_known_hash, *(shard.file for shard in inventory.shards.values())}
    return sorted(chosen, key=lambda file: (-file.size, file.name))


def check_values(checkpoint: Checkpoint, jobs: int | None = None, progress: Advance | None = None) -> list[Finding]:
    inventory, examiner = checkpoint.base, _Examiner(checkpoint)
    results = in_parallel(examiner.examine_file, files_to_read(inventory), jobs, progress)
    findings = [finding for result in results for finding in result]
    # A source lists no file that lies deeper than one subfolder.
    absent = [name for name in examiner.listed if name not in inventory.source.files and name.count("/") < 2]
    if absent:
        findings.append(Finding("warning", "hash-mismatch", f"listed in {MANIFEST}, but absent", tuple(absent)))
    findings += magnitude_findings(checkpoint, examiner.peaks)
    findings += mtp_norm_findings(checkpoint)
    findings += table_findings(checkpoint)
    findings += tied_lm_head_findings(checkpoint)
    inverted = {name for finding in findings if finding.code == "global-scale-inverted" for name in finding.subjects}
    return merged(f for f in findings if f.code != "scale-uncalibrated" or inverted.isdisjoint(f.subjects))


class _HashingReader:
    """Passes on the tensors of one file, front to back, and hashes them if a hash was promised for the file."""

    def __init__(self, file: File, listed: manifest.Digest | None, advance: Advance) -> None:
        self.file, self.advance, self.unreported_bytes = file, advance, 0
        self.promises = {f"its entry in {MANIFEST}": listed.sha256 if listed else None, "the Hub's hash": file.sha256}
        self.digest = sha256() if any(self.promises.values()) else None
        # The Hub cache names a small file by its Git object id.
        self.blob = file.blob if isinstance(file, LocalFile) else None
        self.git_digest = sha1(b"blob %d\0" % file.size) if self.blob and len(self.blob) == 40 else None

    def chunks(self, tensor: Tensor) -> Iterator[Array]:
        for chunk in tensor.chunks():
            for hasher in filter(None, (self.digest, self.git_digest)):
                hasher.update(chunk.data)
            yield chunk
            self.unreported_bytes += len(chunk)
            if self.unreported_bytes > CHUNK_BYTES:
                self.advance(self.unreported_bytes)
                self.unreported_bytes = 0

    def only_hash(self, tensor: Tensor) -> None:
        for _ in self.chunks(tensor):
            pass

    def findings(self) -> Iterator[Finding]:
        found = self.digest.hexdigest() if self.digest else None
        broken = [whose for whose, promised in self.promises.items() if promised not in (None, found)]
        if self.git_digest and self.git_digest.hexdigest() != self.blob:
            broken.append("the Hub's hash")
        # People edit configs and cards on purpose.
        severity: Severity = "error" if self.file.name.endswith(".safetensors") else "warning"
        for whose in broken:
            yield Finding(severity, "hash-mismatch", f"does not match {whose}", (self.file.name,))


class _Examiner:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.listed = manifest.subjects(checkpoint.base.manifest)
        self.reordering_declared = dialect_of(checkpoint).reorders_groups
        self.is_modelopt = isinstance(dialect_of(checkpoint), ModelOpt)
        self.norms_hold_gains = checkpoint.family is not None and not checkpoint.family.offset_norms
        self.peaks: dict[str, dict[str, float]] = {}  # by module and part: the largest magnitude

    def examine_file(self, file: File, advance: Advance) -> list[Finding]:
        reader = _HashingReader(file, self.listed.get(file.name), advance)
        shard, findings = self.checkpoint.base.shards.get(file.name), list[Finding]()
        # First all that is no tensor: the header of a shard, or the whole of any other file.
        reader.only_hash(whole_file(file).sliced(0, file.size - (shard.nbytes if shard else 0)))
        for name, tensor in shard.tensors.items() if shard else ():
            module_name, part = split_name(name)
            module = self.checkpoint.modules.get(module_name)
            if module and module.parts.get(part) is tensor:
                findings += self._examine_tensor(name, part, module, reader.chunks(tensor))
            else:
                reader.only_hash(tensor)
        return [*findings, *reader.findings()]

    def _examine_tensor(self, name: str, part: str, module: Module, chunks: Iterator[Array]) -> Iterator[Finding]:
        tensor, zero_runs = module.parts[part], ZeroRuns()
        if is_input_scale(module, part) and tensor.size:
            values = to_float(np.concatenate(list(chunks)).view(CARRIERS[tensor.dtype]), tensor.dtype)
            yield from input_scale_findings(module, part, values, self.is_modelopt)
            if part and np.isfinite(values).all() and values.max() > 0:
                self.peaks.setdefault(module.name, {})[part] = float(values.max())
            return
        is_scale = part in SCALE_PARTS and tensor.dtype in _FIRST_NOT_FINITE
        is_matrix = part in WEIGHT_PARTS and len(tensor.shape) > 1
        peak, has_zero, dtype = 0.0, False, module.scheme.codec.meant_dtype(module, part)
        for chunk in chunks:
            peak = max(peak, _peak(chunk, dtype))
            if is_scale:
                has_zero = has_zero or _has_zero(chunk, tensor.dtype)
            if is_matrix:
                zero_runs.add(chunk)
        if peak == inf:
            is_mask = module.role == roles.UNKNOWN and "mask" in name.rpartition(".")[2]
            yield Finding("note" if is_mask else "error", "not-finite", "holds NaN or infinity", (name,))
        elif peak:
            self.peaks.setdefault(module.name, {})[part] = peak
        if has_zero and _loses_weights(module, part):
            yield Finding("error", "zero-scale", "is zero where the weights are not", (name,))
        yield from zero_runs.findings(name, tensor, module)
        if module.role == roles.NORM and part == "weight" and self.norms_hold_gains and not tensor.rows().any():
            yield Finding("error", "zero-stretch", "is all zeros", (name,))
        if not module.flaw and part in module.scheme.codec.other_parts:
            yield from module.scheme.codec.value_findings(module, part, self.reordering_declared)


def _peak(chunk: Array, dtype: str) -> float:
    """The largest magnitude, or infinity if there is a NaN. It is 0 for dtypes whose magnitudes are not judged."""
    if dtype == "F8_E8M0":
        exponent = int(chunk.max())
        return inf if exponent == _ONLY_NAN[dtype] else 2.0 ** (exponent - 127)
    if dtype in _ONLY_NAN:
        return inf if (chunk == _ONLY_NAN[dtype]).any() else 0
    if dtype == "C64":
        dtype = "F32"
    if dtype not in _FIRST_NOT_FINITE:
        return 0
    # Floats of one sign are ordered as their bits are. So two reductions do, and no temporary array is needed.
    size, sign_bit = BITS[dtype] // 8, 1 << (BITS[dtype] - 1)
    largest_positive = int(chunk.view(f"<i{size}").max())
    largest_negative = int(chunk.view(f"<u{size}").max()) - sign_bit
    bits = max(largest_positive, largest_negative)
    if bits >= _FIRST_NOT_FINITE[dtype]:
        return inf
    stored = np.array([bits], f"<u{size}").view(CARRIERS[dtype])
    return float((stored if dtype == "F64" else to_float(stored, dtype))[0])


def _has_zero(chunk: Array, dtype: str) -> bool:
    sign_bit = 1 << (BITS[dtype] - 1)
    return not (chunk.view(f"<u{BITS[dtype] // 8}") & (sign_bit - 1)).all()


def _loses_weights(module: Module, part: str) -> bool:
    """Whether a zero in this part erases weights. A zero scale over a block of zeros does not."""
    codec = module.scheme.codec
    is_table_scale = module.place.is_ple_table and not module.holds_ngram_rows
    if module.flaw or is_table_scale or (codec.quantized and part not in codec.scale_parts):
        return True
    return codec.has_weights_under_zero_scales(module)
