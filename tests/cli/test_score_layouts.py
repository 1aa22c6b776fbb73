"""Scores do not depend on how the masks are stored, and scoring replaces only its own files."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from helpers import ORIENTATIONS, blobs, rows, save, turned
from layouts import AFFINE, LAYOUTS, ORGANS, by_name, cropped, save_segments, write_layout
from voxmix.cli import main
from voxmix.metrics.table import METRICS


@pytest.fixture
def score(tmp_path, monkeypatch):
    """Runs the command in ``tmp_path``, and gives the rows, or None for a refusal."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        return None if main(["score", *map(str, words[:2]), "out", *words[2:]]) else rows(tmp_path / "out/cases.csv")

    return run


def measures(table):
    return [float(row[name] or "nan") for row in table for name in METRICS]


def same(table, other):
    named = [[(row["case"], row["label"], row["organ"], row["status"]) for row in one] for one in (table, other)]
    return named[0] == named[1] and measures(table) == pytest.approx(measures(other), rel=1e-4, abs=1e-5, nan_ok=True)


def predictions(folder, count=3):
    for index in range(count):
        save(folder / f"p{index}.nii.gz", np.roll(blobs(index)[1], 2, axis=0), AFFINE)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_scores_as_the_clean_one_on_either_side(tmp_path, score, capsys, monkeypatch, layout):
    pred, clean, data = predictions(tmp_path / "p"), write_layout(tmp_path / "c", "clean"), tmp_path / "data"
    table = score(pred, write_layout(data, layout))
    assert "without its scan" not in capsys.readouterr().err
    assert "cube" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    monkeypatch.setattr("voxmix.scoring.output._examples", lambda *_: [])
    assert same(table, score(pred, clean))
    truth = blobs(0)[1] == 1
    assert float(table[0]["dice"]) == pytest.approx((truth & np.roll(truth, 2, axis=0)).sum() / truth.sum())
    masks = data / "labels" if (data / "labels").exists() else data
    for references in (clean, data):
        assert [(row["organ"], row["dice"]) for row in score(masks, references)] == [
            ("ball", "1.0"),
            ("cube", "1.0"),
        ] * 3


@pytest.mark.slow
def test_one_case_s_folder_of_masks_pairs_with_a_file_or_a_case_folder(tmp_path, score):
    write_layout(tmp_path / "total", "totalsegmentator")
    write_layout(tmp_path / "clean", "clean")
    for sides in (
        ("total/p1/segmentations", "clean/labels/p1.nii.gz"),
        ("total/p1/segmentations", "total/p1"),
        ("clean/labels/p1.nii.gz", "total/p1"),
    ):
        assert [(row["case"], row["organ"], row["dice"]) for row in score(*sides)] == [
            ("p1", "ball", "1.0"),
            ("p1", "cube", "1.0"),
        ]


@pytest.mark.slow
def test_masks_that_are_missing_or_not_scored_are_named(tmp_path, score, capsys):
    masks = write_layout(tmp_path / "other", "mask_folders") / "labels"
    (masks / "p1" / "cube.nii.gz").rename(masks / "p1" / "liver.nii.gz")
    assert score(masks, write_layout(tmp_path / "data", "clean"))[3]["status"] == "missed"
    said = capsys.readouterr().err
    assert "NOT scored: liver" in said and "p1: the prediction has no cube" in said


def test_named_masks_do_not_pair_with_unnamed_values(tmp_path, score, capsys):
    assert score(write_layout(tmp_path / "data", "mask_folders") / "labels", predictions(tmp_path / "plain")) is None
    assert "has values without names" in capsys.readouterr().err


def stored(random, path, array, affine):
    """The same mask, cropped, padded or neither, in any axis order."""
    change = random.integers(3)
    if change == 1:
        array, affine = cropped(array, affine)
    elif change == 2:
        widths = random.integers(1, 5, (3, 2))
        array, affine = np.pad(array, widths), affine @ nib.affines.from_matvec(np.eye(3), -widths[:, 0])
    nib.save(turned(nib.Nifti1Image(array, affine), random.choice(ORIENTATIONS)), path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_score_does_not_change_with_cropping_padding_or_axis_order(tmp_path, score, monkeypatch, seed):
    monkeypatch.setattr("voxmix.scoring.output._examples", lambda *_: [])
    random, with_scans = np.random.default_rng(seed), seed % 2
    axes = Rotation.from_rotvec(random.uniform(-0.3, 0.3, 3)).as_matrix() * random.uniform(0.5, 4, 3)
    affine, shape, masks = nib.affines.from_matvec(axes, random.uniform(-200, 200, 3)), random.integers(14, 22, 3), {}
    for case in "abcdef":
        for side in ("pred", "data/labels"):
            mask = np.zeros(shape, np.uint8)
            for value in (1, 2):
                box = tuple(slice(start, start + 6) for start in random.integers(0, shape - 5))
                mask[box][ndimage.gaussian_filter(random.normal(size=(6, 6, 6)), 0.6) > -0.1] = value
            if with_scans and case == "a":  # a miss scores the diagonal, which only the scan gives
                mask[mask == (1 if side == "pred" else 2)] = 0
            masks[save(tmp_path / side / f"{case}.nii", mask, affine)] = mask
        if with_scans:
            save(tmp_path / "data" / "images" / f"{case}.nii", random.normal(size=shape), affine)
    expected = score("pred", "data")
    for path, mask in masks.items():
        stored(random, path, mask, affine)
    found, diagonal = score("pred", "data"), np.linalg.norm(np.linalg.norm(axes, axis=0) * shape)
    for before, after in zip(expected, found, strict=True):
        if not with_scans and float(before["shared_hd95_mm"]) == pytest.approx(diagonal):  # no slice is shared
            assert float(after["shared_hd95_mm"]) > float(after["hd95_mm"])
            after["shared_hd95_mm"] = before["shared_hd95_mm"]
    assert same(found, expected)


@pytest.mark.parametrize("options", [(), ("--repair", "resample")])
def test_a_prediction_is_not_cut_to_a_cropped_reference(tmp_path, score, options):
    drawn, predicted = np.zeros((2, 30, 30, 30), np.uint8)
    drawn[10:20, 10:20, 10:20], predicted[7:23, 7:23, 7:23] = 1, 1
    save_segments(tmp_path / "a.seg.nrrd", {"prostate": drawn}, np.eye(4), crop=True)
    (row,) = score(save(tmp_path / "a.nii", predicted, np.eye(4)), "a.seg.nrrd", *options)
    assert row["organ"] == "prostate"
    found = [float(row[name]) for name in ("dice", "prediction_ml", "hd95_mm")]
    assert found == pytest.approx([2000 / 5096, 4.096, 18**0.5])


def test_a_resampled_prediction_is_not_cut_either(tmp_path, score):
    save(tmp_path / "r.nii", np.ones((10, 10, 10), np.uint8), np.eye(4))
    save(tmp_path / "p.nii", np.ones((8, 8, 8), np.uint8), nib.affines.from_matvec(2 * np.eye(3), [-1.5] * 3))
    assert score("p.nii", "r.nii") is None
    assert float(score("p.nii", "r.nii", "--repair", "resample")[0]["dice"]) == pytest.approx(2000 / 5096)


def test_a_transposed_array_is_not_taken_for_a_crop(tmp_path, score, capsys):
    assert score(save(tmp_path / "p0.nii", blobs(0)[1].T, AFFINE), write_layout(tmp_path / "data", "clean")) is None
    assert "not on the grid" in capsys.readouterr().err


def test_a_header_with_two_spacings_is_measured_by_its_voxel_size(tmp_path, score, capsys):
    for name, start in (("p.nii", 2), ("r.nii", 1)):
        mask, header = np.zeros((16, 16, 8), np.uint8), nib.Nifti1Header()
        mask[3:13, 3:13, start : start + 4] = 1
        header.set_qform(np.diag([1.5, 1.5, 10, 1]), 1)
        header.set_sform(np.eye(4), 2)
        nib.save(nib.Nifti1Image(mask, None, header), tmp_path / name)
    (row,) = score("p.nii", "r.nii")
    assert (float(row["reference_ml"]), float(row["hd95_mm"])) == pytest.approx((9, 10))
    assert "disagrees with itself" in capsys.readouterr().err
    assert "disagrees with itself" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_names_and_values_must_pair_over_all_references(tmp_path, score, capsys):
    (write_layout(tmp_path / "data", "slicer_renumbered") / "dataset.json").unlink()
    for count in (1, 3):
        assert score(predictions(tmp_path / "pred", count), "data") is None
        error = capsys.readouterr().err
        assert "p1.seg.nrrd" in error and "p0.seg.nrrd" in error


def test_two_files_from_slicer_match_by_name(tmp_path, score):
    save_segments(tmp_path / "p.seg.nrrd", by_name(blobs(0)[1], backwards=True), crop=True)
    save_segments(tmp_path / "r.seg.nrrd", by_name(blobs(0)[1]))
    assert {
        int(row["label"]): row["organ"] for row in score("p.seg.nrrd", "r.seg.nrrd") if row["dice"] == "1.0"
    } == ORGANS


@pytest.mark.parametrize("value", [255, 2])
def test_sides_that_share_no_value_are_refused_or_warned_of(tmp_path, score, capsys, value):
    ball = (blobs(0)[1] == 1).astype(np.uint8)
    table = score(save(tmp_path / "p.nii", ball), save(tmp_path / "r.nii", ball * np.uint8(value)))
    assert (table is None) == (value == 255)
    assert f"1 in the prediction of r; {value} in the reference of r" in capsys.readouterr().err


@pytest.mark.slow
def test_the_lists_of_dataset_json_pair_predictions_that_are_named_after_the_scans(tmp_path, score, capsys):
    pairs = [{"image": f"imagesTr/img{index:04}.nii", "label": f"labelsTr/label{index:04}.nii"} for index in range(2)]
    for index, pair in enumerate(pairs):
        for path, array in zip(pair.values(), blobs(index), strict=True):
            save(tmp_path / "data" / path, array)
        save(tmp_path / "pred" / f"img{index:04}.nii.gz", array)
    (tmp_path / "data" / "dataset.json").write_text(json.dumps({"training": pairs[:1], "validation": pairs[1:]}))
    assert {(row["case"], row["dice"]) for row in score("pred", "data")} == {("label0000", "1.0"), ("label0001", "1.0")}
    assert "WARNING" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [("report.html", "<h1>My notes on voxmix</h1>"), ("Summary.csv", "organ,n,dose\nliver,3,20"), ("summary.csv", "")],
)
def test_a_file_of_the_user_s_is_never_replaced(tmp_path, score, capsys, name, text):
    pred = predictions(tmp_path / "pred", 1)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(text)
    assert score(pred, pred) is None and f"{name}: is not voxmix's" in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in (tmp_path / "out").iterdir()] == [(name, text)]


def test_the_scores_of_0_3_0_are_replaced(tmp_path, score):
    """The stored page is cut off after its head."""
    out = shutil.copytree(Path(__file__).with_name("scores_0_3"), tmp_path / "out")
    pred = predictions(tmp_path / "pred", 1)
    assert [row["case"] for row in score(pred, pred)] == ["p0", "p0"]
    assert all("label_2" in path.read_text(encoding="utf-8") for path in out.glob("[!.]*.*"))
