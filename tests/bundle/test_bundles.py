import json

import nibabel as nib
import pytest
import torch
from monai.bundle import ConfigParser, ConfigWorkflow, verify_metadata, verify_net_in_out

from helpers import BUNDLES, ROOT, evaluate, make_plan, predict, record, requested
from voxmix.bundle.launch import run_bundle
from voxmix.bundle.listing import bundle_cost
from voxmix.errors import VoxmixError
from voxmix.nets import MixerUNet
from voxmix.nets.cost import count_parameters
from voxmix.planning.architecture import fit_architecture
from voxmix.zoo.bundles import shipped_files
from voxmix.zoo.variants import VARIANTS

# Live parameters, and the reference's GFLOP, which include about one for layers that are not built here.
PUBLISHED = {
    "transformer": (120_611_170, 468.5),
    "transformer_s": (58_048_906, 346.6),
    "transformer_l": (236_644_366, 699.0),
    "transformer_no_ln": (120_562_402, 468.5),
    "posenc_none": (120_520_618, 468.5),
    "posenc_learned": (126_812_074, 468.5),
    "posenc_sinusoid": (120_520_618, 468.5),
    "conv": (134_515_594, 509.3),
    "conv_s": (65_804_754, 365.3),
    "conv_matched": (120_180_666, None),
    "pool_max": (89_243_050, 389.9),
    "pool_avg": (89_243_050, 389.9),
    "unet": (None, 676.6),
}
TENSOR = {"required": ["type", "format", "num_channels", "spatial_shape", "dtype", "value_range", "channel_def"]}
SCHEMA = {
    "required": [
        *("schema", "version", "monai_version", "pytorch_version", "numpy_version", "required_packages_version"),
        *("task", "description", "authors", "copyright", "network_data_format", "name", "changelog"),
    ],
    "properties": {
        "network_data_format": {
            "properties": {
                "inputs": {"required": ["image"], "properties": {"image": TENSOR}},
                "outputs": {"required": ["pred"], "properties": {"pred": TENSOR}},
            }
        }
    },
}
every_variant = pytest.mark.parametrize("name", VARIANTS)
GENERATED = shipped_files((ROOT / "LICENSE").read_text())
every_bundle = pytest.mark.parametrize("name", GENERATED)


def monai_checks(folder, scratch, device):
    configs = folder / "configs"
    for files in (["train"], ["train", "evaluate"], ["train", "multi_gpu_train"], ["inference"]):
        kind = "infer" if files == ["inference"] else "train"
        flow = ConfigWorkflow([str(configs / f"{name}.json") for name in files], workflow_type=kind, device=device)
        flow.parser["optimizer"] = {"_target_": "torch.optim.SGD", "params": "$@network.parameters()"}  # not fused
        flow.initialize()
        assert flow.check_properties() == []
    (scratch / "schema.json").write_text(json.dumps(SCHEMA))
    verify_metadata(str(configs / "metadata.json"), scratch / "schema.json")
    verify_net_in_out("network_def", str(configs / "metadata.json"), str(configs / "inference.json"), device=device)


def test_the_table_has_the_thesis_s_thirteen_and_every_row_is_a_bundle():
    assert set(VARIANTS) >= set(PUBLISHED)
    assert {path.name for path in BUNDLES.iterdir()} == {*GENERATED, "hippocampus"}


@every_bundle
def test_committed_files_are_what_the_template_generates(name):
    folder = BUNDLES / name
    committed = {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert committed == GENERATED[name], "run scripts/generate_bundles.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_size_and_cost_are_the_published_ones(name):
    (parameters, flops), (live, gflop) = bundle_cost(BUNDLES / name), PUBLISHED[name]
    assert live is None or parameters == live
    assert gflop is None or flops / 1e9 == pytest.approx(gflop, rel=0.004)
    parser = ConfigParser(ConfigParser.load_config_file(BUNDLES / name / "configs" / "train.json"))
    with torch.device("meta"):
        assert count_parameters(parser.get_parsed_content("network_def")) == parameters


@pytest.mark.slow
@every_bundle
def test_monai_s_checks_pass_and_write_nothing(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.device("meta"):  # shapes alone: full-size weights would add minutes
        monai_checks(BUNDLES / name, tmp_path, "meta")
    assert [path.name for path in tmp_path.iterdir()] == ["schema.json"]


def test_monai_s_checks_pass_on_a_trained_bundle(trained, tmp_path):
    monai_checks(trained, tmp_path, "cpu")


@pytest.mark.slow
@every_variant
def test_every_parameter_gets_a_gradient(name):
    parser = ConfigParser(ConfigParser.load_config_file(BUNDLES / name / "configs" / "train.json"))
    narrow = {"width": 2} if name == "unet" else {"embed_width": 12, "width": 6, "drop_path": 0}
    parser.update(narrow | {"patch_size": [32, 64, 64]})
    network = parser.get_parsed_content("network_def")
    parser.get_parsed_content("loss")(
        network(torch.randn(1, 1, 32, 64, 64)), torch.randint(5, (1, 1, 32, 64, 64))
    ).backward()
    assert [key for key, value in network.named_parameters() if value.grad is None or not value.grad.any()] == []


@pytest.mark.slow
@every_variant
def test_it_trains_predicts_and_evaluates(name, data, tmp_path):
    run = tmp_path / "run"
    run_bundle("training", name, data, run, preset="cpu", max_steps=3)
    mask = nib.load(predict(run, data / "imagesTr" / "smith0.nii.gz", tmp_path / "masks") / "smith0.nii.gz")
    assert mask.shape == (20, 22, 18)
    scores = [float(row["dice"]) for row in evaluate(run, data, tmp_path / "scores") if row["organ"] == "ball"]
    assert len(scores) == 2
    assert sum(scores) / 2 == pytest.approx(record(run)["validation"]["ball"]["dice"], abs=1e-3)


@pytest.mark.slow
@every_variant
def test_an_untrained_bundle_refuses_and_says_how_to_train(name, data, tmp_path):
    for job in (predict, evaluate):
        with pytest.raises(VoxmixError, match=rf"no trained weights.*voxmix train \S*{name} DATA RUN"):
            job(name, data, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("patch", [[32, 48, 32], [8, 24, 24], [64, 64, 64]])
def test_the_cpu_preset_keeps_the_variants_relations(patch):
    def size(name):
        variant, plan = VARIANTS[name], make_plan(patch_size=patch)
        mixing = {"mixer": variant.mixer, "position": variant.position}
        found = fit_architecture(requested(name, preset="cpu"), plan, mixing)
        return count_parameters(MixerUNet(out_channels=3, patch_size=patch, **mixing, **found))

    base = size("transformer")
    assert size("conv_matched") / base == pytest.approx(1, abs=0.02)
    assert size("transformer_s") / base == pytest.approx(0.5, abs=0.05)
    assert size("transformer_l") / base == pytest.approx(2, abs=0.1)
    assert size("conv_s") / size("conv") == pytest.approx(0.5, abs=0.07)
