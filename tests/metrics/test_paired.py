import math

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import ttost_ind

from voxmix.stats.paired import holm, judge, paired_difference, signed_rank


def arms(effect, seeds=(4, 4), patients=20, run_sd=0.002):
    rng = np.random.default_rng(0)
    return [
        0.8 + gain + rng.normal(0, run_sd, (count, 1)) + rng.normal(0, 0.003, (count, patients))
        for gain, count in zip((effect, 0), seeds, strict=True)
    ]


def judged(pair, margin=0.01, lower_is_better=False):
    (one,) = judge([paired_difference(*pair)], alpha=0.05, margin=margin, lower_is_better=lower_is_better)
    return one.verdict, one.reason


@pytest.mark.parametrize("count", [1, 2, 5, 8, 13, 14, 60])
def test_the_signed_rank_test_is_scipys(count):
    values = np.random.default_rng(count).normal(0.7, 2, count)
    for differences in [values] if count in (1, 13) else [values, np.r_[values[1:].round(), 1]]:  # with ties and zeros
        assert signed_rank(differences)[0] == pytest.approx(stats.wilcoxon(differences).pvalue)


@pytest.mark.parametrize("count", [1, 2, 7, 40])
def test_holms_correction_is_statsmodels(count):
    values = (np.random.default_rng(count).random(count) ** 3).round(2)  # with ties and zeros
    assert holm(values.tolist()) == multipletests(values, method="holm")[1].tolist()


def test_a_test_that_could_not_be_made_stays_blank_and_counts_in_the_family():
    assert holm([0.01, math.nan, 0.02]) == pytest.approx([0.03, math.nan, 0.04], nan_ok=True)
    assert holm([]) == []


def test_the_seeds_test_is_welchs():
    arm, baseline = arms(0.004, seeds=(2, 5))
    found, expected = paired_difference(arm, baseline), stats.ttest_ind(arm.mean(1), baseline.mean(1), equal_var=False)
    assert found.p_seeds == pytest.approx(expected.pvalue)
    assert found.seed_interval == pytest.approx(tuple(expected.confidence_interval()))


def test_equivalence_is_tost_over_seeds_when_patients_agree():
    means = np.array([0.801, 0.806, 0.799]), np.array([0.8, 0.803])
    found = paired_difference(*(side[:, None] + np.linspace(-0.1, 0.1, 9) for side in means))
    assert found.p_equivalent(0.01) == pytest.approx(ttost_ind(*means, -0.01, 0.01, usevar="unequal")[0])


def test_patients_who_disagree_prevent_equivalence():
    arm, baseline = arms(0)
    assert judged((arm, baseline)) == ("equivalent", "")
    assert judged((arm + np.linspace(-0.1, 0.1, 20), baseline)) == ("inconclusive", "")


def test_verdicts():
    assert judged(arms(0.03)) == ("better", "")
    assert judged(arms(-0.03)) == judged(arms(0.03), lower_is_better=True) == ("worse", "")
    assert judged(arms(0.03), margin=0.1) == ("better", "within the margin")
    assert judged(arms(0), margin=math.nan)[0] == "inconclusive"
    assert judged(arms(0.1, seeds=(1, 4))) == judged(arms(0, seeds=(1, 1))) == ("inconclusive", "one seed")
    assert judged(arms(0.1, patients=5)) == judged(arms(0, patients=1)) == ("inconclusive", "too few patients")
    assert judged(arms(0.03, run_sd=0.05)) == ("inconclusive", "seeds could explain it")


def test_ranks_and_means_must_agree():
    arm, baseline = arms(0.02, patients=40)
    arm[:, :3] -= 0.7  # most patients gain, and the mean loses
    found = paired_difference(arm, baseline)
    assert max(found.p, found.p_seeds) < 0.01
    assert judged((arm, baseline))[0] == "inconclusive"


def test_rounding_is_no_difference():
    assert judged((np.full((3, 20), 0.1), np.full((2, 20), 0.1)))[0] == "equivalent"


def test_only_patients_scored_in_both_arms_are_paired():
    arm, baseline = arms(0.03)
    expected = arm[:, 3:].mean() - baseline[:, 3:].mean()
    arm[:, 0], baseline[:, 0], baseline[:, 1:3] = np.nan, 0, np.nan
    found = paired_difference(arm, baseline)
    assert (found.n, found.difference) == (17, pytest.approx(expected))
    assert paired_difference(arm[:, :3], baseline[:, :3]) is None
