"""Writing one prediction in the format that its item asks for, together with its warnings and its review."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..image.io import PROBABILITIES, write_volume
from ..image.stamp import STAMP_FORMAT, make_stamp, stamped_origin
from ..image.volume import Volume
from ..review.plausibility import mask_warnings
from ..util.console import say
from ..util.files import write_text

T = TypeVar("T")


def one_ahead(make: Callable[[int], T], numbers: Iterable[int]) -> Iterator[T]:
    """``make(n)`` for each number, with the next one under way in a thread."""
    with ThreadPoolExecutor(1) as pool:
        ready: Future[T] | None = None
        for number in numbers:
            ready, previous = pool.submit(make, number), ready
            if previous:
                yield previous.result()
        if ready:
            yield ready.result()


class OneBehind:
    """Runs one piece of work at a time in a thread. ``failed`` gets its error and its item when the next one comes."""

    def __init__(self, failed: Callable[[BaseException, Any], None]) -> None:
        self.failed = failed
        self._last: tuple[Future[Any], Any] | None = None

    def start(self, work: Callable[[], Any], item: Any) -> None:
        self.finish()
        pool = ThreadPoolExecutor(1)
        self._last = pool.submit(work), item
        pool.shutdown(wait=False)

    def finish(self) -> None:
        last, self._last = self._last, None
        if last and (error := last[0].exception()):
            self.failed(error, last[1])


_SUFFIXES = {"nifti": ".nii.gz", "rtstruct": ".rtstruct.dcm", "seg": ".seg.dcm"}


def mask_path(folder: Path, case: str, kind: str) -> Path:
    return folder / f"{case}{_SUFFIXES[kind]}"


def probabilities_path(folder: Path, case: str) -> Path:
    return folder / f"{case}{PROBABILITIES}"


def mask_doubts(mask: Volume, item: Mapping[str, Any]) -> list[str]:
    """Warnings about a 3D label map. Where the item has a ``label``, scores say more than these do."""
    if not mask.array.any():
        return ["no organ was found. Check that the scan is like the training scans."]
    if "plan" in item and item.get("label") is None:
        return mask_warnings(mask, item["scan"], item["plan"], item.get("training", {}))
    return []


def save_mask(folder: Path, mask: Volume, item: Mapping[str, Any]) -> Path:
    kind = item.get("format", "nifti")
    path = mask_path(folder, item["case"], kind)
    warnings = mask_doubts(mask, item)
    for warning in warnings:
        say(f"warning: {path}: {warning}")
    warnings = [*item.get("warnings", ()), *warnings]
    if "series" in item:
        beside = folder / f"{item['case']}.warnings.txt"
        if warnings:
            write_text(beside, "".join(f"{warning}\n" for warning in warnings))
        else:
            beside.unlink(missing_ok=True)
    soft = probabilities_path(folder, item["case"])
    if "probabilities" in item:  # before the mask, whose stamp says that the case is done
        classes_last = Volume(np.moveaxis(item["probabilities"], 0, -1), mask.affine, mask.header)
        write_volume(soft, classes_last, f"{STAMP_FORMAT} {item.get('origin') or '-'}")
    elif stamped_origin(soft) not in (None, item.get("origin")):  # they are those of the mask that is being replaced
        soft.unlink()
    if "review" in item:
        item["review"].record(path, mask, item, warnings)
    if kind == "nifti":
        write_volume(path, mask, make_stamp(mask, item.get("origin")))
    else:
        from ..dicom.output import write_dicom

        write_dicom(path, kind, item["series"], mask, item["plan"].labels, origin=item.get("origin"), warnings=warnings)
    return path
