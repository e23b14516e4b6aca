"""`seal` and `verify`, which write and check an output's manifest."""

from dataclasses import asdict
from pathlib import Path

import click

from ckpt_surgeon.cli.console import note, progress, say, say_json
from ckpt_surgeon.cli.help import command
from ckpt_surgeon.cli.options import PATH, jobs_option, json_option
from ckpt_surgeon.units import counted


@command("seal", short_help="Record your edits of an output's card or template in its manifest.")
@click.argument("folder", type=PATH)
@jobs_option
@json_option
def seal_command(folder: Path, jobs: int | None, as_json: bool) -> None:
    """Write the manifest again, so that 'verify' accepts the files that you changed, added or removed.

    The history names those files. Only provenance.json is written. It refuses changed weights, edits that break the
    model, and private files.

    \b
    Example:
      ckpt-surgeon seal ./model-int4fp8
    """
    from ckpt_surgeon.commands import check
    from ckpt_surgeon.storage.read.verify import listed_files
    from ckpt_surgeon.storage.write.seal import seal

    def errors() -> list[str]:
        return [finding["message"] for finding in check(folder)["findings"] if finding["severity"] == "error"]

    with progress("Hashing", sum(digest.size for digest in listed_files(folder).values())) as advance:
        edits = seal(folder, errors, jobs, advance)
    by_kind = {"changed": edits.changed, "added": edits.surplus, "removed": edits.missing}
    if as_json:
        say_json({"written": not edits.ok} | by_kind)
    elif edits.ok:
        say(f"Nothing to do: {folder} matches its manifest.")
    else:
        for kind, names in by_kind.items():
            for name in names:
                say(f"{kind}: {name}")
        say(f"Sealed {folder}.")


@command("verify", short_help="Compare a folder with its manifest.")
@click.argument("folder", type=PATH)
@jobs_option
@json_option
def verify_command(folder: Path, jobs: int | None, as_json: bool) -> int:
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
