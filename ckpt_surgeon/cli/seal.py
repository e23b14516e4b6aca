from pathlib import Path

import click

from ckpt_surgeon.cli.console import json_option, progress, say, say_json
from ckpt_surgeon.cli.options import PATH, jobs_option


@click.command("seal", short_help="Record your edits of an output's card or template in its manifest.")
@click.argument("folder", type=PATH)
@jobs_option
@json_option
def command(folder: Path, jobs: int | None, as_json: bool) -> None:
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
