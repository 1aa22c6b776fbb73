import json
import zipfile

import pytest
import torch
from monai.bundle import ConfigParser
from monai.networks import nets

from helpers import (
    BUNDLES,
    load,
    make_dataset,
    predict,
    record,
    rows,
    same_weights,
    save,
    stopped_at_first_checkpoint,
    train,
    weights,
)
from voxmix.bundle.launch import run_bundle
from voxmix.bundle.pack import pack
from voxmix.cli import main
from voxmix.config.settings import read_settings
from voxmix.errors import VoxmixError
from voxmix.nets import remove_modules
from voxmix.nets.ablation import transformer_modules
from voxmix.nets.cost import count_parameters

# Millions of parameters in Roy et al.'s Table 2, whole and ablated.
PAPER = {
    "unetr": (93.0, 7.5),
    "transbts": (32.8, 11.8),
    "swin_unetr_small": (15.7, 14.3),
    "cotr": (41.9, 32.6),
    "nnformer": (37.6, 6.1),
    "transunet": (105, 20.9),
    "transfuse": (26.0, 11.8),
    "utnet": (10.0, 8.1),
}
VIT = {"_target_": "UNETR", "in_channels": 1, "out_channels": 3, "img_size": 16, "feature_size": 4}
VIT |= {"hidden_size": 16, "mlp_dim": 32, "num_heads": 2}


def counted(name, config, ablate):
    parser = ConfigParser(ConfigParser.load_config_file(BUNDLES / name / "configs" / f"{config}.json"))
    parser["ablate" if config == "train" else "network_def#ablate"] = ablate
    with torch.device("meta"):
        return count_parameters(parser.get_parsed_content("network_def"))


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPER)
def test_the_bundles_have_the_paper_s_counts(name):
    whole, ablated = PAPER[name]
    assert counted(name, "train", "false") / 1e6 == pytest.approx(whole, rel=0.02)
    assert counted(name, "train", True) / 1e6 == pytest.approx(ablated, rel=0.03)
    assert counted(name, "inference", "true") == counted(name, "train", True)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ablate"), list(zip(PAPER, [False, True] * 4, strict=True)))
def test_it_resumes_predicts_packs_and_fine_tunes(name, ablate, data, tmp_path):
    settings = {"preset": "cpu", "max_steps": 2, "ablate": ablate, "fold": "all", "checkpoint_minutes": 0}
    run_bundle("training", name, data, whole := tmp_path / "whole", **settings)
    with stopped_at_first_checkpoint():
        run_bundle("training", name, data, tmp_path / "run", **settings)
    run_bundle("training", name, data, tmp_path / "run", **settings)
    assert same_weights(whole, tmp_path / "run")

    pack(whole, tmp_path / "model.zip")
    zipfile.ZipFile(tmp_path / "model.zip").extractall(tmp_path)
    masks = predict(tmp_path / "model", data / "imagesTr" / "smith0.nii.gz", tmp_path / "masks")
    assert load(masks / "smith0.nii.gz").shape == (20, 22, 18)

    # Other organs, one more channel, and another patch.
    other = make_dataset(tmp_path / "other", 2, labels=("cube", "orb"))
    for path in (other / "imagesTr").iterdir():
        save(path, load(path)[..., None].repeat(2, axis=3))
    (other / "dataset.json").write_text(
        json.dumps({"modality": {"0": "CT", "1": "PET"}, "labels": {"0": "background", "1": "cube", "2": "orb"}})
    )
    patch_size = [1, 48, 32] if record(whole)["plan"]["patch_size"][0] == 1 else [16, 16, 32]
    tuning = {"pretrained": whole, "freeze_encoder": True, "patch_size": patch_size, "fold": "all", "max_steps": 1}
    run_bundle("training", name, other, tmp_path / "tuned", preset="cpu", **tuning)
    assert record(tmp_path / "tuned")["architecture"] == record(whole)["architecture"]
    before, after = weights(whole), weights(tmp_path / "tuned")
    kept = [key for key in before if before[key].ndim > 1 and torch.equal(before[key], after[key])]
    assert kept and len(kept) < sum(tensor.ndim > 1 for tensor in before.values())


@pytest.mark.slow
def test_a_2d_network_learns_from_slices_and_is_scored_on_volumes(data, tmp_path, capsys):
    run_bundle("training", "utnet", data, run := tmp_path / "run", preset="cpu", max_steps=60, width=4, ablate=True)
    assert "16 patches of 1×32×32" in "".join(capsys.readouterr())
    assert main(["evaluate", str(run), str(data), str(tmp_path / "scores")]) == 0
    balls = [row for row in rows(tmp_path / "scores" / "cases.csv") if row["organ"] == "ball"]
    assert min(float(row["dice"]) for row in balls) > 0.7
    assert float(balls[0]["reference_ml"]) == pytest.approx(4 / 3 * 3.1416 * 4.5**3 * 4.5e-3, rel=0.05)


@pytest.mark.slow
def test_the_thesis_s_transformer_loses_its_blocks_and_nothing_else(data, tmp_path):
    whole, ablated = (weights(train("transformer", data, tmp_path / word, ablate=word)) for word in ("false", "yes"))
    assert set(ablated) == {key for key in whole if ".blocks." not in key} != set(whole)
    assert record(tmp_path / "yes")["parameters"] == sum(tensor.numel() for tensor in ablated.values())
    assert "ablated" in (tmp_path / "yes" / "docs" / "README.md").read_text()
    with pytest.raises(VoxmixError, match="unknown inference setting 'ablate'"):
        predict(tmp_path / "false", data, tmp_path / "masks", ablate=True)
    with pytest.raises(VoxmixError, match=r"differs in ablate \(False then, True now\)"):
        train("transformer", data, tmp_path / "false", ablate=True)


@pytest.mark.slow
def test_an_ablated_variant_keeps_the_widths_of_its_whole_network(data, tmp_path):
    whole, ablated = (record(train("transformer_s", data, tmp_path / str(on), ablate=on)) for on in (False, True))
    assert whole["architecture"]["width"] == ablated["architecture"]["width"]


@pytest.mark.parametrize("name", ["conv", "pool_max", "unet"])
def test_a_network_without_a_transformer_is_refused(name, data, tmp_path, capsys):
    assert main(["train", name, str(data), str(tmp_path / "run"), "--preset", "cpu", "--ablate"]) == 1
    assert "no Transformer to ablate" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("word", ["false", "False", "FALSE", " no", "off", "0", 0, False, [], "[]", "none", "None"])
def test_false_never_means_true(word):
    assert not read_settings({"ablate": word}).ablate


@pytest.mark.slow
def test_a_user_s_network_loses_the_modules_that_are_named(data, tmp_path):
    own = {"network_def": VIT, "patch_size": [16, 16, 32], "network_def#img_size": [16, 16, 32]}
    with pytest.raises(VoxmixError, match=r"--ablate 'vit\.blocks\.\*'"):
        train("conv", data, tmp_path / "run", ablate=True, **own)
    run = train("conv", data, tmp_path / "run", ablate="vit.blocks, vit.norm", **own)
    stock = nets.UNETR(1, 3, (16, 16, 32), 4, 16, 32, 2).state_dict()
    assert set(weights(run)) == {key for key in stock if not key.startswith(("vit.blocks.", "vit.norm."))}
    assert len(list(predict(run, data / "imagesTr" / "smith0.nii.gz", tmp_path / "masks").glob("*.nii.gz"))) == 1


def test_naming_swin_s_blocks_gives_the_paper_s_ablation():
    network = remove_modules(nets.SwinUNETR(1, 4, feature_size=24), ["swinViT.layers*.0.blocks"])
    assert count_parameters(network) == 14_320_924


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit.blokcs", "Did you mean 'vit.blocks'"),
        ("decoder2", "decoder2 cannot be removed"),
        ("vit", "vit cannot be removed"),
        ("vit.blocks.0.norm_cross_attn", "does not call"),
    ],
)
def test_a_removal_that_cannot_work_is_refused_and_changes_nothing(name, message):
    network = nets.UNETR(1, 3, 32, 4, 16, 32, 2)
    before = count_parameters(network)
    with pytest.raises(VoxmixError, match=message):
        remove_modules(network, ["vit.blocks.1", name], (1, 1, 32, 32, 32))
    assert count_parameters(network) == before and network.training


def test_torch_s_own_encoder_is_removed_whole():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.TransformerEncoder(layer, 2))
    with pytest.raises(VoxmixError, match="Name the module that holds them"):
        remove_modules(network, ["1.layers"], (1, 3, 4))
    assert count_parameters(network) == 40 + 2 * count_parameters(layer)
    assert transformer_modules(torch.nn.ModuleDict({"stack": network[1]})) == ["stack"]
    assert count_parameters(remove_modules(network, ["1"], (1, 3, 4))) == 40


@pytest.mark.slow
def test_an_ablated_bundle_trained_again_whole_is_stored_whole(data, tmp_path):
    whole = train(train("transformer", data, tmp_path / "cut", ablate=True), data, tmp_path / "whole", ablate=False)
    assert any(".blocks." in key for key in weights(train(whole, data, tmp_path / "again")))


def test_another_bundle_s_setting_is_free_as_a_user_s_own_id(data, tmp_path):
    def own(kernel):
        layer = {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 3, "padding": "same"}
        network = {"_target_": "torch.nn.DataParallel", "module": "@encoder"}
        return {"encoder": layer | {"kernel_size": kernel}, "network_def": network}

    train("conv", data, tmp_path, **own(3))
    with pytest.raises(VoxmixError, match="the config's encoder"):
        train("conv", data, tmp_path, **own(5))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": [4, 8]}, "Give one number"),
        ({"checkpointing": True}, "utnet has no setting checkpointing"),
        ({"patch_size": [32, 32, 32]}, "this network is 2D"),
    ],
)
def test_a_setting_that_a_published_network_cannot_take_is_refused(settings, message, data, tmp_path):
    with pytest.raises(VoxmixError, match=message):
        run_bundle("training", "utnet", data, tmp_path, preset="cpu", max_steps=1, **settings)
