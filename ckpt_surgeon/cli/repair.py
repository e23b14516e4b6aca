from typing import Any

import click

from ckpt_surgeon.cli.console import note, progress, say, say_json
from ckpt_surgeon.cli.options import SRC, Writing, writing_options

# Sound releases have these warnings too, so they alone do not make the command fail.
_BESIDE_THE_MODEL = (
    *("tokenizer-absent", "processor-absent", "tokens-past-embedding", "template-broken"),
    "generation-setting",
)


@click.command("repair", short_help="Mend what 'check' finds and bring back what a fine-tune lost.")
@click.argument("source", type=SRC, metavar="SRC")
@click.option(
    "--values", is_flag=True, help="Also stream the data, and mend norms, scales, zero points and a tied head."
)
@click.option(
    "--from",
    "original",
    type=SRC,
    metavar="ORIGINAL",
    help="Bring back what SRC lost from the model that it was made from. If SRC is a folder, this implies --values.",
)
@writing_options(required=True)
def command(source: str, values: bool, original: str | None, **options: Any) -> int:
    """Write a mended copy: index, names, config, stop tokens, fused groups, and hybrids that need a patched vLLM.

    No weight is invented. If an error cannot be mended, nothing is written, and the exit status is 1.

    \b
    Examples:
      ckpt-surgeon repair ./community-hybrid -o ./hybrid-for-stock-vllm
      ckpt-surgeon repair ./my-finetune --from Qwen/Qwen3.5-27B -o ./my-finetune-whole
      ckpt-surgeon repair ./model-int4 --tp 4 -o ./model-int4-tp4
    """
    from ckpt_surgeon import commands
    from ckpt_surgeon.cli import findings as rendering
    from ckpt_surgeon.cli import report
    from ckpt_surgeon.core import fixes
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    writing = Writing(**options)
    checkpoint = writing.with_target(commands.open_despite_damage(source))
    origin = open_checkpoint(original) if original is not None else None
    result, mended, remaining = commands.mend_faults(checkpoint, values, origin, writing.jobs, progress)
    facts = {
        "mended": fixes.as_json(mended, source, original=original),
        "findings": fixes.as_json(remaining, source, after_repair=True),
    }
    in_model = [finding for finding in remaining if finding.code not in _BESIDE_THE_MODEL]
    if any(finding.severity == "error" for finding in remaining) or (in_model and not mended):
        if writing.as_json:
            say_json({"written": False, "dry_run": writing.dry_run} | facts)
        else:
            rendering.show(remaining, source, after_repair=True)
            means = "The folder and the original" if origin else "The folder alone"
            say(f"{means} cannot mend this, so {writing.output} was not written.")
        return 1
    for finding in remaining:
        fix = fixes.fix_for(finding, str(writing.output) if mended else source, after_repair=True)
        note(f"warning: Not mended: {finding.message} Fix: {fix}")
    if not mended:
        read_values = commands.repair_reads_values(checkpoint, values, origin)
        unread = "" if read_values else " No values were read; --values does that."
        report.nothing_to_do(f"'check' finds nothing to mend in {source}.{unread}", writing, facts)
        return 0
    if not writing.as_json:
        for finding in mended:
            say(f"Mending [{finding.code}] {finding.message}")
    report.deliver(result, writing, facts, name_damage=False)
    return 0
