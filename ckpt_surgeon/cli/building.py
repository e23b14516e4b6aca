"""The commands that apply passes and build the result."""

import re
import time
from pathlib import Path
from typing import Any, get_args

import click

from ckpt_surgeon.cli.console import ignore_signals, progress, show_remarks
from ckpt_surgeon.cli.help import command, options_of, other_option
from ckpt_surgeon.cli.options import (
    PATH,
    SRC,
    Writing,
    calibration_option,
    calibration_options,
    different_model_option,
    text_option,
    tune_option,
    writing_options,
)
from ckpt_surgeon.core.scheme import IntegerName
from ckpt_surgeon.storage.paths import real_path

_ROUND_WITH_DATA = (
    "Use a text to round far more exactly. With 'self' the model writes one, which is the default below 4 bits and "
    "with --tune. With 'none' no text is used."
)
_part_option = options_of("What each part of the model becomes")
_INTEGERS = get_args(IntegerName)
_SCHEMES = ["fp8-block", "fp8-channel", *_INTEGERS, "nvfp4"]
_KEEP = click.Choice(["fp8", "keep"])


@command(
    "hybrid", short_help="Combine INT4 experts with FP8 attention and an MTP head.", first=["--calibration", "--gpu"]
)
@click.option("--int4", "--gptq-dir", "base", type=SRC, help="The INT4 release to start from, called the base.")
@click.option("--bf16", type=SRC, help="A 16-bit model to start from, in place of --int4.")
@_part_option(
    "--experts",
    type=click.Choice(_INTEGERS),
    default="int4",
    show_default=True,
    help="What the experts of --bf16 are rounded to.",
)
@click.option(
    "--fp8", "--fp8-repo", "donor", type=SRC, help="The FP8 or 16-bit release of the same model, called the donor."
)
@_part_option(
    "--attention",
    type=_KEEP,
    default="fp8",
    show_default=True,
    help="With 'keep', attention stays as the base has it. INT4 is smaller and less exact than FP8.",
)
@_part_option(
    "--shared-experts",
    type=_KEEP,
    default="fp8",
    show_default=True,
    help="With 'keep', the shared experts stay as the base has them.",
)
@_part_option(
    "--lm-head",
    type=click.Choice(["fp8", "int4", "keep"]),
    default="fp8",
    show_default=True,
    help="With 'int4', drafting is faster and less exact, since each draft reads the LM head.",
)
@_part_option(
    "--mtp",
    type=click.Choice(["auto", "fp8", "none"]),
    default="auto",
    show_default=True,
    help="With 'auto', the MTP head is the base's, or the donor's if the base has none. With 'fp8', it is the donor's, "
    "or else that of --bf16, in FP8. With 'none', it is removed.",
)
@_part_option("--fix-sigma", is_flag=True, help="Also do what 'audit-sigma --fix' does. Its benefit is disputed.")
@other_option(
    "--layout",
    type=click.Choice(["compressed-tensors", "patched-vllm"]),
    default="compressed-tensors",
    show_default=True,
    help="Only the community's patched vLLM image runs 'patched-vllm'.",
)
@calibration_options(_ROUND_WITH_DATA)
@tune_option
@different_model_option
@writing_options("The folder to write. [default: ./MODEL-int4fp8]")
def hybrid_command(base: str | None, bf16: str | None, donor: str | None, tune: bool, **options: Any) -> None:
    """Build a hybrid: the base's INT4 experts, with FP8 attention, shared experts and LM head, and an MTP head.

    Without a donor, the layers that the base holds in 16 bits are quantized here. With --bf16, the experts are
    quantized here too, and --calibration makes them far more exact. Calibration needs the 'eval' extra.

    \b
    Examples:
      ckpt-surgeon hybrid --int4 ./model-int4 --fp8 Qwen/Qwen3.5-35B-A3B-FP8
      ckpt-surgeon hybrid --bf16 ./finetune --calibration chats.jsonl
      ckpt-surgeon hybrid --bf16 ./model --experts int3 --tune
      ckpt-surgeon hybrid --int4 ./model-int4 --fp8 ./model-fp8 --tp 4 --gpu h100 --dry-run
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


@command(
    "quantize",
    short_help="Quantize chosen layers, with or without calibration, or decode them.",
    first=["--calibration"],
)
@click.argument("source", type=SRC, metavar="SRC")
@click.option(
    "--select",
    multiple=True,
    required=True,
    metavar="SELECTOR",
    help="The layers to quantize. Repeat the option, or join selectors with commas.",
)
@click.option(
    "--scheme",
    type=click.Choice([*_SCHEMES, "bf16"]),
    required=True,
    metavar="SCHEME",
    help=f"One of {', '.join(_SCHEMES[:-1])} and {_SCHEMES[-1]}, or bf16 to decode.",
)
@other_option(
    "--group-size",
    type=int,
    default=128,
    show_default=True,
    help="The weights that share a scale, for integers. -1 means a whole row.",
)
@other_option("--untie", is_flag=True, help="Store a tied LM head on its own, so that it can be quantized.")
@calibration_options(_ROUND_WITH_DATA)
@tune_option
@calibration_option("--weights-only", is_flag=True, help="Leave the activations of calibrated NVFP4 in 16 bits.")
@writing_options(required=True)
def quantize_command(source: str, tune: bool, **options: Any) -> None:
    """Round linear layers to FP8, integers of 2 to 8 bits or NVFP4, or decode them to BF16.

    A selector is a role that 'inspect' shows, such as routed-experts, attention, mlp or lm-head. Roles leave out the
    MTP head, which 'mtp' and 'mtp:ROLE' select. A selector can also be a glob on names, a range such as 'layers.4-7'
    or 'layers.4-7:attention', or an exclusion such as '!mtp'.

    Integers and NVFP4 can be calibrated, which needs the 'eval' extra.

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


@command(
    "tune", short_help="Win back part of what quantization lost. Size, format and speed stay.", first=["--calibration"]
)
@click.argument("source", type=SRC, metavar="SRC")
@click.option("--from", "original", type=SRC, required=True, help="The 16-bit or FP8 model that SRC was made from.")
@calibration_options("The text to train on. By default the model writes one.", "32,768 on a CPU, else 262,144 or more")
@different_model_option
@writing_options(required=True)
def tune_command(source: str, original: str, **options: Any) -> None:
    """Train the scales, norms and routers of a quantized checkpoint, so that it predicts more like its original.

    Size and format stay, unless the engine would compute SRC wrongly. SRC must fit in memory, and the original need
    not. If held-out text gains nothing, the output has the values of SRC. A run that was stopped resumes when it is
    started again. This needs the 'eval' extra.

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


@command("add-mtp", short_help="Add a multi-token-prediction (MTP) head to a checkpoint.")
@click.option("--target", type=SRC, required=True, help="The checkpoint that lacks the head.")
@click.option(
    "--source",
    "--fp8-source",
    "--fp8-repo",
    "source",
    type=SRC,
    help="The checkpoint or file that has the head. [default: a head in --target that its index omits]",
)
@click.option("--replace", is_flag=True, help="Replace the head that is there. This needs -o.")
@different_model_option
@writing_options("Write a new folder. [default: add to the folder of --target]")
def add_mtp_command(
    target: str, source: str | None, replace: bool, allow_different_model: bool, **options: Any
) -> None:
    """Give a checkpoint a complete MTP head that its config declares.

    Without -o, the folder of --target gets one new shard and new JSON files. No stored tensor is touched.

    \b
    Examples:
      ckpt-surgeon add-mtp --target ./my-finetune --source Qwen/Qwen3.5-35B-A3B-FP8
      ckpt-surgeon add-mtp --target ./model-int4      # registers model_extra_tensors.safetensors
    """
    from ckpt_surgeon import build
    from ckpt_surgeon.cli import report
    from ckpt_surgeon.cli.plan import show_plan
    from ckpt_surgeon.passes.mtp import changes_nothing, graft_mtp
    from ckpt_surgeon.storage.read.opening import open_checkpoint
    from ckpt_surgeon.storage.write import inplace

    writing = Writing(**options)
    with inplace.guarded(None if writing.output else Path(target), writing.dry_run) as remarks:
        show_remarks(remarks)
        checkpoint = writing.with_target(open_checkpoint(target))
        has_donor = source is not None and real_path(source) != real_path(target)
        donor = open_checkpoint(source) if source is not None and has_donor else None
        result = graft_mtp(checkpoint, donor, replace=replace, allow_different_model=allow_different_model)
        if changes_nothing(checkpoint, result):
            show_remarks(each for each in build.checked(checkpoint, in_place=True)[1] if each.severity == "warning")
            report.nothing_to_do(f"{target} has a complete MTP head, and its config declares it.", writing)
        elif writing.output:
            report.build_and_report(result, writing)
        else:
            plan = inplace.plan_addition(*build.checked(result, in_place=True))
            inplace.preflight(plan)
            facts, started = show_plan(plan, Path(target), writing, in_place=True), time.monotonic()
            if not writing.dry_run:
                total_bytes = plan.shard_bytes + sum(file.size for file in inplace.files_to_hash(plan))
                with progress("Adding", total_bytes) as advance:
                    inplace.add(plan, writing.jobs, advance, ignore_signals)
            report.conclude(plan, Path(target), writing, facts, [], started)


@command("merge-lora", short_help="Merge a PEFT LoRA adapter into its base, keeping the MTP head.")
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


@command("trim-drafter", short_help="Trim a drafter's head to the tokens most frequent in a text.")
@click.argument("source", type=SRC, metavar="DRAFTER")
@text_option("--text", "The replies whose tokens are counted.", required=True)
@click.option("--tokens", type=int, default=32_000, show_default=True, metavar="N", help="How many tokens to keep.")
@click.option(
    "--model", type=SRC, help="The model that it drafts for, which gives the tokenizer and any missing LM head."
)
@text_option("--held-out", "The text to measure on. By default a tenth of --text is set aside.")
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


@command("run", short_help="Run a recipe: any chain of passes, in one read and one write.")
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
