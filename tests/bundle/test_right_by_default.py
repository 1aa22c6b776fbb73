"""Inputs for which a warning beside a wrong result would not do."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest

from exports import write_scan
from helpers import NARROW, blobs, evaluate, load, make_dataset, predict, record, save, train
from voxmix.errors import VoxmixError


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("Patient No", "aabcde"),
        ("pateint", "aabcde"),
        ("not_contured", ["cube", *[""] * 5]),
        ("patient", ["07", *"71234"]),
    ],
)
def test_a_slip_in_the_table_of_cases_that_would_spoil_the_scores_is_refused(trained, tmp_path, column, cells):
    data = make_dataset(tmp_path / "data", 6, first_seed=20)
    lines = [f"case,{column}", *(f"smith{number},{cell}" for number, cell in enumerate(cells))]
    (data / "cases.csv").write_text("\n".join(lines))
    with pytest.raises(VoxmixError, match=r"cases\.csv: "):
        train("conv", data, tmp_path / "run", dry_run=True, **NARROW)
    with pytest.raises(VoxmixError, match=r"cases\.csv: "):
        evaluate(trained, data, tmp_path / "scores")


def test_a_column_about_the_patients_is_no_slip(tmp_path, capsys):
    data = make_dataset(tmp_path / "data", 6)
    (data / "cases.csv").write_text("case,patient_age,patient_sex\n" + "".join(f"smith{n},60,f\n" for n in range(6)))
    train("conv", data, tmp_path / "run", dry_run=True, **NARROW)
    assert "parameters" in capsys.readouterr().out


def test_an_evaluation_scores_the_masks_that_an_edited_inference_config_gives(trained, tmp_path):
    bundle, data = shutil.copytree(trained, tmp_path / "bundle"), make_dataset(tmp_path / "data", 1, first_seed=20)
    for folder, arrays in zip(("imagesTr", "labelsTr"), zip(blobs(20), blobs(21), strict=True), strict=True):
        save(data / folder / "smith0.nii.gz", np.concatenate(arrays, axis=2))
    path = bundle / "configs" / "inference.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"largest_component": True}))
    predicted = load(predict(bundle, data, tmp_path / "masks", precision="float32") / "smith0.nii.gz")
    evaluate(bundle, data, tmp_path / "scores")
    np.testing.assert_array_equal(load(tmp_path / "scores" / "predictions" / "smith0.nii.gz"), predicted)
    evaluate(bundle, data, tmp_path / "scores", largest_component=False)
    assert np.count_nonzero(load(tmp_path / "scores" / "predictions" / "smith0.nii.gz")) > 1.5 * np.count_nonzero(
        predicted
    )


def test_a_model_of_left_and_right_organs_refuses_a_scan_without_an_orientation(trained, tmp_path):
    data = make_dataset(tmp_path / "data", 2, labels=("kidney_left", "kidney_right"))
    run = train("conv", data, tmp_path / "run", fold="all", max_steps=1, **NARROW)
    image = nib.Nifti1Image(blobs(0)[0], None)
    image.header.set_zooms((1.5, 1.5, 2))
    nib.save(image, scan := tmp_path / "bare.nii")
    with pytest.raises(VoxmixError, match="tells left organs from right ones, but its header gives no orientation"):
        predict(run, scan, tmp_path / "out")
    assert "needs_orientation" not in record(trained)["data"]
    assert load(predict(trained, scan, tmp_path / "out") / "bare.nii.gz").any()


def test_a_ct_model_leaves_the_mri_of_an_export_alone_unless_it_is_asked(trained, tmp_path):
    image = blobs(0)[0].round().clip(-1024)
    ct, _ = (write_scan(tmp_path / "in" / kind, image, "HFP", (1.5, 1.5, 2), modality=kind) for kind in ("CT", "MR"))
    out = predict(trained, tmp_path / "in", tmp_path / "out")
    assert [path.name for path in out.glob("*.nii.gz")] == [f"{ct.series().case}.nii.gz"]
    assert len(list(predict(trained, tmp_path / "in", out, modality="CT,MR").glob("*.nii.gz"))) == 2
