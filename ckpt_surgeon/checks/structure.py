"""Findings on which modules there are: missing ones, misshapen ones, and the MTP head."""

from collections import Counter
from collections.abc import Iterator, Set
from itertools import islice

from ckpt_surgeon import limits
from ckpt_surgeon.checks.dimensions import Discrepancy, ModuleCensus, applied
from ckpt_surgeon.checks.vision import vision_findings
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, Config, count
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.families.dimensions import MissingDimension
from ckpt_surgeon.families.expected import DimensionsTooLarge, Section, expect
from ckpt_surgeon.families.family import Family

# The first four cannot be null or 0 either.
_SIZES = (
    *("hidden_size", "vocab_size", "num_hidden_layers", "num_attention_heads"),
    *(
        "num_key_value_heads",
        "head_dim",
        "intermediate_size",
        "moe_intermediate_size",
        "num_experts_per_tok",
        *EXPERT_COUNT_KEYS,
    ),
)
_SKIPPED = "skipped the checks of shapes, layers, experts and MTP against the config"
_ABSENT = "required by the config, but in no file"


def structure_findings(checkpoint: Checkpoint, excused: Set[object] = frozenset()) -> Iterator[Finding]:
    """`excused` holds the places of modules whose file is already reported."""
    family, subject = checkpoint.family, (checkpoint.base.config_name,)
    if family is None:
        name = str(checkpoint.config.get("model_type", "none stated"))[:60]
        yield Finding("note", "checks-skipped", f"Unknown architecture ({name}): {_SKIPPED}")
        yield from () if excused else _gaps(checkpoint)
        return
    yield from _model_type(checkpoint, family)
    if unknown := tuple(name for name, module in checkpoint.modules.items() if module.role == roles.UNKNOWN):
        yield Finding("note", "checks-skipped", f"of no known role in {family.name} models, so not examined", unknown)
    if not excused:
        yield from (*_missing_biases(checkpoint, family), *vision_findings(checkpoint))
    if not any(key[0] for key in excused if isinstance(key, tuple)):
        yield from _mtp_declaration(checkpoint)
    for key in malformed_sizes(checkpoint.settings):
        yield Finding(
            "error", "config-dimension", f"{key} is {checkpoint.settings[key]!r:.30}, which cannot be", subject
        )
    census = ModuleCensus(checkpoint, family)
    try:
        faults = census.discrepancies(checkpoint.config)
    except DimensionsTooLarge as error:
        yield Finding("error", "config-unreadable", f"describes {error}, which is past the limit", subject)
        return
    except MissingDimension as error:
        yield Finding("note", "checks-skipped", f"The config does not state {error}: {_SKIPPED}")
        return
    if changes := census.corrections() if faults else {}:
        misfits = (
            m.name
            for f in sorted(faults, key=str)
            if f.kind == "shape"
            for m in census.modules[f.section][f.path][f.found]
        )
        # With several wrong sizes, the first misfit may be another one's.
        example = "".join(f" (see {name})" for name in islice(misfits, 1)) if len(changes) == 1 else ""
        for key, value in changes.items():
            detail = (
                f"is {checkpoint.settings.get(key)}, but the tensors have {value}"
                if isinstance(value, int)
                else "is wrong"
            )
            yield Finding("error", "config-dimension", f"{key} {detail}{example}", subject)
        config = applied(checkpoint.config, changes)
        census.expected, faults = expect(family, config, census.depth), census.discrepancies(config)
    for fault in sorted(faults, key=str):
        yield from _describe(fault, census, excused)


def _model_type(checkpoint: Checkpoint, family: Family) -> Iterator[Finding]:
    """The top-level key chooses the loader's class, whatever text_config says."""
    stated, subject = checkpoint.config.get("model_type"), (checkpoint.base.config_name,)
    inner = checkpoint.settings.get("model_type")
    if inner and not stated:
        yield Finding("error", "config-unreadable", "has no model_type at the top level", subject)
    elif true_type := family.true_model_type(checkpoint.config, checkpoint.modules):
        yield Finding("error", "config-unreadable", f"model_type is {stated}, but the model is a {true_type}", subject)


def malformed_sizes(settings: Config) -> list[str]:
    """Keys whose value is no size, such as "256" in quotes, or more active experts than there are."""
    keys = [key for key in _SIZES if settings.get(key) is not None and type(settings[key]) is not int]
    keys += [key for key in _SIZES[:4] if key in settings and key not in keys and not count(settings, key)]
    too_many = count(settings, "num_experts_per_tok") > count(settings, *EXPERT_COUNT_KEYS) > 0
    return keys + ["num_experts_per_tok"] * too_many


def _describe(fault: Discrepancy, census: ModuleCensus, excused: Set[object]) -> Iterator[Finding]:
    mtp, expected = fault.section[0], census.expected
    stem = _stem(census, fault.section)
    if fault.kind == "shape":
        wanted = list(expected.sections[fault.section][fault.path] or ())
        names = tuple(module.name for module in census.modules[fault.section][fault.path][fault.found])
        yield Finding("error", "tensor-shape", f"has shape {list(fault.found)}, while the config gives {wanted}", names)
    elif fault.kind == "list":
        text = "layer_types and num_hidden_layers differ in length"
        yield Finding("error", "config-dimension", text, (census.checkpoint.base.config_name,))
    elif fault.kind == "surplus":
        name = stem + fault.path.partition(".*")[0] if fault.path else stem[:-1]
        yield Finding(
            "error",
            "config-dimension",
            f"stored, but past the config's number of {'experts' if fault.path else 'layers'}",
            (name,),
        )
    elif names := tuple(_missing_names(fault, census, stem, excused)):
        yield Finding("error", "mtp-incomplete" if mtp else "module-missing", _ABSENT, names)


def _missing_names(fault: Discrepancy, census: ModuleCensus, stem: str, excused: Set[object]) -> Iterator[str]:
    section, path = fault.section, fault.path
    if not path:
        if not any((*section, part, None) in excused for part in census.expected.sections[section]):
            yield stem[:-1]
    elif "*" not in path:
        if (*section, path, None) not in excused:
            yield "lm_head" if path == "lm_head" else stem + path
    elif not any(
        (*section, f"{path.partition('*')[0]}{stack}", None) in excused for stack in ("gate_up_proj", "down_proj")
    ):
        siblings = [part for part in census.expected.sections[section] if "*" in part]
        for expert in set(range(census.expected.experts)) - census.experts.get((section, path), set()):
            whole = not any(expert in census.experts.get((section, part), ()) for part in siblings)
            if (*section, path, expert) not in excused:
                yield stem + (path.rpartition(".")[0] if whole else path).replace("*", str(expert))


def _stem(census: ModuleCensus, section: Section) -> str:
    """How this checkpoint would start the names in a section."""
    mtp, layer = section
    prefix = "mtp." if mtp and not census.family.trailing_mtp else census.checkpoint.trunk_prefix
    return prefix if layer is None else f"{prefix}layers.{layer}."


def _mtp_declaration(checkpoint: Checkpoint) -> Iterator[Finding]:
    family = checkpoint.family
    if not family or not (key := family.mtp_key):
        return
    stated, stored = count(checkpoint.settings, key), family.mtp_depth(checkpoint.mtp_modules)
    subject = (checkpoint.base.config_name,)
    if stated and not stored:
        yield Finding(
            "warning", "mtp-absent", f"declares an MTP head ({key} is {stated}), but no file holds one", subject
        )
    elif stated != stored:
        said = f"is {checkpoint.settings[key]!r:.20}" if key in checkpoint.settings else "is absent"
        yield Finding(
            "warning", "mtp-undeclared", f"{key} {said}, while the tensors hold an MTP head of depth {stored}", subject
        )


def _missing_biases(checkpoint: Checkpoint, family: Family) -> Iterator[Finding]:
    """The same module in other layers shows whether there should be one, and so does the config."""
    kinds = roles.PROJECTIONS | {roles.CONV1D}
    modules = [m for m in checkpoint.modules.values() if m.place.expert is None and m.role in kinds]
    biased = Counter((m.place.path, "bias" in m.parts) for m in modules)
    stated = family.biased_paths(checkpoint.settings)
    for module in modules:
        path = module.place.path
        if "bias" not in module.parts and (path in stated or biased[path, True] >= biased[path, False]):
            yield Finding("error", "tensor-missing", "lacks its bias", (module.name,))


def _gaps(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Holes in the numbering of layers show in any family."""
    layers: dict[str, set[int]] = {}
    for module in checkpoint.modules.values():
        if module.place.layer is not None and module.place.layer < limits.LAYERS:
            layers.setdefault(module.place.prefix, set()).add(module.place.layer)
    if absent := [
        f"{prefix}layers.{n}" for prefix, numbers in layers.items() for n in set(range(max(numbers))) - numbers
    ]:
        yield Finding("warning", "module-missing", "in no file, although later layers are", tuple(absent))
