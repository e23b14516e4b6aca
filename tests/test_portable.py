"""Builds with what is particular to Linux taken away, as on a Mac. These need no torch."""

import errno
import fcntl
import os
import subprocess
import sys

import plain
import pytest
from plain import contents

from ckpt_surgeon import system

# As in macOS's <fcntl.h>.
NO_CACHE, FULL_SYNC = 48, 51
LINUX_ONLY = {
    os: ["O_DIRECT", "O_PATH", "posix_fadvise", "sched_getaffinity", "getxattr", "setxattr", "copy_file_range"],
}


def leave_linux(monkeypatch, tmp_path, full_sync_error=None):
    """Gives the list that collects the calls which only macOS has."""
    calls, real = [], fcntl.fcntl

    def control(descriptor, command, *arguments):
        if command not in (NO_CACHE, FULL_SYNC):
            return real(descriptor, command, *arguments)
        calls.append(command)
        if command == FULL_SYNC and full_sync_error:
            raise OSError(full_sync_error, os.strerror(full_sync_error))
        return 0

    for module, names in LINUX_ONLY.items():
        for name in names:
            monkeypatch.delattr(module, name, raising=False)
    monkeypatch.setattr(fcntl, "F_NOCACHE", NO_CACHE, raising=False)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", FULL_SYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(sys, "platform", "darwin")
    for name in ("_PROC", "_CONTROL_GROUP"):
        monkeypatch.setattr(system, name, tmp_path / "absent")
    return calls


@pytest.mark.parametrize("full_sync_error", [None, errno.ENOTSUP])
def test_the_portable_paths_give_the_same_bytes(cli, tmp_path, out, monkeypatch, full_sync_error):
    source = plain.write(tmp_path / "source")
    command = ["quantize", source, "--select", "layers.1", "--scheme", "int4", "--force"]
    cli(*command, "-o", tmp_path / "wanted", status=0)
    calls = leave_linux(monkeypatch, tmp_path, full_sync_error)
    for flags in ([], ["--link"]):
        cli(*command, "-o", out, *flags, status=0)
        assert contents(out) == contents(tmp_path / "wanted")
    cli("verify", out, status=0)
    cli("diff", source, out, status=1)
    assert {NO_CACHE, FULL_SYNC} == set(calls)
    assert system.usable_cores() == os.cpu_count() and system.free_main_memory() is None
    assert not system.can_fork()


def test_a_failed_flush_on_a_mac_fails_the_build(cli, tmp_path, out, monkeypatch):
    command = plain.quantize(plain.write(tmp_path / "source"), out)
    leave_linux(monkeypatch, tmp_path, errno.EIO)
    assert os.strerror(errno.EIO) in cli(*command).error
    assert not out.exists()


def test_the_code_for_files_imports_without_them():
    removals = [
        f"vars({module.__name__}).pop({name!r}, None)" for module, names in LINUX_ONLY.items() for name in names
    ]
    program = f"""
import importlib, os, pathlib
{"; ".join(removals)}
import ckpt_surgeon
root = pathlib.Path(ckpt_surgeon.__file__).parent
for path in [*root.glob("storage/**/*.py"), *root.glob("folder/*.py"), root / "build.py", root / "cli/main.py"]:
    importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
