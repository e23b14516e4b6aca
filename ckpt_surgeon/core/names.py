"""Saying many module names briefly, and choosing modules by role or glob."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import translate

from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import ROLES
from ckpt_surgeon.errors import SurgeonError, suggestion

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")


def starred(name: str) -> str:
    """The glob that a name shares with its peers in other layers and experts."""
    return _NUMBER.sub("*", name)


def patterns(names: Iterable[str]) -> dict[str, int]:
    """Globs with counts. A name with few peers stands for itself."""
    peers: dict[str, list[str]] = {}
    for name in names:
        peers.setdefault(starred(name), []).append(name)
    counts: Counter[str] = Counter()
    for glob, group in peers.items():
        counts.update(group if len(group) <= 2 else {glob: len(group)})
    return dict(sorted(counts.items()))


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts layer 2 before layer 10."""
    return [(len(piece) if index % 2 else 0, piece) for index, piece in enumerate(re.split(r"([0-9]+)", name))]


def some(names: Sequence[str], shown: int = 3) -> str:
    rest = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {rest:,} more" if rest > 0 else "")


def glob_matcher(glob: str) -> re.Pattern[str]:
    """Matches a whole name, or its end from a dot on."""
    return re.compile(rf"(?:.*\.)?{translate(glob)}")


def select(modules: Iterable[Module], selectors: str | Sequence[str]) -> list[Module]:
    """The modules that match any selector: a role in the trunk, `mtp`, `mtp:ROLE`, or a glob on names."""
    modules = list(modules)
    chosen: set[str] = set()
    if not (selectors := listed(selectors)):
        raise SurgeonError("Nothing is selected. Name a role or a glob.")
    for selector in selectors:
        matches = _matching(modules, selector)
        if not matches:
            roles = dict.fromkeys(f"mtp:{m.role}" if m.place.mtp else m.role for m in modules)
            trunk = ", ".join(role for role in roles if ":" not in role)
            globs = {starred(m.name) for m in modules} | {f"*.{m.place.path}" for m in modules}
            known = [*roles, *sorted(globs), *["mtp"] * any(m.place.mtp for m in modules)]
            raise SurgeonError(f"'{selector}' matches no module.{suggestion(selector, known)} Roles here: {trunk}.")
        chosen.update(module.name for module in matches)
    return [module for module in modules if module.name in chosen]


def listed(selectors: str | Sequence[str]) -> list[str]:
    texts = [selectors] if isinstance(selectors, str) else selectors
    return [piece.strip() for text in texts for piece in text.split(",") if piece.strip()]


_ROLE_SPELLINGS = {spelling: role for role in ROLES for spelling in (role, role.removesuffix("s"), f"{role}s")} | {
    "experts": "routed-experts",
    "head": "lm-head",
}


def _matching(modules: list[Module], selector: str) -> list[Module]:
    if selector == "mtp":
        return [module for module in modules if module.place.mtp]
    in_mtp = selector.startswith("mtp:")
    if role := _ROLE_SPELLINGS.get(selector.removeprefix("mtp:").replace("_", "-")):
        in_mtp = in_mtp or role == "mtp-projection"
        return [module for module in modules if module.role == role and module.place.mtp == in_mtp]
    match = glob_matcher(selector).match
    return [module for module in modules if match(module.name) or match(f"{module.name}.{module.weight_part}")]
