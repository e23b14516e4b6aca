"""Shapes, layers, experts and the router's groups against the config's dimensions, and which dimension is to blame."""

from collections import Counter
from collections.abc import Iterator, Set
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import Shape
from ckpt_surgeon.core.config import (
    ACTIVE_EXPERT_KEYS,
    EXPERT_COUNT_KEYS,
    Config,
    count,
    expert_count,
    text_settings,
    with_settings,
)
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import Section
from ckpt_surgeon.families.family import Family, MissingDimension
from ckpt_surgeon.families.layers import Expected, expect

_MOST_EXPERTS = 1 << 16
_PER_LAYER_KEYS = ("layer_types", "layers_block_type", "mlp_layer_types", "hybrid_override_pattern")


class Discrepancy(NamedTuple):
    kind: Literal["shape", "missing", "surplus", "layer-list"]  # the last: a per-layer setting of the wrong length
    section: Section
    path: str = ""  # empty for a whole layer
    found: Shape = ()

    @property
    def in_mtp(self) -> bool:
        return self.section[0]

    @property
    def layer(self) -> int | None:
        return self.section[1]


class _Outcome(NamedTuple):
    """One way to change the config, and the discrepancies that it leaves."""

    changes: Config
    remaining: set[Discrepancy]
    cost: tuple[int, bool]  # the number of those, and whether the changed config is implausible


class ModuleCensus:
    """A checkpoint's modules with all experts of a layer counted together, which is small enough to search on."""

    def __init__(self, checkpoint: Checkpoint, family: Family, rearranged: Set[Section] = frozenset()) -> None:
        """The experts of `rearranged` sections are not judged."""
        self.checkpoint, self.family, self.rearranged = checkpoint, family, rearranged
        self.depth = family.mtp_depth(checkpoint.mtp_modules)
        # By section, path and shape.
        self.modules: dict[Section, dict[str, dict[Shape, list[Module]]]] = {}
        # By section and path: the numbers of the experts that are stored.
        self.experts: dict[tuple[Section, str], set[int]] = {}
        settings = checkpoint.settings
        for module in checkpoint.modules.values():
            place = module.place
            if place.role == roles.VISION:
                continue
            section = place.section
            for path, shape in family.parts_in(module, settings).items():
                if place.expert is not None:
                    self.experts.setdefault((section, path), set()).add(place.expert)
                elif module.is_stack and len(module.shape) >= 3:
                    self.experts.setdefault((section, path), set()).update(range(min(module.shape[0], _MOST_EXPERTS)))
                self.modules.setdefault(section, {}).setdefault(path, {}).setdefault(shape, []).append(module)

    @cached_property
    def expected(self) -> Expected:
        return expect(self.family, self.checkpoint.config, self.depth)

    @cached_property
    def layers(self) -> int:
        return 1 + max((layer for mtp, layer in self.modules if not mtp and layer is not None), default=-1)

    def discrepancies(self, config: Config) -> set[Discrepancy]:
        expected = self.expected if config is self.checkpoint.config else expect(self.family, config, self.depth)
        found = set(self._against(expected, self.family.may_lack(text_settings(config))))
        layer_types = text_settings(config).get("layer_types")
        trunk_layers = [layer for mtp, layer in expected.sections if not mtp and layer is not None]
        if isinstance(layer_types, list) and len(layer_types) != len(trunk_layers):
            found.add(Discrepancy("layer-list", (False, None), "layer_types"))
        return found

    def _against(self, expected: Expected, optional: tuple[str, ...]) -> Iterator[Discrepancy]:
        for section in self.modules.keys() - expected.sections.keys():
            in_mtp, layer = section
            if layer is not None and (self.family.has_mtp or not in_mtp):
                yield Discrepancy("surplus", section)
        for section, parts in expected.sections.items():
            stored = self.modules.get(section, {})
            if not stored and section[1] is not None:
                yield Discrepancy("missing", section)
                continue
            for path, shape in parts.items():
                if "*" in path and section in self.rearranged:
                    continue
                numbers = self.experts.get((section, path), set())
                lacks_experts = bool(numbers) and sum(n < expected.experts for n in numbers) < expected.experts
                if path not in stored or lacks_experts:
                    if path not in optional and (path != "lm_head" or self._needs_lm_head):
                        yield Discrepancy("missing", section, path)
                elif numbers and max(numbers) >= expected.experts:
                    yield Discrepancy("surplus", section, path)
                for found, modules in stored.get(path, {}).items():
                    if shape and found != shape and any(module.has_known_shape for module in modules):
                        yield Discrepancy("shape", section, path, found)

    @cached_property
    def _needs_lm_head(self) -> bool:
        architecture = str(self.checkpoint.config.get("architectures") or "CausalLM")
        generates = "CausalLM" in architecture or "ConditionalGeneration" in architecture
        return self.family.never_ties or (generates and not self.checkpoint.is_tied)

    def corrections(self) -> Config:
        """The settings that all tensors contradict in the same way, with the values that the tensors show.

        A change must mend something and break nothing, and no other change may do just as well. A head that was left
        whole when the trunk was pruned has no say.
        """
        config, changes = self.checkpoint.config, Config()
        faults = self._telling(config)
        while faults:
            outcomes = []
            for candidate in self._candidates(config, faults):
                try:
                    remaining = self._telling(with_settings(config, candidate))
                except MissingDimension:
                    continue
                if remaining < faults:
                    # In all releases, keys are as wide as values. That decides where the tensors cannot.
                    settings = text_settings(with_settings(config, candidate))
                    is_implausible = settings.get("linear_key_head_dim") != settings.get("linear_value_head_dim")
                    outcomes.append(_Outcome(candidate, remaining, (len(remaining), is_implausible)))
            if not outcomes:
                break
            best, *others = sorted(outcomes, key=lambda outcome: outcome.cost)
            if any(other.cost == best.cost and other.remaining == best.remaining for other in others):
                break
            config, changes, faults = with_settings(config, best.changes), changes | best.changes, best.remaining
        return changes

    def _telling(self, config: Config) -> set[Discrepancy]:
        """The discrepancies that say something about the config. Those of an unpruned MTP head do not."""
        return {fault for fault in self.discrepancies(config) if not (fault.in_mtp and self.has_unpruned_mtp_head)}

    @cached_property
    def expert_counts(self) -> Counter[Section]:
        """The number of experts that each section stores. It is 0 unless they are numbered from 0 without a gap."""
        numbers: dict[Section, set[int]] = {}
        for (section, _), stored in self.experts.items():
            numbers.setdefault(section, set()).update(stored)
        return Counter({section: len(own) for section, own in numbers.items() if own == set(range(len(own)))})

    @cached_property
    def has_unpruned_mtp_head(self) -> bool:
        """Whether the MTP head has more experts than each layer of the trunk."""
        in_trunk = [max(stored, default=0) for ((mtp, _), _), stored in self.experts.items() if not mtp]
        in_head = [max(stored, default=0) for ((mtp, _), _), stored in self.experts.items() if mtp]
        return bool(in_trunk) and max(in_head, default=0) > max(in_trunk)

    def _candidates(self, config: Config, faults: set[Discrepancy]) -> Iterator[Config]:
        """Changes of one setting that might explain the faults."""
        settings, expected = text_settings(config), expect(self.family, config, self.depth)
        # Sides of a weight that differ: as found, and as expected.
        pairs = {
            pair
            for fault in faults
            if fault.kind == "shape"
            for pair in zip(fault.found, expected.sections[fault.section][fault.path] or (), strict=False)
            if pair[0] != pair[1]
        }
        for key in sorted(expected.keys - {"num_hidden_layers", *(EXPERT_COUNT_KEYS if self.rearranged else ())}):
            now = settings[key]
            values = {now * found // wanted for found, wanted in sorted(pairs)[:16] if wanted}
            if pairs:
                # Where a side is a sum of several sizes, its ratio does not show the one that is wrong.
                values |= {now * 2, now // 2, now * 4, now // 4}
            if key in EXPERT_COUNT_KEYS:
                values |= {1 + max(numbers, default=0) for numbers in self.experts.values()}
            yield from ({key: value} for value in sorted(values - {0, now}))
        yield from self._layer_candidates(settings)

    def _layer_candidates(self, settings: Config) -> Iterator[Config]:
        stated = count(settings, "num_hidden_layers")
        # A count that is too high looks just like lost last layers, so something else has to confirm the lower one.
        if not stated or (stated > self.layers and not self._is_layer_count_confirmed(settings)):
            return
        candidate: Config = {"num_hidden_layers": self.layers} if stated != self.layers else {}
        layers = (self.modules.get((False, layer), ()) for layer in range(min(self.layers, 10_000)))
        kinds = ["linear_attention" if any("linear_attn." in p for p in own) else "full_attention" for own in layers]
        if "layer_types" in settings and "linear_attention" in kinds and kinds != settings["layer_types"]:
            candidate["layer_types"] = kinds
        yield candidate

    def _is_layer_count_confirmed(self, settings: Config) -> bool:
        """Whether a per-layer setting has that length, or an MTP head is stored as the next layer."""
        per_layer = (settings.get(key) for key in _PER_LAYER_KEYS)
        if any(isinstance(listed, list | str) and len(listed) == self.layers for listed in per_layer):
            return True
        return self.family.trailing_mtp and (True, self.layers) in self.modules


def routing_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    if problem := _group_problem(checkpoint):
        yield Finding("error", "routing-invalid", problem, (checkpoint.base.config_name,))
    for table in _tables(checkpoint):
        if not table.weight.dtype.startswith(("I", "U")):
            text = f"a table of experts' numbers that was cast to {table.weight.dtype}"
            yield Finding("error", "routing-table", text, (table.name,))


def _group_problem(checkpoint: Checkpoint) -> str | None:
    """Why the router cannot choose as the config says. It takes experts from its best `topk_group` groups."""
    settings = checkpoint.settings
    experts, active = expert_count(settings), count(settings, *ACTIVE_EXPERT_KEYS)
    groups, kept = count(settings, "n_group", "num_expert_group"), count(settings, "topk_group")
    if experts < 2:
        return None
    if active > experts:
        # In a known family, this is reported as a wrong size.
        return None if checkpoint.family else f"each token is routed to {active} experts, but there are {experts}"
    if not groups or not kept:
        return None
    if experts % groups:
        return f"{experts} experts do not divide into the router's {groups} groups (n_group)"
    if kept > groups:
        return f"topk_group is {kept}, but the router has {groups} groups (n_group)"
    if active > kept * experts // groups:
        return f"each token needs {active} experts, but its {kept} groups (topk_group) hold {kept * experts // groups}"
    if groups == experts and any(name.endswith("correction_bias") for name in checkpoint.modules):
        return f"the router scores a group by its best two experts, but its {groups} groups (n_group) have one each"
    return None


def table_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Findings on the values of the tables that give each token its experts."""
    experts = expert_count(checkpoint.settings)
    for table in _tables(checkpoint):
        if not experts or len(table.shape) != 2 or not table.weight.size:
            continue
        numbers = np.sort(table.weight.numpy(), axis=1)
        if numbers.min() < 0 or numbers.max() >= experts:
            text = f"this table routes tokens to experts that are not among the {experts}"
            yield Finding("error", "routing-table", text, (table.name,))
        # Tokens that pad the vocabulary may have any entries.
        elif (numbers[:, 1:] == numbers[:, :-1]).any(axis=1).mean() > 0.5:
            text = "this table routes most tokens twice to one expert, as if it had never been filled"
            yield Finding("error", "routing-table", text, (table.name,))


def _tables(checkpoint: Checkpoint) -> list[Module]:
    return [module for name, module in checkpoint.modules.items() if name.endswith(".tid2eid")]
