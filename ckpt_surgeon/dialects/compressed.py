"""compressed-tensors' config: the only dialect that can declare INT4 and FP8 side by side."""

import json
from collections.abc import Sequence
from functools import lru_cache

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.core.scheme import CHANNEL, COMPRESSED, FLOAT, WHOLE, Scheme
from ckpt_surgeon.dialects.dialect import Dialect, strings, tables, value
from ckpt_surgeon.dialects.fp8 import block_of
from ckpt_surgeon.dialects.patterns import BadConfig, Rules, covering, spellings
from ckpt_surgeon.errors import SurgeonError

NEW_CONFIG = {"quant_method": COMPRESSED, "format": "pack-quantized", "quantization_status": "compressed"}
_FORMATS = {"int": "pack-quantized", "nvfp4": "nvfp4-pack-quantized", "fp8": "float-quantized"}


class _Names:
    """A list of exact names and `re:` patterns."""

    def __init__(self, entries: list[str]) -> None:
        self.exact = {entry for entry in entries if not entry.startswith("re:")}
        self.rules = Rules(entry[3:] for entry in entries if entry.startswith("re:"))

    def match(self, names: tuple[str, ...]) -> bool:
        return not self.exact.isdisjoint(names) or self.rules.first(names) is not None


class Compressed(Dialect):
    name = COMPRESSED

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.groups = list(tables(config, "config_groups").values())
        self._targets = [(_Names(strings(group, "targets")), _read_group(group, config)) for group in self.groups]
        self._ignore = _Names(strings(config, "ignore"))
        self.default = self._targets[0][1] if self._targets else FLOAT

    def lookup(self, name: str, place: Place) -> Scheme:
        names = spellings(name, place)
        if place.role == roles.EXPERTS and place.expert is None:
            # vLLM asks about the first expert, however they are stored.
            names += tuple(f"{name.rpartition('.')[0]}.0.down_proj" for name in names)
        if self._ignore.match(names):
            return FLOAT
        for targets, scheme in self._targets:
            if targets.match(names):
                return scheme
        kind = "Embedding" if place.role == roles.EMBEDDING else "Linear"
        return next((scheme for targets, scheme in self._targets if kind in targets.exact), FLOAT)

    def ignores(self, name: str, place: Place) -> bool:
        return self._ignore.match(spellings(name, place))

    def vllm_targets_head(self, name: str) -> bool:
        """vLLM's head is no `Linear`, and a multimodal model puts it under another name."""
        return any(name in targets.exact or targets.rules.first([name]) is not None for targets, _ in self._targets)

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme.packing == COMPRESSED

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        """Targets and exclusions are derived afresh; groups that still apply keep their other keys."""
        by_scheme: dict[Scheme, list[Module]] = {}
        # transformers takes the experts' scheme from the first pattern that mentions them.
        for module in sorted(modules, key=lambda m: (m.role != roles.EXPERTS, m.place.mtp, m.role == roles.HEAD)):
            if module.scheme.packing == COMPRESSED:
                by_scheme.setdefault(self._scheme_to_declare(module), []).append(module)
        known = {scheme: group for (_, scheme), group in zip(self._targets, self.groups, strict=True)}
        groups = {}
        for number, (scheme, chosen) in enumerate(by_scheme.items()):
            group = known.get(scheme) or _write_group(scheme)
            stored = group.get("format") or _FORMATS.get(scheme.kind) or self.config.get("format")
            targets = [f"re:{pattern}" for pattern in covering(chosen, modules)]
            groups[f"group_{number}"] = {"targets": targets} | group | {"targets": targets, "format": stored}
        formats = [group["format"] for group in groups.values()]
        # SGLang's INT4 MoE rejects "mixed-precision", and every group names its own format anyway.
        top = "pack-quantized" if "pack-quantized" in formats else next(iter(formats), self.config.get("format"))
        return self.config | {"format": top, "config_groups": groups, "ignore": _ignore(modules)}

    def _scheme_to_declare(self, module: Module) -> Scheme:
        """Packed tensors that are not read here, such as stacks, keep what the config says of them."""
        if module.scheme.kind != "other" or passed_on(module.scheme):
            return module.scheme
        if not (declared := self.declared(module.name, module.place)).quantized:
            raise SurgeonError(f"{module.name} is packed in a way that neither its shape nor the config explains.")
        return declared


def _ignore(modules: Sequence[Module]) -> list[str]:
    """Older engines insist that every linear layer is a target or is ignored."""
    towers: dict[str, bool] = {}
    for module in modules:
        if module.role == roles.VISION:
            tower = module.place.path.partition(".")[0]
            towers[tower] = towers.get(tower, True) and not module.scheme.quantized
    whole = [rf"(.*\.)?{tower}\..*" for tower, plain in towers.items() if plain]
    if any(module.place.is_ple_table for module in modules):
        whole.append(r".*\.ple_embedding(\..*)?$")
    head = [module for module in modules if module.name.startswith("mtp.")]
    plain_mtp = bool(head) and not any(module.scheme.quantized for module in head)
    whole += [r"mtp\..*"] * plain_mtp
    plain = [
        module
        for module in modules
        if not module.scheme.quantized
        and len(module.shape) > 1
        and module.role != roles.EMBEDDING
        and not module.place.is_ple_table
        and not (module.role == roles.VISION and towers[module.place.path.partition(".")[0]])
        and not (plain_mtp and module.name.startswith("mtp."))
    ]
    if not any(module.role == roles.HEAD and not module.place.mtp for module in modules):
        whole.append(r"(.*\.)?lm_head$")
    return [f"re:{pattern}" for pattern in (*whole, *covering(plain, modules, parents=True))]


def _read_group(group: Config, config: Config) -> Scheme:
    weights: Config = value(group, "weights", dict, {})
    if not weights:
        return FLOAT
    bits, size = value(weights, "num_bits", int, 8), max(0, value(weights, "group_size", int, 0))
    if bits < 1:
        raise BadConfig(f"'num_bits' is {bits}")
    strategy = value(weights, "strategy", str, "group" if size else "tensor")
    block = {"tensor": WHOLE, "channel": CHANNEL, "block": block_of(weights, "block_structure")}.get(
        strategy, (1, size)
    )
    inputs: Config = value(group, "input_activations", dict, {})
    is_float, stored = weights.get("type") == "float", group.get("format") or config.get("format")
    known = ((bits == 8 and not size) or (bits, size) == (4, 16)) and inputs.get("type", "float") == "float"
    # compressed-tensors picks its decoder by the group's format alone.
    foreign = (_FORMATS["int"], _FORMATS["nvfp4" if bits == 8 else "fp8"])
    if is_float and known and group.get("format") not in foreign:
        activations = "" if not inputs else "dynamic" if inputs.get("dynamic") is True else "static"
        return Scheme("fp8" if bits == 8 else "nvfp4", bits, COMPRESSED, block, activations=activations)
    if not is_float and stored in ("pack-quantized", "mixed-precision") and block[0] == 1:
        activations = json.dumps(inputs, sort_keys=True) if inputs else ""
        return Scheme("int", bits, COMPRESSED, block, bool(weights.get("symmetric", True)), activations)
    body = {key: group.get(key) for key in ("weights", "input_activations", "output_activations")} | {"format": stored}
    return Scheme("other", bits, COMPRESSED, block, activations=json.dumps(body, sort_keys=True))


def passed_on(scheme: Scheme) -> Config:
    """The group that a scheme carries because it is not understood; empty for any other scheme."""
    is_group = scheme.kind == "other" and scheme.activations.startswith('{"format"')
    return dict(json.loads(scheme.activations)) if is_group else {}


def despite_format(declared: Scheme, dtypes: dict[str, str]) -> Scheme:
    """What the group would declare if it named the format that a module's tensors plainly have."""
    kind = {"I32": "int", "U8": "nvfp4"}.get(dtypes.get("weight_packed", ""))
    kind = "fp8" if dtypes.get("weight") == "F8_E4M3" else kind
    return _in_format_of(declared, kind) if kind and "weight_scale" in dtypes else declared


@lru_cache(maxsize=256)
def _in_format_of(declared: Scheme, kind: str) -> Scheme:
    scheme = _read_group(passed_on(declared) | {"format": _FORMATS[kind]}, {})
    return scheme if scheme.kind == kind else declared


def _write_group(scheme: Scheme) -> Config:
    if scheme.kind == "other":
        return passed_on(scheme)
    rows, columns = scheme.block
    grain: Config
    if scheme.kind == "nvfp4":
        grain = {"strategy": "tensor_group", "group_size": columns, "scale_dtype": "torch.float8_e4m3fn"}
    elif rows > 1:
        grain = {"strategy": "block", "block_structure": [rows, columns]}
    else:
        grain = (
            {"strategy": "group", "group_size": columns} if columns else {"strategy": "channel" if rows else "tensor"}
        )
    number = {
        "num_bits": scheme.bits,
        "type": "int" if scheme.kind == "int" else "float",
        "symmetric": scheme.symmetric,
    }
    inputs: Config | None
    if scheme.kind == "int" or not scheme.activations:
        inputs = json.loads(scheme.activations or "null")
    elif scheme.kind == "nvfp4":
        inputs = number | grain | {"dynamic": "local"}
    elif scheme.activations == "static":
        inputs = number | {"strategy": "tensor", "dynamic": False}
    else:
        inputs = number | ({"strategy": "group", "group_size": columns} if rows > 1 else {"strategy": "token"})
        inputs["dynamic"] = True
    return {"weights": number | grain | {"dynamic": False}, "input_activations": inputs}
