"""From a study and its data to the matrix of runs. All that can be refused is refused here, before any training."""

import itertools
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from .. import NUMERICS
from ..bundle.catalog import WEIGHTS
from ..bundle.record import read_record
from ..dataset.cases import Case
from ..errors import VoxmixError
from ..util.console import progress
from ..util.files import digest, file_digest
from .analysis.outcome import DICE
from .arms import Arm
from .given import describe_given, describe_outside
from .patients import Cases, Split
from .recipes import ArmRecipe, Recipes
from .reuse import EarlierRuns, fold_seed, folder_name, has_work, test_name
from .searches import SET_ASIDE, Pilot, Place, RateSearch
from .sources import Sources
from .spec import Pretraining, Study
from .task import Task

MAX_RUNS = 10_000
#: A study that adds seeds first tests on this many pairs of runs.
_FIRST_LOOK = 3
#: What a run is scored on: a split's test cases, or cases that are set aside from training.
_Test = Split | Cases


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


class _Row(NamedTuple):
    """The cells that differ only in their seed."""

    pretraining: Pretraining | None
    arm: Arm
    scale: str
    split: Split

    @property
    def name(self) -> str:
        return self.pretraining.arm(self.arm.name) if self.pretraining else self.arm.name

    @property
    def place(self) -> Place:
        return self.name, self.scale, self.split.fold


class Matrix:
    """Building this reads the data and writes only to the cache. The runs' folders will be under ``runs``.

    Attributes:
        tasks: every distinct task that is called for so far, with a name for it, each pretraining before its runs.
        recipes: what each task's folder is trained from.
        pairs_per_seed: the replicates that a seed gives: one, or one for each fold.
        planned_on: the cases to which each arm is fitted, once for all its runs.
        waits: whether the pilot has yet to choose the length. The other runs are then laid out for the longest.
    """

    def __init__(self, study: Study, runs: Path, keep_old: bool = False, retrain: bool = False) -> None:
        self.study, self.runs = study, runs.absolute()
        self.imports = list(dict.fromkeys([str(study.folder), str(Path.cwd())]))
        sys.path += [folder for folder in self.imports if folder not in sys.path]
        self.sources = sources = Sources(study)
        self.data, self.patients, self.notes = sources.data, sources.patients, sources.notes
        listed = study.entries["tubular"].items() if "tubular" in study.entries else ()
        self.tubular = list(dict.fromkeys(item.choice("organ", sources.scored.values()) for item in listed))
        self.tasks: dict[Path, tuple[str, Task]] = {}
        self.recipes: dict[str, ArmRecipe] = {}
        self.earlier, self.search = EarlierRuns(self.runs, keep_old, retrain), RateSearch()
        apart = self.patients.apart_from(self.patients.splits[0].test)
        self.planned_on = sources.cases(apart) if self.earlier.plans_once else []
        self._recipes, self._placed = Recipes(study, self.data, self.planned_on), dict[tuple[Any, ...], Cell]()
        self._lay_out()
        self.pairs_per_seed = 1 if self._folds_share_seeds() else len(self.patients.splits)
        first = min(math.ceil(_FIRST_LOOK / self.pairs_per_seed), len(study.seeds))
        looks = range(first, len(study.seeds) + 1) if study.until_decided else ()
        self.analysis = replace(study.analysis, tubular=self.tubular, looks=tuple(looks))
        self._seeds = {row.place[:2]: first if looks else len(study.seeds) for row in self._rows}
        self.pilot, self.waits = self._plan_pilot(), bool(study.pilot_steps)
        self._plan_search()
        self.grow({})

    def grow(self, seeds: Mapping[tuple[str, str], int]) -> bool:
        """Give each (arm, scale) at least so many ``seeds``, and its rate once that is chosen. True if runs are new."""
        self._seeds |= {key: max(count, self._seeds[key]) for key, count in seeds.items()}
        before = len(self._placed) + len(self.tasks)
        if self.pilot and self.waits:
            self._follow_pilot(self.pilot)
        rates = self.search.chosen()
        # Seed by seed, so that a study that is under way already has a whole first answer.
        wanted = {
            (row.place, self.waits, seed, rates.get(row.place)): row
            for (at, seed), row in itertools.product(enumerate(self.study.seeds), self._rows)
            if at < (1 if row.arm.given else self._seeds[row.place[:2]])
        }
        for key in progress([key for key in wanted if key not in self._placed], "planning", unit="run"):
            self._placed[key] = self._cell(wanted[key], *key[2:])
        self.cells = [self._placed[key] for key in wanted]
        self.earlier.require_decision()
        return len(self._placed) + len(self.tasks) > before

    def _lay_out(self) -> None:
        study, splits, sources = self.study, self.patients.splits, self.sources
        self._chosen = {(scale, split): sources.scale(scale, split) for scale in study.scales for split in splits}
        self._starts = {
            (pretraining.name, split): sources.pretraining(pretraining, split)
            for pretraining in study.pretrainings
            for split in splits
        }
        self._unlabelled: dict[tuple[str, str, Split], tuple[Path, dict[str, Case]]] = {}
        self._rows = [
            _Row(pretraining, study.arms[arm], scale, split)
            for pretraining in (None, *study.pretrainings)
            for scale, split, arm in itertools.product(
                (pretraining or study).scales, splits, (pretraining or study).arms
            )
        ]
        if (total := len(self._rows) * (len(study.seeds) + len(study.learning_rates))) > MAX_RUNS:
            raise VoxmixError(f"{study.path}: asks for {total:,} runs, past the limit of {MAX_RUNS:,}. Split it up.")
        first = self._chosen[next(iter(study.scales)), splits[0]]
        self._recipes.refuse_unfair(sources.cases(first))
        if study.outside and self._recipes.arms:
            plan = self._from_scratch(self._recipes.baseline, first).blueprint().plan
            with study.outside.blamed("the test set"):
                sources.require_channels(plan)
        for arm in (arm for arm in study.arms.values() if arm.unlabelled):
            plan = self._from_scratch(arm, first).blueprint().plan
            for (scale, split), cases in self._chosen.items():
                self._unlabelled[arm.name, scale, split] = sources.unlabelled(arm, split, cases, plan)

    def _folds_share_seeds(self) -> bool:
        """Whether voxmix 0.3 began this study. It gave all folds the same seed, so they are not replicates."""
        later = [
            row for row in self._rows if row.split != self.patients.splits[0] and not (row.arm.given or row.pretraining)
        ]
        return any(
            self.earlier.is_from_0_3(self._from_scratch(row.arm, self._chosen[row.scale, row.split]), seed)
            for row, seed in itertools.product(later, self.study.seeds)
        )

    def _set_aside(self, scale: str, split: Split, key: str) -> tuple[Cases, Cases]:
        """A scale's cases, split into those to train on and those on which to make the choice that ``key`` asks for."""
        pool = self._chosen[scale, split]
        if (aside := self.patients.set_aside(pool, SET_ASIDE)) == pool:
            raise self.study.entries[key].error(
                f"the scale {scale} has one patient, so none can be set aside for '{key}'. Remove one of the two."
            )
        return pool - aside, aside

    def _plan_pilot(self) -> Pilot | None:
        """It has the first fold and seed, and the largest scale, which takes longest to learn."""
        study, split = self.study, self.patients.splits[0]
        if not study.pilot_steps:
            return None
        scale = max(study.scales, key=lambda scale: self.patients.count(self._chosen[scale, split]))
        (training, aside), tasks = self._set_aside(scale, split, "pilot"), {}
        for steps in study.pilot_steps:
            recipe = self._from_scratch(study.arms[study.pilot_arm], training, max_steps=steps)
            recipe = self._completed(recipe, _Row(None, recipe.arm, scale, split), {})
            tasks[steps] = self._task(recipe, study.seeds[0], aside, f"{study.pilot_arm}-pilot-{steps}steps")
        return Pilot(tasks, DICE.margin(study.analysis) / 2)

    def _follow_pilot(self, pilot: Pilot) -> None:
        for steps in pilot.due():
            self.tasks[pilot.tasks[steps].folder] = f"the pilot of {steps:,} steps", pilot.tasks[steps]
        if chosen := pilot.chosen():
            study = replace(self.study, train={**self.study.train, "max_steps": chosen})
            self._recipes, self.waits = Recipes(study, self.data, self.planned_on), False
            self._plan_search()

    def _plan_search(self) -> None:
        for row, rate in itertools.product(self._rows, self.study.learning_rates):
            if not row.arm.given:
                training, aside = self._set_aside(row.scale, row.split, "learning_rates")
                task = self._run(row, self.study.seeds[0], training, aside, {"learning_rate": rate}, f"-rate{rate:g}")
                self.search.add(row.place, rate, self._listed(task, row, f"trying the rate {rate:g}", self.waits))
        for row in {row.name: row for row in self._rows if row.place in self.search.tasks}.values():
            if not self.recipes[next(iter(self.search.tasks[row.place].values())).home].blueprint().takes_rate:
                raise row.arm.entry.error(
                    f"the optimiser of {row.arm.name} has a rate of its own, so learning_rates would change nothing. "
                    "Give it 'lr: $@settings.learning_rate', or leave the search out."
                )

    def _cell(self, row: _Row, seed: int, rate: float | None) -> Cell:
        cases = self._chosen[row.scale, row.split]
        if row.arm.given:
            task, cases = self._listed(self._given(row), row, "as given"), frozenset()
        else:
            task = self._run(row, seed, cases, row.split, {"learning_rate": rate} if rate else {})
            task = self._listed(task, row, f"seed {seed}", self.waits or bool(self.study.learning_rates and not rate))
        origin = row.arm.name, row.pretraining.name if row.pretraining else ""
        return Cell(row.name, *origin, row.scale, seed, row.split.fold, self.patients.count(cases), task)

    def _listed(self, task: Task, row: _Row, what: str, waits: bool = False) -> Task:
        """A task that ``waits`` for a length or a rate only holds its place."""
        if waits:
            self.recipes[home := f"{task.home}-waiting"] = self.recipes[task.home]
            return replace(task, home=home)
        fold = f", fold {row.split.fold}" if row.split.fold else ""
        return self.tasks.setdefault(task.folder, (f"{row.name} at {row.scale}{fold}, {what}", task))[1]

    def _from_scratch(self, arm: Arm, cases: Cases, **extra: Any) -> ArmRecipe:
        return self._recipes.from_scratch(arm, extra, self.data, self.sources.cases(cases))

    def _run(self, row: _Row, seed: int, training: Cases, test: _Test, more: Mapping[str, Any], mark: str = "") -> Task:
        pretraining, arm, cases = row.pretraining, row.arm, self.sources.cases(training)
        ending = f"{f'-fold{row.split.fold}' * bool(row.split.fold)}-seed{seed}"
        title, run_seed = f"{row.name}-{len(cases)}cases{mark}{ending}", seed
        if self.pairs_per_seed > 1:
            run_seed = fold_seed(seed, self.patients.splits.index(row.split))
        if pretraining is None:
            return self._task(self._completed(self._from_scratch(arm, training), row, more), run_seed, test, title)
        if isinstance(source := self._starts[pretraining.name, row.split], Path):
            recipe = self._recipes.tuning(arm, pretraining.tune, self.data, cases, read_record(source))
            task = self._task(self._completed(recipe, row, more), run_seed, test, title, file_digest(source / WEIGHTS))
            return replace(task, changes={**task.changes, "pretrained": str(source)})
        if pretraining.self_supervised:
            before = self._recipes.self_supervised(self._from_scratch(arm, training), pretraining.train, *source)
        else:
            before = self._recipes.from_scratch(arm, pretraining.train, *source)
        first = self._task(before, run_seed, frozenset(), f"{arm.name}-on-{pretraining.name}{ending}")
        if not self.waits:
            self.tasks.setdefault(first.folder, (f"pretraining {arm.name} on {pretraining.name}, seed {seed}", first))
        recipe = self._recipes.tuning(arm, pretraining.tune, self.data, cases, before)
        task = self._task(self._completed(recipe, row, more), run_seed, test, title, Path(first.home).name)
        return replace(task, changes={**task.changes, "pretrained": str(first.model)}, needs=first.home)

    def _completed(self, recipe: ArmRecipe, row: _Row, more: Mapping[str, Any]) -> ArmRecipe:
        """With ``more`` changes, and the row's unlabelled scans. A pretrained arm is not merely adapted to those."""
        folder, scans = self._unlabelled.get((row.arm.name, row.scale, row.split), (None, {}))
        if scans:
            more = {**more, "unlabelled": str(folder), "keep_plan": recipe.changes.get("keep_plan", False)}
        return replace(recipe, changes={**recipe.changes, **more}, unlabelled=scans)

    def _task(self, recipe: ArmRecipe, seed: int, test: _Test, title: str, weights: str = "") -> Task:
        built = self._recipes.built(recipe)
        home = self.earlier.home(recipe, seed, weights, built.training, f"{self.study.name}-{title}")
        self.recipes[str(home)] = recipe
        if not (is_begun := has_work(home)):  # an earlier release did not refuse them
            with recipe.arm.blamed():
                built.refuse_idle()
        is_own = recipe.arm.unlabelled and recipe.arm.unlabelled.is_mapping  # a run finds a folder's scans itself
        by_layer = not self.earlier.is_from_0_3(recipe, seed, weights)
        return Task(
            home=str(home),
            bundle=recipe.arm.bundle,
            dataset=str(recipe.data.settings.dataset_dir),
            changes={**({"weights_seed": 0} if by_layer else {}), **recipe.changes, "seed": seed},
            steps=built.length[0],
            keep_old=home in self.earlier.kept,
            scoring=f"{NUMERICS}:{digest(built.testing)}" if test else "",
            prediction=built.prediction,
            training=list(map(_item, recipe.cases)),
            planned_on=list(map(_item, recipe.planned_on)),
            unlabelled_cases=list(map(_item, recipe.unlabelled.values())) if is_own else [],
            begun_by_0_5=recipe.begun_by_0_5 and bool(is_own or not is_begun),  # one that is begun finds its rules
            **self._test_orders(test, recipe.changes),
        )

    def _given(self, row: _Row) -> Task:
        arm, given = row.arm, describe_given(row.arm, self.sources, row.split.test)
        changes = {**arm.changes, "tolerance_mm": self.analysis.tolerance_mm, "repair": self.study.train.get("repair")}
        return Task(
            home=str(self.runs / f"{folder_name(arm.name)}-given-{digest(given, changes)[:12]}"),
            bundle=str(arm.given) if arm.bundle else "",
            dataset=str(self.study.dataset),
            changes=changes,
            steps=0,
            scoring=f"{NUMERICS}:",
            training=[],
            given=given,
            **self._test_orders(row.split, changes),
        )

    def _test_orders(self, test: _Test, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of a task that say how it is tested."""
        sources, orders = self.sources, dict[str, Any](tubular=self.tubular, imports=self.imports)
        data = sources.test_data if isinstance(test, Split) else self.data
        cases = sources.test_cases(test) if isinstance(test, Split) else sources.cases(test)
        if not cases:
            return orders
        outside = [describe_outside(sources)] if data is not self.data else []
        key = test_name(data, cases, changes, self.tubular, *outside)
        return orders | {"test": list(map(_item, cases)), "test_key": key, "outside": dict(*outside)}


def _item(case: Case) -> dict[str, Any]:
    """Of the columns of ``cases.csv``, which may hold names, a run's orders get only what it reads."""
    columns = {name: value for name, value in case.columns.items() if name == "not_contoured"}
    if patient := case.columns.get("patient"):
        columns["patient"] = digest(patient)[:12]
    return replace(case, columns=columns).to_item()
