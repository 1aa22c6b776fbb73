import re

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes

from exports import dciodvfy_errors, write_scan
from helpers import ROOT, load, rows, save
from voxmix.cli import main
from voxmix.dataset.cases import parse_not_contoured
from voxmix.dataset.structure_template import Template
from voxmix.errors import VoxmixError
from voxmix.image.io import read_mask
from voxmix.util.standard_names import STANDARD_ORGANS, standard_organ

TEMPLATE = """label: 2nd KI Hälse
model: Their model
version: 2.10
organs:
  SpinalCord: {name: Rückenmark_KI, colour: lime, type: avoidance, code: FMA 7647 Spinal cord}
  left parotid: {colour: [1, 2, 3]}
  tumour: {name: GTVp, type: GTV}
"""
LABELS = {1: "spinal_cord", 2: "parotid_left", 3: "tumour"}


def read(tmp_path, text):
    (tmp_path / "clinic.yaml").write_text(text, encoding="utf-8")
    template = Template.read(tmp_path / "clinic.yaml")
    template.check(tmp_path / "clinic.yaml", LABELS)
    return template


def converted(tmp_path, kind, labels, *words):
    scan = write_scan(tmp_path / "ct", position="oblique")
    mask = np.random.default_rng(0).choice(np.uint8([0, *labels]), scan.array.shape)
    save(tmp_path / "mask.nii.gz", mask, np.diag([-1, -1, 1, 1]) @ scan.matrix)
    (tmp_path / "labels.yaml").write_text("\n".join(f"{value}: {name}" for value, name in labels.items()))
    assert main(["convert", "mask.nii.gz", "ct", "ct/out", "--format", kind, "--labels", "labels.yaml", *words]) == 0
    return mask, next(tmp_path.glob("ct/out/*.dcm"))


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_a_templated_file_is_valid_and_imports_again_unchanged(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    read(tmp_path, TEMPLATE)
    mask, path = converted(tmp_path, kind, LABELS, "--template", "clinic.yaml")
    file = pydicom.dcmread(path)
    if kind == "rtstruct":
        names = [roi.ROIName for roi in file.StructureSetROISequence]
        used = [item.RTROIIdentificationCodeSequence[0] for item in file.RTROIObservationsSequence[:2]]
        assert [item.RTROIInterpretedType for item in file.RTROIObservationsSequence] == ["AVOIDANCE", "ORGAN", "GTV"]
        assert [list(item.ROIDisplayColor) for item in file.ROIContourSequence[:2]] == [[0, 255, 0], [1, 2, 3]]
        assert (file.StructureSetLabel, file.StructureSetName) == ("2nd KI Hälse", "Their model 2.10, unapproved")
    else:
        first, second, third = (hd.seg.segread(path).get_segment_description(number) for number in LABELS)
        names = [segment.segment_label for segment in (first, second, third)]
        used = [first.segmented_property_type, second.segmented_property_type]
        assert third.segmented_property_category == codes.DCM.RTTarget
        assert (first.algorithm_identification.name, first.algorithm_identification.version) == ("Their model", "2.10")
    assert names == ["Rückenmark_KI", "Parotid_L", "GTVp"]
    assert [(code.CodingSchemeDesignator, code.CodeValue) for code in used] == [("FMA", "7647"), ("SCT", "45289007")]
    assert main(["import-dicom", "ct", "data", "--organs", "clinic.yaml"]) == 0
    np.testing.assert_array_equal(load(next(tmp_path.glob("data/labelsTr/*"))), mask)
    assert main(["score", "ct/out", "data", "scores", "--images", "ct", "--prediction_organs", "clinic.yaml"]) == 0
    assert [row["dice"] for row in rows(tmp_path / "scores" / "cases.csv")] == ["1.0"] * 3
    assert dciodvfy_errors(path, kind) == []


def test_standard_names_are_written_by_default_and_pair_with_the_model_s_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {1: "mandible", 2: "right_submandibular", 3: "optic nerve left"}
    _, path = converted(tmp_path, "rtstruct", labels)
    names = [roi.ROIName for roi in pydicom.dcmread(path).StructureSetROISequence]
    assert names == ["Bone_Mandible", "Glnd_Submand_R", "OpticNrv_L"]
    (tmp_path / "dataset.json").write_text(str({"labels": {str(key): labels[key] for key in labels}}).replace("'", '"'))
    for out, sides in (("one", ["ct/out", "mask.nii.gz"]), ("other", ["mask.nii.gz", "ct/out"])):
        assert main(["score", *sides, out, "--images", "ct"]) == 0
        assert [row["dice"] for row in rows(tmp_path / out / "cases.csv")] == ["1.0"] * 3


def test_a_template_may_leave_organs_out_and_name_other_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {1: "spinal_cord", 2: "mandible"}
    mask, path = converted(tmp_path, "rtstruct", labels)
    fewer = mask * (np.arange(mask.shape[2]) > 0).astype(np.uint8)
    save(tmp_path / "mask.nii.gz", fewer, nib.load(tmp_path / "mask.nii.gz").affine)
    (tmp_path / "clinic.yaml").write_text("organs: {spinal_cord: {name: Myelon_KI}, liver: {name: Leber}}")
    words = ["--format", "rtstruct", "--labels", "labels.yaml", "--template", "clinic.yaml"]
    assert main(["convert", "mask.nii.gz", "ct", "ours", *words]) == 0
    assert main(["score", "ours", str(path), "scores", "--images", "ct", "--prediction_organs", "clinic.yaml"]) == 0
    scored = {row["organ"]: float(row["dice"]) for row in rows(tmp_path / "scores" / "cases.csv")}
    dice = [2 * np.sum(fewer == value) / (np.sum(fewer == value) + np.sum(mask == value)) for value in labels]
    assert scored == pytest.approx({"SpinalCord": dice[0], "Bone_Mandible": dice[1]})


@pytest.mark.parametrize(("names", "value"), [(["Bone_Mandible"], 2), (["Bone_Mandible", "mandible"], 0)])
def test_a_mask_under_its_standard_name_is_trained_on_unless_the_organ_has_its_own(tmp_path, names, value):
    for at, name in enumerate(["cord", *names]):
        save(tmp_path / "case" / f"{name}.nii.gz", np.uint8(np.indices((4, 4, 4))[0] == at))
    assert read_mask(tmp_path / "case", {1: "cord", 2: "mandible"}).array[1].max() == value
    assert parse_not_contoured("Bone_Mandible", {1: "cord", 2: "mandible"}, "") == (2,)


def test_the_manual_s_template(tmp_path):
    (text,) = re.findall(r"(?s)```yaml\n(label:.*?)```", (ROOT / "docs" / "dicom.md").read_text())
    assert [look.name for look in read(tmp_path, text).appearances(LABELS).values()] == [
        "SpinalCord_AI",
        "Parotid_L",
        "GTVp",
    ]


def test_each_standard_organ_has_a_name_of_its_own_and_a_code_of_dicom_s_dictionary():
    meanings = {(code.value, code.meaning.lower()) for code in codes.SCT.concepts.values()}
    for organ, look in STANDARD_ORGANS.items():
        assert standard_organ(organ) == standard_organ(look.name) == organ and len(look.name) <= 16
        assert not look.code or (look.code[1], look.code[2].lower().removeprefix("urinary ")) in meanings
    assert len({look.colour for look in STANDARD_ORGANS.values()}) == len(STANDARD_ORGANS)


@pytest.mark.parametrize("colour", ["Lime", "'#00FF00'", "[0, 255, 0]", "0, 255, 0", "(0,255,0)", "0\\255\\0"])
def test_a_template_as_people_type_it(tmp_path, capsys, colour):
    text = f"\ufeffOrgans:\r\n  Spinal Cord:\r\n    Color: {colour}\r\n  tumour: GTV 1\r\n  liver:\r\n"
    looks = read(tmp_path, text).appearances(LABELS)
    assert (looks[1].name, looks[1].colour, looks[3].name, looks[3].kind) == ("SpinalCord", (0, 255, 0), "GTV 1", "GTV")
    assert "not used: liver" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no template"),
        ("tumour: {name: GTV}", "unknown key 'tumour'.*Under 'organs:'"),
        ("label: seventeen letters", "1 to 16 characters"),
        ("organs: [tumour]", "'organs' is followed by something else"),
        ("organs:\n tumour:\n  colour: #ff0000", "tumour: the colour is ''.*in quotation marks"),
        ("organs:\n tumour: {colour: [0, 256, 0]}", "the colour is"),
        ("organs:\n tumour: {typ: GTV}", "Did you mean 'type'"),
        ("organs:\n tumour: {type: target}", "one of ORGAN, GTV"),
        ("organs:\n tumour: {code: 2748008 Spinal cord}", "a scheme, a value"),
        ("organs:\n tumour: a\n tumour: b", "line 3: 'tumour' is given twice"),
        ("organs:\n tumour: a\n spinal_cord: A", "'A' is given twice"),
        ("organs:\n tumour: SpinalCord", "two organs would be called SpinalCord"),
        ("organs:\n tumor: GTV", "Did you mean 'tumour'"),
    ],
)
def test_a_bad_template_names_its_fault(tmp_path, text, message):
    with pytest.raises(VoxmixError, match=message):
        read(tmp_path, text)
