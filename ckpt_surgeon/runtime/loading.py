"""Checkpoints in transformers: whole or not at all, and without running any code that comes with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ckpt_surgeon.analysis.summary import bytes_per_token
from ckpt_surgeon.core.dtypes import TORCH_NAMES
from ckpt_surgeon.engines.transformers_limits import transformers_obstacle
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.storage.read.opening import open_checkpoint
from ckpt_surgeon.units import counted


def _transformers() -> Any:
    if not all(map(find_spec, ("transformers", "accelerate"))):
        raise SurgeonError('eval needs its extra. In a clone of ckpt-surgeon, run: pip install ".[eval]"')
    return import_module("transformers")


@contextmanager
def blamed(source: str, action: str) -> Iterator[None]:
    """transformers and its quantizers raise every kind of exception for a checkpoint that they cannot use."""
    try:
        yield
    except SurgeonError:
        raise
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise SurgeonError(f"{source}: out of memory. Try a shorter --context, or --device cpu.") from None
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        if "trust_remote_code" in str(error):
            raise SurgeonError(f"{source} needs its own Python code, which eval never runs.") from None
        if "automatic conversion" in cause:  # Its text points to a log that nobody sees.
            cause = "tensors that it must fuse or decode are missing or misshapen"
        advice = "'ckpt-surgeon check' may tell why."
        if isinstance(error, ImportError):
            advice = "Install it, or decode the checkpoint first with 'ckpt-surgeon quantize --scheme bf16'."
        raise SurgeonError(f"{source}: transformers cannot {action}: {cause}. {advice}") from error


def choose_device(name: str) -> str:
    """A `device_map` for transformers."""
    if name == "auto":
        return "auto" if torch.cuda.is_available() else "cpu"
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if (device := "cuda:0" if name == "cuda" else name) not in known:
        raise SurgeonError(f"There is no device '{name}' here. Choose from auto, {', '.join(known)}.")
    return device


@dataclass(frozen=True)
class Source:
    """A model whose configuration has been read, and whose weights have not."""

    name: str
    location: dict[str, Any]
    config: Any
    dtype: torch.dtype
    nbytes: int
    bytes_per_token: int

    @classmethod
    def open(cls, name: str) -> "Source":
        transformers = _transformers()
        if Path(name).is_file():
            raise SurgeonError(f"{name} is one file. eval needs the folder, with its config and tokenizer.")
        checkpoint = open_checkpoint(name)
        # Where transformers decodes weights while it loads them, it passes over a missing scale in silence.
        for module in checkpoint.modules.values():
            if module.flaw and not module.place.mtp:
                raise SurgeonError(f"{name}: {module.name}: {module.flaw.text}. Run 'ckpt-surgeon check' on it.")
        if obstacle := transformers_obstacle(checkpoint):
            raise SurgeonError(f"{name}: transformers cannot load {obstacle}. Score its 'quantize --scheme bf16' copy.")
        path, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
        location = {"pretrained_model_name_or_path": path, "revision": revision or "main", "trust_remote_code": False}
        with blamed(name, "read its config"):
            config = transformers.AutoConfig.from_pretrained(**location)
        dtype = getattr(torch, TORCH_NAMES[checkpoint.dtype])
        return cls(name, location, config, dtype, checkpoint.nbytes, bytes_per_token(checkpoint))

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def quantization(self) -> dict[str, Any]:
        declared = getattr(self.config, "quantization_config", None)
        return declared or getattr(self.text_config, "quantization_config", None) or {}

    def check_libraries(self, device: str) -> None:
        """Some formats need their own library. Better to learn that before the reference has run for an hour."""
        quantizers = import_module("transformers.quantizers").AutoHfQuantizer
        with blamed(self.name, "load it"):
            if self.quantization and quantizers.supports_quant_method(self.quantization):
                quantizer = quantizers.from_config(deepcopy(self.quantization), pre_quantized=True)
                quantizer.validate_environment(device_map={"": "cuda:0" if device == "auto" else device})

    def tokenizer(self) -> Any:
        with blamed(self.name, "read its tokenizer"):
            tokenizer = _transformers().AutoTokenizer.from_pretrained(**self.location)
            # Without files, transformers makes up a tokenizer that has only special tokens.
            if tokenizer.get_vocab().keys() <= {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}:
                raise SurgeonError(f"{self.name} has no tokenizer files. Copy them from the model it was made of.")
        return tokenizer

    def load(self, device: str, dtype: torch.dtype, weights_only: bool) -> Any:
        transformers = _transformers()
        vision = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        factory = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
        with blamed(self.name, "load it"):
            config = deepcopy(self.config)
            # On a GPU, Qwen's FP8 would fetch kernels from the Hub. Decoded, it is the same on every device.
            if self.quantization.get("quant_method") == "fp8":
                config.quantization_config = self.quantization | {"dequantize": True}
            model, report = factory.from_pretrained(
                **self.location,
                config=config,
                dtype=dtype,
                device_map=device,
                use_safetensors=True,
                attn_implementation=None,  # A config may name a kernel to download.
                ignore_mismatched_sizes=True,  # They are then reported by name.
                output_loading_info=True,
            )
        faults = {
            "missing": report["missing_keys"],
            "unexpected": [name for name in report["unexpected_keys"] if not self._is_mtp(name)],
            "misshapen": [name for name, *_ in report["mismatched_keys"]],
        }
        found = [f"{counted(len(names), f'{kind} tensor')} ({min(names)})" for kind, names in faults.items() if names]
        if found:
            raise SurgeonError(
                f"{self.name} loads with {' and '.join(found)}, so a score would mean nothing. "
                "Run 'ckpt-surgeon check' on it."
            )
        if weights_only:
            for module in model.modules():
                module.quantization_enabled = False  # compressed-tensors' switch; the weights are rounded already.
        return model

    def _is_mtp(self, name: str) -> bool:
        """transformers has no place for an MTP head, be it `mtp.*` or a layer after the last."""
        trailing = getattr(self.text_config, "num_nextn_predict_layers", None)
        return locate(name, self.text_config.num_hidden_layers if trailing else None).mtp
