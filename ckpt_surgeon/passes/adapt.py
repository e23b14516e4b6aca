"""The last step of every build: changing what the chosen engine would refuse or get wrong."""

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import Remark, merged
from ckpt_surgeon.core.target import Target
from ckpt_surgeon.engines import advice
from ckpt_surgeon.engines.rule import Deployment, Violation, violations
from ckpt_surgeon.engines.rules import RULES
from ckpt_surgeon.errors import SurgeonError

_FOR_EVERY_TP = Remark.note(
    "The experts get smaller groups, so that vLLM is right on several GPUs too. `tp=1` saves those bytes."
)


def adapt(checkpoint: Checkpoint) -> Checkpoint:
    """Apply the remedy of each rule that is violated. The checkpoint's config must be up to date."""
    deployment, tried = Deployment.of(checkpoint), set[object]()
    # One at a time, since a remedy may end or cause another violation.
    while untried := [(key, violation) for key, violation in _mendable(deployment).items() if key not in tried]:
        key, violation = untried[0]
        tried.add(key)
        assert violation.rule.remedy
        if mended := violation.rule.remedy(violation.modules, violation.text, deployment):
            deployment = Deployment.of(mended.checkpoint.with_remarks(*mended.remarks))
    is_hybrid = any(step.name == "fp8_dense" for step in checkpoint.steps)
    # In other builds the user has chosen the groups, or a budget that smaller ones would break.
    return _for_every_tp(deployment) if is_hybrid and not checkpoint.target.tp else deployment.checkpoint


def _for_every_tp(deployment: Deployment) -> Checkpoint:
    """Mend the silent faults at each size at which vLLM would start. Whoever downloads the result may use any."""
    for size in advice.buildable_tp_sizes(deployment):
        at_size = deployment.on(Target(tp=size))
        found = advice.tp_faults(at_size)
        for violation in found if all(map(advice.is_silent, found)) else ():
            assert violation.rule.remedy
            if mended := violation.rule.remedy(violation.modules, violation.text, at_size):
                reasons = (Remark.detail(remark.text) for remark in mended.remarks)
                deployment = Deployment.of(mended.checkpoint.with_remarks(_FOR_EVERY_TP, *reasons))
                at_size = deployment.on(at_size.target)
    return deployment.checkpoint


def _mendable(deployment: Deployment) -> dict[object, Violation]:
    """The violations that have a remedy, with one for each rule, role and scheme."""
    # The output may later be served by vLLM, so the remedies that change no value apply for any engine.
    on_default_engine = deployment.on(Target(tp=deployment.target.tp))
    found = advice.faults(deployment)
    if deployment.target != on_default_engine.target:
        own_rules = {violation.rule for violation in found}
        found += violations(
            [rule for rule in RULES if rule.remedy_for_all and rule not in own_rules], on_default_engine
        )
    by_kind: dict[object, Violation] = {}
    for violation in sorted(found, key=lambda violation: RULES.index(violation.rule)):
        for module in violation.modules if violation.rule.remedy else ():
            key = (violation.rule, module.role, module.scheme)
            if key not in by_kind:
                by_kind[key] = violation._replace(modules=[])
            by_kind[key].modules.append(module)
    return by_kind


def require_runnable(checkpoint: Checkpoint, in_place: bool) -> None:
    """Refuse a result that cannot run with the engine, GPU and `tp` that the user has named.

    One that is written `in_place` has not been adapted, so it is refused only if no later repair would help.
    """
    deployment = Deployment.of(checkpoint)
    for violation in violations([rule for rule in RULES if rule.stops_every_build], deployment):
        raise SurgeonError(f"The result would not load: {violation.text}.")
    blocking = [
        violation
        for violation in advice.faults(deployment)
        if not violation.workaround and not (in_place and violation.rule.remedy)
    ]
    for finding in merged(advice.as_finding(violation, deployment) for violation in blocking):
        if finding.severity == "error" and checkpoint.target.settings:
            target = " ".join(f"`{key}={value}`" for key, value in checkpoint.target.settings.items())
            choice = "" if finding.is_for_repair else f" {finding.fix}"
            raise SurgeonError(f"No build runs with {target}. {finding.message}{choice}".rstrip())
