"""A checkpoint with transformers' reading of its config and tokenizer. No code that comes with it is run."""

import os
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from ckpt_surgeon.checkpoint import Checkpoint, is_known_drafter
from ckpt_surgeon.core.config import with_quantization
from ckpt_surgeon.core.dtypes import TORCH_NAMES
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.arithmetic import TORCH_DTYPES
from ckpt_surgeon.runtime.failures import explained
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.storage.read.opening import open_checkpoint

_TOKENIZER_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken")
_LARGEST_TOKENIZER_FILE = 128 << 20


@dataclass(frozen=True)
class ModelSource:
    """A model whose headers have been read, and whose weights have not."""

    checkpoint: Checkpoint
    config: Any  # without the quantization, since transformers gets decoded weights

    @classmethod
    def open(cls, source: str | os.PathLike[str] | Checkpoint) -> "ModelSource":
        if not isinstance(source, Checkpoint) and user_path(source).is_file():
            raise SurgeonError(
                f"{source} is one file. Give a model's folder, with its config and tokenizer. "
                "A saved reference goes first, and a text is given as `text`."
            )
        checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source)
        name = checkpoint.label
        if is_known_drafter(checkpoint):
            raise SurgeonError(
                f"{name} is a drafter, which runs only beside its target. It cannot be scored or calibrated."
            )
        for module in checkpoint.modules.values():
            if module.flaw and not module.place.mtp:
                raise SurgeonError(f"{name}: {module.name}: {module.flaw.text}. Run 'ckpt-surgeon check' on it.")
        settings = deepcopy(with_quantization(checkpoint.config, None))
        model_type = settings.get("model_type")
        if not isinstance(model_type, str):
            raise SurgeonError(f"{name} has no config.json with a model_type, so transformers cannot run it.")
        if model_type not in transformers.CONFIG_MAPPING:
            if "auto_map" in settings:
                raise SurgeonError(f"{name} needs its own Python code, which is never run.")
            raise SurgeonError(f"{name}: transformers {transformers.__version__} has no model type '{model_type}'.")
        with explained(name, "read its config"):
            config_class: Any = transformers.CONFIG_MAPPING[model_type]
            return cls(checkpoint, config_class.from_dict(config_class._decode_special_floats(settings)))

    @property
    def name(self) -> str:
        return self.checkpoint.label

    @property
    def dtype(self) -> torch.dtype:
        """The embedding's. Where that has a name that is not known here, the largest unquantized weight's."""
        checkpoint = self.checkpoint
        if checkpoint.embedding is None:
            plain = (module for module in checkpoint.modules.values() if not module.scheme.quantized)
            weights = [tensor for module in plain for tensor in module.parts.values() if tensor.dtype in TORCH_NAMES]
            if weights:
                return TORCH_DTYPES[max(weights, key=lambda tensor: tensor.size).dtype]
        return TORCH_DTYPES[checkpoint.dtype]

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def state_width(self) -> int:
        """The values that pass between two layers for each token. Hyper-connections keep several streams of them."""
        config = self.text_config
        streams = getattr(config, "hc_count", None) or getattr(config, "hc_mult", None) or 1
        return int(config.hidden_size * streams)

    @property
    def model_class(self) -> Any:
        if type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        is_causal = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        # Models that listen, such as Voxtral, are listed only as the latter.
        listens = not is_causal and self.text_config is not self.config
        return transformers.AutoModelForSeq2SeqLM if listens else transformers.AutoModelForCausalLM

    def tokenizer(self) -> Any:
        checkpoint = self.checkpoint
        with explained(self.name, "read its tokenizer"), TemporaryDirectory() as copies:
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
                raise SurgeonError(f"{self.name} has no tokenizer files. Copy them from the model it was made of.")
        return tokenizer
