"""NVIDIA ModelOpt's config: one algorithm or one per layer, and exclusions that are globs or parts of names."""

from collections.abc import Sequence
from fnmatch import translate

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import microscaling, nvfp4
from ckpt_surgeon.codecs.fp8 import FP8, QWEN_PACKING
from ckpt_surgeon.codecs.microscaling import MXFP8
from ckpt_surgeon.codecs.nvfp4 import NVFP4
from ckpt_surgeon.codecs.plain import FLOAT, OTHER
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module, Recognised
from ckpt_surgeon.core.roles import MTP_PROJECTION, Place
from ckpt_surgeon.core.scheme import BLOCK, CHANNEL, MODELOPT, WHOLE, Scheme
from ckpt_surgeon.dialects.dialect import (
    Dialect,
    listed_names,
    plain_matrices,
    strings,
    tables,
    value,
    without_single_experts,
)
from ckpt_surgeon.dialects.patterns import Patterns, experts_parent, parent_names, spellings
from ckpt_surgeon.errors import SurgeonError

FILE = "hf_quant_config.json"
_MIXED = "MIXED_PRECISION"
_ALGORITHMS = {
    "FP8": Scheme(FP8, 8, MODELOPT, WHOLE, activations="static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, 8, MODELOPT, CHANNEL, activations="dynamic"),
    # The name says "weights only", but vLLM rounds the inputs as for any FP8 in blocks.
    "FP8_PB_WO": Scheme(FP8, 8, MODELOPT, BLOCK, activations="dynamic"),
    "FP8_BLOCK_SCALES": Scheme(FP8, 8, QWEN_PACKING, BLOCK, activations="dynamic"),
    "MXFP8": Scheme(MXFP8, 8, MODELOPT, (1, microscaling.GROUP), activations="dynamic"),
    "NVFP4": Scheme(NVFP4, 4, MODELOPT, (1, nvfp4.GROUP), activations="static"),
    "W4A16_NVFP4": Scheme(NVFP4, 4, MODELOPT, (1, nvfp4.GROUP)),
}
_NAMES = {scheme: algorithm for algorithm, scheme in _ALGORITHMS.items()}


def lacks_its_layers(config: object) -> bool:
    """Whether this is a mixed config that leaves its list of layers to the stand-alone file."""
    return isinstance(config, dict) and config.get("quant_algo") == _MIXED and "quantized_layers" not in config


def _algorithm(settings: Config) -> str:
    return value(settings, "quant_algo", str, "").upper()


def _scheme(settings: Config) -> Scheme:
    if not (algorithm := _algorithm(settings)):
        return FLOAT
    scheme = _ALGORITHMS.get(algorithm, OTHER)
    size = value(settings, "group_size", int, 0)
    if scheme.in_blocks and size > 0:
        return scheme._replace(block=(size, size))
    has_other_groups = scheme.block[1] and size not in (0, scheme.block[1])
    return OTHER if has_other_groups or settings.get("weight_scale_encoding") else scheme


def _cache_format(config: Config) -> str:
    """Such as FP8, or empty for a 16-bit KV cache. config.json spells it out, and the stand-alone file names it."""
    settings = value(config, "quantization", dict, config)
    stated = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo") or ""
    if isinstance(stated, dict):
        return f"{'FP' if stated.get('type') == 'float' else 'INT'}{stated.get('num_bits')}"
    return str(stated).upper()


class ModelOpt(Dialect):
    name = MODELOPT
    has_own_file = True

    def __init__(self, config: Config) -> None:
        """Reads config.json's form, and the stand-alone file's, which nests the settings and renames one."""
        super().__init__(config)
        self.nested = "quantization" in config
        self.settings: Config = value(config, "quantization", dict, config)
        is_new_form = "ignore" in config or "exclude_modules" not in config
        self.key = "ignore" if is_new_form and not self.nested else "exclude_modules"
        self.excluded = strings(self.settings, self.key)
        self._rules = Patterns([translate(f"*{entry}*" if "*" not in entry else entry) for entry in self.excluded])
        # vLLM leaves a layer's experts in 16 bits if any one of them is listed.
        self._plain_experts = {experts_parent(entry) for entry in self.excluded if ".experts." in entry}
        self.layers = tables(self.settings, "quantized_layers")
        self._schemes = {name: _scheme(entry) for name, entry in self.layers.items()}
        # By parent module: the first listed layer below it.
        self._first_below: dict[str, str] = {}
        for name in self.layers:
            parent = name
            while (parent := parent.rpartition(".")[0]) and parent not in self._first_below:
                self._first_below[parent] = name
        self.mixed = _algorithm(self.settings) == _MIXED
        self.default = FLOAT if self.mixed else _scheme(self.settings)
        groups = tables(config, "config_groups").values()
        if self.default.codec == NVFP4 and groups and not any(group.get("input_activations") for group in groups):
            self.default = self.default._replace(activations="")

    def lookup(self, name: str, place: Place) -> Scheme:
        parents = parent_names(name, place)
        is_excluded = self._rules.first(parents or spellings(name, place)) is not None
        if is_excluded or not self._plain_experts.isdisjoint(parents):
            return FLOAT
        # vLLM knows that NVFP4 releases leave mtp.fc unquantized and unlisted.
        if place.role == MTP_PROJECTION and self.default.codec == NVFP4:
            return FLOAT
        entry = self._entry(name, place)
        return self._schemes[entry] if entry else self.default

    def _entry(self, name: str, place: Place) -> str | None:
        """The key of `quantized_layers` that vLLM goes by. For experts it falls back on any layer beside them."""
        parents = parent_names(name, place)
        listed = [each for each in (*spellings(name, place), *parents) if each in self.layers]
        around = (*parents, *(parent.rpartition(".")[0] for parent in parents))
        listed += [self._first_below[parent] for parent in around if parent in self._first_below]
        return listed[0] if listed else None

    @property
    def hint_for_unlisted(self) -> Scheme:
        """How to read a module that the config does not list.

        For a mixed config, any FP8 of ModelOpt's serves: the tensors show their blocks, but not their packing.
        """
        return _ALGORITHMS["FP8_PB_WO"] if self.mixed else self.default

    @property
    def covers_ngram_table(self) -> bool:
        return self.mixed

    def recognised(self, module: Module) -> Recognised | None:
        if not self.declared(module.name, module.place).quantized or len(module.parts) == 1:
            return None
        entry = self._entry(module.name, module.place)
        settings = self.layers[entry] if entry else self.settings
        label = f"ModelOpt {_algorithm(settings):.30}"
        if encoding := settings.get("weight_scale_encoding"):
            label += f" with {encoding!s:.10} scales"
        return Recognised(label, module.weight.size * (2 if module.weight.dtype == "U8" else 1))

    def has_fp8_cache(self, checkpoint: Checkpoint) -> bool:
        """Whether the KV cache is FP8.

        Some releases say so only in the stand-alone file, which counts if the scales are stored.
        """
        stated = _cache_format(self.config)
        if not stated and any(name.endswith(".k_scale") for name in checkpoint.modules):
            stated = _cache_format(checkpoint.quantization_copies.get(FILE, {}))
        if stated not in ("", "FP8"):
            raise SurgeonError(
                f"{checkpoint.label} has an {stated:.30} KV cache, and the result needs compressed-tensors, under "
                "which vLLM takes only an FP8 one. Use a release with an FP8 or 16-bit cache."
            )
        return bool(stated)

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        if self.mixed:
            return scheme.packing == MODELOPT and scheme in _NAMES
        return scheme == self._sole_scheme(modules) and scheme in _NAMES

    def _sole_scheme(self, modules: Sequence[Module]) -> Scheme:
        """The default, unless all quantized layers agree on another."""
        stored = {module.scheme for module in modules if module.scheme.packing == MODELOPT}
        return stored.pop() if len(stored) == 1 else self.default

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        quantized = [module for module in wrong if module.scheme.quantized]
        names = {name for m in quantized for name in (*spellings(m.name, m.place), *listed_names([m]))}
        rules = zip(self.excluded, self._rules.patterns, strict=True)
        kept = [entry for entry, pattern in rules if Patterns([pattern]).first(names) is None]
        changed = wrong if kept == self.excluded else modules
        # All plain modules of an MTP head are listed with it, since not every engine knows that mtp.fc is one.
        if any(module.place.mtp for module in changed):
            changed = [*changed, *(module for module in modules if module.role == MTP_PROJECTION)]
        plain = listed_names(plain_matrices(changed))
        amended: Config = self.settings | {self.key: list(dict.fromkeys(kept + without_single_experts(plain)))}
        if self.mixed:
            amended["quantized_layers"] = self._layers_with(quantized, plain)
        elif (sole := self._sole_scheme(modules)) != self.default and sole in _NAMES:
            amended = {key: setting for key, setting in amended.items() if key != "group_size"} | _entry_for(sole)
        if any(amended.get(key) != self.settings.get(key) for key in ("quant_algo", "quantized_layers")):
            # These only repeat the two keys in compressed-tensors' words, and would now contradict them.
            amended.pop("config_groups", None)
        # The result goes into config.json, where loaders need the method's name.
        return {"quant_method": MODELOPT} | (self.config | {"quantization": amended} if self.nested else amended)

    def _layers_with(self, quantized: list[Module], plain: list[str]) -> Config:
        replaced = {*plain, *listed_names(quantized)}
        layers = {name: entry for name, entry in self.layers.items() if name not in replaced}
        return layers | {listed_names([module])[0]: _entry_for(module.scheme) for module in quantized}

    def updated_file(self, old: Config) -> Config:
        settings = {"exclude_modules": self.excluded, "quant_algo": self.settings.get("quant_algo")}
        if self.layers:
            settings["quantized_layers"] = self.layers
        if "group_size" in self.settings:
            settings["group_size"] = self.settings["group_size"]
        old_settings = old.get("quantization")
        return old | {"quantization": (old_settings if isinstance(old_settings, dict) else {}) | settings}


def _entry_for(scheme: Scheme) -> Config:
    size = scheme.block[1]
    return {"quant_algo": _NAMES[scheme]} | ({"group_size": size} if size else {})
