"""Sigma against depth, as a picture."""

from pathlib import Path
from typing import TYPE_CHECKING

from ckpt_surgeon.analysis.sigma import Audit, Measurement
from ckpt_surgeon.cli.console import printable
from ckpt_surgeon.cli.plots import save_figure
from ckpt_surgeon.errors import SurgeonError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 8
_BLUE, _RED, _ORANGE, _GREEN = "#3b6ea5", "#c0392b", "#e69f00", "#1b9e77"


def check_panels(audit: Audit) -> None:
    if len(audit.peer_groups) > _MOST_PANELS:
        raise SurgeonError(
            f"--plot draws at most {_MOST_PANELS} families of tensors; --match gives {len(audit.peer_groups)}."
        )


def draw(audit: Audit, sigma_after: dict[str, float], title: str, path: Path) -> None:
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
