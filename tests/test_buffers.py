"""Reused buffers, read windows, helper threads and cached bands, on files that span several buffers."""

import errno
import json
import os
import random
import time
import tracemalloc
from hashlib import sha256

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckpt_surgeon as surgeon
from ckpt_surgeon import system
from ckpt_surgeon.analysis import same_codes
from ckpt_surgeon.core.operations import transposed
from ckpt_surgeon.core.tensor import Stored, Tensor
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.write import stream
from ckpt_surgeon.system import BUFFER_BYTES
from ckpt_surgeon.workers import in_parallel


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("buffers"), random.Random(0).randbytes(4 * BUFFER_BYTES + 123)
    (folder / "data").write_bytes(data)
    return LocalFile.in_folder(folder, "data"), data


def written(path, tensors, jobs):
    """With one file and several jobs, hashing and writing get threads of their own."""
    return in_parallel(lambda _, advance: stream.write_stream(path, b"header", tensors, advance), [0], jobs)[0]


@pytest.mark.parametrize("seed", range(3))
def test_bytes_that_were_read_stay_as_they_are_through_later_reads(source, seed):
    (file, data), chance, held, offset = source, random.Random(seed), [], 0
    for _ in range(60):
        offset = chance.choice([offset, offset, offset + 5000, chance.randrange(len(data))]) % len(data)
        count = min(chance.choice([1, 4096, 70_000, BUFFER_BYTES // 2]), len(data) - offset)
        held.append((offset, count, file.read(offset, count)))
        offset += count
    assert all(view.tobytes() == data[offset : offset + count] for offset, count, view in held)


@pytest.mark.parametrize("jobs", [1, 4])
def test_a_slow_disk_gets_the_bytes_that_were_hashed(source, tmp_path, monkeypatch, jobs):
    (file, data), write_all = source, system.write_all

    def write_late(*arguments):
        time.sleep(0.02)
        write_all(*arguments)

    monkeypatch.setattr(system, "write_all", write_late)
    matrix = Tensor("I32", (700, 900), Stored(file, 4))
    tensors = [Tensor("U8", (len(data) - 1,), Stored(file, 1)), transposed(matrix), Tensor("U8", (7,), Stored(file, 9))]
    wanted = b"header" + data[1:] + np.frombuffer(data, "<i4", 700 * 900, 4).reshape(700, 900).T.tobytes() + data[9:16]
    digest = written(tmp_path / "out", tensors, jobs)
    assert digest.sha256 == sha256(wanted).hexdigest() == sha256((tmp_path / "out").read_bytes()).hexdigest()


@pytest.mark.parametrize("failing", [1, 4])
def test_a_write_that_fails_on_a_helper_thread_fails_the_file(source, tmp_path, monkeypatch, failing):
    def write(descriptor, buffer, offset):
        if offset == failing * BUFFER_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(system, "write_all", write)
    with pytest.raises(OSError, match="No space"):
        written(tmp_path / "out", [Tensor("U8", (source[0].size,), Stored(source[0], 0))], 4)


def int4_weight(folder, seed):
    folder.mkdir()
    weight = np.random.default_rng(seed).standard_normal((1024, 4096), np.float32)
    save_file({"model.layers.0.mlp.down_proj.weight": weight}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": "plain"}))
    surgeon.save(surgeon.quantize(surgeon.open(folder), "mlp", "int4"), folder.with_suffix(".int4"))
    (module,) = surgeon.open(folder.with_suffix(".int4")).modules.values()
    return module.scheme.codec.coded(module)


def test_diffs_short_cut_holds_no_weight_that_differs_or_is_large(tmp_path, monkeypatch):
    ours, theirs = int4_weight(tmp_path / "a", 0), int4_weight(tmp_path / "b", 1)
    tracemalloc.start()
    try:
        assert same_codes.error_from_scales(ours, theirs, lambda: None) is None
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/operations.py")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) < ours.codes.nbytes / 10
    assert same_codes.error_from_scales(ours, ours, lambda: None) == 0
    monkeypatch.setattr(same_codes, "_MOST_SCALES", ours.scales.size - 1)
    assert same_codes.error_from_scales(ours, ours, lambda: None) is None
