import json
import shutil
import tempfile
import zipfile

import numpy as np
import pytest
import torch
from monai.networks.nets import SwinUNETR

from exports import enhance, write_scan, zipped
from helpers import (
    blobs,
    make_dataset,
    predict,
    record,
    rows,
    same_weights,
    save,
    stopped_at_first_checkpoint,
    weights,
)
from voxmix.bundle.launch import open_config, open_workflow, plain_errors, run_bundle
from voxmix.bundle.pack import pack
from voxmix.errors import VoxmixError
from voxmix.planning.recipe import resolve
from voxmix.planning.request import read_request
from voxmix.training.run import prepare_recipe

SMALL = {"preset": "cpu", "batch_size": 2, "monitor_batches": 1, "steps_per_epoch": 2, "max_steps": 3}


def pretrain(scans, out, **settings):
    run_bundle("training", "swin_unetr_pretrain", scans, out, **SMALL | settings)
    return out


def started(bundle, data, **settings):
    """The network with which training would begin, and its plan."""
    with tempfile.TemporaryDirectory() as out, plain_errors():
        given = {"preset": "cpu", "dataset_dir": data, "output_dir": out, **settings}
        workflow = open_workflow(bundle, "training", given)
        plan = prepare_recipe(workflow).plan
        return workflow.get("network"), plan


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("unlabelled"), 4, first_seed=100) / "imagesTr"


@pytest.fixture(scope="module")
def pretrained(scans, tmp_path_factory):
    return pretrain(scans, tmp_path_factory.mktemp("pretrained") / "run")


@pytest.mark.slow
def test_it_logs_each_loss_draws_slices_and_keeps_them_out_of_the_zip(pretrained, tmp_path):
    entry = record(pretrained)["history"][0]
    tasks = ("inpainting", "rotation", "contrast")
    for side in ("", "val_"):
        assert entry[f"{side}loss"] == pytest.approx(sum(entry[side + task] for task in tasks), abs=1e-5)
    assert record(pretrained)["plan"]["intensity"] == [{"low": -1000, "high": 1000, "mean": -1000, "std": 2000}]
    assert (pretrained / "logs" / "restored.png").read_bytes().startswith(b"\x89PNG")
    pack(pretrained, tmp_path / "encoder.zip")
    assert not [name for name in zipfile.ZipFile(tmp_path / "encoder.zip").namelist() if "restored" in name]


@pytest.mark.slow
def test_it_learns_to_tell_the_turns_of_scans_that_brighten_towards_the_front(tmp_path):
    for number in range(6):
        noise = np.random.default_rng(number).normal(0, 30, (24, 24, 12))
        save(tmp_path / "scans" / f"{number}.nii.gz", (np.linspace(-300, 900, 24)[:, None] + noise).astype(np.float32))
    recipe = {"encoder": "conv", "embed_width": 8, "width": 8, "stages": 2, "depth": 1, "patch_size": [8, 16, 16]}
    recipe |= {"max_steps": 150, "steps_per_epoch": 150, "learning_rate": 1e-2, "batch_size": 4, "monitor_batches": 8}
    history = record(pretrain(tmp_path / "scans", tmp_path / "run", **recipe))["history"]
    assert history[-1]["val_rotation_accuracy"] > 0.9  # chance is 0.25


@pytest.mark.slow
def test_it_resumes_to_the_same_weights_and_history(pretrained, scans, tmp_path):
    with stopped_at_first_checkpoint():
        pretrain(scans, tmp_path, checkpoint_minutes=0)
    assert same_weights(pretrain(scans, tmp_path), pretrained)
    assert record(tmp_path)["history"] == record(pretrained)["history"]


@pytest.mark.slow
def test_it_is_evaluated_on_unseen_scans_and_refuses_to_segment(pretrained, scans, data, tmp_path):
    run_bundle("evaluation", pretrained, scans, tmp_path / "scores")
    [row] = rows(tmp_path / "scores" / "pretext.csv")
    assert (row["scans"], row["views"]) == ("1", "8")
    with pytest.raises(VoxmixError, match="voxmix train swin_unetr DATA RUN --pretrained"):
        predict(pretrained, data, tmp_path / "masks")


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["swin_unetr", "conv_s", "unet"])
def test_fine_tuning_starts_from_every_weight_of_the_encoder(encoder, pretrained, scans, data, tmp_path):
    source = pretrained if encoder == "swin_unetr" else pretrain(scans, tmp_path, encoder=encoder, max_steps=1)
    before = {key.removeprefix("encoder."): one for key, one in weights(source).items() if key.startswith("encoder.")}
    network, plan = started(encoder, data, pretrained=source)
    after, stem = network.state_dict(), network.weight_roles()["stem"][0]
    assert len(before) > 10 and all(torch.equal(after[key], before[key]) for key in before if stem not in key)

    # The first convolution gives the same answer to the same HU, though the two plans scale them differently.
    [name], [window] = [key for key in before if stem in key and before[key].ndim == 5], plan.intensity
    hu, bias = 100 * torch.randn(1, 1, 6, 6, 6), name.replace("weight", "bias")
    then = torch.conv3d((hu + 1000) / 2000, before[name], before.get(bias))
    now = torch.conv3d((hu - window["mean"]) / window["std"], after[name], after.get(bias))
    if bias not in before:
        then, now = (one - one.mean((2, 3, 4), keepdim=True) for one in (then, now))
    torch.testing.assert_close(now, then, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bundle", "settings", "message"),
    [
        ("transformer", {}, "is the variant swin_unetr, not transformer"),
        ("swin_unetr", {"width": 24}, "lack part of this encoder, or differ in shape"),
        ("swin_unetr", {"heads": 2}, "was trained with heads 1, not 2"),
        ("swin_unetr_pretrain", {"encoder": "conv"}, "Pass --encoder swin_unetr"),
        ("swin_unetr", {"depth": 1}, "has parts that this one lacks"),
        ("swin_unetr", {"ablate": True}, "has parts that this one lacks"),
        ("swin_unetr", {"keep_plan": True}, "no plan to keep"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(pretrained, data, bundle, settings, message):
    with pytest.raises(VoxmixError, match=message):
        started(bundle, data, pretrained=pretrained, **settings)


@pytest.fixture(scope="module")
def swin_file():
    """An encoder as Tang et al. published theirs, among the heads of its pretraining."""
    encoder = SwinUNETR(1, 2, feature_size=12, window_size=4, num_heads=(1, 2, 4, 8)).swinViT.state_dict()
    state = {f"module.{key}".replace("mlp.linear", "mlp.fc"): one for key, one in encoder.items()}
    return {"epoch": 3, "state_dict": state | {"module.rotation_head.weight": torch.zeros(4, 192)}}


@pytest.mark.slow
def test_a_file_in_monai_s_layout_loads_as_monai_loads_it(swin_file, data, tmp_path):
    torch.save(swin_file, path := tmp_path / "model_swinvit.pt")
    stock = SwinUNETR(1, 3, feature_size=12, window_size=4, num_heads=(1, 2, 4, 8))
    stock.load_from(swin_file)
    settings = {"preset": "cpu", "max_steps": 1, "fold": "all", "freeze_encoder": True}
    run_bundle("training", "swin_unetr", data, tmp_path / "run", pretrained=path, **settings)
    ours = weights(tmp_path / "run")
    assert all(torch.equal(ours[f"swinViT.{key}"], one) for key, one in stock.swinViT.state_dict().items())


class Code:
    pass


@pytest.mark.slow
def test_a_file_that_does_not_fit_is_an_error(swin_file, data, tmp_path):
    state = swin_file["state_dict"]
    for content, bundle, settings, message in (
        (swin_file, "swin_unetr", {"width": 24}, "Pass --width 12"),
        (swin_file, "conv", {}, "only Swin UNETR"),
        ({"state_dict": {k: v for k, v in state.items() if "layers3" not in k}}, "swin_unetr", {}, "lack part"),
        ({"state_dict": {f"net.{k}": v for k, v in state.items()}}, "swin_unetr", {}, "holds no 3D Swin encoder"),
        (swin_file | {"args": Code()}, "swin_unetr", {}, "more than tensors"),
    ):
        torch.save(content, tmp_path / "weights.pth")
        with pytest.raises(VoxmixError, match=message):
            started(bundle, data, pretrained=tmp_path / "weights.pth", **settings)


@pytest.mark.slow
def test_dicom_series_are_split_by_patient_and_named_nowhere(tmp_path, capsys):
    for index in range(4):
        folder = tmp_path / "scans" / f"Roe^{index}"
        scan = write_scan(folder, blobs(index)[0].round().astype(int), PatientID=f"Roe{index // 2}")
        if index % 2:
            enhance(scan)
            zipped(folder)
    write_scan(tmp_path / "scans" / "Roe dose", blobs(9)[0][..., :1].round().astype(int))
    run = pretrain(tmp_path / "scans", tmp_path / "run", encoder="conv", max_steps=1, cache_dir=tmp_path / "cache")
    assert [record(run)["data"][key] for key in ("cases", "patients", "held_out")] == [2, 1, 2]
    said, [table] = "".join(capsys.readouterr()), (tmp_path / "cache").glob("*.identifiers.csv")
    assert "Roe" not in said and "1 of 5 series are left out" in said and str(table) in said
    assert [row["file"] in said for row in rows(table) if "Roe dose" in row["path"]] == [True]
    assert not [path for path in (*run.rglob("*.json"), *run.rglob("*.md")) if "Roe" in path.read_text()]


@pytest.mark.slow
def test_channels_in_separate_files_are_one_scan(tmp_path):
    for index in range(4):
        save(tmp_path / "scans" / f"s{index // 2}_000{index % 2}.nii.gz", blobs(index)[0])
    run = pretrain(tmp_path / "scans", tmp_path / "run", encoder="conv", max_steps=1, fold="all")
    assert (record(run)["data"]["cases"], record(run)["plan"]["channels"]) == (2, ["CT", "CT"])
    assert json.loads((run / "configs" / "metadata.json").read_text())["task"].startswith("Self-supervised")
    save(tmp_path / "scans" / "half_0000.nii.gz", blobs(5)[0])
    with pytest.raises(VoxmixError, match=r"half.*channel"):
        pretrain(tmp_path / "scans", tmp_path / "other")


def test_an_encoder_of_other_scans_is_pointed_out(pretrained, tmp_path, capsys):
    data = make_dataset(tmp_path, 2)
    (data / "dataset.json").write_text(json.dumps({"modality": {"0": "T2"}}))
    started("swin_unetr", data, pretrained=pretrained, fold="all", spacing=[4, 4, 4])
    said = "".join(capsys.readouterr())
    assert "pretrained on CT, but these scans are T2" in said and "at 2×1.5×1.5 mm, and this run is at 4×4×4" in said


def test_under_auto_the_few_labels_beside_the_scans_plan_the_encoder(tmp_path):
    def planned(bundle, folder, **settings):
        config = open_config(bundle, "training", {"preset": "auto", "dataset_dir": folder, "fold": "all", **settings})
        recipe = resolve(read_request(config))
        return recipe.plan.spacing, recipe.architecture["strides"]

    data = make_dataset(tmp_path / "data", 5)
    expected = planned("swin_unetr_pretrain", data / "imagesTr", encoder="unet")
    save(data / "imagesTr" / "more.nii.gz", blobs(9, (40, 44, 36))[0])
    assert planned("swin_unetr_pretrain", data / "imagesTr", encoder="unet") == expected
    assert expected == planned("unet", data, unlabelled=data / "imagesTr")


def test_new_contours_of_an_encoder_s_scans_are_new_to_the_model(pretrained, data, tmp_path):
    run_bundle("training", "swin_unetr", data, tuned := tmp_path / "run", **SMALL, pretrained=pretrained, mirror=False)
    assert record(tuned)["data"]["unlabelled_hashes"] == record(pretrained)["scan_hashes"]


def test_bad_input_is_refused(scans, tmp_path):
    for settings, message in (
        ({"patch_size": [16, 16, 24]}, "would give a quarter turn away"),
        ({"encoder": "transfomer"}, "Did you mean 'transformer'"),
        ({"embed_width": 8}, "swin_unetr has no embed_width"),
    ):
        with pytest.raises(VoxmixError, match=message):
            pretrain(scans, tmp_path / "run", **settings)
    for name in ("imagesTr", "imagesTs"):
        shutil.copytree(scans, tmp_path / "both" / name)
    with pytest.raises(VoxmixError, match=r"has scans in imagesTr.*imagesTs"):
        pretrain(tmp_path / "both", tmp_path / "run")
    save(shutil.copytree(scans, tmp_path / "scans") / "blank.nii.gz", blobs(0)[0].clip(max=-900))
    with pytest.raises(VoxmixError, match=r"blank\.nii\.gz: shows nothing"):
        pretrain(tmp_path / "scans", tmp_path / "run")
    assert not (tmp_path / "run").exists()
