import shutil
import subprocess
import tarfile

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from helpers import load
from voxmix.cli import main
from voxmix.dicom.export import read_export
from voxmix.dicom.output import write_dicom
from voxmix.image.io import read_mask


def dice(one, other):
    return 2 * np.count_nonzero(one & other) / (np.count_nonzero(one) + np.count_nonzero(other))


def imported(exports, tmp_path, organs):
    (tmp_path / "organs.yaml").write_text(organs)
    assert main(["import-dicom", str(exports), str(tmp_path / "data"), "--organs", str(tmp_path / "organs.yaml")]) == 0
    (label,) = (tmp_path / "data" / "labelsTr").iterdir()
    return label


@pytest.mark.slow
@pytest.mark.parametrize("name", ["STS_002", "STS_008"])
def test_ibsi_s_masks_are_reproduced_exactly(shared, tmp_path, name):
    folder = shared / "data" / "rtstruct" / name
    label, reference = imported(folder, tmp_path, "tumour: [gtv*]"), folder / "reference_mask.nii.gz"
    np.testing.assert_array_equal(load(label), load(reference))
    np.testing.assert_allclose(nib.load(label).affine, nib.load(reference).affine, atol=1e-3)


def test_the_eclipse_file_lists_its_structures_and_misses_its_ct(shared, tmp_path, capsys):
    assert main(["import-dicom", str(shared / "data/rtstruct/eclipse_prostate_phantom"), str(tmp_path / "data")]) == 1
    said = capsys.readouterr()
    assert "16 structure names" in said.out and "Femoral Head Lt  femoral_head_left" in said.out
    assert "series that it was drawn on is missing" in said.err and "1.2.246" not in said.out + said.err


@pytest.mark.slow
def test_the_pelvis_comes_in_and_plastimatch_reads_what_goes_out(shared, tmp_path):
    with tarfile.open(shared / "data" / "pelvis_ct" / "dicom.tar.xz") as archive:
        archive.extractall(tmp_path / "export", filter="data")
    organs = "prostate: Prostata\nrectum: Retto\nbladder: Vescica\nleft: Femore Sinistro\nright: Femore Destro"
    ours = read_mask(imported(tmp_path / "export", tmp_path, organs))
    reference = read_mask(shared / "data" / "pelvis_ct" / "manual.nii.gz")
    assert ours.same_grid(reference)
    for value, theirs in enumerate([1, 3, 2, 4, 5], start=1):
        assert dice(ours.array == value, reference.array == theirs) >= 0.999

    if not shutil.which("plastimatch"):
        pytest.skip("the second half needs plastimatch")
    labels = {1: "Prostate", 2: "Bladder", 3: "Rectum", 4: "Femur_Head_L", 5: "Femur_Head_R"}
    (series,) = read_export(tmp_path / "export").series.values()
    write_dicom(tmp_path / "out" / "RS.dcm", "rtstruct", series, reference, labels)
    fixed = sitk.ReadImage(shared / "data" / "pelvis_ct" / "cropped_label.nii.gz")
    sitk.WriteImage(fixed, tmp_path / "fixed.mha")
    command = ["plastimatch", "convert", "--input", "out/RS.dcm", "--fixed", "fixed.mha", "--output-prefix", "masks"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    for value, name in labels.items():
        theirs = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "masks" / f"{name}.mha"))
        assert dice(theirs > 0, sitk.GetArrayFromImage(fixed) == value) >= 0.99
