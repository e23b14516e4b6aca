"""What vLLM cannot load under one kind of quantization config."""

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import CHANNEL, COMPRESSED, MODELOPT
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.engines import remedies
from ckpt_surgeon.engines.rule import Deployment, Rule, saying


def _has_no_modelopt_method(module: Module, deployment: Deployment) -> str:
    """vLLM reads FP8 experts per tensor, or in a mixed config in blocks under Qwen's names, and no linear layer so."""
    scheme = module.scheme
    if not scheme.in_blocks and not (scheme.block == CHANNEL and scheme.codec.understood):
        return ""
    has_own_names = scheme.packing == MODELOPT
    if module.role == roles.EXPERTS:
        is_mixed = not deployment.dialect.default.quantized
        is_loaded = is_mixed and not has_own_names
    else:
        is_loaded = has_own_names
    return "" if is_loaded else f"under ModelOpt's config, vLLM cannot load {module.role} stored as this {module.label}"


def _is_odd_embedding(module: Module) -> bool:
    is_loaded = module.scheme.codec.is_integer and module.scheme.bits in (2, 4, 8) and module.scheme.symmetric
    return module.role == roles.EMBEDDING and module.needs_declaring and not is_loaded


def _is_cache_scale(module: Module) -> bool:
    return module.role == roles.BUFFER and module.name.endswith((".k_scale", ".v_scale"))


RULES = (
    Rule(
        code="scheme-unsupported",
        dialects=(MODELOPT,),
        module_test=_has_no_modelopt_method,
        remedy=remedies.compressed_tensors,
        evidence="Ran 0.35's loader. See get_quant_method of ModelOptMixedPrecisionConfig, and ModelOptFp8MoEMethod.",
    ),
    Rule(
        code="scheme-unsupported",
        dialects=(COMPRESSED,),
        module_test=saying("under compressed-tensors, vLLM cannot load an embedding in {label}", _is_odd_embedding),
        remedy=remedies.sixteen_bits,
        evidence="Read 0.35, CompressedTensorsEmbeddingWNA16Int: whole codes in each word, and no zero points.",
    ),
    Rule(
        code="kv-scale-unused",
        dialects=(Dialect.name,),
        module_test=saying(
            "vLLM has no place for scales of the KV cache in a model without a quantization config",
            _is_cache_scale,
        ),
        remedy=remedies.dropped,
        evidence="Ran 0.35's loader: only a quantization config renames these scales, and makes parameters for them.",
    ),
)
