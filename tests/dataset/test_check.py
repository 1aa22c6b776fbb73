import io
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from helpers import blobs, load, make_dataset, save, turned
from voxmix.cli import main
from voxmix.dataset.check import check_dataset
from voxmix.dataset.layouts import find_cases
from voxmix.dataset.survey import Surveyor, read_case
from voxmix.errors import VoxmixError


@pytest.fixture
def root(tmp_path):
    return make_dataset(tmp_path / "data", 2)


def check(root, repair=None):
    return [(one.case, one.grade, one.message) for one in check_dataset(find_cases(root), Surveyor(repair))]


def only(root, grade="error"):
    ((case, found, message),) = check(root)
    assert (case, found) == ("smith0", grade)
    return message


def put(root, image=None, label=None, affine=None):
    for folder, array in (("imagesTr", image), ("labelsTr", label)):
        if array is not None:
            save(root / folder / "smith0.nii.gz", array, affine)


def test_another_place_is_refused_with_the_offset_and_two_repairs(root):
    image, label = (array[2:18, :16, 1:17] for array in blobs(0))
    rotated = np.eye(4)
    rotated[:3, :3] = Rotation.from_euler("z", 10, degrees=True).as_matrix()
    put(root, image=image, affine=rotated)
    put(root, label=label, affine=np.eye(4))
    message = only(root)
    assert f"{2 * np.hypot(15, 15) * np.sin(np.radians(5)):.2f} mm" in message
    assert "--repair copy_header" in message and "--repair resample" in message
    np.testing.assert_array_equal(read_case(find_cases(root).cases[0], "copy_header")[1].array, label)


def test_resampling_pairs_voxels_by_position(root):
    label, shifted = blobs(0)[1], np.diag([1.5, 1.5, 2, 1])
    shifted[0, 3] = 3 * 1.5
    put(root, label=label[3:], affine=shifted)
    assert check(root, "resample") == []
    np.testing.assert_array_equal(read_case(find_cases(root).cases[0], "resample")[1].array, label)


def test_rounding_noise_and_another_axis_order_pass_without_a_word(root):
    noisy = np.diag([1.5, 1.5, 2, 1])
    noisy[:3, :3] += 2e-8
    nib.save(turned(nib.Nifti1Image(blobs(0)[1], noisy), "SLP"), root / "labelsTr" / "smith0.nii.gz")
    assert check(root) == []
    np.testing.assert_array_equal(read_case(find_cases(root).cases[0])[1].array, blobs(0)[1])


def test_slight_shear_is_accepted_and_real_shear_is_named(root):
    sheared = np.diag([1.5, 1.5, 2, 1])
    sheared[1, 2] = 1e-3
    put(root, *blobs(0), sheared)
    assert check(root) == []
    sheared[1, 2] = 2 * np.tan(np.radians(12))
    put(root, *blobs(0), sheared)
    assert "sheared by 12.0°" in only(root, "warning")


def test_only_the_offending_values_are_named(root):
    image, label = blobs(0)
    floats = label.astype(np.float32)
    put(root, label=floats)
    assert check(root) == []
    floats[1, 1, :3] = 4
    put(root, label=floats)
    assert "undeclared values: 4 (3 voxels)." in only(root)
    floats[1, 1, :3] = [0.5, 0, 0]
    put(root, label=floats)
    assert "not whole: 0.5 (1 voxels)." in only(root)
    put(root, label=image)
    assert "looks like a scan" in only(root)


def test_hidden_files_are_skipped(root):
    for folder in ("imagesTr", "labelsTr"):
        (root / folder / "._smith0.nii.gz").write_bytes(b"junk")
    assert check(root) == []


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["nnunet", "nnunet_listed", "suffix_repeated", "plain", "capitals", "renamed"])
def test_every_layout_gives_the_same_cases(root, tmp_path, layout):
    other = tmp_path / "other"
    images, labels = {"plain": ("images", "labels"), "capitals": ("Images", "LABELS")}.get(
        layout, ("imagesTr", "labelsTr")
    )
    name = "ct{}" if layout == "renamed" else "smith{}" if images != "imagesTr" else "smith{}_0000"
    shutil.copytree(root / "labelsTr", other / labels)
    for i in range(2):
        save(other / images / f"{name.format(i)}.nii", load(root / "imagesTr" / f"smith{i}.nii.gz"))
    description = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "ball": 1, "cube": 2}}
    if listed := {"nnunet_listed": "smith{}", "suffix_repeated": name, "renamed": name}.get(layout):
        pairs = [
            {"image": f"./imagesTr/{listed.format(i)}.nii", "label": f"./labelsTr/smith{i}.nii.gz"} for i in range(2)
        ]
        description["training"] = pairs
    (other / "dataset.json").write_text(json.dumps(description))

    def summary(folder):
        found, survey = find_cases(folder), Surveyor()
        return found.description.labels, [(c.name, survey(c).scan_hash, survey(c).label_hash) for c in found.cases]

    assert check(other) == []
    assert summary(other) == summary(root)


def test_no_cases_is_an_error_that_lists_what_was_found(tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    assert main(["check", str(tmp_path)]) == 1
    assert "no cases found. It holds notes.txt" in capsys.readouterr().err


def test_nan_and_blank_scans_are_errors(root):
    image = blobs(0)[0]
    image[3, 3, 3] = np.nan
    put(root, image=image)
    assert "1 voxel(s) are NaN" in only(root)
    put(root, image=np.full_like(image, 7))
    assert "same value (7)" in only(root)


def test_two_scans_with_one_base_name_are_refused(root):
    save(root / "imagesTr" / "smith0.nii", blobs(5)[0])
    with pytest.raises(VoxmixError, match="would both be the case 'smith0'"):
        find_cases(root)


def test_a_label_without_its_scan_is_an_error(root):
    (root / "imagesTr" / "smith0.nii.gz").unlink()
    assert "has no scan" in only(root)


def test_a_scan_without_its_label_is_an_error_that_names_the_flag(root):
    (root / "labelsTr" / "smith0.nii.gz").unlink()
    ((_, grade, message),) = check(root)
    assert grade == "error" and all(words in message for words in ("no label", "smith0", "--unlabelled"))


def test_another_number_of_channels_is_an_error(root):
    put(root, image=np.stack([blobs(0)[0]] * 2, axis=-1))
    assert "has 2 channel(s), but dataset.json names 1" in only(root)


def test_a_missing_organ_is_a_warning_until_it_is_declared(root):
    put(root, label=blobs(0)[1] % 2)
    assert "has no cube" in only(root, "warning")
    (root / "cases.csv").write_text("case,not_contoured\nsmith0,Cube\nsmith1,\n")
    assert check(root) == []
    (root / "cases.csv").write_text("case,not_contoured\nsmith0,cube;1\nsmith1,\n")
    assert "ball is declared not contoured" in only(root)


def test_a_case_missing_from_the_patient_table_is_an_error(root):
    (root / "cases.csv").write_text("case,patient\nsmith1,p\n")
    assert "has no row" in only(root)


def test_the_exit_status_tells_errors_from_warnings(root, capsys):
    put(root, label=blobs(0)[1] % 2)
    assert main(["check", str(root)]) == 0
    put(root, label=blobs(0)[1] * 5)
    assert main(["check", str(root)]) == 1
    assert "error   smith0: " in capsys.readouterr().out


@pytest.mark.parametrize("column", ["Patient No", "pateint", "not_contured"])
def test_a_mistyped_column_is_a_warning(root, column):
    (root / "cases.csv").write_text(f"case,{column},age\nsmith0,a,1\nsmith1,a,2\n")
    ((_, grade, message),) = check(root)
    assert grade == "warning" and f"'{column}' has no effect" in message


def test_a_list_numbered_from_zero_is_not_taken_for_channels(tmp_path):
    pairs = [{"image": f"imagesTr/img_000{i}.nii", "label": f"labelsTr/seg_000{i}.nii"} for i in range(2)]
    for index, pair in enumerate(pairs):
        for name, array in zip(pair.values(), blobs(index), strict=True):
            save(tmp_path / name, array)
    (tmp_path / "dataset.json").write_text(json.dumps({"training": pairs}))
    assert [case.images for case in find_cases(tmp_path).cases] == [(tmp_path / pair["image"],) for pair in pairs]


def test_a_ct_under_another_name_is_a_warning(root):
    (root / "dataset.json").write_text((root / "dataset.json").read_text().replace("CT", "planning scan"))
    ((_, grade, message),) = check(root)
    assert grade == "warning" and "'planning scan' looks like CT" in message


@pytest.mark.parametrize(
    ("patients", "said"),
    [
        (("17", "17.0"), "17, 17.0 count as different"),
        (("017", "17"), "017, 17 count as different"),
        (("#N/A", "#N/A"), "'#n/a' count as one patient"),
        (("1.23E+11", "1.23E+11"), "count as one patient"),
    ],
)
def test_patients_that_a_spreadsheet_spoilt_are_a_warning(root, patients, said):
    (root / "cases.csv").write_text("case,patient\nsmith0,{}\nsmith1,{}\n".format(*patients))
    ((_, grade, message),) = check(root)
    assert grade == "warning" and said in message


def test_a_nan_in_dataset_json_is_not_taken_for_a_repeated_key(root):
    (root / "dataset.json").write_text('{"numTest": NaN, "labels": {"1": "ball", "2": "cube"}}')
    assert check(root) == []


def test_findings_are_printed_on_a_terminal_that_knows_only_ascii(root, monkeypatch):
    (root / "imagesTr" / "Köln.mgz").touch()
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["check", str(root)]) == 0 and rb"K\xf6ln.mgz" in terminal.buffer.getvalue()
