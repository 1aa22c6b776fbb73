"""The preset that fits itself to the data, the device and the budget."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from helpers import (
    evaluate,
    load,
    make_dataset,
    predict,
    record,
    same_weights,
    save,
    stopped_at_first_checkpoint,
    train,
)
from voxmix.bundle.launch import open_config, open_workflow, run_bundle
from voxmix.dataset.layouts import find_cases
from voxmix.dataset.survey import Surveyor
from voxmix.errors import VoxmixError
from voxmix.image.volume import Volume
from voxmix.inference.windows import SlidingWindows
from voxmix.planning.auto import choose
from voxmix.planning.recipe import resolve
from voxmix.planning.request import read_request
from voxmix.planning.short_plan import plan_short_run, thinnest_organ, turned_share
from voxmix.training import tune_postprocessing
from voxmix.training.losses import DiceCrossEntropy
from voxmix.training.step import StepInferer
from voxmix.training.tune_postprocessing import cases_to_set_aside
from voxmix.transforms.augment import RandShadingd
from voxmix.transforms.patches import PatchDataset
from voxmix.transforms.warp import Block, SamplePatchd, stack_blocks
from voxmix.zoo.networks import SEGMENTERS

QUICK = {"preset": "auto", "max_steps": 2, "monitor_batches": 0, "patch_size": "auto"}


def write_stacks(root, count=10, turned=0):
    """Thick slices, of 8 or 10 mm, through a bright and a dark rod. The first ``turned`` cases have them swapped."""
    for index in range(count):
        random = np.random.default_rng(index)
        x, y, _ = np.indices((40, 44, 4 + index % 2))
        label = np.zeros(x.shape, np.uint8)
        for value, centre in zip((1, 2), (12, 30)[:: -1 if index < turned else 1], strict=True):
            label[np.hypot(x - 20 - random.integers(-2, 3), y - centre) < 6] = value
        image = np.choose(label, [100, 200, 20]) + random.normal(0, 8, x.shape)
        affine = np.diag([1.5, 1.5, 10 - 2 * (index % 2), 1])
        save(root / "imagesTr" / f"case{index}.nii.gz", image.astype(np.float32), affine)
        save(root / "labelsTr" / f"case{index}.nii.gz", label, affine)
    names = {"modality": {"0": "MR"}, "labels": {"0": "background", "1": "bright", "2": "dark"}}
    (root / "dataset.json").write_text(json.dumps(names))
    return root


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    return write_stacks(tmp_path_factory.mktemp("stacks"))


def auto(bundle, data, out, **settings):
    run_bundle("training", bundle, data, out, **QUICK | settings)
    return out


def dry_run(bundle, data, out, capsys, **settings):
    run_bundle("training", bundle, data, out, preset="auto", dry_run=True, **settings)
    assert not out.exists()
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_thick_slices_are_learnt_one_at_a_time_and_the_bundle_keeps_the_choices(stacks, tmp_path, monkeypatch):
    cut, source = set(), PatchDataset.source
    monkeypatch.setattr(PatchDataset, "source", lambda *given: cut.add((one := source(*given))[1]["case"]) or one)
    run = auto("unet", stacks, tmp_path / "run", max_steps=60, set_aside=0.25, width=8, learning_rate=0.01)
    stored = record(run)
    assert stored["plan"]["patch_size"][0] == 1 and stored["plan"]["own_slices"]
    assert {kernel[0] for kernel in stored["architecture"]["kernels"]} == {1}
    assert (stored["data"]["cases"], stored["data"]["set_aside"]["cases"], len(cut)) == (8, 2, 6)
    assert stored["data"]["calibration"]["cases"] == 2 + stored["data"]["validated"]
    best = max(stored["data"]["set_aside"]["choices"], key=lambda row: row["dice"])
    inference = json.loads((run / "configs" / "inference.json").read_text())
    assert [inference[name] for name in ("mirror", "largest_component")] == [best["mirror"], best["largest_component"]]
    assert "2 of the training cases" in (run / "docs" / "README.md").read_text()

    scores = evaluate(run, stacks, tmp_path / "scores")
    assert len({row["case"] for row in scores}) == 2, "the cases set aside count as seen"
    assert min(float(row["dice"]) for row in scores) > 0.85
    masks = predict(run, stacks / "imagesTr", tmp_path / "masks")
    for name in {f"{row['case']}.nii.gz" for row in scores}:
        assert np.array_equal(load(masks / name), load(tmp_path / "scores" / "predictions" / name))


@pytest.mark.slow
@pytest.mark.parametrize("bundle", SEGMENTERS)
def test_every_bundle_gets_a_recipe_that_its_network_takes(bundle, stacks, tmp_path, capsys):
    printed = dry_run(bundle, stacks, tmp_path / "run", capsys, max_minutes=2, batch_size=1)
    assert "batch_size 1 given" in printed and "GB on the CPU" in printed and "steps in 2 minute(s)" in printed


@pytest.mark.slow
def test_the_recipe_follows_the_slices_and_the_budget(data, stacks, tmp_path, capsys):
    thick, even = (dry_run("conv", one, tmp_path / "run", capsys, max_minutes=10) for one in (stacks, data))
    assert "patch_size 1," in thick and "own_slices True" in thick and "token_size 1,2,2" in thick
    assert "patch_size 1," not in even and "own_slices" not in even and "token_size 2,2,2" in even
    short, long = (dry_run("unet", stacks, tmp_path / "run", capsys, max_minutes=minutes) for minutes in (10, 160))
    assert "width 16" in short and "width 32" in long


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bundle", "minutes", "lacking", "expected"),
    [
        ("unet", 60, "", True),
        ("unet", 10, "", False),
        ("unet", 60, "compiler", False),
        ("unet", 60, "bfloat16", False),
        ("unet", 60, "cpu_bfloat16", False),
        ("transformer", 60, "", False),
    ],
)
def test_only_a_network_that_gains_from_it_is_compiled(stacks, monkeypatch, bundle, minutes, lacking, expected):
    monkeypatch.setattr("voxmix.planning.auto.has_compiler", lambda: lacking != "compiler")
    monkeypatch.setattr("voxmix.planning.auto.has_bfloat16", lambda: lacking != "bfloat16")
    settings = {"preset": "auto", "dataset_dir": stacks, "max_minutes": minutes, "device": "cpu"}
    settings |= {lacking: False} if lacking == "cpu_bfloat16" else {}
    assert resolve(read_request(open_config(bundle, "training", settings))).settings.compile is expected


def test_mri_is_shaded_and_ct_is_not(data, stacks, tmp_path, capsys):
    assert "coil" in dry_run("unet", stacks, tmp_path / "run", capsys, max_minutes=1)
    assert "coil" not in dry_run("unet", data, tmp_path / "run", capsys, max_minutes=1)
    described = (venous := make_dataset(tmp_path / "venous", 5)) / "dataset.json"
    described.write_text(described.read_text().replace('"CT"', '"CT_venous"'))
    assert "coil" not in dry_run("unet", venous, tmp_path / "run", capsys, max_minutes=1)


@pytest.mark.parametrize(
    ("second", "side", "expected"),
    [("liver", 48, (True, 0.5, 0.25)), ("tumour", 48, (True, 0, 0.25)), ("liver", 32, (False, 0, 0))],
    ids=["organs", "a lesion", "a narrow patch"],
)
def test_a_coil_needs_room_and_no_lesion_is_taught_as_a_foreign_body(tmp_path, second, side, expected):
    data = write_stacks(tmp_path, 5)
    (data / "dataset.json").write_text(json.dumps({"modality": {"0": "MR"}, "labels": {"1": "spleen", "2": second}}))
    given = {"preset": "auto", "dataset_dir": data, "spacing": [10, 1.5, 1.5], "patch_size": [1, side, side]}
    settings = resolve(read_request(open_config("unet", "training", given))).settings
    assert (settings.local_shading, settings.foreign_bodies, settings.appearance) == expected


def test_shading_is_a_smooth_gain_above_the_darkest_value():
    image = np.random.default_rng(0).uniform(1, 2, (1, 4, 40, 40)).astype(np.float32)
    image[0, 0, 0, 0] = 0
    shaded = RandShadingd(1, 0.6).set_random_state(1)({"image": image - 3})["image"] + 3
    assert shaded[0, 0, 0, 0] == pytest.approx(0, abs=1e-6)
    gain = np.log(shaded[0, 1:] / image[0, 1:])
    assert np.abs(np.diff(gain)).max() < 0.2 * np.ptp(gain)


@pytest.mark.parametrize("present", [True, False])
def test_a_step_is_in_bfloat16_only_where_the_processor_has_it(present, monkeypatch):
    monkeypatch.setattr("voxmix.training.step.has_bfloat16", lambda: present)
    torch.manual_seed(0)
    network, patch = torch.nn.Conv3d(1, 2, 3), torch.randn(1, 1, 8, 8, 8)
    found = StepInferer(cpu_bfloat16=True)(patch, network)
    assert found.dtype == torch.float32
    assert torch.equal(found, found.bfloat16().float()) == present
    torch.testing.assert_close(found, network(patch), atol=0.05 * present, rtol=0)


@pytest.mark.parametrize(("depth", "lower"), [(1, False), (2, False), (3, True), (6, True)])
def test_a_step_has_the_right_gradients_however_thin_the_patch(depth, lower, monkeypatch):
    monkeypatch.setattr("voxmix.training.step.has_bfloat16", lambda: True)
    torch.manual_seed(0)
    layer, norm = torch.nn.Conv3d(16, 16, 3, padding=1), torch.nn.BatchNorm3d(16)
    network, patch, weights = torch.nn.Sequential(layer, norm), *torch.randn(2, 2, 16, depth, 8, 8)
    found = StepInferer(cpu_bfloat16=True)(patch, network)
    assert torch.equal(found, found.bfloat16().float()) == lower
    assert norm.training and norm.num_batches_tracked == 1
    ours, plain = (torch.autograd.grad(logits, layer.weight, weights)[0] for logits in (found, network(patch)))
    assert (ours - plain).norm() < 0.02 * plain.norm()


def test_a_gpu_s_memory_without_a_time_limit_gives_nnu_net_s_recipe(data, tmp_path, capsys):
    printed = dry_run("unet", data, tmp_path / "run", capsys, memory_gb=8)
    for choice in ("layout planned", "width 32", "muon False", "momentum 0.99", "batch_dice False", "250,000 steps"):
        assert choice in printed


def test_a_memory_limit_that_cannot_be_kept_or_has_no_effect_is_refused(data, tmp_path):
    with pytest.raises(VoxmixError, match=r"limit is 0\.25 GB\. Lower batch_size or width"):
        auto("conv", data, tmp_path / "run", memory_gb=0.25, width=512)
    with pytest.raises(VoxmixError, match="memory_gb has no effect on the preset cpu"):
        train("conv", data, tmp_path / "run", memory_gb=8)


@pytest.mark.slow
def test_an_interrupted_run_ends_with_the_same_weights(stacks, tmp_path):
    settings = {"max_steps": 4, "set_aside": 0.25, "width": 4}
    with stopped_at_first_checkpoint():
        auto("unet", stacks, tmp_path / "stopped", checkpoint_minutes=0, **settings)
    assert same_weights(*(auto("unet", stacks, tmp_path / name, **settings) for name in ("stopped", "whole")))


@pytest.mark.slow
def test_a_trained_bundle_fits_itself_to_other_data_but_a_pretrained_one_keeps_its_network(data, stacks, tmp_path):
    first = auto("unet", stacks, tmp_path / "first", width=4)
    again = record(auto(first, data, tmp_path / "again"))
    assert again["plan"]["patch_size"][0] > 1 and "own_slices" not in again["plan"]
    assert again["architecture"]["width"] == 4
    tuned = record(auto("unet", data, tmp_path / "tuned", pretrained=first))
    assert tuned["architecture"] == record(first)["architecture"] and tuned["plan"]["patch_size"][0] == 1


@pytest.mark.slow
def test_a_bundle_of_another_preset_can_be_tuned(data, trained, tmp_path):
    assert record(auto("conv", data, tmp_path, pretrained=trained))["parameters"] == record(trained)["parameters"]


@pytest.mark.slow
def test_a_user_s_own_network_gets_patches_that_it_takes(stacks, tmp_path):
    network = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": "$@plan.out_channels"}
    network |= {"channels": [4] * 6, "strides": [2] * 5, "norm": "batch"}
    patch = record(auto("conv", stacks, tmp_path, network_def=network))["plan"]["patch_size"]
    assert all(side % 32 == 0 for side in patch)


@pytest.mark.slow
def test_a_case_set_aside_that_cannot_be_predicted_does_not_cost_the_bundle(stacks, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise VoxmixError("the network's output is not finite")

    monkeypatch.setattr(tune_postprocessing, "_predict_each_way", fail)
    assert record(auto("unet", stacks, tmp_path, set_aside=0.25, width=4))["validation"]
    assert "has no say in the clean-up and the mirroring. the network's output" in capsys.readouterr().err


@pytest.mark.slow
def test_settings_of_prediction_do_not_change_the_training_cases_unnoticed(stacks, tmp_path):
    given, settings = {"mirror": False, "largest_component": False}, {"width": 4, "set_aside": 0.25}
    with stopped_at_first_checkpoint():
        auto("unet", stacks, tmp_path / "stopped", checkpoint_minutes=0, **settings)
    resumed = auto("unet", stacks, tmp_path / "stopped", **settings | given)
    assert same_weights(resumed, auto("unet", stacks, tmp_path / "whole", **settings))
    assert record(auto("unet", stacks, tmp_path / "all", width=4, **given))["identity"]["set_aside"] == 0


@pytest.mark.slow
def test_only_a_network_that_is_known_to_bear_them_gets_slices_and_larger_windows(stacks, tmp_path, capsys):
    network = {"_target_": "voxmix.nets.BaselineUNet", "out_channels": "$@plan.out_channels", "width": 2, "stages": 3}
    own = dry_run("conv", stacks, tmp_path / "run", capsys, network_def=network)
    assert "patch_size 1," not in own and "window_scale" not in own
    assert "window_scale" not in dry_run("unet", stacks, tmp_path / "run", capsys, layout="planned", width=2)


@pytest.mark.slow
def test_a_user_s_own_network_in_a_2d_bundle_keeps_patches_of_one_slice(stacks, tmp_path):
    network = {"_target_": "DynUNet", "spatial_dims": 3, "in_channels": 1, "out_channels": "$@plan.out_channels"}
    network |= {"kernel_size": [[1, 3, 3]] * 6, "strides": [1, *[[1, 2, 2]] * 5], "filters": [2] * 6}
    network |= {"upsample_kernel_size": [[1, 2, 2]] * 5, "norm_name": "batch"}
    patch = record(auto("utnet", stacks, tmp_path, network_def=network))["plan"]["patch_size"]
    assert patch[0] == 1 and patch[1] % 32 == patch[2] % 32 == 0


@pytest.mark.slow
def test_the_memory_limit_holds_for_the_step_that_is_really_taken(data, tmp_path, capsys):
    assert "GB on the CPU" in dry_run("unet", data, tmp_path / "run", capsys, memory_gb=4, max_steps=1000, width=2)
    with pytest.raises(VoxmixError, match=r"limit is 1 GB\. Lower batch_size"):
        dry_run("unet", data, tmp_path / "run", capsys, memory_gb=1, batch_size=2048)


@pytest.mark.slow
def test_scans_too_small_for_nnu_net_to_halve_still_get_a_network(tmp_path, capsys):
    for index in range(2):
        label = np.pad(np.ones((2, 2, 2), np.uint8), 2)
        image = label + np.random.default_rng(index).normal(size=label.shape)
        save(tmp_path / "data" / "images" / f"case{index}.nii.gz", image.astype(np.float32))
        save(tmp_path / "data" / "labels" / f"case{index}.nii.gz", label)
    assert "stages 2" in dry_run("unet", tmp_path / "data", tmp_path / "run", capsys, memory_gb=8)


@pytest.mark.slow
@pytest.mark.parametrize(("bundle", "given"), [("conv", {"strides": "fixed"}), ("unet", {"layout": "thesis"})])
def test_the_thesis_s_topology_can_be_asked_for(bundle, given, stacks, tmp_path):
    found = record(auto(bundle, stacks, tmp_path, width=4, **given))["architecture"]
    assert found["strides"] == found["kernels"] == "fixed"


@pytest.mark.slow
def test_a_dry_run_says_what_comes_from_the_pretrained_bundle(data, trained, tmp_path, capsys):
    printed = dry_run("conv", data, tmp_path / "run", capsys, pretrained=trained)
    assert "the pretrained bundle's" in printed and "as wide as" not in printed


@pytest.mark.parametrize(("slices", "deep"), [(1, 1), (3, 1), (16, 16)])
def test_scans_of_very_few_slices_get_patches_of_one(tmp_path, slices, deep):
    label = np.pad(np.ones((8, 8, slices), np.uint8), [(12, 12), (12, 12), (0, 0)])
    save(tmp_path / "images" / "case.nii.gz", label + np.float32(1), np.eye(4))
    save(tmp_path / "labels" / "case.nii.gz", label, np.eye(4))
    assert plan_short_run(Surveyor().all(find_cases(tmp_path).cases), 8).patch_size == [deep, 32, 32]


def test_no_organ_is_set_aside_whole_and_a_few_patients_are_all_trained_on(tmp_path):
    root = write_stacks(tmp_path, 8)
    for index in range(1, 8):
        path = root / "labelsTr" / f"case{index}.nii.gz"
        save(path, (load(path) == 1).astype(np.uint8), np.diag([1.5, 1.5, 10 - 2 * (index % 2), 1]))
    cases = find_cases(root).cases
    surveys = Surveyor().all(cases)
    assert cases_to_set_aside(cases, surveys, 1) == {f"case{index}" for index in range(1, 8)}
    assert cases_to_set_aside(cases, surveys, 0.1) == set()


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.7, 0.7, 2.5)])
def test_a_ball_is_as_wide_as_its_diameter(spacing):
    mm = (np.indices((60, 60, 60)).T - 29.5) * spacing
    label = (np.linalg.norm(mm, axis=-1).T < 15).astype(np.uint8)
    assert thinnest_organ([Volume(label, np.diag([*spacing, 1]))]) == pytest.approx(30, rel=0.03)


@pytest.mark.parametrize("turned", [0, 2])
def test_cases_that_lie_the_other_way_round_are_counted(tmp_path, turned):
    assert turned_share(Surveyor().all(find_cases(write_stacks(tmp_path, 10, turned)).cases)) == turned / 10


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("depth", [1, 4])
def test_a_turn_within_the_slices_equals_scipy_s(depth, order):
    random = np.random.default_rng(depth)
    image = ndimage.gaussian_filter(random.normal(size=(1, depth, 48, 48)), (0, 0, 2, 2)).astype(np.float32)
    sample = SamplePatchd([depth, 16, 16], [8, 1, 1], order=order, in_plane=True)
    cos, sin = 1.2 * np.cos(2), 1.2 * np.sin(2)
    matrix, centre = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]), np.array([depth - 1, 47, 47]) / 2
    offset = centre - matrix @ (np.array([depth - 1, 15, 15]) / 2)
    block = Block(image, (image[0] > 0).astype(np.uint8), np.column_stack([matrix, offset]))
    warped, (label,) = (part[0].numpy() for part in sample.warp(**stack_blocks([block], sample.patch_size)))
    expected = ndimage.affine_transform(image[0], matrix, offset, (depth, 16, 16), order=order, mode="nearest")
    assert np.abs(warped[0] - expected).max() < 2e-3
    share = ndimage.affine_transform((image[0] > 0) * 1.0, matrix, offset, (depth, 16, 16), order=1)
    assert np.array_equal(label, share > 0.5)


def test_a_window_grows_with_the_scan_up_to_its_limit():
    seen = []

    def network(windows):
        seen.append(tuple(windows.shape[2:]))
        return torch.cat([windows, -windows], 1)

    windows, image = SlidingWindows([1, 8, 8], window_scale=3), torch.randn(1, 1, 2, 20, 30)
    torch.testing.assert_close(windows(image, network)[:, :1], (2 * image).sigmoid())
    assert set(seen) == {(1, 20, 24)} and windows.passes((2, 20, 30)) == 4


def test_dice_by_sample_is_the_mean_of_each_sample_s_loss():
    torch.manual_seed(0)
    logits, label = torch.randn(3, 3, 4, 4, 4), torch.randint(3, (3, 1, 4, 4, 4))
    label[0] = 0
    alone = [DiceCrossEntropy()(one[None], own[None]) for one, own in zip(logits, label, strict=True)]
    torch.testing.assert_close(DiceCrossEntropy(batch_dice=False)(logits, label), torch.stack(alone).mean())


def test_a_dry_run_of_all_folds_describes_the_first(stacks, tmp_path, capsys):
    printed = dry_run("unet", stacks, tmp_path / "run", capsys, fold="each", width=4)
    assert "5 folds" in printed and "for 8 training cases" in printed


@pytest.mark.parametrize("bundle", ["unet", "conv"])
def test_the_shape_of_a_patch_does_not_change_the_network_but_in_runs_begun_earlier(bundle, data):
    def networks(**rules):
        changes = {"preset": "auto", "dataset_dir": data, "spacing": [2, 2, 2]}
        patches = [32, 32, 40], [24, 40, 48], [16, 48, 56], [96, 24, 16]
        configs = [open_workflow(bundle, "training", changes | {"patch_size": patch}).config for patch in patches]
        return {str(resolve(replace(read_request(config), **rules)).architecture) for config in configs}

    assert len(networks()) == 1 < len(networks(begun_by_0_5=True))


def test_the_spacing_grows_with_the_organs_without_a_jump(tmp_path):
    label = np.pad(np.ones((8, 8, 8), np.uint8), 12)
    save(tmp_path / "images" / "case.nii.gz", label + np.float32(1), np.eye(4))
    save(tmp_path / "labels" / "case.nii.gz", label, np.eye(4))
    surveys = Surveyor().all(find_cases(tmp_path).cases)
    sides = np.array([plan_short_run(surveys, width).spacing[0] for width in np.geomspace(10, 40, 140)])  # 1% apart
    assert sides[0] == 1 and sides[-1] == 3 and (sides[1:] / sides[:-1]).max() < 1.04


@pytest.mark.parametrize(
    ("changes", "rules", "on_device"),
    [
        ({}, {}, False),
        ({"patch_size": [4, 32, 32]}, {}, True),
        ({"patch_size": [1, 32, 32], "max_minutes": 600}, {}, True),
        ({}, {"begun_by_0_5": True}, True),
    ],
)
def test_a_gpu_augments_all_but_a_short_run_s_slices(changes, rules, on_device, stacks):
    given = {"preset": "auto", "dataset_dir": stacks, "max_minutes": 10, "memory_gb": 8} | changes
    request = replace(read_request(open_workflow("unet", "training", given).config), **rules)
    recipe = resolve(request)
    assert (
        choose(request, recipe.dataset, recipe.surveys, torch.device("cuda")).values["augment_on_device"] == on_device
    )
