"""Scans without labels, as files or DICOM: for self-supervised pretraining, and for ``--unlabelled``."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..bundle.record import Record
from ..config.settings import Settings
from ..dataset.cases import Case, DataSet, Finding, row_of
from ..dataset.channels import SUV
from ..dataset.description import Description, read_case_table, read_description
from ..dataset.layouts import find_scans, unsegmented
from ..dataset.scans import channel_groups, holds_images
from ..dataset.split import patient_groups
from ..dataset.survey import Surveyor
from ..dicom.files import holds_dicom, require_libraries
from ..errors import VoxmixError, some
from ..image.io import read_image
from ..image.volume import Volume
from ..transforms.plan import Plan
from ..util.console import say
from ..util.files import child, digest
from ..util.names import are_reordered
from .cohort import Cohort, Items
from .series import dicom_cases, trained_modalities

if TYPE_CHECKING:
    from ..dicom.export import Export
    from ..dicom.joining import Joined

FOREGROUND = {1: "foreground"}
_NO_LABEL = Path()
IMAGE_FOLDERS = ("images", "imagestr", "imagests")


def foreground(scan: np.ndarray) -> np.ndarray:
    """In the first channel: what is denser than lung if it holds air, and else what is not nearly black."""
    low, high = scan[0].min(), np.percentile(scan[0, ::2, ::2, ::2], 99)
    return scan[0] > (-500 if low <= -800 else low + 0.1 * (high - low))


def without_label(case: Case) -> Case:
    return replace(case, label=_NO_LABEL, columns={k: v for k, v in case.columns.items() if k != "not_contoured"})


class UnlabelledSurveyor(Surveyor):
    """A DICOM series goes by its code in place of a path, since a path may name the patient."""

    max_sample = 2000

    def __init__(self, suv: Sequence[bool] = (True,)) -> None:
        super().__init__()
        self.suv, self.series = suv, dict[Path, "Joined"]()

    def _key(self, case: Case) -> str:
        joined = self.series.get(case.images[0])
        has_suv = joined and any(self.suv) and any(series.modality == "PET" for series in joined.channels)
        return digest(super()._key(case), SUV) if has_suv else super()._key(case)

    def files(self, case: Case) -> Sequence[Path]:
        return joined.files if (joined := self.series.get(case.images[0])) else case.images

    def read(self, case: Case) -> tuple[Volume, Volume]:
        if joined := self.series.get(case.images[0]):
            channels = joined.read(self.suv)
            scan = Volume(np.stack([channel.array for channel in channels], dtype=np.float32), channels[0].affine)
        else:
            scan = read_image(case.images, self.repair)
        if not (mask := foreground(scan.array)).any():
            raise VoxmixError(f"{case.images[0]}: shows nothing but air, or one flat value. Remove it.")
        return scan, Volume(mask.astype(np.uint8), scan.affine)


class UnlabelledCohort(Cohort):
    """The scans of ``dataset_dir``, found as prediction finds them, as cases whose one organ is the foreground.

    The cache and the split then apply. A fold is a twentieth of the patients. With a ``plan``, the scans are those
    that its model takes.
    """

    folds, labelled = 20, False
    surveyor: UnlabelledSurveyor

    def __init__(self, settings: Settings, pretrained: Record | None = None, plan: Plan | None = None) -> None:
        super().__init__(settings, pretrained)
        self.plan, self.surveyor = plan, UnlabelledSurveyor(plan.takes_suv if plan else (True,))
        self.surveyor.repair = settings.repair if plan else None
        self.export: Export | None = None

    def dataset_of(self, items: Items) -> DataSet:
        return super().dataset_of([without_label(Case.from_item(item)).to_item() for item in items])

    def _find(self, folder: Path) -> DataSet:
        if not holds_dicom(folder):
            return _files(folder, self.plan)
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
        found = dicom_cases(export, self.plan, Settings())
        modalities = trained_modalities(found, self.plan) if self.plan else ()
        usable, faults = [], list(export.faults.values())
        for joined in sorted(found, key=lambda joined: joined.base.case):
            try:
                if not modalities or joined.base.modality in modalities:
                    joined.check()
                    for series, suv in zip(joined.channels, self.surveyor.suv, strict=True):
                        series.check(suv=suv)
                    usable.append(joined)
            except VoxmixError as error:
                faults.append(str(error))
        if faults := list(dict.fromkeys(faults)):  # an archive holds dose screens and scouts too
            skipped = f"{len(found) - len(usable)} of {len(found)} series are left out"
            say("\n  ".join([f"warning: {skipped}, for {len(faults)} fault(s). {self._codes()}", *faults[:10]]))
        if len(kinds := Counter(joined.base.modality for joined in usable)) != 1:
            listed = some(f"{count} {kind}" for kind, count in kinds.items()) or "no usable CT, MR or PET"
            raise VoxmixError(f"the DICOM files hold {listed} series. Give series of one modality.")
        self.surveyor.series |= {Path(joined.base.case): joined for joined in usable}
        scans = [joined.base for joined in usable]
        patients = {series.patient: series.case for series in reversed(scans)}
        cases = [Case(scan.case, (Path(scan.case),), _NO_LABEL, {"patient": patients[scan.patient]}) for scan in scans]
        channels = tuple(self.plan.channels if self.plan else kinds)
        return DataSet(tuple(cases), Description(FOREGROUND, channels, units=(SUV,) * ("PET" in kinds)))

    def apart_from(self, labelled: Cohort, held_out: Sequence[Case], training: Sequence[Case]) -> list[Case]:
        """The scans that a run may learn from: none of a ``held_out`` patient, none in ``training``, and no copies.

        A patient is known by a copy of a scan, by either folder's ``cases.csv``, and for DICOM by the table of
        identifiers that the import left beside the labelled data set.
        """
        scans, folder = self.require().cases, labelled.settings.dataset_dir
        related, known = self._imported_cases(folder), {case.name.casefold(): case for case in held_out}
        # Each scan stands here under every name that its patient has.
        pairs = [(case, labelled.surveyor(case).scan_hash) for case in held_out]
        pairs += [(case, self.surveyor(case).scan_hash) for case in scans]
        for table in (case_table(self.settings.dataset_dir), case_table(folder)):
            rows = [(case, scan_hash, row_of(table, case)) for case, scan_hash in pairs]
            pairs += [(replace(case, columns=row), scan_hash) for case, scan_hash, row in rows if row]
        for scan in scans:
            patients = [known[name].patient for name in related.get(scan.name, ()) if name in known]
            pairs += [(replace(scan, columns={"patient": name}), self.surveyor(scan).scan_hash) for name in patients]
        groups = patient_groups([case for case, _ in pairs], [scan_hash for _, scan_hash in pairs])
        barred = {case.images for group in groups if any(case.label.name for case in group) for case in group}
        free = {self.surveyor(scan).scan_hash: scan for scan in reversed(scans) if scan.images not in barred}
        for case in training:
            free.pop(labelled.surveyor(case).scan_hash, None)
        if count := sum(scan.images in barred for scan in scans):
            say(f"note: {count} of the {len(scans)} unlabelled scans are of held-out patients, and are not used.")
        return [free[scan_hash] for scan_hash in sorted(free)]

    def _imported_cases(self, folder: Path | None) -> dict[str, list[str]]:
        """For each DICOM series, the cases of its patient that were imported into ``folder``."""
        if not (self.export and folder):
            return {}
        from ..dicom.identifiers import identifiers_beside, related_cases

        return related_cases(table, self.export) if (table := identifiers_beside(folder)).is_file() else {}


def _root(folder: Path) -> Path:
    return folder.absolute().parent if folder.name.lower() in IMAGE_FOLDERS else folder


def case_table(folder: Path | None) -> dict[str, dict[str, str]]:
    """The rows of the ``cases.csv`` of a data set or of its folder of images, if there is one."""
    listed = folder and child(_root(folder), "cases.csv")
    return read_case_table(listed) if listed else {}


def _files(folder: Path, plan: Plan | None) -> DataSet:
    """A data set's ``dataset.json`` and ``cases.csv`` also apply when its folder of images is given."""
    inside = [path for name in IMAGE_FOLDERS if (path := child(folder, name)) and holds_images(path)]
    if len(inside) > 1:
        raise VoxmixError(f"{folder}: has scans in {some(path.name for path in inside)}. Give one of those folders.")
    described = child(_root(folder), "dataset.json")
    description = read_description(described) if described else Description()
    table, cases = case_table(folder), []
    channels = tuple(plan.channels) if plan else description.channels
    if are_reordered(description.channels, channels):
        raise VoxmixError(f"{folder}: has the channels {some(description.channels)}. Give {some(channels)}, in order.")
    scans = find_scans(folder, len(channels) or _channel_count(folder), names=channels)
    for name, paths in scans.items():
        case = Case(name, paths, _NO_LABEL)
        cases.append(without_label(replace(case, columns=row_of(table, case))))
    unread = tuple(Finding("", "warning", text) for text in unsegmented(folder, [p for c in cases for p in c.images]))
    return DataSet(tuple(cases), Description(FOREGROUND, channels, credit=description.credit), unread)


def _channel_count(folder: Path) -> int:
    """Endings such as ``_0001`` are channels if several scans count from 0 and none counts far.

    A scan that then lacks one fails the data check.
    """
    groups = channel_groups({name: paths[0] for name, paths in find_scans(folder).items()}).values()
    count = 1 + max(map(max, groups), default=0)
    return count if count <= 8 and sum(0 in group for group in groups) > 1 else 1
