"""Which organs are scored, and finding them by name among a case's structures."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..dataset.description import Description, default_names, own_values
from ..dataset.matching import as_regions, match_organs
from ..dataset.numbering import number_organs
from ..dataset.organs import Organ, draft_organs, name_key, read_organs, standard_organ
from ..dataset.tasks import REGIONS, read_task, task_regions
from ..errors import VoxmixError, some, unknown
from ..image.flatten import is_unnamed, values_by_name
from ..image.structures import ContourSet, Structure
from ..metrics.case import check_tolerance
from ..util.names import plain
from .contours import Contours, Source
from .options import Options

IGNORE = "ignore"


@dataclass(frozen=True)
class Organs:
    """The organs or regions that are scored.

    Attributes:
        described: their names and values. It has no labels if nothing names the values.
        named_by: what messages call the file that names them.
        patterns, predicted_patterns: the entries of the references' organs file, and of the predictions' own.
        is_guessed: whether unnamed values are taken for these organs without anything that says so.
    """

    described: Description
    named_by: str = "the list of organs"
    patterns: Sequence[Organ] = ()
    predicted_patterns: Sequence[Organ] = ()
    is_guessed: bool = False

    @cached_property
    def rows(self) -> dict[int, str]:
        """The name of each organ or region, by the value that stands for it in tables."""
        regions = self.described.regions
        return dict(zip(own_values(regions), regions, strict=True)) if regions else self.described.labels

    def rows_with(self, values: Collection[int]) -> set[int]:
        """The rows that have any of these label values."""
        regions = self.described.regions
        return {row for row, name in self.rows.items() if {*values} & {*regions.get(name, [row])}}

    def tolerances(self, by_name: Mapping[str, float]) -> dict[int, float]:
        """Tolerances by label value, from those by organ name."""
        if by_name and not self.rows:
            raise VoxmixError("a tolerance for one organ needs the organs' names. Give them with --labels.")
        for tolerance in by_name.values():
            check_tolerance(tolerance)
        return {_value_of(name, self.rows, "organ with a tolerance"): by_name[name] for name in by_name}

    def open(self, contours: Contours, *, every_mask: bool = False) -> ContourSet:
        """Read a case, and name the values of a label map: as its own ``dataset.json`` does, or else as these organs.

        Raises:
            VoxmixError: for a value without a name.
        """
        is_by_value = not _has_names(contours.described) or (self.rows and not _has_names(self.described))
        described = self.described if is_by_value and self.rows else contours.described
        names = described.labels | ({described.ignore: IGNORE} if described.ignore else {})
        known = [Organ(0, name) for name in (*names.values(), *described.regions, *self.rows.values())]
        known += [*self.patterns, *self.predicted_patterns]
        read = contours.read(lambda name: every_mask or not known or any(organ.matches(name) for organ in known))
        structures, notes, unnamed = [], list(read.notes), []
        present = {plain(structure.name) for structure in read.structures}
        for structure in read.structures:
            name = names.get(structure.value or 0, "")
            is_known = any(organ.matches(structure.name) for organ in known)
            if structure.value and names and is_unnamed(structure.name) and not is_known:
                unnamed += [] if name else [structure]
            elif name and contours.described.labels and not is_known and plain(name) not in present:
                notes.append(f"no organ is called '{structure.name}', so by its value it counts as {name}.")
            else:
                name = structure.name
            structures.append(replace(structure, name=name or structure.name))
        if counts := [f"{part.value} ({count} voxels)" for part in unnamed if (count := _count(part, read))]:
            named_by = self.named_by if described == self.described else "its dataset.json"
            raise VoxmixError(
                f"{read.source}: has label values that {named_by} does not name: {some(counts)}. "
                "Name every value with --labels, or correct the label map."
            )
        return replace(read, structures=structures, notes=notes)

    def match(
        self, contours: Contours, structures: Sequence[Structure], is_prediction: bool = False
    ) -> dict[Organ, list[Structure]]:
        """Each row's structures. A prediction's match by its own organs file, else the references', else by name."""
        if contours.described.regions and contours.described.regions != self.described.regions:
            structures = as_regions(structures, contours.described, ())
        if not self.rows:
            return {Organ(part.value, part.name): [part] for part in structures if part.value}
        patterns = {plain(organ.name): organ for organ in self.patterns}
        if is_prediction or not contours.files:
            names = [structure.name for structure in structures]
            patterns = {key: organ for key, organ in patterns.items() if any(map(organ.matches, names))}
        if is_prediction:
            patterns |= {plain(organ.name): organ for organ in self.predicted_patterns}
        if self.described.regions:
            structures, patterns = as_regions(structures, self.described, [*patterns.values()]), {}
        organs = [
            replace(patterns.get(plain(name), Organ(0, name)), value=value, name=name)
            for value, name in self.rows.items()
        ]
        return match_organs(structures, organs)


def _has_names(described: Description) -> bool:
    return described.labels != default_names(described.labels)


def _count(structure: Structure, contours: ContourSet) -> int:
    voxels = contours.grid and structure.place(contours.grid)[0]
    return voxels.count if voxels else 0


def _value_of(name: str, names: Mapping[int, str], kind: str) -> int:
    fitting = [value for value, other in names.items() if Organ(0, other).matches(name)]
    if not (value := values_by_name(names).get(plain(name)) or next(iter(fitting), None)):
        raise unknown(kind, name, names.values())
    return value


def choose_organs(references: Source, predictions: Source | None, options: Options) -> tuple[Organs, list[str]]:
    """The organs of the references' data set, or else of the organs file, or else of the contours; and warnings.

    References without a prediction count too, so that an organ's value does not depend on which cases are scored.
    """
    patterns, predicted = (read_organs(path) if path else [] for path in (options.organs, options.prediction_organs))
    described = options.described(references.layout)
    named_by = options.labels or references.layout.description
    organs = Organs(described, str(named_by) if isinstance(named_by, Path) else "labels", patterns, predicted)
    if not described.labels and patterns:
        labels = {organ.value: organ.name for organ in patterns}
        organs = replace(organs, described=Description(labels), named_by=str(options.organs))
    elif not described.labels and predictions:
        organs = _from_contours(organs, references, predictions)
    organs, notes = _with_task(organs, options.task)
    listed = dict(enumerate([*organs.described.labels.values(), *organs.described.regions], start=1))
    for organ in (*patterns, *predicted):
        _value_of(organ.name, listed, "organ in the organs file")
    if predictions and not (predictions.is_dicom or predicted) and _has_names(organs.described):
        notes += _check_names(organs, predictions)
    return organs, notes


def _check_names(organs: Organs, predictions: Source) -> list[str]:
    """Refuse predictions whose ``dataset.json`` may only spell an organ otherwise, since that would score 0."""
    contours = next(iter(predictions.cases.values()))
    if not _has_names(theirs := contours.described):
        return []
    declared = [Structure(name, "", lambda _: (None, []), value) for value, name in theirs.labels.items()]
    matches = organs.match(contours, declared, is_prediction=True)
    matched = {structure.value for structures in matches.values() for structure in structures}
    lacking = [organ for organ in matches if not matches[organ]]
    for organ in lacking:
        if not matched or (organ.value in theirs.labels.keys() - matched and not theirs.regions):
            raise VoxmixError(
                f"{predictions.layout.description}: has no {organ.name}, only {some(theirs.labels.values())}. Use the "
                "references' names there, or say which is which with --prediction_organs."
            )
    return [f"The predictions' dataset.json has no {some(organ.name for organ in lacking)}."] if lacking else []


def _from_contours(organs: Organs, references: Source, predictions: Source) -> Organs:
    """Without a list, the organs are those that masks name, and DICOM structures that both sides have or we know."""
    masks = [[case.mask for case in side.cases.values() if case.mask] for side in (references, predictions)]
    drawn, both = number_organs(masks[0], {}), number_organs([*masks[0], *masks[1]], {})
    drawn.require_names(masks[0])
    theirs = predictions.layout.described()
    has_values = [any(path not in both.named for path in side) for side in masks]
    if references.is_dicom:
        if has_values[1] and not theirs.labels and not _numbers(structure_names(references)):
            raise _unnamed()
        named = [name for path in masks[1] for name in both.named.get(path, ())]
        names = [*(theirs.regions or theirs.labels.values()), *named, *structure_names(predictions)]
        if organs.predicted_patterns:  # the two sides may be one file, which has every name
            names = [organ.name for organ in organs.predicted_patterns]
        return replace(organs, described=Description(_shared_organs(structure_names(references), names)))
    if drawn.organs:
        if drawn.clashes:
            raise VoxmixError(next(iter(drawn.clashes.values())))
        is_guessed = bool(drawn.chosen and has_values[1] and not theirs.labels)
        return replace(organs, described=Description(drawn.organs), named_by="the references", is_guessed=is_guessed)
    if theirs.labels:
        is_guessed = _has_names(theirs)
        return replace(organs, described=theirs, named_by=str(predictions.layout.description), is_guessed=is_guessed)
    if predictions.is_dicom:
        if not (numbers := _numbers(structure_names(predictions))):
            raise _unnamed()
        return replace(organs, described=Description(numbers), named_by="the predictions")
    both.require_names(masks[0])
    if both.clashes:
        raise VoxmixError(next(iter(both.clashes.values())))
    return replace(organs, described=Description(both.organs), named_by="the predictions", is_guessed=bool(both.organs))


def _unnamed() -> VoxmixError:
    return VoxmixError("the label maps' values have no names to match structures with. Pass --labels or --organs.")


def structure_names(source: Source) -> list[str]:
    """The names in a source's RTSTRUCT and SEG files, each in one spelling."""
    names = (name for case in source.cases.values() for file in case.files for name in file.names)
    return list({name_key(name): name for name in names}.values())


def _numbers(names: Sequence[str]) -> dict[int, str]:
    """The values of structures that came from an unnamed label map, and so are all called as in ``label_2``."""
    numbers = [re.fullmatch(r"label_([1-9]\d{0,3})", name) for name in names]
    return default_names(int(number[1]) for number in numbers if number) if all(numbers) else {}


def numbered(names: Sequence[str]) -> dict[int, str]:
    return _numbers(names) or {value: name or f"label_{value}" for value, name in enumerate(names, start=1)}


def _shared_organs(drawn: Sequence[str], predicted: Sequence[str]) -> dict[int, str]:
    """The standard organs of either side, and the predictions' other structures, which a reference may have too."""
    if numbers := _numbers([*drawn, *predicted]):
        return numbers
    others = {name_key(name): name for name in predicted if name and not standard_organ(name)}
    shared = {name_key(name): name for name in drawn if name_key(name) in others}
    if not (shared or draft_organs(drawn)):
        raise VoxmixError(
            f"no reference structure has a standard name or a prediction's. Pass --organs for {some(drawn, 20)}."
        )
    return numbered([*draft_organs([*drawn, *predicted]), *(shared | others | shared).values()])


def _with_task(organs: Organs, task: str | None) -> tuple[Organs, list[str]]:
    """With the task's regions, if it has any. Unnamed label values are taken to be the task's."""
    try:
        name = None if task is None else read_task(task)
    except ValueError as error:
        raise VoxmixError(f"the task is '{task}'. It must be {error}.") from None
    if name not in REGIONS or organs.described.regions:
        return organs, []
    notes = []
    if not organs.described.labels:
        values = {value for members in REGIONS[name].values() for value in members}
        organs = replace(organs, described=Description(default_names(values)), named_by="the task")
        notes.append(
            "The labels have no names, so 1 is taken for the oedema and 2 for the enhancing tumour. "
            "The Decathlon's files have the enhancing tumour as 3: name the labels with --labels."
        )
    try:
        regions = task_regions(name, organs.described.labels)
    except VoxmixError as error:
        raise VoxmixError(f"{organs.named_by}: {error}") from None
    return replace(organs, described=replace(organs.described, regions=regions)), notes
