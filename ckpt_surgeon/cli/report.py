"""What every writing command prints: the plan before, and the serve command after."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.analysis.memory import draft_count
from ckpt_surgeon.analysis.serve_limits import sized_serving
from ckpt_surgeon.analysis.speed import MEASURED_ON, bytes_per_token, processor_time, step_time
from ckpt_surgeon.analysis.summary import Change, changes_by_role
from ckpt_surgeon.build import build
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.cli.console import (
    ignore_signals,
    libraries_hushed,
    note,
    progress,
    say,
    say_json,
    share_done,
    table,
    with_flags,
)
from ckpt_surgeon.cli.options import FILE, PATH, SRC, Writing
from ckpt_surgeon.core.devices import DEVICES, SPARK
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.engines import serve
from ckpt_surgeon.engines.serve import Requirements, Serving
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.write import destination
from ckpt_surgeon.storage.write.plan import Plan
from ckpt_surgeon.units import counted, size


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
        facts.update(show_plan(plan, output, writing, drafts=load.drafts if load else None) | (extra or {}))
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


def show_plan(
    plan: Plan, output: Path, writing: Writing, in_place: bool = False, drafts: int | None = None
) -> dict[str, Any]:
    result = plan.checkpoint
    changes, needs = changes_by_role(result), serve.requirements(result)
    per_token = {"before": bytes_per_token(result.original), "after": bytes_per_token(result)}
    # Both make the same number of drafts, so that a longer step always means a slower model.
    drafts = draft_count(result, drafts) if result.original.mtp_modules else 0
    steps = _steps(result, drafts)
    reused, fetched = sum(bool(shard.reused) for shard in plan.shards), plan.bytes_to_fetch
    total = plan.shard_bytes + plan.other_bytes
    if not writing.as_json:
        _show_roles(changes)
        say()
        shards = counted(len(plan.shards), "shard") + (f" ({reused} reused)" if reused else "")
        lines = [["Added to" if in_place else "Output", f"{output}: {size(total)}, {shards}"]]
        if fetched:
            lines.append(["To fetch", size(fetched)])
        times = ", ".join("{before:.2f} -> {after:.2f} ms on {gpu}".format(**step) for step in steps)
        lines.append(["Step", f"{times} (estimated, with {counted(drafts, 'draft') if drafts else 'no drafts'})"])
        if bound := [step["gpu"] for step in steps if step["after"] == processor_time(result, drafts) / 1e6]:
            lines.append(["", f"On {' and '.join(bound)}, the processor allows no shorter step."])
        lines.append(["Engine", f"{needs.engine} {needs.min_version} or later, {needs.reason}"])
        lines.append(["Tensor parallel", tp_sizes_in_words(needs)])
        for title, settings in (("Calibration", plan.calibration), ("Tuning", plan.tuning)):
            if settings:
                lines.append([title, "{text_read_as}; {tokens:,} tokens on {device}".format(**settings)])
        if plan.scratch_bytes:
            lines.append(["Scratch space", size(plan.scratch_bytes)])
        for account in plan.accounts["tensors"]:
            fates = ", ".join(f"{number:,} {fate}" for fate, number in account.items() if isinstance(number, int))
            lines.append(["Tensors", f"{account['source']}: {fates}"])
        table(lines, "<<")
    for remark in plan.remarks:
        note(remark)
    return {
        "output": str(output),
        "roles": [asdict(change) for change in changes],
        "bytes": total,
        "shards": len(plan.shards),
        "shards_reused": reused,
        "bytes_to_fetch": fetched,
        "bytes_per_token": per_token,
        "step_ms": steps,
        "min_version": needs.min_version,
        "target": result.target.settings,
        "tp_sizes": needs.tp_sizes,
        "passes": manifest.passes(result),
        "inputs": plan.accounts["tensors"],
        "calibration": plan.calibration,
        "tuning": plan.tuning,
    }


def _steps(result: Checkpoint, drafts: int) -> list[dict[str, Any]]:
    """The milliseconds of a step on the target's GPU, or else on one that bytes bind and one that kernels do."""
    sides = {"before": replace(result.original, target=result.target), "after": result}
    return [
        {"gpu": device.name, "drafts": drafts}
        | {side: step_time(checkpoint, drafts, device) / 1e6 for side, checkpoint in sides.items()}
        for device in ([result.target.timed_device] if result.target.gpu else [DEVICES[SPARK], MEASURED_ON])
    ]


def _show_roles(changes: list[Change]) -> None:
    """A line for each role that changes, and one for all the others."""
    rows = [["Role", "Before", "After", "Size", "From"]]
    for change in changes:
        if change.changed:
            before, after = " + ".join(change.before) or "-", " + ".join(change.after) or "removed"
            rows.append([change.role, before, after, size(change.bytes), "; ".join(change.source)])
    if kept := [change for change in changes if not change.changed]:
        label = counted(len(kept), "other role" if len(rows) > 1 else "role")
        rows.append([label, "", "unchanged", size(sum(change.bytes for change in kept)), kept[0].source[0]])
    table(rows, "<<<><")


def conclude(
    plan: Plan,
    output: Path,
    writing: Writing,
    facts: dict[str, Any],
    remarks: list[Remark],
    started: float,
    load: serve.Load | None = None,
) -> None:
    for remark in remarks:
        note(remark)
    serving = sized_serving(plan.checkpoint, str(output), load=load)
    if writing.as_json:
        status = {"written": not writing.dry_run, "dry_run": writing.dry_run}
        notes = [with_flags(str(remark)) for remark in plan.remarks + remarks]
        say_json(status | facts | {"notes": notes, "serve": serving_as_json(serving)})
    elif writing.dry_run:
        note("Dry run: nothing was written.")
    else:
        say()
        say(f"Wrote {output} in {time.monotonic() - started:.1f} s. Serve it with:")
        # The plan has shown the sizes, and the warnings among the cautions.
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
    say(f"It needs {serving.engine} {serving.min_version} or later, {serving.reason}.")
    say(serving.summary)
    for caution in cautions:
        if caution not in serving.other_gpus:
            say(f"- {with_flags(caution)}")
    if serving.other_gpus:
        say("Only for some GPUs:")
    for caution in serving.other_gpus:
        say(f"- {with_flags(caution)}")


def serving_as_json(serving: Serving) -> dict[str, Any]:
    lists = {key: [with_flags(text) for text in getattr(serving, key)] for key in ("cautions", "other_gpus")}
    return asdict(serving) | lists


def tp_sizes_in_words(needs: Requirements) -> str:
    text = "With the engine's default flags it fails or answers wrongly on any number of GPUs."
    if needs.tp_sizes:
        text = f"It runs on {_gpus(needs.tp_sizes)}."
    if needs.tp_sizes_after_rebuild:
        text += f" To adapt it to {_gpus(needs.tp_sizes_after_rebuild)}, build or repair it with --tp."
    return text


def _gpus(sizes: list[int]) -> str:
    *smaller, largest = sizes
    return f"{', '.join(map(str, smaller))} or {largest} GPUs" if smaller else counted(largest, "GPU")
