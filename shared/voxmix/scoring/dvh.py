"""``voxmix dvh``: the dose in one set of structures, which are compared with no others."""

from collections import defaultdict
from pathlib import Path

from ..dataset.matching import IGNORE
from ..dataset.organs import read_organs
from ..errors import VoxmixError, some
from ..image.grids import stack_of_slices
from ..image.structures import ContourSet, Structure
from ..metrics.dvh import DoseMeasure, OrganDose
from ..report.dose_page import unmeasured, write_dose_page
from ..report.page import describe
from ..util.console import progress, said_once
from ..util.files import check_writable
from ..util.names import plain
from .contours import Contours
from .doses import Drawn
from .extras import Extras
from .options import Options
from .organs import Organs, choose_organs
from .output import check_output_folder, dose_tables, new_results, warn
from .sources import open_sources


@said_once()
def dose_volumes(structures: Path, out: Path, options: Options) -> tuple[list[OrganDose], list[DoseMeasure]]:
    """Write ``dose.csv``, ``dvh.csv`` and a report for contours in any format.

    Returns:
        The rows, and the measures that the report shows.
    """
    check_output_folder(out, dose_alone=True)
    check_writable(out)
    extras = Extras.read(out, options)
    doses = extras.doses
    assert doses
    cases = [name for names in doses.names().values() for name in names if doses.source.is_dir()]
    listed = [organ.name for organ in read_organs(options.organs)] if options.organs else []
    (source,), export = open_sources(
        [structures], options, out, skip=doses.source, doses=doses.images, cases=cases, organs=listed
    )
    if source.faults:
        raise VoxmixError(source.faults[0])
    organs, _ = choose_organs(source, None, options)
    doses.pair({case: [contours] for case, contours in source.cases.items()})
    rows, notes = [], []
    for case, contours in progress(source.cases.items(), "dose"):
        if doses.has(case):
            drawn, said = _structures(contours, organs)
            notes += [f"{case}: {note}" for note in said]
            rows += doses.measure(case, {("", name): structure for name, structure in drawn.items()}, extras.columns)
    if not rows:
        notes += doses.remarks
        raise VoxmixError(" ".join(["there is no structure with a volume. Check STRUCTURES and --organs.", *notes[:2]]))
    notes = [*doses.notes(rows), *unmeasured(rows), *notes]
    warn(notes)
    private = {*doses.private, *(export.private if export else ()), *options.labels_of_sets}
    about = describe({"Dose": options.dose, "Structures": structures, "Organs file": options.organs}, private)
    with new_results(out, dose_tables(rows, extras.columns, by_set=False), {}) as page:
        write_dose_page(page, rows, extras.shown, about, options.title or "Dose-volume histograms", notes)
    return rows, extras.shown


def _structures(contours: Contours, organs: Organs) -> tuple[dict[str, Drawn], list[str]]:
    """A case's :func:`named_structures` with their grid, and warnings."""
    read = organs.open(contours)
    grid, notes = read.grid, list(read.notes)
    try:
        if contours.series and (grid is None or stack_of_slices(contours.series.grid, grid)):
            grid, read = contours.series.grid, read.fitted_to(contours.series.grid, "its series", None)
    except VoxmixError as error:
        notes.append(f"the slices are taken from the contours, because the series cannot be used. {error}")
    named, said = named_structures(contours, organs, read)
    drawn = {
        name: Drawn(part, grid, others=[other for other in read.structures if other.source == part.source])
        for name, part in named.items()
    }
    return drawn, notes + said


def named_structures(contours: Contours, organs: Organs, read: ContourSet) -> tuple[dict[str, Structure], list[str]]:
    """A case's organs if any are listed, or else all its structures; and warnings. Namesakes are numbered."""
    by_name: dict[str, list[Structure]] = defaultdict(list)
    notes = []
    if organs.rows:
        by_name |= {organ.name: matched for organ, matched in organs.match(contours, read.structures).items()}
    else:
        for structure in (structure for structure in read.structures if plain(structure.name) != IGNORE):
            by_name[structure.name].append(structure)
    if contours.files and (lacking := [name for name in by_name if not by_name[name]]):
        notes.append(f"has no {some(lacking)}. Its structures are {some((part.name for part in read.structures), 20)}.")
    named = {}
    for name, namesakes in by_name.items():
        if namesakes[1:]:
            which = some(f"'{structure.name}' in {structure.source}" for structure in namesakes)
            notes.append(f"{name} is there {len(namesakes)} times, and is numbered in this order: {which}.")
        for number, structure in enumerate(namesakes, start=1):
            named[f"{name} ({number})" if namesakes[1:] else name] = structure
    return named, notes
