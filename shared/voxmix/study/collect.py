"""Gathering what a study's runs have left, for the report."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..bundle.fingerprint import KEPT, PART, changed_parts
from ..bundle.record import Record, read_record
from ..config.settings import MIXING
from ..dataset.survey import ignored_notes
from ..inference.evaluation import MASKS
from ..training.calming import CALM_FACTOR, CALM_FROM, CALMED_SETTINGS
from .analysis.outcome import Cost, Outcome, Run, Subject
from .matrix import Cell, Matrix
from .task import read_stored

#: Overrides of these are shown by what they built.
_DESCRIBED = ("loss", "train#preprocessing", "optimizer#lr", "optimizer#weight_decay", "optimizer#_target_")


def collect(matrix: Matrix, out: Path) -> Outcome:
    study, patients, sources = matrix.study, matrix.patients.tested, matrix.sources
    arms, scales = list(dict.fromkeys(cell.arm for cell in matrix.cells)), list(study.scales)
    cells = sorted(matrix.cells, key=lambda cell: (arms.index(cell.arm), scales.index(cell.scale), cell.seed))
    tested = {name for split in matrix.patients.splits for name in split.test}
    subjects = []
    for name, case in patients.cases.items():
        survey = sources.test_data.surveyor(case)
        ml: dict[str, float] = defaultdict(float)
        for organ in survey.organs:
            for row in sources.organs.rows_with([organ.value]):
                ml[sources.organs.rows[row]] += organ.voxels * math.prod(survey.spacing) / 1000
        subjects.append(Subject(case=name, site=patients.site[name], images=case.images, label=case.label, volumes=ml))
    erased = _erased([cell for cell in cells if cell.task.done and not cell.task.given])
    ignored = ignored_notes(sources.test_data.surveyor(patients.cases[name]) for name in tested)
    credits = [line for data in (matrix.data, sources.test_data) for line in data.require().description.credit.values()]
    return Outcome(
        title=f"{study.title}: {study.name}" if study.name else study.title,
        test=matrix.patients.phrase,
        labels=sources.scored,
        described=replace(sources.organs.described, ignore=sources.test_data.require().description.ignore),
        analysis=matrix.analysis,
        runs=[_run(matrix, cell, out) for cell in cells],
        subjects=subjects,
        notes=[*study.notes, *matrix.notes, *matrix.earlier.notes(), *erased, *ignored],
        credit=". ".join(dict.fromkeys(credits)),
        source=study.source,
        repair=study.train.get("repair"),
        trials=matrix.search.trials(),
        folder=str(out),
        planned_on=matrix.patients.count(case.name for case in matrix.planned_on),
        pilot=(study.pilot_arm, matrix.pilot.scores() if matrix.pilot else {}),
    )


def _erased(trained: Sequence[Cell]) -> list[str]:
    """What resampling erases from the labels: one note per spacing, from the affected run with the most patients."""
    records = [read_record(cell.task.model) for cell in sorted(trained, key=lambda cell: cell.patients)]
    notes = {tuple(record.plan["spacing"]): record.data["erased"] for record in records if "erased" in record.data}
    return list(notes.values())


def _run(matrix: Matrix, cell: Cell, out: Path) -> Run:
    task, patients = cell.task, matrix.patients.tested
    run = Run(
        **{name: getattr(cell, name) for name in ("arm", "origin", "pretraining", "scale", "seed", "fold", "patients")},
        status="done" if task.done else "failed" if task.error else "pending",
        error=task.error,
        bundle=task.bundle if task.given else os.path.relpath(task.model, out),
        run_seed=task.changes.get("seed"),
        given=bool(task.given),
    )
    if not task.done:
        return run
    result, measured = read_stored(task.result), read_stored(task.progress)
    rows = [
        {**row, "patient": patients.patient[row["case"]], "site": patients.site[row["case"]]}
        for row in result["scores"]
    ]
    run = replace(run, scores=rows, masks=task.folder / MASKS, deleted=not task.trained)
    if task.given and not task.bundle:
        return run
    record = read_record(Path(task.bundle) if task.given else task.model)
    cost = Cost(
        parameters=record.parameters,
        flops=result["flops"],
        step_seconds=measured.get("step_seconds", math.nan),
        memory_mib=measured.get("memory_mib") or math.nan,
    )
    if task.given:
        return replace(run, cost=cost)
    return replace(
        run,
        settings=_settings(cell, record) | result["prediction"],
        cost=cost,
        steps=record.steps,
        minutes=record.minutes,
        hardware=record.hardware,
        versions=record.versions,
        history=record.history,
        calming=(CALM_FROM, CALM_FACTOR) if any(map(record.identity.get, CALMED_SETTINGS)) else None,
    )


def _settings(cell: Cell, record: Record) -> dict[str, Any]:
    """The settings that decided the weights, with the plan's geometry and the parts as they were built."""
    hidden = {"seed", "fold", "monitor_batches", "patch_voxels", "pretrained", "cache_dir", "parameter_ratio", "keep"}
    hidden |= {"locator_steps", "network", KEPT}
    # A part of the config that an override changed is shown by that override, and otherwise by its hash.
    overridden = {name.lstrip("+").partition("#")[0] for name in cell.task.changes}
    shown = {PART + name for name in changed_parts(record.identity) if name.partition("#")[0] not in overridden}
    identity = {key: value for key, value in record.identity.items() if key in shown or not key.startswith("the ")}
    changes = dict(cell.task.changes)
    if record.built:
        changes = {name: value for name, value in changes.items() if not name.lstrip("+").startswith(_DESCRIBED)}
    planned = {name: record.plan[name] for name in ("spacing", "patch_size", "mirror_axes")}
    settings = changes | identity | record.built | planned
    if "CPU" in record.hardware:  # they act on CUDA only
        hidden |= {"amp", "amp_dtype"}
    if organs := record.plan.get("organs"):  # a run from before the plan had them keeps its stray pieces
        settings["organs of one piece"] = organs
    if "unlabelled" in settings:
        settings["unlabelled"] = "{used} of {offered} scans used".format_map(record.data["self_training"])
    if "network_def" in settings:  # the bundle's own architecture went unused
        hidden |= {*record.architecture, "variant", *MIXING}
    if settings.get("normalise") == "standard":  # as in the bundles that lack the setting
        hidden.add("normalise")
    settings = {name: value for name, value in settings.items() if name not in hidden}
    return settings | ({"pretraining": cell.pretraining} if cell.pretraining else {})
