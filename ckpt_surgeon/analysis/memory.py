"""The memory that serving a checkpoint takes, from its headers and its config."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.target import MOST_DRAFTS, VLLM
from ckpt_surgeon.engines.drafting import drafting
from ckpt_surgeon.engines.serve import MTP_DRAFTS, Load
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.deepseek_v4 import DeepSeekV4
from ckpt_surgeon.families.family import VALUE_BYTES, Dimensions, Family, KeyCache, MissingDimension, Paging, State
from ckpt_surgeon.folder.comparing import rope_of
from ckpt_surgeon.units import ceil_div, round_up

# vLLM keeps room to encode the largest image. For Qwen3.5 that is about twice the size of the vision tower.
_IMAGE_BYTES_PER_TOWER_BYTE = 2
_BLOCK_TOKENS = 64  # Some kernels take 16, which saves a little.
_MOST_TOKENS = 1 << 32
_TABLE_ON_DISK_SINCE = (0, 35)
# With prefix caching, vLLM keeps the present state, that at the last block's end, and one from within the prompt.
_STATE_COPIES = 3
# A sliding window is trimmed only after a step, and two steps of 8,192 tokens can be under way.
_TOKENS_IN_FLIGHT = 16_384


class Memory(NamedTuple):
    """Bytes on all GPUs together."""

    context: int
    streams: int
    drafts: int
    weights: int  # that the engine loads
    kv_cache: int
    recurrent_state: int
    padding: int  # what vLLM's pages add to those two, with its empty block and one spare state
    allowance: int
    in_host_memory: int = 0  # the part of the weights that takes none of the GPUs' memory

    @property
    def cache(self) -> int:
        return self.kv_cache + self.recurrent_state + self.padding

    @property
    def beside_weights(self) -> int:
        """What the GPUs hold beyond the checkpoint's size."""
        return self.cache + self.allowance - self.in_host_memory

    @property
    def total(self) -> int:
        return self.weights + self.beside_weights

    def as_json(self) -> dict[str, int]:
        return self._asdict() | {"weights": self.weights - self.in_host_memory, "total": self.total}


def draft_count(checkpoint: Checkpoint, drafts: int | None) -> int:
    """The drafts of a step. The default is that of the serve command."""
    if drafts is None:
        if not (checkpoint.mtp_modules and checkpoint.family and checkpoint.family.has_mtp):
            return 0
        return checkpoint.family.draft(checkpoint.settings).tokens or MTP_DRAFTS
    if type(drafts) is not int or not 0 <= drafts <= MOST_DRAFTS:
        raise SurgeonError(f"`drafts` must be a whole number up to {MOST_DRAFTS}, not {drafts!r:.40}.")
    if drafts and not checkpoint.mtp_modules:
        raise SurgeonError(f"{checkpoint.label} has no MTP head, so it makes no drafts. Leave out `drafts`.")
    return drafts


def context_limit(checkpoint: Checkpoint) -> int:
    """The longest context that vLLM accepts, or 0 if the config states none."""
    settings, rope = checkpoint.settings, rope_of(checkpoint.settings)
    # With any other kind of scaling, and in Gemma 3, the stated context includes the factor.
    is_scaled = rope.get("rope_type") in ("linear", "dynamic") and "gemma3" not in str(settings.get("model_type"))
    factor = rope.get("factor") if is_scaled else 1
    stated = min(count(settings, "max_position_embeddings"), _MOST_TOKENS)
    return int(stated * factor) if isinstance(factor, int | float) and 1 <= factor <= _MOST_TOKENS else stated


def serving_memory(checkpoint: Checkpoint, load: Load) -> Memory:
    """The memory for serving the load's streams, by default one of the model's full length.

    Each stream has at least one block, which vLLM demands for each of `max_num_seqs` if a model has recurrent layers.
    """
    for name, value in (("context", load.context), ("streams", load.streams)):
        if value is not None and (type(value) is not int or not 1 <= value <= _MOST_TOKENS):
            raise SurgeonError(f"`{name}` must be a whole number from 1 to {_MOST_TOKENS:,}, not {value!r:.40}.")
    context = load.context or context_limit(checkpoint)
    if not context:
        raise SurgeonError(f"The config of {checkpoint.label} states no longest context. Give `context`.")
    streams, drafter, ranks = load.streams or 1, load.drafter, checkpoint.target.ranks
    drafts = drafting(drafter).tokens if drafter else draft_count(checkpoint, load.drafts)
    runs_mtp_head = bool(drafts) and not drafter
    caches = _caches(checkpoint, runs_mtp_head, load.fp8_cache)
    if drafter:
        caches += _caches(drafter, False, load.fp8_cache)

    kv_cache = state = 0
    for cache, layers in caches.items():
        if isinstance(cache, KeyCache):
            kv_cache += layers * streams * min(context, cache.window or context) * _token_bytes(cache, ranks)
        else:
            state += layers * streams * (_STATE_COPIES + drafts) * cache.nbytes(drafts)
    paging = (checkpoint.family or Family()).paging(Dimensions(checkpoint.settings))
    padding = _in_pages(caches, paging, context, streams, drafts, ranks) - kv_cache - state

    weights = checkpoint.nbytes + (drafter.nbytes if drafter else 0)
    if not runs_mtp_head:
        weights -= sum(module.nbytes for module in checkpoint.mtp_modules)
    if load.text_only:
        weights -= _tower_bytes(checkpoint)
    allowance, on_host = ranks * allowance_of(checkpoint, load), _in_host_memory(checkpoint, load.table_on_disk)
    return Memory(context, streams, drafts, weights, kv_cache, state, padding, allowance, on_host)


def allowance_of(checkpoint: Checkpoint, load: Load) -> int:
    """The bytes that the engine itself takes on each GPU."""
    if load.allowance is not None:
        return load.allowance
    for_text = checkpoint.target.timed_device.allowance
    return for_text + (0 if load.text_only else _IMAGE_BYTES_PER_TOWER_BYTE * _tower_bytes(checkpoint))


def longest_context(checkpoint: Checkpoint, budget: int, load: Load) -> int:
    """The most tokens, up to the model's own limit, that each stream can have in `budget` bytes on all GPUs, or 0."""

    def needed(context: int) -> int:
        return serving_memory(checkpoint, load._replace(context=context)).total

    most = min(context_limit(checkpoint) or _MOST_TOKENS, _MOST_TOKENS)
    return bisect_right(range(1, most + 1), budget, key=needed)


def _tower_bytes(checkpoint: Checkpoint) -> int:
    return sum(len(kind) * kind[0].nbytes for kind in checkpoint.kinds_by_layer if kind[0].role == roles.VISION)


def _in_host_memory(checkpoint: Checkpoint, on_disk: bool) -> int:
    """The bytes of Flash-Next's n-gram table. A Spark's GPU has no memory of its own, so there it must stay on disk."""
    target = checkpoint.target
    on_disk = on_disk and (target.version or _TABLE_ON_DISK_SINCE) >= _TABLE_ON_DISK_SINCE
    if target.engine != VLLM or (target.gpu in (None, "spark") and not on_disk):
        return 0
    return sum(module.nbytes for module in checkpoint.modules.values() if module.holds_ngram_rows)


def _caches(checkpoint: Checkpoint, with_mtp: bool, fp8: bool) -> Counter[KeyCache | State]:
    """Each kind of cache, with the number of layers that have it. An unknown family is taken for plain attention."""
    family, sizes = checkpoint.family or Family(), Dimensions(checkpoint.settings)
    mtp_layers = family.mtp_depth(checkpoint.mtp_modules) if with_mtp else 0
    try:
        if sizes.layers > limits.LAYERS:
            raise SurgeonError(f"The config of {checkpoint.label} is past the limit of {limits.LAYERS:,} layers.")
        caches = [family.cache(sizes, index) for index in (*range(sizes.layers), *[None] * mtp_layers)]
    except MissingDimension as error:
        raise SurgeonError(f"The config of {checkpoint.label} lacks {error}, which the cache's size needs.") from None
    if fp8 and not isinstance(family, DeepSeekV4):  # whose cache is FP8 in any case
        caches = [_in_fp8(cache, sizes) if isinstance(cache, KeyCache) else cache for cache in caches]
    return Counter(cache for cache in caches if cache)


def _in_fp8(cache: KeyCache, sizes: Dimensions) -> KeyCache:
    if cache.index_bytes and (rank := sizes.get("kv_lora_rank")):
        # Sparse latent attention has a float32 scale for every 128 values, and keeps the rotated part in 16 bits.
        return cache._replace(head_bytes=cache.head_bytes - rank + rank // 128 * 4)
    return cache._replace(head_bytes=cache.head_bytes // VALUE_BYTES)


def _token_bytes(cache: KeyCache, ranks: int) -> int:
    return max(cache.heads, ranks) * cache.head_bytes + ranks * cache.index_bytes


def _in_pages(
    caches: Counter[KeyCache | State], paging: Paging, context: int, streams: int, drafts: int, ranks: int
) -> int:
    """The bytes of the caches in vLLM's pages.

    All layers get pages of one size, and each kind of layer is padded to whole groups of one size.
    """
    widest = max((_token_bytes(cache, ranks) for cache in caches if isinstance(cache, KeyCache)), default=1) or 1
    largest_state = max((cache.nbytes(drafts) for cache in caches if isinstance(cache, State)), default=0)
    page = widest * (round_up(ceil_div(largest_state, widest), paging.block_multiple) or _BLOCK_TOKENS)
    # The end of a long prompt takes one state more than vLLM's planner counts. Without it, the prompt starts over.
    group, state_pages = _group_size(list(caches.values())), streams * (_STATE_COPIES + drafts) + 1
    null_block = bool(caches)
    total = (null_block + paging.further_states * state_pages + paging.single_pages * streams) * group * page
    for cache, layers in caches.items():
        if isinstance(cache, State):
            pages = state_pages
        elif cache.window:
            tokens = min(context, cache.window + ceil_div(_TOKENS_IN_FLIGHT, streams))
            pages = streams * (ceil_div(tokens * _token_bytes(cache, ranks), page) + 1)
        else:
            pages = streams * ceil_div(context * _token_bytes(cache, ranks), page)
        total += round_up(layers, group) * pages * page
    return total


def _group_size(layer_counts: Sequence[int]) -> int:
    fewest, most = min(layer_counts, default=1), max(layer_counts, default=1)
    return most if most < 1.5 * fewest else fewest
