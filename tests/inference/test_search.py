"""The search, with a network that thresholds its input and a locator that is told what to say."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from helpers import make_plan
from voxmix.errors import VoxmixError
from voxmix.image.volume import Volume, bounding_box
from voxmix.inference.locating import load_locator, locate, located_boxes, save_locator
from voxmix.inference.postprocess import ToScanGridd
from voxmix.inference.saving import OneBehind, one_ahead
from voxmix.inference.search import Search
from voxmix.inference.windows import SlidingWindows
from voxmix.nets.locator import Locator
from voxmix.transforms.prepare import prepare_image

PLAN = make_plan(spacing=[2, 2, 2], patch_size=[12, 12, 12])


class Told(Locator):
    def __init__(self, label, logit=9.0):
        super().__init__(1, 2, cell_mm=6)
        self.label, self.logit = torch.from_numpy(label), logit

    def forward(self, cells):
        organs = torch.stack([self.label == 1, self.label == 2]).float()[None]
        return F.adaptive_max_pool3d(organs, cells.shape[2:]) * (self.logit + 9) - 9


def scene(seed):
    """Two boxes side by side anywhere in a body, which lies in air."""
    random = np.random.default_rng(seed)
    shape = random.integers(50, 70, 3)
    label = np.zeros(shape, np.uint8)
    d, h, w = (int(random.choice([0, random.integers(side - 16), side - 16])) for side in shape)
    label[d : d + 16, h : h + 8, w : w + 7] = 1
    label[d : d + 5, h : h + 4, w + 7 : w + 12] = 2
    image = np.full(shape, -1000.0, np.float32)
    image[:, 10:-10] = 0
    return np.where(label > 0, label, image).astype(np.float32), label


def segment(image, locator, mode="located", plan=PLAN):
    passes = []

    def network(views):
        passes.append(len(views))
        return 20.0 * torch.cat([views <= 0, views == 1, views == 2], dim=1)

    windows = SlidingWindows(PLAN.patch_size, mirror_dims=[2], search=Search(plan, mode, locator))
    result, findings = windows.predict(torch.from_numpy(image)[None, None], network)
    assert torch.allclose(result.sum(1), torch.ones(1), atol=1e-4)
    return result[0].max(0).indices.numpy(), sum(passes), findings["searched"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_every_setting_gives_the_same_mask_in_ever_more_passes(seed):
    image, label = scene(seed)
    found = [segment(image, Told(label), mode) for mode in ("fast", "located", "body", "exhaustive")]
    assert all(np.array_equal(mask, label) for mask, _, _ in found)
    fast, located, body, exhaustive = (passes for _, passes, _ in found)
    assert 2 * fast <= located < body / 5 < exhaustive / 5


@pytest.mark.parametrize("seed", range(5))
def test_a_mask_that_touches_the_edge_widens_the_search(seed):
    image, label = scene(seed)
    partial = label.copy()
    partial[bounding_box(label)[0].start + 2 :] = 0
    mask, _, regions = segment(image, Told(partial))
    assert np.array_equal(mask, label)
    assert len(regions) > 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["none", "unsure", "one organ unseen", "elsewhere"])
def test_a_locator_that_fails_loses_no_organ(fault):
    image, label = scene(0)
    told = {"unsure": Told(label, 0.0), "one organ unseen": Told(label * (label == 1))}
    told["elsewhere"] = Told(np.roll(label, 30, axis=0))
    mask, _, regions = segment(image, told.get(fault))
    assert np.array_equal(mask, label)
    assert regions[-1] == segment(image, None, "body")[2][0]


def test_a_far_speck_stretches_the_box_only_for_an_organ_that_comes_in_pieces():
    label = np.zeros((60, 60, 60), np.uint8)
    label[6:18, 6:18, 6:18], label[18:24, 6:12, 6:12], label[58, 58, 58] = 1, 2, 1
    cells = locate(Told(label), torch.zeros(1, 60, 60, 60), PLAN)
    assert located_boxes(cells, label.shape, replace(PLAN, single_piece=[1]))[0] == np.s_[6:24, 6:18, 6:18]
    assert located_boxes(cells, label.shape, PLAN)[0] == np.s_[6:60, 6:60, 6:60]


def far_scene():
    """Two organs in one corner, and a piece of the first, a fortieth as large, in the opposite one."""
    label = np.zeros((66, 66, 66), np.uint8)
    label[6:24, 6:18, 6:18], label[24:30, 6:12, 6:12], label[55:59, 55:59, 55:59] = 1, 2, 1
    return label.astype(np.float32), label


@pytest.mark.parametrize("mode", ["located", "fast"])
def test_a_far_piece_that_the_locator_is_sure_of_gets_a_box_of_its_own(mode):
    image, label = far_scene()
    mask, passes, regions = segment(image, Told(label), mode, replace(PLAN, single_piece=[1, 2]))
    assert np.array_equal(mask, label)
    assert len(regions) == 2
    assert passes < segment(image, Told(label), mode)[1] / 3  # in which one box stretches to it


def test_a_far_piece_is_followed_beyond_its_box_and_the_organs_are_not_predicted_again():
    image, label = far_scene()
    told = label.copy()
    image[55:57, 55:57, 40:55] = label[55:57, 55:57, 40:55] = 1
    mask, _, regions = segment(image, Told(told), plan=replace(PLAN, single_piece=[1, 2]))
    assert np.array_equal(mask, label)
    assert [region[0].start < 30 for region in regions] == [True, *[False] * (len(regions) - 1)]


def test_a_small_piece_that_only_the_network_is_sure_of_is_not_cut_by_the_box():
    _, label = far_scene()
    label[55:] = 0
    told = label.copy()
    label[10:13, 10:13, 20:36] = 1
    mask, _, _ = segment(label.astype(np.float32), Told(told), plan=replace(PLAN, single_piece=[1, 2]))
    assert np.array_equal(mask, label)


@pytest.mark.parametrize(("peak", "cut_off"), [(5.0, ["ball"]), (0.5, [])])
def test_a_doubtful_piece_costs_no_passes_and_is_named_if_part_of_it_is_sure(peak, cut_off):
    _, label = far_scene()
    label[55:] = 0
    logits = torch.from_numpy(np.stack([label == 0, label == 1, label == 2]) * np.float32(20))
    plan = replace(PLAN, single_piece=[1, 2])
    locator = Told(label)
    locator.shrink = lambda image, spacing, shrink=locator.shrink: shrink(image[:1], spacing)
    inferer = SlidingWindows(PLAN.patch_size, search=Search(plan, locator=locator))
    regions = inferer.predict(logits[None], lambda views: views)[1]["searched"]
    logits[1, 10:13, 10:13, 20:36], logits[1, 11, 11, 21] = 20.5, 20 + peak
    _, trace = prepare_image(Volume(np.ones((1, *label.shape), np.float32), np.diag([2, 2, 2, 1])), plan)
    scores, findings = inferer.predict(logits[None], lambda views: views)
    item = {"pred": scores[0], "trace": trace} | findings
    assert (findings["searched"], findings["cut_off"]) == (regions, cut_off)
    warnings = ToScanGridd(plan)(item).get("warnings", [])
    assert ["piece of ball reaches the edge of the searched box" in text for text in warnings] == [True] * len(cut_off)


def test_a_stored_locator_opens_whole_and_a_foreign_one_is_refused(tmp_path):
    locator, cells = Locator(1, 2, cell_mm=7.5).eval(), torch.randn(1, 1, 9, 10, 11)
    save_locator(tmp_path / "locator.pt", locator)
    loaded = load_locator(tmp_path / "locator.pt", PLAN)
    assert loaded.cell_mm == 7.5
    assert torch.equal(loaded(cells), locator(cells))
    with pytest.raises(VoxmixError, match="does not fit this bundle"):
        load_locator(tmp_path / "locator.pt", make_plan(label_values=[1], label_names=["ball"]))


def test_work_in_the_background_keeps_its_order_and_its_errors():
    assert list(one_ahead(str, range(4))) == ["0", "1", "2", "3"]
    failures = []
    writer = OneBehind(lambda error, item: failures.append((type(error), item)))
    for number in (0, 1, 0):
        writer.start(lambda number=number: 1 / number, number)
    writer.finish()
    assert failures == [(ZeroDivisionError, 0)] * 2
