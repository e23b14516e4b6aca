"""Findings as `check` and `repair` print them."""

from collections import Counter
from typing import Any

from ckpt_surgeon.cli.console import say
from ckpt_surgeon.core.finding import CATALOGUE, SEVERITIES, Finding, beyond_repair
from ckpt_surgeon.units import counted, shell_word

_MOST_SUBJECTS = 20
_MOST_OF_A_CODE = 8


def _fix(finding: Finding, source: str, after_repair: bool) -> str:
    fix = beyond_repair(finding.code) if after_repair else CATALOGUE[finding.code][1]
    return fix.format(source=shell_word(f"./{source}" if source.startswith("-") else source))


def as_json(findings: list[Finding], source: str, after_repair: bool = False) -> list[dict[str, Any]]:
    return [
        {"severity": f.severity, "code": f.code, "message": f.message, "symptom": CATALOGUE[f.code][0]}
        | {"fix": _fix(f, source, after_repair), "count": len(f.subjects), "subjects": f.subjects[:_MOST_SUBJECTS]}
        for f in findings
    ]


def show(findings: list[Finding], source: str, after_repair: bool = False) -> None:
    by_code: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        by_code.setdefault((finding.severity, finding.code), []).append(finding)
    for (severity, code), group in by_code.items():
        for finding in group[:_MOST_OF_A_CODE]:
            say(f"{severity} [{code}] {finding.message}")
        if len(group) > _MOST_OF_A_CODE:
            say(f"{severity} [{code}] And {len(group) - _MOST_OF_A_CODE:,} more; --json lists them.")
        if severity != "note":
            say(f"  Symptom: {CATALOGUE[code][0]}")
            say(f"  Fix: {_fix(group[0], source, after_repair)}")


def tally(findings: list[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    return ", ".join(counted(counts[severity], severity) for severity in SEVERITIES)
