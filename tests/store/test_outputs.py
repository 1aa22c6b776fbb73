"""An output folder is wholly old or wholly new, and loses nothing of a person's."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from exports import write_scan
from helpers import rows, save
from voxmix.cli import main
from voxmix.dicom import identifiers
from voxmix.errors import VoxmixError
from voxmix.util.files import tidy_on_sigterm, walk, write_text
from voxmix.util.outputs import replacing, settled

OLD = {"report.html": "old page", "a.csv": "old a", "gone.csv": "old", "pictures/gone.png": "old picture"}
NEW = {"report.html": "new page", "a.csv": "new a", "b.csv": "new b", "more/b.png": "new picture"}
MINE = {"notes.txt": "mine"}


def write(folder, files, **options):
    with replacing(folder, "test", **options) as staged:
        for name, text in files.items():
            write_text(staged / name, text)


def content(folder):
    return {path.relative_to(folder).as_posix(): path.read_text("latin-1") for path in walk(folder)}


def at_rename(monkeypatch, number, act):
    calls, rename = itertools.count(), Path.rename

    def renaming(source, target):
        if next(calls) == number:
            act()
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", renaming)


@pytest.fixture
def out(tmp_path):
    write(tmp_path / "out", OLD)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    return tmp_path / "out"


def test_stale_results_go_and_a_persons_files_stay(out):
    for name in ("a.csv", "gone.csv", "b.csv"):
        (out / name).write_text(f"my {name}")
    write(out, NEW)
    kept = {f"{name}.edited-1.csv": f"my {name}.csv" for name in ("a", "gone", "b")}
    assert content(out) == NEW | MINE | kept and not (out / "pictures").exists()


@pytest.mark.parametrize("number", range(10))
def test_a_file_that_cannot_be_moved_leaves_the_old_results(out, monkeypatch, number):
    def refuse():
        raise PermissionError(errno.EACCES, "used by another process")

    at_rename(monkeypatch, number, refuse)
    with pytest.raises(VoxmixError, match=r"cannot be replaced \(used by another process"):
        write(out, NEW)
    assert content(out) == OLD | MINE
    write(out, NEW)
    assert content(out) == NEW | MINE


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_kill_at_any_moment_never_mixes_old_and_new(out, monkeypatch, name):
    for number in range(10):
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                at_rename(monkeypatch, number, lambda: os.kill(os.getpid(), getattr(signal, name)))
                with tidy_on_sigterm():
                    write(out, NEW)
            finally:
                os._exit(0)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        left = content(out)
        if name == "SIGTERM" or "report.html" in left:
            assert left == OLD | MINE
        assert left.items() <= (OLD | MINE).items() or left.items() <= (NEW | MINE).items()
        with settled(out, "test"):
            assert content(out) == OLD | MINE


def test_a_manifest_cannot_reach_outside_its_folder(out):
    manifest = out / ".voxmix-test.json"
    stored = json.loads(manifest.read_text())
    outside = shutil.copy(out / "a.csv", out.parent / "outside.csv")
    stored["files"] |= dict.fromkeys(["../outside.csv", str(outside)], stored["files"]["a.csv"])
    manifest.write_text(json.dumps(stored))
    write(out, NEW)
    assert outside.read_text() == "old a"


def bar(shift=0):
    array = np.zeros((16, 12, 5), np.uint8)
    array[2 + shift : 9 + shift, 3:8, 1:4] = 1
    return array


def test_compare_on_a_full_disk_leaves_the_old_verdict_whole(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("voxmix.scoring.output._examples", lambda *_: [])
    for name, shift in (("references", 0), ("near", 1), ("far", 4)):
        save(tmp_path / name / "c.nii", bar(shift))
    assert main(["compare", "references", "out", "a=near", "b=far"]) == 0
    before, limits = content(tmp_path / "out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["report.html"]) // 2, limits[1]))  # only the tables fit
    try:
        assert main(["compare", "references", "out", "a=far", "b=near"]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{Path('out', 'report.html')}: cannot be written" in capsys.readouterr().err
    assert content(tmp_path / "out") == before


def test_two_conversions_at_once_keep_all_cases(tmp_path, monkeypatch):
    cases = set()
    for name in "ab":
        scan = write_scan(tmp_path / name, PatientID=name)
        scan.draw({"organ": scan.box((2, 9), (3, 8), (1, 4))})
        cases.add(scan.series().case)
    write_csv = identifiers.write_csv
    monkeypatch.setattr(identifiers, "write_csv", lambda *table: time.sleep(0.3) or write_csv(*table))

    def convert(name):
        return main(["convert", *map(str, (tmp_path / name, tmp_path / name, tmp_path / "out")), "--format", "nifti"])

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(convert, "ab")) == [0, 0]
    assert {row["case"] for row in rows(tmp_path / "out.identifiers.csv")} == cases
    assert content(tmp_path / "out").keys() == {"dataset.json", *(f"{case}.nii.gz" for case in cases)}


def test_the_mask_of_a_deleted_structure_goes(tmp_path):
    scan = write_scan(tmp_path / "ct")
    box, folder = scan.box((2, 9), (3, 8), (1, 4)), tmp_path / "out" / scan.series().case
    words = ["convert", *map(str, (scan.folder, scan.folder, tmp_path / "out")), "--format", "nifti", "--separate"]
    scan.draw({"bladder": box, "rectum": box})
    assert main(words) == 0
    save(folder / "mine.nii.gz", bar())
    scan.draw({"bladder": box})
    assert main([*words, "--overwrite"]) == 0
    assert content(folder).keys() == {"bladder.nii.gz", "mine.nii.gz"}
