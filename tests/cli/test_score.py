import csv
import json

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.metrics import compute_surface_dice
from scipy import ndimage

from voxmix.cli import main
from voxmix.image.io import write_volume
from voxmix.image.volume import Volume


def organs(*values):
    array = np.zeros((16, 12, 8), np.uint8)
    for value in values:
        array[4 * value - 3 : 4 * value, 2:7, 2:5] = value
    return array


def save(path, array, affine=None):
    write_volume(path, Volume(array, np.eye(4) if affine is None else affine))
    return path


def score(predictions, references, out, *options):
    return main(["score", *map(str, (predictions, references, out, *options))])


def table(out, *columns):
    rows = csv.DictReader((out / "cases.csv").read_text().splitlines())
    return [tuple(row[column] for column in columns) for row in rows]


@pytest.fixture
def data(tmp_path):
    for case in ("a", "b"):
        save(tmp_path / "data" / "labelsTr" / f"{case}.nii.gz", organs(1, 2) if case == "a" else organs(1))
        save(tmp_path / "data" / "imagesTr" / f"{case}_0000.nii.gz", organs(1, 2) * 50)
    (tmp_path / "data" / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1, "spleen": 2}}))
    (tmp_path / "data" / "cases.csv").write_text("case,not_contoured\nb,Spleen\n")
    return tmp_path / "data"


@pytest.mark.slow
@pytest.mark.parametrize("inside", ["", "labelsTr"])
def test_a_data_set_gives_names_images_and_missing_contours(tmp_path, data, capsys, inside):
    save(tmp_path / "pred" / "A.nii", organs(1))
    save(tmp_path / "pred" / "b.nii.gz", organs(1, 2))
    assert score(tmp_path / "pred", data / inside, tmp_path / "out") == 0
    assert (tmp_path / "out" / "cases.csv").read_text().startswith("case,label,organ,dice,hd95_mm,surface_dice,")
    assert table(tmp_path / "out", "case", "organ", "dice", "status") == [
        ("a", "liver", "1.0", "ok"),
        ("a", "spleen", "0.0", "missed"),
        ("b", "liver", "1.0", "ok"),
        ("b", "spleen", "", "not_contoured"),
    ]
    shown = capsys.readouterr()
    assert "spleen" in shown.out and "warning" not in shown.err.lower()


def test_without_names_every_case_gets_a_row_for_every_value(tmp_path):
    for case, value in (("a", 1), ("b", 3)):
        save(tmp_path / "masks" / f"{case}.nii", organs(value))
    assert score(tmp_path / "masks", tmp_path / "masks", tmp_path / "out") == 0
    expected = [("label_1", "ok"), ("label_3", "absent"), ("label_1", "absent"), ("label_3", "ok")]
    assert table(tmp_path / "out", "organ", "status") == expected


def test_a_reference_without_a_prediction_is_reported(tmp_path, data, capsys):
    assert score(save(tmp_path / "a.nii", organs(1)), data, tmp_path / "out") == 0
    assert "WARNING: 1 of 2 references have no prediction" in capsys.readouterr().err
    assert "1 of 2 references have no prediction" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "values", "message"), [("c.nii", (1,), "no reference for 1"), ("a.nii", (1, 3), "3 (45 voxels)")]
)
def test_strange_cases_and_values_are_refused(tmp_path, data, capsys, name, values, message):
    assert score(save(tmp_path / name, organs(*values)), data, tmp_path / "out") == 1
    error = capsys.readouterr().err
    assert name in error and message in error
    assert not (tmp_path / "out").exists()


def test_another_grid_needs_a_named_repair(tmp_path, capsys):
    moved = nib.affines.from_matvec(np.eye(3), [0, 1, 0])
    paths = save(tmp_path / "p.nii", organs(1), moved), save(tmp_path / "r.nii", organs(1)), tmp_path / "out"
    assert score(*paths) == 1
    assert "1.00 mm apart" in capsys.readouterr().err
    for repair, dice in (("copy_header", "1.0"), ("resample", "0.8")):
        assert score(*paths, "--repair", repair) == 0
        assert table(paths[2], "dice") == [(dice,)]
        assert repair in capsys.readouterr().err


def test_rounding_and_axis_order_pass_without_a_word(tmp_path, capsys):
    turned = Volume(organs(1), np.eye(4) + 2e-8).oriented("SLP")
    prediction = save(tmp_path / "p.nii", turned.array, turned.affine)
    assert score(prediction, save(tmp_path / "r.nii", organs(1)), tmp_path / "out") == 0
    assert table(tmp_path / "out", "dice") == [("1.0",)]
    assert "WARNING" not in capsys.readouterr().err


def test_shear_gets_a_warning(tmp_path, capsys):
    affine = np.eye(4)
    affine[1, 2] = 0.2
    mask = save(tmp_path / "a.nii", organs(1), affine)
    assert score(mask, mask, tmp_path / "out") == 0
    assert "sheared" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_real_pelvis_agrees_with_distance_transforms_and_monai(tmp_path, shared):
    paths = [shared / "data" / "pelvis_ct" / f"{name}.nii.gz" for name in ("auto_dl", "manual")]
    (tmp_path / "names.yaml").write_text("1: prostate\n2: bladder\n3: rectum\n4: femur_left\n5: femur_right\n")
    assert score(*paths, tmp_path / "out", "--labels", tmp_path / "names.yaml") == 0
    rows = table(tmp_path / "out", "dice", "hd95_mm", "hd95_pooled_mm", "surface_dice")
    assert len(rows) == 5

    spacing = [float(step) for step in nib.load(paths[1]).header.get_zooms()]
    arrays = [np.asarray(nib.load(path).dataobj) for path in paths]
    (body,) = ndimage.find_objects(((arrays[0] > 0) | (arrays[1] > 0)).view(np.uint8))
    for label, row in enumerate(rows, 1):
        masks = [array[body] == label for array in arrays]
        (box,) = ndimage.find_objects((masks[0] | masks[1]).view(np.uint8))
        ours, theirs = (np.pad(mask[box], 1) for mask in masks)
        edges = [mask & ~ndimage.binary_erosion(mask) for mask in (ours, theirs)]
        there, back = (ndimage.distance_transform_edt(~to, spacing)[start] for start, to in (edges, edges[::-1]))
        pair = [torch.from_numpy(mask)[None, None] for mask in (ours, theirs)]
        expected = (
            2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()),
            max(np.percentile(there, 95), np.percentile(back, 95)),
            np.percentile([*there, *back], 95),
            float(compute_surface_dice(*pair, [2.0], include_background=True, spacing=spacing, use_subvoxels=True)),
        )
        assert [float(cell) for cell in row] == pytest.approx(expected, rel=1e-5)
