"""The KL that a trial causes, to second order.

Let g be the gradient at a layer's outputs, and e the error that a trial puts into them. For one window, KL is half the
square of the sum of g e over its tokens and the weight's rows. Rows are rounded independently, so their squares add.
A rounded row's error is proportional to its scale, so a sample of rows shows the error of all.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.runtime.activations import rounded
from ckpt_surgeon.runtime.sensitivity.backward import Product
from ckpt_surgeon.runtime.sensitivity.trials import Layer, Request

_SAMPLED_ROWS = 64
_FEWEST_ROWS_OF_AN_EXPERT = 8
_SCALE_COLUMNS = 64


class Errors(NamedTuple):
    """Of rounding one parameter. The first dimension counts its matrices, which are several for a stack of experts."""

    # [matrix, encoding, sampled row, column], divided so that the squared errors of the outputs add up to a mean.
    samples: torch.Tensor
    squared_scales: torch.Tensor  # [matrix, row]


def sample_errors(layer: Layer, request: Request, dtype: str) -> dict[str, Errors]:
    """By parameter."""
    parts: dict[str, list[Errors]] = {}
    for block in layer.blocks(request) if request.encodings else ():
        weights = block.weights
        samples = {name: _sample(stack, block.count) for name, stack in weights.items()}
        exact = torch.cat(list(samples.values()), dim=1)
        errors = torch.stack([block.rounded(exact, each, dtype).float() - exact for each in request.encodings], dim=1)
        for name, own in zip(weights, torch.split(errors, [s.shape[1] for s in samples.values()], dim=2), strict=True):
            squares = _squared_scales(samples[name])
            divisors = (squares * squares.count_nonzero(dim=1)[:, None]).sqrt()
            relative = own / divisors.masked_fill(divisors == 0, torch.inf)[:, None, :, None]
            parts.setdefault(name, []).append(Errors(relative.bfloat16(), _squared_scales(weights[name])))
    return {name: Errors(*map(torch.cat, zip(*each, strict=True))) for name, each in parts.items()}


def sample_bytes(request: Request) -> int:
    """Of what `sample_errors` gives, or a little more."""
    rows = _rows_to_sample(1 + max(module.place.expert or 0 for module in request.modules))
    return sum(2 * len(request.encodings) * rows * module.shape[1] + 4 * module.shape[0] for module in request.modules)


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


def product_costs(
    product: Product, errors: Errors | None, differences: Sequence[torch.Tensor], request: Request, window: int
) -> torch.Tensor:
    """For each of the request's trials, the KL summed over the product's tokens.

    `differences` are the donors' weights less the source's. `window` is the length of the batch's windows.
    """
    costs = product.inputs.new_zeros(len(request.examples), dtype=torch.float32)
    rounded_here = len(request.encodings)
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
    roundings = [example.scheme.codec.input_rounding(example) for example in request.examples]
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
