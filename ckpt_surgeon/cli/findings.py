"""Findings as `check` and `repair` print them."""

from collections import Counter
from typing import Any

from ckpt_surgeon.cli.console import say
from ckpt_surgeon.core.finding import CATALOGUE, SEVERITIES, Finding, beyond_repair
from ckpt_surgeon.units import counted, shell_word

_MOST_SUBJECTS = 20
_MOST_OF_A_CODE = 8


def fix_for(finding: Finding, source: str, after_repair: bool = False, original: str | None = None) -> str:
    """The way out, with the user's own paths in its command."""
    fix = beyond_repair(finding.code) if after_repair else CATALOGUE[finding.code][1]
    words = {"ORIGINAL": _as_argument(original)} if original else {}
    return " ".join(words.get(word) or word.format(source=_as_argument(source)) for word in fix.split(" "))


def _as_argument(path: str) -> str:
    return shell_word(f"./{path}" if path.startswith("-") else path)


def as_json(
    findings: list[Finding], source: str, after_repair: bool = False, original: str | None = None
) -> list[dict[str, Any]]:
    return [
        {
            "severity": finding.severity,
            "code": finding.code,
            "message": finding.message,
            "symptom": CATALOGUE[finding.code][0],
            "fix": fix_for(finding, source, after_repair, original),
            "count": len(finding.subjects),
            "subjects": finding.subjects[:_MOST_SUBJECTS],
        }
        for finding in findings
    ]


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
            say(f"  Symptom: {CATALOGUE[code][0]}")
            say(f"  Fix: {fix_for(group[0], source, after_repair, original)}")


def tally(findings: list[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    return ", ".join(counted(counts[severity], severity) for severity in SEVERITIES)
