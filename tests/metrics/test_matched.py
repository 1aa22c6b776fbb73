import math

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.weightstats import ttost_paired

from voxmix.stats.matched import Look, last_level, matched_difference, over_looks
from voxmix.stats.paired import judge


def arms(effect, seeds=4, patients=20, run_sd=0.002, seed_sd=0.04):
    rng = np.random.default_rng(0)
    common = 0.8 + rng.normal(0, seed_sd, (seeds, 1)) + rng.normal(0, 0.03, patients)
    return [
        common + gain + rng.normal(0, run_sd, (seeds, 1)) + rng.normal(0, 0.003, common.shape) for gain in (effect, 0)
    ]


def in_folds(scores, folds):
    """Row ``k`` keeps the patients of fold ``k % folds``."""
    rows, columns = np.indices(scores.shape)
    return np.where(rows % folds == columns % folds, scores, np.nan)


def verdict(found, margin=0.01):
    (one,) = judge([found], alpha=0.05, margin=margin, lower_is_better=False)
    return one.verdict, one.reason


def test_the_runs_test_is_the_paired_t_test():
    arm, baseline = arms(0.01)
    found, expected = matched_difference(arm, baseline, (4, 4)), stats.ttest_rel(arm.mean(1), baseline.mean(1))
    assert found.p_seeds == pytest.approx(expected.pvalue)
    assert found.seed_interval == pytest.approx(tuple(expected.confidence_interval()))
    assert found.noise_floor == pytest.approx(np.mean([side.mean(1).var(ddof=1) for side in (arm, baseline)]) ** 0.5)
    assert verdict(found)[0] == "better"
    assert stats.ttest_ind(arm.mean(1), baseline.mean(1)).pvalue > 0.2  # unpaired, the seeds hide it


def test_equivalence_is_the_paired_tost_when_patients_agree():
    means = np.array([0.801, 0.826, 0.779]), np.array([0.8, 0.823, 0.781])
    found = matched_difference(*(side[:, None] + np.linspace(-0.1, 0.1, 9) for side in means), (3, 3))
    assert found.p_equivalent(0.01) == pytest.approx(ttost_paired(*means, -0.01, 0.01)[0])


def test_five_folds_of_one_seed_are_five_pairs():
    arm, baseline = (in_folds(side, 5) for side in arms(0.01, seeds=5))
    found = matched_difference(arm, baseline, (1, 1))
    assert (found.pairs, found.n) == (5, 20)
    assert found.p_joint == pytest.approx(stats.ttest_rel(np.nanmean(arm, 1), np.nanmean(baseline, 1)).pvalue)
    assert verdict(found)[0] == "better"


@pytest.mark.parametrize("folds", [1, 5])
def test_the_variance_is_that_of_new_runs_on_new_patients(folds):
    rng, runs, patients = np.random.default_rng(1), 3 * folds, 40
    looks = [
        Look.of(
            in_folds(
                rng.normal(0, 1, (runs, 1)) + rng.normal(0, 4, patients) + rng.normal(0, 2, (runs, patients)), folds
            )
        )
        for _ in range(1500)
    ]
    expected = 1 / runs + 16 / patients + 4 / (3 * patients)
    assert np.mean([one.runs.variance + one.patients.variance for one in looks]) == pytest.approx(expected, rel=0.04)
    assert np.var([one.difference for one in looks]) == pytest.approx(expected, rel=0.1)


def test_folds_that_differ_with_every_seed_count_once_each():
    arm, baseline = (in_folds(side, 5) for side in arms(0, seeds=15))
    arm += np.tile([0.03, 0.01, -0.02, 0.02, 0.01], 3)[:, None]
    found = matched_difference(arm, baseline, (3, 3), folds=list("01234") * 3)
    by_fold = np.nanmean(arm - baseline, axis=1).reshape(3, 5).mean(axis=0)
    assert found.p_joint == pytest.approx(stats.ttest_1samp(by_fold, 0).pvalue)
    assert verdict(found)[0] == "inconclusive"
    assert found.to_settle(0.05, 0.01) is None
    assert matched_difference(arm, baseline, (3, 3)).p_joint < 0.05  # fifteen replicates would seem to settle it


def test_two_folds_count_once_each_only_if_they_differ():
    noise = np.array([0.001, 0.001, -0.001, -0.001, 0, 0])[:, None] + np.zeros(20)
    for gap, freedom in ((0, 5), (0.01, 1)):
        rows = in_folds(noise + np.tile([gap, 0], 3)[:, None], 2)
        assert Look.over_folds(rows, list("ab") * 3).runs.freedom == freedom


def test_an_early_equivalence_falls_to_later_runs_that_contradict_it():
    arm, baseline = arms(0, seeds=6, run_sd=0.0001)
    assert verdict(matched_difference(arm[:3], baseline[:3], (3, 3), (3, 4, 5, 6)))[0] == "equivalent"
    arm[3] -= 0.3
    assert verdict(matched_difference(arm, baseline, (6, 6), (3, 4, 5, 6)))[0] == "inconclusive"


def test_two_patients_show_no_equivalence():
    assert verdict(matched_difference(*arms(0, patients=2, run_sd=0), (4, 4))) == ("inconclusive", "too few patients")


def test_masks_that_were_not_trained_here():
    arm, baseline = arms(0.05, seed_sd=0)
    against_runs = matched_difference(arm[:1], baseline, (0, 4))
    assert against_runs.p_seeds == pytest.approx(stats.ttest_1samp(baseline.mean(1), arm[0].mean()).pvalue)
    two_sets = matched_difference(arm[:1], baseline[:1], (0, 0))
    assert two_sets.p_joint == pytest.approx(stats.ttest_rel(arm[0], baseline[0]).pvalue)
    assert verdict(against_runs) == verdict(two_sets) == ("better", "")
    assert verdict(matched_difference(arm[:1], baseline[:1], (0, 1))) == ("inconclusive", "one seed")


def test_equal_arms_are_equivalent_and_arms_without_a_patient_in_common_are_not_compared():
    arm = arms(0)[0]
    assert verdict(matched_difference(arm, arm, (4, 4))) == ("equivalent", "")
    assert matched_difference(in_folds(arm, 2), np.roll(in_folds(arm, 2), 1, axis=1), (4, 4)) is None


@pytest.mark.parametrize("planned", [(3, 4, 5, 6, 7, 8), (5, 10, 15)])
def test_looking_again_and_again_keeps_the_error_rate(planned):
    noise = np.random.default_rng(5).normal(size=(20_000, planned[-1]))
    looks = np.array([stats.ttest_1samp(noise[:, :size], 0, axis=1).pvalue for size in planned]).T
    adjusted = np.array([over_looks(one, planned) for one in looks.tolist()])
    assert (looks.min(axis=1) < 0.05).mean() > 0.1
    assert (adjusted < 0.05).mean() == pytest.approx(0.05, abs=0.004)
    assert (adjusted < 0.005).mean() == pytest.approx(0.005, abs=0.0015)
    assert over_looks([1] * (len(planned) - 1) + [last_level(0.01, planned)], planned) == pytest.approx(0.01)


def test_what_would_settle_it():
    noisy = matched_difference(*arms(0.02, run_sd=0.02), (4, 4))
    seeds, patients = noisy.to_settle(0.05, math.nan)
    effect = abs(noisy.difference) / math.sqrt(4 * noisy.seed_error.variance)
    power = stats.nct.sf(stats.t.ppf(0.975, seeds + 3), seeds + 3, effect * math.sqrt(seeds + 4))
    assert patients == 0 and 0.77 < power < 0.88

    arm, baseline = arms(0.01, run_sd=0.0001)
    assert matched_difference(arm + np.linspace(-0.05, 0.05, 20), baseline, (4, 4)).to_settle(0.05, math.nan)[1] >= 40
