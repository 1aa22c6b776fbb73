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
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from exports import write_scan
from helpers import evaluate, make_dataset, make_plan, rows, save
from voxmix.bundle.record import read_record
from voxmix.bundle.writing import write_ensemble
from voxmix.cli import main
from voxmix.dataset.layouts import find_cases
from voxmix.dataset.survey import Surveyor
from voxmix.dicom import identifiers
from voxmix.errors import VoxmixError
from voxmix.transforms.cache import Cache
from voxmix.util import source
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
    before = content(tmp_path / "out")
    with disk_full_at(len(before["report.html"]) // 2):  # only the tables fit
        assert main(["compare", "references", "out", "a=far", "b=near"]) == 1
    assert f"{Path('out', 'viewer', 'index.html')}: cannot be written" in capsys.readouterr().err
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


def test_two_imports_at_once_keep_all_cases(tmp_path, monkeypatch):
    for name in "ab":
        scan = write_scan(tmp_path / name, PatientID=name)
        scan.draw({"organ": scan.box((2, 9), (3, 8), (1, 4))})
    (organs := tmp_path / "organs.yaml").write_text("organ:\n")
    write_csv = identifiers.write_csv
    monkeypatch.setattr(identifiers, "write_csv", lambda *table: time.sleep(0.3) or write_csv(*table))
    commands = [["import-dicom", str(tmp_path / name), str(tmp_path / "data"), f"--organs={organs}"] for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(main, commands)) == [0, 0]
    assert len(find_cases(tmp_path / "data").cases) == len(rows(tmp_path / "data" / "cases.csv")) == 2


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


@contextmanager
def disk_full_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_evaluation_replaces_its_masks_and_scores_together(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("voxmix.scoring.output._examples", lambda *_: [])
    first, second = (make_dataset(tmp_path / str(seed), 1, first_seed=seed) for seed in (20, 21))
    words = ["evaluate", str(trained), str(second), str(out := tmp_path / "out")]
    for path in list(first.glob("*/smith*")):
        path.rename(path.with_name("other.nii.gz"))
    evaluate(trained, first, out)
    before = content(out)
    with disk_full_at(len(before["report.html"]) // 2):
        assert main(words) == 1
    assert content(out) == before and "predictions/other.nii.gz" in before
    assert main(words) == 0
    assert [path.name for path in (out / "predictions").iterdir()] == [f"{rows(out / 'cases.csv')[0]['case']}.nii.gz"]


def test_a_bundle_that_cannot_be_written_leaves_the_old_one_whole(trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "bundle")
    (out / "models" / "model.ts").write_text("an export of the old weights")
    before, changed = content(out), replace(read_record(trained), steps=1)
    with disk_full_at((out / "models" / "model.pt").stat().st_size // 2), pytest.raises(VoxmixError, match="Free some"):
        write_ensemble(out, [trained], changed, {})
    assert content(out) == before
    write_ensemble(out, [trained], changed, {})
    assert read_record(out).steps == 1 and content(out).keys() == before.keys() - {"models/model.ts"}


def test_prepared_cases_are_made_again_after_a_change_to_the_code_that_prepares_them(tmp_path, monkeypatch):
    package = shutil.copytree(source.PACKAGE, tmp_path / "voxmix", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(source, "PACKAGE", package)
    (case,) = find_cases(make_dataset(tmp_path / "data", 1)).cases

    def files_after_changing(module):
        (package / module).write_bytes((package / module).read_bytes() + b"\nCHANGED = True\n")
        source.source_digest.cache_clear()
        Cache(tmp_path / "cache", make_plan(), Surveyor(folder=tmp_path / "cache")).fill([case])
        source.source_digest.cache_clear()
        return [len(list(tmp_path.glob(f"cache/*/{pattern}"))) for pattern in ("*.image.npy", "*.npz")]

    modules = ("cli/__init__.py", "report/page.py", "transforms/prepare.py", "image/formats.py")
    assert list(map(files_after_changing, modules)) == [[1, 1], [1, 1], [2, 1], [3, 2]]
