import base64
import csv
import math
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from voxmix.dataset.phantoms import make_phantom
from voxmix.image.io import write_volume
from voxmix.image.volume import Volume
from voxmix.study.analysis.compare import compare_arms, seeds_wanted
from voxmix.study.analysis.findings import BRIEF, FALLING, FAR, Findings
from voxmix.study.analysis.outcome import Analysis, Cost, Outcome, RateTrial, Run, Subject
from voxmix.study.analysis.results import Results
from voxmix.study.report.ablation import ablation_table
from voxmix.study.report.drawing import arm_looks
from voxmix.study.report.fairness import fairness_table
from voxmix.study.report.tables import main_table
from voxmix.study.report.write import sentences, write_study

HOSTILE = "_<script>$\\x{$&%#/../\x1b日"


def study(levels, *, scales=("10",), seeds=3, folds=("",), organs=("liver", "spleen"), patients=16, **analysis):
    """Each arm scores near its level. Patient 0 has two cases, and case 3 lacks the last of several organs."""
    rng, runs = np.random.default_rng(0), []
    for arm, level in levels.items():
        for scale, seed, fold in ((scale, seed, fold) for scale in scales for seed in range(seeds) for fold in folds):
            scores = []
            for case in range(patients + 1):
                for organ in organs:
                    dice = level * (1 + rng.normal(0, 0.005) - 0.003 * case)
                    row = {"case": f"c{case}", "organ": organ, "patient": f"p{case % patients}", "status": "ok"}
                    absent = case == 3 and organ in organs[1:]
                    scores.append(
                        row | ({"status": "absent"} if absent else {"dice": dice, "hd95_mm": 20 * (1 - dice)})
                    )
            cost = Cost(
                parameters=1115 if runs and arm != runs[0].arm else 1000, flops=None, step_seconds=1, memory_mib=np.nan
            )
            place = {"arm": arm, "origin": arm, "scale": scale, "seed": seed, "fold": fold}
            runs.append(Run(**place, patients=9, status="done", scores=scores, cost=cost, settings={"seed": seed}))
    baseline, *others = levels
    analysis = {"metrics": ("dice",), "pairs": [(arm, baseline) for arm in others]} | analysis
    labels = dict(enumerate(organs, 1))
    return Outcome(
        title="T", test="some", labels=labels, analysis=Analysis(baseline=baseline, **analysis), runs=runs, subjects=[]
    )


def altered(outcome, which, **changes):
    return replace(outcome, runs=[replace(run, **changes) if which(run) else run for run in outcome.runs])


def read(path):
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def said(outcome, group):
    return sentences(Findings(Results(outcome)))[group]


def standing(outcome):
    return said(outcome, "standings")[0]


def flagged(results):
    return [(run, flag) for flag, runs in Findings(results).flagged.items() for run in runs]


def headline(outcome):
    return [comparison for comparison in compare_arms(Results(outcome)) if comparison.is_headline]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Two folds on one test set. One fold of one seed failed, and ``c`` has no runs at the second scale."""
    outcome = study(
        {"a": 0.8, "b": 0.85, "c": 0.8}, scales=("10", "all"), folds=("0", "1"), metrics=("dice", "hd95_mm")
    )
    outcome = replace(outcome, runs=[run for run in outcome.runs if (run.arm, run.scale) != ("c", "all")])
    outcome = altered(
        outcome,
        lambda run: (run.arm, run.scale, run.seed, run.fold) == ("b", "10", 1, "1"),
        **{"status": "failed", "error": "out of memory", "scores": ()},
    )
    out = tmp_path_factory.mktemp("study")
    return out, write_study(out, outcome)


@pytest.mark.slow
def test_the_statistics_can_be_repeated_from_the_csv(written):
    scores, comparisons = read(written[0] / "results.csv"), read(written[0] / "comparisons.csv")
    assert list(scores[0])[:7] == ["arm", "scale", "seed", "case", "organ", "dice", "hd95_mm"]
    assert len(comparisons) == 3 * 3 * 2

    def table(arm, scale, organ, metric):
        found = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        for row in scores:
            if (row["arm"], row["scale"]) == (arm, scale) and organ in ("mean", row["organ"]) and row[metric]:
                found[row["seed"]][row["patient"]][row["case"], row["fold"]].append(float(row[metric]))
        return np.array(
            [
                [np.mean([np.mean(case) for case in cases.values()]) for cases in seed.values()]
                for seed in found.values()
            ]
        )

    for row in comparisons:
        ours, theirs = (table(row[side], row["scale"], row["organ"], row["metric"]) for side in ("arm", "baseline"))
        theirs = theirs[[0, 2]] if len(ours) == 2 else theirs  # only seeds that both have are paired
        assert (int(row["arm_seeds"]), int(row["n"])) == ours.shape
        assert float(row["difference"]) == pytest.approx(ours.mean() - theirs.mean())
        assert float(row["p"]) == pytest.approx(stats.wilcoxon(ours.mean(0), theirs.mean(0)).pvalue, rel=1e-9)
        assert float(row["p_seeds"]) == pytest.approx(stats.ttest_rel(ours.mean(1), theirs.mean(1)).pvalue)
        family = [other for other in comparisons if (other["organ"], other["metric"]) == (row["organ"], row["metric"])]
        for column in ("p", "p_seeds", "p_joint", "p_equivalent"):
            ordered = sorted(float(other[column]) for other in family)
            holm = max((3 - rank) * p for rank, p in enumerate(ordered) if p <= float(row[column]))
            assert float(row[f"{column}_holm"]) == pytest.approx(min(holm, 1))
        assert row["verdict"] == {"b": "better", "c": "equivalent"}[row["arm"]]


def test_a_failed_fold_takes_its_seed_out_and_is_shown(written):
    out, printed = written
    assert {row["seed"] for row in read(out / "results.csv") if (row["arm"], row["scale"]) == ("b", "10")} == {"0", "2"}
    left_out = [(row["status"], row["error"]) for row in read(out / "runs.csv") if row["counted"] == "no"]
    assert left_out == [("done", ""), ("failed", "out of memory")]
    assert "out of memory" in (out / "report.html").read_text()
    assert {(row["Peak MiB"], row["GFLOPs a patch"]) for row in read(out / "tables/fairness.csv")} == {("−", "−")}
    assert read(out / "tables/dice_by_scale.csv")[1]["10"].endswith("; lacks 1 seed)")
    assert any(
        sentence.startswith("b is better than a with 10 and all training patients (+0.0") for sentence in printed
    )
    assert any("29 done, 1 failed and 0 pending" in sentence for sentence in printed)


def test_cross_validation_pools_the_folds_patients():
    outcome = study({"a": 0.8, "b": 0.85}, folds=("0", "1"))
    runs = [
        replace(run, scores=[row for row in run.scores if int(row["patient"][1:]) % 2 == int(run.fold)])
        for run in outcome.runs
    ]
    found = compare_arms(Results(replace(outcome, runs=runs)))[0].paired
    assert (found.n, found.seeds, found.pairs) == (16, (3, 3), 3)
    runs = [replace(run, run_seed=run.seed + 100 * int(run.fold)) for run in runs]
    assert compare_arms(Results(replace(outcome, runs=runs)))[0].paired.pairs == 6


def test_primary_comparisons_are_corrected_among_themselves_and_alone_get_seeds():
    outcome = study({"a": 0.8, "b": 0.8015, "c": 0.8}, scales=("10", "all"), margins={"dice": 1e-5}, looks=(3, 4, 5))
    everything = headline(outcome)
    analysis = replace(outcome.analysis, primary=[("b", "a", "all")])
    outcome = replace(outcome, analysis=analysis)
    named = headline(outcome)
    assert [each.primary for each in named] == [False, True, False, False]
    assert named[1].judged.p_holm == named[1].paired.p < everything[1].judged.p_holm
    assert named[0].judged == everything[0].judged
    assert seeds_wanted(analysis, named) == {("a", "all"): 4, ("b", "all"): 4}
    assert [text.startswith("Exploratory") for text in said(outcome, "verdicts")] == [False, True, True]


@pytest.mark.parametrize("status", ["pending", "failed"])
@pytest.mark.parametrize(("primary", "planned"), [((), 3), ([("b", "a", "10"), ("c", "a", "10")], 2)])
def test_an_early_report_corrects_for_the_comparisons_that_are_still_to_come(status, primary, planned):
    outcome = study({"a": 0.8, "b": 0.81, "c": 0.8, "d": 0.8}, primary=primary)
    (early,) = headline(altered(outcome, lambda run: run.arm in "cd", status=status, scores=()))
    assert early.judged.p_holm == pytest.approx(planned * early.paired.p)
    assert early.judged.detectable == headline(outcome)[0].judged.detectable


def test_the_drop_of_the_loss_when_patches_get_easier_is_not_taken_for_learning():
    def curve(rate):
        return [{"step": n, "loss": math.exp(-n / rate) - 0.2 * (n >= 26)} for n in range(40)]

    outcome = altered(study({"a": 0.8, "b": 0.8}, seeds=1), lambda run: True, history=curve(4))
    assert len(flagged(Results(outcome))) == 2
    outcome = altered(outcome, lambda run: True, calming=(0.65, 0.25))
    outcome = altered(outcome, lambda run: run.arm == "b", history=curve(60))
    assert [(run.arm, flag) for run, flag in flagged(Results(outcome))] == [("b", FALLING)]


def test_an_arm_whose_runs_were_augmented_differently_is_named():
    outcome = altered(study({"a": 0.8, "b": 0.8}, seeds=2), lambda run: True, settings={"transforms": ["mirror"]})
    assert "augmentation" not in " ".join(said(outcome, "caveats"))
    outcome = altered(outcome, lambda run: (run.arm, run.seed) == ("b", 1), settings={"transforms": []})
    assert "augmentation differs between the runs of b," in " ".join(said(outcome, "caveats"))


def test_odd_runs_are_flagged_and_still_count():
    outcome = study({"a": 0.8, "b": 0.8}, seeds=4)
    level, falling = ([{"step": n, "loss": math.exp(-n / rate)} for n in range(20)] for rate in (2, 30))
    outcome = altered(outcome, lambda run: True, history=level)
    outcome = altered(outcome, lambda run: (run.arm, run.seed) == ("a", 1), history=falling)
    for row in (row for row in outcome.runs[-1].scores if "dice" in row):
        row["dice"] -= 0.1
    results = Results(outcome)
    assert [(run.arm, run.seed, flag) for run, flag in flagged(results)] == [("a", 1, FALLING), ("b", 3, FAR)]
    assert compare_arms(results)[0].paired.difference == pytest.approx(-0.025, abs=0.002)
    assert "b (seed 3)" in said(results.outcome, "caveats")[-1]


@pytest.mark.parametrize(
    ("arms", "counted"),
    [("ab", "4 runs, in 2 arms: a and b"), ("abcdefghij", "20 runs, in 10 arms: a, b, c, d, e, f, g, h and 2 more")],
)
def test_every_run_whose_loss_still_falls_is_counted(arms, counted):
    falling = [{"step": n, "loss": math.exp(-n / 30)} for n in range(20)]
    outcome = altered(study(dict.fromkeys(arms + "z", 0.8), seeds=2), lambda run: run.arm != "z", history=falling)
    assert f"at the end of {counted}." in " ".join(said(outcome, "caveats"))


def test_runs_too_short_to_show_convergence_do_not_pass_as_converged():
    results = Results(altered(study({"a": 0.8, "b": 0.8}), lambda run: True, history=[{"step": 10, "loss": 1.0}]))
    assert [flag for _, flag in flagged(results)] == [BRIEF] * 6
    assert "6 runs cannot be checked for convergence" in " ".join(said(results.outcome, "caveats"))


def test_the_cheapest_among_equals_is_chosen():
    def findings(levels, deleted=False):
        outcome = study(levels, seeds=5)
        runs = [
            replace(
                run,
                cost=replace(run.cost, flops={"a": 9, "b": 5, "c": 1}[run.arm]),
                bundle=f"runs/{run.arm} {run.seed}",
                deleted=deleted,
            )
            for run in outcome.runs
        ]
        return Findings(Results(replace(outcome, runs=runs, folder="out")))

    equal = findings({"a": 0.803, "b": 0.8, "c": 0.7}).choice
    assert (equal.arm, equal.command) == ("b", "voxmix pack 'out/runs/b 0' model.zip")
    assert not findings({"a": 0.803, "b": 0.8, "c": 0.7}, deleted=True).choice.command
    assert findings({"a": 0.85, "b": 0.8, "c": 0.7}).choice.arm == "a"
    assert "provisional" in " ".join(sentences(findings({"a": 0.7, "b": 0.85, "c": 0.8}))["reasons"])
    assert findings({"a": 0.0, "b": 0.0}).choice is None


@pytest.mark.parametrize(("lead", "chosen"), [(0.003, "b"), (0.05, "a")])
def test_pretraining_is_chosen_only_if_it_gains_something(lead, chosen):
    outcome = study({"a": 0.8 + lead, "b": 0.8}, seeds=5)
    outcome = altered(outcome, lambda run: run.arm == "a", pretraining="site B", cost=outcome.runs[-1].cost)
    choice = Findings(Results(outcome)).choice
    assert choice.arm == chosen
    assert ("needs no pretraining" in " ".join(said(outcome, "reasons"))) == (chosen == "b")


def shifted(outcome, by):
    """Each run's Dice is raised by ``by(run)``."""
    for run in outcome.runs:
        for row in (row for row in run.scores if "dice" in row):
            row["dice"] += by(run)
    return outcome


def test_an_arm_that_stopped_early_gains_nothing_from_its_lucky_seeds():
    outcome = shifted(study({"a": 0.8, "b": 0.77}, seeds=6, looks=(3, 4, 5, 6)), lambda run: -0.2 * (run.seed > 2))
    results = Results(replace(outcome, runs=[run for run in outcome.runs if run.arm == "a" or run.seed < 3]))
    comparisons = compare_arms(results)
    a, b = results.dice("10").values()
    assert b.mean - a.mean == pytest.approx(comparisons[0].paired.difference)
    assert [row[1].style for row in main_table(results).rows] == ["best", ""]
    assert Findings(results).choice.arm == "a"
    assert "Some arms have more seeds" in " ".join(said(results.outcome, "caveats"))


def test_an_arm_that_is_shown_to_be_worse_is_never_chosen():
    outcome = shifted(study({"a": 0.8, "b": 0.77}, seeds=6), lambda run: -0.2 * (run.seed > 3))
    results = Results(altered(outcome, lambda run: run.arm == "b" and run.seed > 3, status="failed", scores=()))
    assert results.dice("10")["b"].mean > results.dice("10")["a"].mean
    assert Findings(results).choice.arm == "a"


def test_a_failed_seed_is_made_up_for():
    outcome = study({"a": 0.8, "b": 0.85}, looks=(3, 4, 5))
    outcome = altered(outcome, lambda run: (run.arm, run.seed) == ("b", 1), status="failed", scores=())
    wanted = seeds_wanted(outcome.analysis, compare_arms(Results(outcome)), outcome.runs)
    assert wanted == {("a", "10"): 4, ("b", "10"): 4}


@pytest.mark.parametrize(("collapsed", "far"), [("ab", []), ("b", [("b", "2", FAR)])])
def test_a_fold_that_collapsed_is_named_and_allows_no_equivalence(collapsed, far):
    outcome = study({"a": 0.8, "b": 0.8}, seeds=1, folds="01234")
    outcome = shifted(outcome, lambda run: -0.72 * (run.fold == "2" and run.arm in collapsed))
    results = Results(replace(outcome, runs=[replace(run, run_seed=int(run.fold)) for run in outcome.runs]))
    comparisons = compare_arms(results)
    assert (comparisons[0].judged.verdict, comparisons[0].judged.reason) == ("inconclusive", "a run did not learn")
    assert said(results.outcome, "caveats")[0].startswith("Did not learn")
    assert [(run.arm, run.fold, flag) for run, flag in flagged(results)] == far


def test_a_lead_that_rests_on_exploratory_comparisons_says_so():
    pairs = [("b", "a"), ("c", "a"), ("c", "b")]
    outcome = study({"a": 0.8, "b": 0.8, "c": 0.85}, seeds=4, pairs=pairs, primary=[("b", "a", "10")])
    assert "exploratory" in standing(outcome)
    choice = Findings(Results(outcome)).choice
    assert (choice.arm, choice.provisional) == ("c", True)


def test_a_rate_that_lost_by_failing_is_named():
    trial = RateTrial(arm="a", scale="10", fold="", rate=0.1, dice=None, chosen=False, error="the job was cancelled.")
    [caveat] = said(replace(study({"a": 0.8}), trials=[trial]), "caveats")
    assert "0.1 for a" in caveat and "cancelled" in caveat


def test_the_files_for_a_paper(written):
    out = written[0]
    assert [row["Arm"] for row in read(out / "tables/main.csv")] == [*"abcab"]
    assert all(row["Parameters"].isdigit() for row in read(out / "tables/main.csv"))
    bold = [line for line in (out / "tables/main.tex").read_text().splitlines() if r"\textbf" in line]
    assert [(line.split(" & ")[1], line.count(r"\textbf")) for line in bold] == [("b", 2)] * 2
    assert {path.stem for path in out.glob("figures/*.pdf")} == {path.stem for path in out.glob("figures/*.svg")}
    assert (out / "figures/forest.pdf").read_bytes().startswith(b"%PDF")
    assert "with 2 to 3 seeds each" in (out / "methods.txt").read_text()


def test_a_winner_is_named_only_as_far_as_it_is_supported():
    assert "b is the best arm" in standing(study({"a": 0.8, "b": 0.85}))
    assert "a is the best arm" in standing(study({"a": 0.85, "b": 0.8}))
    assert "better than a, but not tested against c" in standing(study({"a": 0.8, "b": 0.85, "c": 0.84}))
    assert "No arm is shown to be best" in standing(study({"a": 0.8, "b": 0.8}))
    assert "No arm is shown to be best" in standing(study({"a": 0.5, "b": 0.9}, seeds=1))
    assert "Only a has scores" in standing(study({"a": 0.8}))


@pytest.mark.parametrize("levels", [(0, 0), (0.01, 0.05)])
def test_arms_that_never_learnt_are_no_finding(levels):
    results = Results(study(dict(zip("ab", levels, strict=True)), metrics=("dice", "hd95_mm")))
    comparisons = compare_arms(results)
    assert {(each.judged.verdict, each.judged.reason) for each in comparisons} == {
        ("inconclusive", "neither arm learnt")
    }
    assert ": a; b." in said(results.outcome, "caveats")[0]


def test_an_organ_that_both_arms_miss_is_not_equivalent():
    outcome = study({"a": 0.8, "b": 0.8})
    for row in (row for run in outcome.runs for row in run.scores if row["organ"] == "spleen" and "dice" in row):
        row.update(dice=0.0, status="missed")
    verdicts = {each.organ: each.judged.verdict for each in compare_arms(Results(outcome))}
    assert (verdicts["liver"], verdicts["spleen"]) == ("equivalent", "inconclusive")


def test_fairness_gives_the_gap_and_warns_of_other_patches():
    outcome = study({"a": 0.8, "b": 0.8, "c": 0.8})
    outcome = altered(outcome, lambda run: True, settings={"mixer": "attention", "patch_size": [8, 8, 8]})
    outcome = altered(outcome, lambda run: run.arm == "b", settings={"mixer": "conv", "patch_size": (8, 8, 8)})
    outcome = altered(outcome, lambda run: run.arm == "c", steps=5)
    rows = [list(map(str, row[:4])) for row in fairness_table(Results(outcome)).rows]
    assert rows[1] == ["b", "mixer: attention → conv", "1,115", "+11.5"]
    assert rows[2][1] == "steps: 0 → 5 (not the same patches)"
    assert said(outcome, "caveats")[-1].endswith(": c and a differ in steps.")


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [["b"], ["a", "b"]])
def test_the_viewer_shows_the_arms_whose_masks_were_not_deleted(tmp_path, capsys, deleted):
    image, label = make_phantom(spacing=(8, 8, 8))
    label = Volume(label.array.clip(0, 1), label.affine)
    paths = [tmp_path / folder / "c0.nii.gz" for folder in ("images", "labels", "masks")]
    for path, volume in zip(paths, (image, label, label), strict=True):
        write_volume(path, volume)
    subject = Subject(case="c0", site="x", images=(paths[0],), label=paths[1], volumes={"bladder": 7.0})
    outcome = study({"a": 0.8, "b": 0.85}, organs=("bladder",), patients=1, seeds=1)
    outcome = altered(outcome, lambda run: True, masks=paths[2].parent)
    outcome = altered(outcome, lambda run: run.arm in deleted, masks=tmp_path / "deleted")

    write_study(tmp_path / "out", replace(outcome, subjects=[subject]))

    assert "warning" not in capsys.readouterr().err
    assert (tmp_path / "out" / "viewer" / "index.html").is_file() == ("a" not in deleted)


@pytest.mark.slow
def test_hostile_names_stay_text_and_dice_alone_shows_no_millimetres(tmp_path):
    image, label = make_phantom(spacing=(8, 8, 8))
    label = Volume(label.array.clip(0, 1), label.affine)
    paths = [tmp_path / folder / "c0.nii.gz" for folder in ("images", "labels", "masks")]
    for path, volume in zip(paths, (image, label, Volume(np.roll(label.array, 1, 0), label.affine)), strict=True):
        write_volume(path, volume)
    subject = Subject(case="c0", site="x", images=(paths[0],), label=paths[1], volumes={"mean": 7.0})
    outcome = study({"=1+1": 0.8, HOSTILE: 0.85}, scales=(HOSTILE,), organs=("mean",), patients=1, seeds=1)
    outcome = altered(outcome, lambda run: True, masks=paths[2].parent, history=[{"step": 1, "loss": 2.0}])
    out = tmp_path / "out"
    printed = write_study(out, replace(outcome, title=HOSTILE, source=HOSTILE, subjects=[subject]))

    page = (out / "report.html").read_text()
    assert "<script" not in page and "\x1b" not in "".join(printed)
    assert 'href="viewer/index.html#case=c0&amp;organ=mean"' in page and (out / "viewer" / "index.html").is_file()
    pictures = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)
    assert len(pictures) == page.count("src=") == 5
    texts = ["".join(ElementTree.fromstring(base64.b64decode(picture)).itertext()) for picture in pictures]
    assert all(HOSTILE.replace("\x1b", " ") in text for text in texts)
    assert not re.search(r"\b(mm|ml)\b", " ".join([re.sub('src="[^"]*"', "", page), *texts]))
    assert r"\_$<$script$>$\$\textbackslash{}x\{\$\&\%\#/../ " in (out / "tables/fairness.tex").read_text()
    comparisons = read(out / "comparisons.csv")
    assert [(row["baseline"], row["organ"]) for row in comparisons] == [("'=1+1", "mean"), ("'=1+1", "mean (organ)")]

    (out / "figures/mine.svg").write_text("")
    pending = altered(outcome, lambda run: True, status="pending", scores=(), history=(), cost=None)
    assert "nothing to conclude" in write_study(out, pending)[0]
    assert read(out / "results.csv") == read(out / "comparisons.csv") == []
    assert [path.name for path in (out / "figures").iterdir()] == ["mine.svg"]
    assert not list((out / "tables").glob("dice*"))


@pytest.mark.slow
def test_the_report_needs_no_torch():
    code = "import sys, voxmix.study.report.write; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def ablated_study(**options):
    """``x`` loses by its ablation and ``y`` has not finished. No ablated arm is paired with the baseline."""
    ablations = [("x ablated", "x"), ("y ablated", "y")]
    pairs = [("x", "a"), ("y", "a"), ("x ablated", "y"), *ablations]
    levels = {"a": 0.7, "x": 0.85, "y": 0.8, "x ablated": 0.75, "y ablated": 0.8}
    outcome = study(levels, organs=("liver",), pairs=pairs, ablations=ablations, tolerance_mm=1.5, **options)
    for row in (row for run in outcome.runs for row in run.scores):
        row["surface_dice"] = row["dice"] / 2
    small = Cost(parameters=223, flops=None, step_seconds=1, memory_mib=1)
    outcome = altered(outcome, lambda run: run.arm == "x ablated", cost=small)
    outcome = altered(outcome, lambda run: run.arm == "y ablated", status="pending", scores=(), cost=None)
    return altered(outcome, lambda run: (run.arm, run.seed) == ("y", 0), status="failed", scores=(), cost=None)


@pytest.mark.slow
def test_the_ablation_table_sets_each_network_against_itself(tmp_path):
    outcome = ablated_study(metrics=("dice", "surface_dice"))
    write_study(tmp_path, outcome)

    def mean(arm):  # patient 0 has the first and the last case
        cases = np.array([[row["dice"] for row in run.scores] for run in outcome.runs if run.arm == arm])
        return np.average(cases.mean(0), weights=[0.5, *[1] * 15, 0.5])

    x, y, base = read(tmp_path / "tables/ablation.csv")
    expected = {"parameters_whole": 1115, "parameters_ablated": 223, "parameter_ratio": 0.2, "tolerance_mm": 1.5}
    expected |= {"dice_whole": mean("x"), "dice_ablated": mean("x ablated"), "surface_dice_whole": mean("x") / 2}
    expected["dice_difference"] = gap = mean("x ablated") - mean("x")
    assert {name: float(x[name]) for name in expected} == pytest.approx(expected)
    assert float(x["dice_ci_low"]) < gap < float(x["dice_ci_high"]) < 0 and x["dice_verdict"] == "worse"
    assert (y["status_whole"], y["status_ablated"]) == ("failed", "pending")
    assert y["dice_ablated"] == y["dice_verdict"] == base["ablated_arm"] == ""
    assert (base["network"], float(base["dice_whole"])) == ("a", pytest.approx(mean("a")))

    page = (tmp_path / "report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", page)[:2] == ["Verdicts", "Ablation"]
    section = page.split("<h2>")[2]
    assert all(text in section for text in ("Surface Dice at 1.5 mm", "1 seed failed", "pending", "0.20×"))
    assert "Scale" not in section
    assert "x ablated (vs whole)" in (tmp_path / "figures/mean.svg").read_text()
    assert r"\multicolumn{4}{c}{Mean Dice} & " in (tmp_path / "tables/ablation.tex").read_text()

    pending = altered(outcome, lambda run: True, status="pending", scores=(), cost=None)
    write_study(tmp_path, pending)
    assert [row["status_whole"] for row in read(tmp_path / "tables/ablation.csv")] == ["pending"] * 3
    write_study(tmp_path, replace(pending, analysis=replace(outcome.analysis, ablations=())))
    assert not list(tmp_path.glob("tables/ablation*"))


def test_ablations_have_a_row_at_each_scale_and_their_networks_colour():
    outcome = ablated_study(scales=("10", "all"))
    table = ablation_table(Findings(Results(outcome)))
    assert [(row[0].text, row[1].text) for row in table.rows] == [(a, s) for a in "xya" for s in ("10", "all")]
    assert {len(row) for row in table.rows} == {len(table.columns), sum(span for _, span in table.groups)} == {9}
    looks = arm_looks(outcome)
    assert looks["x"].colour == looks["x ablated"].colour != looks["y"].colour and len(set(looks.values())) == 5


def test_arms_that_differ_alike_share_a_warning():
    outcome = altered(ablated_study(), lambda run: run.arm != "a", settings={"slices": 8})
    assert said(outcome, "caveats")[-1].endswith(
        ": x, y and x ablated differ from a in slices. No ablated network differs so from its whole one."
    )
    outcome = altered(outcome, lambda run: run.arm == "x ablated", steps=3)
    warning = said(outcome, "caveats")[-1]
    assert warning.startswith("Not the same patches") and "No ablated" not in warning


def test_fewer_missed_lesions_are_better_and_are_no_fraction():
    outcome = study({"a": 0.9, "b": 0.6}, metrics=("dice", "lesions_missed", "lesion_f1"))
    for row in (row for run in outcome.runs for row in run.scores if "dice" in row):
        row |= {"lesions_missed": round(20 * (1 - row["dice"])), "lesion_f1": row["dice"]}
    results = Results(outcome)
    means = {row.measure.key: row for row in compare_arms(results) if row.organ == "mean"}
    assert [row.verdict for row in means.values()] == ["worse"] * 3
    missed = means["lesions_missed"]
    assert min(missed.measure.possible(missed.paired.interval)) > 5
    assert missed.measure.heading == "Missed lesions" and not results.analysis.trusts_spacing
