"""A config's cases, with labels or without: found, checked, and split into training and held-out ones."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..bundle.record import Record
from ..config.settings import Settings
from ..dataset.cases import NO_LABEL, Case, DataSet, describe
from ..dataset.channels import AS_STORED
from ..dataset.check import check_dataset, refuse_misread_table
from ..dataset.description import default_names
from ..dataset.layouts import find_cases
from ..dataset.split import (
    FOLDS,
    SPLITS,
    Fold,
    assign_folds,
    describe_file,
    patient_groups,
    read_splits,
    rotated,
    split_files,
    write_splits,
)
from ..dataset.survey import Surveyor
from ..errors import VoxmixError, some
from ..transforms.cache import default_cache_dir
from ..transforms.plan import Plan
from ..util.console import say
from ..util.files import digest
from ..util.names import are_reordered, channel_key, plain

Items = Sequence[Mapping[str, Any]]


class Cohort:
    """Building this reads nothing, and its lists are empty while the data are missing or faulty.

    That lets MONAI's checks build every id. A run calls :meth:`require` first, which says what is wrong.
    """

    folds, labelled = FOLDS, True

    def __init__(self, settings: Settings, pretrained: Record | None = None) -> None:
        self.settings = settings
        self.cache_dir = settings.cache_dir or default_cache_dir()
        self.surveyor = Surveyor(settings.repair)
        self.pretraining_hashes = set(pretrained.scan_hashes if pretrained else ())
        self._is_copy = False

    @property
    def split(self) -> list[Fold]:
        """Every fold: those of ``splits``, or else voxmix's own."""
        return [] if isinstance(self._split, VoxmixError) else self._split

    @property
    def training(self) -> Items:
        return self._items(self._fold(self.settings.fold).train)

    @property
    def held_out(self) -> Items:
        return self.held_out_of(self.settings.fold)

    def held_out_of(self, fold: int | str) -> Items:
        """A fold's cases, less the patients that the pretrained weights have seen."""
        return self._items(self._fold(fold).val & {item["case"] for item in self.unseen(self.pretraining_hashes)})

    @property
    def kept_from_training(self) -> Items:
        """The fold's cases, whether they are scored or not."""
        return self._items(self._fold(self.settings.fold).val)

    def use_cache(self) -> None:
        """From here on, what is learnt about the files is kept on disk."""
        self.surveyor.folder = self.cache_dir

    def require(self) -> DataSet:
        """The checked data set."""
        self.use_cache()
        if isinstance(self._checked, VoxmixError):
            raise self._checked
        if isinstance(self._split, VoxmixError):
            raise self._split
        return self._checked

    def for_fold(self, fold: int) -> "Cohort":
        """The same cases with another fold held out. They are not checked again, and no warning is repeated."""
        self.require()
        other = copy.copy(self)
        other.settings, other._is_copy = self.settings.changed(fold=fold), True
        return other

    def require_fold(self) -> None:
        fold, given = self.settings.fold, self._given
        count = len(self.split) if given and self.require() else self.folds
        if isinstance(fold, int) and fold >= count:
            source = f", for {given} has {count} fold(s)" * bool(given)
            raise VoxmixError(
                f"the setting fold is {fold}. It must be from 0 to {count - 1}, or 'all' or 'each'{source}."
            )

    def require_split(self) -> None:
        cases, fold, given = self.require().cases, self.settings.fold, self._given
        for number in range(len(self.split)) if fold == "each" else [fold]:
            train, val = self._fold(number)
            if not train or not (val or number == "all"):
                few = f"{self.settings.dataset_dir}: {len(self._groups(self.require()))} patient(s) are too few"
                cause = f"{few} to hold out fold {number} of {self.folds}"
                cause = f"{given}: fold {number} holds out no case" if given else cause
                raise VoxmixError(f"{cause}. Add cases, or pass --fold all to train on everything.")
        train, val = self._fold(fold)
        if seen := len(val) - len(self.held_out):
            say(f"note: {seen} held-out case(s) will not be scored, because the pretraining had those patients.")
        if not self._is_copy and (unused := [case.name for case in cases if case.name not in train | val]):
            say(f"warning: {given} leaves out {len(unused)} case(s), which will not be used: {some(unused)}.")

    def require_clear_table(self) -> None:
        if not isinstance(self._checked, VoxmixError):
            refuse_misread_table(self._checked.cases)

    def mention_other_splits(self) -> None:
        """Say so if the data set brings folds that this run does not go by."""
        folder = self.settings.dataset_dir
        for path in split_files(folder, self.require().cases) if folder and not self._is_copy else ():
            if not (self._given and self._given.samefile(path)):
                remedy = f"To go by it, pass --splits {path}" if self.labelled else "Self-supervision takes no split."
                say(f"warning: {describe_file(path)} is NOT used. {remedy}")

    def write_split(self, out: Path) -> None:
        """Leave the folds in a run's folder, unless they were read from that very file."""
        if not self.reads_split_in(out):
            write_splits(out / SPLITS, [self._fold("all")] if self.settings.fold == "all" else self.split)

    def reads_split_in(self, out: Path) -> bool:
        return self._given is not None and self._given.resolve() == (out / SPLITS).resolve()

    def training_key(self) -> str:
        """A hash of the folds and of their cases' files."""
        files = [survey.files_hash for survey in self.surveyor.all(self.require().cases)]
        return digest([list(map(sorted, fold)) for fold in self.split], files)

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
        present = {organ.value for survey in self.surveyor.all(dataset.cases) for organ in survey.organs}
        clashes = [
            f"{value} is unknown to the model" for value in sorted(present - declared.keys() - plan.labels.keys())
        ]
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
        given, wanted = (list(map(channel_key, names)) for names in (dataset.description.channels, plan.channels))
        reordered = are_reordered(dataset.description.channels, plan.channels)
        if reordered or (given and [name == "ct" for name in given] != [name == "ct" for name in wanted]):
            raise VoxmixError(
                f"{self.settings.dataset_dir}: its channels are {some(dataset.description.channels)}, but the model "
                f"takes {some(plan.channels)}. Give the same channels in the same order."
            )
        if any(unit == AS_STORED and suv for unit, suv in zip(dataset.description.units, plan.takes_suv, strict=False)):
            raise VoxmixError(f"{self.settings.dataset_dir}: its PET is not in SUV, as the model's is. Import it so.")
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
        if self.settings.unlabelled or self.settings.keep_plan:  # an evaluation too has no use for their labels
            without = [finding for finding in findings if NO_LABEL in finding.message]
            findings = [finding for finding in findings if finding not in without]
            scans, folder = self.settings.unlabelled, self.settings.dataset_dir
            if scans and folder and not scans.resolve().is_relative_to(folder.resolve()):  # so nothing uses them
                findings += [replace(finding, grade="warning") for finding in without]
        if errors := [finding for finding in findings if finding.grade == "error"]:
            raise VoxmixError(f"{name}: the data check found {len(errors)} error(s).\n{describe(errors, 10)}")
        if findings:
            say(describe(findings, 10))
        return dataset

    def _groups(self, dataset: DataSet) -> list[list[Case]]:
        return patient_groups(dataset.cases, [self.surveyor(case).scan_hash for case in dataset.cases])

    @cached_property
    def _given(self) -> Path | None:
        """The file of ``splits``. One that is not in the working directory may be in the data set."""
        path, folder = self.settings.splits, self.settings.dataset_dir
        return folder / path if path and folder and not path.exists() and (folder / path).exists() else path

    @cached_property
    def _split(self) -> list[Fold] | VoxmixError:
        if isinstance(self._checked, VoxmixError):
            return self._checked
        cases = self._checked.cases
        hashes = [self.surveyor(case).scan_hash for case in cases]
        if self._given:
            try:
                return read_splits(self._given, cases, hashes, self.settings.fold)
            except VoxmixError as error:
                return error
        folds = assign_folds(cases, hashes, self.folds)
        return rotated([[name for name in folds if folds[name] == number] for number in sorted({*folds.values()})])

    def _fold(self, fold: int | str) -> Fold:
        """For ``all``, and for a fold that there are too few patients for, nothing is held out."""
        if isinstance(fold, int) and fold < len(self.split):
            return self.split[fold]
        return Fold(frozenset(name for split in self.split for name in split.train | split.val), frozenset())

    def _items(self, names: Collection[str]) -> Items:
        cases = () if isinstance(self._checked, VoxmixError) else self._checked.cases
        return [case.to_item() for case in cases if case.name in names]


class NoCases(Cohort):
    """The labelled cases of a run that adapts a trained bundle to unlabelled scans alone."""

    def require_split(self) -> None:
        pass

    def mention_other_splits(self) -> None:
        pass

    @cached_property
    def _checked(self) -> DataSet:
        return DataSet(())

    def dataset_of(self, items: Items) -> DataSet:
        return super().dataset_of(items) if items else self._checked

    def require_fold(self) -> None:
        if self.settings.fold == "each":
            raise VoxmixError("without labelled cases there are no folds. Leave --fold out.")
