from typing import Any

import click

from ckpt_surgeon.cli.options import SRC, Writing, different_model_option, writing_options


@click.command("merge-lora", short_help="Merge a PEFT LoRA adapter into its base, keeping the MTP head.")
@click.option("--base", type=SRC, help="The model that the adapter was trained on. [default: the one that it names]")
@click.option("--adapter", type=SRC, required=True, help="The folder or Hub id with adapter_config.json.")
@different_model_option
@writing_options(required=True)
def command(base: str | None, adapter: str, allow_different_model: bool, **options: Any) -> None:
    """Add an adapter to the weights of its base, a few rows at a time. The MTP head and the vision tower stay.

    A tokenizer or chat template that was saved with the adapter replaces the base's. On a quantized base, the modules
    that the adapter touches end in 16 bits.

    \b
    Example:
      ckpt-surgeon merge-lora --adapter ./my-lora -o ./my-finetune
    """
    from ckpt_surgeon.adapters.named_base import open_named_base
    from ckpt_surgeon.cli.report import deliver
    from ckpt_surgeon.passes.merge_lora import merge_lora
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    lora = open_checkpoint(adapter)
    model = open_named_base(lora) if base is None else open_checkpoint(base)
    deliver(merge_lora(model, lora, allow_different_model=allow_different_model), Writing(**options))
