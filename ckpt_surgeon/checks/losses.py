"""The tensors that a checkpoint lacks, has in addition or has in fewer bits, next to its original."""

import re
from collections.abc import Iterator, Set
from functools import cached_property
from math import prod

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks import other_kinds
from ckpt_surgeon.checks.arrangement import holds_experts
from ckpt_surgeon.checks.twins import depth_of, in_layer, with_own_prefix
from ckpt_surgeon.checks.vision import vision_modules
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.catalogue import DROP, RESTORE
from ckpt_surgeon.core.config import GENERATING_CLASS
from ckpt_surgeon.core.dtypes import BITS, FLOATS
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import starred
from ckpt_surgeon.core.roles import Section

# Loaders compute these, so only some versions of transformers save them.
_COMPUTED = re.compile(r"\.(?:masked_bias|position_ids|causal_mask|att(?:n|ention)\.bias)$")
# Versions of transformers differ in these pieces of a name.
_CONTAINER = re.compile(r"(?<![^.])(?:transformer|vision_model)\.")


class TensorComparison:
    """Compares a checkpoint's modules with its original's. `dropped` names those removed on purpose."""

    def __init__(self, checkpoint: Checkpoint, original: Checkpoint, dropped: Set[str] = frozenset()) -> None:
        self.checkpoint, self.original, self.dropped = checkpoint, original, dropped

    @cached_property
    def _sections(self) -> list[tuple[dict[str, Module], dict[str, Module]]]:
        """For each layer and for what lies outside the layers: the checkpoint's modules and the original's, by kind."""
        checkpoint, original = self.checkpoint, self.original
        has_other_names = other_kinds.is_mlx(checkpoint) or any(other_kinds.unmerged_findings(checkpoint))
        if has_other_names or checkpoint.base.has_lost_files or checkpoint.base.native != original.base.native:
            return []
        own, theirs = _by_kind(checkpoint), _by_kind(original)
        is_as_deep, pairs = depth_of(checkpoint) == depth_of(original), []
        for (mtp, layer), modules in own.items():
            twins = theirs.get((mtp, layer), {})
            if layer is not None and not is_as_deep:
                # The numbers have changed, so the layer is held against one that is built most like it.
                layers = (twins for key, twins in theirs.items() if key[0] == mtp and key[1] is not None)
                twins = min(layers, key=lambda twins: len(twins.keys() ^ modules.keys()), default={})
                twins = {kind: in_layer(twin, layer) for kind, twin in twins.items()}
            pairs.append((modules, twins))
        return pairs

    @cached_property
    def pairs(self) -> list[tuple[Module, Module]]:
        """Each module with one of the original that is built like it. Routed experts are left out."""
        pairs = ((own[kind], theirs[kind]) for own, theirs in self._sections for kind in own.keys() & theirs.keys())
        return sorted((pair for pair in pairs if pair[0].role != roles.EXPERTS), key=lambda pair: pair[0].name)

    @cached_property
    def lost(self) -> list[Module]:
        """The original's modules that are absent, under the checkpoint's names. No whole tower or MTP head."""
        has_tower = bool(vision_modules(self.checkpoint))
        # A classifier has no LM head, and a tied one is only a copy.
        needs_head = self._generates and not self.original.is_tied
        return [
            with_own_prefix(twin, self.original, self.checkpoint)
            for own, theirs in self._sections
            for kind, twin in theirs.items()
            if kind not in own and self.dropped.isdisjoint((twin.name, starred(twin.name)))
            if (has_tower or twin.role != roles.VISION) and (needs_head or not twin.is_lm_head)
        ]

    @property
    def lost_biases(self) -> list[Module]:
        if self._differs_in_biases:
            return []
        return [own for own, twin in self.pairs if twin.bias and not own.bias and not own.flaw]

    @property
    def misnamed(self) -> list[tuple[Module, Module]]:
        """The pairs in which only one tensor's name ends in `.weight`. Loaders take it for another tensor."""
        pairs = (pair for pair in self.pairs if {*pair[0].parts, *pair[1].parts} == {"", "weight"})
        return [(own, twin) for own, twin in pairs if own.name.rpartition(".")[2] == twin.name.rpartition(".")[2]]

    @property
    def resized(self) -> list[tuple[Module, Module]]:
        """The pairs that differ in size, if no number in the config has changed and could explain that."""
        own, theirs = self.checkpoint.settings, self.original.settings
        if any(isinstance(value, int | list) and theirs.get(key, value) != value for key, value in own.items()):
            return []
        known = (pair for pair in self.pairs if pair[0].has_known_shape and pair[1].has_known_shape)
        return [pair for pair in known if prod(pair[0].shape) != prod(pair[1].shape) and pair[0].role != roles.VISION]

    @cached_property
    def added(self) -> list[Module]:
        """The modules that the original lacks. Of a layer's experts, one stands for all."""
        return [module for own, theirs in self._sections for kind, module in own.items() if kind not in theirs]

    @cached_property
    def surplus(self) -> list[Module]:
        """Those of the added modules for which the original's model has no place."""
        sides = (self.checkpoint.settings, self.original.settings)
        is_moe, was_moe = (any(value for key, value in settings.items() if "experts" in key) for settings in sides)
        if "auto_map" in self.checkpoint.config or not self._generates or is_moe != was_moe:
            return []
        parts = {(module.place.mtp, module.role == roles.VISION) for module in self.original.modules.values()}
        return [m for m in self.added if (m.place.mtp, m.role == roles.VISION) in parts and m.role != roles.LM_HEAD]

    def narrowed(self, only_chosen: bool) -> Iterator[tuple[Module, str, str]]:
        """Each module and part that is stored in fewer bits than in the original, with the original's dtype.

        With `only_chosen`, these are the parts for which the original chose more bits than its usual dtype has. Without
        it, they are all the others.
        """
        for own, twin in self.pairs:
            if own.scheme.quantized or twin.scheme.quantized:
                continue
            for part in own.parts.keys() & twin.parts.keys():
                now, before = own.parts[part].dtype, twin.parts[part].dtype
                if now in FLOATS and BITS[now] < BITS[before]:
                    # Routers' biases lie close together far from 0, so they need their bits in any model.
                    is_chosen = before != self.original.dtype or own.name.endswith("correction_bias")
                    if is_chosen == only_chosen:
                        yield own, part, before

    @property
    def _generates(self) -> bool:
        return bool(GENERATING_CLASS.search(str(self.checkpoint.config.get("architectures") or "CausalLM")))

    @property
    def _differs_in_biases(self) -> bool:
        """Whether the configs differ in a setting on biases, which would explain that the tensors do."""
        theirs = self.original.settings
        return any("bias" in key and theirs.get(key, value) != value for key, value in self.checkpoint.settings.items())

    def findings(self) -> Iterator[Finding]:
        for module in self.lost:
            text = "in the original, and in no file here"
            if module.is_lm_head and self.checkpoint.is_tied:
                text = "the original's LM head is lost, and tie_word_embeddings puts the embedding in its place"
            yield Finding("warning", "lost-tensor", text, (module.name,))
        for module in self.lost_biases:
            yield Finding("warning", "lost-tensor", "lacks the bias that it has in the original", (module.name,))
        for module, twin in self.misnamed:
            text = f"should be named {module.tensor_name(twin.weight_part)}, as in the original"
            yield Finding("error", "tensor-missing", text, tuple(module.tensors), RESTORE)
        for module, twin in self.resized:
            text = f"has shape {list(module.shape)}, and {list(twin.shape)} in the original"
            yield Finding("warning", "tensor-shape", text, (module.name,))
        surplus = {module.name for module in self.surplus}
        severity: Severity = "error" if self.checkpoint.family else "warning"
        for module in self.added:
            if module.name not in surplus:
                yield Finding("note", "changed", "not in the original", (module.name,))
            else:
                text, fix = "not in the original, so its model has no place for it", DROP
                yield Finding(severity, "surplus-module", text, (module.name,), "" if is_extra_head(module) else fix)
        for own, twin in self.pairs:
            if own.bias and not twin.bias:
                text = "has a bias, which the original's lacks"
                # Older GPTQ tools give each layer a bias of zeros, which vLLM skips.
                if own.scheme.quantized or self._differs_in_biases:
                    yield Finding("note", "changed", text, (own.name,))
                else:
                    yield Finding("warning", "surplus-module", text, (own.name,), DROP)
        for module, part, dtype in self.narrowed(only_chosen=True):
            text = f"rounded to {module.parts[part].dtype}, where the original keeps {dtype}"
            yield Finding("warning", "lost-precision", text, (module.tensor_name(part),))
        for module, part, dtype in self.narrowed(only_chosen=False):
            text = f"{module.parts[part].dtype}, and {dtype} in the original"
            yield Finding("note", "changed", text, (module.tensor_name(part),))


def is_extra_head(module: Module) -> bool:
    """Whether a surplus module lies beside the model, as a value head does, so that no logit depends on it."""
    return module.place.layer is None and not module.place.prefix and module.role != roles.VISION


def _by_kind(checkpoint: Checkpoint) -> dict[Section, dict[str, Module]]:
    """Each section's modules by their paths. Its experts count as one, since they may be stacked or single."""
    kinds: dict[Section, dict[str, Module]] = {section: {} for section in checkpoint.by_section}
    for module in checkpoint.modules.values():
        if module.role == roles.EXPERTS:
            kinds[module.place.section][roles.EXPERTS] = module
        elif module.role != roles.BUFFER and not all(map(_COMPUTED.search, module.tensors)):
            kind = roles.EXPERTS if holds_experts(module) else _CONTAINER.sub("", module.place.path)
            kinds[module.place.section][kind] = module
    return kinds
