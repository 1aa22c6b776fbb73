import json
import math
from dataclasses import asdict

import numpy as np
import pytest
import torch
from monai import metrics
from scipy import ndimage
from scipy.spatial.distance import cdist

from voxmix.errors import VoxmixError
from voxmix.image.volume import Volume
from voxmix.metrics.case import score_case
from voxmix.metrics.table import METRICS, mean_dice, summarise, summary_table


def volume(array, spacing=(1, 1, 1)):
    return Volume(array.astype(np.uint8), np.diag([*spacing, 1.0]))


def score(prediction, reference, spacing=(1, 1, 1), **options):
    return score_case("case", volume(prediction, spacing), volume(reference, spacing), {1: "organ"}, **options)[0]


def cube(start, stop):
    array = np.zeros((32, 32, 32), bool)
    array[start:stop, start:stop, start:stop] = True
    return array


def blobs(seed):
    """Two overlapping ragged masks with holes and islands, which reach the array's edges, and a spacing."""
    random = np.random.default_rng(seed)
    shape = random.integers(1 if seed % 4 == 0 else 8, 16, 3) + np.array([0, 3, 3])
    common, one, other = ndimage.gaussian_filter(random.normal(size=(3, *shape)), (0, 1.5, 1.5, 1.5))
    masks = [field > np.quantile(field, random.uniform(0.4, 0.95)) for field in (common + one, common + other)]
    return *masks, tuple(random.uniform(0.5, 3, 3).tolist())


@pytest.mark.parametrize("seed", range(12))
def test_distances_equal_brute_force(seed):
    first, second, spacing = blobs(seed)
    table = cdist(*(np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (first, second)))
    there, back = table.min(axis=1), table.min(axis=0)
    found = score(first, second, spacing)
    assert found.hd95_mm == pytest.approx(max(np.percentile(there, 95), np.percentile(back, 95)))
    assert found.hd95_pooled_mm == pytest.approx(np.percentile([*there, *back], 95))
    assert found.mean_distance_mm == pytest.approx(np.mean([*there, *back]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(12))
def test_equal_to_stock_monai(seed):
    first, second, spacing = blobs(seed)
    tolerance = seed % 3 * 1.0
    pair = [torch.from_numpy(mask)[None, None] for mask in (first, second)]
    options = {"include_background": True, "spacing": spacing}
    expected = (
        metrics.compute_dice(*pair),
        metrics.compute_hausdorff_distance(*pair, percentile=95, **options),
        metrics.compute_surface_dice(*pair, [tolerance], use_subvoxels=True, **options),
        metrics.compute_average_surface_distance(*pair, symmetric=True, **options),
    )
    found = score(first, second, spacing, tolerance_mm=tolerance)
    ours = found.dice, found.hd95_mm, found.surface_dice, found.mean_distance_mm
    assert ours == pytest.approx([float(value) for value in expected], rel=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_axis_order_and_flips_change_no_score(seed):
    first, second, spacing = blobs(seed)
    random = np.random.default_rng(seed)
    axes = "".join(random.permutation([random.choice(list(pair)) for pair in ("LR", "AP", "SI")]))
    turned = score_case("case", *(volume(mask, spacing).oriented(axes) for mask in (first, second)), {1: "organ"})[0]
    assert asdict(turned) == pytest.approx(asdict(score(first, second, spacing)))


def test_closed_forms_for_slabs_that_touch_five_faces():
    thick, thin = np.zeros((2, 10, 10, 10), bool)
    thick[:, :, :6], thin[:, :, :4] = True, True
    found = score(thick, thin, (1, 2, 3))
    assert (found.dice, found.hd95_mm) == pytest.approx((0.8, 6))
    assert (found.prediction_ml, found.reference_ml) == pytest.approx((3.6, 2.4))
    assert (found.volume_error_ml, found.volume_error_percent) == pytest.approx((1.2, 50))
    assert score(thick, thin, (1, 2, 3), tolerance_mm=6).surface_dice == 1
    assert score(thick, thin, (1, 2, 3), tolerance_mm=5.9).surface_dice < 0.95


def test_a_mask_that_fills_the_scan_matches_itself():
    found = score(cube(0, 32), cube(0, 32))
    assert (found.dice, found.hd95_mm, found.surface_dice) == (1, 0, 1)


def test_header_rounding_does_not_move_a_surface_out_of_tolerance():
    assert score(cube(8, 16), np.roll(cube(8, 16), 2, axis=0), (1.0000001, 1, 1)).surface_dice == 1


def test_a_missed_or_invented_organ_worsens_the_means():
    organ, empty = cube(8, 16), cube(0, 0)
    rows = [score(*pair, (1, 2, 2)) for pair in ((organ, organ), (empty, organ), (organ, empty), (empty, empty))]
    assert [row.status for row in rows] == ["ok", "missed", "invented", "absent"]
    for row in rows[1:3]:
        assert (row.dice, row.surface_dice) == (0, 0)
        assert row.hd95_mm == row.hd95_pooled_mm == row.mean_distance_mm == 96
    assert [row.volume_error_percent for row in rows] == [0, -100, None, None]
    entry = summarise(rows)["organ"]
    assert [entry[key] for key in ("n", "missed", "invented", "absent", "hd95_mm")] == [3, 1, 1, 1, 64]


def test_both_forms_of_hd95_are_given():
    found = score(cube(8, 16) | cube(26, 29), cube(8, 16))
    assert (found.hd95_pooled_mm, found.hd95_mm) == pytest.approx((0, 20.27), abs=0.005)


def test_an_organ_nobody_drew_is_not_scored():
    found = score(cube(8, 16), cube(0, 0), not_contoured=[1])
    assert found.status == "not_contoured"
    assert {getattr(found, measure) for measure in METRICS} == {None}
    assert summarise([found])["organ"]["dice"] is None
    assert math.isnan(mean_dice([found]))


def test_organs_weigh_equally_and_the_summary_names_no_case():
    both = Volume((cube(2, 6) + cube(10, 14) * 300).astype(np.uint16), np.eye(4))
    one, labels = volume(cube(2, 6)), {1: "common", 300: "rare"}
    rows = score_case("smith", one, both, labels) + score_case("jones", one, one, labels)
    assert mean_dice(rows) == 0.5
    assert "smith" not in json.dumps(summarise(rows), allow_nan=False)
    assert {type(value) for row in rows for value in asdict(row).values()} == {str, int, float, type(None)}
    lines = summary_table(rows).splitlines()
    assert len(set(map(len, lines))) == 1
    assert lines[-1].split()[:2] == ["mean", "0.500"]


@pytest.mark.parametrize("tolerance", [-1, math.nan, math.inf])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises(VoxmixError, match="tolerance_mm"):
        score(cube(1, 3), cube(1, 3), tolerance_mm=tolerance)


@pytest.mark.parametrize("axes", ["RAS", "SPL"])
def test_distances_on_a_sheared_grid_are_those_in_the_patient(axes):
    predicted, drawn = np.zeros((2, 3, 9, 9), np.uint8)
    predicted[1, 1, 1], drawn[1, 5, 4], affine = 1, 1, np.eye(4)
    affine[1, 2] = 0.5  # so the two are 4 + 1.5 mm and 3 mm apart
    (row,) = score_case("case", *(Volume(mask, affine).oriented(axes) for mask in (predicted, drawn)), {1: "organ"})
    assert (row.hd95_mm, row.hd_mm, row.centroid_shift_mm) == pytest.approx([np.hypot(5.5, 3)] * 3)
