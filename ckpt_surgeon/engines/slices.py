"""How tensor parallelism cuts a linear layer, by the rules that vLLM and SGLang share."""

from collections.abc import Collection
from typing import NamedTuple

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.engines.rule import Situation
from ckpt_surgeon.families.table import FAMILIES

KERNEL_GROUP_SIZES = (128, 64, 32)
_REPLICATED = {leaf for family in FAMILIES for leaf in family.replicated_leaves}


class Cut(NamedTuple):
    length: int  # of the side that is cut
    ranks: int
    by_inputs: bool

    @property
    def width(self) -> int:
        """Of one rank's slice."""
        return self.length // self.ranks

    def problem(self, unit: int) -> str:
        """Empty if every slice is a whole number of units."""
        if self.length % (self.ranks * unit) == 0:
            return ""
        side = f"{self.length} {'inputs' if self.by_inputs else 'outputs'}"
        if self.ranks == 1:
            return f"{side} are no multiple of {unit}"
        multiples = f" that are multiples of {unit}" if unit > 1 else ""
        return f"{side} do not split into {self.ranks} parts{multiples}"


def largest_group_size(widths: Collection[int]) -> int:
    """The largest that has kernels and divides all these widths. 0 if there is none, which means whole rows."""
    return next((size for size in KERNEL_GROUP_SIZES if all(width % size == 0 for width in widths)), 0)


def cut_of(module: Module, situation: Situation) -> Cut | None:
    """None for a module that every rank holds whole, or whose shape is unknown."""
    leaf, settings = module.place.leaf, situation.checkpoint.settings
    is_known = module.role in roles.PROJECTIONS and len(module.shape) >= 2 and module.scheme.codec.understood
    # vLLM pads the slices of gpt-oss's experts.
    is_padded = module.is_stack and module.place.layout == roles.Layout.INTERLEAVED
    if not is_known or is_padded or leaf in _REPLICATED:
        return None
    by_inputs, ranks = module.place.is_output, situation.target.ranks
    length = module.shape[-1] if by_inputs else module.shape[-2]
    if leaf in ("k_proj", "v_proj"):
        # With fewer key and value heads than ranks, each is held by several.
        ranks = min(ranks, count(settings, "num_key_value_heads", "num_attention_heads") or ranks)
    elif leaf == "gate_up_proj":
        length //= 2
    elif leaf in ("in_proj_qkv", "in_proj_qkvz"):
        # Each of the joined parts is cut on its own, and the keys are the narrowest.
        length = count(settings, "linear_num_key_heads") * count(settings, "linear_key_head_dim") or length
    return Cut(length, ranks, by_inputs)


def cut_of_inputs(module: Module, situation: Situation) -> Cut | None:
    """Groups run along the inputs. A layer that is split by its outputs has all of them on every rank."""
    cut = cut_of(module, situation)
    return cut if cut is None or cut.by_inputs else Cut(module.shape[-1], 1, by_inputs=True)


def fitting_group_size(modules: Collection[Module], situation: Situation) -> int | None:
    """The largest that kernels take and that divides the present groups and each rank's inputs."""
    return next((size for size in KERNEL_GROUP_SIZES if all(_fits(m, size, situation) for m in modules)), None)


def _fits(module: Module, size: int, situation: Situation) -> bool:
    cut = cut_of_inputs(module, situation)
    if module.scheme.block[1] % size or not cut or cut.problem(size):
        return False
    # A slice of experts must hold more than one group, or Marlin misplaces their scales.
    return module.role != roles.EXPERTS or cut.width > size
