"""Checking that another checkpoint holds the same model, before its modules are mixed in."""

from collections.abc import Sequence
from contextlib import suppress

from ckpt_surgeon.analysis import lineage
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs.weights import MapRows
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.errors import SurgeonError

_CHANGE_THE_MODEL = ("merge_lora", "put_tensors", "rescale_conv1d")


def vetted(
    checkpoint: Checkpoint, donor: Checkpoint, allow_different_model: bool, taken: Sequence[Module] = ()
) -> Checkpoint:
    """The checkpoint with the donor as a source of trunk modules, for which it must be the very same model."""
    _require_same_submodels(checkpoint, donor, taken or list(checkpoint.modules.values()))
    if donor.base in checkpoint.same_model_sources:
        return checkpoint.with_source(donor)
    _require_same_layout(checkpoint, donor)
    names = f"{donor.label} and {checkpoint.label}"
    if conflict := lineage.shape_conflict(checkpoint, donor, taken):
        # Single modules of another model can still fit.
        if not taken:
            raise SurgeonError(f"{names} are different models: {conflict}.")
        _require_same_shapes(checkpoint, donor, taken)
        return _admitted(checkpoint, donor, f"{names} are different models: {conflict}.", allow_different_model)
    comparison = lineage.compare(checkpoint, donor)
    problem = _why_not_the_same(comparison, names)
    result = _admitted(checkpoint, donor, problem, allow_different_model)
    if comparison.differing and not problem:
        result = result.with_warning(
            f"{names} look like a fine-tune and its base: {len(comparison.differing)} of "
            f"{len(comparison.samples)} sampled modules differ, such as {comparison.differing[0].name}. "
            "The swap undoes part of the tuning."
        )
    return result.changed(same_model_sources=(*checkpoint.same_model_sources, donor.base))


def vetted_for_combining(
    checkpoint: Checkpoint, other: Checkpoint, allow_different_model: bool, chosen: Sequence[Module]
) -> Checkpoint:
    """The checkpoint with the other as a source of values to compute with, where a fine-tune is the normal case."""
    _require_same_submodels(checkpoint, other, chosen)
    _require_same_layout(checkpoint, other)
    problem = _why_not_the_same(lineage.compare(checkpoint, other), f"{other.label} and {checkpoint.label}")
    return _admitted(checkpoint, other, problem, allow_different_model)


def vetted_for_tuning(checkpoint: Checkpoint, original: Checkpoint, allow_different_model: bool) -> Checkpoint:
    """The checkpoint with its original as a source. Only predictions are compared, so scales may have been moved."""
    names, problem = f"{original.label} and {checkpoint.label}", None
    if conflict := lineage.shape_conflict(checkpoint, original, ()):
        raise SurgeonError(f"{names} are different models: {conflict}.")
    if changes := sorted(_changes_to_model(checkpoint) - _changes_to_model(original)):
        problem = f"{original.label} has not been through {changes[0]}, which tuning towards it would undo."
    elif original.base is not checkpoint.base and original.base not in checkpoint.same_model_sources:
        comparison = lineage.compare(checkpoint.original if checkpoint.calibration else checkpoint, original)
        # Calibration and tuning move the linear layers, norms and routers. A fine-tune moves the rest too.
        moved = [each.name for each in comparison.differing if each.role in (roles.EMBEDDING, roles.RECURRENT_STATE)]
        if comparison.unrelated or comparison.unrelated_samples:
            problem = _why_not_the_same(comparison, names)
        elif moved:
            problem = f"{names} look like a fine-tune and its base, since {moved[0]} differs. Tuning would undo that."
    return _admitted(checkpoint, original, problem, allow_different_model)


def _changes_to_model(checkpoint: Checkpoint) -> set[str]:
    """The passes that have made it another model, and not only another form of the one that was opened."""
    changes = {step.name for step in checkpoint.steps if step.name in _CHANGE_THE_MODEL}
    operations = (operation for module in checkpoint.modules.values() for operation in module.weight.operations())
    return changes | ({"a function of yours"} if any(isinstance(each, MapRows) for each in operations) else set())


def _require_same_shapes(checkpoint: Checkpoint, donor: Checkpoint, taken: Sequence[Module]) -> None:
    for module in taken:
        own = checkpoint.counterpart(module, donor) or (checkpoint.embedding if module.is_lm_head else None)
        if own and own.shape != module.shape:
            raise SurgeonError(
                f"{donor.label} and {checkpoint.label} are different models: {module.name} has shape "
                f"{list(module.shape)} in the one and {list(own.shape)} in the other."
            )


def _require_same_layout(checkpoint: Checkpoint, donor: Checkpoint) -> None:
    if donor.base.native != checkpoint.base.native:
        raise SurgeonError(
            f"{donor.label} and {checkpoint.label} cannot be mixed: "
            "Mistral's native layout orders attention rows differently."
        )


def _require_same_submodels(checkpoint: Checkpoint, donor: Checkpoint, modules: Sequence[Module]) -> None:
    """Refuse modules of a stack of layers that one side lacks. Where there are several, the prefix decides."""
    if len(checkpoint.submodels) <= 1 and len(donor.submodels) <= 1:
        return
    for module in modules:
        place = module.place
        for side in (checkpoint, donor):
            if place.layer is not None and not place.mtp and side.submodels and place.submodel not in side.submodels:
                prefixes = " and ".join(f"{prefix}layers" for prefix in side.submodels.values())
                raise SurgeonError(
                    f"There are several stacks of layers, and it is unclear where {module.name} belongs in "
                    f"{side.label}, which has {prefixes}. Give both checkpoints the same prefixes with 'rename'."
                )


def _why_not_the_same(comparison: lineage.SampleComparison, names: str) -> str | None:
    if comparison.unrelated:
        cosine, subject = comparison.cosine, "their weights"
    elif comparison.unrelated_samples:
        cosine, subject = comparison.unrelated_samples[0].cosine, comparison.unrelated_samples[0].name
    elif comparison.smoothed:
        return (
            f"{names} scale their inputs differently, as AWQ and SmoothQuant do ({comparison.smoothed[0].name}), "
            "so the layers of one do not fit the norms of the other. Use only one of them."
        )
    else:
        return None
    return f"{names} are not the same model: the cosine of {subject} is {cosine:.2f}, where 1 is expected."


def vetted_for_mtp(checkpoint: Checkpoint, source: Checkpoint, allow_different_model: bool) -> Checkpoint:
    """The checkpoint with a source of an MTP head, where a base model's head on its fine-tune is the normal case."""
    if source.base in checkpoint.same_model_sources:
        return checkpoint.with_source(source)
    comparison = lineage.compare(checkpoint, source)
    if comparison.cosine is None and source.open_parent_folder:
        with suppress(SurgeonError):
            comparison = lineage.compare(checkpoint, source.open_parent_folder())
    if comparison.cosine is None:
        note = f"{source.label} has no trunk to compare, so only the shapes show that its head belongs here."
        return checkpoint.with_source(source).with_note(note)
    reason = f"the cosine of their weights is {comparison.cosine:.2f}"
    problem = f"{source.label} is unrelated to {checkpoint.label}: {reason}." if comparison.unrelated else None
    return _admitted(checkpoint, source, problem, allow_different_model)


def _admitted(checkpoint: Checkpoint, donor: Checkpoint, problem: str | None, allowed: bool) -> Checkpoint:
    """The checkpoint with the donor as a source. A problem is refused, or if it is `allowed`, warned of."""
    if problem and not allowed:
        raise SurgeonError(f"{problem} `allow_different_model` overrides this.")
    result = checkpoint.with_source(donor)
    return result.with_warning(problem) if problem else result


def counterpart(module: Module, donor: Checkpoint) -> Module:
    """A vetted donor's version of a module, under that module's name."""
    # `vetted` has made sure that the donor has all submodels of the module's own checkpoint.
    twin = donor.counterpart(module, owner=donor)
    if twin is None:
        raise SurgeonError(f"{donor.label} has no {module.name}.")
    if twin.flaw:
        twin._replace(name=f"{donor.label}: {twin.name}").require_whole()
    if "bias" in module.parts and "bias" not in twin.parts:
        raise SurgeonError(f"{donor.label}: {twin.name} lacks its bias.")
    return twin._replace(name=module.name, place=module.place)
