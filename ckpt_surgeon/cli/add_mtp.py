import time
from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.cli.console import note, progress
from ckpt_surgeon.cli.options import SRC, Writing, different_model_option, writing_options
from ckpt_surgeon.cli.signals import ignore_signals
from ckpt_surgeon.storage.paths import real_path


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
def command(target: str, source: str | None, replace: bool, allow_different_model: bool, **options: Any) -> None:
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
            report.deliver(result, writing)
        else:
            plan = inplace.plan_addition(*build.checked(result, in_place=True))
            inplace.preflight(plan)
            facts, started = report.show_plan(plan, Path(target), writing, in_place=True), time.monotonic()
            if not writing.dry_run:
                total_bytes = plan.shard_bytes + sum(file.size for file in inplace.files_to_hash(plan))
                with progress("Adding", total_bytes) as advance:
                    inplace.add(plan, writing.jobs, advance, ignore_signals)
            report.conclude(plan, Path(target), writing, facts, [], started)
