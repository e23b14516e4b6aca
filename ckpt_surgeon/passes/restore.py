"""Bringing back from the original what a checkpoint lost. Nothing that is there and works is replaced."""

from collections.abc import Iterable, Iterator

from ckpt_surgeon.analysis import lineage
from ckpt_surgeon.checks.against import Comparison
from ckpt_surgeon.checks.prefixes import multimodal_names
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.codec import Encoding
from ckpt_surgeon.codecs.table import ENCODINGS, split_name
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import count, quantization_of, with_quantization
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.dialects.layout import declare, dialect_of
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.family import MULTIMODAL_PREFIXES
from ckpt_surgeon.folder import files, templates
from ckpt_surgeon.folder.comparing import with_key
from ckpt_surgeon.folder.tokenizer import vocabulary_files, with_stop_ids
from ckpt_surgeon.passes.mtp import graft_mtp
from ckpt_surgeon.passes.rename import renamed
from ckpt_surgeon.passes.text_only import SHARED_KEYS, with_renamed_targets


def restore_lost(checkpoint: Checkpoint, original: Checkpoint) -> Checkpoint:
    """The vision tower, the small files and their keys, and the MTP head. Each step sees the result of the last."""
    for step in (_restore_tower, _restore_files, _restore_settings, _restore_stop_tokens, _restore_head):
        checkpoint = step(Comparison(checkpoint, original))
    return checkpoint


def with_config_of(checkpoint: Checkpoint, original: Checkpoint) -> Checkpoint:
    """For a checkpoint without a config. Its own stand-alone quantization config counts before the original's."""
    own_quantization = next(iter(checkpoint.quantization_copies.values()), None)
    quantization = own_quantization or (quantization_of(original.config) if checkpoint.is_quantized else None)
    config = with_quantization(original.config, quantization)
    return checkpoint.with_source(original).edit("restore_config", config=config, parameters=_parameters(original))


def with_files_of(checkpoint: Checkpoint, original: Checkpoint, names: list[str]) -> Checkpoint:
    copies = {name: files.read(original, name) for name in names}
    restored = files.changed(checkpoint.with_source(original), copies)
    restored = restored.edit("restore_files", parameters=_parameters(original, files=names))
    return restored.with_remarks(*_file_remarks(checkpoint, original, names))


def _file_remarks(checkpoint: Checkpoint, original: Checkpoint, names: list[str]) -> Iterator[Remark]:
    if replaced := [name for name in names if name in files.names(checkpoint)]:
        yield Remark.warning(f"{some(replaced)}: unreadable, and now the original's. Any change of yours is lost.")
    own_size, original_size = (count(model.settings, "vocab_size") for model in (checkpoint, original))
    if own_size and original_size and own_size != original_size and not vocabulary_files(original).isdisjoint(names):
        yield Remark.warning(
            f"The tokenizer is now the original's, but vocab_size is {own_size} here and {original_size} there. "
            "If you added tokens, save your own tokenizer into the output."
        )


def _parameters(original: Checkpoint, **details: object) -> dict[str, object]:
    return {"source": original.base.source.name, **details}


def _compare_with_origin(checkpoint: Checkpoint, original: Checkpoint) -> lineage.SampleComparison:
    """Refuses an original whose weights are another model's."""
    compared = lineage.compare(checkpoint, original)
    if compared.unrelated:
        raise SurgeonError(
            f"The weights of {original.label} are unrelated to those of {checkpoint.label}. "
            "Name the model that it was trained or quantized from."
        )
    return compared


def _restore_tower(comparison: Comparison) -> Checkpoint:
    checkpoint, original, tower = comparison.checkpoint, comparison.original, comparison.lost_tower
    if not tower:
        return checkpoint
    for module in tower:
        module.require_whole()
    _compare_with_origin(checkpoint, original)
    checkpoint = checkpoint.with_source(original)
    if "text_config" in original.config and "text_config" not in checkpoint.config:
        remark = Remark.note("To hold the vision tower, the tensors and the config get a multimodal model's names.")
        checkpoint = _as_multimodal(checkpoint, original).with_remarks(remark)
    if token := comparison.unplaced_image_token:
        text = f"Your chat template stays, and has no {token:.100}. For images, copy that part of the original's."
        checkpoint = checkpoint.with_remarks(Remark.warning(text))
    tower = [weights.as_floats(module, checkpoint.dtype) for module in tower]
    return declare(checkpoint.edit("restore_vision", put=tower, parameters=_parameters(original)), tower)


def _as_multimodal(checkpoint: Checkpoint, original: Checkpoint) -> Checkpoint:
    """The reverse of `text_only`: the checkpoint's own settings become the original config's text_config."""
    if not original.family:
        raise SurgeonError(
            f"The names of a multimodal model like {original.label} are not known, so its tower cannot be added."
        )
    own = with_renamed_targets(checkpoint.config, "model.layers", f"{MULTIMODAL_PREFIXES[0]}layers")
    text_config = {key: value for key, value in own.items() if key not in ("architectures", "quantization_config")}
    text_config["model_type"] = original.settings.get("model_type")
    config = with_quantization(original.config, None) | {
        key: own[key] for key in SHARED_KEYS if own.get(key) is not None
    }
    checkpoint = checkpoint.changed(
        config=config | {"text_config": text_config, "tie_word_embeddings": checkpoint.is_tied}
    )
    return renamed(checkpoint, multimodal_names(checkpoint), "mend_prefixes", {})


def _restore_files(comparison: Comparison) -> Checkpoint:
    checkpoint, original = comparison.checkpoint, comparison.original
    own_templates, own_stops = templates.in_use(checkpoint), comparison.own_tokenizer.generation_stops
    names = [*comparison.lost_tokenizer_files, *comparison.lost_processor_files]
    if comparison.has_lost_generation_config:
        names.append(files.GENERATION)
    if names:
        checkpoint = with_files_of(checkpoint, original, names)
    if files.GENERATION in names and not set(own_stops) <= set(comparison.original_tokenizer.generation_stops):
        checkpoint = with_stop_ids(checkpoint, own_stops)
    # A file that came back may hold the original's template, and must not hide the user's.
    for template in templates.templates_of(checkpoint):
        if template.file in names and template.name in own_templates:
            checkpoint = templates.with_template(checkpoint, template._replace(text=own_templates[template.name].text))
    lost = Comparison(checkpoint, original).lost_templates
    for template in lost:
        checkpoint = templates.with_template(checkpoint, templates.as_own_file(template))
    if not lost:
        return checkpoint
    parameters = _parameters(original, templates=[template.name for template in lost])
    return checkpoint.with_source(original).edit("restore_templates", parameters=parameters)


def _restore_settings(comparison: Comparison) -> Checkpoint:
    checkpoint, lost = comparison.checkpoint, comparison.lost_settings
    if not lost:
        return checkpoint
    config = checkpoint.config
    for key in lost:
        if key.file == checkpoint.base.config_name:
            config = with_key(config, key.path, key.original)
        else:
            content = with_key(files.settings(checkpoint, key.file), key.path, key.original)
            checkpoint = files.with_settings(checkpoint, key.file, content)
    parameters = _parameters(comparison.original, keys=[f"{key.file}: {key.key}" for key in lost])
    return checkpoint.with_source(comparison.original).edit("restore_settings", config=config, parameters=parameters)


def _restore_stop_tokens(comparison: Comparison) -> Checkpoint:
    checkpoint, original, lost = comparison.checkpoint, comparison.original, comparison.lost_stop_ids
    if not lost:
        return checkpoint
    restored = with_stop_ids(checkpoint.with_source(original), lost)
    return restored.edit("restore_stop_tokens", parameters=_parameters(original, ids=lost))


def _restore_head(comparison: Comparison) -> Checkpoint:
    checkpoint = comparison.checkpoint
    can_graft = checkpoint.family is not None and checkpoint.family.has_mtp
    if not comparison.lost_head or not can_graft:
        return checkpoint
    _compare_with_origin(checkpoint, comparison.original)
    return graft_mtp(checkpoint, comparison.original)


def restore_modules(
    checkpoint: Checkpoint, original: Checkpoint, subjects: Iterable[str]
) -> tuple[Checkpoint, set[str]]:
    """Replace damaged modules and add absent ones. `subjects` names tensors, modules or whole layers.

    Also returns the subjects that the original had.
    """
    subjects = list(subjects)
    if not subjects:
        return checkpoint, set()
    available = _under_own_names(original, checkpoint)
    taken: dict[str, Module] = {}
    found = set()
    for subject in subjects:
        damaged = checkpoint.modules.get(subject) or checkpoint.modules.get(split_name(subject)[0])
        if damaged:
            twin = available.get(damaged.name)
            twins = [_in_scheme_of(damaged, twin, checkpoint)] if twin else []
        else:
            twins = [module for name, module in available.items() if f"{name}.".startswith(f"{subject}.")]
        taken |= {module.name: module for module in twins}
        if twins:
            found.add(subject)
    if not taken:
        return checkpoint, found
    sound = checkpoint.changed(modules={name: m for name, m in checkpoint.modules.items() if name not in taken})
    if smoothed := _compare_with_origin(sound, original).smoothed:
        raise SurgeonError(
            f"{checkpoint.label} scales its inputs otherwise than {original.label} ({smoothed[0].name}), "
            "as AWQ and SmoothQuant do, so the original's modules do not fit its norms."
        )
    remark = Remark.warning(f"{some(list(taken))}: now the original's. Whatever training changed there is lost.")
    edited = checkpoint.with_source(original).edit(
        "restore_modules", put=taken.values(), parameters=_parameters(original)
    )
    return edited.with_remarks(remark), found


def _under_own_names(original: Checkpoint, checkpoint: Checkpoint) -> dict[str, Module]:
    """The original's sound modules, with the checkpoint's prefix and its form of experts."""
    modules = [module for module in original.modules.values() if not module.flaw]
    stacked_in = {module.place.mtp for module in checkpoint.modules.values() if module.is_stack}
    hidden_size = original.hidden_size
    to_split = [m for m in modules if m.place.mtp not in stacked_in and stacks.splittable(m, hidden_size)]
    to_stack = [m for m in modules if m.place.mtp in stacked_in and m.place.expert is not None and weights.decodable(m)]
    converted = {module.name for module in (*to_split, *to_stack)}
    modules = [module for module in modules if module.name not in converted] + stacks.split(to_split, hidden_size)
    for experts in fused_groups(to_stack):
        modules += stacks.stacked([weights.as_floats(expert, checkpoint.dtype) for expert in experts])
    old, new = original.trunk_prefix, checkpoint.trunk_prefix
    own_named = (
        m.under(new) if m.place.prefix == old and m.role not in (roles.VISION, roles.HEAD) else m for m in modules
    )
    return {module.name: module for module in own_named}


def _in_scheme_of(damaged: Module, twin: Module, checkpoint: Checkpoint) -> Module:
    """The twin in the damaged module's scheme if that can be written here, and otherwise in 16 bits."""
    is_table = damaged.role in (roles.EMBEDDING, roles.HEAD)
    if is_table and twin.shape[0] != count(checkpoint.settings, "vocab_size"):
        raise SurgeonError(f"{damaged.name} is damaged, and the original's is for another vocabulary size.")
    scheme, dtype = damaged.scheme, checkpoint.dtype
    if twin.scheme == scheme:
        return twin
    plain = weights.as_floats(twin, dtype)
    encoding = Encoding(scheme.codec, scheme.bits, scheme.block)
    if encoding not in ENCODINGS.values() or scheme.codec.shared_scale_part(damaged) or len(plain.shape) != 2:
        return plain
    encoded = dialect_of(checkpoint).adopt(weights.encode([plain], encoding, dtype)[0], dtype)
    return encoded if encoded.scheme == scheme else plain
