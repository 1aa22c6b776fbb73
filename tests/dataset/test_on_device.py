"""Augmenting on the device gives the patches that the host gives."""

import numpy as np
import pytest
import torch
from monai.transforms import Compose, RandGaussianNoised, RandRotate90d, RandScaleIntensityd, RandShiftIntensityd

from helpers import BUNDLES, TINY, blobs, make_dataset
from voxmix.bundle.launch import open_config
from voxmix.transforms import augment, on_device
from voxmix.transforms.augment import SamplePatchd
from voxmix.transforms.patches import PatchLoader
from voxmix.transforms.prepare import IGNORED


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
        RandGaussianNoised("image", prob=1),
        RandScaleIntensityd("image", 0.5, prob=1, channel_wise=True),
        RandShiftIntensityd("image", 0.5, prob=1),
        augment.RandBlurd(1, [0.5, 1.5]),
        augment.RandContrastd(1, [0.5, 1.5]),
        augment.RandLowResolutiond(1, [0.4, 0.8]),
        augment.RandGammad(1, [0.5, 2]),
        augment.RandGammad(1, [0.5, 2], negate=True),
        augment.RandShadingd(1, 0.6),
        augment.RandMirrord([0, 2], 1),
    ],
    ids=lambda step: type(step).__name__,
)
def test_each_transform_treats_two_channels_as_on_the_host(step):
    (image, label), sampler = blobs(0), SamplePatchd([10, 12, 14], [2, 1, 1], rotate_prob=1, scale_prob=1, order=1)
    item = {"image": np.stack([image / 200, label - 1.0]), "label": label, "positions": [], "foreground": False}

    def seeded():
        random = np.random.RandomState(0)
        return sampler.set_random_state(state=random), step.set_random_state(state=random)

    seeded()
    expected = {key: torch.tensor(np.asarray(value))[None] for key, value in step(sampler(item)).items()}
    seeded()
    assert_same(
        on_device.finish(on_device.pack([on_device.draw(sampler, [step], item)]), torch.device("cpu")), expected
    )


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
