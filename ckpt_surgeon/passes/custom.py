"""Passes that bring in a user's own values: a function of one checkpoint or of two, or ready arrays."""

from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np

from ckpt_surgeon.analysis import lineage
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.codecs.table import identify, split_name
from ckpt_surgeon.core import roles, selectors, stacks
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.dtypes import FLOATS, UNDECODABLE, Array
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import BIAS_PARTS, Module
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.operations import casted, converted, finite, from_array
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.dialects.assembly import assemble, locator
from ckpt_surgeon.errors import SurgeonError, suggestion
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.passes.modules import with_decoded_groups, with_stacked_experts
from ckpt_surgeon.passes.vetting import vetted_for_combining


def map_weights(
    checkpoint: Checkpoint, select: str | Sequence[str], function: Callable[[Array], Array], *, name: str
) -> Checkpoint:
    """Apply `function` to the selected weights while they are saved, and record the pass as `name`.

    It gets float32 bands of whole rows, on any thread, and returns the same shape. Quantized weights end in 16 bits,
    and so do those that engines fuse with them.
    """
    selection = selectors.select(checkpoint.modules.values(), select)
    mapped = [_mapped(module, function, checkpoint.dtype) for module in selection.modules]
    modules, remarks = with_decoded_groups(checkpoint, mapped)
    edited = checkpoint.edit(name, put=modules, parameters={"select": selectors.listed(select)})
    return edited.with_remarks(*selection.remarks, *remarks)


def _mapped(module: Module, function: Callable[..., Array], dtype: str, *others: Module) -> Module:
    result = weights.mapped(module, function, dtype, *others)
    return _with_finite(result, result.weight_part, result.weight)


def _with_finite(module: Module, part: str, tensor: Tensor) -> Module:
    refusal = f"The function gives NaN, infinity or values too large for {tensor.dtype} in {module.tensor_name(part)}."
    return module.with_parts(**{part: finite(tensor, refusal)})


def combine_weights(
    checkpoint: Checkpoint,
    other: Checkpoint,
    select: str | Sequence[str],
    function: Callable[[Array, Array], Array],
    *,
    name: str,
    allow_different_model: bool = False,
) -> Checkpoint:
    """Replace the selected weights and their biases with `function(ours, theirs)`, and record the pass as `name`.

    The function gets the same float32 band of rows from both checkpoints, whatever their formats, while the result
    is saved. Quantized weights end in 16 bits, and so do those that engines fuse with them.
    """
    if not isinstance(other, Checkpoint):
        raise SurgeonError(f"`other` must be a Checkpoint, as ckpt_surgeon.open returns it, not {other!r:.60}.")
    selection = selectors.select(checkpoint.modules.values(), select)
    remarks = list(selection.remarks)
    if buffers := [module.name for module in selection.modules if _holds_plain_integers(module)]:
        remarks.append(Remark.warning(f"Not combined, since they are stored as integers: {some(buffers)}."))
    chosen = [module for module in selection.modules if not _holds_plain_integers(module)]
    checkpoint = vetted_for_combining(checkpoint, other, allow_different_model, chosen)
    experts = stacks.split(filter(stacks.is_clear_stack, other.modules.values()))
    with_experts = other.changed(modules={**{expert.name: expert for expert in experts}, **other.modules})
    combined = [_combined(m, _partner(m, checkpoint, with_experts), function, checkpoint.dtype) for m in chosen]

    modules, widening = with_decoded_groups(checkpoint, combined)
    dropped: list[Module] = []
    if any(module.role == roles.EXPERTS and module.scheme.quantized for module in chosen):
        modules, dropped = with_stacked_experts(checkpoint, modules)
    parameters = {"other": other.base.source.name, "select": selectors.listed(select)}
    return checkpoint.edit(name, put=modules, drop=dropped, parameters=parameters).with_remarks(*remarks, *widening)


def _holds_plain_integers(module: Module) -> bool:
    return not module.scheme.codec.understood and len(module.parts) == 1 and not module.weight.dtype.startswith("F")


def _partner(module: Module, checkpoint: Checkpoint, other: Checkpoint) -> Module:
    """A module's values in the other checkpoint, which must list the experts of its stacks one by one too."""
    partner = other.counterpart(module, checkpoint)
    if partner is None and stacks.is_clear_stack(module):
        experts = [weights.as_floats(_partner(expert, checkpoint, other), "F32") for expert in stacks.split([module])]
        return stacks.restacked(module, [each.with_parts(weight=casted(each.weight, "F32")) for each in experts])
    if partner is None and module.role == roles.LM_HEAD and other.is_tied:
        partner = other.embedding
    if partner is None:
        example = "mtp" if module.place.mtp else module.name
        raise SurgeonError(f"{other.label} has no {module.name}. The selector '!{example}' leaves it out.")
    if partner.flaw:
        raise SurgeonError(f"{other.label}: {partner.name} {partner.flaw.text}.")
    partner = lineage.oriented_like(partner, module)
    if partner.shape != module.shape:
        raise SurgeonError(
            f"{module.name} has shape {list(module.shape)} in {checkpoint.label} "
            f"and {list(partner.shape)} in {other.label}, so the two cannot be combined."
        )
    return partner


def _combined(module: Module, partner: Module, function: Callable[[Array, Array], Array], dtype: str) -> Module:
    result = _mapped(module, function, dtype, partner)
    ours, theirs = module.bias, partner.bias
    if module.weight_part in BIAS_PARTS or not (ours or theirs):
        return result
    if ours is None or theirs is None or ours.shape != theirs.shape:
        raise SurgeonError(f"{module.name} does not have a bias of the same shape in both checkpoints.")
    part = next(part for part in BIAS_PARTS if part in module.parts)
    return _with_finite(result, part, weights.mapped_tensor(function, (ours, theirs), ours.dtype))


def put_tensors(
    checkpoint: Checkpoint, arrays: Mapping[str, Any], *, name: str = "put_tensors", dtype: str | None = None
) -> Checkpoint:
    """Add or replace tensors with copies of numpy arrays or torch tensors, and record the pass as `name`.

    A key is a tensor's name, or a module's name to replace its weight with these values. A replacement is stored in
    the dtype of the tensor that it replaces and a new tensor in its own, unless `dtype` names another, such as "BF16".
    """
    if not arrays:
        raise SurgeonError("put_tensors was given no arrays.")
    changed: dict[str, Module] = {}
    new_tensors: dict[str, Tensor] = {}
    digests = {}
    for key, array in arrays.items():
        if not isinstance(key, str) or "" in key.split(".") or not key.isprintable() or key == "__metadata__":
            raise SurgeonError(f"{key!r} cannot be the name of a tensor.")
        tensor = from_array(array, key)
        digests[key] = sha256(tensor.rows().data).hexdigest() if tensor.size else sha256().hexdigest()
        module_name, part = (key, "") if key in checkpoint.modules else split_name(key)
        if _has_invalid_values(tensor, locate(module_name).role):
            raise SurgeonError(f"{key}: the array holds NaN or infinity.")
        if module := changed.get(module_name) or checkpoint.modules.get(module_name):
            changed[module_name] = _with_tensor(module, part, tensor, dtype, checkpoint.dtype)
        else:
            new_tensors[key] = converted(tensor, dtype or tensor.dtype, key)

    put = [identify(module.name, module.parts, module.place, module.scheme) for module in changed.values()]
    put += _new_modules(checkpoint, new_tensors)
    for module in put:
        if module.flaw:
            raise SurgeonError(f"With these arrays, {module.name} would be broken: {module.flaw.text}.")
    modules, remarks = with_decoded_groups(checkpoint, put)
    # An unknown tensor may be meant, as a new buffer, but is more often misspelt.
    if unknown := [m.name for m in put if m.role == roles.UNKNOWN and m.name not in checkpoint.modules]:
        hint = suggestion(unknown[0], checkpoint.modules)
        remarks.append(Remark.warning(f"{some(unknown)}: added as new, but no role is known for that name.{hint}"))
    config = None
    if checkpoint.is_tied and any(module.is_lm_head for module in put):
        config = untied(checkpoint.config)
        remarks.append(Remark.note("The LM head is no longer tied to the embedding, since engines would ignore it."))
    edited = checkpoint.edit(name, put=modules, config=config, parameters={"sha256": digests})
    if any(module.place.mtp for module in put):
        edited = edited.with_true_mtp_key()
    return edited.with_remarks(*remarks)


def _has_invalid_values(tensor: Tensor, role: str) -> bool:
    """Whether it holds NaN or infinity. Only a tensor that is no known weight may hold infinity, as a mask does."""
    if not tensor.size or not tensor.dtype.startswith(("F", "BF")) or tensor.dtype in UNDECODABLE:
        return False
    values = tensor.numpy()
    return bool((np.isnan(values) if role == roles.UNKNOWN else ~np.isfinite(values)).any())


def _with_tensor(module: Module, part: str, tensor: Tensor, dtype: str | None, model_dtype: str) -> Module:
    """The module with this tensor as one of its parts. An empty `part` stands for its weight as values."""
    key = module.tensor_name(part)
    is_coded = module.scheme.quantized and len(module.parts.keys() - {"bias"}) > 1
    if is_coded and part in ("", "weight") and (dtype or tensor.dtype) in FLOATS:
        if part in module.parts and not dtype:
            raise SurgeonError(
                f"{key} holds {module.label} codes, so an array of floats is ambiguous. Use the key '{module.name}' "
                f"for the weight's values, or `dtype={module.weight.dtype}` for codes that keep their scales."
            )
        return module.stored_as(FLOAT, {"weight": converted(tensor, dtype or model_dtype, key)})
    part = part or module.weight_part
    stored_dtype = module.parts[part].dtype if part in module.parts else tensor.dtype
    return module.with_parts(**{part: converted(tensor, dtype or stored_dtype, key)})


def _new_modules(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> list[Module]:
    modules = assemble(tensors, checkpoint.config, checkpoint.quantization_copies)
    # Only the names of all modules show where a trailing MTP head starts.
    place_of = locator({**checkpoint.modules, **modules}, checkpoint.config, checkpoint.base.native)
    return [module._replace(place=place_of(name)) for name, module in modules.items()]
