"""The report of `eval` as text, within 80 columns."""

import textwrap
from typing import Any

from ckpt_surgeon.cli.console import printable, say, table
from ckpt_surgeon.units import counted, size

WIDTH = 80
_BAR_WIDTH = 40
# Each score's heading and number format.
_SCORES = {
    "perplexity": ("perplexity", ",.2f"),
    "perplexity_change": ("change", "+.2%"),
    "kl": ("KL", "#.3g"),
    "top1": ("top-1", ".1%"),
}
_HEADINGS = [heading for heading, _ in _SCORES.values()]
_LONGEST_NUMBER = 10

Report = dict[str, Any]


def show_summary(report: Report) -> None:
    rows = [["checkpoint", "size", "per token", *_HEADINGS]]
    for result in (report["reference"], *report["candidates"]):
        rows += _score_rows([result["source"], size(result["bytes"]), size(result["bytes_per_token"])], result)
    _table(rows)
    say()
    _paragraph(
        f"{counted(report['tokens'], 'token')} of {report['text']} predicted in {counted(report['windows'], 'window')} "
        f"of up to {report['context']:,}, in {report['dtype']}. KL is in nats; low and high bound 95% intervals."
    )
    for result in report["candidates"][1:]:
        difference, bounds = result["kl_against_first"].values()
        if bounds:
            low, high = bounds
            verdict = "lower than" if high < 0 else "higher than" if low > 0 else "within noise of"
            first = report["candidates"][0]["source"]
            _paragraph(f"{result['source']}: KL {verdict} {first}, {difference:+.3g} [{low:+.3g}, {high:+.3g}]")
    if report["drafts"]:
        _show_drafts(report)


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
        rows = [["position", "tokens", *_HEADINGS]]
        for span in result["by_position"]:
            rows += _score_rows([f"{span['first']:,}-{span['last']:,}", f"{span['tokens']:,}"], span)
        say()
        _paragraph(f"{result['source']}, by position in the window")
        _table(rows)


def show_layers(report: Report) -> None:
    for result in report["candidates"]:
        if not result["by_layer"]:
            continue
        say()
        if result["first_difference"] is None:
            _paragraph(f"{result['source']} has the reference's hidden states after every layer.")
            continue
        first, largest = _stage_name(result["first_difference"]), _stage_name(result["largest_increase"])
        _paragraph(f"{result['source']} first parts from the reference in {first}. Its error grows most in {largest}.")
        worst = max(row["error"] for row in result["by_layer"])
        rows = [["after layer", "error", "increase", ""]]
        for row in result["by_layer"]:
            bar = "#" * round(_BAR_WIDTH * row["error"] / worst)
            rows.append([str(row["layer"]), _number(row["error"], ".2%"), _number(row["increase"], "+.2%"), bar])
        table(rows, "<>><")


def _stage_name(layer: int | str) -> str:
    return f"layer {layer}" if isinstance(layer, int) else f"the {layer}"


def _score_rows(labels: list[str], result: Report) -> list[list[str]]:
    """A row of means, and the bounds of their intervals beneath."""
    rows = [labels + [_number(result[key], style) if key in result else "" for key, (_, style) in _SCORES.items()]]
    intervals = [(result.get(f"{key}_interval"), style) for key, (_, style) in _SCORES.items()]
    if any(bounds for bounds, _ in intervals):
        blanks = [""] * (len(labels) - 1)
        for side, name in enumerate(("  low", "  high")):
            rows.append(
                [name, *blanks, *(_number(bounds[side], style) if bounds else "" for bounds, style in intervals)]
            )
    return rows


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
