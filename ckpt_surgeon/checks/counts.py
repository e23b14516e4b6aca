"""What a checkpoint of no family must have by its config alone: its experts, its embedding and its LM head."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, Config, count, expert_count
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import Module

IN_NO_FILE = "in no file, although the layer's peers have it"


def expert_findings(layers: Mapping[str, list[Module]], settings: Config) -> Iterator[Finding]:
    """`layers` has the modules of each layer, by how their names start."""
    differs_by_layer = _differs_by_layer(settings)
    stated = 0 if differs_by_layer else expert_count(settings)
    if not differs_by_layer:
        yield from _absent_shared_experts(layers)
    for stem, modules in layers.items():
        if (number := _routed_experts(modules)) and number < stated:
            text = f"has {number} experts and a router for them, as if pruned, but the config gives {stated}"
            yield Finding("error", "experts-pruned", text, (stem.rstrip("."),))
            continue
        for stack in filter(_is_clear_stack, modules):
            if stack.shape[0] < stated:
                text = f"holds {stack.shape[0]} experts, while the config gives {stated}"
                yield Finding("error", "tensor-shape", text, (stack.name,))
        kinds: dict[str, list[Module]] = {}
        for module in modules:
            if module.place.expert is not None:
                kinds.setdefault(module.place.path, []).append(module)
        stored = {module.place.expert or 0 for experts in kinds.values() for module in experts}
        number = min(max(stated, 1 + max(stored, default=0)), limits.TENSORS)
        for experts in kinds.values():
            parent, _, leaf = experts[0].name.rpartition(f".{experts[0].place.expert}.")
            absent = set(range(number)) - {module.place.expert for module in experts}
            if names := tuple(f"{parent}.{n}.{leaf}" if n in stored else f"{parent}.{n}" for n in absent):
                yield Finding("error", "module-missing", "in no file, although other experts are", names)
            shapes = Counter(module.shape for module in experts if module.has_known_shape)
            # A layer may have two sets of experts, such as for text and for images.
            for module in (m for m in experts if len(shapes) > 1 and m.has_known_shape and shapes[m.shape] == 1):
                text = f"has shape {list(module.shape)}, while other experts have {list(shapes.most_common(1)[0][0])}"
                yield Finding("error", "tensor-shape", text, (module.name,))
            if any(module.bias for module in experts) and (names := tuple(m.name for m in experts if not m.bias)):
                yield Finding("error", "tensor-missing", "lacks its bias", names)


def _differs_by_layer(settings: Config) -> bool:
    return any(re.search("experts|shared_expert", key) and isinstance(value, list) for key, value in settings.items())


def _is_clear_stack(module: Module) -> bool:
    return stacks.is_clear_stack(module)


def _routed_experts(layer: list[Module]) -> int:
    """The number of experts on which a layer's tensors and its router agree, or 0."""
    numbers = {module.place.expert for module in layer if module.place.expert is not None}
    counts = {stack.shape[0] for stack in filter(_is_clear_stack, layer)}
    if numbers == set(range(len(numbers))):
        counts |= {len(numbers)} - {0}
    rows = {module.shape[0] for module in layer if module.role == roles.ROUTER and len(module.shape) == 2}
    return min(counts) if len(counts) == 1 and counts <= rows else 0


def _absent_shared_experts(layers: Mapping[str, list[Module]]) -> Iterator[Finding]:
    shared = {
        stem: [module.name.removeprefix(stem) for module in modules if module.role == roles.SHARED]
        for stem, modules in layers.items()
        if any(module.role == roles.EXPERTS for module in modules)
    }
    paths = max(shared.values(), key=len, default=[])
    if names := tuple(stem + path for stem, own in shared.items() if not own for path in paths):
        yield Finding("error", "module-missing", IN_NO_FILE, names)


def corrected_counts(checkpoint: Checkpoint) -> Config:
    """The numbers of experts and of tokens that the tensors have, where all of them contradict the config."""
    settings, changes = checkpoint.settings, Config()
    routed = (modules for modules in checkpoint.by_section.values() if any(m.role == roles.EXPERTS for m in modules))
    experts = set(map(_routed_experts, routed))
    if len(experts) == 1 and 0 < min(experts) < expert_count(settings) and not _differs_by_layer(settings):
        changes = {key: min(experts) for key in EXPERT_COUNT_KEYS if count(settings, key)}

    tables = [table for table in (checkpoint.embedding, checkpoint.lm_head) if table]
    rows = {table.shape[0] if table.has_known_shape and table.is_matrix else 0 for table in tables}
    # Another setting on the vocabulary, or a model's own code, may add rows to it.
    keys = {key for key in (*settings, *checkpoint.config) if "vocab" in key or key == "auto_map"}
    stated = {count(config, "vocab_size") for config in (settings, checkpoint.config)}
    if keys == {"vocab_size"} and count(settings, "vocab_size") and len(rows) == 1 and rows.isdisjoint({0, *stated}):
        changes["vocab_size"] = min(rows)
    return changes


def outside_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """The embedding, the LM head and the final norm, under whatever names."""
    vocabulary, prefix = count(checkpoint.settings, "vocab_size"), checkpoint.trunk_prefix
    trunk = [m for m in checkpoint.modules.values() if not m.place.mtp and m.role != roles.VISION]
    outside = [module for module in trunk if module.place.layer is None]
    tables = [module for module in checkpoint.modules.values() if _may_be_table(module, vocabulary)]
    is_untied = (checkpoint.settings | checkpoint.config).get("tie_word_embeddings") is False
    is_untied = is_untied and checkpoint.settings.get("tie_word_embeddings") is not True
    if vocabulary and all(module.role == roles.LM_HEAD for module in tables):
        yield Finding("error", "module-missing", "the embedding is in no file", (f"{prefix}embed_tokens",))
    elif vocabulary and is_untied and not checkpoint.lm_head and len(tables) == 1:
        yield Finding("error", "module-missing", "the LM head is in no file, and is not declared tied", ("lm_head",))
    in_layers = [module for module in trunk if module.role == roles.NORM and module.place.layer is not None]
    norms = [module for module in outside if module.role == roles.NORM or len(module.shape) == 1]
    # Older models norm each layer's output instead, with a LayerNorm.
    needs_norm = any(not module.bias or module.place.leaf == "input_layernorm" for module in in_layers)
    if needs_norm and not norms:
        yield Finding("error", "module-missing", "the final norm is in no file", (f"{prefix}norm",))
    for norm in (module for module in norms if module.role == roles.NORM):
        if norm.bias and len(norm.parts) == 1:
            yield Finding("error", "tensor-missing", "lacks its weight", (norm.name,))
        elif not norm.bias and in_layers and all(module.bias for module in in_layers):
            yield Finding("error", "tensor-missing", "lacks its bias", (norm.name,))


def _may_be_table(module: Module, vocabulary: int) -> bool:
    if module.place.layer is not None or module.place.mtp or len(module.shape) < 2:
        return False
    is_named_so = module.role == roles.UNKNOWN and ("embed" in module.name or not module.has_known_shape)
    return module.role in (roles.EMBEDDING, roles.LM_HEAD) or vocabulary in module.shape or is_named_so
