"""What each choice costs: one forward pass tries it on a sample of rows, and one backward pass prices its errors.

The cost is KL, to second order. Let g be the gradient at a layer's outputs, and e the error that a choice puts into
them. For one window, KL is half the square of the sum of g e over its tokens and the weight's rows. Rows are rounded
independently, so their squares add. A rounded row's error is proportional to its scale, so a sample shows that of all.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from ckpt_surgeon.calibration.matrices import Projection, find_projections, solving_bytes, watch
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.fitting.choices import Unit
from ckpt_surgeon.fitting.gradients import Backward, Product
from ckpt_surgeon.fitting.noise import Noise
from ckpt_surgeon.fitting.trials import donor_weight, lost_acceptance, trial_values
from ckpt_surgeon.runtime.activations import rounded
from ckpt_surgeon.runtime.device import fastest_arithmetic
from ckpt_surgeon.runtime.lm_head import intercepted
from ckpt_surgeon.runtime.memory import (
    Needs,
    require_memory,
    require_space,
    state_bytes,
    store_needs,
    total,
    working_bytes,
)
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.source import dtype_of, open_runnable, require_finite
from ckpt_surgeon.runtime.stream import STREAM_BYTES, States
from ckpt_surgeon.runtime.windows import Batch, batched
from ckpt_surgeon.workers import ShareBar

_FORWARD_SHARE = 0.7  # of the progress
_SAMPLED_ROWS = 64
_FEWEST_ROWS_OF_AN_EXPERT = 8
_SCALE_COLUMNS = 64


class Errors(NamedTuple):
    """The errors of rounding one parameter. The first dimension counts its matrices, which are several for experts."""

    # [matrix, encoding, sampled row, column], divided so that the squared errors of the outputs add up to a mean.
    samples: torch.Tensor
    squared_scales: torch.Tensor  # [matrix, row]


def measure(
    source: Checkpoint,
    variants: Sequence[Checkpoint],
    units: Sequence[Unit],
    rounding: list[torch.Tensor],
    probe_windows: list[torch.Tensor],
    device: torch.device,
    bar: ShareBar,
) -> tuple[dict[str, list[float]], float | None, list[tuple[float, float]]]:
    """Run the model. Returns the cost of each choice by unit, the source's MTP acceptance, and `Noise.curve`.

    For a unit of the MTP head, the cost is the acceptance that is lost. A unit that cannot be measured is left out.
    `variants` are the source with the modules of each donor.
    """
    source, units = _with_single_experts(source, units)
    has_mtp = any(unit.place.mtp for unit in units)
    # Rounding has no gradient, so the source's own activations stay as they are.
    arithmetic = fastest_arithmetic(device, dtype_of(source))
    model, *donors = (Model(open_runnable(each), arithmetic, has_mtp) for each in (source, *variants))
    # The backward pass keeps all of a layer's temporary arrays, so its batches are smaller than those of `eval`.
    tokens_in_batch = arithmetic.batch_elements // model.config.hidden_size // 2
    probes = batched(probe_windows, tokens_in_batch)
    batches = probes + (batched(rounding, tokens_in_batch) if any(unit.encodings for unit in units) else [])
    modules = {module.name: module for unit in units for module in unit.modules}
    *projections, in_lm_head = (
        find_projections(model.weights, names, modules) for names in (*model.layer_names, model.lm_head_names)
    )
    _require_room(model, len(donors), units, [*projections, in_lm_head], batches, len(probes))

    losses: dict[str, list[float]] = {}
    acceptance = None
    with bar("Measuring") as advance, model.running(batches, smaller="`calibration_tokens`") as run:
        # What the backward pass needs of every layer goes to disk, so that memory does not grow with depth.
        stream, kept = run.stream(STREAM_BYTES), run.states(memory_bytes=0)
        backward, costs = Backward(model, stream, kept), _Costs(model, donors, units, probes, kept)
        noise = Noise(run, probes)
        for number in run.layers():
            for batch in range(len(probes)):
                backward.remember(number, batch)
                noise.forward(number, batch, *stream.step(batch))
            for batch in range(len(probes), len(batches)):
                watch(projections[number], batches[batch].used, partial(stream.step, batch))
            require_finite(stream.last_output(0), f"layer {number}")
            costs.try_choices(projections[number])
            advance(_FORWARD_SHARE / len(projections))

        with run.lm_head(stream) as lm_head:
            lm_head.require_same_logits(*intercepted(model.lm_head, partial(stream.run_rest, 0)))
            noise.measure(stream, lm_head)
            for projection in in_lm_head:
                for batch in range(len(probes), len(batches)):
                    hidden = stream.lm_head_input(batch)
                    projection.add([hidden], hidden, batches[batch].used)
            costs.try_choices(in_lm_head)
            costs.add(in_lm_head, lambda batch, names: backward.lm_head(batch, names, lm_head, probes[batch].scored))
            if all(each.mtp_head for each in (model, *donors)):
                acceptance, losses = lost_acceptance(model, donors, units, stream, lm_head, batches, len(probes))

        for number in run.layers(backwards=True):
            for batch in range(len(probes)):
                noise.backward(number, batch, backward.gradient(batch))
            costs.add(projections[number], partial(backward.layer, number))
            advance((1 - _FORWARD_SHARE) / len(projections))
        by_unit = costs.means() | losses
    for inventory in (inventory for each in (source, *variants) for inventory in each.sources):
        inventory.source.confirm_unchanged()
    return by_unit, acceptance, noise.curve()


def _with_single_experts(source: Checkpoint, units: Sequence[Unit]) -> tuple[Checkpoint, list[Unit]]:
    """The source and its units with the experts one by one, and with an LM head of its own if that is a unit."""
    split = [Unit(unit.name, stacks.split(unit.modules), unit.choices) for unit in units]
    edited = source.edit(
        "measure",
        put=[module for unit in split for module in unit.modules],
        drop=[module for unit in units for module in unit.modules if module.is_stack],
        config=untied(source.config) if any(unit.modules[0].is_lm_head for unit in units) else None,
    )
    return edited, split


def _require_room(
    model: Model,
    donors: int,
    units: Sequence[Unit],
    projections: Sequence[list[Projection]],
    batches: list[Batch],
    probes: int,
) -> None:
    """Refuse a run that would lack memory or disk space. The first `probes` batches are measured on."""
    arithmetic, positions = model.arithmetic, [batch.ids.numel() for batch in batches]
    state, freed = state_bytes(model.config, arithmetic), working_bytes(model.config, batches)
    # A layer with a choice applied, or one of each donor, lies beside the source's.
    largest = max(model.weights.memory(names).decoded for names in (*model.layer_names, model.lm_head_names))
    solving = max(solving_bytes(each, sum(positions[probes:]), arithmetic, freed) for each in projections)
    kept = len(model.layers) * sum(positions[:probes]) * state + sum(map(_error_bytes, units))
    own = Needs(max(1, donors) * largest + solving, 0, kept)
    needs = total(model.needs(batches), store_needs(sum(positions) * state, STREAM_BYTES), own)
    require_memory(f"Measuring {model.name}", needs, arithmetic)
    require_space(Path(gettempdir()), needs.scratch, "Measuring needs", "Set TMPDIR.")


class _Costs:
    """The KL of each unit's choices, added up over the probes. Both steps need their weights filled."""

    def __init__(
        self, model: Model, donors: Sequence[Model], units: Sequence[Unit], probes: Sequence[Batch], kept: States
    ) -> None:
        self._model, self._donors, self._probes, self._errors = model, donors, probes, kept
        self._unit_of = {module.name: unit for unit in units for module in unit.modules}
        self._totals: dict[str, torch.Tensor] = {}

    def try_choices(self, projections: Sequence[Projection]) -> None:
        """In the forward pass: round sampled rows of projections that have seen the text, and keep their errors."""
        for projection in projections:
            errors = _sample_errors(self._model, projection, self._unit_of[projection.module.name].encodings)
            for parameter in _parameters(projection):
                self._errors[parameter] = errors.get(parameter)
            projection.clear()

    def add(self, projections: Sequence[Projection], step_back: Callable[[int, list[str]], Iterable[Product]]) -> None:
        """In the backward pass. `step_back` takes a batch one layer back, and gives the products with these weights."""
        units = {
            name: self._unit_of[projection.module.name]
            for projection in projections
            for name in _parameters(projection)
        }
        errors = {name: self._errors[name] for name in units}
        differences = {name: self._differences(name, unit) for name, unit in units.items()}
        for number, batch in enumerate(self._probes):
            for product in step_back(number, list(units)):
                name = product.parameter
                costs = _product_costs(product, errors[name], differences[name], units[name], batch.ids.shape[1])
                self._totals[units[name].name] = self._totals.get(units[name].name, 0) + costs.cpu().double()

    def means(self) -> dict[str, list[float]]:
        tokens = sum(int(batch.scored.sum()) for batch in self._probes)
        for name, costs in self._totals.items():
            require_finite(costs, f"the gradient at {name}")
        return {name: (costs.clamp(min=0) / tokens).tolist() for name, costs in self._totals.items()}

    def _differences(self, parameter: str, unit: Unit) -> list[torch.Tensor]:
        own = self._model.weights.stack(parameter)
        return [donor_weight(self._donors[donor].weights, parameter).sub_(own) for donor in unit.donors]


def _parameters(projection: Projection) -> list[str]:
    return list(dict.fromkeys(member.parameter for member in projection.members))


def _sample_errors(model: Model, projection: Projection, encodings: Sequence[Encoding]) -> Mapping[str, Errors]:
    """Round sampled rows of a projection to each encoding, and give the errors by parameter."""
    parts: dict[str, list[Errors]] = {}
    for matrix in projection.matrices() if encodings else ():
        whole = {member.parameter: model.weights.stack(member.parameter) for member in matrix.members[0]}
        samples = {name: _sample(stack[matrix.experts], len(stack)) for name, stack in whole.items()}
        exact = torch.cat(list(samples.values()), dim=1)
        values = trial_values(matrix, exact, encodings, model.checkpoint.dtype)
        errors = torch.stack([each.float() - exact for each in values], dim=1)
        for name, own in zip(whole, torch.split(errors, [s.shape[1] for s in samples.values()], dim=2), strict=True):
            squares = _squared_scales(samples[name])
            divisors = (squares * squares.count_nonzero(dim=1)[:, None]).sqrt()
            relative = own / divisors.masked_fill(divisors == 0, torch.inf)[:, None, :, None]
            parts.setdefault(name, []).append(Errors(relative.bfloat16(), _squared_scales(whole[name][matrix.experts])))
    return {name: Errors(*map(torch.cat, zip(*each, strict=True))) for name, each in parts.items()}


def _error_bytes(unit: Unit) -> int:
    """The size of what `_sample_errors` gives for a unit, or a little more."""
    rows = _rows_to_sample(1 + max(module.place.expert or 0 for module in unit.modules))
    return sum(2 * len(unit.encodings) * rows * module.shape[1] + 4 * module.shape[0] for module in unit.modules)


def _rows_to_sample(matrices: int) -> int:
    return max(_FEWEST_ROWS_OF_AN_EXPERT, min(_SAMPLED_ROWS, 8 * _SAMPLED_ROWS // matrices))


def _sample(stack: torch.Tensor, matrices: int) -> torch.Tensor:
    """Rows from all over each matrix. `matrices` is their number in the whole stack, of which this may be a part."""
    # Evenly spaced rows could all be the same row of each attention head.
    chosen = torch.randperm(stack.shape[1], generator=torch.Generator().manual_seed(0))[: _rows_to_sample(matrices)]
    return stack[:, chosen.to(stack.device)]


def _squared_scales(stack: torch.Tensor) -> torch.Tensor:
    """For each row, the mean square of its groups' largest weights."""
    peaks = [torch.maximum(group.amax(2), -group.amin(2)) for group in torch.split(stack, _SCALE_COLUMNS, dim=2)]
    return torch.stack(peaks).float().square().mean(0)


def _product_costs(
    product: Product, errors: Errors | None, differences: Sequence[torch.Tensor], unit: Unit, window: int
) -> torch.Tensor:
    """For each of the unit's choices, the KL summed over the product's tokens.

    `differences` are the donors' weights less the source's. `window` is the length of the batch's windows.
    """
    costs = product.inputs.new_zeros(len(unit.choices), dtype=torch.float32)
    rounded_here = len(unit.encodings)
    for matrix, (start, stop) in enumerate(zip([0, *product.ends], product.ends, strict=False)):
        # Windows are independent, so squaring each one's sum on its own only lowers the noise.
        for first, last in spans(stop - start, window):
            tokens = slice(start + first, start + last)
            inputs, gradients = product.inputs[tokens], product.output_gradients[tokens].float()
            if errors:
                costs[:rounded_here] += _sampled_costs(inputs, gradients, *(each[matrix] for each in errors))
            for index, difference in enumerate(differences, rounded_here):
                costs[index] += (linear(inputs, difference[matrix]) * gradients).sum(0).square().sum()

    # Some schemes round the inputs too. Those errors are independent from token to token.
    roundings = [choice.input_rounding for choice in unit.choices]
    for rounding in dict.fromkeys(filter(None, roundings)):
        input_errors = rounded(product.inputs, rounding).float() - product.inputs
        cost = (input_errors * product.input_gradients).square().sum()
        costs[[index for index, own in enumerate(roundings) if own == rounding]] += cost
    return costs / 2


def _sampled_costs(
    inputs: torch.Tensor, gradients: torch.Tensor, samples: torch.Tensor, squared_scales: torch.Tensor
) -> torch.Tensor:
    """Twice the KL of each encoding, if every row of the weight had the sampled rows' errors at its own scale."""
    token_pairs = (gradients * squared_scales) @ gradients.T
    outputs = linear(inputs.float(), samples.flatten(0, 1).float())
    return ((token_pairs @ outputs) * outputs).view(len(inputs), len(samples), -1).sum((0, 2))
