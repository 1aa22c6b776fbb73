import base64
import json
import zlib

import numpy as np
import pytest

from exports import write_scan
from helpers import ORIENTATIONS, blobs, make_dataset, predict, rows, save
from voxmix.bundle.pack import package_files
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.image.structures import by_value
from voxmix.image.volume import Volume
from voxmix.scoring.ratings import Key, read_ratings
from voxmix.viewer import pages
from voxmix.viewer.data import View, encode, thickest_axis


def cases(folder):
    """What the viewer in ``folder`` has of each case that it lists."""
    listing = json.loads((folder / "index.html").read_text().partition('id="listing">')[2].partition("</script>")[0])
    files = {entry["case"]: (folder / entry["file"]).read_text() for entry in listing["cases"]}
    assert len(files) == len(list((folder / "cases").iterdir()))
    return {case: json.loads(text[text.index("(") + 1 : -3]) for case, text in files.items()}


def drawn(case):
    return [(contour["set"], contour["organ"]) for contour in case["contours"]]


def unpacked(text):
    """By Python's own base 85, whose digits and bytes are in the other order, and start two characters earlier."""
    digits = np.frombuffer(text[1:].replace("~", "\\").encode(), np.uint8).reshape(-1, 5)[:, ::-1] - 2
    return zlib.decompress(np.frombuffer(base64.a85decode(digits.tobytes()), ">u4").astype("<u4").tobytes())


def values(channel):
    (content,), count = map(unpacked, channel["slabs"]), np.prod(channel["shape"])
    errors = np.frombuffer(content[:count], np.int8).astype(int)
    errors[errors == -128] = np.frombuffer(content[count:], "<i2")
    levels = errors.reshape(channel["shape"][::-1]).cumsum(1).cumsum(2).T % 2**16
    return channel["low"] + channel["step"] * levels


@pytest.mark.parametrize("scale", [1, 1e-7, 1e5])
def test_every_axis_order_gives_the_same_case_and_whole_numbers_stay_exact(scale):
    random = np.random.default_rng(0)
    array = (random.integers(-30000, 30000, (1, 7, 8, 9)) * scale).astype(np.float32)
    mask, encoded = (random.random((7, 8, 9)) < 0.05).astype(np.uint8), []
    for axes in ORIENTATIONS:
        scan, label = (Volume(part, np.diag([-1.0, -2, -3, 1])).oriented(axes) for part in (array, mask))
        encoded.append(encode(View("a", scan, {"set": {"organ": by_value(label.array)[1]}})))
        assert encoded[-1]["numbers"] == [*range(1, 10)][:: 1 if "I" in axes else -1]
        assert encoded[-1]["contours"] == encoded[0]["contours"] and encoded[-1]["sliceAxis"] == 2
        assert np.abs(values(encoded[-1]["channels"][0]) - array[0]).max() <= (scale != 1) * 10 * scale
    (contour,) = encoded[0]["contours"]
    bits = np.unpackbits(np.frombuffer(unpacked(contour["bits"]), np.uint8), bitorder="little")
    inside = np.column_stack(np.unravel_index(np.flatnonzero(bits), contour["shape"], order="F")) + contour["start"]
    assert sorted(inside.tolist()) == np.argwhere(mask).tolist()


@pytest.mark.parametrize(("spacing", "axis"), [((4, 4, 2.5), 2), ((1, 1, 1), 2), ((1, 5, 1), 1), ((3, 1, 2), 0)])
def test_slices_are_axial_unless_one_side_is_the_thickest(spacing, axis):
    assert thickest_axis(Volume(np.zeros((2, 2, 2)), np.diag([*spacing, 1]))) == axis


def view(*words):
    return main(["view", *map(str, words)])


def test_scans_are_shown_alone_and_a_data_set_with_its_labels(data, tmp_path, capsys):
    out = tmp_path / "out"
    assert view(data, out, "--cases", "SMITH3") == 0
    assert {name: drawn(case) for name, case in cases(out).items()} == {
        "smith3": [("reference", "ball"), ("reference", "cube")]
    }
    assert view(data / "imagesTr", out) == 0 and [*map(drawn, cases(out).values())] == [[]] * 10
    scan = write_scan(tmp_path / "export", heights=[0, 3, 6, 9, 12])
    assert view(scan.folder, out) == 0 and list(cases(out)) == [scan.series().case]
    for words, message in (
        ((data, out, "--cases", "smith33"), "smith3"),
        ((data, out, f"one={data}", "--blind"), "needs two"),
        ((data, data), "is a data set"),
        (
            (data / "imagesTr", out, f"a={save(tmp_path / 'm' / 'x.nii', blobs(0)[1]).parent}"),
            "a: no scan belongs to x",
        ),
    ):
        assert view(*words) == 1 and message in capsys.readouterr().err
    assert list(cases(out)) == [scan.series().case]


def test_a_bad_scan_does_not_stop_the_others(tmp_path, capsys):
    save(tmp_path / "scans" / "good.nii", blobs(0)[0])
    (tmp_path / "scans" / "bad.nii").write_bytes(b"junk")
    assert view(tmp_path / "scans", tmp_path / "out") == 1 and "1 of 2 cases are left out" in capsys.readouterr().err
    assert list(cases(tmp_path / "out")) == ["good"]


def test_a_blind_viewer_gives_no_set_away(tmp_path, capsys):
    scan = write_scan(tmp_path / "export")
    box = scan.box((2, 6), (2, 6), (1, 3))
    first, second = scan.draw({"Prostata": box}, "a.dcm"), scan.draw({"Prostate": box, "Rectum_AI": box}, "b.dcm")
    out = tmp_path / "out"
    assert view(scan.folder, out, f"manual={first}", f"vendor={second}", "--blind") == 0
    assert [*map(drawn, cases(out).values())] == [[("A", "Prostata"), ("B", "Prostata")]]
    assert "not every set has Rectum_AI" in capsys.readouterr().err
    assert view(scan.folder, out, f"manual={first}", f"other={second}", "--blind") == 1
    assert "is the key to other sets" in capsys.readouterr().err
    shuffles = Key.of_viewer(tmp_path / "new", "abc", map(str, range(300))).cases.values()
    assert len({"".join(letters.values()) for letters in shuffles}) == 6


def test_an_organ_that_a_blind_set_names_but_never_draws_is_left_out(data, tmp_path):
    save(tmp_path / "vendor" / "smith0.nii.gz", np.uint8(blobs(0)[1] == 1))
    sets = f"manual={data}", f"vendor={tmp_path / 'vendor'}"
    assert view(data, tmp_path / "out", *sets, "--blind", "--cases", "smith0") == 0
    assert sorted(drawn(cases(tmp_path / "out")["smith0"])) == [("A", "ball"), ("B", "ball")]


def test_a_set_inside_the_export_is_no_part_of_the_outer_one_and_an_organ_is_no_identifier(tmp_path):
    scan = write_scan(tmp_path / "export", PatientName="RANDO^PROSTATE")
    box = scan.box((2, 6), (2, 6), (1, 3))
    scan.draw({"Prostate": box, "GTV_Rando": box}, "manual.dcm")
    ours = scan.draw({"Prostate": box, "Rectum": box}, "ours.dcm")
    assert view(scan.folder, tmp_path / "out", f"manual={scan.folder}", f"ours={ours}") == 0
    (found,) = map(drawn, cases(tmp_path / "out").values())
    assert found == [("manual", "Prostate"), ("manual", "HIDDEN 2"), ("ours", "Prostate"), ("ours", "Rectum")]


def test_unnamed_masks_take_another_set_s_names_and_a_blind_set_is_never_left_empty(data, tmp_path, capsys):
    save(tmp_path / "scans" / "a.nii.gz", blobs(0)[0])
    for name in ("plain", "named", "other"):
        save(tmp_path / name / "a.nii.gz", blobs(0)[1])
    for name, labels in (("named", ["ball", "cube"]), ("other", ["liver", "spleen"])):
        (tmp_path / name / "dataset.json").write_text(json.dumps({"labels": dict(enumerate(labels, start=1))}))
    plain, named, other = (f"{name}={tmp_path / name}" for name in ("plain", "named", "other"))
    assert view(tmp_path / "scans", tmp_path / "out", plain, named, "--blind") == 0
    assert sorted(drawn(cases(tmp_path / "out")["a"])) == [(of, organ) for of in "AB" for organ in ("ball", "cube")]
    assert "taken for 1 ball, 2 cube" in capsys.readouterr().err
    assert view(tmp_path / "scans", tmp_path / "apart", named, other, "--blind") == 1
    assert "no organ in common" in capsys.readouterr().err


def test_a_report_of_many_cases_has_its_examples_and_the_worst(data, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "MOST_CASES", 4)
    for case in range(7):
        label = blobs(case)[1]
        label[tuple(np.argwhere(label)[: 20 * case].T)] = 0
        save(tmp_path / "masks" / f"smith{case}.nii.gz", label)
    assert main(["score", str(tmp_path / "masks"), str(data), str(tmp_path / "out")]) == 0
    assert list(cases(tmp_path / "out" / "viewer")) == ["smith6", "smith3", "smith0", "smith5"]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "leaves out 3 cases" in page and "case=smith5" in page and "case=smith4" not in page


def test_a_review_of_many_cases_keeps_the_least_confident(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "MOST_CASES", 2)
    out = predict(trained, make_dataset(tmp_path / "new", 3, first_seed=20), tmp_path / "out")
    assert list(cases(out / "review" / "viewer")) == [row["case"] for row in rows(out / "review.csv")][:4:2]
    assert "has 2 of the 3 cases" in (out / "review.html").read_text()


def test_ratings_are_read_as_a_spreadsheet_saves_them(tmp_path):
    path = tmp_path / "ratings.csv"
    path.write_text("Dr A\n\nCase;Organ;Set;Rating\n'-1;ball;ours;Minor Edit\n;;;\nb;ball;ours;4\nc;ball;ours;\n")
    assert [(rating.case, rating.grade) for rating in read_ratings([path])] == [("-1", "minor edit"), ("b", "reject")]
    for row, message in (("a,ball,ours,good", "line 3: 'good' is no rating"), ("A,Ball,ours,2", "another rating")):
        path.write_text(f"case,organ,set,rating\na,ball,ours,accept\n{row}\n")
        with pytest.raises(VoxmixError, match=message):
            read_ratings([path])


def test_a_packed_bundle_has_the_script():
    assert {"voxmix/viewer/script/main.js", "voxmix/report/templates/viewer.css"} <= package_files().keys()
