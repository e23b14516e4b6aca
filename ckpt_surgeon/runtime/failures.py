"""The exceptions of torch and transformers, as refusals."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ckpt_surgeon.errors import SurgeonError, TransientError


def first_words(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


@contextmanager
def explained(source: str, action: str, smaller: str = "`context`") -> Iterator[None]:
    """transformers raises every kind of exception for a checkpoint that it cannot use."""
    try:
        yield
    except SurgeonError as error:
        if str(error).startswith(source):
            raise
        kind = TransientError if isinstance(error, TransientError) else SurgeonError
        raise kind(f"{source}: {error}") from None
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise SurgeonError(f"{source}: out of memory. Lower {smaller}, or try another `device`.") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # a failure of the file system, and no fault of the checkpoint
            raise
        if "trust_remote_code" in str(error):
            raise SurgeonError(f"{source} needs its own Python code, which is never run.") from None
        advice = "Install it." if isinstance(error, ImportError) else "'ckpt-surgeon check' may tell why."
        raise SurgeonError(f"{source}: transformers cannot {action}: {first_words(error)}. {advice}") from error


def require_finite(values: torch.Tensor, where: str) -> None:
    if not values.isfinite().all():
        raise SurgeonError(f"{where} computes NaN or infinity. Run 'ckpt-surgeon check --values' on it.")
