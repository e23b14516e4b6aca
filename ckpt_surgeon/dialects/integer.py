"""The configs of GPTQ, AWQ and AutoRound, and the community's patched layout, which builds on AutoRound's."""

from collections.abc import Iterator, Sequence

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.fp8 import FP8, QWEN_PACKING
from ckpt_surgeon.codecs.gptq import AWQ, GPTQ, V1, V2, GptqCodec
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EXPERTS, LM_HEAD, MTP_PROJECTION, VISION, Place
from ckpt_surgeon.core.scheme import BLOCK, Scheme, has_whole_blocks
from ckpt_surgeon.dialects.dialect import (
    Dialect,
    integer_scheme,
    integer_settings,
    listed_names,
    plain_matrices,
    strings,
    tables,
    value,
    without_single_experts,
)
from ckpt_surgeon.dialects.patterns import Patterns, covering, experts_parent, parent_names, spellings
from ckpt_surgeon.errors import SurgeonError

_PACKINGS = {
    "auto_round:auto_gptq": GPTQ.usual_scheme(),
    "auto_round:auto_awq": AWQ.usual_scheme(),
    "auto_round:gptqmodel": GPTQ.usual_scheme(V2),
    "auto_round": GPTQ.usual_scheme(V2),
}
_PATTERN_CHARACTERS = frozenset("*+?^$()[]{}|\\")


class GptqDialect(Dialect):
    name = "gptq"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        v2 = V2 in (config.get("checkpoint_format"), config.get("format"))
        borrows = not v2 and "gptqmodel" in str(config.get("meta"))
        self.default = integer_scheme(config, GPTQ.usual_scheme(V2 if v2 else V1)._replace(borrows=borrows))
        self.dynamic = tables(config, "dynamic")
        self._schemes = [
            FLOAT if key.startswith("-:") else integer_scheme(entry, self.default)
            for key, entry in self.dynamic.items()
        ]
        self._rules = Patterns(key.removeprefix("-:").removeprefix("+:") for key in self.dynamic)
        self.only = strings(config, "modules_in_block_to_quantize")
        self._only = set(self.only)

    def lookup(self, name: str, place: Place) -> Scheme:
        if place.role == VISION or (place.role == LM_HEAD and not self.config.get("lm_head")):
            return FLOAT
        must_be_listed = self.only and place.role not in (EXPERTS, LM_HEAD)
        if must_be_listed and name not in self._only and not any(entry in name for entry in self.only):
            return FLOAT
        position = self._rules.first(spellings(name, place) + parent_names(name, place))
        scheme = self.default if position is None else self._schemes[position]
        return scheme if scheme.bits < 16 else FLOAT

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme.codec.is_integer and scheme.packing == self.default.packing

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        config = self.config | integer_settings(self.usual_scheme(modules))
        if any(module.is_lm_head for module in wrong):
            config["lm_head"] = any(module.role == LM_HEAD and module.scheme.codec.is_integer for module in modules)
        if self.only and (added := [m.name for m in wrong if m.scheme.codec.is_integer and m.role != EXPERTS]):
            config["modules_in_block_to_quantize"] = [*self.config["modules_in_block_to_quantize"], added]
        amended, names = GptqDialect(config), {module.name for module in wrong}
        by_scheme: dict[Scheme, list[Module]] = {}
        for module in modules:
            scheme = module.scheme._replace(borrows=self.default.borrows) if module.scheme.codec.is_integer else FLOAT
            if (module.name in names or scheme.quantized) and amended.declared(module.name, module.place) != scheme:
                by_scheme.setdefault(scheme, []).append(module)
        rules = {
            ("+:" if scheme.quantized else "-:") + pattern: integer_settings(scheme) if scheme.quantized else {}
            for scheme, chosen in by_scheme.items()
            for pattern in covering(chosen, modules, parents=True)
        }
        # The first match wins, so the new rules go first. They also replace old rules with the same pattern.
        return config | {"dynamic": rules | self.dynamic | rules} if rules else config

    def findings(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        if self.reorders_groups and self.default.block[1]:
            yield Finding("warning", "activation-order", "desc_act is true", (checkpoint.base.config_name,))

    def is_inferred_plain(self, module: Module) -> bool:
        return True


class AwqDialect(Dialect):
    name = "awq"
    rescales_inputs = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        older = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size")}
        settings = older | config | {"sym": not config.get("zero_point", True)}
        self.default = integer_scheme(settings, AWQ.usual_scheme())
        self.excluded = strings(config, "modules_to_not_convert")

    def lookup(self, name: str, place: Place) -> Scheme:
        if place.role == LM_HEAD and not self.config.get("lm_head"):
            return FLOAT
        is_excluded = any(entry in each for each in _names_in_engines(name, place) for entry in self.excluded)
        return FLOAT if is_excluded else self.default

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme.codec == AWQ and scheme == self.usual_scheme(modules)

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        scheme = self.usual_scheme(modules)
        group = scheme.block[1] or -1
        config = self.config | {"bits": scheme.bits, "group_size": group, "zero_point": not scheme.symmetric}
        config |= {key: size for key, size in (("w_bit", scheme.bits), ("q_group_size", group)) if key in config}
        if any(module.role == LM_HEAD and module.scheme.quantized for module in wrong):
            config["lm_head"] = True
        quantized = {name for m in wrong if m.scheme.quantized for name in _names_in_engines(m.name, m.place)}
        kept = [entry for entry in self.excluded if not any(entry in name for name in quantized)]
        # vLLM works out the exclusions only while the list is empty, so a new or cut list must be complete.
        plain = listed_names(plain_matrices(wrong if self.excluded and kept == self.excluded else modules))
        added = without_single_experts([name for name in plain if not any(entry in name for entry in kept)])
        # "mlp.gate" would also exclude a quantized mlp.gate_proj; engines never quantize routers anyway.
        beginnings = {module.name.removesuffix("_proj") for module in modules if module.scheme.quantized}
        return config | {"modules_to_not_convert": kept + [name for name in added if name not in beginnings]}

    def is_inferred_plain(self, module: Module) -> bool:
        return not self.excluded or module.role == VISION


def _names_in_engines(name: str, place: Place) -> tuple[str, ...]:
    return parent_names(name, place) or spellings(name, place)


def is_integer(config: Config) -> bool:
    known_packing = value(config, "packing_format", str, "auto_round") in _PACKINGS
    return known_packing and value(config, "data_type", str, "int").startswith("int")


class AutoRound(Dialect):
    name = "auto-round"
    needs_all_experts_unstacked = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        usual = _PACKINGS[value(config, "packing_format", str, "auto_round:auto_gptq")]
        self.default = integer_scheme(config, usual)
        self.blocks = tuple(strings(config, "block_name_to_quantize") or strings(config, "to_quant_block_names"))
        self.entries = tables(config, "extra_config")
        self._schemes = {key: integer_scheme(entry, self.default) for key, entry in self.entries.items()}
        patterns = [key for key in self.entries if _PATTERN_CHARACTERS & set(key)]
        self._rules = Patterns(patterns, search=True, lenient=True)
        self._has_partial_names = any(not key.startswith(("model.", "mtp.")) for key in self.entries.keys() - patterns)

    def lookup(self, name: str, place: Place) -> Scheme:
        names = spellings(name, place)
        key = self._entry(names, place)
        inside = any(n.startswith(self.blocks) for n in names) if self.blocks else place.role not in (LM_HEAD, VISION)
        if key is None:
            return self.default if inside else FLOAT
        scheme = self._schemes[key]
        return scheme if scheme.bits < 16 and (inside or "bits" in self.entries[key]) else FLOAT

    def _entry(self, names: tuple[str, ...], place: Place) -> str | None:
        exact = (*names, experts_parent(names[0])) if place.role == EXPERTS else names
        for name in exact:
            if name in self.entries:
                return name
        # An entry may be the end of a name, from a dot on.
        tail = names[0] if self._has_partial_names else ""
        while tail := tail.partition(".")[2]:
            if tail in self.entries:
                return tail
        position = self._rules.first(names[:1])
        return None if position is None else self._rules.patterns[position]

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme.codec.is_integer and scheme.packing == self.default.packing

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        config = self.config | integer_settings(self.usual_scheme(modules))
        blocks = {f"{m.place.prefix}layers" for m in wrong if m.scheme.codec.is_integer and m.place.layer is not None}
        if self.blocks and (added := sorted(blocks - set(self.blocks))):
            config["block_name_to_quantize"] = [*self.blocks, *added]
        # A new default or a new block can change what holds for any module.
        amended, entries = AutoRound(config), {}
        names = {module.name for module in wrong}
        for module in modules:
            scheme = module.scheme if module.scheme.codec.is_integer else FLOAT
            now = amended.declared(module.name, module.place)
            was_plain = len(module.shape) > 1 and self.declared(module.name, module.place) == FLOAT
            affected = module.scheme.quantized or was_plain
            if now != scheme and (module.name in names or affected):
                entry = integer_settings(scheme) if scheme.quantized else {"bits": 16, "data_type": "fp"}
                entries.update(dict.fromkeys(listed_names([module]), entry))
            elif module.name in names and module.scheme.codec == FP8:
                # The patched layout: that engine finds FP8 layers by their headers.
                entries[module.name] = {"bits": 16, "data_type": "fp"}
        return config | {"extra_config": self.entries | entries} if entries else config

    def is_exempt(self, module: Module) -> bool:
        """Whether it is mtp.fc in integers, which auto-round 0.12 quantizes outside its declared blocks."""
        return module.role == MTP_PROJECTION and module.scheme.codec.is_integer

    def is_inferred_plain(self, module: Module) -> bool:
        return module.role == VISION


def adopt(modules: Sequence[Module], dtype: str) -> dict[str, Module]:
    """Quantized modules under the names that the patch reads."""
    for module in modules:
        in_whole_blocks = module.scheme.block == BLOCK and has_whole_blocks(module.shape, BLOCK)
        if not in_whole_blocks and not isinstance(module.scheme.codec, GptqCodec):
            raise SurgeonError(
                f"{module.name} is {module.label} {list(module.shape)}, but the patched vLLM reads "
                "only AutoRound's INT4, and FP8 in whole blocks of 128."
            )
    return {m.name: m.scheme.codec.repacked(m, QWEN_PACKING, dtype) for m in modules if not m.flaw}


def is_found_by_patch(module: Module) -> bool:
    return module.scheme.codec == FP8


def needs_patch(checkpoint: Checkpoint, dialect: Dialect) -> bool:
    if checkpoint.patched_layout:
        return True
    return isinstance(dialect.default.codec, GptqCodec) and any(map(is_found_by_patch, checkpoint.modules.values()))
