import json
import os
import re
import shutil
import subprocess
import sys

import pydicom
import pytest

from exports import SECRETS, write_scan
from helpers import ROOT, blobs, save
from voxmix.cli import main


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
    assert "BodyPartExamined is empty" in capsys.readouterr().err and not (tmp_path / "out").exists()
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


#: The scanner and the planning system. Every process ends with the first one of the namespace.
HOSPITAL = """
ip link set lo up
mkdir tps
storescp -aet TPS -od tps 11113 &
sh receiver.sh &
until echoscu -q 127.0.0.1 11112 && echoscu -q 127.0.0.1 11113; do sleep 0.2; done
storescu -aec VOXMIX +sd +r 127.0.0.1 11112 scanner
until grep -qs '"state": "\\(ok\\|warnings\\)"' inbox/*.json && [ -n "$(ls tps)" ]; do
    grep -s '"failed"' inbox/*.json && exit 1
    sleep 0.2
done
echoscu 127.0.0.1 11113  # is answered once the file is stored
"""


@pytest.mark.slow
def test_the_manual_s_recipe_returns_contours_over_dicom(trained, tmp_path):
    """storescp listens on every interface, so it gets a network of its own that has only the loopback."""
    if absent := [name for name in ("storescp", "storescu", "jq", "flock", "ip", "unshare") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(absent)}")
    alone = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no private network")
    script, receiver = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "review.md").read_text(encoding="utf-8"), re.S)
    (tmp_path / "on-study.sh").write_text(script)
    (tmp_path / "receiver.sh").write_text(receiver.replace("timeout 30", "timeout 3"))
    (tmp_path / "RUN").symlink_to(trained)
    (tmp_path / "voxmix").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m voxmix "$@"\n')
    (tmp_path / "voxmix").chmod(0o755)
    first = export(tmp_path / "scanner" / "ct", BodyPartExamined="PELVIS").slices[0]
    export(tmp_path / "scanner" / "mr", modality="MR", StudyInstanceUID=first.StudyInstanceUID)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([*alone, "sh", "-c", HOSPITAL], cwd=tmp_path, env=environment, timeout=300, check=True)
    (received,) = map(pydicom.dcmread, (tmp_path / "tps").iterdir())
    assert [roi.ROIName for roi in received.StructureSetROISequence] == ["ball", "cube"]
    assert received.ReferencedFrameOfReferenceSequence[0].FrameOfReferenceUID == first.FrameOfReferenceUID
    (status,) = (tmp_path / "inbox").glob("*.json")
    assert [case["state"] for case in json.loads(status.read_text())["cases"]] == ["ok", "skipped"]
    assert (tmp_path / "contours" / "review.html").is_file()
