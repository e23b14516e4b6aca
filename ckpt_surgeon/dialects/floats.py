"""The configs of releases in small floats: Qwen's and DeepSeek's FP8, Mistral's FP8, and gpt-oss's MXFP4."""

from collections.abc import Sequence

from ckpt_surgeon.codecs.fp8 import FP8, QWEN_PACKING
from ckpt_surgeon.codecs.microscaling import MATRIX as MXFP4_EXPERT
from ckpt_surgeon.codecs.microscaling import STACK
from ckpt_surgeon.codecs.nvfp4 import GROUP, NVFP4
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core.config import Config, with_dtype
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EXPERTS, LM_HEAD, PROJECTIONS, Place
from ckpt_surgeon.core.scheme import MODELOPT, WHOLE, Scheme
from ckpt_surgeon.dialects.dialect import Dialect, block_of, listed_names, plain_matrices, strings, value
from ckpt_surgeon.dialects.patterns import Patterns, spellings

NEW_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_NVFP4_EXPERT = Scheme(NVFP4, 4, MODELOPT, (1, GROUP), activations="static")


class Fp8Dialect(Dialect):
    name = "fp8"
    takes_quantized_head = False
    has_refinable_blocks = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        activations = "static" if value(config, "activation_scheme", str, "") == "static" else "dynamic"
        self.default = Scheme(FP8, 8, QWEN_PACKING, block_of(config, "weight_block_size"), activations=activations)
        has_nvfp4_experts = value(config, "moe_quant_algo", str, "").upper() == "NVFP4"
        self._trunk_experts = _NVFP4_EXPERT if has_nvfp4_experts else self.default
        self.key = "ignored_layers" if config.get("ignored_layers") else "modules_to_not_convert"
        self.excluded = strings(config, self.key)
        self._fragments = {entry.strip(".") for entry in self.excluded}
        self._patterns = [entry for entry in self.excluded if set(entry) & set("*+[(\\")]
        # transformers' rule: a pattern matches from the start of a name to a dot or its end.
        self._rules = Patterns([rf"(?:{entry})(?:(?<=\.)|(?=\.|$))" for entry in self._patterns], lenient=True)
        self._parents: dict[str, frozenset[str]] = {}

    def lookup(self, name: str, place: Place) -> Scheme:
        if place.role == LM_HEAD or self._excluding(name, place):
            return FLOAT
        return self._trunk_experts if place.role == EXPERTS and not place.mtp else self.default

    def _excluding(self, name: str, place: Place) -> set[str]:
        """The entries that exclude a module.

        Engines differ: an entry may be a name, a prefix, a suffix or any run of whole segments.
        """
        names = spellings(name, place)
        found = {entry for spelling in names for entry in self._fragments_in(spelling)}
        position = self._rules.first(names)
        return found if position is None else found | {self._patterns[position].strip(".")}

    def _fragments_in(self, name: str) -> frozenset[str]:
        if name not in self._parents:
            parent, tail = name.rpartition(".")[0], name
            found = self._fragments_in(parent) if parent else frozenset()
            while tail:
                if tail in self._fragments:
                    found |= {tail}
                tail = tail.partition(".")[2]
            self._parents[name] = found
        return self._parents[name]

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        if scheme == MXFP4_EXPERT:
            return any(module.scheme == scheme for module in modules)
        usual = self.usual_scheme(modules)
        return scheme._replace(packing=usual.packing) == usual and scheme.block[0] != 1

    @property
    def covers_ngram_table(self) -> bool:
        return True

    def adopt(self, module: Module, dtype: str) -> Module:
        return module if module.flaw else module.scheme.codec.repacked(module, QWEN_PACKING, dtype)

    def completed(self, config: Config, dtype: str) -> Config:
        """The config with a dtype.

        transformers would take the first stored tensor's for the model's, and fail if that is FP8.
        """
        return config if "dtype" in config else with_dtype(config, dtype)

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        scheme, config = self.usual_scheme(modules), dict(self.config)
        if scheme != self.default:
            config["weight_block_size"] = None if scheme.block == WHOLE else list(scheme.block)
            config["activation_scheme"] = "static" if scheme.activations == "static" else "dynamic"
        harmful = {entry for m in wrong if m.scheme.quantized for entry in self._excluding(m.name, m.place)}
        also_excluded = [m for m in modules if harmful and harmful & self._excluding(m.name, m.place)]
        kept = [entry for entry in self.excluded if entry.strip(".") not in harmful]
        excluded = list(dict.fromkeys(kept + listed_names(plain_matrices([*wrong, *also_excluded]))))
        keys = (key for key in ("ignored_layers", "modules_to_not_convert") if key == self.key or config.get(key))
        return config | dict.fromkeys(keys, excluded)


def is_per_tensor(config: Config) -> bool:
    """Whether it is Mistral's FP8 per tensor. Its form in blocks is not read: that names no 16-bit layers."""
    return config.get("qformat_weight") == "fp8_e4m3" and config.get("qscheme_weight") in (None, "TENSOR")


class MistralFp8(Dialect):
    name = "mistral-fp8"
    is_amendable = False
    takes_quantized_head = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        activations = "dynamic" if config.get("qscheme_act") == "NO_SCALES" else "static"
        self.default = Scheme(FP8, 8, "mistral", WHOLE, activations=activations)

    def lookup(self, name: str, place: Place) -> Scheme:
        return self.default if place.role in PROJECTIONS else FLOAT

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme == self.default


class Mxfp4Dialect(Dialect):
    """gpt-oss's config, in which all routed experts are MXFP4.

    vLLM does not read its `modules_to_not_convert`, so there is nothing to amend.
    """

    name = "mxfp4"
    is_convertible = False
    takes_quantized_head = False

    def lookup(self, name: str, place: Place) -> Scheme:
        return STACK if place.role == EXPERTS else FLOAT

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme == STACK

    def is_exempt(self, module: Module) -> bool:
        """Whether it is in another family's layout under this method's name. Those are only copied."""
        return not module.scheme.codec.understood or module.place.expert is not None
