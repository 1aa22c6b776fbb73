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
from .analysis.outcome import RateTrial
from .arms import Arm
from .given import describe_given
from .patients import Cases, Split
from .recipes import ArmRecipe, Recipes
from .reuse import EarlierRuns, fold_seed, folder_name, has_work, test_name
from .sources import Sources
from .spec import Pretraining, Study
from .task import Task

#: The share of a scale's patients on which the rates are scored.
SET_ASIDE = 0.2
#: An arm, a scale and a fold.
Place = tuple[str, str, str]


class RateSearch:
    """Every place tries the same rates, for the study's own length of training."""

    def __init__(self) -> None:
        self.tasks: dict[Place, dict[float, Task]] = {}

    def add(self, place: Place, rate: float, task: Task) -> None:
        self.tasks.setdefault(place, {})[rate] = task

    def chosen(self) -> dict[Place, float]:
        """The best rate wherever all have been tried. A run that failed, as one at too high a rate may, has lost."""
        found = {}
        for place, tasks in self.tasks.items():
            scores = {rate: dice for rate, task in tasks.items() if (dice := task.dice) is not None}
            if scores and all(task.done or task.error for task in tasks.values()):
                found[place] = max(scores, key=scores.__getitem__)
        return found

    def trials(self) -> list[RateTrial]:
        best = self.chosen()
        return [
            RateTrial(
                arm=arm,
                scale=scale,
                fold=fold,
                rate=rate,
                dice=task.dice,
                chosen=best.get((arm, scale, fold)) == rate,
                error=task.error,
            )
            for (arm, scale, fold), tasks in self.tasks.items()
            for rate, task in tasks.items()
        ]


MAX_RUNS = 10_000
#: A study that adds seeds first tests on this many pairs of runs.
_FIRST_LOOK = 3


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
    def place(self) -> tuple[str, str, str]:
        return self.name, self.scale, self.split.fold


class Matrix:
    """Building this reads the data and writes only to the cache. The runs' folders will be under ``runs``.

    Attributes:
        tasks: every distinct task that is called for so far, with a name for it, each pretraining before its runs.
        recipes: what each task's folder is trained from.
        pairs_per_seed: the replicates that a seed gives: one, or one for each fold.
    """

    def __init__(self, study: Study, runs: Path, keep_old: bool = False, retrain: bool = False) -> None:
        self.study, self.runs = study, runs.absolute()
        self.imports = list(dict.fromkeys([str(study.folder), str(Path.cwd())]))
        sys.path += [folder for folder in self.imports if folder not in sys.path]
        self._sources = sources = Sources(study)
        self.data, self.patients, self.notes, self.organs = (
            sources.data,
            sources.patients,
            sources.notes,
            sources.organs,
        )
        listed = study.entries["tubular"].items() if "tubular" in study.entries else ()
        self.tubular = list(dict.fromkeys(item.choice("organ", self.organs.rows.values()) for item in listed))
        self.tasks: dict[Path, tuple[str, Task]] = {}
        self.recipes: dict[str, ArmRecipe] = {}
        self.earlier, self.search = EarlierRuns(self.runs, keep_old, retrain), RateSearch()
        self._recipes, self._placed = Recipes(study), dict[tuple[Any, ...], Cell]()
        self._lay_out()
        self.pairs_per_seed = 1 if self._folds_share_seeds() else len(self.patients.splits)
        first = min(math.ceil(_FIRST_LOOK / self.pairs_per_seed), len(study.seeds))
        looks = range(first, len(study.seeds) + 1) if study.until_decided else ()
        self.analysis = replace(study.analysis, tubular=self.tubular, looks=tuple(looks))
        self._seeds = {row.place[:2]: first if looks else len(study.seeds) for row in self._rows}
        self._plan_search()
        self.grow({})

    def grow(self, seeds: Mapping[tuple[str, str], int]) -> bool:
        """Give each (arm, scale) at least so many ``seeds``, and its rate once that is chosen. True if runs are new."""
        self._seeds |= {key: max(count, self._seeds[key]) for key, count in seeds.items()}
        rates, before = self.search.chosen(), len(self._placed)
        # Seed by seed, so that a study that is under way already has a whole first answer.
        wanted = {
            (row.place, seed, rates.get(row.place)): row
            for (at, seed), row in itertools.product(enumerate(self.study.seeds), self._rows)
            if at < (1 if row.arm.given else self._seeds[row.place[:2]])
        }
        for key in progress([key for key in wanted if key not in self._placed], "planning", unit="run"):
            self._placed[key] = self._cell(wanted[key], *key[1:])
        self.cells = [self._placed[key] for key in wanted]
        self.earlier.require_decision()
        return len(self._placed) > before

    def _lay_out(self) -> None:
        study, splits, sources = self.study, self.patients.splits, self._sources
        self._chosen = {(scale, split): sources.scale(scale, split) for scale in study.scales for split in splits}
        self._starts = {
            (pretraining.name, split): sources.pretraining(pretraining, split)
            for pretraining in study.pretrainings
            for split in splits
        }
        self._rows = [
            _Row(pretraining, study.arms[arm], scale, split)
            for pretraining in (None, *study.pretrainings)
            for scale, split, arm in itertools.product(
                (pretraining or study).scales, splits, (pretraining or study).arms
            )
        ]
        if (total := len(self._rows) * (len(study.seeds) + len(study.learning_rates))) > MAX_RUNS:
            raise VoxmixError(f"{study.path}: asks for {total:,} runs, past the limit of {MAX_RUNS:,}. Split it up.")
        self._recipes.refuse_unfair(self.data, sources.cases(self._chosen[next(iter(study.scales)), splits[0]]))

    def _folds_share_seeds(self) -> bool:
        """Whether voxmix 0.3 began this study. It gave all folds the same seed, so they are not replicates."""
        later = [
            row for row in self._rows if row.split != self.patients.splits[0] and not (row.arm.given or row.pretraining)
        ]
        return any(
            self.earlier.is_from_0_3(self._from_scratch(row, self._chosen[row.scale, row.split]), seed)
            for row, seed in itertools.product(later, self.study.seeds)
        )

    def _plan_search(self) -> None:
        for row, rate in itertools.product(self._rows, self.study.learning_rates):
            if not row.arm.given:
                pool, seed = self._chosen[row.scale, row.split], self.study.seeds[0]
                if (aside := self.patients.set_aside(pool, SET_ASIDE)) == pool:
                    raise self.study.entries["learning_rates"].error(
                        f"the scale {row.scale} has one patient, so none can be set aside to choose a rate. Remove one."
                    )
                task = self._run(row, seed, pool - aside, aside, {"learning_rate": rate}, f"-rate{rate:g}")
                self.search.add(row.place, rate, self._listed(task, row, f"trying the rate {rate:g}"))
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
            task = self._run(row, seed, cases, row.split.test, {"learning_rate": rate} if rate else {})
            if self.study.learning_rates and not rate:  # it holds its place until the search has ended
                self.recipes[home := f"{task.home}-waiting"] = self.recipes[task.home]
                task = replace(task, home=home)
            else:
                task = self._listed(task, row, f"seed {seed}")
        origin = row.arm.name, row.pretraining.name if row.pretraining else ""
        return Cell(row.name, *origin, row.scale, seed, row.split.fold, self.patients.count(cases), task)

    def _listed(self, task: Task, row: _Row, what: str) -> Task:
        fold = f", fold {row.split.fold}" if row.split.fold else ""
        return self.tasks.setdefault(task.folder, (f"{row.name} at {row.scale}{fold}, {what}", task))[1]

    def _from_scratch(self, row: _Row, cases: Cases) -> ArmRecipe:
        return self._recipes.from_scratch(row.arm, {}, self.data, self._sources.cases(cases))

    def _run(self, row: _Row, seed: int, training: Cases, test: Cases, more: Mapping[str, Any], mark: str = "") -> Task:
        pretraining, arm, cases = row.pretraining, row.arm, self._sources.cases(training)
        ending = f"{f'-fold{row.split.fold}' * bool(row.split.fold)}-seed{seed}"
        title, run_seed = f"{row.name}-{len(cases)}cases{mark}{ending}", seed
        if self.pairs_per_seed > 1:
            run_seed = fold_seed(seed, self.patients.splits.index(row.split))
        if pretraining is None:
            return self._task(self._from_scratch(row, training), more, run_seed, test, title)
        if isinstance(source := self._starts[pretraining.name, row.split], Path):
            recipe = self._recipes.tuning(arm, pretraining.tune, self.data, cases, read_record(source))
            task, start, needs = (
                self._task(recipe, more, run_seed, test, title, file_digest(source / WEIGHTS)),
                source,
                None,
            )
        else:
            if pretraining.self_supervised:
                before = self._recipes.self_supervised(self._from_scratch(row, training), pretraining.train, *source)
            else:
                before = self._recipes.from_scratch(arm, pretraining.train, *source)
            first = self._task(before, {}, run_seed, frozenset(), f"{arm.name}-on-{pretraining.name}{ending}")
            self.tasks.setdefault(first.folder, (f"pretraining {arm.name} on {pretraining.name}, seed {seed}", first))
            recipe = self._recipes.tuning(arm, pretraining.tune, self.data, cases, before)
            task, start, needs = (
                self._task(recipe, more, run_seed, test, title, Path(first.home).name),
                first.model,
                first.home,
            )
        return replace(task, changes={**task.changes, "pretrained": str(start)}, needs=needs)

    def _task(
        self, recipe: ArmRecipe, more: Mapping[str, Any], seed: int, test: Cases, title: str, weights: str = ""
    ) -> Task:
        recipe = replace(recipe, changes={**recipe.changes, **more}) if more else recipe
        built, tested = self._recipes.built(recipe), self._sources.cases(test)
        home = str(self.earlier.home(recipe, seed, weights, built.training, title))
        self.recipes[home] = recipe
        if not has_work(Path(home)):  # an earlier release did not refuse them
            with recipe.arm.blamed():
                built.refuse_idle()
        by_layer = not self.earlier.is_from_0_3(recipe, seed, weights)
        return Task(
            home=home,
            bundle=recipe.arm.bundle,
            dataset=str(recipe.data.settings.dataset_dir),
            changes={**({"weights_seed": 0} if by_layer else {}), **recipe.changes, "seed": seed},
            steps=built.length[0],
            keep_old=Path(home) in self.earlier.kept,
            scoring=f"{NUMERICS}:{digest(built.testing)}" if tested else "",
            prediction=built.prediction,
            training=list(map(_item, recipe.cases)),
            test=list(map(_item, tested)),
            test_key=test_name(recipe, tested, self.tubular) if tested else "pretraining",
            tubular=self.tubular,
            imports=self.imports,
        )

    def _given(self, row: _Row) -> Task:
        arm, tested = row.arm, self._sources.cases(row.split.test)
        given = describe_given(arm, self.data, self.organs, self.patients, row.split.test)
        changes = {**arm.changes, "tolerance_mm": self.analysis.tolerance_mm, "repair": self.study.train.get("repair")}
        return Task(
            home=str(self.runs / f"{folder_name(arm.name)}-given-{digest(given, changes)[:12]}"),
            bundle=str(arm.given) if arm.bundle else "",
            dataset=str(self.study.dataset),
            changes=changes,
            steps=0,
            scoring=f"{NUMERICS}:",
            training=[],
            test=list(map(_item, tested)),
            test_key=test_name(ArmRecipe(arm, changes, self.data, []), tested, self.tubular),
            tubular=self.tubular,
            imports=self.imports,
            given=given,
        )


def _item(case: Case) -> dict[str, Any]:
    """Of the columns of ``cases.csv``, which may hold names, a run's orders get only what it reads."""
    columns = {name: value for name, value in case.columns.items() if name == "not_contoured"}
    if patient := case.columns.get("patient"):
        columns["patient"] = digest(patient)[:12]
    return replace(case, columns=columns).to_item()
