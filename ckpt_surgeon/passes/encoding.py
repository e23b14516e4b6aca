"""Quantizing fused groups here, as several passes do."""

from collections.abc import Iterable, Sequence

from ckpt_surgeon.analysis.error import sampled_error
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module, fused_groups
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.scheme import FP8_BLOCK, FP8_CHANNEL, Scheme


class Encoded:
    """The new modules, and what to tell the user and the manifest about them."""

    def __init__(self, modules: Iterable[Module], scheme: Scheme, dtype: str) -> None:
        self.modules: list[Module] = []
        by_role: dict[str, list[tuple[Module, Module]]] = {}
        ragged: list[str] = []
        for group in fused_groups(modules):
            # vLLM quantizes activations in whole blocks, and cannot fuse parts that end inside one.
            fits = scheme != FP8_BLOCK or not any(side % 128 for module in group for side in module.shape)
            ragged += [module.name for module in group if not fits]
            for module in group:
                self.modules.append(weights.encode(module, scheme if fits else FP8_CHANNEL, dtype))
                by_role.setdefault(module.place.title, []).append((module, self.modules[-1]))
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


def _labels(pairs: Sequence[tuple[Module, Module]]) -> str:
    return " and ".join(sorted({new.label for _, new in pairs}))
