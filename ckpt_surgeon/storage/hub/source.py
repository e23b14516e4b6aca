"""Repositories on the Hub, read by byte range at one commit. The user's cache is read and never written."""

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.tensor import File, Stored, Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.hub import listing
from ckpt_surgeon.storage.hub.http import Client, Unreachable, log
from ckpt_surgeon.storage.hub.listing import ListedFile, NotCached
from ckpt_surgeon.storage.hub.spool import Range, Spool, plan_pieces
from ckpt_surgeon.storage.hub.windows import WindowCache
from ckpt_surgeon.storage.read.local import LocalFile, confirm_model_files_unchanged

_REVISION = re.compile(r"(?!.*\.\.)[^\s./][^\s]{0,199}")


class HubFile:
    def __init__(self, source: "HubSource", entry: ListedFile) -> None:
        self.source, self.name, self.size, self.sha256 = source, entry.name, entry.size, entry.sha256
        self.stamp = f"{source.commit}:{entry.name}"
        self._url = hf_hub_url(source.name, entry.name, revision=source.commit)

    def read(self, offset: int, count: int) -> Array:
        spool = self.source.spools.get(threading.get_ident())
        data = spool.read(self, offset, count) if spool else None
        return self.source.windows.read(self, offset, count) if data is None else data

    def fill(self, buffer: Array, offset: int, stopped: threading.Event) -> None:
        self.source.client.fill(buffer, self.name, self._url, self.size, offset, stopped)


class HubSource:
    def __init__(self, label: str) -> None:
        self.label = label
        self.name, revision = _parse(label)
        self.path: Path | None = None
        self.hub_id: str | None = self.name
        self.commit: str | None = None
        self.files: dict[str, File] = {}
        self.cache_root = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        self.homes = [self.cache_root]
        self.client, self.windows = Client(self.name, revision), WindowCache()
        self.spools: dict[int, Spool] = {}  # by the id of the thread that reads from it
        if constants.is_offline_mode():
            self._list_cache(revision)
        else:
            self._list_hub(revision)
        for file in self.files.values():
            if isinstance(file, LocalFile):
                # Some caches hold plain files in place of links to blobs. An output must not link to those either.
                file.blob = file.blob or "unnamed"

    def _list_hub(self, revision: str) -> None:
        try:
            self.commit, entries = listing.from_hub(self.client)
        except Unreachable as error:
            try:
                self.commit, files = listing.from_cache(self.cache_root, self.name, revision)
            except NotCached:
                raise error from None
            self.files.update(files)
            log.warning("note: The Hub cannot be reached. Using the cached commit %.7s of %s.", self.commit, self.name)
        else:
            for entry in entries:
                cached = listing.cached_copy(self.cache_root, self.commit, entry)
                self.files[entry.name] = cached or HubFile(self, entry)

    def _list_cache(self, revision: str) -> None:
        try:
            self.commit, files = listing.from_cache(self.cache_root, self.name, revision)
        except NotCached as reason:
            raise SurgeonError(f"{self.name}: offline mode is on (HF_HUB_OFFLINE), and {reason}.") from None
        self.files.update(files)

    @contextmanager
    def fetching(self, tensors: Iterable[Tensor], scratch: Path) -> Iterator[None]:
        if not (pieces := plan_pieces(self._own_ranges(tensors))):
            yield
            return
        spool = self.spools[threading.get_ident()] = Spool(pieces, scratch)
        try:
            yield
        except BaseException as error:
            # The build has failed, so its other shards must not go on waiting for the network.
            for other in list(self.spools.values()):
                if other.folder == scratch:
                    other.stop(error)
            raise
        finally:
            del self.spools[threading.get_ident()]
            spool.close()

    def _own_ranges(self, tensors: Iterable[Tensor]) -> Iterator[Range]:
        for tensor in tensors:
            origin = tensor.origin
            if isinstance(origin, Stored) and isinstance(origin.file, HubFile) and origin.file.source is self:
                yield origin.file, origin.offset, origin.offset + tensor.nbytes

    def confirm_unchanged(self) -> None:
        """A commit never changes, but the cache may."""
        confirm_model_files_unchanged(self.files)


def _parse(label: str) -> tuple[str, str]:
    hub_id, _, revision = label.partition("@")
    try:
        validate_repo_id(hub_id)
    except HFValidationError:
        raise SurgeonError(f"{label} is neither a folder nor a valid Hub id.") from None
    if revision and not (_REVISION.fullmatch(revision) and revision.isprintable()):
        raise SurgeonError(f"{label}: '{revision}' cannot be a branch, tag or commit.")
    return hub_id, revision or "main"
