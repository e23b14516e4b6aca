"""Scoring candidates against a reference on a text, and warning of what the scores do not show."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import torch
from msgspec.structs import replace

from ckpt_surgeon import limits
from ckpt_surgeon.analysis.lineage import fingerprint
from ckpt_surgeon.analysis.speed import bytes_per_token
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.schemes import scheme_findings
from ckpt_surgeon.core.dtypes import TORCH_NAMES
from ckpt_surgeon.core.target import MOST_DRAFTS
from ckpt_surgeon.core.text import Text, Texts
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.evaluation import reference as files
from ckpt_surgeon.evaluation.answers import Answers
from ckpt_surgeon.evaluation.prediction import (
    AnyModel,
    Prediction,
    TokenScores,
    batches_for,
    model_for,
    predict_and_score,
)
from ckpt_surgeon.evaluation.reference import Description, Reference, SavedReference
from ckpt_surgeon.evaluation.scores import (
    NO_ACCEPTANCE,
    SAMPLED_POSITIONS,
    acceptance,
    kl_against,
    layer_errors,
    perplexity,
    position_spans,
    scored_tokens,
    scores,
)
from ckpt_surgeon.runtime.device import Arithmetic, choose_device, dtype_name
from ckpt_surgeon.runtime.memory import Needs, require_memory, require_space, state_bytes, store_needs, total
from ckpt_surgeon.runtime.source import dtype_of, open_runnable, text_config
from ckpt_surgeon.runtime.windows import Windows, windows_of
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.storage.write.destination import protect_file, protect_inputs
from ckpt_surgeon.texts.default import default_text
from ckpt_surgeon.texts.files import Location, locations_of
from ckpt_surgeon.texts.reading import characters_for, file_sha256, read_text
from ckpt_surgeon.version import VERSION
from ckpt_surgeon.workers import AdvanceShare, ShareBar, no_bar, scaled

Source = str | os.PathLike[str] | Checkpoint

_USELESS_ACCEPTANCE = 0.1


@dataclass(frozen=True)
class Settings:
    """The options of `eval`. With a saved reference, what is None here is taken from its file."""

    text: Texts | None = None
    context: int | None = None
    max_tokens: int | None = None
    device: str = "auto"
    dtype: str | None = None
    weights_only: bool = False
    drafts: int = 0
    by_layer: bool = False
    save_reference: Path | None = None
    score: str | None = None
    samples: int = 0

    def __post_init__(self) -> None:
        for name in ("context", "max_tokens"):
            if (count := getattr(self, name)) is not None and (type(count) is not int or count < 2):
                raise SurgeonError(f"`{name}` must be a whole number of at least 2, not {count!r}.")
        if type(self.drafts) is not int or not 0 <= self.drafts <= MOST_DRAFTS:
            raise SurgeonError(f"`drafts` must be a whole number up to {MOST_DRAFTS}, not {self.drafts!r}.")
        if type(self.samples) is not int or not 0 <= self.samples <= limits.SAMPLES:
            raise SurgeonError(f"`samples` must be a whole number up to {limits.SAMPLES}, not {self.samples!r}.")
        if self.score not in (None, "replies", "all"):
            raise SurgeonError(f"`score` must be replies or all, not {self.score!r}.")
        if self.dtype is not None and self.dtype not in TORCH_NAMES.values():
            raise SurgeonError(f"`dtype` must be one of {', '.join(TORCH_NAMES.values())}, not {self.dtype!r}.")


def open_models(
    reference: Source, candidates: Sequence[Source]
) -> tuple[Checkpoint | SavedReference, list[Checkpoint]]:
    is_saved = not isinstance(reference, Checkpoint) and user_path(reference).is_file()
    opened = SavedReference(user_path(str(reference))) if is_saved else open_runnable(reference)
    return opened, [open_runnable(candidate) for candidate in candidates]


def compare(
    base: Checkpoint | SavedReference, candidates: list[Checkpoint], settings: Settings, bar: ShareBar = no_bar
) -> dict[str, Any]:
    """The report that `eval --json` prints. Whatever headers can show to be wrong is refused before any model runs."""
    locations = () if settings.text is None else locations_of(settings.text)
    device = choose_device(settings.device)
    if isinstance(base, SavedReference):
        _require_saved_settings(base, settings)
        description, windows, checkpoints = base.description, base.windows, candidates
        text = _read(locations, description.max_tokens)
        base.require_same_input(candidates, text)
        warnings = []
    else:
        checkpoints, text = [base, *candidates], _read(locations, settings.max_tokens) or default_text()
        windows = windows_of(base, candidates, text, settings.context, settings.max_tokens, settings.score != "all")
        description = _description(base, text, windows, settings)
        warnings = [*windows.warnings, *_warnings_on_pairing(base, candidates)]
    arithmetic = Arithmetic(device, getattr(torch, description.dtype), not settings.weights_only)
    models = [model_for(checkpoint, arithmetic, settings.drafts) for checkpoint in checkpoints]
    _require_room(base, models, windows, settings)
    if settings.samples and not models:
        raise SurgeonError("`samples` needs a model, and a saved reference is none.")
    answers = Answers(models, windows, settings.samples) if settings.samples else None
    if settings.save_reference and isinstance(base, Checkpoint):
        protect_inputs(settings.save_reference, [each for checkpoint in checkpoints for each in checkpoint.sources])
        for location in locations:
            protect_file(Path(location), settings.save_reference)
        description = replace(description, fingerprint=fingerprint(base))  # This reads the whole model.
        files.require_replaceable(settings.save_reference, description, windows)
    for checkpoint in checkpoints:
        warnings += _warnings_on_model(checkpoint, text.starts if text else description.text_starts, locations)

    with bar("eval") as advance:
        advance = scaled(advance, 1 / max(1, len(models)))
        if isinstance(base, SavedReference):
            reference = base.load(device, settings.by_layer)
        else:
            reference = _run_reference(models.pop(0), description, windows, settings, advance)
        with closing(reference.prediction):
            if settings.save_reference:
                files.save_reference(settings.save_reference, reference, windows)
            runs = [_run_candidate(model, reference, windows, settings, advance) for model in models]

    for result, tokens, _ in runs[1:]:
        result["kl_against_first"] = kl_against(tokens.kl, runs[0][1].kl)
    report = {
        "text": text.name if text else description.text_name,
        "text_read_as": description.text_read_as,
        "max_tokens": description.max_tokens,
        "score": description.score,
        "tokens": scored_tokens(reference.loss),
        "text_tokens": windows.text_tokens,
        "windows": len(windows.tokens),
        "context": max(map(len, windows.tokens)),
        "dtype": description.dtype,
        "device": str(device),
        "version": VERSION,
        "drafts": settings.drafts,
        "reference": _reference_result(base, reference, settings.drafts),
        "candidates": [result for result, _, _ in runs],
        "samples": [],
    }
    try:
        report["samples"] = answers.write(bar) if answers else []
    except SurgeonError as error:
        warnings.append(f"There are no samples. {error}")
    if settings.drafts not in (0, description.drafts):
        how = f"with `drafts={description.drafts}`" if description.drafts else "without `drafts`"
        warnings.append(f"{base.label} was saved {how}, so it has no acceptance to show for {settings.drafts}.")
    of_runs = [*reference.prediction.warnings, *(text for _, _, texts in runs for text in texts)]
    return report | {
        "warnings": list(dict.fromkeys([*_warnings_on_scores(report, settings.context), *of_runs, *warnings]))
    }


def _read(locations: Sequence[Location], max_tokens: int | None) -> Text | None:
    return read_text(locations, characters_for(max_tokens) if max_tokens else None) if locations else None


def _description(base: Checkpoint, text: Text, windows: Windows, settings: Settings) -> Description:
    """What the headers and the text say of a reference."""
    return Description(
        version=files.VERSION,
        source=base.base.source.name,
        nbytes=base.nbytes,
        bytes_per_token=bytes_per_token(base),
        vocabulary_size=text_config(base).vocab_size,
        vocabulary_sha256=windows.vocabulary_sha256,
        text_name=text.short_name,
        text_read_as=text.read_as,
        text_sha256=text.sha256,
        text_starts=list(text.starts),
        score="replies" if windows.scored else "all",
        text_tokens=windows.text_tokens,
        context=windows.context,
        max_tokens=settings.max_tokens,
        dtype=settings.dtype or dtype_name(dtype_of(base)),
        rounding_skipped=settings.weights_only and any(module.scheme.activations for module in base.modules.values()),
        drafts=settings.drafts,
    )


def _run_reference(
    model: AnyModel, description: Description, windows: Windows, settings: Settings, advance: AdvanceShare
) -> Reference:
    by_layer = settings.by_layer or bool(settings.save_reference)
    prediction, tokens = predict_and_score(
        model, windows.tokens, None, settings.drafts, by_layer, advance, windows.scored
    )
    description = replace(
        description,
        rounds_activations=prediction.rounds_activations,
        acceptance=_acceptance(prediction, tokens, settings.drafts),
        logit_scale=prediction.lm_head.scale,
        logit_cap=prediction.lm_head.cap,
        head_rounding=prediction.lm_head.rounding,
    )
    return Reference(description, prediction, tokens.loss)


def _run_candidate(
    model: AnyModel, reference: Reference, windows: Windows, settings: Settings, advance: AdvanceShare
) -> tuple[dict[str, Any], TokenScores, list[str]]:
    """Run a candidate. Returns its part of the report, its scores for each token, and its warnings."""
    drafts, by_layer = settings.drafts, settings.by_layer
    prediction, tokens = predict_and_score(
        model, windows.tokens, reference.prediction, drafts, by_layer, advance, windows.scored
    )
    with closing(prediction):
        layers = layer_errors(reference.prediction.samples, prediction.samples) if by_layer else {}
    if layers is None:
        layers = dict.fromkeys(("by_layer", "first_difference", "largest_increase"))
        prediction.warnings.append(
            f"{model.name} differs from the reference in depth or width, so no layers are compared."
        )
    arrays = tokens.loss, reference.loss, tokens.kl, tokens.agreement
    result = {
        "source": model.name,
        "bytes": model.checkpoint.nbytes,
        "bytes_per_token": bytes_per_token(model.checkpoint),
        **scores(*arrays),
        "kl_against_first": None,
        "rounds_activations": prediction.rounds_activations,
        **_acceptance(prediction, tokens, drafts),
        **layers,
        "by_position": [where | scores(*arrays, span) for where, span in position_spans(reference.loss)],
    }
    return result, tokens, prediction.warnings


def _acceptance(prediction: Prediction, tokens: TokenScores, drafts: int) -> dict[str, Any]:
    return acceptance(prediction.drafts, tokens.choices) if drafts else {}


def _reference_result(base: Checkpoint | SavedReference, reference: Reference, drafts: int) -> dict[str, Any]:
    description = reference.description
    accepted = description.acceptance if drafts == description.drafts else NO_ACCEPTANCE
    return {
        "source": base.label,
        "saved_from": description.source if isinstance(base, SavedReference) else None,
        "bytes": description.nbytes,
        "bytes_per_token": description.bytes_per_token,
        **perplexity(reference.loss),
        "rounds_activations": description.rounds_activations,
        **(accepted if drafts else {}),
        "by_position": [where | perplexity(reference.loss, span) for where, span in position_spans(reference.loss)],
    }


def _require_saved_settings(saved: SavedReference, settings: Settings) -> None:
    description = saved.description
    if settings.save_reference:
        raise SurgeonError(f"{saved.label} is a saved reference already. Leave out `save_reference`.")
    for name in ("context", "max_tokens", "dtype", "score"):
        given, stored = getattr(settings, name), getattr(description, name)
        if given is not None and given != stored:
            how = f"without `{name}`" if stored is None else f"with `{name}={stored}`"
            raise SurgeonError(f"{saved.label} was saved {how}, not with `{name}={given}`. Leave that out.")
    if settings.weights_only and description.rounds_activations:
        raise SurgeonError(f"{saved.label} was saved with rounded activations. Save it with `weights_only`.")
    if description.rounding_skipped and not settings.weights_only:
        raise SurgeonError(f"{saved.label} was saved with `weights_only`. Give that here too.")


def _require_room(
    base: Checkpoint | SavedReference, models: list[AnyModel], windows: Windows, settings: Settings
) -> None:
    """Refuse a run that would lack memory or disk space. The reference's results stay while the others run."""
    held, scratch = Needs(base.lm_head_bytes if isinstance(base, SavedReference) else 0, 0, 0), 0
    for model in models:
        config, batches = model.config, batches_for(model, windows.tokens)
        tokens, state = sum(batch.ids.numel() for batch in batches), state_bytes(config, model.arithmetic)
        last_state = config.hidden_size * model.arithmetic.dtype.itemsize
        stages = config.num_hidden_layers + 1 if settings.by_layer or settings.save_reference else 0
        results = total(store_needs(tokens * last_state), store_needs(stages * SAMPLED_POSITIONS * state))
        needs = total(model.needs(batches), store_needs(tokens * state), results, held)
        if isinstance(base, SavedReference):
            needs = total(needs, results)
        elif model is models[0]:
            held = total(results, Needs(config.vocab_size * last_state, 0, 0))
        require_memory(model.name, needs, model.arithmetic)
        scratch = max(scratch, needs.scratch)
    require_space(Path(gettempdir()), scratch, "Hidden states need", "Set TMPDIR, or lower `max_tokens`.")
    if settings.save_reference:
        files.require_place(settings.save_reference, sum(held))


def _warnings_on_model(checkpoint: Checkpoint, starts: Sequence[str], locations: Sequence[Location]) -> Iterator[str]:
    """`starts` are those of the text that it is scored on."""
    # Weights are decoded here as they are stored, and an engine goes by the config. Saving mends a changed one's.
    findings = () if checkpoint.steps else scheme_findings(checkpoint)
    if codes := sorted({finding.code for finding in findings if finding.severity == "error"}):
        yield (
            f"{checkpoint.label} is scored as it is stored, but an engine may refuse or misread it "
            f"({', '.join(codes)}). Run 'ckpt-surgeon check' on it."
        )
    for facts in manifest.calibrations(checkpoint):
        if isinstance(known := facts.get("text_starts"), list):
            is_same_text = any(start in known for start in starts)
        else:
            is_same_text = facts.get("text_sha256", "") in map(file_sha256, locations)
        if is_same_text:
            yield (
                f"{checkpoint.label} was calibrated on this text, or on a part of it, so its scores are too good. "
                "Give another `text`."
            )


def _warnings_on_pairing(base: Checkpoint, candidates: Sequence[Checkpoint]) -> Iterator[str]:
    wanted = text_config(base).model_type
    for candidate in candidates:
        if (found := text_config(candidate).model_type) != wanted:
            yield f"{candidate.label} is another kind of model than the reference: {found}, not {wanted}."
        elif base.is_quantized and not candidate.is_quantized:
            yield f"The reference {base.label} is quantized, and {candidate.label} is not. The original goes first."


def _warnings_on_scores(report: dict[str, Any], context: int | None) -> Iterator[str]:
    """`context` is the one that was asked for."""
    drafts, windows = report["drafts"], report["windows"]
    if context and report["context"] < context:
        yield f"The text fills only {report['context']:,} of the {context:,} tokens of `context`."
    is_cut = report["max_tokens"] and report["max_tokens"] < report["text_tokens"]
    advice = "Raise `max_tokens`, or lower `context`." if is_cut else "Use more text, or a shorter `context`."
    if windows == 1:
        yield f"One window gives no confidence intervals. {advice}"
    elif windows < 10:
        yield f"Intervals from {windows} windows are rough. {advice}"
    if drafts and report["context"] < drafts + 2:
        yield f"No window has the {drafts + 2} tokens that `drafts={drafts}` needs."
    for result in (report["reference"], *report["candidates"]):
        by_position = result.get("mtp_acceptance_by_position")
        if by_position and by_position[0] < _USELESS_ACCEPTANCE:
            yield (
                f"{result['source']}: hardly any drafts are accepted, so its MTP head would slow decoding down. "
                "The head may come from another model, or have shifted norms."
            )
