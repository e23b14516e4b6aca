"""NVIDIA ModelOpt's config: one algorithm or one per layer, and exclusions that are globs or parts of names."""

from collections.abc import Sequence
from fnmatch import translate

from ckpt_surgeon.codecs.fp8 import FP8, QWEN_PACKING
from ckpt_surgeon.codecs.nvfp4 import NVFP4
from ckpt_surgeon.codecs.opaque import OTHER
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EXPERTS, MTP_PROJECTION, Place
from ckpt_surgeon.core.scheme import BLOCK, CHANNEL, WHOLE, Scheme
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.dialects.patterns import Rules, experts_of, spellings
from ckpt_surgeon.dialects.settings import listed_names, strings, tables, value

FILE = "hf_quant_config.json"
_ALGORITHMS = {
    "FP8": Scheme(FP8, 8, "modelopt", WHOLE, activations="static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, 8, "modelopt", CHANNEL, activations="dynamic"),
    "NVFP4": Scheme(NVFP4, 4, "modelopt", (1, 16), activations="static"),
    "W4A16_NVFP4": Scheme(NVFP4, 4, "modelopt", (1, 16)),
    "FP8_BLOCK_SCALES": Scheme(FP8, 8, QWEN_PACKING, BLOCK, activations="dynamic"),
}


def _scheme(settings: Config) -> Scheme:
    algorithm = value(settings, "quant_algo", str, "").upper()
    return _ALGORITHMS.get(algorithm, OTHER) if algorithm else FLOAT


class ModelOpt(Dialect):
    name = "modelopt"
    is_present = True
    is_convertible = False
    has_own_file = True

    def __init__(self, config: Config) -> None:
        """The stand-alone file nests its settings, and has another name for the exclusions."""
        super().__init__(config)
        self.nested = "quantization" in config
        self.settings: Config = value(config, "quantization", dict, config)
        self.key = "exclude_modules" if self.nested or "exclude_modules" in config else "ignore"
        self.excluded = strings(self.settings, self.key)
        self._rules = Rules([translate(f"*{entry}*" if "*" not in entry else entry) for entry in self.excluded])
        self.layers = tables(self.settings, "quantized_layers")
        self._schemes = {name: _scheme(entry) for name, entry in self.layers.items()}
        self.mixed = self.settings.get("quant_algo") == "MIXED_PRECISION"
        self.default = FLOAT if self.mixed else _scheme(self.settings)

    def lookup(self, name: str, place: Place) -> Scheme:
        names = spellings(name, place)
        parents = tuple(map(experts_of, names)) if place.role == EXPERTS else ()
        if place.role == MTP_PROJECTION or self._rules.first(parents or names) is not None:
            return FLOAT
        return next((self._schemes[name] for name in (*names, *parents) if name in self._schemes), self.default)

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        if self.mixed:
            return scheme.packing == "modelopt" and scheme in _ALGORITHMS.values()
        return scheme == self._sole_scheme(modules) and scheme in _ALGORITHMS.values()

    def _sole_scheme(self, modules: Sequence[Module]) -> Scheme:
        """The default, unless all quantized layers agree on another."""
        stored = {module.scheme for module in modules if module.scheme.packing == "modelopt"}
        return stored.pop() if len(stored) == 1 else self.default

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        quantized = [module for module in wrong if module.scheme.quantized]
        names = {name for m in quantized for name in (*spellings(m.name, m.place), *listed_names([m]))}
        rules = zip(self.excluded, self._rules.patterns, strict=True)
        kept = [entry for entry, pattern in rules if Rules([pattern]).first(names) is None]
        changed = wrong if kept == self.excluded else modules
        plain = listed_names([module for module in changed if not module.scheme.quantized and len(module.shape) > 1])
        parents = tuple(f"{name}." for name in plain if name.endswith("experts"))
        settings = {self.key: list(dict.fromkeys(kept + [name for name in plain if not name.startswith(parents)]))}
        amended: Config = self.settings | settings
        algorithms = {scheme: algorithm for algorithm, scheme in _ALGORITHMS.items()}
        if not self.mixed and (sole := self._sole_scheme(modules)) != self.default and sole in algorithms:
            amended["quant_algo"] = algorithms[sole]
        if self.mixed:
            layers = {name: entry for name, entry in self.layers.items() if name not in set(plain)}
            for module in quantized:
                entry: Config = {"quant_algo": algorithms[module.scheme]}
                if group_size := module.scheme.block[1]:
                    entry["group_size"] = group_size
                layers[listed_names([module])[0]] = entry
            amended["quantized_layers"] = layers
        return self.config | {"quantization": amended} if self.nested else amended

    def updated_file(self, old: Config) -> Config:
        settings = {"exclude_modules": self.excluded, "quant_algo": self.settings.get("quant_algo")}
        if self.layers:
            settings["quantized_layers"] = self.layers
        old_settings = old.get("quantization")
        return old | {"quantization": (old_settings if isinstance(old_settings, dict) else {}) | settings}
