"""The folder that scoring writes to: its tables, its pictures and ``report.html``."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any

from ..dataset.layouts import is_dataset
from ..errors import VoxmixError, some
from ..metrics.dvh import DELTA, REFERENCE, DoseMeasure, OrganDose, dose_differences
from ..metrics.goals import check_goals
from ..metrics.pass_levels import GOALS, MARGINS, PASS_LEVELS, Check, check_levels
from ..metrics.table import COLUMNS, COUNTS, HEADLINE, METRICS, OrganScore, grouped, mean_dice, summarise
from ..report.overlay import PNG_MARK
from ..report.page import describe
from ..report.score_page import Example, Findings, Rating, write_score_page
from ..report.slices import organ_colours
from ..stats.between_sets import SetDifference, compare_sets
from ..stats.margins import MarginTest, judge_margins
from ..util.console import say
from ..util.files import atomic, child, entries, write_csv
from ..util.names import plain
from ..util.outputs import replacing, settled
from ..viewer.data import View
from ..viewer.pages import link
from .extras import Extras
from .pictures import draw_case, view_of_pairs, write_viewer
from .ratings import with_scores
from .scored import Scored

PAGE, PICTURES = "report.html", "pictures"
_KIND = "scores"
#: The name of the set where there is only one.
ONLY_SET = "prediction"
#: How each table starts, after the column ``set`` if it has one.
_TABLES = {
    "cases.csv": ",".join(COLUMNS[:6]),
    "summary.csv": ",".join(["organ", "n", *COUNTS]),
    "comparisons.csv": "baseline,organ,metric,n,",
    "passes.csv": "case,organ,metric,value,level,",
    "margins.csv": "baseline,organ,metric,margin,",
    "goals.csv": "case,organ,metric,goal,",
    "dose.csv": "case,organ,volume_cc,dmin_gy,",
    "dose_differences.csv": "case,organ,delta_volume_cc,",
    "rated.csv": "case,organ,rater,rating,",
    "dvh.csv": "case,organ,dose_gy,volume_percent",
}
#: What the head of every page of scores has held, in all versions.
_PAGE_MARKS = (b"content=\"default-src 'none'; img-src data:;", b":root { --ink: ", b".spread { table-layout: fixed;")
_PICTURE = re.compile(r"(case|best|median|worst)(_\w+)?\.png", re.I)

#: The columns and the rows of a CSV file.
Table = tuple[Sequence[str], Iterable[Iterable[object]]]


def _is_ours(path: Path, name: str) -> bool:
    try:
        with path.open("rb") as stream:
            start = stream.read(2**14).removeprefix(b"\xef\xbb\xbf")
    except OSError:
        return False
    if name in _TABLES:
        return start.removeprefix(b"set,").startswith(_TABLES[name].encode())
    return all(mark in start for mark in _PAGE_MARKS) if name == PAGE else PNG_MARK in start


def _results(out: Path) -> dict[Path, bool]:
    """The files in ``out`` that have the name of a result, and whether voxmix wrote each."""
    named = {path: name for name in (*_TABLES, PAGE) if (path := child(out, name))}
    named |= {path: "" for path in entries(out / PICTURES) if _PICTURE.fullmatch(path.name)}
    return {path: _is_ours(path, name) for path, name in named.items()}


def check_output_folder(out: Path, *, dose_alone: bool = False) -> None:
    """Refuse a folder in which the scores would replace anything but earlier scores.

    With ``dose_alone``, the results are those of ``voxmix dvh``, which may replace only earlier ones of that command.
    """
    if blocker := next((path for path in (out / PICTURES, out, *out.parents) if path.is_file()), None):
        raise VoxmixError(f"{blocker}: is a file, so the scores cannot go into it. Name a folder.")
    with settled(out, _KIND):
        results = _results(out)
    names = {path.name.lower() for path in results}
    for path in (path for path, ours in results.items() if not ours):
        kinds = {"summary.csv": "voxmix's summary", PAGE: "voxmix's report"}
        kind = kinds.get(path.name.lower(), "a table" if path.suffix.lower() == ".csv" else "a picture")
        raise VoxmixError(f"{path}: is not {kind} of scores and would be overwritten. Choose another output folder.")
    if "cases.csv" in names if dose_alone else ("dose.csv" in names and "cases.csv" not in names):
        raise VoxmixError(f"{out}: holds the results of another command, which would be lost. Choose another folder.")
    if is_dataset(out):
        raise VoxmixError(f"{out}: is a data set, where cases.csv lists the patients. Choose another output folder.")


@contextmanager
def new_results(out: Path, tables: Mapping[str, Table], pictures: Mapping[str, bytes]) -> Iterator[Path]:
    """Yield the path at which to write the page. With it, these files then replace all results of an earlier run."""
    with replacing(out, _KIND, earlier=lambda: _results(out)) as staged:
        check_output_folder(out, dose_alone="cases.csv" not in tables)
        for name, (columns, rows) in tables.items():
            write_csv(staged / name, columns, rows)
        for name, picture in pictures.items():
            with atomic(staged / PICTURES / name) as temporary:
                temporary.write_bytes(picture)
        yield staged / PAGE


def report_sets(
    out: Path,
    sets: Mapping[str, Scored],
    tolerance_mm: float,
    title: str,
    inputs: Mapping[str, Path | str | None],
    extras: Extras,
) -> Findings:
    """Write the results of one or several sets. ``inputs`` name what was read, by its role.

    All but ``cases.csv`` is of the cases that every set has and that no model was trained on.
    """
    check_output_folder(out)
    findings = _find(sets, extras)
    several = len(sets) > 1
    summaries = {name: summarise(scores) for name, scores in findings.scores.items()}
    entries = [(name, organ, entry) for name, summary in summaries.items() for organ, entry in summary.items()]
    rows = [(name, row) for name, scored in sets.items() for row in scored.scores]
    biased = _of_training_patients(sets, (row.case for _, row in rows)) if several else {}
    tables: dict[str, Table] = {
        "cases.csv": (COLUMNS, ((name, *astuple(row)) for name, row in rows if row.case not in biased)),
        "summary.csv": (
            ["organ", *(entries[0][2] if entries else ())],
            ((name, organ, *entry.values()) for name, organ, entry in entries),
        ),
    }
    if PASS_LEVELS in extras.limits:
        tables["passes.csv"] = ("case", "organ", "metric", "value", "level", "passed"), map(_row, findings.checks)
    if GOALS in extras.limits:
        tables["goals.csv"] = (
            ("case", "organ", "metric", "goal", "reference", "value", "outcome"),
            (
                (row.set, row.case, row.organ, row.goal.key, row.goal.text, row.reference, row.value, row.outcome)
                for row in findings.goals
            ),
        )
    if extras.doses:
        tables["dose_differences.csv"] = (
            ["case", "organ", *(DELTA + measure.key for measure in extras.columns)],
            ((name, *key, *row.values()) for name, rows in findings.differences.items() for key, row in rows.items()),
        )
    written = {name: _by_set(*table, several) for name, table in tables.items()}
    if extras.doses:
        written |= dose_tables(findings.doses, extras.columns, by_set=True)
    if several:
        written["comparisons.csv"] = _table(SetDifference, findings.tests)
    if findings.margins:
        written["margins.csv"] = _table(MarginTest, findings.margins)
    if findings.ratings:
        written["rated.csv"] = (
            ["set", "case", "organ", "rater", "rating", "blind", *HEADLINE],
            map(_rated, findings.ratings),
        )
    ranked = _worst_first(sets, findings.scores)
    colours = organ_colours(dict.fromkeys(row.organ for rows in findings.scores.values() for row in rows))
    examples = _examples(sets, findings.scores, ranked, colours)

    def view_of(case: str) -> View:
        view = view_of_pairs(case, {name: scored.pairs[case] for name, scored in sets.items()}, colours)
        return replace(view, dose=extras.doses.read(case)) if extras.doses and extras.doses.has(case) else view

    first = next(iter(sets.values()))
    private = {word for source in (*sets.values(), extras.doses) if source for word in source.private}
    drawn: dict[str, set[str]] = {}
    for scored in sets.values():
        for organ, names in scored.structures.get("reference", {}).items():
            drawn.setdefault(organ, set()).update(names)
    with new_results(out, written, {example.file: example.picture for example in examples}) as page:
        foremost = dict.fromkeys([*(example.case for example in reversed(examples)), *ranked])
        viewed = write_viewer(page.parent, foremost, view_of, title)
        write_score_page(
            page,
            findings,
            examples,
            about=describe({**inputs, **extras.inputs}, private),
            structures={"reference": drawn}
            | {name: scored.structures.get("prediction", {}) for name, scored in sets.items()},
            tolerance_mm=tolerance_mm,
            title=title,
            link=lambda case, organ, only="": link(case, organ, only=only) if case in viewed else "",
            regions=next((pair.organs.described.regions for pair in first.pairs.values()), None),
        )
    return findings


def warn(notes: Iterable[str], name: str = "") -> None:
    for note in notes:
        say(f"WARNING: {name}: {note}" if name else f"WARNING: {note}")


def dose_tables(rows: Sequence[OrganDose], measures: Sequence[DoseMeasure], by_set: bool) -> dict[str, Table]:
    columns = ["case", "organ", *(measure.key for measure in measures), "outside_percent", "reason"]
    doses = ((row.set, row.case, row.organ, *row.values.values(), row.outside_percent, row.reason) for row in rows)
    curves = ((row.set, row.case, row.organ, *point) for row in rows for point in row.curve.round(4).tolist())
    return {
        "dose.csv": _by_set(columns, doses, by_set),
        "dvh.csv": _by_set(["case", "organ", "dose_gy", "volume_percent"], curves, by_set),
    }


def _by_set(columns: Sequence[str], rows: Iterable[Iterable[object]], wanted: bool) -> Table:
    """A table whose rows start with their set, with or without that column."""
    return (["set", *columns], rows) if wanted else (columns, (list(row)[1:] for row in rows))


def _table(kind: type, rows: Iterable[Any]) -> Table:
    """Of dataclasses, with a blank for NaN."""
    cells = ([None if cell != cell else cell for cell in astuple(row)] for row in rows)
    return [column.name for column in fields(kind)], cells


def _row(check: Check) -> tuple[object, ...]:
    passed = {True: "yes", False: "no", None: None}[check.passed]
    return check.set, check.case, check.organ, check.level.key, check.value, check.level.limit, passed


def _rated(rating: Rating) -> tuple[object, ...]:
    measures = (rating.score and getattr(rating.score, measure) for measure in HEADLINE)
    blind = "yes" if rating.is_blind else "no"
    return rating.set, rating.case, rating.organ, rating.rater, rating.grade, blind, *measures


def _find(sets: Mapping[str, Scored], extras: Extras) -> Findings:
    cases = [dict.fromkeys(row.case for row in scored.scores) for scored in sets.values()]
    shared = dict.fromkeys(case for case in cases[0] if all(case in in_set for in_set in cases))
    if len(sets) > 1 and not shared:
        raise VoxmixError("no case is in every set, so nothing can be compared. Give the same cases, or --images.")
    notes = []
    if partial := sorted({case for in_set in cases for case in in_set} - shared.keys()):
        notes.append(f"{len(partial)} case(s) are not in every set, and are only in cases.csv: {some(partial)}.")
    if biased := _of_training_patients(sets, shared):
        which = f"{len(biased)} of {len(shared)} cases are of patients that a model was trained on"
        if len(biased) < len(shared):
            where = "are left out" if len(sets) > 1 else "are only in cases.csv"
            notes.append(f"{which}, and {where}: {some(biased)}.")
            shared = {case: None for case in shared if case not in biased}
        elif len(sets) > 1:
            raise VoxmixError(f"{which}, so the comparison would be biased. Compare on other patients.")
        else:
            notes.append(f"{which}. These scores show how well it fits them, and not how it does on others.")
    scores = {name: [row for row in scored.scores if row.case in shared] for name, scored in sets.items()}
    doses = extras.measure_doses(sets, list(shared))
    notes += extras.doses.notes(doses) if extras.doses else []
    differences, unknown = dose_differences(doses), {(row.set, row.case, row.organ) for row in doses if row.reason}
    measured: dict[str, dict[tuple[str, str], dict[str, float | None]]] = {name: {} for name in sets}
    for name, row in ((name, row) for name, rows in scores.items() for row in rows if row.scored):
        key = row.case, row.organ
        measured[name][key] = {measure: getattr(row, measure) for measure in METRICS}
        if unknown.isdisjoint({(name, *key), (REFERENCE, *key)}):
            measured[name][key] |= differences.get(name, {}).get(key, {})
    unjudged = {name: [key for key in sets[name].without_reference if key[0] in shared] for name in sets}
    organs, limits = dict.fromkeys(row.organ for rows in scores.values() for row in rows), {}
    for kind, file in extras.limits.items():
        limits[kind], said = file.for_organs(organs)
        notes += said
    checks = []
    for name, values in measured.items():
        checks += check_levels(name, values | {key: {} for key in unjudged[name]}, limits.get(PASS_LEVELS, {}))
    pairs = next(iter(sets.values())).pairs
    ratings, said = with_scores(extras.ratings, scores, {case: pairs[case].names for case in shared if case in pairs})
    notes += said
    warn(notes)
    patients = {case: patient for scored in sets.values() for case, patient in scored.patients.items()}
    tests = compare_sets(measured, patients) if len(sets) > 1 else []
    present = {organ for values in measured.values() for _, organ in values}
    margins = judge_margins(
        measured, patients, {key: row for key, row in limits.get(MARGINS, {}).items() if key in present}
    )
    goals = check_goals(doses, sets, limits.get(GOALS, {}))
    notes += _notes(sets)
    return Findings(scores, notes, tests, checks, doses, differences, extras.shown, unjudged, margins, goals, ratings)


def _of_training_patients(sets: Mapping[str, Scored], cases: Iterable[str]) -> dict[str, None]:
    patient = {case: name.casefold() for scored in sets.values() for case, name in scored.patients.items()}
    trained = {patient.get(case, case) for scored in sets.values() for case in scored.trained_on}
    return {case: None for case in cases if patient.get(case, case) in trained}


def _notes(sets: Mapping[str, Scored]) -> list[str]:
    """The sets' own warnings. One that they all have is given once."""
    notes = (
        note if all(note in other.notes for other in sets.values()) else f"{name}: {note}"
        for name, scored in sets.items()
        for note in scored.notes
    )
    return list(dict.fromkeys(notes))


def _worst_first(sets: Mapping[str, Scored], scores: Mapping[str, Sequence[OrganScore]]) -> list[str]:
    """The cases that can be drawn, by the mean Dice of all sets."""
    pooled = grouped((row for rows in scores.values() for row in rows), "case")
    dice = {
        case: mean_dice(rows) for case, rows in pooled.items() if all(case in scored.pairs for scored in sets.values())
    }
    return sorted((case for case in dice if not math.isnan(dice[case])), key=dice.__getitem__)


def _examples(
    sets: Mapping[str, Scored],
    scores: Mapping[str, Sequence[OrganScore]],
    ranked: Sequence[str],
    colours: Mapping[str, str],
) -> list[Example]:
    """The best, median and worst case, with each set drawn on the same slices."""
    if len(ranked) > 2:
        roles = {"Best": ranked[-1], "Median": ranked[len(ranked) // 2], "Worst": ranked[0]}
    elif len(ranked) == 2:
        roles = {"Best": ranked[1], "Worst": ranked[0]}
    else:
        roles = {"Case": ranked[0]} if ranked else {}
    examples = []
    for role, case in roles.items():
        rows = {name: [row for row in all_rows if row.case == case and row.scored] for name, all_rows in scores.items()}
        shown = [{row.label: colours[row.organ] for row in set_rows} for set_rows in rows.values()]
        pictures, fault = draw_case([scored.pairs[case] for scored in sets.values()], shown)
        for name, picture in zip(sets, pictures, strict=True):
            file = f"{role.lower()}_{plain(name)}.png" if len(sets) > 1 else f"{role.lower()}.png"
            examples.append(Example(role, case, name, rows[name], picture, file, fault))
    return examples
