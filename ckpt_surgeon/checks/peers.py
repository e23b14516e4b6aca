"""Faults in a family whose shapes are not known, found by comparing each layer with the others, its peers.

Layers also differ by design. So a difference counts only if it is of a kind that no design explains, or if one layer
stands alone and the config does not set it apart.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.catalogue import DROP
from ckpt_surgeon.core.config import EXPERT_COUNT_KEYS, GENERATING_CLASS, Config, count, expert_count
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.core.module import BIAS_PARTS, Module
from ckpt_surgeon.core.names import grouped

_IN_NO_FILE = "in no file, although the layer's peers have it"
REQUIRED = "required by the config, but in no file"
_BIAS = ".bias"
# No block works without one of these, if its peers have it.
_ESSENTIAL = roles.PROJECTIONS | {roles.ROUTER, roles.CONV1D, roles.RECURRENT_GATE}
_USUAL_VECTOR = re.compile(
    r"(input|p(re|ost)_\w+)_layernorm|[qk]_(layer)?norm|ln_[12]|\w*(expert|router|correction)_bias"
)
_BLOCK_NORM = re.compile(r"(input|post_attention|p(re|ost)_feedforward)_layernorm|(ffn|operator)_norm")
_USUAL_BLOCKS = (
    {"q_proj", "k_proj", "v_proj", "o_proj"},
    {"q_proj", "k_proj", "v_proj", "out_proj"},
    {"gate_proj", "up_proj", "down_proj"},
)
_KEY_OR_VALUE = re.compile(r"[kv]_\w+|w[kv]|key\w*|value\w*")
_SHARES_KEYS = re.compile(r"kv_shar|shared?_kv|kv_reuse|k_eq_v|use_cla|yoco")
_COUNTS_LAYERS = re.compile(r"n(um)?_\w*layers\w*")
# The two halves of a usual layer. It needs each, in one of these roles.
_HALVES = ({roles.ATTENTION, roles.LINEAR_ATTENTION}, {roles.MLP, roles.EXPERTS, roles.SHARED})


class _Layer(NamedTuple):
    number: int
    stem: str  # with which its names start
    kind: str  # what the config's lists say of it
    items: dict[str, Module]  # by path; a bias is an item of its own, and one expert stands for all

    def within(self, block: str) -> "_Layer":
        return self._replace(items={path: m for path, m in self.items.items() if path.startswith(block)})


def peer_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Findings from comparing each layer with its peers.

    Of a known family, only the layers' modules are judged, since it may not describe all of them.
    """
    settings = checkpoint.settings
    lists: dict[str, dict[int, list[Module]]] = {}
    for module in checkpoint.modules.values():
        place = module.place
        if place.layer is not None and place.layer < limits.LAYERS and not place.mtp and place.role != roles.BUFFER:
            lists.setdefault(place.prefix + place.list_name, {}).setdefault(place.layer, []).append(module)
    for stem, stored in lists.items():
        depth = count(settings, "num_hidden_layers") if len(lists) == 1 else 0
        # Layers past the stated depth are an MTP head, or the config counts otherwise.
        layers = [_layer(stem, n, stored[n], settings) for n in sorted(stored) if n < depth or not depth]
        yield from _layer_findings(layers, settings)
        if checkpoint.family:
            return
        yield from _absent_layers(stem, layers, min(depth, limits.LAYERS), settings)
        yield from _surplus(layers)
        if len(lists) == 1:
            later = [_layer(stem, n, stored[n], settings) for n in sorted(stored) if n >= depth > 0]
            yield from _unread_layers(later, layers, checkpoint)
            yield from _expert_findings({layer.stem: stored[layer.number] for layer in layers}, settings)
    if len(lists) == 1 and GENERATING_CLASS.search(str(checkpoint.config.get("architectures"))):
        yield from _outside_findings(checkpoint)


def _layer(stem: str, number: int, modules: list[Module], settings: Config) -> _Layer:
    items, start = {}, f"{stem}.{number}."
    for module in modules:
        path = module.name.removeprefix(start)
        if module.place.expert is not None:
            path = path.replace(f".{module.place.expert}.", ".*.", 1)
        if module.parts.keys() - BIAS_PARTS or module.flaw:
            items[path] = module
        if module.bias:
            items[path + _BIAS] = module
    return _Layer(number, start, _kind(number, settings), items)


def _kind(number: int, settings: Config) -> str:
    """What the config's lists say of a layer. Each has an entry for every layer, or the numbers of some layers."""
    depth, facts = count(settings, "num_hidden_layers"), []
    nested = (item for value in settings.values() if isinstance(value, dict) for item in value.items())
    for key, value in (*settings.items(), *nested):
        if "pattern" in key and isinstance(value, str):
            value = list(value)
        if not isinstance(value, list) or key in ("architectures", "mrope_section") or "token" in key:
            continue
        if len(value) >= depth > number:
            facts.append(value[number])
        elif "layer" in key or "idx" in key or "indices" in key:
            facts.append((number in value, number + 1 in value and 0 not in value))
    return repr(facts)


def _absent_layers(stem: str, layers: list[_Layer], depth: int, settings: Config) -> Iterator[Finding]:
    if not depth:  # Without a config, it may be any part of a model.
        return
    numbers = {layer.number for layer in layers}
    stored = 1 + max(numbers, default=-1)
    # Some configs count each block of a layer, or each pass through it. Another key or numbered blocks then show that.
    has_own_key = any(value == stored and _COUNTS_LAYERS.fullmatch(key) for key, value in settings.items())
    has_blocks = any(re.search(r"\.1\.", path) for layer in layers for path in layer.items)
    is_counted_otherwise = stored > 1 and depth % stored == 0 and (has_own_key or has_blocks)
    for number in set(range(stored if is_counted_otherwise else max(depth, stored))) - numbers:
        # A pruned model may keep the number of a layer that does nothing.
        if "'no_op': True" not in _kind(number, settings):
            text = "in no file, although later layers are" if number < stored else REQUIRED
            yield Finding("error", "module-missing", text, (f"{stem}.{number}",))


def _unread_layers(later: list[_Layer], layers: list[_Layer], checkpoint: Checkpoint) -> Iterator[Finding]:
    """Report layers past the stated depth, unless a setting counts them or they are built like an MTP head."""
    numbers = (len(later), len(layers) + len(later))
    is_counted = any(value in numbers and _COUNTS_LAYERS.fullmatch(key) for key, value in checkpoint.settings.items())
    if later and not is_counted and _by_build(later).keys() <= _by_build(layers).keys():
        text = f"num_hidden_layers is {len(layers)}, but the tensors have {later[-1].number + 1}"
        fix = "Correct that in the config, or remove the last layers with a 'drop' pass."
        yield Finding("error", "config-dimension", text, (checkpoint.base.config_name,), fix)


def _layer_findings(layers: list[_Layer], settings: Config) -> Iterator[Finding]:
    shares_keys = any(value for key, value in settings.items() if _SHARES_KEYS.search(key))
    paths = {path.removesuffix(_BIAS) for layer in layers for path in layer.items}
    blocks = sorted({path.partition(".")[0] + "." for path in paths if "." in path})
    is_gated = any(path.endswith("gate_proj") and "att" not in path for path in paths)
    missing = dict.fromkeys(_lacking_norms(layers), _IN_NO_FILE)
    for block in ("", *blocks):
        builds = _by_build(layer.within(block) for layer in layers)
        for own, alike in builds.items():
            fuller = min((other for other in builds if other > own), key=len, default=None)
            if fuller and _is_accident(alike, builds[fuller], shares_keys):
                lacking, text = set(fuller - own), _IN_NO_FILE
            else:
                optional = {"v_proj": shares_keys or fuller, "gate_proj": not is_gated}
                lacking = {block + leaf for leaf in _lacking_by_name(alike[0], block) if not optional.get(leaf)}
                text = "in no file, although the rest of its block is"
            missing = {layer.stem + path: text for layer in alike for path in lacking} | missing
            yield from _misshapen(alike)
    for name, text in missing.items():
        if not name.endswith(_BIAS):
            yield Finding("error", "module-missing", text, (name.partition(".*.")[0],))
        elif name.removesuffix(_BIAS) not in missing:
            yield Finding("error", "tensor-missing", "lacks its bias", (name.removesuffix(_BIAS),))


def _by_build(layers: Iterable[_Layer]) -> dict[frozenset[str], list[_Layer]]:
    """The layers, grouped by the paths of their items."""
    return grouped((layer for layer in layers if layer.items), lambda layer: frozenset(layer.items))


def _lacking_norms(layers: list[_Layer]) -> Iterator[str]:
    """The names of the usual norms that only one layer lacks, even if its blocks differ from the others'."""
    norms = [{p for p, m in layer.items.items() if m.role == roles.NORM and "." not in p} for layer in layers]
    blocks = {len({p.partition(".")[0] for p, m in layer.items.items() if len(m.shape) > 1}) for layer in layers}
    usual = max(norms, key=len, default=set())
    odd = [(layer, own) for layer, own in zip(layers, norms, strict=True) if own != usual]
    if len(layers) > 2 and len(blocks) == len(odd) == 1 and odd[0][1] < usual:
        yield from (odd[0][0].stem + path for path in usual - odd[0][1] if _BLOCK_NORM.fullmatch(path))


def _is_accident(alike: list[_Layer], peers: list[_Layer], shares_keys: bool) -> bool:
    """Whether no design explains what these layers lack, next to peers that have all their items and more."""
    layer, peer = alike[0], peers[0]
    paths = peer.items.keys() - layer.items.keys()
    names = {path.removesuffix(_BIAS) for path in paths}
    leaves = {name.rpartition(".")[2] for name in names}
    # A layer may take keys and values from an earlier one, or use wider keys as its values.
    if "v_proj" in leaves and all(map(_KEY_OR_VALUE.fullmatch, leaves)):
        keys = (path for path in layer.items if path.endswith("k_proj"))
        if shares_keys or any(_shape(layer, path) != _shape(peer, path) for path in keys):
            return False
    has_peer_of_kind = any(other.kind == layer.kind for other in peers)
    has_all_norms = not any("." not in name for name in names)
    own_roles, peer_roles = ({module.role for module in each.items.values()} for each in (layer, peer))
    if has_peer_of_kind and has_all_norms and any(half & peer_roles and not half & own_roles for half in _HALVES):
        return True
    if len(names) == 1:
        (name,), (leaf,), module = names, leaves, peer.items[min(paths)]
        is_half_there = name in layer.items or name + _BIAS in layer.items
        # Only some layers may gate their attention, or have a table of biases for it.
        is_optional = module.role == roles.ATTENTION and (leaf.startswith("g") or "bias" in leaf)
        if module.role in _ESSENTIAL and len(module.shape) > 1 and not is_half_there and not is_optional:
            return len(alike) <= len(peers) or module.place.is_output
        is_usual = _USUAL_VECTOR.fullmatch(leaf) or module.role == roles.RECURRENT_STATE
        is_in_block = module.role in (roles.NORM, roles.SINK, roles.MIXING, roles.INDEXER) and "." in name
        if len(alike) == 1 and (is_half_there or is_usual or (is_in_block and has_peer_of_kind)):
            return True
    # A first layer has no earlier one to draw on, and indexers are shared among layers.
    may_differ = layer.number == 0 or any("index" in name for name in names)
    return len(alike) == 1 and len(peers) > 1 and has_peer_of_kind and not may_differ


def _lacking_by_name(layer: _Layer, block: str) -> Set[str]:
    """The one matrix that is absent from a usual set, found without the help of peers."""
    matrices = (path for path, module in layer.items.items() if len(module.shape) > 1 or module.flaw)
    leaves = {path.removeprefix(block).removesuffix(_BIAS) for path in matrices}
    for usual in _USUAL_BLOCKS:
        if leaves < usual and len(absent := usual - leaves) == 1:
            return absent
    return set()


def _shape(layer: _Layer, path: str) -> tuple[int, ...]:
    module = layer.items[path]
    return module.bias.shape if path.endswith(_BIAS) and module.bias else module.shape


def _misshapen(alike: list[_Layer]) -> Iterator[Finding]:
    """Report a module whose shape alone differs from its peers'. A layer of another width would differ in two."""
    paths = [path for path in alike[0].items if all(layer.items[path].has_known_shape for layer in alike)]
    forms = grouped(alike, lambda layer: tuple(_shape(layer, path) for path in paths))
    for layer, *others in forms.values():
        for peers in forms.values() if not others else ():
            differing = [path for path in paths if _shape(layer, path) != _shape(peers[0], path)]
            if len({path.removesuffix(_BIAS) for path in differing}) != 1 or (len(peers) == 1 and len(forms) > 2):
                continue
            found, usual = _shape(layer, differing[0]), _shape(peers[0], differing[0])
            if any(peer.kind == layer.kind for peer in peers) or sorted(found) == sorted(usual):
                text = f"has shape {list(found)}, while the layer's peers have {list(usual)}"
                yield Finding("error", "tensor-shape", text, (layer.items[differing[0]].name,))


def _surplus(layers: list[_Layer]) -> Iterator[Finding]:
    """Report a module that only one layer has. The first and the last layer may have a norm or bias of their own."""
    builds, holders = _by_build(layers), Counter(path for layer in layers for path in layer.items)
    for layer, *others in builds.values():
        own = {path for path in layer.items if holders[path] == 1}
        peers = builds.get(frozenset(layer.items.keys() - own), []) if own and not others else []
        if len(peers) > 1 and len({path.removesuffix(_BIAS) for path in own}) == 1:
            module = layer.items[min(own)]
            is_at_end = layer in (layers[0], layers[-1])
            may_be_own = is_at_end and (len(module.shape) < 2 or "bias" in module.name)
            if not may_be_own and any(peer.kind == layer.kind for peer in peers):
                yield Finding("warning", "surplus-module", "in no other layer", (module.name,), DROP)


# What the config alone requires: the experts, the embedding, the LM head and the final norm


def _expert_findings(layers: Mapping[str, list[Module]], settings: Config) -> Iterator[Finding]:
    """Findings on missing and misshapen experts. `layers` has each layer's modules, by how their names start."""
    differs_by_layer = _differs_by_layer(settings)
    stated = 0 if differs_by_layer else expert_count(settings)
    if not differs_by_layer:
        yield from _absent_shared_experts(layers)
    for stem, modules in layers.items():
        if (number := _routed_experts(modules)) and number < stated:
            text = f"has {number} experts and a router for them, as if pruned, but the config gives {stated}"
            yield Finding("error", "experts-pruned", text, (stem.rstrip("."),))
            continue
        for stack in filter(stacks.is_clear_stack, modules):
            if stack.shape[0] < stated:
                text = f"holds {stack.shape[0]} experts, while the config gives {stated}"
                yield Finding("error", "tensor-shape", text, (stack.name,))
        singles = [module for module in modules if module.place.expert is not None]
        stored = {module.place.expert or 0 for module in singles}
        number = min(max(stated, 1 + max(stored, default=0)), limits.TENSORS)
        for experts in grouped(singles, lambda module: module.place.path).values():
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


def _routed_experts(layer: list[Module]) -> int:
    """The number of experts on which a layer's tensors and its router agree, or 0."""
    numbers = {module.place.expert for module in layer if module.place.expert is not None}
    counts = {stack.shape[0] for stack in filter(stacks.is_clear_stack, layer)}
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
        yield Finding("error", "module-missing", _IN_NO_FILE, names)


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


def _outside_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Findings on the embedding, the LM head and the final norm, whatever they are called."""
    vocabulary, prefix = count(checkpoint.settings, "vocab_size"), checkpoint.trunk_prefix
    trunk = [module for module in checkpoint.trunk_modules if module.role != roles.VISION]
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
