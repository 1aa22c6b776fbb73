"""Which organs are scored, and finding them by name among a case's structures."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..dataset.description import Description, default_names, own_values
from ..dataset.matching import IGNORE, as_regions, match_organs
from ..dataset.numbering import number_organs
from ..dataset.organs import Organ, draft_organs, read_organs
from ..dataset.tasks import REGIONS, read_task, task_regions
from ..errors import VoxmixError, blaming, some, unknown
from ..image.flatten import is_unnamed, values_by_name
from ..image.structures import ContourSet, Structure
from ..metrics.case import check_tolerance
from ..util.names import name_key
from ..util.standard_names import PELVIC_ORGANS, organ_key, standard_organ
from .contours import Contours, Source
from .options import Options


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
        described = contours.described if self.takes_own_names(contours) else self.described
        names = described.labels | ({described.ignore: IGNORE} if described.ignore else {})
        known = [Organ(0, name) for name in (*names.values(), *self.rows.values())]
        known += [*self.patterns, *self.predicted_patterns]
        takes_all = every_mask or not known or bool(described.regions)
        read = contours.read(lambda name: takes_all or any(organ.matches(name) for organ in known))
        structures, unnamed = [], []
        for structure in read.structures:
            is_known = any(organ.matches(structure.name) for organ in known)
            if not structure.value or is_known or not names:
                structures.append(structure)
            elif not is_unnamed(structure.name):
                _refuse_other_name(structure, contours.described.labels, read)
                structures.append(structure)
            elif structure.value in names:
                structures.append(replace(structure, name=names[structure.value]))
            elif count := _count(structure, read):
                unnamed.append(f"{structure.value} ({count} voxels)")
        if unnamed:
            named_by = self.named_by if described == self.described else "its dataset.json"
            raise VoxmixError(
                f"{read.source}: has label values that {named_by} does not name: {some(unnamed)}. "
                "Name every value with --labels, or correct the label map."
            )
        return replace(read, structures=structures)

    def takes_own_names(self, contours: Contours) -> bool:
        """Whether a label map's values mean what its own description says. Names such as ``label_1`` say nothing."""
        return not self.rows or (_has_names(contours.described) and _has_names(self.described))

    def match(
        self, contours: Contours, structures: Sequence[Structure], is_prediction: bool = False
    ) -> dict[Organ, list[Structure]]:
        """Each row's structures. A prediction's match by its own organs file, else the references', else by name."""
        if contours.described.regions and contours.described.regions != self.described.regions:
            structures = as_regions(structures, contours.described, ())
        if not self.rows:
            return {Organ(part.value, part.name): [part] for part in structures if part.value}
        patterns = {organ_key(organ.name): organ for organ in self.patterns}
        if is_prediction or not contours.files:
            names = [structure.name for structure in structures]
            patterns = {key: organ for key, organ in patterns.items() if any(map(organ.matches, names))}
        if is_prediction:
            patterns |= {organ_key(organ.name): organ for organ in self.predicted_patterns}
        if self.described.regions:
            structures, patterns = as_regions(structures, self.described, [*patterns.values()]), {}
        organs = [
            replace(patterns.get(organ_key(name), Organ(0, name)), value=value, name=name)
            for value, name in self.rows.items()
        ]
        return match_organs(structures, organs)


def _has_names(described: Description) -> bool:
    return described.labels != default_names(described.labels)


def _refuse_other_name(segment: Structure, labels: Mapping[int, str], contours: ContourSet) -> None:
    """A segment of 3D Slicer's that has a missing organ's value may be that organ or another."""
    name = labels.get(segment.value or 0)
    if name and not any(Organ(0, name).matches(other.name) for other in contours.structures):
        raise VoxmixError(
            f"{contours.source}: its segment '{segment.name}' has the value of {name}, which may be another organ. "
            "Give the segment its organ's name, or a value that no organ has."
        )


def _count(structure: Structure, contours: ContourSet) -> int:
    voxels = contours.grid and structure.place(contours.grid)[0]
    return voxels.count if voxels else 0


def _value_of(name: str, names: Mapping[int, str], kind: str) -> int:
    if not (value := values_by_name(names, [name]).get(name_key(name))):
        raise unknown(kind, name, names.values())
    return value


def choose_organs(
    references: Source, predictions: Source | None, options: Options, other_sets: Sequence[Source] = ()
) -> tuple[Organs, list[str]]:
    """The organs of the references' data set, or else of the organs file, or else of the contours; and warnings.

    References without a prediction count too, so that an organ's value does not depend on which cases are scored.
    So do the ``other_sets`` of a comparison, so that no set gains by leaving an organ out.
    """
    patterns, predicted = (read_organs(path) if path else [] for path in (options.organs, options.prediction_organs))
    described = options.described(references.layout)
    named_by = options.labels or references.layout.description
    organs = Organs(described, str(named_by) if isinstance(named_by, Path) else "labels", patterns, predicted)
    if not described.labels and patterns:
        labels = {organ.value: organ.name for organ in patterns}
        organs = replace(organs, described=Description(labels), named_by=str(options.organs))
    elif not described.labels and predictions and references.is_dicom:
        names = [name for source in (predictions, *other_sets) for name in _names_in(source)]
        if predicted and predicted[0].is_of_template:
            names = [next((organ.name for organ in predicted if organ.matches(name)), name) for name in names]
        elif predicted:  # the two sides may be one file, which has every name
            names = [organ.name for organ in predicted]
        elif not (_names_in(predictions) or _numbers(_names_in(references))):
            raise _unnamed()
        organs = replace(organs, described=Description(_shared_organs(_names_in(references), names)))
    elif not described.labels and predictions:
        organs = _from_masks(organs, references, predictions)
    organs, notes = _with_task(organs, options.task)
    listed = dict(enumerate([*organs.described.labels.values(), *organs.described.regions], start=1))
    for organ in (organ for organ in (*patterns, *predicted) if not organ.is_of_template):
        _value_of(organ.name, listed, "organ in the organs file")
    if predictions and not predicted and _has_names(organs.described):
        notes += _check_names(organs, predictions)
    if organs.is_guessed:
        numbering = some((f"{value} {name}" for value, name in organs.described.labels.items()), 20)
        notes.append(
            f"One side's values have no names, and are taken for {numbering}. If that is wrong, pass --labels."
        )
    return organs, notes


def _check_names(organs: Organs, predictions: Source) -> list[str]:
    """Refuse predictions that may only spell the organs otherwise, since those would score 0."""
    contours, names = next(iter(predictions.cases.values())), _names_in(predictions)
    if not names or all(map(is_unnamed, names)):
        return []
    values = {name: value for value, name in contours.described.labels.items()}
    declared = [Structure(name, "the predictions", lambda _: (None, []), values.get(name)) for name in names]
    matches = organs.match(contours, declared, is_prediction=True)
    matched = {structure.value for structures in matches.values() for structure in structures}
    lacking = [organ for organ in matches if not matches[organ]]
    unmatched = set() if contours.described.regions else {*values.values()} - matched
    if lacking and (not matched or any(organ.value in unmatched for organ in lacking)):
        raise VoxmixError(
            f"the predictions have no {some(organ.name for organ in lacking)}, only {some(names, 10)}. Use the "
            "references' names, or say which is which with --prediction_organs."
        )
    return (
        [f"The predictions' dataset.json has no {some(organ.name for organ in lacking)}."] if lacking and values else []
    )


def _from_masks(organs: Organs, references: Source, predictions: Source) -> Organs:
    """For references that are masks without a description: the organs that they name, or else the predictions do."""
    masks = [case.mask for case in references.cases.values() if case.mask]
    numbering, theirs = number_organs(masks, {}), predictions.layout.described()
    numbering.require_names(masks)
    named_by, is_guessed = "the references", bool(numbering.chosen and not _names_in(predictions))
    if not numbering.organs:
        if theirs.labels:
            return replace(organs, described=theirs, named_by="the predictions", is_guessed=_has_names(theirs))
        if predictions.is_dicom:
            if not (numbers := _numbers(_names_in(predictions))):
                raise _unnamed()
            return replace(organs, described=Description(numbers), named_by="the predictions")
        numbering = number_organs([case.mask for case in predictions.cases.values() if case.mask], {})
        numbering.require_names(masks)
        named_by, is_guessed = "the predictions", bool(numbering.organs)
    if numbering.clashes:
        raise VoxmixError(next(iter(numbering.clashes.values())))
    return replace(organs, described=Description(numbering.organs), named_by=named_by, is_guessed=is_guessed)


def _unnamed() -> VoxmixError:
    return VoxmixError("the label maps' values have no names to match structures with. Pass --labels or --organs.")


def _names_in(source: Source) -> list[str]:
    """The names that a source's files, folders and description give to its structures."""
    masks = [case.mask for case in source.cases.values() if case.mask]
    names = [name for names in number_organs(masks, {1: "any"}).named.values() for name in names]
    for case in source.cases.values():
        names += [name for file in case.files for name in file.names]
    for labels in dict.fromkeys(tuple(Organs(case.described).rows.values()) for case in source.cases.values()):
        names += labels
    return distinct(names)


def distinct(names: Iterable[str], key: Callable[[str], str] = name_key) -> list[str]:
    """Each structure's name in its first spelling."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(key(name), name)
    return list(spellings.values())


def _numbers(names: Sequence[str]) -> dict[int, str]:
    """The values of structures that came from an unnamed label map, and so are all called as in ``label_2``."""
    numbers = [re.fullmatch(r"label_([1-9]\d{0,3})", name) for name in names]
    return default_names(int(number[1]) for number in numbers if number) if all(numbers) else {}


def numbered(names: Sequence[str]) -> dict[int, str]:
    return _numbers(names) or {value: name or f"label_{value}" for value, name in enumerate(names, start=1)}


def _shared_organs(drawn: Sequence[str], predicted: Sequence[str]) -> dict[int, str]:
    """The pelvic organs of either side, and the predictions' other structures, which a reference may have too."""
    if numbers := _numbers([*drawn, *predicted]):
        return numbers
    others = [name for name in predicted if name and standard_organ(name) not in PELVIC_ORGANS]
    shared = [name for name in drawn if organ_key(name) in {*map(organ_key, others)}]
    if not (shared or any(standard_organ(name) in PELVIC_ORGANS for name in drawn)):
        raise VoxmixError(
            f"no reference structure has a pelvic organ's name or a prediction's. Pass --organs for {some(drawn, 20)}."
        )
    pelvic = [organ for organ in draft_organs([*drawn, *predicted]) if organ in PELVIC_ORGANS]
    return numbered([*pelvic, *distinct([*shared, *others], organ_key)])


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
    with blaming(organs.named_by):
        regions = task_regions(name, organs.described.labels)
    return replace(organs, described=replace(organs.described, regions=regions)), notes
