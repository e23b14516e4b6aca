"""Carrying out a plan: build beside the output, and rename at the end."""

import os
import threading
from contextlib import nullcontext, suppress
from hashlib import sha256
from pathlib import Path

from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.inventory import MANIFEST, Inventory
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.errors import SurgeonError, TransientError
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.manifest import Digest
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write import destination, stream
from ckpt_surgeon.storage.write.plan import Plan
from ckpt_surgeon.storage.write.shards import PlannedShard, whole_file
from ckpt_surgeon.storage.write.staging import Staging
from ckpt_surgeon.version import VERSION
from ckpt_surgeon.workers import Advance, in_parallel

# A shard that is being fetched does so in parallel by itself, and holds its source bytes on the disk.
_REMOTE_JOBS = 2


def preflight(plan: Plan, output: Path, force: bool, link: bool) -> None:
    """Every refusal that needs no write. What a killed run left is judged later, under the lock."""
    staging = Staging(output)
    for path in (output, staging.root):
        destination.protect_inputs(path, plan.sources)
    if not staging.root.exists():
        destination.require_replaceable(output, force)
        _require_space(plan, plan.shards, staging, link)


def write(
    plan: Plan, output: Path, force: bool, link: bool, jobs: int | None, progress: Advance | None
) -> list[Remark]:
    """Returns remarks on how the shards came about."""
    preflight(plan, output, force, link)
    staging = Staging(output)
    with staging.held():
        job = _Job(plan, staging, link)
        if (committed := staging.committed()) and committed == job.fingerprint():
            return [Remark.note("An earlier run had finished this output; its leftovers are now removed.")]
        if committed:
            staging.resume({})
        destination.require_replaceable(output, force)
        finished = staging.resume(
            {s.name: job.fingerprint_of(s) for s in plan.shards if (staging.done / s.name).exists()}
        )
        pending = sorted(
            (shard for shard in plan.shards if shard.name not in finished),
            key=lambda s: (not plan.remote_bytes[s], -s.size),
        )
        _require_space(plan, pending, staging, link)
        if progress:
            progress(sum(digest.size for digest in finished.values()))
        try:
            digests = in_parallel(job.produce, pending, jobs, progress)
            files = finished | {shard.name: digest for shard, digest in zip(pending, digests, strict=True)}
            files |= {name: job.write_other(name, content) for name, content in plan.files.items()}
            for inventory in plan.sources:
                inventory.source.confirm_unchanged()
        except SurgeonError as error:
            if not isinstance(error, TransientError):
                staging.discard_shards()
            raise
        stream.write_small(staging.new / MANIFEST, manifest.build(plan.checkpoint, plan.accounts, files))
        destination.require_replaceable(output, force)
        staging.commit(job.fingerprint())
    resumed = [Remark.note(f"Resumed: {len(finished)} of {len(plan.shards)} shards were finished by an earlier run.")]
    return resumed * bool(finished) + sorted(job.remarks)


def _require_space(plan: Plan, shards: list[PlannedShard], staging: Staging, link: bool) -> None:
    folder = destination.existing_parent(staging.new)
    written = [shard for shard in shards if not (link and _linkable(shard.reused, folder))]
    fetched = sorted(plan.remote_bytes[shard] for shard in written)[-_REMOTE_JOBS:]
    destination.require_space(folder, sum(shard.size for shard in written) + plan.other_bytes + sum(fetched))


def _linkable(file: File | None, folder: Path) -> bool:
    """A link to a cache blob would let an edit of the output corrupt the cache."""
    return isinstance(file, LocalFile) and not file.blob and file.path.stat().st_dev == folder.stat().st_dev


def _known_digest(file: File, sources: tuple[Inventory, ...]) -> Digest | None:
    """From the source's manifest, unless the file has been touched since that was written."""
    for inventory in sources:
        files = inventory.source.files
        if inventory.manifest and files.get(file.name) is file:
            record, digest = files[MANIFEST], manifest.subjects(inventory.manifest).get(file.name)
            fresh = isinstance(file, LocalFile) and isinstance(record, LocalFile) and file.modified <= record.modified
            return digest if fresh and digest and digest.size == file.size else None
    return None


def confirm_readable(path: Path) -> None:
    """The official reader has the last word on every shard."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise SurgeonError(f"The safetensors library rejects {path.name} as written: {error}.") from None


class _Job:
    def __init__(self, plan: Plan, staging: Staging, link: bool) -> None:
        self.plan, self.staging, self.link = plan, staging, link
        self.remarks: set[Remark] = set()
        self._fetching = threading.Semaphore(_REMOTE_JOBS)
        self._few_to_write = sum(not (link and shard.reused) for shard in plan.shards) <= 3
        self._fingerprints: dict[str, str] = {}

    def fingerprint_of(self, shard: PlannedShard) -> str:
        if shard.name not in self._fingerprints:
            self._fingerprints[shard.name] = f"{VERSION}:{self.link and bool(shard.reused)}:{shard.fingerprint()}"
        return self._fingerprints[shard.name]

    def fingerprint(self) -> str:
        others = [file if isinstance(file, bytes) else file.stamp.encode() for file in self.plan.files.values()]
        return sha256(
            b"".join([*(self.fingerprint_of(shard).encode() for shard in self.plan.shards), *others])
        ).hexdigest()

    def produce(self, shard: PlannedShard, advance: Advance) -> Digest:
        path, sources, source = self.staging.new / shard.name, self.plan.sources, shard.reused
        if isinstance(source, LocalFile) and self._share(source, path):
            if digest := _known_digest(source, sources):
                advance(digest.size)
            else:
                digest = stream.hash_file(source, advance)
        else:
            turn = self._fetching if self.plan.remote_bytes[shard] else nullcontext()
            with turn, stream.fetching(sources, shard.content, self.staging.root):
                digest = stream.write_stream(path, shard.header, shard.content, advance, self._few_to_write)
        if source:
            self._compare(source, digest)
        confirm_readable(path)
        self.staging.record(shard.name, self.fingerprint_of(shard), digest)
        return digest

    def _share(self, source: LocalFile, path: Path) -> bool:
        if self.link and _linkable(source, path.parent):
            with suppress(PermissionError):
                os.link(source.path.resolve(), path)
                return True
        if stream.reflink(source.path, path):
            return True
        if self.link:
            self.remarks.add(Remark.note("`link` made copies of shards in the Hub cache or on another file system."))
        return False

    def _compare(self, source: File, digest: Digest) -> None:
        """Having hashed a whole input file, say so if it is not what its store or manifest promised."""
        promised = {source.sha256}
        for inventory in self.plan.sources:
            if inventory.manifest and inventory.source.files.get(source.name) is source:
                promised.add(manifest.subjects(inventory.manifest).get(source.name, digest).sha256)
        if source.sha256 not in (None, digest.sha256) and not isinstance(source, LocalFile):
            raise TransientError(f"{source.name} arrived with another hash than the Hub lists. Run the command again.")
        if promised - {None, digest.sha256}:
            self.remarks.add(
                Remark.warning(f"The input {source.name} does not have its recorded hash. See 'check --values'.")
            )

    def write_other(self, name: str, content: bytes | File) -> Digest:
        path = self.staging.new / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, bytes):
            stream.write_small(path, content)
            return manifest.digest_of(content)
        return stream.write_stream(path, b"", [whole_file(content)], lambda count: None)
