"""What each choice costs: from the file of measurements, and for whatever that lacks, from a run of the model."""

from pathlib import Path
from typing import Any

from ckpt_surgeon.analysis.lineage import fingerprint
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.codecs import weights
from ckpt_surgeon.core import stacks
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.text import Calibration
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting import measurements as files
from ckpt_surgeon.fitting.choices import Choice, Menu, Unit, groups_by_key, unit_key
from ckpt_surgeon.runtime import AdvanceShare
from ckpt_surgeon.runtime.arithmetic import choose_device
from ckpt_surgeon.runtime.calibration.sample import wanted_tokens
from ckpt_surgeon.runtime.model_source import ModelSource
from ckpt_surgeon.runtime.sensitivity.held_out import score_held_out
from ckpt_surgeon.runtime.sensitivity.run import Sensitivity
from ckpt_surgeon.runtime.sensitivity.samples import divide_text
from ckpt_surgeon.runtime.sensitivity.trials import Request
from ckpt_surgeon.storage.write import destination


class Measuring:
    """Whatever can be refused without reading weights is refused when this is made. `run` does the long work."""

    def __init__(
        self, source: Checkpoint, donors: list[Checkpoint], menu: Menu, calibration: Calibration, path: Path | None
    ) -> None:
        self._source, self._menu, self._model = source, menu, ModelSource.open(source)
        self._device = choose_device(calibration.device)
        self._modules = {unit: stacks.split(unit.modules, source.hidden_size) for unit in menu.units if unit.is_open}
        modules = [module for group in self._modules.values() for module in group] or menu.units[0].modules
        tokens = calibration.tokens or wanted_tokens(modules, source.settings)
        self.samples = divide_text(self._model, calibration, tokens)
        self.fingerprints = [fingerprint(each) for each in (source, *donors)]
        self._donor_keys = [f"release {each[:16]}" for each in self.fingerprints[1:]]
        self._remarks: list[Remark] = []

        model, text = self.fingerprints[0], self.samples.digest
        self.path, self._is_named = path or files.usual_path(model, text), path is not None
        destination.protect_inputs(self.path, [each for one in (source, *donors) for each in one.sources])
        self.known = files.Measurements(files.FORMAT, files.VERSION, model, text)
        if self.path.exists():
            self.known = files.read_measurements(self.path)
            if self.known.model != model and self.known.model == files.sampled_fingerprint(source):
                model = self.known.model
                doubt = "knows its model only by the first values of each tensor. If it is for another fine-tune"
                self._remarks.append(Remark.warning(f"{self.path} {doubt}, give another name as `measurements`."))
            if (self.known.model, self.known.text) != (model, text):
                other = "model" if self.known.model != model else "text, `calibration_tokens` or way of rounding"
                raise SurgeonError(
                    f"{self.path} was measured for another {other}. Give another name as `measurements`."
                )
        self._missing = {unit: choices for unit in self._modules if (choices := self._unknown(unit))}
        if self._missing and self._is_named:
            destination.require_creatable(self.path, extra_name_bytes=0)
        self._sensitivity = self._plan_run() if self._missing else None

    @property
    def is_needed(self) -> bool:
        return self._sensitivity is not None

    def run(self, advance: AdvanceShare) -> list[Remark]:
        if not self._sensitivity:
            return self._remarks
        measured = self._sensitivity.run(advance)
        for unit, choices in self._missing.items():
            if unit.name in measured.costs:
                costs = zip(map(self._key, choices), measured.costs[unit.name], strict=True)
                self.known.of(unit.place.mtp).setdefault(unit.name, {}).update(costs)
            else:
                self.known.unmeasurable.append(unit.name)
        if measured.acceptance is not None:
            self.known.acceptance = measured.acceptance
        self._sensitivity = None
        try:
            files.write_measurements(self.path, self.known)
        except OSError as error:
            text = f"The measurements could not be kept in {self.path}: {error.strerror}. See `measurements`."
            self._remarks.append(Remark.warning(text))
        return self._remarks

    def costs(self, unit: Unit) -> list[float] | None:
        """For each of its choices. None if the unit cannot be measured."""
        if unit.is_open and unit.name in self.known.unmeasurable:
            return None
        known = self.known.of(unit.place.mtp).get(unit.name, {})
        return [known[self._key(choice)] if choice.changes else 0.0 for choice in unit.choices]

    def score(self, result: Checkpoint, advance: AdvanceShare) -> dict[str, Any]:
        if not self.samples.held_out:
            raise SurgeonError("The `calibration` text is too short, or repeats itself, so none of it was held out.")
        return score_held_out(self._model, ModelSource.open(result), self.samples.held_out, self._device, advance)

    def _key(self, choice: Choice) -> str:
        return choice.label if choice.donor is None else self._donor_keys[choice.donor]

    def _unknown(self, unit: Unit) -> list[Choice]:
        if unit.name in self.known.unmeasurable:
            return []
        known = self.known.of(unit.place.mtp).get(unit.name, {})
        return [choice for choice in unit.choices if choice.changes and self._key(choice) not in known]

    def _plan_run(self) -> Sensitivity:
        source, offers = self._source, [groups_by_key(variant) for variant in self._menu.variants]
        requests = []
        for unit, choices in self._missing.items():
            modules = self._modules[unit]
            encodings = [choice.encoding for choice in choices if choice.encoding]
            donors = [choice.donor for choice in choices if choice.donor is not None]
            examples = [weights.encode(modules[:1], encoding, source.dtype)[0] for encoding in encodings]
            examples += [offers[donor][unit_key(modules[0])][0] for donor in donors]
            requests.append(Request(unit.name, modules, encodings, donors, examples))
        has_head = any(unit.modules[0].is_lm_head for unit in self._missing)
        as_requested = source.edit(
            "measure",
            put=[module for request in requests for module in request.modules],
            drop=[module for unit in self._missing for module in unit.modules if module.is_stack],
            config=untied(source.config) if has_head else None,
        )
        variants = [ModelSource.open(variant) for variant in self._menu.variants]
        return Sensitivity(ModelSource.open(as_requested), variants, requests, self.samples, self._device)
