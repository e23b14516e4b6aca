"""The report of `eval` as a picture: the error after each layer, and KL against size."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from ckpt_surgeon.cli.console import printable
from ckpt_surgeon.cli.plots import LONGEST_LABEL, save_figure


def draw(report: dict[str, Any], path: Path) -> None:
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
