"""What the tests of whole studies share."""

import yaml

from helpers import TINY
from voxmix.study.matrix import Matrix
from voxmix.study.spec import read_study

SMALL = {"preset": "cpu", "patch_size": TINY["patch_size"], "embed_width": 8, "width": 8, "stages": 2}
SMALL |= {"max_steps": 3, "mirror": False, "overlap": 0}


def write(folder, data, **entries):
    content = {"dataset": str(data), "test": "C", "arms": ["conv"], "seeds": [0], "metrics": ["dice"], "train": SMALL}
    (folder / "study.yaml").write_text(yaml.safe_dump(content | entries, sort_keys=False))
    return folder / "study.yaml"


def plan(folder, data, **entries):
    return Matrix(read_study(write(folder, data, **entries)), folder / "runs")
