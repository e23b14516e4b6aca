"""Reading JSON within the limits on size and depth, and writing it."""

import json
from codecs import BOM_UTF8
from collections import Counter
from json.encoder import encode_basestring_ascii
from typing import Any

from ckpt_surgeon import limits
from ckpt_surgeon.core.tensor import File
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import size

NOT_PLAIN = "starts with a byte order mark, or is not UTF-8"
_TOO_DEEP = f"is nested deeper than the limit of {limits.JSON_DEPTH} levels"
quote = encode_basestring_ascii


class Unreadable(SurgeonError):
    """A file's content is not what its name promises. The message is a clause, to follow the file's name."""


class TooLarge(Unreadable):
    """A file is past one of the limits."""


def content(file: File, limit: int = limits.JSON_BYTES) -> bytes:
    if file.size > limit:
        raise TooLarge(f"holds {size(file.size)}, more than the limit of {size(limit)}")
    return file.read(0, file.size).tobytes()


def start_of(file: File, count: int = 4) -> bytes:
    """The first bytes of a file, as far as it has any. Four show a text's encoding."""
    return file.read(0, min(count, file.size)).tobytes()


def parse(data: bytes, strict: bool = False) -> dict[str, Any]:
    """Parse one JSON object. `strict` is for safetensors headers: plain UTF-8, no repeated key, no NaN."""
    if data.count(b"{") + data.count(b"[") > limits.JSON_CONTAINERS or data.count(b",") > limits.JSON_VALUES:
        raise TooLarge(f"is past the limit of {limits.JSON_VALUES:,} values or {limits.JSON_CONTAINERS:,} containers")
    try:
        value = json.loads(data.decode(), parse_constant=int) if strict else json.loads(data)
        # Every key is followed by a colon, so the slow search for a repeated key is needed only if there are more.
        if strict and type(value) is dict and data.count(b":") != _count_outer_keys(value):
            json.loads(data, object_pairs_hook=_refuse_repeated_keys)
    except RecursionError:
        raise TooLarge(_TOO_DEEP) from None
    except ValueError as error:
        raise Unreadable(f"is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise Unreadable("is not a JSON object")
    return value


def parse_settings(data: bytes) -> dict[str, Any]:
    """Parse a file that is later walked or written back, which needs a limit on its depth."""
    value = parse(data)
    level: list[Any] = [value]
    for _ in range(limits.JSON_DEPTH):
        items = (item for held in level for item in (held.values() if isinstance(held, dict) else held))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return value
    raise TooLarge(_TOO_DEEP)


def _count_outer_keys(value: dict[str, Any]) -> int:
    """The number of keys in the first two levels, which is all that a safetensors header has."""
    return len(value) + sum([len(entry) for entry in value.values() if type(entry) is dict])


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise Unreadable(f"names '{key[:200]}' twice")
    return value


def is_plain_utf8(data: bytes) -> bool:
    """Whether the data is UTF-8 without a byte order mark. transformers reads nothing else."""
    return json.detect_encoding(data) == "utf-8"


def as_plain_utf8(data: bytes) -> bytes:
    """Remove a byte order mark, and convert UTF-16 and UTF-32. This serves for any text, not only for JSON."""
    encoding = json.detect_encoding(data)
    if encoding.startswith("utf-8"):
        return data.removeprefix(BOM_UTF8)
    return data.decode(encoding, errors="replace").encode()


def dump(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
