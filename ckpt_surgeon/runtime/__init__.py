"""Running a model, one layer at a time. `evaluation`, `calibration`, `tuning` and `fitting` build on this.

From the files upwards:

    source, windows      a checkpoint's config and tokenizer, and a text as batches of tokens
    device, memory       where it computes, and whether it fits there
    internals            the private names of transformers and torch
    decoding             stored bytes as tensors on the device
    placement, weights   which parameter each stored tensor fills, and filling and emptying them
    stream               the hidden states of all batches, between two layers
    lm_head, mtp_head    from the last states to logits and to drafts
    model                all of these together
    resident, generation a model that stays in memory, and writing text with it
"""

from importlib.util import find_spec

from ckpt_surgeon.errors import SurgeonError


def require_libraries() -> None:
    """Call this before importing any module that needs torch."""
    if not all(find_spec(library) for library in ("torch", "transformers")):
        raise SurgeonError('Running a model needs the eval extra. In a clone of ckpt-surgeon: pip install ".[eval]"')
