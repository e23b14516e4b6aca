"""`eval`: quality of candidates against a reference."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.cli.console import json_option, note, progress, say, say_json, table
from ckpt_surgeon.units import counted, size

# Each score's heading and number format.
SCORES = {
    "perplexity": ("perplexity", ",.2f"),
    "perplexity_change": ("change", "+.2%"),
    "kl": ("KL", "#.3g"),
    "top1": ("top-1", ".1%"),
}
HEADINGS = [heading for heading, _ in SCORES.values()]


@click.command("eval", short_help="Measure the quality of checkpoints against a reference.")
@click.argument("reference")
@click.argument("candidates", metavar="CANDIDATE...", nargs=-1, required=True)
@click.option("--text", required=True, type=click.Path(dir_okay=False, path_type=Path), help="UTF-8 text to predict.")
@click.option(
    "--context",
    metavar="N",
    type=click.IntRange(2),
    help="Use windows of N tokens, and show the results by position.  [default: 512]",
)
@click.option("--max-tokens", metavar="N", type=click.IntRange(2), help="Use only the first N tokens of the text.")
@click.option("--device", default="auto", show_default=True, help="cpu, cuda or cuda:N; auto uses every GPU.")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="The arithmetic of all models.  [default: the reference's]",
)
@click.option("--weights-only", is_flag=True, help="Leave activations unrounded, even where a config declares FP8.")
@json_option
def command(
    reference: str,
    candidates: tuple[str, ...],
    text: Path,
    context: int | None,
    max_tokens: int | None,
    device: str,
    dtype: str | None,
    weights_only: bool,
    as_json: bool,
) -> None:
    """Measure perplexity, KL from the reference and top-1 agreement, with 95% confidence intervals.

    Each model is a folder or a Hub id, and runs in transformers (the 'eval' extra), one at a time.

    \b
    Examples:
      ckpt-surgeon eval ./bf16 ./int4 ./hybrid --text sample.txt
      ckpt-surgeon eval ./hybrid ./hybrid-rescaled --text book.txt --context 32768
    """
    with _libraries_hushed():
        from ckpt_surgeon.runtime.quality import Settings, evaluate

        settings = Settings(context, max_tokens, device, dtype, weights_only)
        report = evaluate(reference, candidates, text, settings, partial(progress, unit="token"))
    if as_json:
        say_json(report)
    else:
        _show(report)
        if context:
            _show_positions(report)
    for warning in report["warnings"]:
        note(f"warning: {warning}")


@contextmanager
def _libraries_hushed() -> Iterator[None]:
    """Only their progress bars come through, and only to a terminal."""
    terminal = sys.stderr if sys.stderr.isatty() else io.StringIO()
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(terminal), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _rows(labels: list[str], result: dict[str, Any]) -> list[list[str]]:
    """A row of means, and their intervals beneath."""
    means = [format(result[key], style) if key in result else "" for key, (_, style) in SCORES.items()]
    intervals = [_interval(result.get(f"{key}_interval"), style) for key, (_, style) in SCORES.items()]
    return [labels + means] + ([[""] * len(labels) + intervals] if any(intervals) else [])


def _interval(bounds: list[float] | None, style: str) -> str:
    return f"[{bounds[0]:{style}}, {bounds[1]:{style}}]" if bounds else ""


def _show(report: dict[str, Any]) -> None:
    rows = [["checkpoint", "size", "per token", *HEADINGS]]
    for result in (report["reference"], *report["candidates"]):
        rows += _rows([result["source"], size(result["bytes"]), size(result["bytes_per_token"])], result)
    table(rows, "<>>>>>>")
    say()
    say(
        f"{counted(report['tokens'], 'token')} predicted in {counted(report['windows'], 'window')} of up to "
        f"{report['context']:,}, in {report['dtype']}. KL is in nats; brackets hold 95% intervals."
    )
    first, *later = report["candidates"]
    for result in later:
        difference, bounds = result["kl_against_first"].values()
        if bounds:
            verdict = "lower than" if bounds[1] < 0 else "higher than" if bounds[0] > 0 else "within noise of"
            say(f"{result['source']}: KL {verdict} {first['source']}, {difference:+.3g} {_interval(bounds, '+.3g')}")


def _show_positions(report: dict[str, Any]) -> None:
    for result in report["candidates"]:
        rows = [["position", "tokens", *HEADINGS]]
        for span in result["by_position"]:
            rows += _rows([f"{span['first']:,}-{span['last']:,}", f"{span['tokens']:,}"], span)
        say()
        say(f"{result['source']}, by position in the window")
        table(rows, "<>>>>>")
