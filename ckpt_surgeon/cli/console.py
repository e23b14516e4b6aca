"""The terminal: results, notes, progress and signals. Text from a checkpoint stays text here.

The library names parameters in backticks, as Python and recipes spell them. A command shows its flags instead.
"""

import io
import json
import logging
import math
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

import click

from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.errors import SurgeonError

_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 10, 60
_own_streams: dict[str, TextIO] = {}

_PARAMETER = re.compile(r"`(\w+)(?:=([\w.@-]+))?`")
_flags: dict[str, str] = {}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def prepare_streams() -> None:
    """Replace a standard stream that was closed, and escape characters that the terminal's encoding lacks."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115 (it stays open until the exit)
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def ignore_bar_settings() -> None:
    """tqdm does not validate its TQDM_* variables, and one as plausible as TQDM_ASCII=1 makes it fail."""
    for name in list(os.environ):
        if name.startswith("TQDM_") and name != "TQDM_DISABLE":
            del os.environ[name]


def flush_streams() -> None:
    """Python exits with status 120 if its own last flush fails, as it does when a pipe's reader has gone."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            _discard_from_now_on(stream)


def _discard_from_now_on(stream: TextIO) -> None:
    with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def _stream(name: str) -> TextIO:
    """Our own standard output or error, also while that of the libraries goes nowhere."""
    stream: TextIO = _own_streams.get(name) or getattr(sys, name)
    return stream


def _print_result(text: str) -> None:
    """Print to standard output.

    If the reader has gone, as `head` does, the command goes on and its exit status stays true.
    """
    try:
        click.echo(text, _stream("stdout"))
    except OSError as error:
        _discard_from_now_on(_stream("stdout"))
        if not isinstance(error, ConnectionError):
            raise SurgeonError(f"Standard output cannot be written to: {error.strerror}.") from None


def print_to_stderr(text: str) -> None:
    try:
        click.echo(text, _stream("stderr"))
    except OSError:
        _discard_from_now_on(_stream("stderr"))


def printable(text: str) -> str:
    """Spell out control characters, line breaks included."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(line: str = "") -> None:
    """Print one line of a result to standard output."""
    _print_result(printable(line))


def note(line: object) -> None:
    """Print a note, a warning or an error to standard error."""
    print_to_stderr(printable(with_flags(str(line))))


def is_verbose() -> bool:
    return bool(click.get_current_context().meta.get("verbose"))


def show_remarks(remarks: Iterable[Remark]) -> None:
    for remark in remarks:
        if is_verbose() or not remark.is_detail:
            note(remark)


def say_json(value: dict[str, Any]) -> None:
    _print_result(json.dumps(_finite(value), indent=2))


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with null."""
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
def progress(label: str, total: float, unit: str = "B") -> Iterator[Callable[[float], object]]:
    """A bar with the time left. A log or a pipe gets a line now and then instead. With a unit, it shows the rate."""
    from tqdm import tqdm

    stream = _stream("stderr")
    if not stream.isatty():
        yield _progress_lines(label, total)
        return
    # Without tqdm's own thread, since work is given to processes only while there is no other thread.
    tqdm.monitor_interval = 0
    layout = None if unit else "{l_bar}{bar}| {elapsed}<{remaining}"
    bar = tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        bar_format=layout,
        file=stream,
        leave=False,
        smoothing=0,
    )
    with bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))


def share_done(label: str) -> AbstractContextManager[Callable[[float], object]]:
    """The progress of work that reports shares of the whole."""
    return progress(label, 1.0, unit="")


def _progress_lines(label: str, total: float) -> Callable[[float], None]:
    done, started = 0.0, time.monotonic()
    due = started + _SECONDS_TO_FIRST_LINE

    def advance(amount: float) -> None:
        nonlocal done, due
        done, now = done + amount, time.monotonic()
        if now >= due and 0 < done < total:
            due = now + _SECONDS_BETWEEN_LINES
            left = (now - started) * (total - done) / done
            time_left = f"{left / 60:,.0f} min" if left > 90 else f"{left:.0f} s"
            note(f"{label}: {done / total:.0%} done, about {time_left} left.")

    return advance


@contextmanager
def libraries_hushed() -> Iterator[None]:
    """Send the logs, warnings and progress bars of libraries nowhere. The functions of this file still print."""
    _own_streams.update(stdout=sys.stdout, stderr=sys.stderr)
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
        _own_streams.clear()


def use_flags_of(command: click.Command) -> None:
    """Kept outside click's context, since an error is printed after that has closed."""
    _flags.clear()
    for option in command.params:
        if isinstance(option, click.Option) and option.name:
            _flags[option.name] = option.opts[0]


def with_flags(text: str) -> str:
    """Turns `mtp=none` into --mtp none. A parameter that the running command has no flag for stays as it is."""

    def as_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in _flags:
            return match[0]
        return f"{_flags[name]} {value}" if value else _flags[name]

    return _PARAMETER.sub(as_flag, text)


def stop_on_sigterm() -> None:
    """Treat SIGTERM like Ctrl-C, so that a build cleans up and says how to resume."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def ignore_signals() -> None:
    """Call this once the outcome is decided. A later signal would report failure for an output that is complete."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def handlers_restored() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
