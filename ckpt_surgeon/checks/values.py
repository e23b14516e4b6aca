"""The checks that stream the data: each file is read once, front to back."""

from collections.abc import Iterator
from hashlib import sha1, sha256

import numpy as np

from ckpt_surgeon.codecs.reading import WEIGHT_PARTS
from ckpt_surgeon.codecs.table import SCALE_PARTS, split_name
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.dtypes import BITS, Array
from ckpt_surgeon.core.finding import Finding, Severity, merged
from ckpt_surgeon.core.inventory import MANIFEST, Inventory
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import CHUNK_BYTES, File, Stored, Tensor
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write.shards import whole_file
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
_PAGE = 4096


def files_to_read(inventory: Inventory) -> list[File]:
    listed = manifest.subjects(inventory.manifest) if inventory.manifest else {}
    files = inventory.source.files.values()
    vouched = [f for f in files if f.name in listed or (isinstance(f, LocalFile) and f.blob)]
    chosen = {*vouched, *(shard.file for shard in inventory.shards.values())}
    return sorted(chosen, key=lambda file: (-file.size, file.name))


def check_values(checkpoint: Checkpoint, jobs: int | None = None, progress: Advance | None = None) -> list[Finding]:
    inventory = checkpoint.base
    listed = manifest.subjects(inventory.manifest) if inventory.manifest else {}

    def examine(file: File, advance: Advance) -> list[Finding]:
        return list(_examine_file(checkpoint, file, listed.get(file.name), advance))

    results = in_parallel(examine, files_to_read(inventory), jobs, progress)
    findings = [finding for result in results for finding in result]
    if absent := tuple(name for name in listed if name not in inventory.source.files and name.count("/") < 2):
        findings.append(Finding("warning", "hash-mismatch", f"listed in {MANIFEST}, but absent", absent))
    return merged(findings)


def _examine_file(
    checkpoint: Checkpoint, file: File, listed: manifest.Digest | None, advance: Advance
) -> Iterator[Finding]:
    blob = file.blob if isinstance(file, LocalFile) else None
    promises = {f"its entry in {MANIFEST}": listed and listed.sha256, "the Hub's hash": file.sha256}
    # The cache names a small file by its Git object id.
    digest = sha256() if any(promises.values()) else None
    git_digest = sha1(b"blob %d\0" % file.size) if blob and len(blob) == 40 else None
    hashers = [hasher for hasher in (digest, git_digest) if hasher]

    shard, unreported = checkpoint.base.shards.get(file.name), 0
    reordering_declared = dialect_of(checkpoint).reorders_groups

    def hashed(tensor: Tensor) -> Iterator[Array]:
        nonlocal unreported
        for chunk in tensor.chunks():
            for hasher in hashers:
                hasher.update(chunk.data)
            yield chunk
            if (unreported := unreported + len(chunk)) > CHUNK_BYTES:
                advance(unreported)
                unreported = 0

    for _ in hashed(whole_file(file).sliced(0, file.size - (shard.nbytes if shard else 0))):
        pass
    for name, tensor in shard.tensors.items() if shard else ():
        module_name, part = split_name(name)
        module = checkpoint.modules.get(module_name)
        if module and module.parts.get(part) is tensor:
            yield from _examine_tensor(checkpoint, name, part, module, hashed(tensor), reordering_declared)
        else:
            for _ in hashed(tensor):
                pass

    broken = [whose for whose, promised in promises.items() if promised and digest and promised != digest.hexdigest()]
    if git_digest and git_digest.hexdigest() != blob:
        broken.append("the Hub's hash")
    for whose in broken:
        # People edit configs and cards on purpose.
        severity: Severity = "error" if file.name.endswith(".safetensors") else "warning"
        yield Finding(severity, "hash-mismatch", f"does not match {whose}", (file.name,))


def _examine_tensor(
    checkpoint: Checkpoint, name: str, part: str, module: Module, chunks: Iterator[Array], reordering_declared: bool
) -> Iterator[Finding]:
    tensor = module.parts[part]
    is_scale = (part in SCALE_PARTS or name.endswith((".k_scale", ".v_scale"))) and tensor.dtype in _FIRST_NOT_FINITE
    is_matrix = part in WEIGHT_PARTS and len(tensor.shape) > 1
    finite, has_zero, position = True, False, 0
    runs: list[list[int]] = []
    for chunk in chunks:
        if is_scale:
            bits = BITS[tensor.dtype]
            magnitudes = chunk.view(f"<u{bits // 8}") & ((1 << bits - 1) - 1)
            finite = finite and int(magnitudes.max()) < _FIRST_NOT_FINITE[tensor.dtype]
            has_zero = has_zero or not magnitudes.min()
        else:
            finite = finite and _all_finite(chunk, tensor.dtype)
        if is_matrix:
            _add_zero_runs(chunk, position, runs)
        position += len(chunk)
    if not finite:
        is_mask = module.role == roles.UNKNOWN and "mask" in name.rpartition(".")[2]
        yield Finding("note" if is_mask else "error", "not-finite", "holds NaN or infinity", (name,))
    if has_zero and _loses_weights(module, part):
        yield Finding("error", "zero-scale", "is zero where the weights are not", (name,))
    if runs := [run for run in runs if run[1] - run[0] >= _PAGE]:
        yield _describe_zeros(name, tensor, module, runs)
    if module.role == roles.NORM and part == "weight" and _norms_multiply(checkpoint) and not tensor.rows().any():
        yield Finding("error", "zero-stretch", "is all zeros", (name,))
    if not module.flaw and part in module.scheme.codec.other_parts:
        yield from module.scheme.codec.value_findings(module, part, reordering_declared)


def _norms_multiply(checkpoint: Checkpoint) -> bool:
    return checkpoint.family is not None and not checkpoint.family.offset_norms


def _all_finite(chunk: Array, dtype: str) -> bool:
    if dtype in _ONLY_NAN:
        return not (chunk == _ONLY_NAN[dtype]).any()
    if dtype == "C64":
        dtype = "F32"
    if dtype not in _FIRST_NOT_FINITE:
        return True
    # Two reductions and no temporary: the signed maximum covers positive numbers, the unsigned one negative numbers.
    limit, size = _FIRST_NOT_FINITE[dtype], BITS[dtype] // 8
    return int(chunk.view(f"<i{size}").max()) < limit and int(chunk.view(f"<u{size}").max()) < limit + (
        1 << 8 * size - 1
    )


def _add_zero_runs(chunk: Array, position: int, runs: list[list[int]]) -> None:
    """Any page of zeros covers one of the probed words, so healthy data costs a five-hundredth of a pass."""
    words = chunk[: len(chunk) // 8 * 8].view("<u8")
    if words[:: _PAGE // 16].all() and words[-1:].all():
        return
    edges = np.flatnonzero(np.diff(words == 0, prepend=False, append=False)).reshape(-1, 2) * 8
    kept = (edges[:, 1] - edges[:, 0] >= _PAGE) | (edges[:, 0] == 0) | (edges[:, 1] == 8 * len(words))
    for start, stop in (edges[kept] + position).tolist():
        if runs and runs[-1][1] == start:
            runs[-1][1] = stop
        else:
            runs.append([start, stop])


def _describe_zeros(name: str, tensor: Tensor, module: Module, runs: list[list[int]]) -> Finding:
    """Padding and dead neurons are whole rows. A stretch that was never written starts and ends anywhere."""
    row = max(1, tensor.width * BITS[tensor.dtype] // 8)
    zeros = sum(stop - start for start, stop in runs)
    whole_rows = all(start % row == 0 == stop % row for start, stop in runs)
    few = max(stop - start for start, stop in runs) <= 2 * row and zeros < tensor.nbytes / 10
    table = module.role in (roles.EMBEDDING, roles.HEAD, roles.PLE) or "embed" in name
    padding = table and runs[-1][1] == tensor.nbytes and zeros < tensor.nbytes / 40
    if whole_rows and (few or padding):
        return Finding("note", "zero-rows", "has rows of zeros", (name,))
    trained = module.role in roles.PROJECTIONS | {
        roles.EMBEDDING,
        roles.HEAD,
        roles.ROUTER,
        roles.CONV1D,
        roles.MTP_PROJECTION,
    }
    certain = (trained and zeros >= tensor.nbytes / 4) or (not whole_rows and module.role != roles.UNKNOWN)
    where = f" in {tensor.origin.file.name}" if isinstance(tensor.origin, Stored) else ""
    return Finding(
        "error" if certain else "warning", "zero-stretch", f"has a long stretch of zero bytes{where}", (name,)
    )


def _loses_weights(module: Module, part: str) -> bool:
    """A zero scale over a block of zeros loses nothing."""
    codec = module.scheme.codec
    if module.flaw or (codec.quantized and part not in codec.scale_parts):
        return True
    return codec.has_weights_under_zero_scales(module)
