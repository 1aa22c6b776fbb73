import math

import numpy as np
import pytest
from matplotlib.image import imread

from voxmix.image.structures import by_value
from voxmix.image.volume import Volume
from voxmix.report.curves import draw_learning_curve
from voxmix.report.overlay import overlay_figures
from voxmix.report.score_page import distance_scale, fraction_scale
from voxmix.report.slices import display_window


@pytest.mark.parametrize("axes", ["RAS", "LPS", "IAL"])
def test_overlays_are_radiological_and_in_millimetres(axes):
    array = np.zeros((20, 20, 10), np.uint8)
    array[14:18, 14:18, 6:9] = 1  # right, anterior and superior; 4 × 8 × 9 mm
    mask = Volume(array, np.diag([1.0, 2, 3, 1])).oriented(axes)
    panels = overlay_figures(mask, False, by_value(mask.array), [by_value(mask.array)], {1: "red"})[0].axes
    assert ["".join(text.get_text() for text in panel.texts[:3]) for panel in panels] == ["RLA", "RLS", "APS"]
    cuts = [float(panel.texts[3].get_text().split()[3]) for panel in panels]  # z, y and x, in DICOM's LPS
    assert 18 <= cuts[0] <= 24 and -34 <= cuts[1] <= -28 and -17 <= cuts[2] <= -14
    # (left, top, width, height): the organ lies next to the letters R, A and S.
    for panel, bounds in zip(panels, [(2, 4, 4, 8), (2, 3, 4, 9), (4, 3, 8, 9)], strict=True):
        assert panel.collections[-1].get_paths()[0].get_extents().bounds == pytest.approx(bounds)
        assert panel.yaxis_inverted() and not panel.xaxis_inverted() and panel.get_aspect() == 1


def test_ct_gets_a_soft_tissue_window_and_mri_its_own_range():
    tissue = np.random.default_rng(0).uniform(0, 100, (8, 8, 8))
    assert display_window(np.pad(tissue, 2, constant_values=-1000), tissue) == (-160, 240)
    assert display_window(np.pad(tissue * 30, 2), tissue * 30) == pytest.approx((0, 3000), abs=50)


@pytest.mark.parametrize("values", [[0.0], [1.0], [0.74, 0.99]])
def test_every_value_lies_on_its_axis(values):
    assert all(0 <= fraction_scale(values).place(value) <= 100 for value in values)
    distances = [3000 * value for value in values]
    assert all(0 <= distance_scale(distances).place(value) <= 100 for value in distances)


@pytest.mark.slow
@pytest.mark.parametrize(
    "history",
    [
        [],
        [
            {"step": 1, "loss": math.nan, "learning_rate": 0.1},
            {"step": 2, "loss": 0.5, "learning_rate": 0.05, "val_loss": 0.6, "val_dice": 0.4},
        ],
    ],
)
def test_the_learning_curve_is_a_png(tmp_path, history):
    draw_learning_curve(tmp_path / "docs" / "curve.png", history)
    assert imread(tmp_path / "docs" / "curve.png").std() > 0
