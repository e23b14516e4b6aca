"""What all plots share: where one may be written, and writing it."""

import os
from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from ckpt_surgeon.core.inventory import Inventory
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.paths import real_path
from ckpt_surgeon.storage.write.destination import protect_inputs, require_creatable
from ckpt_surgeon.storage.write.single_file import write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LONGEST_LABEL = 48  # in a legend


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
