"""Writes this folder's fixtures. Run it with voxmix 0.3.0 (commit 31aed02), from a checkout of that commit:

PYTHONPATH=shared:tests python NEW/tests/released/write_fixtures.py NEW/tests/released
"""

import argparse
import ast
import importlib
import inspect
import json
import os
import pkgutil
import re
import shutil
import sys
import tempfile
from pathlib import Path

import yaml

import voxmix
from exports import write_scan
from helpers import BUNDLES, blobs, make_dataset, predict, stopped_at_first_checkpoint, train
from voxmix import cli

NARROW = {"embed_width": 4, "width": 4, "stages": 2, "depth": 1}
OWN = "from torch import nn\n\n\nclass Mixer(nn.Linear):\n    def __init__(self, site):\n"
OWN += "        super().__init__(site.channels, site.channels)\n"


def arguments(thing):
    try:
        return list(inspect.signature(thing).parameters) if callable(thing) else None
    except (TypeError, ValueError):
        return None


def names(module):
    """The public names that a module defines or lists in ``__all__``, and the public members of its classes."""
    found = dict.fromkeys(getattr(module, "__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        targets = [*getattr(node, "targets", ()), *([node.target] if isinstance(node, ast.AnnAssign) else ())]
        own = [one.id for target in targets for one in ast.walk(target) if isinstance(one, ast.Name)]
        found |= dict.fromkeys(own)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = arguments(thing := getattr(module, node.name))
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                if isinstance(member, ast.FunctionDef):
                    found[f"{node.name}.{member.name}"] = arguments(getattr(thing, member.name))
    return {name: value for name, value in found.items() if not re.search(r"(^|\.)_", name)}


def flags(command):
    importlib.import_module(f"voxmix.cli.{command.replace('-', '_')}").add_arguments(
        parser := argparse.ArgumentParser()
    )
    return sorted(set(re.findall(r"--[\w-]+", parser.format_help())) - {"--name"})


def ids(config):
    sections = [name for name in ("train", "validate") if name in config]
    return [*config, *(f"{name}#{key}" for name in sections for key in config[name])]


def interfaces():
    modules = [one.name for one in pkgutil.walk_packages(voxmix.__path__, "voxmix.")]
    files = sorted(path for path in BUNDLES.glob("*/configs/*.json") if path.stem != "metadata")
    targets = {name for path in files for name in re.findall(r'"_target_": "(voxmix[\w.]+)"', path.read_text())}
    return {
        "names": {name: names(importlib.import_module(name)) for name in modules},
        "targets": sorted(targets),
        "ids": {path.relative_to(BUNDLES).as_posix(): " ".join(ids(json.loads(path.read_text()))) for path in files},
        "flags": {command: flags(command) for command in cli.COMMANDS},
    }


def stored(root):
    os.environ["VOXMIX_CACHE"] = tempfile.mkdtemp()
    data = make_dataset(root / "data", 6)
    trained = train("conv", data, root / "trained", max_steps=150, **NARROW | {"embed_width": 8, "width": 8})
    predict(trained, data, root / "masks")
    cli.main(["pack", str(trained), str(root / "packed.zip")])
    for name, changes in (("interrupted", {}), ("interrupted_own_loss", {"loss#weights": [1, 1]})):
        with stopped_at_first_checkpoint():
            train("conv", data, root / name, max_steps=4, checkpoint_minutes=0, **NARROW, **changes)
    train("conv", data, root / "undisturbed", max_steps=4, **NARROW)
    train("swin_unetr_pretrain", data / "imagesTr", root / "encoder", encoder="conv", fold="all", **NARROW)

    (root / "own_mixer.py").write_text(OWN)
    settings = {"preset": "cpu", "patch_size": [16, 16, 16], "max_steps": 100, "background_logit": 0, **NARROW}
    settings |= {"learning_rate": 0.02}
    study = {"dataset": "data", "test": 0.34, "seeds": [0, 1], "train": settings, "pretraining": {"P": {"data": 2}}}
    study["pretraining"]["P"]["arms"] = ["conv"]
    study["arms"] = {"conv": None, "own": {"mixer": {"_target_": "own_mixer.Mixer"}}}
    (root / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    assert cli.main(["study", str(root / "study.yaml"), str(root / "study")]) == 0

    for index in range(2):
        scan = write_scan(root / "exports" / str(index), blobs(index)[0].round().astype(int), PatientID=f"P{index}")
        scan.draw({"ball": scan.box((6, 14), (2, 10), (5, 13))})
    (root / "organs.yaml").write_text("ball:")
    cli.main(["import-dicom", str(root / "exports"), str(root / "imported"), f"--organs={root / 'organs.yaml'}"])
    # Only what a later release reads is kept, so that the archive stays small.
    unread = ("logs", "__pycache__", "learning_curve.png", "task.json", "best.pt", "figures", "report.html")
    for pattern in ("data", *(f"**/{name}" for name in unread)):
        for path in list(root.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    out = Path(sys.argv[1])
    (out / "interfaces.json").write_text(
        re.sub(r"\n {4,}|\n {3}(?=\])", " ", json.dumps(interfaces(), indent=1)) + "\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        stored(Path(folder))
        shutil.make_archive(out / "stored_0_3", "xztar", folder)
