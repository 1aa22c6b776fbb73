"""Training says how many small lesions its voxels erase."""

import itertools
import json
import re

import numpy as np
import pytest
from scipy import ndimage

from helpers import record, save, train
from voxmix.dataset.layouts import find_cases
from voxmix.dataset.survey import Surveyor
from voxmix.planning.preprocessing import make_plan
from voxmix.transforms.cache import Cache


def write_nodes(root, shape):
    """Twenty nodes of 6 mm, far apart in a scan at 2 mm."""
    random, label = np.random.default_rng(0), np.zeros(shape, np.uint8)
    places = itertools.product(*(np.linspace(8, side - 9, n) for side, n in zip(shape, (2, 2, 5), strict=True)))
    for centre in np.array(list(places)) + random.uniform(-2, 2, (20, 3)):
        voxels = np.indices((5, 5, 5)).reshape(3, -1).T + centre.round().astype(int) - 2
        label[*voxels[np.linalg.norm(voxels - centre, axis=1) <= 1.5].T] = 1
    save(
        root / "images" / "a.nii", (label * 100.0 + random.normal(50, 5, shape)).astype(np.int16), np.diag([2, 2, 2, 1])
    )
    save(root / "labels" / "a.nii", label, np.diag([2, 2, 2, 1]))
    (root / "dataset.json").write_text(json.dumps({"labels": {"1": "node"}}))
    return label


def cached(root, spacing):
    cases, surveyor = find_cases(root).cases, Surveyor()
    cache = Cache(root / ".cache", make_plan(surveyor.all(cases), {1: "node"}, spacing=spacing), surveyor)
    cache.fill(cases)
    return cache, cases


@pytest.mark.parametrize("spacing", [(5.3, 5.3, 5.3), (9, 2, 2), (12, 12, 12), (3, 3, 3), (2, 2, 2), (1.3, 1.3, 1.3)])
def test_the_count_is_what_scipy_s_resampling_loses(tmp_path, spacing):
    label = write_nodes(tmp_path, (40, 36, 80))
    cache, cases = cached(tmp_path, spacing)
    shape = cache.entry(cases[0]).open()["label"].shape
    nodes = ndimage.label(label.T)[0]
    zoom = {"zoom": np.divide(shape, nodes.shape), "order": 1, "grid_mode": True, "mode": "nearest"}
    lost = (
        [at for at in range(1, 21) if ndimage.zoom(1.0 * (nodes == at), **zoom).max() < 0.5] if spacing[0] > 2 else []
    )
    said = cache.losses(cases)
    if spacing[0] > 3:
        assert f"erase {len(lost)} of 20 pieces of node ({np.isin(nodes, lost).sum() * 0.008:.3g} ml)" in said
        assert said.endswith("such as 2,2,2.")
    else:
        assert (lost, said) == ([], "")


def test_an_incomplete_entry_is_made_again_with_the_same_losses(tmp_path):
    write_nodes(tmp_path, (40, 36, 80))
    cache, cases = cached(tmp_path, (6, 6, 6))
    said, entry = cache.losses(cases), cache.entry(cases[0])
    entry.path("pieces").unlink()
    assert not entry.complete()
    cache.fill(cases)
    assert cache.losses(cases) == said != ""


@pytest.mark.slow
def test_the_cpu_preset_says_what_it_loses_of_a_whole_trunk(tmp_path, capsys):
    write_nodes(tmp_path / "data", (160, 120, 240))
    settings = {"fold": "all", "patch_size": "auto", "max_steps": 1, "embed_width": 4, "cache_dir": tmp_path / "cache"}
    bundle = train("conv", tmp_path / "data", tmp_path / "run", **settings)
    left = ndimage.label(np.load(next((tmp_path / "cache").rglob("*.label.npy"))), np.ones((3, 3, 3)))[1]
    assert min(record(bundle)["plan"]["spacing"]) > 4 and left < 20
    for text in (capsys.readouterr().err, (bundle / "docs" / "README.md").read_text()):
        assert re.search(f"erase {20 - left} of 20 pieces of node", text)


def test_ordinary_organs_get_no_warning(data, tmp_path):
    cases, surveyor = find_cases(data).cases[:2], Surveyor()
    cache = Cache(tmp_path, make_plan(surveyor.all(cases), {1: "ball", 2: "cube"}, spacing=[4, 4, 4]), surveyor)
    cache.fill(cases)
    assert cache.losses(cases) == ""
