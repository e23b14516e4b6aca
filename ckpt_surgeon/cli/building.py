"""The commands that apply passes and build the result."""

import re
import time
from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.cli.console import ignore_signals, note, progress
from ckpt_surgeon.cli.options import (
    PATH,
    SRC,
    Writing,
    calibration_options,
    different_model_option,
    text_option,
    tune_option,
    writing_options,
)
from ckpt_surgeon.storage.paths import real_path

_INTEGERS = ["int2", "int3", "int4", "int5", "int6", "int8"]
_ROUND_WITH_DATA = (
    "Round with data, which is slower, far more exact, and needs the eval extra. With self, the model writes the text. "
    "That is the default below 4 bits and with --tune. The value 'none' rounds without data."
)
_KEEP = click.Choice(["fp8", "keep"])


@click.command("hybrid", short_help="Build INT4 experts + FP8 dense layers + MTP, for stock engines.")
@click.option("--int4", "--gptq-dir", "base", type=SRC, help="The INT4 checkpoint: the base.")
@click.option("--bf16", type=SRC, help="A 16-bit model, in place of --int4. Its experts are quantized here.")
@click.option(
    "--experts", type=click.Choice(_INTEGERS), default="int4", show_default=True, help="Their scheme, with --bf16."
)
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
@calibration_options(_ROUND_WITH_DATA)
@tune_option
@different_model_option
@writing_options("The folder to write. [default: ./<model>-int4fp8, or as --experts says]")
def hybrid_command(base: str | None, bf16: str | None, donor: str | None, tune: bool, **options: Any) -> None:
    """Build a hybrid: the base's INT4 experts, with FP8 attention, shared experts and LM head, and an MTP head.

    Without a donor, the layers that the base holds in 16 bits are quantized here. With --bf16, the experts are
    too: give --calibration self, or a text, which makes them far more exact.

    \b
    Examples:
      ckpt-surgeon hybrid --int4 ./model-int4 --fp8 Qwen/Qwen3.5-35B-A3B-FP8
      ckpt-surgeon hybrid --bf16 ./finetune --calibration chats.jsonl
      ckpt-surgeon hybrid --bf16 ./model --experts int3 --tune
      ckpt-surgeon hybrid --int4 ./model-int4 --fp8 ./model-fp8 --tp 4 --gpu hopper --dry-run
    """
    from ckpt_surgeon.cli.report import build_and_report
    from ckpt_surgeon.passes.hybrid import hybrid
    from ckpt_surgeon.passes.tune import tune as tuned
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    writing = Writing.popped_from(options)
    source = bf16 if base is None else base
    if source is None or (base is not None and bf16 is not None):
        raise click.UsageError("Give either --int4 with a 4-bit release, or --bf16 with a 16-bit model.")
    if base is not None and options["experts"] != "int4":
        raise click.UsageError("--experts goes with --bf16. The experts of --int4 keep their codes.")
    if tune and bf16 is None and donor is None:
        raise click.UsageError("--tune needs the original: give the FP8 or 16-bit release as --fp8.")
    if tune:
        can_calibrate = bf16 is not None or bool(options["lm_head"] == "int4" and options["calibration"])
        options, tuning = _with_tuning(options, can_calibrate)
    checkpoint = writing.with_target(open_checkpoint(source))
    opened_donor = None if donor is None else open_checkpoint(donor)
    result = hybrid(checkpoint, opened_donor, quantize_experts=bf16 is not None, **options)
    if tune:
        original = opened_donor if opened_donor and bf16 is None else checkpoint
        result = tuned(result, original, allow_different_model=options["allow_different_model"], **tuning)
    output = writing.output or default_output(checkpoint.base.source.name, options["experts"])
    build_and_report(result, writing._replace(output=output))


def _with_tuning(options: dict[str, Any], can_calibrate: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """For --tune: the options for rounding, and those for tuning. Both use the text, which by default is self."""
    from ckpt_surgeon.core.text import NO_TEXT, OWN_TEXT

    rounds_without_data = options["calibration"] == (NO_TEXT,)
    tuning = {key: options[key] for key in ("calibration", "calibration_tokens", "device")}
    if rounds_without_data or not options["calibration"]:
        tuning["calibration"] = OWN_TEXT
    if can_calibrate and not rounds_without_data:
        return options | tuning, tuning
    return options | {"calibration": NO_TEXT, "calibration_tokens": None, "device": "auto"}, tuning


def default_output(source_name: str, experts: str = "int4") -> Path:
    name = source_name.rpartition("/")[2].removesuffix(".safetensors")
    model = re.sub(r"([-_.](int4|4bit|w4a16|nvfp4|auto-?round|gptq|awq|bf16))+$", "", name, flags=re.IGNORECASE)
    return Path(f"{model}-{experts}fp8")


@click.command("quantize", short_help="Quantize chosen layers, with or without calibration, or decode them.")
@click.argument("source", type=SRC, metavar="SRC")
@click.option("--select", multiple=True, required=True, metavar="SELECTOR", help="Repeat it, or join with commas.")
@click.option(
    "--scheme",
    type=click.Choice(["fp8-block", "fp8-channel", *_INTEGERS, "nvfp4", "bf16"]),
    required=True,
    help="bf16 decodes.",
)
@click.option("--group-size", type=int, default=128, show_default=True, help="For integers; -1 is one group a row.")
@click.option("--untie", is_flag=True, help="Store a tied LM head on its own, so that it can be quantized.")
@calibration_options(_ROUND_WITH_DATA)
@tune_option
@click.option("--weights-only", is_flag=True, help="Leave the activations of calibrated NVFP4 in 16 bits.")
@writing_options(required=True)
def quantize_command(source: str, tune: bool, **options: Any) -> None:
    """Round linear layers to FP8, integers of 2 to 8 bits or NVFP4, or decode them to BF16. Reports the error per role.

    Integers and NVFP4 can be calibrated on a text. A run that was stopped resumes when it is started again.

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
    from ckpt_surgeon.cli.report import build_and_report
    from ckpt_surgeon.passes.quantize import quantize
    from ckpt_surgeon.passes.tune import tune as tuned
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    writing = Writing.popped_from(options)
    checkpoint = writing.with_target(open_checkpoint(source))
    if tune:
        options, tuning = _with_tuning(options, can_calibrate=options["scheme"] in (*_INTEGERS, "nvfp4"))
    result = quantize(checkpoint, **options)
    build_and_report(tuned(result, checkpoint, **tuning) if tune else result, writing)


@click.command("tune", short_help="Win back part of what quantization lost. Size, format and speed stay.")
@click.argument("source", type=SRC, metavar="SRC")
@click.option("--from", "original", type=SRC, required=True, help="The 16-bit or FP8 model that SRC was made from.")
@calibration_options("What to train on. The default is self, which the model writes.", "262,144 on a GPU, else 32,768")
@different_model_option
@writing_options(required=True)
def tune_command(source: str, original: str, **options: Any) -> None:
    """Train the scales, norms and routers of a quantized checkpoint, so that it predicts more like its original.

    Size and format stay. SRC must fit in memory, and the original need not. If held-out text gains nothing, the output
    has the values of SRC. A run that was stopped resumes when it is started again. This needs the 'eval' extra.

    \b
    Example:
      ckpt-surgeon tune ./model-int4 --from ./model -o ./model-int4-tuned
    """
    from ckpt_surgeon.cli.report import build_and_report
    from ckpt_surgeon.passes.tune import tune
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    writing = Writing.popped_from(options)
    checkpoint = writing.with_target(open_checkpoint(source))
    result = tune(checkpoint, open_checkpoint(original), **options)
    build_and_report(result, writing)


@click.command("add-mtp", short_help="Graft a multi-token-prediction head onto a checkpoint.")
@click.option("--target", type=SRC, required=True, help="The checkpoint that lacks the head.")
@click.option(
    "--source",
    "--fp8-source",
    "--fp8-repo",
    "source",
    type=SRC,
    help="Where the head is. [default: the target's own unindexed head]",
)
@click.option("--replace", is_flag=True, help="Replace a head that the target has. Needs -o.")
@different_model_option
@writing_options("Write a new folder. [default: add to the target]")
def add_mtp_command(
    target: str, source: str | None, replace: bool, allow_different_model: bool, **options: Any
) -> None:
    """Give a checkpoint a complete MTP head that its config declares.

    Without -o, the target folder gets one new shard and new JSON files; no stored tensor is touched.

    \b
    Examples:
      ckpt-surgeon add-mtp --target ./my-finetune --source Qwen/Qwen3.5-35B-A3B-FP8
      ckpt-surgeon add-mtp --target ./model-int4      # registers model_extra_tensors.safetensors
    """
    from ckpt_surgeon import build
    from ckpt_surgeon.cli import report
    from ckpt_surgeon.passes.mtp import changes_nothing, graft_mtp
    from ckpt_surgeon.storage.read.opening import open_checkpoint
    from ckpt_surgeon.storage.write import inplace

    writing = Writing(**options)
    with inplace.guarded(None if writing.output else Path(target), writing.dry_run) as remarks:
        for remark in remarks:
            note(remark)
        checkpoint = writing.with_target(open_checkpoint(target))
        has_donor = source is not None and real_path(source) != real_path(target)
        donor = open_checkpoint(source) if source is not None and has_donor else None
        result = graft_mtp(checkpoint, donor, replace=replace, allow_different_model=allow_different_model)
        if changes_nothing(checkpoint, result):
            for remark in build.checked(checkpoint, in_place=True)[1]:
                if remark.severity == "warning":
                    note(remark)
            report.nothing_to_do(f"{target} has a complete MTP head, and its config declares it.", writing)
        elif writing.output:
            report.build_and_report(result, writing)
        else:
            plan = inplace.plan_addition(*build.checked(result, in_place=True))
            inplace.preflight(plan)
            facts, started = report.show_plan(plan, Path(target), writing, in_place=True), time.monotonic()
            if not writing.dry_run:
                total_bytes = plan.shard_bytes + sum(file.size for file in inplace.files_to_hash(plan))
                with progress("Adding", total_bytes) as advance:
                    inplace.add(plan, writing.jobs, advance, ignore_signals)
            report.conclude(plan, Path(target), writing, facts, [], started)


@click.command("merge-lora", short_help="Merge a PEFT LoRA adapter into its base, keeping the MTP head.")
@click.option("--base", type=SRC, help="The model that the adapter was trained on. [default: the one that it names]")
@click.option("--adapter", type=SRC, required=True, help="The folder or Hub id with adapter_config.json.")
@different_model_option
@writing_options(required=True)
def merge_lora_command(base: str | None, adapter: str, allow_different_model: bool, **options: Any) -> None:
    """Add an adapter to the weights of its base, a few rows at a time. The MTP head and the vision tower stay.

    A tokenizer or chat template that was saved with the adapter replaces the base's. On a quantized base, the modules
    that the adapter touches end in 16 bits.

    \b
    Example:
      ckpt-surgeon merge-lora --adapter ./my-lora -o ./my-finetune
    """
    from ckpt_surgeon.adapters.vetting import open_named_base
    from ckpt_surgeon.cli.report import build_and_report
    from ckpt_surgeon.passes.merge_lora import merge_lora
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    lora = open_checkpoint(adapter)
    model = open_named_base(lora) if base is None else open_checkpoint(base)
    build_and_report(merge_lora(model, lora, allow_different_model=allow_different_model), Writing(**options))


@click.command("trim-drafter", short_help="Trim a drafter's head to the tokens most frequent in a text.")
@click.argument("source", type=SRC, metavar="DRAFTER")
@text_option("--text", "The replies whose tokens are counted.", required=True)
@click.option("--tokens", type=int, default=32_000, show_default=True, metavar="N", help="How many tokens to keep.")
@click.option(
    "--model", type=SRC, help="The drafter's target, for its tokenizer, and its head if the drafter has none."
)
@text_option("--held-out", "What to measure on, in place of a tenth of --text.")
@writing_options(required=True)
def trim_drafter_command(
    source: str, text: tuple[str, ...], tokens: int, model: str | None, held_out: tuple[str, ...] | None, **options: Any
) -> None:
    """Keep the special and the most frequent tokens in the head of an EAGLE3 or DFlash drafter, and write d2t.

    Each draft then reads fewer bytes. The model's replies do not change, but a token that is left out is never
    drafted. Reports the share of held-out text that the head still covers.

    \b
    Example:
      ckpt-surgeon trim-drafter ./drafter --model ./model --text replies.jsonl --tokens 32000 -o ./drafter-32k
    """
    from ckpt_surgeon.cli.report import build_and_report
    from ckpt_surgeon.passes.trim_drafter import trim_drafter
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    target = open_checkpoint(model) if model else None
    trimmed = trim_drafter(open_checkpoint(source), text, tokens=tokens, model=target, held_out=held_out)
    build_and_report(trimmed, Writing(**options), {"vocabulary": trimmed.steps[-1].parameters})


@click.command("run", short_help="Run a recipe: any chain of passes, in one read and one write.")
@click.argument("path", type=PATH, metavar="RECIPE.toml")
@writing_options("The folder to write. [default: the recipe's 'output']")
def run_command(path: Path, **options: Any) -> None:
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
    quantize_ngram_table, take, drop, rename, merge_lora, text_only, set_config, trim_drafter, fit and tune.
    """
    from ckpt_surgeon.cli.report import build_and_report
    from ckpt_surgeon.recipe import read_recipe

    recipe, writing = read_recipe(path), Writing(**options)
    if not (output := writing.output or recipe.output):
        raise click.UsageError(f"{path} has no 'output', and there is no -o OUT.")
    recipe.target = recipe.target.updated(writing.tp, writing.gpu, writing.engine)
    build_and_report(recipe.apply(), writing._replace(output=output))
