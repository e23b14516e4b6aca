"""The sizes in a config, from which a family works out the shapes of its modules."""

from typing import Any

from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, Config, count

# A path as in roles.Place, and the weight's shape; None where only its presence is known.
Parts = dict[str, tuple[int, ...] | None]
Shapes = dict[str, tuple[int, ...]]

# An MTP head is its parts by layer number; those outside any layer stand under None.
HeadParts = dict[int | None, Parts]


class MissingDimension(Exception):
    """The config lacks a dimension."""


class Dimensions:
    """A config's text settings, remembering which sizes were asked for."""

    def __init__(self, settings: Config) -> None:
        self.settings = settings
        self.used: set[str] = set()

    def __getitem__(self, key: str) -> int:
        """A size that the config must state."""
        if not (value := self.get(key)):
            raise MissingDimension(key)
        return value

    def get(self, *keys: str) -> int:
        """The first of these sizes that the config states, or 0."""
        self.used.update(key for key in keys if count(self.settings, key))
        return count(self.settings, *keys)

    def of_layer(self, key: str, index: int) -> Any:
        """One layer's entry in a list such as `layer_types`, or None."""
        kinds = self.settings.get(key)
        return kinds[index] if isinstance(kinds, list) and index < len(kinds) else None

    @property
    def experts(self) -> int:
        return self.get(*EXPERT_COUNT_KEYS)

    @property
    def head_dim(self) -> int:
        return self.get("head_dim") or self["hidden_size"] // self["num_attention_heads"]

    @property
    def layers(self) -> int:
        listed = self.settings.get("layers_block_type")
        return self.get("num_hidden_layers") or (len(listed) if isinstance(listed, list) else self["num_hidden_layers"])
