"""The files that scoring leaves: ``cases.csv``, ``summary.csv`` and ``report.html``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from ..console import say
from ..data.io import on_grid, read_image, read_mask
from ..data.kits import find_kits
from ..data.regions import Regions, own_values
from ..data.scans import child
from ..data.volume import Volume
from ..errors import VoxmixError
from ..metrics.case import OrganScore
from ..metrics.summary import MEASURES, grouped, mean_dice, mean_over_organs, summarise, values
from .overlay import Members, draw_overlay, organ_colours
from .page import write_page
from .spread import distance_scale, fraction_scale, strip
from .tables import write_csv

COLUMNS = tuple(column.name for column in fields(OrganScore))


@dataclass(frozen=True)
class CaseFiles:
    """Where a case's label maps are, and its scan (one file, or one a channel) if there is one.

    ``load`` gives the prediction, the reference and any scan on one grid, where the files are not plain label maps.
    """

    prediction: Path
    reference: Path
    images: tuple[Path, ...] = ()
    load: Callable[[], tuple[Volume, Volume, Volume | None]] | None = None


def is_score_table(path: Path) -> bool:
    """Whether ``path`` starts as the ``cases.csv`` that scoring writes."""
    start = ",".join(COLUMNS[:6]).encode()
    try:
        with path.open("rb") as stream:
            return stream.read(200).removeprefix(b"\xef\xbb\xbf").startswith(start)
    except OSError:
        return False


def check_output_folder(out: Path) -> None:
    """Refuse a folder in which the scores' ``cases.csv`` would replace another table."""
    if blocker := next((path for path in (out, *out.parents) if path.is_file()), None):
        raise VoxmixError(f"{blocker}: is a file, so the scores cannot go into it. Name a folder.")
    table = child(out, "cases.csv")
    if table and not is_score_table(table):
        raise VoxmixError(f"{table}: is not a table of scores and would be overwritten. Choose another output folder.")
    if child(out, "labelsTr") or (child(out, "labels") and child(out, "images")) or find_kits(out):
        raise VoxmixError(f"{out}: is a data set, where cases.csv lists the patients. Choose another output folder.")


def write_scores(
    out: Path,
    scores: Sequence[OrganScore],
    sources: Mapping[str, CaseFiles],
    *,
    tolerance_mm: float,
    title: str = "Segmentation scores",
    notes: Sequence[str] = (),
    repair: str | None = None,
    regions: Regions | None = None,
) -> None:
    """Write the two tables and the report, with ``notes`` at its top.

    Only the best, median and worst of the cases in ``sources`` are read again, to draw them. Give ``regions`` with
    the scores of ``score_regions``, so that the pictures show the regions and not the single labels.
    """
    check_output_folder(out)
    summary = summarise(scores)
    write_csv(out / "cases.csv", COLUMNS, map(astuple, scores))
    columns = ["organ", *next(iter(summary.values()), {})]
    write_csv(out / "summary.csv", columns, ([organ, *entry.values()] for organ, entry in summary.items()))

    organs, cases = grouped(scores, "organ"), grouped(scores, "case")
    colours = organ_colours(rows[0].label for rows in organs.values())
    dice = {case: mean_dice(rows) for case, rows in cases.items() if any(row.scored for row in rows)}
    ranked = sorted(dice, key=dice.__getitem__)
    members = dict(zip(own_values(regions), regions.values(), strict=True)) if regions else {}
    examples = [
        {"role": role, "case": case, **_picture(sources[case], cases[case], colours, members, repair)}
        for role, case in _examples([case for case in ranked if case in sources]).items()
    ]
    scales = {
        measure: (distance_scale if measure == "hd95_mm" else fraction_scale)(values(scores, measure))
        for measure in MEASURES[:3]
    }
    write_page(
        out / "report.html",
        "scores.html",
        title=title,
        notes=notes,
        regions=regions,
        tolerance_mm=tolerance_mm,
        own_tolerances={row.organ: row.tolerance_mm for row in scores if row.tolerance_mm not in (None, tolerance_mm)},
        summary=summary,
        means={measure: mean_over_organs(scores, measure) for measure in scales},
        colours={organ: colours[rows[0].label] for organ, rows in organs.items()},
        scales=scales,
        strips={
            organ: {measure: strip(values(rows, measure), scale) for measure, scale in scales.items()}
            for organ, rows in organs.items()
            if summary[organ]["n"]
        },
        examples=examples,
        case_dice=dice,
        cases={case: {row.organ: row for row in cases[case]} for case in dict.fromkeys([*ranked, *cases])},
    )


def _examples(worst_first: Sequence[str]) -> dict[str, str]:
    if len(worst_first) < 2:
        return {"Case": worst_first[0]} if worst_first else {}
    median = {"Median": worst_first[len(worst_first) // 2]} if len(worst_first) > 2 else {}
    return {"Best": worst_first[-1], **median, "Worst": worst_first[0]}


def _picture(
    files: CaseFiles, rows: Sequence[OrganScore], colours: Mapping[int, str], members: Members, repair: str | None
) -> dict[str, Any]:
    """A case's overlay. The scan is only a backdrop, so a fault in it costs a warning and not the report."""
    shown = {row.label: colours[row.label] for row in rows if row.scored}
    if files.load:
        prediction, reference, backdrop = files.load()
        return {"picture": draw_overlay(prediction, reference, backdrop, shown, members), "fault": False}
    prediction, reference = read_mask(files.prediction), read_mask(files.reference)
    if files.images:
        try:
            scan = read_image(files.images[:1])
            image = Volume(scan.array[0], scan.affine)
            drawn = on_grid(reference, image, files.reference, files.images[0], repair)
            predicted = on_grid(prediction, image, files.prediction, files.images[0], repair)
            return {"picture": draw_overlay(predicted, drawn, image, shown, members), "fault": False}
        except VoxmixError as error:
            say(f"warning: drawing a case without its scan. {error}")
    prediction = on_grid(prediction, reference, files.prediction, files.reference, repair)
    return {"picture": draw_overlay(prediction, reference, None, shown, members), "fault": bool(files.images)}
