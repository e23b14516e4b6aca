"""Formats that no codec here decodes, such as INT8 with INT8 activations. transformers loads those, as a whole."""

from copy import deepcopy
from importlib import import_module
from typing import Any

from ckpt_surgeon.codecs.weights import decodable
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import quantization_of
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.arithmetic import Arithmetic
from ckpt_surgeon.runtime.failures import explained
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.network import is_mtp, refuse_faults


def is_foreign(source: ModelSource) -> bool:
    if not isinstance(quantization_of(source.checkpoint.config), dict):
        return False
    if dialect_of(source.checkpoint).rotates_activations:  # Decoding the weights would leave that out.
        return True
    modules = source.checkpoint.modules.values()
    used = [m for m in modules if not m.place.mtp and m.role not in (roles.VISION, roles.PLE, roles.BUFFER)]
    return any(not decodable(m) or (m.needs_declaring and not m.scheme.codec.understood) for m in used)


def require_loadable(source: ModelSource, arithmetic: Arithmetic) -> None:
    """Better to learn of a missing library before the reference has run for an hour."""
    if source.checkpoint.steps:
        raise SurgeonError(
            f"{source.name} has a format that transformers loads from the files, which lack your changes. "
            "Save it, and score the result."
        )
    quantizers = import_module("transformers.quantizers").AutoHfQuantizer
    declared = deepcopy(quantization_of(source.checkpoint.config))
    with explained(source.name, "load it"):
        if quantizers.supports_quant_method(declared):
            quantizer = quantizers.from_config(declared, pre_quantized=True)
            quantizer.validate_environment(device_map={"": str(arithmetic.device)})


def load_foreign(source: ModelSource, arithmetic: Arithmetic) -> Any:
    files = source.checkpoint.base.source
    config = deepcopy(source.config)
    config.quantization_config = deepcopy(quantization_of(source.checkpoint.config))
    with explained(source.name, "load it"):
        model, report = source.model_class.from_pretrained(
            files.path or files.hub_id,
            revision=files.commit or "main",
            config=config,
            dtype=arithmetic.dtype,
            device_map=str(arithmetic.device),
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation=None,  # A config may name a kernel to download.
            ignore_mismatched_sizes=True,  # They are then reported by name.
            output_loading_info=True,
        )
    faults = {
        "missing": report["missing_keys"],
        "unexpected": [name for name in report["unexpected_keys"] if not is_mtp(source, name)],
        "misshapen": [name for name, *_ in report["mismatched_keys"]],
    }
    refuse_faults(source.name, faults)
    if not arithmetic.rounds_activations:
        for module in model.modules():
            module.quantization_enabled = False  # compressed-tensors' switch; the weights are rounded already.
    return model
