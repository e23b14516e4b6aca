"""Roles from the structure of a checkpoint, for architectures that have no family. Only names and shapes are read.

1. The numbered list that holds most weights is the layers, whatever it is called.
2. Outside the layers, a matrix with the vocabulary's rows is the embedding or the LM head.
3. In a layer, a 3-D tensor with a matrix for each expert is a stack, and the matrix with a row for each is the router.
4. Any other matrix takes its role from its block: attention, recurrent or feed-forward.
5. A block's input projections are one fused group. Engines fuse in many ways, and a group that is too wide is harmless.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from math import prod

from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.config import Config, count, expert_count, text_settings
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.names import grouped
from ckpt_surgeon.core.roles import Layout, Place
from ckpt_surgeon.families import naming
from ckpt_surgeon.families.naming import locate

_NUMBERED_LIST = re.compile(r"((?:[^.]*\.)*?)([A-Za-z_]\w*)\.[0-9]{1,9}\.")
# What a word in a path says of a module that is no projection. The first match wins.
_ROLE_WORDS = {
    roles.NORM: r"norm|(^|\.)ln_",
    roles.BUFFER: r"masked_bias|(^|\.)att(n|ention)$",  # old checkpoints store the causal mask
    roles.MIXING: r"(^|\.)(hc_|altup|laurel)",
    roles.ROUTER: r"router|expert_bias|e_score|(mlp|ffn|moe)\.gate\.",
    roles.INDEXER: r"indexer",
    roles.SINK: r"sink",
    roles.POSITIONS: r"position|wpe|rel_logits",
    roles.CONV1D: r"conv\w*$",
    roles.RECURRENT_STATE: r"\.(A_log|dt_bias|D)$|decay|slope",
}
# What a word says of a block. It is looked for in the block's name, and then in the names of its matrices.
_BLOCK_WORDS = {
    roles.SHARED: r"share\w*_(expert|mlp)",
    roles.MLP: r"mlp|ffn|feed_?forward|moe|^(fc|up_proj|down_proj)",
    roles.LINEAR_ATTENTION: r"mamba|linear_att|conv|recurrent|temporal",
    roles.ATTENTION: r"att(n|ention)|^(q_proj|qkv|query)",
}
_OUTPUT_NAME = re.compile(
    r"(^|_)out(_|$)|^(output_linear|o_proj|wo|down|w2|c_proj$|dense$|dense_4h|fc_?2)", re.IGNORECASE
)
_SECOND_STAGE = re.compile(r"_b_proj$|^(x|dt)_proj$")  # these read another projection, and not the hidden states
_LANGUAGE_MODEL = r"language_model|lm_head|word_embeddings|unembed|output_layer"
_HEAD_NAME = re.compile(r"head|out|unembed")
_MOST_PADDING_ROWS = 1024


def with_inferred_places(modules: Mapping[str, Module], config: Config, first_mtp: int | None) -> list[Module]:
    """The modules, each with the place that the structure gives it."""
    settings = text_settings(config)
    trunk_prefix, list_name = _layer_list(modules)
    has_towers = any(key.endswith(("vision_config", "audio_config", "text_config", "llm_config")) for key in config)
    outside: list[Module] = []
    layers: dict[tuple[str, int], list[Module]] = {}
    for name, module in modules.items():
        place = _by_name(name, locate(name, first_mtp, list_name=list_name), trunk_prefix, has_towers)
        siblings = outside if place.layer is None else layers.setdefault((place.prefix, place.layer), [])
        siblings.append(module._replace(place=place))

    result = _with_embedding_and_lm_head(outside, count(settings, "vocab_size"))
    widths = (module.shape[-1] for module in result if module.role == roles.EMBEDDING and module.shape)
    hidden_size = count(settings, "hidden_size") or next(widths, 0)
    is_transposed = settings.get("model_type") in naming.TRANSPOSED_LINEAR_TYPES
    is_transposed = is_transposed or any(_shows_conv1d(module, hidden_size) for module in modules.values())
    for layer in layers.values():
        layer = _with_experts(layer, config, hidden_size)
        result += _with_blocks(layer, hidden_size, is_transposed)
    if any(module.role == roles.EXPERTS for module in result):
        return result
    # Granite's dense models call their only MLP shared.
    return [_placed(module, role=roles.MLP) if module.role == roles.SHARED else module for module in result]


def _placed(module: Module, **changes: object) -> Module:
    return module._replace(place=module.place._replace(**changes))  # type: ignore[arg-type]


def _layer_list(modules: Mapping[str, Module]) -> tuple[str, str]:
    """The prefix and the name of the numbered list that holds most weights."""
    weights: Counter[tuple[str, str]] = Counter()
    for name, module in modules.items():
        match = _NUMBERED_LIST.match(name)
        if match and match[2] != "experts" and module.role != roles.VISION and not module.place.mtp:
            weights[match[1], match[2]] += prod(module.shape)
    return max(weights, key=weights.__getitem__, default=("", "layers"))


def _by_name(name: str, place: Place, trunk_prefix: str, has_towers: bool) -> Place:
    """What the name alone adds to the rules of the listed families."""
    if place.role == roles.VISION:
        return place
    is_in_language_model = name.startswith(trunk_prefix) or place.mtp or re.search(_LANGUAGE_MODEL, name)
    if name.startswith(trunk_prefix) and place.layer is None and not place.mtp and place.role == roles.UNKNOWN:
        place = locate(name.removeprefix(trunk_prefix))._replace(prefix=trunk_prefix)
    elif name.startswith("vision_") or (has_towers and not is_in_language_model):
        # The tower's name is the first piece in which it differs from the language model's.
        starts = [trunk_prefix[: dot.end()] for dot in re.finditer(r"\.", trunk_prefix)]
        prefix = max((start for start in ("", "model.", *starts) if name.startswith(start)), key=len)
        return Place(roles.VISION, False, None, name.removeprefix(prefix), None, None, prefix)
    if place.expert is not None and "share" not in place.path:
        leaf = naming.EXPERT_PROJECTIONS.get(place.leaf, place.leaf)
        path = f"{place.path.rpartition('.')[0]}.{leaf}"
        return place._replace(role=roles.EXPERTS, path=path, fused="experts", is_output=bool(_OUTPUT_NAME.search(leaf)))
    if place.role == roles.UNKNOWN:
        return place._replace(role=_first_match(_ROLE_WORDS, [place.path]) or roles.UNKNOWN)
    return place


def _first_match(words: Mapping[str, str], texts: Iterable[str]) -> str | None:
    return next((role for text in texts for role, pattern in words.items() if re.search(pattern, text)), None)


def _with_embedding_and_lm_head(modules: list[Module], vocabulary: int) -> list[Module]:
    found, result = {module.role for module in modules if not module.place.mtp}, []
    for module in modules:
        has_token_rows = len(module.shape) == 2 and 0 < vocabulary <= module.shape[0] < vocabulary + _MOST_PADDING_ROWS
        role = roles.LM_HEAD if _HEAD_NAME.search(module.place.path) else roles.EMBEDDING
        if module.role == roles.UNKNOWN and has_token_rows and role not in found and not module.place.mtp:
            found.add(role)
            module = _placed(module, role=role)
        result.append(module)
    return result


def _shows_conv1d(module: Module, hidden_size: int) -> bool:
    """Whether this is an input projection of GPT-2's kind, with the hidden size first."""
    is_input = module.name.endswith((".c_attn", ".c_fc")) and len(module.shape) == 2 and not module.scheme.quantized
    return is_input and module.shape[0] == hidden_size != module.shape[1]


def _with_experts(layer: list[Module], config: Config, hidden_size: int) -> list[Module]:
    """A layer with its stacks and its router placed."""
    layer = [_as_stack(module) if _is_stack(module) else module for module in layer]
    numbers = [module.place.expert + 1 for module in layer if module.place.expert is not None]
    stored = max([*numbers, *(module.shape[0] for module in layer if module.is_stack and module.shape)], default=0)
    # Beside experts, a matrix of one or two rows weighs the shared expert against them.
    router_rows = {expert_count(text_settings(config)), *((stored, 1, 2) if stored else ())}
    layout = _stack_layout({module.place.leaf: module for module in layer if module.is_stack}, config, hidden_size)
    result = []
    for module in layer:
        is_matrix = module.role == roles.UNKNOWN and len(module.shape) == 2 and _is_in_mlp(module)
        if is_matrix and module.shape[0] in router_rows:
            module = _placed(module, role=roles.ROUTER)
        result.append(_placed(module, layout=layout) if module.is_stack else module)
    return result


def _is_in_mlp(module: Module) -> bool:
    """Whether it lies in a feed-forward block, and neither in a shared expert nor in a numbered one."""
    block = module.place.path.rpartition(".")[0]
    is_feed_forward = "expert" in block or _first_match(_BLOCK_WORDS, [block]) == roles.MLP
    return is_feed_forward and "share" not in block and module.place.expert is None


def _is_stack(module: Module) -> bool:
    has_matrices = len(module.shape) == 3 and min(module.shape) > 1
    return has_matrices and module.role in (roles.UNKNOWN, roles.MLP, roles.EXPERTS) and _is_in_mlp(module)


def _as_stack(module: Module) -> Module:
    block, _, leaf = module.place.path.rpartition(".")
    leaf, parent = naming.EXPERT_PROJECTIONS.get(leaf, leaf), block if block.endswith("experts") else f"{block}.experts"
    is_output = bool(_OUTPUT_NAME.search(leaf))
    return _placed(module, role=roles.EXPERTS, fused="experts", path=f"{parent}.{leaf}", is_output=is_output)


def _stack_layout(by_projection: Mapping[str, Module], config: Config, hidden_size: int) -> Layout:
    """The layout of a layer's stacks, if their shapes allow only one, or if the architecture's is known."""
    shapes = {projection: stack.shape for projection, stack in by_projection.items()}
    down, inputs = shapes.pop(stacks.DOWN, ()), {shape[1:] for shape in shapes.values()}
    if len(down) != 3 or len(inputs) != 1 or not shapes.keys() <= naming.EXPERT_PROJECTIONS.keys():
        return Layout.UNCLEAR
    _, rows, columns = down
    if stacks.GATE_UP in shapes:
        fits = {Layout.USUAL: inputs == {(2 * columns, rows)}, Layout.TRANSPOSED: inputs == {(columns, 2 * rows)}}
        # With biases they are probably gpt-oss's, whose gate and up alternate. No shape shows that.
        fits[Layout.TRANSPOSED] &= not by_projection[stacks.GATE_UP].bias
    else:
        width = count(text_settings(config), "moe_latent_size") or hidden_size
        is_mirrored = inputs == {(columns, rows)}
        fits = {Layout.USUAL: is_mirrored and rows == width, Layout.TRANSPOSED: is_mirrored and columns == width}
    fitting, known = [layout for layout, does_fit in fits.items() if does_fit], naming.required_stack_form(config)
    if known and known.layout in fitting:
        return known.layout
    return fitting[0] if len(fitting) == 1 else Layout.UNCLEAR


def with_family_layout(stack: Module, config: Config) -> Module:
    """A stack of a listed family, with that family's layout. It is unclear if the shape contradicts that."""
    layout = (naming.required_stack_form(config) or stacks.USUAL_FORM).layout
    hidden_size = count(text_settings(config), "hidden_size")
    hidden_axis = 1 if stack.place.is_output != layout.is_transposed else 2
    contradicts = len(stack.shape) == 3 and hidden_size and stack.shape[hidden_axis] != hidden_size
    return _placed(stack, layout=Layout.UNCLEAR if contradicts and not layout.is_transposed else layout)


def _with_blocks(layer: list[Module], hidden_size: int, is_transposed: bool) -> list[Module]:
    """A layer with the matrices of each block placed."""
    result = []
    for name, block in grouped(layer, lambda module: module.place.path.rpartition(".")[0]).items():
        matrices = [module for module in block if _may_be_projection(module)]
        role = _first_match(_BLOCK_WORDS, [name, *(module.place.leaf for module in matrices)])
        if any(module.role == roles.RECURRENT_STATE for module in block):
            role = roles.LINEAR_ATTENTION
        if role and any(module.role == roles.UNKNOWN for module in matrices):
            placed = _projections(matrices, name, role, hidden_size, is_transposed)
            block = placed + [module for module in block if not _may_be_projection(module)]
        result += block
    return result


def _may_be_projection(module: Module) -> bool:
    has_role = module.role in (roles.UNKNOWN, *roles.PROJECTIONS) and module.role != roles.EXPERTS
    return has_role and module.weight_part != "" and (len(module.shape) == 2 or module.flaw is not None)


def _projections(matrices: list[Module], block: str, role: str, hidden_size: int, is_transposed: bool) -> list[Module]:
    """The matrices of one block, each with its role, its side and its fused group."""
    inputs, others = list[Module](), list[Module]()
    for module in matrices:
        rows, columns = module.shape if len(module.shape) == 2 else (0, 0)
        if is_transposed and module.scheme.quantized:
            module = _placed(module, layout=Layout.TURNED)
        elif is_transposed:
            module, rows, columns = _placed(module, layout=Layout.TRANSPOSED), columns, rows
        leaf = module.place.leaf
        if _SECOND_STAGE.search(leaf):
            others.append(_placed(module, role=roles.RECURRENT_GATE if role == roles.LINEAR_ATTENTION else role))
        elif _OUTPUT_NAME.search(leaf) or (rows == hidden_size != columns and not module.place.fused):
            others.append(_placed(module, role=role, is_output=True))
        else:
            (inputs if columns == hidden_size or module.place.fused else others).append(_placed(module, role=role))
    is_wider_than_named = len(inputs) > 1 and not all(module.place.fused for module in inputs)
    if is_wider_than_named:
        inputs = [_placed(module, fused=f"{block}.{roles.GUESSED_GROUP}".lstrip(".")) for module in inputs]
    return inputs + others
