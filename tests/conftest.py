"""Shared fixtures. Nothing here imports torch until a test calls `made` or `copy`: many tests run without it."""

import json
import os
import shutil
import signal
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from ckpt_surgeon.cli.main import main

SHARED = Path(__file__).parents[2] / "shared"
# torch reads this when it is imported. On tiny models, more threads only cost time.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell starts background jobs with SIGINT ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def error(self):
        """The one line of a refusal."""
        assert self.status == 2, self
        (line,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        return line


@pytest.fixture
def cli(capsys):
    def run(*args, status=None):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        result = Result(stopped.value.code, *capsys.readouterr())
        assert status is None or result.status == status, result
        return result

    return run


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Checkpoints that are written once and only read."""
    folders = {}

    def make(dialect="bf16", family="moe", sidecar=None, **options):
        import tiny

        key = json.dumps([dialect, family, sidecar, options], sort_keys=True)
        if key not in folders:
            folder = tmp_path_factory.mktemp("made") / dialect
            folders[key] = tiny.make(dialect, family, **options).write(folder, sidecar=sidecar)
        return folders[key]

    return make


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Like `made`, for the layouts in releases.py: `released("int4", "glm5")`."""

    @cache
    def make(layout, *args, **options):
        import releases

        return getattr(releases, layout)(*args, **options).write(tmp_path_factory.mktemp("released") / layout)

    return make


@pytest.fixture
def copy(made, tmp_path):
    """A checkpoint that the test may change."""
    return lambda dialect="bf16", *args, **options: shutil.copytree(made(dialect, *args, **options), tmp_path / dialect)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "fixtures").is_dir():
        pytest.skip("the shared fixtures are not beside this checkout")
    return SHARED
