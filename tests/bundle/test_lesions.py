"""What training decides for labels that may be lesions, and for the axes of a spacing."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import load, make_dataset, make_plan, record, save, stopped_at_first_checkpoint, train
from voxmix.bundle.launch import open_config, open_workflow, run_bundle
from voxmix.dataset.label_words import has_organ_name
from voxmix.errors import VoxmixError
from voxmix.image.pieces import find_pieces, keeping_spacings, surviving
from voxmix.image.resample import axis_matrices, resample_classes
from voxmix.image.volume import Volume
from voxmix.inference.postprocess import KeepLargestd
from voxmix.inference.preprocess import as_tensor
from voxmix.planning.recipe import resolve
from voxmix.planning.request import read_request
from voxmix.review.plausibility import mask_warnings
from voxmix.training import run as training_run
from voxmix.training import segmentation
from voxmix.training.losses import PartialLabels
from voxmix.training.run import prepare_recipe
from voxmix.training.tune_postprocessing import choices_to_try
from voxmix.transforms.prepare import IGNORED

AFFINE = np.diag([2.0, 2, 2, 1])
FIRST, BESIDE, APART, FAR = (
    np.s_[2:10, 2:10, 2:10],
    np.s_[10:16, 2:10, 2:10],
    np.s_[2:8, 14:20, 2:8],
    np.s_[2:6, 2:6, 40:44],
)
SMALL_UNET = {"preset": "auto", "fold": "all", "width": 4, "stages": 2, "max_steps": 2, "monitor_batches": 0}


def painted(*pieces, shape=(20, 22, 48)):
    label = np.zeros(shape, np.uint8)
    for value, box in pieces:
        label[box] = value
    return label


def write(root, labels, names, affine=AFFINE):
    for index, label in enumerate(labels):
        save(root / "images" / f"c{index}.nii", label * np.float32(100) + index + 1, affine)
        save(root / "labels" / f"c{index}.nii", label, affine)
    (root / "dataset.json").write_text(json.dumps({"modality": {"0": "MR"}, "labels": dict(enumerate(names, 1))}))
    return root


def recipe_for(data, **settings):
    return resolve(read_request(open_config("unet", "training", SMALL_UNET | {"dataset_dir": data} | settings)))


def cleaned(plan, mask, choice="auto"):
    return KeepLargestd(plan, choice)({"pred": as_tensor(Volume(mask[None], AFFINE))})["pred"].numpy()[0]


@pytest.mark.parametrize(
    ("names", "pieces", "organs"),
    [
        (["tumour"], [(1, FIRST)], []),
        (["label_1"], [(1, FIRST)], []),
        (["spleen"], [(1, FIRST)], [[1]]),
        (["a", "b"], [(1, FIRST), (2, BESIDE)], [[1, 2]]),
        (["a", "b"], [(1, FIRST), (2, APART)], []),
        (["GTVp", "oedema"], [(1, FIRST), (2, BESIDE)], []),
        (["NCR", "ET"], [(1, FIRST), (2, BESIDE)], []),
        (["liver_mets", "Liver"], [(1, FIRST), (2, BESIDE)], [[2]]),
        (["a", "b"], [(2, np.s_[:16, :16, :16]), (1, FIRST)], []),
        (["kidneys"], [(1, FIRST), (1, APART)], []),
    ],
)
def test_only_an_organ_loses_a_second_piece_whatever_the_trial_chooses(tmp_path, names, pieces, organs):
    recipe = recipe_for(write(tmp_path, [painted(*pieces)] * 10, names))
    assert list(recipe.plan.organs) == organs
    for choice in choices_to_try(recipe)["largest_component"]:
        assert cleaned(recipe.plan, painted(*pieces, (1, FAR)), choice)[FAR].all() == all(
            1 not in body for body in organs
        )


@pytest.mark.parametrize(
    "last", [[(1, FIRST), (2, BESIDE), (2, APART)], [(1, FIRST)], [(1, FIRST), (2, np.s_[10:11, 2:4, 2:4])]]
)
def test_one_case_in_five_with_a_second_piece_none_or_a_tiny_one_shows_a_lesion(tmp_path, last):
    labels = [painted((1, FIRST), (2, BESIDE))] * 4 + [painted(*last)]
    assert not recipe_for(write(tmp_path, labels, ["a", "b"])).plan.organs


@pytest.mark.parametrize(("split", "whole", "organs"), [(1, 1, [[1]]), (1, 0, []), (2, 0, []), (2, 2, [])])
def test_a_small_second_piece_in_one_case_of_two_leaves_an_organ_an_organ(tmp_path, split, whole, organs):
    labels = [painted((1, FIRST), (1, np.s_[2:5, 2:5, 40:43]))] * split + [painted((1, FIRST))] * whole
    assert list(recipe_for(write(tmp_path, labels, ["myocardium"])).plan.organs) == organs


def test_an_organ_s_name_says_nothing_else():
    organs = ["Femur_Head_L", "SpinalCord", "urinary bladder", "seminal_vesicles", "LUNGS", "vertebrae_L5", "Lens_R"]
    assert all(map(has_organ_name, organs))
    assert not any(map(has_organ_name, ["prostate_ca", "lung nodule", "left", "1", "brain_abnormality"]))


def test_an_organ_keeps_what_is_large_or_goes_on_from_it():
    plan = make_plan(organs=[[1, 2]])
    body = [(1, FIRST), (2, BESIDE)]
    half, onward = (1, np.s_[10:16, 10:16, 10:16]), (1, np.s_[2:5, 2:5, 18:30])
    for kept in ([*body, onward], [*body, half], [(1, FIRST), (2, FAR)]):
        np.testing.assert_array_equal(cleaned(plan, painted(*kept)), painted(*kept))
    look_alike, beside = (2, np.s_[10:18, 12:20, 30:38]), (1, np.s_[2:5, 14:17, 2:5])
    np.testing.assert_array_equal(cleaned(plan, painted(*body, beside, (1, np.s_[2:9, 2:9, 36:43]))), painted(*body))
    assert cleaned(plan, painted(*body, look_alike))[BESIDE].all()


@pytest.mark.parametrize("steps", [[[1], [2]], [[1, 2]]])
def test_nnunet_s_post_processing_spares_a_second_tumour(steps):
    plan = replace(make_plan(), label_names=["liver", "tumour"], clean_up=steps)
    kept = [(1, FIRST), (2, BESIDE), (2, FAR)]
    mask = painted(*kept, (1, APART), (2, np.s_[18, 20, 46]))
    np.testing.assert_array_equal(cleaned(plan, mask), painted(*kept))


def test_the_user_s_word_on_a_label_wins(tmp_path):
    plan, first = make_plan(organs=[[1]]), [(1, FIRST), (2, APART)]
    ball, cube = (1, FAR), (2, np.s_[12:18, 12:18, 30:36])
    for choice, left in (("Ball=no", [ball, cube]), ("cube=True", []), ({"ball": False, 2: True}, [ball])):
        setting = read_request(
            open_config("unet", "training", {"largest_component": choice})
        ).settings.largest_component
        np.testing.assert_array_equal(cleaned(plan, painted(*first, ball, cube), setting), painted(*first, *left))
    with pytest.raises(VoxmixError, match=r"bal.*ball"):
        KeepLargestd(plan, "bal=True")
    with pytest.raises(VoxmixError, match="liver=True,tumour=False"):
        read_request(open_config("unet", "training", {"largest_component": "ball"}))


@pytest.mark.parametrize(
    ("name", "settings", "locates"),
    [
        ("spleen", {}, True),
        ("tumour", {}, False),
        ("x", {"largest_component": "x=True"}, True),
        ("tumour", {"locator_steps": 100}, True),
    ],
)
def test_a_possible_lesion_is_searched_for_in_the_whole_body(tmp_path, monkeypatch, name, settings, locates):
    calls, data = [], write(tmp_path / "data", [painted((1, FIRST))] * 4, [name])
    monkeypatch.setattr(segmentation, "worth_locating", lambda *_: True)
    monkeypatch.setattr(segmentation, "train_locator", lambda *_, **options: calls.append(options))
    settings = {
        "preset": "cpu",
        "fold": "all",
        "width": 4,
        "dataset_dir": data,
        "output_dir": tmp_path / "run",
    } | settings
    workflow = open_workflow("unet", "training", settings)
    training_run.build_task(workflow, prepare_recipe(workflow)).prepare()
    assert bool(calls) == locates


@pytest.mark.parametrize("seed", range(20))
def test_a_piece_outlasts_the_spacing_that_is_said_to_keep_it(seed):
    random = np.random.default_rng(seed)
    spacing, shape = random.uniform(0.7, 2, 3), random.integers(40, 60, 3)
    offsets = (np.indices(shape).T - random.uniform(15, 25, 3)) / random.uniform(1.5, 6, 3)
    label = (np.linalg.norm(offsets, ord=random.choice([1, 2, np.inf]), axis=-1).T < 1).astype(np.uint8)
    kept_by = keeping_spacings(*find_pieces(label > 0), spacing)[0]
    resampled = resample_classes(
        label, axis_matrices(shape, np.ceil(shape * spacing / kept_by).astype(int), spacing, 1)
    )
    assert surviving(label, resampled, 1, 0.001)[:, 2].all()


def scattered(side, beside_a_large_one=False):
    """Eight cubes of ``side`` voxels, near the corners of a scan."""
    corners = [(x, y, z) for x in (3, 88) for y in (4, 87) for z in (2, 57)]
    pieces = [(1, tuple(slice(start, start + side) for start in corner)) for corner in corners]
    return painted(*pieces, *[(1, np.s_[30:60, 30:60, 20:44])] * beside_a_large_one, shape=(96, 96, 64))


@pytest.mark.parametrize(
    ("label", "name"),
    [(scattered(1), "label_1"), (scattered(2, True), "label_1"), (scattered(1), "bone")],
    ids=["single voxels", "beside a large one", "named after their site"],
)
def test_auto_keeps_a_spacing_that_keeps_every_lesion(tmp_path, label, name):
    data = write(tmp_path, [label] * 2, [name], np.eye(4))
    recipe, coarse = recipe_for(data), recipe_for(data, spacing=[3, 3, 3])
    for planned in (recipe, coarse):
        planned.cache.fill(planned.dataset.cases)
    assert recipe.cache.losses(recipe.dataset.cases) == "" and "lesions" in recipe.reasons["spacing"]
    assert "erase" in coarse.cache.losses(coarse.dataset.cases)


def test_a_crumb_beside_a_tumour_does_not_set_the_spacing(tmp_path):
    label = painted((1, np.s_[10:86, 10:86, 8:56]), (1, np.s_[87:89, 20:22, 20:22]), shape=(96, 96, 64))
    assert min(recipe_for(write(tmp_path, [label] * 2, ["tumour"], np.eye(4))).plan.spacing) > 2


@pytest.mark.parametrize(
    ("sar", "given", "axes"),
    [
        ([3.27, 5.47, 5.47], [3.27, 5.47, 5.47], "SAR"),
        ([1, 5, 1.2], [1, 5, 1.2], "ASR"),
        ([1, 1.2, 5], [1, 1.2, 5], "RSA"),
        ([1, 1.2, 5], [5, 1, 1.2], "RSA"),
    ],
)
def test_a_spacing_lands_on_its_axes_and_the_dry_run_names_them(tmp_path, capsys, sar, given, axes):
    data = write(tmp_path / "data", [painted((1, FIRST))] * 2, ["tumour"], np.diag([*sar[::-1], 1]))
    settings = {"spacing": given, "patch_size": [16, 24, 24] if given[0] == 5 else [8 if mm == 5 else 16 for mm in sar]}
    plan = recipe_for(data, **settings).plan
    assert plan.axes == axes and dict(zip(axes, plan.spacing, strict=True)) == dict(zip("SAR", sar, strict=True))
    assert plan.patch_size[0] == min(plan.patch_size)
    run_bundle("training", "unet", data, tmp_path / "run", dry_run=True, **SMALL_UNET, **settings)
    said = capsys.readouterr().out
    assert (
        f"superior {plan.patch_size[axes.index('S')]} × {sar[0]} mm" in said and "confident pieces stay: tumour" in said
    )


@pytest.mark.slow
def test_a_run_that_an_earlier_release_planned_otherwise_goes_on(tmp_path, monkeypatch, capsys):
    data = write(tmp_path / "data", [scattered(1)] * 2, ["tumour"], np.diag([5.47, 5.47, 3.27, 1]))
    with monkeypatch.context() as earlier, stopped_at_first_checkpoint():
        earlier.setattr(training_run, "read_request", lambda config: replace(read_request(config), begun_earlier=True))
        run_bundle("training", "unet", data, tmp_path / "run", checkpoint_minutes=0, **SMALL_UNET)
    for expected in ("Resuming from step 1", "has already finished"):
        run_bundle("training", "unet", data, tmp_path / "run", **SMALL_UNET)
        assert expected in capsys.readouterr().err
    plan = record(tmp_path / "run")["plan"]
    assert plan["axes"] == "ASR" and min(plan["spacing"]) > 6


@pytest.mark.parametrize(
    ("single_piece", "training", "warns"),
    [([], {}, True), ([1], {}, True), ([], {"gap_mm": {"1": 5}}, True), ([], {"gap_mm": {"1": 150}}, False)],
)
def test_a_mandible_with_a_gap_of_198_mm_gets_a_warning(single_piece, training, warns):
    mask = Volume(painted((1, FIRST), (1, np.s_[4:5, 4:5, 109:110]), shape=(12, 12, 112)), AFFINE)
    plan = make_plan(label_values=[1], label_names=["mandible"], single_piece=single_piece)
    warnings = mask_warnings(mask, Volume(mask.array[None], AFFINE), plan, training)
    assert ["mandible has a gap of 198 mm" in warning for warning in warnings] == [True] * warns


@pytest.mark.parametrize("place", [0, 2])
def test_empty_folds_do_not_stop_the_one_that_is_trained(tmp_path, place):
    data, folds = write(tmp_path / "data", [painted((1, FIRST))] * 6, ["tumour"]), [{"train": [], "val": []}] * 4
    folds.insert(place, {"train": ["c0", "c1", "c2", "c3"], "val": ["c4", "c5"]})
    (splits := tmp_path / "splits.json").write_text(json.dumps(folds))
    assert [item["case"] for item in recipe_for(data, splits=splits, fold=place).data] == ["c0", "c1", "c2", "c3"]
    with pytest.raises(VoxmixError, match="fold 1 has no case to train on" if place else "has 1 fold"):
        train("conv", data, tmp_path / "run", splits=splits, fold=1)


@pytest.mark.parametrize("where", ["loss", "loss#loss"])
@pytest.mark.parametrize("name", ["DiceCELoss", "DiceFocalLoss", "TverskyLoss", "GeneralizedDiceLoss"])
def test_a_stock_loss_learns_nothing_from_what_nobody_drew(tmp_path, where, name):
    settings = {"preset": "cpu", "width": 4, "fold": "all", "dataset_dir": make_dataset(tmp_path / "data", 2)}
    settings |= {"output_dir": tmp_path / "run", where: {"_target_": name, "to_onehot_y": True, "softmax": True}}
    workflow = open_workflow("unet", "training", settings)
    prepare_recipe(workflow)
    loss, random = workflow.get("train#trainer").loss_function, torch.Generator().manual_seed(0)
    logits = torch.randn(1, 3, 4, 4, 4, generator=random, requires_grad=True)
    label = torch.randint(2, (1, 1, 4, 4, 4), generator=random)
    label[:, :, 0] = IGNORED
    target = PartialLabels(label, torch.tensor([[True, True, False]]))
    loss(logits, target).backward()
    assert not logits.grad[:, :, 0].any() and logits.grad[:, :, 1:].all()
    torch.testing.assert_close(loss(logits[:, [2, 1, 0]], target), loss(logits, target))  # as good as the background


@pytest.mark.parametrize(
    "change",
    [
        {"train#trainer#prepare_batch": "$monai.engines.default_prepare_batch"},
        {"train#trainer#loss_function": {"_target_": "DiceLoss", "to_onehot_y": True, "softmax": True}},
    ],
)
def test_a_trainer_that_would_learn_them_as_background_is_refused(tmp_path, change):
    data = make_dataset(tmp_path / "data", 3)
    (data / "cases.csv").write_text("case,not_contoured\nsmith0,\nsmith1,cube\nsmith2,\n")
    save(path := data / "labelsTr" / "smith1.nii.gz", load(path) % 2)
    with pytest.raises(VoxmixError, match="would learn as background"):
        train("conv", data, tmp_path / "run", fold="all", **change)
