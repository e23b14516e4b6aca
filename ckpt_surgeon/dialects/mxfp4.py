"""gpt-oss's config: all routed experts are MXFP4, and nothing else is quantized."""

from collections.abc import Sequence

from ckpt_surgeon.codecs.mxfp4 import STACK
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.roles import EXPERTS, Place
from ckpt_surgeon.core.scheme import Scheme
from ckpt_surgeon.dialects.dialect import Dialect


class Mxfp4Dialect(Dialect):
    """vLLM does not read this config's `modules_to_not_convert`, so there is nothing to amend."""

    name = "mxfp4"
    is_present = True
    is_convertible = False
    takes_quantized_head = False

    def lookup(self, name: str, place: Place) -> Scheme:
        return STACK if place.role == EXPERTS else FLOAT

    def can_declare(self, scheme: Scheme, modules: Sequence[Module]) -> bool:
        return scheme == STACK

    def is_exempt(self, module: Module) -> bool:
        """Other families use this method's name for layouts of their own, which are only copied."""
        return not module.scheme.codec.understood or module.place.expert is not None
