"""Shapes, layers and experts against the config's dimensions, and which dimension is to blame."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, Config, count, text_settings, with_setting
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.dimensions import MissingDimension
from ckpt_surgeon.families.expected import Expected, Section, expect
from ckpt_surgeon.families.family import Family

Shape = tuple[int, ...]
_PER_LAYER_KEYS = ("layer_types", "layers_block_type", "mlp_layer_types", "hybrid_override_pattern")


class Discrepancy(NamedTuple):
    kind: str  # shape, missing, surplus, or list for a per-layer setting of the wrong length
    section: Section
    path: str = ""  # empty for a whole layer
    found: Shape = ()


class ModuleCensus:
    """A checkpoint's modules with all experts of a layer counted together, which is small enough to search on."""

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        self.checkpoint, self.family = checkpoint, family
        self.depth = family.mtp_depth(checkpoint.mtp_modules)
        self.modules: dict[Section, dict[str, dict[Shape, list[Module]]]] = {}
        self.experts: dict[tuple[Section, str], set[int]] = {}
        for module in checkpoint.modules.values():
            place = module.place
            if place.role == roles.VISION:
                continue
            section, paths = (place.mtp, place.layer), {place.path: module.shape}
            if place.expert is not None:
                self.experts.setdefault((section, place.path), set()).add(place.expert)
            elif place.role == roles.EXPERTS and len(module.shape) == 3:
                paths = {**stacks.members(module)}
                for path in paths:
                    self.experts.setdefault((section, path), set()).update(range(min(module.shape[0], 1 << 16)))
            for path, shape in paths.items():
                self.modules.setdefault(section, {}).setdefault(path, {}).setdefault(shape, []).append(module)

    @cached_property
    def expected(self) -> Expected:
        return expect(self.family, self.checkpoint.config, self.depth)

    @cached_property
    def layers(self) -> int:
        return 1 + max((layer for mtp, layer in self.modules if not mtp and layer is not None), default=-1)

    def discrepancies(self, config: Config) -> set[Discrepancy]:
        expected = self.expected if config is self.checkpoint.config else expect(self.family, config, self.depth)
        found = set(self._against(expected))
        settings, layers = text_settings(config), sum(not mtp and n is not None for mtp, n in expected.sections)
        if isinstance(settings.get("layer_types"), list) and len(settings["layer_types"]) != layers:
            found.add(Discrepancy("list", (False, None), "layer_types"))
        return found

    def _against(self, expected: Expected) -> Iterator[Discrepancy]:
        for section in self.modules.keys() - expected.sections.keys():
            if section[1] is not None and (self.family.has_mtp or not section[0]):
                yield Discrepancy("surplus", section)
        for section, parts in expected.sections.items():
            stored = self.modules.get(section, {})
            if not stored and section[1] is not None:
                yield Discrepancy("missing", section)
                continue
            for path, shape in parts.items():
                numbers = self.experts.get((section, path), set())
                if path not in stored or (numbers and sum(n < expected.experts for n in numbers) < expected.experts):
                    if path != "lm_head" or self._needs_head:
                        yield Discrepancy("missing", section, path)
                elif numbers and max(numbers) >= expected.experts:
                    yield Discrepancy("surplus", section, path)
                for found, modules in stored.get(path, {}).items():
                    if shape and found != shape and not all(m.flaw or not m.scheme.codec.understood for m in modules):
                        yield Discrepancy("shape", section, path, found)

    @cached_property
    def _needs_head(self) -> bool:
        architecture = str(self.checkpoint.config.get("architectures") or "CausalLM")
        return not self.checkpoint.is_tied and ("CausalLM" in architecture or "ConditionalGeneration" in architecture)

    def corrections(self) -> Config:
        """Settings that the tensors contradict with one voice, and their true values.

        A change must mend something and break nothing, and no other change may do just as well.
        """
        config, changes = self.checkpoint.config, Config()
        faults = self.discrepancies(config)
        while faults:
            outcomes = []
            for candidate in self._candidates(config, faults):
                try:
                    remaining = self.discrepancies(applied(config, candidate))
                except MissingDimension:
                    continue
                if remaining < faults:
                    outcomes.append((len(remaining), _implausible(applied(config, candidate)), remaining, candidate))
            outcomes.sort(key=lambda outcome: outcome[:2])
            if not outcomes or any(other[:3] == outcomes[0][:3] for other in outcomes[1:]):
                break
            *_, faults, candidate = outcomes[0]
            config, changes = applied(config, candidate), changes | candidate
        return changes

    def _candidates(self, config: Config, faults: set[Discrepancy]) -> Iterator[Config]:
        settings, expected = text_settings(config), expect(self.family, config, self.depth)
        pairs = {
            pair
            for fault in faults
            if fault.kind == "shape"
            for pair in zip(fault.found, expected.sections[fault.section][fault.path] or (), strict=False)
            if pair[0] != pair[1]
        }
        for key in sorted(expected.keys - {"num_hidden_layers"}):
            now = settings[key]
            values = {now * found // wanted for found, wanted in sorted(pairs)[:16] if wanted}
            # Where a size is a sum, the ratio says nothing.
            values |= {now * 2, now // 2, now * 4, now // 4} if pairs else set()
            if key in EXPERT_COUNT_KEYS:
                values.add(1 + max((max(numbers, default=0) for numbers in self.experts.values()), default=0))
            yield from ({key: value} for value in sorted(values - {0, now}))
        yield from self._layer_candidates(settings)

    def _layer_candidates(self, settings: Config) -> Iterator[Config]:
        """Absent last layers look like a count that is too high, unless a per-layer list sides with the tensors."""
        stated = count(settings, "num_hidden_layers")
        vouched = any(
            isinstance(settings.get(k), list | str) and len(settings[k]) == self.layers for k in _PER_LAYER_KEYS
        )
        vouched = vouched or any(
            mtp and layer == self.layers for mtp, layer in self.modules if self.family.trailing_mtp
        )
        if not stated or (stated > self.layers and not vouched):
            return
        candidate: Config = {"num_hidden_layers": self.layers} if stated != self.layers else {}
        paths = [" ".join(self.modules.get((False, layer), ())) for layer in range(min(self.layers, 10_000))]
        if "layer_types" in settings and any("linear_attn." in text for text in paths):
            kinds = ["linear_attention" if "linear_attn." in text else "full_attention" for text in paths]
            candidate |= {"layer_types": kinds} if kinds != settings["layer_types"] else {}
        yield candidate


def applied(config: Config, changes: Config) -> Config:
    for key, value in changes.items():
        config = with_setting(config, key, value)
    return config


def _implausible(config: Config) -> bool:
    """Tensors show only the product of the key heads and their size. Every release makes keys as wide as values."""
    settings = text_settings(config)
    return bool(settings.get("linear_key_head_dim") != settings.get("linear_value_head_dim"))
