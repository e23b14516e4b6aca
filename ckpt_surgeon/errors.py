"""The exceptions that callers are meant to catch."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class SurgeonError(Exception):
    """A refusal. The message names the cause and, where there is one, what to do about it."""


class TransientError(SurgeonError):
    """A failure that may not happen again, such as a lost connection. Finished shards are kept for the next run."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the nearest known name. Empty if none is near."""
    nearest = get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def require_choice(value: object, known: Sequence[str]) -> None:
    if value not in known:
        raise SurgeonError(f"'{value}' is not one of {', '.join(known)}.{suggestion(str(value), known)}")
