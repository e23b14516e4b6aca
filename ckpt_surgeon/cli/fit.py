"""`fit`, and its report as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckpt_surgeon.cli.console import (
    is_verbose,
    libraries_hushed,
    note,
    say,
    say_json,
    share_done,
    show_remarks,
    table,
    with_flags,
)
from ckpt_surgeon.cli.help import command, options_of, other_option
from ckpt_surgeon.cli.inspect import memory_lines
from ckpt_surgeon.cli.options import (
    PATH,
    SRC,
    Writing,
    calibration_option,
    calibration_options,
    different_model_option,
    memory_options,
    tune_option,
    writing_options,
)
from ckpt_surgeon.core.names import grouped, some
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.paths import real_path
from ckpt_surgeon.units import counted, size

if TYPE_CHECKING:
    from ckpt_surgeon.checkpoint import Checkpoint
    from ckpt_surgeon.fitting.fit import Fitted
    from ckpt_surgeon.storage.write.plan import Plan


_WINDOWS_FOR_A_SCORE = 10
_SMALL_KL = 1e-3
_choice_option = options_of("What may be chosen")


@command(
    "fit",
    short_help="Choose each layer's scheme by measurement, to fit a size, a memory or a speed.",
    first=["--gpu", "--context", "--calibration"],
)
@click.argument("source", type=SRC, metavar="SRC")
@click.option("--size", metavar="BYTES", help="The largest size of the weights, as in 21GB or 20GiB.")
@click.option(
    "--memory",
    metavar="BYTES",
    help="The most that the server may take on all GPUs: the weights, the cache, and --allowance for the engine.",
)
@other_option("--per-token", metavar="BYTES", help="The most weights that one decoding step may read.")
@click.option(
    "--min-speed",
    type=float,
    metavar="TOKENS_PER_SECOND",
    help="The lowest speed of one stream on --gpu. 0 allows any. [default: with --gpu, that of what 'hybrid' builds]",
)
@_choice_option("--text-only", is_flag=True, help="Drop the vision tower, so that the model takes no images.")
@_choice_option(
    "--mtp", type=click.Choice(["auto", "none"]), default="auto", help="With 'none', the MTP head is dropped."
)
@memory_options
@_choice_option(
    "--with",
    "releases",
    type=SRC,
    multiple=True,
    metavar="RELEASE",
    help="A quantized release whose layers may be taken. The option can be repeated.",
)
@_choice_option(
    "--keep", multiple=True, metavar="SELECTOR", help="Layers to leave as they are. The option can be repeated."
)
@calibration_options("The text to measure, round and score on. By default the model writes one.")
@tune_option
@calibration_option(
    "--measurements",
    type=PATH,
    metavar="FILE",
    help="The file that keeps the measurements. [default: in ~/.cache/ckpt-surgeon]",
)
@other_option("--plot", type=PATH, metavar="FILE", help="Draw KL against size in a .png or .svg file.")
@different_model_option
@writing_options("The folder to write. A dry run needs none.")
def fit_command(
    source: str,
    releases: tuple[str, ...],
    keep: tuple[str, ...],
    text_only: bool,
    mtp: str,
    calibration: tuple[str, ...] | None,
    calibration_tokens: int | None,
    device: str,
    tune: bool,
    measurements: Path | None,
    plot: Path | None,
    allow_different_model: bool,
    **options: Any,
) -> None:
    """Build the checkpoint that is closest to SRC within a budget. This needs the 'eval' extra.

    Give at least one budget: --size, --memory, --min-speed or --per-token. Each layer may become integers of 2 to 8
    bits, NVFP4 or FP8. What each choice loses is measured once and kept, so another budget is planned in seconds.

    \b
    Examples:
      ckpt-surgeon fit ./model --size 21GB --dry-run --plot sizes.png
      ckpt-surgeon fit ./model --gpu spark --min-speed 120 --text-only -o ./fast
      ckpt-surgeon fit ./model --with ./model-int4 --with ./model-fp8 --memory 104GB --context 131072 \\
          --gpu spark --calibration chats.jsonl -o ./fitted
    """
    from ckpt_surgeon.cli.report import build_and_report
    from ckpt_surgeon.core.finding import Remark
    from ckpt_surgeon.core.selectors import listed
    from ckpt_surgeon.fitting.baselines import comparisons, curve
    from ckpt_surgeon.fitting.budget import budget_of
    from ckpt_surgeon.fitting.fit import choose
    from ckpt_surgeon.fitting.recipe import applied, dropping_passes
    from ckpt_surgeon.passes.quantize import required_calibration
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    writing = Writing.popped_from(options)
    if not writing.output and not writing.dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.", click.get_current_context())
    checkpoint = writing.with_target(open_checkpoint(source))
    dropping = dropping_passes(checkpoint, text_only, mtp)
    budget = budget_of(applied(dropping, checkpoint), **options)
    donors = [open_checkpoint(release) for release in releases]
    data = required_calibration("fit", calibration, calibration_tokens, device)
    _require_places([checkpoint, *donors], writing, data.paths, measurements, plot)
    for caution in budget.cautions:
        note(Remark.warning(caution))
    with libraries_hushed():
        settings = (data, measurements, allow_different_model, tune, share_done, dropping)
        fitted = choose(checkpoint, donors, listed(keep), budget, *settings)
    report = fitted.report | comparisons(fitted.menu, budget, checkpoint, donors) | {"held_out": None}
    if plot or writing.as_json:  # It takes seconds, and the text does not show it.
        report["curve"] = curve(fitted.menu, budget)

    if not writing.as_json:
        if not writing.output:  # Otherwise the plan shows them.
            _show_schemes(fitted.report["choices"])
            say()
        show_choice(report, with_details=is_verbose() or not writing.output)
        say()
    if plot:
        from ckpt_surgeon.cli.plots import draw_fit

        with libraries_hushed():
            draw_fit(report, plot)
        note(f"Saved the plot in {plot}.")
    if writing.output:
        score = partial(_score, checkpoint, fitted, device, report, writing)
        build_and_report(
            fitted.checkpoint,
            writing,
            {"fit": report},
            after_writing=score,
            load=budget.load,
        )
        return
    show_remarks(fitted.checkpoint.remarks)
    if writing.as_json:
        notes = [with_flags(str(remark)) for remark in fitted.checkpoint.remarks]
        say_json({"written": False, "dry_run": True, "fit": report, "notes": notes})


def _require_places(
    checkpoints: Sequence[Checkpoint],
    writing: Writing,
    texts: Sequence[Path],
    measurements: Path | None,
    plot: Path | None,
) -> None:
    """Refuse, before the long run, a file that could not be written. Saving checks the output once more."""
    from ckpt_surgeon.storage.write import destination

    inputs = [inventory for each in checkpoints for inventory in each.sources]
    output = writing.output
    files = [real_path(path) for path in (measurements, plot) if path]
    if len(set(files)) < len(files) or any(real_path(text) in files for text in texts):
        raise SurgeonError("`calibration`, `measurements` and `plot` must be different files.")
    for path in filter(None, (output, measurements, plot)):
        for text in texts:
            destination.protect_file(text, path)
    if plot:
        from ckpt_surgeon.cli.plots import check_place

        with libraries_hushed():
            check_place(plot, inputs, output)
    if output:
        destination.protect_inputs(output, inputs)
        if measurements and real_path(measurements).is_relative_to(real_path(output)):
            raise SurgeonError(f"{measurements} would lie inside the output, which holds only what its manifest lists.")
        destination.require_creatable(output, extra_name_bytes=0)
        destination.require_replaceable(real_path(output), output, writing.force)


def _score(
    source: Checkpoint, fitted: Fitted, device: str, report: dict[str, Any], writing: Writing, plan: Plan
) -> dict[str, Any]:
    """Score the output on the held-out text. It is complete by now, so a failure here is only a warning."""
    from ckpt_surgeon.core.finding import Remark
    from ckpt_surgeon.fitting.fit import score_held_out

    assert writing.output
    try:
        with libraries_hushed():
            report = report | {"held_out": score_held_out(source, writing.output, fitted.samples, device, share_done)}
    except SurgeonError as error:
        plan.remarks.append(Remark.warning(f"The output was not scored. {error}"))
        note(plan.remarks[-1])
        return {}
    if is_rough := len(fitted.samples.held_out.planned) < _WINDOWS_FOR_A_SCORE:
        text = "The held-out score is rough, since it is from few tokens. 'eval' on a longer text gives a closer one."
        plan.remarks.append(Remark.note(text))
    if not writing.as_json:
        show_score(report, is_rough)
    return {"fit": report}


def show_choice(report: dict[str, Any], with_details: bool) -> None:
    from ckpt_surgeon.analysis.speed import drafts_in_words
    from ckpt_surgeon.cli.plots import release_title

    own: dict[str, Any] = report | {"kl": report["predicted"]["kl"]}
    points = [("This choice", own), ("What 'hybrid' builds", report["hybrid"])]
    if report["at_any_speed"]:
        points.append(("With --min-speed 0", report["at_any_speed"]))
    points += [(f"The {release_title(point)}", point) for point in report["releases"]]
    with_drafts = ", with drafts" if report["budget"]["drafts"] else ""
    rows = [["", "Size", "Predicted KL", "Step", f"Tokens/s on {report['gpu']}{with_drafts}"]]
    for name, point in points:
        speed = [f"{point['step_ms']:.2f} ms", f"{point['tokens_per_second']:,.0f}"]
        rows.append([name, size(point["bytes"]), f"{point['kl']:#.3g}", *speed])
    table(rows, "<>>>>")
    lines = memory_lines(report["memory"]) if report["memory"] else []
    used = {choice["from"] for choice in report["choices"]}
    if unused := [point["name"] for point in report["releases"] if point["name"] not in used]:
        lines.append(["Releases", f"nothing is taken from {', '.join(unused)}"])
    if with_details:
        lines.append(["Speed", f"estimated for one stream, {drafts_in_words(report['budget']['drafts'])}"])
        lines.append(["Text", report["text_read_as"]])
        lines.append(["Measurements", f"{'kept in' if report['measured_now'] else 'from'} {report['measurements']}"])
    if with_details and 0 < own["kl"] < _SMALL_KL:
        lines.append(["Prediction", "leaves out the noise of 16-bit arithmetic, which can be most of a KL this small"])
    table(lines, "<<")


def _show_schemes(choices: list[dict[str, Any]]) -> None:
    """A line for each role and one for the MTP head, with the schemes that hold most of their bytes."""
    with_bytes = (choice for choice in choices if choice["bytes"])  # A tied LM head has none of its own.
    ordered = sorted(with_bytes, key=lambda choice: ("kl" not in choice, choice["role"]))
    by_role = grouped(ordered, lambda choice: choice["role"] if "kl" in choice else "MTP head")
    rows = [["Role", "Size", "KL", "Schemes, by their share of the size"]]
    for role, units in by_role.items():
        held = Counter[str]()
        for unit in units:
            held[f"{unit['scheme']} from {unit['from']}" if unit["from"] else unit["scheme"]] += unit["bytes"]
        stored = held.total()
        schemes = [f"{name} {part / stored:.0%}" if len(held) > 1 else name for name, part in held.most_common()]
        kl = f"{sum(unit['kl'] for unit in units):.2g}" if "kl" in units[0] else ""
        rows.append([role, size(stored), kl, some(schemes, 3)])
    table(rows, "<>><")


def show_score(report: dict[str, Any], is_rough: bool) -> None:
    scored = report["held_out"]
    interval = " ({:#.3g} to {:#.3g})".format(*scored["kl_interval"]) if scored["kl_interval"] else ""
    tokens = ("only " if is_rough else "") + counted(scored["tokens"], "held-out token")
    text = f"On {tokens}, KL is {scored['kl']:#.3g}{interval}"
    before, after = scored["mtp_acceptance_of_source"], scored["mtp_acceptance"]
    if None not in (before, after):
        text += f", and MTP acceptance went from {before:.1%} to {after:.1%}"
    say(f"{text}.")
