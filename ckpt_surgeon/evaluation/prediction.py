"""One model's run over a text, and its loss and KL for each token."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import nan, prod
from typing import Any, NamedTuple

import torch

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.norms import mtp_shift
from ckpt_surgeon.codecs.weights import decodable
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.coded import InputRounding
from ckpt_surgeon.core.config import quantization_of
from ckpt_surgeon.core.names import some
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.evaluation.scores import UNSCORED, PerToken, Sampler
from ckpt_surgeon.runtime.device import Arithmetic, fast_products
from ckpt_surgeon.runtime.internals import require_quantizer
from ckpt_surgeon.runtime.lm_head import LmHead, intercepted
from ckpt_surgeon.runtime.memory import Needs, require_memory, running_needs
from ckpt_surgeon.runtime.model import Model, decoder_layers, is_mtp
from ckpt_surgeon.runtime.placement import refuse_faults
from ckpt_surgeon.runtime.source import explained, model_class, read_config, require_finite, text_config
from ckpt_surgeon.runtime.stream import LayersEntangled, States, hidden_of
from ckpt_surgeon.runtime.windows import Batch, batched
from ckpt_surgeon.units import counted
from ckpt_surgeon.workers import AdvanceShare, scaled

# Of a model's progress. The rest is scoring.
_LAYERS_SHARE = 0.8


@dataclass
class Prediction:
    """All that is left of a model after its run."""

    lm_head: LmHead
    samples: States = field(default_factory=States)  # by stage, as `Sampler` fills them
    hidden: States = field(default_factory=States)  # by window: the states before each token but the first
    drafts: list[torch.Tensor] = field(default_factory=list)  # by window
    rounds_activations: bool = False
    warnings: list[str] = field(default_factory=list)

    def close(self) -> None:
        self.hidden.close()
        self.samples.close()

    def keep(self, batch: Batch, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        """Keep a batch's last states. The arguments after the first are what `intercepted` gives."""
        self.lm_head.require_same_logits(hidden, logits)
        for window, states, scored in zip(batch.windows, hidden, batch.scored, strict=True):
            self.hidden[window] = states[: int(scored.sum())].clone()


class TokenScores(NamedTuple):
    """Each has one array for each window."""

    loss: PerToken
    choices: list[torch.Tensor]  # the most likely tokens
    kl: PerToken  # empty without a reference
    agreement: PerToken


class WholeModel:
    """A checkpoint in a format that no codec here decodes, such as W8A8 integers. transformers loads all of it."""

    def __init__(self, checkpoint: Checkpoint, arithmetic: Arithmetic) -> None:
        self.checkpoint, self.name, self.arithmetic = checkpoint, checkpoint.label, arithmetic
        self.config = text_config(checkpoint)
        if checkpoint.steps:
            raise SurgeonError(
                f"{self.name} has a format that transformers loads from the files, which lack your changes. "
                "Save it, and score the result."
            )
        # A missing library should show now, and not after the reference has run for an hour.
        with explained(self.name, "load it"):
            require_quantizer(deepcopy(quantization_of(checkpoint.config)), arithmetic.device)

    def needs(self, batches: Sequence[Batch]) -> Needs:
        return _whole_needs(self, batches)

    def load(self) -> Any:
        files, config = self.checkpoint.base.source, read_config(self.checkpoint)
        config.quantization_config = deepcopy(quantization_of(self.checkpoint.config))
        with explained(self.name, "load it"):
            network, report = model_class(config).from_pretrained(
                files.path or files.hub_id,
                revision=files.commit or "main",
                config=config,
                dtype=self.arithmetic.dtype,
                device_map=str(self.arithmetic.device),
                use_safetensors=True,
                trust_remote_code=False,
                attn_implementation=None,  # A config may name a kernel to download.
                ignore_mismatched_sizes=True,  # They are then reported by name.
                output_loading_info=True,
            )
        faults = {
            "missing": report["missing_keys"],
            "unexpected": [name for name in report["unexpected_keys"] if not is_mtp(self.config, name)],
            "misshapen": [name for name, *_ in report["mismatched_keys"]],
        }
        refuse_faults(self.name, faults)
        if not self.arithmetic.rounds_activations:
            for module in network.modules():
                module.quantization_enabled = False  # compressed-tensors' switch; the weights are rounded already.
        return network


AnyModel = Model | WholeModel


def model_for(checkpoint: Checkpoint, arithmetic: Arithmetic, drafts: int) -> AnyModel:
    """A model that runs one layer at a time, unless decoding its weights here would not give what it computes."""
    if isinstance(quantization_of(checkpoint.config), dict):
        modules = checkpoint.modules.values()
        used = [m for m in modules if not m.place.mtp and m.role not in (roles.VISION, roles.PLE, roles.BUFFER)]
        is_unknown = any(not decodable(m) or (m.needs_declaring and not m.scheme.codec.understood) for m in used)
        if is_unknown or dialect_of(checkpoint).rotates_activations:
            return WholeModel(checkpoint, arithmetic)
    return Model(checkpoint, arithmetic, with_mtp_head=drafts > 0)


def batches_for(model: AnyModel, windows: Sequence[torch.Tensor]) -> list[Batch]:
    return batched(windows, model.arithmetic.batch_elements // model.config.hidden_size)


def predict_and_score(
    model: AnyModel,
    windows: Sequence[torch.Tensor],
    reference: Prediction | None,
    drafts: int = 0,
    by_layer: bool = False,
    advance: AdvanceShare = lambda share: None,
    scored: Sequence[torch.Tensor] = (),
) -> tuple[Prediction, TokenScores]:
    """`scored` is that of `Windows`."""
    prediction = predict(model, windows, drafts, by_layer, scaled(advance, _LAYERS_SHARE))
    with explained(model.name, "score it"), torch.no_grad(), fast_products(model.arithmetic):
        tokens = _score_tokens(model, prediction, reference, windows, scaled(advance, 1 - _LAYERS_SHARE))
    for number, counts in enumerate(scored):
        tokens.choices[number] = tokens.choices[number].where(counts, UNSCORED)
        for values in filter(None, (tokens.loss, tokens.kl, tokens.agreement)):
            values[number][~counts.numpy()] = nan
    for inventory in model.checkpoint.sources:
        inventory.source.confirm_unchanged()
    return prediction, tokens


def predict(
    model: AnyModel,
    windows: Sequence[torch.Tensor],
    drafts: int = 0,
    by_layer: bool = False,
    advance: AdvanceShare = lambda share: None,
) -> Prediction:
    gc.collect()  # Hooks put the last model's weights in reference cycles.
    batches, warnings = batches_for(model, windows), list[str]()
    if isinstance(model, WholeModel):
        why_no_drafts = "its format is not decoded here"
        with explained(model.name, "run it"), torch.no_grad(), fast_products(model.arithmetic):
            prediction = _run_whole(model.load(), None, batches, model.arithmetic, by_layer, advance)
        if model.arithmetic.rounds_activations:
            prediction.rounds_activations = dialect_of(model.checkpoint).library_rounds_activations
    else:
        try:
            prediction, why_no_drafts = _run_by_layer(model, batches, drafts, by_layer, advance), model.why_no_drafts
        except LayersEntangled:
            why_no_drafts = "its layers cannot run one at a time"
            require_memory(f"{model.name}: {why_no_drafts}, so it", _whole_needs(model, batches), model.arithmetic)
            prediction = _run_with_all_layers(model, batches, by_layer, advance)
        prediction.rounds_activations = bool(model.weights.rounded)
        warnings += _warnings_on(model, drafts)
    if drafts and why_no_drafts:
        warnings.insert(0, f"no drafts are scored, because {why_no_drafts}.")
    prediction.warnings = [f"{model.name}: {text}" for text in warnings]
    return prediction


def _run_by_layer(model: Model, batches: list[Batch], drafts: int, by_layer: bool, advance: AdvanceShare) -> Prediction:
    share, sampler = 1 / ((len(model.layers) + 1) * len(batches)), Sampler(batches, by_layer)
    with model.running(batches) as run:
        stream = run.stream()
        for layer in run.layers():
            for number in range(len(batches)):
                before, after = stream.step(number)
                if number == 0:
                    require_finite(after, f"layer {layer}")
                sampler.add(layer, number, before, after)
                advance(share)

        with run.lm_head(stream) as lm_head, ExitStack() as filled:
            prediction, by_window = Prediction(lm_head, sampler.samples), dict[int, torch.Tensor]()
            if model.mtp_head:
                filled.enter_context(model.mtp_head.weights.loaded(model.mtp_head.names))
            for number, batch in enumerate(batches):
                hidden, logits = intercepted(model.lm_head, partial(stream.run_rest, number))
                prediction.keep(batch, hidden, logits)
                if model.mtp_head:
                    tokens = model.mtp_head.drafts(stream, number, batch.ids, hidden, lm_head, drafts)
                    by_window.update(zip(batch.windows, tokens, strict=True))
                advance(share)
    prediction.drafts = [by_window[window] for window in sorted(by_window)]
    return prediction


def _run_with_all_layers(model: Model, batches: list[Batch], by_layer: bool, advance: AdvanceShare) -> Prediction:
    with model.running(batches), ExitStack() as filled:
        for names in model.layer_names:
            filled.enter_context(model.weights.loaded(names))
        lm_head = model.weights.read(model.lm_head_names)
        filled.enter_context(model.weights.filled(lm_head))
        return _run_whole(model.network, lm_head.first_rounding, batches, model.arithmetic, by_layer, advance)


def _run_whole(
    network: Any,
    lm_head_rounding: InputRounding | None,
    batches: list[Batch],
    arithmetic: Arithmetic,
    by_layer: bool,
    advance: AdvanceShare,
) -> Prediction:
    def run(ids: torch.Tensor) -> Any:
        return network(input_ids=ids.to(arithmetic.device), use_cache=False)

    def sample(number: int, calls: Iterator[int], _: Any, arguments: tuple[Any, ...], output: Any) -> None:
        sampler.add(next(calls), number, arguments[0], hidden_of(output))

    last_layer, sampler = network.get_output_embeddings(), Sampler(batches, by_layer)
    prediction = Prediction(LmHead.of(last_layer, partial(run, batches[0].ids[:1]), lm_head_rounding), sampler.samples)
    for number, batch in enumerate(batches):
        with ExitStack() as hooks:
            hook = partial(sample, number, count())
            for layer in decoder_layers(network) if by_layer else ():
                hooks.enter_context(layer.register_forward_hook(hook))
            prediction.keep(batch, *intercepted(last_layer, partial(run, batch.ids)))
        advance(1 / len(batches))
    return prediction


def _whole_needs(model: AnyModel, batches: Sequence[Batch]) -> Needs:
    weights = sum(prod(module.shape) for module in model.checkpoint.modules.values() if not module.place.mtp)
    return running_needs(model.config, model.arithmetic, batches, 0, weights * model.arithmetic.dtype.itemsize)


def _warnings_on(model: Model, drafts: int) -> Iterator[str]:
    unrounded = set(model.weights.unrounded)
    if model.mtp_head:
        unrounded |= model.mtp_head.weights.unrounded
        # Such a head can keep most of its acceptance, so the score alone would not show it.
        if shift := mtp_shift(model.checkpoint, model.checkpoint.mtp_modules):
            yield (
                f"{counted(len(shift.norms), 'norm')} of its MTP head hold {shift.description}, while engines expect "
                "w. That costs acceptance. 'ckpt-surgeon repair --values' corrects them."
            )
        if model.mtp_head.further_layers and drafts > 1:
            yield "all drafts come from the first layer of its MTP head, while vLLM uses one layer for each."
    if unrounded:
        yield f"the declared rounding of activations is not applied to {some(sorted(unrounded), 1)}."


def _score_tokens(
    model: AnyModel,
    prediction: Prediction,
    reference: Prediction | None,
    windows: Sequence[torch.Tensor],
    advance: AdvanceShare,
) -> TokenScores:
    """Compare the distributions over the whole vocabulary, a band of positions at a time."""
    scores = TokenScores([], [], [], [])
    rows = prediction.lm_head.rows_in(model.arithmetic.band_logits)
    for index, window in enumerate(windows):
        hidden, targets = prediction.hidden[index], window[1:, None].to(model.arithmetic.device)
        reference_hidden = reference.hidden[index] if reference else None
        losses, choices, divergences, agreements = [], [], [], []
        for start in range(0, len(targets), rows):
            band = slice(start, start + rows)
            log_q = prediction.lm_head.log_probabilities(hidden[band])
            require_finite(log_q.sum(), model.name)
            losses.append(-log_q.gather(1, targets[band])[:, 0])
            choices.append(log_q.argmax(-1))
            if reference and reference_hidden is not None:
                log_p = reference.lm_head.log_probabilities(reference_hidden[band])
                agreements.append(log_p.argmax(-1) == choices[-1])
                divergences.append(log_q.neg_().add_(log_p).mul_(log_p.exp_()).sum(-1).clamp(min=0))
        if divergences:
            require_finite(torch.cat(divergences), f"{model.name}: the reference")
        scores.choices.append(torch.cat(choices).cpu())
        for result, bands in ((scores.loss, losses), (scores.kl, divergences), (scores.agreement, agreements)):
            if bands:
                result.append(torch.cat(bands).float().cpu().numpy())
        advance(1 / len(windows))
    return scores
