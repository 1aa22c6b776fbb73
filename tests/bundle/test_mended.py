"""Settings that once missed their target, and records that once said something else than had run."""

import json
import re
import shlex
import shutil
import sys

import monai.bundle
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import SaveImaged

import voxmix
from helpers import (
    BUNDLES,
    blobs,
    flags,
    load,
    predict,
    record,
    same_weights,
    save,
    stopped_at_first_checkpoint,
    train,
)
from voxmix.bundle.launch import open_config
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.inference import runtime
from voxmix.nets.unets.compact import CompactUNet
from voxmix.planning.recipe import resolve
from voxmix.planning.request import read_request

pytestmark = pytest.mark.slow

AUTO = {"preset": "auto", "max_steps": 2, "monitor_batches": 0}
SEED = 2453050123
AFFINE = np.diag([1.5, 1.5, 2, 1])


@pytest.fixture(scope="module")
def compact(data, tmp_path_factory):
    return voxmix.train("unet", data, tmp_path_factory.mktemp("compact"), **AUTO, patch_size=[16, 16, 16], seed=SEED)


@pytest.fixture(scope="module")
def folds(data, tmp_path_factory):
    root, names = tmp_path_factory.mktemp("folds"), [f"smith{index}" for index in range(3)]
    splits = [{"train": [other for other in names if other != name], "val": [name]} for name in names[:2]]
    (root / "splits.json").write_text(json.dumps(splits))
    settings = AUTO | {"patch_size": [16, 16, 16], "fold": "each", "splits": root / "splits.json"}
    return voxmix.train("unet", data, root / "run", **settings)


@pytest.mark.parametrize(("settings", "window"), [({}, (18, 22, 20)), ({"window_scale": 1}, (16, 16, 16))])
@pytest.mark.parametrize("kind", ["ensemble", "folds"])
def test_window_scale_reaches_every_member(kind, settings, window, request, data, tmp_path, monkeypatch):
    bundle, seen = request.getfixturevalue("folds" if kind == "folds" else "compact"), {}
    if kind == "ensemble":
        settings = settings | {"ensemble": [shutil.copytree(bundle, tmp_path / "second")]}

    def watched(network, image, forward=CompactUNet.forward):
        seen.setdefault(network, set()).add(tuple(image.shape[2:]))
        return forward(network, image)

    monkeypatch.setattr(CompactUNet, "forward", watched)
    predict(bundle, data / "imagesTr" / "smith0.nii.gz", tmp_path / "masks", runtime="torch", **settings)
    assert list(seen.values()) == [{window}, {window}]


def test_a_copy_with_another_variant_trains_under_auto(compact, data, tmp_path):
    config = shutil.copytree(BUNDLES / "unet", tmp_path / "my_unet") / "configs" / "train.json"
    config.write_text(json.dumps(json.loads(config.read_text(encoding="utf-8")) | {"variant": "my_unet"}))
    run = voxmix.train(tmp_path / "my_unet", data, tmp_path / "run", **AUTO, patch_size=[16, 16, 16], seed=SEED)
    assert record(run)["variant"] == "my_unet" and same_weights(run, compact)


@pytest.fixture
def change_numerics(monkeypatch):
    """Call it after the code in question has run once, and so has been imported."""

    def change():
        other = voxmix.NUMERICS + 1
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "voxmix" and "NUMERICS" in vars(module):
                monkeypatch.setattr(module, "NUMERICS", other)

    return change


def test_other_numerics_stop_a_resume(change_numerics, data, tmp_path, capsys):
    with stopped_at_first_checkpoint():
        train("conv", data, tmp_path, checkpoint_minutes=0)
    change_numerics()
    with pytest.raises(VoxmixError, match="unfinished run that differs in the numerics of voxmix"):
        train("conv", data, tmp_path)
    train("conv", data, tmp_path, keep_old=True)
    assert "Resuming from step 1" in "".join(capsys.readouterr())


def test_other_numerics_outdate_masks(change_numerics, trained, data, tmp_path):
    def is_predicted():
        predict(trained, data / "imagesTr" / "smith0.nii.gz", tmp_path / "masks", status=tmp_path / "status.json")
        return json.loads((tmp_path / "status.json").read_text())["cases"][0]["new"]

    assert [is_predicted(), is_predicted()] == [True, False]
    change_numerics()
    assert [is_predicted(), is_predicted()] == [True, False]


def test_other_numerics_prepare_the_cases_anew(change_numerics, data, tmp_path):
    def folders():
        config = open_config("conv", "training", {"preset": "cpu", "dataset_dir": data, "cache_dir": tmp_path})
        resolve(read_request(config)).start().get("train#dataset").prepare()
        return len({path.parent for path in tmp_path.rglob("*.image.npy")})

    assert [folders(), folders()] == [1, 1]
    change_numerics()
    assert folders() == 2


def by_id(consumer, bundle, scan, settings):
    """The mask and the probabilities. Only tensors pass from one part to the next, as in MONAI Deploy and Label."""
    parser = monai.bundle.ConfigParser()
    parser.read_config(bundle / "configs" / "inference.json")
    parser.update({"bundle_root": str(bundle), **settings})
    before, after = (parser.get_parsed_content(name).transforms for name in ("preprocessing", "postprocessing"))
    item = {"image": str(scan)}
    if consumer == "deploy":
        item = {"image": MetaTensor(load(scan)[None].copy(), affine=AFFINE)}
        before = [step for step in before if "LoadImage" not in type(step).__name__]
    for step in before:
        item = step(item)
    network = parser.get_parsed_content("network").eval()
    network.load_state_dict(torch.load(bundle / "models" / "model.pt", weights_only=True))
    with torch.no_grad():
        item["pred"] = parser.get_parsed_content("inferer")(item["image"][None], network)[0]
    item["keep_probabilities"] = True
    for step in after:
        item = item if isinstance(step, SaveImaged) else step(item)
    return np.asarray(item["pred"][0]), np.moveaxis(item["probabilities"], 0, -1)


@pytest.mark.parametrize("consumer", ["deploy", "label"])
@pytest.mark.parametrize("name", ["organs", "locator", "runtime", "precision"])
def test_parts_that_are_built_by_id_heed_the_settings(name, consumer, trained, tmp_path, monkeypatch, capsys):
    if name == "runtime" and not runtime.openvino_version():
        pytest.skip("needs OpenVINO")
    if name == "precision":
        monkeypatch.setattr(runtime, "has_bfloat16", lambda: True)  # torch emulates it otherwise
    settings = {
        name: {"organs": ["cube"], "locator": str(trained), "runtime": "openvino", "precision": "bfloat16"}[name]
    }
    scan = save(tmp_path / "scan.nii.gz", blobs(0, (20, 160 if name == "locator" else 22, 18))[0])
    plain = {"runtime": "torch", "precision": "float32"}  # what "auto" chooses depends on the processor
    usual_mask, usual_probabilities = by_id(consumer, trained, scan, plain)
    mask, probabilities = by_id(consumer, trained, scan, plain | settings)
    assert ("OpenVINO" in "".join(capsys.readouterr())) == (name == "runtime")
    assert {*np.unique(usual_mask)} == {0, 1, 2}
    if name == "organs":
        np.testing.assert_array_equal(mask, usual_mask * (usual_mask == 2))
    else:
        assert not np.array_equal(probabilities, usual_probabilities)
    assert (
        main(["predict", *map(str, (trained, scan, tmp_path / "masks")), f"--{name}", *np.ravel(settings[name])]) == 0
    )
    np.testing.assert_array_equal(mask, load(tmp_path / "masks" / "scan.nii.gz"))


def test_the_model_card_says_what_ran(compact, data, tmp_path):
    card = (compact / "docs" / "README.md").read_text(encoding="utf-8")
    assert "a compact U-Net, trained with Muon" in card.partition("```")[0]
    assert "SGD" not in card and "plain U-Net" not in card
    assert f"seed {SEED}" in card
    plain = voxmix.train("unet", data, tmp_path, **AUTO | {"preset": "cpu"})
    assert "plain U-Net, trained with SGD" in (plain / "docs" / "README.md").read_text(encoding="utf-8")


def pretrain(name, data, out, *more):
    words = ["train", "swin_unetr_pretrain", str(data), str(out), *flags(**AUTO, encoder=name, batch_size=2), *more]
    assert main(words) == 0
    return out


def assert_same_network(run, scratch):
    for key in ("architecture", "parameters", "plan"):
        assert record(run)[key] == record(scratch)[key], key
    assert not same_weights(run, scratch)


@pytest.mark.parametrize("name", ["unet", "transformer"])
def test_fine_tuning_an_encoder_under_auto_builds_the_network_of_a_fresh_run(name, data, tmp_path):
    encoder, settings = pretrain(name, data, tmp_path / "encoder"), AUTO | {"fold": "all"}
    run = voxmix.train(name, data, tmp_path / "run", pretrained=encoder, **settings)
    assert_same_network(run, voxmix.train(name, data, tmp_path / "scratch", **settings))


@pytest.mark.parametrize(
    ("name", "first_flags", "patch_size"),
    [
        ("unet", ["--width=8"], "auto"),
        ("transformer", ["--width=16", "--depth=1"], "auto"),
        ("unet", [], [1, 64, 64]),
        ("transformer", [], [1, 64, 64]),
        ("transformer", ["--patch_size=32,32,32"], [48, 48, 12]),
    ],
    ids=["narrower unet", "narrower transformer", "unet on slices", "transformer on slices", "other strides"],
)
def test_another_networks_encoder_is_refused_with_flags_that_work(name, first_flags, patch_size, data, tmp_path):
    settings = AUTO | {"fold": "all", "patch_size": patch_size}
    other = pretrain(name, data, tmp_path / "other", *first_flags)
    with pytest.raises(VoxmixError, match="Pretrain with") as refusal:
        voxmix.train(name, data, tmp_path / "run", pretrained=other, **settings)
    advice = shlex.split(re.search(r"Pretrain with (.*?), or ", str(refusal.value))[1])
    encoder = pretrain(name, data, tmp_path / "encoder", *advice)
    run = voxmix.train(name, data, tmp_path / "run", pretrained=encoder, **settings)
    assert_same_network(run, voxmix.train(name, data, tmp_path / "scratch", **settings))
