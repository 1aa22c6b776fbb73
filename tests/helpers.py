"""Tiny data sets, and ways to run bundles on them."""

import csv
import itertools
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

from voxmix.bundle.launch import open_config, run_bundle
from voxmix.errors import VoxmixError
from voxmix.planning.request import read_request
from voxmix.training import checkpoint
from voxmix.transforms.plan import Plan

ROOT = Path(__file__).parents[1]
BUNDLES = ROOT / "bundles"
#: The ``conv`` model that 0.1 trained and that shipped as ``hippocampus`` until 0.5, with today's configs.
FIRST_HIPPOCAMPUS = ROOT / "tests" / "released" / "hippocampus"
ORIENTATIONS = [
    "".join(letters) for order in itertools.permutations(("LR", "PA", "IS")) for letters in itertools.product(*order)
]
NARROW = {"embed_width": 4, "width": 4, "stages": 2, "depth": 1}
TINY = {"preset": "cpu", "patch_size": [16, 16, 16], "embed_width": 16, "steps_per_epoch": 25, "monitor_batches": 2}


def save(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, np.diag([1.5, 1.5, 2.0, 1.0]) if affine is None else affine), path)
    return path


def load(path):
    return np.asarray(nib.load(path).dataobj)


def turned(image, axes):
    """A nibabel image stored in another axis order."""
    ornt = nib.orientations
    return image.as_reoriented(ornt.ornt_transform(ornt.io_orientation(image.affine), ornt.axcodes2ornt(axes)))


def blobs(seed, shape=(20, 22, 18)):
    random = np.random.default_rng(seed)
    grid = np.indices(shape).transpose(1, 2, 3, 0)
    label = np.zeros(shape, np.uint8)
    label[np.linalg.norm(grid - np.array([10, 6, 9]) - random.integers(-1, 2, 3), axis=-1) < 4.5] = 1
    label[np.abs(grid - np.array([10, 16, 9]) - random.integers(-1, 2, 3)).max(axis=-1) <= 3] = 2
    image = np.choose(label, [0, 200, -200]) + random.normal(0, 15, shape)
    image[0] = -1000
    return image.astype(np.float32), label


def make_dataset(root, count, labels=("ball", "cube"), first_seed=0):
    for index in range(count):
        image, label = blobs(first_seed + index)
        save(root / "imagesTr" / f"smith{index}.nii.gz", image)
        save(root / "labelsTr" / f"smith{index}.nii.gz", label)
    names = {str(value): name for value, name in enumerate(["background", *labels])}
    (root / "dataset.json").write_text(json.dumps({"modality": {"0": "CT"}, "labels": names}))
    return root


def make_plan(**changes):
    plain = {"label_values": [1, 2], "label_names": ["ball", "cube"], "channels": ["CT"], "axes": "SAR"}
    plain |= {"intensity": [{"low": -1e4, "high": 1e4, "mean": 0, "std": 1}], "spacing": [2, 1.5, 1.5]}
    return Plan(**plain | {"patch_size": [16, 16, 16]} | changes)


def requested(bundle, **settings):
    """The settings that a shipped bundle comes to, before any data are read."""
    return read_request(open_config(bundle, "training", settings)).settings


def train(bundle, data, out, **settings):
    run_bundle("training", bundle, data, out, **TINY | {"max_steps": 3} | settings)
    return out


@contextmanager
def stopped_at_first_checkpoint():
    def save_and_stop(path, content, save=checkpoint.save_tensors):
        save(path, content)
        raise VoxmixError("interrupted")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(VoxmixError, match="interrupted"):
        patch.setattr(checkpoint, "save_tensors", save_and_stop)
        yield


def predict(bundle, scans, out, **settings):
    run_bundle("inference", bundle, scans, out, **settings)
    return out


def evaluate(bundle, data, out, **settings):
    run_bundle("evaluation", bundle, data, out, **settings)
    return rows(out / "cases.csv")


def rows(path):
    with path.open(encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def weights(bundle):
    return torch.load(bundle / "models" / "model.pt", weights_only=True)


def same_weights(one, other):
    one, other = weights(one), weights(other)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def bundle_of_0_1(folder):
    """The first hippocampus model with the configs of 0.1, which it kept until 0.4."""
    shutil.unpack_archive(ROOT / "tests" / "released" / "stored_0_4.tar.xz", folder / "stored")
    old = folder / "stored" / "shipped_0_3" / "hippocampus"
    shutil.copytree(FIRST_HIPPOCAMPUS / "models", old / "models")
    return old


def record(bundle):
    return json.loads((bundle / "models" / "training.json").read_text())


def flags(**settings):
    return [f"--{name}={str(value).replace(' ', '')}" for name, value in settings.items()]


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
