"""Which model is taken from a folder or a zip, and what is refused."""

import json
import shutil
import zipfile
from fractions import Fraction

import numpy as np
import pytest
import torch

import voxmix
from exports import write_pet
from helpers import load, record, same_weights
from voxmix.bundle.launch import open_config
from voxmix.cli import main
from voxmix.config.tree import part
from voxmix.errors import VoxmixError
from voxmix.nnunet.importing import import_nnunet
from voxmix.nnunet.results import _ALLOWED

FINAL, FULL = "fold_0/checkpoint_final.pth", "configurations#3d_fullres"
SIZES = f"{FULL}#architecture#arch_kwargs"
THEIRS = "Dataset297_TotalSegmentator_total_3mm_1559subj"


@pytest.fixture
def model(stored, tmp_path):
    """A copy of the plain model's folder."""
    shutil.unpack_archive(stored / "exported.zip", tmp_path / "results")
    return next(tmp_path.glob("results/*/*__3d_fullres"))


def change(path, where, value):
    content, (parent, _, key) = json.loads(path.read_text()), where.rpartition("#")
    (part(content, parent) if parent else content)[key] = value
    path.write_text(json.dumps(content))


def change_checkpoints(model, edit):
    for path in model.glob("fold_*/*.pth"):
        with torch.serialization.safe_globals(_ALLOWED):
            content = torch.load(path, weights_only=True)
        torch.save(content | edit(content), path)


@pytest.mark.parametrize(
    ("where", "value", "said"),
    [
        (f"{FULL}#previous_stage", "3d_lowres", "cascade.*Import 3d_lowres"),
        (f"{FULL}#architecture#network_class_name", "mine.PlainConvUNet", "network is mine.PlainConvUNet"),
        (f"{SIZES}#nonlin", "torch.nn.ReLU", "activation is ReLU"),
        (f"{SIZES}#norm_op", "torch.nn.BatchNorm3d", "norm is BatchNorm3d"),
        (f"{SIZES}#nonlin_kwargs", {"negative_slope": 0.2}, "negative_slope is 0.2"),
        (f"{SIZES}#nonlin_first", True, "nonlin_first is True"),
        (f"{SIZES}#features_per_stage", [4, 8, 16], "weights do not fit.*nnUNetTrainerNoMirroring"),
        (f"{FULL}#normalization_schemes", ["MyNorm"], "normalisation is MyNorm"),
        (f"{FULL}#preprocessor_name", "Mine", "preprocessor is Mine"),
        (f"{FULL}#resampling_fn_data", "resample_torch_fornnunet", "resampling is resample_torch_fornnunet"),
        (f"{FULL}#inherits_from", "3d_fullres", "no configuration 3d_fullres"),
        (f"{FULL}#spacing", [0, 1, 1], "spacing"),
        (f"{FULL}#patch_size", None, "plans.json: is not as nnU-Net writes it"),
        ("image_reader_writer", "NaturalImage2DIO", "reader is NaturalImage2DIO"),
        ("label_manager", "Mine", "label manager is Mine"),
        ("foreground_intensity_properties_per_channel", {"0": {}}, "has no 'percentile_00_5'"),
    ],
)
def test_what_would_predict_otherwise_is_refused_by_name(model, tmp_path, where, value, said):
    change(model / "plans.json", where, value)
    with pytest.raises(VoxmixError, match=said):
        import_nnunet(model, tmp_path / "bundle", axes="LPS")
    assert not (tmp_path / "bundle").exists()


def test_a_checkpoint_may_hold_numpys_numbers_and_no_other_object(model, tmp_path):
    change_checkpoints(model, lambda _: {"logging": [np.float32(1), np.int64(2), np.float64("nan")]})
    for path in model.glob("fold_*/*.pth"):  # as NumPy 1 names them
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content.replace(b"numpy._core", b"numpy.core"))
    import_nnunet(model, tmp_path / "bundle", axes="LPS")
    change_checkpoints(model, lambda _: {"logging": Fraction(1, 2)})
    with pytest.raises(VoxmixError, match=r"holds fractions\.Fraction"):
        import_nnunet(model, tmp_path / "other", axes="LPS")
    (model / FINAL).write_bytes((model / FINAL).read_bytes()[:2000])
    with pytest.raises(VoxmixError, match="truncated"):
        import_nnunet(model, tmp_path / "other", axes="LPS")


def test_a_trainer_of_ones_own_is_named(model, imported, tmp_path, capsys):
    def compiled(content):
        return {"network_weights": {f"_orig_mod.{name}": value for name, value in content["network_weights"].items()}}

    change_checkpoints(model, lambda content: compiled(content) | {"trainer_name": "MyTrainer"})
    import_nnunet(model, tmp_path / "bundle", axes="LPS")
    assert "the trainer MyTrainer is not one of nnU-Net's" in capsys.readouterr().err
    assert same_weights(tmp_path / "bundle", imported)
    change_checkpoints(model, lambda content: {"network_weights": content["network_weights"] | {"gate": torch.ones(1)}})
    with pytest.raises(VoxmixError, match=r"\(gate\).*MyTrainer"):
        import_nnunet(model, tmp_path / "other", axes="LPS")


def test_folds_and_configurations_are_chosen(stored, model, imported, tmp_path, capsys):
    def run(*words):
        return main(["import-nnunet", *map(str, words), "--axes", "lps"]), capsys.readouterr().err

    code, said = run(stored / "results", out := tmp_path / "bundle")
    assert code == 1 and "holds 2 models" in said and "nnUNetPlans__2d" in said
    assert run(stored / "results", out, "-c", "3d_lowres") == (0, "") and (out / "fold_1").is_dir()
    assert "is not empty" in run(model, out)[1] and "own folder" in run(model, model, "--overwrite")[1]
    assert run(model / "fold_1", out, "--overwrite") == (0, "") and not (out / "fold_1").exists()
    assert same_weights(out, imported / "fold_1") and not same_weights(out, imported)
    assert "has no fold 3" in run(model, tmp_path / "none", "--folds", "0,3")[1]

    (model / FINAL).rename(model / "fold_0" / "checkpoint_best.pth")
    assert "--checkpoint checkpoint_best.pth" in run(model, tmp_path / "none", "-f", 0)[1]
    assert "fold 0 has no checkpoint_final.pth" in run(model, out, "--overwrite")[1]
    assert run(model, out, "--overwrite", "--checkpoint", "checkpoint_best.pth")[0] == 0 and same_weights(out, imported)
    (model / "plans.json").rename(model / "plans.pkl")
    assert "nnU-Net v1" in run(model, tmp_path / "none")[1]


def test_errors_name_the_file_in_the_zip(model, tmp_path):
    (model / "plans.json").write_text("{")
    archive = shutil.make_archive(tmp_path / "model", "zip", model)
    with pytest.raises(VoxmixError, match=r"model\.zip/plans\.json, line 1"):
        import_nnunet(tmp_path / archive, tmp_path / "bundle")


def test_post_processing_is_read_from_json_alone(model, imported, tmp_path, capsys):
    (steps,) = model.glob("*/postprocessing.json")
    change(steps, "postprocessing_fns", ["mine", "mine"])
    with pytest.raises(VoxmixError, match="post-processing is mine"):
        import_nnunet(model, tmp_path / "bundle", axes="LPS")
    steps.unlink()
    assert (
        record(imported)["plan"]["clean_up"]
        and "clean_up" not in import_nnunet(model, tmp_path / "bundle", axes="LPS").plan
    )
    assert "postprocessing.pkl is a pickle" in capsys.readouterr().err


@pytest.mark.parametrize(("axes", "said"), [("LPX", "three indices"), ("LRS", "three indices"), ("RAS", "are LPS")])
def test_a_wrong_axis_order_is_refused(stored, model, tmp_path, axes, said):
    with pytest.raises(VoxmixError, match=said):
        import_nnunet(model, tmp_path / "bundle", axes=axes, training_scans=next(stored.glob("raw/*/imagesTr/*")))


def test_a_reader_that_orients_gives_the_axis_order(stored, model, tmp_path):
    change(model / "plans.json", "image_reader_writer", "NibabelIOWithReorient")
    assert import_nnunet(model, tmp_path / "bundle", training_scans=next(stored.glob("raw/*"))).plan["axes"] == "SAR"


def test_the_import_asks_for_the_axis_order(model, tmp_path, capsys):
    assert main(["import-nnunet", str(model), str(tmp_path / "bundle")]) == 1
    assert "--training_scans, or their order, such as --axes" in capsys.readouterr().err
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("name", ["Dataset700_TotalSegmentatorRetrained", THEIRS])
@pytest.mark.parametrize("stated", ["axes", "training_scans"])
def test_what_the_user_states_beats_the_name(stored, model, tmp_path, name, stated):
    change(model / "plans.json", "dataset_name", name)
    scan = stored / "scans" / "Dataset011_Plain" / "test0_0000.nii.gz"
    import_nnunet(model, tmp_path / "bundle", **{stated: "LPS" if stated == "axes" else scan})
    mask = voxmix.load(tmp_path / "bundle").predict(scan).mask
    assert np.mean(mask == load(stored / "cleaned" / "Dataset011_Plain" / "test0.nii.gz")) > 0.9998


@pytest.mark.parametrize("name", ["Dataset700_TotalSegmentatorRetrained", "Dataset008_HepaticVessel"])
def test_a_name_that_anyone_may_use_does_not_give_the_axis_order(model, tmp_path, name):
    change(model / "plans.json", "dataset_name", name)
    with pytest.raises(VoxmixError, match=r"(?i)pass --totalsegmentator"):
        import_nnunet(model, tmp_path / "bundle")
    assert import_nnunet(model, tmp_path / "bundle", totalsegmentator=True).plan["axes"] == "SAR"


def test_totalsegmentators_conventions(model, imported, tmp_path, capsys):
    change(model / "plans.json", "dataset_name", THEIRS)
    plan = import_nnunet(model, out := tmp_path / "bundle").plan
    assert plan["axes"] == "SAR" and "clean_up" not in plan and "untested" in capsys.readouterr().err
    assert json.loads((out / "configs/inference.json").read_text())["mirror"] is False
    assert same_weights(out, imported) and not (out / "fold_1").exists()
    assert "zoom" not in import_nnunet(model, tmp_path / "own", axes="RAS", totalsegmentator=False).plan["nnunet"]

    change(model / "plans.json", "dataset_name", "Dataset713_annulus_proper_48subj")
    assert import_nnunet(model, tmp_path / "licensed").data["imported"]["folds"] == ["0", "1"]
    assert "needs a licence" in (tmp_path / "licensed" / "docs" / "README.md").read_text()


@pytest.mark.parametrize(("scale", "highest"), [(1, 8), (3000, 8 * 3423.2)], ids=["SUV", "Bq/ml"])
def test_a_model_of_pet_gets_dicom_in_the_unit_of_its_training_values(model, tmp_path, scale, highest):
    facts = {"percentile_00_5": scale, "percentile_99_5": 20 * scale, "mean": 6 * scale, "std": 4 * scale}
    change(model / "plans.json", "foreground_intensity_properties_per_channel#0", facts)
    change(model / "plans.json", f"{FULL}#normalization_schemes", ["ZScoreNormalization"])
    change(model / "dataset.json", "channel_names", {"0": "PET"})
    import_nnunet(model, tmp_path / "bundle", folds=["0"], axes="LPS")
    write_pet(tmp_path / "dicom", np.linspace(1, 8, 512).reshape(8, 8, 8))
    preprocessing = open_config(tmp_path / "bundle", "inference").start().get("preprocessing")
    assert preprocessing({"image": tmp_path / "dicom"})["scan"].array.max() == pytest.approx(highest, rel=1e-3)
