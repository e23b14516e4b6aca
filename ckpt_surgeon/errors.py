"""The exceptions that callers are meant to catch."""

from collections.abc import Iterable
from difflib import get_close_matches


class SurgeonError(Exception):
    """A refusal. The message names the cause and, where there is one, the way out."""


class TransientError(SurgeonError):
    """A failure that another try may get past, such as a lost connection. Finished shards are kept for that try."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    nearest = get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
