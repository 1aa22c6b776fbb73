import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pydicom
import pytest
import torch

from exports import SECRETS, write_scan
from helpers import ROOT, blobs, load, predict, record, rows, save, weights
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.inference.evaluator import ScanEvaluator


def export(folder, offset=0, **options):
    return write_scan(folder, blobs(0)[0].round().clip(-1024) + offset, "HFP", (1.5, 1.5, 2), **options)


def test_filters_choose_series_and_the_status_says_what_became_of_each(trained, tmp_path, capsys):
    series = {
        "wanted": export(tmp_path / "in" / "a", SeriesDescription="$RT  Pelvis #2 [3mm]", BodyPartExamined="PELVIS"),
        "offset": export(tmp_path / "in" / "b", 1024, SeriesDescription="Müller head"),
        "mr": export(tmp_path / "in" / "c", modality="MR", SeriesDescription="pelvis", BodyPartExamined="PELVIS"),
    }
    names, status = {scan.series().case: name for name, scan in series.items()}, tmp_path / "status.json"

    def run(*words):
        code = main(
            ["predict", str(trained), str(tmp_path / "in"), str(tmp_path / "out"), f"--status={status}", *words]
        )
        found = json.loads(status.read_text())
        assert not any(secret in json.dumps(found, ensure_ascii=False) for secret in SECRETS)
        return (
            code,
            found["state"],
            {names[one["case"]]: one["state"] for one in found["cases"] if one["state"] != "skipped"},
        )

    assert run("--strict", "--body-part", "thorax") == (4, "skipped", {})
    assert "BodyPartExamined is empty" in capsys.readouterr().err and not list(tmp_path.glob("out/case_*"))
    assert [name for case, name in names.items() if case in page(tmp_path / "out")] == ["offset"]
    assert run("--strict", "--description", "$rt pelvis #? [3mm]") == (0, "ok", {"wanted": "ok"})
    assert run("--strict", "--modality", "ct", "pt", "--body_part", "head", "pelvis") == (0, "ok", {"wanted": "ok"})
    assert run("--modality", "CT") == (0, "warnings", {"wanted": "ok", "offset": "warnings"})
    assert run("--modality", "CT", "--strict")[0] == 3  # though nothing was left to predict
    series["offset"].path(7).unlink()
    assert run("--modality", "CT", "--strict") == (1, "failed", {"wanted": "ok", "offset": "failed"})
    assert run("--modality", "X-ray") == (1, "failed", {})
    assert not any(secret in (tmp_path / "out" / "review.html").read_text(encoding="utf-8") for secret in SECRETS)


def test_a_filter_needs_dicom_and_the_status_replaces_no_other_file(trained, tmp_path, capsys):
    scan = save(tmp_path / "a.nii", blobs(0)[0])
    content, command = scan.read_bytes(), ["predict", str(trained), str(scan), str(tmp_path / "out")]
    assert main([*command, "--modality", "CT"]) == 1 and "are not DICOM" in capsys.readouterr().err
    assert main([*command, "--status", str(scan)]) == 1 and scan.read_bytes() == content


def page(out):
    return (out / "review.html").read_text(encoding="utf-8")


def test_a_failure_stays_in_the_review_until_that_case_succeeds(trained, tmp_path, monkeypatch):
    bad, good, out = export(tmp_path / "bad"), export(tmp_path / "good"), tmp_path / "out"
    bad.path(7).rename(tmp_path / "late")
    assert [main(["predict", str(trained), str(scan.folder), str(out)]) for scan in (bad, good)] == [1, 0]
    assert "a slice is missing" in page(out)
    (tmp_path / "late").rename(bad.path(7))
    predict(trained, bad.folder, out)
    assert "a slice is missing" not in page(out) and len({row["case"] for row in rows(out / "review.csv")}) == 2

    monkeypatch.setattr(ScanEvaluator, "run", Mock(side_effect=KeyboardInterrupt))
    assert main(["predict", str(trained), str(good.folder), str(out), "--overwrite", "True"]) == 130
    assert "or was stopped" in page(out) and {row["case"] for row in rows(out / "review.csv")} == {bad.series().case}


@pytest.fixture
def other(trained, tmp_path):
    """A bundle with slightly other weights."""
    bundle = shutil.copytree(trained, tmp_path / "other")
    changed = {name: value * 0.99 if value.is_floating_point() else value for name, value in weights(bundle).items()}
    torch.save(changed, bundle / "models" / "model.pt")
    return bundle


@pytest.mark.parametrize("kind", ["rtstruct", "seg", "nifti"])
def test_another_model_s_contours_are_not_lost_unasked(trained, other, tmp_path, kind):
    scans, out = export(tmp_path / "in").folder, tmp_path / "out"
    (path,) = predict(trained, scans, out, format=kind).glob("case_*.*.*[mz]")
    first = path.read_bytes()
    if kind == "nifti":
        predict(other, scans, out)
        assert [kept.read_bytes() for kept in out.glob(".earlier/*")] == [first]
    else:
        with pytest.raises(VoxmixError, match="contours of another model"):
            predict(other, scans, out, format=kind)
        assert path.read_bytes() == first
        predict(other, scans, out, format=kind, overwrite=True)
    assert path.read_bytes() != first


def test_a_file_that_appears_during_the_prediction_is_not_replaced(trained, tmp_path, monkeypatch):
    mine, run = tmp_path / "out" / "a.nii.gz", ScanEvaluator.run
    monkeypatch.setattr(ScanEvaluator, "run", lambda self: save(mine, blobs(1)[1]) and run(self))
    with pytest.raises(VoxmixError, match="is not a mask from voxmix"):
        predict(trained, save(tmp_path / "a.nii", blobs(0)[0]), mine.parent)
    np.testing.assert_array_equal(load(mine), blobs(1)[1])


@pytest.mark.parametrize(
    ("names", "code"),
    [
        (["Müller Jan/scan.nii"], 0),
        (["Müller Jan/ct.nii", "MRN4711/ct.nii", "Müller Jan/MRN4711.zip"], 0),
        (["Müller Jan/MRN4711_broken.nii", "Müller Jan/scan.nii"], 1),
        (["Müller Jan/ct.nii", "Müller Jan/ct.nii.gz"], 1),
    ],
)
def test_scans_among_dicom_bring_no_identifier_into_the_output(trained, tmp_path, monkeypatch, names, code):
    monkeypatch.chdir(tmp_path)
    export(Path("scans", "Müller Jan"))
    for path in (Path("scans", name) for name in names):
        path.write_text("junk") if "broken" in path.name or path.suffix == ".zip" else save(path, blobs(0)[0])
    assert main(["predict", str(trained), "scans", "out", "--status", "out/status.json"]) == code
    status = json.loads(Path("out/status.json").read_text())
    written = [json.dumps(status, ensure_ascii=False), *map(str, Path("out").rglob("*"))]
    written += [re.sub('base64,[^"]*', "", path.read_text("utf-8")) for path in Path("out").glob("review.*")]
    assert not [secret for secret in SECRETS if secret in " ".join(written)]
    assert status["error"] or "lie among other scans, and are not read: 18 in a folder" in " ".join(status["notes"])
    coded = {case["case"] for case in status["cases"]} - {"scan"}
    assert not coded or coded == {row["case"] for row in rows(Path("out.identifiers.csv"))}


@pytest.mark.parametrize("facts", [{"spacing_range": [[9] * 3] * 2}, {"volume_range_ml": {"2": [5, 9]}}])
def test_a_warning_of_an_ensemble_s_member_counts(trained, other, tmp_path, facts):
    stored = record(other)
    (other / "models" / "training.json").write_text(json.dumps(stored | {"data": stored["data"] | facts}))
    words = ["predict", str(trained), str(export(tmp_path / "in").folder), str(tmp_path / "out"), "--strict"]
    assert [main(words), main([*words, "--ensemble", str(other)])] == [0, 3]
    assert "outside the training range" in page(tmp_path / "out")


def numbered(scan, numbers):
    for index, number in enumerate(numbers):
        scan.slices[index].InstanceNumber = number
        scan.slices[index].save_as(scan.path(index))
    return scan


@pytest.mark.parametrize("kept", [[*range(18)], [0, 2, 4, 6, *range(8, 17)]])
def test_the_review_gives_the_image_number_of_the_slice_at_that_position(trained, tmp_path, kept):
    image = blobs(0)[0].round().clip(-1024)[:, :, kept]
    scan = write_scan(tmp_path / "in", image, "HFP", (1.5, 1.5, 2), heights=np.multiply(kept, 2))
    numbered(scan, range(len(kept), 0, -1))
    heights = {str(image.InstanceNumber): -float(image.ImagePositionPatient[2]) for image in scan.slices}
    for row in rows(predict(trained, scan.folder, tmp_path / "out") / "review.csv"):
        numbers, positions = row["slices"].split("; "), row["positions_mm"].split("; ")
        assert positions == [f"{'I' if heights[number] > 0 else 'S'} {abs(heights[number]):.1f}" for number in numbers]
        assert f"slice {numbers[0]} ({positions[0]} mm)" in page(tmp_path / "out")


def test_headers_show_a_series_that_lacks_an_end(tmp_path):
    whole = numbered(write_scan(tmp_path / "whole", ImagesInAcquisition=5), range(1, 6))
    assert not whole.series().notes
    whole.path(4).unlink()
    assert "4 of the 5 images" in whole.series().notes[0]
    assert "numbered from 91" in numbered(write_scan(tmp_path / "late"), range(91, 96)).series().notes[0]


#: The scanner and the planning system. Every process ends with the first one of the namespace.
HOSPITAL = """
ip link set lo up
mkdir tps
storescp -aet TPS -od tps 11113 &
sh receiver.sh &
until echoscu -q 127.0.0.1 11112 && echoscu -q 127.0.0.1 11113; do sleep 0.2; done
for part in stalled unnamed rest; do  # the next study ends each part, as a stall would
    storescu -aec VOXMIX +sd +r 127.0.0.1 11112 scanner/$part
done
until grep -qs 'cannot match' attention.log && [ -n "$(ls tps)" ]; do
    grep -s '"failed"\\|"warnings",' inbox/*.json && exit 1
    sleep 0.2
done
echoscu 127.0.0.1 11113  # is answered once the file is stored
"""


@pytest.mark.slow
def test_the_manual_s_recipe_sends_the_whole_series_once_and_tells_of_a_skipped_one(trained, tmp_path):
    """storescp listens on every interface, so it gets a network of its own that has only the loopback."""
    if absent := [name for name in ("storescp", "storescu", "jq", "flock", "ip", "unshare") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(absent)}")
    alone = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no private network")
    script, receiver = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "review.md").read_text(encoding="utf-8"), re.S)
    (tmp_path / "on-study.sh").write_text(script.replace("quiet=600", "quiet=6"))
    (tmp_path / "receiver.sh").write_text(receiver.replace("timeout 30", "timeout 2"))
    (tmp_path / "RUN").symlink_to(trained)
    (tmp_path / "voxmix").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m voxmix "$@"\n')
    (tmp_path / "voxmix").chmod(0o755)
    scan = numbered(export(tmp_path / "scanner" / "stalled", BodyPartExamined="PELVIS"), range(1, 19))
    first, rest = scan.slices[0], tmp_path / "scanner" / "rest"
    export(rest / "mr", modality="MR", StudyInstanceUID=first.StudyInstanceUID)
    for index in range(13, 18):
        shutil.move(scan.path(index), rest)
    unnamed = export(tmp_path / "scanner" / "unnamed").series().case
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([*alone, "sh", "-c", HOSPITAL], cwd=tmp_path, env=environment, timeout=300, check=True)
    (received,) = map(pydicom.dcmread, (tmp_path / "tps").iterdir())
    assert [roi.ROIName for roi in received.StructureSetROISequence] == ["ball", "cube"]
    (frame,) = received.ReferencedFrameOfReferenceSequence
    assert frame.FrameOfReferenceUID == first.FrameOfReferenceUID
    assert len(frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence[0].ContourImageSequence) == 18
    told = (tmp_path / "attention.log").read_text()
    assert told.count("NOT SENT") == 1 and unnamed in told and unnamed in page(tmp_path / "contours")
    assert not any(secret in told for secret in (*SECRETS, first.StudyInstanceUID))
