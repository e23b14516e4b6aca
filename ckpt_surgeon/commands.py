"""The commands `check`, `inspect`, `diff`, `verify`, `repair` and `eval` as functions. They print nothing."""

import os
from dataclasses import asdict
from typing import Any

from ckpt_surgeon.analysis import diff as differences
from ckpt_surgeon.analysis import summary
from ckpt_surgeon.analysis.capacity import budget_for, memory_facts, speed_facts, with_context
from ckpt_surgeon.analysis.memory import context_limit, serving_memory
from ckpt_surgeon.analysis.serve_limits import sized_serving
from ckpt_surgeon.checkpoint import Checkpoint, is_any_drafter
from ckpt_surgeon.checks.other_kinds import is_adapter
from ckpt_surgeon.core.catalogue import as_json
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.text import Texts
from ckpt_surgeon.dialects.layout import declare, dialect_of
from ckpt_surgeon.engines.serve import Load, mtp_problem, requirements
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime import require_libraries
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.storage.read.opening import open_checkpoint, refuse_fatal, take_inventory, tolerant_checkpoint
from ckpt_surgeon.units import FEWEST_MEANT_BYTES, parse_size
from ckpt_surgeon.workers import ByteBar, no_bar

Location = str | os.PathLike[str]


def check(
    source: Location | Checkpoint,
    *,
    values: bool = False,
    against: Location | Checkpoint | None = None,
    tp: int | None = None,
    gpu: str | None = None,
    engine: str | None = None,
    jobs: int | None = None,
) -> dict[str, Any]:
    """What `ckpt-surgeon check --json` prints: `{"findings": [...]}`, the worst first. The source may be damaged."""
    checkpoint = open_despite_damage(source).for_target(tp, gpu, engine)
    original = None if against is None else _opened(against)
    findings = find_faults(checkpoint, values, original, jobs)
    return {"findings": as_json(findings, checkpoint.label, original=original.label if original else None)}


def find_faults(
    checkpoint: Checkpoint, values: bool, original: Checkpoint | None, jobs: int | None, bar: ByteBar = no_bar
) -> list[Finding]:
    from ckpt_surgeon.passes.repair import diagnose

    if values and checkpoint.opened_as is not None:
        raise SurgeonError("`values` reads a checkpoint's files, and this one has been changed. Save it first.")
    return diagnose(checkpoint, _faults_in_values(checkpoint, jobs, bar) if values else None, original)


def _faults_in_values(checkpoint: Checkpoint, jobs: int | None, bar: ByteBar) -> list[Finding]:
    from ckpt_surgeon.checks.values import check_values, files_to_read

    with bar("Reading", sum(file.size for file in files_to_read(checkpoint.base))) as advance:
        return check_values(checkpoint, jobs, advance)


def inspect(
    source: Location | Checkpoint,
    *,
    tensors: str | None = None,
    serve: bool = False,
    drafter: Location | Checkpoint | None = None,
    memory: int | str | None = None,
    context: int | None = None,
    streams: int | None = None,
    drafts: int | None = None,
    allowance: int | str | None = None,
    tp: int | None = None,
    gpu: str | None = None,
    engine: str | None = None,
) -> dict[str, Any]:
    """What `ckpt-surgeon inspect --json` prints: an overview, or the matching `tensors`, or the `serve` command.

    With `context`, `streams`, `drafts` or `allowance`, the overview also has the `memory` that serving takes.
    With a `gpu` or a budget of `memory`, it says whether the model `fits`, its `longest_context` and its
    `tokens_per_second`.
    """
    wants_command = serve or bool(drafter)
    if tensors is not None and wants_command:
        raise SurgeonError("`tensors` does not go with `serve` or `drafter`.")
    wants_memory = any(value is not None for value in (context, streams, drafts, allowance))
    budget = None if memory is None else parse_size(memory, "memory")
    if budget is not None and budget < FEWEST_MEANT_BYTES:
        raise SurgeonError(f"`memory` of {budget} would be bytes. Add a unit, as in {budget}GB.")
    if (wants_memory or memory is not None) and tensors is not None:
        raise SurgeonError("`memory`, `context`, `streams`, `drafts` and `allowance` do not go with `tensors`.")
    allowed = None if allowance is None else parse_size(allowance, "allowance")
    checkpoint = open_despite_damage(source).for_target(tp, gpu, engine)
    if (wants_command or wants_memory or memory is not None) and is_adapter(checkpoint):
        raise SurgeonError(f"{checkpoint.label} is an adapter, and no model. 'ckpt-surgeon merge-lora' makes one.")
    if wants_command or not checkpoint.modules:
        refuse_fatal(checkpoint.base)
    if tensors is not None:
        return {"tensors": summary.tensor_list(checkpoint, tensors)}
    load = Load(context, drafts, streams, budget, allowed)
    if wants_command:
        if wants_memory:
            serving_memory(checkpoint, load)  # for its refusal of impossible numbers
        location = checkpoint.label if checkpoint.opened_as is None else "OUT"
        load = load._replace(drafter=_opened(drafter) if drafter else None)
        return {"serve": asdict(sized_serving(checkpoint, location, load))}
    if drafts is None and checkpoint.mtp_modules and mtp_problem(checkpoint):
        load = load._replace(drafts=0)  # as in the serve command
    facts = summary.overview(checkpoint) | {"engine": asdict(requirements(checkpoint))}
    if wants_memory:
        # A config may state no longest context, which is no reason to leave open whether the model fits.
        is_unstated = budget_for(checkpoint.target, budget) is not None and not context_limit(checkpoint)
        facts["memory"] = serving_memory(checkpoint, with_context(checkpoint, load) if is_unstated else load).as_json()
    if (checkpoint.target.gpu or budget is not None) and not (is_adapter(checkpoint) or is_any_drafter(checkpoint)):
        facts |= memory_facts(checkpoint, load) | speed_facts(checkpoint, load.drafts)
    return facts


def diff(a: Location | Checkpoint, b: Location | Checkpoint, *, jobs: int | None = None) -> dict[str, Any]:
    """What `ckpt-surgeon diff --json` prints: `identical`, and the modules and settings that differ."""
    first, second = _opened(a), _opened(b)
    return differences.report(first, second, differences.pairs(first, second), jobs)


def verify(folder: Location, *, jobs: int | None = None) -> dict[str, Any]:
    """What `ckpt-surgeon verify --json` prints: `ok`, and the files that are changed, missing or surplus."""
    from ckpt_surgeon.storage.read import verify as verifying

    result = verifying.verify(user_path(folder), jobs)
    return {"ok": result.ok} | asdict(result)


def repair(
    source: Location | Checkpoint,
    *,
    values: bool = False,
    original: Location | Checkpoint | None = None,
    jobs: int | None = None,
) -> Checkpoint:
    """The checkpoint that `ckpt-surgeon repair` would write, ready to save. An error that it cannot mend is raised."""
    checkpoint = open_despite_damage(source)
    if checkpoint.opened_as is not None:
        raise SurgeonError("repair works on a checkpoint as it is stored, and this one has been changed. Repair first.")
    result, _, remaining = mend_faults(checkpoint, values, None if original is None else _opened(original), jobs)
    for finding in remaining:
        if finding.severity == "error":
            raise SurgeonError(f"{checkpoint.label} has a fault that cannot be mended. {finding.message}")
    return result


def evaluate(
    reference: Location | Checkpoint,
    *candidates: Location | Checkpoint,
    text: Texts | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    device: str = "auto",
    dtype: str | None = None,
    weights_only: bool = False,
    drafts: int = 0,
    by_layer: bool = False,
    save_reference: Location | None = None,
    score: str | None = None,
    samples: int = 0,
) -> dict[str, Any]:
    """What `ckpt-surgeon eval --json` prints. A Checkpoint need not be saved."""
    require_libraries()
    from ckpt_surgeon.evaluation.compare import Settings, compare, open_models

    saved = None if save_reference is None else user_path(save_reference)
    settings = Settings(text, context, max_tokens, device, dtype, weights_only, drafts, by_layer, saved, score, samples)
    return compare(*open_models(reference, candidates), settings)


def repair_reads_values(checkpoint: Checkpoint, values: bool, original: Checkpoint | None) -> bool:
    """An original implies `values`, except on the Hub, where that would download everything a second time."""
    return values or (original is not None and checkpoint.base.source.path is not None)


def mend_faults(
    checkpoint: Checkpoint, values: bool, original: Checkpoint | None, jobs: int | None, bar: ByteBar = no_bar
) -> tuple[Checkpoint, list[Finding], list[Finding]]:
    """The mended checkpoint, the faults that are mended, and those that remain."""
    from ckpt_surgeon.passes import repair as repairing

    in_values = _faults_in_values(checkpoint, jobs, bar) if repair_reads_values(checkpoint, values, original) else []
    return repairing.repair(checkpoint, in_values, original)


def open_despite_damage(source: Location | Checkpoint) -> Checkpoint:
    return _opened(source) if isinstance(source, Checkpoint) else tolerant_checkpoint(take_inventory(source))


def _opened(source: Location | Checkpoint) -> Checkpoint:
    """The result of passes gets the quantization config that saving would give it."""
    if not isinstance(source, Checkpoint):
        return open_checkpoint(source)
    if source.opened_as is None:
        return source
    declared = declare(source)
    if declared.config == declared.original.config:
        return declared
    return declared.changed(config=dialect_of(declared).completed(declared.config, declared.dtype))
