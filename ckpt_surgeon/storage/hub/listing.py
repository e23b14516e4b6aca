"""Which commit a revision names and which files it has, according to the Hub or to the local cache."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ckpt_surgeon import limits
from ckpt_surgeon.core.names import some
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.hub.http import Client, log
from ckpt_surgeon.storage.read.local import FolderListing, LocalFile

_PAGES = 200  # the most that are read; each has 1,000 entries
_COMMIT = re.compile("[0-9a-f]{40}")
_BLOB = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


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
