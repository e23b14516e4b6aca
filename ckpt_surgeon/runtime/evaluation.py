"""Score candidates against a reference on a text."""

import gc
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import torch

from ckpt_surgeon.analysis.lineage import fingerprint
from ckpt_surgeon.analysis.step_bytes import bytes_per_token
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.dtypes import TORCH_NAMES
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.core.target import MOST_DRAFTS
from ckpt_surgeon.core.text import Text, Texts
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime import AdvanceShare, doubts
from ckpt_surgeon.runtime.acceptance import NO_ACCEPTANCE, acceptance
from ckpt_surgeon.runtime.arithmetic import Arithmetic, choose_device, dtype_name
from ckpt_surgeon.runtime.comparison import TokenScores, score_tokens
from ckpt_surgeon.runtime.cpu_products import fast_products
from ckpt_surgeon.runtime.failures import explained
from ckpt_surgeon.runtime.layer_samples import layer_errors
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.prediction import Prediction, Predictor
from ckpt_surgeon.runtime.reference import (
    VERSION,
    Description,
    Reference,
    SavedReference,
    require_place,
    require_replaceable,
    save_reference,
)
from ckpt_surgeon.runtime.resources import Needs, require_memory, require_space
from ckpt_surgeon.runtime.same_input import calibrated_on, input_of, require_saved_input
from ckpt_surgeon.runtime.scores import kl_against, perplexity, position_spans, scores
from ckpt_surgeon.runtime.states import spilled
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.storage.write.destination import protect_file, protect_inputs
from ckpt_surgeon.texts.default import default_text
from ckpt_surgeon.texts.files import Location, locations_of
from ckpt_surgeon.texts.reading import characters_for, read_text
from ckpt_surgeon.version import VERSION as PROGRAM_VERSION

Model = str | os.PathLike[str] | Checkpoint

# Of a model's part of the progress. The rest is scoring.
_LAYERS_SHARE = 0.8


@dataclass(frozen=True)
class Settings:
    """With a saved reference, what is None here is taken from its file."""

    text: Texts | None = None
    context: int | None = None
    max_tokens: int | None = None
    device: str = "auto"
    dtype: str | None = None
    weights_only: bool = False
    drafts: int = 0
    by_layer: bool = False
    save_reference: Path | None = None

    def __post_init__(self) -> None:
        for name in ("context", "max_tokens"):
            if (count := getattr(self, name)) is not None and (type(count) is not int or count < 2):
                raise SurgeonError(f"`{name}` must be a whole number of at least 2, not {count!r}.")
        if type(self.drafts) is not int or not 0 <= self.drafts <= MOST_DRAFTS:
            raise SurgeonError(f"`drafts` must be a whole number up to {MOST_DRAFTS}, not {self.drafts!r}.")
        if self.dtype is not None and self.dtype not in TORCH_NAMES.values():
            raise SurgeonError(f"`dtype` must be one of {', '.join(TORCH_NAMES.values())}, not {self.dtype!r}.")


class Evaluation:
    """Whatever can be refused without reading weights is refused when this is made. `run` does the long work."""

    def __init__(self, reference: Model, candidates: Sequence[Model], settings: Settings) -> None:
        self._settings, self._warnings = settings, list[str]()
        self._locations = () if settings.text is None else locations_of(settings.text)
        device = choose_device(settings.device)
        self._base: Predictor | SavedReference
        if not isinstance(reference, Checkpoint) and user_path(reference).is_file():
            saved = self._base = SavedReference(user_path(reference))
            self._require_saved_settings(saved)
            sources = [ModelSource.open(candidate) for candidate in candidates]
            text = _read(self._locations, saved.description.max_tokens)
            require_saved_input(saved, sources, text)
            self._windows, self._text_name = saved.windows, text.name if text else saved.description.text_name
            self._arithmetic = Arithmetic(device, getattr(torch, saved.description.dtype), not settings.weights_only)
        else:
            base, *sources = map(ModelSource.open, [reference, *candidates])
            text = self._text = _read(self._locations, settings.max_tokens) or default_text()
            self._input = input_of(base, sources, text, settings.context, settings.max_tokens)
            self._windows, self._text_name = self._input.windows, text.name
            self._warnings += [*self._input.warnings, *doubts.about_pairing(base, sources)]
            dtype = getattr(torch, settings.dtype) if settings.dtype else base.dtype
            self._arithmetic = Arithmetic(device, dtype, not settings.weights_only)
            self._base = self._predictor(base, settings.by_layer or bool(settings.save_reference))
        self._candidates = [self._predictor(source, settings.by_layer) for source in sources]
        self._require_resources()
        for predictor in self.predictors:
            self._warnings += doubts.about_declaration(predictor.source.checkpoint)
            starts = text.starts if text else saved.description.text_starts
            if calibrated_on(predictor.source.checkpoint, starts, self._locations):
                self._warnings.append(
                    f"{predictor.source.name} was calibrated on this text, or on a part of it, so its scores are too "
                    "good. Give another `text`."
                )

    @property
    def predictors(self) -> list[Predictor]:
        return [self._base, *self._candidates] if isinstance(self._base, Predictor) else self._candidates

    @property
    def inputs(self) -> list[Inventory]:
        return [inventory for predictor in self.predictors for inventory in predictor.source.checkpoint.sources]

    def run(self, advance: AdvanceShare = lambda share: None) -> dict[str, Any]:
        """The report that `eval --json` prints. `advance` is called with shares that add up to 1."""

        def advance_model(share: float) -> None:
            advance(share / len(self.predictors))

        base, settings = self._base, self._settings
        if isinstance(base, SavedReference):
            name, reference = str(base.path), base.load(self._arithmetic.device, settings.by_layer)
        else:
            name, reference = base.source.name, self._run_reference(base, advance_model)
        with closing(reference.prediction):
            if settings.save_reference:
                save_reference(settings.save_reference, reference, self._windows)
            measured = [self._run_candidate(each, reference, advance_model) for each in self._candidates]

        results = [result for result, _ in measured]
        for result, tokens in measured[1:]:
            result["kl_against_first"] = kl_against(tokens.kl, measured[0][1].kl)
        report = {
            "text": self._text_name,
            "text_read_as": reference.description.text_read_as,
            "max_tokens": reference.description.max_tokens,
            "tokens": sum(map(len, reference.loss)),
            "text_tokens": self._windows.text_tokens,
            "windows": len(self._windows.tokens),
            "context": max(map(len, self._windows.tokens)),
            "dtype": dtype_name(self._arithmetic.dtype),
            "device": str(self._arithmetic.device),
            "version": PROGRAM_VERSION,
            "drafts": settings.drafts,
            "reference": self._reference_result(name, reference),
            "candidates": results,
        }
        remarks = [remark.text for predictor in self.predictors for remark in predictor.remarks]
        warnings = [*doubts.about_scores(report, settings.context), *remarks, *self._warnings]
        return report | {"warnings": list(dict.fromkeys(warnings))}

    def _predictor(self, source: ModelSource, by_layer: bool) -> Predictor:
        return Predictor(source, self._windows.tokens, self._arithmetic, self._settings.drafts, by_layer)

    def _predict(
        self, predictor: Predictor, reference: Prediction | None, advance: AdvanceShare
    ) -> tuple[Prediction, TokenScores, dict[str, Any]]:
        gc.collect()  # Hooks put the last model's weights in reference cycles.
        name = predictor.source.name
        prediction = predictor.run(_scaled(advance, _LAYERS_SHARE))
        with explained(name, "score it"), torch.no_grad(), fast_products(self._arithmetic):
            windows, rest = self._windows.tokens, _scaled(advance, 1 - _LAYERS_SHARE)
            tokens = score_tokens(name, prediction, reference, windows, self._arithmetic, rest)
        for inventory in predictor.source.checkpoint.sources:
            inventory.source.confirm_unchanged()
        if prediction.drafts:
            return prediction, tokens, acceptance(prediction.drafts, tokens.choices)
        return prediction, tokens, NO_ACCEPTANCE if self._settings.drafts else {}

    def _run_reference(self, predictor: Predictor, advance: AdvanceShare) -> Reference:
        prediction, tokens, accepted = self._predict(predictor, None, advance)
        checkpoint, head, settings = predictor.source.checkpoint, prediction.head, self._settings
        description = Description(
            version=VERSION,
            source=checkpoint.base.source.name,
            nbytes=checkpoint.nbytes,
            bytes_per_token=bytes_per_token(checkpoint),
            vocabulary_size=predictor.source.text_config.vocab_size,
            vocabulary_sha256=self._input.vocabulary_sha256,
            text_name=self._text.short_name,
            text_read_as=self._text.read_as,
            text_sha256=self._text.sha256,
            text_starts=list(self._text.starts),
            text_tokens=self._windows.text_tokens,
            max_tokens=settings.max_tokens,
            rounds_activations=prediction.rounds_activations,
            drafts=settings.drafts,
            acceptance=accepted,
            logit_scale=head.scale,
            logit_cap=head.cap,
            head_rounding=head.rounding,
            **self._identity,
        )
        return Reference(description, prediction, tokens.loss)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """The part of the reference's description that decides its results, beside the tokens."""
        checkpoint, settings = self.predictors[0].source.checkpoint, self._settings
        declares_rounding = any(module.scheme.activations for module in checkpoint.modules.values())
        return {
            "fingerprint": fingerprint(checkpoint) if settings.save_reference else "",
            "context": self._input.context,
            "dtype": dtype_name(self._arithmetic.dtype),
            "rounding_skipped": settings.weights_only and declares_rounding,
        }

    def _reference_result(self, name: str, reference: Reference) -> dict[str, Any]:
        description, drafts = reference.description, self._settings.drafts
        accepted = description.acceptance if drafts else {}
        if drafts and drafts != description.drafts:
            accepted = NO_ACCEPTANCE
            how = f"with `drafts={description.drafts}`" if description.drafts else "without `drafts`"
            self._warnings.append(f"{name} was saved {how}, so it has no acceptance to show for {drafts}.")
        return {
            "source": name,
            "saved_from": description.source if isinstance(self._base, SavedReference) else None,
            "bytes": description.nbytes,
            "bytes_per_token": description.bytes_per_token,
            **perplexity(reference.loss),
            "rounds_activations": description.rounds_activations,
            **accepted,
            "by_position": [where | perplexity(reference.loss, span) for where, span in position_spans(reference.loss)],
        }

    def _run_candidate(
        self, predictor: Predictor, reference: Reference, advance: AdvanceShare
    ) -> tuple[dict[str, Any], TokenScores]:
        prediction, tokens, accepted = self._predict(predictor, reference.prediction, advance)
        source = predictor.source
        with closing(prediction):
            layers = layer_errors(reference.prediction.samples, prediction.samples) if self._settings.by_layer else {}
        if layers is None:
            layers = dict.fromkeys(("by_layer", "first_difference", "largest_increase"))
            self._warnings.append(
                f"{source.name} differs from the reference in depth or width, so no layers are compared."
            )
        arrays = tokens.loss, reference.loss, tokens.kl, tokens.agreement
        result = {
            "source": source.name,
            "bytes": source.checkpoint.nbytes,
            "bytes_per_token": bytes_per_token(source.checkpoint),
            **scores(*arrays),
            "kl_against_first": None,
            "rounds_activations": prediction.rounds_activations,
            **accepted,
            **layers,
            "by_position": [where | scores(*arrays, span) for where, span in position_spans(reference.loss)],
        }
        return result, tokens

    def _require_saved_settings(self, saved: SavedReference) -> None:
        settings, description = self._settings, saved.description
        if settings.save_reference:
            raise SurgeonError(f"{saved.path} is a saved reference already. Leave out `save_reference`.")
        for name in ("context", "max_tokens", "dtype"):
            given, stored = getattr(settings, name), getattr(description, name)
            if given is not None and given != stored:
                how = f"without `{name}`" if stored is None else f"with `{name}={stored}`"
                raise SurgeonError(f"{saved.path} was saved {how}, not with `{name}={given}`. Leave that out.")
        if settings.weights_only and description.rounds_activations:
            raise SurgeonError(f"{saved.path} was saved with rounded activations. Save it with `weights_only`.")
        if description.rounding_skipped and not settings.weights_only:
            raise SurgeonError(f"{saved.path} was saved with `weights_only`. Give that here too.")

    def _require_resources(self) -> None:
        base, scratch = self._base, 0
        reference_head = base.footprint.head if isinstance(base, Predictor) else base.head_bytes
        for predictor in self.predictors:
            device, main_memory, on_disk = predictor.needs()
            if predictor is not base:  # The reference's head and states are still there.
                device += reference_head
                on_disk += spilled(predictor.footprint.kept)
            require_memory(predictor.source.name, Needs(device, main_memory, on_disk), self._arithmetic)
            scratch = max(scratch, on_disk)
        require_space(Path(gettempdir()), scratch, "Hidden states need", "Set TMPDIR, or lower `max_tokens`.")
        if (path := self._settings.save_reference) and isinstance(base, Predictor):
            protect_inputs(path, self.inputs)
            require_place(path, reference_head + sum(base.footprint.kept))
            require_replaceable(path, self._windows, self._settings.drafts, **self._identity)
            for text in self._locations:
                protect_file(Path(text), path)


def _read(locations: Sequence[Location], max_tokens: int | None) -> Text | None:
    return read_text(locations, characters_for(max_tokens) if max_tokens else None) if locations else None


def _scaled(advance: AdvanceShare, factor: float) -> AdvanceShare:
    return lambda share: advance(share * factor)
