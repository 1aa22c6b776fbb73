"""``voxmix upgrade``, on the bundles that voxmix 0.3.0 and 0.4.0 stored."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import monai.bundle
import numpy as np
import pytest
import torch
import yaml
from monai.bundle import ConfigParser

import voxmix
from helpers import NARROW, ROOT, TINY, flags, load, make_dataset, python, record, weights
from voxmix.bundle.catalog import OLD_CONFIGS, read_config
from voxmix.cli import main
from voxmix.errors import root_cause

pytestmark = pytest.mark.slow

#: The trained bundles. Those of 0.3 are ``trained`` and ``packed``, which is its zip.
TRAINED = ["trained", "mixer", "unet", "ensemble", "nnunet", "own"]
FLOAT32 = {"precision": "float32", "runtime": "torch"}
STEMS = ("train", "inference", "evaluate", "multi_gpu_train")
#: How many voxels of a mask another processor's rounding may change.
STRAY_VOXELS = 3
ADVICE = "Run 'voxmix upgrade BUNDLE'"


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """Both releases' bundles in one folder, with their masks under ``masks/NAME``. Do not change it."""
    root, earlier = tmp_path_factory.mktemp("stored"), tmp_path_factory.mktemp("stored_0_3")
    shutil.unpack_archive(Path(__file__).with_name("stored_0_4.tar.xz"), root)
    shutil.unpack_archive(Path(__file__).with_name("stored_0_3.tar.xz"), earlier)
    shutil.unpack_archive(earlier / "packed.zip", root)
    shutil.unpack_archive(ROOT / "tests" / "nnunet" / "stored.tar.xz", root / "theirs")
    for name, place in (("trained", "trained"), ("encoder", "encoder_0_3"), ("masks", "masks/trained")):
        shutil.move(earlier / name, root / place)
    make_dataset(root / "data", 6)
    return root


@pytest.fixture
def old(archives, tmp_path, monkeypatch):
    """Gives a copy of a stored bundle."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("monai.bundle.scripts.download", lambda *_, **__: pytest.fail("MONAI tried to download"))
    yield lambda name: shutil.copytree(archives / name, tmp_path / name)
    for name in ("scripts", "scripts.mine"):
        sys.modules.pop(name, None)


def command(*words):
    assert main(list(map(str, words))) == 0


def upgraded(bundle):
    command("upgrade", bundle)
    return bundle


def run_by_monai(kind, bundle, data, out, **settings):
    config = bundle / "configs" / {"training": "train.json", "inference": "inference.json"}[kind]
    folders = {"bundle_root": str(bundle), "dataset_dir": str(data), "output_dir": str(out)}
    monai.bundle.run(kind, config_file=str(config), **folders, **settings)
    return out


def build_by_id(bundle, stem, name):
    parser = ConfigParser()
    parser.read_config(bundle / "configs" / f"{stem}.json")
    parser["bundle_root"] = str(bundle)
    return parser.get_parsed_content(name)


def load_by_monai(bundle):
    return monai.bundle.load(bundle.name, bundle_dir=bundle.parent, workflow_type="inference", device="cpu")


def complaint(job, *arguments):
    """What the job's first error says; nothing if it works."""
    try:
        job(*arguments)
    except Exception as error:
        return str(root_cause(error))
    return ""


def scans_of(archives, name):
    return archives / ("theirs/scans/Dataset011_Plain" if name == "nnunet" else "data/imagesTr")


def assert_stored_masks(found, archives, name):
    stored = list((archives / "masks" / name).glob("*.nii.gz"))
    assert stored
    for path in stored:
        assert np.count_nonzero(load(found / path.name) != load(path)) <= STRAY_VOXELS


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def state(folder):
    """Tells a file that was written again from one that was left alone."""
    return {path: (content, (folder / path).stat().st_mtime_ns) for path, content in contents(folder).items()}


@pytest.mark.parametrize("kind", ["inference", "training"])
@pytest.mark.parametrize("name", [*TRAINED, "edited", "encoder", "encoder_0_3"])
def test_run_by_monai_an_old_bundle_says_to_upgrade(old, archives, tmp_path, name, kind):
    assert ADVICE in complaint(run_by_monai, kind, old(name), archives / "data", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", TRAINED)
def test_loaded_by_monai_an_old_bundle_says_to_upgrade(old, name):
    sys.path.insert(0, str(bundle := old(name)))  # as a bundle with scripts needed under 0.4
    assert ADVICE in complaint(load_by_monai, bundle)


@pytest.mark.parametrize(
    ("stem", "ids"),
    [
        ("inference", "network_def network preprocessing inferer postprocessing dataset dataloader evaluator"),
        ("train", "network_def network loss optimizer train#preprocessing train#trainer validate#evaluator"),
    ],
    ids=["inference", "train"],
)
@pytest.mark.parametrize("name", ["trained", "mixer", "own"])
def test_built_by_id_an_old_bundle_says_to_upgrade(old, name, stem, ids):
    sys.path.insert(0, str(bundle := old(name)))
    # With the user's inner loss, nothing in the old ``loss`` refers to ``package``, which gives the advice.
    built = [part for part in ids.split() if (name, part) != ("own", "loss")]
    said = {part: complaint(build_by_id, bundle, stem, part) for part in built}
    assert {part: text for part, text in said.items() if ADVICE not in text} == {}


@pytest.mark.parametrize("name", TRAINED)
def test_an_upgraded_bundle_gives_the_stored_masks_through_monai(old, archives, tmp_path, name):
    """The masks of ``own`` show the edits to its ``inference.json``, which swap the two organs."""
    bundle = upgraded(old(name))
    masks = run_by_monai("inference", bundle, scans_of(archives, name), tmp_path / "masks", **FLOAT32)
    assert_stored_masks(masks, archives, name)


@pytest.mark.parametrize("name", TRAINED)
def test_monai_loads_the_network_of_an_upgraded_bundle(old, name):
    bundle = upgraded(old(name))
    torch.testing.assert_close(dict(load_by_monai(bundle).state_dict()), dict(weights(bundle)), atol=0, rtol=0)


def test_an_edited_setting_of_prediction_still_acts(old):
    assert build_by_id(upgraded(old("own")), "inference", "inferer").overlap == 0.8


@pytest.mark.parametrize(("name", "settings", "allowed"), [("edited", NARROW, 1e-4), ("own", {}, 2e-5)])
def test_the_edits_of_training_still_act_through_monai(old, archives, tmp_path, name, settings, allowed):
    """Compares the mean difference, because AdamW turns the rounding of a gradient near zero into a whole step.

    The steps of ``edited`` are seven times the usual size.
    """
    settings = TINY | {"max_steps": 3} | settings
    run = run_by_monai("training", upgraded(old(name)), archives / "data", tmp_path / "run", **settings)
    now, then = weights(run), torch.load(archives / "weights" / f"{name}.pt", weights_only=True)
    assert now.keys() == then.keys()
    assert torch.cat([(now[key] - then[key]).abs().flatten() for key in then]).mean() < allowed


def test_an_upgraded_bundle_of_0_3_trains_through_monai(old, archives, tmp_path):
    bundle = upgraded(old("trained"))
    run = run_by_monai("training", bundle, archives / "data", tmp_path / "run", max_steps=2)
    assert (record(run)["steps"], record(run)["parameters"]) == (2, record(bundle)["parameters"])


@pytest.mark.parametrize("name", [*TRAINED, "edited", "encoder", "encoder_0_3"])
def test_the_old_configs_are_kept_and_a_second_upgrade_changes_nothing(old, name, capsys):
    before = contents(bundle := old(name))
    migrated = {stem: read_config(bundle, stem) for stem in STEMS}
    after = contents(upgraded(bundle))
    for path, content in before.items():
        is_config = path.match("configs/*.json")
        assert after[path.parents[1] / OLD_CONFIGS / path.name if is_config else path] == content, path
    assert {stem: json.loads(after[Path("configs", f"{stem}.json")]) for stem in STEMS} == migrated
    first = state(bundle)
    capsys.readouterr()
    assert state(upgraded(bundle)) == first
    assert "is up to date" in capsys.readouterr().out


def test_the_folds_of_an_ensemble_are_upgraded(old, archives, tmp_path):
    ensemble = upgraded(old("ensemble"))
    scan = archives / "data" / "imagesTr" / "smith0.nii.gz"
    for fold in ("fold_0", "fold_1"):
        masks = run_by_monai("inference", ensemble / fold, scan, tmp_path / fold, **FLOAT32)
        expected = voxmix.load(archives / "ensemble" / fold, **FLOAT32).predict(scan).mask
        np.testing.assert_array_equal(load(masks / scan.name), expected)


@pytest.mark.parametrize(("name", "stride"), [("trained", 1), ("ensemble", 1), ("packed", 60)])
def test_an_upgrade_that_is_cut_off_can_be_repeated(old, archives, tmp_path, name, stride):
    """Every file is put in place by a rename. The upgrade is stopped before each of them, or before a sample."""
    expected, rename = contents(upgraded(old(name))), os.replace
    configs = {stem: read_config(archives / name, stem) for stem in STEMS}
    for renames in itertools.count(0, stride):
        bundle, calls = shutil.copytree(archives / name, tmp_path / str(renames) / name), itertools.count()

        def rename_or_stop(*paths, calls=calls, renames=renames):
            if next(calls) == renames:
                raise KeyboardInterrupt
            rename(*paths)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", rename_or_stop)
            if main(["upgrade", str(bundle)]) == 0:
                break
        assert {stem: read_config(bundle, stem) for stem in STEMS} == configs, renames
        assert contents(upgraded(bundle)) == expected, renames
    assert renames > 3 * stride


def predict_apart(bundle, scans, out):
    """Run MONAI's command in another process, and check that the bundle's copy of the package served it."""
    program = "import runpy, sys; runpy.run_module('monai.bundle', run_name='__main__'); "
    program += "print(sys.modules['voxmix'].__file__)"
    settings = flags(config_file=bundle / "configs" / "inference.json", bundle_root=bundle, **FLOAT32)
    done = python(
        "-c", program, "run", "inference", *settings, *flags(dataset_dir=scans, output_dir=out), cwd=out.parent
    )
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout.splitlines()[-1]) == bundle / "voxmix" / "__init__.py"
    return out


def test_an_unpacked_zip_is_upgraded_with_its_package(old, archives, tmp_path):
    bundle = upgraded(old("packed"))
    ours, copied = (
        {path.relative_to(package) for path in package.rglob("*.py")}
        for package in (Path(voxmix.__file__).parent, bundle / "voxmix")
    )
    assert copied <= ours
    assert f'"{voxmix.__version__}"' in (bundle / "voxmix" / "__init__.py").read_text()
    assert "pydantic" in (bundle / "requirements.txt").read_text()
    assert_stored_masks(predict_apart(bundle, scans_of(archives, "trained"), tmp_path / "masks"), archives, "trained")


@pytest.mark.parametrize("name", ["trained", "ensemble"])
def test_an_old_bundle_is_packed_into_a_zip_that_runs(old, archives, tmp_path, name):
    command("pack", old(name), tmp_path / "shared.zip")
    shutil.unpack_archive(tmp_path / "shared.zip", tmp_path)
    assert "pydantic" in (tmp_path / "shared" / "requirements.txt").read_text()
    masks = predict_apart(tmp_path / "shared", scans_of(archives, name), tmp_path / "masks")
    assert_stored_masks(masks, archives, name)


@pytest.mark.parametrize("name", ["trained", "packed", "ensemble", "own"])
def test_our_commands_leave_an_old_bundle_untouched(old, archives, tmp_path, name):
    before, unseen = state(bundle := old(name)), make_dataset(tmp_path / "unseen", 1, first_seed=100)
    command("list", bundle)
    command("predict", bundle, unseen / "imagesTr", tmp_path / "masks")
    command("evaluate", bundle, unseen, tmp_path / "scores")
    command("train", bundle, archives / "data", tmp_path / "again", "--max_steps=1")
    command("pack", bundle, tmp_path / "shared.zip")
    voxmix.load(bundle)
    assert state(bundle) == before


def test_a_study_retrains_nothing_after_its_bundles_are_upgraded(old, tmp_path, capsys):
    bundles = [old(name) for name in ("edited", "trained", "mixer")]
    arms = {"edited": {"bundle": "edited"}, "again": {"bundle": "trained", "retrain": True}}
    arms["given"] = {"bundle": "mixer"}
    settings = {"preset": "cpu", "patch_size": TINY["patch_size"], "max_steps": 2, "batch_size": 2, **NARROW}
    make_dataset(tmp_path / "data", 4, first_seed=100)
    study = {"dataset": "data", "test": 0.5, "seeds": [0], "metrics": ["dice"], "train": settings, "arms": arms}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))

    def runs():
        command("study", tmp_path / "study.yaml", tmp_path / "study")
        files = tmp_path.glob("study/runs/**/*")
        return {path: path.stat().st_mtime_ns for path in files if path.name in ("model.pt", "result.json")}

    before = runs()
    assert sorted(path.name for path in before) == ["model.pt"] * 2 + ["result.json"] * 3
    for bundle in bundles:
        upgraded(bundle)
    capsys.readouterr()
    assert runs() == before
    assert "3 runs, of which 3 are done" in capsys.readouterr().err
