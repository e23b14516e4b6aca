"""Calibration as a step of saving: planned from the headers, and run before the first shard is written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from math import sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpt_surgeon import runtime
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import pending, weights
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.runtime import AdvanceShare
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.write import destination
from ckpt_surgeon.storage.write.plan import Plan
from ckpt_surgeon.storage.write.scratch import Measures, Scratch
from ckpt_surgeon.units import counted
from ckpt_surgeon.version import VERSION

if TYPE_CHECKING:
    from ckpt_surgeon.runtime.calibration.run import CalibrationRun


class Outcome(NamedTuple):
    plan: Plan  # with every tensor ready to be written
    report: dict[str, Any]  # empty if nothing was calibrated
    remarks: list[Remark]


def plan_run(checkpoint: Checkpoint) -> CalibrationRun | None:
    """None if no module waits for calibration."""
    if not checkpoint.calibration:
        return None
    for module in checkpoint.modules.values():
        pending.require_untouched(module)
    if not (waiting := [module for module in checkpoint.modules.values() if pending.source_of(module)]):
        return None
    runtime.require_libraries()
    from ckpt_surgeon.runtime.calibration.run import CalibrationRun

    return CalibrationRun(checkpoint, waiting)


def rounded_without_data(checkpoint: Checkpoint, modules: list[Module]) -> Checkpoint:
    """For modules that wait for calibration, but whose inputs no run can see."""
    encoded = []
    for group in fused_groups(modules):
        scheme, sources = group[0].scheme, [weights.unrounded(module, checkpoint.dtype) for module in group]
        encoded += weights.encode(sources, Encoding(scheme.codec, scheme.bits, scheme.block), checkpoint.dtype)
    names = some([module.name for module in modules], 2)
    warning = Remark.warning(f"Rounded without data, since transformers' code does not show their inputs: {names}.")
    return checkpoint.edit("round_without_data", put=encoded).with_remarks(warning)


def remarks_on_text(run: CalibrationRun, checkpoint: Checkpoint) -> Iterator[Remark]:
    sample, path = run.sample, run.sample.text.name
    yield from map(Remark.warning, sample.text.warnings)
    widest = max(module.shape[1] for stage in run.stages for module in stage.modules)
    if sample.tokens < min(widest, run.wanted_tokens):
        yield Remark.warning(
            f"{path} has {counted(sample.tokens, 'token')}, fewer than the widest layer has inputs ({widest:,}). "
            f"The result will be little better than without data. Give about {run.wanted_tokens:,}."
        )
    elif sample.tokens < run.wanted_tokens:
        yield Remark.note(f"{path} has {sample.tokens:,} tokens. Up to {run.wanted_tokens:,} would be used.")


@dataclass
class CalibratedPlan(Plan):
    """A plan whose shards hold tensors that `run` has yet to compute."""

    run: CalibrationRun

    @property
    def scratch_bytes(self) -> int:
        stored = sum(tensor.nbytes for stage in self.run.stages for tensor in stage.headers.values())
        return stored + self.run.spilled_bytes

    def missing_scratch_bytes(self, output: Path) -> int:
        return max(0, self.scratch_bytes - destination.bytes_held(self._scratch(output).folder))

    def inspect_scratch(self, output: Path) -> list[Remark]:
        """Refuse a scratch folder that cannot be used, and say what an earlier run has left there."""
        scratch, stages = self._scratch(output), self.run.stages
        destination.protect_inputs(scratch.folder, self.sources)
        assert self.checkpoint.calibration
        for text in self.checkpoint.calibration.text:
            destination.protect_file(Path(text), output)
        scratch.require_own()
        if done := sum(scratch.has_own_receipt(stage.name) for stage in stages):
            return [Remark.note(f"Resuming: an earlier run calibrated {done} of {len(stages)} layers.")]
        if scratch.has_receipts():
            text = f"{scratch.folder} holds layers from a run with other inputs, settings or threads. This run replaces"
            return [Remark.warning(f"{text} them one by one. To keep them, stop it and repeat the earlier command.")]
        return []

    @contextmanager
    def carried_out(self, output: Path, advance: AdvanceShare) -> Iterator[Outcome]:
        """The scratch folder lasts while the block writes the output, and beyond if that fails."""
        scratch, stages = self._scratch(output), self.run.stages
        with scratch.held():
            finished = {stage.name for stage in stages if scratch.finished(stage.name)}
            self.run.round(scratch, finished, advance)

            tensors = {name: t for stage in stages for name, t in scratch.read(stage.name, stage.headers).items()}
            shards = [
                replace(shard, tensors=[(name, tensors.get(name, tensor)) for name, tensor in shard.tensors])
                for shard in self.shards
            ]
            report = _report([scratch.measures(stage.name) for stage in stages])
            ready = Plan(self.checkpoint, shards, self.files, self.accounts | {"calibration": report}, self.remarks)
            yield Outcome(ready, report, list(_remarks_on(report)))

    def _scratch(self, output: Path) -> Scratch:
        return Scratch(output, self._key)

    @cached_property
    def _key(self) -> str:
        key = [VERSION, self.run.settings, self.checkpoint.config, [shard.fingerprint() for shard in self.shards]]
        return sha256(jsonfile.dump({"key": key})).hexdigest()


def completed(plan: Plan, output: Path) -> AbstractContextManager[Outcome]:
    """Any plan, with all its tensors ready to be written."""
    if isinstance(plan, CalibratedPlan):
        return plan.carried_out(output, lambda share: None)
    return nullcontext(Outcome(plan, {}, []))


def _report(by_stage: list[Measures]) -> dict[str, Any]:
    """A role's error is the mean over its layers, since the size of the outputs grows with depth."""
    errors: dict[str, list[float]] = {}
    for measures in by_stage:
        for role, (error, size) in measures.squares.items():
            errors.setdefault(role, []).append(sqrt(error / size) if size else 0.0)
    return {
        "output_error": {role: float(f"{sum(values) / len(values):.3g}") for role, values in errors.items()},
        "experts": sum(measures.experts for measures in by_stage),
        "experts_with_few_tokens": sum(measures.experts_with_few_tokens for measures in by_stage),
        "experts_without_tokens": sum(measures.experts_without_tokens for measures in by_stage),
        "never_run": [name for measures in by_stage for name in measures.never_run],
    }


def _remarks_on(report: dict[str, Any]) -> Iterator[Remark]:
    yield Remark.note(f"Calibrated: {', '.join(report['output_error'])}. To score that, run 'eval' on another text.")
    if report["never_run"]:
        yield Remark.warning(
            f"Rounded without data, since the text never reached them: {some(report['never_run'], 2)}."
        )
    if report["experts"]:
        few, none = report["experts_with_few_tokens"], report["experts_without_tokens"]
        text = f"Of {counted(report['experts'], 'expert')}, {few:,} saw few tokens and {none:,} saw none."
        advice = " Those gain less. A longer or more varied text helps, with higher `calibration_tokens`."
        yield Remark.note(text + (advice if few or none else ""))
