"""Rounding of counts, reading of sizes, and formatting of sizes, counts and shell words."""

import re
import shlex
from decimal import Decimal

from ckpt_surgeon.errors import SurgeonError

_UNITS = (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3))
FEWEST_MEANT_BYTES = 1000  # A smaller budget has lost its unit.
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{0,18})?(?:e\+?[0-9]{1,2})?) ?(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def size(count: float) -> str:
    """A number of bytes in decimal units, as the Hub shows them: 1.50 GB."""
    for unit, step in _UNITS:
        if count >= step:
            return f"{count / step:.2f} {unit}"
    return f"{count:.0f} B"


def size_at_least(count: int) -> str:
    """Like `size`, but rounded up, so that a user can give it as a budget."""
    step = next((step for _, step in _UNITS if count >= step), 100)
    return size(round_up(count, step // 100))


def parse_size(value: object, name: str) -> int:
    """The bytes in a number, or in a text such as 21GB or 20GiB. `name` is the parameter, for the message."""
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise SurgeonError(f"`{name}` must be a number of bytes, or a size such as 21GB or 20GiB, not {value!r:.40}.")
    number, prefix, is_binary = match.groups()
    if not prefix and Decimal(number) % 1:
        raise SurgeonError(f"`{name}` of {number} would be bytes. Add a unit, as in {number}GB.")
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if is_binary else 1000) ** power)


def quantity(count: int) -> str:
    """A number of parameters, as model names give it: 1.5B."""
    for unit, step in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= step:
            return f"{count / step:.1f}{unit}"
    return str(count)


def shell_word(word: str) -> str:
    """Quote any text as printable ASCII that a shell takes as one word."""
    if word.isascii() and word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape")
    escaped = re.sub(rb"[^\w./-]", lambda match: b"\\x%02x" % ord(match[0]), data).decode()
    return f"$'{escaped}'"


def counted(count: int, noun: str) -> str:
    """The count and the noun in its singular or plural: 1 file, 2 files."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
