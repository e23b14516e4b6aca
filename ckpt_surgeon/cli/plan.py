"""The plan that a build shows before it writes: what changes, the size and speed, and the fate of the MTP head."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ckpt_surgeon.analysis.memory import draft_count
from ckpt_surgeon.analysis.speed import MEASURED_ON, bytes_per_token, processor_time, step_time, tokens_per_second
from ckpt_surgeon.analysis.summary import Change, changes_by_role
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.cli.console import is_verbose, say, show_remarks, table
from ckpt_surgeon.cli.options import Writing
from ckpt_surgeon.engines.serve import Load, Requirements, requirements
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.write.plan import Plan
from ckpt_surgeon.units import counted, size

Line = tuple[str, str]  # a title and a text


def show_plan(
    plan: Plan, output: Path, writing: Writing, in_place: bool = False, load: Load | None = None
) -> dict[str, Any]:
    """Print the plan, unless JSON is wanted, and return its facts."""
    result = plan.checkpoint
    changes, needs = changes_by_role(result), requirements(result)
    sides = {"before": replace(result.original, target=result.target), "after": result}
    facts = {
        "output": str(output),
        "roles": [asdict(change) for change in changes],
        "bytes": plan.shard_bytes + plan.other_bytes,
        "shards": len(plan.shards),
        "shards_reused": sum(bool(shard.reused) for shard in plan.shards),
        "bytes_to_fetch": plan.bytes_to_fetch,
        "bytes_per_token": {name: bytes_per_token(side) for name, side in sides.items()},
        "step_ms": list(_steps(sides, load)),
        "min_version": needs.min_version,
        "target": result.target.settings,
        "tp_sizes": needs.tp_sizes,
        "passes": manifest.passes(result),
        "inputs": plan.accounts["tensors"],
        "calibration": plan.calibration,
        "tuning": plan.tuning,
    }
    if not writing.as_json:
        _show_roles(changes, result)
        lines = [*_usual_lines(plan, facts, changes), ("GPUs", tp_sizes_in_words(needs))]
        if writing.dry_run or is_verbose():
            lines.append(("Added to" if in_place else "Output", _output_in_words(plan, facts)))
            lines.append(("Engine", f"{needs.engine} {needs.min_version} or later, {needs.reason}"))
        if is_verbose():
            lines += map(_tensor_line, plan.accounts["tensors"])
        table(lines, "<<")
    show_remarks(plan.remarks)
    return facts


def _steps(sides: dict[str, Checkpoint], load: Load | None) -> Iterator[dict[str, Any]]:
    """The milliseconds of a step before and after, each with the drafts that it makes."""
    result = sides["after"]
    wanted = load.drafts if load and result.mtp_modules else None
    drafts = {name: draft_count(side, wanted) if side.mtp_modules else 0 for name, side in sides.items()}
    # Without a GPU or a budget, a Spark shows where bytes decide, and an H100 where kernels do.
    for device in [result.target.timed_device] + ([] if result.target.gpu or load else [MEASURED_ON]):
        times = {name: step_time(side, drafts[name], device) / 1e6 for name, side in sides.items()}
        yield {"gpu": device.name, "drafts": drafts} | times


def _usual_lines(plan: Plan, facts: dict[str, Any], changes: list[Change]) -> Iterator[Line]:
    result = plan.checkpoint
    yield "Size", f"{size(result.original.nbytes)} -> {size(result.nbytes)}"
    for step in facts["step_ms"]:
        yield f"Speed on {step['gpu']}", _speed_in_words(step, result)
    if in_mtp := [change for change in changes if change.is_mtp]:
        yield "MTP head", _fate_of_mtp(in_mtp)
    elif result.family and result.family.has_mtp:
        yield "MTP head", "none, so nothing drafts. 'ckpt-surgeon add-mtp' adds one."
    for title, settings in (("Calibration", plan.calibration), ("Tuning", plan.tuning)):
        if settings:
            yield title, "{tokens:,} tokens from {text_read_as}, on {device}".format(**settings)
    if plan.bytes_to_fetch:
        yield "To fetch", size(plan.bytes_to_fetch)


def _speed_in_words(step: dict[str, Any], result: Checkpoint) -> str:
    drafts = step["drafts"]
    before, after = (tokens_per_second(1e6 * step[side], drafts[side]) for side in ("before", "after"))
    text = f"about {before:,.0f} -> {after:,.0f} tokens a second"
    if drafts["after"]:
        text += " with drafts"
    text += " ({before:.2f} -> {after:.2f} ms a step)".format(**step)
    if step["after"] == processor_time(result, drafts["after"]) / 1e6:
        text += ", which the CPU limits"
    return text


def _fate_of_mtp(changes: list[Change]) -> str:
    if not any(change.after for change in changes):
        return "removed"
    origins = [source.split(", ") for change in changes for source in change.source]
    if not any(change.before for change in changes):
        fate = "added"
    elif not any(change.changed for change in changes):
        fate = "kept"
    else:
        fate = " and ".join(sorted({word for _, *treatment in origins for word in treatment})) or "changed"
    schemes = schemes_in_words(label for change in changes for label in change.after)
    sources = " and ".join(dict.fromkeys(source for source, *_ in origins))
    return f"{fate}: {size(sum(change.bytes for change in changes))} of {schemes}, from {sources}"


def _output_in_words(plan: Plan, facts: dict[str, Any]) -> str:
    text = f"{facts['output']}: {size(facts['bytes'])}, {counted(facts['shards'], 'shard')}"
    if facts["shards_reused"]:
        text += f" ({facts['shards_reused']} reused)"
    if plan.scratch_bytes:
        text += f", and {size(plan.scratch_bytes)} more while it is built"
    return text


def _tensor_line(account: dict[str, Any]) -> Line:
    fates = ", ".join(f"{number:,} {fate}" for fate, number in account.items() if isinstance(number, int))
    return "Tensors", f"{account['source']}: {fates}"


def _show_roles(changes: list[Change], result: Checkpoint) -> None:
    """A row for each role that changes in more than its names. The MTP head has a line of its own."""
    measured = [step.parameters.get("relative_error") for step in result.steps]
    errors = {role: error for by_role in measured if isinstance(by_role, dict) for role, error in by_role.items()}
    base, rows = result.base.source.name, []
    for change in changes:
        is_like_before = (change.before, change.bytes_before, [base]) == (change.after, change.bytes, change.source)
        if is_verbose() or (change.changed and not change.is_mtp and not is_like_before):
            before, after = schemes_in_words(change.before) or "-", schemes_in_words(change.after) or "removed"
            rows.append([change.role, before, after, size(change.bytes), _origin(change, errors.get(change.role))])
    if rows:
        table([["Role", "Before", "After", "Size", "From"], *rows], "<<<><")
        say()


def _origin(change: Change, error: float | None) -> str:
    sources = [each.rpartition("/")[2] for each in change.source]  # without a Hub id's owner
    if len(sources) != 1:
        return "; ".join(f"partly {source}" for source in sources)
    if error is not None and len(change.after) == 1 and sources[0].endswith("quantized"):
        return f"{sources[0]} with an error of {error:.1%}"
    return sources[0] if change.changed else f"{sources[0]}, unchanged"


def schemes_in_words(labels: Iterable[str]) -> str:
    """Of more than two schemes, only the number formats are named."""
    labels = list(dict.fromkeys(labels))
    return " + ".join(labels if len(labels) <= 2 or is_verbose() else sorted({label.split()[0] for label in labels}))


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
