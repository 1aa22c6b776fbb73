"""Each layout trains, predicts and evaluates as the clean one does, and prediction loses no scan."""

import functools
import os
import shutil

import numpy as np
import pytest

from helpers import blobs, evaluate, load, predict, same_weights, save, train
from layouts import LAYOUTS, save_itk, write_layout
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.util.files import PARTIAL

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def run(layout):
        folder = tmp_path_factory.mktemp("layout")
        data = write_layout(folder / "data", layout, 5)
        bundle = train("conv", data, folder / "run", max_steps=2)
        return bundle, predict(bundle, data, folder / "masks"), evaluate(bundle, data, folder / "scores")

    return run


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_weights_masks_and_scores_of_the_clean_one(results, layout):
    (bundle, masks, scores), (clean_bundle, clean_masks, clean_scores) = results(layout), results(LAYOUTS[layout])
    assert same_weights(bundle, clean_bundle)
    assert sorted(path.name for path in masks.glob("*.nii.gz")) == [f"p{index}.nii.gz" for index in range(5)]
    assert all(np.array_equal(load(path), load(clean_masks / path.name)) for path in masks.glob("*.nii.gz"))
    cells = [[(row["case"], row["organ"], row["dice"]) for row in table] for table in (scores, clean_scores)]
    assert cells[0] == cells[1] and len(scores) == 2


def test_an_unfinished_import_is_not_trained_on(data, tmp_path):
    (shutil.copytree(data, tmp_path / "data") / ".import-unfinished").touch()
    with pytest.raises(VoxmixError, match="This import did not finish"):
        train("conv", tmp_path / "data", tmp_path / "run")


@pytest.mark.parametrize("name", ["a.nii.gz", "b.nii.gz", "deep/a.mha", "a.mgz"])
def test_an_output_folder_that_holds_scans_is_refused(trained, tmp_path, name):
    save(tmp_path / "B" / "b.nii.gz", blobs(1)[0])
    scan = (save_itk if name.endswith("mha") else save)(tmp_path / "A" / name, blobs(0)[0])
    before = scan.read_bytes()
    with pytest.raises(VoxmixError, match="A: holds some of the scans"):
        predict(trained, tmp_path, tmp_path / "A", overwrite=True)
    assert [path.read_bytes() for path in (tmp_path / "A").rglob("*.*")] == [before]


def test_a_second_run_accepts_its_masks_among_the_scans_and_clears_what_a_kill_left(trained, tmp_path, capsys):
    save(tmp_path / "a.nii.gz", blobs(0)[0])
    out = predict(trained, tmp_path, tmp_path / "masks")
    save(out / "a_corrected.nii.gz", blobs(0)[1])
    (left := out / f"{PARTIAL}{os.getpid()}.0badf00d-b.nii.gz").touch()
    predict(trained, tmp_path, out)
    assert not left.exists() and "1 of 1 scans already have" in capsys.readouterr().err


def test_a_changed_data_file_gets_a_new_mask_and_unread_files_are_named(trained, tmp_path, capsys):
    header = save_itk(tmp_path / "scans" / "a.mhd", blobs(0)[0])
    (tmp_path / "scans" / "b.mnc").touch()
    text, first = header.read_text(), load(predict(trained, header.parent, tmp_path / "out") / "a.nii.gz")
    assert "b.mnc" in capsys.readouterr().err
    assert save_itk(header, np.roll(blobs(0)[0], 2, axis=2)).read_text() == text
    assert not np.array_equal(load(predict(trained, header.parent, tmp_path / "out") / "a.nii.gz"), first)


def test_a_time_series_gets_the_advice_to_split_it(trained, tmp_path, capsys):
    scan = save(tmp_path / "cine.nii.gz", np.stack([blobs(0)[0]] * 6, axis=-1))
    assert main(["predict", str(trained), str(scan), str(tmp_path / "out")]) == 1
    assert "split it into one 3D file for each time point" in capsys.readouterr().err


def test_five_scans_in_five_formats_get_five_equal_masks(trained, tmp_path):
    for index, suffix in enumerate((".nii.gz", ".mhd", ".hdr", ".nhdr", ".mha")):
        save_itk(tmp_path / "scans" / f"c{index}{suffix}", blobs(0)[0])
    out = predict(trained, tmp_path / "scans", tmp_path / "out")
    assert [np.mean(load(out / f"c{index}.nii.gz") == blobs(0)[1]) > 0.97 for index in range(5)] == [True] * 5
