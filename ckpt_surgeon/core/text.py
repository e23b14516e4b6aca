"""A text to calibrate or score on: plain documents and chats."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    where: str = ""  # the file and the line, for messages
    as_plain_text: str | None = None  # of a prompt and its completion, which need no chat template


Document = str | Chat


class Text(NamedTuple):
    name: str  # for messages
    documents: list[Document]
    read_as: str  # such as "412 chats"
    short_name: str = ""  # without folders
    sha256: str = ""  # of all that was read. For one plain file, of its UTF-8 without a BOM or carriage returns.
    starts: Sequence[str] = ()  # a digest of the start of each file, by which a part or a conversion of it is known
    warnings: Sequence[str] = ()
    is_default: bool = False

    @property
    def has_chats(self) -> bool:
        return any(isinstance(document, Chat) for document in self.documents)

    @property
    def facts(self) -> dict[str, Any]:
        """What a manifest may record of it."""
        return {"text_read_as": self.read_as, "text_sha256": self.sha256, "text_starts": list(self.starts)}
