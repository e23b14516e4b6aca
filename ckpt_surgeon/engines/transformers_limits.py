"""Sound checkpoints that transformers cannot load, whoever wrote them. Serving engines are not affected."""

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.core.target import Target
from ckpt_surgeon.engines.rule import TRANSFORMERS, Situation, hits
from ckpt_surgeon.engines.rules import RULES
from ckpt_surgeon.families.allow_list import layers_of, path_of


def transformers_limits(checkpoint: Checkpoint) -> list[str]:
    """A sentence for the plan and the card, unless transformers is known to read the checkpoint rightly."""
    situation = Situation.of(checkpoint)
    if found := hits(RULES, situation.on(Target(TRANSFORMERS))):
        return [f"This output is for serving engines. transformers cannot load {found[0].text}."]
    seen = layers_of(checkpoint.config, TRANSFORMERS).seen
    # The families that the list lacks, such as drafters, are not meant for transformers.
    if situation.dialect.name != COMPRESSED or (checkpoint.family and not seen):
        return []
    examples = [kind[0] for kind in situation.kinds if kind[0].needs_declaring and not kind[0].place.mtp]
    roles = ", ".join(dict.fromkeys(module.role for module in examples if path_of(module) not in seen))
    return [f"transformers is not known to load these quantized layers rightly: {roles}."] if roles else []
