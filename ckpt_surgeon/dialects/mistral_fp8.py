"""The FP8 config in Mistral's params.json: one scale for each linear layer, and no list of exclusions."""

from collections.abc import Sequence

from ckpt_surgeon.codecs.fp8 import FP8
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core.config import Config
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import PROJECTIONS, Place
from ckpt_surgeon.core.scheme import WHOLE, Scheme
from ckpt_surgeon.dialects.dialect import Dialect


def is_per_tensor(config: Config) -> bool:
    """The form in blocks leaves some layers in 16 bits without naming them, so it is not read."""
    return config.get("qformat_weight") == "fp8_e4m3" and config.get("qscheme_weight") in (None, "TENSOR")


class MistralFp8(Dialect):
    name = "mistral-fp8"
    is_present = True
    is_amendable = False
    takes_quantized_head = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        activations = "dynamic" if config.get("qscheme_act") == "NO_SCALES" else "static"
        self.default = Scheme(FP8, 8, "mistral", WHOLE, activations=activations)

    def lookup(self, name: str, place: Place) -> Scheme:
        return self.default if place.role in PROJECTIONS else FLOAT

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme == self.default
