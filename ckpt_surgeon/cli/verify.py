from dataclasses import asdict
from pathlib import Path

import click

from ckpt_surgeon.cli.console import json_option, note, progress, say, say_json
from ckpt_surgeon.cli.options import PATH, jobs_option
from ckpt_surgeon.units import counted


@click.command("verify", short_help="Compare a folder with its manifest.")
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

    total_bytes = sum(digest.size for digest in listed_files(folder).values())
    with progress("Hashing", total_bytes) as advance:
        result = verify(folder, jobs, advance)
    if as_json:
        say_json({"ok": result.ok} | asdict(result))
    elif result.ok:
        say(f"{folder}: all {counted(result.files, 'file')} match the manifest.")
    else:
        for fault, names in (("changed", result.changed), ("missing", result.missing), ("surplus", result.surplus)):
            for name in names:
                say(f"{fault}: {name}")
        note("note: If you edited the card or other small files yourself, 'ckpt-surgeon seal' records that.")
    return 0 if result.ok else 1
