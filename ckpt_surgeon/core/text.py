"""A text to calibrate or score on, and the request to round with one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ckpt_surgeon.errors import SurgeonError

# One or several files, folders or Hub dataset ids.
Texts = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# In place of a text to calibrate on: one that the model writes, or none at all. A file of that name is ./self.
OWN_TEXT, NO_TEXT = "self", "none"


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


class Calibration(NamedTuple):
    text: tuple[Path | str, ...]  # a string is a Hub dataset id, or OWN_TEXT
    tokens: int | None = None  # None leaves the number to the model's shapes
    device: str = "auto"
    written: tuple[tuple[int, ...], ...] = ()  # the model's own windows, if `fit` has had them written already

    @property
    def paths(self) -> list[Path]:
        return [each for each in self.text if isinstance(each, Path)]


def combined(one: Calibration | None, other: Calibration | None) -> Calibration | None:
    """All calibrated modules of a checkpoint are rounded in one run, so they need the same settings."""
    if one and other and one[:3] != other[:3]:
        raise SurgeonError(
            "Calibrated passes that are saved together need the same `calibration`, `calibration_tokens` and `device`."
        )
    return one or other
