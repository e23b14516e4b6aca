"""Everything that reaches the terminal passes through here, so that text from a checkpoint stays text."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from ckpt_surgeon.cli.flags import with_flags

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")


def printable(text: str) -> str:
    """Spell out control characters, line breaks included."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(line: str = "") -> None:
    """One line of a result."""
    click.echo(printable(line))


def note(line: object) -> None:
    """One line that is no result: a remark, a warning or an error."""
    click.echo(printable(with_flags(str(line))), err=True)


def say_json(value: dict[str, Any]) -> None:
    click.echo(json.dumps(_finite(value), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(rows: Sequence[Sequence[str]], align: str, write: Callable[[str], None] = say) -> None:
    """Print columns; `align` has a '<' or '>' for each."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True))
        write("  ".join(padded).rstrip())


@contextmanager
def progress(label: str, total: int, unit: str = "B") -> Iterator[Callable[[int], object]]:
    """A bar with amount, rate and time left. It stays silent unless standard error is a terminal."""
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B", disable=None, leave=False) as bar:
        yield bar.update
