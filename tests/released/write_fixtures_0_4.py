"""Writes ``stored_0_4.tar.xz``. Run it with voxmix 0.4.0 (commit 2d5237b), from a checkout of that commit:

PYTHONPATH=shared:tests python NEW/tests/released/write_fixtures_0_4.py NEW/tests/released
"""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import yaml

import voxmix
from helpers import BUNDLES, ROOT, make_dataset, stopped_at_first_checkpoint, train
from voxmix.cli import main

NARROW = {"embed_width": 4, "width": 4, "stages": 2, "depth": 1}
SMALL = NARROW | {"embed_width": 8, "width": 8, "max_steps": 150, "learning_rate": 0.01}
UNET = {"preset": "auto", "width": 4, "stages": 2, "cpu_bfloat16": False}
OWN = """from torch import nn


class Mixer(nn.Linear):
    def __init__(self, site):
        super().__init__(site.channels, site.channels)
"""


def command(*words):
    assert main(list(map(str, words))) == 0


@contextlib.contextmanager
def editing(path):
    yield (config := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(config, indent=2) + "\n")


def predict(name, scans="data"):
    command("predict", name, scans, f"masks/{name}", "--precision=float32", "--runtime=torch")


def trained():
    predict(train("transformer", Path("data"), Path("mixer"), **SMALL))
    predict(voxmix.train("unet", "data", "unet", max_steps=100, **UNET))
    halves = [[f"smith{index}" for index in range(first, 6, 2)] for first in (0, 1)]
    Path("splits.json").write_text(json.dumps([{"train": halves[1 - k], "val": halves[k]} for k in (0, 1)]))
    predict(train("conv", Path("data"), Path("ensemble"), fold="each", splits="splits.json", **SMALL))


def imported():
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(ROOT / "tests" / "nnunet" / "stored.tar.xz", folder)
        scans = Path(folder, "raw", "Dataset011_Plain")
        command("import-nnunet", Path(folder, "exported.zip"), "nnunet", "--training_scans", scans)
        predict("nnunet", Path(folder, "scans", "Dataset011_Plain"))


def own_parts():
    """A bundle that was trained with a user's parts, and whose ``inference.json`` was edited afterwards."""
    source = shutil.copytree(BUNDLES / "transformer", Path("source"))
    (source / "scripts").mkdir()
    (source / "scripts" / "mine.py").write_text(OWN)
    parts = {
        "mixer": {"_target_": "scripts.mine.Mixer", "_mode_": "callable"},
        "position": "none",
        "loss#loss": {"_target_": "DiceFocalLoss", "to_onehot_y": True, "softmax": True},
        "+train#preprocessing#transforms": [
            {"_target_": "RandShiftIntensityd", "keys": "image", "prob": 1.0, "offsets": 0.2}
        ],
    }
    train(source, Path("data"), Path("own"), **SMALL, **parts)
    shutil.rmtree(source)
    with editing("own/configs/inference.json") as config:
        config["overlap"] = 0.8
        relabel = {"_target_": "MapLabelValued", "keys": "pred", "orig_labels": [1, 2], "target_labels": [2, 1]}
        config["postprocessing"]["transforms"].insert(-1, relabel | {"dtype": "uint8"})
    predict("own")
    keep_weights(train(Path("own"), Path("data"), Path("again")), "own")


def edited_copy():
    """An untrained copy of ``conv`` that was renamed and edited in place."""
    shutil.copytree(BUNDLES / "conv", "edited")
    with editing("edited/configs/train.json") as config:
        config |= {"variant": "my_conv", "learning_rate": 0.02}
        config["presets"]["cpu"]["batch_size"] = 3
        config["train"]["preprocessing"]["transforms"][3]["prob"] = 1.0
    keep_weights(train(Path("edited"), Path("data"), Path("run"), **NARROW), "edited")


def keep_weights(run, name):
    Path("weights").mkdir(exist_ok=True)
    shutil.move(run / "models" / "model.pt", f"weights/{name}.pt")
    shutil.rmtree(run)


def interrupted():
    with stopped_at_first_checkpoint():
        train("conv", Path("data"), Path("interrupted_conv"), max_steps=4, checkpoint_minutes=0, **NARROW)
    keep_weights(train("conv", Path("data"), Path("run"), max_steps=4, **NARROW), "interrupted_conv")
    with stopped_at_first_checkpoint():
        voxmix.train("unet", "data", "interrupted_unet", max_steps=4, checkpoint_minutes=0, **UNET)
    keep_weights(voxmix.train("unet", "data", "run", max_steps=4, **UNET), "interrupted_unet")


def encoder():
    train("swin_unetr_pretrain", Path("data/imagesTr"), Path("encoder"), encoder="conv", fold="all", **NARROW)


def study():
    Path("own_mixer.py").write_text(OWN)
    settings = {"preset": "cpu", "patch_size": [16, 16, 16], "max_steps": 40, "background_logit": 0, **NARROW}
    settings |= {"learning_rate": 0.04}
    design = {"dataset": "data", "folds": 2, "seeds": [0, 1], "train": settings}
    design["arms"] = {"conv": None, "own": {"mixer": {"_target_": "own_mixer.Mixer"}}}
    short = {"arms": ["conv"], "train": {"max_steps": 3}}
    design["pretraining"] = {"P": {"data": 1, **short}, "S": {"method": "self-supervised", "data": "all", **short}}
    Path("study.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(design)), sort_keys=False))
    command("study", "study.yaml", "study")


def shipped():
    for name, commit in (("shipped_0_3", "31aed02"), ("shipped_0_4", "2d5237b")):
        git = ["git", "-C", REPOSITORY, "archive", f"{commit}:bundles"]
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(git))) as archive:
            archive.extractall(name, [one for one in archive if Path(one.name).match("configs/*.json")], filter="data")


def pack(root, path):
    """Archive what a later release reads. Files of one name lie together, where they compress best."""
    unread = {"data", "logs", "__pycache__", "task.json", "best.pt", "figures", ".lock"}
    files = [one.relative_to(root) for one in root.rglob("*") if one.is_file() and one.suffix not in (".html", ".png")]
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for one in sorted(files, key=lambda one: (one.suffix, one.name, one)):
            if unread.isdisjoint(one.parts) and (one.parts[0] != "masks" or one.suffix == ".gz"):
                assert str(root).encode() not in (root / one).read_bytes(), f"{one} holds an absolute path"
                archive.add(root / one, one)


REPOSITORY = Path(__file__).resolve().parents[2]
PARTS = (trained, imported, own_parts, edited_copy, interrupted, encoder, study, shipped)

if __name__ == "__main__":
    assert voxmix.__version__ == "0.4.0"
    out = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache, contextlib.chdir(folder):
        os.environ["VOXMIX_CACHE"] = cache
        make_dataset(Path("data"), 6)
        for part in PARTS:
            part()
        pack(Path(folder), out / "stored_0_4.tar.xz")
