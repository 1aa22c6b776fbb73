"""What ``evaluate.json`` runs: predicting the cases that a bundle has not seen, to report or to calibrate on them."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..bundle.catalog import BUNDLE, WEIGHTS, find_trained, read_config
from ..bundle.launch import open_config, open_workflow, plain_errors
from ..bundle.record import RECORD, UNKNOWN_SCANS, listed_folds, read_record
from ..config.checks import check_config
from ..config.readers import path
from ..config.settings import PREDICTION
from ..config.tree import needed, references
from ..config.workflow import Workflow
from ..dataset.cases import Case
from ..dataset.description import Description
from ..dataset.survey import ignored_notes
from ..errors import VoxmixError, some
from ..image.stamp import evaluated_masks, is_current
from ..planning.cohort import Cohort
from ..planning.recipe import Recipe, bind_recipe, open_cases, resolve
from ..planning.request import read_request
from ..review.calibration import fit_calibration
from ..review.confidence import structures
from ..scoring.extras import Extras
from ..scoring.options import Options
from ..scoring.organs import Organs
from ..scoring.output import ONLY_SET, check_output_folder, report_sets
from ..scoring.scored import CasePair, Scored
from ..transforms.prepare import require_axes
from ..util import ranks
from ..util.console import columns, say
from ..util.files import check_writable, file_digest, read_json, write_json
from ..util.outputs import locked, replacing
from .evaluator import ScanEvaluator, ScansFailed
from .postprocess import SaveImageAsMaskd
from .predictor import require_our_windows, require_trained
from .runtime import PLAIN

MASKS = "predictions"
#: The settings that an evaluation reads, besides those that its inferer and postprocessing refer to.
_OF_EVALUATION = {*PREDICTION, "dataset_dir", "output_dir", "cache_dir", "splits", "repair", "overwrite"}
_OF_EVALUATION |= {"amp", "amp_dtype", "compile", "runtime", "precision", "locator"}


def evaluate(workflow: Workflow) -> None:
    """Score a trained bundle on the patients of a data set that it was not trained on, and write the report."""
    workflow = _as_it_predicts(workflow)
    recipe, cases = prepare_evaluation(workflow)
    recipe.cases.require_clear_table()
    settings, out = recipe.settings, recipe.settings.output_dir
    files = workflow.config.tree.keys() & {"dose", "dose_goals", "pass_levels"}  # a bundle of 0.5 lacks the goals
    paths: dict[str, Any] = {name: path(given) for name in files if (given := workflow.get(name))}
    extras = Extras.read(out, Options(**{name: workflow.get(name) for name in ("dose_is", "dose_measures")} | paths))
    described = Description(recipe.plan.labels, regions=recipe.plan.regions)
    evaluator: ScanEvaluator = workflow.get("validate#evaluator")
    with _new_masks(out, evaluator, settings.overwrite) as folder:
        pairs = {case.name: CasePair.of_case(_mask(folder, case), case, described, settings.repair) for case in cases}
        extras.prepare(pairs, Organs(described).rows.values())
        evaluator.run()
        notes = [*_notes(recipe, cases), *(f"{name}: {value:.4g}" for name, value in evaluator.other_metrics.items())]
        sets = {ONLY_SET: Scored(evaluator.case_scores.scores, pairs, notes)}
        inputs = {"Bundle": settings.bundle_root, "Data set": settings.dataset_dir}
        title = f"Evaluation of {settings.bundle_root.resolve().name}"
        summary = report_sets(out, sets, settings.tolerance_mm, title, inputs, extras)
    say("\n".join([summary.text(), *notes, f"Report: {out / 'report.html'}"]))


@contextmanager
def _new_masks(out: Path, evaluator: ScanEvaluator, overwrite: bool) -> Iterator[Path]:
    """Yield a stand-in for ``out`` that holds the masks until they are scored, so that both change together."""
    steps = evaluator.predictor.steps
    savers = [step for step in steps if isinstance(step, SaveImageAsMaskd) and step.output_dir == out / MASKS]
    if not savers or ranks.count() > 1:  # a user's own transform saves them, or several processes do
        yield out
        return
    earlier = partial(evaluated_masks, out / MASKS)
    with replacing(out, MASKS, earlier=earlier, overwrite=overwrite, manifest=False) as staged:
        for saver in savers:
            saver.output_dir = staged / MASKS
        try:
            yield staged
        except ScansFailed as error:
            first = next(iter(error.failures.values()))
            raise VoxmixError(
                f"{len(error.failures)} scan(s) failed, so nothing is written. The first: {first}"
            ) from None


def _as_it_predicts(workflow: Workflow) -> Workflow:
    """With the settings that the user has edited in ``inference.json``, so that prediction's masks are scored."""
    config = workflow.config
    if not (config.trained and (config.bundle_root / RECORD).is_file()):
        return workflow
    inference = open_config(config.bundle_root, "inference")
    names = {*PREDICTION} & {*inference.changed} & {*config.setting_names} - {*(config.overridden or ())}
    return config.override(**{name: inference.value(name) for name in names}).start() if names else workflow


def score_cases(workflow: Workflow, cohort: Cohort | None = None) -> ScanEvaluator:
    """Predict and score as :func:`evaluate` does, but write only the masks. ``cohort`` spares checking the data."""
    prepare_evaluation(workflow, cohort)
    evaluator: ScanEvaluator = workflow.get("validate#evaluator")
    evaluator.run()
    return evaluator


def open_evaluation(workflow: Workflow, cohort: Cohort | None = None) -> Recipe:
    """The recipe of the trained bundle that ``workflow`` evaluates."""
    request = read_request(workflow.config)
    check_config(workflow.config, "evaluation")
    require_trained(workflow.config)
    check_writable(request.settings.output_dir)
    cohort = cohort or open_cases(request)
    cohort.use_cache()
    return bind_recipe(workflow, resolve(request, cohort))


def prepare_evaluation(workflow: Workflow, cohort: Cohort | None = None) -> tuple[Recipe, list[Case]]:
    """The recipe and the cases to score, once nothing is left to refuse."""
    recipe = open_evaluation(workflow, cohort)
    settings, root, record = recipe.settings, recipe.settings.bundle_root, read_record(recipe.settings.bundle_root)
    check_output_folder(settings.output_dir)
    if settings.fold != (fold := record.identity["fold"]):
        raise VoxmixError(f"{root}: held out fold {fold}, so it cannot be scored on fold {settings.fold}. Omit --fold.")
    _refuse_settings_of_training(recipe)
    stored = read_config(root, "inference")
    if other := [name for name in PREDICTION if stored.get(name) != settings.values.get(name)]:
        say(f"note: this evaluation differs from prediction by inference.json in {some(other)}.")
    items = workflow.get("validate#dataset#data")
    if not items:
        recipe.cases.require()
        where = "that --splits holds out" if settings.splits else "here"
        card = ", or see the cross-validated scores in its model card" * bool(record.folds)
        raise VoxmixError(
            f"{settings.dataset_dir}: the model was trained on every patient {where}, which biases scores. "
            f"Evaluate on other cases{card}."
        )
    recipe.cases.require_fit(recipe.cases.dataset_of(items), recipe.plan)
    require_axes(recipe.plan, root)
    require_our_windows(settings, workflow.config.tree["validate"]["inferer"])
    workflow.provide({"folds": listed_folds(root)})  # not in the config, since a federated server sends one network
    workflow.get("validate#predictor").load_others()
    cases = list(map(Case.from_item, items))
    for case in () if settings.overwrite else cases:
        is_current(_mask(settings.output_dir, case), None)  # refuses to replace an edited or foreign mask
    return recipe, cases


def _refuse_settings_of_training(recipe: Recipe) -> None:
    """``train.json`` has them all, but another value for one of them would change nothing in an evaluation."""
    config, root = recipe.config, recipe.settings.bundle_root
    read = {
        *_OF_EVALUATION,
        *references(needed(config.tree, ["validate#inferer", "validate#postprocessing"], ["recipe"])),
    }
    stored = read_request(open_config(root, "evaluation")).settings
    for name in config.setting_names:
        is_asked = name in (config.overridden or ()) and name not in read
        if is_asked and getattr(recipe.settings, name) != getattr(stored, name):
            raise VoxmixError(f"{name} is a setting of training, and has no effect on an evaluation. Leave it out.")


def _mask(out: Path, case: Case) -> Path:
    return out / MASKS / f"{case.name}.nii.gz"


def _notes(recipe: Recipe, cases: Sequence[Case]) -> list[str]:
    settings, notes = recipe.settings, []
    if settings.dataset_dir and (left_out := len(recipe.cases.require().cases) - len(cases)) > 0:
        split = ", or the split does not hold them out" * bool(settings.splits)
        notes.append(f"{left_out} cases are left out, because the model was trained on those patients{split}.")
    if not read_record(settings.bundle_root).knows_its_scans:
        notes.append(UNKNOWN_SCANS)
    notes += ignored_notes(map(recipe.cases.surveyor, cases))
    if settings.repair:
        notes.append(f"Any label on another grid than its scan was repaired by {settings.repair}.")
    if (settings.runtime, settings.precision) != PLAIN:
        notes.append(f"Predicted with runtime {settings.runtime} and precision {settings.precision}.")
    return notes


def calibrate(bundle: str | Path, data: Path, /, overlays: Sequence[Path] = (), **overrides: Any) -> dict[str, Any]:
    """Evaluate ``bundle`` on the patients of ``data`` that it has not seen, and store the calibration in its record."""
    root = find_trained(bundle)
    record = read_record(root)
    if record.self_supervised:
        raise VoxmixError(f"{root}: is an encoder, which segments nothing. Fine-tune it first.")
    check_writable((root / RECORD).parent)
    weights = file_digest(root / WEIGHTS)
    if not record.scan_hashes:
        say("warning: the bundle's training scans are unknown. If any is among these, confidence will be too high.")
    with tempfile.TemporaryDirectory() as masks, plain_errors():
        folders = {"dataset_dir": data, "output_dir": Path(masks)}
        workflow = open_workflow(root, "evaluation", overrides | folders, overlays)
        calibration = fit_calibration(score_cases(_as_it_predicts(workflow)).case_scores.samples)
    if not calibration:
        raise VoxmixError(f"{data}: the model found no organ here. Give scans like those that it was trained on.")
    with locked(root, BUNDLE):
        if file_digest(root / WEIGHTS) != weights:
            raise VoxmixError(f"{root}: was trained again while it was being calibrated. Calibrate it again.")
        stored = read_json(root / RECORD)  # as it is, so that it keeps its format
        stored["data"]["calibration"] = calibration
        write_json(root / RECORD, stored)
    rows = [["organ", "cases", "true / expected errors"]]
    for label, (name, _) in structures(workflow.get("plan")).items():
        fit = calibration["organs"].get(str(label))
        rows.append([name, str(fit["cases"]), f"{fit['factor']:.2f}"] if fit else [name, "0", "-"])
    say(columns(rows))
    say(f"Calibrated on {calibration['cases']} cases, and stored in {root / RECORD}")
    return calibration
