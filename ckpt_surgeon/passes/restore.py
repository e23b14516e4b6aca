"""Bringing back from the original what a checkpoint lost. Nothing that is there and works is replaced."""

from collections.abc import Container, Iterable
from math import prod

import numpy as np

from ckpt_surgeon.analysis import lineage
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.against import Comparison
from ckpt_surgeon.checks.arrangement import expert_layers
from ckpt_surgeon.checks.check import check_model
from ckpt_surgeon.checks.losses import is_extra_head
from ckpt_surgeon.checks.magnitudes import ZeroRuns
from ckpt_surgeon.checks.norms import shift_from_original
from ckpt_surgeon.checks.structure import multimodal_names
from ckpt_surgeon.checks.twins import Twins, depth_of, with_experts_in_order
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.table import ENCODINGS, split_name
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.codec import LARGEST_WEIGHT, Encoding
from ckpt_surgeon.core.config import Config, count, expert_count, quantization_of, untied, with_quantization
from ckpt_surgeon.core.dtypes import FLOATS
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import grouped, some
from ckpt_surgeon.core.operations import casted, concatenated
from ckpt_surgeon.core.roles import Section
from ckpt_surgeon.dialects.assembly import locator
from ckpt_surgeon.dialects.layout import declare, dialect_of
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.family import MULTIMODAL_PREFIXES
from ckpt_surgeon.families.naming import required_stack_form
from ckpt_surgeon.folder import files, templates
from ckpt_surgeon.folder.comparing import with_key
from ckpt_surgeon.folder.tokenizer import Tokenizer, vocabulary_files, with_stop_ids
from ckpt_surgeon.passes.config import shared_settings, with_renamed_targets
from ckpt_surgeon.passes.modules import renamed
from ckpt_surgeon.passes.mtp import can_graft, drop_mtp, graft_mtp
from ckpt_surgeon.passes.quantize import FEWEST_BITS_WITHOUT_DATA

_EDGE_VALUES = 16


def restore_lost(checkpoint: Checkpoint, original: Checkpoint) -> Checkpoint:
    """Restore the vision tower, the small files and their keys, and the MTP head, each on the last one's result."""
    for step in (_restore_tower, _restore_files, _restore_settings, _restore_stop_tokens, _restore_mtp_head):
        checkpoint = step(Comparison(checkpoint, original))
    return checkpoint


def with_config_of(checkpoint: Checkpoint, original: Checkpoint) -> Checkpoint:
    """Give a checkpoint without a config the original's.

    Its own stand-alone quantization config counts before the original's.
    """
    own_quantization = next(iter(checkpoint.quantization_copies.values()), None)
    quantization = own_quantization or (quantization_of(original.config) if checkpoint.is_quantized else None)
    return _restored(checkpoint, original, "config", config=with_quantization(original.config, quantization))


def with_files_of(checkpoint: Checkpoint, original: Checkpoint, names: list[str]) -> Checkpoint:
    copies = {name: files.read(original, name) for name in names}
    result = _restored(files.changed(checkpoint, copies), original, "files", files=names)
    if replaced := [name for name in names if name in checkpoint.files]:
        warning = f"{some(replaced)}: unreadable, and replaced with the original's. Any change of yours is lost."
        result = result.with_warning(warning)
    own_size, original_size = (count(model.settings, "vocab_size") for model in (checkpoint, original))
    if own_size and original_size and own_size != original_size and not vocabulary_files(original).isdisjoint(names):
        return result.with_warning(
            f"The tokenizer is now the original's, but vocab_size is {own_size} here and {original_size} there. "
            "If you added tokens, save your own tokenizer into the output."
        )
    return result


def _restored(
    checkpoint: Checkpoint,
    original: Checkpoint,
    what: str,
    put: Iterable[Module] = (),
    config: Config | None = None,
    **details: object,
) -> Checkpoint:
    """Make the edit, and record it as the pass `restore_WHAT` with the original as its source."""
    parameters = {"source": original.base.source.name, **details}
    return checkpoint.with_source(original).edit(f"restore_{what}", put=put, config=config, parameters=parameters)


def _compare_with_origin(checkpoint: Checkpoint, original: Checkpoint) -> lineage.SampleComparison:
    """Compare sampled weights, and refuse an original whose weights are another model's."""
    if depth_of(checkpoint) != depth_of(original):
        # Layers of the same number need not be the same layer.
        checkpoint = checkpoint.changed(modules={n: m for n, m in checkpoint.modules.items() if m.place.layer is None})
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
    if "text_config" in original.config and "text_config" not in checkpoint.config:
        note = "To hold the vision tower, the tensors and the config get a multimodal model's names."
        checkpoint = _as_multimodal(checkpoint, original).with_note(note)
    if token := comparison.unplaced_image_token:
        text = f"Your chat template stays, and has no {token:.100}. For images, copy that part of the original's."
        checkpoint = checkpoint.with_warning(text)
    tower = [weights.as_floats(module, checkpoint.dtype) for module in tower]
    return declare(_restored(checkpoint, original, "vision", tower), tower)


def _as_multimodal(checkpoint: Checkpoint, original: Checkpoint) -> Checkpoint:
    """The reverse of `text_only`: the checkpoint's own settings become the original config's text_config."""
    if not original.family:
        raise SurgeonError(
            f"The names of a multimodal model like {original.label} are not known, so its tower cannot be added."
        )
    own = with_renamed_targets(checkpoint.config, "model.layers", f"{MULTIMODAL_PREFIXES[0]}layers")
    text_config = {key: value for key, value in own.items() if key not in ("architectures", "quantization_config")}
    text_config["model_type"] = original.settings.get("model_type")
    config = with_quantization(original.config, None) | shared_settings(own)
    config |= {"text_config": text_config, "tie_word_embeddings": checkpoint.is_tied}
    checkpoint = checkpoint.changed(config=config)
    return renamed(checkpoint, multimodal_names(checkpoint), "mend_prefixes", {})


def _restore_files(comparison: Comparison) -> Checkpoint:
    checkpoint, original = comparison.checkpoint, comparison.original
    own_templates, own_stops = templates.in_use(checkpoint), comparison.own_tokenizer.generation_stops
    names = [*comparison.lost_tokenizer_files, *comparison.lost_processor_files, *comparison.lost_code_files]
    if comparison.has_lost_generation_config:
        names.append(files.GENERATION)
    if names:
        checkpoint = with_files_of(checkpoint, original, names)
    if files.GENERATION in names and comparison.has_renumbered_tokens:
        generation = comparison.in_own_ids("", files.settings(original, files.GENERATION))
        checkpoint = files.with_settings(checkpoint, files.GENERATION, generation)
    if files.GENERATION in names and not set(own_stops) <= set(Tokenizer(checkpoint).generation_stops):
        checkpoint = with_stop_ids(checkpoint, own_stops)
    # A file that came back may hold the original's template, and must not hide the user's.
    for template in templates.templates_of(checkpoint):
        if template.file in names and template.name in own_templates:
            checkpoint = templates.with_template(checkpoint, template._replace(text=own_templates[template.name].text))
    lost = Comparison(checkpoint, original).lost_templates
    for template in lost:
        checkpoint = templates.with_template(checkpoint, templates.as_own_file(template))
    return _restored(checkpoint, original, "templates", templates=[each.name for each in lost]) if lost else checkpoint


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
    keys = [f"{key.file}: {key.key}" for key in lost]
    return _restored(checkpoint, comparison.original, "settings", config=config, keys=keys)


def _restore_stop_tokens(comparison: Comparison) -> Checkpoint:
    checkpoint, original, lost = comparison.checkpoint, comparison.original, comparison.lost_stop_ids
    return _restored(with_stop_ids(checkpoint, lost), original, "stop_tokens", ids=lost) if lost else checkpoint


def _restore_mtp_head(comparison: Comparison) -> Checkpoint:
    checkpoint, original = comparison.checkpoint, comparison.original
    if not comparison.lost_mtp_head or not can_graft(checkpoint):
        return checkpoint
    _compare_with_origin(checkpoint, original)
    if not (misfit := comparison.mtp_misfit):
        return graft_mtp(checkpoint, original)
    return drop_mtp(checkpoint).with_warning(f"The original's MTP head is left out: {misfit}.")


def restore_tensors(checkpoint: Checkpoint, original: Checkpoint) -> Checkpoint:
    """Mend what only the comparison shows: shifted norms, lost biases, bits and modules, and extra heads."""
    for step in (_shift_norms_back, _restore_parts, _restore_lost_modules, _drop_extra_heads):
        checkpoint = step(Comparison(checkpoint, original))
    return checkpoint


def _shift_norms_back(comparison: Comparison) -> Checkpoint:
    shift = shift_from_original(comparison.tensors.pairs, comparison.original)
    return comparison.checkpoint.edit("mend_norms", put=shift.undone()) if shift else comparison.checkpoint


def _restore_parts(comparison: Comparison) -> Checkpoint:
    """Restore lost biases, and the bits of rounded tensors. The other tensors of those modules stay."""
    checkpoint, original, tensors = comparison.checkpoint, comparison.original, comparison.tensors
    wanted = [(module, "bias") for module in tensors.lost_biases]
    wanted += [(module, part) for module, part, _ in tensors.narrowed(only_chosen=True)]
    if not wanted:
        return checkpoint
    twins = _under_own_names(checkpoint, original, [module.name for module, _ in wanted], damaged=[])
    put: dict[str, Module] = {}
    biases, trained = [], []
    for module, part in wanted:
        twin, own = twins.get(module.name), module.parts.get(part)
        if not twin or twin.shape != module.shape or not (tensor := twin.parts.get(part)):
            continue
        if not own:
            _refuse_to_lose_training(comparison, [twin._replace(name=module.tensor_name(part), shape=tensor.shape)])
            biases.append(module.name)
        elif tensor.dtype not in FLOATS:
            continue
        elif not np.array_equal(casted(tensor, own.dtype).rows(), own.rows()):
            trained.append(module.tensor_name(part))
            tensor = casted(own, tensor.dtype)
        put[module.name] = put.get(module.name, module).with_parts(**{part: tensor})
    texts = {
        "given the original's bias. Whatever training changed in that bias is lost.": biases,
        "trained in fewer bits, so it keeps your values, in the original's dtype.": trained,
    }
    remarks = [Remark.warning(f"{some(names)}: {text}") for text, names in texts.items() if names]
    return _restored(checkpoint, original, "tensors", put.values()).with_remarks(*remarks) if put else checkpoint


def _restore_lost_modules(comparison: Comparison) -> Checkpoint:
    checkpoint, lost = comparison.checkpoint, comparison.tensors.lost
    # Of a layer's experts, the comparison names only one.
    names = [m.name if m.role != roles.EXPERTS else m.name.partition("experts")[0] + "experts" for m in lost]
    try:
        restored, _ = restore_modules(checkpoint, comparison.original, names)
    except SurgeonError as error:
        if any(finding.severity == "error" for finding in check_model(checkpoint)):
            raise
        return checkpoint.with_warning(str(error))
    return restored.changed(config=untied(restored.config)) if restored.lm_head and not checkpoint.lm_head else restored


def _drop_extra_heads(comparison: Comparison) -> Checkpoint:
    checkpoint = comparison.checkpoint
    heads = [module for module in comparison.tensors.surplus if is_extra_head(module)]
    if not heads or comparison.tensors.lost:
        return checkpoint
    warning = f"{some([module.name for module in heads])}: dropped, since no loader has a place for it."
    return checkpoint.edit("drop_surplus", drop=heads).with_warning(warning)


def prune_routers(checkpoint: Checkpoint, original: Checkpoint, names: list[str]) -> Checkpoint:
    """Of parts of a router that pruning left whole, keep the rows of the experts that remain."""
    twins, put = Twins(checkpoint, original, damaged=names), []
    for module in (checkpoint.modules[name] for name in names):
        if order := twins.expert_order(module.place.section):
            put += with_experts_in_order([module], order, expert_count(original.settings))
    return checkpoint.edit("prune_routers", put=put) if put else checkpoint


def restore_modules(
    checkpoint: Checkpoint, original: Checkpoint, subjects: Iterable[str]
) -> tuple[Checkpoint, set[str]]:
    """Replace damaged modules and add absent ones. `subjects` names tensors, modules or whole layers.

    Also returns the subjects that the original had.
    """
    modules = checkpoint.modules
    damaged = {subject: modules.get(subject) or modules.get(split_name(subject)[0]) for subject in subjects}
    if not damaged:
        return checkpoint, set()
    names = [module.name if module else subject for subject, module in damaged.items()]
    available = _under_own_names(checkpoint, original, names, damaged=names)
    taken: dict[str, Module] = {}
    found = set()
    for subject, module in damaged.items():
        if module:
            twin = available.get(module.name)
            twins = [_in_scheme_of(module, twin, checkpoint)] if twin else []
        else:
            # Findings name single experts, also where the checkpoint stacks them.
            of_stacks = subject.partition(".experts.")[0] + ".experts" if ".experts." in subject else subject
            absent = (twin for twin in available.values() if twin.name not in modules)
            twins = [m for m in absent if f"{m.name}.".startswith(f"{of_stacks if m.is_stack else subject}.")]
        taken |= {twin.name: twin for twin in twins}
        if twins:
            found.add(subject)
    if not taken:
        return checkpoint, found
    _refuse_to_lose_training(Comparison(checkpoint, original), list(taken.values()))
    sound = checkpoint.changed(modules={name: m for name, m in modules.items() if name not in taken})
    if smoothed := _compare_with_origin(sound, original).smoothed:
        raise SurgeonError(
            f"{checkpoint.label} scales its inputs otherwise than {original.label} ({smoothed[0].name}), "
            "as AWQ and SmoothQuant do, so the original's modules do not fit its norms."
        )
    put = dict(_with_sound_values(modules.get(name), twin, damaged, checkpoint.dtype) for name, twin in taken.items())
    warning = f"{some(list(put))}: replaced with the original's. Whatever training changed there is lost."
    return _restored(checkpoint, original, "modules", put.values()).with_warning(warning), found


def _with_sound_values(own: Module | None, twin: Module, subjects: Container[str], dtype: str) -> tuple[str, Module]:
    """The module with only its damaged experts or tensors taken from the twin, and a name for what is taken."""
    if not own or own.flaw or not own.weight.size:
        return twin.name, twin
    if not own.is_stack:
        parts = {part: tensor for part, tensor in twin.parts.items() if own.tensor_name(part) in subjects}
        if not parts or own.scheme.quantized or own.name in subjects:
            return twin.name, twin
        return ", ".join(map(own.tensor_name, parts)), own.with_parts(**parts)
    numbers, experts = _damaged_experts(own), own.shape[0]
    own = own if own.scheme == twin.scheme else weights.as_floats(own, dtype)
    shapes = {part: tensor.shape for part, tensor in twin.parts.items()}
    if not numbers or any(shapes.get(part) != tensor.shape for part, tensor in own.parts.items()):
        raise SurgeonError(f"{own.name} is damaged, but its sound experts cannot be kept apart, so it is not replaced.")
    parts = {}
    for part, tensor in own.parts.items():
        theirs = casted(twin.parts[part], tensor.dtype)
        slices = [(theirs if number in numbers else tensor).nth_slice(number, experts) for number in range(experts)]
        parts[part] = concatenated(slices, tensor.shape)
    return f"{own.name} (expert {some(list(map(str, numbers)))})", own.with_parts(**parts)


def _damaged_experts(stack: Module) -> list[int]:
    """The experts of a stack that hold NaN, a huge value or part of a stretch of zeros."""
    numbers, experts, ends_in_zeros = set(), stack.shape[0] if weights.decodable(stack) else 0, False
    for number in range(experts):
        values = [each.nth_slice(number, experts).floats() for each in (weights.decode(stack), stack.bias) if each]
        stored, zeros = stack.weight.nth_slice(number, experts), ZeroRuns()
        for chunk in stored.chunks():
            zeros.add(chunk)
        has_stretch = any(finding.severity == "error" for finding in zeros.findings(stack.name, stored, stack))
        if has_stretch or not all(np.abs(each).max() <= LARGEST_WEIGHT for each in values):
            numbers.add(number)
        # A stretch may reach only a little way into an expert.
        if ends_in_zeros and not values[0][0, :_EDGE_VALUES].any():
            numbers |= {number - 1, number}
        ends_in_zeros = not values[0][-1, -_EDGE_VALUES:].any()
    return sorted(numbers)


def _refuse_to_lose_training(comparison: Comparison, taken: list[Module]) -> None:
    """Refuses to take what may be there under another name or shape, or what has a row for other tokens."""
    checkpoint = comparison.checkpoint
    added = [module for module in comparison.tensors.added if module.role != roles.VISION]
    layers = expert_layers(checkpoint, comparison.original)
    misnamed = [module for experts, are_right in layers if not are_right for module in experts.held]
    for twin in taken:
        has_token_rows = twin.role in (roles.EMBEDDING, roles.LM_HEAD) or twin.place.leaf == "tid2eid"
        if has_token_rows and comparison.has_other_tokens:
            raise SurgeonError(f"{twin.name} is lost or damaged, and the original's is for another vocabulary.")
        own = checkpoint.modules.get(twin.name)
        if own and own.weight.size and own.has_known_shape and _sides(own) != _sides(twin):
            raise SurgeonError(
                f"{own.name} has the shape {list(own.shape)}, and {list(twin.shape)} in the original. "
                "It may have been resized, pruned or rearranged with its trained values, so it is not replaced."
            )
        is_absent = not own or not own.shape  # Its bias may be left.
        near = (m for m in (*added, *misnamed) if is_absent and m.place.layer in (None, twin.place.layer))
        if stray := next((module for module in near if _may_hold(module, twin)), None):
            raise SurgeonError(
                f"{twin.name} is missing, but its trained values may be there under another name or in another layout, "
                f"as {stray.name}. If not, remove that with a 'drop' pass, and repair again."
            )


def _sides(module: Module) -> tuple[int, ...]:
    """The shape, with a matrix that was transposed for quantizing turned back."""
    return module.shape[::-1] if module.place.layout == roles.Layout.TURNED else module.shape


def _may_hold(stray: Module, twin: Module) -> bool:
    """Whether a module could be the twin, a piece of it, or the twin together with others."""
    if len(stray.shape) < 2:
        # A flattened matrix is longer than any bias or norm that goes with it.
        return prod(stray.shape) >= max(twin.shape, default=1) + (len(twin.shape) > 1)
    if len(twin.shape) < 2:
        return stray.place.layer is not None and prod(stray.shape) == prod(twin.shape)
    return min(stray.shape[-2:]) > 1 and not set(stray.shape).isdisjoint(twin.shape[-2:])


def _under_own_names(
    checkpoint: Checkpoint, original: Checkpoint, names: list[str], damaged: list[str]
) -> dict[str, Module]:
    """The original's modules for the layers of these names, under the checkpoint's prefix and numbers."""
    twins = Twins(checkpoint, original, damaged)
    place_of = locator(dict.fromkeys(checkpoint.modules), checkpoint.config, checkpoint.base.native)
    list_name = next((m.place.list_name for m in checkpoint.modules.values() if m.place.layer is not None), "layers")
    stacked_in = {module.place.mtp for module in checkpoint.modules.values() if module.is_stack}

    def section_of(name: str) -> Section:
        # The name may be a whole layer's, which has a place only with a module's after it.
        usual = f".{name}.norm".replace(f".{list_name}.", ".layers.", 1)[1:]
        return (checkpoint.modules[name].place if name in checkpoint.modules else place_of(usual)).section

    result: list[Module] = []
    for section, wanted in grouped(names, section_of).items():
        modules = twins.modules(section)
        routed = [module for module in modules if module.role in (roles.EXPERTS, roles.ROUTER)]
        starts = tuple(f"{name}." for name in wanted)
        is_by_expert = any("experts" in name and "shared" not in name for name in wanted)
        if is_by_expert or any(f"{module.name}.".startswith(starts) for module in routed):
            if order := twins.expert_order(section):
                modules = with_experts_in_order(modules, order, expert_count(original.settings))
            modules = _in_form(modules, section[0] in stacked_in, checkpoint)
        result += modules
    return {module.name: module for module in result}


def _in_form(modules: list[Module], is_stacked: bool, checkpoint: Checkpoint) -> list[Module]:
    """One layer's modules, with the experts stacked or one by one."""
    if is_stacked:
        form = required_stack_form(checkpoint.config) or stacks.USUAL_FORM
        old = [module for module in modules if module.place.expert is not None and weights.decodable(module)]
        new = stacks.stacked([weights.as_floats(expert, checkpoint.dtype) for expert in old], form) if old else []
    else:
        old = [module for module in modules if stacks.is_clear_stack(module)]
        new = stacks.split(old)
    converted = {module.name for module in old}
    return [module for module in modules if module.name not in converted] + new


def _in_scheme_of(damaged: Module, twin: Module, checkpoint: Checkpoint) -> Module:
    """The twin in the damaged module's scheme if that can be written here, and otherwise in 16 bits."""
    scheme, dtype = damaged.scheme, checkpoint.dtype
    if twin.scheme == scheme:
        return twin
    plain = weights.as_floats(twin, dtype)
    encoding = Encoding(scheme.codec, scheme.bits, scheme.block)
    is_writable = encoding in ENCODINGS.values() and scheme.bits >= FEWEST_BITS_WITHOUT_DATA
    if not is_writable or scheme.codec.shared_scale_part(damaged) or len(plain.shape) != 2:
        return plain
    encoded = dialect_of(checkpoint).adopt(weights.encode(stacks.split([plain]), encoding, dtype)[0], dtype)
    return encoded if encoded.scheme == scheme else plain
