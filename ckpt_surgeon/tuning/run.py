"""The plan of a tuning, and its rounds of training. A round is kept only if held-out text gains from it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from math import prod
from random import Random
from typing import Any, NamedTuple

import msgspec
import torch

from ckpt_surgeon.calibration.own_text import Writer
from ckpt_surgeon.calibration.sample import Sample, own_windows, sample_of
from ckpt_surgeon.calibration.scratch import Scratch
from ckpt_surgeon.checkpoint import Checkpoint, Tuning
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.operations import from_array
from ckpt_surgeon.core.text import OWN_TEXT
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.evaluation.prediction import AnyModel, Prediction, batches_for, model_for, predict
from ckpt_surgeon.runtime.device import choose_device, fastest_arithmetic, run_facts
from ckpt_surgeon.runtime.memory import require_memory, state_bytes, store_needs, total, working_bytes
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.resident import Room, find_room
from ckpt_surgeon.runtime.source import dtype_of, open_runnable, require_finite
from ckpt_surgeon.runtime.windows import Batch, batched, require_same_vocabulary
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.tuning import gains
from ckpt_surgeon.tuning.student import Score, Student
from ckpt_surgeon.workers import AdvanceShare, ShareBar, scaled

STAGE = "tuned"
_TOKENS = {"cpu": 32_768, "cuda": 262_144}  # by default
# Each doubling of the text takes about 3% more off the KL, and a GPU has the time for that if the model is small.
_SMALL_MODEL_BYTES, _TOKENS_FOR_SMALL_MODEL = 4 << 30, 1_048_576
_TOKENS_IN_STEP = (512, 4096)
_STEPS = 64  # in a pass over the text, if the tokens in a step allow it
# A second pass gains nearly as much as twice the text, which takes longer to write. A CPU lacks the time for it.
_PASSES = {"cpu": 1, "cuda": 2}
_ROUNDS = 4
_MOST_HELD_OUT = 8192  # tokens
_FEWEST_WINDOWS = 4
# A smaller gain in KL, or loss of acceptance, is within the noise of the held-out text.
_LEAST_GAIN, _ACCEPTANCE_TOLERANCE = 0.01, 0.001
_FIRST_OWN_WINDOW = 1 << 20  # Rounding has used those from 0 on.
_LOADING_SHARE = 0.05


class Progress(msgspec.Struct):
    """What a run has reached after some rounds. The manifest gets the last."""

    before: Score
    after: Score
    rounds: int = 0
    rounds_kept: int = 0


class Job(NamedTuple):
    """A tuning that has been planned from the headers."""

    teacher: AnyModel
    sample: Sample
    parts: dict[str, str]  # that it changes, by module
    scratch_bytes: int
    remarks: list[Remark]

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the result, beside the two checkpoints."""
        method = {"method": "scales, norms and routers by KL", "method_version": 2, "rates": gains.RATES}
        method["passes"] = _PASSES[self.teacher.arithmetic.device.type]
        original = {"original": self.teacher.checkpoint.base.source.name}
        return method | original | self.sample.facts | run_facts(self.teacher.arithmetic)


def plan_job(checkpoint: Checkpoint, tuning: Tuning) -> Job:
    """Read the text and the headers, and refuse whatever they show to be wrong or too large."""
    source, original = open_runnable(checkpoint), open_runnable(tuning.original)
    device = choose_device(tuning.data.device)
    arithmetic = fastest_arithmetic(device, dtype_of(original))
    model, teacher = model_for(source, arithmetic, drafts=1), model_for(original, arithmetic, drafts=0)
    if not isinstance(model, Model):
        raise SurgeonError(f"{source.label} has a format that is not decoded here, so it cannot be tuned.")
    require_same_vocabulary(source, original)
    sample = sample_of(original, tuning.data, tuning.data.tokens or _usual_tokens(tuning, device))
    sample = sample._replace(own=range(_FIRST_OWN_WINDOW, _FIRST_OWN_WINDOW + len(sample.own)))
    training, _ = _divided(sample)

    parts = dict(_tuned_parts(model))
    gain_count = sum(prod(source.modules[name].parts[part].shape) for name, part in parts.items())
    kept = store_needs(sample.tokens * teacher.config.hidden_size * arithmetic.dtype.itemsize)
    streamed = store_needs(sample.tokens * state_bytes(teacher.config, arithmetic))
    needs = total(teacher.needs(batches_for(teacher, sample.planned)), kept, streamed)
    require_memory(f"Running {original.label}", needs, arithmetic)
    _find_room(model, _batches(sample.planned, training), gain_count)
    if sample.own:
        Writer(original, device, len(sample.own), source)  # only for its refusals
    remarks = list(map(Remark.warning, sample.text.warnings))
    if rounded := [m for m in original.modules.values() if m.scheme.codec.is_integer and m.scheme.bits < 8]:
        text = f"The original, {original.label}, has {rounded[0].label} layers itself, and tuning learns their errors."
        remarks.append(Remark.warning(f"{text} Give the 16-bit or FP8 model, if there is one."))
    if not sample.windows and any(facts.get("text_starts") for facts in manifest.calibrations(source)):
        text = f"{source.label} was calibrated on a text. Tuning without that text gains on others, and can lose on it."
        remarks.append(Remark.warning(f"{text} To keep both, give it as `calibration`, and `calibration=self` too."))
    if source.mtp_modules and not model.mtp_head:
        remarks.append(Remark.note(f"The MTP head is not tuned, because {model.why_no_drafts}."))
    return Job(teacher, sample, parts, needs.scratch + gains.BYTES_PER_GAIN * gain_count, remarks)


def _usual_tokens(tuning: Tuning, device: torch.device) -> int:
    """More of the model's own text would leave a user's text beside it too small a share."""
    if device.type == "cuda" and tuning.original.nbytes <= _SMALL_MODEL_BYTES and tuning.data.text == (OWN_TEXT,):
        return _TOKENS_FOR_SMALL_MODEL
    return _TOKENS[device.type]


def _tuned_parts(model: Model) -> Iterator[tuple[str, str]]:
    names = [name for each in (*model.layer_names, model.outer_names, model.lm_head_names) for name in each]
    for weights, own in [
        (model.weights, names),
        *([(model.mtp_head.weights, model.mtp_head.names)] if model.mtp_head else []),
    ]:
        for piece in (piece for name in own for piece in weights.placement.pieces.get(name, ())):
            if part := gains.tuned_part(piece.value):
                yield piece.value.module.name, part


def _find_room(model: Model, batches: Sequence[Batch], gain_count: int) -> Room:
    config, arithmetic = model.config, model.arithmetic
    lm_head = config.vocab_size * config.hidden_size * arithmetic.dtype.itemsize
    largest = max(model.weights.memory(names).decoded for names in model.layer_names)
    inputs = len(model.layers) * max(batch.ids.numel() for batch in batches) * state_bytes(config, arithmetic)
    # The original's LM head and two gradients of ours; a layer's gradient and its product with the weights; the logits.
    logits = 8 * 4 * min(arithmetic.band_logits, max(batch.ids.numel() for batch in batches) * config.vocab_size)
    working = 3 * lm_head + 2 * largest + logits + inputs + gains.BYTES_PER_GAIN * gain_count
    return find_room(model, f"Tuning {model.name}", working, working_bytes(config, batches))


def _divided(sample: Sample) -> tuple[list[int], list[int]]:
    """The numbers of the windows to train on, and of those that are held out. A repeated window is used once."""
    distinct = {tuple(window.tolist()): number for number, window in enumerate(sample.windows) if len(window) > 1}
    numbers = [*distinct.values(), *range(len(sample.windows), len(sample.windows) + len(sample.own))]
    if len(numbers) < _FEWEST_WINDOWS:
        raise SurgeonError(
            f"Tuning needs at least {_FEWEST_WINDOWS} windows of text, to hold one out, and has {len(numbers)}. "
            "Give `calibration_tokens=2048` or more, and a text of that length or `calibration=self`."
        )
    Random(0).shuffle(numbers)
    held = max(1, min(len(numbers) // 8, len(numbers) * _MOST_HELD_OUT // sample.tokens))
    return numbers[held:], numbers[:held]


def _batches(windows: Sequence[torch.Tensor], numbers: Sequence[int], seed: int = 0) -> list[Batch]:
    """In a random order. Each batch knows its windows by their numbers among all."""
    numbers = Random(seed).sample(numbers, len(numbers))
    chosen, (fewest, most) = [windows[number] for number in numbers], _TOKENS_IN_STEP
    batches = batched(chosen, min(most, max(fewest, sum(map(len, chosen)) // _STEPS)))
    Random(seed).shuffle(batches)
    return [batch._replace(windows=[numbers[index] for index in batch.windows]) for batch in batches]


def tune(job: Job, checkpoint: Checkpoint, scratch: Scratch, bar: ShareBar) -> None:
    """Save the tuned tensors in the scratch folder, unless it has them. `checkpoint` has all its values by now."""
    if scratch.has_finished(STAGE):
        return
    arithmetic, windows = job.teacher.arithmetic, job.sample.with_chats
    if job.sample.own:
        writer = Writer(job.teacher.checkpoint, arithmetic.device, len(job.sample.own), checkpoint)
        windows = windows + own_windows(writer, job.sample.own, scratch, bar)
    to_train_on, to_hold_out = _divided(job.sample)
    passes = range(_PASSES[arithmetic.device.type])
    training = [batch for seed in passes for batch in _batches(windows, to_train_on, seed)]
    held_out = _batches(windows, to_hold_out)
    with bar("Running the original") as advance:
        teacher = predict(job.teacher, windows, advance=advance)

    model = Model(checkpoint, arithmetic, with_mtp_head=True)
    room = _find_room(
        model, training, sum(checkpoint.modules[name].parts[part].size for name, part in job.parts.items())
    )
    with closing(teacher), bar("Tuning") as advance, model.running(None, smaller="`calibration_tokens`"):
        student = Student(model, room, scaled(advance, _LOADING_SHARE))
        progress = _train(student, teacher, training, held_out, scratch, scaled(advance, 1 - _LOADING_SHARE))
        tuned = {
            module.tensor_name(part): from_array(values, module.name)
            for each in student.gains
            for module, part, values in each.stored_tensors()
        }
    scratch.write(STAGE, tuned, progress)


def _train(
    student: Student,
    teacher: Prediction,
    training: list[Batch],
    held_out: list[Batch],
    scratch: Scratch,
    advance: AdvanceShare,
) -> Progress:
    """Leave the student with its best gains. The rate falls to 0, and is halved by each round that gains nothing."""

    def wanted(batch: Batch) -> torch.Tensor:
        return torch.cat([teacher.hidden[window] for window in batch.windows])

    score = partial(student.score, held_out, teacher.lm_head, wanted)
    rounds = min(_ROUNDS, len(training))
    stages = [f"round-{number}" for number in range(rounds)]
    if saved := next(filter(scratch.has_finished, reversed(stages)), None):
        progress = scratch.notes(saved, Progress)
        best = [tensor.torch() for tensor in scratch.read(saved).values()]
    else:
        before = score()
        require_finite(torch.tensor(before.kl), "The original or the quantized model")
        progress, best = Progress(before, before), [each.logarithms.clone() for each in student.gains]
    advance(progress.rounds / rounds)

    while True:
        for each, logarithms in zip(student.gains, best, strict=True):
            each.start_from(logarithms)
        failures = progress.rounds - progress.rounds_kept
        if progress.rounds == rounds or failures == _ROUNDS - 1:
            advance(1 - progress.rounds / rounds)
            return progress
        first, last = (len(training) * number // rounds for number in (progress.rounds, progress.rounds + 1))
        for step in range(first, last):
            rate = (1 - step / len(training)) / 2**failures
            student.step(training[step], teacher.lm_head, wanted(training[step]), rate)
            advance(1 / len(training))
        if _is_better(found := score(), progress):
            progress.after, progress.rounds_kept = found, progress.rounds_kept + 1
            best = [each.logarithms.clone() for each in student.gains]
        tensors = {str(number): from_array(logarithms, "gains") for number, logarithms in enumerate(best)}
        progress.rounds += 1
        scratch.write(stages[progress.rounds - 1], tensors, progress)
        if progress.rounds > 1:
            scratch.discard(stages[progress.rounds - 2])


def _is_better(found: Score, progress: Progress) -> bool:
    before = progress.before
    keeps_drafts = (found.acceptance or 0) >= (before.acceptance or 0) - _ACCEPTANCE_TOLERANCE
    return found.kl < min(progress.after.kl, before.kl * (1 - _LEAST_GAIN)) and keeps_drafts


def report(scratch: Scratch) -> tuple[dict[str, Any], list[Remark]]:
    """What a finished tuning gained: for the manifest, and in words."""
    progress = scratch.notes(STAGE, Progress)
    before, after = progress.before, progress.after
    facts: dict[str, Any] = {
        "kl_before": before.kl,
        "kl_after": after.kl,
        "rounds": progress.rounds,
        "rounds_kept": progress.rounds_kept,
    }
    facts |= {"mtp_acceptance_before": before.acceptance, "mtp_acceptance_after": after.acceptance}
    if not progress.rounds_kept:
        text = f"Tuning gained nothing on held-out text, where KL is {before.kl:#.3g}. All values stay as they were."
        return facts, [Remark.warning(text)]
    text = (
        f"Tuning lowered the held-out KL by {1 - after.kl / before.kl:.0%}, from {before.kl:#.3g} to {after.kl:#.3g}."
    )
    text += " Another kind of text may gain less."
    if before.acceptance is not None and after.acceptance is not None:
        text += f" MTP acceptance went from {before.acceptance:.1%} to {after.acceptance:.1%}."
    return facts, [Remark.note(text)]
