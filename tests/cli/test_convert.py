import json

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest

from exports import POSITIONS, SECRETS, write_scan
from helpers import ORIENTATIONS, load, save, turned
from voxmix.cli import main


@pytest.fixture
def convert(tmp_path, capsys):
    """Runs the command on folders in ``tmp_path``, and gives its exit status and what it said."""

    def run(masks, out, kind, *words, scans="ct"):
        code = main(
            ["convert", *(str(tmp_path / one) for one in (masks, scans, out)), "--format", kind, *map(str, words)]
        )
        return code, "".join(capsys.readouterr())

    return run


def affine_of(scan):
    return np.diag([-1, -1, 1, 1]) @ scan.matrix


def box(value=1, start=2, stop=9):
    mask = np.zeros((16, 12, 5), np.uint8)
    mask[start:stop, 3:8, 1:4] = value
    return mask


def names_in(folder):
    (path,) = folder.glob("*.rtstruct.dcm")
    return [roi.ROIName for roi in pydicom.dcmread(path).StructureSetROISequence]


@pytest.mark.parametrize(("seed", "position"), list(enumerate(POSITIONS)))
def test_a_label_map_in_any_axis_order_comes_back_voxel_for_voxel(tmp_path, convert, seed, position):
    random, scan = np.random.default_rng(seed), write_scan(tmp_path / "ct", position=position)
    mask = random.choice(np.uint8([0, 2, 7]), scan.array.shape)
    nib.save(turned(nib.Nifti1Image(mask, affine_of(scan)), random.choice(ORIENTATIONS)), tmp_path / "any.nii.gz")
    code, said = convert("any.nii.gz", "dicom", ("seg", "rtstruct")[seed % 2])
    assert code == 0 and "--labels" in said and not any(secret in said for secret in SECRETS)
    assert convert("dicom", "back", "nifti")[0] == 0
    (path,) = (tmp_path / "back").glob("*.nii.gz")
    np.testing.assert_array_equal(load(path), mask)
    np.testing.assert_allclose(nib.load(path).affine, affine_of(scan), atol=1e-4)


def test_masks_find_their_series_by_name_and_never_by_grid(tmp_path, convert):
    scans = [write_scan(tmp_path / "ct" / name, PatientID=f"id_{name}") for name in "ab"]
    scans.append(write_scan(tmp_path / "ct" / "c", position="FFS", PatientID="id_c"))
    for stop, name, scan in zip((5, 7, 9), ("A", "id_b", scans[2].series().case), scans, strict=True):
        save(tmp_path / "masks" / f"{name}.nii.gz", box(1, 2, stop), affine_of(scan))
    save(tmp_path / "masks" / "either.nii.gz", box(), affine_of(scans[2]))
    (tmp_path / "masks" / "dataset.json").write_text('{"labels": {"background": 0, "prostate": 1, "absent": 2}}')
    code, said = convert("masks", "out", "seg")
    assert code == 1 and "either.nii.gz: nothing tells which series" in said and "3 are written" in said
    for stop, scan in zip((5, 7, 9), scans, strict=True):
        seg = hd.seg.segread(tmp_path / "out" / f"{scan.series().case}.seg.dcm")
        assert [one.SegmentLabel for one in seg.SegmentSequence] == ["Prostate"]
        assert seg.pixel_array.sum() == box(1, 2, stop).sum() and seg.PatientID == scan.slices[0].PatientID


def test_organs_that_overlap_stay_whole_except_in_a_label_map(tmp_path, convert):
    scan, organs = write_scan(tmp_path / "ct"), {"body": box(1, 1, 14), "tumour": box(255, 4, 6)}
    for name, mask in (organs | {"empty": box(0)}).items():
        save(tmp_path / "masks" / f"{name}.nii.gz", mask, affine_of(scan))
    assert convert("masks", "rt", "rtstruct")[0] == 0 and names_in(tmp_path / "rt") == ["body", "tumour"]
    assert convert("rt", "seg", "seg")[0] == 0 and convert("seg", "apart", "nifti", "--separate")[0] == 0
    case = scan.series().case
    for name, mask in organs.items():
        np.testing.assert_array_equal(load(tmp_path / "apart" / case / f"{name}.nii.gz"), mask > 0)

    assert "body loses 0.11 ml to tumour" in convert("seg", "map", "nifti")[1]
    np.testing.assert_array_equal(load(tmp_path / "map" / f"{case}.nii.gz"), organs["body"] + (organs["tumour"] > 0))
    assert json.loads((tmp_path / "map/dataset.json").read_text())["labels"] == {
        "background": 0,
        "body": 1,
        "tumour": 2,
    }
    (tmp_path / "organs.yaml").write_text("gtv: [tum*]\n")
    assert "left out: body" in convert("rt", "chosen", "nifti", "--organs", tmp_path / "organs.yaml")[1]
    np.testing.assert_array_equal(load(tmp_path / "chosen" / f"{case}.nii.gz"), organs["tumour"] > 0)
    assert "numbers the organs otherwise" in convert("rt", "chosen", "nifti", "--overwrite")[1]


def test_bad_input_is_refused_and_nothing_is_lost(tmp_path, convert):
    scan = write_scan(tmp_path / "ct")
    save(tmp_path / "good.nii", box(3), affine_of(scan))
    save(tmp_path / "off.nii", box(), affine_of(scan) @ np.diag([1.1, 1, 1, 1]))
    (tmp_path / "labels.yaml").write_text("1: rectum\n")
    assert "--repair" in convert("off.nii", "out", "seg")[1] and "no such file" in convert("none", "out", "seg")[1]
    assert "does not name: 3" in convert("good.nii", "out", "seg", "--labels", tmp_path / "labels.yaml")[1]
    assert "no CT, MR or PET series" in convert("good.nii", "out", "seg", scans="off.nii")[1]
    assert not list(tmp_path.glob("out/*")) and convert("off.nii", "out", "seg", "--repair", "copy_header")[0] == 0
    ((path, content),) = ((path, path.read_bytes()) for path in tmp_path.glob("out/*.dcm"))
    for masks, words in (("good.nii", []), ("out", ["--overwrite"])):
        assert "exists" in convert(masks, "out", "seg", *words)[1] and path.read_bytes() == content
    assert convert("good.nii", "out", "seg", "--overwrite")[0] == 0 and path.read_bytes() != content
