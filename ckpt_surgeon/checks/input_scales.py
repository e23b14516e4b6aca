"""Scales for activations and the KV cache that calibration never set."""

from collections.abc import Iterator

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.catalogue import usual_fix
from ckpt_surgeon.core.dtypes import FLOATS, FP8_MAX, Array
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.dialects.layout import dialect_of

_CODE = "scale-uncalibrated"
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_INPUT_SCALES = (".input_scale", ".input_global_scale", ".qscale_act")
_KEY_PROJECTIONS = ("k_proj", "qkv_proj", "kv_b_proj")
# The largest input that a calibrated scale provides for lies between these, with room to spare.
_LEAST_RANGE, _GREATEST_RANGE = 1e-4, 1e7


def is_input_scale(module: Module, part: str) -> bool:
    """Whether this tensor scales activations or the cache, so that the weights are sound whatever it holds."""
    return module.tensor_name(part).endswith(_CACHE_SCALES + _INPUT_SCALES) and module.parts[part].dtype in FLOATS


def input_scale_findings(module: Module, part: str, values: Array, is_modelopt: bool) -> Iterator[Finding]:
    name = module.tensor_name(part)
    is_cache = name.endswith(_CACHE_SCALES)
    if not (is_cache or module.scheme.activations):
        return
    what = "the KV cache" if is_cache else "the inputs"
    severity: Severity = "warning"
    if not np.isfinite(values).all() or (values <= 0).any():
        severity, fault = "error", "zero" if (values == 0).any() else "negative, infinite or NaN"
    elif (values == 1).all():
        # ModelOpt sets some scales to 1 on purpose.
        severity = "note" if is_modelopt else "warning"
        fault = "exactly 1, the value that it starts with"
    elif all(_LEAST_RANGE < _range(module, part, float(value)) < _GREATEST_RANGE for value in values.flat):
        return
    else:
        fault = "far too small or too large for any activation"
    code = "not-finite" if not np.isfinite(values).all() else "zero-scale" if fault == "zero" else _CODE
    yield Finding(severity, code, f"this scale for {what} is {fault}", (name,), usual_fix(_CODE))


def _range(module: Module, part: str, scale: float) -> float:
    found = module.scheme.codec.input_range(module, {part: scale})
    return found[1] if found else scale * FP8_MAX


def absent_cache_scale_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """vLLM takes 1 for a scale that compressed-tensors declares and does not store."""
    declared = dialect_of(checkpoint).config
    scheme = declared.get("kv_cache_scheme")
    if declared.get("quant_method") != COMPRESSED or not isinstance(scheme, dict) or scheme.get("dynamic"):
        return
    trunk = [module for module in checkpoint.modules.values() if not module.place.mtp]
    stored = {(module.place.layer, module.place.leaf) for module in trunk if module.name.endswith(_CACHE_SCALES)}
    for module in trunk:
        layer = module.place.layer
        if layer is None or module.place.leaf not in _KEY_PROJECTIONS or (layer, "kv_scale") in stored:
            continue
        absent = [leaf for leaf in ("k_scale", "v_scale") if (layer, leaf) not in stored]
        if names := tuple(f"{module.name.rpartition('.')[0]}.{leaf}" for leaf in absent):
            text = "in no file, although kv_cache_scheme declares a KV cache with calibrated scales"
            yield Finding("warning", _CODE, text, names)
