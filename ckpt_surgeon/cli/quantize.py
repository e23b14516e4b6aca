from typing import Any

import click

from ckpt_surgeon.cli.options import SRC, Writing, calibration_options, writing_options


@click.command("quantize", short_help="Quantize chosen layers, with or without calibration, or decode them.")
@click.argument("source", type=SRC, metavar="SRC")
@click.option("--select", multiple=True, required=True, metavar="SELECTOR", help="Repeat it, or join with commas.")
@click.option(
    "--scheme",
    type=click.Choice(["fp8-block", "fp8-channel", "int4", "int8", "nvfp4", "bf16"]),
    required=True,
    help="bf16 decodes.",
)
@click.option(
    "--group-size", type=int, default=128, show_default=True, help="For int4 and int8; -1 is one group a row."
)
@click.option("--untie", is_flag=True, help="Store a tied LM head on its own, so that it can be quantized.")
@calibration_options
@click.option("--weights-only", is_flag=True, help="Leave the activations of calibrated NVFP4 in 16 bits.")
@writing_options(required=True)
def command(source: str, **options: Any) -> None:
    """Round linear layers to FP8, INT4, INT8 or NVFP4, or decode them to BF16. Reports the error per role.

    INT4, INT8 and NVFP4 can be calibrated on a text. A run that was stopped resumes when it is started again.

    Roles are those that 'inspect' shows, such as routed-experts, attention, mlp and lm-head. They mean the trunk;
    'mtp' and 'mtp:ROLE' select in the MTP head. A selector can also be a glob on names, a range such as
    'layers.4-7' or 'layers.4-7:attention', or an exclusion such as '!mtp'.

    \b
    Examples:
      ckpt-surgeon quantize ./model --select routed-experts,mtp --scheme int4 -o ./model-int4
      ckpt-surgeon quantize ./model --select attention,mlp --scheme int4 --calibration chats.jsonl -o ./model-int4
      ckpt-surgeon quantize ./model --select '*.self_attn.*' --scheme fp8-block -o ./model-fp8
      ckpt-surgeon quantize ./model --select 'mlp,!layers.0-1' --scheme nvfp4 -o ./model-nvfp4
    """
    from ckpt_surgeon.cli.report import deliver
    from ckpt_surgeon.passes.quantize import quantize
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    writing = Writing.popped_from(options)
    checkpoint = writing.with_target(open_checkpoint(source))
    deliver(quantize(checkpoint, **options), writing)
