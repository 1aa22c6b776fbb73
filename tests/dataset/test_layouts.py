"""Layouts and formats: each gives the arrays that it was written from, and what does not fit is named."""

import gzip
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from helpers import blobs, save
from layouts import AFFINE, LAYOUTS, ORGANS, by_name, channels, save_itk, save_segments, write_layout
from voxmix.dataset.cases import Case
from voxmix.dataset.check import check_dataset, label_names
from voxmix.dataset.layouts import find_cases, find_scans, unsegmented
from voxmix.dataset.survey import Surveyor, read_case
from voxmix.errors import VoxmixError
from voxmix.image.io import read_image, read_mask, read_volume


def findings(root, *grades):
    found = check_dataset(find_cases(root), Surveyor())
    return [one.message for one in found if one.grade in (grades or ("error", "warning"))]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_voxels_places_and_names_of_the_clean_one(tmp_path, layout):
    dataset = find_cases(root := write_layout(tmp_path / "data", layout))
    assert [case.name for case in dataset.cases] == ["p0", "p1", "p2"]
    assert label_names(dataset, []) == ORGANS
    assert [text for text in findings(root) if "looks like CT" not in text] == []
    for index, case in enumerate(dataset.cases):
        image, label = blobs(index)
        scan, mask = read_case(Case.from_item(json.loads(json.dumps(case.to_item()))))
        assert np.array_equal(scan.array, list(channels(image).values()) if "brats" in layout else [image])
        assert np.array_equal(mask.array, label)
        assert np.allclose(scan.affine, AFFINE, atol=1e-4)
    names = list(channels(image)) if "brats" in layout else ["CT"]
    scans = find_scans(root, len(names), names=names)
    assert scans == {case.name: case.images for case in dataset.cases}
    assert unsegmented(root, [path for paths in scans.values() for path in paths]) == []


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_a_header_written_from_the_specification_gives_its_raw_bytes(tmp_path, suffix):
    array = np.random.default_rng(0).integers(-1000, 1000, (5, 4, 3)).astype(">i2")
    (tmp_path / "my voxels.raw").write_bytes(array.tobytes(order="F"))
    (path := tmp_path / f"a{suffix}").write_text(
        "ObjectType = Image\nNDims = 3\nBinaryData = True\nBinaryDataByteOrderMSB = True\nOffset = 1 2 3\n"
        "ElementSpacing = 0.5 2 3\nDimSize = 5 4 3\nElementType = MET_SHORT\nElementDataFile = my voxels.raw\n"
        if suffix == ".mhd"
        else "NRRD0004\ntype: short\ndimension: 3\nspace: left-posterior-superior\nsizes: 5 4 3\nendian: big\n"
        "space directions: (0.5,0,0) (0,2,0) (0,0,3)\nspace origin: (1,2,3)\nencoding: raw\ndata file: my voxels.raw\n"
    )
    volume = read_volume(path)
    assert np.array_equal(volume.array[0], array)
    assert np.allclose(volume.affine, nib.affines.from_matvec(np.diag([-0.5, -2, 3]), [-1, -2, 3]))


def test_a_plain_analyze_file_has_itk_s_voxels_and_spacing_and_a_warning(tmp_path):
    nib.save(nib.AnalyzeImage(blobs(0)[0], np.diag([-1.0, 2, 3, 1])), tmp_path / "a.hdr")
    ours, theirs = read_volume(tmp_path / "a.hdr"), sitk.ReadImage(tmp_path / "a.hdr")
    assert np.array_equal(ours.array[0].T, sitk.GetArrayFromImage(theirs)) and ours.spacing == theirs.GetSpacing()
    assert "left and right are a guess" in ours.notes[0]
    (tmp_path / "a.img.gz").write_bytes(gzip.compress((tmp_path / "a.img").read_bytes()))
    (tmp_path / "a.img").unlink()
    assert np.array_equal(read_volume(tmp_path / "a.hdr").array, ours.array)


@pytest.mark.parametrize(("suffix", "data"), [(".mhd", "p0.raw"), (".nhdr", "p0.raw"), (".hdr", "p0.img")])
def test_a_data_file_counts_in_the_cache_s_key_and_must_be_whole(tmp_path, suffix, data):
    case = find_cases(write_layout(tmp_path, suffix, 1)).cases[0]
    before, path = Surveyor()(case).files_hash, tmp_path / "images" / data
    path.write_bytes(bytes(4) + path.read_bytes()[4:])
    assert Surveyor()(case).files_hash != before
    path.write_bytes(path.read_bytes()[:-400])
    assert "truncated" in findings(tmp_path, "error")[0]
    path.unlink()
    assert f"its data file {data} is missing" in findings(tmp_path, "error")[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("20 22 18", "2000 2200 1800", "past the limit"),
        ("20 22 18", "1000 1000 1000", "more than the file can hold"),
        ("a.raw", "../a.raw", "lies outside its folder"),
        ("a.raw", "a%d.raw 1 99999999 1", "names over"),
    ],
)
def test_a_detached_header_is_held_to_the_limits(tmp_path, old, new, message):
    path = save_itk(tmp_path / "a.mhd", blobs(0)[1])
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(VoxmixError, match=message):
        read_volume(path)


def test_formats_may_be_mixed(tmp_path):
    for index, suffix in enumerate((".nii.gz", ".mhd", ".hdr", ".nhdr", ".mha")):
        for folder, array in zip(("images", "labels"), blobs(index), strict=True):
            save_itk(tmp_path / folder / f"c{index}{suffix}", array)
    assert len(find_cases(tmp_path).cases) == len(find_scans(tmp_path)) == 5 and findings(tmp_path) == []


@pytest.mark.parametrize("qform", [True, False])
def test_two_spacings_in_one_header_are_read_as_monai_reads_them_with_a_warning(tmp_path, qform):
    from monai.data import NibabelReader

    for folder, array in zip(("images", "labels"), blobs(0), strict=True):
        image = nib.Nifti1Image(array, None)
        image.set_qform(np.diag([1.5, 1.5, 10, 1]), int(qform))
        image.header.set_sform(np.eye(4), 2)
        (tmp_path / folder).mkdir()
        nib.save(nib.Nifti1Image(array, None, image.header), path := tmp_path / folder / "a.nii.gz")
    reader = NibabelReader()
    assert np.allclose(read_mask(path).affine, reader.get_data(reader.read(path))[1]["affine"])
    assert Surveyor()(find_cases(tmp_path).cases[0]).spacing == [10, 1.5, 1.5]
    assert not qform or sitk.ReadImage(path).GetSpacing() == (1.5, 1.5, 10)
    (warning,) = findings(tmp_path)
    assert "disagrees with itself" in warning and "1.5×1.5×10" in warning


@pytest.mark.parametrize(("stored", "top"), [(np.uint8, 7), (np.int16, 7), (np.int16, 117)])
def test_whole_numbers_stored_through_scaling_are_those_numbers(tmp_path, stored, top):
    label = np.random.default_rng(0).integers(0, top + 1, (9, 8, 7))
    nib.save(nib.Nifti1Image(label.astype(float), np.eye(4), dtype=stored), path := tmp_path / "a.nii")
    assert nib.load(path).dataobj.slope != 1
    assert np.array_equal(read_mask(path).array, label)
    blurred = label + 0.3 * (label == 3)
    nib.save(nib.Nifti1Image(blurred, np.eye(4), dtype=stored), path)
    with pytest.raises(VoxmixError, match="not whole"):
        read_mask(path)


def test_segments_that_change_values_between_cases_are_an_error_until_the_organs_are_declared(tmp_path):
    (write_layout(tmp_path, "clean") / "dataset.json").unlink()
    shutil.rmtree(tmp_path / "labels")
    liver = np.zeros_like(blobs(0)[1], bool)
    liver[1:3] = True
    for index in range(3):
        others = by_name(blobs(index)[1], backwards=index == 2) if index else {}
        save_segments(tmp_path / "labels" / f"p{index}.seg.nrrd", {"liver": liver} | others)
    (error,) = findings(tmp_path, "error")
    assert "p1.seg.nrrd" in error and "p2.seg.nrrd" in error
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"Ball": 1, "Cube": 2, "Liver": 9}}))
    assert findings(tmp_path, "error") == []
    assert np.array_equal(find_cases(tmp_path).cases[2].read_label().array, blobs(2)[1] + 9 * liver)


def test_one_value_for_two_organs_is_an_error(tmp_path):
    write_layout(tmp_path, "slicer_cropped")
    save_segments(tmp_path / "labels" / "p1.seg.nrrd", {"spleen": blobs(1)[1] == 1})
    assert "1 is 'spleen' here, but 'ball' in" in findings(tmp_path, "error")[0]


def test_where_layers_overlap_the_smaller_organ_stays_and_the_loss_is_given_in_ml(tmp_path):
    liver, tumour = np.zeros((2, 12, 12, 12), bool)
    liver[1:11, 1:11, 1:11], tumour[4:8, 4:8, 4:8] = True, True
    path = save_segments(
        tmp_path / "a.seg.nrrd", {"tumour": tumour, "liver": liver, "x": liver}, np.eye(4), layered=True
    )
    mask = read_mask(path, {1: "Tumour", 2: "Liver"})
    assert np.array_equal(mask.array, 2 * liver - tumour)
    assert "'x' (1 ml)" in mask.notes[0] and "Liver loses 0.064 ml to Tumour" in mask.notes[1]


def test_a_label_that_reaches_past_its_scan_is_refused_with_the_volume_that_would_be_lost(tmp_path):
    image, label = blobs(0)
    save(tmp_path / "images" / "a.nii", image[:, :17], np.eye(4))
    save(tmp_path / "labels" / "a.nii", label, np.eye(4))
    assert f"{np.count_nonzero(label[:, 17:]) / 1000:.3g} ml of its organs lie outside" in findings(tmp_path)[0]


def test_a_label_whose_array_was_transposed_is_not_taken_for_a_crop(tmp_path):
    image, label = blobs(0)
    save(tmp_path / "images" / "a.nii", image)
    save(tmp_path / "labels" / "a.nii", label.T)
    assert "not on the grid" in findings(tmp_path, "error")[0]


def test_255_and_1_for_one_organ_are_an_error_that_names_both(tmp_path):
    for index, value in enumerate((255, 1, 1)):
        image, label = blobs(index)
        save(tmp_path / "images" / f"c{index}.nii", image)
        save(tmp_path / "labels" / f"c{index}.nii", np.uint8(value) * (label == 1))
    (error,) = findings(tmp_path, "error")
    assert f"255 in {tmp_path / 'labels' / 'c0.nii'}" in error and f"1 in {tmp_path / 'labels' / 'c1.nii'}" in error


def test_dataset_json_chooses_among_the_masks_and_the_rest_are_named(tmp_path):
    write_layout(tmp_path, "totalsegmentator")
    (tmp_path / "dataset.json").write_text('{"labels": {"5": "Cube"}}')
    assert np.array_equal(find_cases(tmp_path).cases[0].read_label().array, 5 * (blobs(0)[1] == 2))
    assert findings(tmp_path) == ["dataset.json does not name ball, so those masks are not read."]


def test_swapping_two_masks_names_changes_the_cache_s_key(tmp_path):
    before = Surveyor()(find_cases(write_layout(tmp_path, "totalsegmentator")).cases[0]).files_hash
    folder = tmp_path / "p0" / "segmentations"
    for old, new in (("ball", "x"), ("cube", "ball"), ("x", "cube")):
        (folder / f"{old}.nii.gz").rename(folder / f"{new}.nii.gz")
    assert Surveyor()(find_cases(tmp_path).cases[0]).files_hash != before


def test_named_masks_beside_plain_label_maps_need_declared_organs(tmp_path):
    shutil.rmtree(write_layout(tmp_path, "mask_folders") / "labels" / "p0")
    save(tmp_path / "labels" / "p0.nii", blobs(0)[1], AFFINE)
    with pytest.raises(VoxmixError, match="has values without names"):
        find_cases(tmp_path)


def test_a_case_folder_that_lacks_a_channel_a_mask_or_its_label_is_named(tmp_path):
    brats, total = write_layout(tmp_path / "a", "brats", 4), write_layout(tmp_path / "b", "totalsegmentator")
    for path in (brats / "p1/p1_t2.nii.gz", brats / "p2/p2_seg.nii.gz", total / "p1/segmentations/cube.nii.gz"):
        path.unlink()
    assert "p1: has p1_flair.nii.gz, p1_t1.nii.gz, p1_t1ce.nii.gz, but the channels are" in findings(brats, "error")[0]
    assert "1 case(s) have no label and are left out: p2." in findings(brats, "warning")
    assert "has no cube" in findings(total)[0]


def test_channels_are_found_by_the_model_s_names_with_or_without_labels(tmp_path):
    for path in write_layout(tmp_path, "brats_2023").glob("*/*seg*"):
        path.unlink()
    names = ["T2w", "FLAIR", "t1gd", "T1w"]
    for source in (tmp_path, tmp_path / "p1"):
        own = channels(blobs(1)[0])
        scan = read_image(find_scans(source, 4, names=names)["p1"])
        assert np.array_equal(scan.array, [own["t2"], own["flair"], own["t1ce"], own["t1"]])


def test_one_sequence_does_not_stand_in_for_another(tmp_path):
    for name in ("p0/p0_t2", "p0/p0_t1", "p1/p1_t1", "p0/p0_seg", "p1/p1_seg"):
        save(tmp_path / f"{name}.nii.gz", blobs(0)["seg" in name])
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T2w"}, "labels": ORGANS}))
    assert "p1: has p1_t1.nii.gz, but the channels are T2w" in findings(tmp_path, "error")[0]
    with pytest.raises(VoxmixError, match="but the channels are T2w"):
        find_scans(tmp_path, names=["T2w"])
    (tmp_path / "p1/p1_t1.nii.gz").rename(tmp_path / "p1/mri.nii.gz")
    assert [paths[0].name for paths in find_scans(tmp_path, names=["T2w"]).values()] == ["p0_t2.nii.gz", "mri.nii.gz"]


def test_loose_scans_beside_case_folders_are_found_too(tmp_path):
    write_layout(tmp_path, "totalsegmentator", 2)
    for name in ("loose.nii", "more/a.nii", "more/b.nii"):
        save(tmp_path / name, blobs(0)[0])
    assert list(find_scans(tmp_path)) == ["a", "b", "loose", "p0", "p1"]
    assert "loose.nii" in findings(tmp_path)[0]


def test_the_lists_of_dataset_json_pair_files_of_different_names(tmp_path):
    pairs = [{"image": f"imagesTr/img{index:04}.nii", "label": f"labelsTr/label{index:04}.nii"} for index in range(3)]
    for index, pair in enumerate(pairs):
        for path, array in zip(pair.values(), blobs(index), strict=True):
            save(tmp_path / path, array)
    (tmp_path / "dataset.json").write_text(json.dumps({"training": pairs[:2], "validation": pairs[2:]}))
    assert [(case.images[0].name, case.label.name) for case in find_cases(tmp_path).cases] == [
        (f"img{index:04}.nii", f"label{index:04}.nii") for index in range(3)
    ]
    assert findings(tmp_path) == []


def test_a_time_series_among_3d_scans_gets_the_advice_to_split_it(tmp_path):
    save(write_layout(tmp_path, "clean") / "images" / "p0.nii.gz", np.stack([blobs(0)[0]] * 5, axis=-1), AFFINE)
    assert "split it into one 3D file for each time point" in findings(tmp_path, "error")[0]
