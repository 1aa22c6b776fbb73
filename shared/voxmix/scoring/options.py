"""What the user can say about contours and doses, and about how they are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..dataset.description import Description
from ..dataset.layouts import Layout


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of ``voxmix score``, ``compare``, ``dvh`` and ``convert``.

    Attributes:
        organs, prediction_organs: the organs files that match the structures' names.
        structure_set, prediction_structure_set: which of a series' RTSTRUCT and SEG files to take.
        organ_tolerances: replace ``tolerance_mm`` for the organs or regions that they name.
        task: a task that has overlapping regions is scored by those. Any other changes nothing.
        dose_is: ``gy`` or ``cgy`` for dose images, or ``partial`` to accept less than a plan's dose.
    """

    title: str | None = None
    images: Path | None = None
    labels: Path | Description | None = None
    organs: Path | None = None
    prediction_organs: Path | None = None
    structure_set: str | None = None
    prediction_structure_set: str | None = None
    ignore_frame: bool = False
    phase: str | None = None
    task: str | None = None
    repair: str | None = None
    tolerance_mm: float = 2.0
    organ_tolerances: Mapping[str, float] = field(default_factory=dict)
    dose: Path | None = None
    dose_is: str | None = None
    dose_measures: Sequence[str] = ()
    pass_levels: Path | None = None
    margins: Path | None = None
    dose_goals: Path | None = None
    ratings: Sequence[Path] = ()
    template: Path | None = None

    @property
    def labels_of_sets(self) -> list[str]:
        """The choices of a structure set that are a label or a date, which may identify the patient."""
        choices = filter(None, (self.structure_set, self.prediction_structure_set))
        return [word for word in choices if word.casefold() not in ("approved", "unapproved", "latest", "earliest")]

    def described(self, layout: Layout) -> Description:
        """The labels that the user gives, or else those of the data set."""
        return self.labels if isinstance(self.labels, Description) else layout.described(self.labels)
