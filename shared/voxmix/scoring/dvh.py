"""``voxmix dvh``: the dose in one set of structures, which are compared with no others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..dataset.description import default_names, own_values
from ..dataset.layouts import labels_by_case
from ..dataset.layouts import open_dataset as locate_references
from ..dicom.files import holds_dicom, require_libraries
from ..errors import VoxmixError
from ..image.dose import Shape
from ..image.io import read_mask, stem
from ..metrics.dvh import DoseMeasure, Histogram, OrganDose
from ..report.dose_page import write_dose_page
from ..report.page import describe
from ..util.console import progress, said_once
from ..util.files import check_writable, walk
from .extras import Extras, Options
from .labels import label_values, match_names
from .output import check_output_folder, dose_tables, new_results, warn
from .scored import mask_shapes, region_members

if TYPE_CHECKING:
    from ..dicom.export import LabelFile


@dataclass(frozen=True)
class _Case:
    """``read`` gives the case's structures by name, and warnings."""

    read: Callable[[], tuple[dict[str, Shape], list[str]]]
    contours: Sequence["LabelFile"] = ()


@said_once()
def dose_volumes(structures: Path, out: Path, options: Options) -> tuple[list[OrganDose], list[DoseMeasure]]:
    """Write ``dose.csv``, ``dvh.csv`` and a report for RTSTRUCT or SEG files, or label maps.

    Returns:
        The rows, and the measures that the report shows.
    """
    check_output_folder(out, dose_alone=True)
    check_writable(out)
    for path in (structures, options.images):
        if path and not path.exists():
            raise VoxmixError(f"{path}: no such file or folder. Check the path.")
    extras = Extras.read(out, options.dose, options.dose_measures)
    doses = extras.doses
    assert doses
    private = set(doses.private)
    dose_images = set(map(Path.resolve, doses.images))  # a dose image may lie among the structures
    if not any(stem(path) and path.resolve() not in dose_images for path in walk(structures, skip=out)):
        if not holds_dicom(structures):
            raise VoxmixError(f"{structures}: holds no RTSTRUCT, SEG or label map apart from DOSE. Check both paths.")
        require_libraries()
        from .contours import StructureSets

        sets = StructureSets(structures, out, options)
        cases = {case: _Case(partial(sets.shapes, case), files) for case, files in sets.cases.items()}
        private |= sets.export.private
    elif options.organs:
        raise VoxmixError(f"{options.organs}: matches DICOM structures, and these are label maps. Use --labels.")
    else:
        cases = _mask_cases(structures, options.labels, doses.source)
    doses.pair({name: case.contours for name, case in cases.items()})
    rows, notes = [], []
    for name, case in progress(cases.items(), "dose"):
        if grid := doses.read(name):
            shapes, said = case.read()
            notes += [f"{name}: {note}" for note in said]
            for organ, shape in shapes.items():
                rows.append(OrganDose.of(("", name, organ), Histogram(shape, grid), extras.columns))
    if not rows:
        raise VoxmixError(" ".join(["there is no structure with a volume. Check STRUCTURES and --organs.", *notes[:2]]))
    notes = doses.notes(rows) + notes
    warn(notes)
    about = describe({"Dose": options.dose, "Structures": structures, "Organs file": options.organs}, private)
    with new_results(out, dose_tables(rows, extras.columns, by_set=False), {}) as page:
        write_dose_page(page, rows, extras.shown, about, options.title or "Dose-volume histograms", notes)
    return rows, extras.shown


def _mask_cases(source: Path, labels: Path | None, dose: Path) -> dict[str, _Case]:
    located = locate_references(source)
    described = located.described(labels)
    masks = {case: path for case, path in labels_by_case(located.masks, skip=dose).items() if not path.samefile(dose)}
    organs, _ = match_names(list(masks.values()), [], described.mask_names)
    regions = dict(zip(own_values(described.regions), described.regions, strict=True))

    def read(path: Path) -> tuple[dict[str, Shape], list[str]]:
        mask = read_mask(path, organs)
        values = label_values(mask, path, described.mask_names, labels or located.description)
        names = regions or default_names(values) | mask.names | organs | described.labels
        shapes = mask_shapes(mask, region_members(described.regions))
        return {names[value]: shape for value, shape in shapes.items() if value != described.ignore}, list(mask.notes)

    return {case: _Case(partial(read, path)) for case, path in masks.items()}
