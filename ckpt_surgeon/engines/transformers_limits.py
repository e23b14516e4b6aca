"""Sound checkpoints that transformers cannot load, whoever wrote them. Serving engines are not affected."""

from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.target import Target
from ckpt_surgeon.engines.rule import TRANSFORMERS, Situation, hits
from ckpt_surgeon.engines.rules import RULES


def transformers_limits(checkpoint: Checkpoint) -> list[str]:
    """A sentence for the plan and the card, unless transformers is known to read the checkpoint rightly."""
    found = hits(RULES, Situation.of(checkpoint).on(Target(TRANSFORMERS)))
    return [f"This output is for serving engines. transformers cannot load {hit.text}." for hit in found[:1]]
