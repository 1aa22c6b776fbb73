"""Doses that are linear in space have closed forms, whatever grid holds them."""

import csv

import numpy as np
import pytest

from exports import POSITIONS, write_dose, write_scan
from helpers import ORIENTATIONS
from voxmix.dicom.rtdose import read_rtdose
from voxmix.dicom.rtstruct import read_rtstruct
from voxmix.dicom.slabs import contour_shape
from voxmix.errors import VoxmixError
from voxmix.image.dose import Dose, voxel_shape
from voxmix.image.structures import Voxels
from voxmix.image.volume import Volume
from voxmix.metrics.dvh import Histogram, dose_measure

FLIP = np.array([-1, -1, 1])
UNIFORM = Dose(Volume(np.full((2, 2, 2), 20, np.float32), np.diag([900.0, 900, 900, 1])))


def measured(shape, dose, *names):
    found = Histogram(shape, dose)
    return [dose_measure(name).compute(found) for name in names]


def shapes(scan, structures, series=False):
    found = read_rtstruct(scan.draw(structures))
    return [contour_shape(one, scan.series().grid if series else None, found) for one in found]


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("offsets", [[0, 3, 6, 9], [0, -3, -6, -9], [0, 1, 5, 7.5], [0, -4, -5, -9]])
def test_any_grid_gives_the_dose_at_a_point(tmp_path, position, offsets):
    random = np.random.default_rng([len(position), int(abs(sum(offsets)))])
    slope, origin = random.uniform(-0.3, 0.3, 3), random.uniform(-200, 200, 3)

    def field(points):
        return 50 + (points - origin) @ slope

    dose = read_rtdose(write_dose(tmp_path / "RD", field, origin, (6, 5), offsets, position))
    axes = np.reshape(POSITIONS[position], (2, 3))
    axes = np.vstack([axes, np.cross(*axes)])
    points = origin + random.random((50, 3)) * [12.5, 12, offsets[-1]] @ axes
    assert dose.at(points * FLIP) == pytest.approx(field(points), abs=0.002)
    last = offsets[-1] - offsets[-2]
    edges = (
        origin + np.array([[-1.2, 0, 0], [-1.3, 0, 0], *([0, 0, offsets[-1] + last * k] for k in (0.45, 0.55))]) @ axes
    )
    assert np.isnan(dose.at(edges * FLIP)).tolist() == [False, True, False, True]


@pytest.mark.parametrize(("position", "offsets"), [("HFS", [-30, -27, -24]), ("FFS", [-30, -33, -36])])
def test_frame_offsets_may_be_z_coordinates(tmp_path, position, offsets):
    options = {"shape": (3, 3), "offsets": [0, 3, 6], "position": position}
    path = write_dose(tmp_path / "RD", lambda at: -at[..., 2], [0, 0, -30], **options, GridFrameOffsetVector=offsets)
    assert read_rtdose(path).at(np.array([[0, 0, offsets[1]]])) == pytest.approx(-offsets[1])
    for wrong, message in (([5, 8, 11], "neither at 0"), ([0, 3, 3], "damaged"), ([0, 3], "damaged")):
        write_dose(path, lambda at: -at[..., 2], [0, 0, -30], **options, GridFrameOffsetVector=wrong)
        with pytest.raises(VoxmixError, match=message):
            read_rtdose(path)


@pytest.mark.parametrize("position", ["HFS", "FFP", "sagittal", "oblique"])
@pytest.mark.parametrize("axis", [0, 2])
def test_a_box_smaller_than_a_dose_voxel_has_its_closed_form(tmp_path, position, axis):
    scan = write_scan(tmp_path / "scan", position=position, spacing=(1, 1, 2))
    centre, direction = scan.mm([3, 3, 1.5]), scan.matrix[:3, axis] / (1, 1, 2)[axis]
    path = write_dose(
        tmp_path / "RD", lambda at: 40 + (at - centre) @ direction, centre - 12, (6, 5), [0, 9, 25], step=5
    )
    ((shape, notes),) = shapes(scan, {"a": scan.box((1.5, 5.5), (2.2, 4.8), (1, 3))}, series=axis == 0)
    cc = 4 * 2.6 * 4 / 1000
    names = ("volume", "Dmin", "Dmax", "Dmean", "D95", f"D{cc / 4:.4f}cc", "V41Gy", "V39Gy_cc")
    assert measured(shape, read_rtdose(path), *names) == pytest.approx([cc, 38, 42, 40, 38.2, 41, 25, 0.75 * cc], 2e-3)
    assert not notes and measured(shape, UNIFORM, "D1cc", "V20Gy", "V20.01Gy") == [None, pytest.approx(100), 0]


def test_holes_overlaps_gaps_and_single_slices(tmp_path):
    scan = write_scan(tmp_path, np.arange(4 * 4 * 14).reshape(4, 4, 14), spacing=(1, 1, 3))
    square = [(0, 10), (0, 10)]
    structures = {
        "ring": scan.box(*square, (0, 6)) + scan.box((2, 7), (2, 6), (0, 6)),
        "crossing": scan.box(*square, (0, 2)) + scan.box((5, 15), (0, 5), (0, 2)),
        "gap": scan.box(*square, (0, 4)) + scan.box(*square, (7, 8)),
        "two seeds": scan.box(*square, (1, 2)) + scan.box(*square, (13, 14)),
        "disc": scan.box(*square, (2, 3)),
    }
    for series in (False, True):
        found = shapes(scan, structures, series)
        volumes = [measured(shape, UNIFORM, "volume")[0] for shape, _ in found]
        assert volumes == pytest.approx([80 * 0.018, 125 * 0.006, 1.5, 0.6, 0.3], 2e-3)
        assert "9 mm without contours" in found[2][1][0] and not found[0][1]
    ((shape, notes), point) = shapes(scan, {"disc": structures["disc"], "point": [[(1, 1, 1)]]})
    assert shape is None and "unknown thickness" in notes[0] and point == (None, [])


def test_slabs_follow_a_changing_slice_step(tmp_path):
    heights = [0, 2, 4, 6, 11, 16, 21]
    scan = write_scan(tmp_path, np.arange(4 * 4 * 7).reshape(4, 4, 7), spacing=(1, 1, 1), heights=heights)
    outlines = [scan.box((0, 10), (0, 10), (height, height + 1))[0] for height in heights]
    for series in (False, True):
        ((shape, _),) = shapes(scan, {"a": outlines}, series)
        assert measured(shape, UNIFORM, "volume") == pytest.approx([0.1 * (21 + 1 + 2.5)], 2e-3)


@pytest.mark.parametrize("seed", range(4))
def test_a_mask_takes_the_voxels_of_its_own_grid_and_is_supersampled_on_another(seed):
    random = np.random.default_rng(seed)
    grid = Volume(random.uniform(0, 70, (9, 8, 7)).astype(np.float32), np.diag([2.0, 3, 4, 1]))
    mask = Volume((random.random(grid.shape) < 0.3).astype(np.uint8), grid.affine)
    own = np.sort(grid.array[mask.array > 0])
    turned = mask.oriented(ORIENTATIONS[11 * seed])
    shape = voxel_shape(Voxels.of(turned.array), turned)
    expected = [0.024 * len(own), own.mean(), own[-1], own[-2], 100 * np.mean(own >= 20)]
    found = measured(shape, Dose(grid.oriented(ORIENTATIONS[7 * seed])), "volume", "Dmean", "Dmax", "D0.03cc", "V20Gy")
    assert found == pytest.approx(expected, abs=1e-3)
    ramp = Dose(Volume(np.indices((30, 30, 30), np.float32)[2], np.eye(4)))
    voxel = Volume(np.ones((1, 1, 1), bool), grid.window((3, 3, 3), (1, 1, 1)).affine)  # from z = 10 to 14
    assert measured(voxel_shape(Voxels.of(voxel.array), voxel), ramp, "D25", "Dmean") == pytest.approx([13, 12], 1e-3)


@pytest.mark.slow
def test_the_analytic_shapes_of_nelms_et_al(shared):
    folder, errors = shared / "data" / "dose" / "analytic", []
    names = ("volume_cc", "dmean_gy", "d95_gy", "d5_gy")
    for row in csv.DictReader((folder / "expected.csv").read_text().splitlines()):
        structures = read_rtstruct(folder / row["structure_file"])
        shape, _ = contour_shape(structures[-1], None, structures)
        found = measured(shape, read_rtdose(folder / row["dose_file"]), *names)
        errors.append([abs(value / float(row[name]) - 1) for name, value in zip(names, found, strict=True)])
    assert len(errors) == 60 and (np.mean(np.array(errors) <= 0.03, axis=0) >= 0.95).all()
