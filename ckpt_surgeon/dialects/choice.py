"""Which dialect a quantization config is in."""

from ckpt_surgeon.core.config import Config, quantization_of
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.dialects import auto_round, mistral_fp8, modelopt
from ckpt_surgeon.dialects.awq import AwqDialect
from ckpt_surgeon.dialects.compressed import Compressed
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.dialects.fp8 import Fp8Dialect
from ckpt_surgeon.dialects.gptq import GptqDialect
from ckpt_surgeon.dialects.mxfp4 import Mxfp4Dialect
from ckpt_surgeon.dialects.patterns import BadConfig
from ckpt_surgeon.dialects.unknown import UNNAMED, UnknownDialect

COPIES = ("quantization_config.json", "quantize_config.json", "quant_config.json", modelopt.FILE)


def effective_quantization(config: Config, copies: dict[str, Config]) -> object:
    """What engines go by: the embedded config, or else ModelOpt's file."""
    embedded, file = quantization_of(config), copies.get(modelopt.FILE)
    return file if file and (not embedded or modelopt.lacks_its_layers(embedded)) else embedded or None


def from_copy(name: str, copy: Config) -> Config:
    """Older tools left the method out of their stand-alone file, since its name says it."""
    method = {"quantize_config.json": "gptq", "quant_config.json": "awq"}.get(name)
    return copy if "quant_method" in copy or not method else {"quant_method": method} | copy


def read_dialect(quantization: object) -> Dialect:
    if not quantization:
        return Dialect({})
    if not isinstance(quantization, dict):
        raise BadConfig("it is no JSON object")
    method = str(quantization.get("quant_method", ""))
    if method == "mxfp4":
        return Mxfp4Dialect(quantization)
    if method == "fp8" and "moe_quant_algo" in quantization:
        # NVIDIA's DeepSeek-V4 has ModelOpt's keys too, but vLLM reads it as FP8 with other experts.
        return Fp8Dialect(quantization)
    has_modelopt_keys = "quant_algo" in quantization or "quantization" in quantization
    if method.lower().startswith("modelopt") or has_modelopt_keys:
        return modelopt.ModelOpt(quantization)
    if method in ("auto-round", "intel/auto-round") and auto_round.is_integer(quantization):
        return auto_round.AutoRound(quantization)
    if method == "awq" and str(quantization.get("version", "gemm")).lower() == "gemm":
        return AwqDialect(quantization)
    if method == "gptq" and quantization.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2"):
        return GptqDialect(quantization)
    if mistral_fp8.is_per_tensor(quantization):
        return mistral_fp8.MistralFp8(quantization)
    if method in ("fp8", COMPRESSED):
        return Fp8Dialect(quantization) if method == "fp8" else Compressed(quantization)
    return UnknownDialect(quantization, method or UNNAMED)
