"""The bytes of weights that one decoding step reads."""

from ckpt_surgeon.checkpoint import Checkpoint, is_known_drafter
from ckpt_surgeon.codecs.ngram_table import table_name
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import ACTIVE_EXPERT_KEYS, count, expert_count
from ckpt_surgeon.core.module import Module, kinds_of


def bytes_per_token(checkpoint: Checkpoint, drafts: int = 0) -> int:
    """The weight bytes that one decoding step of one stream reads."""
    kinds = kinds_of(checkpoint.modules.values(), by_layer=True)
    return round(sum(len(kind) * kind[0].nbytes * reads_in_step(kind[0], checkpoint, drafts) for kind in kinds))


def reads_in_step(module: Module, checkpoint: Checkpoint, drafts: int) -> float:
    """How often a step reads this module, on average. Each draft runs the MTP head and the LM head once more."""
    if module.holds_ngram_rows:
        return (1 + drafts) * _share_of_ngram_rows(module, checkpoint)
    is_table = module.role in (roles.EMBEDDING, roles.LM_HEAD)
    if module.role == roles.VISION or _is_looked_up(module, checkpoint) or (is_table and module.place.mtp):
        return 0
    if is_table:
        return 1 + drafts
    settings = checkpoint.settings
    experts, active = expert_count(settings), count(settings, *ACTIVE_EXPERT_KEYS)
    share = active / experts if experts and active and module.role == roles.EXPERTS else 1
    if module.place.mtp:
        return share * drafts
    # The trunk checks all drafts at once, and reads an expert once even if several of them are routed to it.
    return 1 - (1 - share) ** (1 + drafts) if drafts else share


def _share_of_ngram_rows(shard: Module, checkpoint: Checkpoint) -> float:
    """The rows that a token reads, over all rows of the table."""
    table, rows, number = table_name(shard), 0, 0
    while sibling := checkpoint.modules.get(f"{table}.shard_{number}"):
        rows, number = rows + sibling.weight.height, number + 1
    read = checkpoint.family.ngram_rows_per_token(checkpoint.settings) if checkpoint.family else 0
    return read / (rows or shard.shape[0])


def _is_looked_up(module: Module, checkpoint: Checkpoint) -> bool:
    """Whether a token reads only one row. An embedding that also serves as the LM head is read whole."""
    if module.role == roles.EMBEDDING:
        return checkpoint.lm_head is not None or is_known_drafter(checkpoint)
    place, family = module.place, checkpoint.family
    is_table = place.is_ple_table or place.role == roles.POSITIONS or place.path == "embed_tokens_per_layer"
    return is_table or (family is not None and place.path in family.looked_up)
