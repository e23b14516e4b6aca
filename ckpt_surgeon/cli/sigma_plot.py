"""Sigma against depth, as a picture."""

import os
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from ckpt_surgeon.analysis.sigma import Audit
from ckpt_surgeon.cli.console import printable
from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.write.destination import protect_inputs
from ckpt_surgeon.storage.write.stream import write_small

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 8


def check_place(path: Path, inputs: list[Inventory], output: Path | None) -> None:
    if path.suffix.lower() not in (".png", ".svg") or path.is_dir():
        raise SurgeonError(f"--plot takes a .png or .svg file, not {path}.")
    protect_inputs(path, inputs)
    if output and path.resolve().is_relative_to(output.resolve()):
        raise SurgeonError(f"The plot {path} would lie inside the output, which holds only what its manifest lists.")
    if not path.parent.is_dir():
        raise SurgeonError(f"{path.parent}: no such folder.")
    if not find_spec("matplotlib"):
        raise SurgeonError("--plot needs matplotlib: pip install matplotlib")


def draw(audit: Audit, after: dict[str, float], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    if len(audit.families) > _MOST_PANELS:
        raise SurgeonError(
            f"--plot draws at most {_MOST_PANELS} families of tensors; --match gives {len(audit.families)}."
        )
    figure = Figure(figsize=(9, 1 + 3.5 * len(audit.families)), layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    for row, (family, entries) in enumerate(audit.families.items(), 1):
        axes = figure.add_subplot(len(audit.families), 1, row)
        depth = [entry.layer or 0 for entry in entries]
        axes.plot(depth, [entry.sigma for entry in entries], "o-", color="#3b6ea5", markersize=4, label="sigma")
        axes.plot(
            depth,
            [e.baseline for e in entries],
            "--",
            color="gray",
            label="reference" if audit.against_reference else "median",
        )
        axes.plot(
            depth,
            [e.baseline * audit.threshold for e in entries],
            ":",
            color="#c0392b",
            label=f"threshold ({audit.threshold:g}x)",
        )
        for label, style, color, points in (
            ("outlier", "o", "#c0392b", [(e.layer or 0, e.sigma) for e in entries if e.flagged]),
            ("borderline", "o", "#e69f00", [(e.layer or 0, e.sigma) for e in entries if e.borderline]),
            ("after the fix", "D", "#1b9e77", [(e.layer or 0, after[e.name]) for e in entries if e.name in after]),
        ):
            if points:
                axes.plot([x for x, _ in points], [y for _, y in points], style, color=color, markersize=7, label=label)
        axes.set_title(printable(family), fontsize=10, parse_math=False)
        axes.set(xlabel="layer", ylabel="standard deviation", ylim=(0, 1.08 * axes.get_ylim()[1]))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        axes.legend(loc="lower center", ncols=6, fontsize=9)
    save_figure(figure, path)


def save_figure(figure: "Figure", path: Path) -> None:
    picture = BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    # By rename, in case the old file is a hard link to something else.
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        write_small(temporary, picture.getvalue())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
