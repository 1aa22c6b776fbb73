"""A whole batch, on the host or on the device, has the patches that the transforms give one by one."""

import numpy as np
import pytest
import torch
from monai.transforms import Compose, RandGaussianNoised, RandRotate90d, RandScaleIntensityd, RandShiftIntensityd
from scipy import ndimage

from helpers import BUNDLES, TINY, blobs, make_dataset
from voxmix.bundle.launch import open_config
from voxmix.transforms import augment
from voxmix.transforms.batches import BatchMaker
from voxmix.transforms.patches import PatchLoader
from voxmix.transforms.prepare import IGNORED
from voxmix.transforms.warp import SamplePatchd


def loader(bundle, data, **settings):
    given = TINY | {"dataset_dir": data, "augment": 3, "augment_on_device": True} | settings
    if bundle == "swin_unetr":
        del given["embed_width"]
    return open_config(BUNDLES / bundle, "training", given).start().get("train#dataloader")


def assert_same(found, expected):
    torch.testing.assert_close(found["image"], expected["image"], atol=2e-3, rtol=0)
    assert found["label"].dtype == expected["label"].dtype and found["label"].shape == expected["label"].shape
    assert (found["label"] != expected["label"]).sum() <= 1  # where two classes tie, rounding decides


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bundle", "settings"),
    [
        ("conv", {"patch_size": [12, 16, 24]}),
        ("conv", {"patch_size": [4, 16, 24], "in_plane": True, "full_turn": 0.5}),
        ("conv", {"patch_size": [1, 24, 16]}),
        ("swin_unetr", {"rotate_prob": 0.2, "affine_prob": 0}),
    ],
)
def test_a_bundle_gets_the_batches_of_the_hosts_linear_path(data, bundle, settings):
    device, host = (loader(bundle, data, **settings, augment_on_device=on) for on in (True, False))
    assert device.device and not host.device
    for _, found, expected in zip(range(15), device, host, strict=False):
        assert found.keys() == expected.keys() and found["case"] == expected["case"]
        assert torch.equal(found["contoured"], expected["contoured"])
        assert_same(found, expected)


@pytest.mark.parametrize(
    "step",
    [
        RandGaussianNoised("image", prob=0.6),
        RandScaleIntensityd("image", 0.5, prob=0.6, channel_wise=True),
        RandShiftIntensityd("image", 0.5, prob=0.6),
        augment.RandBlurd(0.6, [0.5, 1.5]),
        augment.RandContrastd(0.6, [0.5, 1.5]),
        augment.RandLowResolutiond(0.6, [0.4, 0.8]),
        augment.RandGammad(0.6, [0.5, 2]),
        augment.RandGammad(0.6, [0.5, 2], negate=True),
        augment.RandShadingd(0.6, 0.6),
        augment.RandShadingd(0.6, 1.3, local=True),
        augment.RandAppearanced(0.6),
        augment.RandForeignBodyd(0.6),
        augment.RandMirrord([0, 2], 0.5),
    ],
    ids=lambda step: type(step).__name__,
)
@pytest.mark.parametrize("order", [1, 3])
def test_a_batch_of_two_channels_equals_its_patches_made_one_by_one(step, order):
    (image, label), sampler = blobs(0), SamplePatchd([10, 12, 14], [2, 1, 1], 0.5, scale_prob=0.5, order=order)
    item = {"image": np.stack([image / 200, label - 1.0]), "label": label, "positions": [], "foreground": False}

    def seeded():
        random = np.random.RandomState(0)
        return sampler.set_random_state(state=random), step.set_random_state(state=random)

    seeded()
    patches = [step(sampler(item)) for _ in range(8)]
    expected = {key: torch.tensor(np.stack([patch[key] for patch in patches])) for key in ("image", "label")}
    maker = BatchMaker(seeded())
    assert_same(maker.finish(maker.stack([maker.draft(item)[0] for _ in range(8)])), expected)


@pytest.mark.parametrize("seed", range(6))
def test_the_warp_is_scipy_s_for_the_image_and_for_each_of_many_classes(seed):
    random = np.random.RandomState(seed)
    label = ndimage.zoom(random.randint(15, size=(5, 6, 7)), 4, order=0).astype(np.uint8)
    item = {"image": random.rand(1, *label.shape), "label": label, "positions": [], "foreground": False}
    sampler = SamplePatchd([5, 12, 14], [2, 1, 1], 1, 30, 1, (0.3 + seed / 5,) * 2, order=1, in_plane=seed % 2 == 1)
    block, patch = sampler.set_random_state(seed).draw(item), sampler.set_random_state(seed)(item)

    def warped(values):
        return ndimage.affine_transform(values * 1.0, block.affine, output_shape=(5, 12, 14), order=1, mode="nearest")

    np.testing.assert_allclose(patch["image"][0], warped(block.image[0]), atol=1e-4)
    assert (patch["label"][0] != np.argmax([warped(block.label == value) for value in range(15)], 0)).sum() <= 1


def test_the_filters_are_scipy_s():
    image = blobs(0)[0][None] / 200
    blurred = augment.RandBlurd(1, [0.8, 0.8])({"image": image})["image"]
    np.testing.assert_allclose(blurred[0], ndimage.gaussian_filter(image[0], 0.8), atol=1e-4)
    image, options = image[:, :16, :12, :14], {"grid_mode": True, "mode": "nearest"}
    coarse = augment.RandLowResolutiond(1, [0.5, 0.5])({"image": image})["image"]
    expected = ndimage.zoom(ndimage.zoom(image[0], 0.5, order=0, **options), 2, order=3, **options)
    np.testing.assert_allclose(coarse[0], expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_another_appearance_keeps_the_moments_and_moves_nothing(seed):
    image = np.zeros((1, 3, 24, 24), np.float32)
    image[0, 1, 10:14, 10:14] = 1
    changed = augment.RandAppearanced(1, in_plane=True).set_random_state(seed)({"image": image})["image"]
    assert (changed.mean(), changed.std()) == pytest.approx((image.mean(), image.std()), abs=1e-5)
    np.testing.assert_allclose(changed[0, 0], changed[0, 2], atol=1e-5)  # no slice has seen its neighbour
    assert np.ptp((changed[0, 1] - changed[0, 0])[:6]) < 1e-5 < np.abs(changed - image).max()


@pytest.mark.parametrize("seed", range(5))
def test_a_foreign_body_is_one_plain_piece_of_the_background(seed):
    image, label = np.random.RandomState(seed).normal(size=(1, 24, 32, 32)), np.zeros((1, 24, 32, 32), np.uint8)
    label[:, :, :, ::8], label[:, :, :, 4::8] = 1, IGNORED
    changed = augment.RandForeignBodyd(1).set_random_state(seed)({"image": image, "label": label})
    body = np.abs(changed["image"] - image) > 1e-5
    assert np.array_equal(changed["label"], label) and not body[label > 0].any()
    assert ndimage.label(ndimage.binary_dilation(body[0]))[1] == 1
    whole = augment.RandForeignBodyd(1).set_random_state(seed)({"image": image, "label": 0 * label})["image"]
    depth = ndimage.distance_transform_edt(np.abs(whole - image)[0] > 1e-5)
    assert whole[0][depth > depth.max() / 2].std() < 0.2


def test_voxels_that_nobody_annotated_stay_marked(tmp_path):
    data = make_dataset(tmp_path, 5, ("ball", "ignore"))
    device, host = (loader("conv", data, augment_on_device=on) for on in (True, False))
    for _, found, expected in zip(range(5), device, host, strict=False):
        assert_same(found, expected)
        assert found["label"].unique().tolist() == [0, 1, IGNORED]


@pytest.mark.slow
def test_a_batch_depends_on_neither_the_workers_nor_a_restart(data):
    alone, workers = loader("conv", data), loader("conv", data, num_workers=2)
    batches = [next(alone) for _ in range(6)]
    workers.restart(3)
    for expected, found in zip(batches[3:], workers, strict=False):
        assert torch.equal(found["image"], expected["image"]) and torch.equal(found["label"], expected["label"])
    workers.restart()


def test_a_transform_that_the_device_lacks_is_not_left_out(data, capsys):
    patches = loader("conv", data).dataset
    patches.transform = Compose([*patches.steps, RandRotate90d(["image", "label"], prob=1)])
    assert torch.equal(next(PatchLoader(patches, device="cpu"))["image"][0], patches[0]["image"])
    assert "RandRotate90d has no form for the device" in capsys.readouterr().err
