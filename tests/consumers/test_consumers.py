"""MONAI Deploy and MONAI Label, each run from its own package in a process of its own."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from exports import write_scan
from helpers import blobs, load, make_dataset, predict, python, record, same_weights, save, train, turned
from voxmix.bundle.pack import pack
from voxmix.inference.locating import save_locator
from voxmix.nets.locator import Locator

HERE = Path(__file__).parent
pytestmark = pytest.mark.slow


def consume(script, *arguments, cwd):
    if not Path(sys.prefix, "consumers").is_dir():
        pytest.skip("run 'scripts/setup test' to install MONAI Deploy and MONAI Label")
    done = python(HERE / script, *arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_packed_bundle_segments_through_the_deploy_operator_with_its_locator(trained, tmp_path):
    source = shutil.copytree(trained, tmp_path / "source")
    save_locator(source / "models" / "locator.pt", Locator(1, 2, cell_mm=6))
    pack(source, tmp_path / "packed.zip")
    zipfile.ZipFile(tmp_path / "packed.zip").extractall(tmp_path)
    # Square pixels, because Deploy's converter swaps the two pixel spacings.
    write_scan(tmp_path / "series", blobs(0)[0].round().astype(int), spacing=(1.4, 1.4, 2.2))
    consume("deploy.py", tmp_path / "packed", tmp_path / "series", tmp_path / "result.npz", cwd=tmp_path)

    found = np.load(tmp_path / "result.npz")
    (path,) = predict(source, tmp_path / "series", tmp_path / "masks").glob("*.nii.gz")
    ours, theirs = turned(nib.load(path), "RAS"), turned(nib.Nifti1Image(found["mask"], found["affine"]), "RAS")
    np.testing.assert_allclose(theirs.affine, ours.affine, atol=1e-3)
    np.testing.assert_array_equal(theirs.dataobj, ours.dataobj)
    assert set(np.unique(found["mask"])) == {0, 1, 2}
    assert found["located"]
    assert Path(str(found["package"])).is_relative_to(tmp_path / "packed")


def test_monai_label_serves_a_bundle_trains_it_twice_and_serves_the_new_weights(tmp_path):
    def with_gaps(root, first_seed, swap=False):
        make_dataset(root, 5, first_seed=first_seed)
        for path in (root / "labelsTr").iterdir():
            save(path, np.array([0, 5, 2] if swap else [0, 2, 5], np.uint8)[load(path)])
        names = {"0": "background", "2": "ball", "5": "cube"}
        (root / "dataset.json").write_text(json.dumps({"modality": {"0": "CT"}, "labels": names}))
        return root

    bundle = train("conv", with_gaps(tmp_path / "first", 0), tmp_path / "bundle", max_steps=100)
    save_locator(bundle / "models" / "locator.pt", Locator(1, 2, cell_mm=6))
    new, out = with_gaps(tmp_path / "new", 50, swap=True), tmp_path / "out"  # so that learning shows in the masks
    out.mkdir()
    consume("label.py", bundle, new, out, cwd=out)

    rounds = [out / f"bundle{turn}" for turn in range(3)]
    for turn, then in enumerate(rounds):
        assert json.loads((out / f"{turn}.json").read_text()) == [*[{"ball": 2, "cube": 5}] * 2, ["model.pt"]]
        served = nib.load(out / f"{turn}.nii.gz")
        ours = nib.load(predict(then, new / "imagesTr" / "smith0.nii.gz", tmp_path / str(turn)) / "smith0.nii.gz")
        np.testing.assert_array_equal(served.dataobj, ours.dataobj)
        np.testing.assert_allclose(served.affine, ours.affine, atol=1e-5)
        assert record(then)["plan"] == record(rounds[0])["plan"]
        assert (then / "models" / "locator.pt").is_file()
    assert not same_weights(*rounds[:2])
    assert not same_weights(*rounds[1:])
    truth = load(new / "labelsTr" / "smith0.nii.gz")
    before, after = (np.mean(load(out / f"{turn}.nii.gz")[truth > 0] == truth[truth > 0]) for turn in (0, 2))
    assert before < 0.1 < 0.5 < after
    assert (bundle / "checkpoints" / "previous.pt").read_bytes() == (rounds[1] / "models" / "model.pt").read_bytes()
    assert not {"predictions", "runs"} & {path.name for path in out.iterdir()}
    assert str(tmp_path) not in (bundle / "configs" / "train.json").read_text()
