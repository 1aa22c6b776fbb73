"""``voxmix view``: scans with any sets of contours and a dose, which are compared with nothing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..dataset.layouts import find_scans, is_dataset, open_dataset
from ..dataset.matching import place_organs
from ..dataset.organs import Organ, organ_key, read_organs
from ..dataset.scans import holds_images
from ..dicom.files import dicom_files, require_libraries
from ..errors import VoxmixError, blaming, some, unknown
from ..image.io import stem
from ..image.structures import ContourSet, Voxels
from ..image.volume import Volume
from ..metrics.dvh import REFERENCE
from ..report.page import censored
from ..report.slices import organ_colours
from ..util.console import progress, said_once
from ..util.files import check_writable
from ..util.outputs import replacing
from ..util.standard_names import standard_organ
from ..viewer.data import View
from ..viewer.pages import write_case, write_index
from .contours import Contours
from .doses import Doses
from .dvh import named_structures
from .folders import check_names
from .options import Options
from .organs import Organs, choose_organs
from .output import warn
from .ratings import Key
from .sources import open_sources


@dataclass
class _Case:
    """``scan`` are contours that know the case's scan, and ``sets`` those of each set, with how to name them."""

    scan: Contours
    sets: dict[str, tuple[Contours, Organs]] = field(default_factory=dict)


@said_once()
def view_folders(
    out: Path,
    sets: Mapping[str, Path],
    of_sets: Mapping[str, Options],
    options: Options,
    *,
    wanted: Collection[str] = (),
    channels: Sequence[str] = (),
    blind: bool = False,
) -> int:
    """Write a viewer of the scans ``options.images`` that have contours in some set, and return their number.

    Without ``sets``, a data set is shown with its labels, and other scans are shown alone.

    Args:
        of_sets: replace ``options`` for the sets that have an organs file or a choice of structure set of their own.
        wanted: the only cases to write.
        channels: the DICOM series to show together, as ``read_channels`` gives them.
    """
    scans = options.images
    if not (scans and scans.exists()):
        raise VoxmixError("the path of the scans: no such file or folder. Check it.")
    _check_request(out, sets, of_sets, blind)
    doses = Doses(options.dose, out, options.dose_is) if options.dose else None
    if not sets and is_dataset(scans) and (layout := open_dataset(scans)).masks != scans:
        sets = {REFERENCE: layout.source}
    cases, private = _find_cases(scans, out, sets, of_sets, options, doses, channels)
    if wanted:
        by_name = {case.casefold(): case for case in cases}
        for name in (name for name in wanted if name.casefold() not in by_name):
            raise unknown("case", name, cases)
        cases = {by_name[name.casefold()]: cases[by_name[name.casefold()]] for name in wanted}
    if doses:
        doses.pair({name: [side for side, _ in case.sets.values()] or [case.scan] for name, case in cases.items()})
    key = Key.of_viewer(out, list(sets), cases) if blind else None
    with replacing(out, "viewer") as staged:
        entries, faults = [], []
        for name, case in progress(cases.items(), "viewer"):
            try:
                view = _read_case(name, case, private, options.repair, blind)
                dose = doses.read(name) if doses and doses.has(name) else None
            except VoxmixError as error:
                faults.append(f"{name}: {error}")
                continue
            if key:
                letters = key.cases[name].items()
                view = replace(view, sets={letter: view.sets[of] for letter, of in letters if of in view.sets})
            entries.append(write_case(staged, replace(view, dose=dose)))
        warn(faults[1:])
        if not entries:
            raise VoxmixError(faults[0])
        title = options.title or ("Contours to rate" if blind else "Viewer")
        write_index(staged, entries, title, key.code if key else "")
        if key:
            key.write(out)
    if doses:
        warn(f"{case} is shown without a dose: {doses.why_none(case)}" for case in cases if not doses.has(case))
    if faults:
        raise VoxmixError(f"{len(faults)} of {len(cases)} cases are left out; the rest are in {out}. {faults[0]}")
    return len(entries)


def _check_request(out: Path, sets: Mapping[str, Path], of_sets: Collection[str], blind: bool) -> None:
    if blind and len(sets) < 2:
        raise VoxmixError("--blind hides which set is which, so it needs two. Give each as NAME=CONTOURS.")
    check_names(list(sets))
    for name in {*of_sets} - sets.keys():
        raise unknown("set", name, sets)
    check_writable(out)
    if is_dataset(out):
        raise VoxmixError(f"{out}: is a data set. Choose another output folder.")


def _find_cases(
    scans: Path,
    out: Path,
    sets: Mapping[str, Path],
    of_sets: Mapping[str, Options],
    options: Options,
    doses: Doses | None,
    channels: Sequence[str],
) -> tuple[dict[str, _Case], set[str]]:
    """The cases by name, and what identifies their patients. Sets belong to one case if they have the same scan."""
    by_scan: dict[object, tuple[str, _Case]] = {}
    export, described = None, open_dataset(scans).described()
    of_each = (open_dataset(path).described() for path in sets.values() if path.exists())
    naming = next((one for one in (described, *of_each) if one.labels), described)
    for name, path in sets.items():
        own = of_sets.get(name, options)
        with blaming(name):
            listed = [organ.name for organ in read_organs(own.organs)] if own.organs else []
            images = doses.images if doses else ()
            (source,), export = open_sources([path], own, out, doses=images, organs=listed, other_sets=sets.values())
            if source.faults:
                raise VoxmixError(source.faults[0])
            # A label map's own description names its values. Failing that, the user's does, or the scans' data set's,
            # or another set's.
            is_unnamed = not (source.is_dicom or source.layout.described().labels or own.organs)
            labels = (own.labels or naming) if is_unnamed else None
            organs, _ = choose_organs(source, None, replace(own, labels=labels))
            if labels is naming is not described:
                taken = some((f"{value} {organ}" for value, organ in naming.labels.items()), 20)
                warn([f"its values have no names, and are taken for {taken}. If that is wrong, pass --labels."], name)
            if lost := [case for case, contours in source.cases.items() if not (contours.series or contours.scan)]:
                if len(lost) == len(source.cases):
                    raise VoxmixError(f"no scan belongs to {some(lost)}. Give each mask its scan's name.")
                warn([f"{len(lost)} case(s) have no scan, and are left out: {some(lost)}."], name)
        for case, contours in ((case, contours) for case, contours in source.cases.items() if case not in lost):
            # A single mask's name may be its set's, so a single scan gives the case its name.
            title = contours.series.case if contours.series else stem(scans) or case
            new = _Case(replace(contours, described=described))
            _, found = by_scan.setdefault(title if contours.series else contours.scan, (title, new))
            found.sets[name] = contours, organs
    cases, nothing = dict(by_scan.values()), Contours.in_memory(ContourSet([], ""))
    if not sets and (files := dicom_files(scans, skip=out)) and not holds_images(scans, skip=out):
        require_libraries()
        from ..dicom.export import read_files
        from ..dicom.identifiers import link_results

        link_results(out, export := read_files(files, phase=options.phase, dose=options.dose))
        for series in (series for series in export.series.values() if series.images):
            patient, frames = export.identifiers[series.images[0].path][1], frozenset({series.images[0].frame})
            cases[series.case] = _Case(replace(nothing, series=series, patient=patient, frames=frames))
    elif not sets:
        found_scans = find_scans(scans, len(described.channels) or 1, skip=out)
        cases = {case: _Case(replace(nothing, scan=paths, described=described)) for case, paths in found_scans.items()}
    if not cases:
        raise VoxmixError("the scans hold no CT, MR or PET series. Export series.")
    for name, entry in cases.items() if channels else ():
        if not (export and entry.scan.series):
            raise VoxmixError("--channels is for DICOM series, but these scans are not DICOM. Leave it out.")
        from ..dicom.joining import Joiner

        joined = Joiner(export.series.values(), channels).around(entry.scan.series)
        with blaming(name):
            joined.check()
        entry.scan = replace(entry.scan, channels=dict(zip(channels, joined.channels, strict=True)))
    return cases, {*(export.private if export else ()), *(doses.private if doses else ())}


def _read_case(name: str, case: _Case, private: Collection[str], repair: str | None, blind: bool) -> View:
    view = case.scan.read_scan()
    assert view
    grid = case.scan.series.grid if case.scan.series else Volume(view.scan.array[0], view.scan.affine)
    sets: dict[str, dict[str, Voxels]] = {}
    spellings, known = dict[str, str](), dict[str, None]()
    for set_name, (contours, organs) in case.sets.items():
        with blaming(set_name):
            read = organs.open(contours).fitted_to(grid, "its scan", repair)
            drawn, notes = named_structures(contours, organs, read)
            matches = {Organ(value, organ): [part] for value, (organ, part) in enumerate(drawn.items())}
            placed = place_organs(matches, grid, contours.frame)
        warn([*read.notes, *notes, *placed.notes], f"{name}, {set_name}")
        # All sets show an organ under its first name. Two structures of one set stay apart, even if they are synonyms.
        shown: dict[str, str] = {}
        for organ in dict.fromkeys([*drawn, *organs.rows.values()]):
            first = spellings.setdefault(organ_key(organ), organ)
            shown[organ] = organ if first in shown.values() or first in drawn else first
        known |= dict.fromkeys(shown.values())
        sets[set_name] = {
            shown[organ.name]: placed.voxels[organ.value] for organ in matches if organ.value in placed.voxels
        }
    order = [organ for organ in known if not blind or all(organ in organs for organs in sets.values() if organs)]
    for set_name, drawn_organs in sets.items():
        if drawn_organs and len(sets) > 1 and drawn_organs.keys().isdisjoint(order):
            raise VoxmixError(f"{set_name} has no organ in common with the other sets. Pass --labels or --organs.")
    if telling := sorted({organ for organs in sets.values() for organ in organs} - {*order}):
        warn([f"not every set has {some(telling)}, which would give one away, and is left out."], name)
    titles = {
        organ: organ if standard_organ(organ) or censored(organ, private) == organ else f"HIDDEN {at}"
        for at, organ in enumerate(order, 1)
    }
    sets = {of: {titles[organ]: organs[organ] for organ in order if organ in organs} for of, organs in sets.items()}
    return replace(view, case=name, sets=sets, colours=organ_colours(titles.values()), is_whole=True)
