"""Sorting, grouping, matching and abbreviating the names of modules and tensors."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from fnmatch import translate
from typing import TypeVar

_NUMBER = re.compile(r"\.[0-9]+(?=\.|$)")
T = TypeVar("T")
K = TypeVar("K")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The items by their keys. Both the keys and the items keep their order."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def starred(name: str) -> str:
    """The name with a * for each layer's and expert's number."""
    return _NUMBER.sub(".*", name)


def patterns(names: Iterable[str]) -> dict[str, int]:
    """The names as globs with counts. Where a glob would cover only one or two names, those are listed instead."""
    counts: Counter[str] = Counter()
    for glob, group in grouped(names, starred).items():
        counts.update(group if len(group) <= 2 else {glob: len(group)})
    return dict(sorted(counts.items()))


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts layer 2 before layer 10."""
    # Text and numbers alternate in the pieces, and a number with more digits is the larger one.
    pieces = re.split(r"([0-9]+)", name)
    return [(len(piece) if index % 2 else 0, piece) for index, piece in enumerate(pieces)]


def some(names: Sequence[str], shown: int = 3) -> str:
    """The first few names, and how many more there are."""
    rest = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {rest:,} more" if rest > 0 else "")


def glob_matcher(glob: str) -> re.Pattern[str]:
    """Matches a whole name, or the end of a name after any dot."""
    return re.compile(rf"(?:.*\.)?{translate(glob)}")


def ranges(numbers: Iterable[int]) -> list[str]:
    """0, 1, 2 and 5 become "0-2" and "5"."""
    numbers = set(numbers)
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
