"""Bringing all quantized modules into a dialect that can declare them together, and declaring them.

Passes call `unify` at once, so that saving between passes changes no tensor. `declare` runs once, before saving.
"""

from collections.abc import Sequence

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.fp8 import BLOCK_SCHEME
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import Config, with_dtype, with_quantization
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.scheme import COMPRESSED
from ckpt_surgeon.dialects import compressed, integer
from ckpt_surgeon.dialects import floats as fp8_dialect
from ckpt_surgeon.dialects.assembly import best_dialect, effective_quantization, read_dialect
from ckpt_surgeon.dialects.compressed import Compressed
from ckpt_surgeon.dialects.dialect import Dialect, agrees, is_safer_listed
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families import allow_list


def dialect_of(checkpoint: Checkpoint) -> Dialect:
    return read_dialect(effective_quantization(checkpoint.config, checkpoint.quantization_copies))


def changed_modules(checkpoint: Checkpoint) -> list[Module]:
    """The modules that are new since the checkpoint was opened, or are in another scheme."""
    before = {} if checkpoint.dialect_dropped else checkpoint.original.modules
    return [m for name, m in checkpoint.modules.items() if name not in before or before[name].scheme != m.scheme]


def unify(checkpoint: Checkpoint, doubted: Sequence[Module] | None = None) -> Checkpoint:
    """Keep the dialect if it can declare the changed modules, or those in `doubted`. Else go to compressed-tensors."""
    quantized = [m for m in (changed_modules(checkpoint) if doubted is None else doubted) if m.needs_declaring]
    if not quantized:
        return checkpoint
    if checkpoint.patched_layout:
        return checkpoint.changed(modules={**checkpoint.modules, **integer.adopt(quantized, checkpoint.dtype)})
    modules, dialect = list(checkpoint.modules.values()), dialect_of(checkpoint)
    if not dialect.is_present and (config := _first_config(checkpoint, quantized)):
        checkpoint = checkpoint.changed(config=with_quantization(checkpoint.config, config))
        dialect = dialect_of(checkpoint)
    head_is_allowed = dialect.takes_quantized_head or all(module.role != roles.LM_HEAD for module in quantized)
    if not head_is_allowed or not all(dialect.can_declare(s, modules) for s in {module.scheme for module in quantized}):
        return to_compressed(checkpoint)
    foreign = [module for module in quantized if module.scheme.packing != dialect.default.packing]
    if not foreign or isinstance(dialect, Compressed):
        return checkpoint
    adopted = {module.name: dialect.adopt(module, checkpoint.dtype) for module in foreign}
    return checkpoint.changed(modules={**checkpoint.modules, **adopted})


def _first_config(checkpoint: Checkpoint, quantized: list[Module]) -> Config | None:
    """The config for a checkpoint that has none yet, unless compressed-tensors is the one to take."""
    copy = best_dialect({}, checkpoint.quantization_copies)
    if copy.default.packing and all(module.scheme.packing == copy.default.packing for module in quantized):
        return copy.config
    # transformers decodes block-FP8 experts only under Qwen's config, which the allow list does not cover.
    all_in_blocks = all(module.scheme._replace(packing=COMPRESSED) == BLOCK_SCHEME for module in quantized)
    has_experts = any(module.role == roles.EXPERTS and not module.place.mtp for module in quantized)
    if all_in_blocks and has_experts and checkpoint.family and not checkpoint.base.native:
        return fp8_dialect.NEW_CONFIG
    return None


def to_compressed(checkpoint: Checkpoint) -> Checkpoint:
    """Repack all quantized modules for compressed-tensors, and start a config in that dialect.

    A module that cannot be converted stays, in case a later pass replaces it. Otherwise `declare` refuses it.
    """
    dialect, config, dtype = dialect_of(checkpoint), checkpoint.config, checkpoint.dtype
    if not dialect.is_convertible:
        raise SurgeonError(f"{checkpoint.label}: {dialect.name} checkpoints cannot be converted to compressed-tensors.")
    if dialect.rotates_activations and not isinstance(dialect, Compressed):
        raise SurgeonError(f"{checkpoint.label} rotates its activations, which a conversion would lose.")
    converted, confirmed = {}, set()
    for name, module in checkpoint.modules.items():
        converted[name] = compressed.as_compressed(module, dtype)
        # One module of each scheme now, so that a wrong input is refused before the long run.
        if module.scheme not in confirmed and weights.decodable(module):
            confirmed.add(module.scheme)
            module.scheme.codec.confirm(module)
    if not isinstance(dialect, Compressed):
        cache = {"kv_cache_scheme": compressed.FP8_CACHE} if dialect.has_fp8_cache(checkpoint) else {}
        config = with_quantization(config, compressed.NEW_CONFIG | cache)
        converted = compressed.with_own_cache_scales(converted)
    result = checkpoint.changed(modules=converted, config=config)
    unused = [m for m in checkpoint.modules.values() if "input_scale" in m.parts and not m.scheme.activations]
    if names := [module.name for module in unused if len(converted[module.name].parts) < len(module.parts)]:
        return result.with_note(
            f"{some(names, 2)}: input_scale is left out. The config quantizes only their weights, so engines ignore "
            "that scale, and compressed-tensors has no place for it."
        )
    return result


def declare(checkpoint: Checkpoint, doubted: Sequence[Module] | None = None) -> Checkpoint:
    """Make the config describe the changed and the `doubted` modules. Where it does already, it stays as it is."""
    checkpoint = unify(checkpoint, doubted)
    modules, dialect = list(checkpoint.modules.values()), dialect_of(checkpoint)
    changed = changed_modules(checkpoint) + [checkpoint.modules[module.name] for module in doubted or ()]
    if dialect.name != dialect_of(checkpoint.original).name:
        changed = modules
    if not checkpoint.is_quantized:
        return checkpoint.without_dialect() if dialect.is_present and doubted else checkpoint
    if isinstance(dialect, Compressed) and (changed or len(modules) != len(checkpoint.original.modules)):
        wrong = changed
        if unconverted := [m for m in modules if m.needs_declaring and m.scheme.packing != COMPRESSED]:
            first = unconverted[0]
            first.require_whole()
            extra = sorted(first.parts.keys() - first.scheme.codec.parts - {"bias"})
            label = f"{first.label} with a {extra[0]}" if extra and first.scheme.codec.understood else first.label
            raise SurgeonError(f"{first.name} is {label}, which cannot be converted to compressed-tensors.")
    else:
        wrong = [module for module in changed if _needs_amending(module, dialect)]
        if not wrong:
            return checkpoint
    if not dialect.is_amendable:
        return declare(to_compressed(checkpoint))
    if not dialect.is_understood:
        raise SurgeonError(f"{checkpoint.label}: a {dialect.name} config cannot be amended for {wrong[0].name}.")
    if isinstance(dialect, Compressed):
        modules += allow_list.under_vllm_names(list(modules), checkpoint.config)
    config = with_quantization(checkpoint.config, dialect.declaring(wrong, modules))
    if isinstance(dialect, Compressed):
        config = with_dtype(config, checkpoint.dtype)
    return checkpoint.changed(config=config)


def _needs_amending(module: Module, dialect: Dialect) -> bool:
    declared = dialect.declared(module.name, module.place)
    return not agrees(module, declared) or (declared.quantized and is_safer_listed(module))
