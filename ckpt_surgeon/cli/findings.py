"""Findings as `check` and `repair` print them."""

from collections import Counter

from ckpt_surgeon.cli.console import say
from ckpt_surgeon.core.catalogue import symptom_of
from ckpt_surgeon.core.finding import SEVERITIES, Finding
from ckpt_surgeon.core.fixes import fix_for
from ckpt_surgeon.units import counted

_MOST_OF_A_CODE = 8


def show(findings: list[Finding], source: str, after_repair: bool = False, original: str | None = None) -> None:
    by_code: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        by_code.setdefault((finding.severity, finding.code), []).append(finding)
    for (severity, code), group in by_code.items():
        for finding in group[:_MOST_OF_A_CODE]:
            say(f"{severity} [{code}] {finding.message}")
        if len(group) > _MOST_OF_A_CODE:
            say(f"{severity} [{code}] And {len(group) - _MOST_OF_A_CODE:,} more; --json lists them.")
        if severity != "note":
            say(f"  Symptom: {symptom_of(code)}")
            for fix in dict.fromkeys(fix_for(finding, source, after_repair, original) for finding in group):
                say(f"  Fix: {fix}")


def tally(findings: list[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    return ", ".join(counted(counts[severity], severity) for severity in SEVERITIES)
