"""Prepared cases on disk, keyed on content and settings, and read a patch at a time."""

import io
import math
import mmap
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy import ndimage

from .. import NUMERICS
from ..dataset.cases import Case
from ..dataset.survey import Surveyor
from ..errors import VoxmixError, some
from ..image.pieces import surviving
from ..util.console import progress, say
from ..util.files import atomic, digest
from ..util.source import source_digest
from .plan import Plan
from .prepare import IGNORED, label_classes, prepare_image, prepare_label

CACHE_FORMAT = 2
POSITIONS_PER_CLASS = 2000
_PARTS = ("image", "label", "positions", "pieces")


def default_cache_dir() -> Path:
    """``$VOXMIX_CACHE``, or ``~/.cache/voxmix``. The cache holds patient data, so it stays out of bundles."""
    return Path(os.environ.get("VOXMIX_CACHE") or Path.home() / ".cache" / "voxmix")


def _mapped(path: Path) -> np.ndarray:
    """As ``np.load`` with ``mmap_mode``, which would parse the header again for each patch, at a tenth of a step."""
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    header = content[: content.find(b"\n", 10) + 1]
    shape, _, dtype = _parsed(header)
    return np.frombuffer(content, dtype, math.prod(shape), len(header)).reshape(shape)


@lru_cache(maxsize=4096)
def _parsed(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    np.lib.format.read_magic(stream := io.BytesIO(header))
    return np.lib.format.read_array_header_1_0(stream)


@dataclass(frozen=True)
class Entry:
    """The files of one prepared case. With ``relabelled``, its label and positions are those at that stem."""

    stem: Path
    relabelled: Path | None = None

    def path(self, part: str) -> Path:
        stem = self.relabelled if self.relabelled and part in ("label", "positions") else self.stem
        return Path(f"{stem}.{part}.npy")

    def with_label(self, label: np.ndarray, stem: Path) -> "Entry":
        """The same scan with another label, which is written at ``stem``."""
        entry = Entry(self.stem, stem)
        np.save(entry.path("label"), np.ascontiguousarray(label))
        np.save(entry.path("positions"), _positions(label))
        return entry

    def complete(self) -> bool:
        return all(self.path(part).is_file() for part in _PARTS)

    def open(self) -> dict[str, np.ndarray]:
        """Map the arrays into memory; only the pages that are touched get read.

        ``image`` is float16 (channels, d, h, w) and ``label`` holds class numbers (d, h, w), or ``IGNORED``.
        ``positions`` has rows of (class, d, h, w) for a sample of each organ's voxels, and ``pieces`` says
        which pieces of the organs have survived the resampling.
        """
        try:
            return {part: _mapped(self.path(part)) for part in _PARTS}
        except (OSError, ValueError, EOFError) as error:
            raise VoxmixError(f"{self.stem.parent}: the cache is damaged. Delete that folder and run again.") from error


class Cache:
    """Where each case's prepared arrays are. A changed file, plan or code gives a new entry, so none is stale."""

    def __init__(self, folder: Path, plan: Plan, surveyor: Surveyor) -> None:
        self.plan, self.surveyor = plan, surveyor
        # Not the whole plan, so that runs with other patches share the prepared cases.
        preparing = ("axes", "spacing", "intensity", "label_values", "nonzero", "own_slices", "nnunet", "scaling")
        code = source_digest(__name__, type(surveyor).__module__)
        self.folder = folder / digest(CACHE_FORMAT, NUMERICS, code, [getattr(plan, name) or None for name in preparing])

    def entry(self, case: Case) -> Entry:
        return Entry(self.folder / self.surveyor(case).files_hash)

    def size(self, case: Case) -> float:
        """The most bytes that the case's arrays take."""
        survey = self.surveyor(case)
        voxels = math.prod(np.multiply(survey.shape, survey.spacing) / self.plan.spacing)
        return voxels * (2 * self.plan.in_channels + 1)

    def fill(self, cases: Sequence[Case]) -> None:
        """Prepare the cases that are missing, one at a time. Several processes may share the work."""
        missing = [case for case in cases if not self.entry(case).complete()]
        if not missing:
            return
        size = sum(map(self.size, missing))
        free = shutil.disk_usage(next(folder for folder in self.folder.absolute().parents if folder.exists())).free
        if size > free:
            raise VoxmixError(
                f"{self.folder.parent}: the cache needs {size / 1e9:.1f} GB and {free / 1e9:.1f} GB are free. "
                "Free some space or pass --cache_dir."
            )
        say(f"Preparing {len(missing)} cases ({size / 1e6:,.0f} MB) in {self.folder.parent}")
        start = len(missing) * int(os.environ.get("LOCAL_RANK", 0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        for case in progress(missing[start:] + missing[:start], "preparing"):
            if not self.entry(case).complete():
                self._write(case)

    def losses(self, cases: Sequence[Case]) -> str:
        """A sentence on the pieces of organs that the plan's voxels erase from the prepared cases, if there are any."""
        by_case, plan = [self.entry(case).open()["pieces"] for case in cases], self.plan
        pieces, lost = np.concatenate([np.zeros((0, 3)), *by_case]), []
        for index, name in enumerate(plan.label_names, start=1):
            of_organ = pieces[pieces[:, 0] == index]
            if (ml := of_organ[of_organ[:, 2] == 0, 1]).size:
                lost.append(f"{len(ml)} of {len(of_organ)} pieces of {name} ({ml.sum():.3g} ml)")
        if not lost:
            return ""
        hit = [self.surveyor(case).spacing for case, rows in zip(cases, by_case, strict=True) if not rows[:, 2].all()]
        finer = np.minimum(plan.spacing, plan.ordered(np.min(hit, axis=0)))
        return (
            f"Voxels of {'×'.join(f'{side:.3g}' for side in plan.spacing)} mm erase {some(lost, 20)} from the training "
            f"labels. A finer --spacing keeps them, such as {','.join(f'{side:.3g}' for side in finer)}."
        )

    def _prepare(self, case: Case) -> dict[str, np.ndarray]:
        self.surveyor.tick()
        scan, mask = self.surveyor.read(case)
        image, trace = prepare_image(scan, self.plan, case.images[0])
        label = prepare_label(mask, self.plan, trace, image.shape[1:], case.ignore)
        pieces = surviving(label_classes(mask, self.plan, trace), label, len(self.plan.label_values), mask.voxel_ml)
        return {"pieces": pieces, "image": image.astype(np.float16), "label": label, "positions": _positions(label)}

    def _write(self, case: Case) -> None:
        for part, array in self._prepare(case).items():
            self._save(case, part, array)

    def _save(self, case: Case, part: str, array: np.ndarray) -> None:
        try:
            with atomic(self.entry(case).path(part)) as temporary:
                np.save(temporary, np.ascontiguousarray(array))
        except VoxmixError as error:
            cause = getattr(error.__cause__, "strerror", None) or error.__cause__
            raise VoxmixError(
                f"{self.folder.parent}: the cache cannot be written ({cause}). Pass another folder as --cache_dir."
            ) from None


def _positions(label: np.ndarray) -> np.ndarray:
    rows = [np.zeros((0, 4), np.int32)]
    for index, box in enumerate(ndimage.find_objects(label), start=1):
        if box and index != IGNORED:
            voxels = np.argwhere(label[box] == index) + [part.start for part in box]
            chosen = np.random.default_rng(index).permutation(len(voxels))[:POSITIONS_PER_CLASS]
            rows.append(np.insert(voxels[chosen], 0, index, axis=1).astype(np.int32))
    return np.concatenate(rows)
