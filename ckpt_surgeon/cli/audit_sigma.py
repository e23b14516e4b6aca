"""`audit-sigma`, and its report as text."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckpt_surgeon.cli.console import is_verbose, note, say, say_json, table
from ckpt_surgeon.cli.help import command, options_of, other_option
from ckpt_surgeon.cli.options import PATH, SRC, Writing, writing_options
from ckpt_surgeon.units import counted

if TYPE_CHECKING:
    from ckpt_surgeon.analysis.sigma import Audit, Measurement


_BAR_WIDTH = 30
_MOST_ROWS = 16  # Of more tensors, only those that stand out are listed.
_rule_option = options_of("What counts as an outlier")


def _layer_list(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    layers: set[int] = set()
    for piece in text.replace(",", " ").split() or [""]:
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", piece)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise click.BadParameter("expected layer numbers such as 36,37 or 52-54.")
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(layers)


@command("audit-sigma", short_help="Report, or rescale, conv1d weights whose sigma is an outlier.")
@click.argument("source", type=SRC, metavar="SRC")
@_rule_option(
    "--threshold", type=float, default=1.5, show_default=True, help="Flag a sigma above this multiple of the median."
)
@_rule_option("--match", metavar="SELECTOR", help="Audit these modules instead of conv1d, as in quantize --select.")
@_rule_option("--reference", type=SRC, help="Measure against the same layers of this checkpoint, not the median.")
@click.option("--plot", type=PATH, metavar="FILE", help="Draw sigma against depth, as .png or .svg.")
@click.option("--fix", is_flag=True, help="Rescale the flagged tensors. This needs -o.")
@other_option("--layers", callback=_layer_list, metavar="LIST", help="Rescale these layers instead, such as 36,37.")
@other_option("--target-sigma", type=float, help="The sigma to rescale to. [default: the median, or the reference's]")
@writing_options("The folder that --fix writes.")
def audit_sigma_command(
    source: str,
    threshold: float,
    match: str | None,
    reference: str | None,
    plot: Path | None,
    fix: bool,
    layers: list[int] | None,
    target_sigma: float | None,
    **options: Any,
) -> int:
    """Measure each conv1d weight's standard deviation, and flag those far above the lower median of their peers.

    Whether rescaling helps is disputed, so it never runs without --fix. Exits 1 if there are outliers and no --fix.

    \b
    Examples:
      ckpt-surgeon audit-sigma Qwen/Qwen3.5-35B-A3B --plot sigma.png
      ckpt-surgeon audit-sigma ./model --fix --link -o ./model-rescaled
    """
    writing = Writing(**options)
    if fix and not writing.output:
        raise click.UsageError("--fix needs -o OUT, since an input is never changed.")
    if not fix and (writing.output or layers is not None or target_sigma is not None):
        raise click.UsageError("-o, --layers and --target-sigma go with --fix.")
    from ckpt_surgeon.analysis import sigma
    from ckpt_surgeon.cli import plots, report
    from ckpt_surgeon.passes.rescale_conv1d import rescale
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    checkpoint = open_checkpoint(source)
    other = None if reference is None else open_checkpoint(reference)
    if plot:
        plots.check_place(plot, [opened.base for opened in (checkpoint, other) if opened], writing.output)
    audit = sigma.audit(checkpoint, match, threshold, other)
    result = rescale(checkpoint, audit, target_sigma, layers, other) if fix else checkpoint
    factors = result.steps[-1].parameters["factors"] if result.steps else {}
    after = {name: change["sigma_after"] for name, change in factors.items()}
    if not writing.as_json:
        _show(audit, lists_all=is_verbose() or (not fix and len(audit.entries) <= _MOST_ROWS))
    flagged = any(entry.flagged for entry in audit.entries)
    for remark in audit.remarks:
        if remark not in result.remarks:  # The plan shows those.
            note(remark)
    if flagged and not fix:
        note(f"note: {sigma.DISPUTED}")
    if plot:
        plots.check_panels(audit)
    if plot and writing.dry_run:
        note(f"note: A dry run does not write {plot}.")
    elif plot:
        plots.draw_sigma(audit, after, checkpoint.base.source.name, plot)
    notes = [remark.text for remark in audit.remarks]
    facts = {"threshold": threshold, "tensors": _as_json(audit, after), "audit_notes": notes}
    if after:
        report.build_and_report(result, writing, facts)
    elif fix:
        report.nothing_to_do("no sigma is an outlier.", writing, facts)
    elif writing.as_json:
        say_json(facts)
    return int(flagged and not fix)


def _as_json(audit: Audit, after: dict[str, float]) -> list[dict[str, Any]]:
    return [
        {
            "name": entry.name,
            "layer": entry.layer,
            "sigma": entry.sigma,
            "ratio": entry.ratio,
            "flagged": entry.flagged,
            "borderline": entry.borderline,
            "baseline": entry.baseline,
            "sigma_after": after.get(entry.name),
        }
        for entry in audit.entries
    ]


def _verdict(entry: Measurement) -> str:
    if entry.flagged:
        return "outlier"
    return "borderline" if entry.borderline else ""


def _show(audit: Audit, lists_all: bool) -> None:
    for pattern, entries in audit.peer_groups.items():
        against = "that of the reference" if audit.against_reference else f"the median, {entries[0].baseline:.4g}"
        say(f"{pattern}: the ratio is sigma divided by {against}.")
        longest = max(entry.sigma for entry in entries) or 1
        rows = [
            [
                ".".join(piece for piece in entry.module.name.split(".") if piece.isdecimal()) or "-",
                f"{entry.sigma:.4f}" if entry.sigma >= 0.01 else f"{entry.sigma:.3e}",
                f"{entry.ratio:.2f}",
                "#" * round(_BAR_WIDTH * entry.sigma / longest),
                _verdict(entry),
            ]
            for entry in entries
            if lists_all or _verdict(entry)
        ]
        if rows:
            table([["Layer", "Sigma", "Ratio", "", ""], *rows], ">>><<")
        say()
    flagged = sum(entry.flagged for entry in audit.entries)
    say(f"{counted(flagged, 'outlier')} among {len(audit.entries):,}, at a threshold of {audit.threshold:g}.")
