"""From a source and its budgets to the checkpoint that fits them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpt_surgeon import runtime
from ckpt_surgeon.analysis.step_bytes import bytes_per_token
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.text import Calibration
from ckpt_surgeon.dialects.layout import declare
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting import comparisons, recipe_file, steps
from ckpt_surgeon.fitting.budget import Budget
from ckpt_surgeon.fitting.choices import (
    Allocation,
    Bytes,
    Choice,
    Menu,
    Unit,
    groups_by_key,
    read_menu,
    selected_units,
    total,
    unit_key,
)
from ckpt_surgeon.fitting.solver import Costs, allocate, assumed_losses, cost_of, require_scipy
from ckpt_surgeon.passes.adapt import adapt, require_runnable
from ckpt_surgeon.runtime import AdvanceShare

if TYPE_CHECKING:
    from ckpt_surgeon.fitting.measuring import Measuring

_ATTEMPTS = 4


class Fitted(NamedTuple):
    checkpoint: Checkpoint  # ready to be saved
    report: dict[str, Any]
    menu: Menu
    costs: Costs


class Fitting:
    """Making one reads only headers. `prepare` reads the text, and `run` does the long work."""

    def __init__(
        self,
        source: Checkpoint,
        donors: Sequence[Checkpoint],
        keep: Sequence[str],
        budget: Budget,
        allow_different_model: bool,
    ) -> None:
        self.source, self.donors, self.budget = source, list(donors), budget
        self._allow_different_model = allow_different_model
        self._whole_menu = read_menu(source, donors, budget.drafts, allow_different_model)
        self._kept, self._remarks = selected_units(self._whole_menu, source, keep)
        budget.require_reachable(self._whole_menu.pinning(self._kept))
        require_runnable(adapt(declare(source)), in_place=False)

    def prepare(self, calibration: Calibration, measurements: Path | None) -> Measuring:
        runtime.require_libraries()
        require_scipy()
        from ckpt_surgeon.fitting.measuring import Measuring

        # Kept units are measured too, so that another `keep` needs no new run.
        self._measuring = Measuring(self.source, self.donors, self._whole_menu, calibration, measurements)
        self._calibration = calibration._replace(tokens=self._measuring.samples.tokens)
        return self._measuring

    def run(self, advance: AdvanceShare) -> Fitted:
        measuring = self._measuring
        remarks = [*self._whole_menu.remarks, *self._remarks, *measuring.run(advance)]
        remarks += map(Remark.warning, measuring.samples.text.warnings)
        if measuring.samples.probes_are_rounded_on:
            text = (
                "The `calibration` text is too short, or repeats itself, so the schemes were measured on the part that "
                "they were rounded on. The predicted KL is too low, and the choice may be poor. Give a longer text."
            )
            remarks.append(Remark.warning(text))
        menu, costs = self._priced_menu(remarks)
        allocation, passes, result, used = self._build_within_limits(menu, costs)
        if not passes:
            remarks.append(Remark.note(f"{self.source.label} is within the budget as it is, so nothing is quantized."))
        elif self.source.steps:
            remarks.append(Remark.note("The output has no recipe, since other passes came before fit."))

        report = self._report(allocation, costs, used)
        result = result.edit("fit", parameters={key: report[key] for key in ("budget", "predicted", "choices")})
        result = result.with_input_files(measuring.path, *map(Path, self._calibration.text))
        if passes and not self.source.steps:
            result = result.changed(recipe=lambda output: self._recipe(passes))
        return Fitted(result.with_remarks(*remarks), report, menu, costs)

    def _recipe(self, passes: list[steps.PlannedPass]) -> str:
        measuring = self._measuring
        model, *releases = map(recipe_file.name_of_model, (self.source, *self.donors), measuring.fingerprints)
        text = recipe_file.remembered("text", measuring.samples.text.sha256, self._calibration.text)
        return recipe_file.recipe_text(passes, self.source.target.settings, model, releases, text)

    def _priced_menu(self, remarks: list[Remark]) -> tuple[Menu, Costs]:
        """Adds a warning on the units that could not be measured."""
        measuring = self._measuring
        unmeasured = [unit for unit in self._whole_menu.units if unit not in self._kept and not measuring.costs(unit)]
        in_trunk = [unit for unit in unmeasured if not unit.place.mtp]
        menu = self._whole_menu.pinning({*self._kept, *in_trunk})
        if len(in_trunk) < len(unmeasured):
            text = "The MTP head cannot be run here, so it is not measured. It gets 8 bits where the budget allows."
            remarks.append(Remark.warning(text))
        if in_trunk:
            text = f"Kept as they are, since they cannot be measured: {some([unit.name for unit in in_trunk], 2)}."
            remarks.append(Remark.warning(text))
            try:
                self.budget.require_reachable(menu)
            except SurgeonError as error:
                raise SurgeonError(f"{error} {text}") from None
        return menu, {unit: measuring.costs(unit) or assumed_losses(unit) for unit in menu.units}

    def comparisons(self, fitted: Fitted) -> dict[str, Any]:
        return {
            "curve": comparisons.curve(fitted.menu, fitted.costs, self.budget.limits.step),
            "fixed_recipes": comparisons.fixed_recipes(fitted.menu, fitted.costs, self.source),
            "releases": comparisons.releases(fitted.menu, fitted.costs, self.donors),
        }

    def _build_within_limits(
        self, menu: Menu, costs: Costs
    ) -> tuple[Allocation, list[steps.PlannedPass], Checkpoint, Bytes]:
        """The menu has the sizes under compressed-tensors. A result in another layout may be a little larger."""
        limits = wanted = self.budget.limits
        for _ in range(_ATTEMPTS):
            allocation = allocate(menu, costs, limits)
            if allocation is None:
                break
            passes = steps.steps_for(
                allocation, self.source, self.donors, self._calibration, self._allow_different_model
            )
            result = steps.applied(passes, self.source, self.donors)
            _require_as_chosen(result, allocation)
            built = adapt(declare(result))
            used = Bytes(built.nbytes, bytes_per_token(built, self.budget.drafts))
            if used.stored <= wanted.stored and used.step <= wanted.step:
                return allocation, passes, result, used
            priced = total(menu, allocation)
            limits = Bytes(*(limit - max(0, real - own) for limit, real, own in zip(wanted, used, priced, strict=True)))
        raise SurgeonError("No choice of schemes was found that is within all budgets. Raise one of them a little.")

    def _measured_cost(self, unit: Unit, choice: Choice) -> float | None:
        costs = self._measuring.costs(unit)
        return costs[unit.choices.index(choice)] if costs else None

    def _report(self, allocation: Allocation, costs: Costs, used: Bytes) -> dict[str, Any]:
        serving = self.budget.serving
        lost = None if self._measuring.known.acceptance is None else cost_of(allocation, costs, mtp=True)
        choices = [
            {
                "unit": unit.name,
                "layer": unit.place.layer,
                "role": unit.place.title,
                "part": unit.place.fused or unit.place.path,
                "scheme": choice.label,
                "from": None if choice.donor is None else self.donors[choice.donor].base.source.name,
                "bytes": choice.nbytes.stored,
                "acceptance_lost" if unit.place.mtp else "kl": self._measured_cost(unit, choice),
            }
            for unit, choice in allocation.items()
        ]
        return {
            "budget": self.budget.as_json(),
            "predicted": {"kl": cost_of(allocation, costs), "mtp_acceptance_lost": lost},
            "bytes": used.stored,
            "bytes_per_step": used.step,
            "memory": serving._replace(weights=used.stored).as_json() if serving else None,
            "choices": choices,
            "text_read_as": self._measuring.samples.text.read_as,
        }


def _require_as_chosen(result: Checkpoint, allocation: Allocation) -> None:
    """A module's name can hold characters that mean something else in a selector."""
    groups = groups_by_key(result)
    for unit, choice in allocation.items():
        found = groups[unit_key(unit.modules[0])][0]
        wanted = choice.label if choice.changes else unit.modules[0].label
        if choice.donor is None and found.label != wanted:
            raise SurgeonError(f"{unit.name} would be {found.label} and not {wanted}. Pin it with `keep`.")
