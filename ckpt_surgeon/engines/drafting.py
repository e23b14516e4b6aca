"""How an engine runs a separate drafter, and whether that fits a model."""

from typing import NamedTuple

from ckpt_surgeon.checkpoint import Checkpoint, is_known_drafter
from ckpt_surgeon.core.config import count
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.drafters import EAGLE3, draft_settings, method_of, proposed_tokens, states_read

_USUAL_BLOCK = 16
_USUAL_EAGLE3_DRAFTS = 3


class Drafting(NamedTuple):
    method: str
    tokens: int  # drafted in a step
    caution: str = ""


def drafting(drafter: Checkpoint) -> Drafting:
    if not (method := method_of(drafter.config)):
        raise SurgeonError(f"{drafter.label} is no DFlash or EAGLE3 drafter: its config names neither.")
    settings, proposed = draft_settings(drafter.config), proposed_tokens(drafter.config)
    if method == EAGLE3.method:
        return Drafting(method, proposed or _USUAL_EAGLE3_DRAFTS)
    if block := count(settings, "block_size"):
        # A block starts with the last accepted token, whose place gives a draft only in some drafters.
        return Drafting(method, block if settings.get("sample_from_anchor") else max(1, block - 1))
    if proposed:
        return Drafting(method, proposed)
    caution = f"The drafter's config states no block_size. The command is for the usual {_USUAL_BLOCK}."
    return Drafting(method, _USUAL_BLOCK - 1, caution)


def require_matching_drafter(model: Checkpoint, drafter: Checkpoint) -> None:
    """Refuses a drafter that was made for another model."""
    if is_known_drafter(model):
        raise SurgeonError(f"{model.label} is itself a drafter. Name the model that it drafts for.")
    ours, theirs = model.settings, draft_settings(drafter.config)
    depth = count(ours, "num_hidden_layers")
    sizes = {
        "hidden size": (count(theirs, "target_hidden_size", "hidden_size"), count(ours, "hidden_size")),
        "vocabulary": (count(theirs, "vocab_size"), count(ours, "vocab_size")),
        "depth": (count(theirs, "num_target_layers") or depth, depth),
    }
    for what, (wanted, found) in sizes.items():
        if wanted != found:
            raise SurgeonError(f"The drafter {drafter.label} is for a {what} of {wanted}, but the model's is {found}.")
    states = states_read(drafter.config)
    if not isinstance(states, list) or not all(type(state) is int and 0 <= state <= depth for state in states):
        raise SurgeonError(
            f"The drafter {drafter.label} reads layers {states!s:.80}, counted from 1, but the model has {depth}."
        )
