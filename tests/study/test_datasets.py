"""One network for each arm, several data sets, an outside test set, the pilot, and unlabelled scans."""

import json
import shutil
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from scipy import stats

from helpers import blobs, load, make_dataset, record, rows, save
from studies import SMALL, plan, write
from voxmix.errors import VoxmixError
from voxmix.stats.ranks import resampled_ranks
from voxmix.study.matrix import Matrix
from voxmix.study.runners import Workers
from voxmix.study.running import run_study
from voxmix.study.searches import Pilot
from voxmix.study.spec import read_studies, read_study
from voxmix.study.worker import work

NO_LENGTH = {name: value for name, value in SMALL.items() if name != "max_steps"}


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(Workers, "run", lambda _, tasks: (work(task.orders) or task for task in tasks))


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """Its cases have the training set's names. Its cube is 1, and its 2 is an organ that no run learns."""
    root = make_dataset(tmp_path_factory.mktemp("outside"), 3, labels=("Cube", "other"), first_seed=30)
    for index in range(3):
        save(root / "labelsTr" / f"smith{index}.nii.gz", np.array([0, 2, 1], "u1")[blobs(30 + index)[1]])
    return root


@pytest.fixture
def uneven(sites, tmp_path):
    """Each case has a voxel size of its own, so that each choice of cases has another median."""
    data = shutil.copytree(sites, tmp_path / "uneven")
    for path in data.glob("*Tr/*"):
        save(path, load(path), np.diag([1 + int(path.name[5]) / 10] * 3 + [1]))
    return data


def geometries(matrix):
    plans = [matrix.recipes[cell.task.home].blueprint().plan for cell in matrix.cells]
    return {(*one.spacing, *one.patch_size) for one in plans}


def test_an_arm_has_one_geometry_unless_an_earlier_release_began_the_study(uneven, tmp_path, in_this_process):
    file = write(tmp_path, uneven, test=None, folds=2, scales=[1], train=SMALL | {"max_steps": 1})
    run_study(file, out := tmp_path / "out")
    (spacing,) = {tuple(record(path)["plan"]["spacing"]) for path in out.glob("runs/*/model")}
    methods = (out / "methods.txt").read_text()
    assert f"voxels at {spacing[0]:.3g}×" in methods and "first fold's 3 training patients" in methods
    assert all(f"\n  {name}: " in methods for name in ("optimiser", "learning_rate", "loss", "transforms", "width"))

    for path in out.glob("runs/*/fingerprint.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"planned_once": False}))
    assert len(geometries(Matrix(read_study(file), out / "runs"))) == 2
    assert len(geometries(Matrix(read_study(file), out / "runs", retrain=True))) == 1


def test_all_scales_are_mirrored_alike(uneven, tmp_path):
    """In each case the organs lie side by side like a left and a right, but not the same way round in all."""
    for path in uneven.glob("labelsTr/*"):
        label = np.ones(load(path).shape, "u1")
        label[: len(label) // 2] = 2
        save(path, label[::-1] if int(path.name[5]) % 2 else label, nibabel.load(path).affine)
    matrix = plan(tmp_path, uneven, scales=[1, "all"])
    mirrored = [matrix.recipes[cell.task.home].blueprint().plan.mirror_axes for cell in matrix.cells]
    assert len(mirrored) > 1 and all("left-right" in axes for axes in mirrored)


def test_the_report_says_once_what_resampling_erases(sites, tmp_path, in_this_process):
    data = shutil.copytree(sites, tmp_path / "sheets")
    for path in data.glob("labelsTr/*"):
        label = load(path).copy()
        label[3:17, 3:17, 0] = 1  # a sheet, one voxel thick
        save(path, label, nibabel.load(path).affine)
    train = SMALL | {"max_steps": 1, "spacing": [8, 8, 8]}
    run_study(write(tmp_path, data, scales=["all", 2], train=train), out := tmp_path / "out")
    notes = {path.parent.name: record(path)["data"]["erased"] for path in out.glob("runs/*/model")}
    page = (out / "report.html").read_text()
    assert len({*notes.values()}) == 2
    assert ["5cases" in name for name, note in notes.items() if note in page] == [True]


def test_no_test_label_has_a_say_in_the_plan(uneven, tmp_path):
    def planned():
        return geometries(
            plan(tmp_path, uneven, arms=["unet"], scales=[1, "all"], train={"preset": "auto", "max_steps": 2})
        )

    def fill(*cases):
        for image in (nibabel.load(uneven / "labelsTr" / f"smith{case}.nii.gz") for case in cases):
            label = np.ones(image.shape, "u1")
            label[: len(label) // 2] = 2
            for folder, voxels in (
                ("labelsTr", label),
                ("imagesTr", np.random.default_rng(cases).normal(size=label.shape)),
            ):
                save(
                    uneven / folder / image.get_filename().rpartition("/")[2],
                    voxels,
                    image.affine @ np.diag([3, 3, 3, 1]),
                )

    before = planned()
    fill(5), fill(6)
    assert len(before) == 1 and planned() == before
    fill(0), fill(1), fill(2)
    assert planned() != before


@pytest.mark.slow
def test_several_data_sets_with_a_pilot_and_an_outside_test_set(sites, outside, tmp_path, in_this_process):
    datasets = {"own": str(sites), "far away": {"dataset": str(sites), "test": {"dataset": str(outside)}}}
    arms = {"conv": None, "slow": {"bundle": "conv", "learning_rate": 1e-9}}
    entries = {"datasets": datasets, "dataset": None, "pilot": {"min_steps": 15, "max_steps": 30}}
    file = write(tmp_path, sites, arms=arms, train=NO_LENGTH | {"learning_rate": 0.02}, **entries)
    run_study(file, out := tmp_path / "out")

    for name in datasets:
        assert len({run["steps"] for run in rows(out / "datasets" / name / "runs.csv")}) == 1
    for path in (pilots := list(out.glob("runs/own-*pilot*/test-*/splits_final.json"))):
        [fold] = json.loads(path.read_text())
        assert len(fold["val"]) == 1 and sorted(fold["train"] + fold["val"]) == [f"smith{n}" for n in range(5)]
    assert len(pilots) == 2

    far = [row for row in rows(out / "results.csv") if (row["dataset"], row["arm"]) == ("far away", "conv")]
    assert [(row["case"], row["organ"]) for row in far] == [(f"smith{n}", "Cube") for n in range(3)]
    for row in far:
        (mask,) = out.glob(f"runs/far_away-conv-*seed0*/test-*/predictions/{row['case']}.nii.gz")
        found, drawn = load(mask) == 1, load(outside / "labelsTr" / mask.name) == 1
        assert float(row["dice"]) == pytest.approx(2 * (found & drawn).sum() / (found.sum() + drawn.sum()))
    assert max(float(row["dice"]) for row in far) > 0.3

    ranks = {(row["dataset"], row["arm"]): float(row["rank"]) for row in rows(out / "tables" / "ranks.csv")}
    assert ranks == {(name, arm): rank for name in (*datasets, "") for arm, rank in (("conv", 1), ("slow", 2))}
    for row in rows(out / "comparisons.csv"):
        assert float(row["p_holm"]) == pytest.approx(min(2 * float(row["p"]), 1))
    assert 'href="datasets/far%20away/report.html"' in (out / "report.html").read_text()
    assert "has them: ball, other." in (out / "datasets" / "far away" / "report.html").read_text()


@pytest.mark.parametrize(("gain", "chosen"), [(0.001, 2), (0.1, 4)])
def test_the_runs_take_the_length_that_the_pilot_chose(sites, tmp_path, gain, chosen):
    matrix = plan(tmp_path, sites, train=NO_LENGTH, pilot={"min_steps": 2, "max_steps": 4})
    matrix.pilot.tasks = {2: SimpleNamespace(dice=0.8, folder="a"), 4: SimpleNamespace(dice=0.8 + gain, folder="b")}
    matrix.grow({})
    assert {matrix.recipes[cell.task.home].blueprint().steps for cell in matrix.cells} == {chosen}


def test_the_methods_give_the_mirroring_and_precision_that_acted(tmp_path, in_this_process):
    data = make_dataset(tmp_path / "sides", 4, labels=("kidney_left", "kidney_right"))
    train = SMALL | {"max_steps": 1, "mirror_axes": ["left-right"], "amp": True}
    run_study(write(tmp_path, data, test=0.25, train=train), out := tmp_path / "out", devices=["cpu"])
    methods = (out / "methods.txt").read_text()
    assert "\n  mirror_axes: none\n" in methods and "\n  amp" not in methods


def test_an_outside_test_set_must_be_new_and_must_fit(sites, tmp_path):
    make_dataset(tmp_path / "copies", 2, first_seed=3)
    make_dataset(tmp_path / "organs", 2, labels=("liver", "spleen"), first_seed=30)
    described = make_dataset(tmp_path / "mri", 2, first_seed=30) / "dataset.json"
    described.write_text(described.read_text().replace("CT", "MR"))
    for name, message in [
        ("copies", "would leak: smith3 is a copy of the test case smith0"),
        ("organs", "the test set has liver, spleen, and the training set ball, cube"),
        ("mri", "its channels are MR, but the model takes CT"),
        ("nowhere", "nowhere is not a folder"),
    ]:
        with pytest.raises(VoxmixError, match=rf"study.yaml.*: .*{message}"):
            plan(tmp_path, sites, test={"dataset": name})


def test_a_missing_data_set_among_several_is_not_sent_to_a_flag_that_is_refused(tmp_path):
    (file := tmp_path / "study.yaml").write_text("datasets: {a: here, b: there}\ntest: 0.5\narms: [conv]\n")
    with pytest.raises(VoxmixError, match=r"here is not a folder\. Give a path from this file's folder\.$"):
        Matrix(read_study(file), tmp_path / "runs")


def test_a_data_set_s_own_keys_replace_the_file_s(tmp_path):
    own = {"dataset": "b", "folds": 3, "scales": [4], "train": {"width": 4}}
    file = write(
        tmp_path, "", dataset=None, datasets=["data/a", {"second": own}], train=NO_LENGTH, pilot={"max_steps": 800}
    )
    first, second = read_studies(file)
    assert (first.name, first.dataset, second.dataset) == ("a", tmp_path / "data" / "a", tmp_path / "b")
    assert "test" in first.entries and "test" not in second.entries and list(second.scales) == ["4"]
    assert second.train == first.train | {"width": 4} and second.pilot_steps == [100, 200, 400, 800]
    assert not read_study(file, train={"max_steps": 5}).pilot_steps


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"datasets": ["a", "b"]}, "leave 'dataset' and --dataset out"),
        ({"datasets": ["x/a", "y/A"], "dataset": None}, "a plain name of its own"),
        ({"datasets": {"../a": "a"}, "dataset": None}, "a plain name of its own"),
        ({"datasets": {"a": {"arms": ["unet"]}}, "dataset": None}, "unknown key of a data set 'arms'"),
        ({"pilot": {"max_steps": 80}}, "and so does max_steps under 'train'"),
        ({"pilot": True, "train": NO_LENGTH}, "Write, say, 'pilot: "),
        ({"test": {"data": "x"}}, "Did you mean 'dataset'"),
    ],
)
def test_faulty_entries_are_refused_with_their_line(tmp_path, entries, message):
    with pytest.raises(VoxmixError, match=rf"line \d+: .*{message}"):
        read_studies(write(tmp_path, "data", **entries))


@pytest.mark.parametrize(
    ("dice", "due", "chosen"),
    [
        ([None, None, None, None], 2, None),
        ([0.8, 0.85, None, None], 3, None),
        ([0.8, 0.85, 0.854, None], 3, 200),
        ([0.8, 0.79, None, None], 2, 100),
        ([0.0, 0.0, 0.7, 0.8], 4, 800),
    ],
)
def test_the_pilot_doubles_until_that_gains_too_little(dice, due, chosen):
    pilot = Pilot({100 << at: SimpleNamespace(dice=value) for at, value in enumerate(dice)}, 0.005)
    assert (len(pilot.due()), pilot.chosen()) == (due, chosen)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_arm_leads_the_resamples_as_often_as_the_normal_law_says(axis):
    lead = np.random.default_rng(axis).normal(size=60)
    lead = (lead - lead.mean()) / lead.std() + 1 / 60**0.5  # one standard error, over patients or over runs
    lead = np.broadcast_to(np.expand_dims(lead, axis), (60, 60))
    common = np.random.default_rng(2).normal(0, 50, lead.shape)
    first = (resampled_ranks(np.array([common + lead, common]), 0, 0)[:, 0] == 1).mean()
    assert first == pytest.approx(stats.norm.cdf(1), abs=0.03)


def test_a_fold_that_is_drawn_twice_counts_twice_in_the_ranks():
    """One fold of three has a lead of 3 and the others one of −2, so the arm is first if it is drawn at least twice."""
    own_fold = np.where(np.eye(3).repeat(500, axis=1), 1, np.nan)
    first = (resampled_ranks(np.array([own_fold * [[3], [-2], [-2]], own_fold * 0]), 0, 0)[:, 0] == 1).mean()
    assert first == pytest.approx(stats.binom.sf(1, 3, 1 / 3), abs=0.03)


@pytest.mark.slow
def test_an_arm_learns_from_the_scans_that_its_scale_leaves_over(sites, tmp_path, in_this_process):
    arms = {"conv": None, "more": {"bundle": "conv", "unlabelled": {"data": "all"}}}
    matrix = plan(tmp_path, sites, arms=arms, scales=["A", "all"])
    plain, more, *at_all = (cell.task for cell in matrix.cells)
    assert plain != more and at_all[0] == at_all[1]
    more.write()
    work(more.orders)
    assert more.done, more.error
    assert {*record(more.model)["scan_hashes"]} == {matrix.patients.hashes[f"smith{n}"] for n in range(5)}


def test_a_folder_of_unlabelled_scans_counts_by_its_content_and_may_not_leak(sites, tmp_path):
    def home(folder):
        return plan(tmp_path, sites, arms={"conv": {"unlabelled": str(folder)}}).cells[0].task.home

    scans = make_dataset(tmp_path / "scans", 2, first_seed=50) / "imagesTr"
    assert (before := home(scans)) == home(shutil.copytree(scans, tmp_path / "moved"))
    (scans / "smith1.nii.gz").unlink()
    assert home(scans) != before
    (scans.parent / "cases.csv").write_text("case,patient\nsmith0,a\nsmith6,A\n")
    with pytest.raises(VoxmixError, match="would leak: smith0 is of the same patient as the test case smith"):
        home(scans)
    (scans.parent / "cases.csv").unlink()
    shutil.copy(sites / "imagesTr" / "smith6.nii.gz", scans / "anonymous.nii.gz")
    with pytest.raises(VoxmixError, match=r"line \d+: the unlabelled data of conv would leak: anonymous is a copy"):
        home(scans)
    with pytest.raises(VoxmixError, match="has test cases: smith5, smith6"):
        plan(tmp_path, sites, arms={"conv": {"unlabelled": {"data": "B+C"}}})
    with pytest.raises(VoxmixError, match="given directly in an arm"):
        plan(tmp_path, sites, train=SMALL | {"unlabelled": str(scans)})
