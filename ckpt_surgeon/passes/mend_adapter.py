"""The mend for a model that was saved with PEFT's wrappers, before or after PEFT's merge_adapter()."""

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.folder import adapter as peft
from ckpt_surgeon.passes.merge_lora import merge_own_adapter

_SAMPLED_MODULES = 64


def mend_adapter(checkpoint: Checkpoint, original: Checkpoint | None) -> Checkpoint:
    """Merges the factors, unless merge_adapter() has added their product to the base layers already."""
    factors = [module for name, module in checkpoint.modules.items() if peft.parse(name).kind in peft.FACTORS]
    merged = merge_own_adapter(checkpoint)
    if not factors:
        return merged
    bare = merge_own_adapter(checkpoint.edit("drop_factors", drop=factors))
    if not _holds_product(bare, merged, original):
        return merged
    if not original:
        raise SurgeonError(
            f"The base layers of {checkpoint.label} seem to hold the adapter already, as after merge_adapter(). "
            "Its base shows whether they do: name that with --from."
        )
    return bare.with_remarks(Remark.note("The base layers hold the adapter already, so its factors are dropped."))


def _holds_product(bare: Checkpoint, merged: Checkpoint, original: Checkpoint | None) -> bool:
    """Projects the base layers, less the original's, onto what merging adds. Without an original, noise may hide it."""
    pairs = ((module, merged.modules.get(name, module)) for name, module in bare.modules.items())
    adapted = [(old, new) for old, new in pairs if new.weight.operations() and weights.decodable(old)]
    overlap = squares = variance = 0.0
    for old, new in adapted[:_SAMPLED_MODULES]:
        base = weights.sample(old).astype(np.float64)
        product = weights.sample(new) - base
        twin = original.counterpart(old, bare) if original else None
        if twin and twin.shape == old.shape and weights.decodable(twin):
            base -= weights.sample(twin)
        overlap += (base * product).sum()
        squares += np.square(product).sum()
        variance += np.square(base * product).sum()
    is_once = squares / 2 < overlap and (original is not None or overlap < 1.5 * squares)
    return bool(is_once and overlap > 5 * variance**0.5)
