from typing import Any

import click

from ckpt_surgeon.cli.options import SRC, Writing, writing_options


@click.command("quantize", short_help="Quantize or decode chosen layers, without calibration data.")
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
@writing_options(required=True)
def command(source: str, select: tuple[str, ...], scheme: Any, group_size: int, untie: bool, **options: Any) -> None:
    """Round linear layers to nearest in FP8, INT4, INT8 or NVFP4, or decode them to BF16. Reports the error per role.

    Roles are those that 'inspect' shows, such as routed-experts, attention, mlp and lm-head. They mean the trunk;
    'mtp' and 'mtp:ROLE' select in the MTP head. A selector can also be a glob on names, a range such as
    'layers.4-7' or 'layers.4-7:attention', or an exclusion such as '!mtp'.

    \b
    Examples:
      ckpt-surgeon quantize ./model --select routed-experts,mtp --scheme int4 -o ./model-int4
      ckpt-surgeon quantize ./model --select '*.self_attn.*' --scheme fp8-block -o ./model-fp8
      ckpt-surgeon quantize ./model --select 'mlp,!layers.0-1' --scheme nvfp4 -o ./model-nvfp4
    """
    from ckpt_surgeon.cli.report import deliver
    from ckpt_surgeon.passes.quantize import quantize
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    writing = Writing(**options)
    checkpoint = writing.aimed(open_checkpoint(source))
    deliver(quantize(checkpoint, select, scheme, group_size=group_size, untie=untie), writing)
