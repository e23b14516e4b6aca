from typing import Any

import click

from ckpt_surgeon.cli.options import SRC, Writing, writing_options


@click.command("merge-lora", short_help="Merge a PEFT LoRA adapter into its base, keeping the MTP head.")
@click.option("--base", type=SRC, required=True, help="The model that the adapter was trained on.")
@click.option("--adapter", type=SRC, required=True, help="The folder or Hub id with adapter_config.json.")
@writing_options(required=True)
def command(base: str, adapter: str, **options: Any) -> None:
    """Add an adapter to the weights of its base, a few rows at a time. The MTP head and the vision tower stay.

    A tokenizer or chat template that was saved with the adapter replaces the base's. On a quantized base, the modules
    that the adapter touches end in 16 bits.

    \b
    Example:
      ckpt-surgeon merge-lora --base Qwen/Qwen3.5-27B --adapter ./my-lora -o ./my-finetune
    """
    from ckpt_surgeon.cli.report import deliver
    from ckpt_surgeon.passes.merge_lora import merge_lora
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    deliver(merge_lora(open_checkpoint(base), open_checkpoint(adapter)), Writing(**options))
