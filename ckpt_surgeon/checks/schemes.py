"""Findings on schemes: what the config declares against what is stored, and fused groups."""

from collections.abc import Iterator

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.dialects.awq import Awq
from ckpt_surgeon.dialects.choice import (
    UnknownDialect,
    agrees,
    intended_method,
    is_quantizable,
)
from ckpt_surgeon.dialects.compressed import Compressed, passed_on
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.dialects.layout import dialect_of


def misdeclared(checkpoint: Checkpoint) -> list[tuple[Module, Scheme]]:
    dialect = dialect_of(checkpoint)
    if isinstance(dialect, UnknownDialect):
        return []
    modules = [module for module in checkpoint.modules.values() if not module.flaw]
    if dialect.name == "auto-round":
        # auto-round 0.12 quantizes mtp.fc outside its declared blocks. That has a warning of its own.
        modules = [m for m in modules if m.role != roles.MTP_PROJECTION or m.scheme.kind != "int"]
    pairs = ((module, dialect.declared(module.name, module.place)) for module in modules)
    return [(module, declared) for module, declared in pairs if not agrees(module, declared)]


def mixed_groups(checkpoint: Checkpoint) -> list[list[Module]]:
    groups = fused_groups(module for module in checkpoint.modules.values() if module.place.fused and not module.flaw)
    return [group for group in groups if len({module.scheme for module in group}) > 1 and not _doubled(group)]


def _doubled(group: list[Module]) -> bool:
    return len({module.place.expert is None for module in group}) > 1


def doubled_experts(checkpoint: Checkpoint) -> Iterator[tuple[list[Module], bool]]:
    """Of a layer's experts that are both stacked and single: the surplus form, and whether the config says so."""
    if not any(module.place.expert is None and module.is_stack for module in checkpoint.modules.values()):
        return
    for group in filter(_doubled, fused_groups(checkpoint.modules.values())):
        stacked, single = ([module for module in group if module.is_stack == wanted] for wanted in (True, False))
        declared = dialect_of(checkpoint).declared(single[0].name, single[0].place)
        yield stacked if declared.quantized else single, single[0].scheme.quantized


def scheme_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    dialect, subject = dialect_of(checkpoint), (checkpoint.base.config_name,)
    yield from (
        _foreign(checkpoint, dialect) if isinstance(dialect, UnknownDialect) else _mismatches(checkpoint, dialect)
    )
    for group in mixed_groups(checkpoint):
        labels = {module.scheme: module.scheme.label for module in group}
        names = sorted(set(labels.values())) if len(set(labels.values())) > 1 else sorted(map(_in_full, labels))
        if group[0].role == roles.EXPERTS:
            rarest = min(labels, key=lambda scheme: sum(module.scheme == scheme for module in group))
            group = [module for module in group if module.scheme == rarest]
        text = f"fused into {group[0].place.fused} by engines, but stored as {' and '.join(names)}"
        yield Finding("error", "fused-mixed", text, tuple(module.name for module in group))
    for surplus, _ in doubled_experts(checkpoint):
        yield Finding(
            "error",
            "stale-tensor",
            "the layer's experts are stored both stacked and one by one",
            tuple(m.name for m in surplus),
        )
    if projections := tuple(
        m.name for m in checkpoint.mtp_modules if m.role == roles.MTP_PROJECTION and m.scheme.quantized
    ):
        yield Finding("warning", "mtp-projection-quantized", "quantized, where 16 bits are safe", projections)
    if dialect.name == "gptq" and dialect.config.get("desc_act") and dialect.default.block[1]:
        yield Finding("warning", "activation-order", "desc_act is true", subject)
    if isinstance(dialect, Compressed):
        yield from _compressed_details(checkpoint, dialect)


def _foreign(checkpoint: Checkpoint, dialect: UnknownDialect) -> Iterator[Finding]:
    subject, kinds = (checkpoint.base.config_name,), {module.scheme.kind for module in checkpoint.modules.values()}
    if kinds <= {"float"}:
        yield Finding(
            "error",
            "scheme-mismatch",
            f"declares quantization ({dialect.name:.60}), but no tensor is quantized",
            subject,
        )
    elif method := intended_method(dialect):
        yield Finding(
            "error", "config-method", f"its quant_method is absent or misspelt, and should be {method}", subject
        )
    elif dialect.name == "unnamed" and "other" not in kinds:
        yield Finding("error", "config-method", "its quantization config has no quant_method", subject)
    else:
        yield Finding("note", "checks-skipped", f"Unknown quantization method ({dialect.name:.60}): skipped its config")


def _mismatches(checkpoint: Checkpoint, dialect: Dialect) -> Iterator[Finding]:
    wrong = misdeclared(checkpoint)
    quantized_paths = {m.place.path for m in checkpoint.modules.values() if m.scheme.quantized} if wrong else set()
    for module, declared in wrong:
        stored, said = module.label, "no quantization" if dialect.name == "none" else declared.label
        if group := passed_on(declared):
            said = f"{declared.bits}-bit weights in the format {group['format']!r:.40}"
        elif module.scheme.label == declared.label:
            stored, said = (_in_full(scheme) for scheme in (module.scheme, declared))
        text = f"stored as {stored}, while the config declares {said}"
        if _vllm_infers(dialect, module) and quantized_paths and module.place.path not in quantized_paths:
            yield Finding("warning", "scheme-undeclared", text, (module.name,))
        else:
            yield Finding("error", "scheme-mismatch", text, (module.name,))


def _compressed_details(checkpoint: Checkpoint, dialect: Compressed) -> Iterator[Finding]:
    """What this dialect's loaders need beyond the right schemes."""
    head, dtype = checkpoint.lm_head, checkpoint.dtype
    name = "language_model.lm_head" if "text_config" in checkpoint.config else "lm_head"
    if head and head.scheme.quantized and not dialect.vllm_targets_head(name):
        yield Finding("warning", "head-target", "quantized, but no target matches it under vLLM's name", (head.name,))
    for module in checkpoint.modules.values():
        if module.scheme.kind == "int":
            scale = module.parts.get("weight_scale")
            if scale and {scale.dtype, dtype} == {"F16", "BF16"}:
                yield Finding("warning", "scale-dtype", f"has {scale.dtype} scales in a {dtype} model", (module.name,))
        elif module.place.expert is None and not module.scheme.quantized and is_quantizable(module):
            mentioned = (
                dialect.ignores(module.name, module.place) or dialect.declared(module.name, module.place).quantized
            )
            if not mentioned and module.role != roles.HEAD and not module.is_stack:
                yield Finding("warning", "scheme-undeclared", "neither a target nor ignored", (module.name,))
    status = dialect.config.get("quantization_status")
    if status != "compressed" and any("weight_packed" in module.parts for module in checkpoint.modules.values()):
        text = f"quantization_status is {status!r:.30}, but the weights are packed"
        yield Finding("warning", "config-status", text, (checkpoint.base.config_name,))


def _in_full(scheme: Scheme) -> str:
    activations = f" and {scheme.activations:.20} activations" if scheme.activations else ""
    return f"{scheme.label} with {scheme.packing} tensors{activations}"


def _vllm_infers(dialect: Dialect, module: Module) -> bool:
    """For these dialects vLLM reads from the headers which linear layers are 16-bit, so their tools do not say."""
    infers = dialect.name == "gptq" or (isinstance(dialect, Awq) and not dialect.excluded)
    if module.scheme.quantized or (module.role == roles.EXPERTS and not module.is_stack):
        return False
    return infers or (dialect.name in ("auto-round", "awq") and module.role == roles.VISION)
