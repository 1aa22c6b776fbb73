"""Error rates and power of the verdicts. Run as a script, this prints the figures in ``docs/statistics.md``."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

from voxmix.stats.paired import judge, paired_difference
from voxmix.study.analysis.compare import Comparison, judge_family, seeds_wanted
from voxmix.study.analysis.outcome import DICE, Analysis
from voxmix.study.analysis.results import MEAN, Sample

ARMS, SCALES, PATIENTS = "abcd", "123", 30
KEYS = [(arm, "a", scale) for arm in ARMS[1:] for scale in SCALES]


@dataclass(frozen=True)
class World:
    """Three arms against the baseline ``a`` at three scales. A run's mean Dice has an SD of 0.01.

    Attributes:
        shared: the share of that variance which arms with one seed have in common.
        noise: how many times noisier than that each arm is.
        patient_sd: how much an arm's effect varies between patients.
        fold_sd: how much it varies between folds, alike with every seed.
    """

    effects: tuple = (0, 0, 0)
    shared: float = 0.5
    noise: tuple = (1, 1, 1, 1)
    heavy_tails: bool = False
    patient_sd: float = 0.0
    fold_sd: float = 0.0
    folds: int = 1
    margin: float = 0.01
    datasets: int = 1

    def scores(self, rng, seeds):
        """By arm and scale, (runs, patients). In cross-validation a run scores its own fold."""
        runs, found = seeds * self.folds, {}
        tested = np.arange(runs)[:, None] % self.folds == np.arange(PATIENTS) % self.folds

        def draw(*shape):
            return rng.standard_t(3, shape) / 3**0.5 if self.heavy_tails else rng.normal(size=shape)

        for scale in SCALES:
            common = rng.normal(0.75, 0.04, PATIENTS) + 0.01 * self.shared**0.5 * draw(runs, 1)
            for arm, effect, times in zip(ARMS, (0, *self.effects), self.noise, strict=True):
                own = 0.01 * (times**2 - self.shared) ** 0.5 * draw(runs, 1) + 0.005 * draw(runs, PATIENTS)
                if self.fold_sd:
                    own += np.tile(self.fold_sd * draw(self.folds, 1), (seeds, 1))
                found[arm, scale] = np.where(tested, common + effect + own + self.patient_sd * draw(PATIENTS), np.nan)
        return found


def until_decided(world, rng, most):
    """One study, through the functions by which a real one judges and adds seeds. Its comparisons, and its runs."""
    first, folds = -(-3 // world.folds), world.folds
    analysis = Analysis(
        baseline="a", pairs=[], margins={"dice": world.margin}, looks=range(first, most + 1), datasets=world.datasets
    )
    scores, found = world.scores(rng, most), {}
    seeds = dict.fromkeys(scores, first)

    def sample(place):
        rows = scores[place][: seeds[place] * folds]
        keys = [(at // folds, at) for at in range(len(rows))]
        return Sample(rows, dict(zip(keys, rows, strict=True)), {key: str(key[1] % folds) for key in keys})

    while True:
        samples = {place: sample(place) for place in seeds}
        for arm, other, scale in KEYS:
            if (old := found.get((arm, other, scale))) is None or old.seeds[0] < seeds[arm, scale]:
                found[arm, other, scale] = samples[arm, scale].minus(samples[other, scale], analysis.looks)
        judged = judge_family(analysis, DICE, found)
        comparisons = [Comparison(*key, MEAN, DICE, found[key], judged[key]) for key in KEYS]
        if not (wanted := seeds_wanted(analysis, comparisons)):
            return comparisons, sum(seeds.values()) * folds
        seeds |= {place: max(count, seeds[place]) for place, count in wanted.items()}


def simulate(world, studies, most=6):
    """Shares of the studies. ``power`` is that of the first arm, whose effect is the least."""
    rng, counts = np.random.default_rng(most), Counter()
    for _ in range(studies):
        by_set = [until_decided(world, rng, most) for _ in range(world.datasets)]
        comparisons = [comparison for found, _ in by_set for comparison in found]
        counts["runs"] += sum(runs for _, runs in by_set)
        counts["winner"] += any(each.judged.verdict in ("better", "worse") for each in comparisons)
        counts["within the margin"] += any(each.judged.p_equivalent_holm < 0.05 for each in comparisons)
        counts["power"] += np.mean([each.judged.verdict == "better" for each in comparisons[:3]])
        counts["covered"] += np.mean(
            [c.paired.interval[0] <= world.effects[0] <= c.paired.interval[1] for c in comparisons[:3]]
        )
    return {name: count / studies for name, count in counts.items()}


def unpaired_power(world, studies, seeds):
    """Of Welch's test over a fixed number of seeds, by which voxmix 0.3 judged."""
    rng, found = np.random.default_rng(seeds), []
    for _ in range(studies):
        scores = world.scores(rng, seeds)
        family = [paired_difference(scores[arm, scale], scores[other, scale]) for arm, other, scale in KEYS]
        found += judge(family, alpha=0.05, margin=np.nan, lower_is_better=False)[:3]
    return np.mean([one.verdict == "better" for one in found])


HARD = {
    "seeds explain half the variance": {},
    "no seed effect in common": {"shared": 0},
    "one arm three times noisier": {"noise": (1, 3, 1, 1)},
    "the baseline three times noisier": {"noise": (3, 1, 1, 1)},
    "heavy tails": {"heavy_tails": True},
    "effects that vary between patients": {"patient_sd": 0.02},
    "five folds as replicates": {"folds": 5, "patient_sd": 0.02},
    "effects that vary between five folds": {"folds": 5, "fold_sd": 0.01},
}


def at_the_margin(**world):
    """A wide margin, which is the easier to claim."""
    return World(effects=(0.05, -0.05, 0.05), margin=0.05, **world)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["no seed effect in common", "one arm three times noisier", "heavy tails"])
def test_few_studies_have_a_false_winner(name):
    assert simulate(World(**HARD[name]), 300, most=4)["winner"] <= 0.065


@pytest.mark.slow
def test_the_error_rate_holds_over_all_data_sets():
    assert simulate(World(datasets=4), 100, most=3)["winner"] <= 0.09  # uncorrected, it could be 0.19


@pytest.mark.slow
def test_further_seeds_do_not_turn_a_fold_s_luck_into_a_winner():
    assert simulate(World(folds=5, fold_sd=0.01), 200, most=3)["winner"] <= 0.065


@pytest.mark.slow
def test_few_studies_have_a_false_equivalence():
    rates = simulate(at_the_margin(noise=(1, 3, 1, 1)), 300, most=4)
    assert rates["within the margin"] <= 0.065
    assert rates["covered"] >= 0.92


@pytest.mark.slow
def test_seeds_go_where_they_are_needed():
    world = World(effects=(0.02, 0.04, 0.06))
    rates = simulate(world, 60, most=8)
    assert rates["power"] >= 0.8
    assert rates["runs"] <= 0.7 * 8 * 12
    assert unpaired_power(world, 60, round(rates["runs"] / 12)) < rates["power"] - 0.1


def runs_for_80_percent(rates, start):
    """``rates`` gives the power and the runs for a number of seeds."""
    points = [rates(start)]
    while points[-1][0] < 0.8:
        points.append(rates(start + len(points)))
    assert len(points) > 1
    return round(np.interp(0.8, *zip(*points[-2:], strict=True)))


if __name__ == "__main__":
    for name, changes in HARD.items():
        most = 3 if "folds" in changes else 6
        null, edge = simulate(World(**changes), 1000, most), simulate(at_the_margin(**changes), 1000, most)
        print(name, f"{null['winner']:.1%} {edge['within the margin']:.1%} {null['covered']:.1%}", flush=True)
    print("three data sets", f"{simulate(World(datasets=3), 500)['winner']:.1%}", flush=True)
    for effects, fixed, most in [((0.01,) * 3, 18, 14), ((0.01, 0.02, 0.03), 16, 12), ((0.02,) * 3, 5, 6)]:
        world = World(effects, margin=1e-6)
        before = runs_for_80_percent(lambda n, world=world: (unpaired_power(world, 200, n), 12 * n), fixed)
        now = runs_for_80_percent(lambda n, world=world: [*map(simulate(world, 200, n).get, ("power", "runs"))], most)
        print(effects, f"{before} runs unpaired, {now} until decided: {now / before:.2f}", flush=True)
