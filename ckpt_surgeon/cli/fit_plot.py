"""The report of `fit` as a picture: predicted KL against size."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ckpt_surgeon.cli.console import printable
from ckpt_surgeon.cli.fit_tables import release_title
from ckpt_surgeon.cli.plots import LONGEST_LABEL, save_figure

# The curve falls to 0 at the source's size, which a logarithmic axis cannot show.
_DECADES = 3


def draw(report: dict[str, Any], path: Path) -> None:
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
    labels = ["the best choice at each size"]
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
