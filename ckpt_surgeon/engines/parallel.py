"""Whether the shapes divide for tensor parallelism, by vLLM's rules."""

from collections.abc import Iterator

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.finding import Finding

_SPLIT_BY_INPUT = ("o_proj", "out_proj", "down_proj", "w2")
_REPLICATED = ("q_a_proj", "kv_a_proj_with_mqa")


def parallel_findings(checkpoint: Checkpoint, size: int) -> Iterator[Finding]:
    settings, config_name = checkpoint.settings, checkpoint.base.config_name
    key_value_heads = count(settings, "num_key_value_heads", "num_attention_heads")
    for key in (
        "num_attention_heads",
        "num_key_value_heads",
        "linear_num_key_heads",
        "linear_num_value_heads",
        "mamba_num_heads",
    ):
        heads = count(settings, key)
        # Key and value heads are replicated where there are fewer of them than ranks.
        if heads % size and not (key == "num_key_value_heads" and size % heads == 0):
            yield Finding("error", "tensor-parallel", f"{key} is {heads}, which {size} does not divide", (config_name,))
    if not checkpoint.family:
        yield Finding("note", "checks-skipped", "Unknown architecture: only standard names were checked for --tp")
    for module in checkpoint.modules.values() if size > 1 else ():
        leaf = module.place.path.rpartition(".")[2]
        if module.role not in roles.PROJECTIONS or len(module.shape) < 2 or leaf in _REPLICATED:
            continue
        by_input = leaf in _SPLIT_BY_INPUT
        length, unit = module.shape[-1 if by_input else -2], module.scheme.block[by_input] or 1
        ranks = min(size, key_value_heads or size) if leaf in ("k_proj", "v_proj") else size
        if leaf == "gate_up_proj":
            length //= 2
        elif leaf in ("in_proj_qkv", "in_proj_qkvz"):
            length = count(settings, "linear_num_key_heads") * count(settings, "linear_key_head_dim") or length
        if ranks > 1 and length % (ranks * unit):
            parts = f"{ranks} parts" + f" that are multiples of {unit}" * (unit > 1)
            way_out = "; --enable-expert-parallel leaves experts whole" * (module.role == roles.EXPERTS)
            text = f"{length} {'inputs' if by_input else 'outputs'} do not split into {parts}{way_out}"
            yield Finding("error", "tensor-parallel", text, (module.name,))
