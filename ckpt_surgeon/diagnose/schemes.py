"""Findings on schemes: what the config declares against what is stored, and fused groups."""

from collections.abc import Iterator

from ckpt_surgeon.formats.dialects.awq import Awq
from ckpt_surgeon.formats.dialects.choice import Foreign, agrees, from_copy, read_dialect
from ckpt_surgeon.formats.dialects.compressed import Compressed
from ckpt_surgeon.formats.dialects.dialect import Dialect
from ckpt_surgeon.formats.dialects.patterns import BadConfig
from ckpt_surgeon.formats.layout import dialect_of
from ckpt_surgeon.model import roles
from ckpt_surgeon.model.checkpoint import Checkpoint
from ckpt_surgeon.model.config import quantization_of
from ckpt_surgeon.model.finding import Finding
from ckpt_surgeon.model.module import Module, fused_groups
from ckpt_surgeon.model.scheme import Scheme


def misdeclared(checkpoint: Checkpoint) -> list[tuple[Module, Scheme]]:
    dialect = dialect_of(checkpoint)
    if isinstance(dialect, Foreign):
        return []
    modules = [module for module in checkpoint.modules.values() if not module.flaw]
    if dialect.name == "auto-round":
        # auto-round 0.12 quantizes mtp.fc outside its declared blocks. That has a warning of its own.
        modules = [m for m in modules if m.role != roles.MTP_PROJECTION or m.scheme.kind != "int"]
    pairs = ((module, dialect.declared(module.name, module.place)) for module in modules)
    return [(module, declared) for module, declared in pairs if not agrees(module, declared)]


def mixed_groups(checkpoint: Checkpoint) -> list[list[Module]]:
    groups = fused_groups(module for module in checkpoint.modules.values() if module.place.fused and not module.flaw)
    return [group for group in groups if len({module.scheme for module in group}) > 1]


def scheme_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    dialect = dialect_of(checkpoint)
    if isinstance(dialect, Foreign):
        yield Finding("note", "checks-skipped", f"Unknown quantization method ({dialect.name:.60}): skipped its config")
    wrong = misdeclared(checkpoint)
    quantized_paths = {m.place.path for m in checkpoint.modules.values() if m.scheme.quantized} if wrong else set()
    for module, declared in wrong:
        stored, said = module.label, "no quantization" if dialect.name == "none" else declared.label
        if module.scheme.label == declared.label:
            stored, said = (_in_full(scheme) for scheme in (module.scheme, declared))
        inferred = _vllm_infers(dialect, module) and module.place.path not in quantized_paths
        text = f"stored as {stored}, while the config declares {said}"
        yield Finding(
            "warning" if inferred else "error",
            "scheme-undeclared" if inferred else "scheme-mismatch",
            text,
            (module.name,),
        )
    for group in mixed_groups(checkpoint):
        labels = {module.scheme: module.scheme.label for module in group}
        names = sorted(set(labels.values())) if len(set(labels.values())) > 1 else sorted(map(_in_full, labels))
        if group[0].role == roles.EXPERTS:
            rarest = min(labels, key=lambda scheme: sum(module.scheme == scheme for module in group))
            group = [module for module in group if module.scheme == rarest]
        text = f"fused into {group[0].place.fused} by engines, but stored as {' and '.join(names)}"
        yield Finding("error", "fused-mixed", text, tuple(module.name for module in group))
    if projections := tuple(m.name for m in checkpoint._mtp if m.role == roles.MTP_PROJECTION and m.scheme.quantized):
        yield Finding("warning", "mtp-projection-quantized", "quantized, where 16 bits are safe", projections)
    if head := untargeted_head(checkpoint):
        yield Finding("warning", "head-target", "quantized, but no target matches it under vLLM's name", (head.name,))
    quantization = quantization_of(checkpoint.config)
    if dialect.name == "gptq" and quantization.get("desc_act") and dialect.default.block[1]:
        yield Finding("warning", "activation-order", "desc_act is true", (checkpoint._base.config_name,))


def untargeted_head(checkpoint: Checkpoint) -> Module | None:
    dialect, head = dialect_of(checkpoint), checkpoint._head
    name = "language_model.lm_head" if "text_config" in checkpoint.config else "lm_head"
    missed = isinstance(dialect, Compressed) and head and head.scheme.quantized and not dialect.vllm_targets_head(name)
    return head if missed else None


def _in_full(scheme: Scheme) -> str:
    activations = f" and {scheme.activations:.20} activations" if scheme.activations else ""
    return f"{scheme.label} with {scheme.packing} tensors{activations}"


def _vllm_infers(dialect: Dialect, module: Module) -> bool:
    """For these dialects vLLM reads from the headers which linear layers are 16-bit, so their tools do not say."""
    infers = dialect.name == "gptq" or (isinstance(dialect, Awq) and not dialect.excluded)
    if module.scheme.quantized or (module.role == roles.EXPERTS and not module.is_stack):
        return False
    return infers or (dialect.name in ("auto-round", "awq") and module.role == roles.VISION)


def copy_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """A second quantization config matters only where it differs in bits, group size or symmetry."""
    main = quantization_of(checkpoint.config)
    copies = dict(checkpoint._base.quantization_copies)
    if nested := checkpoint._settings.get("quantization_config"):
        copies["text_config.quantization_config"] = nested
    for name, copy in copies.items():
        if copy == main or (not main and dialect_of(checkpoint).name == "modelopt"):
            continue
        ours = dialect_of(checkpoint).default
        try:
            if isinstance(copy, dict) and isinstance(main, dict) and not name.startswith("hf_"):
                copy = {key: main[key] for key in ("quant_method",) if key in main} | copy
            theirs = read_dialect(from_copy(name, copy) if isinstance(copy, dict) else copy).default
        except BadConfig as error:
            yield Finding("warning", "config-copies-disagree", f"cannot be used: {error}", (name,))
            continue
        if (ours.bits, ours.block, ours.symmetric) != (theirs.bits, theirs.block, theirs.symmetric):
            text = f"says {theirs.label}, while {checkpoint._base.config_name} says {ours.label}"
            yield Finding("warning", "config-copies-disagree", text, (name,))
        elif ours.packing != "modelopt" and dialect_of(checkpoint).name != "modelopt":
            yield Finding("note", "config-copy-stale", "differs from the main config in details", (name,))
