"""The files that scoring leaves: ``cases.csv``, ``summary.csv`` and ``report.html``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..console import say
from ..data.io import on_grid, read_image, read_mask
from ..data.kits import find_kits
from ..data.listing import child
from ..data.regions import Regions, own_values
from ..data.table import write_csv
from ..data.volume import Volume
from ..errors import VoxmixError
from ..metrics.summary import COUNTS, summarise
from ..metrics.table import COLUMNS, OrganScore
from ..report.overlay import Members, draw_overlay
from ..report.score_page import write_score_page
from .grids import place, scan_grid

#: What the head of every page of scores has held, in all versions.
_PAGE_MARKS = (b"content=\"default-src 'none'; img-src data:;", b":root { --ink: ", b".spread { table-layout: fixed;")


@dataclass(frozen=True)
class CaseFiles:
    """Where a case's label maps are, and its scan (one file, or one a channel) if there is one.

    ``load`` gives the prediction, the reference and any scan on one grid, where the files are not plain label maps.
    ``organs`` give their values to masks that come with names.
    """

    prediction: Path
    reference: Path
    images: tuple[Path, ...] = ()
    load: Callable[[], tuple[Volume, Volume, Volume | None]] | None = None
    organs: Mapping[int, str] = field(default_factory=dict)

    def read(self) -> tuple[Volume, Volume]:
        """The prediction and the reference, each on its own grid."""
        return read_mask(self.prediction, self.organs), read_mask(self.reference, self.organs)


def is_score_table(path: Path) -> bool:
    """Whether ``path`` starts as the ``cases.csv`` that scoring writes."""
    return _start(path).startswith(",".join(COLUMNS[:6]).encode())


def _is_summary(path: Path) -> bool:
    return _start(path).startswith(",".join(["organ", "n", *COUNTS]).encode())


def _is_score_page(path: Path) -> bool:
    start = _start(path)
    return all(mark in start for mark in _PAGE_MARKS)


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(2**14).removeprefix(b"\xef\xbb\xbf")
    except OSError:
        return b""


def check_output_folder(out: Path) -> None:
    """Refuse a folder in which the scores would replace anything but earlier scores."""
    if blocker := next((path for path in (out, *out.parents) if path.is_file()), None):
        raise VoxmixError(f"{blocker}: is a file, so the scores cannot go into it. Name a folder.")
    for name, kind, is_ours in (
        ("cases.csv", "a table", is_score_table),
        ("summary.csv", "voxmix's summary", _is_summary),
        ("report.html", "voxmix's report", _is_score_page),
    ):
        if (path := child(out, name)) and not is_ours(path):
            raise VoxmixError(
                f"{path}: is not {kind} of scores and would be overwritten. Choose another output folder."
            )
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

    members = dict(zip(own_values(regions), regions.values(), strict=True)) if regions else {}
    pictures = {case: partial(_picture, files, members, repair) for case, files in sources.items()}
    write_score_page(
        out / "report.html", scores, pictures, tolerance_mm=tolerance_mm, title=title, notes=notes, regions=regions
    )


def _picture(files: CaseFiles, members: Members, repair: str | None, shown: Mapping[int, str]) -> dict[str, Any]:
    """A case's overlay. The scan is only a backdrop, so a fault in it costs a warning and not the report."""
    if files.load:
        prediction, reference, backdrop = files.load()
        return {"picture": draw_overlay(prediction, reference, backdrop, shown, members), "fault": False}
    prediction, reference = files.read()
    if files.images:
        try:
            scan = read_image(files.images[:1])
            image = Volume(scan.array[0], scan.affine)
            drawn = on_grid(reference, image, files.reference, files.images[0], repair)
            predicted = on_grid(prediction, image, files.prediction, files.images[0], repair)
            return {"picture": draw_overlay(predicted, drawn, image, shown, members), "fault": False}
        except VoxmixError as error:
            say(f"warning: drawing a case without its scan. {error}")
    placed = place(prediction, reference, scan_grid(files.images), (files.prediction, files.reference), repair)
    picture = draw_overlay(placed.prediction, placed.reference, None, shown, members)
    return {"picture": picture, "fault": bool(files.images)}
