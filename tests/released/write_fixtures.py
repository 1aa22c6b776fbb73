"""Writes this folder's fixtures. Run it from a checkout of a release:

PYTHONPATH=shared:tests python NEW/tests/released/write_fixtures.py NEW/tests/released

voxmix 0.3.0 (commit 31aed02) writes ``stored_0_3.tar.xz``. voxmix 0.4.0 (commit 2d5237b) writes what its help and its
manual promise: ``interfaces.json`` and ``manual_0_4.json``.
"""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import yaml
from monai.bundle import ConfigParser

import voxmix
from exports import write_scan
from helpers import BUNDLES, ROOT, blobs, make_dataset, predict, stopped_at_first_checkpoint, train
from voxmix import cli

NARROW = {"embed_width": 4, "width": 4, "stages": 2, "depth": 1}
OWN = "from torch import nn\n\n\nclass Mixer(nn.Linear):\n    def __init__(self, site):\n"
OWN += "        super().__init__(site.channels, site.channels)\n"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(BUNDLES.glob("*/docs/README.md"))]
#: The manual shows these without their module.
SHORT_NAMES = ["voxmix.Model", "voxmix.Prediction"]


def blocks(page):
    """The language and the text of each block of code."""
    return re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", page.read_text())


def examples():
    return [
        {"page": page.relative_to(ROOT).as_posix(), "language": language, "text": text}
        for page in PAGES
        for language, text in blocks(page)
        if language in ("yaml", "python")
    ]


def flags(command):
    """The flags in a command's help, settings included, and the choices of those that have any."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.main([*command.split(), "--help"])
    entries = re.findall(r"(?m)^  (-\S+(?: \S+)*)", printed.getvalue().partition("\noptions:\n")[2])
    found = []
    for entry in entries:
        is_setting = entry.startswith("--") and re.match(r"\S+ [a-z]", entry)  # its help follows at once
        found += entry.split()[:1] if is_setting else re.findall(r"(?:^|, )(--?[\w-]+(?: \{.*?\})?)", entry)
    return sorted(found)


def command_lines():
    texts = [text.replace("\\\n", " ") for page in PAGES for _, text in blocks(page)]
    lines = [line for text in texts for line in re.findall(r"(?m)^(?:flock \S+ )?voxmix ([^|\n]*)", text)]
    return sorted({shlex.join(shlex.split(line, comments=True)) for line in lines})


def config_ids(manual):
    """The words that the manual sets as code or as a flag, and that are an id of some shipped config."""
    files = [path for path in BUNDLES.glob("*/configs/*.json") if path.stem != "metadata"]
    parsers = [ConfigParser(json.loads(path.read_text())) for path in files]
    words = re.findall(r"(?:`\+?|--|@|monai\.bundle run |_export )(\w+(?:#\w+)*)", manual)
    return sorted({word for word in words if any(word in parser for parser in parsers)})


def interfaces():
    manual = "\n".join(page.read_text() for page in PAGES)
    names = {*re.findall(r"\bvoxmix(?:\.\w+)+", manual), *SHORT_NAMES} - {"voxmix.lock"}  # which is a file
    calls = re.findall(r"(?m)^\| `((?:voxmix|Model)\.[\w.]+\(.*?\))`", manual)
    return {
        "flags": {command: flags(command) for command in ("", *cli.COMMANDS)},
        "command_lines": command_lines(),
        "ids": config_ids(manual),
        "names": sorted(names),
        "calls": [call.replace("Model.", "voxmix.Model.") for call in calls],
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
    if voxmix.__version__ == "0.4.0":
        for name, content in (("interfaces", interfaces()), ("manual_0_4", examples())):
            (out / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    else:
        assert voxmix.__version__ == "0.3.0"
        with tempfile.TemporaryDirectory() as folder:
            stored(Path(folder))
            shutil.make_archive(out / "stored_0_3", "xztar", folder)
