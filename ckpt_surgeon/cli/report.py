"""What every writing command does: build, with the plan before and the serve command after."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.analysis.serve_limits import sized_serving
from ckpt_surgeon.build import build
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.cli.console import (
    ignore_signals,
    is_verbose,
    libraries_hushed,
    note,
    progress,
    say,
    say_json,
    share_done,
    show_remarks,
    with_flags,
)
from ckpt_surgeon.cli.options import FILE, PATH, SRC, Writing
from ckpt_surgeon.cli.plan import show_plan
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.engines import serve
from ckpt_surgeon.engines.serve import Serving
from ckpt_surgeon.storage.write import destination
from ckpt_surgeon.storage.write.plan import Plan


def build_and_report(
    checkpoint: Checkpoint,
    writing: Writing,
    extra: dict[str, Any] | None = None,
    warn_of_input_faults: bool = True,
    after_writing: Callable[[Plan], dict[str, Any]] | None = None,
    load: serve.Load | None = None,
) -> None:
    """Build, and show the plan, the progress and the result. `after_writing` gives more facts for the report."""
    output, facts, started = writing.output, dict[str, Any](), time.monotonic()
    assert output
    _protect_arguments(output)

    def show(plan: Plan) -> None:
        nonlocal started
        facts.update(show_plan(plan, output, writing, load=load) | (extra or {}))
        started = time.monotonic()

    with libraries_hushed() if checkpoint.calibration or checkpoint.tuning else nullcontext():
        plan, remarks = build(
            writing.with_target(checkpoint),
            output,
            writing.force,
            writing.link,
            writing.jobs,
            dry_run=writing.dry_run,
            warn_of_input_faults=warn_of_input_faults,
            show_plan=show,
            share_bar=share_done,
            byte_bar=progress,
            before_commit=ignore_signals,
        )
    for job in plan.accounts.keys() & {"calibration", "tuning"}:
        facts[job] = facts[job] | plan.accounts[job]
    if after_writing and not writing.dry_run:
        facts |= after_writing(plan)
    conclude(plan, output, writing, facts, remarks, started, load)


def _protect_arguments(output: Path) -> None:
    """Replacing the output must delete nothing that the command was given, used or not."""
    context = click.get_current_context()
    for parameter in context.command.params:
        if parameter.name and parameter.name != "output" and parameter.type in (SRC, PATH, FILE):
            value = context.params[parameter.name]
            for path in filter(None, value if isinstance(value, tuple) else [value]):
                destination.protect_file(Path(path), output)


def conclude(
    plan: Plan,
    output: Path,
    writing: Writing,
    facts: dict[str, Any],
    remarks: list[Remark],
    started: float,
    load: serve.Load | None = None,
) -> None:
    show_remarks(remarks)
    if writing.dry_run and not writing.as_json:
        note("Dry run: nothing was written.")
        return
    serving = sized_serving(plan.checkpoint, str(output), load=load)
    if writing.as_json:
        status = {"written": not writing.dry_run, "dry_run": writing.dry_run}
        notes = [with_flags(str(remark)) for remark in plan.remarks + remarks]
        say_json(status | facts | {"notes": notes, "serve": serving_as_json(serving)})
    else:
        say()
        say(f"Wrote {output} in {time.monotonic() - started:.1f} s. Serve it with:")
        # The plan has shown the warnings among the cautions.
        warned = " ".join(remark.text for remark in plan.remarks)
        show_serving(serving, [caution for caution in serving.cautions if caution not in warned])


def nothing_to_do(reason: str, writing: Writing, extra: dict[str, Any] | None = None) -> None:
    text = f"Nothing to do: {reason}"
    if writing.output:
        text += f" {writing.output} was not written."
    if writing.as_json:
        say_json({"written": False, "dry_run": writing.dry_run, "notes": [text]} | (extra or {}))
    else:
        say(text)


def show_serving(serving: Serving, cautions: list[str]) -> None:
    say(f"  {serving.command}")
    reason = f", {serving.reason}" if is_verbose() else ""
    say(f"That needs {serving.engine} {serving.min_version} or later{reason}. {serving.summary}")
    for caution in cautions:
        if is_verbose() or caution not in serving.other_gpus:
            say(f"- {with_flags(caution)}")
    if serving.other_gpus and not is_verbose():
        say("Other GPUs or releases may need another command or build, which --verbose explains.")


def serving_as_json(serving: Serving) -> dict[str, Any]:
    lists = {key: [with_flags(text) for text in getattr(serving, key)] for key in ("cautions", "other_gpus")}
    return asdict(serving) | lists
