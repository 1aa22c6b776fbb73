import json
import shutil

import monai.bundle
import numpy as np
import pytest
import yaml

from helpers import (
    BUNDLES,
    TINY,
    evaluate,
    flags,
    load,
    make_dataset,
    predict,
    python,
    record,
    rows,
    same_weights,
    save,
    train,
)
from voxmix.config.settings import read_settings
from voxmix.errors import user_error

TRAIN = BUNDLES / "conv" / "configs" / "train.json"


def run(files, run_id=None, **settings):
    settings = {name: str(value) if hasattr(value, "parent") else value for name, value in settings.items()}
    monai.bundle.run(run_id, config_file=list(map(str, files)), **settings)
    return settings


def refusal(files, **settings):
    with pytest.raises(RuntimeError) as caught:
        run(files, **settings)
    return str(user_error(caught.value))


def as_yaml(path, folder):
    copy = folder / f"{path.stem}.yaml"
    copy.write_text(yaml.safe_dump(json.loads(path.read_text())))
    return copy


@pytest.mark.slow
def test_yaml_copies_and_overlays_run_like_the_json(data, tmp_path):
    plain = train("conv", data, tmp_path / "json", learning_rate=1e-3, mirror=False)
    (tmp_path / "overlay.yaml").write_text(
        "learning_rate: 1e-3\nmirror: 'false'\nmax_steps: 3\n" + yaml.safe_dump(TINY)
    )
    run([TRAIN, tmp_path / "overlay.yaml"], "training", dataset_dir=data, output_dir=tmp_path / "overlaid")
    copies = [as_yaml(TRAIN, tmp_path), as_yaml(TRAIN.with_name("multi_gpu_train.json"), tmp_path)]
    run([*copies, tmp_path / "overlay.yaml"], dataset_dir=data, output_dir=tmp_path / "copied")
    assert same_weights(plain, tmp_path / "overlaid") and same_weights(plain, tmp_path / "copied")
    assert json.loads((tmp_path / "copied/configs/inference.json").read_text())["mirror"] is False


@pytest.mark.slow
def test_yaml_copies_predict_and_evaluate_like_the_json(trained, data, tmp_path):
    inference, *evaluation = (
        as_yaml(trained / "configs" / f"{n}.json", tmp_path) for n in ("inference", "train", "evaluate")
    )
    run([inference], "inference", bundle_root=trained, dataset_dir=data, output_dir=tmp_path / "yaml")
    for path in predict(trained, data, tmp_path / "json").glob("*.nii.gz"):
        np.testing.assert_array_equal(load(path), load(tmp_path / "yaml" / path.name))
    run(evaluation, "evaluation", bundle_root=trained, dataset_dir=data, output_dir=tmp_path / "scores")
    assert rows(tmp_path / "scores" / "cases.csv") == evaluate(trained, data, tmp_path / "json_scores")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"learnig_rate": 5}, "Did you mean 'learning_rate'"),
        ({"epochs": 5}, "Did you mean 'max_epochs'"),
        ({"train#trainr": 5}, "Did you mean 'train#trainer'"),
        ({"network_def#widht": 5}, "Did you mean 'width'"),
        ({"presets#cpu#widht": 5}, "Did you mean 'width'"),
        ({"preset": "gpu"}, "unknown preset 'gpu'"),
        ({"fold": 5}, "from 0 to 4, or 'all'"),
        ({"max_steps": 0}, "max_steps is 0"),
        ({"amp": "maybe"}, "True or False"),
        ({"patch_size": (16, 16)}, "a list of 3"),
        ({"device": "gpu"}, "device 'gpu'"),
        ({"output_dir": 202401}, "put ./ before"),
    ],
)
def test_a_bad_override_never_passes(data, tmp_path, override, message):
    assert message in refusal([TRAIN], **{"dataset_dir": data, "output_dir": tmp_path / "run", **TINY, **override})
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_faulty_input_never_passes_in_any_config(trained, data, tmp_path):
    configs = trained / "configs"
    (tmp_path / "empty").mkdir()
    cut, twice = shutil.copytree(data, tmp_path / "cut"), shutil.copytree(data, tmp_path / "twice")
    (cut / "imagesTr/smith3.nii.gz").write_bytes((data / "imagesTr/smith3.nii.gz").read_bytes()[:900])
    save(twice / "imagesTr" / "again" / "smith3.nii.gz", load(data / "imagesTr/smith4.nii.gz"))
    for index, files in enumerate(
        [[TRAIN], [configs / "inference.json"], [configs / "train.json", configs / "evaluate.json"]]
    ):
        out = tmp_path / f"out{index}"
        assert "Did you mean 'mirror'" in refusal(files, dataset_dir=data, output_dir=out, miror=False)
        assert "It holds nothing" in refusal(files, dataset_dir=tmp_path / "empty", output_dir=out)
        assert "would both be the case 'smith3'" in refusal(files, dataset_dir=twice, output_dir=out)
        assert "smith3.nii.gz: truncated" in refusal(files, dataset_dir=cut, output_dir=out)
        assert "--dataset_dir" in refusal(files, output_dir=out)


@pytest.mark.slow
def test_the_command_line_gives_one_short_error(data, tmp_path):
    result = python(
        "-m", "monai.bundle", "run", "training", *flags(config_file=TRAIN, dataset_dir=data, sed=1), cwd=tmp_path
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.endswith("error: unknown training setting 'sed'. Did you mean 'seed'?\n")


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("amp", "false", False),
        ("learning_rate", "1e-4", 1e-4),
        ("max_steps", "null", None),
        ("max_steps", 1e3, 1000),
        ("fold", "ALL", "all"),
        ("patch_size", "32x48x32", [32, 48, 32]),
        ("mirror_axes", "[left-right,Superior_Inferior]", ["left-right", "superior-inferior"]),
        ("mirror_axes", "none", []),
    ],
)
def test_settings_are_read_as_people_write_them(name, given, value):
    assert getattr(read_settings({name: given}), name) == value


@pytest.mark.slow
def test_a_user_s_own_network_and_loss_reach_the_trained_bundle(data, tmp_path):
    network = {"_target_": "SegResNet", "init_filters": "@filters", "out_channels": "$@plan.out_channels"}
    loss = {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True}
    own = train("conv", data, tmp_path / "run", network_def=network, filters=8, **{"loss#loss": loss})
    written = json.loads((own / "configs" / "inference.json").read_text())["network_def"]
    assert (written["_target_"], written["init_filters"], written["out_channels"]) == ("SegResNet", 8, 3)
    assert len(list(predict(own, data, tmp_path / "masks").glob("*.nii.gz"))) == 10


@pytest.mark.slow
def test_organ_names_stay_text(tmp_path):
    names = ["$open('pwned','w')", "%GTV#1 @x <b>|"]
    data = make_dataset(tmp_path / "data #1", 5, labels=names)
    trained = train("conv", data, tmp_path / "run")
    assert [row["organ"].lstrip("'") for row in evaluate(trained, data, tmp_path / "scores")] == names
    assert record(trained)["plan"]["label_names"] == names
    assert "<b>" not in (trained / "docs" / "README.md").read_text()
