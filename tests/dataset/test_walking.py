"""The walker accounts for all that it passes over, and faults of the file system get a message."""

import errno
import os
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest

from helpers import blobs, make_dataset, make_plan, python, save
from voxmix.cli import main
from voxmix.dataset.check import check_dataset
from voxmix.dataset.layouts import find_cases, find_scans
from voxmix.dataset.scans import is_dicom_zip, passed_over
from voxmix.dataset.survey import Surveyor
from voxmix.errors import VoxmixError
from voxmix.transforms.cache import Cache
from voxmix.util import console
from voxmix.util.files import PARTIAL, clear_partial, walk

DICOM = bytes(128) + b"DICM" + bytes(20)


@pytest.fixture
def root(tmp_path):
    return make_dataset(tmp_path / "data", 2)


def zipped(path, name, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("README.txt", "an export")
        archive.writestr(name, content)
    return path


@pytest.mark.parametrize("seed", range(5))
def test_the_walker_finds_what_os_walk_finds_once_even_through_a_loop(tmp_path, seed):
    random = np.random.default_rng(seed)
    for index in range(30):
        folder = tmp_path.joinpath(*random.choice(["a", "B", "c d", "é"], random.integers(4)))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.nii").touch()
    expected = sorted(Path(parent, name) for parent, _, names in os.walk(tmp_path) for name in names)
    (folder / "loop").symlink_to(tmp_path)
    (folder / ".hidden.nii").touch()
    assert list(walk(tmp_path)) == expected


def test_a_zip_that_holds_dicom_is_told_by_its_content(tmp_path):
    assert is_dicom_zip(zipped(tmp_path / "a.ZIP", "patient/series/IM1", DICOM))
    assert not is_dicom_zip(zipped(tmp_path / "b.zip", "scan.nii.gz", b"\x02\x00\x00\x00"))
    (tmp_path / "c.zip").write_bytes(b"no archive")
    assert not is_dicom_zip(tmp_path / "c.zip")
    (said,) = passed_over(tmp_path, reads_dicom=True)
    assert "2 archive(s)" in said and "a.ZIP" not in said


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lost.mgz", "lost.npy", "lost.tar.gz", "lost.7z", "lost.img", "deep/lost.mnc"])
def test_check_and_score_name_what_they_do_not_read(root, tmp_path, capsys, name):
    for folder in ("imagesTr", "labelsTr"):
        (root / folder / name).parent.mkdir(exist_ok=True)
        (root / folder / name).write_bytes(b"voxels")
        (root / folder / "notes.txt").write_text("no scan")
    assert main(["check", str(root)]) == 0
    said = capsys.readouterr().out
    assert str(root / "imagesTr" / name) in said and "notes.txt" not in said
    assert main(["score", str(root / "labelsTr"), str(root), str(tmp_path / "out")]) == 0
    assert str(root / "labelsTr" / name) in capsys.readouterr().err
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "were not read" in page and "lost." not in page


def test_a_folder_that_cannot_be_read_is_an_error_that_names_it(root, tmp_path, capsys, monkeypatch):
    locked = [save(root / folder / "locked" / "a.nii", blobs(0)[1]).parent for folder in ("imagesTr", "labelsTr")]

    def scandir(path, real=os.scandir):  # rights do not bind root
        if not isinstance(path, int) and Path(path) in locked:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    for words in (["check", root], ["check", locked[0]], ["score", root / "labelsTr", root, tmp_path / "out"]):
        assert main(list(map(str, words))) == 1
        assert "locked: cannot be read (Permission denied)" in capsys.readouterr().err
    with pytest.raises(VoxmixError, match="locked: cannot be read"):
        find_scans(root)


def test_a_link_that_leads_nowhere_is_an_error(root):
    (root / "imagesTr" / "site_b").symlink_to(root / "unmounted")
    with pytest.raises(VoxmixError, match="site_b: is a link that leads nowhere"):
        find_scans(root)


def test_an_unfinished_import_is_refused(root, tmp_path, capsys):
    (root / ".import-unfinished").touch()
    for words in (["check", root], ["score", root / "labelsTr", root, tmp_path / "out"]):
        assert main(list(map(str, words))) == 1
        assert "This import did not finish" in capsys.readouterr().err


@pytest.mark.slow
def test_deeply_nested_files_get_a_message(root, tmp_path, capsys):
    for name in ("names.yaml", "dataset.json"):
        (root / name).write_text("[" * 100_000 + "]" * 100_000)
        assert main(["score", *map(str, (root / "labelsTr", root, tmp_path / "out", "--labels", root / name))]) == 1
        assert f"{name}: is nested too deeply" in capsys.readouterr().err


def test_a_read_only_cache_is_no_fault_of_the_data(root, tmp_path, monkeypatch):
    def read_only(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    dataset, surveyor = find_cases(root), Surveyor(folder=tmp_path / "cache")
    monkeypatch.setattr(Path, "mkdir", read_only)
    assert check_dataset(dataset, surveyor) == []
    with pytest.raises(VoxmixError, match=r"the cache cannot be written \(Read-only file system\).*--cache_dir"):
        Cache(tmp_path / "cache", make_plan(), surveyor).fill(dataset.cases)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_writer_leaves_no_partial_file_for_long(tmp_path, number):
    program = (
        "import os, pathlib, sys\nfrom voxmix.util.files import atomic, tidy_on_sigterm\n"
        "with tidy_on_sigterm(), atomic(pathlib.Path(sys.argv[1])) as path:\n"
        "    path.write_text('half')\n    os.kill(os.getpid(), int(sys.argv[2]))"
    )
    assert python("-c", program, tmp_path / "a.nii", int(number)).returncode == -number
    assert len(list(tmp_path.iterdir())) == (number == signal.SIGKILL)
    (tmp_path / f"{PARTIAL}0badf00d-from_0.3.0.nii").touch()
    (in_use := tmp_path / f"{PARTIAL}{os.getppid()}.0badf00d-b.nii").touch()
    clear_partial(tmp_path)
    assert list(tmp_path.iterdir()) == [in_use]


def test_a_log_gets_a_few_plain_lines_of_progress(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: clock[0])
    for index in console.progress(range(100), "scoring", delay=0, mininterval=0, miniters=1):
        clock[0] += 1
        if index == 50:
            console.say("a warning")
    log = capsys.readouterr().err
    assert "\r" not in log and "\x1b" not in log
    assert [line.partition(" [")[0] for line in log.splitlines()] == [
        *("scoring: 0/100", "scoring: 30/100", "a warning", "scoring: 60/100", "scoring: 90/100", "scoring: 100/100")
    ]


def test_a_line_of_progress_in_a_format_of_its_own_has_no_bar(capsys):
    list(console.progress(range(2), "study", delay=0, bar_format="{desc} {percentage:.0f}%|{bar:20}| done"))
    assert capsys.readouterr().err == "study 0% done\nstudy 100% done\n"
