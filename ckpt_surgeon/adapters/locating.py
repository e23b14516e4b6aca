"""Finding an adapter's modules in a base. PEFT names them as transformers has them in memory, and not as files do."""

import re
from typing import NamedTuple

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import roles, stacks
from ckpt_surgeon.core.config import count
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import casted, concatenated
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.core.stacks import GATE, GATE_UP, UP
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import EXPERT_PROJECTIONS, required_stack_form

# The classes for a text-only and a multimodal model, and different versions of transformers, differ in these.
_CONTAINERS = re.compile(r"(?:(?:model|language_model|backbone|transformer)\.)*")
# In this order, they give one spelling to the names that files, transformers and other trainers have for a module.
_RESPELLINGS = {
    re.compile(old): new
    for old, new in {
        r"(?<=[0-9]\.)(?:block_sparse_moe|feed_forward|ffn|moe)\.": "mlp.",
        r"(?<=[0-9]\.)(?!\w*att)(?:\w+\.)?(?=experts\b)": "mlp.",
        r"\bmlp\.(?=(?:in|out)put_linear$)": "mlp.experts.",
        r"(?:\bmlp\.)?\bshared?_(?:experts?|mlp)\.": "mlp.shared_experts.",
        r"\bmlp\.router(?:\.layer|\.gate)?$": "mlp.gate",
        r"\blinear_gate$": "gate_proj",
        r"\bforget_gate\.|(?<=vision_tower\.)vision_model\.": "",
        r"(?<=[0-9]\.)attn\.": "self_attn.",
        r"^(?:embed_out|unembed_tokens)$": "lm_head",
    }.items()
}
_EXPERTS = re.compile(r"(.*)\.mlp\.experts(?:\.([0-9]{1,9}))?(?:\.(\w+))?")


class Piece(NamedTuple):
    """Those outputs of a stored module that an adapter's module stands for."""

    module: Module
    outputs: range


def sides(module: Module) -> tuple[int, ...]:
    """The shape with the outputs first."""
    return module.shape[::-1] if module.place.layout.is_transposed else module.shape


class Modules:
    """A base's modules while they are changed. A stack that is asked for an expert is cut up, until `restack`."""

    def __init__(self, base: Checkpoint) -> None:
        self.base, self.by_name = base, dict(base.modules)
        self.form = required_stack_form(base.config) or stacks.USUAL_FORM
        self._spellings: dict[str, set[str]] = {}
        self._experts: dict[str, list[str]] = {}  # by layer: its experts, or their stacks
        self._cut_layers: dict[str, dict[tuple[int | None, str], str]] = {}
        self._cut_stacks: dict[str, list[Module]] = {}
        for module in base.modules.values():
            if module.role == roles.EXPERTS:
                self._experts.setdefault(self._layer_of(module), []).append(module.name)
            else:
                self.put(module)

    def _usual(self, name: str) -> str:
        family = self.base.family
        name = _CONTAINERS.sub("", family.usual_name(name, self.base.settings) if family else name, count=1)
        for old, new in _RESPELLINGS.items():
            name = old.sub(new, name)
        parent, _, leaf = name.rpartition(".")
        return f"{parent}.{EXPERT_PROJECTIONS.get(leaf, leaf)}" if "experts" in parent else name

    def _layer_of(self, expert: Module) -> str:
        return _CONTAINERS.sub("", expert.place.layer_name, count=1)

    def put(self, module: Module) -> None:
        self.by_name[module.name] = module
        if module.role != roles.EXPERTS:
            for spelling in (_CONTAINERS.sub("", module.name, count=1), f"~{self._usual(module.name)}"):
                self._spellings.setdefault(spelling, set()).add(module.name)

    def find(self, name: str) -> Module | None:
        """The module of this name, or else the only one that differs from it in spelling alone."""
        if name in self.by_name:
            return self.by_name[name]
        usual = self._usual(name)
        if (expert := _EXPERTS.fullmatch(usual)) and expert[2]:
            return self.by_name.get(self._experts_in(expert[1]).get((int(expert[2]), expert[3]), ""))
        for spelling in (_CONTAINERS.sub("", name, count=1), f"~{usual}"):
            if len(candidates := self._spellings.get(spelling, set()) & self.by_name.keys()) == 1:
                return self.by_name[candidates.pop()]
        return None

    def require(self, name: str) -> Module:
        if not (module := self.find(name)):
            raise self.no_place(name)
        module.require_whole()
        return module

    def no_place(self, name: str) -> SurgeonError:
        return SurgeonError(
            f"The adapter's {name} has no place in {self.base.label}. Either it was trained on another base, or its "
            "trainer names that module in a way that is unsupported here."
        )

    def pieces(self, name: str) -> list[Piece]:
        """Where a module's outputs are stored, in their order. Trainers fuse and part some projections."""
        if module := self.find(name):
            return [Piece(module, range(sides(module)[0] if module.shape else 0))]
        parent, _, leaf = self._usual(name).rpartition(".")
        is_interleaved = self.form.layout == Layout.INTERLEAVED
        if leaf == GATE_UP and not is_interleaved:
            halves = [self.find(f"{parent}.{half}") for half in (GATE, UP)]
            return [Piece(half, range(sides(half)[0])) for half in halves if half] if all(halves) else []
        if leaf in (GATE, UP) and (fused := self.find(f"{parent}.{GATE_UP}")):
            half, position = sides(fused)[0] // 2, (GATE, UP).index(leaf)
            adjacent = range(position * half, (position + 1) * half)
            return [Piece(fused, range(position, 2 * half, 2) if is_interleaved else adjacent)]
        if leaf in ("in_proj_q", "in_proj_k", "in_proj_v") and (fused := self.find(f"{parent}.in_proj_qkv")):
            keys = count(self.base.settings, "linear_num_key_heads") * count(self.base.settings, "linear_key_head_dim")
            ranges = {"q": range(keys), "k": range(keys, 2 * keys), "v": range(2 * keys, fused.shape[0])}
            return [Piece(fused, ranges[leaf[-1]])]
        return []

    def as_experts(self, name: str) -> tuple[list[str], str] | None:
        """The name of each expert and the projection, if the name stands for all experts of a layer."""
        match = _EXPERTS.fullmatch(self._usual(name))
        if not match or match[2]:
            return None
        numbers = sorted({number for number, _ in self._experts_in(match[1]) if number is not None})
        if not numbers:
            raise self.no_place(name)
        return [f"{match[1]}.mlp.experts.{number}" for number in range(numbers[-1] + 1)], match[3] or ""

    def _experts_in(self, layer: str) -> dict[tuple[int | None, str], str]:
        """The names of a layer's matrices, by expert and projection."""
        if layer not in self._cut_layers:
            stored = [self.by_name[name] for name in self._experts.get(layer, ())]
            matrices = [matrix for module in stored for matrix in (self._cut(module) if module.is_stack else [module])]
            self.by_name |= {matrix.name: matrix for matrix in matrices}
            self._cut_layers[layer] = {
                (matrix.place.expert, EXPERT_PROJECTIONS.get(matrix.place.leaf, matrix.place.leaf)): matrix.name
                for matrix in matrices
            }
            if len(self._cut_layers[layer]) < len(matrices):
                raise SurgeonError(f"{self.base.label} has several sets of experts in {layer}, which is unsupported.")
        return self._cut_layers[layer]

    def _cut(self, stack: Module) -> list[Module]:
        """The stack's matrices in their stored order. None is transposed, since that takes several reads of it."""
        stack.require_whole()
        plain = weights.as_floats(stack, "F32")
        plain = plain._replace(parts={"weight": plain.weight})
        if stack.place.layout.is_transposed and len(stack.shape) == 3:
            matrices = []
            for number in range(stack.shape[0]):
                parts = {"weight": plain.weight.nth_slice(number, stack.shape[0])}
                place = stack.place._replace(expert=number)
                matrices.append(Module(f"{stack.name}.{number}", parts, plain.scheme, stack.shape[1:], place))
        else:
            matrices = stacks.split([plain])
        self._cut_stacks[stack.name] = matrices
        return matrices

    def restack(self) -> None:
        for name, matrices in self._cut_stacks.items():
            stack, latest = self.by_name[name], [self.by_name.pop(matrix.name) for matrix in matrices]
            if any(new is not old for new, old in zip(latest, matrices, strict=True)):
                plain = weights.as_floats(stack, self.base.dtype)
                values = [casted(matrix.weight, plain.weight.dtype) for matrix in latest]
                self.by_name[name] = plain.with_parts(**{plain.weight_part: concatenated(values, stack.shape)})
        self._cut_layers, self._cut_stacks = {}, {}
