"""All that is known of what engines get wrong or refuse. One file a topic holds its rules and the tests that they use.

In `evidence`, "Ran" means that the fault was seen, and "Read" that it follows from the named source.
"""

from ckpt_surgeon.engines.rules import (
    cautions,
    dialects,
    drafters,
    families,
    layers,
    lm_head,
    sglang,
    shapes,
    transformers,
    versions,
)

# Builds apply the remedies in this order.
RULES = (
    *lm_head.RULES,
    *shapes.RULES,
    *dialects.RULES,
    *families.RULES,
    *layers.RULES,
    *drafters.RULES,
    *versions.RULES,
    *sglang.RULES,
    *cautions.RULES,
    *transformers.RULES,
)
