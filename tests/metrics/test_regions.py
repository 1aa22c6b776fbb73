import numpy as np
import pytest

from voxmix.dataset.description import Description, default_names
from voxmix.image.structures import ContourSet
from voxmix.image.volume import Volume
from voxmix.scoring.contours import Contours
from voxmix.scoring.organs import Organs
from voxmix.scoring.scored import CasePair

REGIONS = {"whole": [1, 2, 3], "core": [2, 3], "enhancing": [2]}


def score_regions(case, prediction, reference, regions, not_contoured=(), **options):
    organs = Organs(Description(default_names([1, 2, 3]), regions=regions))
    sides = (Contours.in_memory(ContourSet.of_label_map(side, "a mask")) for side in (prediction, reference))
    return CasePair(*sides, organs).read().scores(case, organs.rows_with(not_contoured), **options)


def bar(*values):
    """Slabs of 4×4 voxels and 2 mm thickness, which hold 0.032 ml each."""
    array = np.zeros((len(values) + 2, 6, 6), np.uint8)
    array[1:-1, 1:5, 1:5] = np.reshape(values, (-1, 1, 1))
    return Volume(array, np.diag([2.0, 1, 1, 1]))


def test_a_region_is_the_union_of_its_labels():
    rows = score_regions("a", bar(3, 1, 2, 2, 3, 0), bar(1, 1, 3, 2, 2, 1), REGIONS)
    assert [(row.organ, row.label) for row in rows] == [("whole", 1), ("core", 3), ("enhancing", 2)]
    assert [row.dice for row in rows] == pytest.approx([10 / 11, 6 / 7, 1 / 2])
    assert [row.reference_ml for row in rows] == pytest.approx([6 * 0.032, 3 * 0.032, 2 * 0.032])
    assert [row.centroid_shift_mm for row in rows] == pytest.approx([1, 1.5, 2])


def test_a_region_is_there_without_its_own_value():
    assert [row.status for row in score_regions("a", bar(3, 3), bar(2, 2), REGIONS)] == ["ok", "ok", "missed"]
    assert [row.status for row in score_regions("a", bar(3, 3), bar(1, 1), REGIONS)] == ["ok", "invented", "absent"]


@pytest.mark.parametrize(("value", "lost"), [(1, 1), (3, 2), (2, 3)])
def test_one_label_that_nobody_drew_spoils_every_region_that_holds_it(value, lost):
    rows = score_regions("a", bar(1, 2, 3), bar(1, 2, 3), REGIONS, not_contoured=[value])
    assert [row.status for row in rows] == ["not_contoured"] * lost + ["ok"] * (3 - lost)


def test_tolerances_go_by_the_regions_own_values():
    rows = score_regions("a", bar(2, 2, 0), bar(0, 2, 2), REGIONS, tolerance_mm=0.5, organ_tolerances={3: 2.5})
    assert [(row.tolerance_mm, row.surface_dice == 1) for row in rows] == [(0.5, False), (2.5, True), (0.5, False)]
