"""The modules and shapes that a family and a config lead one to expect."""

from typing import NamedTuple

from ckpt_surgeon import limits
from ckpt_surgeon.core.config import Config, text_settings
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.families.dimensions import Dimensions, MissingDimension, Parts
from ckpt_surgeon.families.family import Family

Section = tuple[bool, int | None]  # in the MTP head or not, and the layer


class DimensionsTooLarge(MissingDimension):
    """The config's dimensions are past the limits."""


class Expected(NamedTuple):
    sections: dict[Section, Parts]
    experts: int
    keys: frozenset[str]  # the config's keys from which these shapes were worked out

    def shape(self, place: Place) -> tuple[int, ...] | None:
        return self.sections.get((place.mtp, place.layer), {}).get(place.path)


def expect(family: Family, config: Config, mtp_depth: int) -> Expected:
    """Raises MissingDimension where the config lacks a dimension."""
    sizes = Dimensions(text_settings(config))
    if max(sizes.layers, mtp_depth) > limits.LAYERS or sizes.layers * sizes.experts > limits.TENSORS // 3:
        raise DimensionsTooLarge(f"{max(sizes.layers, mtp_depth):,} layers of {sizes.experts:,} experts")
    table = (sizes["vocab_size"], sizes["hidden_size"])
    top: Parts = {family.embedding: table, "lm_head": table, **family.outside_layers(sizes)}
    if family.final_norm:
        top[family.final_norm] = table[1:]
    sections: dict[Section, Parts] = {(False, None): top}
    sections |= {(False, index): family.layer(sizes, index) for index in range(sizes.layers)}
    if family.has_mtp and mtp_depth:
        sections |= {(True, index): parts for index, parts in family.mtp_head(sizes, mtp_depth).items()}
    return Expected(sections, sizes.experts, frozenset(sizes.used))
