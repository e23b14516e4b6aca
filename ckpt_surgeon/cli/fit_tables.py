"""The report of `fit` as text."""

from typing import Any

from ckpt_surgeon.cli.console import say, table
from ckpt_surgeon.cli.inspect import memory_lines
from ckpt_surgeon.fitting.steps import ranges
from ckpt_surgeon.units import counted, size

_BUDGETS = {"size": "of tensors", "memory": "of memory", "per_token": "read in a step"}
_SMALL_KL = 1e-3


def show_choice(report: dict[str, Any]) -> None:
    _show_units(report["choices"])
    say()
    rows = [["", "Size", "Read in a step", "Predicted KL"]]
    own: dict[str, Any] = report | {"name": "this choice", "kl": report["predicted"]["kl"]}
    releases = [point | {"name": release_title(point)} for point in report["releases"]]
    for point in (own, *report["fixed_recipes"], *releases):
        rows.append([point["name"], size(point["bytes"]), size(point["bytes_per_step"]), f"{point['kl']:#.3g}"])
    table(rows, "<>>>")
    say()
    budget = report["budget"]
    limits = [f"{size(budget[key])} {name}" for key, name in _BUDGETS.items() if budget[key] is not None]
    drafts = f"; the bytes of a step include {counted(budget['drafts'], 'draft')}" if budget["drafts"] else ""
    lines = [["Budget", ", ".join(limits) + drafts], *(memory_lines(report["memory"]) if report["memory"] else [])]
    lines.append(["Text", report["text_read_as"]])
    lines.append(
        ["Measurements", f"{'the new ones are kept in' if report['measured_now'] else 'from'} {report['measurements']}"]
    )
    used = {choice["from"] for choice in report["choices"]}
    if unused := [point["name"] for point in report["releases"] if point["name"] not in used]:
        lines.append(["Releases", f"nothing is taken from {', '.join(unused)}"])
    if 0 < own["kl"] < _SMALL_KL:
        lines.append(["Prediction", "leaves out the noise of 16-bit arithmetic, which can be most of a KL this small"])
    table(lines, "<<")


def release_title(point: dict[str, Any]) -> str:
    return f"release {point['name']}" + (" (usable part)" if point["partial"] else "")


def _show_units(choices: list[dict[str, Any]]) -> None:
    """A line for each part of a layer and each scheme that it has somewhere."""
    groups: dict[tuple[str, str], dict[str, list[dict[str, Any]]]] = {}
    for choice in choices:
        scheme = f"{choice['scheme']} from {choice['from']}" if choice["from"] else choice["scheme"]
        groups.setdefault((choice["role"], choice["part"]), {}).setdefault(scheme, []).append(choice)
    rows = [["Role", "Part", "Scheme", "Size", "KL", "Layers"]]
    for (role, part), by_scheme in sorted(groups.items(), key=lambda item: (item[0][0].startswith("mtp"), item[0])):
        for scheme, units in sorted(by_scheme.items()):
            layers = ",".join(ranges(unit["layer"] for unit in units if unit["layer"] is not None))
            kl = f"{sum(unit['kl'] for unit in units):.2g}" if "kl" in units[0] else ""
            rows.append([role, part.rpartition(".")[2], scheme, size(sum(unit["bytes"] for unit in units)), kl, layers])
    table(rows, "<<<>><")


def show_score(report: dict[str, Any]) -> None:
    predicted, scored = report["predicted"], report["held_out"]
    interval = " ({:#.3g} to {:#.3g})".format(*scored["kl_interval"]) if scored["kl_interval"] else ""
    rows = [["", "Predicted", f"On {counted(scored['tokens'], 'held-out token')}"]]
    rows.append(["KL", f"{predicted['kl']:#.3g}", f"{scored['kl']:#.3g}{interval}"])
    rows.append(["Top-1 agreement", "", f"{scored['top1']:.1%}"])
    lost, before, after = predicted["mtp_acceptance_lost"], scored["mtp_acceptance_of_source"], scored["mtp_acceptance"]
    if None not in (lost, before, after):
        measured = f"{100 * (after - before):+.1f} points (from {before:.1%} to {after:.1%})"
        rows.append(["Change in MTP acceptance", f"{0 - 100 * lost:+.1f} points", measured])
    table(rows, "<<<")
