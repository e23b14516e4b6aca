import re
from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.cli.options import SRC, Writing, calibration_options, different_model_option, writing_options

_KEEP = click.Choice(["fp8", "keep"])


@click.command("hybrid", short_help="Build INT4 experts + FP8 dense layers + MTP, for stock engines.")
@click.option("--int4", "--gptq-dir", "base", type=SRC, help="The INT4 checkpoint: the base.")
@click.option("--bf16", type=SRC, help="A 16-bit model, in place of --int4. Its experts are quantized here.")
@click.option("--fp8", "--fp8-repo", "donor", type=SRC, help="The FP8 or 16-bit release of the same model: the donor.")
@click.option(
    "--attention",
    type=_KEEP,
    default="fp8",
    show_default=True,
    help="keep leaves it as the base has it. INT4 has fewer bytes, is less precise, and is no faster on an H100.",
)
@click.option(
    "--shared-experts", type=_KEEP, default="fp8", show_default=True, help="keep leaves them as the base has them."
)
@click.option(
    "--lm-head",
    type=click.Choice(["fp8", "int4", "keep"]),
    default="fp8",
    show_default=True,
    help="int4 reads the fewest bytes, and the head is read once more for every draft.",
)
@click.option(
    "--mtp",
    type=click.Choice(["auto", "fp8", "none"]),
    default="auto",
    show_default=True,
    help="auto prefers the base's MTP head, fp8 the donor's, or makes that of --bf16 FP8; none removes it.",
)
@click.option("--fix-sigma", is_flag=True, help="Also rescale conv1d outliers, as 'audit-sigma --fix' does. Disputed.")
@click.option(
    "--layout",
    type=click.Choice(["compressed-tensors", "patched-vllm"]),
    default="compressed-tensors",
    show_default=True,
    help="patched-vllm is for the community's patched image only.",
)
@calibration_options
@different_model_option
@writing_options("The folder to write. [default: ./<model>-int4fp8]")
def command(base: str | None, bf16: str | None, donor: str | None, **options: Any) -> None:
    """Build a hybrid: the base's INT4 experts, with FP8 attention, shared experts and LM head, and an MTP head.

    Without a donor, the layers that the base holds in 16 bits are quantized here. With --bf16, the experts are
    too: give --calibration, which makes them far more exact.

    \b
    Examples:
      ckpt-surgeon hybrid --int4 ./model-int4 --fp8 Qwen/Qwen3.5-35B-A3B-FP8
      ckpt-surgeon hybrid --bf16 ./finetune --calibration chats.jsonl
      ckpt-surgeon hybrid --int4 ./model-int4 --fp8 ./model-fp8 --tp 4 --gpu hopper --dry-run
    """
    from ckpt_surgeon.cli.report import deliver
    from ckpt_surgeon.passes.hybrid import hybrid
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    writing = Writing.popped_from(options)
    source = bf16 if base is None else base
    if source is None or (base is not None and bf16 is not None):
        raise click.UsageError("Give either --int4 with a 4-bit release, or --bf16 with a 16-bit model.")
    checkpoint = writing.with_target(open_checkpoint(source))
    opened_donor = None if donor is None else open_checkpoint(donor)
    result = hybrid(checkpoint, opened_donor, quantize_experts=bf16 is not None, **options)
    deliver(result, writing._replace(output=writing.output or default_output(checkpoint.base.source.name)))


def default_output(source_name: str) -> Path:
    name = source_name.rpartition("/")[2].removesuffix(".safetensors")
    model = re.sub(r"([-_.](int4|4bit|w4a16|nvfp4|auto-?round|gptq|awq|bf16))+$", "", name, flags=re.IGNORECASE)
    return Path(f"{model}-int4fp8")
