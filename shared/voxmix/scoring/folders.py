"""``voxmix score`` and ``voxmix compare``: one or several sets of contours, from their paths to the report."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..dataset.numbering import mixed_values
from ..dataset.organs import read_organs
from ..errors import VoxmixError, blaming, some, unknown
from ..metrics.case import check_tolerance
from ..metrics.dvh import REFERENCE
from ..metrics.table import OrganScore, grouped
from ..report.score_page import Findings
from ..util.console import progress, said_once
from ..util.files import check_writable
from ..util.names import plain
from .contours import Source
from .extras import Extras
from .options import Options
from .organs import Organs, choose_organs
from .output import ONLY_SET, check_output_folder, report_sets, warn
from .pairing import pair_cases
from .scored import CasePair, Placed, Scored
from .sources import open_sources

if TYPE_CHECKING:
    from ..dicom.export import Export

MAX_SETS, MAX_NAME = 12, 40
#: A predicted value is another organ if its Dice with that one is above this, and clearly above its own.
_OTHER_ORGAN = 0.5


@said_once()
def score_and_report(predictions: Path, references: Path, out: Path, options: Options) -> Findings:
    """Score each prediction on its reference's grid, extended to hold both, and write tables and report to ``out``.

    Raises:
        VoxmixError: if a prediction has no reference or lies on another grid, or a label value has no name.
    """
    _check_request(out, options)
    extras = Extras.read(out, options)
    scored = score_set(predictions, references, options, out, extras)
    warn(scored.notes)
    inputs = {"Predictions": predictions, "References": references, "Organs file": options.organs}
    title = options.title or "Segmentation scores"
    return report_sets(out, {ONLY_SET: scored}, options.tolerance_mm, title, inputs, extras)


@said_once()
def compare_folders(
    references: Path, out: Path, predictions: Mapping[str, Path], of_sets: Mapping[str, Options], options: Options
) -> Findings:
    """Score each named set of ``predictions`` as :func:`score_and_report` does, and test each pair of sets.

    ``of_sets`` replace ``options`` for the sets that have an organs file or a choice of structure set of their own.
    """
    if len(predictions) < 2:
        raise VoxmixError(f"compare takes 2 to {MAX_SETS} sets, not 1. For one set, use 'voxmix score'.")
    check_names(list(predictions), reserved=REFERENCE)
    for name in of_sets.keys() - predictions.keys():
        raise unknown("set", name, predictions)
    _check_request(out, options)
    for name, path in predictions.items():
        if not path.exists():
            raise VoxmixError(f"{name}: {path}: no such file or folder. Check the path.")
    extras = Extras.read(out, options)
    opened, sets, inputs = {}, {}, {"References": references, "Organs file": options.organs}
    for name, path in predictions.items():
        with blaming(name):
            opened[name] = _open(path, references, of_sets.get(name, options), out, extras)
        inputs |= {f"Set {name}": path, f"Organs file of {name}": of_sets.get(name, options).prediction_organs}
    by_own_names = [sides.predictions for sides in opened.values() if not sides.options.prediction_organs]
    for name, sides in opened.items():
        with blaming(name):
            sets[name] = _score(sides, extras, by_own_names)
        warn(sets[name].notes, name)
    _check_alike(sets)
    return report_sets(out, sets, options.tolerance_mm, options.title or "Comparison of contours", inputs, extras)


def _check_request(out: Path, options: Options) -> None:
    check_tolerance(options.tolerance_mm)
    check_output_folder(out)
    check_writable(out)


def check_names(names: Sequence[str], reserved: str = "") -> None:
    if len(names) > MAX_SETS:
        raise VoxmixError(f"{len(names)} sets are too many. Give 2 to {MAX_SETS} sets.")
    for place, name in enumerate(names):
        if not (plain(name) and name.isprintable() and len(name) <= MAX_NAME) or plain(name) == reserved:
            raise VoxmixError(f"{name!r} cannot be a set's name. Choose another, of up to {MAX_NAME} characters.")
        if plain(name) in map(plain, names[:place]):
            raise VoxmixError(f"two sets are called '{name}', apart from case and punctuation. Rename one.")


def _check_alike(sets: Mapping[str, Scored]) -> None:
    (first, ours), *others = ((name, {row.organ for row in scored.scores}) for name, scored in sets.items())
    for name, theirs in others:
        if ours.isdisjoint(theirs):
            raise VoxmixError(
                f"{first} and {name} have no organ in common: {some(sorted(ours), 3)} against "
                f"{some(sorted(theirs), 3)}. Name the label values with --labels."
            )


@dataclass(frozen=True)
class _Sides:
    predictions: Source
    references: Source
    export: "Export | None"
    options: Options


def score_set(
    predictions: Path, references: Path, options: Options, out: Path | None = None, extras: Extras | None = None
) -> Scored:
    """The scores of one set. The ``extras`` are checked against its cases and organs before the long work starts."""
    extras = extras or Extras()
    return _score(_open(predictions, references, options, out, extras), extras)


def _open(predictions: Path, references: Path, options: Options, out: Path | None, extras: Extras) -> _Sides:
    listed = [organ.name for path in (options.organs, options.prediction_organs) if path for organ in read_organs(path)]
    doses = extras.doses.images if extras.doses else ()
    (drawn, predicted), export = open_sources([references, predictions], options, out, doses=doses, organs=listed)
    if faults := [*drawn.faults, *predicted.faults]:
        raise VoxmixError(faults[0])
    return _Sides(predicted, drawn, export, options)


def _score(sides: _Sides, extras: Extras, other_sets: Sequence[Source] = ()) -> Scored:
    predicted, drawn, export, options = sides.predictions, sides.references, sides.export, sides.options
    organs, notes = choose_organs(drawn, predicted, options, other_sets)
    pairs = {
        case: CasePair(contours, drawn.cases[case], organs, options.repair)
        for case, contours in pair_cases(predicted, drawn).items()
    }
    notes += dict.fromkeys([*drawn.notes, *predicted.notes])
    if unpredicted := [case for case in drawn.cases if case not in pairs]:
        count = f"{len(unpredicted)} of {len(drawn.cases)}"
        notes.append(f"{count} references have no prediction and are NOT in these scores: {some(unpredicted)}.")
    if export and export.doses and not options.dose:
        notes.append(f"{len(export.doses)} RT Dose file(s) are not used. Add --dose to compare doses too.")
    extras.prepare(pairs, organs.rows.values())
    not_contoured = drawn.not_contoured(organs.described.labels, pairs) if organs.rows else {}
    scored = _score_pairs(pairs, organs, not_contoured, options)
    scores = scored.scores
    if not organs.rows:  # only now are all the label values known
        notes += _check_values(scores, f"{predicted.layout.masks} and {drawn.layout.masks}")
        scores = _with_every_value(scores, drawn, pairs)
    if not any(row.scored for row in scores) and drawn.is_dicom:
        if any("very same structure" in note for note in scored.notes):
            raise VoxmixError("both sides are the very same structures. Name the others in --prediction_organs.")
        raise VoxmixError(f"the references have none of {some(organs.rows.values())}. Give their names in --organs.")
    series = {case: pair.reference.series or pair.prediction.series for case, pair in pairs.items()}
    patients = {case: scan.patient for case, scan in series.items() if scan} | drawn.column("patient")
    private = {*(export.private if export else ()), *options.labels_of_sets}
    return replace(scored, scores=scores, notes=[*notes, *scored.notes], patients=patients, private=private)


def _score_pairs(
    pairs: Mapping[str, CasePair], organs: Organs, not_contoured: Mapping[str, Sequence[int]], options: Options
) -> Scored:
    tolerances = {"tolerance_mm": options.tolerance_mm, "organ_tolerances": organs.tolerances(options.organ_tolerances)}
    structures: dict[str, dict[str, set[str]]] = {"prediction": {}, "reference": {}}
    cases_by_note: dict[str, list[str]] = defaultdict(list)
    scores, without_reference, unscored, mistaken = [], [], set[str](), Counter[tuple[str, str]]()
    is_listed = options.organs or options.prediction_organs or options.labels
    for case, pair in progress(pairs.items(), "scoring"):
        with blaming(case):
            placed = pair.read()
        rows = placed.scores(case, organs.rows_with(not_contoured.get(case, ())), **tolerances)
        undrawn = (row for row in rows if row.status == "not_contoured")
        without_reference += [(case, row.organ) for row in undrawn if row.label in placed.prediction.voxels]
        if not (is_listed or pair.reference.described.labels):
            without_reference += [(case, name) for name in placed.unscored["prediction"]]
        if not (is_listed or pair.prediction.files or organs.takes_own_names(pair.prediction)) or organs.is_guessed:
            mistaken.update(_mistaken(placed, rows, organs))
        scores += rows
        unscored.update(*placed.unscored.values())
        for note in placed.notes:
            cases_by_note[note].append(case)
        for role, side in (("prediction", placed.prediction), ("reference", placed.reference)):
            for value, structure in side.structures.items():
                if structure.is_dicom:
                    structures[role].setdefault(placed.labels[value], set()).add(structure.name)
    for (organ, other), count in mistaken.most_common(1):
        if 2 * count > len(pairs):
            raise VoxmixError(
                f"one side's label values have no names, and the predicted {organ} is the reference's {other} in "
                f"{count} of {len(pairs)} cases. Put a dataset.json beside those masks. If the values are right, "
                "confirm them with --labels."
            )
    notes = [f"{some(cases)}: {note}" for note, cases in cases_by_note.items()]
    if unscored and not (options.organs or options.prediction_organs):
        notes.append(f"These structures are not among the organs, and are NOT scored: {some(sorted(unscored), 20)}.")
    trained_on = [case for case, pair in pairs.items() if pair.prediction.is_of_training_scan]
    return Scored(scores, pairs, notes, {}, structures, without_reference, trained_on)


def _with_every_value(scores: Sequence[OrganScore], drawn: Source, cases: Collection[str]) -> list[OrganScore]:
    """A row for every case and every unnamed value that any case has."""
    labels = dict(sorted((row.label, row.organ) for row in scores))
    measured, undrawn = {(row.case, row.label): row for row in scores}, drawn.not_contoured(labels, cases)
    return [
        OrganScore(case=case, label=label, organ=organ, status="not_contoured")
        if label in undrawn.get(case, ())
        else measured.get((case, label), OrganScore(case=case, label=label, organ=organ, status="absent"))
        for case in cases
        for label, organ in labels.items()
    ]


def _check_values(scores: Sequence[OrganScore], sides: str) -> list[str]:
    """Refuse unnamed masks that cannot mean the same organs, and warn of those that may not."""
    if not scores:
        raise VoxmixError(f"{sides}: every label map is empty. Check that they are the masks.")
    by_case, notes = grouped(scores, "case"), []
    values = {
        f"the {role} of {case}": [row.label for row in rows if row.status != lacking]
        for case, rows in by_case.items()
        for role, lacking in (("reference", "invented"), ("prediction", "missed"))
    }
    if mixed := mixed_values(values):
        is_error, text = mixed
        if is_error:
            raise VoxmixError(f"{sides}: {text}")
        notes.append(text[0].upper() + text[1:])
    return notes


def _mistaken(placed: Placed, rows: Sequence[OrganScore], organs: Organs) -> Iterator[tuple[str, str]]:
    """Each predicted organ that is plainly another of the reference, with that one. Their values may be exchanged."""
    if organs.described.regions:
        return
    for row in rows:
        predicted, dice = placed.prediction.voxels.get(row.label), row.dice or 0
        if predicted and row.scored and (organs.is_guessed or dice < 0.1):
            for value, drawn in placed.reference.voxels.items():
                shared = np.count_nonzero(predicted.mask & drawn.within(predicted.box))
                if 2 * shared / (predicted.count + drawn.count) > max(_OTHER_ORGAN, dice + 0.1):
                    yield row.organ, placed.labels[value]
