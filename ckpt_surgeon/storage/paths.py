"""Paths as users give them. The command line imports this module at its start, so it must stay light."""

import os
from pathlib import Path

from ckpt_surgeon.errors import SurgeonError


def expand_home(text: str | os.PathLike[str]) -> str:
    """Expand `~` and `~user`. As in a shell, the name of an unknown user stays as it is."""
    text = os.fspath(text)
    try:
        is_valid = b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        is_valid = False
    if not is_valid:
        raise SurgeonError(f"The path {text!a} holds a character that no file name can hold.")
    return os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def user_path(text: str | os.PathLike[str]) -> Path:
    return Path(expand_home(text))


def real_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path with links resolved. Unlike Path.resolve, this does not raise for a loop of links."""
    return Path(os.path.realpath(path))


def all_entries(folder: Path) -> list[str]:
    """The relative name of every file and link below a folder. Links to folders are listed, and not followed."""
    names = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(names)
