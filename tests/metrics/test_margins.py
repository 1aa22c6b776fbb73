import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from voxmix.metrics.pass_levels import Level
from voxmix.stats.margins import judge_margins, p_below

MARGINS = [Level("dice", 0.02, True, ""), Level("hd95_mm", 1, False, "")]
#: Losses with a mean of 0.
SHAPES = {
    "normal": lambda random, size: random.normal(size=size),
    "exponential": lambda random, size: random.exponential(size=size) - 1,
    "log-normal": lambda random, size: random.lognormal(size=size) - np.e**0.5,
}


def judged(losses, **more):
    """``losses`` are by patient, organ and measure, in margins."""
    keys = list(np.ndindex(losses.shape[:2]))
    old = {(str(case), str(organ)): {"dice": 0.5, "hd95_mm": 99} for case, organ in keys}
    new = {
        key: {"dice": 0.5 - 0.02 * losses[at][0], "hd95_mm": 99 + losses[at][1]}
        for key, at in zip(old, keys, strict=True)
    }
    return judge_margins({"old": old, "new": new | more.get("new", {})}, {}, {organ: MARGINS for _, organ in old})


@pytest.mark.parametrize("patients", [5, 8, 25])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_model_at_the_margin_is_called_no_worse_at_most_one_time_in_twenty(shape, patients):
    trials = SHAPES[shape](np.random.default_rng(patients), (4000, patients))
    assert np.mean([p_below(losses, 0) < 0.05 for losses in trials]) <= 0.05


@pytest.mark.parametrize("at_margin", [1, 6])
def test_the_error_rate_holds_over_organs_and_measures(at_margin):
    """The other tests are passed with ease, so that they protect against nothing."""
    random, errors = np.random.default_rng(at_margin), []
    for _ in range(400):
        losses = 0.1 * SHAPES["exponential"](random, (12, 6)) + (np.arange(6) < at_margin)
        errors.append(any(test.verdict == "no worse" for test in judged(losses.reshape(12, 3, 2))[:at_margin]))
    assert np.mean(errors) <= 0.05


def test_p_values_agree_with_scipy_and_statsmodels():
    losses = np.random.default_rng(0).normal(0.3, 0.6, (30, 3, 2))
    tests = judged(losses)
    assert [test.mean_loss / test.margin for test in tests] == pytest.approx(losses.mean(axis=0).ravel())
    expected = multipletests([test.p for test in tests], method="simes-hochberg")[1]
    assert [test.p_hochberg for test in tests] == pytest.approx(expected)
    for test, column in zip(tests, losses.reshape(30, 6).T, strict=True):
        assert test.p >= stats.ttest_1samp(column, 1, alternative="less").pvalue
        assert test.p >= stats.binomtest(int((column >= 1).sum()), 30, alternative="less").pvalue * (1 - 1e-9)


def test_equal_sets_need_five_patients_and_a_false_positive_is_not_overlooked():
    verdicts = [{test.verdict for test in judged(np.zeros((count, 3, 2)))} for count in (1, 4, 5)]
    assert verdicts == [{"not shown"}, {"not shown"}, {"no worse"}]
    invented = {("extra", "0"): {"reference_ml": 0, "prediction_ml": 3, "dice": 0, "hd95_mm": 200}}
    tests = judged(np.zeros((20, 2, 2)), new=invented)
    assert [(test.unmeasured, test.verdict) for test in tests] == [(1, "not shown")] * 2 + [(0, "no worse")] * 2


def test_a_patient_whose_dose_only_the_new_set_lacks_is_not_overlooked():
    old = {(str(case), "cord"): {"reference_ml": 9, "prediction_ml": 9, "delta_dmean_gy": 0.1} for case in range(20)}
    new = old | {("0", "cord"): {"reference_ml": 9, "prediction_ml": 11}}
    margins = {"cord": [Level("delta_dmean_gy", 1, False, "")]}
    (test,) = judge_margins({"old": old, "new": new}, {}, margins)
    assert (test.n, test.unmeasured, test.verdict) == (19, 1, "not shown")
