"""A stored LM head that the config tells engines to replace with the embedding."""

from collections.abc import Iterator

import numpy as np

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.core.tensor import Tensor, band_rows, spans


def tied_head_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    head, embedding = checkpoint.lm_head, checkpoint.embedding
    is_declared_tied = checkpoint.is_tied or checkpoint.settings.get("tie_word_embeddings")
    if not is_declared_tied or not head or not embedding or head.scheme.quantized or embedding.scheme.quantized:
        return
    if not have_same_values(head.weight, embedding.weight):
        # Loaders that go by the top level of the config are not misled by text_config alone.
        severity: Severity = "error" if checkpoint.family and checkpoint.is_tied else "warning"
        text = f"differs from {embedding.name}, although tie_word_embeddings is true"
        yield Finding(severity, "tied-head-differs", text, (head.name,))


def have_same_values(first: Tensor, second: Tensor) -> bool:
    """Exactly, or as nearly as a cast allows where the dtypes differ. It stops reading at the first difference."""
    if first.shape != second.shape:
        return False
    relative, absolute = (0.0, 0.0) if first.dtype == second.dtype else (2.0**-7, 2.0**-23)
    return all(
        np.allclose(first.floats(start, stop), second.floats(start, stop), relative, absolute, equal_nan=True)
        for start, stop in spans(first.height, band_rows(first.width))
    )
