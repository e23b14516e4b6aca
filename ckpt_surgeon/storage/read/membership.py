"""Whether a tensor that no index lists is a forgotten part of the model, or is left over from something else."""

import re
from functools import cached_property

from ckpt_surgeon.codecs.table import belongs, split_name
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import WEIGHT_PARTS
from ckpt_surgeon.core.config import count, text_settings
from ckpt_surgeon.core.inventory import Inventory, Shard
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.families.naming import locate_in
from ckpt_surgeon.families.table import family_of

_EXPERT = re.compile(r"(.*experts)\.([0-9]+\.\w+|gate_up_proj|down_proj)")


class Membership:
    """Compares a tensor with those that the inventory holds so far."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory, self.family = inventory, family_of(inventory.config)
        # Any layer past the trunk may be a trailing MTP head.
        self._depth = count(text_settings(inventory.config), "num_hidden_layers")
        self._first_mtp = self._depth if self.family and self.family.trailing_mtp else None

    def place(self, name: str) -> Place:
        settings = text_settings(self.inventory.config)
        return locate_in(self.family, settings, split_name(name)[0], self._first_mtp or None, self.inventory.native)

    @cached_property
    def _prefixes(self) -> dict[object, str]:
        """The prefix of each place. Empty for an unknown family, which may have two stacks, each with a layer 0."""
        places = map(self.place, self.inventory.tensors if self.family else ())
        return {place.key: place.prefix for place in places if place.role != roles.UNKNOWN}

    @cached_property
    def _layers(self) -> set[int | None]:
        return {place.layer for place in map(self.place, self.inventory.tensors) if not place.mtp}

    def conflicts(self, name: str) -> bool:
        """Whether the model has this tensor already: as it is, in another format, or under another prefix."""
        (module, part), tensors = split_name(name), self.inventory.tensors
        if name in tensors:
            return True
        for main in WEIGHT_PARTS[:-1]:
            if part and (weight := tensors.get(f"{module}.{main}")):
                return not belongs(part, main, weight.dtype)
        if expert := _EXPERT.fullmatch(module):
            other_forms = ["down_proj"] if part else [f"0.down_proj.{main}" for main in WEIGHT_PARTS[:-1]]
            if any(f"{expert[1]}.{form}" in tensors for form in other_forms):
                return True
        place = self.place(name)
        return self._prefixes.get(place.key, place.prefix) != place.prefix

    def has_no_place(self, name: str) -> bool:
        """Whether an unlisted tensor in a listed file is left over, such as one of a layer that was pruned."""
        place = self.place(name)
        if self.conflicts(name) or not self.family or place.mtp:
            return self.conflicts(name)
        pruned = place.layer is not None and place.layer >= self._depth > 0 and place.layer not in self._layers
        return pruned or place.role == roles.UNKNOWN

    def wanted_from(self, shard: Shard) -> list[str]:
        """The tensors that belong to the model, in a file that the index does not list."""
        inventory, name = self.inventory, shard.file.name
        unseen = {tensor: self.place(tensor) for tensor in shard.tensors if not self.conflicts(tensor)}
        if len(unseen) < len(shard.tensors):
            # A file with an MTP head may repeat some of the trunk. Any other file that does is another export.
            head = [tensor for tensor, place in unseen.items() if place.mtp]
            whole_head = len(head) == sum(self.place(tensor).mtp for tensor in shard.tensors)
            return head if whole_head and name != f"{inventory.stem}.safetensors" else []
        listed = inventory.index["weight_map"] if inventory.index else {}
        if re.sub("[0-9]+", "", name) in {re.sub("[0-9]+", "", loaded) for loaded in inventory.loaded}:
            return list(unseen)  # the file differs from a listed one only in its number
        return [
            tensor for tensor, place in unseen.items() if tensor in listed or place.mtp or place.role != roles.UNKNOWN
        ]
