"""From a checkpoint to a folder: declare, adapt to the target, check, plan, refuse or show, calibrate, tune, write."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckpt_surgeon.calibration.scratch import Scratch, report
from ckpt_surgeon.checkpoint import Checkpoint, Tuning
from ckpt_surgeon.checks.check import check_model
from ckpt_surgeon.codecs import pending, weights
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.finding import Finding, Remark, merged
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.dialects import integer
from ckpt_surgeon.dialects.layout import declare, dialect_of
from ckpt_surgeon.engines import advice
from ckpt_surgeon.engines.serve import missing_files
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.folder import files as small_files
from ckpt_surgeon.passes.adapt import adapt, require_runnable
from ckpt_surgeon.runtime import require_libraries
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.storage.write import card, destination, extras, writer
from ckpt_surgeon.storage.write.plan import Plan, account, plan_shards
from ckpt_surgeon.units import counted
from ckpt_surgeon.workers import ByteBar, ShareBar, no_bar, thread_count

if TYPE_CHECKING:
    from ckpt_surgeon.calibration.run import Job
    from ckpt_surgeon.tuning.run import Job as TuningJob


# The codes of findings with which a result is refused, although its input had them too.
_NOT_WHOLE = (
    *("tensor-missing", "tensor-shape", "module-missing", "mtp-incomplete", "fused-mixed", "stale-tensor"),
    *("surplus-prefix", "experts-pruned", "router-unpruned", "routing-invalid", "routing-table", "config-dimension"),
)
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

    The output is adapted to the machine that `tp`, `gpu` and `engine` name. `force` replaces an earlier output, `link`
    allows hard links to unchanged shards, and `progress` is called with each number of bytes written.
    """
    jobs = thread_count(jobs)
    output = user_path(folder)
    aimed = checkpoint.for_target(tp, gpu, engine)
    if aimed.target != checkpoint.target and any(step.name == "fit" for step in checkpoint.steps):
        raise SurgeonError("Give `tp`, `gpu` and `engine` to fit itself, since other ones could break the budget.")
    plan, remarks = build(aimed, output, force, link, jobs, byte_bar=lambda label, total: nullcontext(progress))
    return [str(remark) for remark in plan.remarks + remarks]


def build(
    checkpoint: Checkpoint,
    output: Path,
    force: bool = False,
    link: bool = False,
    jobs: int | None = None,
    *,
    dry_run: bool = False,
    warn_of_input_faults: bool = True,
    show_plan: Callable[[Plan], object] = lambda plan: None,
    share_bar: ShareBar = no_bar,
    byte_bar: ByteBar = no_bar,
    before_commit: Callable[[], None] | None = None,
) -> tuple[Plan, list[Remark]]:
    """Every step of a build, for `save` and for the commands. Returns the plan, and the remarks that came after it.

    Whatever can be refused early is refused before `show_plan`, and all long work comes after it.
    """
    result, remarks = checked(
        checkpoint.changed(tuning=None) if checkpoint.tuning else checkpoint, warn_of_input_faults
    )
    job = _plan_calibration(result, bool(checkpoint.tuning))
    if job and job.unreachable:
        result, remarks = checked(_rounded_without_data(result, job.unreachable), warn_of_input_faults)
        job = _plan_calibration(result, bool(checkpoint.tuning))
    tuning = _plan_tuning(result, checkpoint.tuning) if checkpoint.tuning else None
    if checkpoint.recipe:
        result = small_files.changed(result, {extras.RECIPE: checkpoint.recipe().encode(errors="backslashreplace")})
    plan = _plan_files(result, remarks, job, tuning)
    scratch = _plan_scratch(plan, job, tuning, output) if job or tuning else None
    plan.remarks += writer.preflight(plan, output, force, link, dry_run)
    show_plan(plan)
    if dry_run:
        return plan, []

    remarks = []
    with ExitStack() as stack:
        if scratch:
            stack.enter_context(scratch.held())
            plan, remarks = _run_jobs(plan, result, job, tuning, scratch, share_bar)
        with byte_bar("Writing", plan.shard_bytes) as advance_bytes:
            remarks += writer.write(plan, output, force, link, jobs, advance_bytes, before_commit)
    return plan, remarks


def _run_jobs(
    plan: Plan, checkpoint: Checkpoint, job: Job | None, tuning: TuningJob | None, scratch: Scratch, bar: ShareBar
) -> tuple[Plan, list[Remark]]:
    """Calibrate and tune. Returns the plan with their tensors and their reports, and remarks on those."""
    from ckpt_surgeon.calibration.run import calibrate
    from ckpt_surgeon.tuning import run as tuning_run

    tensors: dict[str, Tensor] = {}
    reports = {}
    if job:
        calibrate(job, scratch, bar)
        tensors, reports["calibration"] = scratch.read(*job.stage_names), report(scratch, job.stage_names)
    if tuning:
        modules = {
            name: module.with_parts(**{p: tensors[module.tensor_name(p)] for p in pending.awaited_parts(module)})
            for name, module in checkpoint.modules.items()
        }
        tuning_run.tune(tuning, checkpoint.changed(modules=modules), scratch, bar)
        tensors, reports["tuning"] = tensors | scratch.read(tuning_run.STAGE), tuning_run.report(scratch)
    shards = [
        replace(s, tensors=[(name, tensors.get(name, tensor)) for name, tensor in s.tensors]) for s in plan.shards
    ]
    accounts = plan.accounts | {key: facts for key, (facts, _) in reports.items()}
    remarks = [remark for _, own in reports.values() for remark in own]
    return replace(plan, shards=shards, accounts=accounts, scratch_bytes_to_write=0), remarks


def _plan_tuning(checkpoint: Checkpoint, tuning: Tuning) -> TuningJob:
    require_libraries()
    from ckpt_surgeon.tuning.run import plan_job

    return plan_job(checkpoint, tuning)


def _plan_calibration(checkpoint: Checkpoint, is_tuned: bool) -> Job | None:
    """The run that rounds the modules which wait for calibration, if there are any."""
    if not checkpoint.calibration:
        return None
    for module in checkpoint.modules.values():
        pending.require_untouched(module)
    if not (waiting := [module for module in checkpoint.modules.values() if pending.source_of(module)]):
        return None
    require_libraries()
    from ckpt_surgeon.calibration.run import plan_job

    return plan_job(checkpoint, checkpoint.calibration, waiting, is_tuned)


def _rounded_without_data(checkpoint: Checkpoint, modules: list[Module]) -> Checkpoint:
    """Round modules that wait for calibration, but whose inputs no run can see."""
    encoded = []
    for group in fused_groups(modules):
        scheme, sources = group[0].scheme, [weights.unrounded(module, checkpoint.dtype) for module in group]
        encoded += weights.encode(sources, Encoding(scheme.codec, scheme.bits, scheme.block), checkpoint.dtype)
    names = some([module.name for module in modules], 2)
    warning = Remark.warning(f"Rounded without data, since transformers' code does not show their inputs: {names}.")
    return checkpoint.edit("round_without_data", put=encoded).with_remarks(warning)


def _plan_files(checkpoint: Checkpoint, remarks: list[Remark], job: Job | None, tuning: TuningJob | None) -> Plan:
    if job:
        checkpoint, remarks = checkpoint.edit("calibrate", parameters=job.settings), remarks + job.remarks
    if tuning:
        marked = [pending.awaiting_tuning(checkpoint.modules[name], part) for name, part in tuning.parts.items()]
        checkpoint, remarks = checkpoint.edit("tune", put=marked, parameters=tuning.settings), remarks + tuning.remarks
    shards = plan_shards(checkpoint)
    files, left_behind = extras.other_files(checkpoint, shards)
    card_text = files[card.NAME]
    assert isinstance(card_text, bytes)
    limits = [
        *advice.tp_limits(checkpoint),
        *advice.unverified_layers(checkpoint),
        *advice.transformers_limits(checkpoint),
    ]
    files[card.NAME] = card.with_limits(card_text, limits)
    for reason in dict.fromkeys(left_behind.values()):
        names = [name for name, why in left_behind.items() if why == reason]
        remark = {extras.EMPTIED: Remark.warning, extras.SECOND_CONFIG: Remark.detail}.get(reason, Remark.note)
        remarks.append(remark(f"Not carried over ({reason}): {some(names, 20)}."))
    accounts = {"tensors": account(checkpoint), "files_left_behind": left_behind}
    return Plan(
        checkpoint,
        shards,
        files,
        accounts,
        list(dict.fromkeys(remarks)),
        job.settings if job else None,
        tuning.settings if tuning else None,
    )


def _plan_scratch(plan: Plan, job: Job | None, tuning: TuningJob | None, output: Path) -> Scratch:
    """The folder for the jobs' results. Adds to the plan what that needs, and what an earlier run left there."""
    for path in plan.checkpoint.calibration.paths if plan.checkpoint.calibration else ():
        destination.protect_file(path, output)
    scratch = Scratch(output, plan)
    plan.remarks += scratch.preflight()
    plan.scratch_bytes = sum(each.scratch_bytes for each in (job, tuning) if each)
    plan.scratch_bytes_to_write = max(0, plan.scratch_bytes - destination.bytes_held(scratch.root))
    return scratch


def checked(
    checkpoint: Checkpoint, warn_of_input_faults: bool = True, in_place: bool = False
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
    remarks = list(_damage(result, before, after)) if warn_of_input_faults else []
    unknown = [name for name, module in result.modules.items() if module.role == roles.UNKNOWN]
    if kept := [name for name in unknown if result.modules[name] is result.original.modules.get(name)]:
        amount = f"{counted(len(kept), 'module')} of unknown role"
        share = sum(result.modules[name].nbytes for name in kept) / max(1, result.nbytes)
        remarks.append(Remark.note(f"{amount}, kept as they are ({share:.1%} of the bytes): {some(kept)}."))
    remarks += map(Remark.warning, advice.unverified_layers(result))
    remarks += map(Remark.note, advice.transformers_limits(result))
    remarks += result.remarks
    remarks += _target_warnings(result, in_place)
    return result, remarks


def _target_warnings(result: Checkpoint, in_place: bool) -> Iterator[Remark]:
    for finding in merged(advice.findings(result)):
        if finding.severity != "note":
            way_out = (
                " 'ckpt-surgeon repair' with the same options mends it." if in_place and finding.is_for_repair else ""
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
