"""Stand-ins for TotalSegmentator's models, against the masks of its own code. scripts/nnunet/total.py makes both."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

import voxmix
from helpers import ORIENTATIONS, evaluate, load, make_plan, predict, record, turned
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.image import top_k
from voxmix.image.volume import Volume
from voxmix.inference.logits import restore_from_logits
from voxmix.nnunet.importing import import_nnunet
from voxmix.transforms.prepare import prepare_image

SCAN = "phantom.nii.gz"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    shutil.unpack_archive(Path(__file__).with_name("total.tar.xz"), folder := tmp_path_factory.mktemp("total"))
    for task in ("total", "total_mr"):
        import_nnunet(folder / "results", folder / task, configuration=task.upper())
    for name, number in (("locator", 298), ("kidney_cysts", 789)):
        import_nnunet(next(folder.glob(f"results/Dataset{number}*")), folder / name)
    return folder


def pooled_dice(ours, theirs):
    return 2 * np.sum((ours == theirs) & (theirs > 0)) / (np.count_nonzero(ours) + np.count_nonzero(theirs))


def as_data_set(work, task, folder):
    for kind, source in (("images", "scans"), ("labels", "theirs_float32")):
        shutil.copytree(work / source / task, folder / kind)
    return folder


@pytest.mark.parametrize(("task", "axes", "few"), [("total", "PSR", 0), ("total", "LPS", 1), ("total_mr", "RAI", 0)])
def test_the_merged_mask_is_totalsegmentators(work, monkeypatch, task, axes, few):
    """With ``few``, each voxel keeps only its likeliest classes, as in a scan of real size."""
    monkeypatch.setattr(top_k, "MAX_BYTES", 0 if few else top_k.MAX_BYTES)
    scan, *theirs = (
        turned(nib.load(work / kind / task / SCAN), axes) for kind in ("scans", "theirs", "theirs_float32")
    )
    ours = voxmix.load(work / task).predict(scan.get_fdata(), scan.affine).mask
    assert pooled_dice(ours, theirs[0].get_fdata()) >= 0.99 and pooled_dice(ours, theirs[1].get_fdata()) >= 0.9995


def test_a_scan_whose_left_and_right_are_a_guess_is_refused(work, tmp_path):
    nib.save(nib.Nifti1Image(load(work / "scans" / "total" / SCAN), None), tmp_path / "bare.nii")
    with pytest.raises(VoxmixError, match="its header gives no orientation"):
        voxmix.load(work / "total").predict(tmp_path / "bare.nii")


def test_only_the_parts_with_a_wanted_organ_are_run(work):
    theirs = load(work / "theirs_float32" / "total" / SCAN)
    value = 92 + np.bincount(theirs.ravel())[92:].argmax()  # of the last part, which nothing is painted over
    model, windows = voxmix.load(work / "total", organs=str(value)), []
    model.network.register_forward_pre_hook(lambda _, inputs: windows.append(len(inputs[0])))
    result = model.predict(work / "scans" / "total" / SCAN, probabilities=True)
    assert pooled_dice(result.mask, theirs * (theirs == value)) >= 0.9995 and windows == [1]
    assert len(result.probabilities) == 2 and result.confidence[value] > 0


def test_a_merged_model_packs_and_evaluates(work, tmp_path):
    assert main(["pack", str(work / "total_mr"), str(tmp_path / "model.zip")]) == 0
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path)
    scores = evaluate(tmp_path / "model", as_data_set(work, "total_mr", tmp_path / "data"), tmp_path / "scores")
    dice = {int(row["label"]): float(row["dice"]) for row in scores if row["dice"]}
    assert min(dice.values()) >= 0.99 and min(dice) < 29 < max(dice)


def test_what_cannot_take_a_merged_model_says_so(work, data, tmp_path):
    for bundle, settings in (("total", {"ensemble": [work / "locator"]}), ("locator", {"ensemble": [work / "total"]})):
        with pytest.raises(VoxmixError, match="total: is merged from several networks"):
            voxmix.load(work / bundle, **settings)
    with pytest.raises(VoxmixError, match="total: is merged from several networks"):
        voxmix.load(work / "locator", locator=work / "total")
    with pytest.raises(VoxmixError, match="Import one part alone"):
        voxmix.train("unet", data, tmp_path, pretrained=work / "total")
    with pytest.raises(VoxmixError, match="Give its bundle as --pretrained"):
        voxmix.train(work / "locator", data, tmp_path, keep_plan=True)


def test_a_folder_of_parts_needs_no_option_and_a_missing_or_foreign_part_is_named(work, tmp_path):
    with pytest.raises(VoxmixError, match="--configuration total or total_mr"):
        import_nnunet(work / "results", out := tmp_path / "bundle")
    parts = [shutil.copytree(part, tmp_path / "parts" / part.name) for part in sorted(work.glob("results/*29[1-5]_*"))]
    assert import_nnunet(tmp_path / "parts", out).plan == record(work / "total")["plan"]
    assert import_nnunet(parts[1], out, overwrite=True).plan["label_values"] == list(range(1, 27))
    assert not list(out.glob("part_*/models/*"))

    (path,) = parts[1].glob("*/dataset.json")
    path.write_text(path.read_text().replace("sacrum", "spleen"))
    with pytest.raises(VoxmixError, match=r"Dataset292.*not those of a part"):
        import_nnunet(tmp_path / "parts", tmp_path / "other")
    shutil.rmtree(parts[3])
    with pytest.raises(VoxmixError, match="lacks Dataset294"):
        import_nnunet(tmp_path / "parts", tmp_path / "other")


def test_a_model_for_a_crop_gets_totalsegmentators_crop_and_no_whole_scan_unasked(work, tmp_path):
    bundle, scans = work / "kidney_cysts", work / "scans" / "kidney_cysts"
    data = as_data_set(work, "kidney_cysts", tmp_path / "data")
    for run, source in ((predict, scans), (evaluate, data)):
        with pytest.raises(VoxmixError, match=r"only for a crop round kidney_left.*--locator.*--search exhaustive"):
            run(bundle, source, tmp_path / "none")
    assert not list(tmp_path.glob("none/**/*.nii.gz"))
    cropped = load(predict(bundle, scans, tmp_path / "cropped", locator=work / "locator") / SCAN)
    assert pooled_dice(cropped, load(work / "theirs_float32" / "kidney_cysts" / SCAN)) >= 0.995
    assert float(evaluate(bundle, data, tmp_path / "scores", locator=work / "locator")[0]["dice"]) >= 0.995

    model = voxmix.load(bundle, search="exhaustive")
    assert np.count_nonzero(model.predict(scans / SCAN).mask) > np.count_nonzero(cropped)
    assert [*model.labels.values()] == ["kidney_cyst_left", "kidney_cyst_right"]  # the kidneys only helped in training
    with pytest.raises(VoxmixError, match="has no organ called kidney_left"):
        voxmix.load(bundle, locator="hippocampus")
    assert json.loads((bundle / "configs" / "inference.json").read_text())["overlap"] == 0.5


@pytest.mark.parametrize("seed", range(8))
def test_a_scan_is_zoomed_between_its_corner_voxels_and_the_mask_goes_back_by_the_nearest(seed):
    random = np.random.default_rng(seed)
    spacing, voxel = random.choice([0.75, 1, 2.5, 5], 3), random.choice([1.5, 2.0], 3)
    scan = np.pad(random.integers(200, 900, random.integers(6, 14, 3)), random.integers(0, 5, (3, 2))).astype(float)
    rules = {"masked": [False], "order": 3, "order_z": 0, "separate_z": None, "zoom": voxel.tolist()}
    window = {"low": 0, "high": 900, "mean": 0, "std": 1}
    plan = make_plan(axes="SAR", spacing=voxel[::-1].tolist(), intensity=[window], nnunet=rules, logits=True)
    stored = Volume(scan[None].astype(np.float32), np.diag([*spacing, 1])).oriented(random.choice(ORIENTATIONS))
    image, trace = prepare_image(stored, plan)

    zoomed = ndimage.zoom(scan, spacing / voxel, order=1, mode="nearest").astype(int)
    np.testing.assert_array_equal(image[0].T, zoomed[ndimage.find_objects(1 * (zoomed > 0))[0]])
    scores = np.stack([image[0] // 300 == value for value in range(3)]).astype(np.float32)
    expected = ndimage.zoom(zoomed // 300, np.divide(scan.shape, zoomed.shape), order=0, mode="nearest")
    np.testing.assert_array_equal(restore_from_logits(scores, trace, plan)[0].oriented("RAS").array, expected)
