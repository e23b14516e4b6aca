"""What a layer keeps for each stream while an engine runs it. The shapes and dtypes are vLLM's defaults."""

from typing import NamedTuple

from ckpt_surgeon.families.dimensions import Dimensions

VALUE_BYTES = 2  # Caches have the model's dtype.


class KeyCache(NamedTuple):
    """The cache of attention, which grows with the context."""

    heads: int  # Tensor parallelism divides the heads, and copies them where it has more ranks.
    head_bytes: int  # for one token
    window: int = 0  # the most tokens that it keeps; 0 is all
    index_bytes: int = 0  # for one token: the keys of a sparse attention's indexer, which every rank holds


class State(NamedTuple):
    """The state of a recurrent layer, whose size is fixed."""

    matrix_bytes: int
    channels: int  # of the convolution
    kernel: int

    def nbytes(self, drafts: int) -> int:
        return self.matrix_bytes + self.channels * (self.kernel - 1 + drafts) * VALUE_BYTES


class Paging(NamedTuple):
    """How vLLM lays out a model that has recurrent layers, beyond what the caches of its layers say."""

    block_multiple: int = 64  # of the tokens in a block. Some kernels take less, which saves a little.
    # Small caches of other kinds. Each kind takes the pages of a whole group of layers.
    further_states: int = 0
    single_pages: int = 0


Cache = KeyCache | State | None


def key_cache(sizes: Dimensions, index: int | None) -> KeyCache:
    heads = sizes["num_attention_heads"]
    return KeyCache(sizes.get("num_key_value_heads") or heads, 2 * sizes.head_dim * VALUE_BYTES, window(sizes, index))


def window(sizes: Dimensions, index: int | None) -> int:
    if index is None or sizes.settings.get("use_sliding_window") is False:
        return 0
    kind = sizes.of_layer("layer_types", index)
    return sizes.get("sliding_window") if kind in (None, "sliding_attention") else 0


def state_bytes(dtype: object) -> int:
    return 4 if dtype == "float32" else VALUE_BYTES
