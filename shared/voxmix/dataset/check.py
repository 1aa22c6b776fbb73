"""The data check: graded findings by case."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches

import numpy as np

from ..errors import VoxmixError, some
from ..image.io import MAX_ORGANS
from ..util.console import progress
from ..util.names import plain
from .cases import Case, DataSet, Finding
from .description import default_names, numbering_clash, patients_spelt_alike, scaling_of
from .numbering import mixed_values, number_organs
from .survey import Survey, Surveyor, sided_axes

_NUMBER_OR_NAME = re.compile(r"(no|nr|num|number|name|code|key|uid|mrn|pseudonym|organs)$")

Surveyed = Sequence[tuple[Case, Survey]]


def label_names(dataset: DataSet, surveys: Sequence[Survey]) -> dict[int, str]:
    """The declared organs or, where none are declared, every value that occurs, by any name that a label gives it."""
    named = {value: name for case in dataset.cases for value, name in case.organs.items()}
    occurring = default_names({organ.value for survey in surveys for organ in survey.organs})
    return dataset.description.labels or dict(sorted((occurring | named).items()))


def check_dataset(dataset: DataSet, surveyor: Surveyor, labelled: bool = True) -> list[Finding]:
    """Everything worth saying about a data set before training on it."""
    findings, read = list(dataset.findings), []
    for case in progress(dataset.cases, "checking"):
        result = surveyor.attempt(case)
        if isinstance(result, VoxmixError):
            findings.append(Finding(case.name, "error", str(result)))
        else:
            read.append((case, result))
            findings += [Finding(case.name, "warning", warning) for warning in result.warnings]
    if not dataset.cases:
        findings.append(Finding("", "error", "no scan has a label of the same name. Name them alike."))
    if read and not labelled:
        findings += [*_channels(read, dataset), *_spacings(read)]
    elif read:
        labels = label_names(dataset, [survey for _, survey in read])
        findings += _labels(read, labels, dataset.description.ignore)
        findings += [*_channels(read, dataset), *_spacings(read), *_duplicates(read)]
        for axis, reason in sided_axes(labels, [survey for _, survey in read]).items():
            findings.append(Finding("", "note", f"training does not mirror scans {axis}, because {reason}."))
        if regions := dataset.description.regions:
            members = some((f"{name} ({'+'.join(map(str, values))})" for name, values in regions.items()), 20)
            findings.append(Finding("", "note", f"these regions will be learnt and scored: {members}."))
        if not dataset.description.labels:
            findings.append(Finding("", "note", "no dataset.json names the labels, so they are called by value."))
            values = {str(case.label): [organ.value for organ in survey.organs] for case, survey in read}
            if mixed := mixed_values(values):
                findings.append(Finding("", "error" if mixed[0] else "warning", mixed[1]))
    return findings


def refuse_misread_table(cases: Sequence[Case]) -> None:
    """Refuse a ``cases.csv`` whose slips would put a patient on both sides of a split, or teach an organ as absent."""
    columns: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        for column, cell in case.columns.items():
            columns[column] += [cell.casefold()] * bool(cell)
    for column, cells in columns.items():
        name = _NUMBER_OR_NAME.sub("", plain(column))
        is_repeated = len(set(cells)) < len(cells)
        for wanted, matters in (("patient", is_repeated), ("not_contoured", bool(cells))):
            if matters and wanted not in columns and get_close_matches(name, [plain(wanted)], cutoff=0.85):
                raise VoxmixError(
                    f"cases.csv: its column '{column}' would have no effect. Call it '{wanted}' or, if it means "
                    "something else, give it a name unlike that."
                )
    for alike in patients_spelt_alike(columns.get("patient", ())):
        raise VoxmixError(
            f"cases.csv: the patients {some(alike)} may be one, who would then be both trained and tested on. "
            "Spell them alike, or tell them apart by a letter."
        )


def _labels(read: Surveyed, labels: Mapping[int, str], ignore: int | None) -> Iterator[Finding]:
    cases_with = Counter(organ.value for _, survey in read for organ in survey.organs)
    if not cases_with:
        yield Finding("", "error", "every label map is empty. Export the contours again.")
        return
    if len(labels) > MAX_ORGANS:
        yield Finding("", "error", f"{len(labels)} label values occur, past the limit of {MAX_ORGANS}. Merge some.")
        return
    if unused := [name for value, name in labels.items() if value not in cases_with]:
        yield Finding("", "warning", f"no case has {some(unused)}, which therefore cannot be learnt.")
    # Only a data list of the user's own has labels whose names nobody has matched yet.
    unmatched = number_organs([case.label for case, survey in read if survey.segments and not case.organs], {})
    masks = [(value, survey) for case, survey in read if case.label.is_dir() for value, _ in survey.segments]
    if empty := sum(all(organ.value != value for organ in survey.organs) for value, survey in masks):
        yield Finding("", "note", f"{empty} of {len(masks)} masks are empty, so those organs count as absent there.")
    if shares := [survey.ignored for _, survey in read if survey.ignored]:
        share = f"{100 * np.mean(shares):.3g}% of the voxels of {len(shares)} case(s)"
        yield Finding("", "note", f"{share} have the ignore label, and count in neither the loss nor the scores.")
    for case, survey in read:
        named = dict(survey.segments)
        if clash := numbering_clash(case.label, named, labels) or unmatched.clashes.get(case.label):
            yield Finding(case.name, "error", clash)
        present = {organ.value: organ.voxels for organ in survey.organs}
        if stray := [f"{value} ({voxels} voxels)" for value, voxels in present.items() if value not in labels]:
            advice = "Declare them in dataset.json or remove them."
            if ignore in present:
                advice = f'Give each item of the data list "ignore_label": {ignore}.'
            yield Finding(case.name, "error", f"{case.label} has undeclared values: {some(stray)}. {advice}")
        try:
            skipped = case.not_contoured(labels)
        except VoxmixError as error:
            yield Finding(case.name, "error", str(error))
            continue
        if drawn := [labels[value] for value in skipped if value in present]:
            message = f"{some(drawn)} is declared not contoured but is in {case.label}."
            yield Finding(case.name, "error", f"{message} Correct cases.csv or the label.")
        if survey.ignored:  # a missing organ may lie in the ignored voxels
            continue
        usual = [value for value in labels if 2 * cases_with[value] >= len(read)]
        if case.label.is_dir():  # an empty mask says that the organ is absent, and a missing one does not
            usual = [value for value in labels if value not in named]
        if lacking := [labels[value] for value in usual if value not in present and value not in skipped]:
            advice = "If it was just not drawn, say so under 'not_contoured' in cases.csv."
            yield Finding(case.name, "warning", f"has no {some(lacking)}, which will be learnt as absent. {advice}")


def _channels(read: Surveyed, dataset: DataSet) -> Iterator[Finding]:
    declared = dataset.description.channels
    expected = len(declared) or Counter(len(survey.has_air) for _, survey in read).most_common(1)[0][0]
    alike = [survey.has_air for _, survey in read if len(survey.has_air) == expected]
    with_air = np.mean(alike, axis=0) if alike else np.zeros(expected)
    for name, share in zip(declared, with_air, strict=False):
        if share > 0.5 and plain(name) not in ("ct", "zscore") and not scaling_of(name):
            message = f"the channel '{name}' looks like CT, but will be standardised scan by scan."
            yield Finding("", "warning", f"{message} If it is CT, call it 'CT' in dataset.json.")
    for case, survey in read:
        if len(survey.has_air) != expected:
            source = "dataset.json names" if declared else "the other cases have"
            message = f"{some(case.images)} has {len(survey.has_air)} channel(s), but {source} {expected}."
            split = " If it is a time series, split it into one 3D file for each time point." * (expected == 1)
            yield Finding(case.name, "error", f"{message} Give every case the same channels.{split}")
        elif any(share > 0.5 and not air for share, air in zip(with_air, survey.has_air, strict=True)):
            message = "has no voxel as dark as air, unlike the other scans. Check that it is in Hounsfield units."
            yield Finding(case.name, "warning", message)


def _spacings(read: Surveyed) -> Iterator[Finding]:
    median = np.median([survey.spacing for _, survey in read], axis=0)
    for case, survey in read:
        ratio = np.array(survey.spacing) / median
        if max(ratio.max(), 1 / ratio.min()) > 4:
            actual, usual = ("×".join(f"{side:.3g}" for side in spacing[::-1]) for spacing in (survey.spacing, median))
            message = f"its spacing of {actual} mm is far from the usual {usual}. Check its header."
            yield Finding(case.name, "warning", message)


def _duplicates(read: Surveyed) -> Iterator[Finding]:
    names = defaultdict(list)
    for case, survey in read:
        names[survey.scan_hash].append(case.name)
    for first, *copies in names.values():
        for copy in copies:
            yield Finding(copy, "warning", f"is the same scan as {first}. They will share a fold, but remove one.")
