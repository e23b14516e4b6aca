"""Carrying out a plan: build beside the output, and rename at the end."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from ckpt_surgeon import system
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.inventory import MANIFEST, Inventory
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.errors import SurgeonError, TransientError
from ckpt_surgeon.processes import in_processes
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.manifest import Digest
from ckpt_surgeon.storage.paths import real_path
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.read.verify import changed_files
from ckpt_surgeon.storage.write import destination, stream
from ckpt_surgeon.storage.write.plan import Plan, PlannedShard, require_readable, whole_file
from ckpt_surgeon.storage.write.staging import EXTRA_NAME_BYTES, Staging
from ckpt_surgeon.version import VERSION
from ckpt_surgeon.workers import Advance, in_parallel, thread_count

# Few, since each shard that is fetched uses several connections, and holds its source bytes on the disk.
_SHARDS_FETCHED_AT_ONCE = 2
# On this many cores, threads are as fast as processes, and take less memory.
_CORES_THAT_THREADS_FILL = 2


def preflight(plan: Plan, output: Path, force: bool, link: bool, dry_run: bool) -> list[Remark]:
    """Make every refusal that is possible before the work starts, and warn of edits that `force` would replace.

    A real run first cleans up after a killed one. A dry run only judges the state that this would lead to.
    """
    build = _Build(plan, output, force, link)
    staging = build.staging
    has_leftovers = staging.root.exists()
    with staging.locked_if_present():
        if build.was_committed_earlier():
            return []
        if has_leftovers and not dry_run:
            if staging.committed_fingerprint():
                staging.remove()
            staging.recover()
        build.require_possible()
        return destination.warn_of_edits(staging.earlier_output, output)


def write(
    plan: Plan,
    output: Path,
    force: bool,
    link: bool,
    jobs: int | None,
    progress: Advance | None,
    before_commit: Callable[[], None] | None = None,
) -> list[Remark]:
    """Write the output, after `preflight`. `before_commit` is called when only the final renames are left."""
    build = _Build(plan, output, force, link)
    staging = build.staging
    try:
        with staging.held() as lock_remarks:
            staging.undo_interrupted_replacement()
            build.remarks += lock_remarks
            if build.was_committed_earlier():
                return [Remark.note("An earlier run had finished this output. Its temporary files are now removed.")]
            build.require_possible()
            build.write_files(jobs, progress)
            # Once more, since the user may have changed the earlier output during the build.
            destination.require_replaceable(staging.output, output, force)
            build.remarks += destination.keep_edits(staging.output)
            fingerprint = build.fingerprint()
            if before_commit:
                before_commit()
            staging.commit(fingerprint)
    except OSError as error:
        if not staging.has_committed:
            raise
        text = f"{output} is complete, but cleaning up failed ({error.strerror}). You can delete {staging.root}."
        build.remarks.append(Remark.warning(text))
    return build.remarks


class _Written(NamedTuple):
    """All that writing a shard finds out. It may have happened in another process."""

    digest: Digest
    fingerprint: str
    remarks: list[Remark]


class _Build:
    """One run of a plan. Making one refuses an output that is in an impossible place, and writes nothing."""

    def __init__(self, plan: Plan, output: Path, force: bool, link: bool) -> None:
        destination.protect_inputs(output, plan.sources)
        for path in plan.checkpoint.input_files:
            destination.protect_file(path, output)
        destination.require_creatable(output, EXTRA_NAME_BYTES)
        self.plan, self.force, self.link = plan, force, link
        self.staging = Staging(output)
        destination.protect_inputs(self.staging.root, plan.sources)
        self.remarks: list[Remark] = []
        self._fetch_slots = threading.Semaphore(_SHARDS_FETCHED_AT_ONCE)
        self._fingerprints: dict[str, str] = {}

    def _fingerprint_of(self, shard: PlannedShard) -> str:
        if shard.name not in self._fingerprints:
            self._fingerprints[shard.name] = f"{VERSION}:{self.link and bool(shard.reused)}:{shard.fingerprint()}"
        return self._fingerprints[shard.name]

    def fingerprint(self) -> str:
        """A digest that is equal in two runs only if they write the same output."""
        digest = sha256()
        for shard in self.plan.shards:
            digest.update(self._fingerprint_of(shard).encode())
        for content in self.plan.files.values():
            digest.update(content if isinstance(content, bytes) else content.stamp.encode())
        return digest.hexdigest()

    def was_committed_earlier(self) -> bool:
        """Whether a killed run of the same plan has put this output in place, and it is still as that run left it."""
        committed, output = self.staging.committed_fingerprint(), self.staging.output
        if not committed or committed != self.fingerprint():
            return False
        is_whole = all((output / name).is_file() for name in (MANIFEST, *(shard.name for shard in self.plan.shards)))
        return is_whole and not destination.edited_files(output)

    def require_possible(self) -> None:
        plan, staging = self.plan, self.staging
        destination.require_replaceable(staging.earlier_output, staging.label, self.force)
        require_readable(content for content in plan.files.values() if not isinstance(content, bytes))
        folder, finished = destination.existing_parent(staging.new), staging.finished_names()
        written = [shard for shard in plan.shards if not (self.link and _can_link(shard.reused, folder))]
        fetched = sorted(plan.remote_bytes[shard] for shard in written if shard.name not in finished)
        needed = sum(shard.size for shard in written) + plan.other_bytes + sum(fetched[-_SHARDS_FETCHED_AT_ONCE:])
        needed += plan.scratch_bytes_to_write
        destination.require_space(folder, needed - staging.reusable_bytes())

    def write_files(self, jobs: int | None, progress: Advance | None) -> None:
        """Fill the staging folder with the whole output."""
        plan, staging = self.plan, self.staging
        digests = self._resume(jobs)
        if progress:
            progress(sum(digest.size for digest in digests.values()))
        pending = [shard for shard in plan.shards if shard.name not in digests]
        # The slowest first, so that the workers end together: those that are fetched, then the most work.
        pending.sort(key=lambda shard: (not plan.remote_bytes[shard], -shard.work))
        cores = min(thread_count(jobs), system.usable_cores(), len(pending))
        uses_processes = cores > _CORES_THAT_THREADS_FILL and system.can_fork() and plan.suits_processes()
        spread = in_processes if uses_processes else in_parallel
        try:
            results = spread(self._write_shard, pending, jobs, progress)
            for shard, written in zip(pending, results, strict=True):
                digests[shard.name], self._fingerprints[shard.name] = written.digest, written.fingerprint
            digests |= self._write_other_files()
            plan.confirm_inputs_unchanged()
        except SurgeonError as error:
            if not isinstance(error, TransientError):
                staging.keep_only(set())
            raise
        self.remarks += sorted({remark for written in results for remark in written.remarks})
        stream.write_small(staging.new / MANIFEST, manifest.build(plan.checkpoint, plan.accounts, digests))
        # On a file system without locks, a second run may have deleted files.
        if lost := [name for name, digest in digests.items() if not stream.has_size(staging.new / name, digest.size)]:
            raise SurgeonError(f"Another program changed {some(lost)} in {staging.new}. Run the command again.")

    def _resume(self, jobs: int | None) -> dict[str, Digest]:
        """Keep the shards that an earlier run finished from the same plan, if they still have their hashes."""
        staging, finished = self.staging, self.staging.finished_names()
        receipts = {}
        for shard in self.plan.shards:
            if shard.name in finished and (digest := staging.receipt(shard.name, self._fingerprint_of(shard))):
                receipts[shard.name] = digest
        damaged = changed_files(staging.new, receipts, jobs)
        kept = {name: digest for name, digest in receipts.items() if name not in damaged}
        staging.start(set(kept))
        if kept:
            total = len(self.plan.shards)
            self.remarks.append(Remark.note(f"Resumed: {len(kept)} of {total} shards were finished by an earlier run."))
        if damaged:
            self.remarks.append(Remark.note(f"Written again, since an earlier run's copy is damaged: {some(damaged)}."))
        return kept

    def _write_shard(self, shard: PlannedShard, advance: Advance) -> _Written:
        path, source, remarks = self.staging.new / shard.name, shard.reused, []
        if isinstance(source, LocalFile) and self._link_or_reflink(source, path):
            if digest := _recorded_digest(source, self._owner_of(source)):
                advance(digest.size)
            else:
                digest = stream.hash_file(source, advance)
        else:
            if self.link and isinstance(source, LocalFile):
                reasons = "they are in the Hub cache, on another mount, or on a file system that refuses hard links"
                remarks.append(Remark.note(f"`link` made copies of some shards, since {reasons}."))
            slot = self._fetch_slots if self.plan.remote_bytes[shard] else nullcontext()
            with slot, stream.fetching(self.plan.sources, shard.content, self.staging.root):
                digest = stream.write_stream(path, shard.header, shard.content, advance)
        if source:
            remarks += self._compare_with_recorded_hashes(source, digest)
        stream.confirm_readable(path)
        fingerprint = self._fingerprint_of(shard)
        self.staging.write_receipt(shard.name, fingerprint, digest)
        return _Written(digest, fingerprint, remarks)

    def _link_or_reflink(self, source: LocalFile, path: Path) -> bool:
        """Link the file or share its blocks. False if it has to be copied."""
        if self.link and _can_link(source, path.parent) and system.try_hard_link(real_path(source.path), path):
            return True
        return stream.reflink(source.path, path)

    def _owner_of(self, file: File) -> Inventory:
        return next(each for each in self.plan.sources if each.source.files.get(file.name) is file)

    def _compare_with_recorded_hashes(self, source: File, digest: Digest) -> list[Remark]:
        """A whole input file has just been hashed. Say so if the Hub or its manifest lists another hash."""
        if source.sha256 not in (None, digest.sha256) and not isinstance(source, LocalFile):
            raise TransientError(f"{source.name} arrived with another hash than the Hub lists. Run the command again.")
        listed = manifest.subjects(self._owner_of(source).manifest).get(source.name, digest)
        if {source.sha256, listed.sha256} - {None, digest.sha256}:
            return [Remark.warning(f"The input {source.name} does not have its recorded hash. See 'check --values'.")]
        return []

    def _write_other_files(self) -> dict[str, Digest]:
        digests = {}
        for name, content in self.plan.files.items():
            path = self.staging.new / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                stream.write_small(path, content)
                digests[name] = manifest.digest_of(content)
                continue
            digests[name] = stream.write_stream(path, b"", [whole_file(content)], lambda count: None)
            if isinstance(content, LocalFile):
                content.confirm_unchanged()
        return digests


def _can_link(file: File | None, folder: Path) -> bool:
    """Whether a hard link may stand for a copy. Never in the Hub cache, which an edit of the output would corrupt."""
    return isinstance(file, LocalFile) and not file.blob and system.on_same_mount(file.path, folder)


def _recorded_digest(file: LocalFile, owner: Inventory) -> Digest | None:
    """The digest in the source's manifest, unless the file has been modified since that was written."""
    record, digest = owner.source.files.get(MANIFEST), manifest.subjects(owner.manifest).get(file.name)
    is_untouched = isinstance(record, LocalFile) and file.modified <= record.modified
    return digest if is_untouched and digest and digest.size == file.size else None
