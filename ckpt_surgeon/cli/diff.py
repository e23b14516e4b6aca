import json
from math import isnan
from typing import Any

import click

from ckpt_surgeon.cli.console import json_option, progress, say, say_json, table
from ckpt_surgeon.cli.options import SRC, jobs_option

_MODULES_SHOWN, _CONFIG_KEYS_SHOWN = 10, 20


@click.command("diff", short_help="Compare two checkpoints module by module, across formats.")
@click.argument("a", type=SRC, metavar="A")
@click.argument("b", type=SRC, metavar="B")
@jobs_option
@json_option
def command(a: str, b: str, jobs: int | None, as_json: bool) -> int:
    """Show what was added, removed or changed from A to B, with the relative error of the decoded values.

    The error is the distance from A, so it does not say which side is more exact. 'repacked' means the same codes in
    another format. Exits 1 if anything differs.

    \b
    Example:
      ckpt-surgeon diff ./model-int4 ./model-int4fp8
    """
    from ckpt_surgeon.analysis import diff
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    first, second = open_checkpoint(a), open_checkpoint(b)
    matched = diff.pairs(first, second)
    with progress("Comparing", diff.bytes_to_compare(matched)) as advance:
        report = diff.report(first, second, matched, jobs, advance)
    if as_json:
        say_json(report)
    else:
        _show(report)
    return 0 if report["identical"] else 1


def _percent(error: float | None) -> str:
    if error is None:
        return ""
    return "NaN" if isnan(error) else f"{100 * error:.3g}%"


def _show(report: dict[str, Any]) -> None:
    rows = [
        [
            row["role"],
            row["status"],
            row["a"] or "-",
            row["b"] or "-",
            f"{row['modules']:,}",
            _percent(row["worst_error"]),
        ]
        for row in report["roles"]
    ]
    table([["Role", "Status", "A", "B", "Modules", "Worst error"], *rows], "<<<<>>")
    modules, config = report["modules"], report["config"]
    measured = [[module["name"], _percent(module["error"])] for module in modules if module["error"]]
    unmatched = [[module["name"], module["status"]] for module in modules if module["error"] is None]
    for title, lines in (("Worst modules", measured), ("Not comparable", unmatched)):
        if shown := lines[:_MODULES_SHOWN]:
            say()
            table([[f"{title} ({len(shown)} of {len(lines):,})", ""], *shown], "<>")
    if config:
        say()
        rows = [[entry["key"], _short(entry["a"]), _short(entry["b"])] for entry in config[:_CONFIG_KEYS_SHOWN]]
        table([[f"Config ({len(rows)} of {len(config):,})", "A", "B"], *rows], "<<<")
    if report["identical"]:
        say("The checkpoints are identical.")


def _short(value: object) -> str:
    text = "-" if value is None else json.dumps(value)
    return text if len(text) <= 30 else f"{text[:27]}..."
