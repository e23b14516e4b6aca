"""Findings on which modules there are: missing ones, misshapen ones, and the MTP head."""

import re
from collections import Counter
from collections.abc import Iterator, Set

from ckpt_surgeon.diagnose.dimensions import Discrepancy, Stock, applied
from ckpt_surgeon.model import roles
from ckpt_surgeon.model.blueprint import Unstated
from ckpt_surgeon.model.checkpoint import Checkpoint
from ckpt_surgeon.model.config import count
from ckpt_surgeon.model.expected import Section, expect, mtp_depth
from ckpt_surgeon.model.finding import Finding

_VISION_BLOCK = re.compile(r"(.*visual\.blocks\.)[0-9]+(\..+)")
_ABSENT = "required by the config, but in no file"


def structure_findings(checkpoint: Checkpoint, excused: Set[object] = frozenset()) -> Iterator[Finding]:
    """`excused` holds the places of modules whose file is already reported."""
    family = checkpoint._family
    if not excused:
        yield from _odd_ones_out(checkpoint)
    if family is None:
        name = str(checkpoint.config.get("model_type", "none stated"))[:60]
        text = (
            f"Unknown architecture ({name}): skipped the checks of shapes, layers, experts and MTP against the config"
        )
        yield Finding("note", "checks-skipped", text)
        return
    if not any(key[0] for key in excused if isinstance(key, tuple)):
        yield from _mtp_declaration(checkpoint)
    stock = Stock(checkpoint, family)
    try:
        faults = stock.discrepancies(checkpoint.config)
        changes = stock.corrections() if faults else {}
    except Unstated as error:
        text = f"The config does not state {error}: skipped the checks of shapes, layers and experts against it"
        yield Finding("note", "checks-skipped", text)
        return
    for key, value in changes.items():
        stated = checkpoint._settings.get(key)
        detail = (
            f"is {stated}, but the tensors have {value}" if isinstance(value, int) else "does not match the tensors"
        )
        example = next(
            (
                m.name
                for f in sorted(faults, key=str)
                for m in stock.modules.get(f.section, {}).get(f.path, {}).get(f.found, ())
            ),
            "",
        )
        yield Finding(
            "error",
            "config-dimension",
            f"{key} {detail}" + f" (see {example})" * bool(example),
            (checkpoint._base.config_name,),
        )
    config = applied(checkpoint.config, changes)
    if changes:
        stock.expected = expect(family, config, stock.depth)
    for fault in sorted(stock.discrepancies(config), key=str):
        yield from _describe(fault, stock, excused)


def _describe(fault: Discrepancy, stock: Stock, excused: Set[object]) -> Iterator[Finding]:
    mtp, expected = fault.section[0], stock.expected
    stem = _stem(stock, fault.section)
    if fault.kind == "shape":
        wanted = list(expected.sections[fault.section][fault.path] or ())
        names = tuple(module.name for module in stock.modules[fault.section][fault.path][fault.found])
        yield Finding("error", "tensor-shape", f"has shape {list(fault.found)}, while the config gives {wanted}", names)
    elif fault.kind == "list":
        text = "layer_types and num_hidden_layers differ in length"
        yield Finding("error", "config-dimension", text, (stock.checkpoint._base.config_name,))
    elif fault.kind == "surplus":
        name = stem + fault.path.partition(".*")[0] if fault.path else stem[:-1]
        yield Finding(
            "error",
            "config-dimension",
            f"stored, but past the config's number of {'experts' if fault.path else 'layers'}",
            (name,),
        )
    elif names := tuple(_missing_names(fault, stock, stem, excused)):
        yield Finding("error", "mtp-incomplete" if mtp else "module-missing", _ABSENT, names)


def _missing_names(fault: Discrepancy, stock: Stock, stem: str, excused: Set[object]) -> Iterator[str]:
    section, path = fault.section, fault.path
    if not path:
        if not any((*section, part, None) in excused for part in stock.expected.sections[section]):
            yield stem[:-1]
    elif "*" not in path:
        if (*section, path, None) not in excused:
            yield "lm_head" if path == "lm_head" else stem + path
    elif not any(
        (*section, f"{path.partition('*')[0]}{stack}", None) in excused for stack in ("gate_up_proj", "down_proj")
    ):
        siblings = [part for part in stock.expected.sections[section] if "*" in part]
        for expert in set(range(stock.expected.experts)) - stock.experts.get((section, path), set()):
            whole = not any(expert in stock.experts.get((section, part), ()) for part in siblings)
            if (*section, path, expert) not in excused:
                yield stem + (path.rpartition(".")[0] if whole else path).replace("*", str(expert))


def _stem(stock: Stock, section: Section) -> str:
    """How this checkpoint would start the names in a section."""
    mtp, layer = section
    if mtp and not stock.family.trailing_mtp:
        prefix = "mtp."
    else:
        prefixes = (
            m.place.prefix for m in stock.checkpoint.modules.values() if m.place.layer is not None and not m.place.mtp
        )
        prefix = next(prefixes, "model.")
    return prefix if layer is None else f"{prefix}layers.{layer}."


def _mtp_declaration(checkpoint: Checkpoint) -> Iterator[Finding]:
    family = checkpoint._family
    if not family or not (key := family.mtp_key):
        return
    stated, stored = count(checkpoint._settings, key), mtp_depth(family, checkpoint._mtp)
    subject = (checkpoint._base.config_name,)
    if stated and not stored:
        yield Finding(
            "warning", "mtp-absent", f"declares an MTP head ({key} is {stated}), but no file holds one", subject
        )
    elif stated != stored:
        said = f"is {checkpoint._settings[key]!s:.20}" if key in checkpoint._settings else "is absent"
        yield Finding(
            "warning", "mtp-undeclared", f"{key} {said}, while the tensors hold an MTP head of depth {stored}", subject
        )


def _odd_ones_out(checkpoint: Checkpoint) -> Iterator[Finding]:
    """What no blueprint lists, but the peers in other layers show: biases, and the blocks of a vision tower."""
    if not checkpoint._family:
        return
    modules = [module for module in checkpoint.modules.values() if module.place.expert is None]
    linear = [module for module in modules if module.role in roles.PROJECTIONS]
    biased = Counter((m.place.path, "bias" in m.parts) for m in linear)
    for module in linear:
        if "bias" not in module.parts and biased[module.place.path, True] >= biased[module.place.path, False]:
            yield Finding("error", "tensor-missing", "lacks the bias that its peers have", (module.name,))

    tower = [name for module in modules if module.role == roles.VISION for name in module.tensors]
    settings = checkpoint.config.get("vision_config")
    if not isinstance(settings, dict):
        return
    if not tower:
        text = "describes a vision tower that no file holds; serve it with --language-model-only"
        yield Finding("warning", "module-missing", text, (checkpoint._base.config_name,))
    in_blocks = [match for name in tower if (match := _VISION_BLOCK.fullmatch(name))]
    # Only what every block has, however it is quantized.
    kinds = {
        (match[1], match[2]) for match in in_blocks if match[2].endswith((".bias", "norm1.weight", "norm2.weight"))
    }
    wanted = {
        f"{head}{number}{tail}" for head, tail in kinds for number in range(min(count(settings, "depth"), 10_000))
    }
    weightless = {m.name for m in modules if m.role == roles.VISION and m.parts.keys() == {"bias"}}
    if lost := wanted - set(tower) | {f"{name}.weight" for name in weightless}:
        yield Finding("error", "module-missing", _ABSENT, tuple(lost))
