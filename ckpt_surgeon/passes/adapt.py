"""The last step of every build: changing what the target's engine would refuse or get wrong."""

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import merged
from ckpt_surgeon.core.target import Target
from ckpt_surgeon.engines import advice
from ckpt_surgeon.engines.rule import Hit, Situation, hits
from ckpt_surgeon.engines.rules import RULES
from ckpt_surgeon.errors import SurgeonError


def adapt(checkpoint: Checkpoint) -> Checkpoint:
    """Apply the remedy of each rule that strikes. The checkpoint's config must be up to date."""
    situation, tried = Situation.of(checkpoint), set[object]()
    # One at a time, since a remedy may end or cause another hit.
    while untried := [(key, hit) for key, hit in _mendable(situation).items() if key not in tried]:
        key, hit = untried[0]
        tried.add(key)
        assert hit.rule.remedy
        if mended := hit.rule.remedy(hit.modules, hit.text, situation):
            situation = Situation.of(mended.checkpoint.with_remarks(*mended.remarks))
    is_hybrid = any(step.name == "fp8_dense" for step in checkpoint.steps)
    # In other builds the user has chosen the groups, or a budget that smaller ones would break.
    return _for_every_tp(situation) if is_hybrid and not checkpoint.target.tp else situation.checkpoint


def _for_every_tp(situation: Situation) -> Checkpoint:
    """Mend the silent faults at each size at which vLLM would start. Whoever downloads the result may use any."""
    for size in advice.buildable_tp_sizes(situation):
        at_size = situation.on(Target(tp=size))
        found = advice.tp_faults(at_size)
        for hit in found if all(map(advice.is_silent, found)) else ():
            assert hit.rule.remedy
            if mended := hit.rule.remedy(hit.modules, f"{hit.text} (a build with `tp` suits that size alone)", at_size):
                situation = Situation.of(mended.checkpoint.with_remarks(*mended.remarks))
                at_size = situation.on(at_size.target)
    return situation.checkpoint


def _mendable(situation: Situation) -> dict[object, Hit]:
    """The hits that have a remedy, with one for each rule, role and scheme."""
    # The output may later be served by vLLM, so the remedies that change no value apply for any target.
    on_default_engine = situation.on(Target(tp=situation.target.tp))
    found = advice.faults(situation)
    if situation.target != on_default_engine.target:
        own_rules = {hit.rule for hit in found}
        found += hits([rule for rule in RULES if rule.remedy_for_all and rule not in own_rules], on_default_engine)
    by_kind: dict[object, Hit] = {}
    for hit in sorted(found, key=lambda hit: RULES.index(hit.rule)):
        for module in hit.modules if hit.rule.remedy else ():
            key = (hit.rule, module.role, module.scheme)
            if key not in by_kind:
                by_kind[key] = hit._replace(modules=[])
            by_kind[key].modules.append(module)
    return by_kind


def require_runnable(checkpoint: Checkpoint, in_place: bool) -> None:
    """Refuse a result that cannot run on a target which the user has named.

    One that is written `in_place` has not been adapted, so it is refused only if no later repair would help.
    """
    situation = Situation.of(checkpoint)
    for hit in hits([rule for rule in RULES if rule.stops_every_build], situation):
        raise SurgeonError(f"The result would not load: {hit.text}.")
    blocking = [hit for hit in advice.faults(situation) if not hit.way_round and not (in_place and hit.rule.remedy)]
    for finding in merged(advice.as_finding(hit, situation) for hit in blocking):
        if finding.severity == "error" and checkpoint.target.settings:
            target = " ".join(f"`{key}={value}`" for key, value in checkpoint.target.settings.items())
            choice = "" if finding.is_for_repair else f" {finding.fix}"
            raise SurgeonError(f"No build runs with {target}. {finding.message}{choice}".rstrip())
