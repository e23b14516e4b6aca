"""Adapters that lack what was trained: tensors that are empty or zero, and parts that only the config has."""

from collections.abc import Iterable, Iterator

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.dtypes import FLOATS
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.names import some, starred
from ckpt_surgeon.core.tensor import Tensor, band_rows, spans
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.folder import adapter
from ckpt_surgeon.folder.adapter import AdapterSettings, Entry, Tensors

NOT_GATHERED = "That happens when DeepSpeed ZeRO-3 or FSDP saves without gathering the weights. Save the adapter again."
_PAIRED = (adapter.A, adapter.B, adapter.EMBEDDING_A, adapter.EMBEDDING_B)


def require_values(base: Checkpoint, whole: Tensors, factors: Tensors, settings: AdapterSettings) -> None:
    """Refuse an adapter that has lost a trained tensor."""
    if empty := [entry.module for entry, tensor in (whole | factors).items() if not tensor.size]:
        raise SurgeonError(f"The adapter's tensors for {some(sorted(set(empty)))} are empty. {NOT_GATHERED}")
    rows = {entry: tensor for entry, tensor in factors.items() if entry.kind == adapter.TOKEN_ROWS}
    matrices = {entry: tensor for entry, tensor in (whole | rows).items() if len(tensor.shape) == 2}
    if zero := [entry.module for entry, tensor in matrices.items() if _is_zero(tensor)]:
        raise SurgeonError(f"The adapter's trained {some(zero)} holds only zeros. {NOT_GATHERED}")
    stored = settings.stored
    if stored.trainable_token_indices and not rows:
        raise SurgeonError(f"{settings.label} has trainable_token_indices, but the trained rows are missing.")
    in_base = [name for name, module in base.modules.items() if not module.place.mtp]
    in_adapter = [entry.module for entry in whole]
    if base.is_tied:
        # One table stands for both only where PEFT kept them tied.
        (in_adapter if stored.ensure_weight_tying else in_base).append("lm_head")
    if absent := _absent(stored.modules_to_save or (), in_base, in_adapter):
        raise SurgeonError(
            f"{settings.label} lists {some(absent)} under modules_to_save, but the trained weights are missing. "
            "Save the adapter again or, to keep the base's weights, remove that entry."
        )


def untrained_parts(base: Checkpoint, whole: Tensors, factors: Tensors, settings: AdapterSettings) -> Iterator[Remark]:
    """Warn of kinds of module that the adapter should change and does not. Refuse it if it changes nothing."""
    pairs: dict[tuple[str, int], dict[str, list[Tensor]]] = {}
    for entry, tensor in factors.items():
        if entry.kind in _PAIRED and entry.part == "weight":
            pairs.setdefault((starred(entry.module), entry.depth), {}).setdefault(entry.module, []).append(tensor)
    idle = [kind for kind, peers in pairs.items() if all(any(map(_is_zero, pair)) for pair in peers.values())]
    has_no_scale = not settings.stored.lora_alpha and not settings.stored.alpha_pattern
    if pairs and (len(idle) == len(pairs) or has_no_scale):
        text = "lora_alpha is zero" if has_no_scale else "In each of the adapter's pairs of factors, one is all zeros"
        if not whole and all(entry.kind in _PAIRED for entry in factors):
            raise SurgeonError(f"{text}, so the adapter changes nothing. It is untrained, or was saved wrongly.")
        yield Remark.warning(f"{text}, so the factors change nothing.")
    # Training on text alone leaves the factors of a vision tower at zero.
    elif untrained := [name for name, _ in idle if locate(name).role != roles.VISION and "mtp." not in name]:
        yield Remark.warning(f"The adapter's factors for {some(untrained)} are zero in every layer, so untrained.")

    # PEFT adapts routers and experts as parameters, under other names than the config's.
    renamed = (roles.VISION, roles.EXPERTS, roles.ROUTER)
    linear = [name for name, module in base.modules.items() if not module.place.mtp and module.role not in renamed]
    stored = settings.stored
    is_narrowed = stored.exclude_modules or stored.layers_to_transform is not None
    targets = stored.target_modules if isinstance(stored.target_modules, list) and not is_narrowed else []
    absent = _absent(targets, linear, [entry.module for entry in (*whole, *factors)])
    stacks = {name.rpartition(".")[2]: name for name in stored.target_parameters or () if "experts." in name}
    if len({entry.depth for entry in factors if _is_on_experts(entry)}) < len(stacks):
        absent.append(" or ".join(stacks.values()))
    if absent:
        yield Remark.warning(f"{settings.label} targets {some(absent)}, but the factors for that are missing.")


def _is_on_experts(entry: Entry) -> bool:
    return "experts" in entry.module.split(".")


def _absent(listed: Iterable[str], in_base: list[str], in_adapter: list[str]) -> list[str]:
    """The listed names that the base has and the adapter has not. PEFT passes over names that a model lacks."""
    ours, theirs = (".{}.".format(". .".join(modules)) for modules in (in_base, in_adapter))
    return [name for name in listed if f".{name}." in ours and f".{name}." not in theirs]


def _is_zero(tensor: Tensor) -> bool:
    bands = spans(tensor.height, band_rows(tensor.width))
    return tensor.dtype in FLOATS and not any(tensor.floats(start, stop).any() for start, stop in bands)
