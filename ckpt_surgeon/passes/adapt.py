"""The last step of every build: changing what the target's engine would refuse or get wrong."""

from ckpt_surgeon.core.checkpoint import Checkpoint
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
    return situation.checkpoint


def _mendable(situation: Situation) -> dict[object, Hit]:
    """The hits that have a remedy, with one for each rule, role and scheme."""
    # A checkpoint outlives the engine that it was built for.
    on_default_engine = situation.on(Target(tp=situation.target.tp))
    found = advice.faults(situation)
    if situation.target != on_default_engine.target:
        own_rules = {hit.rule for hit in found}
        found += hits([rule for rule in RULES if rule.remedy_for_all and rule not in own_rules], on_default_engine)
    by_kind: dict[object, Hit] = {}
    for hit in found:
        for module in hit.modules if hit.rule.remedy else ():
            key = (hit.rule, module.role, module.scheme)
            if key not in by_kind:
                by_kind[key] = hit._replace(modules=[])
            by_kind[key].modules.append(module)
    return by_kind


def require_runnable(checkpoint: Checkpoint) -> None:
    """Refuse a result that cannot run on a target which the user has named."""
    situation = Situation.of(checkpoint)
    stuck = merged(advice.as_finding(hit, situation) for hit in advice.faults(situation) if not hit.way_round)
    if checkpoint.target.settings and stuck and stuck[0].severity == "error":
        target = " ".join(f"`{key}={value}`" for key, value in checkpoint.target.settings.items())
        sizes = ", ".join(map(str, advice.buildable_tp_sizes(situation)))
        choice = f" This model's dimensions allow TP {sizes}." if stuck[0].code == "tensor-parallel" else ""
        raise SurgeonError(f"No build runs with {target}. {stuck[0].message}{choice}")
