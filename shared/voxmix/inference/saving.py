"""Writing one prediction in the format that its item asks for, together with its warnings and its review."""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..dataset.description import read_description
from ..errors import VoxmixError
from ..image.io import PROBABILITIES, stem, write_volume
from ..image.stamp import STAMP_FORMAT, is_current, make_stamp, model_of, stamped_origin
from ..image.volume import Volume
from ..review.plausibility import mask_warnings
from ..transforms.plan import Plan
from ..util.console import say
from ..util.files import atomic, entries, read_json, write_json, write_text
from ..util.names import plain
from ..util.outputs import locked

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


#: The subfolder that keeps each mask that another model has replaced.
EARLIER = ".earlier"
_SUFFIXES = {"nifti": ".nii.gz", "rtstruct": ".rtstruct.dcm", "seg": ".seg.dcm"}


def mask_path(folder: Path, case: str, kind: str) -> Path:
    return folder / f"{case}{_SUFFIXES[kind]}"


def probabilities_path(folder: Path, case: str) -> Path:
    return folder / f"{case}{PROBABILITIES}"


def name_values(folder: Path, plan: Plan, cases: Collection[str]) -> None:
    """Write the ``dataset.json`` that tells what the values of the masks of ``cases`` mean, as nnU-Net does.

    Raises:
        VoxmixError: if the folder has one with other names, which its owner or its other masks still need.
    """
    path = folder / "dataset.json"
    labels = plan.regions if plan.region_order else {name: value for value, name in plan.labels.items()}
    content: dict[str, Any] = {"format": 1, "written_by": "voxmix predict", "labels": {"background": 0, **labels}}
    content |= {"regions_class_order": list(plan.region_order)} if plan.region_order else {}
    if path.exists():
        if read_description(path).labels in (plan.labels, {}):
            return
        has_others = {*map(stem, entries(folder))} - {None, *cases}
        if has_others or read_json(path).get("written_by") != content["written_by"]:
            raise VoxmixError(f"{path}: gives the label values other names than this model. Choose another folder.")
    write_json(path, content)


def mask_doubts(mask: Volume, item: Mapping[str, Any]) -> list[str]:
    """Warnings about a 3D label map. Where the item has a ``label``, scores say more than these do."""
    if not mask.array.any():
        return ["no organ was found. Check that the scan is like the training scans."]
    if "plan" in item and item.get("label") is None:
        models = [(item["plan"], item.get("training", {})), *item.get("other_models", ())]
        warnings = (warning for model in models for warning in mask_warnings(mask, item["scan"], *model))
        return list(dict.fromkeys(warnings))
    return []


def is_up_to_date(path: Path, kind: str, origin: str) -> bool:
    """Whether ``path`` is a mask of this ``origin``.

    Raises:
        VoxmixError: if it is not, and must not be replaced unasked.
    """
    if kind == "nifti":
        return is_current(path, origin)
    from ..dicom.output import is_current_dicom

    return is_current_dicom(path, origin)


def save_mask(folder: Path, mask: Volume, item: Mapping[str, Any]) -> Path:
    """An item that is to ``protect`` its file looks at it again, since it may have changed during the prediction."""
    kind = item.get("format", "nifti")
    path = mask_path(folder, item["case"], kind)
    if not item.get("protect"):
        return _write_case(folder, path, kind, mask, item)
    with locked(folder, "masks"):
        is_up_to_date(path, kind, f"{model_of(item['origin'])}.another")
        if kind == "nifti":
            _keep_other_model(path, item["case"], item["origin"])
        return _write_case(folder, path, kind, mask, item)


def _keep_other_model(path: Path, case: str, origin: str) -> None:
    """The copy's folder is hidden, so that no command takes it for a second mask of the case."""
    if (model := model_of(stamped_origin(path) or origin)) != model_of(origin):
        with atomic(kept := path.parent / EARLIER / f"{case}.{plain(model)[:8] or 'unknown'}.nii.gz") as temporary:
            shutil.copyfile(path, temporary)
        say(f"note: {path} was another model's mask, which is kept as {kept}")


def _write_case(folder: Path, path: Path, kind: str, mask: Volume, item: Mapping[str, Any]) -> Path:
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
    origin, training_scans = item.get("origin"), item.get("training_scans")
    trained_on = bool(training_scans and "scan" in item and item["scan"].content_hash() in training_scans)
    if kind == "nifti":
        write_volume(path, mask, make_stamp(mask, origin, trained_on))
    else:
        from ..dicom.output import write_dicom

        about: dict[str, Any] = {"origin": origin, "warnings": warnings, "trained_on": trained_on}
        write_dicom(path, kind, item["series"], mask, item["plan"].labels, template=item.get("template"), **about)
    return path
