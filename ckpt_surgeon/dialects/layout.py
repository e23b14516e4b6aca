"""Bringing all quantized modules into a dialect that can declare them together, and declaring them.

Passes call `unify` at once, so that saving between passes changes no tensor. `declare` runs once, before saving.
"""

from collections.abc import Sequence

from ckpt_surgeon.codecs import fp8, gptq, weights
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import Config, is_native, quantization_of, with_quantization, with_setting
from ckpt_surgeon.core.dtypes import FLOATS, TORCH_NAMES
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import casted
from ckpt_surgeon.core.scheme import BLOCK, COMPRESSED, FP8_BLOCK
from ckpt_surgeon.dialects import compressed
from ckpt_surgeon.dialects import fp8 as fp8_dialect
from ckpt_surgeon.dialects.assembly import best_dialect
from ckpt_surgeon.dialects.choice import UnknownDialect, agrees, effective_quantization, read_dialect
from ckpt_surgeon.dialects.dialect import Dialect
from ckpt_surgeon.errors import SurgeonError


def dialect_of(checkpoint: Checkpoint) -> Dialect:
    return read_dialect(effective_quantization(checkpoint.config, checkpoint.quantization_copies))


def changed_modules(checkpoint: Checkpoint) -> list[Module]:
    """Those that the config, as it was opened, knows nothing of."""
    before = {} if checkpoint.dialect_dropped else checkpoint.original.modules
    return [m for name, m in checkpoint.modules.items() if name not in before or before[name].scheme != m.scheme]


def unify(checkpoint: Checkpoint, suspects: Sequence[Module] | None = None) -> Checkpoint:
    """Keep the dialect if it can declare the suspects (by default, what has changed); else go to compressed-tensors."""
    quantized = [m for m in (changed_modules(checkpoint) if suspects is None else suspects) if m.needs_declaring]
    if not quantized:
        return checkpoint
    if checkpoint.patched_layout:
        for module in quantized:
            whole_blocks = module.scheme.block == BLOCK and not any(side % 128 for side in module.shape)
            if not whole_blocks and module.scheme.packing not in gptq.PACKINGS:
                raise SurgeonError(
                    f"{module.name} is {module.label} {list(module.shape)}, but the patched vLLM reads "
                    "only AutoRound's INT4, and FP8 in whole blocks of 128."
                )
        return _with_qwen_names(checkpoint, quantized)
    modules, dialect = list(checkpoint.modules.values()), dialect_of(checkpoint)
    if dialect.name == "none" and (config := _first_config(checkpoint, quantized)):
        checkpoint = checkpoint.changed(config=with_quantization(checkpoint.config, config))
        dialect = dialect_of(checkpoint)
    has_place = dialect.name != "fp8" or all(module.role != roles.HEAD for module in quantized)
    if not has_place or not all(dialect.can_declare(s, modules) for s in {module.scheme for module in quantized}):
        return to_compressed(checkpoint)
    return _with_qwen_names(checkpoint, quantized) if dialect.name == "fp8" else checkpoint


def _first_config(checkpoint: Checkpoint, quantized: list[Module]) -> Config | None:
    copy = best_dialect({}, checkpoint.quantization_copies)
    if all(module.scheme.packing == copy.default.packing != "" for module in quantized):
        return copy.config
    # transformers decodes block-FP8 experts only under Qwen's config.
    all_blocks = all(module.scheme._replace(packing=COMPRESSED) == FP8_BLOCK for module in quantized)
    if (
        all_blocks
        and not checkpoint.base.native
        and any(m.role == roles.EXPERTS and not m.place.mtp for m in quantized)
    ):
        return fp8_dialect.NEW_CONFIG
    return None


def _with_qwen_names(checkpoint: Checkpoint, modules: list[Module]) -> Checkpoint:
    foreign = [m for m in modules if m.scheme.kind == "fp8" and m.scheme.packing != "fp8" and not m.flaw]
    renamed = {module.name: fp8.renamed(module, "fp8") for module in foreign}
    return checkpoint.changed(modules={**checkpoint.modules, **renamed}) if renamed else checkpoint


def to_compressed(checkpoint: Checkpoint) -> Checkpoint:
    """What cannot be converted stays, in case a later pass replaces it; `declare` refuses it otherwise."""
    dialect, config, dtype = dialect_of(checkpoint), checkpoint.config, checkpoint.dtype
    if dialect.name == "modelopt" or isinstance(dialect, UnknownDialect):
        raise SurgeonError(f"{checkpoint.label}: {dialect.name} checkpoints cannot be converted to compressed-tensors.")
    if any((quantization_of(config) or {}).get(key) for key in ("rotation_config", "hadamard_config")):
        raise SurgeonError(f"{checkpoint.label} rotates its activations, which a conversion would lose.")
    converted, confirmed = {}, set()
    for name, module in checkpoint.modules.items():
        converted[name] = as_compressed(module, dtype)
        # One module of each scheme now, so that a wrong input is refused before the long run.
        if module.scheme.kind == "int" and module.scheme not in confirmed and weights.decodable(module):
            confirmed.add(module.scheme)
            gptq.confirm(module)
    if dialect.name != COMPRESSED:
        config = with_quantization(config, compressed.NEW_CONFIG)
        if any(m.place.is_ple_table and m.weight.dtype == "F8_E4M3" for m in checkpoint.modules.values()):
            # The table is excluded from here on, and this key is vLLM's other way to know that it is FP8.
            config = with_setting(config, "ple_embedding_dtype", "float8_e4m3fn")
    return checkpoint.changed(modules=converted, config=config)


def as_compressed(module: Module, dtype: str) -> Module:
    scheme = module.scheme
    if scheme.kind not in ("int", "fp8") or not weights.decodable(module):
        return module
    if module.place.role in roles.ALWAYS_16_BIT:
        converted = weights.as_floats(module, dtype)
    elif scheme.packing == COMPRESSED:
        return module
    else:
        converted = gptq.repack(module, dtype) if scheme.kind == "int" else fp8.renamed(module, COMPRESSED)
    if "bias" in module.parts and module.parts["bias"].dtype in FLOATS:
        # Like the scales, GPTQ tools store it as F16 in any model.
        return converted._replace(parts={**converted.parts, "bias": casted(module.parts["bias"], dtype)})
    return converted


def declare(checkpoint: Checkpoint, suspects: Sequence[Module] | None = None) -> Checkpoint:
    """Make the config tell the truth about the suspects. Where it does already, it stays as it is."""
    checkpoint = unify(checkpoint, suspects)
    modules, dialect = list(checkpoint.modules.values()), dialect_of(checkpoint)
    changed = changed_modules(checkpoint) + [checkpoint.modules[module.name] for module in suspects or ()]
    if dialect.name != dialect_of(checkpoint.original).name:
        changed = modules
    if not checkpoint.is_quantized:
        return checkpoint.without_dialect() if dialect.name != "none" and suspects else checkpoint
    if dialect.name == COMPRESSED and (changed or len(modules) != len(checkpoint.original.modules)):
        wrong = changed
        if stuck := [m for m in modules if m.needs_declaring and m.scheme.packing != COMPRESSED]:
            weights.require_whole(stuck[0])
            raise SurgeonError(f"{stuck[0].name} is {stuck[0].label}, which cannot be converted to compressed-tensors.")
    else:
        wrong = [module for module in changed if not agrees(module, dialect.declared(module.name, module.place))]
        if not wrong:
            return checkpoint
    if isinstance(dialect, UnknownDialect):
        raise SurgeonError(f"{checkpoint.label}: a {dialect.name} config cannot be amended for {wrong[0].name}.")
    config = with_quantization(checkpoint.config, dialect.declaring(wrong, modules))
    return checkpoint.changed(config=with_dtype(config, checkpoint.dtype) if dialect.name == COMPRESSED else config)


def with_dtype(config: Config, dtype: str) -> Config:
    """Without a true `dtype` at the top level, transformers loads in FP32 and crashes on CUDA."""
    if is_native(config):
        return config
    stated = {"dtype": TORCH_NAMES[dtype], "torch_dtype": TORCH_NAMES[dtype]}

    def corrected(level: Config) -> Config:
        nested = {
            key: corrected(level[key]) for key in ("text_config", "vision_config") if isinstance(level.get(key), dict)
        }
        return level | {key: name for key, name in stated.items() if level.get(key)} | nested

    return corrected(config) | {"dtype": TORCH_NAMES[dtype]}
