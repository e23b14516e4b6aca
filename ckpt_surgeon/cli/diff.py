from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from math import inf, isnan
from typing import TYPE_CHECKING, Any

import click

from ckpt_surgeon.cli.console import json_option, progress, say, say_json, table
from ckpt_surgeon.cli.options import SRC, jobs_option

if TYPE_CHECKING:
    from ckpt_surgeon.analysis.diff import Difference

_WORST, _CONFIG_LINES = 10, 20


@click.command("diff", short_help="Compare two checkpoints module by module, across formats.")
@click.argument("a", type=SRC, metavar="A")
@click.argument("b", type=SRC, metavar="B")
@jobs_option
@json_option
def command(a: str, b: str, jobs: int | None, as_json: bool) -> int:
    """Show what was added, removed or changed from A to B, with the relative error of the decoded values.

    'repacked' means the same codes in another format. Exits 1 if anything differs.

    \b
    Example:
      ckpt-surgeon diff ./model-int4 ./model-int4fp8
    """
    from ckpt_surgeon.analysis.diff import config_differences, diff, pairs
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    first, second = open_checkpoint(a), open_checkpoint(b)
    matched = pairs(first, second)
    with progress("Comparing", sum(ours.nbytes for ours, theirs in matched if ours and theirs)) as advance:
        modules = sorted(diff(matched, jobs, advance), key=_badness, reverse=True)
    differing = [module for module in modules if module.status != "identical"]
    config, groups = config_differences(first.config, second.config), _by_role(modules)
    if as_json:
        identical = not (differing or config)
        say_json({"identical": identical, "roles": groups, "modules": [asdict(m) for m in differing], "config": config})
    else:
        _show(groups, differing, config)
    return int(bool(differing or config))


def _badness(module: Difference) -> tuple[bool, float]:
    """Identical modules come last, and those that cannot be compared first."""
    return module.status != "identical", inf if module.error is None or isnan(module.error) else module.error


def _by_role(worst_first: list[Difference]) -> list[dict[str, Any]]:
    groups: dict[object, Difference] = {}
    counts: Counter[object] = Counter()
    for module in worst_first:
        key = (module.role, module.status, module.a, module.b)
        groups.setdefault(key, module)
        counts[key] += 1
    return [
        {"role": m.role, "status": m.status, "a": m.a, "b": m.b, "modules": counts[key], "worst_error": m.error}
        for key, m in groups.items()
    ]


def _percent(error: float | None) -> str:
    return "" if error is None else "NaN" if isnan(error) else f"{100 * error:.3g}%"


def _show(groups: list[dict[str, Any]], differing: list[Difference], config: list[dict[str, Any]]) -> None:
    rows = [
        [g["role"], g["status"], g["a"] or "-", g["b"] or "-", f"{g['modules']:,}", _percent(g["worst_error"])]
        for g in groups
    ]
    table([["Role", "Status", "A", "B", "Modules", "Worst error"], *rows], "<<<<>>")
    measured = [[m.name, _percent(m.error)] for m in differing if m.error is not None]
    unmatched = [[m.name, m.status] for m in differing if m.error is None]
    for title, lines in (("Worst modules", measured), ("Not comparable", unmatched)):
        if lines:
            say()
            table([[f"{title} ({min(len(lines), _WORST)} of {len(lines):,})", ""], *lines[:_WORST]], "<>")
    if config:
        say()
        rows = [[c["key"], *(_short(c[side]) for side in "ab")] for c in config[:_CONFIG_LINES]]
        table([[f"Config ({len(rows)} of {len(config):,})", "A", "B"], *rows], "<<<")
    if not differing and not config:
        say("The checkpoints are identical.")


def _short(value: object) -> str:
    text = "-" if value is None else json.dumps(value)
    return text if len(text) <= 30 else f"{text[:27]}..."
