"""AWQ's config: one scheme, and exclusions that match any part of a name."""

from collections.abc import Sequence

from ckpt_surgeon.codecs.awq import AWQ
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EXPERTS, HEAD, VISION, Place
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.dialects.patterns import experts_parent, spellings
from ckpt_surgeon.dialects.settings import integer_scheme, listed_names, strings


class AwqDialect(Dialect):
    name = "awq"
    is_present = True
    rescales_inputs = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        older = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size")}
        settings = older | config | {"sym": not config.get("zero_point", True)}
        self.default = integer_scheme(settings, AWQ.usual_scheme())
        self.excluded = strings(config, "modules_to_not_convert")

    def lookup(self, name: str, place: Place) -> Scheme:
        if place.role == HEAD and not self.config.get("lm_head"):
            return FLOAT
        return (
            FLOAT
            if any(entry in n for n in _names_in_engines(name, place) for entry in self.excluded)
            else self.default
        )

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme.codec == AWQ and scheme == self.usual_scheme(modules)

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        scheme = self.usual_scheme(modules)
        group = scheme.block[1] or -1
        config = self.config | {"bits": scheme.bits, "group_size": group, "zero_point": not scheme.symmetric}
        config |= {key: size for key, size in (("w_bit", scheme.bits), ("q_group_size", group)) if key in config}
        if any(module.role == HEAD and module.scheme.quantized for module in wrong):
            config["lm_head"] = True
        quantized = {name for m in wrong if m.scheme.quantized for name in _names_in_engines(m.name, m.place)}
        kept = [entry for entry in self.excluded if not any(entry in name for name in quantized)]
        # vLLM works out the exclusions only while the list is empty, so a new or cut list must be complete.
        candidates = wrong if self.excluded and kept == self.excluded else modules
        plain = [module for module in candidates if not module.scheme.quantized and len(module.shape) > 1]
        added = [name for name in listed_names(plain) if not any(entry in name for entry in kept)]
        parents = tuple(f"{name}." for name in added if name.endswith("experts"))
        added = [name for name in added if not name.startswith(parents)]
        # "mlp.gate" would also exclude a quantized mlp.gate_proj; engines never quantize routers anyway.
        beginnings = {module.name.removesuffix("_proj") for module in modules if module.scheme.quantized}
        return config | {"modules_to_not_convert": kept + [name for name in added if name not in beginnings]}

    def is_inferred_plain(self, module: Module) -> bool:
        return not self.excluded or module.role == VISION


def _names_in_engines(name: str, place: Place) -> tuple[str, ...]:
    names = spellings(name, place)
    return tuple(map(experts_parent, names)) if place.role == EXPERTS else names
