"""One run over a text that rounds all modules that wait for calibration: the layers, the LM head, the MTP head.

Two streams of hidden states go through the layers: the original model's, and that of the model rounded so far.
Modules that are quantized without data are quantized in both.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.calibration.matrices import Projection, find_projections, solving_bytes, watch
from ckpt_surgeon.calibration.own_text import Writer
from ckpt_surgeon.calibration.rounding import Results, find_last_matrix, round_projection
from ckpt_surgeon.calibration.sample import Sample, own_windows, sample_of, wanted_tokens
from ckpt_surgeon.calibration.scratch import Scratch
from ckpt_surgeon.calibration.solver import METHOD
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import pending, weights
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.core.text import Calibration
from ckpt_surgeon.runtime.decoding import Reader, stack_of
from ckpt_surgeon.runtime.device import choose_device, fastest_arithmetic, run_facts
from ckpt_surgeon.runtime.memory import Needs, require_memory, state_bytes, store_needs, total, working_bytes
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.mtp_head import MtpHead
from ckpt_surgeon.runtime.source import dtype_of, open_runnable
from ckpt_surgeon.runtime.stream import STREAM_BYTES, Stream
from ckpt_surgeon.runtime.windows import Batch, batched
from ckpt_surgeon.units import counted
from ckpt_surgeon.workers import AdvanceShare, ShareBar, scaled

# The MTP head sees the trunk's states at its first draft, and its own at later ones.
_DRAFTS = 2


class Stage(NamedTuple):
    """The projections of one decoder layer, of the LM head or of the MTP head, which are rounded and saved together."""

    name: str
    projections: list[Projection]

    @property
    def modules(self) -> list[Module]:
        return [member.module for projection in self.projections for member in projection.members]

    @property
    def headers(self) -> dict[str, Tensor]:
        """The tensors that it is to compute, by name."""
        parts = ((module, pending.awaited_parts(module)) for module in self.modules)
        return {module.tensor_name(part): tensor for module, awaited in parts for part, tensor in awaited.items()}


class Job(NamedTuple):
    """A calibration that has been planned from the headers."""

    model: Model
    sample: Sample
    own_text: Callable[[Scratch, ShareBar], list[torch.Tensor]]  # gives the windows that the model is to write
    stages: list[Stage]  # one for each decoder layer, then the LM head's and the MTP head's. Some may be empty.
    unreachable: list[Module]  # waiting modules whose inputs no run can see
    scratch_bytes: int  # of the results and of hidden states
    remarks: list[Remark]

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the result, beside the checkpoint."""
        return METHOD | self.sample.facts | run_facts(self.model.arithmetic)

    @property
    def stage_names(self) -> list[str]:
        return [stage.name for stage in self.stages if stage.projections]


def plan_job(checkpoint: Checkpoint, calibration: Calibration, waiting: Sequence[Module], is_tuned: bool) -> Job:
    """Read the text and the headers, and refuse whatever they show to be wrong or too large."""
    unrounded = {module.name: weights.unrounded(module, checkpoint.dtype) for module in waiting}
    source = open_runnable(checkpoint.changed(modules={**checkpoint.modules, **unrounded}))
    device = choose_device(calibration.device)
    arithmetic = fastest_arithmetic(device, dtype_of(source))
    wanted = calibration.tokens or wanted_tokens(waiting, checkpoint.settings, is_tuned or arithmetic.on_gpu)
    sample = sample_of(source, calibration, wanted)
    model = Model(source, arithmetic, with_mtp_head=any(module.place.mtp for module in waiting))

    by_name, mtp_head = {module.name: module for module in waiting}, model.mtp_head
    stages = [
        Stage(f"layer-{n}", find_projections(model.weights, names, by_name))
        for n, names in enumerate(model.layer_names)
    ]
    stages.append(Stage("lm-head", find_projections(model.weights, model.lm_head_names, by_name)))
    stages.append(Stage("mtp", find_projections(mtp_head.weights, mtp_head.names, by_name) if mtp_head else []))
    reached = {module.name for stage in stages for module in stage.modules}
    needs = _needs(model, _batches(model, sample.planned), stages, sample.tokens)
    if reached:
        require_memory(f"Calibrating {model.name}", needs, arithmetic)
    unreachable = [module for module in waiting if module.name not in reached]
    remarks = list(_remarks_on(sample, waiting, wanted))
    scratch_bytes = needs.scratch + sum(tensor.nbytes for stage in stages for tensor in stage.headers.values())
    if calibration.written or not sample.own:
        written = list(map(torch.tensor, calibration.written))
        return Job(model, sample, lambda *_: written, stages, unreachable, scratch_bytes, remarks)
    # After `fit`'s passes the source writes, as it does in `fit` itself. So a recipe rounds on the same text.
    is_only_rounded = all(step.name in ("quantize", "take", "fit") for step in source.steps)
    writer = Writer(source.original if is_only_rounded else source, device, len(sample.own))
    return Job(model, sample, partial(own_windows, writer, sample.own), stages, unreachable, scratch_bytes, remarks)


def _batches(model: Model, windows: Sequence[torch.Tensor]) -> list[Batch]:
    """A batch keeps its size in bytes, since a larger one no longer fits a CPU's cache."""
    elements = model.arithmetic.batch_elements * dtype_of(model.checkpoint).itemsize // model.arithmetic.dtype.itemsize
    return batched(windows, elements // model.config.hidden_size)


def _needs(model: Model, batches: list[Batch], stages: list[Stage], tokens: int) -> Needs:
    arithmetic, freed = model.arithmetic, working_bytes(model.config, batches)
    solving = max(
        solving_bytes(stage.projections, tokens * (_DRAFTS if stage is stages[-1] else 1), arithmetic, freed)
        for stage in stages
    )
    results = max(sum(module.nbytes for module in stage.modules) for stage in stages)
    positions = sum(batch.ids.numel() for batch in batches)
    stream = store_needs(positions * state_bytes(model.config, arithmetic), STREAM_BYTES)
    return total(model.needs(batches), stream, stream, Needs(solving, 2 * results, 0))


def _remarks_on(sample: Sample, waiting: Sequence[Module], wanted: int) -> Iterator[Remark]:
    yield from map(Remark.warning, sample.text.warnings)
    widest = max(module.shape[1] for module in waiting)
    if sample.tokens < min(widest, wanted):
        yield Remark.warning(
            f"{sample.text.name} has {counted(sample.tokens, 'token')}, fewer than the widest layer has inputs "
            f"({widest:,}). The result will be little better than without data. Give about {wanted:,}."
        )
    elif sample.tokens < wanted:
        yield Remark.note(f"{sample.text.name} has {sample.tokens:,} tokens. Up to {wanted:,} would be used.")


def calibrate(job: Job, scratch: Scratch, bar: ShareBar) -> None:
    """Round and save the stages that the scratch folder lacks."""
    if left := [name for name in job.stage_names if not scratch.has_finished(name)]:
        windows = job.sample.with_chats + job.own_text(scratch, bar)
        batches = _batches(job.model, job.sample.with_more_beginnings(windows))
        with bar("Calibrating") as advance:
            _round_stages(job, left, batches, scratch, advance)


def _round_stages(job: Job, left: list[str], batches: list[Batch], scratch: Scratch, advance: AdvanceShare) -> None:
    """The streams must pass through the finished stages too."""
    model, (*_, lm_head, mtp) = job.model, job.stages
    advance = scaled(advance, 1 / ([stage.name for stage in job.stages].index(left[-1]) + 1))

    with model.running(batches, smaller="`calibration_tokens`") as run, scratch.writing() as write_later:

        def write(stage: Stage, results: Results) -> None:
            write_later(stage.name, stage.headers, results.tally, results.pieces)

        original, rounded = (run.stream(STREAM_BYTES, scratch.root) for _ in range(2))
        for number in run.layers():
            name, projections = stage = job.stages[number]
            if name in left:
                write(
                    stage, _round_decoder_layer(model.layers[number], projections, batches, original, rounded, advance)
                )
            else:
                for batch in range(len(batches)):
                    original.step(batch)
                _put_saved(stage, model, scratch)
                advance(1)
            if name == left[-1]:
                return
            for batch in range(len(batches)):
                rounded.step(batch)

        original.require_separable_end()
        if lm_head.name in left:
            with model.weights.loaded(model.lm_head_names):
                write(lm_head, _round_lm_head(lm_head.projections[0], batches, original, rounded))
        advance(1)
        if model.mtp_head and mtp.name in left:
            with model.mtp_head.weights.loaded(model.mtp_head.names):
                draft, draft_original = (
                    partial(_draft, model.mtp_head, batches, stream) for stream in (rounded, original)
                )
                write(mtp, _watch_and_round(mtp.projections, batches, draft, draft_original, advance))


def _round_decoder_layer(
    decoder_layer: torch.nn.Module,
    projections: list[Projection],
    batches: list[Batch],
    original: Stream,
    rounded: Stream,
    advance: AdvanceShare,
) -> Results:
    """Round its projections. The original stream moves on, and the rounded one stays before the decoder layer."""
    last = find_last_matrix(decoder_layer, projections, partial(rounded.try_step, len(batches) - 1))
    if not last:
        return _watch_and_round(projections, batches, rounded.try_step, original.step, advance, stop_early=True)
    # The last matrix makes up for the drift, so the others are rounded on the original model's inputs.
    results = _watch_and_round(
        [projection for projection in projections if projection is not last], batches, original.step, None, advance
    )
    for number, batch in enumerate(batches):
        last.add_as_last(partial(rounded.try_step, number), original.last_output(number), batch.used)
    round_projection(last, results)
    return results


def _round_lm_head(projection: Projection, batches: list[Batch], original: Stream, rounded: Stream) -> Results:
    """Round the LM head on its inputs. It is not run itself."""
    for number, batch in enumerate(batches):
        projection.add([rounded.lm_head_input(number)], original.lm_head_input(number), batch.used)
    results = Results.empty()
    round_projection(projection, results)
    return results


def _draft(mtp_head: MtpHead, batches: list[Batch], stream: Stream, batch: int) -> None:
    for _ in mtp_head.states(stream, batch, batches[batch].ids, stream.lm_head_input(batch), _DRAFTS):
        pass


def _watch_and_round(
    projections: list[Projection],
    batches: list[Batch],
    run: Callable[[int], object],
    run_original: Callable[[int], object] | None,
    advance: AdvanceShare,
    stop_early: bool = False,
) -> Results:
    """`run` gives the projections their inputs for a batch. With `run_original`, the drift of those is corrected."""
    for number, batch in enumerate(batches):
        watch(projections, batch.used, partial(run, number), run_original and partial(run_original, number), stop_early)
        advance(0.5 / len(batches))
    results = Results.empty()
    for projection in projections:
        round_projection(projection, results, scaled(advance, 0.5 / len(projections)))
    advance(0 if projections else 0.5)
    return results


def _put_saved(stage: Stage, model: Model, scratch: Scratch) -> None:
    """Give the model the weights that an earlier run rounded a stage to. They decode to exactly what it had then."""
    if not stage.projections:
        return
    tensors, coded = scratch.read(stage.name), []
    for module in stage.modules:
        parts = {part: tensors[module.tensor_name(part)] for part in pending.awaited_parts(module)}
        complete = module.with_parts(**parts)
        coded.append(complete.scheme.codec.coded(complete) or complete.weight)
    views = [member.weight(model.weights) for projection in stage.projections for member in projection.members]
    reader = Reader((), pinned=model.arithmetic.on_gpu)
    stacks = [stack_of([weight], reader) for weight in coded]
    reader.read()
    for stack, view in zip(stacks, views, strict=True):
        stack.decode_into(view[None])
