"""Finding one model among nnU-Net's results, and what the scans that it trained on tell."""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ..dataset.scans import find_scans
from ..errors import VoxmixError, some
from ..image.io import read_image
from ..image.volume import axis_indices
from ..util.console import progress, say
from ..util.files import child, read_json

MAX_UNPACKED_BYTES = 8 * 2**30
#: How deep a file of interest may lie: results/data set/model/fold/validation/summary.json, in one more folder.
_DEPTH = 7
_FOLD = re.compile(r"fold_(\d+|all)")


@dataclass(frozen=True)
class Results:
    """The files of a folder or a zip, by their paths in it. ``fetch`` gives one on disk."""

    source: Path
    names: Collection[PurePosixPath]
    fetch: Callable[[PurePosixPath], Path]

    def json(self, name: PurePosixPath) -> Any:
        """Nothing, if there is no such file."""
        return read_json(self.fetch(name)) if name in self.names else None

    def model(self, configuration: str | None) -> PurePosixPath:
        """The folder with ``plans.json``. Of several, ``configuration`` chooses by its whole name or its end."""
        found = sorted({name.parents[1] for name in self.names if _FOLD.fullmatch(name.parent.name)})
        if any(folder / "plans.pkl" in self.names for folder in found):
            raise VoxmixError(f"{self.source}: is a model of nnU-Net v1. Only those of v2 can be imported.")
        if not (found := [folder for folder in found if folder / "plans.json" in self.names]):
            raise VoxmixError(
                f"{self.source}: holds no model of nnU-Net v2. Give the folder with plans.json, dataset.json and "
                "fold_0, or the zip from nnUNetv2_export_model_to_zip."
            )
        full = {folder: (self.source.resolve() / folder).as_posix() for folder in found}
        ending = re.compile(rf".*(/|__){re.escape((configuration or '').strip('/'))}", re.I)
        chosen = [folder for folder in found if not configuration or ending.fullmatch(full[folder])]
        if len(chosen) != 1:
            listed = some((one.as_posix() if one.name else self.source.name for one in chosen or found), 10)
            cause = f"holds {len(chosen)} models" if chosen else f"has no configuration {configuration}"
            raise VoxmixError(f"{self.source}: {cause}. Pass one of these, or its end, as --configuration: {listed}.")
        return chosen[0]

    def checkpoints(self, model: PurePosixPath, folds: Sequence[str], file: str) -> dict[str, PurePosixPath]:
        """Each fold's checkpoint. Without ``folds``, those of the numbered folds, or else that of ``fold_all``."""
        own = [name for name in self.names if name.parent.parent == model and _FOLD.fullmatch(name.parent.name)]
        present = sorted({name.parent.name.removeprefix("fold_") for name in own}, key=lambda one: (len(one), one))
        files = {fold: model / f"fold_{fold}" / file for fold in present}
        ready = [fold for fold in present if files[fold] in own]
        wanted = list(dict.fromkeys(folds)) or [fold for fold in ready if fold != "all"] or ready or present
        for fold in wanted:
            if fold not in present:
                raise VoxmixError(
                    f"{self.source / model}: has no fold {fold}. Choose --folds from {some(present, 10)}."
                )
            if fold not in ready:
                others = sorted(
                    name.name for name in own if name.parent == files[fold].parent and name.suffix == ".pth"
                )
                remedy = f"Finish its training, or pass --checkpoint {others[0]}." if others else "Restore it."
                raise VoxmixError(f"{self.source / files[fold]}: no such file. {remedy}")
        if not folds and (unfinished := [fold for fold in present if fold not in ready]):
            say(f"warning: fold {some(unfinished)} has no {file}, and is left out.")
        return {fold: files[fold] for fold in wanted}

    def validation_cases(self, checkpoint: PurePosixPath) -> set[str]:
        """The names of the files that a fold was validated on, as far as nnU-Net has noted them."""
        summary = self.json(checkpoint.parent / "validation" / "summary.json")
        if checkpoint.parent.name == "fold_all" or not isinstance(summary, dict):
            return set()
        return {re.split(r"[/\\]", str(case.get("reference_file")))[-1] for case in summary.get("metric_per_case", ())}

    def postprocessing(self, model: PurePosixPath, folds: Collection[str]) -> PurePosixPath | None:
        """The ``postprocessing.json`` that was found for these folds, or else for the most."""
        own = [name for name in self.names if model in (name.parent, name.parent.parent)]
        own = [name for name in own if name.stem == "postprocessing"]
        readable = sorted(name for name in own if name.suffix == ".json")
        if own and not readable:
            say(
                f"warning: {self.source / own[0]} is a pickle, which is never read, so the post-processing is left "
                "out. Put nnU-Net's postprocessing.json beside it."
            )
        exact = "crossval_results_folds_" + "_".join(folds)
        return max(readable, key=lambda name: (name.parent.name == exact, len(name.parent.name)), default=None)


@contextmanager
def open_results(source: Path) -> Iterator[Results]:
    """Errors name a zip's files by their place in it."""
    if source.is_dir():
        found = (path for depth in range(_DEPTH) for path in source.glob("*/" * depth + "*.*"))
        names = {PurePosixPath(path.relative_to(source).as_posix()) for path in found}
        yield Results(source, _visible(names), lambda name: source / name)
        return
    if not zipfile.is_zipfile(source):
        cause = "is neither a folder nor a whole zip" if source.exists() else "no such folder or file"
        raise VoxmixError(f"{source}: {cause}. Give the folder with plans.json, dataset.json and fold_0, or its zip.")
    with tempfile.TemporaryDirectory() as temporary:
        try:
            with zipfile.ZipFile(source) as archive:
                members = {PurePosixPath(one.filename.replace("\\", "/")): one for one in archive.infolist()}

                def fetch(name: PurePosixPath) -> Path:
                    if members[name].flag_bits & 1:
                        raise zipfile.BadZipFile("it has a password")
                    if members[name].file_size > MAX_UNPACKED_BYTES:
                        raise VoxmixError(f"{source / name}: is past the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
                    (path := Path(temporary, name)).parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(members[name]) as packed, path.open("wb") as stream:
                        shutil.copyfileobj(packed, stream)
                    return path

                yield Results(source, _visible(members), fetch)
        except (zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
            raise VoxmixError(f"{source}: cannot be unpacked ({error}). Download it again, or unzip it.") from None
        except VoxmixError as error:
            raise VoxmixError(str(error).replace(temporary, str(source))) from None


def _visible(names: Collection[PurePosixPath]) -> set[PurePosixPath]:
    """Without what macOS adds, and without a path that leads out of the folder."""
    return {name for name in names if not any(re.match(r"[./]|__MACOSX|.:", part) for part in name.parts)}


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
