"""Applying each tensor of an adapter to its place in a base, a tied LM head included."""

from collections.abc import Mapping
from math import prod

from ckpt_surgeon.adapters.locating import Modules, sides
from ckpt_surgeon.adapters.merging import (
    Factors,
    Update,
    checked_factors,
    factors_of_experts,
    fits_stack,
    spread,
    transposed_factor,
    update_of,
    updated,
    with_rows,
)
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.magnitudes import have_same_values
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import Shape
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.dtypes import FLOATS
from ckpt_surgeon.core.module import BIAS_PARTS, Module
from ckpt_surgeon.core.operations import casted, finite, integers, reshaped
from ckpt_surgeon.core.roles import Layout
from ckpt_surgeon.core.stacks import DOWN, GATE, GATE_UP, UP
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.folder import adapter
from ckpt_surgeon.folder.adapter import AdapterSettings, Entry, Tensors


def _finite(tensor: Tensor, module: Module) -> Tensor:
    cause = f"The adapter or the base is damaged, or the values are too large for {tensor.dtype}."
    return finite(tensor, f"Merging gives NaN or infinity in {module.name}. {cause}")


class Merger(Modules):
    def __init__(self, base: Checkpoint, settings: AdapterSettings) -> None:
        super().__init__(base)
        self.settings = settings

    # Tensors that were trained whole

    def replace(self, entry: Entry, tensor: Tensor) -> None:
        if tensor.dtype not in FLOATS or entry.part not in ("weight", "", *BIAS_PARTS):
            raise SurgeonError(f"The adapter's {entry.tensor_name} is quantized, so it cannot replace the base's.")
        stored = self.find(entry.module)
        is_as_stored = stored and stored.shape == tensor.shape
        if len(tensor.shape) == 3 and not is_as_stored and (found := self.as_experts(entry.module)):
            self._replace_experts(entry, tensor, *found)
            return
        module = self.require(entry.module)
        if entry.part in BIAS_PARTS and entry.part not in module.parts:
            raise SurgeonError(f"The adapter's {entry.tensor_name} has no place: {module.name} has no bias.")
        shape = module.parts[entry.part].shape if entry.part in BIAS_PARTS else module.shape
        vocabulary = self.base.settings.get("vocab_size")
        is_table = module.role in (roles.EMBEDDING, roles.LM_HEAD) or shape[:1] == (vocabulary,)
        is_resized_table = is_table and len(tensor.shape) == len(shape) and tensor.shape[1:] == shape[1:]
        if tensor.shape != shape and not is_resized_table:
            raise SurgeonError(
                f"The adapter's {entry.tensor_name} has shape {list(tensor.shape)}, and the base's {list(shape)}. "
                "Was it trained on another base?"
            )
        if entry.part in BIAS_PARTS:
            bias = casted(tensor, module.parts[entry.part].dtype)
            self.put(module.with_parts(**{entry.part: _finite(bias, module)}))
        else:
            self._put_weight(module._replace(shape=tensor.shape), casted(tensor, self._dtype(module)))

    def _replace_experts(self, entry: Entry, stack: Tensor, experts: list[str], leaf: str) -> None:
        """Replace a layer's experts with a stack of [outputs, inputs], which the base has transposed or in pieces."""
        if stack.shape != (len(experts), *self._shape(f"{experts[0]}.{leaf}")):
            raise SurgeonError(
                f"The adapter's {entry.tensor_name} {list(stack.shape)} does not fit the base's experts."
            )
        row = 0
        for module, outputs in (piece for expert in experts for piece in self.pieces(f"{expert}.{leaf}")):
            if len(outputs) != sides(module)[0]:
                raise self.no_place(entry.module)
            matrix, row = stack.sliced(row, row + len(outputs)), row + len(outputs)
            matrix = transposed_factor(matrix) if module.place.layout.is_transposed else matrix
            self._put_weight(module, casted(matrix, self._dtype(module)))

    def replace_rows(self, name: str, rows: Tensor) -> None:
        module, indices = self.require(name), self.settings.token_indices(name)
        if rows.shape != (len(indices), *module.shape[1:]) or not all(0 <= i < module.shape[0] for i in indices):
            raise SurgeonError(
                f"The adapter's trained rows {list(rows.shape)} and its trainable_token_indices do not fit "
                f"{module.name} with {list(module.shape)}. If the embedding grew, save the adapter with "
                "save_embedding_layers=True."
            )
        self._put_weight(module, with_rows(weights.decode(module), indices, rows, self._dtype(module)))

    # Low-rank factors

    def add_factors(self, tensors: Mapping[Entry, Tensor]) -> None:
        by_module: dict[str, dict[int, dict[tuple[str, str], Tensor]]] = {}
        for entry, tensor in tensors.items():
            if tensor.dtype not in FLOATS:
                raise SurgeonError(f"The adapter's {entry.module}.{entry.kind} is {tensor.dtype}, which is no float.")
            if entry.kind == adapter.TOKEN_ROWS:
                self.replace_rows(entry.module, tensor)
            else:
                by_module.setdefault(entry.module, {}).setdefault(entry.depth, {})[entry.kind, entry.part] = tensor
        for name, by_depth in by_module.items():
            found = self.as_experts(name)
            innermost_first = [by_depth[depth] for depth in sorted(by_depth, reverse=True)]
            all_factors = [checked_factors(name, each, self.settings, bool(found)) for each in innermost_first]
            if found:
                self._add_to_experts(name, all_factors, *found)
                continue
            for factors in all_factors:
                scaling = self.settings.scaling(self.settings.target_name(name), rank=factors.a.height)
                self._add(name, factors, scaling)

    def _shape(self, name: str) -> Shape:
        """The outputs and inputs of a module, or () if it has no place."""
        pieces = self.pieces(name)
        return (sum(len(piece.outputs) for piece in pieces), prod(sides(pieces[0].module)[1:])) if pieces else ()

    def _add(self, name: str, factors: Factors, scaling: float) -> None:
        if not (shape := self._shape(name)):
            raise self.no_place(name)
        pieces, wanted = self.pieces(name), (factors.b.height, factors.a.width)
        is_whole = len(pieces) == 1 and len(pieces[0].outputs) == prod(sides(pieces[0].module)[:1])
        # An embedding has a row for each input. So has a linear layer of GPT-2's kind, if its place does not show it.
        by_input = factors.is_embedding or bool(self.settings.stored.fan_in_fan_out and shape != wanted)
        if wanted != (shape[::-1] if by_input else shape):
            raise factors.misfit(pieces[0].module.name, shape)
        if not is_whole and (factors.magnitudes or factors.bias or by_input):
            raise SurgeonError(
                f"DoRA or a bias on {name} is unsupported, since the base divides that module otherwise."
            )
        row = 0
        for module, outputs in pieces:
            module.require_whole()
            own = factors
            if not is_whole:
                own = factors._replace(b=spread(factors.b.sliced(row, row + len(outputs)), outputs, sides(module)[0]))
                row += len(outputs)
            self._apply(module, update_of(own, scaling, by_input != module.place.layout.is_transposed), own.bias)

    def _apply(self, module: Module, update: Update, added_bias: Tensor | None) -> None:
        if module.shape[:1] != (update.left.height,) or prod(module.shape[1:]) != update.right.width:
            raise SurgeonError(f"{module.name} has another shape than its peers. See 'ckpt-surgeon check'.")
        if added_bias:
            bias = module.parts.get("bias")
            if not bias or bias.shape != added_bias.shape or len(bias.shape) != 1:
                raise SurgeonError(f"The adapter's bias has no place in {module.name}.")
            # A vector is one column, so this adds the adapter's bias times the scaling.
            as_product = Update(added_bias, integers(1), update.scaling)
            module = module.with_parts(bias=_finite(updated(bias, as_product, bias.dtype), module))
        matrix = reshaped(weights.decode(module), (update.left.height, update.right.width))
        self._put_weight(module, reshaped(updated(matrix, update, self._dtype(module)), module.shape))

    def _add_to_experts(self, name: str, all_factors: list[Factors], experts: list[str], named_leaf: str) -> None:
        """Add factors to a layer's experts. Names do not say which stack a pair is for, so config and shapes do."""
        # In the order in which transformers declares them. Experts without a gate, as in Nemotron-H, have up_proj.
        shapes = {leaf: shape for leaf in (GATE_UP, GATE, UP, DOWN) if (shape := self._shape(f"{experts[0]}.{leaf}"))}
        listed = [leaf for leaf in shapes if self.settings.lists_parameter(f"{name}.{leaf}")]
        targets = [named_leaf] if named_leaf in shapes else listed or list(shapes)
        if GATE_UP in targets:
            targets = [leaf for leaf in targets if leaf not in (GATE, UP)]
        if not shapes or named_leaf not in ("", *shapes):
            raise self.no_place(name)
        chosen: dict[str, Factors] = {}
        orders = {False, True}
        for factors in all_factors:
            fits = {leaf: fits_stack(factors, len(experts), shapes[leaf]) & orders for leaf in targets}
            fitting = [leaf for leaf in targets if leaf not in chosen and fits[leaf]]
            # up_proj and down_proj each fit the other's transpose. If both are adapted, PEFT wraps the first one first.
            if not fitting or (len(fitting) > 1 and len(all_factors) < len(targets)):
                raise factors.misfit("the base's experts", (len(experts), *shapes[targets[0]]))
            chosen[fitting[0]], orders = factors, fits[fitting[0]]
        is_swapped = orders.pop() if len(orders) == 1 else self._are_square_factors_swapped()
        for leaf, factors in chosen.items():
            each = factors_of_experts(factors, leaf, len(experts), is_swapped, self.settings)
            target = self.settings.target_name(name) if named_leaf else f"{name}.{leaf}"
            scaling = self.settings.scaling(target, rank=each[0].a.height)
            for expert, own in zip(experts, each, strict=True):
                self._add(f"{expert}.{leaf}", own, scaling)

    def _are_square_factors_swapped(self) -> bool:
        """Whether PEFT took the experts' outputs for their inputs. Before 0.19, it took every stack for transposed.

        Later versions ask the model. Llama 4 does not say that its stacks are transposed.
        """
        if self.settings.predates_expert_layout:
            return self.form.layout == Layout.USUAL
        return self.base.settings.get("model_type") == "llama4_text"

    # Storing

    def _dtype(self, module: Module) -> str:
        return self.base.dtype if module.scheme.quantized else module.weight.dtype

    def _put_weight(self, module: Module, weight: Tensor) -> None:
        part = weights.as_floats(module, weight.dtype).weight_part if module.scheme.quantized else module.weight_part
        # A matrix that was transposed for quantizing is turned back.
        self.put(weights.as_floats(module.stored_as(FLOAT, {part: _finite(weight, module)}), weight.dtype))


class Tying:
    """Follows whether training has parted a tied LM head from the embedding. If so, the result stores both."""

    def __init__(self, merger: Merger, whole: Tensors, factors: Tensors) -> None:
        """Give the merger an LM head of its own, which `settle` removes again if it stays tied."""
        self.merger, self.base, self.settings = merger, merger.base, merger.settings
        self.embedding = self.base.embedding if self.base.is_tied else None
        self.head_name = self.base.lm_head.name if self.base.lm_head else "lm_head"
        if self.embedding and not self.base.lm_head:
            merger.put(self._as_lm_head(self.embedding))
        self.has_saved_head = any(self._role(entry) == roles.LM_HEAD for entry in whole)
        adapted_roles = {self._role(entry) for entry in factors if entry.kind != adapter.TOKEN_ROWS}
        self._rows = {self._role(e): (e, rows) for e, rows in factors.items() if e.kind == adapter.TOKEN_ROWS}
        has_own_rows = self._has_own_rows()
        self.stays_tied = adapted_roles.isdisjoint((roles.EMBEDDING, roles.LM_HEAD)) and not has_own_rows
        # PEFT can tie the two modules' factors, but each keeps DoRA magnitudes of its own.
        has_own_magnitudes = self.settings.stored.use_dora and not self.stays_tied
        # PEFT may ignore the flag, so it counts only where the embedding holds what the head would be given.
        has_saved_embedding = any(self._role(entry) == roles.EMBEDDING for entry in whole)
        has_trained_head = self.has_saved_head or roles.LM_HEAD in adapted_roles
        can_tie = roles.EMBEDDING in adapted_roles or (has_saved_embedding and not has_trained_head)
        differs = has_own_magnitudes or has_own_rows
        self.is_tied_by_peft = self.settings.stored.ensure_weight_tying and can_tie and not differs

    def _role(self, entry: Entry) -> str | None:
        module = None if "experts" in entry.module else self.merger.find(entry.module)
        return module.role if module else None

    def _has_own_rows(self) -> bool:
        """Whether rows of the head were trained that are not the embedding's."""
        if roles.LM_HEAD not in self._rows or roles.EMBEDDING not in self._rows:
            return roles.LM_HEAD in self._rows
        (head, head_rows), (embedding, rows) = self._rows[roles.LM_HEAD], self._rows[roles.EMBEDDING]
        indices = self.settings.token_indices
        return indices(head.module) != indices(embedding.module) or not have_same_values(head_rows, rows)

    def shared_rows(self) -> Tensors:
        """The embedding's trained rows, for a tied head that has none. PEFT saves them only once."""
        if not self.embedding or roles.LM_HEAD in self._rows or roles.EMBEDDING not in self._rows:
            return {}
        return {Entry(adapter.TOKEN_ROWS, self.head_name, "weight"): self._rows[roles.EMBEDDING][1]}

    def _as_lm_head(self, embedding: Module) -> Module:
        return embedding._replace(name=self.head_name, place=locate(self.head_name))

    def after_replacing(self) -> None:
        """Update the LM head once the tensors that were trained whole are in place."""
        merger = self.merger
        if not self.embedding:
            return
        embedding, head = merger.by_name[self.embedding.name], merger.by_name[self.head_name]
        if embedding is self.embedding and not self.has_saved_head:
            return
        # modules_to_save trains a copy, and leaves the head with the old weights. Resizing changes both.
        is_copy = any(embedding.name.endswith(name) for name in self.settings.stored.modules_to_save or ())
        if not self.has_saved_head and (not is_copy or embedding.shape != head.shape):
            merger.put(self._as_lm_head(embedding))
        elif self.stays_tied:
            self.stays_tied = have_same_values(embedding.weight, head.weight)

    def settle(self) -> Checkpoint:
        """The base, with a config that says whether the two are still tied."""
        merger = self.merger
        if not self.embedding:
            return self.base
        if not self.stays_tied and not self.is_tied_by_peft:
            note = "The adapter makes the LM head differ from the embedding, so they are no longer tied."
            return self.base.changed(config=untied(self.base.config)).with_note(note)
        embedding = merger.by_name[self.embedding.name]
        if not self.base.lm_head:
            del merger.by_name[self.head_name]
        elif embedding is not self.embedding:
            merger.put(self._as_lm_head(embedding))
        return self.base
