"""AutoRound's config: quantized blocks, and `extra_config` entries that are names or regular expressions."""

from collections.abc import Sequence

from ckpt_surgeon.codecs.awq import AWQ
from ckpt_surgeon.codecs.fp8 import FP8
from ckpt_surgeon.codecs.gptq import GPTQ, V2
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EXPERTS, HEAD, MTP_PROJECTION, VISION, Place
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.dialects.patterns import Patterns, experts_parent, spellings
from ckpt_surgeon.dialects.settings import integer_scheme, integer_settings, listed_names, strings, tables, value

_PACKINGS = {
    "auto_round:auto_gptq": GPTQ.usual_scheme(),
    "auto_round:auto_awq": AWQ.usual_scheme(),
    "auto_round:gptqmodel": GPTQ.usual_scheme(V2),
    "auto_round": GPTQ.usual_scheme(V2),
}
_PATTERN_CHARACTERS = frozenset("*+?^$()[]{}|\\")


def is_integer(config: Config) -> bool:
    known_packing = value(config, "packing_format", str, "auto_round") in _PACKINGS
    return known_packing and value(config, "data_type", str, "int").startswith("int")


class AutoRound(Dialect):
    name = "auto-round"
    is_present = True
    needs_all_experts_unstacked = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        usual = _PACKINGS[value(config, "packing_format", str, "auto_round:auto_gptq")]
        self.default = integer_scheme(config, usual)
        self.blocks = tuple(strings(config, "block_name_to_quantize") or strings(config, "to_quant_block_names"))
        self.entries = tables(config, "extra_config")
        self._schemes = {key: integer_scheme(entry, self.default) for key, entry in self.entries.items()}
        self._rules = Patterns(
            [key for key in self.entries if _PATTERN_CHARACTERS & set(key)], search=True, lenient=True
        )
        self._has_partial_names = any(
            not key.startswith(("model.", "mtp.")) for key in self.entries.keys() - self._rules.patterns
        )

    def lookup(self, name: str, place: Place) -> Scheme:
        names = spellings(name, place)
        key = self._entry(names, place)
        inside = any(n.startswith(self.blocks) for n in names) if self.blocks else place.role not in (HEAD, VISION)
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
        """auto-round 0.12 quantizes mtp.fc outside its declared blocks."""
        return module.role == MTP_PROJECTION and module.scheme.codec.is_integer

    def is_inferred_plain(self, module: Module) -> bool:
        return module.role == VISION
