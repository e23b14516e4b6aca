"""Running a model, one layer at a time. This is the only package that imports torch.

From the files upwards:

    reading, decoding   a module's stored bytes as a torch tensor on the device
    placement           which parameter of transformers' model each stored tensor fills
    weights             filling and emptying parameters, with `tables` for embeddings and `activations` for rounding
    network             transformers' model without weights, and its layers
    forward             all windows through one layer, then through the next, with `states` between them
    head, mtp           from the last states to logits and to drafts
    evaluation          `eval`, from `text` and `windows` to `scores`
"""

from importlib.util import find_spec

from ckpt_surgeon.errors import SurgeonError


def require_libraries() -> None:
    """Call this before importing any other module of this package."""
    if not all(find_spec(library) for library in ("torch", "transformers")):
        raise SurgeonError('Running a model needs the eval extra. In a clone of ckpt-surgeon: pip install ".[eval]"')
