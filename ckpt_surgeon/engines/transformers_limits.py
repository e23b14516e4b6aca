"""Sound checkpoints that transformers 5.27 cannot load, whoever wrote them. vLLM is not affected."""

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.dialects.layout import dialect_of


def transformers_obstacle(checkpoint: Checkpoint) -> str | None:
    modules = checkpoint.modules.values()
    experts = {(m.scheme, m.shape) for m in modules if m.place.expert is not None and not m.place.mtp}
    schemes = {scheme for scheme, _ in experts}
    if experts and checkpoint.family and checkpoint.family.only_stacks:
        return "Gemma 4's experts stored one by one (it leaves them random, and only warns)"
    if dialect_of(checkpoint).name != COMPRESSED:
        return None
    if any(module.place.is_ple_table for module in modules):
        return "a PLE table under compressed-tensors"
    if len(schemes) > 1:
        return "routed experts whose scheme differs between layers"
    for scheme, shape in experts:
        in_blocks = scheme.in_blocks and scheme.grid(shape) != (1, 1)
        if scheme.label == "NVFP4":
            return "NVFP4 experts (it leaves out their global scale, without a word)"
        if in_blocks or not scheme.symmetric or not scheme.quantized:
            return f"{scheme.label} {roles.EXPERTS} under compressed-tensors"
    return None
