"""The file that keeps what each choice costs, so that another budget needs no run of the model."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.fitting.choices import Choice, Unit
from ckpt_surgeon.storage.paths import user_path
from ckpt_surgeon.storage.write.stream import write_whole
from ckpt_surgeon.workers import in_parallel

FORMAT = "ckpt-surgeon measurements"
VERSION = 1
_LARGEST_FILE = 64 << 20
_SAMPLED_ELEMENTS = 256  # or one row, if that is longer

_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_Costs = dict[str, dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e30)]]]  # by unit, then by choice


class _Heading(msgspec.Struct):
    format: str
    version: int


class Measurements(msgspec.Struct):
    format: str
    version: int
    model: str  # its fingerprint
    text: str  # a digest of the tokens that were read
    kl: _Costs = {}
    acceptance_lost: _Costs = {}
    unmeasurable: list[str] = []  # units whose inputs transformers' code does not show
    # Of the first draft, with the source's MTP head.
    acceptance: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    noise_curve: list[tuple[_Positive, _Positive]] = []

    def costs(self, unit: Unit, releases: Sequence[str]) -> list[float] | None:
        """The cost of each choice, or None if the unit cannot be measured. `releases` are the donors' fingerprints."""
        if unit.has_alternatives and unit.name in self.unmeasurable:
            return None
        known = self._of(unit).get(unit.name, {})
        return [known[_key(choice, releases)] if choice.changes else 0.0 for choice in unit.choices]

    def missing(self, units: Sequence[Unit], releases: Sequence[str]) -> list[Unit]:
        """The units that need a run of the model, each with only the choices whose costs are not known."""
        found = []
        for unit in units:
            known = self._of(unit).get(unit.name, {})
            choices = [choice for choice in unit.choices if choice.changes and _key(choice, releases) not in known]
            if choices and unit.name not in self.unmeasurable:
                found.append(unit.with_choices(choices))
        return found

    def add(
        self,
        units: Sequence[Unit],
        releases: Sequence[str],
        costs: dict[str, list[float]],
        acceptance: float | None,
        noise_curve: list[tuple[float, float]],
    ) -> None:
        """Add what a run found for the units from `missing`."""
        for unit in units:
            if unit.name in costs:
                keys = [_key(choice, releases) for choice in unit.choices]
                self._of(unit).setdefault(unit.name, {}).update(zip(keys, costs[unit.name], strict=True))
            else:
                self.unmeasurable.append(unit.name)
        if acceptance is not None:
            self.acceptance = acceptance
        self.noise_curve = self.noise_curve or noise_curve

    def _of(self, unit: Unit) -> _Costs:
        return self.acceptance_lost if unit.place.mtp else self.kl


def _key(choice: Choice, releases: Sequence[str]) -> str:
    return choice.label if choice.donor is None else f"release {releases[choice.donor][:16]}"


def open_measurements(path: Path, source: Checkpoint, model: str, text: str) -> tuple[Measurements, list[Remark]]:
    """What the file holds, or nothing if there is none. Refuses a file for another model or text."""
    if not path.exists():
        return Measurements(FORMAT, VERSION, model, text), []
    known, remarks = read_measurements(path), []
    if known.model != model and known.model == sampled_fingerprint(source):
        model = known.model
        doubt = "knows its model only by the first values of each tensor. If it is for another fine-tune"
        remarks.append(Remark.warning(f"{path} {doubt}, give another name as `measurements`."))
    if (known.model, known.text) != (model, text):
        other = "model" if known.model != model else "text, `calibration_tokens` or way of rounding"
        raise SurgeonError(f"{path} was measured for another {other}. Give another name as `measurements`.")
    return known, remarks


def sampled_fingerprint(checkpoint: Checkpoint) -> str:
    """What files from version 0.1.0 know a model by: the headers, and only the first values of the tensors."""
    commits = [each.source.commit for each in checkpoint.sources if each.source.path is None]
    layers: dict[object, dict[int | str, Module]] = {}
    for name, module in sorted(checkpoint.modules.items()):
        place = module.place
        if not (commits and place.expert):
            layers.setdefault((place.mtp, place.layer), {}).setdefault(place.expert or name, module)
    facts = in_parallel(
        lambda layer, _: [(m.name, m.label, m.shape, _sample(m, each_expert=not commits)) for m in layer.values()],
        list(layers.values()),
    )
    return hashlib.sha256(json.dumps([checkpoint.settings, commits, facts], sort_keys=True).encode()).hexdigest()


def _sample(module: Module, each_expert: bool) -> str:
    digest = hashlib.sha256()
    for _, part in sorted(module.parts.items()):
        if part.size and (part is module.weight or not module.place.expert):
            matrices = part.shape[0] if each_expert and module.is_stack and len(part.shape) > 2 else 1
            rows = max(1, min(part.height // matrices, _SAMPLED_ELEMENTS // part.width))
            for start in range(0, part.height, part.height // matrices):
                digest.update(part.rows(start, start + rows).tobytes())
    return digest.hexdigest()


def cache_folder() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ckpt-surgeon"


def usual_path(model: str, text: str) -> Path:
    return cache_folder() / f"fit-v{VERSION}-{model[:16]}-{text[:16]}.json"


def read_measurements(path: Path) -> Measurements:
    refusal = f"{path} is not a file of measurements from fit"
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise SurgeonError(f"{refusal}. Give another name as `measurements`.")
    try:
        content = path.read_text(encoding="utf-8-sig")
        heading = msgspec.json.decode(content, type=_Heading)
        if heading.format != FORMAT:
            raise ValueError("it has another format")
        if heading.version != VERSION:
            raise SurgeonError(f"{path} has version {heading.version}; this ckpt-surgeon reads version {VERSION}.")
        return msgspec.json.decode(content, type=Measurements)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise SurgeonError(f"{refusal}: {error}. Delete it, or give another name as `measurements`.") from None


def write_measurements(path: Path, measurements: Measurements) -> list[Remark]:
    """Write the file. A failure is only a warning, since the run can go on without it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, [msgspec.json.format(msgspec.json.encode(measurements), indent=1), b"\n"])
    except OSError as error:
        return [Remark.warning(f"The measurements could not be kept in {path}: {error.strerror}. See `measurements`.")]
    return []
