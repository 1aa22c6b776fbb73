"""From a study and its data to the matrix of runs. All that can be refused is refused here, before any training."""

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..bundle.catalog import WEIGHTS, find_trained, shipped, train_config
from ..bundle.cohort import Cohort
from ..bundle.pack import OWN_CODE
from ..bundle.record import read_record
from ..bundle.settings import ARCHITECTURE, PREDICTION, Settings
from ..bundle.variants import VARIANTS
from ..console import progress
from ..data.cases import Case
from ..data.check import label_names
from ..errors import VoxmixError, some
from ..files import digest, file_digest
from .arms import Arm
from .entries import Entry
from .network import Blueprint, with_channels
from .patients import Cases, Patients, Split
from .spec import Pretraining, Study, with_changes
from .task import RUN_FORMAT, Task

MAX_RUNS = 10_000
#: Settings that change the scores but not the weights, and those that change neither.
_OF_THE_TEST = {*PREDICTION, "tolerance_mm"}
_FREE = {"cache_dir", "checkpoint_minutes", "num_workers", "checkpointing", "compile"}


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


@dataclass(frozen=True)
class Recipe:
    """An arm on a list of cases, with its widths solved: all of a run but the seed."""

    arm: Arm
    changes: Mapping[str, Any]
    data: Cohort
    cases: Sequence[Case]

    def blueprint(self) -> Blueprint:
        return Blueprint(self.arm.bundle, self.changes, self.data, [case.to_item() for case in self.cases])


class Matrix:
    """Building this reads the data and writes only to the cache. The runs' folders will be under ``runs``.

    Attributes:
        tasks: every distinct task with a name for it, each pretraining before the runs that need it.
        recipes: what each task's folder is trained from.
    """

    def __init__(self, study: Study, runs: Path) -> None:
        self.study, self.runs = study, runs.absolute()
        self.imports = list(dict.fromkeys([str(study.folder), str(Path.cwd())]))
        sys.path += [folder for folder in self.imports if folder not in sys.path]
        self._cohorts: dict[Path, Cohort] = {}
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
        self._solved: dict[str, Recipe] = {}
        self._steps: dict[str, tuple[int, int]] = {}
        self._fill()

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
        self._refuse_unequal_lengths(self._cases(chosen[next(iter(study.scales)), splits[0]]))
        # Seed by seed, so that a study that is under way already has a whole first answer.
        for seed, (one, arm, scale, split) in progress(
            list(itertools.product(study.seeds, rows)), "planning", unit="run"
        ):
            cases, name = self._cases(chosen[scale, split]), one.arm(arm.name) if one else arm.name
            if one is None:
                task = self._task(self._recipe(arm, {}, self.data, cases), seed, split.test)
            else:
                task = self._tuning(one, arm, sources[one.name, split], cases, seed, split.test)
            fold = f", fold {split.fold}" if split.fold else ""
            task = self.tasks.setdefault(task.folder, (f"{name} at {scale}{fold}, seed {seed}", task))[1]
            count = self.patients.count(chosen[scale, split])
            self.cells.append(Cell(name, arm.name, one.name if one else "", scale, seed, split.fold, count, task))

    def _cohort(self, folder: Path, entry: Entry | None) -> Cohort:
        if folder not in self._cohorts:
            if entry and not folder.is_dir():
                raise entry.error(f"{folder} is not a folder. Give a path from this file's folder, or pass --dataset.")
            local: dict[str, Any] = {name: self.study.train.get(name) for name in ("repair", "cache_dir")}
            self._cohorts[folder] = Cohort(Settings(dataset_dir=folder, fold="all", **local))
        return self._cohorts[folder]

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

    def _source(self, one: Pretraining, split: Split) -> Path | tuple[Cohort, Sequence[Case]]:
        """A pretraining's trained bundle or its cases, once they are known to be clear of the test patients."""
        what = f"the pretraining {one.name}"
        if one.source == "data":
            names = self.patients.training(one.entry, split, what)
            for scale in one.scales:
                if names & self.patients.training(self.study.scales[scale], split, ""):
                    self._note(f"The pretraining {one.name} and the scale {scale} share patients.")
            return self.data, self._cases(names)
        path = self.study.folder / Path(one.entry.text()).expanduser()
        if one.source == "dataset":
            other = self._cohort(path, one.entry)
            scans = [(case, other.surveyor(case).scan_hash) for case in other.require().cases]
            self.patients.refuse_leaks(one.entry, what, scans, split.test, foreign=True)
            return other, other.require().cases
        with _blame(one.entry, what):
            bundle = find_trained(path if path.exists() else one.entry.text()).absolute()
        self.patients.refuse_leaks(
            one.entry, what, [(None, scan) for scan in read_record(bundle).scan_hashes], split.test
        )
        return bundle

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _changes(self, arm: Arm, extra: Mapping[str, Any]) -> dict[str, Any]:
        """The study's settings, less those that this arm's bundle has no use for; then its own; then ``extra``."""
        config = train_config(arm.bundle)
        unused = {*ARCHITECTURE, "beta2"} - config.keys()
        common, last = ({k: v for k, v in part.items() if k not in unused} for part in (self.study.train, extra))
        return with_channels(with_changes(with_changes(common, arm.changes), last))

    def _refuse_unequal_lengths(self, cases: Sequence[Case]) -> None:
        baseline = self.study.arms[self.study.analysis.baseline]
        wanted = self._length(Recipe(baseline, self._changes(baseline, {}), self.data, cases))
        for arm in self.study.arms.values():
            if (own := self._length(Recipe(arm, self._changes(arm, {}), self.data, cases))) != wanted:
                raise arm.entry.error(
                    f"{arm.name} would take {own[0]} steps of {own[1]} patches, and the baseline {wanted[0]} of "
                    f"{wanted[1]}. Give max_steps and batch_size under 'train'."
                )

    def _length(self, recipe: Recipe) -> tuple[int, int]:
        """The steps and the batch size. The first call for an arm also shows that its network can be built."""
        if (key := digest(recipe.arm.bundle, recipe.changes)) not in self._steps:
            with _blame(recipe.arm.entry, f"the arm {recipe.arm.name}"):
                blueprint = recipe.blueprint()
                if not blueprint.parameters:
                    raise VoxmixError("its network has no parameters to train. Check its _target_.")
                self._steps[key] = blueprint.steps, blueprint.settings.batch_size
        return self._steps[key]

    def _recipe(self, arm: Arm, extra: Mapping[str, Any], data: Cohort, cases: Sequence[Case]) -> Recipe:
        key = digest(arm.name, extra, [case.label for case in cases])
        if key not in self._solved:
            recipe, baseline = Recipe(arm, self._changes(arm, extra), data, cases), self.study.analysis.baseline
            target, strict = 0, arm.match and arm.name != baseline
            if strict:
                target = self._recipe(self.study.arms[baseline], extra, data, cases).blueprint().parameters
            elif ratio := self._ratio(arm, recipe.changes):
                plain = replace(arm, bundle="transformer", changes={})
                target = round(ratio * Recipe(plain, self._changes(plain, extra), data, cases).blueprint().parameters)
            if target:
                with _blame(arm.entry, f"the arm {arm.name}"):
                    widths = recipe.blueprint().matched(target, strict)
                kept = {k: v for k, v in recipe.changes.items() if not (widths and k == "parameter_ratio")}
                recipe = replace(recipe, changes=kept | widths)
            self._solved[key] = recipe
        return self._solved[key]

    @staticmethod
    def _ratio(arm: Arm, changes: Mapping[str, Any]) -> float:
        """A variant's size relative to ``transformer``, where a width given to all arms would otherwise erase it."""
        sizes = {"width", "embed_width", "parameter_ratio"}
        if arm.bundle in VARIANTS and changes.keys() & sizes and not arm.changes.keys() & sizes:
            return VARIANTS[arm.bundle].cpu.get("parameter_ratio", 0)
        return 0

    def _tuning(
        self,
        one: Pretraining,
        arm: Arm,
        source: Path | tuple[Cohort, Sequence[Case]],
        cases: Sequence[Case],
        seed: int,
        test: Cases,
    ) -> Task:
        changes, needs = self._changes(arm, one.tune), None
        if isinstance(source, Path):
            weights, start = file_digest(source / WEIGHTS), source
            variant = train_config(arm.bundle)["variant"]
            if (trained := read_record(source).variant) != variant:
                raise one.entry.error(f"{source} is a {trained}, so {arm.name} cannot start from it. List its 'arms'.")
        else:
            recipe = self._recipe(arm, one.train, *source)
            first = self._task(recipe, seed, frozenset())
            self.tasks.setdefault(first.folder, (f"pretraining {arm.name} on {one.name}, seed {seed}", first))
            weights, start, needs = Path(first.home).name, first.model, first.home
            changes |= {name: value for name, value in recipe.changes.items() if name.startswith("network_def")}
        # The architecture comes with the weights.
        changes = {name: value for name, value in changes.items() if name not in ARCHITECTURE.keys() - {"drop_path"}}
        task = self._task(Recipe(arm, changes, self.data, cases), seed, test, weights)
        return replace(task, changes={**task.changes, "pretrained": str(start)}, needs=needs)

    def _task(self, recipe: Recipe, seed: int, test: Cases, weights: str = "") -> Task:
        changes, bundle, description = recipe.changes, recipe.arm.bundle, recipe.data.require().description
        deciding = {name: value for name, value in changes.items() if name not in _FREE | _OF_THE_TEST}
        if changes.get("search") in ("fast", "located"):  # only then is a locator trained
            deciding["locator"] = True
        code = self._own_code(bundle, changes)
        data = [self._fingerprint(recipe.data, case) for case in recipe.cases], description.labels, description.channels
        key = digest(RUN_FORMAT, bundle if bundle in shipped() else "", deciding, code, data, seed, weights)
        name = bundle if bundle in shipped() else "own"
        home = str(self.runs / f"{name}-{len(recipe.cases)}cases-seed{seed}-{key[:12]}")
        self.recipes[home] = recipe
        tested = self._cases(test)
        scoring = {name: value for name, value in changes.items() if name in _OF_THE_TEST}
        test_key = digest([(case.name, self._fingerprint(self.data, case)) for case in tested], scoring, self.tubular)
        return Task(
            home=home,
            bundle=bundle,
            dataset=str(recipe.data.settings.dataset_dir),
            changes={**changes, "seed": seed},
            steps=self._length(recipe)[0],
            training=[case.to_item() for case in recipe.cases],
            test=[case.to_item() for case in tested],
            test_key=f"test-{test_key[:12]}" if tested else "pretraining",
            tubular=self.tubular,
            imports=self.imports,
        )

    @staticmethod
    def _fingerprint(data: Cohort, case: Case) -> list[Any]:
        survey = data.surveyor(case)
        geometry = [round(side, 3) for side in survey.spacing]
        return [survey.scan_hash, survey.label_hash, geometry, case.columns.get("not_contoured", "")]

    def _own_code(self, bundle: str, changes: Mapping[str, Any]) -> list[str]:
        """Hashes of the user's own bundle and of the modules that ``_target_`` names, so that an edit trains anew."""
        folder = Path(bundle)
        files = [] if bundle in shipped() else [folder / "configs" / "train.json", *sorted(folder.glob(OWN_CODE))]
        for target in _targets(changes):
            module = sys.modules.get(target.rpartition(".")[0])
            file = Path(getattr(module, "__file__", None) or "/")
            installed = file.is_relative_to(sys.prefix) or target.startswith("voxmix.")
            if not installed and any(map(file.is_relative_to, self.imports)):
                files.append(file)
        return list(map(file_digest, files))


def _targets(node: Any) -> Iterator[str]:
    if isinstance(node, Mapping) and isinstance(target := node.get("_target_"), str):
        yield target
    for child in node.values() if isinstance(node, Mapping) else node if isinstance(node, list) else ():
        yield from _targets(child)


@contextmanager
def _blame(entry: Entry, what: str) -> Iterator[None]:
    try:
        yield
    except VoxmixError as error:
        raise entry.error(f"{what}: {error}") from error
