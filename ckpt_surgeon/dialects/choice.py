"""Which dialect a checkpoint speaks, and whether it tells the truth about a module."""

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, quantization_of
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import COMPRESSED, Scheme
from ckpt_surgeon.dialects import auto_round, modelopt
from ckpt_surgeon.dialects.awq import Awq
from ckpt_surgeon.dialects.compressed import Compressed
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.dialects.fp8 import Fp8
from ckpt_surgeon.dialects.gptq import Gptq
from ckpt_surgeon.dialects.patterns import BadConfig

COPIES = ("quantization_config.json", "quantize_config.json", "quant_config.json", modelopt.FILE)

METHODS = (COMPRESSED, "auto-round", "gptq", "awq", "fp8")


class UnknownDialect(Dialect):
    """A dialect that is carried along unread, or a `quant_method` that is lost or misspelt."""

    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config)
        self.name = name


def effective_quantization(config: Config, copies: dict[str, Config]) -> object:
    """What engines go by: the embedded config, or else ModelOpt's file."""
    return quantization_of(config) or copies.get(modelopt.FILE)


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
    if method.lower().startswith("modelopt") or "quant_algo" in quantization or "quantization" in quantization:
        return modelopt.ModelOpt(quantization)
    if method in ("auto-round", "intel/auto-round") and auto_round.is_integer(quantization):
        return auto_round.AutoRound(quantization)
    if method == "awq" and str(quantization.get("version", "gemm")).lower() == "gemm":
        return Awq(quantization)
    if method == "gptq" and quantization.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2"):
        return Gptq(quantization)
    if method in ("fp8", COMPRESSED):
        return Fp8(quantization) if method == "fp8" else Compressed(quantization)
    return UnknownDialect(quantization, method or "unnamed")


def intended_method(dialect: Dialect) -> str | None:
    """The method that a config without a usable `quant_method` was plainly written for."""
    if not isinstance(dialect, UnknownDialect) or dialect.name in METHODS:
        return None
    if (respelt := dialect.name.lower().replace("_", "-")) in METHODS:
        return respelt
    telltales = {"config_groups": COMPRESSED, "packing_format": "auto-round", "zero_point": "awq", "desc_act": "gptq"}
    telltales["activation_scheme"] = "fp8"
    return next(
        (method for key, method in telltales.items() if key in dialect.config and dialect.name == "unnamed"), None
    )


def is_quantizable(module: Module) -> bool:
    """Whether engines would apply a declared scheme to this module. They never do to routers, norms and the like."""
    role = module.role
    if role == roles.VISION:
        return len(module.shape) == 2 and "weight" in module.parts and not _is_table(module.place.path)
    if role == roles.MTP_PROJECTION:
        return module.place.prefix == "mtp."
    if role == roles.HEAD:
        return not module.place.mtp
    return role in roles.PROJECTIONS or role == roles.RECURRENT_GATE


def _is_table(path: str) -> bool:
    leaf = path.rpartition(".")[2]
    return "embed" in leaf and "proj" not in leaf


def agrees(module: Module, declared: Scheme) -> bool:
    stored = module.scheme
    if stored == declared:
        return True
    if not stored.quantized:
        return not is_quantizable(module)
    if stored.kind == "other":
        # Quantized stacks are not read.
        return not module.needs_declaring or (module.is_stack and declared.quantized)
    if stored.kind == declared.kind == "nvfp4" and not declared.activations:
        return stored.packing == declared.packing == "modelopt"
    return stored._replace(borrows=False) == declared._replace(borrows=False)
