from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.cli.options import PATH, Writing, writing_options


@click.command("run", short_help="Run a recipe: any chain of passes, in one read and one write.")
@click.argument("path", type=PATH, metavar="RECIPE.toml")
@writing_options("The folder to write. [default: the recipe's 'output']")
def command(path: Path, **options: Any) -> None:
    """Run the passes of a recipe in order, and save once. Its paths are relative to the recipe.

    \b
    Example:
      output = "hybrid"
      [sources]
      int4 = "./model-int4"
      fp8 = "Qwen/Qwen3.5-35B-A3B-FP8"
      [[pass]]
      name = "take"
      source = "fp8"
      select = ["attention", "shared-experts"]

    Passes: hybrid, int4_experts, fp8_dense, fp8_lm_head, graft_mtp, drop_mtp, rescale_conv1d, quantize,
    quantize_ngram_table, take, drop, rename, merge_lora, text_only, set_config, trim_drafter and fit.
    """
    from ckpt_surgeon.cli.report import deliver
    from ckpt_surgeon.recipe import read_recipe

    recipe, writing = read_recipe(path), Writing(**options)
    if not (output := writing.output or recipe.output):
        raise click.UsageError(f"{path} has no 'output', and there is no -o OUT.")
    recipe.target = recipe.target.updated(writing.tp, writing.gpu, writing.engine)
    deliver(recipe.apply(), writing._replace(output=output))
