"""Test sets, folds and scales, on cases that exist only as names and hashes."""

import itertools
import random
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from voxmix.dataset.cases import Case
from voxmix.dataset.split import assign_folds
from voxmix.errors import VoxmixError
from voxmix.study.entries import Entry
from voxmix.study.patients import Patients


def cohort(counts, extra=(), copies=None, **entries):
    rows = [(f"{site}{n}", {"site": site}) for site, count in counts.items() for n in range(count)]
    cases = [Case(name, (Path(name),), Path(name), columns) for name, columns in [*rows, *extra]]
    return Patients(
        cases,
        lambda case: SimpleNamespace(scan_hash=(copies or {}).get(case.name, case.name)),
        {name: Entry.given(value, name) for name, value in entries.items()},
    )


def scale(patients, text, split=0):
    return patients.training(Entry.given(text, "scale"), patients.splits[split], "it")


@pytest.mark.parametrize("seed", range(25))
def test_scales_are_nested_in_proportion_and_clear_of_the_test(seed):
    draw = random.Random(seed)
    counts = {site: draw.randint(6, 30) for site in "ABC"[: draw.randint(1, 3)]}
    repeats = [(f"again{n}", {"site": "A", "patient": f"a{draw.randrange(6)}"}) for n in range(4)]
    share, folds = draw.uniform(0.1, 0.4), draw.choice([{}, {"folds": 2}])
    patients = cohort(counts, [*repeats, ("copy", {"site": "A"})], {"copy": "A5"}, test=share, **folds)
    for index, split in enumerate(patients.splits):
        assert abs(patients.count(split.test) - share * sum(counts.values())) <= 1
        everyone = scale(patients, "all", index)
        assert everyone | split.withheld == patients.everyone
        assert not {patients.patient[one] for one in everyone} & {patients.patient[one] for one in split.withheld}
        nested = [scale(patients, n, index) for n in range(1, patients.count(everyone) + 1)]
        assert [patients.count(one) for one in nested] == list(range(1, len(nested) + 1))
        assert all(small < large for small, large in itertools.pairwise(nested))
        for site, one in itertools.product(counts, nested):
            own, every = (patients.count(cases & patients.groups[site]) for cases in (one, everyone))
            assert abs(own - every * patients.count(one) / len(nested)) <= 1.5


def test_a_fifth_is_the_fold_that_training_holds_out():
    patients = cohort({"A": 23, "B": 9}, test="20%")
    cases = list(patients.cases.values())
    folds = assign_folds(cases, [case.name for case in cases])
    assert patients.splits[0].test == {name for name, fold in folds.items() if fold == 0}


def test_the_thesis_sizes_and_its_two_folds():
    counts, parts = {"A": 179, "B": 475, "C": 56}, {"A": {"A1": 94, "A2": 85}}
    patients = cohort(counts, test="c", parts=parts)
    sizes = [len(scale(patients, text)) for text in ("A2", "a1", "A", "A2 + B", "A1+B", "A+B", "all", "7 of A1+A2")]
    assert sizes == [85, 94, 179, 560, 569, 654, 654, 7]
    assert patients.phrase == "the 56 patients of the unseen site C"
    crossed = cohort(counts, folds=["A1", "A2"], parts=parts)
    assert [split.test for split in crossed.splits] == [scale(patients, "A1"), scale(patients, "A2")]
    assert scale(crossed, "A+B", 0) == scale(patients, "A2+B")


def test_cross_validation_tests_each_patient_once():
    patients = cohort({"A": 13}, folds=5)
    assert Counter(name for split in patients.splits for name in split.test) == dict.fromkeys(patients.everyone, 1)


def test_a_column_can_say_who_is_in_a_part():
    listed = [(f"x{n}", {"site": "A", "Part": "A1" if n < 3 else "A2"}) for n in range(4)]
    assert scale(cohort({"C": 2}, listed, test="C", parts={"A": ["A1", "A2"]}), "A2") == {"x3"}


@pytest.mark.parametrize(
    ("text", "extra", "copies", "message"),
    [
        (9, [], {}, "asks for 9 patients, but 8 are left to train on. Choose from 1 to 8, or all, A, B, C"),
        ("A+D", [], {}, "unknown site or part 'D'. Choose from: A, B, C"),
        ("A+C", [], {}, "has test cases: C0, C1"),
        ("A", [], {"A1": "C0"}, "A1 is a copy of the test case C0"),
        (1, [("later", {"site": "B", "patient": "C1"})], {}, "later is of the same patient as the test case C1"),
        ("A", [("lost", {"site": ""})], {}, "gives no site for lost"),
    ],
)
def test_refusals(text, extra, copies, message):
    with pytest.raises(VoxmixError, match=message):
        scale(cohort({"A": 5, "B": 3, "C": 2}, extra, copies, test="C"), text)
