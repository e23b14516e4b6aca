"""From a quantization config and a flat dictionary of tensors to a dialect, and modules with roles and schemes."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from ckpt_surgeon.codecs.integer import WIDTHS
from ckpt_surgeon.codecs.ngram_table import with_table_formats
from ckpt_surgeon.codecs.plain import FLOAT, with_recognised_formats
from ckpt_surgeon.codecs.table import identify, split_name
from ckpt_surgeon.core.config import Config, count, is_native, quantization_of, text_settings
from ckpt_surgeon.core.module import BIAS_PARTS, Module
from ckpt_surgeon.core.names import grouped
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.core.scheme import COMPRESSED, Scheme
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.dialects import floats, integer, modelopt
from ckpt_surgeon.dialects.compressed import Compressed
from ckpt_surgeon.dialects.dialect import UNNAMED, Dialect, UnknownDialect
from ckpt_surgeon.dialects.floats import Fp8Dialect, Mxfp4Dialect
from ckpt_surgeon.dialects.integer import AwqDialect, GptqDialect
from ckpt_surgeon.dialects.patterns import BadConfig
from ckpt_surgeon.families import structure
from ckpt_surgeon.families.family import MissingDimension
from ckpt_surgeon.families.layers import expect
from ckpt_surgeon.families.naming import locate_in
from ckpt_surgeon.families.table import family_of

COPIES = ("quantization_config.json", "quantize_config.json", "quant_config.json", modelopt.FILE)


def effective_quantization(config: Config, copies: dict[str, Config]) -> object:
    """What engines go by: the embedded config, or else ModelOpt's file."""
    embedded, file = quantization_of(config), copies.get(modelopt.FILE)
    return file if file and (not embedded or modelopt.lacks_its_layers(embedded)) else embedded or None


def from_copy(name: str, copy: Config) -> Config:
    """A stand-alone config with its method. Older tools left that out, since the file's name says it."""
    method = {"quantize_config.json": "gptq", "quant_config.json": "awq"}.get(name)
    return copy if "quant_method" in copy or not method else {"quant_method": method} | copy


def read_dialect(quantization: object) -> Dialect:
    if not quantization:
        return Dialect({})
    if not isinstance(quantization, dict):
        raise BadConfig("it is no JSON object")
    method = str(quantization.get("quant_method", ""))
    if method == "mxfp4":
        return Mxfp4Dialect(quantization)
    if method == "fp8" and "moe_quant_algo" in quantization:
        # NVIDIA's DeepSeek-V4 has ModelOpt's keys too, but vLLM reads it as FP8 with other experts.
        return Fp8Dialect(quantization)
    has_modelopt_keys = "quant_algo" in quantization or "quantization" in quantization
    if method.lower().startswith("modelopt") or has_modelopt_keys:
        return modelopt.ModelOpt(quantization)
    if method in ("auto-round", "intel/auto-round") and integer.is_integer(quantization):
        return integer.AutoRound(quantization)
    if method == "awq" and str(quantization.get("version", "gemm")).lower() == "gemm":
        return AwqDialect(quantization)
    if method == "gptq" and quantization.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2"):
        return GptqDialect(quantization)
    if floats.is_per_tensor(quantization):
        return floats.MistralFp8(quantization)
    if method == "fp8":
        return Fp8Dialect(quantization)
    return Compressed(quantization) if method == COMPRESSED else UnknownDialect(quantization, method or UNNAMED)


def assemble(tensors: Mapping[str, Tensor], config: Config, copies: dict[str, Config]) -> dict[str, Module]:
    """Group tensors into modules. Damaged ones get a flaw, and a config that cannot be read raises BadConfig."""
    grouped: dict[str, dict[str, Tensor]] = {}
    for tensor_name, tensor in tensors.items():
        name, part = split_name(tensor_name)
        grouped.setdefault(name, {})[part] = tensor
    dialect = best_dialect(config, copies)
    by_name = locator(grouped, config, is_native(config))
    modules = {name: _module(name, parts, by_name(name), dialect) for name, parts in grouped.items()}
    # The structure shows only in the shapes of the weights, and a module's role helps to read its tensors.
    for name, place in _places_by_structure(modules, config).items():
        if place != modules[name].place:
            modules[name] = _module(name, grouped[name], place, dialect)
    if isinstance(dialect, Compressed):
        modules |= _with_true_bits(modules, config)
    modules |= with_recognised_formats(modules, config) | with_table_formats(modules)
    return modules | _with_true_groups(modules, dialect)


def _module(name: str, parts: Mapping[str, Tensor], place: Place, dialect: Dialect) -> Module:
    module = identify(name, parts, place, _hint(dialect, name, parts, place))
    return module if module.scheme.codec.understood else module._replace(recognised=dialect.recognised(module))


def _hint(dialect: Dialect, name: str, parts: Mapping[str, Tensor], place: Place) -> Scheme:
    """What the config says of a module, as far as that helps to read its tensors."""
    declared = dialect.declared(name, place)
    if not declared.quantized and len(parts.keys() - BIAS_PARTS) > 1:
        return dialect.hint_for_unlisted if "weight" not in parts or parts["weight"].dtype.startswith("F8") else FLOAT
    if not declared.codec.understood:
        return dialect.reading_hint(declared, {part: tensor.dtype for part, tensor in parts.items()})
    return declared


def _with_true_groups(modules: dict[str, Module], dialect: Dialect) -> dict[str, Module]:
    """Correct the group size of modules with one group a row, which do not show it, by that of wider ones."""
    integers = (module for module in modules.values() if module.scheme.codec.is_integer and not module.flaw)
    corrected: dict[str, Module] = {}
    for declared, group in grouped(integers, lambda m: _hint(dialect, m.name, m.parts, m.place)).items():
        if all(module.scheme.block == declared.block for module in group):
            continue
        sizes = {m.scheme.block[1] for m in group if m.scheme.grid(m.shape)[1] > 1}
        if len(sizes) == 1:
            size = sizes.pop()
            narrow = (m for m in group if m.shape[1] <= size)
            corrected |= {m.name: m._replace(scheme=m.scheme._replace(block=(1, size))) for m in narrow}
    return corrected


def best_dialect(config: Config, copies: dict[str, Config]) -> Dialect:
    """The dialect of the config. Where that says nothing, a stand-alone copy still tells how to read the tensors."""
    if quantization := effective_quantization(config, copies):
        return read_dialect(quantization)
    for name, copy in copies.items():
        with suppress(BadConfig):
            return read_dialect(from_copy(name, copy))
    return Dialect({})


def locator(names: Mapping[str, object], config: Config, native: bool) -> Callable[[str], Place]:
    """A function from a module's name to its place, in the checkpoint that has these modules and this config.

    Where `names` gives a name its module, the place takes that module's shape into account.
    """
    family, settings, first_mtp = family_of(config), text_settings(config), first_mtp_layer(names, config)
    modules = {name: module._replace(name=name) for name, module in names.items() if isinstance(module, Module)}
    places = _places_by_structure(modules, config)
    return lambda name: places.get(name) or locate_in(family, settings, name, first_mtp, native)


def _places_by_structure(modules: Mapping[str, Module], config: Config) -> dict[str, Place]:
    """The places that shapes decide: all of an unlisted family's, and a listed one's stacks."""
    family, settings, first_mtp = family_of(config), text_settings(config), first_mtp_layer(modules, config)
    if family is None and "model_type" in config:
        return {module.name: module.place for module in structure.with_inferred_places(modules, config, first_mtp)}
    places = {}
    for name, module in modules.items():
        if module.is_stack:
            place = locate_in(family, settings, name, first_mtp, is_native(config))
            places[name] = structure.with_family_layout(module._replace(place=place), config).place
    return places


def first_mtp_layer(names: Mapping[str, object], config: Config) -> int | None:
    """Where a trailing MTP head starts: by its tensors if they show it, since the layer count may be wrong."""
    family, settings = family_of(config), text_settings(config)
    joining = (name for name in names if name.endswith((".eh_proj", ".enorm", ".hnorm", ".main_norm")))
    joins = [locate_in(family, settings, name, None, native=False) for name in joining]
    if layers := [place.layer for place in joins if place.layer is not None and not place.mtp]:
        return min(layers)
    if family and family.trailing_mtp and count(settings, family.mtp_key or ""):
        return count(settings, "num_hidden_layers") or None
    return None


def _with_true_bits(modules: dict[str, Module], config: Config) -> dict[str, Module]:
    """Correct the bits of packed integers, where another number would give every module the model's width."""
    family = family_of(config)
    if not family:
        return {}
    try:
        expected = expect(family, config, 0)
    except MissingDimension:
        return {}
    packed = (m for m in modules.values() if m.scheme.codec.is_integer and m.scheme.packing == COMPRESSED)
    corrected: dict[str, Module] = {}
    for bits, group in grouped((m for m in packed if len(m.shape) == 2), lambda module: module.scheme.bits).items():
        widths = {(m.shape[1], shape[1]) for m in group if (shape := expected.shape(m.place))}
        for true_bits in set(WIDTHS) - {bits}:
            if widths and all(found * bits == wanted * true_bits for found, wanted in widths):
                for m in group:
                    corrected[m.name] = identify(m.name, m.parts, m.place, m.scheme._replace(bits=true_bits))
    return corrected
