"""What the rules say of a checkpoint on its target. `check`, the plan, the serve command and the passes ask here."""

from collections.abc import Iterable, Iterator, Sequence

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.catalogue import REPAIR
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.finding import Finding, Severity, merged
from ckpt_surgeon.core.module import Module, fused_groups, kinds_of
from ckpt_surgeon.core.scheme import CHANNEL, COMPRESSED, has_whole_blocks
from ckpt_surgeon.core.target import GPUS, SGLANG, Target, Version, version_text
from ckpt_surgeon.dialects.compressed import NEW_CONFIG, Compressed
from ckpt_surgeon.engines.remedies import sglang_config, sixteen_bits
from ckpt_surgeon.engines.rule import OLDEST, TRANSFORMERS, Deployment, Violation, Workaround, violations
from ckpt_surgeon.engines.rules import RULES, layers
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.allow_list import layers_of, path_of

USUAL_TP_SIZES = (1, 2, 4, 8)
_FAULT_RULES = [rule for rule in RULES if rule.code]
_CAUTION_RULES = [rule for rule in RULES if not rule.code]
_GPU_NAMES = {"spark": "a DGX Spark"}


def faults(deployment: Deployment) -> list[Violation]:
    """The violations of the rules that have a code.

    A checkpoint without a config has none, since an engine stops before it meets them. If the number of heads does not
    suit the TP size, that is the only fault of tensor parallelism that is reported.
    """
    if not deployment.checkpoint.config:
        return []
    found = violations(_FAULT_RULES, deployment)
    if any(violation.rule.depends_on_tp and not violation.modules for violation in found):
        return [violation for violation in found if not (violation.rule.depends_on_tp and violation.modules)]
    return found


def findings(checkpoint: Checkpoint) -> list[Finding]:
    deployment = Deployment.of(checkpoint)
    found = [as_finding(violation, deployment) for violation in faults(deployment)]
    if checkpoint.target.tp and not checkpoint.family:
        text = "Unknown architecture: only standard names were checked for tensor parallelism"
        found.append(Finding("note", "checks-skipped", text))
    return found


def as_finding(violation: Violation, deployment: Deployment) -> Finding:
    rule, text = violation.rule, violation.text
    is_error = rule.is_fatal and (deployment.target.tp is not None or not rule.depends_on_tp)
    severity: Severity = "error" if is_error else "warning"
    if rule.code == "engine-version" and rule.fixed_in:
        text += f"; it needs {deployment.engine_name} {version_text(rule.fixed_in)} or later"
    if violation.workaround:
        text += f". Without a rebuild, {in_words(violation.workaround)}"
    subjects = tuple(module.name for module in violation.modules) or (deployment.checkpoint.base.config_name,)
    return Finding(severity, rule.code, text, subjects, _fix(violation, deployment))


def _fix(violation: Violation, deployment: Deployment) -> str:
    """The fix for a violation, or nothing where the catalogue's holds."""
    if violation.rule.remedy:
        options = "".join(f" --{key} {value}" for key, value in deployment.target.settings.items())
        return REPAIR.replace(" -o ", f"{options} -o ")
    if violation.workaround:
        return f"Nothing in the checkpoint needs to change: {in_words(violation.workaround)}."
    if violation.rule.depends_on_tp:
        return f"This model's dimensions allow TP {', '.join(map(str, buildable_tp_sizes(deployment)))}."
    return ""


def fatal_findings(checkpoint: Checkpoint, with_workarounds: bool) -> list[Finding]:
    """What `repair` deals with. The other rules only warn, or ask only for a flag in the serve command."""
    deployment = Deployment.of(checkpoint)
    fatal = [
        violation if with_workarounds else violation._replace(workaround=None)
        for violation in faults(deployment)
        if violation.rule.is_fatal and (violation.rule.remedy or not violation.workaround)
    ]
    return merged(as_finding(violation, deployment) for violation in fatal)


def in_words(workaround: Workaround) -> str:
    return "serve it without MTP" if workaround.without_drafts else f"serve it with {' '.join(workaround.flags)}"


def objection_to(
    group: Sequence[Module], encoding: Encoding, checkpoint: Checkpoint, drafts: bool, unless_verified: bool = False
) -> str | None:
    """Why the target would need this fused group in 16 bits, and not in that encoding. Passes ask before they round.

    A pass that chooses layers by itself also objects `unless_verified`: where nothing is known of the group.
    """
    try:
        examples = [module for module in stacks.split(group) if not module.place.expert]
        is_ragged = encoding.block[0] > 1 and not all(has_whole_blocks(m.shape, encoding.block) for m in examples)
        encoded = weights.encode(
            examples, encoding._replace(block=CHANNEL) if is_ragged else encoding, checkpoint.dtype
        )
    except SurgeonError:
        return None  # The pass reports that itself, if it does encode the group.
    # A pass brings what it quantizes into compressed-tensors, whatever the config is now.
    deployment = Deployment(checkpoint, checkpoint.target, Compressed(NEW_CONFIG), kinds_of(encoded), drafts)
    found = [violation for violation in faults(deployment) if violation.rule.remedy is sixteen_bits]
    return next(
        (violation.text for violation in found + violations([layers.UNVERIFIED] * unless_verified, deployment)), None
    )


def objections_to(
    modules: Iterable[Module], encoding: Encoding, checkpoint: Checkpoint, unless_verified: bool = False
) -> dict[object, str]:
    """`objection_to`, by `Module.group`. Groups that differ only in their layer are asked about once."""
    by_kind: dict[object, str | None] = {}
    objections: dict[object, str] = {}
    for group in fused_groups(modules):
        kind = frozenset((module.place.mtp, module.place.path, module.shape) for module in group)
        if kind not in by_kind:
            by_kind[kind] = objection_to(group, encoding, checkpoint, bool(checkpoint.mtp_modules), unless_verified)
        if objection := by_kind[kind]:
            objections[group[0].group] = objection
    return objections


def unverified_layers(checkpoint: Checkpoint) -> Iterator[str]:
    """A sentence on the quantized layers of which it is not known whether vLLM loads them."""
    examples = [kind[0] for kind in Deployment.of(checkpoint).kinds] if checkpoint.config else []
    if titles := dict.fromkeys(m.place.title for m in examples if layers.is_unverified(m, checkpoint)):
        yield f"It is unverified that vLLM loads these quantized layers of this architecture: {', '.join(titles)}."


def reason_to_avoid(group: Sequence[Module], checkpoint: Checkpoint) -> Violation | None:
    """Why the target would refuse these modules under compressed-tensors, or might get them wrong."""
    drafts = bool(checkpoint.mtp_modules)
    deployment = Deployment(checkpoint, checkpoint.target, Compressed(NEW_CONFIG), kinds_of(group), drafts)
    on_default_engine = deployment.on(Target(tp=deployment.target.tp))
    found = violations([rule for rule in RULES if rule.remedy_for_all], on_default_engine)
    for gpu in [deployment.target.gpu] if deployment.target.gpu else GPUS:
        found = faults(deployment.on(deployment.target._replace(gpu=gpu))) + found
    # What a config lacks is added when it is written.
    found = [
        violation
        for violation in found
        if violation.modules and violation.rule.is_fatal and violation.rule.remedy is not sglang_config
    ]
    return next(iter(found + violations([layers.UNVERIFIED], deployment)), None)


def minimum_version(deployment: Deployment) -> tuple[Version, str]:
    """The oldest release from which on every one runs the checkpoint, and the reason."""
    target = deployment.target
    needs = [(OLDEST[target.engine], _reason_for_oldest(deployment))]
    for rule in _FAULT_RULES:
        if rule.fixed_in:
            earlier = deployment.on(target._replace(version=rule.since or OLDEST[target.engine]))
            if violations([rule], earlier):
                needs.append((rule.fixed_in, rule.needs))
    for violation in faults(deployment):
        if violation.workaround and violation.workaround.since:
            needs.append((violation.workaround.since, f"for {' '.join(violation.workaround.flags)}"))
    return max(needs, key=lambda need: need[0])


def _reason_for_oldest(deployment: Deployment) -> str:
    if deployment.target.engine == SGLANG:
        return "the only release that the rules were read from"
    return "since older releases are not checked" if deployment.checkpoint.family else "if it knows the architecture"


def right_tp_sizes(deployment: Deployment) -> list[int]:
    """Those of the usual sizes at which the checkpoint runs rightly with no further flag."""
    sizes = sorted({*USUAL_TP_SIZES, deployment.target.ranks})
    rules = [rule for rule in _FAULT_RULES if rule.depends_on_tp]
    return [size for size in sizes if not violations(rules, deployment.on(deployment.target._replace(tp=size)))]


def buildable_tp_sizes(deployment: Deployment) -> list[int]:
    """The usual sizes that the model's dimensions allow."""
    rules = [rule for rule in _FAULT_RULES if rule.depends_on_tp and not rule.remedy]
    return [
        size for size in USUAL_TP_SIZES if not violations(rules, deployment.on(deployment.target._replace(tp=size)))
    ]


def tp_limits(checkpoint: Checkpoint) -> Iterator[str]:
    """Sentences on the usual sizes that the model's dimensions allow, and at which this checkpoint is not right."""
    deployment, sizes = Deployment.of(checkpoint), dict[str, list[str]]()
    for size in buildable_tp_sizes(deployment):
        found = tp_faults(deployment.on(deployment.target._replace(tp=size)))
        if found:
            effects = {is_silent(violation) for violation in found}
            effect = "starts, and answers wrongly" if effects == {True} else "does not start"
            effect += ", or answers wrongly" if len(effects) > 1 else ""
            ways = dict.fromkeys(violation.workaround for violation in found)
            flags = " ".join(flag for way in ways if way for flag in way.flags)
            sizes.setdefault(effect if None in ways else f"{effect} without `{flags}`", []).append(str(size))
    for effect, numbers in sizes.items():
        yield (
            f"On {' or '.join(numbers)} GPUs, {deployment.engine_name} {effect}. "
            "`ckpt-surgeon repair --tp N` adapts it to N GPUs."
        )


def tp_faults(deployment: Deployment) -> list[Violation]:
    return [violation for violation in faults(deployment) if violation.rule.depends_on_tp]


def is_silent(violation: Violation) -> bool:
    """Whether the engine starts in spite of this fault of tensor parallelism."""
    return violation.rule.code == "marlin-scales"


def cautions(deployment: Deployment) -> list[Violation]:
    """Their texts are sentences."""
    found = []
    for violation in violations(_CAUTION_RULES, deployment):
        text = f"{violation.text[0].upper()}{violation.text[1:]}."
        if violation.workaround:
            text = f"The command has {' '.join(violation.workaround.words)}, because {violation.text}."
        found.append(violation._replace(text=text))
    return found


def on_other_gpus(deployment: Deployment) -> Iterator[str]:
    """Where the target names no GPU: sentences on what holds only for some."""
    usual, _ = minimum_version(deployment)
    gpus: dict[str, list[str]] = {}
    for gpu in () if deployment.target.gpu else GPUS:
        on_gpu, texts = deployment.on(deployment.target._replace(gpu=gpu)), []
        version, reason = minimum_version(on_gpu)
        if version > usual:
            texts.append(f"the oldest {deployment.engine_name} that runs it is {version_text(version)}, {reason}.")
        for violation in violations([rule for rule in RULES if rule.gpus], on_gpu):
            advice = " Name the GPU with `gpu` when you build it." if violation.rule.remedy else ""
            if violation.workaround:
                advice = f" Serve it there with {' '.join(violation.workaround.words)}."
            texts.append(f"{violation.text}.{advice}")
        for text in texts:
            gpus.setdefault(text, []).append(_GPU_NAMES.get(gpu, gpu.title()))
    for text, names in gpus.items():
        yield f"On {' or '.join(names)}, {text}"


def transformers_limits(checkpoint: Checkpoint) -> list[str]:
    """A sentence for the plan and the card, unless transformers is known to read the checkpoint rightly."""
    deployment = Deployment.of(checkpoint)
    if found := violations(RULES, deployment.on(Target(TRANSFORMERS))):
        return [f"This output is for serving engines. transformers cannot load {found[0].text}."]
    seen = layers_of(checkpoint.config, TRANSFORMERS).seen
    # The families that the list lacks, such as drafters, are not meant for transformers.
    if deployment.dialect.name != COMPRESSED or (checkpoint.family and not seen):
        return []
    examples = [kind[0] for kind in deployment.kinds if kind[0].needs_declaring and not kind[0].place.mtp]
    roles = ", ".join(dict.fromkeys(module.role for module in examples if path_of(module) not in seen))
    return [f"transformers is not known to load these quantized layers rightly: {roles}."] if roles else []
