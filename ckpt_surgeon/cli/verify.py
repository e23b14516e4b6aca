from dataclasses import asdict
from pathlib import Path

import click

from ckpt_surgeon.cli.console import json_option, progress, say, say_json
from ckpt_surgeon.cli.options import PATH, jobs_option
from ckpt_surgeon.units import counted


@click.command("verify", short_help="Hold a folder against its manifest.")
@click.argument("folder", type=PATH)
@jobs_option
@json_option
def command(folder: Path, jobs: int | None, as_json: bool) -> int:
    """Hash every file of an output, and name each one that is changed, missing or surplus. Exits 1 if any is.

    \b
    Example:
      ckpt-surgeon verify ./model-int4fp8
    """
    from ckpt_surgeon.storage.read.verify import listed_files, verify

    with progress("Hashing", sum(digest.size for digest in listed_files(folder).values())) as advance:
        verdict = verify(folder, jobs, advance)
    if as_json:
        say_json({"ok": verdict.ok} | asdict(verdict))
    elif verdict.ok:
        say(f"{folder}: all {counted(verdict.files, 'file')} match the manifest.")
    else:
        for fault, names in (("changed", verdict.changed), ("missing", verdict.missing), ("surplus", verdict.surplus)):
            for name in names:
                say(f"{fault}: {name}")
    return int(not verdict.ok)
