import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from helpers import ORIENTATIONS, rows, save
from voxmix.cli import main
from voxmix.image.volume import Volume
from voxmix.metrics.case import score_case
from voxmix.metrics.table import summary_table

AFFINE = np.diag([2.0, 2, 5, 1])
KEYS = ("lesions", "lesions_missed", "lesions_false", "lesion_f1", "lesion_dice")
#: What panoptica 2.1.7 gives for ``blobs`` of each seed, with naive matching from an intersection over union of 0.1.
PANOPTICA = [
    (46, 27, 19, 0.452381, 0.144578),
    (37, 20, 21, 0.453333, 0.140922),
    (35, 16, 19, 0.520548, 0.186791),
    (37, 21, 25, 0.410256, 0.098713),
    (43, 28, 28, 0.348837, 0.085120),
    (44, 28, 17, 0.415584, 0.121745),
]


def blobs(seed):
    """A prediction and its reference, with pieces that are split, merged, missed and false."""
    shared, *noises = np.random.RandomState(seed).standard_normal((3, 28, 24, 20))
    fields = [ndimage.gaussian_filter(shared + 0.7 * noise, 1.3) for noise in noises]
    return [(field > np.quantile(field, 0.95)).astype(np.uint8) for field in fields]


def bars(*spans):
    array = np.zeros((90, 4, 4), np.uint8)
    for span in spans:
        array[slice(*span), 1:3, 1:3] = 1
    return array


def score(prediction, reference, axes="RAS"):
    sides = (Volume(array, AFFINE).oriented(axes) for array in (prediction, reference))
    return score_case("case", *sides, {1: "tumour"})[0]


def lesion_scores(*arguments):
    row = score(*arguments)
    return tuple(getattr(row, key) for key in KEYS)


@pytest.mark.parametrize("seed", range(len(PANOPTICA)))
def test_lesion_scores_are_panoptica_s_in_any_axis_order(seed):
    for axes in list(ORIENTATIONS)[::11]:
        assert lesion_scores(*blobs(seed), axes) == pytest.approx(PANOPTICA[seed], abs=1e-6)


@pytest.mark.parametrize(
    ("predicted", "drawn", "expected", "strays"),
    [
        ([(0, 10)], [(0, 10), (50, 55)], (2, 1, 0, 2 / 3, 1 / 2), 0),
        ([(0, 21)], [(0, 14), (15, 21)], (2, 1, 0, 2 / 3, 0.8 / 2), 0),
        ([(0, 14), (15, 21)], [(0, 21)], (1, 0, 1, 2 / 3, 0.8 / 2), 0),
        ([(0, 1)], [(0, 10)], (1, 0, 0, 1, 2 / 11), 0),
        ([(0, 1)], [(0, 11)], (1, 1, 1, 0, 0), 0),
        ([], [(0, 3), (5, 8)], (2, 2, 0, 0, 0), 0),
        ([(0, 3), (5, 8)], [], (0, 0, 2, 0, 0), 2),
    ],
    ids=["lost", "merged", "split", "just found", "grazed", "missed", "false positive"],
)
def test_the_matching_rule(predicted, drawn, expected, strays):
    assert lesion_scores(bars(*predicted), bars(*drawn)) == pytest.approx(expected)
    assert score(bars(*predicted), bars(*drawn)).stray_pieces == strays


def test_an_island_that_hd95_passes_over_is_measured():
    row = score(bars((0, 25), (84, 85)), bars((0, 25)))
    assert (row.hd95_mm, row.hd_mm, row.stray_pieces) == (0, 120, 1)
    assert row.false_positive_ml == pytest.approx(4 * 0.02)
    assert "lesion" not in summary_table([row])


@pytest.mark.parametrize(("name", "whole", "shown"), [("tumour", 9, True), ("mandible", 2, False), ("ribs", 0, True)])
def test_an_organ_s_odd_crumb_is_not_reported_as_a_lesion(name, whole, shown):
    rows = [score(bars((0, 9)), drawn) for drawn in [bars((0, 9), (20, 21)), *[bars((0, 9))] * whole]]
    assert ("lesions" in summary_table([replace(row, organ=name) for row in rows])) == shown


def test_the_command_counts_a_lost_tumour_and_judges_an_island(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "drawn/a.nii", bars((0, 10), (40, 45)) + 2 * bars((50, 75)), AFFINE)
    save(tmp_path / "predicted/a.nii", bars((0, 10)) + 2 * bars((50, 75), (89, 90)), AFFINE)
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"1": "tumour", "2": "rectum"}}))
    (tmp_path / "levels.yaml").write_text("rectum: {hd95_mm: 5, hd_mm: 20, stray_pieces: 0, lesions_missed: 0}")
    assert main(["score", "predicted", "drawn", "out", "--labels", "dataset.json", "--pass_levels", "levels.yaml"]) == 0
    assert [[row[key] for key in KEYS[:3]] for row in rows(tmp_path / "out/cases.csv")] == [list("210"), list("101")]
    assert [row["passed"] for row in rows(tmp_path / "out/passes.csv")] == ["yes", "no", "no", "yes"]
    assert ["tumour", "2", "1", "0", "0.667", "0.500", "0.00"] in map(str.split, capsys.readouterr().out.splitlines())
    assert "<b>1 of 2</b>Lesions missed" in (tmp_path / "out/report.html").read_text()
