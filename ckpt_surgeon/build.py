"""From a checkpoint to a folder: settle the config, adapt to the target, check the result, and write."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ckpt_surgeon import calibrating
from ckpt_surgeon.calibrating import CalibratedPlan
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.check import check_model
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.finding import Finding, Remark, merged
from ckpt_surgeon.core.names import some
from ckpt_surgeon.dialects import integer
from ckpt_surgeon.dialects.layout import declare, dialect_of
from ckpt_surgeon.engines import advice
from ckpt_surgeon.engines.advice import transformers_limits
from ckpt_surgeon.engines.serve import missing_files
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.folder import files as small_files
from ckpt_surgeon.passes.adapt import adapt, require_runnable
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.storage.write import card, extras, writer
from ckpt_surgeon.storage.write.plan import Plan, account, plan_shards
from ckpt_surgeon.units import counted
from ckpt_surgeon.workers import thread_count

_NOT_WHOLE: tuple[str, ...] = (
    "tensor-missing",
    "module-missing",
    "mtp-incomplete",
    "fused-mixed",
    "stale-tensor",
    "surplus-prefix",
)
_NOT_WHOLE += ("tensor-shape", "experts-pruned", "router-unpruned", "routing-invalid", "routing-table")
_ALWAYS_REFUSED = ("norms-shifted", "experts-rearranged")  # Any output would give nonsense.


def save(
    checkpoint: Checkpoint,
    folder: str | os.PathLike[str],
    *,
    tp: int | None = None,
    gpu: str | None = None,
    engine: str | None = None,
    force: bool = False,
    link: bool = False,
    jobs: int | None = None,
    progress: Callable[[int], object] | None = None,
) -> list[str]:
    """Write the checkpoint to a new folder, and return the notes and warnings that the command line would print.

    The output is adapted to the target that `tp`, `gpu` and `engine` name. `force` replaces an earlier output, `link`
    allows hard links to unchanged shards, and `progress` is called with each number of bytes written.
    """
    jobs = thread_count(jobs)
    output = user_path(folder)
    aimed = checkpoint.for_target(tp, gpu, engine)
    if aimed.target != checkpoint.target and any(step.name == "fit" for step in checkpoint.steps):
        raise SurgeonError("Another target could break the budget. Give `tp`, `gpu` and `engine` to fit itself.")
    planned = plan(with_recipe(aimed, output))
    remarks = planned.remarks + preflight(planned, output, force, link, dry_run=False)
    with calibrating.completed(planned, output) as outcome:
        remarks += outcome.remarks + writer.write(outcome.plan, output, force, link, jobs, progress)
    return [str(remark) for remark in remarks]


def with_recipe(checkpoint: Checkpoint, output: Path) -> Checkpoint:
    """Its paths are relative to the output, so the file can be made only now."""
    if not checkpoint.recipe:
        return checkpoint
    return small_files.changed(checkpoint, {extras.RECIPE: checkpoint.recipe(output).encode(errors="backslashreplace")})


def preflight(planned: Plan, output: Path, force: bool, link: bool, dry_run: bool) -> list[Remark]:
    """Make every refusal that depends on the output's place, before any long work."""
    remarks = planned.inspect_scratch(output) if isinstance(planned, CalibratedPlan) else []
    return remarks + writer.preflight(planned, output, force, link, dry_run)


def plan(checkpoint: Checkpoint, name_damage: bool = True) -> Plan:
    checkpoint, remarks = checked(checkpoint, name_damage)
    run = calibrating.plan_run(checkpoint)
    if run and run.unreachable:
        return plan(calibrating.rounded_without_data(checkpoint, run.unreachable), name_damage)
    if run:
        checkpoint = checkpoint.edit("calibrate", parameters=run.settings)
        remarks += calibrating.remarks_on_text(run, checkpoint)
    shards = plan_shards(checkpoint)
    files, left_behind = extras.other_files(checkpoint, shards)
    card_text = files[card.NAME]
    assert isinstance(card_text, bytes)
    limits = [*advice.tp_limits(checkpoint), *advice.unverified_layers(checkpoint), *transformers_limits(checkpoint)]
    files[card.NAME] = card.with_limits(card_text, limits)
    for reason in dict.fromkeys(left_behind.values()):
        names = [name for name, why in left_behind.items() if why == reason]
        remarks.append(Remark.note(f"Not carried over ({reason}): {some(names, 20)}."))
    accounts = {"tensors": account(checkpoint), "files_left_behind": left_behind}
    if run:
        return CalibratedPlan(checkpoint, shards, files, accounts, remarks, run)
    return Plan(checkpoint, shards, files, accounts, remarks)


def checked(
    checkpoint: Checkpoint, name_damage: bool = True, in_place: bool = False
) -> tuple[Checkpoint, list[Remark]]:
    """The checkpoint with its final config, and all remarks. Refuses one that has an error which its input had not.

    A result that is added to its input `in_place` cannot be adapted to the target, and gets warnings instead.
    """
    if not checkpoint.modules:
        raise SurgeonError("The checkpoint has no tensors left, so there is nothing to save.")
    result = declare(checkpoint)
    _refuse_lost_rotations(result)
    if not in_place:
        result = adapt(result)
    require_runnable(result, in_place)
    if result.config != result.original.config:
        result = result.changed(config=dialect_of(result).completed(result.config, result.dtype))
    before, after = check_model(checkpoint.original), check_model(result)
    _refuse_broken(result, before, after)
    remarks = list(_damage(result, before, after)) if name_damage else []
    unknown = [name for name, module in result.modules.items() if module.role == roles.UNKNOWN]
    if kept := [name for name in unknown if result.modules[name] is result.original.modules.get(name)]:
        amount = f"{counted(len(kept), 'module')} of unknown role"
        share = sum(result.modules[name].nbytes for name in kept) / max(1, result.nbytes)
        remarks.append(Remark.note(f"{amount}, kept as they are ({share:.1%} of the bytes): {some(kept)}."))
    remarks += map(Remark.warning, advice.unverified_layers(result))
    remarks += map(Remark.note, transformers_limits(result))
    remarks += result.remarks
    remarks += _target_warnings(result, in_place)
    return result, remarks


def _target_warnings(result: Checkpoint, in_place: bool) -> Iterator[Remark]:
    for finding in merged(advice.findings(result)):
        if finding.severity != "note":
            way_out = (
                " 'ckpt-surgeon repair' with the same target mends it." if in_place and finding.is_for_repair else ""
            )
            yield Remark.warning(finding.message + way_out)
    if result.config:
        yield from map(Remark.warning, missing_files(result))


def _refuse_lost_rotations(result: Checkpoint) -> None:
    if dialect_of(result.original).rotates_activations and not dialect_of(result).rotates_activations:
        raise SurgeonError(
            f"{result.label} rotates its activations while it runs, and its weights are right only with that. "
            "The result would lose the quantization config that says so. Start from the model before its rotation."
        )


def _refuse_broken(result: Checkpoint, before: list[Finding], after: list[Finding]) -> None:
    # By place, so that renaming a damaged module does not count as damaging it.
    def faults(checkpoint: Checkpoint, finding: Finding) -> set[object]:
        modules = checkpoint.modules
        places = (modules[name].place if name in modules else locate(name) for name in finding.subjects)
        return {(finding.code, place.key) for place in places}

    inherited = {fault for f in before if f.severity == "error" for fault in faults(result.original, f)}
    for finding in after:
        if finding.severity != "error" or (result.patched_layout and _is_patch(finding, result)):
            continue
        if not faults(result, finding) <= inherited:
            raise SurgeonError(f"The result would be broken. {finding.message}")
        flawed = any(name in result.modules and result.modules[name].flaw for name in finding.subjects)
        if finding.code in _ALWAYS_REFUSED or (result.must_be_whole and (finding.code in _NOT_WHOLE or flawed)):
            raise SurgeonError(f"{result.label} is damaged. {finding.message} 'ckpt-surgeon check' shows the way out.")


def _is_patch(finding: Finding, result: Checkpoint) -> bool:
    return finding.code == "scheme-mismatch" and all(
        integer.is_found_by_patch(result.modules[n]) for n in finding.subjects
    )


def _damage(result: Checkpoint, before: list[Finding], after: list[Finding]) -> Iterator[Remark]:
    for inventory in result.sources:
        for finding in merged(inventory.findings):
            if finding.severity != "note" and not (finding.code == "config-missing" and inventory is not result.base):
                is_harmless = finding.code in ("index-unlisted-file", "config-encoding")
                yield Remark("note" if is_harmless else "warning", f"In {inventory.source.label}, {finding.message}")
        if inventory is result.base and (left := [name for names in inventory.left_out.values() for name in names]):
            yield Remark.note(
                f"{counted(len(left), 'tensor')} that the model has no place for are dropped: {some(left)}."
            )
    lasting = {finding.code for finding in after}
    for finding in before:
        if finding.severity == "error":
            fate = "It remains; see 'repair'." if finding.code in lasting else "The output is free of it."
            yield Remark.warning(f"{result.label} has a fault. {finding.message} {fate}")
    known = {finding.code for finding in before}
    yield from (
        Remark.warning(f"In the output, {f.message}") for f in after if f.severity == "warning" and f.code not in known
    )
