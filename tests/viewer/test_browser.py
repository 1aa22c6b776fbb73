"""The viewer in Chromium. Its pixels are taken back to the patient by the page's own ruler and cross."""

import io
import re
from base64 import b64decode

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree

from exports import SECRETS, same_examination, write_dose, write_pet, write_scan
from helpers import blobs, make_dataset, predict, rows, save
from voxmix.cli import main

FIRST_COLOUR = (0xFF, 0x6B, 0x5E)
MARKUP = "=<img src=x onerror=console.log(1)>&\"'"
#: By plane, the directions in LPS that run across and down a radiologist's screen.
SCREENS = {"axial": ((1, 0, 0), (0, 1, 0)), "coronal": ((1, 0, 0), (0, 0, -1)), "sagittal": ((0, 1, 0), (0, 0, -1))}


def run(*words):
    assert main(list(map(str, words))) == 0


def show(page, path=None):
    if path:
        page.goto(path.as_uri())
    page.wait_for_function("() => document.body.dataset.case")


def settle(page):
    page.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def text(page, selector):
    settle(page)
    return page.text_content(selector)


def pixels(page, plane="axial"):
    settle(page)
    data = page.eval_on_selector(f"#{plane} canvas", "(canvas) => canvas.toDataURL()")
    return np.array(Image.open(io.BytesIO(b64decode(data.partition(",")[2]))).convert("RGB"), int)


def coloured(picture, colour=FIRST_COLOUR):
    return np.argwhere(np.abs(picture - colour).max(axis=-1) < 40)


def place(page):
    """The place in the readout, in LPS."""
    found = re.findall(r"\b([RLAPSI]) (\d+\.\d)", text(page, "#readout"))
    return np.array([float(mm) * (1 if side in "LPS" else -1) for side, mm in found])


def to_patient(page, plane, matrix):
    """A function from (row, column) of the canvas to LPS millimetres. The plane runs along the scan's own axes."""
    units = matrix[:3, :3].T / np.linalg.norm(matrix[:3, :3], axis=0)[:, None]
    across, down = (max([*units, *-units], key=np.array(wanted).dot) for wanted in SCREENS[plane])
    down = down - down.dot(across) * across
    origin = place(page)
    ruler = page.locator(f"#{plane} .ruler")
    mm = float(ruler.text_content().split()[0]) / ruler.bounding_box()["width"]
    cross = np.array(re.findall(r"M(\S+) ([^l]+)", page.get_attribute(f"#{plane} path", "d")), float).mean(axis=0)
    return lambda at: origin + mm * (at + 0.5 - cross[::-1]) @ [down / np.linalg.norm(down), across]


@pytest.mark.parametrize(
    ("options", "left_sides"),
    [
        ({"position": "HFP"}, ["R", "R", "A"]),
        ({"position": "oblique"}, ["RA", "RA", "AI"]),
        ({"position": "FFS", "spacing": (1.5, 1.25, 8.0)}, ["R", "R", "A"]),
        ({"travel": (0, 0.3, 1)}, ["R", "R", "A"]),
    ],
    ids=["prone", "oblique", "thick", "tilted gantry"],
)
def test_the_scan_a_contour_and_an_isodose_line_lie_where_the_data_say(page, tmp_path, options, left_sides):
    mask = np.zeros((40, 36, 12))
    mask[8:20, 6:26, 3:6] = mask[8:30, 6:14, 5:9] = 1  # no mirror or turn maps it onto itself
    array = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 600, mask.shape), 2).round().astype(int)
    array[-1, -1] = 3000
    scan = write_scan(tmp_path / "export", array, **{"spacing": (1.5, 1.25, 3.0)} | options)
    corners = {
        (3, 5): [(20, 6), (20, 26)],
        (5, 6): [(30, 6), (30, 14), (20, 14), (20, 26)],
        (6, 9): [(30, 6), (30, 14)],
    }
    outlines = [
        [(x - 0.5, y - 0.5, plane) for x, y in [(8, 6), *rest, (8, rest[-1][1])]]
        for planes, rest in corners.items()
        for plane in range(*planes)
    ]
    scan.draw({"organ": outlines})
    middle, slope = scan.mm([18, 12, 5]), np.array([0.1, -0.15, 0.12])
    offsets = [*range(0, 80, 8), *range(80, 170, 10)]  # the dose's frames are uneven
    frame = {key: value for key, value in same_examination(scan).items() if key != "StudyInstanceUID"}
    write_dose(
        scan.folder / "RD.dcm", lambda at: 40 + (at - middle) @ slope, middle - 80, (34, 28), offsets, step=5, **frame
    )
    run("view", scan.folder, tmp_path / "out", f"plan={scan.folder}", "--dose", scan.folder)
    assert not [word for word in SECRETS for path in (tmp_path / "out").rglob("*.*") if word in path.read_text()]

    show(page, tmp_path / "out" / "index.html")
    for switch in ("#names", "#wash"):
        page.uncheck(switch)
    page.fill("#levels", "40")
    page.select_option("#preset", "Soft tissue")
    voxel = np.rint(np.linalg.solve(scan.matrix, [*place(page), 1])[:3]).astype(int)
    value, gy = re.match(r"(-?\d+) HU\W+([\d.]+) Gy", text(page, "#readout")).groups()
    assert int(value) == array[*voxel] and float(gy) == pytest.approx(40 + (scan.mm(voxel) - middle) @ slope, abs=0.02)
    assert [text(page, f"#{plane} .left") for plane in SCREENS] == left_sides

    for plane in SCREENS:
        if plane != "axial":
            page.click(f"#{plane} .enlarge")
        picture, patient = pixels(page, plane), to_patient(page, plane, scan.matrix)

        def indices(at, patient=patient):
            return np.linalg.solve(scan.matrix[:3, :3], (patient(at) - scan.matrix[:3, 3]).T)

        everywhere = np.random.default_rng(0).integers(0, picture.shape[:2], (40_000, 2))
        everywhere = everywhere[((at := indices(everywhere).T) > 0).all(axis=1) & (at < [38, 34, 11]).all(axis=1)]
        line, inside = coloured(picture), ndimage.map_coordinates(mask, indices(everywhere), order=1)
        on_line = ndimage.map_coordinates(mask, indices(line), order=1)
        assert on_line.min() > 0.25 and on_line.max() < 0.75
        edge = everywhere[np.abs(inside - 0.5) < 0.02]
        assert len(edge) > 20 and np.percentile(KDTree(line).query(edge)[0], 90) < 2

        isodose = np.argwhere((np.ptp(picture, axis=-1) > 30) & (picture[..., 1] >= picture[..., 0]))
        assert np.abs((patient(isodose) - middle) @ slope).max() < 0.05
        at_level = everywhere[np.abs((patient(everywhere) - middle) @ slope) < 0.01]
        assert len(at_level) > 5 and np.percentile(KDTree(isodose).query(at_level)[0], 80) < 2

        clear = everywhere[KDTree([*line, *isodose]).query(everywhere)[0] > 8]
        grey = (ndimage.map_coordinates(array.astype(float), indices(clear), order=1) + 160) * 255 / 400
        assert np.percentile(np.abs(picture[*clear.T, 0] - grey), 99) < 3


@pytest.fixture
def sets(tmp_path):
    """Two cases, whose second set has a stray piece of ``ball`` on the slice 16 and whose third lacks ``cube``."""
    data = make_dataset(tmp_path / "data", 2, labels=("ball", MARKUP))
    for case in range(2):
        label = blobs(case)[1]
        save(tmp_path / "lacking" / f"smith{case}.nii.gz", label * (label == 1))
        label[14:18, 2:6, 15] = 1
        save(tmp_path / "stray" / f"smith{case}.nii.gz", label)
    return data, f"stray={tmp_path / 'stray'}", f"<b>lacking={tmp_path / 'lacking'}"


def drag(page, across, down, button="left"):
    page.mouse.move(600, 300)
    page.mouse.down(button=button)
    page.mouse.move(600 + across, 300 + down, steps=2)
    page.mouse.up(button=button)


def test_scrolling_zooming_panning_windowing_and_switching(page, tmp_path, sets):
    data, stray, lacking = sets
    run("view", data, tmp_path / "out", f"manual={data}", stray, lacking, "--title", MARKUP)
    show(page, tmp_path / "out" / "index.html")
    assert text(page, "h1") == MARKUP and page.locator("#organs .name").all_text_contents() == ["ball", MARKUP]
    assert page.locator("#sets label").all_text_contents() == ["manual", "stray", "<b>lacking"]
    assert page.locator("img, aside b").count() == 0 and "patients' images" in text(page, "footer")
    page.uncheck("#names")

    def number():
        return int(re.search(r"slice (\d+)", text(page, "#axial .caption"))[1])

    first = number()
    page.mouse.move(600, 300)
    page.mouse.wheel(0, -100)
    assert number() == first + 1  # up is towards the head
    for key in ("ArrowDown", "ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    assert number() == first
    page.fill("#axial input", "0")
    assert number() == 18
    page.keyboard.press("d")
    assert re.search(rf"1 of \d+: {re.escape(MARKUP)}, .* Not in <b>lacking", text(page, "#message"))
    page.get_by_label("Show <b>lacking").uncheck()
    page.keyboard.press("d")
    assert text(page, "#message") == "Disagreement 1 of 1: ball, 0.36 cm² on slice 16." and number() == 16

    page.get_by_role("button", name="ball", exact=True).click()
    page.get_by_label("Show stray").uncheck()
    solid = coloured(pixels(page))
    page.get_by_label("Show stray").check()
    page.get_by_label("Show manual").uncheck()
    assert 0.4 < len(coloured(pixels(page))) / len(solid) < 0.8  # the same line, in dashes
    page.get_by_label("Show ball").uncheck()
    assert not len(coloured(pixels(page)))
    for name in ("ball", "manual"):
        page.get_by_label(f"Show {name}").check()

    page.keyboard.press("-")
    smaller = coloured(pixels(page))
    assert np.ptp(solid, axis=0) / np.ptp(smaller, axis=0) == pytest.approx([1.2, 1.2], abs=0.03)
    drag(page, 30, -20, "middle")
    assert coloured(pixels(page)).min(axis=0) - smaller.min(axis=0) == pytest.approx([-20, 30], abs=1)

    page.select_option("#preset", "Lung")
    assert (settle(page), page.input_value("#width"), page.input_value("#level")) == (None, "1500.0", "-600.0")
    assert np.median(pixels(page)[200:400, 200:400]) == pytest.approx(255 * 1350 / 1500, abs=4)
    drag(page, -100, 100, "right")
    settle(page)
    assert float(page.input_value("#width")) < 1000 and float(page.input_value("#level")) > -500

    page.mouse.click(500, 420)  # the other planes follow, and the value is the voxel's
    voxel = np.rint(place(page) * [-1, -1, 1] / [1.5, 1.5, 2]).astype(int)
    assert float(text(page, "#readout").split()[0]) == pytest.approx(blobs(0)[0][*voxel], abs=0.051)
    assert [int(page.input_value(f"#{plane} input")) for plane in ("sagittal", "coronal")] == [
        19 - voxel[0],
        21 - voxel[1],
    ]


def test_a_series_has_its_image_numbers_and_its_channels(page, tmp_path):
    scan = write_scan(tmp_path / "export" / "ct", position="FFS")
    suv = np.full((8, 8, 5), 2.5)
    suv[-1, -1] = 4
    write_pet(tmp_path / "export" / "pet", suv, position="FFS", **same_examination(scan))
    scan.draw({"Müller's organ": scan.box((2, 6), (2, 6), (1, 2))})
    run("view", tmp_path / "export", tmp_path / "out", f"plan={tmp_path / 'export'}", "--channels", "CT,PET")
    show(page, tmp_path / "out" / "index.html")
    assert f"image {scan.slices[1].InstanceNumber}\n" in text(page, "#axial .caption")
    assert text(page, "#organs") == "HIDDEN 1"
    page.select_option("#channel", label="PET, SUV")
    assert float(text(page, "#readout").split()[0]) == pytest.approx(2.5, abs=0.01)


def test_blind_ratings_outlast_a_reload_and_come_back_under_the_sets_names(page, tmp_path, sets, capsys):
    data, stray, _ = sets
    out, named = tmp_path / "out", [stray, f"copy={data / 'labelsTr'}"]
    run("view", data, out, *named, "--blind")
    assert not [path for path in out.rglob("*.*") if re.search(r"\b(stray|copy|labelsTr)\b", path.read_text())]
    show(page, out / "index.html")

    def rate_case():
        """As a clinician would, who rejects the contour with the stray piece and accepts the rest."""
        page.keyboard.press("d")
        faulty = re.search(r"ball \((\w)\)", text(page, "#readout"))[1]
        page.get_by_label("ball, A").click()
        for _ in range(4):
            page.keyboard.press("4" if text(page, "#chosen") == f"ball, {faulty}" else "1")

    rate_case()
    run("view", data, out, *named, "--blind")  # the shuffle stays
    page.reload()
    show(page)
    assert text(page, "#progress") == "4 of 4 rated in this case, 4 of 8 in all."
    page.keyboard.press("]")
    page.wait_for_selector("[data-case=smith1]")
    rate_case()
    page.keyboard.press("0")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(saved := tmp_path / "downloads" / "ratings.csv")
    assert {row["organ"] for row in rows(saved)} == {"ball", f"'{MARKUP}"}

    compare = ["compare", str(data), str(tmp_path / "scores"), *named, "--ratings", str(saved)]
    assert main(compare) == 1 and "was rated blind" in capsys.readouterr().err
    run(*compare, tmp_path / "out.key.json")
    rated = rows(tmp_path / "scores" / "rated.csv")
    assert len(rated) == 7
    for row in rated:
        is_faulty = (row["set"], row["organ"]) == ("stray", "ball")
        assert (row["rating"], float(row["dice"]) < 1) == ("reject" if is_faulty else "accept", is_faulty)


def test_a_report_opens_the_viewer_at_the_worst_slice(page, tmp_path, sets):
    run("score", tmp_path / "stray", sets[0], tmp_path / "scores")
    page.goto((tmp_path / "scores" / "report.html").as_uri())
    page.get_by_role("link", name="smith1").first.click()
    show(page)
    assert page.get_attribute("body", "data-case") == "smith1" and "slice 16" in text(page, "#axial .caption")
    assert "ball (prediction)" in text(page, "#readout")


def test_a_review_opens_the_viewer_at_the_most_doubtful_slice(page, tmp_path, trained):
    out = predict(trained, save(tmp_path / "a.nii", blobs(20)[0]), tmp_path / "out")
    worst = rows(out / "review.csv")[0]
    page.goto((out / "review.html").as_uri())
    page.get_by_role("link", name="View", exact=True).click()
    show(page)
    assert f"slice {worst['slices'].split(';')[0]}\n" in text(page, "#axial .caption")
    assert text(page, ".current .name") == worst["organ"]


def test_a_score_s_link_shows_its_own_set_and_a_hidden_contour_is_not_rated(page, tmp_path, sets):
    data, stray, _ = sets
    run("compare", data, tmp_path / "scores", *(f"{name}={data / 'labelsTr'}" for name in "abc"), stray)
    page.goto((tmp_path / "scores" / "report.html").as_uri())
    page.locator("a[href$='case=smith0&organ=ball&set=stray']").first.click()
    show(page)
    assert [box.is_checked() for box in page.locator("#sets input").all()] == [True, False, False, False, True]
    assert "slice 16" in text(page, "#axial .caption")

    page.keyboard.press("1")  # opens the ratings
    page.get_by_label("ball, stray").click()
    page.get_by_label("Show stray").uncheck()
    page.keyboard.press("1")
    assert text(page, "#progress").startswith("0 of") and text(page, "#chosen") == f"{MARKUP}, reference"
