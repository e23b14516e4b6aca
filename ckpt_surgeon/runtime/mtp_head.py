"""The MTP heads of the Qwen families, DeepSeek and GLM, run as vLLM runs them.

A head joins the trunk's state at one position with the embedding of the next token, sends that through one decoder
layer, and drafts the token after. For a further draft it takes its own state and the next token again.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
import transformers

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.weights import decodable
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.runtime.device import Arithmetic
from ckpt_surgeon.runtime.internals import use_attention
from ckpt_surgeon.runtime.lm_head import LmHead
from ckpt_surgeon.runtime.placement import Placement, describe_faults
from ckpt_surgeon.runtime.stream import Call, Stream, hidden_of
from ckpt_surgeon.runtime.weights import Weights

NewNorm = Callable[[int], torch.nn.Module]
DRAFT_ATTENTION = "ckpt_surgeon_drafts"
_QUERIES_AT_A_TIME = 1024


class NoDrafts(Exception):
    """Why a model's drafts cannot be computed."""


class _HeadLayout(torch.nn.Module):
    """A head without its decoder layer. Its attributes have the names that checkpoints give them."""

    own_module: str  # the module by which the layout is recognized
    takes_normed_states = True  # or else the output of the trunk's last layer

    def __init__(self, decoder: Any, new_norm: NewNorm) -> None:
        super().__init__()

    def join(self, embeddings: torch.Tensor, states: torch.Tensor, step: int) -> torch.Tensor:
        raise NotImplementedError

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        """From the layer's output to the input of the LM head."""
        raise NotImplementedError


class _QwenHead(_HeadLayout):
    own_module = "fc"

    def __init__(self, decoder: Any, new_norm: NewNorm) -> None:
        super().__init__(decoder, new_norm)
        width = decoder.config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = new_norm(width), new_norm(width)
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.norm = new_norm(width)

    def join(self, embeddings: torch.Tensor, states: torch.Tensor, step: int) -> torch.Tensor:
        both = torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)], -1)
        return hidden_of(self.fc(both))

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden_of(self.norm(hidden))


class _FlashNextHead(_HeadLayout):
    """The states are several streams side by side, and the embedding is added to each."""

    own_module = "fc_hidden"
    takes_normed_states = False

    def __init__(self, decoder: Any, new_norm: NewNorm) -> None:
        super().__init__(decoder, new_norm)
        width = decoder.config.hidden_size
        self.pre_fc_norm_embedding = new_norm(width)
        self.pre_fc_norm_hidden = new_norm(width * decoder.config.hc_count)
        self.fc_embedding = torch.nn.Linear(width, width, bias=False)
        self.fc_hidden = torch.nn.Linear(width, width, bias=False)
        self.hyper_connection_mixer: torch.nn.Module = deepcopy(decoder.hyper_connection_mixer)

    def join(self, embeddings: torch.Tensor, states: torch.Tensor, step: int) -> torch.Tensor:
        streams = self.fc_hidden(self.pre_fc_norm_hidden(states).unflatten(-1, (-1, embeddings.shape[-1])))
        return hidden_of(streams + self.fc_embedding(self.pre_fc_norm_embedding(embeddings))[..., None, :]).flatten(-2)

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden_of(self.hyper_connection_mixer(hidden))


class _DeepSeekHead(_HeadLayout):
    """GLM's is the same."""

    own_module = "shared_head.norm"

    def __init__(self, decoder: Any, new_norm: NewNorm) -> None:
        super().__init__(decoder, new_norm)
        width = decoder.config.hidden_size
        self.enorm, self.hnorm = new_norm(width), new_norm(width)
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        self.shared_head = torch.nn.ModuleDict({"norm": new_norm(width)})

    def join(self, embeddings: torch.Tensor, states: torch.Tensor, step: int) -> torch.Tensor:
        if step == 0:
            embeddings[:, 0] = 0  # as vLLM does at position 0
        return hidden_of(self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], -1)))

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden_of(self.shared_head["norm"](hidden))


_LAYOUTS = (_QwenHead, _FlashNextHead, _DeepSeekHead)
# vLLM reads none of these from the head: it uses the trunk's embedding and LM head.
_UNUSED_ROLES = (roles.EMBEDDING, roles.LM_HEAD, roles.BUFFER)
_UNUSED_PATH = "hyper_connection_mixer.block_inject_weight"


class MtpHead:
    """A checkpoint's MTP head. Its decoder layer is a copy of the trunk's layer that has the same tensors."""

    def __init__(
        self, checkpoint: Checkpoint, network: Any, trunk_layers: Sequence[Any], arithmetic: Arithmetic
    ) -> None:
        self._network, self._arithmetic = network, arithmetic
        modules = [m for m in checkpoint.mtp_modules if m.role not in _UNUSED_ROLES and m.place.path != _UNUSED_PATH]
        if not modules:
            raise NoDrafts("it has no MTP head")
        paths = {module.place.path for module in modules}
        layout = next((layout for layout in _LAYOUTS if layout.own_module in paths), None)
        if layout is None or checkpoint.family is None:
            raise NoDrafts("its MTP head is incomplete, or of a kind that is not known here")
        if checkpoint.family.why_mtp_cannot_run:
            raise NoDrafts(checkpoint.family.why_mtp_cannot_run)
        if damaged := [module.name for module in modules if not decodable(module)]:
            raise NoDrafts(f"{damaged[0]} cannot be decoded")
        layers = sorted({module.place.layer for module in modules if module.place.layer is not None})
        self.further_layers = max(0, len(layers) - 1)
        first_step = [module for module in modules if module.place.layer not in layers[1:]]

        attempts = []
        for template in _distinct_layers(trunk_layers):
            self.template, self._head = template, self._build(layout, template)
            placement = Placement(self._head, {self._name_in_head(module): module for module in first_step})
            missing = [name for name in placement.parameters if name not in placement]
            faults = {"missing": missing, "unexpected": placement.unexpected, "misshapen": sorted(placement.misshapen)}
            if not any(faults.values()):
                self.weights = Weights(self._head, placement, checkpoint, arithmetic)
                self.names = list(placement.parameters)
                return
            attempts.append(faults)
        nearest = min(attempts, key=lambda faults: sum(map(len, faults.values())), default={})
        raise NoDrafts(f"its MTP head has {describe_faults(nearest) or 'no counterpart among the layers'}")

    def drafts(
        self, stream: Stream, batch: int, ids: torch.Tensor, normed: torch.Tensor, lm_head: LmHead, count: int
    ) -> torch.Tensor:
        """Element [window, k, t] is draft k from position t, given the text's own tokens up to t + k + 1."""
        tokens = []
        for finished in self.states(stream, batch, ids, normed, count):
            bands = torch.split(finished.flatten(0, 1), lm_head.rows_in(self._arithmetic.band_logits))
            tokens.append(torch.cat([lm_head.logits(band).argmax(-1) for band in bands]).view(ids.shape))
        return torch.stack(tokens, 1).cpu()

    def states(
        self, stream: Stream, batch: int, ids: torch.Tensor, normed: torch.Tensor, count: int
    ) -> Iterator[torch.Tensor]:
        """For each draft, what the LM head is given."""
        ids, memory = ids.to(self._arithmetic.device), DraftMemory()
        states = self.first_states(normed, stream.last_output(batch))
        for number in range(count):
            positions = torch.arange(number, number + ids.shape[1], device=ids.device).expand_as(ids)
            call = stream.call_of(self.template, batch, position_ids=positions)
            finished, states = self.step(call, ids, states, number, memory)
            yield finished

    def first_states(self, normed: torch.Tensor, last_output: torch.Tensor) -> torch.Tensor:
        """Which of the trunk's last states the first draft starts from."""
        return normed if self._head.takes_normed_states else last_output

    def step(
        self, call: Call, ids: torch.Tensor, states: torch.Tensor, number: int, memory: "DraftMemory"
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One draft: what the LM head is given, and the states for the next. `call` is that of the `template` layer."""
        layout, embeddings = self._head, self._network.get_input_embeddings()(ids.roll(-number - 1, 1))
        joined = layout.join(embeddings, states, number)
        layer = layout.get_submodule("layer")
        hidden = hidden_of(layer(joined, *call.arguments[1:], **call.keywords, draft_memory=memory))
        finished = layout.finish(hidden)
        return finished, finished if layout.takes_normed_states else hidden

    def _build(self, layout: type[_HeadLayout], template: Any) -> _HeadLayout:
        decoder = self._network.get_decoder()
        norm_class: Any = next(type(module) for name, module in template.named_modules() if name.endswith("norm"))
        with torch.device("meta"):
            head = layout(decoder, lambda width: norm_class(width, eps=decoder.config.rms_norm_eps))
        head.to(self._arithmetic.dtype)
        layer = deepcopy(template)
        use_attention(layer, DRAFT_ATTENTION)
        head.add_module("layer", layer)
        return head.eval()

    def _name_in_head(self, module: Module) -> str:
        path = module.place.path.replace("*", str(module.place.expert))
        is_outside_layer = module.place.layer is None or hasattr(self._head, path.partition(".")[0])
        return path if is_outside_layer else f"layer.{path}"


def _distinct_layers(layers: Sequence[Any]) -> list[Any]:
    """One of each kind among the layers that have attention."""
    layers = [layer for layer in layers if hasattr(layer, "self_attn")]
    return list({tuple(layer.state_dict()): layer for layer in layers}.values())


class DraftMemory:
    """The keys and values of each draft so far, and what the first one could see."""

    def __init__(self) -> None:
        self.keys: list[torch.Tensor] = []
        self.values: list[torch.Tensor] = []
        self.mask: torch.Tensor | None = None


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    draft_memory: DraftMemory,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attention for the drafts from all positions of a window at once.

    In an engine, a draft from position t sees the keys that first drafts left at the positions up to t, and those of
    the earlier drafts from t itself. It never sees a later draft from another position.
    """
    memory = draft_memory
    if not memory.keys and attention_mask is not None:
        memory.mask = attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0
    memory.keys.append(key)
    memory.values.append(value)
    positions = torch.arange(query.shape[2], device=query.device)
    outputs = []
    for start, stop in spans(len(positions), _QUERIES_AT_A_TIME):
        own = positions[start:stop, None]
        sees_first = positions[:stop] <= own if memory.mask is None else memory.mask[..., start:stop, :stop]
        sees_later = (positions[start:stop] == own).expand(*sees_first.shape[:-1], -1)
        visible = torch.cat([sees_first, *(sees_later for _ in memory.keys[1:])], -1)
        keys, values = (
            torch.cat([first[:, :, :stop], *(each[:, :, start:stop] for each in later)], 2)
            for first, *later in (memory.keys, memory.values)
        )
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                query[:, :, start:stop], keys, values, visible, scale=scaling, enable_gqa=True
            )
        )
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(DRAFT_ATTENTION, _attend)
