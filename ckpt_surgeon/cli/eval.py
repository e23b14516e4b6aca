"""`eval`, and its report as text within 80 columns."""

import math
import textwrap
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.cli.console import (
    is_verbose,
    libraries_hushed,
    note,
    printable,
    say,
    say_json,
    share_done,
    table,
    with_flags,
)
from ckpt_surgeon.cli.help import command, options_of
from ckpt_surgeon.cli.options import FILE, SRC, json_option, text_option, verbose_option
from ckpt_surgeon.core.target import MOST_DRAFTS
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime import require_libraries
from ckpt_surgeon.storage.paths import real_path
from ckpt_surgeon.units import counted, size

WIDTH = 80
_BAR_WIDTH = 40
# Each score's heading and number format.
_SCORES = {
    "perplexity": ("perplexity", ",.2f"),
    "perplexity_change": ("change", "+.2%"),
    "kl": ("KL", "#.3g"),
    "kl_p99": ("KL p99", "#.3g"),
    "top1": ("top-1", ".1%"),
}
_HEADINGS = [heading for heading, _ in _SCORES.values()]
_COMPARING = ("perplexity_change", "kl", "top1")
_LONGEST_NUMBER = 10
_PROMPT_CHARACTERS, _COLUMNS = 200, 3
Report = dict[str, Any]
_scoring_option = options_of("How it is scored")
_more_option = options_of("Further results")


@command("eval", short_help="Measure the quality of checkpoints against a reference.")
@click.argument("reference", type=SRC)
@click.argument("candidates", metavar="CANDIDATE...", nargs=-1, type=SRC)
@text_option("--text", "The text to score on. By default it is prose, code and chats from Python's library.")
@_scoring_option(
    "--score",
    type=click.Choice(["replies", "all"]),
    help="Which tokens of a chat count: the assistant's, or also the prompts and the template.  [default: replies]",
)
@click.option("--max-kl", metavar="X", type=float, help="Exit with status 1 if a candidate's mean KL is above X.")
@_more_option(
    "--samples",
    metavar="N",
    type=int,
    default=0,
    help="Show each model's answers to N prompts. Each must fit in memory.",
)
@_scoring_option(
    "--context",
    metavar="N",
    type=click.IntRange(2),
    help="Use windows of N tokens, and show the results by position.  [default: 512]",
)
@click.option("--max-tokens", metavar="N", type=click.IntRange(2), help="Use only the first N tokens of the text.")
@_scoring_option(
    "--device", default="auto", show_default=True, help="cpu, cuda or cuda:N; auto uses a GPU if there is one."
)
@_scoring_option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="The arithmetic of all models.  [default: the reference's]",
)
@_scoring_option("--weights-only", is_flag=True, help="Leave activations unrounded, even where a config declares it.")
@click.option(
    "--drafts",
    metavar="K",
    type=click.IntRange(1, MOST_DRAFTS),
    help="Also run each MTP head with K drafts a step, and show how many are accepted.",
)
@_more_option("--by-layer", is_flag=True, help="Show how far each candidate is from the reference after each layer.")
@_more_option("--plot", type=FILE, help="Draw the errors by layer, and KL against size, in a .png or .svg file.")
@_more_option("--save-reference", type=FILE, help="Keep the reference's results in a file, to use as REFERENCE later.")
@verbose_option
@json_option
def eval_command(
    reference: str,
    candidates: tuple[str, ...],
    drafts: int | None,
    by_layer: bool,
    plot: Path | None,
    max_kl: float | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure perplexity, KL from the reference and top-1 agreement, with 95% confidence intervals.

    Each model is a folder or a Hub id. It runs one layer at a time, so it need not fit in memory. This needs the
    'eval' extra. REFERENCE may also be a file from --save-reference, which is tied to the text that it was saved for.
    With --drafts or --save-reference, the candidates may be left out.

    \b
    Examples:
      ckpt-surgeon eval ./bf16 ./int4 ./hybrid --text chats.jsonl
      ckpt-surgeon eval ./bf16 ./tuned --max-kl 0.05 --samples 3
      ckpt-surgeon eval ./grafted --drafts 2
      ckpt-surgeon eval ./bf16 --save-reference bf16.ref
      ckpt-surgeon eval bf16.ref ./hybrid --by-layer --plot layers.png
    """
    save_reference = options["save_reference"]
    if not candidates and not (drafts or save_reference):
        raise click.UsageError("Missing argument 'CANDIDATE...'.", click.get_current_context())
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise click.UsageError("--max-kl must be a number of at least 0.", click.get_current_context())
    if not candidates and (by_layer or plot or max_kl is not None):
        raise click.UsageError(
            "--by-layer, --plot and --max-kl need a CANDIDATE to compare.", click.get_current_context()
        )
    other_files = [real_path(path) for path in (reference, *(options["text"] or ()), save_reference) if path]
    if plot and real_path(plot) in other_files:
        raise SurgeonError(f"{plot} is given for two purposes. Choose another name for `plot`.")
    require_libraries()
    with libraries_hushed():
        from ckpt_surgeon.checkpoint import Checkpoint
        from ckpt_surgeon.cli import plots
        from ckpt_surgeon.evaluation.compare import Settings, compare, open_models

        settings = Settings(drafts=drafts or 0, by_layer=by_layer or bool(plot), **options)
        base, others = open_models(reference, candidates)
        if plot:
            checkpoints = [each for each in (base, *others) if isinstance(each, Checkpoint)]
            plots.check_place(plot, [inventory for each in checkpoints for inventory in each.sources], None)
        report = compare(base, others, settings, share_done)
    report["warnings"] = [with_flags(warning) for warning in report["warnings"]]
    failed = [result for result in report["candidates"] if max_kl is not None and result["kl"] > max_kl]
    report |= {"max_kl": max_kl, "above_max_kl": [result["source"] for result in failed]}

    if as_json:
        say_json(report)
    else:
        show_summary(report)
        if settings.context:
            show_positions(report)
        if by_layer:
            show_layers(report)
        show_samples(report)
    for warning in report["warnings"]:
        note(f"warning: {warning}")
    if save_reference:
        note(f"Saved the reference in {save_reference}.")
    if plot:
        with libraries_hushed():
            plots.draw_eval(report, plot)
        note(f"Saved the plot in {plot}.")
    for result in failed:
        note(f"{result['source']} fails: its KL of {result['kl']:#.3g} is above {max_kl:g}.")
    if max_kl is not None and not failed:
        note(f"Every candidate passes: no KL is above {max_kl:g}.")
    if failed:
        click.get_current_context().exit(1)


def show_summary(report: Report) -> None:
    reference, candidates = report["reference"], report["candidates"]
    rows = [["checkpoint", "size", "per token", *_HEADINGS]]
    for result in (reference, *candidates):
        sizes = [size(result["bytes"]), size(result["bytes_per_token"])]
        scores = [_score(result, key) for key in _SCORES] if "kl" in result else _reference_scores(result)
        rows.append([result["source"], *sizes, *scores])
    _table(rows)
    if candidates and report["windows"] > 1:
        rows = [["95% intervals", *(_SCORES[key][0] for key in _COMPARING)]]
        rows += [[result["source"], *(_interval(result, key) for key in _COMPARING)] for result in candidates]
        say()
        _table(rows)
        for result in candidates[1:]:
            _show_against_first(result, candidates[0])
    say()
    _show_method(report)
    if report["drafts"]:
        _show_drafts(report)


def _reference_scores(result: Report) -> list[str]:
    return [_score(result, "perplexity"), "reference", "", "", ""]


def _show_against_first(result: Report, first: Report) -> None:
    difference, (low, high) = result["kl_against_first"].values()
    if low <= 0 <= high:
        verdict = "within noise of"
    elif high < 0:
        verdict = f"{-difference / first['kl']:.0%} lower than"
    else:
        verdict = "higher than"
    _paragraph(f"{result['source']}: KL {verdict} {first['source']}, {difference:+.3g} ({low:+.3g} to {high:+.3g})")


def _show_method(report: Report) -> None:
    reference = report["reference"]
    sentences = [
        f"The text is {report['text']}, read as {report['text_read_as']}.",
        f"{report['tokens']:,} of its {counted(report['text_tokens'], 'token')} were scored,",
        f"in {counted(report['windows'], 'window')} of up to {report['context']:,}, in {report['dtype']}.",
    ]
    if report["score"] == "replies":
        sentences.append("Of chats, only the assistant's replies count.")
    sentences.append("A KL of 0 means the reference's predictions.")
    if is_verbose():
        sentences.append("'per token' is the weights read for one token, and 'change' is that of the perplexity.")
        sentences.append("KL is in nats, and one token in a hundred has a KL above 'KL p99'.")
    if reference["saved_from"]:
        sentences.insert(0, f"{reference['source']} was saved from {reference['saved_from']}.")
    _paragraph(" ".join(sentences))


def _show_drafts(report: Report) -> None:
    rows = [["checkpoint", "accepted", "95% interval", "tokens a step"]]
    for result in (report["reference"], *report["candidates"]):
        if result["mtp_acceptance"] is None:
            rows.append([result["source"], "-", "", ""])
            continue
        interval = " to ".join(f"{bound:.1%}" for bound in result["mtp_acceptance_interval"] or ())
        rate, tokens = result["mtp_acceptance"], result["mtp_tokens_per_step"]
        rows.append([result["source"], f"{rate:.1%}", interval, f"{tokens:.2f}"])
        if report["drafts"] > 1:
            by_position = enumerate(result["mtp_acceptance_by_position"], 1)
            rows += [[f"  draft {position}", f"{share:.1%}", "", ""] for position, share in by_position]
    say()
    say(f"MTP, with {counted(report['drafts'], 'draft')} a step")
    _table(rows)


def show_positions(report: Report) -> None:
    for result in report["candidates"]:
        rows = [["position", "tokens", *(_SCORES[key][0] for key in _COMPARING), "KL, 95% interval"]]
        for span in result["by_position"]:
            labels = [f"{span['first']:,}-{span['last']:,}", f"{span['tokens']:,}"]
            rows.append([*labels, *(_score(span, key) for key in _COMPARING), _interval(span, "kl")])
        say()
        _paragraph(f"{result['source']}, by position in the window")
        _table(rows)


def show_layers(report: Report) -> None:
    """The bars of all candidates have one scale."""
    worst = max((row["error"] for result in report["candidates"] for row in result["by_layer"] or ()), default=0)
    for result in report["candidates"]:
        if not result["by_layer"]:
            continue
        say()
        if result["first_difference"] is None:
            _paragraph(f"{result['source']} has the reference's hidden states after every layer.")
            continue
        first, largest = _stage_name(result["first_difference"]), _stage_name(result["largest_increase"])
        _paragraph(
            f"{result['source']} first differs from the reference in {first}. Its error grows most in {largest}."
        )
        rows = [["after layer", "increase", "error", ""]]
        for row in result["by_layer"]:
            bar = "#" * round(_BAR_WIDTH * row["error"] / worst)
            rows.append([str(row["layer"]), _number(row["increase"], "+.2%"), _number(row["error"], ".2%"), bar])
        table(rows, "<>><")


def show_samples(report: Report) -> None:
    """The answers side by side, in rows of up to three."""
    for number, sample in enumerate(report["samples"], 1):
        say()
        _paragraph(f"Prompt {number}: ...{' '.join(sample['prompt'].split())[-_PROMPT_CHARACTERS:]}")
        for start in range(0, len(sample["answers"]), _COLUMNS):
            answers = sample["answers"][start : start + _COLUMNS]
            width = WIDTH // len(answers) - 2
            columns = [
                [*_wrapped(each["source"], width), "-" * width, *_wrapped(each["text"], width)] for each in answers
            ]
            table([list(row) for row in zip_longest(*columns, fillvalue="")], "<" * len(columns))


def _wrapped(text: str, width: int) -> list[str]:
    return [part for line in text.strip().splitlines() for part in textwrap.wrap(printable(line.expandtabs(4)), width)]


def _stage_name(layer: int | str) -> str:
    return f"layer {layer}" if isinstance(layer, int) else f"the {layer}"


def _score(result: Report, key: str) -> str:
    return _number(result[key], _SCORES[key][1])


def _interval(result: Report, key: str) -> str:
    return " to ".join(_number(bound, _SCORES[key][1]) for bound in result[f"{key}_interval"] or ())


def _number(value: float, style: str) -> str:
    text = format(value, style)
    if len(text) <= _LONGEST_NUMBER:
        return text
    return f"{100 * value:+.1e}%" if style.endswith("%") else f"{value:.2e}"


def _table(rows: list[list[str]]) -> None:
    """A name that is too long for the first column stands above its row."""
    number_widths = [max(map(len, column)) + 2 for column in zip(*(row[1:] for row in rows), strict=True)]
    room = WIDTH - sum(number_widths)
    fitted = [[name if len(printable(name)) <= room else "", *numbers] for name, *numbers in rows]
    lines: list[str] = []
    table(fitted, "<" + ">" * len(number_widths), lines.append)
    for (name, *_), (shown, *_), line in zip(rows, fitted, lines, strict=True):
        if name != shown:
            _paragraph(name)
        say(line)


def _paragraph(text: str) -> None:
    for line in textwrap.wrap(printable(text), WIDTH, break_on_hyphens=False):
        say(line)
