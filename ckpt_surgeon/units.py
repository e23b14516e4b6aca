"""Counting, quantities as people read them, and words as a shell reads them."""

import re
import shlex


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def size(count: float) -> str:
    """Decimal units, as the Hub shows them."""
    for unit, step in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= step:
            return f"{count / step:.2f} {unit}"
    return f"{count:.0f} B"


def quantity(count: int) -> str:
    for unit, step in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= step:
            return f"{count / step:.1f}{unit}"
    return str(count)


def shell_word(word: str) -> str:
    """Plain ASCII that a shell takes as one word."""
    if word.isascii() and word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape")
    return "$'" + re.sub(rb"[^\w./-]", lambda match: b"\\x%02x" % match[0][0], data).decode() + "'"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
