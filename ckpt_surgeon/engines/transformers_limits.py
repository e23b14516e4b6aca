"""Sound checkpoints that transformers cannot load, whoever wrote them. Serving engines are not affected."""

from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.target import Target
from ckpt_surgeon.engines.rule import TRANSFORMERS, Situation, hits
from ckpt_surgeon.engines.rules import RULES


def transformers_obstacle(checkpoint: Checkpoint) -> str | None:
    found = hits(RULES, Situation.of(checkpoint).on(Target(TRANSFORMERS)))
    return found[0].text if found else None
