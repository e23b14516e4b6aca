"""`eval`: quality of candidates against a reference."""

from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.cli.console import json_option, libraries_hushed, note, say_json, share_done
from ckpt_surgeon.cli.eval_tables import show_layers, show_positions, show_summary
from ckpt_surgeon.cli.flags import with_flags
from ckpt_surgeon.cli.options import FILE, SRC, text_option
from ckpt_surgeon.core.target import MOST_DRAFTS
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime import require_libraries
from ckpt_surgeon.storage.paths import real_path


@click.command("eval", short_help="Measure the quality of checkpoints against a reference.")
@click.argument("reference", type=SRC)
@click.argument("candidates", metavar="CANDIDATE...", nargs=-1, type=SRC)
@text_option("--text", "What to predict, in place of prose, code and chats made from Python's own library.")
@click.option(
    "--context",
    metavar="N",
    type=click.IntRange(2),
    help="Use windows of N tokens, and show the results by position.  [default: 512]",
)
@click.option("--max-tokens", metavar="N", type=click.IntRange(2), help="Use only the first N tokens of the text.")
@click.option(
    "--device", default="auto", show_default=True, help="cpu, cuda or cuda:N; auto uses a GPU if there is one."
)
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="The arithmetic of all models.  [default: the reference's]",
)
@click.option("--weights-only", is_flag=True, help="Leave activations unrounded, even where a config declares it.")
@click.option(
    "--drafts",
    metavar="K",
    type=click.IntRange(1, MOST_DRAFTS),
    help="Also run each MTP head with K drafts a step, and show how many are accepted.",
)
@click.option("--by-layer", is_flag=True, help="Show in which layer each candidate parts from the reference.")
@click.option("--plot", type=FILE, help="Draw that, and KL against size, in a .png or .svg file.")
@click.option("--save-reference", type=FILE, help="Keep the reference's results in a file, to use as REFERENCE later.")
@json_option
def command(
    reference: str,
    candidates: tuple[str, ...],
    drafts: int | None,
    by_layer: bool,
    plot: Path | None,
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
      ckpt-surgeon eval ./grafted --drafts 2
      ckpt-surgeon eval ./bf16 --save-reference bf16.ref
      ckpt-surgeon eval bf16.ref ./hybrid --by-layer --plot layers.png
    """
    save_reference = options["save_reference"]
    if not candidates and not (drafts or save_reference):
        raise click.UsageError("Missing argument 'CANDIDATE...'.", click.get_current_context())
    if not candidates and (by_layer or plot):
        raise click.UsageError("--by-layer and --plot need a CANDIDATE to compare.", click.get_current_context())
    other_files = [real_path(path) for path in (reference, *(options["text"] or ()), save_reference) if path]
    if plot and real_path(plot) in other_files:
        raise SurgeonError(f"{plot} is given for two purposes. Choose another name for `plot`.")
    require_libraries()
    with libraries_hushed():
        from ckpt_surgeon.cli.plots import check_place
        from ckpt_surgeon.runtime.evaluation import Evaluation, Settings

        settings = Settings(drafts=drafts or 0, by_layer=by_layer or bool(plot), **options)
        evaluation = Evaluation(reference, candidates, settings)
    if plot:
        check_place(plot, evaluation.inputs, None)
    with share_done("eval") as advance, libraries_hushed():
        report = evaluation.run(advance)
    report["warnings"] = [with_flags(warning) for warning in report["warnings"]]

    if as_json:
        say_json(report)
    else:
        show_summary(report)
        if settings.context:
            show_positions(report)
        if by_layer:
            show_layers(report)
    for warning in report["warnings"]:
        note(f"warning: {warning}")
    if save_reference:
        note(f"Saved the reference in {save_reference}.")
    if plot:
        from ckpt_surgeon.cli.eval_plot import draw

        with libraries_hushed():
            draw(report, plot)
        note(f"Saved the plot in {plot}.")
