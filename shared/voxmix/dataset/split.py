"""Folds by patient: voxmix's own, nnU-Net's ``splits_final.json``, or a table with a ``fold`` column."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from ..errors import VoxmixError, some
from ..util.files import child, read_json, write_json
from ..util.names import plain
from .case_folders import case_of
from .cases import Case, Finding, file_key
from .description import read_case_table

FOLDS = 5
SPLITS = "splits_final.json"
_FORM = 'Write a list with one {"train": [names], "val": [names]} for each fold, as nnU-Net does.'


class Fold(NamedTuple):
    """The names of the cases that are trained on and held out, under nnU-Net's words for the two."""

    train: frozenset[str]
    val: frozenset[str]


def rotated(parts: Sequence[Collection[str]]) -> list[Fold]:
    """Each part held out in turn."""
    everyone = frozenset(name for part in parts for name in part)
    return [Fold(everyone - frozenset(part), frozenset(part)) for part in parts]


def patient_groups(cases: Sequence[Case], scan_hashes: Sequence[str]) -> list[list[Case]]:
    """Cases that belong together: those of one patient, and copies of one scan."""
    linked = DisjointSet(range(len(cases)))
    first: dict[tuple[str, str], int] = {}
    for index, (case, scan_hash) in enumerate(zip(cases, scan_hashes, strict=True)):
        for key in (("patient", case.patient), ("scan", scan_hash)):
            linked.merge(index, first.setdefault(key, index))
    return [[cases[index] for index in sorted(group)] for group in linked.subsets()]


def assign_folds(cases: Sequence[Case], scan_hashes: Sequence[str], folds: int = FOLDS) -> dict[str, int]:
    """Each case's fold. Patients are dealt out site by site, in an order that depends on their names alone."""

    def order(group: list[Case]) -> tuple[str, str]:
        site = min(case.columns.get("site", "").casefold() for case in group)
        return site, min(hashlib.sha256(case.patient.encode()).hexdigest() for case in group)

    groups = sorted(patient_groups(cases, scan_hashes), key=order)
    return {case.name: index % folds for index, group in enumerate(groups) for case in group}


def write_splits(path: Path, folds: Iterable[Fold]) -> None:
    write_json(path, [{"train": sorted(fold.train), "val": sorted(fold.val)} for fold in folds])


def split_files(folder: Path, cases: Iterable[Case]) -> list[Path]:
    """The files in which a data set brings folds of its own."""
    in_table = any(case.columns[name] for case in cases for name in _fold_columns(case.columns))
    return [path for path in (child(folder, SPLITS), child(folder, "cases.csv") if in_table else None) if path]


def describe_file(path: Path) -> str:
    return str(path) if _is_json(path) else f"the fold column of {path}"


def check_splits(folder: Path, cases: Sequence[Case], scan_hashes: Sequence[str]) -> Iterator[Finding]:
    """A fault in a data set's own folds is a warning, since training goes by them only when it is asked to."""
    for path in split_files(folder, cases):
        try:
            count = len(read_splits(path, cases, scan_hashes))
            yield Finding("", "note", f"{describe_file(path)} has {count} fold(s). To train by them, pass --splits.")
        except VoxmixError as error:
            yield Finding("", "warning", f"--splits would refuse {error}")


def read_splits(path: Path, cases: Sequence[Case], scan_hashes: Sequence[str], used: int | str = "each") -> list[Fold]:
    """The folds of ``path``, with each name as the data set spells it. Only the ``used`` fold needs cases.

    Empty folds at the end are dropped: people pad their one split to the five that nnU-Net expects.

    Raises:
        VoxmixError: if it names an unknown case, or has a patient or a scan on both sides of a fold.
    """
    written = _from_json(path) if _is_json(path) else _from_table(path)
    while len(written) > 1 and not any(written[-1]):
        written.pop()
    known = {file_key(case_of(case.images[0]) or case.images[0].name): case.name for case in cases}
    known |= {case.name.casefold(): case.name for case in cases}
    spelt = {
        name: known.get(name.strip().casefold()) or known.get(file_key(name.strip()), "")
        for fold in written
        for name in fold.train | fold.val
    }
    if unknown := sorted(name for name, case in spelt.items() if not case):
        raise VoxmixError(
            f"{path}: names {len(unknown)} case(s) that the data set lacks: {some(unknown)}. "
            f"Remove them, or name them as the labels are named, such as {cases[0].name}."
        )
    folds = [Fold(*(frozenset(spelt[name] for name in side) for side in fold)) for fold in written]
    groups, hashes = patient_groups(cases, scan_hashes), dict(zip((c.name for c in cases), scan_hashes, strict=True))
    for number, fold in enumerate(folds):
        if not fold.train and used in (number, "each"):
            raise VoxmixError(f"{path}: fold {number} has no case to train on. Give it some.")
        if leaks := [leak for group in groups if (leak := _leak(group, fold, hashes))]:
            raise VoxmixError(
                f"{path}: fold {number} trains on {len(leaks)} patient(s) that it also holds out, which would flatter "
                f"its scores: {some(leaks, 3)}. Keep a patient's cases, and copies of a scan, on one side."
            )
    return folds


def _leak(group: Sequence[Case], fold: Fold, hashes: Mapping[str, str]) -> str:
    """The reason why a patient counts as both trained on and held out; empty if that is not so."""
    names = [case.name for case in group]
    pairs = [
        (trained, held_out) for trained in names for held_out in names if trained in fold.train and held_out in fold.val
    ]
    for trained, held_out in pairs:
        if trained == held_out:
            return f"{trained} is on both sides"
    for trained, held_out in pairs:
        if hashes[trained] == hashes[held_out]:
            return f"{trained} and {held_out} are the same scan"
    return f"{pairs[0][0]} and {pairs[0][1]} are of one patient" if pairs else ""


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _from_json(path: Path) -> list[Fold]:
    if not (isinstance(content := read_json(path), list) and content):
        raise VoxmixError(f"{path}: holds no list of folds. {_FORM}")
    for number, fold in enumerate(content):
        for side in Fold._fields:
            names = fold.get(side) if isinstance(fold, dict) else None
            if not (isinstance(names, list) and all(type(name) in (str, int) for name in names)):
                raise VoxmixError(f"{path}: fold {number} has no list of names under '{side}'. {_FORM}")
    return [Fold(*(frozenset(map(str, fold[side])) for side in Fold._fields)) for fold in content]


def _fold_columns(columns: Iterable[str]) -> list[str]:
    return [name for name in columns if re.fullmatch(r"(cv|k|val|test)?folds?(id|index|no|number)?", plain(name))]


def _from_table(path: Path) -> list[Fold]:
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise VoxmixError(f"{path}: is no split that voxmix reads. Give a {SPLITS}, or a .csv with a fold column.")
    table = read_case_table(path)
    if len(columns := _fold_columns(next(iter(table.values())))) != 1:
        raise VoxmixError(f"{path}: has {len(columns)} columns of folds. Give it one, called 'fold'.")
    parts = defaultdict(set)
    for case, row in table.items():
        cell = row[columns[0]]
        if number := re.fullmatch(r"(?:fold[ _]?)?(\d{1,6})(?:[.,]0{1,2})?", cell, re.IGNORECASE):
            parts[int(number[1])].add(case)
        elif cell:
            raise VoxmixError(
                f"{path}: the fold of {case} is '{cell}'. Give a number from 0 up, or a blank to leave the case out."
            )
    if len(parts) < 2 or max(parts) >= len(parts):
        raise VoxmixError(
            f"{path}: its folds are {some(sorted(parts), 10) or 'blank'}. Number two or more, from 0 and without a gap."
        )
    return rotated([parts[number] for number in sorted(parts)])
