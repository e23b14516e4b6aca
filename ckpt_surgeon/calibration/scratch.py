"""The hidden folder `.OUT.layers` that keeps the work of calibration and tuning until the output is complete.

Each stage is a safetensors file, with its notes as JSON in the metadata. The key in its receipt covers the program's
version, so no other version ever reads it.
"""

import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from itertools import chain
from math import sqrt
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.read.header import build_header, read_shard
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write import destination, stream
from ckpt_surgeon.storage.write.plan import Plan
from ckpt_surgeon.storage.write.staging import WorkFolder
from ckpt_surgeon.units import counted
from ckpt_surgeon.version import VERSION

_OWN_NAME = re.compile(r"(layer|round|text)-[0-9-]+|lm-head|mtp|tuned|\.DS_Store")
Notes = TypeVar("Notes")
Pieces = dict[str, list[Array]]  # the bytes of each tensor of a stage


class Tally(msgspec.Struct):
    """What is learned while a stage is rounded."""

    squares: dict[str, tuple[float, float]] = {}  # by role: of the outputs' errors, and of the outputs
    experts: int = 0
    experts_with_few_tokens: int = 0
    experts_without_tokens: int = 0
    never_run: list[str] = []  # other modules that no token reached

    def add_error(self, role: str, error: float, size: float) -> None:
        before = self.squares.get(role, (0.0, 0.0))
        self.squares[role] = before[0] + error, before[1] + size

    def add_expert(self, tokens: int, enough: int) -> None:
        self.experts += 1
        self.experts_with_few_tokens += 0 < tokens < enough
        self.experts_without_tokens += tokens == 0


class Scratch(WorkFolder):
    def __init__(self, output: Path, plan: Plan) -> None:
        super().__init__(output, "layers")
        self._plan = plan
        stamps = [shard.file.stamp for each in plan.sources for shard in each.shards.values()] if plan.tuning else []
        key = [VERSION, plan.calibration, plan.tuning, stamps, plan.checkpoint.config]
        self._key = sha256(jsonfile.dump({"key": key + [shard.fingerprint() for shard in plan.shards]})).hexdigest()

    def preflight(self) -> list[Remark]:
        """Refuse a folder that cannot be used, and say what an earlier run has left there."""
        destination.protect_inputs(self.root, self._plan.sources)
        with self.locked_if_present():
            for folder in (folder for folder in (self.new, self.done) if folder.exists()):
                if not folder.is_dir() or not all(_OWN_NAME.fullmatch(entry.name) for entry in folder.iterdir()):
                    raise SurgeonError(f"{folder} is not what a calibration left there. Move it away.")
            if done := [stage for stage in self.finished_names() if self.receipt(stage, self._key)]:
                return [Remark.note(f"Resuming: an earlier run finished {_in_words(done)}.")]
            if self.finished_names():
                text = f"{self.root} holds work from a run with other inputs, settings or threads. This run replaces"
                return [Remark.warning(f"{text} it step by step. To keep it, stop it and repeat the earlier command.")]
        return []

    def remove(self) -> None:
        """Delete the folder as far as possible. The output is complete by now, whatever happens here."""
        shutil.rmtree(self.root, ignore_errors=True)

    def has_finished(self, stage: str) -> bool:
        """Whether a run with this key has finished the stage, and its file is as that run left it."""
        receipt = self.receipt(stage, self._key)
        return receipt is not None and stream.hash_file(self._file(stage), lambda count: None) == receipt

    @contextmanager
    def writing(self) -> Iterator[Callable[..., None]]:
        """Yield a `write` that works in the background. A failure is raised at its next call, or at the end."""
        last: list[Future[None]] = []

        def write_later(*arguments: Any) -> None:
            if last:
                last.pop().result()
            last.append(writer.submit(self.write, *arguments))

        with ThreadPoolExecutor(1) as writer:
            yield write_later
        if last:
            last.pop().result()

    def write(
        self, stage: str, tensors: Mapping[str, Tensor], notes: object = None, pieces: Pieces | None = None
    ) -> None:
        """With `pieces`, the tensors give only their headers."""
        self.discard(stage)
        for folder in (self.done, self.new):
            folder.mkdir(exist_ok=True)
        entries = ((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
        header = build_header(entries, {"notes": msgspec.json.encode(notes).decode()})
        content = chain.from_iterable(pieces[name] if pieces else tensor.pieces() for name, tensor in tensors.items())
        self.write_receipt(stage, self._key, stream.write_pieces(self.new / stage, header, content, lambda count: None))

    def discard(self, stage: str) -> None:
        for folder in (self.done, self.new):
            (folder / stage).unlink(missing_ok=True)

    def read(self, *stages: str) -> dict[str, Tensor]:
        return {name: tensor for stage in stages for name, tensor in read_shard(self._file(stage)).tensors.items()}

    def notes(self, stage: str, kind: type[Notes]) -> Notes:
        return msgspec.json.decode(read_shard(self._file(stage)).metadata["notes"], type=kind)

    def _file(self, stage: str) -> LocalFile:
        return LocalFile.in_folder(self.new, stage)


def _in_words(stages: Sequence[str]) -> str:
    layers = sum(not stage.startswith(("text", "round", "tuned")) for stage in stages)
    done = {
        "the model's own text": any(stage.startswith("text") for stage in stages),
        f"the calibration of {counted(layers, 'layer')}": layers,
        "part of the tuning": any(stage.startswith(("round", "tuned")) for stage in stages),
    }
    return " and ".join(text for text, is_done in done.items() if is_done)


def report(scratch: Scratch, stages: Sequence[str]) -> tuple[dict[str, Any], list[Remark]]:
    """What a finished calibration learned: for the manifest, and in words."""
    facts = _summed([scratch.notes(stage, Tally) for stage in stages])
    return facts, list(_remarks_on(facts))


def _summed(by_stage: list[Tally]) -> dict[str, Any]:
    """The tallies together. A role's error is the mean over its layers, since outputs grow with depth."""
    errors: dict[str, list[float]] = {}
    for tally in by_stage:
        for role, (error, size) in tally.squares.items():
            errors.setdefault(role, []).append(sqrt(error / size) if size else 0.0)
    return {
        "output_error": {role: float(f"{sum(values) / len(values):.3g}") for role, values in errors.items()},
        "experts": sum(tally.experts for tally in by_stage),
        "experts_with_few_tokens": sum(tally.experts_with_few_tokens for tally in by_stage),
        "experts_without_tokens": sum(tally.experts_without_tokens for tally in by_stage),
        "never_run": [name for tally in by_stage for name in tally.never_run],
    }


def _remarks_on(report: dict[str, Any]) -> Iterator[Remark]:
    yield Remark.detail(f"Calibrated: {', '.join(report['output_error'])}. To score that, run 'eval' on another text.")
    if report["never_run"]:
        yield Remark.warning(
            f"Rounded without data, since the text never reached them: {some(report['never_run'], 2)}."
        )
    if report["experts"]:
        few, none = report["experts_with_few_tokens"], report["experts_without_tokens"]
        text = f"Of {counted(report['experts'], 'expert')}, {few:,} saw few tokens and {none:,} saw none."
        advice = "More `calibration_tokens` of varied text would round those better."
        yield Remark.note(f"{text} {advice}") if none else Remark.detail(text)
