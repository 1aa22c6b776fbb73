"""Error rates of the report's verdicts. Run as a script, this prints the rates in ``docs/statistics.md``."""

import numpy as np
import pytest

from voxmix.report.study.compare import compare_arms
from voxmix.report.study.outcome import Analysis, Outcome, Run
from voxmix.report.study.results import Results

STUDIES, PATIENTS = 1000, 30


def simulate(seeds, effect, *, margin=0.03, new_sd=0.01, patient_sd=0.0):
    """Shares of 1,000 studies. Each is an organ of one outcome, and so a family of its own for Holm's correction.

    ``new_sd`` is the new arm's noise per run. ``patient_sd`` makes the effect vary between patients.
    """
    rng = np.random.default_rng([seeds, round(1000 * effect)])
    difficulty = rng.normal(0.75, 0.04, (STUDIES, PATIENTS))
    runs = []
    for arm, gain, run_sd in (("new", rng.normal(effect, patient_sd, difficulty.shape), new_sd), ("old", 0, 0.01)):
        for seed in range(seeds):
            dice = difficulty + gain + rng.normal(0, run_sd, (STUDIES, 1)) + rng.normal(0, 0.02, difficulty.shape)
            scores = [
                {"case": f"p{patient}", "organ": organ, "dice": value}
                for organ, values in zip(map(str, range(STUDIES)), dice.tolist(), strict=True)
                for patient, value in enumerate(values)
            ]
            runs.append(Run(arm=arm, origin=arm, scale="all", seed=seed, patients=9, status="done", scores=scores))
    analysis = Analysis(baseline="old", pairs=[("new", "old")], metrics=["dice"], margins={"dice": margin})
    outcome = Outcome(title="", test="", labels={}, analysis=analysis, runs=runs, subjects=[])
    studies = [each for each in compare_arms(Results(outcome)) if each.organ != "mean"]
    assert len(studies) == STUDIES
    rates = {
        verdict: np.mean([each.judged.verdict == verdict for each in studies])
        for verdict in ("better", "worse", "equivalent")
    }
    rates["wilcoxon"] = np.mean([each.found.p < 0.05 for each in studies])
    rates["within_margin"] = np.mean([each.judged.p_equivalent_holm < 0.05 for each in studies])
    rates["covered"] = np.mean([each.found.interval[0] <= effect <= each.found.interval[1] for each in studies])
    rates["detectable"] = np.median([each.judged.detectable for each in studies])
    return rates


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [2, 3])
def test_identical_arms_seldom_have_a_winner(seeds):
    rates = simulate(seeds, 0)
    assert rates["better"] + rates["worse"] <= 0.065
    assert rates["wilcoxon"] > 0.3  # the test over patients alone is fooled
    assert rates["covered"] >= {2: 0.92, 3: 0.935}[seeds]


@pytest.mark.slow
def test_five_seeds_find_three_points_and_seldom_put_them_within_that_margin():
    rates = simulate(5, 0.03)
    assert rates["better"] >= 0.8
    assert rates["worse"] == 0
    assert rates["within_margin"] <= 0.065
    assert 0.935 <= rates["covered"] <= 0.985
    assert rates["detectable"] == pytest.approx(0.0215, abs=0.002)  # from the noncentral t with the true variances


if __name__ == "__main__":
    studies = [{"seeds": seeds, "effect": effect} for effect in (0, 0.03) for seeds in (2, 3, 5)]
    studies += [{"seeds": 3, "effect": 0.034}, {"seeds": 5, "effect": 0.021}]  # the detectable differences
    studies += [{"seeds": 3, "effect": 0.03, "patient_sd": 0.05}]
    studies += [{"seeds": seeds, "effect": 0, "new_sd": 0.03} for seeds in (2, 3)]
    for study in studies:
        print(study, ", ".join(f"{name} {rate:.3f}" for name, rate in simulate(**study).items()), flush=True)
