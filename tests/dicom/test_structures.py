import highdicom as hd
import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon

from exports import POSITIONS, dciodvfy_errors, decimals, enhance, itk_series, plastimatch_mask, write_scan
from voxmix.dataset.matching import match_organs, place_organs
from voxmix.dataset.organs import Organ
from voxmix.dicom.export import read_export
from voxmix.dicom.output import is_current_dicom, write_dicom
from voxmix.errors import VoxmixError
from voxmix.image.structures import label_map
from voxmix.image.volume import Volume

TILTED = {"position": (1, 0, 0, 0, np.cos(0.3), -np.sin(0.3)), "travel": [0, 0, 1]}
GEOMETRIES = [*({"position": position} for position in POSITIONS), TILTED, {"heights": [0, 3, 6.1, 9.1, 12.1]}]


def read(scan, labels=None):
    """The label map and the notes of the one label file beside a scan."""
    export = read_export(scan.folder)
    if export.faults:
        raise VoxmixError(*export.faults.values())
    (file,) = export.labels
    series = export.series_of(file)
    organs = [Organ(value, name) for value, name in (labels or {1: "a"}).items()]
    placed = place_organs(match_organs(file.structures(), organs), series.grid, series.slices[0].frame)
    return label_map(placed.voxels, series.grid).array, placed.notes


def write(scan, mask, kind="rtstruct", labels=None, **options):
    series, path = scan.series(), scan.folder / "out.dcm"
    write_dicom(path, kind, series, Volume(mask.astype(np.uint8), series.grid.affine), labels or {1: "a"}, **options)
    return pydicom.dcmread(path)


def contours(dataset):
    return [np.reshape(one.ContourData, (-1, 3)).astype(float) for one in dataset.ROIContourSequence[0].ContourSequence]


def area(points):
    return np.linalg.norm(np.cross(points, np.roll(points, -1, axis=0)).sum(axis=0)) / 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
@pytest.mark.parametrize("seed", range(len(GEOMETRIES)))
def test_any_mask_comes_back_exactly(tmp_path, seed, kind):
    random = np.random.default_rng(seed)
    shape, labels = (*random.choice(np.arange(9, 20), 2, replace=False), 5), {1: "a", 7: "Bläschen 膀胱", 9: "none"}
    scan = write_scan(
        tmp_path, random.integers(0, 9, shape), spacing=(*random.uniform(0.4, 2, 2), 3), **GEOMETRIES[seed]
    )
    # Sparse slices give islands and single voxels, and dense ones holes.
    mask = (random.random(shape) < [0.05, 0.3, 0.5, 0.8, 0.97]) * np.where(random.random(shape) < 0.9, 1, 7)
    write(scan, mask, kind, labels)
    np.testing.assert_array_equal(read(scan, labels)[0], mask)


@pytest.mark.parametrize("seed", range(6))
def test_any_polygon_is_filled_as_matplotlib_fills_it(tmp_path, seed):
    random, scan = np.random.default_rng(seed), write_scan(tmp_path, **GEOMETRIES[seed])
    polygons = random.uniform(-4, 18, (5, 7, 2))  # they cross themselves and leave the image
    scan.draw({"a": [[(*point, plane) for point in points] for plane, points in enumerate(polygons)]})
    centres = np.indices((16, 12)).reshape(2, -1).T
    expected = np.stack([Polygon(points).contains_points(centres).reshape(16, 12) for points in polygons], axis=-1)
    np.testing.assert_array_equal(read(scan)[0], expected)


def test_a_wall_a_hole_and_an_island(tmp_path):
    scan = write_scan(tmp_path)
    wall, hole, island = (scan.box((low, 11 - low), (low, 11 - low), (2, 3)) for low in (1, 3, 5))
    scan.draw({"a": wall + hole + island + wall})  # a repeated contour does not cancel
    expected = np.zeros(scan.array.shape)
    expected[1:10, 1:10, 2], expected[3:8, 3:8, 2], expected[5, 5, 2] = 1, 0, 1
    np.testing.assert_array_equal(read(scan)[0], expected)


@pytest.mark.parametrize(("side", "pixels"), [(10, 99.5), (1, 0.5)])
def test_outlines_run_between_voxels(tmp_path, side, pixels):
    scan = write_scan(tmp_path)
    mask = np.zeros(scan.array.shape)
    mask[:side, :side, 1] = 1
    (points,) = contours(write(scan, mask))
    assert area(points) / (0.9765625 * 1.25) == pytest.approx(pixels, abs=1e-3)


def test_the_file_is_fit_for_a_planning_system(tmp_path):
    scan = write_scan(tmp_path, position="oblique")
    labels = {1: "seminal_vesicles", 2: "femoral head lt", 3: "CTV high"}
    dataset, source = write(scan, scan.array > 0, labels=labels, warnings=["Rectum is odd."]), scan.slices[0]
    assert [roi.ROIName for roi in dataset.StructureSetROISequence] == ["SeminalVes", "Femur_Head_L", "CTV high"]
    assert [one.RTROIInterpretedType for one in dataset.RTROIObservationsSequence] == ["ORGAN", "ORGAN", "CTV"]
    assert len({tuple(one.ROIDisplayColor) for one in dataset.ROIContourSequence}) == 3
    assert {roi.ROIGenerationAlgorithm for roi in dataset.StructureSetROISequence} == {"AUTOMATIC"}
    assert dataset.ApprovalStatus == "UNAPPROVED" and "Rectum is odd." in dataset.StructureSetDescription
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert dataset[keyword].value == source[keyword].value
    (frame,) = dataset.ReferencedFrameOfReferenceSequence
    (series,) = frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence
    assert (frame.FrameOfReferenceUID, series.SeriesInstanceUID) == (
        source.FrameOfReferenceUID,
        source.SeriesInstanceUID,
    )
    slices = [one.SOPInstanceUID for one in scan.slices]
    assert [one.ReferencedSOPInstanceUID for one in series.ContourImageSequence] == slices
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        assert max(len(number.original_string) for number in contour.ContourData) <= 16
        plane = np.linalg.solve(scan.matrix, [*contour.ContourData[:3], 1])[2]
        assert plane == pytest.approx(slices.index(contour.ContourImageSequence[0].ReferencedSOPInstanceUID), abs=1e-4)


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
@pytest.mark.parametrize("filled", [True, False])
def test_dciodvfy_finds_no_error(tmp_path, kind, filled):
    scan = write_scan(tmp_path, position="oblique")
    write(scan, (scan.array > 0) * filled, kind, {1: "prostate", 2: "Größe"}, warnings=["2×2×3 mm is odd."])
    assert dciodvfy_errors(tmp_path / "out.dcm", kind) == []


@pytest.mark.parametrize("position", POSITIONS)
def test_contours_are_where_the_voxels_are(tmp_path, position):
    scan = write_scan(tmp_path, position=position)
    mask = np.zeros(scan.array.shape)
    mask[11:14, 1:4, 0:3] = 1
    centre = np.concatenate(contours(write(scan, mask))).mean(axis=0)
    np.testing.assert_allclose(centre, scan.mm([12, 2, 1]), atol=1e-4)


def test_a_wide_image_and_a_contour_that_leaves_it(tmp_path):
    scan = write_scan(tmp_path, np.indices((64, 48, 2))[0])
    scan.draw({"a": scan.box((50, 60), (5, 15), (0, 1)), "b": scan.box((60, 70), (20, 30), (1, 2))})
    mask, notes = read(scan, {1: "a", 2: "b"})
    expected = np.zeros(scan.array.shape)
    expected[50:60, 5:15, 0], expected[60:, 20:30, 1] = 1, 2
    np.testing.assert_array_equal(mask, expected)
    assert notes == ["'b' leaves the image: 60 voxels (60.0%) are cut off."]


def test_a_cylinder_on_an_oblique_series_has_no_empty_slice(tmp_path):
    scan = write_scan(tmp_path, position="oblique", spacing=(2, 2, 1))
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    scan.draw({"a": [[(8 + 4.6 * np.cos(a), 6 + 4.6 * np.sin(a), plane) for a in angles] for plane in range(5)]})
    columns, rows, _ = np.indices(scan.array.shape)
    np.testing.assert_array_equal(read(scan)[0], np.hypot(columns - 8, rows - 6) < 4.6)


def test_points_lines_and_empty_structures_are_skipped_with_a_note(tmp_path):
    scan = write_scan(tmp_path)
    scan.draw({"iso": [[(3, 3, 1)]], "empty": [], "a": [*scan.box((4, 5), (4, 5), (1, 2)), [(1, 1, 2), (2, 1, 2)]]})
    mask, notes = read(scan, {1: "iso", 2: "empty", 3: "a"})
    assert np.argwhere(mask).tolist() == [[4, 4, 1]]
    assert [note.split("'")[1] for note in notes] == ["iso", "iso", "empty", "a"]


@pytest.mark.parametrize(
    ("polygon", "changes", "message"),
    [
        ([(1, 1, 1), (5, 1, 1), (5, 5, 1)], {"series": "1.2.3"}, "series that it was drawn on is missing"),
        ([(1, 1, 1), (5, 1, 1), (5, 5, 1)], {"frame": "1.2.3"}, "another frame of reference"),
        ([(1, 1, 5), (5, 1, 5), (5, 5, 5)], {}, "beyond the ends"),
        ([(1, 1, 1.5), (5, 1, 1.5), (5, 5, 1.5)], {}, "1.50 mm off the slices"),
        ([(1, 1, 1), (5, 1, 2), (5, 5, 3)], {}, "off the slices"),
        ([(41, 1, 1), (45, 1, 1), (45, 5, 1)], {}, "wholly outside"),
        ([(1, 1, 1), (5, 1e8, 1), (5, -1e8, 1)], {}, "far larger than any scan"),
    ],
)
def test_contours_that_do_not_fit_the_series_name_their_file(tmp_path, polygon, changes, message):
    scan = write_scan(tmp_path)
    scan.draw({"a": [polygon]}, **changes)
    with pytest.raises(VoxmixError, match=rf"\(RS.dcm\).*{message}"):
        read(scan)


def test_a_structure_set_that_is_cut_anywhere_never_gives_fewer_contours(tmp_path):
    scan = write_scan(tmp_path, np.indices((8, 8, 2))[0])
    path = scan.draw({"a": scan.box((1, 5), (1, 5), (0, 2))})
    whole = path.read_bytes()
    for length in np.random.default_rng(0).integers(0, len(whole), 30):
        path.write_bytes(whole[:length])
        with pytest.raises(VoxmixError, match=r"\(RS.dcm\)"):
            read(scan)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_highdicom_s_segmentations_are_read(tmp_path, kind):
    blanks = dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyTime"), "")
    scan = write_scan(tmp_path, position="FFS", SliceThickness=3, **blanks)
    mask = np.digitize(scan.array, [0, 500]).astype(np.uint8)
    code = hd.sr.CodedConcept("91723000", "SCT", "Anatomical Structure")
    segments = [hd.seg.SegmentDescription(number, name, code, code, "MANUAL") for number, name in ((1, "a"), (2, "b"))]
    made = hd.seg.Segmentation(scan.slices, mask.T, kind, segments, hd.UID(), 1, hd.UID(), 1, "x", "x", "1", "1")
    made.save_as(tmp_path / "SEG.dcm")
    np.testing.assert_array_equal(read(scan, {1: "a", 2: "b"})[0], mask)

    made.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing = [2, 2]
    made.save_as(tmp_path / "SEG.dcm")
    with pytest.raises(VoxmixError, match="not on the grid"):
        read(scan)
    made.Rows = made.Columns = 60000
    made.save_as(tmp_path / "SEG.dcm")
    with pytest.raises(VoxmixError, match="past the limit"):
        read(scan)


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_a_scan_s_sloppy_attributes_do_not_stop_the_output(tmp_path, kind):
    with pytest.warns(UserWarning, match="Invalid value"):
        scan = write_scan(tmp_path, modality="MR", PatientSex="male", StudyDate="1999.12.31", PatientName="")
    assert write(scan, scan.array > 0, kind).PatientID == "MRN4711"
    np.testing.assert_array_equal(read(scan)[0], scan.array > 0)


def test_highdicom_reads_our_segmentation(tmp_path):
    scan = write_scan(tmp_path, position="HFP")
    mask = np.digitize(scan.array, [0, 500])
    write(scan, mask * 3, "seg", {3: "prostate", 6: "rectum"})
    theirs = hd.seg.segread(tmp_path / "out.dcm")
    found = theirs.get_pixels_by_source_instance([one.SOPInstanceUID for one in scan.slices], combine_segments=True)
    np.testing.assert_array_equal(found.T, mask)
    assert theirs.get_segment_description(1).segmented_property_type == pydicom.sr.codes.SCT.Prostate


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_an_edited_or_foreign_file_is_never_taken_for_stale(tmp_path, kind):
    scan, path = write_scan(tmp_path), tmp_path / "out.dcm"
    dataset = write(scan, scan.array > 0, kind, origin="one")
    assert is_current_dicom(path, "one") and not is_current_dicom(path, "one.of_another_scan")
    dataset.SeriesDescription = "checked"
    dataset.save_as(path)
    with pytest.raises(VoxmixError, match="has been edited"):
        is_current_dicom(path, "two")
    with pytest.raises(VoxmixError, match="not a mask from voxmix"):
        is_current_dicom(scan.path(0), "one")


def retype(path, kind):
    dataset = pydicom.dcmread(path)
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        contour.add_new("ContourGeometricType", "LO", kind)
    dataset.save_as(path)


@pytest.mark.parametrize(
    ("kind", "voxels"), [("CLOSED_PLANAR", 16), ("INTERPOLATED_PLANAR", 16), ("CLOSEDPLANAR_XOR", 0)]
)
def test_a_repeated_contour_cancels_only_under_xor(tmp_path, kind, voxels):
    scan = write_scan(tmp_path)
    first, second, third = scan.box((1, 5), (1, 5), (0, 3))
    turned = [*second[2:], *second[:3]][::-1]  # from another corner, the other way round, and closed
    retype(scan.draw({"a": [first, first, second, turned, third]}), kind)
    assert read(scan)[0].sum(axis=(0, 1)).tolist() == [voxels, voxels, 16, 0, 0]


def test_crossing_contours_give_their_union(tmp_path):
    scan = write_scan(tmp_path, np.indices((20, 20, 2))[0])
    path = scan.draw({"a": scan.box((1, 11), (1, 11), (0, 1)) + scan.box((6, 16), (6, 16), (0, 1))})
    mask, notes = read(scan)
    assert mask.sum() == 175 and notes == ["'a' has contours that overlap on 1 slice(s). Their union is taken."]
    retype(path, "CLOSEDPLANAR_XOR")
    assert read(scan)[0].sum() == 150


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_only_a_contour_wholly_inside_another_is_a_hole(tmp_path, seed):
    """Discs, of which geometry tells whether one is inside another."""
    random, scan = np.random.default_rng(seed), write_scan(tmp_path, np.indices((40, 40, 6))[0], **GEOMETRIES[seed % 6])
    circle = np.exp(2j * np.pi * np.arange(90) / 90)
    centres, expected, polygons = np.indices((40, 40)).reshape(2, -1).T, np.zeros((40, 40, 6), bool), []
    for plane in range(6):
        while True:
            places, radii = random.uniform(14, 26, (3, 2)) @ [1, 1j], np.sort(random.uniform(1.5, 13, 3))
            margins = radii[:, None] - radii - np.abs(places[:, None] - places)
            if (np.abs(margins[np.tril_indices(3, -1)]) > 0.3).all():
                break
        rings = [np.column_stack([ring.real, ring.imag]) for ring in places[:, None] + radii[:, None] * circle]
        small, middle, large = (Polygon(ring).contains_points(centres).reshape(40, 40) for ring in rings)
        inner = middle & ~small if margins[1, 0] > 0 else middle
        holes, others = np.zeros((2, 40, 40), bool)
        for index, filled in ((1, inner), *([] if margins[1, 0] > 0 else [(0, small)])):
            (holes if margins[2, index] > 0 else others)[filled] = True
        own = large & ~holes & ~(small & (margins[2, 0] > 0) & (margins[2, 1] < 0))
        expected[:, :, plane] = own | others
        polygons += [[(*point, plane) for point in rings[index]] for index in random.permutation(3)]
    scan.draw({"a": polygons})
    np.testing.assert_array_equal(read(scan)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_holes_are_keyholes_which_plastimatch_and_a_union_fill_alike(tmp_path, seed):
    scan = write_scan(tmp_path, np.indices((24, 20, 4))[0], spacing=(1, 1, 3))
    mask = np.random.default_rng(seed).random(scan.array.shape) < [0.5, 0.7, 0.9, 0]
    mask[2:18, 2:18, 3], mask[5:15, 5:15, 3], mask[7:13, 7:13, 3], mask[9, 9, 3] = 1, 0, 1, 0
    united = np.zeros(mask.shape, bool)
    for points in contours(write(scan, mask)):
        indices = np.linalg.solve(scan.matrix[:3, :3], (points - scan.matrix[:3, 3]).T).T
        inside = Polygon(indices[:, :2]).contains_points(np.indices((24, 20)).reshape(2, -1).T)
        united[:, :, round(indices[0, 2])] |= inside.reshape(24, 20)
    np.testing.assert_array_equal(united, mask)
    np.testing.assert_array_equal(plastimatch_mask(tmp_path / "out.dcm", itk_series(tmp_path)), mask)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_output_on_a_multi_frame_scan_refers_to_its_frames(tmp_path, kind):
    scan, order = write_scan(tmp_path), [3, 0, 4, 1, 2]
    fixed, source, mask = itk_series(tmp_path), enhance(scan, order), np.digitize(scan.array, [0, 500])
    dataset = write(scan, mask, kind, {1: "a", 2: "b"})
    np.testing.assert_array_equal(read(scan, {1: "a", 2: "b"})[0], mask)
    if kind == "seg":
        theirs = hd.seg.segread(tmp_path / "out.dcm")
        frames = theirs.get_pixels_by_source_frame(source.SOPInstanceUID, [1, 2, 3, 4, 5], combine_segments=True)
        np.testing.assert_array_equal(frames.T, mask[:, :, order])
    else:
        for contour in dataset.ROIContourSequence[0].ContourSequence:
            (image,), plane = (
                contour.ContourImageSequence,
                np.linalg.solve(scan.matrix, [*contour.ContourData[:3], 1])[2],
            )
            assert (image.ReferencedSOPClassUID, image.ReferencedSOPInstanceUID) == (
                source.SOPClassUID,
                source.SOPInstanceUID,
            )
            assert order[image.ReferencedFrameNumber - 1] == round(plane)
        np.testing.assert_array_equal(plastimatch_mask(tmp_path / "out.dcm", fixed), mask == 1)
    assert dciodvfy_errors(tmp_path / "out.dcm", kind) == []


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_contours_on_a_changing_step_keep_their_volume_and_go_out_on_the_real_slices(tmp_path, kind):
    heights = [0, 2, 4, 6, 8, 14, 20, 26, 32]
    scan = write_scan(tmp_path, np.indices((16, 12, 9))[2], spacing=(1, 1, 2), heights=heights)
    path = scan.draw({"a": [scan.box((2, 7), (3, 7), (height // 2, height // 2 + 1))[0] for height in heights[2:7]]})
    mask, notes = read(scan)
    assert mask.sum() * 2 == 5 * 4 * (23 - 3) and not notes  # from halfway before 4 mm to halfway after 20 mm
    path.unlink()
    dataset = write(scan, mask, kind)
    np.testing.assert_array_equal(read(scan)[0], mask)
    if kind == "seg":
        frames = dataset.PerFrameFunctionalGroupsSequence
        places = [frame.PlanePositionSequence[0].ImagePositionPatient[2] for frame in frames]
    else:
        places = [points[0, 2] for points in contours(dataset)]
    assert sorted(np.add(places, 31.1)) == pytest.approx(heights[2:7])
    assert dciodvfy_errors(tmp_path / "out.dcm", kind) == []


def test_a_keyhole_contour_leaves_no_slit(tmp_path):
    scan = write_scan(tmp_path, position="oblique")
    (wall,), (hole,) = (scan.box((low, 11 - low), (low, 11 - low), (2, 3)) for low in (1, 4))
    scan.draw({"a": [[*wall, wall[0], hole[0], *hole[::-1]]]})  # the channel runs through voxel centres
    assert read(scan)[0].sum() == 9**2 - 3**2


@pytest.mark.parametrize(
    ("heights", "spacing", "planes"),
    [([2, 3, 4], 1, None), ([0, 6, 12], 6, None), ([0, 6, 12], 3, [0, 2, 4]), ([3, 6, 9], 6, [1, 2, 3])],
)
def test_a_segmentation_may_skip_slices_but_not_have_another_step(tmp_path, heights, spacing, planes):
    scan = write_scan(tmp_path)
    mask = np.zeros(scan.array.shape)
    mask[2:5, 2:5, :3] = 1
    dataset = write(scan, mask, "seg")
    dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = spacing
    for frame, height in zip(dataset.PerFrameFunctionalGroupsSequence, heights, strict=True):
        frame.PlanePositionSequence[0].ImagePositionPatient = decimals(scan.mm([0, 0, height / 3]))
    dataset.save_as(tmp_path / "out.dcm")
    if planes:
        assert np.flatnonzero(read(scan)[0].any(axis=(0, 1))).tolist() == planes
    else:
        with pytest.raises(VoxmixError, match="not on the grid"):
            read(scan)


@pytest.mark.parametrize(("own", "name"), [("ISO_IR 101", "Wałęsa^Jan"), ("ISO_IR 144", "Иванов^Иван")])
def test_a_name_beyond_latin_1_keeps_the_scan_s_character_set(tmp_path, own, name):
    scan = write_scan(tmp_path, SpecificCharacterSet=own, PatientName=name)
    dataset = write(scan, scan.array > 0, warnings=["2×2×3 mm is odd."])
    assert (dataset.SpecificCharacterSet, dataset.PatientName) == (own, name)
    assert dataset.StructureSetDescription.replace("×", "x").endswith("2x2x3 mm is odd.")
    dataset = write(scan, scan.array > 0, labels={1: "膀胱"})
    assert (dataset.SpecificCharacterSet, dataset.PatientName) == ("ISO_IR 192", name)
