"""Quantizing fused groups here, as several passes do."""

from collections.abc import Iterable, Sequence

from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.weights import sampled_error
from ckpt_surgeon.core.calibration import Calibration, Texts
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.scheme import CHANNEL, has_whole_blocks
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.texts.files import locations_of


class Encoded:
    """The new modules, and what to tell the user and the manifest about them."""

    def __init__(
        self,
        modules: Iterable[Module],
        encoding: Encoding,
        dtype: str,
        calibrated: bool = False,
        input_scales: bool = True,
    ) -> None:
        self.modules: list[Module] = []
        by_role: dict[str, list[tuple[Module, Module]]] = {}
        ragged: list[str] = []
        for group in fused_groups(modules):
            if calibrated:
                self.modules += weights.encode_later(group, encoding, dtype, input_scales)
                continue
            # vLLM quantizes activations in whole blocks, and cannot fuse parts that end inside one.
            fits = encoding.block[0] == 1 or all(has_whole_blocks(module.shape, encoding.block) for module in group)
            if not fits:
                ragged += [module.name for module in group]
            encoded = weights.encode(group, encoding if fits else per_channel(encoding), dtype)
            self.modules += encoded
            by_role.setdefault(group[0].place.title, []).extend(zip(group, encoded, strict=True))
        self.errors = {role: sampled_error(pairs) for role, pairs in by_role.items()}
        self.remarks = [
            Remark.note(f"{role}: quantized here to {_labels(pairs)}, relative error {100 * self.errors[role]:#.3g}%.")
            for role, pairs in by_role.items()
        ]
        if ragged:
            self.remarks.append(
                Remark.note(f"{some(ragged, 2)}: FP8 per channel, since the shape is no multiple of 128.")
            )

    @property
    def parameters(self) -> dict[str, object]:
        return {"relative_error": self.errors} if self.errors else {}


def calibration_of(text: Texts | None, tokens: int | None, device: str) -> Calibration | None:
    """From the parameters of a pass."""
    if text is None:
        if tokens is not None or device != "auto":
            raise SurgeonError(f"`{'device' if tokens is None else 'calibration_tokens'}` goes with `calibration`.")
        return None
    if tokens is not None and (type(tokens) is not int or tokens < 2):
        raise SurgeonError(f"`calibration_tokens` must be a whole number of at least 2, not {tokens!r}.")
    return Calibration(locations_of(text), tokens, device)


def per_channel(encoding: Encoding) -> Encoding:
    """What stands in where blocks of several rows cannot be used. Any other encoding stays."""
    return encoding._replace(block=CHANNEL) if encoding.block[0] > 1 else encoding


def _labels(pairs: Sequence[tuple[Module, Module]]) -> str:
    return " and ".join(sorted({new.label for _, new in pairs}))
