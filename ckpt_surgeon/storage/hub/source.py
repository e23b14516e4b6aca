"""Repositories on the Hub, read by byte range at one commit. The user's cache is read and never written."""

import json
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ckpt_surgeon import limits
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.tensor import File, Stored, Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.hub.fetching import Range, Spool, WindowCache, plan_pieces
from ckpt_surgeon.storage.hub.http import Client, Unreachable, log
from ckpt_surgeon.storage.read.local import FolderListing, LocalFile, confirm_model_files_unchanged

_PAGES = 200  # the most that are read; each has 1,000 entries
_COMMIT = re.compile("[0-9a-f]{40}")
_BLOB = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_REVISION = re.compile(r"(?!.*\.\.)[^\s./][^\s]{0,199}")


class ListedFile(NamedTuple):
    name: str
    size: int
    blob: str  # its name in the cache
    sha256: str | None


class NotCached(SurgeonError):
    """The message is a clause that says what the cache lacks."""


def from_hub(client: Client) -> tuple[str, list[ListedFile]]:
    """The commit and its files.

    The library's `resolve_revision` is not used, since it points the cache's ref at the new commit, away from the
    snapshot that offline engines load. The sizes come from the tree, since mirrors omit them from other replies.
    """
    try:
        commit = json.loads(client.page(f"revision/{quote(client.revision, safe='')}")[0])["sha"]
        if not _COMMIT.fullmatch(commit):
            raise ValueError
        entries = [
            _listed_file(item) for item in _tree(client, commit) if item["type"] == "file" and _usable(item["path"])
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SurgeonError(
            f"{client.hub_id}: the reply did not come from the Hub's API. Check HF_ENDPOINT, and any proxy."
        ) from None
    return commit, sorted(entries, key=lambda entry: entry.name.split("/"))


def _tree(client: Client, commit: str) -> Iterator[dict[str, Any]]:
    query: bytes | None = b"recursive=true"
    for _ in range(_PAGES):
        body, query = client.page(f"tree/{commit}", query)
        yield from json.loads(body)
        if not query:
            return
    raise SurgeonError(f"{client.hub_id}: its list of files is longer than the limit of {_PAGES} pages.")


def _usable(name: str) -> bool:
    """Whether a local folder would list this name too. It becomes a path in the output, and must stay inside it."""
    *folders, base = name.split("/")
    plain_folders = all(folder and not folder.startswith(".") for folder in folders)
    return name.isprintable() and len(folders) <= 1 and plain_folders and base not in ("", ".", "..")


def _listed_file(item: dict[str, Any]) -> ListedFile:
    blob, size = (item.get("lfs") or item).get("oid") or "", item["size"]
    if type(size) is not int or size < 0:
        raise ValueError
    # The Hub blanks out the hashes of a gated model.
    blob = blob if _BLOB.fullmatch(blob) else ""
    return ListedFile(item["path"], size, blob, blob if len(blob) == 64 else None)


def cached_copy(cache: Path, commit: str, entry: ListedFile) -> LocalFile | None:
    """The file in the cache. A blob of another commit counts too, since most commits change only the model card."""
    for path in (cache / "snapshots" / commit / entry.name, cache / "blobs" / entry.blob):
        with suppress(OSError):
            if path.is_file() and (status := path.stat()).st_size == entry.size:
                file = LocalFile(entry.name, path, status)
                file.sha256 = entry.sha256
                return file
    return None


def from_cache(cache: Path, hub_id: str, revision: str) -> tuple[str, dict[str, LocalFile]]:
    """The commit and its cached files. A partial snapshot is refused, or it would look like a damaged model."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    ref = cache / "refs" / revision
    commit = ref.read_text(errors="replace").strip() if ref.is_file() else revision
    if not _COMMIT.fullmatch(commit) or not (snapshot := cache / "snapshots" / commit).is_dir():
        raise NotCached(f"the Hub cache has no revision '{revision}' of it")
    files, absent = FolderListing(snapshot).files, set()
    with suppress(CachedRepoTreeNotFoundError):
        absent = {file.path for file in get_cached_repo_tree(hub_id, revision=commit)} - files.keys()
    if missing := _needed(files, absent) - files.keys():
        raise NotCached(f"the Hub cache lacks {some(sorted(missing))}")
    if others := sorted(name for name in absent if "/" not in name and not name.startswith(".")):
        log.warning("warning: Going on without files of %s that are not cached: %a", hub_id, some(others))
    return commit, files


def _needed(files: dict[str, LocalFile], absent: set[str]) -> set[str]:
    """The names without which the snapshot cannot be opened."""
    native = "params.json" in files and "config.json" not in files
    config, stem = ("params.json", "consolidated") if native else ("config.json", "model")
    if (index := f"{stem}.safetensors.index.json") in files:
        # The scan reports a damaged index.
        with suppress(jsonfile.Unreadable, KeyError, TypeError, AttributeError):
            shards = jsonfile.parse(jsonfile.content(files[index], limits.INDEX_BYTES))["weight_map"].values()
            return {config, *(name for name in set(shards) if _usable(name))}
    elif index in absent:
        return {config, index}
    return {config} if any(name.endswith(".safetensors") for name in files) else {config, "the weights"}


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
            self.commit, entries = from_hub(self.client)
        except Unreachable as error:
            try:
                self.commit, files = from_cache(self.cache_root, self.name, revision)
            except NotCached:
                raise error from None
            self.files.update(files)
            log.warning("note: The Hub cannot be reached. Using the cached commit %.7s of %s.", self.commit, self.name)
        else:
            for entry in entries:
                cached = cached_copy(self.cache_root, self.commit, entry)
                self.files[entry.name] = cached or HubFile(self, entry)

    def _list_cache(self, revision: str) -> None:
        try:
            self.commit, files = from_cache(self.cache_root, self.name, revision)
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
