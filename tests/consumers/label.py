"""Serves a bundle with MONAI Label's own tasks, and trains it twice: label.py BUNDLE DATA OUT"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import stubs

stubs.install()

from monailabel.tasks.infer.bundle import BundleInferTask  # noqa: E402
from monailabel.tasks.train.bundle import BundleTrainTask  # noqa: E402

bundle, data, out = map(Path, sys.argv[1:])
items = [{"image": str(path), "label": str(data / "labelsTr" / path.name)} for path in sorted(data.glob("imagesTr/*"))]
serving, training = BundleInferTask(str(bundle), {}), BundleTrainTask(str(bundle), {})
for turn in range(3):
    if turn:
        training({"model": "ours", "max_epochs": 1, "device": "cpu"}, SimpleNamespace(datalist=lambda: items))
    mask, answer = serving({"image": items[0]["image"], "device": "cpu"})
    shutil.move(mask, out / f"{turn}.nii.gz")
    shutil.copytree(bundle, out / f"bundle{turn}")
    restarted = BundleInferTask(str(bundle), {})
    offered = restarted.config()["model_filename"]
    (out / f"{turn}.json").write_text(json.dumps([answer["label_names"], restarted.labels, offered]))
