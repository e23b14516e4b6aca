"""The layout of the community's patched vLLM: an AutoRound config, and FP8 layers that the config calls 16-bit."""

from collections.abc import Sequence

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.fp8 import FP8, QWEN_PACKING
from ckpt_surgeon.codecs.gptq import GptqCodec
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import BLOCK, has_whole_blocks
from ckpt_surgeon.dialects.auto_round import AutoRound
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.errors import SurgeonError


def require_auto_round(dialect: Dialect, label: str) -> None:
    if not isinstance(dialect, AutoRound):
        raise SurgeonError(f"The patched-vllm layout needs an AutoRound base; the config of {label} is {dialect.name}.")


def adopt(modules: Sequence[Module], dtype: str) -> dict[str, Module]:
    """Quantized modules under the names that the patch reads."""
    for module in modules:
        in_whole_blocks = module.scheme.block == BLOCK and has_whole_blocks(module.shape, BLOCK)
        if not in_whole_blocks and not isinstance(module.scheme.codec, GptqCodec):
            raise SurgeonError(
                f"{module.name} is {module.label} {list(module.shape)}, but the patched vLLM reads "
                "only AutoRound's INT4, and FP8 in whole blocks of 128."
            )
    return {m.name: m.scheme.codec.repacked(m, QWEN_PACKING, dtype) for m in modules if not m.flaw}


def is_found_by_patch(module: Module) -> bool:
    return module.scheme.codec == FP8


def needs_patch(checkpoint: Checkpoint, dialect: Dialect) -> bool:
    if checkpoint.patched_layout:
        return True
    return isinstance(dialect.default.codec, GptqCodec) and any(map(is_found_by_patch, checkpoint.modules.values()))
