"""Whether a DFlash drafter fits a model."""

from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import count
from ckpt_surgeon.errors import SurgeonError


def drafted_tokens(checkpoint: Checkpoint, drafter: Checkpoint) -> int:
    """How many tokens the drafter proposes in a step. Refuses one that was made for another model."""
    model, config = checkpoint.settings, drafter.config
    nested = config.get("dflash_config")
    # The speculators library nests the drafter's dimensions, and counts hidden states where DFlash counts layers.
    inner = config.get("transformer_layer_config")
    draft = config | (inner if isinstance(inner, dict) else {}) | (nested if isinstance(nested, dict) else {})
    names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if nested is None and "dflash" not in names:
        raise SurgeonError(f"{drafter.label} is no DFlash drafter: its config has no dflash_config.")
    depth = count(model, "num_hidden_layers")
    sizes = {
        "hidden size": (count(draft, "target_hidden_size", "hidden_size"), count(model, "hidden_size")),
        "vocabulary": (count(draft, "vocab_size"), count(model, "vocab_size")),
        "depth": (count(draft, "num_target_layers") or depth, depth),
    }
    for what, (theirs, ours) in sizes.items():
        if theirs != ours:
            raise SurgeonError(f"The drafter {drafter.label} is for a {what} of {theirs}, but the model's is {ours}.")
    for key, limit in (("target_layer_ids", depth), ("aux_hidden_state_layer_ids", depth + 1)):
        layers = draft.get(key) or []
        if not isinstance(layers, list) or not all(type(layer) is int and 0 <= layer < limit for layer in layers):
            raise SurgeonError(f"The drafter {drafter.label} reads layers {layers!s:.80}, but the model has {depth}.")
    return max(1, (count(draft, "block_size") or 16) - 1)
