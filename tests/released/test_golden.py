"""Short runs whose numbers may change only together with ``voxmix.NUMERICS``. To rewrite ``golden.json``:

python tests/released/test_golden.py
"""

import json
import os
import tempfile
import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

import voxmix

GOLDEN = Path(__file__).with_name("golden.json")
ADVICE = (
    "If training or prediction is meant to compute something else, raise voxmix.NUMERICS and rewrite golden.json with "
    "'python tests/released/test_golden.py'."
)
COMMON = {"max_steps": 4, "steps_per_epoch": 1, "monitor_batches": 1, "seed": 0, "cpu_bfloat16": False, "augment": 3.0}
MIXER = {"embed_width": 8, "width": 8}
SWIN = {"width": 12, "patch_size": [32, 32, 32], "max_steps": 3}
#: A run keeps the recipe that it began with, so an earlier choice of ``auto`` must still give the same numbers.
MRI_OF_0_5 = {"shading": 0.6, "local_shading": False, "appearance": 0, "scale_range": [0.8, 1.25], "full_turn": 0}
MRI_OF_0_5 |= {"foreign_bodies": 0}
RUNS = {
    "transformer-cpu": ("ct", MIXER),
    "transformer-auto": ("ct", MIXER),
    "conv-cpu": ("ct", MIXER),
    "conv-auto": ("ct", MIXER),
    "unet-cpu": ("ct", {"width": 4}),
    "unet-auto": ("mri", {"width": 4, **MRI_OF_0_5}),
    "unet-auto-other_scanners": ("mri", {"width": 4, "appearance": 0.25}),
    "swin_unetr-cpu": ("ct", SWIN),
    "swin_unetr-auto": ("ct", SWIN),
}
#: Each summary's allowed difference. Another processor's rounding stays well below it.
TOLERANCES = {"loss": 1e-4, "val_loss": 2e-4, "learning_rate": 1e-9, "weights": 1e-4}
TOLERANCES |= {"mean_probabilities": 2e-4, "log_probabilities": 1e-2}
#: Swin UNETR's training amplifies rounding, so it is allowed this many times as much.
SWIN_SLACK = 10


def make_scans(root, kind):
    """Five scans of unequal grids: CTs, or MRIs with thick slices."""
    size, step = ((20, 22, 18), (1.5, 1.5, 2.0)) if kind == "ct" else ((32, 36, 6), (1.0, 1.0, 6.0))
    for index in range(5):
        random = np.random.RandomState(index)  # unlike a Generator's, its numbers never change
        shape, spacing = np.add(size, [index % 3, 0, index % 2]), np.multiply(step, [1 + index / 20, 1 + index / 20, 1])
        mm = (np.indices(shape).transpose(1, 2, 3, 0) - shape / 2) * spacing + random.uniform(-1, 1, 3)
        label = np.zeros(shape, np.uint8)
        label[np.linalg.norm(mm - [0, -7, 0], axis=-1) < 7] = 1
        label[np.abs(mm - [0, 8, 0]).max(axis=-1) < 6] = 2
        image = np.choose(label, [0, 200, -200]) + random.normal(0, 15, shape)
        image[0] = -1000
        image = image if kind == "ct" else np.maximum(image + 300, 0) * (1 + index / 4)
        affine = np.diag([*spacing * [(-1) ** index, 1, 1], 1])
        for folder, array in (("imagesTr", image.astype(np.float32)), ("labelsTr", label)):
            (root / folder).mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array, affine), root / folder / f"case{index}.nii.gz")
    labels = {"0": "background", "1": "ball", "2": "cube"}
    (root / "dataset.json").write_text(json.dumps({"modality": {"0": kind.upper()}, "labels": labels}))
    return root


def projections(arrays):
    """Four seeded random projections, scaled so that a change in each is about the change in a typical value."""
    total = sum(
        np.random.RandomState(zlib.crc32(name.encode())).standard_normal((4, one.size)) @ one.ravel().astype(float)
        for name, one in arrays.items()
    )
    return list(total / np.sqrt(sum(one.size for one in arrays.values())))


def summary(name, folder):
    (bundle, preset, *_), (kind, settings) = name.split("-"), RUNS[name]
    data = make_scans(folder / "data", kind)
    run = voxmix.train(bundle, data, folder / "run", preset=preset, **COMMON | settings)
    record = json.loads((run / "models" / "training.json").read_text())
    assert (record["plan"]["patch_size"][0] == 1) == (kind == "mri")
    weights = torch.load(run / "models" / "model.pt", weights_only=True)
    model = voxmix.load(run, precision="float32", runtime="torch")
    chances = model.predict(data / "imagesTr" / "case1.nii.gz", probabilities=True).probabilities
    found = {key: [one[key] for one in record["history"]] for key in ("loss", "val_loss", "learning_rate")}
    found["weights"] = projections({key: one.numpy() for key, one in weights.items() if one.is_floating_point()})
    logs = np.log(np.maximum(chances, 1e-6))  # after a few steps, the organs' probabilities are still small
    found["mean_probabilities"] = chances.mean(axis=(1, 2, 3), dtype=float)
    found["log_probabilities"] = projections({"scan": logs})
    return {key: [float(f"{one:.8g}") for one in values] for key, values in found.items()}


def test_the_golden_runs_are_of_this_numerics_version():
    assert json.loads(GOLDEN.read_text())["numerics"] == voxmix.NUMERICS, ADVICE


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_computes_what_it_did(name, tmp_path):
    then = json.loads(GOLDEN.read_text())["runs"][name]
    for key, now in summary(name, tmp_path).items():
        allowed = TOLERANCES[key] * (SWIN_SLACK if name.startswith("swin") else 1)
        assert now == pytest.approx(then[key], abs=allowed, rel=0), f"{name} differs in its {key}. {ADVICE}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VOXMIX_CACHE"] = str(Path(scratch, "cache"))
        runs = {name: summary(name, Path(scratch, name)) for name in RUNS}
    text = json.dumps({"numerics": voxmix.NUMERICS, "runs": runs}, indent=1)
    GOLDEN.write_text(text.replace("\n    ", " ").replace("[ ", "[").replace("\n   ]", "]") + "\n")
