"""Folds by patient."""

import hashlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from .cases import Case

FOLDS = 5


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
