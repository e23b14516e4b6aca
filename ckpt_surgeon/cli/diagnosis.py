"""`check` and `repair`, and findings as they print them."""

from collections import Counter
from typing import Any

import click

from ckpt_surgeon.cli.console import is_verbose, note, progress, say, say_json
from ckpt_surgeon.cli.help import command
from ckpt_surgeon.cli.options import (
    SRC,
    Writing,
    jobs_option,
    json_option,
    target_options,
    verbose_option,
    writing_options,
)
from ckpt_surgeon.core.catalogue import fix_for, symptom_of
from ckpt_surgeon.core.finding import SEVERITIES, Finding
from ckpt_surgeon.core.names import grouped
from ckpt_surgeon.units import counted

# Sound releases have these warnings too, so they alone do not make the command fail.
_BESIDE_THE_MODEL = (
    *("tokenizer-absent", "processor-absent", "tokens-past-embedding", "template-broken"),
    "generation-setting",
)
_MOST_OF_A_CODE = 4


@command("check", short_help="Diagnose a checkpoint in seconds, before an engine fails on it.")
@click.argument("source", type=SRC, metavar="SRC")
@click.option("--values", is_flag=True, help="Also read all weights, to find damaged downloads, NaN and wrong scales.")
@click.option(
    "--against",
    "original",
    type=SRC,
    metavar="ORIGINAL",
    help="The model that SRC was made from. The report then says what SRC has lost or changed.",
)
@target_options
@jobs_option
@verbose_option
@json_option
def check_command(
    source: str,
    values: bool,
    original: str | None,
    tp: int | None,
    gpu: str | None,
    engine: str | None,
    jobs: int | None,
    as_json: bool,
) -> int:
    """Report every fault that the headers and the small files show, with its symptom and its fix. Exits 1 on an error.

    \b
    Examples:
      ckpt-surgeon check Qwen/Qwen3.5-35B-A3B-FP8 --tp 2
      ckpt-surgeon check ./model --values
      ckpt-surgeon check ./my-finetune --against Qwen/Qwen3.5-27B
    """
    from ckpt_surgeon import commands
    from ckpt_surgeon.core import catalogue
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    checkpoint = commands.open_despite_damage(source).for_target(tp, gpu, engine)
    origin = None if original is None else open_checkpoint(original)
    findings = commands.find_faults(checkpoint, values, origin, jobs, progress)
    if as_json:
        say_json({"findings": catalogue.as_json(findings, source, original=original)})
    else:
        _show_findings(findings, source, original=original)
        if origin is None and any(finding.code in ("mtp-absent", "processor-absent") for finding in findings):
            say("A fine-tune may have lost more: add --against ORIGINAL to see what.")
        elif origin is None and values and not checkpoint.base.manifest:
            say("A lost chat template or settings file shows only with --against ORIGINAL, which may be a Hub id.")
        if tp and all(finding.code not in ("tensor-parallel", "marlin-scales") for finding in findings):
            say(f"The shapes divide for --tp {tp}.")
        say(f"{source}: {_tally(findings)}.")
    return int(any(finding.severity == "error" for finding in findings))


@command("repair", short_help="Mend what 'check' finds and bring back what a fine-tune lost.")
@click.argument("source", type=SRC, metavar="SRC")
@click.option(
    "--values", is_flag=True, help="Also read all weights, and mend norms, scales, zero points and a tied LM head."
)
@click.option(
    "--from",
    "original",
    type=SRC,
    metavar="ORIGINAL",
    help="Bring back what SRC lost from the model that it was made from. If SRC is a folder, this implies --values.",
)
@writing_options(required=True)
def repair_command(source: str, values: bool, original: str | None, **options: Any) -> int:
    """Write a mended copy: index, names, config, stop tokens, fused groups, and hybrids that need a patched vLLM.

    No weight is invented. If an error cannot be mended, nothing is written, and the exit status is 1.

    \b
    Examples:
      ckpt-surgeon repair ./community-hybrid -o ./hybrid-for-stock-vllm
      ckpt-surgeon repair ./my-finetune --from Qwen/Qwen3.5-27B -o ./my-finetune-whole
      ckpt-surgeon repair ./model-int4 --tp 4 -o ./model-int4-tp4
    """
    from ckpt_surgeon import commands
    from ckpt_surgeon.cli import report
    from ckpt_surgeon.core import catalogue
    from ckpt_surgeon.storage.read.opening import open_checkpoint

    writing = Writing(**options)
    checkpoint = writing.with_target(commands.open_despite_damage(source))
    origin = open_checkpoint(original) if original is not None else None
    result, mended, remaining = commands.mend_faults(checkpoint, values, origin, writing.jobs, progress)
    facts = {
        "mended": catalogue.as_json(mended, source, original=original),
        "findings": catalogue.as_json(remaining, source, after_repair=True),
    }
    in_model = [finding for finding in remaining if finding.code not in _BESIDE_THE_MODEL]
    if any(finding.severity == "error" for finding in remaining) or (in_model and not mended):
        if writing.as_json:
            say_json({"written": False, "dry_run": writing.dry_run} | facts)
        else:
            _show_findings(remaining, source, after_repair=True, original=original)
            advice = "" if origin else " With --from ORIGINAL, it can replace damaged layers, though not whole files."
            say(f"'repair' cannot mend this, so {writing.output} was not written.{advice}")
        return 1
    for finding in remaining:
        fix = catalogue.fix_for(finding, str(writing.output) if mended else source, after_repair=True)
        note(f"warning: Not mended: {finding.message} Fix: {fix}")
    if not mended:
        read_values = commands.repair_reads_values(checkpoint, values, origin)
        unread = "" if read_values else " No values were read; --values does that."
        report.nothing_to_do(f"'check' finds nothing to mend in {source}.{unread}", writing, facts)
        return 0
    if not writing.as_json:
        for finding in mended:
            say(f"Mending [{finding.code}] {finding.message}")
    report.build_and_report(result, writing, facts, warn_of_input_faults=False)
    return 0


def _show_findings(
    findings: list[Finding], source: str, after_repair: bool = False, original: str | None = None
) -> None:
    for (severity, code), group in grouped(findings, lambda finding: (finding.severity, finding.code)).items():
        shown = group if is_verbose() else group[:_MOST_OF_A_CODE]
        for finding in shown:
            say(f"{severity} [{code}] {finding.message}")
        if len(shown) < len(group):
            say(f"{severity} [{code}] There are {len(group) - len(shown):,} more, which --verbose lists.")
        if severity != "note":
            say(f"  Symptom: {symptom_of(code)}")
            for fix in dict.fromkeys(fix_for(finding, source, after_repair, original) for finding in group):
                say(f"  Fix: {fix}")


def _tally(findings: list[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    return ", ".join(counted(counts[severity], severity) for severity in SEVERITIES)
