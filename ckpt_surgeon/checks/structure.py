"""Findings on which modules there are: missing ones, misshapen ones, surplus pieces in names, and the MTP head."""

from collections import Counter
from collections.abc import Iterator, Set

from ckpt_surgeon.checkpoint import Checkpoint, is_unknown_drafter
from ckpt_surgeon.checks.arrangement import expert_layers, rearranged_finding
from ckpt_surgeon.checks.dimensions import Discrepancy, ModuleCensus
from ckpt_surgeon.checks.peers import REQUIRED, corrected_counts, peer_findings
from ckpt_surgeon.checks.twins import in_layer
from ckpt_surgeon.checks.vision import vision_findings
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, Config, count, expert_count, with_settings
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import Place, Section
from ckpt_surgeon.families.family import MULTIMODAL_PREFIXES, Family, MissingDimension
from ckpt_surgeon.families.layers import DimensionsTooLarge, expect
from ckpt_surgeon.families.naming import locate, without_wrappers

_REQUIRED_SIZES = ("hidden_size", "vocab_size", "num_hidden_layers", "num_attention_heads")
# These may be null or 0, and so may the number of experts.
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim", "intermediate_size", "moe_intermediate_size")
_SKIPPED = "skipped the checks of shapes, layers, experts and MTP against the config"


def structure_findings(checkpoint: Checkpoint, excused: Set[object] = frozenset()) -> Iterator[Finding]:
    """Compare the modules with the config. `excused` has the `Place.key` of those in files that are unreadable."""
    family = checkpoint.family
    rearranged = [experts for experts, are_right in expert_layers(checkpoint) if not are_right]
    for experts in rearranged:
        # Without a family, builds read stacks as their shapes show. Only engines are misled.
        is_readable = family is None and experts.held[0].is_stack
        yield rearranged_finding(experts)._replace(severity="warning" if is_readable else "error")
    if family is None:
        name = str(checkpoint.config.get("model_type", "none stated"))
        text = f"Unknown architecture ({name:.60}): its layers were compared only with each other"
        yield Finding("note", "checks-skipped", text)
        if not excused and not any(experts.has_gaps for experts in rearranged):
            changes = corrected_counts(checkpoint)
            yield from _wrong_settings(checkpoint, changes)
            yield from peer_findings(checkpoint.changed(config=with_settings(checkpoint.config, changes)))
        return
    yield from _model_type(checkpoint, family)
    if unknown := tuple(name for name, module in checkpoint.modules.items() if module.role == roles.UNKNOWN):
        yield Finding("note", "checks-skipped", f"of no known role in {family.name} models, so not examined", unknown)
    if not excused:
        yield from _missing_biases(checkpoint, family)
        yield from vision_findings(checkpoint)
    is_head_excused = any(key[0] for key in excused if isinstance(key, tuple))
    if family.mtp_key and not is_head_excused:
        yield from _mtp_declaration(checkpoint, family.mtp_key, family.mtp_depth(checkpoint.mtp_modules))
    for key in malformed_sizes(checkpoint.settings):
        text = f"{key} is {checkpoint.settings[key]!r:.30}, which is no valid size for this model"
        yield Finding("error", "config-dimension", text, (checkpoint.base.config_name,))
    faults = list(_against_dimensions(ModuleCensus(checkpoint, family, {e.section for e in rearranged}), excused))
    yield from faults if faults or rearranged or excused else peer_findings(checkpoint)


def _against_dimensions(census: ModuleCensus, excused: Set[object]) -> Iterator[Finding]:
    """Report each wrong setting once, and then compare the modules with the corrected config."""
    checkpoint = census.checkpoint
    subject = (checkpoint.base.config_name,)
    try:
        faults = census.discrepancies(checkpoint.config)
    except DimensionsTooLarge as error:
        yield Finding("error", "config-unreadable", f"describes {error}, which is past the limit", subject)
        return
    except MissingDimension as error:
        yield Finding("note", "checks-skipped", f"The config does not state {error}: {_SKIPPED}")
        return
    changes = census.corrections() if faults else {}
    # With several wrong settings, a misshapen module may be due to any of them.
    example = _example(faults, census) if len(changes) == 1 else ""
    yield from _wrong_settings(checkpoint, changes, example)
    if changes:
        config = with_settings(checkpoint.config, changes)
        census.expected, faults = expect(census.family, config, census.depth), census.discrepancies(config)
    if not excused:
        pruned = {section: found for section in {f.section for f in faults} if (found := _pruned(census, section))}
        yield from pruned.values()
        faults = {fault for fault in faults if fault.section not in pruned or not _is_by_expert(fault, census)}
    for fault in sorted(faults, key=str):
        yield from _describe(fault, census, excused)


def _wrong_settings(checkpoint: Checkpoint, changes: Config, example: str = "") -> Iterator[Finding]:
    for key, value in changes.items():
        detail = "is wrong"
        if isinstance(value, int):
            detail = f"is {checkpoint.settings.get(key)}, but the tensors have {value}"
        yield Finding("error", "config-dimension", f"{key} {detail}{example}", (checkpoint.base.config_name,))


def _pruned(census: ModuleCensus, section: Section) -> Finding | None:
    """The finding for a layer whose numbers of experts disagree as they do after pruning, and not as after a loss."""
    stored, stated, name = census.expert_counts[section], census.expected.experts, _stem(census, section).rstrip(".")
    if section[0] and census.has_unpruned_mtp_head and stored > stated:
        text = f"the MTP head has {stored} experts, and the trunk was pruned to {stated}"
        return Finding("error", "mtp-unpruned", text, (name,))
    rows = {m.name: m.shape[0] for m in _by_expert(census, section) if m.role == roles.ROUTER and m.shape}
    if stored and stored != stated and set(rows.values()) == {stored}:
        text = f"has {stored} experts and a router for them, as if pruned on its own, but the config gives all {stated}"
        return Finding("error", "experts-pruned", text, (name,))
    whole = tuple(router for router, number in rows.items() if number > stated)
    if stored == stated and whole:
        text = f"is for {rows[whole[0]]} experts, as if left whole when they were pruned to {stated}"
        return Finding("error", "router-unpruned", text, whole)
    return None


def _by_expert(census: ModuleCensus, section: Section) -> Iterator[Module]:
    """The modules of a layer, other than the experts, that should have a row for each expert."""
    for path, shape in census.expected.sections.get(section, {}).items():
        if shape and shape[0] == census.expected.experts > 1 and "*" not in path:
            for modules in census.modules.get(section, {}).get(path, {}).values():
                yield from modules


def _is_by_expert(fault: Discrepancy, census: ModuleCensus) -> bool:
    """Whether a layer's other number of experts explains the fault."""
    if fault.kind != "shape":
        return "*" in fault.path and census.expert_counts[fault.section] != census.expected.experts
    return any(m.place.path == fault.path and m.role == roles.ROUTER for m in _by_expert(census, fault.section))


def _example(faults: set[Discrepancy], census: ModuleCensus) -> str:
    first = min((fault for fault in faults if fault.kind == "shape"), key=str, default=None)
    return f" (see {census.modules[first.section][first.path][first.found][0].name})" if first else ""


def _model_type(checkpoint: Checkpoint, family: Family) -> Iterator[Finding]:
    """Check the top-level `model_type`, which chooses the loader's class whatever text_config says."""
    stated, subject = checkpoint.config.get("model_type"), (checkpoint.base.config_name,)
    inner = checkpoint.settings.get("model_type")
    if inner and not stated and "text_config" in checkpoint.config:
        yield Finding("error", "config-unreadable", "has no model_type at the top level", subject)
    elif true_type := family.true_model_type(checkpoint.config, checkpoint.modules):
        yield Finding("error", "config-unreadable", f"model_type is {stated}, but the model is a {true_type}", subject)


def malformed_sizes(settings: Config) -> list[str]:
    """Keys whose value is no size, such as "256" in quotes, or more active experts than there are."""
    keys = [key for key in _REQUIRED_SIZES if key in settings and not count(settings, key)]
    optional = (*_OPTIONAL_SIZES, "num_experts_per_tok", *EXPERT_COUNT_KEYS)
    keys += [key for key in optional if settings.get(key) is not None and type(settings[key]) is not int]
    if count(settings, "num_experts_per_tok") > expert_count(settings) > 0:
        keys.append("num_experts_per_tok")
    return keys


def _describe(fault: Discrepancy, census: ModuleCensus, excused: Set[object]) -> Iterator[Finding]:
    stem = _stem(census, fault.section)
    if fault.kind == "shape":
        wanted = list(census.expected.sections[fault.section][fault.path] or ())
        names = tuple(module.name for module in census.modules[fault.section][fault.path][fault.found])
        yield Finding("error", "tensor-shape", f"has shape {list(fault.found)}, while the config gives {wanted}", names)
    elif fault.kind == "layer-list":
        text = "layer_types and num_hidden_layers differ in length"
        yield Finding("error", "config-dimension", text, (census.checkpoint.base.config_name,))
    elif fault.kind == "surplus":
        name = (stem + fault.path.partition(".*")[0]).rstrip(".")
        text = f"stored, but past the config's number of {'experts' if fault.path else 'layers'}"
        yield Finding("error", "config-dimension", text, (name,))
    elif missing := list(_missing_names(fault, census, stem, excused)):
        names = tuple(census.family.release_name(name, census.checkpoint.settings) for name in missing)
        yield Finding("error", "mtp-incomplete" if fault.in_mtp else "module-missing", REQUIRED, names)


def _missing_names(fault: Discrepancy, census: ModuleCensus, stem: str, excused: Set[object]) -> Iterator[str]:
    """The names of what is missing. A whole layer or a whole expert is named once, and not by its modules."""
    section, path, expected_paths = fault.section, fault.path, census.expected.sections[fault.section]
    parent, is_expert, _ = path.partition("*")

    def is_excused(*paths: str) -> bool:
        return any((*section, each, None) in excused for each in paths)

    if not path and not is_excused(*expected_paths):
        yield stem.rstrip(".")
    elif path and not is_expert and not is_excused(path):
        yield "lm_head" if path == "lm_head" else stem + path
    elif is_expert and not is_excused(f"{parent}gate_up_proj", f"{parent}down_proj"):
        partly_stored = set().union(*(census.experts.get((section, other), ()) for other in expected_paths))
        for expert in set(range(census.expected.experts)) - census.experts.get((section, path), set()):
            if (*section, path, expert) not in excused:
                yield stem + (path.replace("*", str(expert)) if expert in partly_stored else f"{parent}{expert}")


def _stem(census: ModuleCensus, section: Section) -> str:
    """How this checkpoint would start the names in a section."""
    mtp, layer = section
    prefix = "mtp." if mtp and not census.family.trailing_mtp else census.checkpoint.trunk_prefix
    return prefix if layer is None else f"{prefix}layers.{layer}."


def _mtp_declaration(checkpoint: Checkpoint, key: str, stored: int) -> Iterator[Finding]:
    """Compare the depth of the MTP head that the config states under `key` with the stored one."""
    stated, subject = count(checkpoint.settings, key), (checkpoint.base.config_name,)
    if stated and not stored:
        text = f"declares an MTP head ({key} is {stated}), but no file holds one"
        yield Finding("warning", "mtp-absent", text, subject)
    elif stated != stored:
        said = f"is {checkpoint.settings[key]!r:.20}" if key in checkpoint.settings else "is absent"
        text = f"{key} {said}, while the tensors hold an MTP head of depth {stored}"
        yield Finding("warning", "mtp-undeclared", text, subject)


def _missing_biases(checkpoint: Checkpoint, family: Family) -> Iterator[Finding]:
    """Report the modules without a bias that the config, or at least half of their peers, lead one to expect."""
    kinds = roles.PROJECTIONS | {roles.CONV1D}
    stated = family.biased_paths(checkpoint.settings)
    single = (module for module in checkpoint.modules.values() if module.place.expert is None)
    modules = [module for module in single if module.role in kinds or module.place.path in stated]
    biased = Counter((m.place.path, m.bias is not None) for m in modules)
    for module in modules:
        path = module.place.path
        if not module.bias and (path in stated or biased[path, True] >= biased[path, False]):
            yield Finding("error", "tensor-missing", "lacks its bias", (module.name,))


def _wrapper_renames(checkpoint: Checkpoint) -> dict[str, str]:
    """Module names with a training wrapper's piece in them, and what they should be."""
    # The first test is only there for speed: a model can have 100,000 modules.
    likely = (name for name in checkpoint.modules if "._" in name or name.startswith(("_", "module.", "base_model.")))
    return {name: clean for name in likely if (clean := without_wrappers(name)) != name}


def plain_renames(checkpoint: Checkpoint) -> dict[str, str]:
    """The right names of modules that have a wrapper's piece in them, or whose layers' numbers have gaps."""
    return _wrapper_renames(checkpoint) or _gap_renames(checkpoint)


def _gap_renames(checkpoint: Checkpoint) -> dict[str, str]:
    """If layers were pruned and the others kept their numbers: what the modules of those should be called."""
    if checkpoint.is_quantized or len(checkpoint.submodels) != 1:  # Its config may name layers by their old numbers.
        return {}
    layers = {n: modules for (mtp, n), modules in checkpoint.by_section.items() if n is not None and not mtp}
    moved = [(old, new) for new, old in enumerate(sorted(layers)) if old != new]
    if not moved or len(layers) != count(checkpoint.settings, "num_hidden_layers"):
        return {}
    # A last layer of a build of its own may be an MTP head, after a layer that was lost.
    *earlier, last = ({module.place.path for module in layers[number]} for number in sorted(layers))
    names = {module.name: in_layer(module, new).name for old, new in moved for module in layers[old]}
    return names if last in earlier else {}


def surplus_prefixes(checkpoint: Checkpoint) -> dict[str, str]:
    """Module names that no loader knows, and what they should be."""
    if is_unknown_drafter(checkpoint):
        return _wrapper_renames(checkpoint)
    renames = plain_renames(checkpoint)
    if checkpoint.family is None or checkpoint.base.native:
        return renames
    trunk = _trunk_prefix(checkpoint)
    for name, module in checkpoint.modules.items():
        unwrapped = renames.get(name, name)
        place = locate(unwrapped) if name in renames else module.place
        # DeepSeek-V4's head is `mtp.0`, whatever the trunk's prefix is.
        if place.layer is not None and (place.prefix == trunk or (name.startswith("mtp.") and not place.prefix)):
            continue
        if place.layer is not None or place.role != roles.UNKNOWN:
            right_name = _right_prefix(place, trunk) + unwrapped.removeprefix(place.prefix)
            if right_name != name:
                renames[name] = right_name
    return renames


def _right_prefix(place: Place, trunk: str) -> str:
    if ".mtp." in f".{place.prefix}":
        return "mtp."
    if place.role == roles.LM_HEAD and place.layer is None:
        has_vllm_names = place.prefix == "language_model." and trunk == MULTIMODAL_PREFIXES[1]
        return place.prefix if has_vllm_names else ""
    if place.role == roles.VISION:
        return "model." if place.prefix else ""
    return trunk


def _trunk_prefix(checkpoint: Checkpoint) -> str:
    """The prefix that most layers have, among those that this family's loaders take."""
    assert checkpoint.family
    known = checkpoint.family.trunk_prefixes(checkpoint.config)
    counts = Counter(m.place.prefix for m in checkpoint.modules.values() if m.place.layer is not None)
    return max(known, key=counts.__getitem__)


def has_text_only_names(checkpoint: Checkpoint) -> bool:
    """Whether the trunk is named as in a text-only model, while the config is multimodal."""
    is_multimodal = "text_config" in checkpoint.config
    return is_multimodal and checkpoint.family is not None and _trunk_prefix(checkpoint) == "model."


def multimodal_names(checkpoint: Checkpoint) -> dict[str, str]:
    """The names that the modules of a text-only trunk have in a multimodal model."""
    trunk = (m for m in checkpoint.modules.values() if m.place.prefix == "model." and m.role != roles.VISION)
    known = (module for module in trunk if module.role != roles.UNKNOWN or module.place.layer is not None)
    return {module.name: module.under(MULTIMODAL_PREFIXES[0]).name for module in known}
