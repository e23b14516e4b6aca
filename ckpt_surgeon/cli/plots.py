"""The plots of `eval`, `fit` and `audit-sigma`. matplotlib is an extra, so `check_place` is the first to import it."""

import os
from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpt_surgeon.analysis.sigma import Audit, Measurement
from ckpt_surgeon.cli.console import printable
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.paths import real_path
from ckpt_surgeon.storage.write.destination import protect_inputs, require_creatable
from ckpt_surgeon.storage.write.stream import write_whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


LONGEST_LABEL = 48  # in a legend
# The curve falls to 0 at the source's size, which a logarithmic axis cannot show.
_DECADES = 3
_MOST_PANELS = 8
_BLUE, _RED, _ORANGE, _GREEN = "#3b6ea5", "#c0392b", "#e69f00", "#1b9e77"


def check_place(path: Path, inputs: list[Inventory], output: Path | None) -> None:
    """Refuse, before any work is done, a plot that could not be written. This also imports matplotlib."""
    if path.suffix.lower() not in (".png", ".svg") or path.is_dir():
        raise SurgeonError(f"--plot takes a .png or .svg file, not {path}.")
    protect_inputs(path, inputs)
    if output and real_path(path).is_relative_to(real_path(output)):
        raise SurgeonError(f"The plot {path} would lie inside the output, which holds only what its manifest lists.")
    if not path.parent.is_dir():
        raise SurgeonError(f"{path.parent}: no such folder.")
    require_creatable(path, extra_name_bytes=0)
    _import_matplotlib()


def _import_matplotlib() -> None:
    """A plot goes to a file and needs no backend. The one that a notebook names may not even be installed here."""
    backend = os.environ.pop("MPLBACKEND", None)
    try:
        import_module("matplotlib")
    except ImportError:
        raise SurgeonError("--plot needs matplotlib: pip install matplotlib") from None
    except UnicodeDecodeError:
        raise SurgeonError("matplotlib cannot read its matplotlibrc file. Save that as UTF-8.") from None
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend


def save_figure(figure: "Figure", path: Path) -> None:
    picture = BytesIO()
    try:
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    except (RuntimeError, ValueError) as error:  # from its settings, such as LaTeX text on a machine without LaTeX
        raise SurgeonError(f"matplotlib cannot draw {path} ({error}). Check its matplotlibrc and variables.") from None
    write_whole(path, [picture.getvalue()])


def draw_eval(report: dict[str, Any], path: Path) -> None:
    """The error after each layer, and KL against size."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    figure = Figure(figsize=(11, 4.8), layout="constrained")
    by_layer, by_size = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    reference = report["reference"]
    handles: list[Any] = [*by_size.plot([reference["bytes"]], [0], "s", color="gray", clip_on=False)]
    labels = [f"{_label(reference['saved_from'] or reference['source'])} (reference)"]
    for number, result in enumerate(report["candidates"]):
        color, kl = f"C{number % 10}", result["kl"]
        errors = [row["error"] for row in result["by_layer"] or ()]
        by_layer.plot(range(-1, len(errors) - 1), errors, "o-", color=color, markersize=3)
        low, high = result["kl_interval"] or (kl, kl)
        handles.append(
            by_size.errorbar(result["bytes"], kl, [[kl - low], [high - kl]], fmt="o", color=color, capsize=3)
        )
        labels.append(_label(result["source"]))

    by_layer.set(
        title="Error of the hidden states", xlabel="after layer (-1 is the embedding)", ylabel="relative error"
    )
    by_layer.xaxis.set_major_locator(MaxNLocator(integer=True))
    by_layer.yaxis.set_major_formatter(PercentFormatter(1))
    by_size.set(title="KL against size", xlabel="size", ylabel="KL from the reference (nats), with 95% interval")
    by_size.xaxis.set_major_locator(MaxNLocator(6))
    by_size.xaxis.set_major_formatter(EngFormatter(unit="B"))
    for axes in (by_layer, by_size):
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=min(3, len(labels)), fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    save_figure(figure, path)


def _label(source: str) -> str:
    name = printable(source)
    return name if len(name) <= LONGEST_LABEL else f"...{name[-LONGEST_LABEL:]}"


def draw_fit(report: dict[str, Any], path: Path) -> None:
    """Predicted KL against size."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot()
    own = report | {"name": "this choice", "kl": report["predicted"]["kl"]}
    marked = [(own, "*", 14)] + [(point, "s", 7) for point in report["fixed_recipes"]]
    marked += [(point | {"name": release_title(point)}, "D", 7) for point in report["releases"]]
    curve = sorted((point["bytes"], point["kl"]) for point in (*report["curve"], own))
    floor = min([curve[0][1] / 10**_DECADES, *(point["kl"] for point, _, _ in marked if point["kl"])])
    if floor:
        axes.set_yscale("log")
    shown = [(nbytes, kl) for nbytes, kl in curve if kl >= floor]
    handles = axes.plot([nbytes for nbytes, _ in shown], [kl for _, kl in shown], ".-", color="gray")
    labels = ["the least KL at each size"]
    for point, marker, points in marked:
        handles += axes.plot([point["bytes"]], [max(point["kl"], floor)], marker, markersize=points)
        labels.append(printable(point["name"])[-LONGEST_LABEL:] + ("" if point["kl"] else " (KL 0)"))

    axes.set(xlabel="size of the tensors", ylabel="predicted KL from the source (nats)")
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.grid(alpha=0.25)
    for text in figure.legend(handles, labels, loc="outside lower center", ncols=3, fontsize=9).get_texts():
        text.set_parse_math(False)
    save_figure(figure, path)


def check_panels(audit: Audit) -> None:
    if len(audit.peer_groups) > _MOST_PANELS:
        raise SurgeonError(
            f"--plot draws at most {_MOST_PANELS} families of tensors; --match gives {len(audit.peer_groups)}."
        )


def draw_sigma(audit: Audit, sigma_after: dict[str, float], title: str, path: Path) -> None:
    """One panel for each group of peers. `sigma_after` holds the new sigma of each tensor that was rescaled."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 3.5 * len(audit.peer_groups)), layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    for row, (pattern, entries) in enumerate(audit.peer_groups.items(), 1):
        axes = figure.add_subplot(len(audit.peer_groups), 1, row)
        axes.set_title(printable(pattern), fontsize=10, parse_math=False)
        _draw_panel(axes, audit, entries, sigma_after)
    save_figure(figure, path)


def _draw_panel(axes: "Axes", audit: Audit, entries: list[Measurement], sigma_after: dict[str, float]) -> None:
    from matplotlib.ticker import MaxNLocator

    layers = [entry.layer or 0 for entry in entries]
    baselines = [entry.baseline for entry in entries]
    thresholds = [baseline * audit.threshold for baseline in baselines]
    axes.plot(layers, [entry.sigma for entry in entries], "o-", color=_BLUE, markersize=4, label="sigma")
    axes.plot(layers, baselines, "--", color="gray", label="reference" if audit.against_reference else "median")
    axes.plot(layers, thresholds, ":", color=_RED, label=f"threshold ({audit.threshold:g}x)")
    outliers = [(entry.layer or 0, entry.sigma) for entry in entries if entry.flagged]
    borderline = [(entry.layer or 0, entry.sigma) for entry in entries if entry.borderline]
    rescaled = [(entry.layer or 0, sigma_after[entry.name]) for entry in entries if entry.name in sigma_after]
    for label, marker, color, points in (
        ("outlier", "o", _RED, outliers),
        ("borderline", "o", _ORANGE, borderline),
        ("after the fix", "D", _GREEN, rescaled),
    ):
        if points:
            axes.plot([x for x, _ in points], [y for _, y in points], marker, color=color, markersize=7, label=label)
    axes.set(xlabel="layer", ylabel="standard deviation", ylim=(0, 1.08 * axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    axes.legend(loc="lower center", ncols=6, fontsize=9)


def release_title(point: dict[str, Any]) -> str:
    return f"release {point['name']}" + (" (usable part)" if point["partial"] else "")
