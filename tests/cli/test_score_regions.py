import json

import numpy as np
import pytest
from matplotlib.contour import ContourSet

from helpers import rows
from voxmix.cli import main
from voxmix.image.io import write_volume
from voxmix.image.volume import Volume
from voxmix.scoring import pictures

DECATHLON = {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}


def cubes(*values):
    """Concentric cubes of 12, 8 and 4 mm."""
    array = np.zeros((16, 16, 16), np.uint8)
    for inset, value in zip((2, 4, 6), values, strict=True):
        array[inset:-inset, inset:-inset, inset:-inset] = value
    return Volume(array, np.eye(4))


@pytest.fixture
def score(tmp_path):
    write_volume(tmp_path / "data" / "labelsTr" / "a.nii", cubes(1, 2, 3))
    write_volume(tmp_path / "pred" / "a.nii", cubes(1, 3, 3))
    (tmp_path / "data" / "dataset.json").write_text(json.dumps({"labels": DECATHLON}))
    return lambda *options: main(["score", *(str(tmp_path / name) for name in ("pred", "data", "out")), *options])


def column(tmp_path, name):
    return [row[name] for row in rows(tmp_path / "out" / "cases.csv")]


def test_the_brain_task_is_scored_and_drawn_by_regions(tmp_path, score, monkeypatch, capsys):
    figures, draw = [], pictures.overlay_figures
    monkeypatch.setattr(pictures, "overlay_figures", lambda *given: figures.extend(draw(*given)) or figures)
    assert score("--task", "1", "--organ_tolerance_mm", "tumour_core=3") == 0
    assert column(tmp_path, "organ") == ["whole tumour", "tumour core", "enhancing tumour"]
    assert list(map(float, column(tmp_path, "dice"))) == pytest.approx([1, 1, 2 * 4**3 / (4**3 + 8**3)], abs=1e-4)
    assert list(map(float, column(tmp_path, "tolerance_mm"))) == [2, 3, 2]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "whole tumour = 1 + 2 + 3; tumour core = 2 + 3; enhancing tumour = 3." in page
    assert "WARNING" not in capsys.readouterr().err

    drawn = [one for one in figures[0].axes[0].collections if isinstance(one, ContourSet)]
    for filled, sides, edges in ((True, [12, 8, 4], [2, 2, 1]), (False, [12, 8, 8], [1, 1, 1])):
        paths = [one.get_paths()[0] for one in drawn if one.filled == filled]
        assert [path.get_extents().width for path in paths] == pytest.approx(sides)
        assert [len(path.to_polygons()) for path in paths] == edges  # 2 is a ring


def test_without_names_the_papers_numbering_is_assumed_aloud(tmp_path, score, capsys):
    (tmp_path / "data" / "dataset.json").unlink()
    assert score("--task", "brain_tumor") == 0
    assert column(tmp_path, "label") == ["1", "3", "2"]
    assert column(tmp_path, "status") == ["ok", "ok", "missed"]
    assert "2 for the enhancing tumour" in capsys.readouterr().err
    write_volume(tmp_path / "pred" / "a.nii", cubes(1, 2, 4))
    assert score("--task", "1") == 1
    assert "a.nii: has label values that the task does not name: 4 (64 voxels)" in capsys.readouterr().err


def test_a_label_that_nobody_drew_leaves_out_the_regions_round_it(tmp_path, score):
    (tmp_path / "data" / "cases.csv").write_text("case,not_contoured\na,non-enhancing tumor\n")
    assert score("--task", "1") == 0
    assert column(tmp_path, "status") == ["not_contoured", "not_contoured", "ok"]


def test_another_task_scores_the_labels(tmp_path, score):
    assert score("--task", "liver") == 0
    assert column(tmp_path, "organ") == list(DECATHLON.values())[1:]
    assert "regions" not in (tmp_path / "out" / "report.html").read_text()


def test_refusals_come_before_any_output(tmp_path, score, capsys):
    def refused(*options):
        assert score(*options) == 1 and not (tmp_path / "out").exists()
        return capsys.readouterr().err

    assert "the task is 'kidney'. It must be one of BTCV" in refused("--task", "kidney")
    assert "whole tumour, tumour core" in refused("--task", "1", "--organ_tolerance_mm", "edema=1")
    (tmp_path / "two.yaml").write_text("1: a\n2: b\n")
    assert "two.yaml: Task01_BrainTumour needs" in refused("--task", "1", "--labels", str(tmp_path / "two.yaml"))
