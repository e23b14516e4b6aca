"""Draw the README's plot, docs/granite.png, from the table for Granite in docs/methods.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

table = re.search(r"^\| Granite \| MB.*?\n\n", (DOCS / "methods.md").read_text(), re.MULTILINE | re.DOTALL)[0]
rows = [[cell.strip().replace("`", "") for cell in line.split("|")[1:4]] for line in table.strip().splitlines()[2:]]
points = {name: (float(size), float(kl)) for name, size, kl in rows}

figure = Figure(figsize=(7.5, 4), layout="constrained")
axes = figure.subplots()
axes.plot(*zip(*(point for name, point in points.items() if name.startswith("Calibrated")), strict=True), color="C0")
for name, point in points.items():
    is_ours = name.startswith(("Calibrated", "fit"))
    axes.plot(*point, "o" if is_ours else "s", color="C0" if is_ours else "C1")
    axes.annotate(name, point, xytext=(7, 1), textcoords="offset points")
axes.set(xlabel="Size in MB (the original has 2,670)", ylabel="KL from the original", yscale="log", xlim=(550, 1030))
axes.set_title("Granite 3.1 1B-A400M: ckpt-surgeon (blue) and other ways (orange)")
axes.set_yticks([0.02, 0.05, 0.1, 0.2, 0.4], ["0.02", "0.05", "0.1", "0.2", "0.4"])
axes.minorticks_off()
figure.savefig(DOCS / "granite.png", dpi=100)
