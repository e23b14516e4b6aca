"""Findings on schemes: what the config declares against what is stored, and fused groups."""

from collections.abc import Iterator

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.dialects.dialect import Dialect, agrees
from ckpt_surgeon.dialects.layout import dialect_of


def misdeclared(checkpoint: Checkpoint) -> list[tuple[Module, Scheme]]:
    dialect = dialect_of(checkpoint)
    if not dialect.is_understood:
        return []
    modules = [module for module in checkpoint.modules.values() if not module.flaw and not dialect.is_exempt(module)]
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
    dialect = dialect_of(checkpoint)
    yield from _mismatches(checkpoint, dialect)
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
    yield from dialect.findings(checkpoint)


def _mismatches(checkpoint: Checkpoint, dialect: Dialect) -> Iterator[Finding]:
    wrong = misdeclared(checkpoint)
    quantized_paths = {m.place.path for m in checkpoint.modules.values() if m.scheme.quantized} if wrong else set()
    for module, declared in wrong:
        stored, said = module.label, dialect.describe(declared)
        if module.scheme.label == said:
            stored, said = (_in_full(scheme) for scheme in (module.scheme, declared))
        text = f"stored as {stored}, while the config declares {said}"
        if _vllm_infers(dialect, module) and quantized_paths and module.place.path not in quantized_paths:
            yield Finding("warning", "scheme-undeclared", text, (module.name,))
        else:
            yield Finding("error", "scheme-mismatch", text, (module.name,))


def _in_full(scheme: Scheme) -> str:
    activations = f" and {scheme.activations:.20} activations" if scheme.activations else ""
    return f"{scheme.label} with {scheme.packing} tensors{activations}"


def _vllm_infers(dialect: Dialect, module: Module) -> bool:
    """For some dialects vLLM reads from the headers which linear layers are 16-bit, so their tools do not say."""
    if module.scheme.quantized or (module.role == roles.EXPERTS and not module.is_stack):
        return False
    return dialect.is_inferred_plain(module)
