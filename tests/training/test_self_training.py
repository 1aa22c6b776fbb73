"""Learning from unlabelled scans and from what labels leave open, and adapting a bundle. All data are synthetic."""

import json
import shutil
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ignite.engine import Events
from scipy import special

from exports import write_pet, write_scan
from helpers import (
    BUNDLES,
    TINY,
    blobs,
    evaluate,
    flags,
    load,
    make_dataset,
    make_plan,
    predict,
    python,
    record,
    same_weights,
    save,
    train,
)
from voxmix.bundle.launch import open_config
from voxmix.cli import main
from voxmix.dataset.layouts import find_cases
from voxmix.dataset.survey import Surveyor
from voxmix.errors import Stopped, VoxmixError
from voxmix.inference.postprocess import KeepLargestd
from voxmix.planning.recipe import resolve
from voxmix.planning.request import read_request
from voxmix.training import self_training
from voxmix.training.adaptation import Adaptation
from voxmix.training.pseudo_labels import Labeller, PseudoLabel, are_sound
from voxmix.training.run import build_task, prepare_recipe
from voxmix.training.teacher import Teacher
from voxmix.transforms.augment import RandAppearanced
from voxmix.transforms.prepare import IGNORED

SMALL = {"embed_width": 8, "width": 8, "depth": 1, "monitor_batches": 0, "mirror": False}


def scans(folder, seeds, change=lambda image: image):
    for seed in seeds:
        save(folder / f"scan{seed}.nii.gz", change(blobs(seed)[0]))
    return folder


def recipe_of(data, out, **settings):
    workflow = open_config(
        "conv", "training", TINY | SMALL | {"dataset_dir": data, "output_dir": out} | settings
    ).start()
    return workflow, prepare_recipe(workflow)


def names(recipe):
    return sorted(case.name for case in recipe.unlabelled.values())


@pytest.fixture
def trusting(monkeypatch):
    """A network of a few steps finds nothing, so a threshold stands in for it."""

    def label(self, image):
        return PseudoLabel(np.uint8(image[0] > 0.7), 0.9)

    monkeypatch.setattr(Labeller, "__call__", label)


def test_no_scan_of_a_held_out_patient_is_learnt_from(tmp_path, capsys):
    data, more = make_dataset(tmp_path / "data", 3), scans(tmp_path / "more", [10, 11, 12, 13])
    (data / "cases.csv").write_text("case,patient\nsmith0,a\nsmith1,b\nsmith2,c\nscan10,A\n")
    (tmp_path / "splits.json").write_text(json.dumps([{"train": ["smith1", "smith2"], "val": ["smith0"]}]))
    for name, seed in (("renamed", 0), ("trained_on", 1), ("twice", 13)):
        save(more / f"{name}.nii", blobs(seed)[0])
    # scan11 is of the same patient as the copy of the held-out scan, which only its own table says.
    (more / "cases.csv").write_text("case,patient\nrenamed,x\nscan11,x\n")
    recipe = recipe_of(data, tmp_path / "run", unlabelled=more, splits=tmp_path / "splits.json")[1]
    assert names(recipe) == ["scan12", "scan13"]
    assert "3 of the 7 unlabelled scans are of held-out patients" in capsys.readouterr().err


def test_the_unlabelled_scans_table_may_name_a_held_out_case(tmp_path):
    data, more = make_dataset(tmp_path / "data", 2), scans(tmp_path / "more", [10, 11])
    (tmp_path / "splits.json").write_text(json.dumps([{"train": ["smith1"], "val": ["smith0"]}]))
    (more / "cases.csv").write_text("case,patient\nsmith0,a\nscan10,a\n")
    assert names(recipe_of(data, tmp_path / "run", unlabelled=more, splits=tmp_path / "splits.json")[1]) == ["scan11"]


def test_a_scan_that_cannot_be_prepared_does_not_end_the_run(data, tmp_path, trusting, capsys):
    more = scans(tmp_path / "more", [20, 21])
    save(more / "in_metres.nii.gz", blobs(22)[0], np.diag([0.0015, 0.0015, 0.002, 1]))
    out = train("conv", data, tmp_path / "run", **SMALL, unlabelled=more)
    assert record(out)["data"]["self_training"]["used"] == 2 and "is passed over" in capsys.readouterr().err


def test_adapting_lowers_the_rate_of_any_bundle_and_keeps_the_plan(data, trained, tmp_path):
    settings = TINY | {"dataset_dir": data, "pretrained": trained}
    tuned = resolve(read_request(open_config("conv", "training", settings)))
    adapted = resolve(read_request(open_config("conv", "training", settings | {"unlabelled": tmp_path})))
    assert adapted.settings.keep_plan and not tuned.settings.keep_plan
    assert adapted.values["learning_rate"] == pytest.approx(0.3 * tuned.values["learning_rate"])


def test_scans_without_labels_get_one_message_and_the_flag_takes_them(tmp_path, capsys):
    data = make_dataset(tmp_path / "data", 5)
    scans(data / "imagesTr", [10, 11, 12])
    assert main(["check", str(data)]) == 1
    assert "".join(capsys.readouterr()).count(f"--unlabelled {data / 'imagesTr'}") == 1
    assert names(recipe_of(data, tmp_path / "run", unlabelled=data / "imagesTr")[1]) == ["scan10", "scan11", "scan12"]
    assert "have no label" not in capsys.readouterr().err
    assert names(recipe_of(data, tmp_path / "run", unlabelled=scans(tmp_path / "more", [20]))[1]) == ["scan20"]
    assert "3 file(s) of scans have no label" in capsys.readouterr().err


def test_scans_that_leave_nothing_to_learn_from_are_refused(data, tmp_path):
    with pytest.raises(VoxmixError, match="each of its scans is a training case already, or of a held-out patient"):
        train("conv", data, tmp_path / "run", unlabelled=data / "imagesTr")


def test_dicom_series_of_an_imported_held_out_patient_are_left_out(tmp_path):
    from voxmix.dicom.export import read_export
    from voxmix.dicom.identifiers import identifiers_beside, write_identifiers

    def series(folder, seed, patient, **tags):
        write_scan(
            tmp_path / folder / str(seed), blobs(seed)[0].round(), "HFP", (1.5, 1.5, 2), PatientID=patient, **tags
        )

    series("imported", 0, "first")
    (imported,) = (export := read_export(tmp_path / "imported")).series.values()
    data = make_dataset(tmp_path / "data", 2)
    write_identifiers(identifiers_beside(data), export)
    for part in ("imagesTr", "labelsTr"):
        (data / part / "smith0.nii.gz").rename(data / part / f"{imported.case}.nii.gz")
    (tmp_path / "splits.json").write_text(json.dumps([{"train": ["smith1"], "val": [imported.case]}]))
    series("archive", 10, "first")
    series("archive", 11, "second")
    write_pet(tmp_path / "archive" / "pet", blobs(0)[1] + 0.01, (1.5, 1.5, 2))
    recipe = recipe_of(data, tmp_path / "run", unlabelled=tmp_path / "archive", splits=tmp_path / "splits.json")[1]
    (kept,) = recipe.unlabelled.values()
    assert recipe.unlabelled_cohort.export.series and kept.name.startswith("case_")
    assert recipe.unlabelled_cohort.surveyor.series[kept.images[0]].base.patient.endswith("second")


@pytest.mark.parametrize(
    ("patch_size", "fold", "last"), [([16] * 3, 0, 14), ([1, 16, 16], 0, 14), ([16] * 3, "all", 11)]
)
def test_half_of_each_batch_is_unlabelled_until_ten_cases_end_alone(data, tmp_path, trusting, patch_size, fold, last):
    settings = {"unlabelled": scans(tmp_path / "more", range(20, 23)), "max_steps": 20, "patch_size": patch_size}
    task, shares = build_task(*recipe_of(data, tmp_path / "run", fold=fold, **settings)), []
    task.prepare()
    task.trainer.add_event_handler(
        Events.ITERATION_STARTED,
        lambda engine: shares.append(np.mean(["scan" in n for n in engine.state.batch["case"]])),
    )
    with task.watching():
        task.trainer.run()
    assert shares == [0] * 6 + [0.5] * last + [0] * (14 - last)
    assert task.self_training.facts() == {"offered": 3, "used": 3, "filled": 0}
    assert not list((task.recipe.cases.cache_dir / "pseudo_labels").iterdir())


def test_a_round_takes_the_next_scans_and_never_more_than_its_share(data, tmp_path, trusting):
    settings = {"unlabelled": scans(tmp_path / "more", range(20, 50)), "max_steps": 10}
    task, rounds = build_task(*recipe_of(data, tmp_path / "run", **settings)), []
    task.prepare()
    task.trainer.add_event_handler(Events.ITERATION_STARTED, lambda: rounds.append(len(task.self_training.masks)))
    with task.watching():
        task.trainer.run()
    assert sorted(set(rounds)) == [0, 8] and task.self_training.used == set(range(24))
    assert [mask.number for mask in task.self_training.masks] == list(range(16, 24))


def test_the_teacher_is_a_weighted_mean_of_the_steps_and_gives_the_network_back():
    network = torch.nn.BatchNorm1d(1)
    teacher, steps = Teacher(network), np.arange(1, 41)
    for step in steps.tolist():
        network.weight.data.fill_(step)
        teacher.update(SimpleNamespace(state=SimpleNamespace(iteration=step)))
    with teacher.in_network():
        assert network.weight.item() == pytest.approx(np.average(steps, weights=special.poch(steps, 7)))
        network(torch.tensor([[1.0], [5.0]]))
    assert (network.weight.item(), network.running_mean.item()) == (40, 0)


@pytest.mark.slow
@pytest.mark.parametrize("stop_in_round", [False, True])
def test_a_resumed_run_ends_with_the_same_weights(data, tmp_path, trusting, monkeypatch, stop_in_round):
    settings = SMALL | {"unlabelled": scans(tmp_path / "more", range(20, 30)), "max_steps": 12, "fold": "all"}
    whole, calls = train("conv", data, tmp_path / "whole", **settings), []
    owner, name, at = (Labeller, "__call__", 11) if stop_in_round else (self_training, "cut_mix", 3)

    plain = getattr(owner, name)

    def stopping(*arguments):
        calls.append(1)
        if len(calls) == at:
            signal.raise_signal(signal.SIGTERM)
        return plain(*arguments)

    monkeypatch.setattr(owner, name, stopping)
    with pytest.raises(Stopped):
        train("conv", data, tmp_path / "resumed", **settings)
    assert same_weights(whole, train("conv", data, tmp_path / "resumed", **settings, num_workers=stop_in_round * 1))
    scans(tmp_path / "more", [31])
    with pytest.raises(VoxmixError, match="differs in the unlabelled scans"):
        train("conv", data, whole, **settings)


@pytest.mark.slow
def test_monai_s_command_takes_the_flag_and_the_card_says_what_was_used(data, trained, tmp_path):
    more, out = scans(tmp_path / "more", range(20, 24)), tmp_path / "run"
    settings = TINY | {
        "dataset_dir": data,
        "output_dir": out,
        "unlabelled": more,
        "pretrained": trained,
        "max_steps": 4,
    }
    config = ["--config_file", BUNDLES / "conv/configs/train.json"]
    done = python("-m", "monai.bundle", "run", "training", *config, *flags(**settings, learning_rate=1e-4))
    assert done.returncode == 0, done.stderr
    assert "| Unlabelled scans | 4 of 4, with the network's own masks |" in (out / "docs" / "README.md").read_text()
    assert not any(str(more) in path.read_text() for path in out.rglob("*.json"))
    # They count as seen, so an evaluation leaves them out once they have been contoured.
    scored = evaluate(out, make_dataset(tmp_path / "later", 6, first_seed=20), tmp_path / "scores")
    assert {row["case"] for row in scored} == {"smith4", "smith5"}


def test_the_labeller_gives_the_mask_of_predict_and_doubts_another_body_part(data, trained, tmp_path):
    more = scans(tmp_path / "more", [20])
    save(more / "other.nii.gz", np.random.default_rng(0).normal(0, 150, (20, 22, 18)).astype(np.float32))
    settings = {"dataset_dir": data, "output_dir": tmp_path / "run", "pretrained": trained, "unlabelled": more}
    workflow = open_config("conv", "training", TINY | settings).start()
    task = build_task(workflow, prepare_recipe(workflow))
    task.prepare()
    learning = task.self_training
    (sound,) = learning.masks
    assert learning.scans[sound.number].case.name == "scan20"
    expected = load(predict(trained, more / "scan20.nii.gz", tmp_path / "masks", mirror=False) / "scan20.nii.gz")
    assert np.array_equal(task.patches.pseudo_labelled[0].entry.open()["label"], expected.T)


@pytest.mark.slow
def test_a_bundle_adapts_without_any_labelled_case(trained, tmp_path):
    site = scans(tmp_path / "site", range(20, 24), lambda image: image * 0.8)
    out = train("conv", site, tmp_path / "run", pretrained=trained, unlabelled=site, max_steps=10, learning_rate=3e-4)
    assert not same_weights(trained, out) and record(out)["plan"] == record(trained)["plan"]
    assert "adapted to the site of its unlabelled scans" in (out / "docs" / "README.md").read_text()
    assert record(out)["data"]["volume_range_ml"] == record(trained)["data"]["volume_range_ml"]
    found, truth = load(predict(out, site / "scan20.nii.gz", tmp_path / "masks") / "scan20.nii.gz"), blobs(20)[1]
    assert 2 * ((found == truth) & (truth > 0)).sum() / ((found > 0).sum() + (truth > 0).sum()) > 0.8


@pytest.mark.slow
def test_adapting_never_replaces_a_sound_mask(data, trained, tmp_path, trusting, monkeypatch):
    learnt, learn = [], Adaptation.learn_from
    monkeypatch.setattr(Adaptation, "learn_from", lambda *given: learnt.extend(given[1]) or learn(*given))
    site = scans(tmp_path / "site", range(20, 30))
    train("conv", data, tmp_path / "run", pretrained=trained, unlabelled=site, max_steps=10)
    assert sorted(mask.number for mask in learnt) == list(range(10))


def test_an_outlier_is_still_one_when_it_is_predicted_alone(data, trained, tmp_path, monkeypatch):
    site = scans(tmp_path / "site", range(20, 24))
    save(site / "odd.nii.gz", blobs(24, (20, 30, 18))[0])

    def label(self, image):
        return PseudoLabel(np.uint8(image[0] > 0.7), 0.65 if 30 in image.shape else 0.9)

    monkeypatch.setattr(Labeller, "__call__", label)
    out = train("conv", data, tmp_path / "run", pretrained=trained, unlabelled=site, max_steps=4)
    assert record(out)["data"]["self_training"] == {"offered": 5, "used": 4, "filled": 0, "adapted": True}


def test_new_labels_are_not_held_against_the_old_model_s_masks(data, trained, tmp_path, trusting):
    more = make_dataset(shutil.copytree(data, tmp_path / "more"), 1, first_seed=40)
    settings = {"pretrained": trained, "unlabelled": scans(tmp_path / "site", range(20, 23)), "fold": "all"}
    workflow = open_config("conv", "training", TINY | settings | {"dataset_dir": more, "output_dir": tmp_path}).start()
    task = build_task(workflow, prepare_recipe(workflow))
    task.prepare()
    assert not task.self_training.masks
    task.self_training.learn_from(task.self_training.predict([0, 1, 2]))
    assert sorted(task.self_training.next_scans()) == [0, 1, 2]


@pytest.mark.parametrize(("thickness", "prepared"), [(4, 4), (1, 1), (0.5, 2)])
def test_a_mask_s_volume_goes_by_the_slices_that_its_scan_has_kept(data, thickness, prepared):
    survey = replace(Surveyor()(find_cases(data).cases[0]), spacing=[thickness, 0.7, 0.7])
    labeller = Labeller(None, make_plan(own_slices=True), (), {}).for_scan(survey)
    found = labeller.surveyed(survey, np.pad(np.ones((3, 4, 5), np.uint8), 1))
    assert found.organs[0].voxels * np.prod(found.spacing) == pytest.approx(60 * prepared * 1.5 * 1.5)


def test_on_poor_evidence_the_old_weights_stay_unless_there_are_new_labels(data, trained, tmp_path, capsys):
    site = scans(tmp_path / "site", range(20, 24), lambda image: np.random.default_rng(0).permuted(image))
    out = train("conv", data, tmp_path / "run", pretrained=trained, unlabelled=site, fold="all")
    assert same_weights(trained, out) and "NOT adapted" in capsys.readouterr().err
    assert "The pretrained weights are kept, because only 0 of its 4 masks" in (out / "docs" / "README.md").read_text()
    more = make_dataset(shutil.copytree(data, tmp_path / "more"), 1, first_seed=40)
    tuned = train("conv", more, tmp_path / "tuned", pretrained=trained, unlabelled=site, fold="all")
    assert not same_weights(trained, tuned) and record(tuned)["data"]["self_training"]["used"] == 0


@pytest.mark.slow
def test_an_adaptation_that_ruins_the_model_is_taken_back(data, trained, tmp_path):
    site = scans(tmp_path / "site", range(20, 24))
    out = train("conv", data, tmp_path / "run", pretrained=trained, unlabelled=site, learning_rate=3.0)
    assert same_weights(trained, out) and "drifted" in record(out)["data"]["self_training"]["refusal"]


@pytest.mark.parametrize(("name", "unmarked"), [("ball", 0), ("tumour", IGNORED)])
def test_scribbles_win_and_a_piece_without_one_is_not_learnt(name, unmarked):
    drawn, predicted = np.full((1, 1, 12), IGNORED, np.uint8), np.uint8([[[1, 1, 1, 1, 0, 0, 1, 1, 0, 2, 2, 0]]])
    drawn[0, 0, [1, 3, 9]] = 1, 0, 2
    labeller = Labeller(None, make_plan(label_names=[name, "cube"]), (), {})
    assert labeller.filled(drawn, predicted).ravel().tolist() == [1, 1, 1, 0, 0, 0, unmarked, unmarked, 0, 2, 2, 0]
    drawn[0, 0, [0, 2, 4, 5, 8]] = 0  # now most is drawn, and the rest is a region to ignore
    assert labeller.filled(drawn, predicted).ravel().tolist() == [0, 1, 0, 0, 0, 0, 1, 1, 0, 2, 2, 0]


@pytest.mark.parametrize(("name", "pieces", "organs"), [("bladder", 1, [[1]]), ("bladder", 2, []), ("tumour", 1, [])])
def test_filled_scribbles_show_which_labels_are_organs(tmp_path, trusting, monkeypatch, name, pieces, organs):
    data = make_dataset(tmp_path / "data", 5, (name, "ignore"))
    for seed in range(5):
        image, scribbles = np.random.RandomState(seed).normal(0, 1, (20, 20, 20)), np.full((20, 20, 20), 2, np.uint8)
        scribbles[0] = 0
        for start in (2, 12)[:pieces]:
            image[start : start + 6, 6:14, 6:14] = 500
            scribbles[start + 3, 8, 8], scribbles[start + 3, 11, 11] = 1, 1
        save(data / "imagesTr" / f"smith{seed}.nii.gz", image)
        save(data / "labelsTr" / f"smith{seed}.nii.gz", scribbles)
    monkeypatch.setattr(Labeller, "__call__", lambda _, image: PseudoLabel(np.uint8(image[0] > image.mean()), 0.9))
    cleaned, clean = [], KeepLargestd.__call__
    monkeypatch.setattr(KeepLargestd, "__call__", lambda step, item: cleaned.append(step.bodies) or clean(step, item))
    settings = SMALL | {"fill_ignored": True, "largest_component": "auto", "ct_window": [0, 500]}
    run = train("conv", data, tmp_path / "run", **settings)
    predict(run, data / "imagesTr" / "smith0.nii.gz", tmp_path / "masks")
    assert record(run)["plan"].get("organs", []) == organs
    assert [list(map(list, bodies)) for bodies in cleaned] == [organs] * 2, "in validation and in prediction"


@pytest.mark.parametrize("workers", [0, 1])
def test_the_last_third_of_a_run_has_a_quarter_of_the_foreign_patches(data, tmp_path, monkeypatch, workers):
    monkeypatch.setattr(RandAppearanced, "change", lambda _, image, *numbers: 0 * image)
    settings = {"appearance": 1, "batch_size": 8, "max_steps": 20, "num_workers": workers}
    task, foreign = build_task(*recipe_of(data, tmp_path / "run", **settings)), []
    task.prepare()

    @task.trainer.on(Events.ITERATION_COMPLETED)
    def count(trainer):
        foreign.append(np.mean([not patch.any() for patch in trainer.state.batch["image"]]))

    with task.watching():
        task.trainer.run()
    task.trainer.data_loader.restart()
    assert foreign[:13] == [1] * 13 and 0.1 < np.mean(foreign[13:]) < 0.4


def test_a_thick_slice_that_has_scribbles_is_judged_by_them_alone():
    drawn, predicted = np.full((4, 1, 5), IGNORED, np.uint8), np.tile(np.uint8([1, 1, 0, 0, 0]), (4, 1, 1))
    drawn[0, 0, 0], drawn[2, 0, 4], predicted[3] = 1, 0, 0
    by_slice, whole = (Labeller(None, make_plan(own_slices=own), (), {}) for own in (True, False))
    assert by_slice.filled(drawn, predicted)[:, 0, 1].tolist() == [1, 1, 0, 0]
    assert whole.filled(drawn, predicted)[:, 0, 1].tolist() == [1, 1, 1, 0]


def test_a_sound_mask_is_confident_and_no_outlier():
    assert are_sound([0.95, 0.93, 0.92, 0.7]) == [True, True, True, False]
    assert are_sound([0.5, 0.4, 0.45]) == [False] * 3


@pytest.mark.parametrize("seed", range(5))
def test_a_pasted_box_brings_its_label_along(seed):
    label = torch.arange(4, dtype=torch.uint8).view(4, 1, 1, 1, 1).repeat(1, 1, 1 + seed % 2 * 7, 9, 10)
    batch = {"image": label * 10.0, "label": label, "contoured": ~torch.eye(4, dtype=torch.bool)}
    self_training.cut_mix(batch, np.random.default_rng(seed))
    assert torch.equal(batch["image"], batch["label"] * 10.0)
    shown = [patch.unique().tolist() for patch in batch["label"]]
    assert max(map(len, shown)) == 2 and shown == [torch.where(~row)[0].tolist() for row in batch["contoured"]]
