from typing import Any

import click

from ckpt_surgeon.cli.console import note, progress, say, say_json
from ckpt_surgeon.cli.options import SRC, Writing, writing_options


@click.command("repair", short_help="Mend what 'check' finds and the folder alone can mend.")
@click.argument("source", type=SRC, metavar="SRC")
@click.option("--values", is_flag=True, help="Also stream the data, and mend zero points.")
@writing_options(required=True)
def command(source: str, values: bool, **options: Any) -> int:
    """Write a mended copy: index, stale tensors, prefixes, config, fused groups, and hybrids that need a patched vLLM.

    No weight is invented. If an error cannot be mended, nothing is written, and the exit status is 1.

    \b
    Examples:
      ckpt-surgeon repair ./community-hybrid -o ./hybrid-for-stock-vllm
      ckpt-surgeon repair ./model-int4 --tp 4 -o ./model-int4-tp4
    """
    from ckpt_surgeon.checks.values import check_values, files_to_read
    from ckpt_surgeon.cli import findings as rendering
    from ckpt_surgeon.cli import report
    from ckpt_surgeon.passes.repair import repair
    from ckpt_surgeon.storage.read.opening import take_inventory, tolerant_checkpoint

    writing = Writing(**options)
    checkpoint = writing.aimed(tolerant_checkpoint(take_inventory(source)))
    in_values = []
    if values:
        with progress("Reading", sum(file.size for file in files_to_read(checkpoint.base))) as advance:
            in_values = check_values(checkpoint, writing.jobs, advance)
    result, mended, remaining = repair(checkpoint, in_values)
    facts = {
        "mended": rendering.as_json(mended, source),
        "findings": rendering.as_json(remaining, source, after_repair=True),
    }
    if any(finding.severity == "error" for finding in remaining) or (remaining and not mended):
        if writing.as_json:
            say_json({"written": False, "dry_run": writing.dry_run} | facts)
        else:
            rendering.show(remaining, source, after_repair=True)
            say(f"The folder alone cannot mend this, so {writing.output} was not written.")
        return 1
    if not mended:
        unread = "" if values else " No values were read; --values does that."
        report.nothing_to_do(f"'check' finds nothing to mend in {source}.{unread}", writing, facts)
        return 0
    for finding in () if writing.as_json else mended:
        say(f"Mending [{finding.code}] {finding.message}")
    for finding in remaining:
        fix = rendering.as_json([finding], str(writing.output), after_repair=True)[0]["fix"]
        note(f"warning: Not mended: {finding.message} Fix: {fix}")
    report.deliver(result, writing, facts, name_damage=False)
    return 0
