"""Failing a command at its n-th write, flush, rename or removal."""

import errno
import itertools
import os
from pathlib import Path

import pytest

from ckpt_surgeon.cli.main import main

STEPS = [
    (os, "pwrite"),
    (os, "fsync"),
    (os, "link"),
    (Path, "rename"),
    (Path, "unlink"),
    (Path, "rmdir"),
    (os, "rmdir"),
]
KILLED = 137


def kill():
    os._exit(KILLED)


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def interrupt():
    raise KeyboardInterrupt


def run_with_fault(args, step, fault):
    """In a child process. Returns its exit status, or None if it had fewer steps."""
    child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return None if status == 100 else status
    counter, patch, status = itertools.count(), pytest.MonkeyPatch(), 99

    def failing(real):
        def call(*arguments, **keywords):
            if next(counter) == step:
                fault()
            return real(*arguments, **keywords)

        return call

    try:
        for owner, name in STEPS:
            patch.setattr(owner, name, failing(getattr(owner, name)))
        main([str(arg) for arg in args])
    except SystemExit as stopped:
        status = 100 if next(counter) <= step and stopped.code == 0 else stopped.code
    finally:
        os._exit(status)
