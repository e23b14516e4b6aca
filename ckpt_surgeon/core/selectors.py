"""Choosing modules by role, glob or range of layers. docs/quantize.md gives the syntax."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from math import inf
from typing import NamedTuple

from ckpt_surgeon.core import roles
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import glob_matcher, some, starred
from ckpt_surgeon.errors import SurgeonError, suggestion

Selectors = str | Sequence[str]

_ROLE_SPELLINGS = {
    **{spelling: role for role in roles.ROLES for spelling in (role, role.removesuffix("s"), f"{role}s")},
    "experts": roles.EXPERTS,
    "head": roles.LM_HEAD,
}
_LAYER_RANGE = re.compile(
    r"(?P<before>(?:.*\.)?layers\.)(?P<first>[0-9]{1,9})(?P<dash>-(?P<last>[0-9]{1,9})?)?"
    r"(?:(?P<after>\..+)|:(?P<role>.+))?"
)


class Selection(NamedTuple):
    modules: list[Module]
    excluded: list[Module]  # all that an exclusion names, whether or not another selector does
    remarks: list[Remark]


def listed(selectors: Selectors) -> list[str]:
    """One selector an item, since a text may join several with commas."""
    texts = [selectors] if isinstance(selectors, str) else selectors
    return [piece.strip() for text in texts for piece in text.split(",") if piece.strip()]


def select(modules: Iterable[Module], selectors: Selectors) -> Selection:
    """The modules that match any selector and no exclusion. Exclusions alone are taken from all modules."""
    modules, selectors = list(modules), listed(selectors)
    if not selectors:
        raise SurgeonError("Nothing is selected. Name a role or a glob.")
    included: dict[str, list[Module]] = {}
    excluded: dict[str, Module] = {}
    for selector in selectors:
        # A name may itself start with "!", and then the selector means that name.
        if selector.startswith("!") and not _matching_glob(modules, selector):
            excluded |= {module.name: module for module in _to_exclude(modules, selector[1:].strip())}
        else:
            included[selector] = _required(modules, selector)

    names = {module.name for matches in (included.values() or [modules]) for module in matches} - excluded.keys()
    if not names:
        raise SurgeonError(f"'{','.join(selectors)}' excludes every module that it selects.")
    remarks = []
    for selector, matches in included.items():
        if in_head := [module.name for module in _in_mtp_head_by_number(selector, matches) if module.name in names]:
            remarks.append(
                Remark.warning(
                    f"'{selector}' also selects the MTP head ({some(in_head, 1)}), whose layers have numbers too. "
                    "Add the selector '!mtp' to leave it out."
                )
            )
    return Selection([module for module in modules if module.name in names], list(excluded.values()), remarks)


def _to_exclude(modules: list[Module], selector: str) -> list[Module]:
    """A role may be absent, so that one recipe serves several models. A glob that matches nothing is a mistake."""
    if not selector:
        raise SurgeonError("A '!' must be followed by what to exclude, as in '!mtp'.")
    if selector == "mtp" or _role_named(selector.removeprefix("mtp:")):
        return matching(modules, selector)
    return _required(modules, selector)


def _required(modules: list[Module], selector: str) -> list[Module]:
    if matches := matching(modules, selector):
        return matches
    trunk_roles = list(dict.fromkeys(module.role for module in modules if not module.place.mtp))
    head_roles = list(dict.fromkeys(f"mtp:{module.role}" for module in modules if module.place.mtp))
    globs = {starred(module.name) for module in modules} | {f"*.{module.place.path}" for module in modules}
    known = [*trunk_roles, *head_roles, *sorted(globs)]
    if head_roles:
        known.append("mtp")
    # The name of a block, such as self_attn, is no module's whole name.
    is_parent = ":" not in selector and bool(matching(modules, f"{selector}.*"))
    hint = f" Did you mean '{selector}.*'?" if is_parent else suggestion(selector, known)
    layers = {module.place.layer for module in modules if module.place.layer is not None and not module.place.mtp}
    if layers and _LAYER_RANGE.fullmatch(selector):
        hint += f" The layers are numbered {min(layers)} to {max(layers)}."
    raise SurgeonError(f"'{selector}' matches no module.{hint} Roles here: {', '.join(trunk_roles)}.")


def _role_named(word: str) -> str | None:
    return _ROLE_SPELLINGS.get(word.replace("_", "-"))


def matching(modules: list[Module], selector: str) -> list[Module]:
    if selector == "mtp":
        return [module for module in modules if module.place.mtp]
    if role := _role_named(selector.removeprefix("mtp:")):
        in_head = selector.startswith("mtp:") or role == roles.MTP_PROJECTION
        return [module for module in modules if module.role == role and module.place.mtp == in_head]
    # The glob comes first, since a name may itself look like a range.
    return _matching_glob(modules, selector) or _matching_range(modules, selector)


def _matching_glob(modules: list[Module], glob: str) -> list[Module]:
    pattern = glob_matcher(glob)
    # Text that every match holds in its name. Looking for it first spares the pattern most of the experts.
    literal = max(re.split(r"[*?]", glob.partition("[")[0]), key=len).rpartition(".")[0]
    return [module for module in modules if literal in module.name and _is_match(pattern, module)]


def _is_match(pattern: re.Pattern[str], module: Module) -> bool:
    return bool(pattern.match(module.name) or pattern.match(f"{module.name}.{module.weight_part}"))


def _matching_range(modules: list[Module], selector: str) -> list[Module]:
    """The modules that `layers.4-7`, `layers.4-`, `layers.4-7.GLOB` or `layers.4-7:ROLE` matches."""
    parsed = _LAYER_RANGE.fullmatch(selector)
    if not parsed:
        return []
    first = int(parsed["first"])
    last: float = first
    if parsed["dash"]:
        last = int(parsed["last"]) if parsed["last"] else inf
    if last < first:
        raise SurgeonError(f"The range in '{selector}' runs backwards. Write the lower layer first.")
    role = _role_named(parsed["role"]) if parsed["role"] else None
    if parsed["role"] and not role:
        raise SurgeonError(f"'{parsed['role']}' in '{selector}' is no role.{suggestion(parsed['role'], roles.ROLES)}")

    pattern_for: Callable[[int], re.Pattern[str]] = cache(
        lambda layer: glob_matcher(f"{parsed['before']}{layer}{parsed['after'] or '.*'}")
    )
    in_head = "mtp" in parsed["before"].split(".")
    matches = []
    for module in modules:
        layer = module.place.layer
        if layer is None or not first <= layer <= last or module.place.mtp != in_head:
            continue
        # `layers` stands for the list of layers, whatever the checkpoint calls it.
        name = module.name.replace(f"{module.place.list_name}.{layer}.", f"layers.{layer}.", 1)
        if role in (None, module.role) and _is_match(pattern_for(layer), module._replace(name=name)):
            matches.append(module)
    return matches


def _in_mtp_head_by_number(selector: str, matches: list[Module]) -> list[Module]:
    """The modules of the MTP head that a glob matches only because of the number of their layer."""
    if "mtp" in selector:
        return []
    pattern, found = glob_matcher(selector), []
    for module in matches:
        layer = module.place.layer
        if module.place.mtp and layer is not None:
            renumbered = module._replace(name=module.name.replace(f"layers.{layer}.", "layers.NN.", 1))
            if not _is_match(pattern, renumbered):
                found.append(module)
    return found
