"""What every writing command prints: the plan before, and the serve command after."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from ckpt_surgeon.analysis.memory import draft_count
from ckpt_surgeon.analysis.serve_limits import sized_serving
from ckpt_surgeon.analysis.speed import MEASURED_ON, bytes_per_token, processor_time, step_time, tokens_per_second
from ckpt_surgeon.analysis.summary import Change, changes_by_role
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
    """Build, and show the plan, the progress and the result. `after_writing` gives more facts for the report.

    Only `fit` gives a `load`, and it has shown the speed itself.
    """
    output, facts, started = writing.output, dict[str, Any](), time.monotonic()
    assert output
    _protect_arguments(output)

    def show(plan: Plan) -> None:
        nonlocal started
        facts.update(
            show_plan(plan, output, writing, drafts=load.drafts if load else None, shows_speed=not load) | (extra or {})
        )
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
    plan: Plan,
    output: Path,
    writing: Writing,
    in_place: bool = False,
    drafts: int | None = None,
    shows_speed: bool = True,
) -> dict[str, Any]:
    result = plan.checkpoint
    changes, needs = changes_by_role(result), serve.requirements(result)
    per_token = {"before": bytes_per_token(result.original), "after": bytes_per_token(result)}
    steps = _steps(result, drafts)
    reused, fetched = sum(bool(shard.reused) for shard in plan.shards), plan.bytes_to_fetch
    total = plan.shard_bytes + plan.other_bytes
    if not writing.as_json:
        _show_roles(changes, result)
        lines = [["Size", f"{size(result.original.nbytes)} -> {size(result.nbytes)}"]]
        lines += _speed_lines(result, steps, drafts) if shows_speed else []
        lines += _mtp_lines(changes, result)
        lines.append(["GPUs", tp_sizes_in_words(needs)])
        for title, settings in (("Calibration", plan.calibration), ("Tuning", plan.tuning)):
            if settings:
                lines.append([title, "{tokens:,} tokens from {text_read_as}, on {device}".format(**settings)])
        if fetched:
            lines.append(["To fetch", size(fetched)])
        if writing.dry_run or is_verbose():
            shards = counted(len(plan.shards), "shard") + (f" ({reused} reused)" if reused else "")
            scratch = f", and {size(plan.scratch_bytes)} while it is built" if plan.scratch_bytes else ""
            lines.append(["Added to" if in_place else "Output", f"{output}: {size(total)}, {shards}{scratch}"])
            lines.append(["Engine", f"{needs.engine} {needs.min_version} or later, {needs.reason}"])
        for account in plan.accounts["tensors"] if is_verbose() else ():
            fates = ", ".join(f"{number:,} {fate}" for fate, number in account.items() if isinstance(number, int))
            lines.append(["Tensors", f"{account['source']}: {fates}"])
        table(lines, "<<")
    show_remarks(plan.remarks)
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


def _steps(result: Checkpoint, drafts: int | None) -> list[dict[str, Any]]:
    """The milliseconds of a step, before and after. Both make the same number of drafts, so that they compare."""
    drafts = draft_count(result, drafts) if result.original.mtp_modules else 0
    sides = {"before": replace(result.original, target=result.target), "after": result}
    # Unless one is named: a GPU on which bytes decide, and one on which kernels do.
    devices = [result.target.timed_device] if result.target.gpu else [DEVICES[SPARK], MEASURED_ON]
    return [
        {"gpu": device.name, "drafts": drafts}
        | {side: step_time(checkpoint, drafts, device) / 1e6 for side, checkpoint in sides.items()}
        for device in devices
    ]


def _speed_lines(result: Checkpoint, steps: list[dict[str, Any]], drafts: int | None) -> Iterator[list[str]]:
    """Tokens a second count the drafts that each side can make, so they show what an MTP head is worth."""
    sides = (replace(result.original, target=result.target), result)
    counts = [draft_count(side, drafts) if side.mtp_modules else 0 for side in sides]
    for step in steps:
        device = DEVICES[step["gpu"]]
        before, after = (
            tokens_per_second(step_time(side, count, device), count) for side, count in zip(sides, counts, strict=True)
        )
        text = f"about {before:,.0f} -> {after:,.0f} tokens a second{' with drafts' if counts[1] else ''}"
        if counts[0] == counts[1]:
            text += " ({before:.2f} -> {after:.2f} ms a step)".format(**step)
        if step["after"] == processor_time(result, step["drafts"]) / 1e6:
            text += ", which the CPU limits"
        yield [f"Speed on {device.name}", text]


def _show_roles(changes: list[Change], result: Checkpoint) -> None:
    """A line for each role that changes in more than its names. The MTP head has a line of its own in the plan."""
    measured = [step.parameters.get("relative_error") for step in result.steps]
    errors = {role: error for by_role in measured if isinstance(by_role, dict) for role, error in by_role.items()}
    base, rows = result.base.source.name, [["Role", "Before", "After", "Size", "From"]]
    for change in changes:
        is_like_before = (change.before, change.bytes_before, [base]) == (change.after, change.bytes, change.source)
        if is_verbose() or (change.changed and not change.is_mtp and not is_like_before):
            before, after = schemes_in_words(change.before) or "-", schemes_in_words(change.after) or "removed"
            sources = [each.rpartition("/")[2] for each in change.source]  # without a Hub id's owner
            source = (
                ("partly " if len(sources) > 1 else "")
                + "; partly ".join(sources)
                + ("" if change.changed else ", unchanged")
            )
            if change.role in errors and len(change.after) == len(change.source) == 1 and source.endswith("quantized"):
                source += f" with an error of {errors[change.role]:.1%}"
            rows.append([change.role, before, after, size(change.bytes), source])
    if len(rows) > 1:
        table(rows, "<<<><")
        say()


def schemes_in_words(labels: Iterable[str]) -> str:
    """Of more than two schemes, only the number formats are named."""
    labels = list(dict.fromkeys(labels))
    return " + ".join(labels if len(labels) <= 2 or is_verbose() else sorted({label.split()[0] for label in labels}))


def _mtp_lines(changes: list[Change], result: Checkpoint) -> Iterator[list[str]]:
    own = [change for change in changes if change.is_mtp]
    schemes = schemes_in_words(label for change in own for label in change.after)
    if not own and result.family and result.family.has_mtp:
        yield ["MTP head", "none, so nothing drafts. 'ckpt-surgeon add-mtp' adds one."]
    elif own and not schemes:
        yield ["MTP head", "removed"]
    elif own:
        sources = dict.fromkeys(source.split(", ")[0] for change in own for source in change.source)
        treatments = {word for change in own for source in change.source for word in source.split(", ")[1:]}
        fate = " and ".join(sorted(treatments)) or "changed"
        if not any(change.before for change in own):
            fate = "added"
        elif not any(change.changed for change in own):
            fate = "kept"
        nbytes = sum(change.bytes for change in own)
        yield ["MTP head", f"{fate}: {size(nbytes)} of {schemes}, from {' and '.join(sources)}"]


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
        say("- Some GPUs need another command or build. Name yours with --gpu, or see all with --verbose.")


def serving_as_json(serving: Serving) -> dict[str, Any]:
    lists = {key: [with_flags(text) for text in getattr(serving, key)] for key in ("cautions", "other_gpus")}
    return asdict(serving) | lists


def tp_sizes_in_words(needs: Requirements) -> str:
    text = "On any number of GPUs, it fails or answers wrongly unless the engine gets further flags."
    if needs.tp_sizes:
        text = f"It runs on {_gpus(needs.tp_sizes)}."
    if needs.tp_sizes_after_rebuild:
        text += f" For {_gpus(needs.tp_sizes_after_rebuild)}, build or repair it with --tp."
    return text


def _gpus(sizes: list[int]) -> str:
    *smaller, largest = sizes
    return f"{', '.join(map(str, smaller))} or {largest} GPUs" if smaller else counted(largest, "GPU")
