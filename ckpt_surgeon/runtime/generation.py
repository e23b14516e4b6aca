"""Writing text with a model, many windows at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.lm_head import drawn
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.resident import called_through, find_room, read_layers
from ckpt_surgeon.runtime.source import require_finite
from ckpt_surgeon.runtime.weights import Prepared
from ckpt_surgeon.units import ceil_div
from ckpt_surgeon.workers import AdvanceShare

# For the caches of a batch. Each step decodes the whole model, so larger batches write more in the same time.
_CACHE_BYTES = {"cpu": 2 << 30, "cuda": 14 << 30}
_CACHE_KEYS = ("cache", "past_key_values", "cache_params", "state")  # by the model and the version of transformers
_WORKING_BYTES = 1 << 30
# The prompts of one window. It reads the first, and the next one whenever the model has ended a text.
Prompts = Iterator[list[int]]


class Generator:
    """Making one reads no weights, and refuses a model that would not fit in memory."""

    def __init__(self, model: Model, purpose: str, count: int, length: int) -> None:
        """It is to write up to `count` windows of `length` tokens."""
        config, arithmetic = model.config, model.arithmetic
        # Keys and values of full width. Shared heads take less, and recurrent states about as much.
        cache = 2 * len(model.layers) * config.hidden_size * length * arithmetic.dtype.itemsize
        per_window = cache + 12 * config.vocab_size
        self.model, self._length = model, length
        self._batch = max(1, min(count, _CACHE_BYTES[arithmetic.device.type] // per_window))
        while True:
            try:
                self._room = find_room(model, purpose, self._batch * per_window + _WORKING_BYTES)
                return
            except SurgeonError:
                if self._batch == 1:
                    raise
                self._batch //= 2

    @contextmanager
    def loaded(self, advance: AdvanceShare) -> Iterator[None]:
        model, weights = self.model, self.model.weights

        def call(prepared: Prepared, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            with weights.holding(weights.decoded(prepared), prepared.roundings):
                return forward(*arguments, **keywords)

        with model.running(None, smaller="`calibration_tokens`"), ExitStack() as stack:
            stack.enter_context(weights.loaded(model.lm_head_names))
            layers = read_layers(model, self._room, advance)
            if self._room.is_small:
                for prepared in layers:
                    stack.enter_context(weights.filled(prepared))
            else:
                stack.enter_context(called_through(model, layers, call))
            yield

    def write(
        self, prompts: Sequence[Prompts], ends: Collection[int], draws: torch.Tensor | None, advance: AdvanceShare
    ) -> list[torch.Tensor]:
        """A window for each of the prompts, while the model is `loaded`.

        `draws` has a number from 0 to 1 for each token, with which it is sampled. Without it, the most likely is taken.
        """
        windows: list[torch.Tensor] = []
        batches = ceil_div(len(prompts), self._batch)
        for start, stop in spans(len(prompts), ceil_div(len(prompts), batches)):
            own_draws = None if draws is None else draws[start:stop].to(self.model.arithmetic.device)
            columns = []
            for column in self._steps(prompts[start:stop], ends, own_draws):
                columns.append(column)
                advance(1 / (batches * self._length))
            windows += torch.tensor(columns).T.contiguous().unbind()
        return windows

    def _steps(
        self, prompts: Sequence[Prompts], ends: Collection[int], draws: torch.Tensor | None
    ) -> Iterator[list[int]]:
        """The tokens at each position. Prompts are read one token a step too, so that no window needs padding."""
        unread = [next(each)[::-1] for each in prompts]
        tokens, cache = [each.pop() for each in unread], dict[str, Any]()
        ids = torch.empty(len(prompts), self._length, dtype=torch.long, device=self.model.arithmetic.device)
        yield tokens
        for position in range(1, self._length):
            ids[:, position - 1] = torch.tensor(tokens)
            # A model without a cache reads the whole window again.
            output = self.model.network(
                input_ids=ids[:, position - 1 if cache else 0 : position], use_cache=True, **cache
            )
            cache, logits = {key: value for key, value in output.items() if key in _CACHE_KEYS}, output.logits[:, -1]
            require_finite(logits.amax(-1), self.model.name)
            if draws is None:
                tokens = logits.argmax(-1).tolist()
            else:
                tokens = drawn(logits.softmax(-1, dtype=torch.float32), draws[:, position, None])[:, 0].tolist()
            for row, token in enumerate(tokens):
                if unread[row]:
                    tokens[row] = unread[row].pop()
                elif token in ends:
                    unread[row] = next(prompts[row], [])[::-1]
            yield tokens
