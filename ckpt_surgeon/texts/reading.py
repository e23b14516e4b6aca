"""As much of a text as a run needs, in bounded memory."""

import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import accumulate
from pathlib import Path

from ckpt_surgeon import limits
from ckpt_surgeon.core.text import Chat, Document, Text, Texts
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.texts.files import PIECE_CHARACTERS, Location, Piece, contents_of, files_of, locations_of
from ckpt_surgeon.texts.records import documents_of, quoted
from ckpt_surgeon.units import counted

_CHARACTERS_PER_TOKEN = 32  # far more than any tokenizer needs
_FEWEST_CHARACTERS = 64 * PIECE_CHARACTERS  # A shorter text is always read whole.
# A file is known by so many bytes from its start, which are too many to guess from their digest.
_START_BYTES = 4096
_MOST_STARTS = 64


def characters_for(tokens: int) -> int:
    return max(tokens * _CHARACTERS_PER_TOKEN, _FEWEST_CHARACTERS)


def read_text(texts: Texts, characters: int | None = None) -> Text:
    """The documents of each file, folder or dataset, up to about so many characters of each."""
    scan = _Scan(locations_of(texts), characters or limits.TEXT_CHARACTERS)
    return scan.text(_rejoined(scan.pieces()))


def read_spread(texts: Texts, characters: int) -> Text:
    """About so many characters from all over the text, since files are often sorted by topic."""
    locations = locations_of(texts)
    scan = _Scan(locations, limits.TEXT_CHARACTERS)
    # A pipe can be read only once, and a dataset should be downloaded only once.
    is_stored = all(isinstance(each, Path) and (each.is_file() or each.is_dir()) for each in locations)
    lengths, total, kept = array("q"), 0, []
    for piece in scan.pieces():
        lengths.append(_length(piece))
        total += lengths[-1]
        if total <= characters or not is_stored:
            kept.append(piece)
    if total <= characters:
        return scan.text(_rejoined(kept))
    chosen = set(spread(lengths, characters))
    pieces = _Scan(locations, limits.TEXT_CHARACTERS).pieces() if is_stored else kept
    return scan.text([piece for index, piece in enumerate(pieces) if index in chosen])


def spread(lengths: Sequence[int], wanted: int) -> list[int]:
    """Evenly spread items whose lengths add up to `wanted`, or exceed it by part of the last one."""
    total, taken, chosen = sum(lengths), 0, []
    for index, seen in enumerate(accumulate(lengths)):
        # An item is taken whenever the items taken so far fall behind their share of those seen.
        if taken * total < wanted * seen:
            chosen.append(index)
            taken += lengths[index]
    return chosen


def file_sha256(location: Location) -> str | None:
    """The digest that a manifest without `text_starts` has of its calibration text. None if it is no text file."""
    if isinstance(location, Path) and location.is_file():
        digest = sha256()
        with suppress(UnicodeDecodeError), location.open(encoding="utf-8-sig") as file:
            while piece := file.read(PIECE_CHARACTERS):
                digest.update(piece.encode())
            return digest.hexdigest()
    return None


class _Scan:
    """One pass over a text, and what it learns."""

    def __init__(self, locations: Sequence[Location], characters: int) -> None:
        self._locations, self._characters = locations, characters
        self._warnings: list[str] = []
        self._files = [files_of(location, self._warnings) for location in locations]
        self._counts, self._digest, self._is_cut = Counter[str](), sha256(), False
        self._starts: list[str] = []

    def pieces(self) -> Iterator[Document]:
        """Chats, and plain documents in pieces. Each but the first of a document is a `Piece`."""
        for location, files in zip(self._locations, self._files, strict=True):
            most = self._characters if isinstance(location, Path) else min(self._characters, limits.HUB_TEXT_CHARACTERS)
            unread: set[str] = set()
            taken, earlier = 0, self._counts.total()
            for piece in (piece for file in files for piece in self._pieces_of(file, unread)):
                yield piece
                if (taken := taken + _length(piece)) > most:
                    self._is_cut = True
                    break
            if self._counts.total() == earlier:
                raise SurgeonError(f"{location} holds no text.")
            if unread:
                self._warnings.append(f"{location} has text in fields that are not read: {quoted(sorted(unread))}.")

    def _pieces_of(self, file: Location, unread: set[str]) -> Iterator[Document]:
        start, size, slot = sha256(), 0, len(self._starts)
        for index, (place, content) in enumerate(contents_of(file)):
            where = f"{file}: {place}"
            if isinstance(content, Piece):
                documents: Iterable[Document] = [content if index else str(content)]
            else:
                documents = (piece for each in documents_of(content, where, unread) for piece in _cut(each))
            for piece in documents:
                data = _bytes(piece, where)
                if not isinstance(piece, Piece):
                    self._digest.update(b"\0" if self._counts else b"")
                    self._counts["chat" if isinstance(piece, Chat) else "plain document"] += 1
                self._digest.update(data)
                if size < _START_BYTES:
                    # A chat counts whole, since different ones may begin with the same long system prompt.
                    start.update(data if isinstance(piece, Chat) else data[: _START_BYTES - size])
                    size += len(data)
                    self._starts[slot:] = [start.hexdigest()[:16]]
                yield piece

    def text(self, documents: list[Document]) -> Text:
        read_as = " and ".join(counted(count, kind) for kind, count in sorted(self._counts.items(), reverse=True))
        return Text(
            name=" and ".join(map(str, self._locations)),
            documents=documents,
            read_as=f"{read_as} (only the start was read)" if self._is_cut else read_as,
            short_name=" and ".join(each.name if isinstance(each, Path) else each for each in self._locations),
            sha256=self._digest.hexdigest(),
            starts=self._starts[:_MOST_STARTS],
            warnings=self._warnings,
        )


def _cut(document: Document) -> Iterator[Document]:
    if isinstance(document, Chat):
        yield document
        return
    for start in range(0, len(document), PIECE_CHARACTERS):
        piece = document[start : start + PIECE_CHARACTERS]
        yield Piece(piece) if start else piece


def _rejoined(pieces: Iterable[Document]) -> list[Document]:
    groups: list[list[Document]] = []
    for piece in pieces:
        if not isinstance(piece, Piece):
            groups.append([])
        groups[-1].append(piece)
    return [group[0] if isinstance(group[0], Chat) else "".join(map(str, group)) for group in groups]


def _bytes(document: Document, where: str) -> bytes:
    if isinstance(document, Chat):
        document = json.dumps([document.messages, document.tools], ensure_ascii=False, sort_keys=True, default=str)
    try:
        return document.encode()
    except UnicodeEncodeError:
        raise SurgeonError(f"{where} holds half of a surrogate pair, which is no character.") from None


def _length(document: Document) -> int:
    if isinstance(document, str):
        return len(document)
    return sum(len(str(message["content"])) for message in document.messages)
