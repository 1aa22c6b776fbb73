"""From a study and its data to the matrix of runs. All that can be refused is refused here, before any training."""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..bundle.cohort import Cohort
from ..bundle.settings import Settings
from ..bundle.unlabelled import UnlabelledCohort, without_label
from ..console import progress
from ..data.cases import Case
from ..data.check import label_names
from ..data.given_split import describe_file, split_files
from ..data.scans import child
from ..errors import VoxmixError, some
from ..files import digest, file_digest
from ..store.catalog import WEIGHTS, find_trained
from ..store.record import read_record
from .arms import Arm
from .entries import Entry
from .keys import test_name
from .patients import Cases, Patients, Split
from .recipes import Recipe, Recipes
from .reuse import EarlierRuns
from .spec import Pretraining, Study
from .task import Task

MAX_RUNS = 10_000
#: Where a pretraining comes from: a trained bundle, or a data set and its cases.
Source = Path | tuple[Cohort, Sequence[Case]]


@dataclass(frozen=True)
class Cell:
    """A place in the matrix. Cells that would train alike share one task."""

    arm: str
    origin: str
    pretraining: str
    scale: str
    seed: int
    fold: str
    patients: int
    task: Task


class Matrix:
    """Building this reads the data and writes only to the cache. The runs' folders will be under ``runs``.

    Attributes:
        tasks: every distinct task with a name for it, each pretraining before the runs that need it.
        recipes: what each task's folder is trained from.
    """

    def __init__(self, study: Study, runs: Path, keep_old: bool = False, retrain: bool = False) -> None:
        self.study, self.runs = study, runs.absolute()
        self.imports = list(dict.fromkeys([str(study.folder), str(Path.cwd())]))
        sys.path += [folder for folder in self.imports if folder not in sys.path]
        self._cohorts: dict[tuple[Path, type], Cohort] = {}
        self.data = self._cohort(study.dataset, study.entries.get("dataset"))
        dataset = self.data.require()
        self.labels = label_names(dataset, self.data.surveyor.all(dataset.cases))
        self.patients = Patients(dataset.cases, self.data.surveyor, study.entries)
        listed = study.entries["tubular"].items() if "tubular" in study.entries else ()
        self.tubular = list(dict.fromkeys(item.choice("organ", self.labels.values()) for item in listed))
        self.cells: list[Cell] = []
        self.tasks: dict[Path, tuple[str, Task]] = {}
        self.recipes: dict[str, Recipe] = {}
        self.notes: list[str] = []
        for path in split_files(study.dataset, dataset.cases):
            self._note(f"A study splits the patients itself, so {describe_file(Path(path.name))} is not used.")
        self._recipes = Recipes(study)
        self.earlier = EarlierRuns(self.runs, keep_old, retrain)
        self._fill()
        self.earlier.require_decision()
        self.notes += self.earlier.notes()

    def _fill(self) -> None:
        study, splits = self.study, self.patients.splits
        chosen = {(scale, split): self._scale(scale, split) for scale in study.scales for split in splits}
        sources = {(one.name, split): self._source(one, split) for one in study.pretrainings for split in splits}
        rows: list[tuple[Pretraining | None, Arm, str, Split]] = [
            (one, study.arms[arm], scale, split)
            for one in (None, *study.pretrainings)
            for scale, split, arm in itertools.product((one or study).scales, splits, (one or study).arms)
        ]
        if (total := len(rows) * len(study.seeds)) > MAX_RUNS:
            raise VoxmixError(f"{study.path}: asks for {total:,} runs, past the limit of {MAX_RUNS:,}. Split it up.")
        self._recipes.refuse_unfair(self.data, self._cases(chosen[next(iter(study.scales)), splits[0]]))
        # Seed by seed, so that a study that is under way already has a whole first answer.
        for seed, (one, arm, scale, split) in progress(
            list(itertools.product(study.seeds, rows)), "planning", unit="run"
        ):
            cases, name = self._cases(chosen[scale, split]), one.arm(arm.name) if one else arm.name
            if one is None:
                task = self._task(self._recipes.from_scratch(arm, {}, self.data, cases), seed, split.test)
            else:
                task = self._tuning(one, arm, sources[one.name, split], cases, seed, split.test)
            fold = f", fold {split.fold}" if split.fold else ""
            task = self.tasks.setdefault(task.folder, (f"{name} at {scale}{fold}, seed {seed}", task))[1]
            count = self.patients.count(chosen[scale, split])
            self.cells.append(Cell(name, arm.name, one.name if one else "", scale, seed, split.fold, count, task))

    def _cohort(self, folder: Path, entry: Entry | None, kind: type[Cohort] = Cohort) -> Cohort:
        if (folder, kind) not in self._cohorts:
            if entry and not folder.is_dir():
                raise entry.error(f"{folder} is not a folder. Give a path from this file's folder, or pass --dataset.")
            local: dict[str, Any] = {name: self.study.train.get(name) for name in ("repair", "cache_dir")}
            self._cohorts[folder, kind] = kind(Settings(dataset_dir=folder, fold="all", **local))
        return self._cohorts[folder, kind]

    def _cases(self, names: Cases) -> list[Case]:
        return [self.patients.cases[name] for name in sorted(names)]

    def _scale(self, scale: str, split: Split) -> Cases:
        entry = self.study.scales[scale]
        names = self.patients.training(entry, split, f"the scale {scale}")
        present = {organ.value for case in self._cases(names) for organ in self.data.surveyor(case).organs}
        if lacking := [name for value, name in self.labels.items() if value not in present]:
            if not (present and self.data.require().description.labels):
                raise entry.error(f"no case of the scale {scale} has {some(lacking)}. Choose more patients.")
            self._note(f"No training case of the scale {scale} has {some(lacking)}.")
        return names

    def _source(self, one: Pretraining, split: Split) -> Source:
        """A pretraining's trained bundle or its cases, once they are known to be clear of the test patients."""
        what = f"the pretraining {one.name}"
        if one.source == "data":
            names = self.patients.training(one.entry, split, what)
            for scale in one.scales:
                if not one.self_supervised and names & self.patients.training(self.study.scales[scale], split, ""):
                    self._note(f"The pretraining {one.name} and the scale {scale} share patients.")
            if one.self_supervised:
                scans = child(self.study.dataset, "imagesTr", "images") or self.study.dataset
                return self._cohort(scans, None, UnlabelledCohort), list(map(without_label, self._cases(names)))
            return self.data, self._cases(names)
        path = self.study.folder / Path(one.entry.text()).expanduser()
        if one.source == "dataset":
            other = self._cohort(path, one.entry, UnlabelledCohort if one.self_supervised else Cohort)
            trained = [(case, other.surveyor(case).scan_hash) for case in other.require().cases]
            self.patients.refuse_leaks(one.entry, what, trained, split.test, foreign=True)
            if isinstance(other, UnlabelledCohort):
                self._refuse_repeat_scans(one, other, split.test)
            return other, other.require().cases
        with one.entry.blamed(what):
            bundle = find_trained(path if path.exists() else one.entry.text()).absolute()
        self.patients.refuse_leaks(
            one.entry, what, [(None, scan) for scan in read_record(bundle).scan_hashes], split.test
        )
        return bundle

    def _refuse_repeat_scans(self, one: Pretraining, unlabelled: UnlabelledCohort, test: Cases) -> None:
        """A DICOM series' patient is found in the table that the import left beside the study's data set."""
        linked = all(case.columns.get("patient") for case in (*unlabelled.require().cases, *self._cases(test)))
        if unlabelled.export:
            from ..dicom.identifiers import related_cases
            from ..dicom.importing import identifiers_beside

            if linked := (table := identifiers_beside(self.study.dataset)).is_file():
                known = self.patients.cases
                related = related_cases(table, unlabelled.export)
                pairs = [(series, case) for series, cases in related.items() for case in cases if case in known]
                repeats = [(replace(known[case], name=series), "") for series, case in pairs]
                self.patients.refuse_leaks(one.entry, f"the pretraining {one.name}", repeats, test)
        if not linked:
            self._note(
                f"The scans of the pretraining {one.name} hold no copy of a test scan. Nothing says whose they are, "
                "so other scans of the test patients may be among them."
            )

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _tuning(
        self, one: Pretraining, arm: Arm, source: Source, cases: Sequence[Case], seed: int, test: Cases
    ) -> Task:
        if isinstance(source, Path):
            recipe = self._recipes.tuning(arm, one.tune, self.data, cases, read_record(source))
            task, start, needs = self._task(recipe, seed, test, file_digest(source / WEIGHTS)), source, None
        else:
            if one.self_supervised:
                scratch = self._recipes.from_scratch(arm, {}, self.data, cases)
                before = self._recipes.self_supervised(scratch, one.train, *source)
            else:
                before = self._recipes.from_scratch(arm, one.train, *source)
            first = self._task(before, seed, frozenset())
            self.tasks.setdefault(first.folder, (f"pretraining {arm.name} on {one.name}, seed {seed}", first))
            recipe = self._recipes.tuning(arm, one.tune, self.data, cases, before)
            task, start, needs = self._task(recipe, seed, test, Path(first.home).name), first.model, first.home
        return replace(task, changes={**task.changes, "pretrained": str(start)}, needs=needs)

    def _task(self, recipe: Recipe, seed: int, test: Cases, weights: str = "") -> Task:
        built, tested = self._recipes.built(recipe), self._cases(test)
        home = str(self.earlier.home(recipe, seed, weights, built.training))
        self.recipes[home] = recipe
        return Task(
            home=home,
            bundle=recipe.arm.bundle,
            dataset=str(recipe.data.settings.dataset_dir),
            changes={**recipe.changes, "seed": seed},
            steps=built.length[0],
            keep_old=Path(home) in self.earlier.kept,
            scoring=digest(built.testing) if tested else "",
            training=list(map(_item, recipe.cases)),
            test=list(map(_item, tested)),
            test_key=test_name(recipe, tested, self.tubular) if tested else "pretraining",
            tubular=self.tubular,
            imports=self.imports,
        )


def _item(case: Case) -> dict[str, Any]:
    """Of the columns of ``cases.csv``, which may hold names, a run's orders get only what it reads."""
    columns = {name: value for name, value in case.columns.items() if name == "not_contoured"}
    if patient := case.columns.get("patient"):
        columns["patient"] = digest(patient)[:12]
    return replace(case, columns=columns).to_item()
