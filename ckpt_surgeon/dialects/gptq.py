"""GPTQ's config: one default, and `dynamic` patterns that exclude (`-:`) or override."""

from collections.abc import Iterator, Sequence

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.gptq import GPTQ, V1, V2
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EXPERTS, HEAD, VISION, Place
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.dialects.patterns import Patterns, covering, experts_parent, spellings
from ckpt_surgeon.dialects.settings import integer_scheme, integer_settings, strings, tables


class GptqDialect(Dialect):
    name = "gptq"
    is_present = True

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
        if place.role == VISION or (place.role == HEAD and not self.config.get("lm_head")):
            return FLOAT
        names = spellings(name, place)
        if place.role == EXPERTS:
            names += tuple(map(experts_parent, names))
        elif self.only and place.role != HEAD and name not in self._only and not any(p in name for p in self.only):
            return FLOAT
        position = self._rules.first(names)
        scheme = self.default if position is None else self._schemes[position]
        return scheme if scheme.bits < 16 else FLOAT

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme.codec.is_integer and scheme.packing == self.default.packing

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        config = self.config | integer_settings(self.usual_scheme(modules))
        if any(module.is_lm_head for module in wrong):
            config["lm_head"] = any(module.role == HEAD and module.scheme.codec.is_integer for module in modules)
        if self.only:
            added = [module.name for module in wrong if module.scheme.codec.is_integer and module.role != EXPERTS]
            if added:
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
