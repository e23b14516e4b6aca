"""The hidden folder `.OUT.layers` that keeps calibrated layers until the output is complete, and their report.

A stage's file holds its tensors one after the other, and then its `Tally` as JSON. The key in its receipt covers the
program's version, so no other version ever reads it.
"""

import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from math import sqrt
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ckpt_surgeon import system
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.tensor import Stored, Tensor, as_bytes
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage import jsonfile
from ckpt_surgeon.storage.manifest import Digest
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write import destination, stream
from ckpt_surgeon.storage.write.plan import Plan
from ckpt_surgeon.storage.write.staging import WorkFolder
from ckpt_surgeon.units import counted
from ckpt_surgeon.version import VERSION

_OWN_NAME = re.compile(r"layer-[0-9]+|lm-head|mtp|\.DS_Store")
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
    def __init__(self, output: Path, plan: Plan, headers: Mapping[str, Mapping[str, Tensor]]) -> None:
        """`headers` has the tensors of each stage, which are those that the plan's shards wait for."""
        super().__init__(output, "layers")
        self._plan, self._headers = plan, headers
        key = [VERSION, plan.calibration, plan.checkpoint.config, [shard.fingerprint() for shard in plan.shards]]
        self._key = sha256(jsonfile.dump({"key": key})).hexdigest()

    def preflight(self) -> list[Remark]:
        """Refuse a folder that cannot be used, and say what an earlier run has left there."""
        destination.protect_inputs(self.root, self._plan.sources)
        with self.locked_if_present():
            for folder in (folder for folder in (self.new, self.done) if folder.exists()):
                if not folder.is_dir() or not all(_OWN_NAME.fullmatch(entry.name) for entry in folder.iterdir()):
                    raise SurgeonError(f"{folder} is not what a calibration left there. Move it away.")
            if done := sum(self.receipt(stage, self._key) is not None for stage in self._headers):
                return [Remark.note(f"Resuming: an earlier run calibrated {done} of {len(self._headers)} layers.")]
            if self.finished_names():
                text = f"{self.root} holds layers from a run with other inputs, settings or threads. This run replaces"
                return [
                    Remark.warning(f"{text} them one by one. To keep them, stop it and repeat the earlier command.")
                ]
        return []

    def remove(self) -> None:
        """Delete the folder as far as possible. The output is complete by now, whatever happens here."""
        shutil.rmtree(self.root, ignore_errors=True)

    def has_finished(self, stage: str) -> bool:
        """Whether a run with this key has finished the stage, and its file is as that run left it."""
        receipt = self.receipt(stage, self._key)
        return receipt is not None and stream.hash_file(self._file(stage), lambda count: None) == receipt

    @contextmanager
    def writing(self) -> Iterator[Callable[[str, Pieces, Tally], None]]:
        """Yield a function to save a stage in the background. A failure is raised at its next call, or at the end."""
        last: list[Future[None]] = []

        def write_later(stage: str, pieces: Pieces, tally: Tally) -> None:
            if last:
                last.pop().result()
            last.append(writer.submit(self.write, stage, pieces, tally))

        with ThreadPoolExecutor(1) as writer:
            yield write_later
        if last:
            last.pop().result()

    def write(self, stage: str, pieces: Pieces, tally: Tally) -> None:
        for folder in (self.done, self.new):
            folder.mkdir(exist_ok=True)
            (folder / stage).unlink(missing_ok=True)
        content = [piece for name in self._headers[stage] for piece in pieces[name]]
        digest, size = sha256(), 0
        with stream.created(self.new / stage) as descriptor:
            for data in map(as_bytes, [*content, np.frombuffer(msgspec.json.encode(tally), np.uint8)]):
                digest.update(data.data)
                system.write_all(descriptor, data, size)
                size += len(data)
        self.write_receipt(stage, self._key, Digest(digest.hexdigest(), size))

    def read(self, stage: str) -> dict[str, Tensor]:
        file, offset, tensors = self._file(stage), 0, {}
        for name, header in self._headers[stage].items():
            tensors[name] = Tensor(header.dtype, header.shape, Stored(file, offset))
            offset += header.nbytes
        return tensors

    def completed_plan(self) -> tuple[Plan, list[Remark]]:
        """Once all stages are finished: the plan with their tensors and their report, and remarks on that."""
        tensors = {name: tensor for stage in self._headers for name, tensor in self.read(stage).items()}
        shards = [
            replace(shard, tensors=[(name, tensors.get(name, tensor)) for name, tensor in shard.tensors])
            for shard in self._plan.shards
        ]
        report = _report([self._tally(stage) for stage in self._headers])
        accounts = self._plan.accounts | {"calibration": report}
        return replace(self._plan, shards=shards, accounts=accounts, scratch_bytes_to_write=0), list(
            _remarks_on(report)
        )

    def _tally(self, stage: str) -> Tally:
        file, offset = self._file(stage), sum(header.nbytes for header in self._headers[stage].values())
        return msgspec.json.decode(file.read(offset, file.size - offset).tobytes(), type=Tally)

    def _file(self, stage: str) -> LocalFile:
        return LocalFile.in_folder(self.new, stage)


def _report(by_stage: list[Tally]) -> dict[str, Any]:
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
    yield Remark.note(f"Calibrated: {', '.join(report['output_error'])}. To score that, run 'eval' on another text.")
    if report["never_run"]:
        yield Remark.warning(
            f"Rounded without data, since the text never reached them: {some(report['never_run'], 2)}."
        )
    if report["experts"]:
        few, none = report["experts_with_few_tokens"], report["experts_without_tokens"]
        text = f"Of {counted(report['experts'], 'expert')}, {few:,} saw few tokens and {none:,} saw none."
        advice = " Those gain less. A longer or more varied text helps, with higher `calibration_tokens`."
        yield Remark.note(text + (advice if few or none else ""))
