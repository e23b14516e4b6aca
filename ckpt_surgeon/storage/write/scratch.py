"""The hidden folder beside an output that keeps calibrated layers, until the output is complete.

.OUT.layers/STAGE.bin    the tensors of one layer, one after the other
.OUT.layers/STAGE.json   its receipt: the key of the run, the file's hash, and what was measured

The key covers the program's version, so no other version ever reads these files.
"""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from ckpt_surgeon import system
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.core.tensor import Stored, Tensor, as_bytes
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.file_kinds import is_system_clutter
from ckpt_surgeon.storage.paths import real_path
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write import destination, stream
from ckpt_surgeon.storage.write.staging import locked

_OWN_NAME = re.compile(r"(layer-[0-9]+|lm-head|mtp)\.(bin|json)")


class Measures(msgspec.Struct):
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


class _Receipt(msgspec.Struct):
    key: str
    sha256: str
    measures: Measures


class Scratch:
    def __init__(self, output: Path, key: str) -> None:
        real = real_path(output)
        self.folder, self._output, self._key = real.with_name(f".{real.name}.layers"), output, key

    def require_own(self) -> None:
        if not (self.folder.is_symlink() or self.folder.exists()):
            return
        if self.folder.is_symlink() or not self.folder.is_dir():
            raise SurgeonError(f"{self.folder} is needed for calibration, and is not a folder. Move it away.")
        destination.require_writable(self.folder)
        for entry in self.folder.iterdir():
            is_own = _OWN_NAME.fullmatch(entry.name) and entry.is_file() and not entry.is_symlink()
            if not (is_own or is_system_clutter(entry.name)):
                raise SurgeonError(f"{self.folder} holds files that no calibration left there. Move it away.")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make and lock the folder. It is removed at the end, unless a failure leaves finished layers in it."""
        self.require_own()
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder, self._output):
            try:
                yield
            except BaseException:
                if not self.has_receipts():
                    shutil.rmtree(self.folder, ignore_errors=True)
                raise
            shutil.rmtree(self.folder, ignore_errors=True)

    def has_receipts(self) -> bool:
        return any(self.folder.glob("*.json"))

    def has_own_receipt(self, stage: str) -> bool:
        """Whether a run with this key has finished the stage."""
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return self._receipt(stage).key == self._key
        return False

    def finished(self, stage: str) -> bool:
        """The same, and its file is as that run left it."""
        if not (self.has_own_receipt(stage) and (self.folder / f"{stage}.bin").exists()):
            return False
        return stream.hash_file(self._file(stage), lambda count: None).sha256 == self._receipt(stage).sha256

    def measures(self, stage: str) -> Measures:
        return self._receipt(stage).measures

    def _receipt(self, stage: str) -> _Receipt:
        return msgspec.json.decode((self.folder / f"{stage}.json").read_bytes(), type=_Receipt)

    def write(self, stage: str, pieces: Iterable[Array], measures: Measures) -> None:
        for suffix in ("json", "bin"):
            (self.folder / f"{stage}.{suffix}").unlink(missing_ok=True)
        digest, offset = sha256(), 0
        with stream.created(self.folder / f"{stage}.bin") as descriptor:
            for data in map(as_bytes, pieces):
                digest.update(data.data)
                system.write_all(descriptor, data, offset)
                offset += len(data)
        receipt = _Receipt(self._key, digest.hexdigest(), measures)
        stream.write_small(self.folder / f"{stage}.json", msgspec.json.encode(receipt))

    def read(self, stage: str, headers: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that were written in this order, with the dtypes and shapes of `headers`."""
        file, offset, tensors = self._file(stage), 0, {}
        for name, header in headers.items():
            tensors[name] = Tensor(header.dtype, header.shape, Stored(file, offset))
            offset += header.nbytes
        assert offset == file.size
        return tensors

    def _file(self, stage: str) -> LocalFile:
        return LocalFile.in_folder(self.folder, f"{stage}.bin")
