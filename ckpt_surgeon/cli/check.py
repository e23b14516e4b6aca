import click

from ckpt_surgeon.cli.console import json_option, progress, say, say_json
from ckpt_surgeon.cli.options import SRC, jobs_option, target_options


@click.command("check", short_help="Diagnose a checkpoint in seconds, before an engine fails on it.")
@click.argument("source", type=SRC, metavar="SRC")
@click.option(
    "--values", is_flag=True, help="Also stream the data: NaN, scales, norms, unwritten stretches, zero points, hashes."
)
@click.option(
    "--against",
    "original",
    type=SRC,
    metavar="ORIGINAL",
    help="Also say what SRC lost or changed, next to the model that it was made from.",
)
@target_options
@jobs_option
@json_option
def command(
    source: str,
    values: bool,
    original: str | None,
    tp: int | None,
    gpu: str | None,
    engine: str | None,
    jobs: int | None,
    as_json: bool,
) -> int:
    """Report every fault that the headers and the small files show, with its symptom and its fix. Exits 1 on an error.

    \b
    Examples:
      ckpt-surgeon check Qwen/Qwen3.5-35B-A3B-FP8 --tp 2
      ckpt-surgeon check ./model --values
      ckpt-surgeon check ./my-finetune --against Qwen/Qwen3.5-27B
    """
    from ckpt_surgeon import commands
    from ckpt_surgeon.cli import findings as rendering
    from ckpt_surgeon.core import fixes
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    checkpoint = commands.open_despite_damage(source).for_target(tp, gpu, engine)
    origin = None if original is None else open_checkpoint(original)
    findings = commands.find_faults(checkpoint, values, origin, jobs, progress)
    if as_json:
        say_json({"findings": fixes.as_json(findings, source, original=original)})
    else:
        rendering.show(findings, source, original=original)
        if origin is None and any(finding.code in ("mtp-absent", "processor-absent") for finding in findings):
            say("A fine-tune may have lost more: add --against ORIGINAL to see what.")
        if tp and all(finding.code not in ("tensor-parallel", "marlin-scales") for finding in findings):
            say(f"The shapes divide for --tp {tp}.")
        say(f"{source}: {rendering.tally(findings)}.")
    return int(any(finding.severity == "error" for finding in findings))
