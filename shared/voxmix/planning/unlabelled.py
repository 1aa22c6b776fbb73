"""A folder of scans without labels, as cases whose one organ is the foreground. The cache and the split then apply."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..bundle.record import Record
from ..config.settings import Settings
from ..dataset.cases import Case, DataSet, Finding, take_row
from ..dataset.description import Description, read_case_table, read_description
from ..dataset.scans import channel_groups, find_scans, holds_images, unsegmented
from ..dataset.survey import Surveyor
from ..dicom.files import holds_dicom, require_libraries
from ..errors import VoxmixError, some
from ..image.io import read_image
from ..image.volume import Volume
from ..util.console import say
from ..util.files import child, digest
from .cohort import Cohort, Items

if TYPE_CHECKING:
    from ..dicom.export import Export
    from ..dicom.series import Series

FOREGROUND = {1: "foreground"}
_NO_LABEL = Path()
_IMAGE_FOLDERS = ("images", "imagestr", "imagests")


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

    def files(self, case: Case) -> Sequence[Path]:
        series = self.series.get(case.images[0])
        return list(dict.fromkeys(image.path for image in series.slices)) if series else case.images

    def read(self, case: Case) -> tuple[Volume, Volume]:
        if series := self.series.get(case.images[0]):
            stack = series.read()
            scan = Volume(stack.array[None].astype(np.float32), stack.affine)
        else:
            scan = read_image(case.images)
        if not (mask := foreground(scan.array)).any():
            raise VoxmixError(f"{case.images[0]}: shows nothing but air, or one flat value. Remove it.")
        return scan, Volume(mask.astype(np.uint8), scan.affine)


class UnlabelledCohort(Cohort):
    """The scans of ``dataset_dir``, found as prediction finds them. A fold is a twentieth of the patients."""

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
                series.check()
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
        return DataSet(tuple(cases), Description(FOREGROUND, tuple(kinds)))


def _files(folder: Path) -> DataSet:
    """A data set's ``dataset.json`` and ``cases.csv`` also apply when its folder of images is given."""
    inside = [path for name in _IMAGE_FOLDERS if (path := child(folder, name)) and holds_images(path)]
    if len(inside) > 1:
        raise VoxmixError(f"{folder}: has scans in {some(path.name for path in inside)}. Give one of those folders.")
    root = folder.absolute().parent if folder.name.lower() in _IMAGE_FOLDERS else folder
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
