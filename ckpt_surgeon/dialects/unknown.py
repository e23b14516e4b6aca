"""A quantization config that is carried along unread, or whose `quant_method` is lost or misspelt."""

from collections.abc import Iterator

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.dialects.dialect import Dialect

UNNAMED = "unnamed"
# A key that only one method's configs have, and that method.
_TYPICAL_KEYS = {
    "config_groups": "compressed-tensors",
    "packing_format": "auto-round",
    "zero_point": "awq",
    "desc_act": "gptq",
    "activation_scheme": "fp8",
}


class UnknownDialect(Dialect):
    is_present = True
    is_understood = False
    is_convertible = False

    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config)
        self.name = name

    @property
    def intended_method(self) -> str | None:
        """The method that a config without a usable `quant_method` was plainly written for."""
        if self.name == UNNAMED:
            return next((method for key, method in _TYPICAL_KEYS.items() if key in self.config), None)
        respelt = self.name.lower().replace("_", "-")
        return respelt if respelt != self.name and respelt in _TYPICAL_KEYS.values() else None

    def findings(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        subject, codecs = (checkpoint.base.config_name,), {m.scheme.codec for m in checkpoint.modules.values()}
        if not any(codec.quantized for codec in codecs):
            text = f"declares quantization ({self.name:.60}), but no tensor is quantized"
            yield Finding("error", "scheme-mismatch", text, subject)
        elif self.intended_method:
            text = f"its quant_method is absent or misspelt, and should be {self.intended_method}"
            yield Finding("error", "config-method", text, subject)
        elif self.name == UNNAMED and all(codec.understood for codec in codecs):
            yield Finding("error", "config-method", "its quantization config has no quant_method", subject)
        else:
            yield Finding(
                "note", "checks-skipped", f"Unknown quantization method ({self.name:.60}): skipped its config"
            )
