"""Refusing an adapter that lacks what was trained, or that was trained on another base."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ckpt_surgeon.analysis import lineage
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.dtypes import FLOATS
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.names import some, starred
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.folder import adapter
from ckpt_surgeon.folder.adapter import AdapterSettings, Entry, Tensors
from ckpt_surgeon.storage.read.opening import HUB_ID, open_checkpoint

NOT_GATHERED = "That happens when DeepSpeed ZeRO-3 or FSDP saves without gathering the weights. Save the adapter again."
_PAIRED = (adapter.A, adapter.B, adapter.EMBEDDING_A, adapter.EMBEDDING_B)
# What a name says about the format, and not about the model.
_FORMAT_WORDS = re.compile(r"(?:bf|fp|nvfp|mxfp|int)[0-9]+|[0-9]+bit|bnb|unsloth|awq|gptq|autoround|dynamic|hf|meta")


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
    return tensor.dtype in FLOATS and not any(band.any() for band in tensor.float_bands())


def open_named_base(adapter: Checkpoint) -> Checkpoint:
    settings = AdapterSettings(adapter)
    if not (name := settings.stored.base_model_name_or_path):
        raise SurgeonError(f"{settings.label} names no base. Give `base`.")
    try:
        return open_checkpoint(_location(name, settings, may_fetch=True) or name)
    except SurgeonError as error:
        raise SurgeonError(f"The base that the adapter names cannot be opened. {error} Give `base`.") from None


def _location(name: str, settings: AdapterSettings, may_fetch: bool) -> str | Path | None:
    """The named folder, the Hub id if the Hub may be asked, or else its snapshot in the Hub cache."""
    revision = settings.stored.revision
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return name
    if not HUB_ID.fullmatch(name):
        return None
    if may_fetch:
        return f"{name}@{revision}" if revision else name
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def remark_on_base(base: Checkpoint, settings: AdapterSettings, allow_different_model: bool) -> Remark:
    """Say which base the adapter names. Where that is at hand, refuse a base whose weights show it to be another."""
    if not (name := settings.stored.base_model_name_or_path):
        return Remark.note("The adapter names no base.")
    said, stored, named = f"The adapter was trained on {name:.200}", base.original, None
    if name in (base.label, base.base.source.hub_id) and settings.stored.revision in (None, base.base.source.commit):
        return Remark.note(f"{said}.")
    with suppress(SurgeonError, OSError, ValueError):
        location = _location(name, settings, may_fetch=not base.base.source.path)
        named = open_checkpoint(location) if location else None
    comparison = lineage.compare(stored, named) if named else None
    if not named or not comparison or not comparison.samples:
        if _has_another_name(base, name):
            return Remark.warning(f"{said}, and {base.label} seems to be another model, going by the names.")
        return Remark.note(f"{said}. That is not available, so only the shapes show that it fits {base.label}.")
    if not comparison.differing:
        return Remark.note(f"{said}, whose sampled weights agree with those of {base.label}.")
    problem = (
        f"{said}, and {base.label} has other weights: {len(comparison.differing)} of {len(comparison.samples)} "
        f"sampled modules differ, such as {comparison.differing[0].name}."
    )
    # Calibration, and passes such as an earlier merge, change the weights of the very same base.
    may_be_derived = stored.is_quantized or named.is_quantized or base.base.manifest
    if allow_different_model or (may_be_derived and not comparison.unrelated):
        return Remark.warning(problem)
    raise SurgeonError(f"{problem} `allow_different_model` overrides this.")


def _has_another_name(base: Checkpoint, name: str) -> bool:
    """Whether the names show two models. A folder's counts only if it starts alike, as Qwen3-8B-Base does."""

    def words(text: str) -> list[str]:
        pieces = re.split(r"[-_ ]+", text.rstrip("/").rpartition("/")[2].lower())
        return [piece for piece in pieces if not _FORMAT_WORDS.fullmatch(piece)]

    source = base.base.source
    ours, theirs = words(source.name), words(name)
    return ours != theirs and bool(ours[:1] == theirs[:1] or (source.hub_id and HUB_ID.fullmatch(name)))
