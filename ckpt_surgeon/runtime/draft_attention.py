"""Attention for the drafts from all positions of a window at once.

In an engine, a draft from position t sees the keys that first drafts left at the positions up to t, and those of the
earlier drafts from t itself. It never sees a later draft from another position.
"""

from typing import Any

import torch
import transformers

from ckpt_surgeon.core.tensor import spans

DRAFT_ATTENTION = "ckpt_surgeon_drafts"
_QUERIES_AT_A_TIME = 1024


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
