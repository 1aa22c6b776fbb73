"""What a user of MONAI's zoo does with a bundle: copy it, read it, edit it, override it, and train it again."""

import json
import pydoc
import shutil

import monai.bundle
import pytest
import torch
from monai.fl.client import MonaiAlgo
from monai.losses import DiceCELoss

import voxmix
from helpers import BUNDLES, blobs, load, make_dataset, predict, record, same_weights, save
from voxmix import parts
from voxmix.bundle import catalog
from voxmix.bundle.launch import open_config
from voxmix.config.settings import PRESET
from voxmix.config.tree import part, target, walk
from voxmix.errors import VoxmixError
from voxmix.training.run import prepare_recipe

NAMES = sorted(path.parents[1].name for path in BUNDLES.glob("*/configs/train.json"))
SMALL = {"patch_size": [16, 16, 16], "embed_width": 8, "width": 8, "stages": 2, "depth": 1, "num_workers": 0}
BRIEF = {"max_steps": 2, "monitor_batches": 0, "fold": "all"}


def read(bundle, stem="train"):
    return json.loads((bundle / "configs" / f"{stem}.json").read_text(encoding="utf-8"))


def edited(name, folder, changes):
    """A copy of a shipped bundle, with ``changes`` written into its train.json."""
    shutil.copytree(BUNDLES / name, folder)
    tree = read(folder)
    for key, value in changes.items():
        parent, _, last = key.rpartition("#")
        node = part(tree, parent) if parent else tree
        node[int(last) if isinstance(node, list) else last] = value
    (folder / "configs" / "train.json").write_text(json.dumps(tree, indent=2))
    return folder


@pytest.fixture
def build(data, tmp_path):
    """Gives the parts of a training by their ids."""

    def start(bundle, **settings):
        folders = {"dataset_dir": data, "output_dir": tmp_path / "run"}
        workflow = open_config(bundle, "training", folders | settings).start()
        prepare_recipe(workflow)
        return workflow.get

    return start


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["cpu", "auto"])
@pytest.mark.parametrize("name", ["transformer", "unet", "segresnet"])
def test_a_renamed_copy_needs_no_shipped_bundle(name, preset, data, tmp_path, monkeypatch):
    original = voxmix.train(name, data, tmp_path / "original", preset=preset, **BRIEF)
    mine = edited(name, tmp_path / "mine", {"variant": "mine"})
    monkeypatch.setattr(catalog.shipped, "__code__", (lambda: {}).__code__)  # for all who have imported it
    with pytest.raises(VoxmixError):
        catalog.find_bundle(name)
    run = voxmix.train(mine, data, tmp_path / "run", preset=preset, **BRIEF)
    assert record(run)["variant"] == "mine" and same_weights(run, original)
    masks = predict(run, data / "imagesTr" / "smith0.nii.gz", tmp_path / "masks")
    assert load(masks / "smith0.nii.gz").shape == blobs(0)[1].shape


@pytest.mark.parametrize("preset", ["thesis", "cpu", "auto"])
@pytest.mark.parametrize("name", ["transformer", "unet"])
def test_an_edited_rate_wins_under_every_preset(name, preset, build, tmp_path):
    get = build(edited(name, tmp_path / "mine", {"learning_rate": 0.0123}), preset=preset, width=6, stages=3)
    assert get("optimizer").param_groups[0]["lr"] == 0.0123


def test_an_edit_of_a_preset_acts_under_that_preset_alone(build, tmp_path):
    mine = edited("conv", tmp_path / "mine", {"presets#cpu#learning_rate": 0.0123, "presets#cpu#momentum": 0.5})
    cpu, thesis = (build(mine, preset=preset, **SMALL)("optimizer").param_groups[0] for preset in ("cpu", "thesis"))
    assert (cpu["lr"], cpu["betas"][0]) == (0.0123, 0.5)
    assert (thesis["lr"], thesis["betas"][0]) == (1e-5, 0.9)


@pytest.mark.parametrize("name", ["transformer", "unet"])
def test_edits_of_the_preset_auto_overrule_the_planner(name, build, tmp_path):
    values = {"batch_size": 5, "patch_size": [8, 16, 16], "foreground_share": 0.1}
    mine = edited(name, tmp_path / "mine", {f"presets#auto#{key}": value for key, value in values.items()})
    get = build(mine, preset="auto")
    assert next(get("train#dataloader"))["image"].shape == (5, 1, 8, 16, 16)
    on_an_organ = [get("train#dataset").source(number)[0]["foreground"] for number in range(200)]
    assert 10 <= sum(on_an_organ) <= 40


@pytest.mark.slow
def test_an_edited_loss_is_what_trains(build, data, tmp_path):
    arguments = {"to_onehot_y": True, "softmax": True, "lambda_ce": 3}
    mine, settings = edited("conv", tmp_path / "mine", {"loss": {"_target_": "DiceCELoss", **arguments}}), SMALL | BRIEF
    get = build(mine, preset="cpu", **settings)
    trainer = get("train#trainer")
    batch = next(trainer.data_loader)
    image, goal = trainer.prepare_batch(batch, "cpu")
    logits = torch.randn(len(image), 3, *image.shape[2:])
    torch.testing.assert_close(trainer.loss_function(logits, goal), DiceCELoss(**arguments)(logits, batch["label"]))
    runs = [
        voxmix.train(bundle, data, tmp_path / out, preset="cpu", **settings)
        for bundle, out in ((mine, "a"), ("conv", "b"))
    ]
    assert not same_weights(*runs) and target(read(runs[0])["loss"]) == "DiceCELoss"


def test_an_edited_transform_reaches_the_patches(build, tmp_path):
    shift = {"_target_": "ShiftIntensityd", "keys": "image", "offset": 100}
    mine = edited("conv", tmp_path / "mine", {"train#preprocessing#transforms#1": shift})
    plain = {"preset": "cpu", "augment": 0, "mirror_axes": "none"}
    before, after = (next(build(bundle, **plain)("train#dataloader")) for bundle in ("conv", mine))
    torch.testing.assert_close(after["image"], before["image"] + 100)


def by_voxmix(bundle, settings, tmp_path):
    voxmix.train(bundle, settings.pop("dataset_dir"), settings.pop("output_dir"), **settings)


def by_flags(bundle, settings, tmp_path):
    monai.bundle.run(config_file=str(bundle / "configs" / "train.json"), **settings)


def by_overlay(bundle, settings, tmp_path):
    (tmp_path / "overlay.json").write_text(json.dumps(settings))
    monai.bundle.run(config_file=[str(bundle / "configs" / "train.json"), str(tmp_path / "overlay.json")])


def by_args_file(bundle, settings, tmp_path):
    (tmp_path / "args.json").write_text(json.dumps(settings | {"config_file": str(bundle / "configs" / "train.json")}))
    monai.bundle.run(args_file=str(tmp_path / "args.json"))


#: The preset, a flag that repeats the top-level value, and the batch and the optimiser that must follow.
REPEATS = [
    ("cpu", {"batch_size": 4}, (4, "AdamW")),
    ("auto", {"muon": False}, (2, "AdamW")),
    ("auto", {}, (2, "Muon")),
]


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "flag", "expected"), REPEATS)
@pytest.mark.parametrize("launch", [by_voxmix, by_flags, by_overlay, by_args_file])
def test_a_flag_that_repeats_the_top_level_value_wins(launch, preset, flag, expected, data, tmp_path):
    assert flag.items() <= read(BUNDLES / "conv").items()
    folders = {"dataset_dir": str(data), "output_dir": str(tmp_path / "run")}
    launch(BUNDLES / "conv", SMALL | BRIEF | folders | flag | {"preset": preset}, tmp_path)
    built = record(tmp_path / "run")["built"]
    assert (built["batch_size"], built["optimiser"]) == expected


@pytest.mark.parametrize(("preset", "flag", "expected"), REPEATS)
def test_it_wins_in_monai_algo_too(preset, flag, expected, data, tmp_path):
    settings = SMALL | flag | {"preset": preset, "dataset_dir": str(data), "output_dir": str(tmp_path)}
    client = MonaiAlgo(str(BUNDLES / "conv"), train_kwargs=dict(settings), eval_kwargs=dict(settings))
    client.initialize()
    assert (len(next(client.trainer.data_loader)["image"]), type(client.trainer.optimizer).__name__) == expected
    client.finalize()


def test_the_transformer_has_few_expressions():
    assert (BUNDLES / "transformer" / "configs" / "train.json").read_text(encoding="utf-8").count("$") <= 40


@pytest.mark.parametrize("name", NAMES)
def test_presets_hold_only_differences(name):
    tree = read(BUNDLES / name)
    for preset in tree["presets"].keys() - {"_desc_"}:
        # Under the preset auto, that word hands a setting to the planner, whatever stands above.
        values = {key: value for key, value in tree["presets"][preset].items() if not preset == value == "auto"}
        assert not [key for key, value in values.items() if value == tree[key]], preset


@pytest.mark.parametrize("name", NAMES)
def test_the_main_parts_describe_themselves(name):
    train, inference = read(BUNDLES / name), read(BUNDLES / name, "inference")
    assert train["_desc_"]
    for key in ("network_def", "loss", "optimizer", "presets", "train#preprocessing", "train#trainer"):
        assert part(train, f"{key}#_desc_"), key
    for key in {"plan", "network_def", "preprocessing", "inferer", "postprocessing"} & inference.keys():
        assert part(inference, f"{key}#_desc_"), key


@pytest.mark.parametrize("name", NAMES)
def test_targets_are_public_names(name):
    trees = [read(BUNDLES / name, path.stem) for path in (BUNDLES / name / "configs").glob("*.json")]
    for path in {target(node) for node in walk(trees) if "voxmix" in target(node)}:
        module, _, last = path.rpartition(".")
        if path != "voxmix.bundle.guard.require":
            assert module in (parts.__name__, "voxmix.nets", "voxmix.nets.published"), path
            assert last in pydoc.locate(module).__all__, path
        assert callable(pydoc.locate(path)), path


GIVEN = {"patch_size": [8, 16, 24], "learning_rate": 0.0123}


@pytest.fixture(scope="module", params=["cpu", "auto"])
def run(request, data, tmp_path_factory):
    return voxmix.train("transformer", data, tmp_path_factory.mktemp("run"), preset=request.param, **GIVEN, **BRIEF)


@pytest.mark.slow
def test_a_trained_bundle_holds_the_values_that_ran(run):
    train, inference, ran = read(run), read(run, "inference"), record(run)
    for name in ("learning_rate", "weight_decay", "momentum", "beta2", "batch_size", "warmup"):
        assert train[name] == ran["built"][name], name
    assert train["learning_rate"] == 0.0123 and train["muon"] == (ran["built"]["optimiser"] == "Muon")
    for name, value in ran["architecture"].items():
        assert train[name] == inference["network_def"][name] == value, name
    # The clean-up "auto" is a rule that prediction follows, and the plan holds the window of CT.
    assert {name for name in PRESET if train.get(name) == "auto"} <= {"largest_component", "ct_window"}
    for tree, plan in ((train, train["stored_plan"]), (inference, inference["plan"])):
        assert plan["spacing"] == ran["plan"]["spacing"]
        assert [node for node in walk(tree) if node == GIVEN["patch_size"]] == [plan["patch_size"]]


@pytest.mark.slow
def test_training_again_refits_what_was_auto_and_keeps_what_was_given(run, tmp_path):
    other = make_dataset(tmp_path / "other", 4, first_seed=20)
    for path in other.glob("*Tr/*"):
        save(path, load(path) * (2 if path.parent.name == "imagesTr" else 1), torch.eye(4).numpy())
    before, again = record(run), record(voxmix.train(run, other, tmp_path / "again", max_steps=2))
    fresh = voxmix.train("transformer", other, tmp_path / "fresh", preset=before["preset"], **GIVEN, **BRIEF)
    assert again["plan"] == record(fresh)["plan"]
    assert all(again["plan"][name] != before["plan"][name] for name in ("spacing", "intensity"))
    assert (again["plan"]["patch_size"], again["built"]["learning_rate"]) == tuple(GIVEN.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "unet"])
def test_training_again_under_auto_on_the_same_data_repeats_the_weights(name, data, tmp_path):
    first = voxmix.train(name, data, tmp_path / "first", preset="auto", max_steps=2)
    assert same_weights(first, voxmix.train(first, data, tmp_path / "second", max_steps=2))
