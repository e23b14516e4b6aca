"""The bytes of weights that one decoding step reads."""

from collections import Counter

from ckpt_surgeon.checkpoint import Checkpoint, is_known_drafter
from ckpt_surgeon.codecs.ngram_table import table_name
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import ACTIVE_EXPERT_KEYS, count, expert_count
from ckpt_surgeon.core.module import Module


def table_order(module: Module) -> tuple[bool, int]:
    return module.place.mtp, roles.ROLES.index(module.role)


def counted_kinds(checkpoint: Checkpoint) -> list[tuple[Module, int]]:
    """One module of each kind, with the number of its kind. The experts of a layer are alike, and are counted once."""
    examples: dict[object, Module] = {}
    counts: Counter[object] = Counter()
    for name, module in checkpoint.modules.items():
        place = module.place
        key: object = name
        if place.expert is not None and not module.flaw:
            key = (place.mtp, place.layer, place.path, module.scheme, module.shape, len(module.parts))
        examples.setdefault(key, module)
        counts[key] += 1
    return sorted(((module, counts[key]) for key, module in examples.items()), key=lambda pair: table_order(pair[0]))


def bytes_per_token(checkpoint: Checkpoint, drafts: int = 0) -> int:
    """The weight bytes that one decoding step of one stream reads."""
    modules = counted_kinds(checkpoint)
    return round(sum(number * module.nbytes * reads_in_step(module, checkpoint, drafts) for module, number in modules))


def reads_in_step(module: Module, checkpoint: Checkpoint, drafts: int) -> float:
    """How often a step reads this module, on average. Each draft runs the MTP head and the LM head once more."""
    if module.holds_ngram_rows:
        return (1 + drafts) * _share_of_ngram_rows(module, checkpoint)
    is_table = module.role in (roles.EMBEDDING, roles.HEAD)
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
