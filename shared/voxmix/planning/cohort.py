"""A config's cases, with labels or without: found, checked, and split into training and held-out ones."""

import copy
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..bundle.record import Record
from ..config.settings import Settings
from ..dataset.cases import Case, DataSet, Finding, describe, take_row
from ..dataset.channels import AS_STORED, SUV
from ..dataset.check import check_dataset, refuse_misread_table
from ..dataset.description import Description, default_names, read_case_table, read_description
from ..dataset.layouts import find_cases, find_scans, unsegmented
from ..dataset.scans import channel_groups, holds_images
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
from ..dicom.files import holds_dicom, require_libraries
from ..errors import VoxmixError, some
from ..image.io import read_image
from ..image.volume import Volume
from ..transforms.cache import default_cache_dir
from ..transforms.plan import Plan
from ..util.console import say
from ..util.files import child, digest
from ..util.names import are_reordered, channel_key, plain

if TYPE_CHECKING:
    from ..dicom.export import Export
    from ..dicom.series import Series

FOREGROUND = {1: "foreground"}
_NO_LABEL = Path()
IMAGE_FOLDERS = ("images", "imagestr", "imagests")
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


def foreground(scan: np.ndarray) -> np.ndarray:
    """In the first channel: what is denser than lung if it holds air, and else what is not nearly black."""
    low, high = scan[0].min(), np.percentile(scan[0, ::2, ::2, ::2], 99)
    return scan[0] > (-500 if low <= -800 else low + 0.1 * (high - low))


def without_label(case: Case) -> Case:
    return replace(case, label=_NO_LABEL, columns={k: v for k, v in case.columns.items() if k != "not_contoured"})


class UnlabelledSurveyor(Surveyor):
    """A DICOM series goes by its code in place of a path, since a path may name the patient."""

    max_sample = 2000

    def __init__(self) -> None:
        super().__init__()
        self.series: dict[Path, Series] = {}

    def _key(self, case: Case) -> str:
        series = self.series.get(case.images[0])
        return digest(super()._key(case), SUV) if series and series.modality == "PET" else super()._key(case)

    def files(self, case: Case) -> Sequence[Path]:
        series = self.series.get(case.images[0])
        return list(dict.fromkeys(image.path for image in series.slices)) if series else case.images

    def read(self, case: Case) -> tuple[Volume, Volume]:
        if series := self.series.get(case.images[0]):
            stack = series.read(suv=True)
            scan = Volume(stack.array[None].astype(np.float32), stack.affine)
        else:
            scan = read_image(case.images, self.repair)
        if not (mask := foreground(scan.array)).any():
            raise VoxmixError(f"{case.images[0]}: shows nothing but air, or one flat value. Remove it.")
        return scan, Volume(mask.astype(np.uint8), scan.affine)


class UnlabelledCohort(Cohort):
    """The scans of ``dataset_dir``, found as prediction finds them, as cases whose one organ is the foreground.

    The cache and the split then apply. A fold is a twentieth of the patients.
    """

    folds, labelled = 20, False
    surveyor: UnlabelledSurveyor

    def __init__(self, settings: Settings, pretrained: Record | None = None) -> None:
        super().__init__(settings, pretrained)
        self.surveyor = UnlabelledSurveyor()
        self.export: Export | None = None

    def dataset_of(self, items: Items) -> DataSet:
        return super().dataset_of([without_label(Case.from_item(item)).to_item() for item in items])

    def _find(self, folder: Path) -> DataSet:
        if not holds_dicom(folder):
            return _files(folder)
        if holds_images(folder):
            raise VoxmixError(f"{folder}: holds both DICOM and other scans. Give a folder with one kind.")
        return self._series(folder)

    def _check(self, dataset: DataSet, name: object) -> DataSet:
        try:
            return super()._check(dataset, name)
        except VoxmixError as error:
            raise VoxmixError(f"{error}\n{self._codes()}") if self.export else error from None

    def _codes(self) -> str:
        """Write the table of identifiers to the cache, which holds patients' data already and is never shared."""
        from ..dicom.identifiers import TABLE, write_identifiers

        table = self.cache_dir / f"{digest(str(Path(self.settings.dataset_dir or '').resolve()))[:8]}.{TABLE}"
        write_identifiers(table, *filter(None, [self.export]))
        return f"Look up the codes in {table}."

    def _series(self, folder: Path) -> DataSet:
        require_libraries()
        from ..dicom.export import read_export

        self.export = export = read_export(folder)
        usable, faults = [], list(export.faults.values())
        for series in sorted(export.series.values(), key=lambda series: series.case):
            try:
                series.check(suv=True)
                usable.append(series)
            except VoxmixError as error:
                faults.append(str(error))
        if faults := list(dict.fromkeys(faults)):  # an archive holds dose screens and scouts too
            skipped = f"{len(export.series) - len(usable)} of {len(export.series)} series are left out"
            say("\n  ".join([f"warning: {skipped}, for {len(faults)} fault(s). {self._codes()}", *faults[:10]]))
        if len(kinds := Counter(series.modality for series in usable)) != 1:
            listed = some(f"{count} {kind}" for kind, count in kinds.items()) or "no usable CT, MR or PET"
            raise VoxmixError(f"the DICOM files hold {listed} series. Give series of one modality.")
        self.surveyor.series |= {Path(series.case): series for series in usable}
        patients = {series.patient: series.case for series in reversed(usable)}
        cases = [Case(scan.case, (Path(scan.case),), _NO_LABEL, {"patient": patients[scan.patient]}) for scan in usable]
        return DataSet(tuple(cases), Description(FOREGROUND, tuple(kinds), units=(SUV,) * ("PET" in kinds)))


def _files(folder: Path) -> DataSet:
    """A data set's ``dataset.json`` and ``cases.csv`` also apply when its folder of images is given."""
    inside = [path for name in IMAGE_FOLDERS if (path := child(folder, name)) and holds_images(path)]
    if len(inside) > 1:
        raise VoxmixError(f"{folder}: has scans in {some(path.name for path in inside)}. Give one of those folders.")
    root = folder.absolute().parent if folder.name.lower() in IMAGE_FOLDERS else folder
    described, listed = child(root, "dataset.json"), child(root, "cases.csv")
    description = read_description(described) if described else Description()
    table, cases = read_case_table(listed) if listed else {}, []
    scans = find_scans(folder, len(description.channels) or _channel_count(folder), names=description.channels)
    for name, paths in scans.items():
        cases.append(without_label(Case(name, paths, _NO_LABEL, take_row(table, name, paths) or {})))
    unread = tuple(Finding("", "warning", text) for text in unsegmented(folder, [p for c in cases for p in c.images]))
    return DataSet(tuple(cases), Description(FOREGROUND, description.channels, credit=description.credit), unread)


def _channel_count(folder: Path) -> int:
    """Endings such as ``_0001`` are channels if several scans count from 0 and none counts far.

    A scan that then lacks one fails the data check.
    """
    groups = channel_groups({name: paths[0] for name, paths in find_scans(folder).items()}).values()
    count = 1 + max(map(max, groups), default=0)
    return count if count <= 8 and sum(0 in group for group in groups) > 1 else 1
