"""What the scans that nnU-Net trained on tell: their axis order, and which scans a test must leave out."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ..console import progress, say
from ..data.io import read_image
from ..data.listing import child
from ..data.scans import find_scans
from ..data.volume import axis_indices
from ..errors import VoxmixError, some


@dataclass(frozen=True)
class TrainingScans:
    """The usual ``axes`` of the files, and each case's content hash."""

    axes: str | None = None
    hashes: dict[str, str] = field(default_factory=dict)


def read_axes(given: str) -> str:
    axes = given.strip().upper().rstrip("+")
    if not {*axes} <= {*"RLAPSI"} or sorted(axis_indices(axes)) != [0, 1, 2]:
        raise VoxmixError(
            f"--axes is '{given}'. It must be the direction in which each of a file's three indices grows, as "
            "nibabel.aff2axcodes gives it: LPS or RAS, for example."
        )
    return axes


def read_training_scans(source: Path, channels: int) -> TrainingScans:
    """``source`` is one scan, a folder of them or a data set."""
    orders, hashes = Counter[str](), {}
    found = find_scans(child(source, "imagesTr", "images") or source, channels)
    for case, paths in progress(found.items(), "reading the training scans"):
        scan = read_image(paths)
        orders[scan.axes] += 1
        hashes[case] = scan.content_hash()
    if len(orders) > 1:
        counts = some(f"{count} are {axes}" for axes, count in orders.most_common())
        say(f"warning: the training scans differ in axis order: {counts}. The model may confuse left and right.")
    return TrainingScans(orders.most_common(1)[0][0], hashes)
