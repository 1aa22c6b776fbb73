"""Folds from a file, on cases that exist only as names and hashes."""

import json
from pathlib import Path

import pytest

from voxmix.dataset.cases import Case
from voxmix.dataset.split import read_splits
from voxmix.errors import VoxmixError

PATIENTS = {"Ann_1": "ann", "Ann_2": "ann", "bob": "bob", "copy": "eve", "7": "kim"}
CASES = [
    Case(name, (Path(f"{name}_0000.nii"),), Path(f"{name}.nii"), {"patient": one}) for name, one in PATIENTS.items()
]
HASHES = ["a", "b", "c", "c", "d"]
TWO_FOLDS = [({"bob", "7"}, {"Ann_1", "Ann_2"}), ({"Ann_1", "Ann_2"}, {"bob", "7"})]


def read(folder, content):
    path = folder / ("cases.csv" if isinstance(content, str) else "splits_final.json")
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return read_splits(path, CASES, HASHES)


@pytest.mark.parametrize(
    "content",
    [
        [{"train": sorted(train), "val": sorted(val)} for train, val in TWO_FOLDS],
        [
            {"train": ["BOB", 7], "val": ["labelsTr/Ann_1.nii.gz", "Ann_2_0000.nii"], "test": ["copy"]},
            {"train": ["ann_1", "ann_2 ", "ann_2"], "val": ["bob", "7"]},
        ],
        "case,fold\nAnn_1,0\nAnn_2,0\nbob,1\n7,1\ncopy,\n",
        "Case;CV fold\nann_1.nii;0,0\nAnn_2;fold_0\nbob;1.0\n7;01\n",
    ],
)
def test_a_split_is_read_however_it_is_spelt(tmp_path, content):
    assert read(tmp_path, content) == TWO_FOLDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"train": ["bob", "zoe"], "val": ["yan"]}], r"2 case\(s\) that the data set lacks: yan, zoe"),
        (
            [{"train": ["bob"], "val": ["7"]}, {"train": ["Ann_1"], "val": ["Ann_2"]}],
            "fold 1 .* Ann_1 and Ann_2 are of one",
        ),
        ([{"train": ["bob"], "val": ["copy"]}], "bob and copy are the same scan"),
        ([{"train": ["bob", "7"], "val": ["BOB"]}], "bob is on both sides"),
        ([{"train": [], "val": ["bob"]}], "no case to train on"),
        ([{"train": ["bob"], "validation": ["7"]}], "no list of names under 'val'"),
        ([{"train": "bob", "val": ["7"]}], "no list of names under 'train'"),
        ({"train": ["bob"], "val": ["7"]}, "no list of folds"),
        ([], "no list of folds"),
        ("case,fold\nAnn_1,0\nAnn_2,1\n", "Ann_1 are of one patient"),
        ("case,fold\nbob,0\nzoe,1\n", "lacks: zoe"),
        ("case,fold\nbob,1\n7,2\n", "its folds are 1, 2. Number two or more, from 0"),
        ("case,fold\nbob,0\n7,test\n", "the fold of 7 is 'test'"),
        ("case,folder\nbob,0\n7,1\n", "has 0 columns of folds"),
    ],
)
def test_a_fault_is_named(tmp_path, content, message):
    with pytest.raises(VoxmixError, match=message):
        read(tmp_path, content)
