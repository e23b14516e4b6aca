"""Surgery on LLM checkpoints: `open` one, apply passes, `save` it. These names are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.version import VERSION

if TYPE_CHECKING:
    from ckpt_surgeon.build import save
    from ckpt_surgeon.checkpoint import Checkpoint
    from ckpt_surgeon.commands import check, diff, evaluate, inspect, repair, verify
    from ckpt_surgeon.core.module import Module
    from ckpt_surgeon.fitting.fit import fit
    from ckpt_surgeon.passes.config import set_config, text_only
    from ckpt_surgeon.passes.custom import combine_weights, map_weights, put_tensors
    from ckpt_surgeon.passes.hybrid import fp8_dense, fp8_lm_head, hybrid, int4_experts
    from ckpt_surgeon.passes.merge_lora import merge_lora
    from ckpt_surgeon.passes.modules import drop, rename, take
    from ckpt_surgeon.passes.mtp import drop_mtp, graft_mtp
    from ckpt_surgeon.passes.quantize import quantize
    from ckpt_surgeon.passes.quantize_ngram_table import quantize_ngram_table
    from ckpt_surgeon.passes.rescale_conv1d import rescale_conv1d
    from ckpt_surgeon.passes.trim_drafter import trim_drafter
    from ckpt_surgeon.passes.tune import tune
    from ckpt_surgeon.storage.read.opening import open_checkpoint as open

__version__ = VERSION
__all__ = [
    "Checkpoint",
    "Module",
    "SurgeonError",
    "check",
    "combine_weights",
    "diff",
    "drop",
    "drop_mtp",
    "evaluate",
    "fit",
    "fp8_dense",
    "fp8_lm_head",
    "graft_mtp",
    "hybrid",
    "inspect",
    "int4_experts",
    "map_weights",
    "merge_lora",
    "open",
    "put_tensors",
    "quantize",
    "quantize_ngram_table",
    "rename",
    "repair",
    "rescale_conv1d",
    "save",
    "set_config",
    "take",
    "text_only",
    "trim_drafter",
    "tune",
    "verify",
]

# Imported on first use, since the command line imports this package too, and --help must not wait for numpy.
# Any other name is a pass, in the file of that name in `passes/`.
_HOMES = {
    "Checkpoint": "checkpoint",
    "Module": "core.module",
    "fit": "fitting.fit",
    "open": "storage.read.opening",
    "save": "build",
    **dict.fromkeys(("check", "diff", "evaluate", "inspect", "repair", "verify"), "commands"),
    **dict.fromkeys(("combine_weights", "map_weights", "put_tensors"), "passes.custom"),
    **dict.fromkeys(("drop", "rename", "take"), "passes.modules"),
    **dict.fromkeys(("drop_mtp", "graft_mtp"), "passes.mtp"),
    **dict.fromkeys(("fp8_dense", "fp8_lm_head", "int4_experts"), "passes.hybrid"),
    **dict.fromkeys(("set_config", "text_only"), "passes.config"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_HOMES.get(name, f'passes.{name}')}")
        return getattr(module, "open_checkpoint" if name == "open" else name)

    def __dir__() -> list[str]:
        return __all__
