import tracemalloc

import numpy as np
import pytest
import torch
from monai.bundle import ConfigWorkflow

from helpers import BUNDLES, TINY, blobs, make_dataset, make_plan, save
from voxmix.dataset.layouts import find_cases
from voxmix.dataset.survey import Surveyor
from voxmix.transforms import augment
from voxmix.transforms.cache import Cache, Entry
from voxmix.transforms.patches import PatchLoader
from voxmix.transforms.warp import SamplePatchd


def patches(root, **settings):
    workflow = ConfigWorkflow(str(BUNDLES / "conv/configs/train.json"), dataset_dir=str(root), **settings)
    workflow.initialize()
    return workflow.train_dataset


def test_the_cache_follows_content_and_settings(tmp_path):
    root = make_dataset(tmp_path / "data", 1)

    def prepared(**plan):
        cache = Cache(tmp_path / "cache", make_plan(**plan), Surveyor(folder=tmp_path / "cache"))
        (case,) = find_cases(root).cases
        cache.fill([case])
        return cache.entry(case).open()["label"]

    before, label = prepared(), blobs(0)[1]
    label[5, 1, 1] = 2
    save(root / "labelsTr" / "smith0.nii.gz", label)
    assert np.argwhere(prepared() != before).tolist() == [[1, 1, 5]]
    assert prepared(spacing=[4, 3, 3]).shape == (9, 11, 10)


def test_a_patch_does_not_load_the_scan(tmp_path):
    entry = Entry(tmp_path / "scan")
    np.save(entry.path("image"), np.ones((1, 200, 300, 300), np.float16))
    np.save(entry.path("label"), np.ones((200, 300, 300), np.uint8))
    np.save(entry.path("positions"), np.array([[1, 100, 100, 100]]))
    np.save(entry.path("pieces"), np.zeros((0, 3)))
    tracemalloc.start()
    patch = SamplePatchd([16, 16, 16], [1, 1, 1], rotate_prob=1)(entry.open() | {"foreground": True})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert patch["label"].all()
    assert peak < entry.path("label").stat().st_size / 10


@pytest.mark.slow
@pytest.mark.parametrize("names", [("hip_left", "hip_right"), ("first", "second")])
def test_left_stays_left_under_every_augmentation(tmp_path, names):
    root = make_dataset(tmp_path, 2, labels=names)
    for index in range(2):
        label = np.zeros((24, 16, 16), np.uint8)
        label[5:10, 6:11, 6:11], label[14:19, 6:11, 6:11] = 1, 2  # the first index grows to the patient's right
        save(root / "labelsTr" / f"smith{index}.nii.gz", label)
        save(root / "imagesTr" / f"smith{index}.nii.gz", blobs(index, label.shape)[0])
    dataset = patches(root, fold="all", patch_size=[16, 16, 24], augment=3)
    assert dataset.cache.plan.mirror_dims == [0, 1]
    for number in range(100):
        left, right = (torch.nonzero(dataset[number]["label"][0] == value)[:, 2].float().mean() for value in (1, 2))
        assert left < right


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_rotation_is_rigid_in_millimetres_and_moves_the_label_along(seed, order):
    spacing, shape = np.array([3, 1, 1]), np.array([21, 61, 61])
    radius = np.linalg.norm((np.indices(shape).T - shape // 2) * spacing, axis=-1).T
    item = {"image": radius[None], "label": (radius < 12).astype(np.uint8), "foreground": True}
    sampler = SamplePatchd([11, 33, 33], spacing, rotate_prob=1, order=order).set_random_state(seed)
    patch = sampler(item | {"positions": np.array([[1, *shape // 2]])})
    expected = radius[5:16, 14:47, 14:47]
    assert np.abs(patch["image"][0] - expected)[(expected > 5) & (expected < 20)].max() < 0.3
    assert patch["label"][0][expected < 10.5].all() and not patch["label"][0][expected > 13.5].any()


def test_a_scale_above_one_widens_the_view():
    ramp = np.indices((40, 40, 40))[2].astype(np.float32)
    item = {"image": ramp[None], "label": np.ones(ramp.shape, np.uint8), "positions": np.array([[1, 20, 20, 20]])}
    patch = SamplePatchd([8, 8, 8], [1, 1, 1], scale_prob=1, scale=(1.4, 1.4))(item | {"foreground": True})
    np.testing.assert_allclose(np.diff(patch["image"]), 1.4, atol=0.2)


@pytest.mark.slow
def test_exactly_one_patch_in_four_is_centred_on_an_organ(tmp_path):
    label = np.zeros((60, 60, 60), np.uint8)
    label[30, 30, 30] = 1
    save(tmp_path / "labels" / "a.nii", label)
    save(tmp_path / "images" / "a.nii", blobs(0, label.shape)[0])
    dataset = patches(tmp_path, fold="all", patch_size=[5, 5, 5], augment=0)
    assert [int(dataset[number]["label"][0, 2, 2, 2]) for number in range(12)] == [0, 0, 0, 1] * 3
    single = patches(tmp_path, fold="all", patch_size=[5, 5, 5], augment=0, batch_size=1)
    assert np.mean([single[number]["label"][0, 2, 2, 2] for number in range(300)]) == pytest.approx(0.33, abs=0.08)


@pytest.mark.slow
def test_workers_and_restarts_do_not_change_the_stream(data):
    def stream(workers, start, count):
        loader = PatchLoader(patches(data, **TINY, augment=3), workers)
        loader.restart(start)
        return torch.stack([next(loader)["image"] for _ in range(count)])

    plain = stream(0, 0, 6)
    assert torch.equal(stream(2, 2, 4), plain[2:])
    assert not torch.equal(plain[0], plain[1])


def changed(transform):
    image = blobs(0)[0][None] / 200
    result = transform.set_random_state(0)({"image": image})["image"]
    assert result.shape == image.shape and not np.allclose(result, image)
    return image, result


@pytest.mark.parametrize("negate", [False, True])
def test_gamma_keeps_the_mean_the_spread_and_the_order(negate):
    image, result = changed(augment.RandGammad(1, [0.7, 1.5], negate))
    assert (result.mean(), result.std()) == pytest.approx((image.mean(), image.std()), abs=1e-4)
    assert np.diff(result.ravel()[image.argsort(axis=None)]).min() > -1e-5


def test_contrast_scales_about_the_mean_within_the_old_range():
    image, result = changed(augment.RandContrastd(1, [1.25, 1.25]))
    np.testing.assert_allclose(result, np.clip(1.25 * image - 0.25 * image.mean(), image.min(), image.max()), atol=1e-5)


@pytest.mark.parametrize("transform", [augment.RandBlurd(1, [0.5, 1]), augment.RandLowResolutiond(1, [0.5, 0.6])])
def test_blur_and_low_resolution_remove_detail(transform):
    image, result = changed(transform)
    assert np.diff(result).std() < 0.9 * np.diff(image).std()
