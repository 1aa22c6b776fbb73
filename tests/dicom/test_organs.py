import pytest

from voxmix.dataset.organs import Organ, draft_organs, organs_text, read_organs
from voxmix.dataset.structure_template import Template
from voxmix.errors import VoxmixError


def organs(tmp_path, text):
    (tmp_path / "organs.yaml").write_text(text, encoding="utf-8", newline="")
    return read_organs(tmp_path / "organs.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "prostate: [Prostata, PROS]\nrectum: [Retto*, NO]\n",
        "\ufeff# mine\r\n\r\nprostate : [ prostata ,pros, ]\r\nrectum: ['RETTO *', no]",
        "prostate: Prostata, PROS\nrectum: Retto*; NO",
        "prostate: [Prostata; PROS]\nrectum:\n  - Retto*\n  - NO\n",
        '{"prostate": ["Prostata", "PROS"], "rectum": ["Retto*", "NO"]}',
    ],
)
def test_the_file_as_people_type_it(tmp_path, text):
    names = ["Prostata", "P R O S", "Prostate", "retto_2", "No", "optRetto"]
    found = {(one.value, one.name): list(filter(one.matches, names)) for one in organs(tmp_path, text)}
    assert found == {(1, "prostate"): ["Prostata", "P R O S"], (2, "rectum"): ["retto_2", "No"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no organs"),
        ("rectum:[Retto]", "holds no organs"),
        ("rectum: [*Retto]", "quote odd values"),
        ("rectum: [a]\nrectum: [b]", "given twice"),
        ("femur_l: [a]\nFemur L: [b]", "given twice"),
        ("background: [a]", "would be learnt as an organ"),
        ("1: prostate", "no name for an organ"),
        ("pelvis:\n  rectum: [a]", "not followed by a list"),
        ("rectum: [\u201cRetto\u201d]", "curly"),
    ],
)
def test_a_faulty_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(VoxmixError, match=rf"organs.yaml.*{message}"):
        organs(tmp_path, text)


def test_signs_that_mean_something_are_kept():
    names = ["PTV5", "ptv_5", "PTV-5", "PTV+5", "_PTV5", "PTV[5]"]
    assert list(filter(Organ(1, "x", ("PTV 5",)).matches, names)) == ["PTV5", "ptv_5"]
    assert list(filter(Organ(1, "x", ("PTV[5]",)).matches, names)) == ["PTV[5]"]


def test_the_draft_reads_back_and_leaves_derived_structures_out(tmp_path):
    names = [
        "BLAAS",
        "Bladder",
        "bladder",
        "bladder_old",
        "_Rectum",
        "Prostate+",
        "Femoral Head RT",
        "Lt Fem Head",
        "SV",
    ]
    found = {one.name: list(filter(one.matches, names)) for one in organs(tmp_path, organs_text(draft_organs(names)))}
    assert found == {
        "seminal_vesicles": ["SV"],
        "bladder": ["BLAAS", "Bladder", "bladder"],
        "femoral_head_left": ["Lt Fem Head"],
        "femoral_head_right": ["Femoral Head RT"],
    }


def test_written_names_are_distinct_and_fit_dicom():
    looks = Template().appearances({1: "rectum", 2: "Retto", 3: "x" * 70, 4: "x" * 71, 5: "a\\b"})
    names = [look.name for look in looks.values()]
    assert len(set(names)) == 5 and max(map(len, names)) <= 64 and names[4] == "a b"
