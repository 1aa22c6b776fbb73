"""What a data check found, and how it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

GRADES = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """An ``error`` stops training, a ``warning`` may harm the model, and a ``note`` says what voxmix will do.

    ``case`` is empty for a finding about the whole data set.
    """

    case: str
    grade: Literal["error", "warning", "note"]
    message: str


def describe(findings: Sequence[Finding], limit: int | None = None) -> str:
    """One line a finding, the gravest first."""
    ordered = sorted(findings, key=lambda finding: (GRADES.index(finding.grade), finding.case))
    lines = [f"{finding.grade:<8}{finding.case or 'data set'}: {finding.message}" for finding in ordered[:limit]]
    if len(lines) < len(ordered):
        lines.append(f"... and {len(ordered) - len(lines)} more; 'voxmix check' lists them all.")
    return "\n".join(lines)
