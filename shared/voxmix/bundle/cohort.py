"""A config's labelled cases: found, checked, and split into training and held-out ones."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ..console import say
from ..data.cache import default_cache_dir
from ..data.cases import Case, DataSet, find_cases
from ..data.check import check_dataset
from ..data.description import default_names, plain
from ..data.findings import describe
from ..data.plan import Plan
from ..data.split import FOLDS, assign_folds, patient_groups
from ..data.survey import Surveyor
from ..errors import VoxmixError, some
from .settings import Settings

Items = Sequence[Mapping[str, Any]]


class Cohort:
    """Building this reads nothing, and its lists are empty while the data are missing or faulty.

    That lets MONAI's checks build every id. A run calls :meth:`require` first, which says what is wrong.
    """

    folds, labelled = FOLDS, True

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cache_dir = settings.cache_dir or default_cache_dir()
        self.surveyor = Surveyor(settings.repair)

    @property
    def training(self) -> Items:
        return self._fold(held_out=False)

    @property
    def held_out(self) -> Items:
        """The fold's cases, less the patients that the pretrained weights have seen."""
        fresh = {item["case"] for item in self.unseen(self.pretraining_hashes)}
        return [item for item in self._fold(held_out=True) if item["case"] in fresh]

    @cached_property
    def pretraining_hashes(self) -> set[str]:
        return set(record.scan_hashes) if (record := self.settings.pretraining) else set()

    def use_cache(self) -> None:
        """From here on, what is learnt about the files is kept on disk."""
        self.surveyor.folder = self.cache_dir

    def require(self) -> DataSet:
        """The checked data set."""
        self.use_cache()
        if isinstance(self._checked, VoxmixError):
            raise self._checked
        return self._checked

    def require_split(self) -> None:
        patients = len(self._groups(self.require()))
        if not self.training or not (self._fold(held_out=True) or self.settings.fold == "all"):
            raise VoxmixError(
                f"{self.settings.dataset_dir}: {patients} patient(s) are too few to hold out fold {self.settings.fold} "
                f"of {self.folds}. Add cases, or pass --fold all to train on everything."
            )
        if seen := len(self._fold(held_out=True)) - len(self.held_out):
            say(f"note: {seen} held-out case(s) will not be scored, because the pretraining had those patients.")

    def dataset_of(self, items: Items) -> DataSet:
        """The checked data set of a data list, which may be one that a program put in the config itself."""
        cases = tuple(map(Case.from_item, items))
        if isinstance(self._checked, VoxmixError):
            return self._check(DataSet(cases), "the data list")
        dataset = DataSet(cases, self._checked.description)
        known = {(case.images, case.label, case.ignore) for case in self._checked.cases}
        checked = all((case.images, case.label, case.ignore) in known for case in cases)
        return dataset if checked else self._check(dataset, "the data list")

    def unseen(self, scan_hashes: Collection[str]) -> Items:
        """The cases of the patients none of whose scans is among ``scan_hashes``."""
        if isinstance(self._checked, VoxmixError):
            return []
        groups = self._groups(self._checked)
        fresh = [group for group in groups if all(self.surveyor(case).scan_hash not in scan_hashes for case in group)]
        return [case.to_item() for case in sorted((case for group in fresh for case in group), key=lambda c: c.name)]

    def require_fit(self, dataset: DataSet, plan: Plan) -> None:
        """Refuse data whose label values or channels mean something else than they do in a trained bundle's plan."""
        declared, unnamed = dataset.description.labels, plan.labels == default_names(plan.label_values)
        found = {organ.value for survey in self.surveyor.all(dataset.cases) for organ in survey.organs}
        clashes = [f"{value} is unknown to the model" for value in sorted(found - declared.keys() - plan.labels.keys())]
        clashes += [
            f"{value} is '{declared.get(value, 'undeclared')}' here and '{name}' in the model"
            for value, name in plan.labels.items()
            if declared and not unnamed and plain(declared.get(value)) != plain(name)
        ]
        if clashes:
            raise VoxmixError(
                f"{self.settings.dataset_dir or 'the data list'}: its labels are not the model's: {some(clashes, 3)}. "
                "Give the organs the same values and names in the label files and in dataset.json."
            )
        given, wanted = ([plain(name) for name in names] for names in (dataset.description.channels, plan.channels))
        reordered = given != wanted and sorted(given) == sorted(wanted)
        if reordered or (given and [name == "ct" for name in given] != [name == "ct" for name in wanted]):
            raise VoxmixError(
                f"{self.settings.dataset_dir}: its channels are {some(dataset.description.channels)}, but the model "
                f"takes {some(plan.channels)}. Give the same channels in the same order."
            )
        if extra := [name for value, name in declared.items() if value not in plan.labels]:
            say(f"note: {some(extra)} will be ignored, being unknown to the model.")

    @cached_property
    def _checked(self) -> DataSet | VoxmixError:
        if self.settings.dataset_dir is None:
            return VoxmixError("no data set was given. Pass --dataset_dir.")
        try:
            return self._check(self._find(self.settings.dataset_dir), self.settings.dataset_dir)
        except VoxmixError as error:
            return error

    def _find(self, folder: Path) -> DataSet:
        return find_cases(folder)

    def _check(self, dataset: DataSet, name: object) -> DataSet:
        findings = check_dataset(dataset, self.surveyor, self.labelled)
        if errors := [finding for finding in findings if finding.grade == "error"]:
            raise VoxmixError(f"{name}: the data check found {len(errors)} error(s).\n{describe(errors, 10)}")
        if findings:
            say(describe(findings, 10))
        return dataset

    def _groups(self, dataset: DataSet) -> list[list[Case]]:
        return patient_groups(dataset.cases, [self.surveyor(case).scan_hash for case in dataset.cases])

    def _fold(self, held_out: bool) -> Items:
        if isinstance(self._checked, VoxmixError):
            return []
        cases = self._checked.cases
        folds = assign_folds(cases, [self.surveyor(case).scan_hash for case in cases], self.folds)
        return [case.to_item() for case in cases if (folds[case.name] == self.settings.fold) == held_out]
