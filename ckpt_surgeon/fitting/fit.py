"""From a source and its budgets to the checkpoint that fits them, and the score of what was built."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ckpt_surgeon.analysis.lineage import fingerprint
from ckpt_surgeon.analysis.speed import tokens_per_second
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core import selectors
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.text import Calibration, Texts
from ckpt_surgeon.dialects.layout import declare
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting import recipe
from ckpt_surgeon.fitting.baselines import plain_hybrid, point
from ckpt_surgeon.fitting.budget import Budget, budget_of
from ckpt_surgeon.fitting.choices import (
    Allocation,
    Menu,
    Usage,
    groups_by_key,
    list_units,
    selected_units,
    total,
    unit_key,
    usage_of,
)
from ckpt_surgeon.fitting.measurements import Measurements, open_measurements, usual_path, write_measurements
from ckpt_surgeon.fitting.solver import (
    UNLIMITED,
    Aim,
    allocate,
    assumed_losses,
    cost_of,
    default_aim,
    predicted_kl,
    require_scipy,
)
from ckpt_surgeon.passes.adapt import adapt, require_runnable
from ckpt_surgeon.passes.quantize import required_calibration
from ckpt_surgeon.passes.tune import tune as tuned
from ckpt_surgeon.runtime import require_libraries
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.storage.write import destination
from ckpt_surgeon.workers import ShareBar, no_bar, scaled

if TYPE_CHECKING:
    from ckpt_surgeon.fitting.samples import Samples


_ATTEMPTS = 4


class Fitted(NamedTuple):
    checkpoint: Checkpoint  # ready to be saved
    report: dict[str, Any]
    menu: Menu  # with the cost of each choice
    samples: Samples


def fit(
    checkpoint: Checkpoint,
    *,
    calibration: Texts | None = None,
    size: int | str | None = None,
    memory: int | str | None = None,
    per_token: int | str | None = None,
    min_speed: float | None = None,
    text_only: bool = False,
    mtp: Literal["auto", "none"] = "auto",
    releases: Sequence[Checkpoint] = (),
    keep: str | Sequence[str] = (),
    context: int | None = None,
    streams: int | None = None,
    drafts: int | None = None,
    allowance: int | str | None = None,
    calibration_tokens: int | None = None,
    device: str = "auto",
    measurements: str | os.PathLike[str] | None = None,
    allow_different_model: bool = False,
    tune: bool = False,
    tp: int | None = None,
    gpu: str | None = None,
    engine: str | None = None,
) -> Checkpoint:
    """The checkpoint that is predicted to be closest to this one within the budgets, ready to save.

    Each part is rounded here, or taken from one of the `releases`. The model is run on the `calibration` text, unless
    the file of `measurements` has the costs already. Give `tp`, `gpu` and `engine` here: the choices depend on them.
    `min_speed` is in tokens a second. `text_only` drops the vision tower, and `mtp="none"` the MTP head.
    """
    data = required_calibration("fit", calibration, calibration_tokens, device)
    if isinstance(releases, Checkpoint | str) or not all(isinstance(each, Checkpoint) for each in releases):
        raise SurgeonError("`releases` takes a list of opened checkpoints.")
    source = checkpoint.for_target(tp, gpu, engine)
    dropping = recipe.dropping_passes(source, text_only, mtp)
    remaining = recipe.applied(dropping, source)
    budget = budget_of(remaining, size, memory, per_token, context, streams, drafts, allowance, min_speed)
    path = None if measurements is None else user_path(measurements)
    pinned = selectors.listed(keep)
    fitted = choose(source, releases, pinned, budget, data, path, allow_different_model, tune, dropping=dropping)
    prediction = Remark.note(f"fit predicts a KL of {fitted.report['predicted']['kl']:.3g}. 'eval' measures it.")
    return fitted.checkpoint.with_remarks(*map(Remark.warning, budget.cautions), prediction)


def choose(
    source: Checkpoint,
    donors: Sequence[Checkpoint],
    keep: Sequence[str],
    budget: Budget,
    calibration: Calibration,
    measurements: Path | None,
    allow_different_model: bool,
    tune: bool,
    bar: ShareBar = no_bar,
    dropping: Sequence[recipe.PlannedPass] = (),
) -> Fitted:
    """All of `fit` up to the build, for Python and the command line. Whatever can be refused early is."""
    # What each unit may become.
    menu = list_units(source, donors, budget.drafts, allow_different_model, partial(recipe.applied, dropping))
    kept, on_selection = selected_units(menu, source, keep)
    budget.require_reachable(menu.pinning(kept))
    require_runnable(adapt(declare(source)), in_place=False)
    require_libraries()
    require_scipy()
    from ckpt_surgeon.fitting.samples import divide_text
    from ckpt_surgeon.fitting.sensitivity import measure
    from ckpt_surgeon.runtime.device import choose_device

    device = choose_device(calibration.device)

    # What each choice costs. Kept units are measured too, so that another `keep` needs no new run.
    samples = divide_text(source, menu.units, calibration)
    if tune:
        samples.hold_out_own_text()
    model, *releases = (fingerprint(each) for each in (source, *donors))
    path = measurements or usual_path(model, samples.digest)
    destination.protect_inputs(path, [inventory for each in (source, *donors) for inventory in each.sources])
    known, on_file = open_measurements(path, source, model, samples.digest)
    if missing := known.missing(menu.units, releases):
        if measurements:
            destination.require_creatable(path, extra_name_bytes=0)
        samples.write(bar, samples.rounding, samples.probes, samples.held_out)
        rounding, probes = (samples.windows(part, bar) for part in (samples.rounding, samples.probes))
        known.add(missing, releases, *measure(source, menu.variants, missing, rounding, probes, device, bar))
        on_file += write_measurements(path, known)
    menu, on_gaps = _priced(menu, kept, known, releases, budget)

    # The cheapest choices, and the passes that build them.
    rounding_data = calibration._replace(tokens=samples.tokens)
    hybrid, closest = plain_hybrid(menu, source), allocate(menu, budget.limits)
    aim = Aim(budget.limits)
    if closest and budget.min_speed is None and budget.per_token is None:
        aim = default_aim(menu, budget.limits, closest, hybrid, hold_speed=bool(source.target.gpu))

    def passes_for(allocation: Allocation) -> list[recipe.PlannedPass]:
        return [*recipe.passes_for(allocation, source, donors, rounding_data, allow_different_model), *dropping]

    allocation, passes, result, used = _solve(menu, aim, budget.drafts, passes_for, source, donors)
    if result.calibration:
        written = tuple(tuple(window.tolist()) for window in samples.own_windows(samples.rounding))
        result = result.changed(calibration=result.calibration._replace(written=written))
    time = max(used.time, menu.least_time)
    report = {
        "budget": budget.as_json(),
        "predicted": {
            "kl": predicted_kl(menu, allocation),
            "mtp_acceptance_lost": None if known.acceptance is None else cost_of(allocation, mtp=True),
        },
        "bytes": used.stored,
        "bytes_per_step": used.step,
        "gpu": source.target.timed_device.name,
        "step_ms": time / 1e6,
        "tokens_per_second": tokens_per_second(time, budget.drafts),
        "hybrid": point(menu, hybrid, budget.drafts),
        "at_any_speed": point(menu, closest, budget.drafts) if closest and aim.step_weight else None,
        "memory": budget.serving._replace(weights=used.stored).as_json() if budget.serving else None,
        "choices": list(_choices_as_json(allocation, donors, known)),
        "text_read_as": samples.rounding.text.read_as,
        "measurements": str(path),
        "measured_now": bool(missing),
    }
    result = result.edit("fit", parameters={key: report[key] for key in ("budget", "predicted", "choices")})
    result = result.with_input_files(path, *calibration.paths)
    result = result.with_remarks(*menu.remarks, *on_selection, *on_file, *samples.warnings, *on_gaps)
    if passes and tune:
        passes.append(recipe.tuning_pass(calibration))
        result = tuned(result, source, **passes[-1].settings)
    if not passes:
        result = result.with_remarks(
            Remark.note(f"{source.label} is within the budget as it is, so nothing is quantized.")
        )
    elif source.steps:
        result = result.with_remarks(Remark.note("The output has no recipe, since other passes came before fit."))
    else:
        inputs = list(zip((source, *donors), (model, *releases), strict=True))
        result = result.changed(
            recipe=partial(recipe.recipe_text, passes, inputs, samples.rounding.text.sha256, calibration)
        )
    return Fitted(result, report, menu, samples)


def _priced(
    menu: Menu, kept: Collection[str], known: Measurements, releases: Sequence[str], budget: Budget
) -> tuple[Menu, list[Remark]]:
    """The menu with the cost of each choice, and warnings on the units that could not be measured."""
    unmeasured = [unit for unit in menu.units if unit.name not in kept and known.costs(unit, releases) is None]
    in_trunk = [unit.name for unit in unmeasured if not unit.place.mtp]
    menu, warnings = menu.pinning({*kept, *in_trunk}), []
    if len(in_trunk) < len(unmeasured):
        warnings.append(
            "The MTP head cannot be run here, so it is not measured. It gets 8 bits where the budget allows."
        )
    if in_trunk:
        warnings.append(f"Kept as they are, since they cannot be measured: {some(in_trunk, 2)}.")
        try:
            budget.require_reachable(menu)
        except SurgeonError as error:
            raise SurgeonError(f"{error} {warnings[-1]}") from None
    units = [unit.with_costs(known.costs(unit, releases) or assumed_losses(unit)) for unit in menu.units]
    return menu._replace(units=units, noise_curve=known.noise_curve), list(map(Remark.warning, warnings))


def _solve(
    menu: Menu,
    aim: Aim,
    drafts: int,
    passes_for: Callable[[Allocation], list[recipe.PlannedPass]],
    source: Checkpoint,
    donors: Sequence[Checkpoint],
) -> tuple[Allocation, list[recipe.PlannedPass], Checkpoint, Usage]:
    """Allocate, and try again with lower limits if the result is too large.

    The menu has the sizes under compressed-tensors, and a result in another layout may be a little larger.
    """
    limits = wanted = aim.limits
    for _ in range(_ATTEMPTS):
        allocation = allocate(menu, limits, aim.step_weight)
        if allocation is None:
            break
        passes = passes_for(allocation)
        result = recipe.applied(passes, source, donors)
        _require_as_chosen(result, allocation)
        used = usage_of(adapt(declare(result)), drafts)
        if all(real <= limit for real, limit in zip(used, wanted, strict=True)):
            return allocation, passes, result, used
        priced = total(menu, allocation)
        excess = [max(0, real - own) for real, own in zip(used, priced, strict=True)]
        limits = Usage(*(limit - over * (limit < UNLIMITED) for limit, over in zip(wanted, excess, strict=True)))
    raise SurgeonError("No choice of schemes was found that is within all budgets. Raise one of them a little.")


def _require_as_chosen(result: Checkpoint, allocation: Allocation) -> None:
    """Refuse a result that differs from the choice. A module's name may hold characters that a selector misreads."""
    groups = groups_by_key(result)
    for unit, choice in allocation.items():
        found = groups[unit_key(unit.modules[0])][0]
        wanted = choice.label if choice.changes else unit.modules[0].label
        if choice.donor is None and found.label != wanted:
            raise SurgeonError(f"{unit.name} would be {found.label} and not {wanted}. Pin it with `keep`.")


def _choices_as_json(allocation: Allocation, donors: Sequence[Checkpoint], known: Measurements) -> Iterator[object]:
    for unit, choice in allocation.items():
        is_assumed = unit.has_alternatives and unit.name in known.unmeasurable
        yield {
            "unit": unit.name,
            "layer": unit.place.layer,
            "role": unit.place.title,
            "part": unit.place.fused or unit.place.path,
            "scheme": choice.label,
            "from": None if choice.donor is None else donors[choice.donor].base.source.name,
            "bytes": choice.usage.stored,
            "acceptance_lost" if unit.place.mtp else "kl": None if is_assumed else choice.cost,
        }


def score_held_out(source: Checkpoint, output: Path, samples: Samples, device: str, bar: ShareBar) -> dict[str, Any]:
    """The scores of a candidate in `eval`. Acceptance is that of the first draft, as it is in the measurements."""
    from ckpt_surgeon.evaluation.prediction import model_for, predict_and_score
    from ckpt_surgeon.evaluation.scores import acceptance, scores
    from ckpt_surgeon.runtime.device import Arithmetic, choose_device
    from ckpt_surgeon.runtime.source import dtype_of, open_runnable

    if not (windows := samples.windows(samples.held_out, bar)):
        raise SurgeonError("The `calibration` text is too short, or repeats itself, so none of it was held out.")
    arithmetic = Arithmetic(choose_device(device), dtype_of(source))
    models = [model_for(each, arithmetic, drafts=1) for each in (source, open_runnable(output))]
    with ExitStack() as stack:
        advance = scaled(stack.enter_context(bar("Scoring")), 1 / 2)
        reference, before = predict_and_score(models[0], windows, None, drafts=1, advance=advance)
        stack.enter_context(closing(reference))
        prediction, after = predict_and_score(models[1], windows, reference, drafts=1, advance=advance)
        stack.enter_context(closing(prediction))
    return {
        "tokens": sum(map(len, after.loss)),
        **scores(after.loss, before.loss, after.kl, after.agreement),
        "mtp_acceptance": acceptance(prediction.drafts, after.choices)["mtp_acceptance"],
        "mtp_acceptance_of_source": acceptance(reference.drafts, before.choices)["mtp_acceptance"],
    }
