"""A checkpoint's config and tokenizer as transformers reads them, and its exceptions as refusals.

No code that comes with a checkpoint is run.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from ckpt_surgeon.checkpoint import Checkpoint, is_known_drafter
from ckpt_surgeon.core.config import with_quantization
from ckpt_surgeon.core.dtypes import TORCH_NAMES
from ckpt_surgeon.errors import SurgeonError, TransientError
from ckpt_surgeon.folder import files as small_files
from ckpt_surgeon.runtime.device import TORCH_DTYPES
from ckpt_surgeon.runtime.internals import parsed_config
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.storage.read.opening import open_checkpoint

_TOKENIZER_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken")
_LARGEST_TOKENIZER_FILE = 128 << 20


def open_runnable(source: str | os.PathLike[str] | Checkpoint) -> Checkpoint:
    """Open a checkpoint, and refuse one that transformers could not run, going by its headers and its config."""
    if not isinstance(source, Checkpoint) and user_path(source).is_file():
        raise SurgeonError(
            f"{source} is one file. Give a model's folder, with its config and tokenizer. "
            "A saved reference goes first, and a text is given as `text`."
        )
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source)
    checkpoint.require_not_tuned()
    name, model_type = checkpoint.label, checkpoint.config.get("model_type")
    if is_known_drafter(checkpoint):
        raise SurgeonError(f"{name} is a drafter, which runs only beside its model. It cannot be scored or calibrated.")
    for module in checkpoint.modules.values():
        if module.flaw and not module.place.mtp:
            raise SurgeonError(f"{name}: {module.name}: {module.flaw.text}. Run 'ckpt-surgeon check' on it.")
    if not isinstance(model_type, str):
        raise SurgeonError(f"{name} has no config.json with a model_type, so transformers cannot run it.")
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in checkpoint.config:
            raise SurgeonError(f"{name} needs its own Python code, which is never run.")
        raise SurgeonError(f"{name}: transformers {transformers.__version__} has no model type '{model_type}'.")
    read_config(checkpoint)
    return checkpoint


def read_config(checkpoint: Checkpoint) -> Any:
    """transformers' config, without the quantization, since the model gets decoded weights."""
    with explained(checkpoint.label, "read its config"):
        return parsed_config(with_quantization(checkpoint.config, None))


def text_config(checkpoint: Checkpoint) -> Any:
    """The part of `read_config` that is about the language model."""
    return read_config(checkpoint).get_text_config()


def model_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    # Models that listen, such as Voxtral, are listed only as the latter.
    listens = not is_causal and config.get_text_config() is not config
    return transformers.AutoModelForSeq2SeqLM if listens else transformers.AutoModelForCausalLM


def dtype_of(checkpoint: Checkpoint) -> torch.dtype:
    """The dtype of the embedding. If no module has that role, the dtype of the largest unquantized weight."""
    if checkpoint.embedding is None:
        plain = (module for module in checkpoint.modules.values() if not module.scheme.quantized)
        weights = [tensor for module in plain for tensor in module.parts.values() if tensor.dtype in TORCH_NAMES]
        if weights:
            return TORCH_DTYPES[max(weights, key=lambda tensor: tensor.size).dtype]
    return TORCH_DTYPES[checkpoint.dtype]


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    with explained(checkpoint.label, "read its tokenizer"), TemporaryDirectory() as copies:
        folder = checkpoint.base.source.path
        if folder is None or checkpoint.file_changes:  # on the Hub, or changed by a pass and not saved
            folder = Path(copies)
            for name, file in checkpoint.files.items():
                wanted = name.endswith(_TOKENIZER_SUFFIXES) and not name.endswith(".index.json")
                if wanted and Path(name).name == name and 0 < file.size <= _LARGEST_TOKENIZER_FILE:
                    (folder / name).write_bytes(file.read(0, file.size).data)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Without files, transformers makes up a tokenizer that has only special tokens.
        if tokenizer.get_vocab().keys() <= {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}:
            raise SurgeonError(f"{checkpoint.label} has no tokenizer files. Copy them from the model it was made of.")
    return tokenizer


def end_tokens(checkpoint: Checkpoint, tokenizer: Any) -> set[int]:
    """The tokens with which the model ends a text or a reply."""
    settings = small_files.settings(checkpoint, small_files.GENERATION)
    stated = [tokenizer.eos_token_id, checkpoint.settings.get("eos_token_id"), settings.get("eos_token_id")]
    return {token for each in stated for token in (each if isinstance(each, list) else [each]) if type(token) is int}


def first_words(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


@contextmanager
def explained(source: str, action: str, smaller: str = "`context`") -> Iterator[None]:
    """Turn any exception into a refusal that names the source. transformers raises all kinds for a bad checkpoint."""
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
