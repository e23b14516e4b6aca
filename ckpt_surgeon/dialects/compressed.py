"""compressed-tensors' config: the only dialect that can declare INT4 and FP8 side by side."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.plain import FLOAT, OPAQUE
from ckpt_surgeon.codecs.table import CODECS
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import Codec, GroupSettings
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.dtypes import FLOATS
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module, kinds_of
from ckpt_surgeon.core.names import grouped
from ckpt_surgeon.core.operations import casted, reshaped
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.core.scheme import CHANNEL, COMPRESSED, WHOLE, Scheme
from ckpt_surgeon.dialects import engine_names
from ckpt_surgeon.dialects.dialect import Dialect, block_of, is_quantizable, plain_matrices, strings, tables, value
from ckpt_surgeon.dialects.patterns import BadConfig, Patterns, covering, spellings
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.drafters import has_draft_projection

NEW_CONFIG = {"quant_method": COMPRESSED, "format": "pack-quantized", "quantization_status": "compressed"}
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
_CODECS = {codec.compressed_format: codec for codec in CODECS if codec.compressed_format}


class _Names:
    """A list of exact names and `re:` patterns."""

    def __init__(self, entries: list[str]) -> None:
        self.exact = {entry for entry in entries if not entry.startswith("re:")}
        self.rules = Patterns(entry[3:] for entry in entries if entry.startswith("re:"))

    def match(self, names: tuple[str, ...]) -> bool:
        return not self.exact.isdisjoint(names) or self.rules.first(names) is not None


class Compressed(Dialect):
    name = COMPRESSED
    mixes_group_sizes = True
    needs_stacked_plain_experts = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.groups = list(tables(config, "config_groups").values())
        self._targets = [(_Names(strings(group, "targets")), _read_group(group, config)) for group in self.groups]
        self._groups_by_scheme = {scheme: group for (_, scheme), group in zip(self._targets, self.groups, strict=True)}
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
        return self.scheme_of_class("Embedding" if place.role == roles.EMBEDDING else "Linear") or FLOAT

    def scheme_of_class(self, name: str) -> Scheme | None:
        return next((scheme for targets, scheme in self._targets if name in targets.exact), None)

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme.packing == COMPRESSED

    def declaring(self, wrong: Sequence[Module], modules: Sequence[Module]) -> Config:
        """The config with its targets and exclusions derived afresh. Groups that still apply keep their other keys."""
        return self._derived(modules, for_sglang=engine_names.DRAFTER_HEAD in strings(self.config, "ignore"))

    def for_sglang(self, modules: Sequence[Module]) -> Config:
        return self._derived(modules, for_sglang=True)

    def _derived(self, modules: Sequence[Module], for_sglang: bool) -> Config:
        if has_draft_projection(modules):
            modules = [*modules, *(alias for module in modules for alias in engine_names.fused_aliases(module))]
        elif for_sglang:
            modules = [*modules, *filter(None, map(engine_names.as_fused, modules))]
        # No pattern tells the experts of a layer apart, so one stands for all that are like it.
        experts = kinds_of((module for module in modules if module.role == roles.EXPERTS), by_layer=True)
        modules = [*(kind[0] for kind in experts), *(module for module in modules if module.role != roles.EXPERTS)]
        # transformers takes the experts' scheme from the first pattern that mentions them.
        ordered = sorted(modules, key=lambda m: (m.role != roles.EXPERTS, m.place.mtp, m.role == roles.LM_HEAD))
        by_scheme = grouped((m for m in ordered if m.scheme.packing == COMPRESSED), self._scheme_to_declare)
        groups = {}
        for number, (scheme, chosen) in enumerate(by_scheme.items()):
            group = self._groups_by_scheme.get(scheme) or unread_group(scheme) or scheme.codec.declaration(scheme)
            stored = group.get("format") or scheme.codec.compressed_format or self.config.get("format")
            targets = [f"re:{pattern}" for pattern in covering(chosen, modules)]
            # The targets come first in the file, and replace the old ones.
            groups[f"group_{number}"] = {"targets": targets} | group | {"targets": targets, "format": stored}
        ignore = _ignore(modules)
        if for_sglang:
            engine_names.add_names(dict(zip(by_scheme, groups.values(), strict=True)), ignore, modules)
        formats = [group["format"] for group in groups.values()]
        # SGLang's INT4 MoE rejects "mixed-precision", and every group names its own format anyway.
        top = "pack-quantized" if "pack-quantized" in formats else next(iter(formats), self.config.get("format"))
        return self.config | {"format": top, "config_groups": groups, "ignore": ignore}

    def _scheme_to_declare(self, module: Module) -> Scheme:
        """The module's scheme. Packed tensors that are not read here, such as stacks, keep the declared one."""
        if module.scheme.codec.understood or unread_group(module.scheme):
            return module.scheme
        if not (declared := self.declared(module.name, module.place)).quantized:
            raise SurgeonError(f"{module.name} is packed in a way that neither its shape nor the config explains.")
        return declared

    def adopt(self, module: Module, dtype: str) -> Module:
        return as_compressed(module, dtype)

    def reading_hint(self, declared: Scheme, dtypes: dict[str, str]) -> Scheme:
        for codec in _CODECS.values():
            part, dtype = codec.compressed_codes
            if dtypes.get(part) == dtype and "weight_scale" in dtypes:
                return _in_format_of(declared, codec)
        return declared

    def describe(self, declared: Scheme) -> str:
        if group := unread_group(declared):
            return f"{declared.bits}-bit weights in the format {group['format']!r:.40}"
        return declared.label

    @property
    def rotates_activations(self) -> bool:
        """Whether a transform applies to activations. One that applies only to weights is part of them."""
        locations = re.findall(r'"location": "(\w+)"', json.dumps(self.config.get("transform_config")))
        return super().rotates_activations and not (locations and set(locations) <= {"weight_input", "weight_output"})

    @property
    def library_rounds_activations(self) -> bool:
        return any(group.get("input_activations") for group in self.groups)

    def findings(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        config, head, subject = checkpoint.config, checkpoint.lm_head, (checkpoint.base.config_name,)
        if head and head.scheme.quantized and not self._vllm_targets_lm_head(config):
            text = "quantized, but none of the config's 'targets' matches vLLM's name for it"
            yield Finding("warning", "head-target", text, (head.name,))
        dtype = checkpoint.dtype
        for module in checkpoint.modules.values():
            scales = module.parts.get("weight_scale")
            if scales and module.scheme.codec.is_integer and {scales.dtype, dtype} == {"F16", "BF16"}:
                yield Finding("warning", "scale-dtype", f"has {scales.dtype} scales in a {dtype} model", (module.name,))
            elif module.place.expert is None and self._is_unmentioned(module):
                text = "listed in the config neither under 'targets' nor under 'ignore'"
                yield Finding("warning", "scheme-undeclared", text, (module.name,))
        status = self.config.get("quantization_status")
        if status != "compressed" and any("weight_packed" in module.parts for module in checkpoint.modules.values()):
            text = f"quantization_status is {status!r:.30}, but the weights are packed"
            yield Finding("warning", "config-status", text, subject)
        if not (config.get("dtype") or config.get("torch_dtype") or checkpoint.base.native):
            yield Finding("warning", "config-dtype", "has no top-level dtype", subject)

    def _vllm_targets_lm_head(self, config: Config) -> bool:
        """Whether a target matches the LM head by vLLM's name for it. vLLM's head is no `Linear`."""
        name = "language_model.lm_head" if "text_config" in config else "lm_head"
        return any(targets.match((name,)) for targets, _ in self._targets)

    def _is_unmentioned(self, module: Module) -> bool:
        if module.scheme.quantized or not is_quantizable(module) or module.role == roles.LM_HEAD or module.is_stack:
            return False
        is_ignored = self._ignore.match(spellings(module.name, module.place))
        return not is_ignored and not self.declared(module.name, module.place).quantized


def as_compressed(module: Module, dtype: str) -> Module:
    """The module as compressed-tensors stores it. One that cannot be converted comes back as it is."""
    scheme = module.scheme
    if not (scheme.quantized and scheme.codec.understood and weights.decodable(module)):
        return module
    if not module.parts.keys() <= scheme.codec.parts | {"bias"}:
        return module  # A tensor such as pre_quant_scale changes what the weight means, and would be lost.
    if module.role in roles.ALWAYS_16_BIT:
        converted = weights.as_floats(module, dtype)
    else:
        converted = scheme.codec.repacked(module, COMPRESSED, dtype)
    if converted is not module and "bias" in module.parts and module.parts["bias"].dtype in FLOATS:
        # Like the scales, GPTQ tools store it as F16 in any model.
        return converted.with_parts(bias=casted(module.parts["bias"], dtype))
    return converted


def with_own_cache_scales(modules: Mapping[str, Module]) -> dict[str, Module]:
    """ModelOpt's `attention.k_proj.k_scale` becomes `attention.k_scale`.

    Latent attention has no k_proj, and vLLM finds its scales only under ModelOpt's name, which therefore stays.
    """
    result = {}
    for name, module in modules.items():
        if module.role == roles.BUFFER and name.endswith((".k_proj.k_scale", ".v_proj.v_scale")):
            projection, _, leaf = name.rpartition(".")
            new_name = f"{projection.rpartition('.')[0]}.{leaf}"
            if projection in modules and new_name not in modules and module.weight.size == 1:
                place = module.place._replace(path=module.place.path.replace(f".{leaf[0]}_proj.", "."))
                module = Module(new_name, {"": reshaped(module.weight, (1,))}, module.scheme, (1,), place)
        result[module.name] = module
    return result


def _ignore(modules: Sequence[Module]) -> list[str]:
    """The patterns for all 16-bit layers. Older engines insist that every linear layer is a target or is ignored."""
    towers: dict[str, bool] = {}
    for module in modules:
        if module.role == roles.VISION:
            tower = module.place.path.partition(".")[0]
            towers[tower] = towers.get(tower, tower != module.place.path) and not module.scheme.quantized
    whole = [rf"(.*\.)?{tower}\..*" for tower, plain in towers.items() if plain]
    if any(module.place.is_ple_table for module in modules):
        whole.append(r".*\.ple_embedding(\..*)?$")
    head = [module for module in modules if module.name.startswith("mtp.")]
    plain_mtp = bool(head) and not any(module.scheme.quantized for module in head)
    if plain_mtp:
        whole.append(r"mtp\..*")
    plain = [
        module
        for module in plain_matrices(modules)
        if module.role != roles.EMBEDDING
        and not module.place.is_ple_table
        and not (module.role == roles.VISION and towers[module.place.path.partition(".")[0]])
        and not (plain_mtp and module.name.startswith("mtp."))
    ]
    if not any(module.is_lm_head for module in modules):
        whole.append(r"(.*\.)?lm_head$")
    return [f"re:{pattern}" for pattern in (*whole, *covering(plain, modules, parents=True))]


def _read_group(group: Config, config: Config) -> Scheme:
    if not value(group, "weights", dict, {}):
        return FLOAT
    settings, own_format = _settings(group, config), group.get("format")
    for name, codec in _CODECS.items():
        # compressed-tensors picks its decoder by the group's format alone.
        names_another = isinstance(own_format, str) and own_format in _CODECS and own_format != name
        if not names_another and (scheme := codec.declared_by(settings)):
            return scheme
    body = {key: group.get(key) for key in ("weights", "input_activations", "output_activations")}
    text = json.dumps(body | {"format": settings.format}, sort_keys=True)
    return Scheme(OPAQUE, settings.bits, COMPRESSED, settings.block, activations=text)


def _settings(group: Config, config: Config) -> GroupSettings:
    number: Config = group["weights"]
    bits, size = value(number, "num_bits", int, 8), max(0, value(number, "group_size", int, 0))
    if bits < 1:
        raise BadConfig(f"'num_bits' is {bits}")
    blocks = {"tensor": WHOLE, "channel": CHANNEL, "block": block_of(number, "block_structure")}
    strategy = value(number, "strategy", str, "group" if size else "tensor")
    return GroupSettings(
        format=group.get("format") or config.get("format"),
        bits=bits,
        is_float=number.get("type") == "float",
        group_size=size,
        block=blocks.get(strategy, (1, size)),
        symmetric=bool(number.get("symmetric", True)),
        inputs=value(group, "input_activations", dict, {}),
    )


def unread_group(scheme: Scheme) -> Config:
    """The group that a scheme carries because it is not understood; empty for any other scheme."""
    is_group = not scheme.codec.understood and scheme.activations.startswith('{"format"')
    return dict(json.loads(scheme.activations)) if is_group else {}


@lru_cache(maxsize=256)
def _in_format_of(declared: Scheme, codec: Codec) -> Scheme:
    """What the group would declare if it named that codec's format."""
    scheme = _read_group(unread_group(declared) | {"format": codec.compressed_format}, {})
    return scheme if scheme.codec == codec else declared
