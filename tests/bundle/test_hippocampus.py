"""The bundle that ships with weights, and the one that earlier releases shipped, whose copies must keep opening."""

import monai.bundle
import nibabel as nib
import numpy as np
import pytest

from helpers import (
    BUNDLES,
    FIRST_HIPPOCAMPUS,
    ORIENTATIONS,
    blobs,
    bundle_of_0_1,
    evaluate,
    load,
    predict,
    record,
    save,
    turned,
)
from voxmix.image.io import PROBABILITIES

BUNDLE = BUNDLES / "hippocampus"


def test_the_first_bundle_gives_the_same_probabilities_with_its_first_configs(tmp_path):
    scan = save(tmp_path / "a.nii", blobs(0)[0][1:] + 300, np.eye(4))
    then, now = (
        load(predict(bundle, scan, tmp_path / name, probabilities=True) / f"a{PROBABILITIES}")
        for name, bundle in (("then", bundle_of_0_1(tmp_path)), ("now", FIRST_HIPPOCAMPUS))
    )
    np.testing.assert_array_equal(then, now)


def test_it_is_small_and_credits_its_data():
    assert (BUNDLE / "models" / "model.pt").stat().st_size <= 8_000_000
    card = (BUNDLE / "docs" / "README.md").read_text()
    assert "Vanderbilt" in card and "CC BY-SA 4.0" in card


def test_monai_loads_it():
    assert (BUNDLE / "models" / "model.pt").is_file()  # or MONAI would try to download it
    network = monai.bundle.load("hippocampus", bundle_dir=BUNDLES, device="cpu")
    assert sum(parameter.numel() for parameter in network.parameters()) == record(BUNDLE)["parameters"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "folder"), [("hippocampus", BUNDLE), (FIRST_HIPPOCAMPUS,) * 2], ids=["now", "first"])
def test_it_scores_what_its_card_says_on_cases_it_never_saw(shared, tmp_path, name, folder):
    rows = evaluate(name, shared / "data" / "hippocampus", tmp_path)
    dice = np.mean([float(row["dice"]) for row in rows])
    assert len(rows) == 2 * 41
    assert dice >= 0.88
    assert abs(dice - np.mean([organ["dice"] for organ in record(folder)["validation"].values()])) < 1e-3


@pytest.mark.slow
def test_all_48_axis_orders_give_the_same_mask(shared, tmp_path):
    scan = nib.load(shared / "data" / "hippocampus" / "imagesTs" / "hippocampus_002.nii.gz")
    (tmp_path / "scans").mkdir()
    for axes in ORIENTATIONS:
        nib.save(turned(scan, axes), tmp_path / "scans" / f"{axes}.nii")
    out = predict("hippocampus", tmp_path / "scans", tmp_path / "out", mirror=False, overlap=0)
    masks = [turned(nib.load(out / f"{axes}.nii.gz"), "RAS").get_fdata() for axes in ORIENTATIONS]
    assert np.bincount(masks[0].astype(int).ravel())[1:].min() > 1000
    assert all(np.array_equal(mask, masks[0]) for mask in masks)
