"""The gate that another checkpoint's modules pass before they are mixed in."""

from collections.abc import Sequence
from contextlib import suppress

from ckpt_surgeon.analysis import lineage
from ckpt_surgeon.core.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.errors import SurgeonError

_OVERRIDE = "`allow_different_model` overrides this."


def vetted(
    checkpoint: Checkpoint, donor: Checkpoint, allow_different_model: bool, taken: Sequence[Module] = ()
) -> Checkpoint:
    """For swapping trunk modules, which needs the very same model."""
    if donor.base in checkpoint.same_model_sources:
        return checkpoint
    names = f"{donor.label} and {checkpoint.label}"
    if donor.base.native != checkpoint.base.native:
        raise SurgeonError(f"{names} cannot be mixed: Mistral's native layout orders attention rows differently.")
    if conflict := lineage.shape_conflict(checkpoint, donor, {module.place.key for module in taken}):
        raise SurgeonError(f"{names} are different models: {conflict}.")
    found, remarks = lineage.compare(checkpoint, donor), []
    if found.unrelated or found.unrelated_samples:
        cosine, where = (
            (found.cosine, "their weights")
            if found.unrelated
            else (found.unrelated_samples[0].cosine, found.unrelated_samples[0].name)
        )
        problem = f"{names} are not the same model: the cosine of {where} is {cosine:.2f}, where 1 is expected."
    elif found.smoothed:
        problem = (
            f"{names} scale their inputs differently, as AWQ and SmoothQuant do ({found.smoothed[0].name}), "
            "so one's layers do not fit the other's norms. Build without a donor."
        )
    else:
        problem = ""
        if found.differing:
            remarks.append(
                Remark.warning(
                    f"{names} look like a fine-tune and its base: {len(found.differing)} of {len(found.samples)} "
                    f"sampled modules differ, such as {found.differing[0].name}. The swap undoes part of the tuning."
                )
            )
    return (
        _admitted(checkpoint, donor, problem, allow_different_model)
        .with_remarks(*remarks)
        .changed(same_model_sources=(*checkpoint.same_model_sources, donor.base))
    )


def related(checkpoint: Checkpoint, source: Checkpoint, allow_different_model: bool) -> Checkpoint:
    """For grafting a head, where a base model's on its fine-tune is the normal case."""
    if source.base in checkpoint.same_model_sources:
        return checkpoint
    found = lineage.compare(checkpoint, source)
    if found.cosine is None and source.open_parent_folder:
        with suppress(SurgeonError):
            found = lineage.compare(checkpoint, source.open_parent_folder())
    if found.cosine is None:
        remark = Remark.note(
            f"{source.label} has no trunk to compare, so only the shapes show that its head belongs here."
        )
        return checkpoint.with_source(source).with_remarks(remark)
    problem = f"{source.label} is unrelated to {checkpoint.label}: the cosine of their weights is {found.cosine:.2f}."
    return _admitted(checkpoint, source, problem * found.unrelated, allow_different_model)


def _admitted(checkpoint: Checkpoint, donor: Checkpoint, problem: str, allowed: bool) -> Checkpoint:
    if problem and not allowed:
        raise SurgeonError(f"{problem} {_OVERRIDE}")
    return checkpoint.with_source(donor).with_remarks(*[Remark.warning(f"{problem}")] * bool(problem))


def counterpart(module: Module, donor: Checkpoint) -> Module:
    """The donor's version of a module, under this checkpoint's name."""
    twin = donor.by_place.get(module.place.key)
    if twin is None:
        raise SurgeonError(f"{donor.label} has no {module.name}.")
    if twin.flaw:
        twin._replace(name=f"{donor.label}: {twin.name}").require_whole()
    if "bias" in module.parts and "bias" not in twin.parts:
        raise SurgeonError(f"{donor.label}: {twin.name} lacks its bias.")
    return twin._replace(name=module.name, place=module.place)
