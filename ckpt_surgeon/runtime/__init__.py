"""Running a model, one layer at a time. This is the only package that imports torch.

From the files upwards:

    reading, decoding   a module's stored bytes as a torch tensor on the device
    placement           which parameter of transformers' model each stored tensor fills
    weights             filling and emptying parameters, with `tables` for embeddings and `activations` for rounding
    network             transformers' model without weights, and its layers
    forward             all windows through one layer, then through the next, with `states` between them
    head, mtp           from the last states to logits and to drafts
    prediction          one model's run over a text
    evaluation          `eval`, from `windows` to `scores`
    calibration/        rounding with error feedback
    sensitivity/        what each scheme costs in each layer, for `fit`
"""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ckpt_surgeon.core.text import Texts
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.paths import user_path

if TYPE_CHECKING:
    from ckpt_surgeon.runtime.evaluation import Model

AdvanceShare = Callable[[float], object]  # is told each share of a run that is done; the shares add up to 1


def require_libraries() -> None:
    """Call this before importing any other module of this package."""
    if not all(find_spec(library) for library in ("torch", "transformers")):
        raise SurgeonError('Running a model needs the eval extra. In a clone of ckpt-surgeon: pip install ".[eval]"')


def evaluate(
    reference: "Model",
    *candidates: "Model",
    text: Texts | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    device: str = "auto",
    dtype: str | None = None,
    weights_only: bool = False,
    drafts: int = 0,
    by_layer: bool = False,
    save_reference: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """The report that `eval --json` prints. A model is a folder, a Hub id or a Checkpoint, which need not be saved."""
    require_libraries()
    from ckpt_surgeon.runtime.evaluation import Evaluation, Settings

    settings = Settings(
        text=text,
        context=context,
        max_tokens=max_tokens,
        device=device,
        dtype=dtype,
        weights_only=weights_only,
        drafts=drafts,
        by_layer=by_layer,
        save_reference=None if save_reference is None else user_path(save_reference),
    )
    return Evaluation(reference, candidates, settings).run()
