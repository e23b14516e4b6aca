from typing import Any

import click

from ckpt_surgeon.cli.options import SRC, Writing, text_option, writing_options


@click.command("trim-drafter", short_help="Trim a drafter's head to the tokens most frequent in a text.")
@click.argument("source", type=SRC, metavar="DRAFTER")
@text_option("--text", "The replies whose tokens are counted.", required=True)
@click.option("--tokens", type=int, default=32_000, show_default=True, metavar="N", help="How many tokens to keep.")
@click.option(
    "--model", type=SRC, help="The drafter's target, for its tokenizer, and its head if the drafter has none."
)
@text_option("--held-out", "What to measure on, in place of a tenth of --text.")
@writing_options(required=True)
def command(
    source: str, text: tuple[str, ...], tokens: int, model: str | None, held_out: tuple[str, ...] | None, **options: Any
) -> None:
    """Keep the special and the most frequent tokens in the head of an EAGLE3 or DFlash drafter, and write d2t.

    Each draft then reads fewer bytes. The model's replies do not change, but a token that is left out is never
    drafted. Reports the share of held-out text that the head still covers.

    \b
    Example:
      ckpt-surgeon trim-drafter ./drafter --model ./model --text replies.jsonl --tokens 32000 -o ./drafter-32k
    """
    from ckpt_surgeon.cli.report import deliver
    from ckpt_surgeon.passes.trim_drafter import trim_drafter
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    target = open_checkpoint(model) if model else None
    trimmed = trim_drafter(open_checkpoint(source), text, tokens=tokens, model=target, held_out=held_out)
    deliver(trimmed, Writing(**options), {"vocabulary": trimmed.steps[-1].parameters})
