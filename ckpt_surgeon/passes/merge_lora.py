"""Merging a PEFT LoRA adapter into its base. Whatever the adapter does not touch is copied as it is."""

from collections.abc import Iterator, Mapping

from ckpt_surgeon.adapters import vetting
from ckpt_surgeon.adapters.locating import sides
from ckpt_surgeon.adapters.placing import Merger, Tying
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.check import check_small_files
from ckpt_surgeon.checks.other_kinds import is_adapter, is_mlx
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import count, with_setting
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.dialects.assembly import assemble
from ckpt_surgeon.dialects.layout import dialect_of
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.folder import files, templates
from ckpt_surgeon.folder.adapter import (
    BASE,
    FACTORS,
    ORDINARY,
    SAVED,
    UNTRAINED,
    AdapterSettings,
    Entry,
    Tensors,
    parse,
)
from ckpt_surgeon.folder.tokenizer import SETTINGS, Tokenizer, tokenizer_files, vocabulary_files
from ckpt_surgeon.passes.modules import with_decoded_groups, with_stacked_experts
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.storage.read.opening import refuse_fatal
from ckpt_surgeon.storage.read.scan import scan
from ckpt_surgeon.storage.write import card
from ckpt_surgeon.units import counted

WEIGHTS_FILE = "adapter_model.safetensors"


def merge_lora(checkpoint: Checkpoint, adapter: Checkpoint, *, allow_different_model: bool = False) -> Checkpoint:
    """Add a PEFT LoRA adapter to the weights of its base, and take the tokenizer that was saved with it.

    The MTP head and the vision tower stay. On a quantized base, the modules that the adapter touches end in 16 bits.
    """
    if is_adapter(checkpoint) or not checkpoint.config:
        raise SurgeonError(f"{checkpoint.label} is no whole model with a config, so it cannot be the base.")
    if is_mlx(checkpoint):
        raise SurgeonError(f"{checkpoint.label} is an MLX conversion. Merge into the model that it was made from.")
    adapter = _only_the_adapter(adapter)
    settings = AdapterSettings(adapter)
    if method := settings.base_changing_initialization:
        raise SurgeonError(
            f"{settings.label} has init_lora_weights={method:.40}, so the adapter belongs to a changed base. "
            "Convert it with PEFT's path_initial_model_for_weight_conversion or, if this base is the changed one, "
            "set that key to true."
        )
    whole, factors, remarks = _weights_and_factors(adapter.tensors)
    if not factors:
        cause = "" if whole else f" {vetting.NOT_GATHERED}"
        raise SurgeonError(
            f"{adapter.label} holds no LoRA factors, so it is {'no' if whole else 'an empty'} adapter.{cause}"
        )
    vetting.require_values(checkpoint, whole, factors, settings)
    remarks.append(vetting.remark_on_base(checkpoint, settings, allow_different_model))
    merged = _merged(checkpoint.with_source(adapter), whole, factors, settings, {"adapter": adapter.base.source.name})
    remarks += vetting.untrained_parts(checkpoint, whole, factors, settings)
    remarks += _cautions(checkpoint, adapter, merged)
    merged = _with_new_card(_with_files_of(adapter, merged)).with_remarks(*remarks)
    inherited = {finding.code for finding in check_small_files(checkpoint)}
    for finding in check_small_files(merged):
        if finding.severity != "note" and finding.code not in inherited:
            merged = merged.with_warning(f"In the output, {finding.message} See 'check'.")
    return merged


def _cautions(base: Checkpoint, adapter: Checkpoint, merged: Checkpoint) -> Iterator[Remark]:
    name = adapter.base.source.name
    if (dialect := dialect_of(base)).rescales_inputs:
        yield Remark.warning(
            f"{base.label} is an {dialect.name} checkpoint, whose weights are usually rescaled. The result is right "
            "only if the adapter was trained on it. If it was trained on the 16-bit model, merge it into that."
        )
    builds = [*manifest.history(base.base.manifest), {"passes": manifest.passes(base)}]
    if any(parameters.get("adapter") == name for parameters in manifest.parameters_of("merge_lora", builds)):
        yield Remark.warning(
            f"An adapter called {name} is already merged into {base.label}. If it is this one, it now counts twice."
        )
    if vocabulary_files(adapter) and base.embedding and merged.embedding is base.embedding:
        known = Tokenizer(base).ids
        if known and (added := [token[:100] for token in Tokenizer(adapter).added if token not in known]):
            yield Remark.warning(
                f"The adapter's tokenizer adds {some(added)}, but the adapter leaves the embedding as it is, so their "
                "rows are untrained. PEFT trains them with modules_to_save or trainable_token_indices."
            )
    if card.NAME in adapter.files:
        yield Remark.note(f"The adapter's {card.NAME} is not carried over, since it describes an adapter.")


def merge_own_adapter(checkpoint: Checkpoint) -> Checkpoint:
    """Merge the adapter of a whole model that was saved with PEFT's wrappers in it."""
    settings = AdapterSettings(checkpoint)
    whole, factors, remarks = _weights_and_factors(checkpoint.tensors)
    tensors = {entry.tensor_name: tensor for entry, tensor in whole.items()}
    modules = assemble(tensors, checkpoint.config, checkpoint.quantization_copies)
    unwrapped = checkpoint.edit("unwrap_lora", put=modules.values(), drop=checkpoint.modules.values())
    return _merged(unwrapped.with_remarks(*remarks), {}, factors, settings, {})


def _only_the_adapter(adapter: Checkpoint) -> Checkpoint:
    """The adapter's own file as a checkpoint, since a trainer may have saved a whole model beside it."""
    source = adapter.base.source
    if WEIGHTS_FILE not in source.files or WEIGHTS_FILE in adapter.base.shards:
        return adapter
    inventory = scan(source, only=WEIGHTS_FILE)
    refuse_fatal(inventory)
    return Checkpoint(assemble(inventory.tensors, {}, {}), {}, (inventory,))


def _weights_and_factors(tensors: Mapping[str, Tensor]) -> tuple[Tensors, Tensors, list[Remark]]:
    """The tensors that are weights by themselves, the factors, and a remark on those that are neither."""
    entries = {name: parse(name) for name in tensors}
    if len(adapters := sorted({entry.adapter for entry in entries.values()} - {""})) > 1:
        raise SurgeonError(f"There are several adapters ({some(adapters)}). Save the one that you want with PEFT.")
    trained = {entry.tensor_name for entry in entries.values() if entry.kind == SAVED}
    whole: Tensors = {}
    factors: Tensors = {}
    superseded = []
    for name, entry in entries.items():
        if entry.kind == UNTRAINED or (entry.kind in (BASE, ORDINARY) and entry.tensor_name in trained):
            superseded.append(name)
            continue
        held, key = factors, entry._replace(adapter="")
        if entry.kind not in FACTORS:
            held, key = whole, Entry(ORDINARY, entry.module, entry.part)
        if key in held:
            raise SurgeonError(f"{name} is stored a second time, under another name.")
        held[key] = tensors[name]
    remark = Remark.note(f"Left out, since the trained copies count: {some(superseded, 2)}.")
    return whole, factors, [remark] if superseded else []


def _merged(
    base: Checkpoint, whole: Tensors, factors: Tensors, settings: AdapterSettings, parameters: dict[str, object]
) -> Checkpoint:
    merger = Merger(base, settings)
    tying = Tying(merger, whole, factors)
    for entry, tensor in whole.items():
        merger.replace(entry, tensor)
    merger.restack()
    tying.after_replacing()
    merger.add_factors(factors | tying.shared_rows())
    merger.restack()
    base = _with_vocabulary_size(tying.settle(), merger)

    touched = [module for name, module in merger.by_name.items() if module is not base.modules.get(name)]
    if not touched:
        return base
    unpacked = [m.name for m in touched if m.name in base.modules and base.modules[m.name].scheme != m.scheme]
    put, remarks = with_decoded_groups(base, touched)
    drop: list[Module] = []
    if unpacked:
        text = f"Quantized in the base, and 16-bit after the merge: {some(unpacked, 2)}. 'quantize' rounds them again."
        remarks.insert(0, Remark.note(text))
        put, drop = with_stacked_experts(base, put)
    stored = settings.stored
    scale = f"r={stored.r} and lora_alpha={stored.lora_alpha:g}"
    remarks.insert(0, Remark.note(f"The adapter, with {scale}, changes {counted(len(touched), 'module')}."))
    parameters |= {"r": stored.r, "lora_alpha": stored.lora_alpha, "rslora": stored.use_rslora, "dora": stored.use_dora}
    return base.edit("merge_lora", put=put, drop=drop, parameters=parameters).with_remarks(*remarks)


def _with_vocabulary_size(base: Checkpoint, merger: Merger) -> Checkpoint:
    """The base with the vocabulary size of the tables that the adapter resized."""
    changed = (m for name, m in merger.by_name.items() if name in base.modules and m is not base.modules[name])
    resized = [module for module in changed if sides(module) != sides(base.modules[module.name])]
    if not resized:
        return base
    rows = resized[0].shape[0]
    tables = [module for module in merger.by_name.values() if module.role in (roles.EMBEDDING, roles.LM_HEAD)]
    in_trunk = {module.role: module for module in tables if not module.place.mtp}
    for table in (*in_trunk.values(), *resized):
        if table.shape[0] != rows:
            raise SurgeonError(
                f"The adapter's {resized[0].name} has {rows} rows, but it brings no {table.name} of that size. "
                "Save the adapter with both in modules_to_save, or resize the base first."
            )
    # DeepSeek's MTP head stores copies of both tables.
    for copy in (table for table in tables if table.place.mtp):
        source = in_trunk.get(copy.role, resized[0])
        merger.put(source._replace(name=copy.name, place=copy.place))
    note = f"vocab_size changes from {count(base.settings, 'vocab_size')} to {rows}, as in the adapter."
    return base.changed(config=with_setting(base.config, "vocab_size", rows)).with_note(note)


def _with_new_card(merged: Checkpoint) -> Checkpoint:
    result = files.changed(merged, {card.NAME: card.of_fine_tune(merged)})
    note = f"The base's {card.NAME} describes another model, so the output has a new one, with its licence."
    return result.with_note(note) if card.NAME in merged.files else result


def _with_files_of(adapter: Checkpoint, merged: Checkpoint) -> Checkpoint:
    """Take the tokenizer and the templates that lie beside the adapter, since it was trained with those."""
    wanted = templates.in_use(merged) | templates.in_use(adapter)
    taken = {template.file for template in templates.templates_of(adapter)}
    taken |= adapter.files.keys() & {files.GENERATION, *files.PROCESSOR_FILES}
    outdated: set[str] = set()
    if vocabulary_files(adapter):
        taken |= tokenizer_files(adapter)
        # The base's tokenizer config names the end token, so it stays unless the adapter has one.
        outdated |= tokenizer_files(merged) - {SETTINGS}
    changes = dict.fromkeys(outdated, None) | {name: files.read(adapter, name) for name in taken}
    changes = {name: content for name, content in changes.items() if content != files.read(merged, name)}
    if not changes:
        return merged
    result = files.changed(merged, changes)
    # The base's templates may have gone with its tokenizer, or may stand in a file that hides the adapter's.
    present = templates.templates_of(result)
    for template in present:
        if template.text != wanted[template.name].text and template.file not in taken:
            result = templates.with_template(result, template._replace(text=wanted[template.name].text))
    for name in wanted.keys() - {template.name for template in present}:
        result = templates.with_template(result, templates.as_own_file(wanted[name]))
    brought = sorted(name for name, content in changes.items() if content is not None)
    return result.with_note(f"Taken from the adapter's folder: {', '.join(brought)}.") if brought else result
