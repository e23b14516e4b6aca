"""Findings with their symptoms and fixes, as the reports of `check` and `repair` give them."""

from typing import Any

from ckpt_surgeon.core.catalogue import beyond_repair, symptom_of, usual_fix
from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.units import shell_word

_MOST_SUBJECTS = 20


def fix_for(finding: Finding, source: str, after_repair: bool = False, original: str | None = None) -> str:
    """The way out, with the user's own paths in its command."""
    fix = finding.fix or usual_fix(finding.code)
    if after_repair and (not finding.fix or finding.is_for_repair):
        fix = beyond_repair(finding.code)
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
            "symptom": symptom_of(finding.code),
            "fix": fix_for(finding, source, after_repair, original),
            "count": len(finding.subjects),
            "subjects": finding.subjects[:_MOST_SUBJECTS],
        }
        for finding in findings
    ]
