"""What ``inference.json`` runs around its evaluator: finding the scans that still need a mask."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..console import progress, say
from ..data.io import stem
from ..data.plan import Plan
from ..data.scans import find_scans, holds_images
from ..dicom.files import holds_dicom, require_libraries
from ..errors import VoxmixError
from ..files import check_writable, digest, file_digest
from ..infer.saving import mask_path
from ..infer.up_to_date import is_current, mask_origin
from ..store.catalog import LOCATOR, WEIGHTS, find_trained, untrained
from ..store.record import RECORD, read_record
from . import live
from .guard import check_config
from .settings import PREDICTION, SETTINGS, SPECIAL, Settings

if TYPE_CHECKING:
    from ..dicom.export import Export

_NOT_COMPONENTS = (SETTINGS.keys() - SPECIAL.keys()) | {"bundle_root", "device"}


def require_trained(settings: Settings, trained: bool) -> None:
    if not trained:
        raise untrained(settings.bundle_root)
    if not (settings.bundle_root / WEIGHTS).is_file():
        raise VoxmixError(f"{settings.bundle_root / WEIGHTS}: no such file. Pass the bundle's folder as --bundle_root.")
    own = live.own_folder()
    if own != Path() and (own / RECORD).is_file() and read_record(own) != read_record(settings.bundle_root):
        raise VoxmixError(f"{settings.bundle_root}: is another run than the config in {own}. Use its own configs.")


class Scans:
    """The scans to segment. Building this reads nothing; a run calls :meth:`require` first."""

    def __init__(self, settings: Settings, plan: Plan, trained: bool) -> None:
        self.settings, self.plan, self.trained = settings, plan, trained
        self._unread: list[str] = []

    @property
    def pending(self) -> list[dict[str, Any]]:
        """The data list: every scan without an up-to-date mask, or nothing while the input is faulty."""
        try:
            return self._pending
        except VoxmixError:
            return []

    def require(self) -> None:
        check_config("inference")
        require_trained(self.settings, self.trained)
        if (ablate := self.settings.ablate) is not None and (self.settings.bundle_root / RECORD).is_file():
            then = read_record(self.settings.bundle_root).architecture.get("ablate", False)
            if ablate != then:
                raise VoxmixError(f"{self.settings.bundle_root}: was trained with ablate {then}. Leave ablate out.")
        if stem(out := self.settings.output_dir):
            raise VoxmixError(f"{out}: looks like a file's name. Give a folder for the masks.")
        check_writable(out)
        if live.config()["dataset"]["data"] != "$@scans.pending":
            if self._format != "nifti":
                raise VoxmixError(f"the format {self._format} does not go with your own data list. Use --dataset_dir.")
            if not live.parser().get_parsed_content("dataset#data"):
                raise VoxmixError("the data list is empty. Give at least one scan.")
            return
        if self._export:
            self._link_codes(self._export)
        elif holds_dicom(self._source, skip=self._skip):
            say("note: the DICOM files among the scans are left out. Give them a folder of their own.")
        if done := len(self._found) - len(self._pending):
            say(f"{done} of {len(self._found)} scans already have an up-to-date mask.")

    def report(self) -> None:
        say(f"The masks are in {self.settings.output_dir}")
        if self._unread:
            raise VoxmixError(f"{len(self._unread)} file(s) were not read; the rest are done. {self._unread[0]}")

    def _link_codes(self, export: "Export") -> None:
        from ..dicom.identifiers import TABLE, write_identifiers

        write_identifiers(table := self.settings.output_dir / TABLE, export)
        say(f"Cases and files go by codes, which {table} links to the patients.")
        claimed = {fault for series in export.series.values() for fault in series.faults}
        self._unread = [fault for fault in export.faults.values() if fault not in claimed]
        if not export.series:
            raise VoxmixError(" ".join(["the scans hold no CT, MR or PET series. Export one.", *self._unread[:1]]))

    @cached_property
    def _format(self) -> str:
        """From the config itself, because a bundle from before this setting does not pass it to its settings."""
        return self.settings.format or Settings(format=live.config().get("format")).format or "nifti"

    @property
    def _source(self) -> Path:
        if self.settings.dataset_dir is None:
            raise VoxmixError("no scans were given. Pass --dataset_dir.")
        return self.settings.dataset_dir

    @property
    def _skip(self) -> Path | None:
        return None if self.settings.output_dir.resolve() == self._source.resolve() else self.settings.output_dir

    @cached_property
    def _export(self) -> "Export | None":
        """The DICOM files, if DICOM is to be written or there are no other scans."""
        source, skip = self._source, self._skip
        if not source.exists() or (self._format == "nifti" and holds_images(source, skip=skip)):
            return None
        if not holds_dicom(source, skip=skip):
            if self._format == "nifti":
                return None
            raise VoxmixError(f"the format {self._format} refers to DICOM slices, and the scans hold none. Give DICOM.")
        if self._format == "nifti" and skip is None:
            raise VoxmixError("the output folder holds the scans, so masks would be taken for scans. Choose another.")
        require_libraries()
        from ..dicom.export import read_export

        return read_export(source, skip=skip)

    @cached_property
    def _found(self) -> list[dict[str, Any]]:
        if self._export:
            return [
                {"case": one.case, "image": [image.path for image in one.images], "paths": [one.case], "series": one}
                for one in self._export.series.values()
            ]
        found, out = find_scans(self._source, self.plan.in_channels, skip=self._skip), self.settings.output_dir
        if any(path.parent.resolve() == out.resolve() for paths in found.values() for path in paths):
            raise VoxmixError(f"{out}: holds the scans, which masks of the same name would replace. Choose another.")
        return [{"case": case, "image": list(paths)} for case, paths in found.items()]

    @cached_property
    def _pending(self) -> list[dict[str, Any]]:
        settings, config, found = self.settings, live.config(), self._found
        bundles = [settings.bundle_root, *map(find_trained, settings.ensemble or ())]
        model = digest(
            [file_digest(path) for one in bundles for path in (one / WEIGHTS, one / LOCATOR) if path.is_file()],
            [settings.values[name] for name in PREDICTION if name in settings.values],
            {key: value for key, value in config.items() if key not in _NOT_COMPONENTS},
        )
        training = read_record(settings.bundle_root).data if (settings.bundle_root / RECORD).is_file() else {}
        items = []
        for scan in progress(found, "looking for earlier masks", unit="scan"):
            item = scan | {"format": self._format, "training": training}
            try:
                paths = [image.path for image in scan["series"].slices] if "series" in scan else scan["image"]
                origin = mask_origin(model, paths)
            except VoxmixError:  # an unreadable scan is reported in its turn, like any other bad one
                items.append(item)
                continue
            if settings.overwrite or not self._is_current(scan["case"], origin):
                items.append(item | {"origin": origin})
        return items

    def _is_current(self, case: str, origin: str) -> bool:
        path = mask_path(self.settings.output_dir, case, self._format)
        if self._format == "nifti":
            return is_current(path, origin)
        from ..dicom.output import is_current_dicom

        return is_current_dicom(path, origin)
