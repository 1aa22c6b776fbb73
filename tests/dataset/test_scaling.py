"""nnU-Net's normalisation names, against MONAI's transforms."""

import json

import numpy as np
import pytest
from monai.transforms import NormalizeIntensity, ScaleIntensity, ScaleIntensityRange

from helpers import blobs, load, make_dataset, make_plan, predict, record, save, train
from voxmix.dataset.check import check_dataset
from voxmix.dataset.layouts import find_cases
from voxmix.dataset.survey import Surveyor
from voxmix.errors import VoxmixError
from voxmix.image.volume import Volume
from voxmix.inference.windows import SlidingWindows
from voxmix.planning import preprocessing as planning
from voxmix.transforms.cache import Cache
from voxmix.transforms.plan import Plan
from voxmix.transforms.prepare import prepare_image

WAYS = {
    "NONORM": lambda image: image,
    "ZScore": NormalizeIntensity(),
    "Rescale_To_0_1": ScaleIntensity(0, 1),
    "RGB_to_0_1": ScaleIntensityRange(0, 255, 0, 1),
    "rgb_to_0_1": ScaleIntensityRange(0, 255, 0, 1),
}


def channels(seed):
    image = blobs(seed)[0].clip(-300, 300) / 3 + 120
    return [image + 5 * channel for channel in range(len(WAYS))]


def write(root, count):
    for index in range(count):
        save(root / "labelsTr" / f"p{index}.nii.gz", blobs(index)[1])
        for at, channel in enumerate(channels(index)):
            save(root / "imagesTr" / f"p{index}_{at:04}.nii.gz", channel)
    labels = {"background": 0, "ball": 1, "cube": 2}
    (root / "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate(WAYS)), "labels": labels}))
    return root


def expected(seed):
    return np.concatenate([way(image.T[None]) for way, image in zip(WAYS.values(), channels(seed), strict=True)])


def test_each_channel_is_cached_as_its_name_says(tmp_path):
    dataset, surveyor = find_cases(write(tmp_path / "data", 1)), Surveyor()
    plan = planning.make_plan(surveyor.all(dataset.cases), dataset.description.labels, dataset.description.channels)
    earlier = Plan(**{name: value for name, value in plan.to_dict().items() if name != "scaling"})
    caches = [Cache(tmp_path / "cache", version, surveyor) for version in (earlier, plan)]
    for cache in caches:
        cache.fill(dataset.cases)
    old, new = (cache.entry(dataset.cases[0]).open()["image"] for cache in caches)
    np.testing.assert_allclose(new, expected(0), rtol=1e-3, atol=1e-5)
    # A bundle that was trained before these names had a meaning goes on standardising.
    np.testing.assert_allclose(old.astype(float).std(axis=(1, 2, 3)), 1, atol=1e-3)


@pytest.mark.slow
def test_prediction_scales_as_training_did(tmp_path, monkeypatch):
    bundle = train("conv", write(tmp_path / "data", 2), tmp_path / "run", fold="all", max_steps=1)
    assert record(bundle)["plan"]["scaling"] == ["noNorm", "", "rescale_to_0_1", "rgb_to_0_1", "rgb_to_0_1"]
    seen, call = [], SlidingWindows.predict
    monkeypatch.setattr(SlidingWindows, "predict", lambda *given: seen.append(given[1]) or call(*given))
    assert load(predict(bundle, tmp_path / "data" / "imagesTr", tmp_path / "out") / "p0.nii.gz").shape == (20, 22, 18)
    np.testing.assert_allclose(seen[0][0], expected(0), atol=1e-5)


@pytest.mark.parametrize(("scaling", "value"), [("rgb_to_0_1", 256), ("rgb_to_0_1", -1), ("noNorm", 7e4)])
def test_values_that_a_way_cannot_take_are_refused(scaling, value):
    scan = Volume(np.ones((1, 8, 8, 8), np.float32), np.eye(4))
    scan.array[0, 4, 4, 4] = value
    with pytest.raises(VoxmixError, match=f"a.nii: has values from .*{value:g}.* called {scaling} takes"):
        prepare_image(scan, make_plan(intensity=[{}], scaling=[scaling]), "a.nii")


@pytest.mark.parametrize(("name", "warned"), [("zscore", False), ("noNorm", False), ("ct", False), ("abdomen", True)])
def test_a_ct_may_ask_for_another_way_and_other_plans_gain_no_field(tmp_path, name, warned):
    (make_dataset(tmp_path, 1) / "dataset.json").write_text(json.dumps({"channel_names": {"0": name}}))
    dataset, surveyor = find_cases(tmp_path), Surveyor()
    assert any("looks like CT" in finding.message for finding in check_dataset(dataset, surveyor)) == warned
    plan = planning.make_plan(surveyor.all(dataset.cases), {1: "ball", 2: "cube"}, [name])
    assert ("scaling" in plan.to_dict(), bool(plan.intensity[0])) == (name == "noNorm", name == "ct")
