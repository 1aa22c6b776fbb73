"""nnU-Net's region labels, from dataset.json to the scores."""

import json

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

import voxmix
from helpers import BUNDLES, blobs, evaluate, load, make_plan, predict, record, rows, save, train
from layouts import save_segments
from voxmix.cli import main
from voxmix.dataset.cases import Case
from voxmix.dataset.description import read_description
from voxmix.dataset.layouts import find_cases
from voxmix.errors import VoxmixError
from voxmix.image.volume import Volume
from voxmix.inference.postprocess import KeepLargestd
from voxmix.inference.preprocess import as_tensor
from voxmix.nets.outputs import class_probabilities, class_scores
from voxmix.zoo.networks import SEGMENTERS

KITS = {"kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2}, [1, 3, 2]
APART = {"kidney #1": [1, 4], "liver": [2, 7], "cyst": 4, "$tumor": [7]}, [1, 2, 4, 7]
SYSTEMS = {
    "nested": KITS,
    "apart": APART,
    "a union of two": ({"lungs": [1, 2], "left": 1, "right": 2}, [1, 1, 2]),
    "two values merged": ({"liver": [1, 2], "spleen": 3}, [2, 3]),
}
ONE_VOXEL = {"_target_": "torch.nn.Conv3d", "in_channels": 4, "out_channels": "$@plan.out_channels", "kernel_size": 1}


def describe(root, labels, order, **more):
    root.mkdir(exist_ok=True)
    content = {"labels": {"background": 0, **labels}, "regions_class_order": order, **more}
    (root / "dataset.json").write_text(json.dumps(content))
    return read_description(root / "dataset.json")


def plan_of(described):
    values, names = zip(*described.labels.items(), strict=True)
    return make_plan(
        label_values=values, label_names=names, regions=described.regions, region_order=described.region_order
    )


def write(root, count, labels, order):
    """Slabs of each value, which the scan's channels show one each, and a corner that nobody has annotated."""
    values = describe(root, {**labels, "ignore": 9}, order).labels
    for index in range(count):
        label = np.zeros((20, 16, 16), np.uint8)
        for at, value in enumerate(values):
            label[2 + 4 * at : 6 + 4 * at, 2 : 10 + index, 2:14] = value
        image = np.random.default_rng(index).normal(0, 0.01, (*label.shape, 4)).astype(np.float32)
        image[..., : len(values)] += label[..., None] == list(values)
        label[:, :4, :4] = 9
        save(root / "imagesTr" / f"p{index}.nii.gz", image)
        save(root / "labelsTr" / f"p{index}.nii.gz", label)
    return root


def region_dice(found, drawn, labels):
    pairs = [[np.isin(side[drawn != 9], values) for side in (found, drawn)] for values in labels.values()]
    return [2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) for ours, theirs in pairs]


def test_a_value_is_not_named_as_if_it_were_its_whole_region(tmp_path):
    described = describe(tmp_path, *KITS)
    assert described.labels == {1: "rest of kidney", 2: "tumor", 3: "rest of masses"}
    assert list(described.regions.items()) == [("kidney", [1, 2, 3]), ("masses", [2, 3]), ("tumor", [2])]
    assert describe(tmp_path, {"liver": [1, 2]}, [1]).labels == {1: "part 1 of liver", 2: "part 2 of liver"}


@pytest.mark.parametrize(
    ("labels", "order", "cause"),
    [
        (KITS[0], None, "regions_class_order is missing.*kidney, masses, tumor"),
        (KITS[0], [1, 3], "one value of each region"),
        (KITS[0], [1, 2, 3], "one value of each region"),
        ({"a": [0, 1]}, [1], "in no region"),
        ({"a": [1, 2.5]}, [1], "whole numbers"),
        ({"a": [1, 2], "b": []}, [1, 2], "whole numbers"),
        ({"a": [1, 2], "b": [2, 1]}, [1, 2], "repeats"),
        ({"a": [1, 2], "ignore": 2}, [1], "both an organ and"),
    ],
)
def test_faulty_regions_are_refused(tmp_path, labels, order, cause):
    with pytest.raises(VoxmixError, match=f"dataset.json: .*{cause}"):
        describe(tmp_path, labels, order)


@pytest.mark.parametrize("system", SYSTEMS)
def test_maps_that_agree_give_the_mask_that_painting_them_in_order_gives(tmp_path, system):
    (labels, order), random = SYSTEMS[system], np.random.default_rng(0)
    plan = plan_of(describe(tmp_path, labels, order))
    values = np.array([0, *plan.label_values])
    inside = np.stack([np.isin(np.repeat(values, 200), members) for members in labels.values()])
    maps = 0.5 + np.where(inside, 1, -1) * random.uniform(0.01, 0.49, inside.shape)
    painted = np.zeros(inside.shape[1], int)
    for chances, value in zip(maps, order, strict=True):
        painted[chances > 0.5] = value
    scores = class_scores(torch.from_numpy(maps).logit()[None], plan.region_classes)[0].numpy()
    assert np.array_equal(values[scores.argmax(0)], painted)
    np.testing.assert_allclose(class_probabilities(scores, plan.region_classes).sum(0), 1, atol=1e-6)
    sure = class_scores(torch.from_numpy(inside * 40.0 - 20)[None], plan.region_classes)[0].numpy()
    np.testing.assert_allclose(class_probabilities(sure, plan.region_classes), values[:, None] == painted, atol=1e-6)


def test_a_nested_value_has_its_region_s_probability_less_the_next_one_s():
    regions = [[1, 2, 3], [2, 3], [2]]
    scores = class_scores(torch.tensor([[[0.9], [0.6], [0.2]]]).logit(), regions)[0].numpy()
    assert class_probabilities(scores, regions).ravel() == pytest.approx([0.1, 0.3, 0.2, 0.4], abs=1e-6)


def test_the_largest_piece_is_kept_of_each_organ_with_what_lies_in_it(tmp_path):
    mask = np.array([1, 4, 1, 0, 4, 0, 2, 7, 2, 2, 0, 2], np.uint8).reshape(1, -1, 1, 1)
    kept = KeepLargestd(plan_of(describe(tmp_path, *APART)), True)({"pred": as_tensor(Volume(mask, np.eye(4)))})
    assert kept["pred"].ravel().tolist() == [1, 4, 1, 0, 0, 0, 2, 7, 2, 2, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
def test_check_passes_and_score_gives_a_row_per_region(tmp_path, system, capsys):
    labels, data = SYSTEMS[system][0], write(tmp_path / "data", 1, *SYSTEMS[system])
    assert main(["check", str(data)]) == 0 and "0 error(s), 0 warning(s)" in capsys.readouterr().out
    drawn = load(data / "labelsTr" / "p0.nii.gz")
    save(tmp_path / "pred" / "p0.nii.gz", found := np.roll(drawn % 9, (1, 1), axis=(0, 1)))
    assert main(["score", str(tmp_path / "pred"), str(data), str(tmp_path / "out")]) == 0
    table = rows(tmp_path / "out" / "cases.csv")
    assert [row["organ"] for row in table] == list(labels)
    assert [float(row["dice"]) for row in table] == pytest.approx(region_dice(found, drawn, labels), abs=1e-5)


@pytest.mark.parametrize("layered", [False, True])
def test_a_region_that_fills_the_one_round_it_is_kept(tmp_path, layered):
    """Without a cyst, the masses are the tumour."""
    drawn, label = blobs(0)[1], tmp_path / "labels" / "p0"
    masks = {name: np.isin(drawn, values) for name, values in KITS[0].items()}
    if layered:
        save_segments(label.with_suffix(".seg.nrrd"), masks, layered=True)
    for name, mask in {} if layered else masks.items():
        save(label / f"{name}.nii.gz", mask.astype(np.uint8))
    save(tmp_path / "images" / "p0.nii.gz", blobs(0)[0])
    describe(tmp_path, *KITS)
    (case,) = find_cases(tmp_path).cases
    assert np.array_equal(Case.from_item(case.to_item()).read_label().array, drawn)


@pytest.mark.parametrize("cyst", [3, 1])
def test_a_prediction_may_be_one_mask_per_region(tmp_path, cyst):
    drawn = load(path := write(tmp_path / "data", 1, *KITS) / "labelsTr" / "p0.nii.gz")
    drawn[drawn == 3] = cyst
    save(path, drawn)
    for name, values in KITS[0].items():
        save(tmp_path / "pred" / "p0" / f"{name}.nii.gz", np.isin(drawn, values).astype(np.uint8))
    assert main(["score", *(str(tmp_path / name) for name in ("pred", "data", "out"))]) == 0
    assert [row["dice"] for row in rows(tmp_path / "out" / "cases.csv")] == ["1.0"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("system", ["nested", "apart"])
def test_regions_are_learnt_predicted_in_the_data_s_values_and_scored(tmp_path, system):
    labels, data = SYSTEMS[system][0], write(tmp_path / "data", 5, *SYSTEMS[system])
    bundle = train("conv", data, tmp_path / "run", network_def=ONE_VOXEL, learning_rate=0.5, max_steps=60, augment=0)
    assert max(entry.get("val_dice", 0) for entry in record(bundle)["history"]) > 0.99
    scores = evaluate(bundle, data, tmp_path / "scores")
    name = f"{scores[0]['case']}.nii.gz"
    found = load(predict(bundle, data / "imagesTr" / name, tmp_path / "masks") / name)
    drawn = load(data / "labelsTr" / name)
    assert np.array_equal(found[drawn != 9], drawn[drawn != 9])
    assert [(row["organ"], row["dice"]) for row in scores] == [(region, "1.0") for region in labels]
    assert main(["score", str(tmp_path / "masks" / name), str(data), str(tmp_path / "again")]) == 0
    assert rows(tmp_path / "again" / "cases.csv") == scores
    assert f"It segments {next(iter(labels))}, " in (bundle / "docs" / "README.md").read_text()

    both = voxmix.load(bundle, ensemble=[bundle]).predict(data / "imagesTr" / name, probabilities=True)
    assert np.array_equal(both.mask, found)
    assert np.array_equal(np.array([0, *both.labels])[both.probabilities.argmax(0)], found)


@pytest.mark.slow
@pytest.mark.parametrize("variant", SEGMENTERS)
def test_every_bundle_s_loss_and_inferers_follow_the_plan_s_regions(tmp_path, variant):
    plan, label = plan_of(describe(tmp_path, *KITS)), torch.arange(4).view(1, 1, 1, 1, 4)
    perfect = torch.tensor([[0, 1, 1, 1], [0, 0, 1, 1], [0, 0, 1, 0]]).view(1, 3, 1, 1, 4) * 60.0 - 30
    train, infer = (
        json.loads((BUNDLES / variant / "configs" / f"{stem}.json").read_text()) for stem in ("train", "inference")
    )
    given = {"package": 0, "recipe": 0, "plan": plan, "batch_dice": train["batch_dice"]}
    parser = ConfigParser({name: train[name] for name in train if name.endswith("loss")} | given)
    loss = parser.get_parsed_content("loss")
    assert loss(perfect, label).item() == pytest.approx(-loss.weights[0], abs=1e-4)
    assert train["validate"]["inferer"]["regions"] == infer["inferer"]["regions"] == "$@plan.region_classes"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("loss", {"loss": {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True}}),
        ("loss", {"loss#loss#regions": []}),
        ("inferer", {"validate#inferer#regions": []}),
    ],
)
def test_a_config_that_would_take_regions_for_classes_is_refused(tmp_path, part, change):
    data = write(tmp_path / "data", 1, *SYSTEMS["a union of two"])
    with pytest.raises(VoxmixError, match=f"regions, but this config's {part} is for classes"):
        train("conv", data, tmp_path / "run", fold="all", **change)
