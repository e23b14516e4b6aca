"""What a check found, and what a build remarks on. `catalogue` lists the codes of findings."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ckpt_surgeon.core.names import natural, some

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


class Remark(NamedTuple):
    """Something that a build tells the user. Unlike a finding, it describes what was done and not a fault."""

    severity: Severity
    text: str
    is_detail: bool = False  # The terminal shows it only with --verbose.

    @classmethod
    def detail(cls, text: str) -> "Remark":
        return cls("note", text, is_detail=True)

    @classmethod
    def note(cls, text: str) -> "Remark":
        return cls("note", text)

    @classmethod
    def warning(cls, text: str) -> "Remark":
        return cls("warning", text)

    def __str__(self) -> str:
        return f"{self.severity}: {self.text}"


class Finding(NamedTuple):
    severity: Severity
    code: str
    text: str  # what is wrong with the subjects
    subjects: tuple[str, ...] = ()  # files, tensors or modules
    fix: str = ""  # in place of the catalogue's

    @property
    def is_for_repair(self) -> bool:
        """Whether its own fix is a `repair` command."""
        return self.fix.startswith("ckpt-surgeon repair")

    @property
    def message(self) -> str:
        return f"{some(self.subjects)}: {self.text}." if self.subjects else f"{self.text}."


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each fault, however many subjects share it; the worst first."""
    subjects: dict[Finding, set[str]] = {}
    for finding in findings:
        subjects.setdefault(finding._replace(subjects=()), set()).update(finding.subjects)
    result = [fault._replace(subjects=tuple(sorted(names, key=natural))) for fault, names in subjects.items()]
    return sorted(result, key=lambda finding: SEVERITIES.index(finding.severity))
