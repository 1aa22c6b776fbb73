"""Confidence against closed forms and plain NumPy, on made-up probabilities."""

import itertools
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import torch

from helpers import ORIENTATIONS, make_plan, turned
from voxmix.image.top_k import TopK
from voxmix.image.volume import Volume
from voxmix.inference.postprocess import KeepLargestd, ToScanGridd
from voxmix.inference.preprocess import as_volume
from voxmix.inference.windows import SlidingWindows
from voxmix.nets.outputs import class_scores
from voxmix.review.agreement import Agreement
from voxmix.review.calibration import Sample, calibrated, fit_calibration, pooled_calibration
from voxmix.review.confidence import OrganReview, Uncertainty, measure_organs
from voxmix.transforms.prepare import prepare_image

#: Indices grow towards S, A and R, as on the plan's grid.
AFFINE = np.array([[0, 0, 1.5, -9], [0, 1.5, 0, 4], [5, 0, 0, -20], [0, 0, 0, 1]])
SHAPE = (12, 40, 30)
PLAN = make_plan(spacing=[5, 1.5, 1.5])


def judged(scores, plan=PLAN, axes="SAR", clean_up=False):
    stored = turned(nib.Nifti1Image(np.ones(scores.shape[1:], np.float32), AFFINE), axes)
    scan = Volume(np.asarray(stored.dataobj)[None], stored.affine)
    item = {"pred": scores, "trace": prepare_image(scan, plan)[1], "plan": plan, "scan": scan}
    item = KeepLargestd(plan, clean_up)(ToScanGridd(plan)(item))
    mask = as_volume(item["pred"])
    return measure_organs(Volume(mask.array[0], mask.affine), item)


def block():
    """600 voxels of organ 1, of which the 100 in plane 7 have a probability of 0.6, and 100 more outside at 0.2."""
    organ = torch.zeros(SHAPE)
    organ[2:8, 5:15, 5:15], organ[7, 5:15, 5:15], organ[8, 5:15, 5:15] = 1, 0.6, 0.2
    return torch.stack([1 - organ, organ, 0 * organ])


BLOCK_DICE = 2 * 560 / (2 * 560 + 40 + 20)


@pytest.mark.parametrize("axes", ORIENTATIONS[::5])
def test_one_pass_gives_the_dice_and_the_slices_that_its_probabilities_imply(axes):
    found, missing = judged(block(), axes=axes)
    assert found.confidence == pytest.approx(BLOCK_DICE, abs=1e-3)
    assert (found.basis, found.agreement, found.calibrated) == ("probabilities", None, False)
    assert found.volume_ml == pytest.approx(600 * 5 * 1.5**2 / 1000)
    assert found.slices == ([8, 9] if "S" in axes else [5, 4])
    assert found.positions == ["S 15.0", "S 20.0"]
    assert (missing.confidence, missing.volume_ml, missing.slices) == (0, 0, [])


def test_logits_from_another_inferer_count_as_their_softmax():
    assert judged(block().clamp(min=1e-9).log())[0].confidence == pytest.approx(BLOCK_DICE, abs=1e-3)


def test_a_far_piece_counts_only_while_it_is_in_the_mask():
    scores = block()
    scores[:2, 3, 30:38, 20:28] = torch.tensor([0.4, 0.6]).view(2, 1, 1)
    assert judged(scores, clean_up=True)[0].confidence == pytest.approx(BLOCK_DICE, abs=1e-3)
    assert judged(scores)[0].confidence == pytest.approx(2 * 598.4 / (2 * 598.4 + 85.6), abs=1e-3)


def test_a_region_is_not_blamed_for_doubt_between_its_own_parts():
    plan = make_plan(spacing=[5, 1.5, 1.5], regions={"whole": [1, 2], "core": [2]})
    maps = torch.zeros(2, *SHAPE)
    maps[0, 1:10, 3:20, 3:20], maps[1] = 1, block()[1]
    whole, core = judged(class_scores(maps.logit(1e-6)[None], plan.region_classes)[0], plan)
    assert (whole.organ, core.organ) == ("whole", "core")
    assert (whole.confidence, core.confidence) == pytest.approx((1, BLOCK_DICE), abs=1e-3)


def test_104_organs_need_no_array_of_all_classes_and_give_the_same_confidence():
    plan = make_plan(spacing=[5, 1.5, 1.5], label_values=range(1, 105), label_names=list(map(str, range(104))))
    scores = (6 * torch.randn(105, *SHAPE, generator=torch.Generator().manual_seed(0))).softmax(0)
    top_k = TopK.background(105, SHAPE)
    top_k[:, :, :, :] = scores
    ours, theirs = ([organ.confidence for organ in judged(given, plan)] for given in (top_k, scores))
    assert ours == pytest.approx(theirs, abs=1e-3) and min(ours) > 0.5
    trace = prepare_image(Volume(np.ones((1, *SHAPE), np.float32), AFFINE), plan)[1]
    tracemalloc.start()
    uncertainty = Uncertainty.of(top_k, plan, trace)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * np.prod(SHAPE)
    np.testing.assert_array_equal([uncertainty.first, uncertainty.second], scores.topk(2, 0).indices)


def pairwise(maps, classes):
    pairs = list(itertools.combinations([np.isin(votes, classes) for votes in maps], 2))
    return sum(2 * (first & other).sum() for first, other in pairs) / sum(
        first.sum() + other.sum() for first, other in pairs
    )


def test_agreement_is_the_pairwise_dice_of_any_union_of_classes():
    maps, agreement = np.random.default_rng(0).choice(4, (3, 9, 8, 7), p=[0.4, 0.4, 0.1, 0.1]), Agreement("ensemble")
    agreement.add(maps[:, :4], 5)
    agreement.add(maps[:, 4:], 5)
    assert [agreement.dice(classes) for classes in ([1], [2, 3])] == pytest.approx(
        [pairwise(maps, [1]), pairwise(maps, [2, 3])]
    )
    assert agreement.dice([4]) is None


@pytest.mark.parametrize("seed", range(6))
def test_mirrored_passes_count_each_voxel_once_however_the_windows_fall(seed):
    """The network shifts its input by a voxel, which a mirroring turns round. Windows span those two axes."""
    random = np.random.default_rng(seed)
    image = torch.from_numpy(random.normal(size=(1, 1, random.integers(3, 30), 9, 8)).astype(np.float32))

    def network(views):
        return torch.cat([0 * views, views + views.roll((1, 1), (3, 4)), *[views - 9] * 3], 1)

    options = {"overlap": random.choice([0, 0.5, 0.8]), "batch_voxels": int(random.integers(1, 5000))}
    patch = [int(random.integers(1, 12)), 9, 8]
    windows = SlidingWindows(patch, mirror_dims=[0, 1, 2], **options)
    windows(-image, network)  # an earlier scan leaves nothing behind
    _, findings = windows.predict(image, network, top_k=bool(seed % 2))
    maps = [network(image.flip(dims)).flip(dims).argmax(1).numpy() for dims in windows.flips]
    assert findings["agreement"].dice([1]) == pytest.approx(pairwise(maps, [1]))
    assert SlidingWindows(patch, **options).predict(image, network)[1] == {}


def samples(factor, label, count):
    raw = np.linspace(0.85, 0.97, count)
    return [Sample(f"smith{at}", label, dice, dice / (dice + factor * (1 - dice))) for at, dice in enumerate(raw)]


def test_calibration_finds_the_factor_despite_a_failure_and_can_be_replaced():
    calibration = fit_calibration([*samples(3, 1, 20), Sample("jones", 1, 0.95, 0)])
    assert calibration == {"format": 1, "cases": 21, "organs": {"1": {"cases": 21, "factor": 3}}}
    organ = calibrated(OrganReview(1, "ball", 0.9, 1, expected_dice=0.95, agreement=0.85), calibration)
    assert (organ.confidence, organ.calibrated) == (pytest.approx(0.75), True)
    for other in ({}, None, calibration | {"format": 2}, fit_calibration(samples(2, 2, 5))):
        assert (calibrated(organ, other).confidence, calibrated(organ, other).calibrated) == (pytest.approx(0.9), False)


def test_folds_are_pooled_by_their_cases():
    pooled = pooled_calibration([fit_calibration(samples(1, 1, 3)), {}, fit_calibration(samples(8, 1, 6))])
    assert pooled == {"format": 1, "cases": 9, "organs": {"1": {"cases": 9, "factor": 4}}}
    assert pooled_calibration([{}, {}]) == {}
