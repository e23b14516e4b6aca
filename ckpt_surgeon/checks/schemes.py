"""Findings on schemes: the config against what is stored, fused groups, and scales that calibration never set."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.catalogue import usual_fix
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.dtypes import FLOATS, FP8_MAX, Array
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.scheme import COMPRESSED, Scheme
from ckpt_surgeon.dialects.dialect import Dialect, agrees
from ckpt_surgeon.dialects.layout import dialect_of

_CODE = "scale-uncalibrated"
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_INPUT_SCALES = (".input_scale", ".input_global_scale", ".qscale_act")
_KEY_PROJECTIONS = ("k_proj", "qkv_proj", "kv_b_proj")
# The largest input that a calibrated scale provides for lies between these, with room to spare.
_LEAST_RANGE, _GREATEST_RANGE = 1e-4, 1e7


def misdeclared(checkpoint: Checkpoint) -> list[tuple[Module, Scheme]]:
    """The modules that are not stored as the config says, each with what it says."""
    dialect = dialect_of(checkpoint)
    if not dialect.is_understood:
        return []
    modules = [module for module in checkpoint.modules.values() if not module.flaw and not dialect.is_exempt(module)]
    if not checkpoint.config.get("quantization_config") and checkpoint.settings.get("quantization_config"):
        # A declaration under text_config is about the language model alone.
        modules = [module for module in modules if module.role != roles.VISION or module.scheme.quantized]
    pairs = ((module, dialect.declared(module.name, module.place)) for module in modules)
    return [(module, declared) for module, declared in pairs if not agrees(module, declared)]


def mixed_groups(checkpoint: Checkpoint) -> list[list[Module]]:
    """The fused groups whose members differ in scheme."""
    fused = (module for module in checkpoint.modules.values() if module.place.fused and not module.flaw)
    # The scale of an n-gram table goes with its shards, but has no scheme.
    groups = fused_groups(module for module in fused if module.holds_ngram_rows or not module.place.is_ple_table)
    return [group for group in groups if len({m.scheme for m in group}) > 1 and not _has_experts_twice(group)]


def _has_experts_twice(group: list[Module]) -> bool:
    return len({module.is_stack for module in group}) > 1


class SurplusExperts(NamedTuple):
    modules: list[Module]
    is_certain: bool  # the single experts are quantized, so the config shows which form counts


def surplus_experts(checkpoint: Checkpoint) -> Iterator[SurplusExperts]:
    """For each layer that stores its experts both stacked and one by one: the form that is left over."""
    if not any(module.is_stack for module in checkpoint.modules.values()):
        return
    for group in filter(_has_experts_twice, fused_groups(checkpoint.modules.values())):
        stacked = [module for module in group if module.is_stack]
        single = [module for module in group if not module.is_stack]
        declared = dialect_of(checkpoint).declared(single[0].name, single[0].place)
        yield SurplusExperts(stacked if declared.quantized else single, single[0].scheme.quantized)


def quantized_routers(checkpoint: Checkpoint) -> list[Module]:
    routers = (module for module in checkpoint.modules.values() if module.role == roles.ROUTER)
    return [module for module in routers if module.needs_declaring and not module.flaw]


def scheme_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    dialect = dialect_of(checkpoint)
    yield from _mismatches(checkpoint, dialect)
    yield from map(_describe_mixed, mixed_groups(checkpoint))
    for surplus in surplus_experts(checkpoint):
        text = "the layer's experts are stored both stacked and one by one"
        yield Finding("error", "stale-tensor", text, tuple(module.name for module in surplus.modules))
    for module in checkpoint.mtp_modules:
        if module.role == roles.MTP_PROJECTION and module.scheme.quantized:
            yield Finding("warning", "mtp-projection-quantized", "quantized, where 16 bits are safe", (module.name,))
    for module in quantized_routers(checkpoint):
        # vLLM loads the integer routers of some AutoRound releases, and any router of a few families.
        may_load = not checkpoint.family or checkpoint.family.takes_quantized_router or module.scheme.codec.is_integer
        text = f"a router that is stored as {module.label}, where most engines build a 16-bit one"
        yield Finding("warning" if may_load else "error", "router-quantized", text, (module.name,))
    yield from _cache_scale_findings(checkpoint, dialect)
    yield from dialect.findings(checkpoint)


def _describe_mixed(group: list[Module]) -> Finding:
    counts = Counter(module.scheme for module in group)
    labels = {scheme.label for scheme in counts}
    if len(labels) == 1:
        labels = set(map(_in_full, counts))
    if group[0].role == roles.EXPERTS:
        # Of a layer's hundreds of experts, name those that stand out.
        rarest = min(counts, key=counts.__getitem__)
        group = [module for module in group if module.scheme == rarest]
    text = f"fused into {group[0].place.fused} by engines, but stored as {' and '.join(sorted(labels))}"
    return Finding("error", "fused-mixed", text, tuple(module.name for module in group))


def _cache_scale_findings(checkpoint: Checkpoint, dialect: Dialect) -> Iterator[Finding]:
    """Findings on the scales of the KV cache.

    vLLM reads one for each layer, or one for each head if `kv_cache_scheme` says so.
    """
    if not dialect.is_understood or not (checkpoint.family or dialect.is_present):
        return
    cache_scheme = dialect.config.get("kv_cache_scheme")
    is_per_head = isinstance(cache_scheme, dict) and cache_scheme.get("strategy") == "attn_head"
    heads = count(checkpoint.settings, "num_key_value_heads", "num_attention_heads")
    for name, module in checkpoint.modules.items():
        if module.role != roles.BUFFER or not name.endswith(_CACHE_SCALES):
            continue
        size = module.weight.size
        if size != 1 and not (is_per_head and heads in (size, 0)):
            expected = f"one for each of {heads} heads" if is_per_head else "one for each layer"
            text = f"holds {size} scales for the KV cache, where the declared method reads {expected}"
            yield Finding("error", "kv-scale-shape", text, (name,))


def _mismatches(checkpoint: Checkpoint, dialect: Dialect) -> Iterator[Finding]:
    wrong = misdeclared(checkpoint)
    quantized_paths = {m.place.path for m in checkpoint.modules.values() if m.scheme.quantized} if wrong else set()
    for module, declared in wrong:
        stored, said = module.label, dialect.describe(declared)
        if module.scheme.label == said:
            stored, said = (_in_full(scheme) for scheme in (module.scheme, declared))
        text = f"stored as {stored}, while the config declares {said}"
        is_whole_kind_plain = bool(quantized_paths) and module.place.path not in quantized_paths
        # Under some dialects, vLLM reads from the headers that a linear layer is 16-bit, so their tools do not say.
        is_single_expert = module.role == roles.EXPERTS and not module.is_stack
        is_inferred = is_whole_kind_plain and not is_single_expert and dialect.is_inferred_plain(module)
        # Whether an engine quantizes the tower of an unknown architecture cannot be told.
        is_unknown_tower = module.role == roles.VISION and not checkpoint.family and not module.scheme.quantized
        if is_unknown_tower or is_inferred:
            yield Finding("warning", "scheme-undeclared", text, (module.name,))
        else:
            yield Finding("error", "scheme-mismatch", text, (module.name,))


def _in_full(scheme: Scheme) -> str:
    activations = f" and {scheme.activations:.20} activations" if scheme.activations else ""
    return f"{scheme.label} with {scheme.packing} tensors{activations}"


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
    """Findings on scales of the KV cache that compressed-tensors declares and does not store. vLLM takes 1 for them."""
    declared = dialect_of(checkpoint).config
    scheme = declared.get("kv_cache_scheme")
    if declared.get("quant_method") != COMPRESSED or not isinstance(scheme, dict) or scheme.get("dynamic"):
        return
    trunk = checkpoint.trunk_modules
    stored = {(module.place.layer, module.place.leaf) for module in trunk if module.name.endswith(_CACHE_SCALES)}
    for module in trunk:
        layer = module.place.layer
        if layer is None or module.place.leaf not in _KEY_PROJECTIONS or (layer, "kv_scale") in stored:
            continue
        absent = [leaf for leaf in ("k_scale", "v_scale") if (layer, leaf) not in stored]
        if names := tuple(f"{module.name.rpartition('.')[0]}.{leaf}" for leaf in absent):
            text = "in no file, although kv_cache_scheme declares a KV cache with calibrated scales"
            yield Finding("warning", _CODE, text, names)
