"""The prompts that `bench` sends, and its result: the figures, their file, and the comparison of two."""

import json
import math
import random
import secrets
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ckpt_surgeon.analysis.intervals import relative_change
from ckpt_surgeon.errors import SurgeonError

TASKS = {
    "prose": "Write a long essay, in flowing paragraphs, on how the work of {} changed over the last century.",
    "code": "Write a complete Python module, with classes, type hints and unit tests, that manages the daily records "
    "of {}. Reply with code only.",
    "json": "Write a JSON array of 100 realistic records from the database of {}. Each has an id, a name, a date, "
    "a status, three tags and a nested address. Reply with JSON only.",
}
PLACES = (
    "a public library",
    "a shipping port",
    "a hospital pharmacy",
    "a weather station",
    "an apple orchard",
    "a railway workshop",
    "a city orchestra",
    "a mountain hotel",
    "a printing house",
    "a veterinary clinic",
    "a natural history museum",
    "a fishing cooperative",
    "an observatory",
    "a village bakery",
    "a fire brigade",
    "a language school",
)
_PEOPLE = ("the manager", "an inspector", "a visitor", "the night shift", "an apprentice", "the owner", "a supplier")
_ACTIONS = ("counted", "ordered", "repaired", "returned", "labelled", "moved", "checked", "sold", "mislaid")
_THINGS = ("boxes", "lamps", "ledgers", "keys", "chairs", "tools", "letters", "samples", "tickets", "ropes", "maps")
FORMAT = "ckpt-surgeon-bench/1"
METRICS = ("ttft_s", "decode_tok_s", "total_tok_s")
# The bounds are checked when a saved run is read.
_Count = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]
_Samples = Annotated[list[Annotated[float, Meta(gt=0, lt=1e12)]], Meta(min_length=1)]


def background(sentences: int) -> str:
    """Text that lengthens a prompt. It is the same in every run, and has no cycle that a drafter could copy."""
    pick = random.Random(0).choice
    return "".join(
        f"On day {pick(range(100, 366))}, {pick(_PEOPLE)} {pick(_ACTIONS)} {pick(range(10, 100))} {pick(_THINGS)} "
        f"at {pick(PLACES)}.\n"
        for _ in range(sentences)
    )


def prompt(kind: str, stream: int, sentences: int) -> str:
    """A prompt that no prefix cache has seen.

    Concurrent streams get different subjects: equal replies would use the same experts, and an MoE would seem faster
    than it is.
    """
    task = TASKS[kind].format(PLACES[stream % len(PLACES)])
    return f"{secrets.randbelow(10**12):012} is the number of this request.\n{background(sentences)}\n{task}"


@dataclass(frozen=True)
class Case:
    """A kind of prompt, the tokens of background before its task, and the number of requests sent at once."""

    prompt: str
    depth: _Count
    concurrency: _Positive


@dataclass(frozen=True)
class Acceptance:
    """The counts of speculative decoding: steps (`drafts`), and the tokens that were drafted and accepted in them."""

    drafts: _Count
    drafted: _Positive
    accepted: _Count
    accepted_by_position: list[_Count]

    def report(self) -> dict[str, Any]:
        return {
            "rate": self.accepted / self.drafted,
            "tokens_per_step": 1 + self.accepted / self.drafts if self.drafts else None,
            "by_position": [count / self.drafts for count in self.accepted_by_position if self.drafts],
            "counts": asdict(self),
        }


@dataclass(frozen=True)
class Result:
    """The figures of one case. `samples` has each metric's value in each repetition. Token counts are per request."""

    samples: dict[str, _Samples]
    prompt_tokens: _Count
    completion_tokens: _Count
    acceptance: Acceptance | None

    def report(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            **{metric: fmean(values) for metric, values in self.samples.items()},
            "stdev": {metric: stdev(values) if len(values) > 1 else None for metric, values in self.samples.items()},
            "samples": self.samples,
            "acceptance": self.acceptance.report() if self.acceptance else None,
        }


@dataclass(frozen=True)
class Run:
    """One whole measurement of a server. `report` gives what is printed as JSON and saved."""

    url: str
    model: str
    label: str
    date: str
    max_tokens: Annotated[int, Meta(ge=2)]
    extra: dict[str, Any]
    results: dict[Case, Result]
    warnings: list[str]

    def report(self) -> dict[str, Any]:
        results = [asdict(case) | result.report() for case, result in self.results.items()]
        return {"format": FORMAT, **vars(self), "results": results}


def load_run(path: Path) -> Run:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        if not saved["results"]:
            raise ValueError("it has no results")
        run = msgspec.convert(saved | {"results": {}}, Run)
        return replace(run, results=dict(map(_load_result, saved["results"])))
    except (KeyError, ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).replace("`", "")
        raise SurgeonError(f"{path} is not a run that 'bench' saved: {cause}.") from None


def _load_result(saved: dict[str, Any]) -> tuple[Case, Result]:
    if saved["prompt"] not in TASKS:
        raise ValueError(f"{saved['prompt']!r} is not a kind of prompt")
    samples = {metric: saved["samples"][metric] for metric in METRICS}
    counts = saved["acceptance"]["counts"] if saved["acceptance"] else None
    return msgspec.convert(saved, Case), msgspec.convert(saved | {"samples": samples, "acceptance": counts}, Result)


def check_destination(path: Path, force: bool) -> None:
    """Refuse what `save_run` would refuse, before any time is spent on measuring."""
    if path.is_symlink():
        raise SurgeonError(f"{path} is a link. Save the run under another name.")
    if path.exists():
        if not (force and path.is_file()):
            raise SurgeonError(f"{path} exists. Choose another name, or replace a saved run with `force`.")
        try:
            load_run(path)
        except SurgeonError:
            raise SurgeonError(f"{path} is not a saved run, and `force` replaces nothing else.") from None
    try:
        TemporaryDirectory(dir=path.parent).cleanup()
    except OSError as error:
        raise SurgeonError(f"Cannot write in {path.parent}: {error.strerror}.") from None


def save_run(run: Run, path: Path, force: bool = False) -> None:
    check_destination(path, force)
    with TemporaryDirectory(dir=path.parent) as folder:
        temporary = Path(folder, path.name)
        temporary.write_text(json.dumps(run.report(), indent=2) + "\n", encoding="utf-8")
        temporary.replace(path)


def compare(before: Run, after: Run) -> dict[str, Any]:
    """The change in each case that both runs have, and what else differs between them."""
    shared = [case for case in after.results if case in before.results]
    if not shared:
        raise SurgeonError("The two runs have no case in common: prompts, depths or concurrencies differ.")
    warnings = []
    if before.max_tokens != after.max_tokens:
        warnings.append(f"The runs differ in `max_tokens`: {before.max_tokens} before, {after.max_tokens} now.")
    old_extra, new_extra = json.dumps(before.extra, sort_keys=True), json.dumps(after.extra, sort_keys=True)
    if old_extra != new_extra:
        warnings.append(f"The runs differ in `extra`: {old_extra} before, {new_extra} now.")
    if unmatched := len(before.results.keys() ^ after.results.keys()):
        warnings.append(f"Cases that only one run has are not compared: {unmatched}.")
    results = []
    for case in shared:
        old, new = before.results[case], after.results[case]
        results.append(
            asdict(case)
            | {metric: _change(metric, old.samples[metric], new.samples[metric]) for metric in METRICS}
            | {"acceptance": {"before": _acceptance_rate(old), "after": _acceptance_rate(new)}}
        )
    return {"label": before.label, "date": before.date, "results": results, "warnings": warnings}


def _change(metric: str, before: list[float], after: list[float]) -> dict[str, Any]:
    change = relative_change(before, after)
    if math.isnan(change.margin):
        verdict = "too few runs"
    elif abs(change.mean) <= change.margin:
        verdict = "within noise"
    elif metric == "ttft_s":  # a time, where the other metrics are speeds
        verdict = "faster" if change.mean < 0 else "slower"
    else:
        verdict = "slower" if change.mean < 0 else "faster"
    means = {"before": fmean(before), "after": fmean(after)}
    return means | {"change": change.mean, "interval": change.bounds(), "verdict": verdict}


def _acceptance_rate(result: Result) -> float | None:
    return result.acceptance.report()["rate"] if result.acceptance else None
