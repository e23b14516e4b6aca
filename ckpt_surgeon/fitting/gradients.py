"""The gradient of a loss at every linear layer, computed from the last layer to the first with one layer in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ckpt_surgeon.runtime.internals import is_grouped_product
from ckpt_surgeon.runtime.lm_head import LmHead, drawn
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.stream import Call, States, Stream, hidden_of


class Product(NamedTuple):
    """One multiplication with a weight. Each tensor has a row for each token."""

    parameter: str
    inputs: torch.Tensor
    input_gradients: torch.Tensor
    output_gradients: torch.Tensor
    ends: list[int]  # for each matrix of a stack of experts, where its rows end. A plain weight is a stack of one.


class _Seen(NamedTuple):
    parameter: str
    inputs: torch.Tensor
    outputs: torch.Tensor
    ends: torch.Tensor | None


class _Watch(TorchFunctionMode):
    """Notes the products with certain weights. Hooks on modules would miss those inside a layer's experts."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._names = {weight.data_ptr(): name for name, weight in weights.items()}
        self._weights = weights
        self.seen: list[_Seen] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        kind = getattr(function, "__name__", "")
        is_product = kind in ("linear", "matmul", "bmm") or is_grouped_product(function)
        name = self._names.get(args[1].data_ptr()) if is_product and len(args) > 1 else None
        # A product with a part of the weight, or with a matrix that is viewed as several, is of another kind.
        if name is None or sorted(args[1].shape) != sorted(self._weights[name].shape):
            return function(*args, **kwargs)
        # A view of its own, so that its gradient is that of this product alone.
        inputs = args[0].view_as(args[0]) if args[0].requires_grad else args[0].detach().requires_grad_()
        outputs = function(inputs, *args[1:], **kwargs)
        ends = kwargs.get("offs")
        if kind == "bmm":  # Each expert has the same number of rows.
            ends = torch.arange(1, len(inputs) + 1) * inputs.shape[1]
        self.seen.append(_Seen(name, inputs, outputs, ends))
        return outputs.clone()  # The model may change it in place.

    def gradients(
        self, result: torch.Tensor, gradient: torch.Tensor | None, start: torch.Tensor
    ) -> tuple[torch.Tensor, list[Product]]:
        """From the gradient at `result`: the one at `start`, and the products on the way."""
        sides = [side for each in self.seen for side in (each.inputs, each.outputs)]
        first, *others = torch.autograd.grad(result, [start, *sides], gradient, materialize_grads=True)
        products = []
        for each, at_inputs, at_outputs in zip(self.seen, others[::2], others[1::2], strict=True):
            inputs = each.inputs.detach().flatten(0, -2)
            ends = [len(inputs)] if each.ends is None else each.ends.tolist()
            products.append(Product(each.parameter, inputs, at_inputs.flatten(0, -2), at_outputs.flatten(0, -2), ends))
        return first, products


class Backward:
    """A backward pass. Call `remember` before each layer of the forward pass, then `lm_head`, then each `layer`.

    The labels are drawn from the model's own predictions, so squared gradients estimate the Fisher information.
    """

    def __init__(self, model: Model, stream: Stream, states: States) -> None:
        self._model, self._stream, self._states = model, stream, states

    def remember(self, layer: int, batch: int) -> None:
        call = self._stream.call(batch)
        # Keys and values that earlier layers share count as constants.
        keywords = call.keywords | {name: dict(mapping) for name, mapping in call.mappings().items()}
        self._states[layer, batch] = _with_hidden(Call(call.arguments, keywords), call.hidden.clone())

    def lm_head(self, batch: int, names: Sequence[str], lm_head: LmHead, scored: torch.Tensor) -> Iterator[Product]:
        """Start at the loss of the `scored` positions. Gives the products with the LM head if `names` has its name."""
        with torch.enable_grad():
            last = self._stream.last_output(batch).detach().requires_grad_()
            normed = self._stream.lm_head_input(batch, last)
            hidden = normed[scored.to(normed.device)]
        generator, gradients = torch.Generator().manual_seed(batch), []
        for band in torch.split(hidden.detach(), lm_head.rows_in(self._model.arithmetic.band_logits)):
            with torch.enable_grad(), _Watch(dict.fromkeys(names, lm_head.weight)) as watch:
                logits = lm_head.logits(band.requires_grad_())
            gradient, products = watch.gradients(logits, _loss_gradient(logits.detach(), generator), band)
            gradients.append(gradient)
            yield from products
        self._states["gradient", batch] = torch.autograd.grad(hidden, last, torch.cat(gradients))[0]

    def gradient(self, batch: int) -> torch.Tensor:
        """The gradient at the output of the layer that the batch goes back through next."""
        gradient: torch.Tensor = self._states["gradient", batch]
        return gradient

    def layer(self, layer: int, batch: int, names: Sequence[str]) -> list[Product]:
        """Run a filled layer again and go back through it. Gives the products with the parameters of these names."""
        weights = {name: self._model.network.get_parameter(name) for name in names}
        call: Call = self._states[layer, batch]
        with torch.enable_grad(), _Watch(weights) as watch:
            start = call.hidden.detach().requires_grad_()
            call = _with_hidden(call, start.clone())
            output = hidden_of(self._model.layers[layer](*call.arguments, **call.keywords))
        products: list[Product]
        gradient, products = watch.gradients(output, self.gradient(batch), start)
        self._states["gradient", batch] = gradient
        return products


def _with_hidden(call: Call, hidden: torch.Tensor) -> Call:
    if call.arguments:
        return Call((hidden, *call.arguments[1:]), call.keywords)
    return Call((), call.keywords | {"hidden_states": hidden})


def _loss_gradient(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The gradient of the cross-entropy with drawn labels."""
    probabilities = logits.softmax(-1, dtype=torch.float32)
    labels = drawn(probabilities, torch.rand(len(logits), 1, generator=generator))
    return probabilities.scatter_add_(1, labels, probabilities.new_full(labels.shape, -1)).to(logits.dtype)
