"""Holding modules against the blueprint of their family."""

from collections.abc import Iterable
from typing import NamedTuple

from ckpt_surgeon import limits
from ckpt_surgeon.core.config import Config, text_settings
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.families.blueprint import Dimensions, MissingDimension, Parts
from ckpt_surgeon.families.table import Family

Section = tuple[bool, int | None]  # in the MTP head or not, and the layer


class DimensionsTooLarge(MissingDimension):
    """The config's dimensions are past the limits."""


class Expected(NamedTuple):
    sections: dict[Section, Parts]
    experts: int
    keys: frozenset[str]  # the config's keys that all this rests on

    def shape(self, place: Place) -> tuple[int, ...] | None:
        return self.sections.get((place.mtp, place.layer), {}).get(place.path)


def expect(family: Family, config: Config, mtp_depth: int) -> Expected:
    """Raises MissingDimension where the config lacks a dimension."""
    d = Dimensions(text_settings(config))
    if max(d.layers, mtp_depth) > limits.LAYERS or d.layers * d.experts > limits.TENSORS // 3:
        raise DimensionsTooLarge(f"{max(d.layers, mtp_depth):,} layers of {d.experts:,} experts")
    table = (d["vocab_size"], d["hidden_size"])
    top: Parts = {family.embedding: table, "lm_head": table}
    if family.final_norm:
        top[family.final_norm] = table[1:]
    sections: dict[Section, Parts] = {(False, None): top}
    sections |= {(False, index): family.layer(d, index) for index in range(d.layers)}
    if family.head and mtp_depth:
        sections |= {(True, index): parts for index, parts in family.head(d, mtp_depth).items()}
    return Expected(sections, d.experts, frozenset(d.used))


def mtp_depth(family: Family, modules: Iterable[Module]) -> int:
    """The number of prediction steps that these modules store."""
    head = [module for module in modules if module.place.mtp]
    if not head or family.name == "Nemotron-H":
        return int(bool(head))
    return max(1, len({module.place.layer for module in head} - {None}))
