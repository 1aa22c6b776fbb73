"""What ``inference.json`` runs around its evaluator: finding the scans that still need a mask, and reporting."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ..bundle.catalog import LOCATOR, WEIGHTS, untrained
from ..bundle.guard import check_config
from ..bundle.settings import Settings
from ..bundle.table import Affects
from ..dataset.cases import item_name
from ..dataset.scans import find_scans, passed_over, unsegmented
from ..errors import VoxmixError
from ..image.io import read_mask, stem
from ..image.stamp import in_the_way, is_current, mask_origin, stamped_origin
from ..review.records import PAGE, Review
from ..store.fingerprint import fingerprint
from ..store.record import RECORD, read_record
from ..transforms.plan import Plan
from ..util import ranks
from ..util.console import progress, say
from ..util.files import check_writable, clear_partial, digest, file_digest, walk
from .dicom_scans import DicomScans
from .ensemble import add_search, member_config
from .evaluator import ScanEvaluator
from .focusing import add_focus
from .saving import mask_path, probabilities_path
from .speed import add_runtime, runtime_of
from .status import overall_state, write_status


def require_trained(settings: Settings, trained: bool) -> None:
    if not trained:
        raise untrained(settings.bundle_root)
    if not (settings.bundle_root / WEIGHTS).is_file():
        raise VoxmixError(f"{settings.bundle_root / WEIGHTS}: no such file. Pass the bundle's folder as --bundle_root.")
    own = settings.config.folder
    if own != Path() and (own / RECORD).is_file() and read_record(own) != read_record(settings.bundle_root):
        raise VoxmixError(f"{settings.bundle_root}: is another run than the config in {own}. Use its own configs.")


def require_usable(settings: Settings, trained: bool) -> None:
    """Refuse an inference config that cannot predict as it is asked to."""
    check_config("inference", settings)
    require_trained(settings, trained)
    if "ablate" in settings.values and (settings.bundle_root / RECORD).is_file():
        then = read_record(settings.bundle_root).architecture.get("ablate", False)
        if settings.ablate != then:
            raise VoxmixError(f"{settings.bundle_root}: was trained with ablate {then}. Leave ablate out.")
    add_runtime(settings.config.get("inferer"), settings)
    add_search(settings.config.get("inferer"), settings)
    add_focus(settings)


def training_facts(bundle: Path) -> dict[str, Any]:
    """What a scan and its mask are held against, to warn of the unusual."""
    return read_record(bundle).data if (bundle / RECORD).is_file() else {}


class _Pending(list[dict[str, Any]]):
    """The data list that :class:`Scans` made, as against a user's own."""


class Scans:
    """The scans to segment. Building this reads nothing; a run calls :meth:`require` first."""

    def __init__(self, settings: Settings, plan: Plan, trained: bool) -> None:
        self.settings, self.plan, self.trained = settings, plan, trained
        self._format = settings.format or "nifti"
        self._unread: list[str] = []
        self._notes: list[str] = []
        self._current: dict[str, str] = {}  # the origin of each case whose mask is up to date
        self._reviewed = False

    @property
    def pending(self) -> list[dict[str, Any]]:
        """The data list: every scan without an up-to-date mask, or nothing while the input is faulty."""
        try:
            return _Pending(self._pending)
        except VoxmixError:
            return _Pending()

    def require(self) -> None:
        if self.settings.status and ranks.rank() == 0:
            write_status(self.settings.status, "running")
        require_usable(self.settings, self.trained)
        if stem(out := self.settings.output_dir):
            raise VoxmixError(f"{out}: looks like a file's name. Give a folder for the masks.")
        check_writable(out)
        clear_partial(out)
        if isinstance(evaluator := self.settings.config.get("evaluator"), ScanEvaluator):
            evaluator.when_done = self._conclude
        if not isinstance(items := self.settings.config.get("dataset#data"), _Pending):
            if self._format != "nifti":
                raise VoxmixError(f"the format {self._format} does not go with your own data list. Use --dataset_dir.")
            if not items:
                raise VoxmixError("the data list is empty. Give at least one scan.")
            if self._filter:
                raise VoxmixError(
                    f"--{next(iter(self._filter))} does not go with your own data list. Use --dataset_dir."
                )
            for item in items:
                item.update(self._common | ({"keep_probabilities": True} if self.settings.probabilities else {}))
            return
        self._require_no_scans_in(out)

        if self._dicom:
            self._dicom.link_codes(out, bool(self.settings.overwrite))
            self._unread = self._dicom.unread
            for case, why in self._dicom.skipped.items():
                say(f"note: {case} is left out: {why}")
            if not self._found:
                say("warning: no series matches, so nothing is segmented.")
        else:
            scans = [path for item in self._found for path in item["image"]]
            self._notes = unsegmented(self._source, scans, skip=self._skip)
            for text in self._notes:
                say(f"warning: {text}")
        if done := len(self._found) - len(self._pending):
            say(f"{done} of {len(self._found)} scans already have an up-to-date mask.")

    def report(self) -> None:
        if not self._reviewed:  # there was nothing to predict, or the evaluator is the user's own
            self._conclude({})
        if self._cases:
            say(f"The masks are in {self.settings.output_dir}")
        if self._unread:
            raise VoxmixError(f"{len(self._unread)} file(s) were not read; the rest are done. {self._unread[0]}")

    def _conclude(self, failures: Mapping[str, str]) -> None:
        """Write the review of all masks in the folder, and the status of this run's scans."""
        self._reviewed, out, review = True, self.settings.output_dir, self._review
        if ranks.rank():
            return
        for case, origin in self._current.items():
            review.keep(case, mask_path(out, case, self._format), origin, self._common["training"].get("calibration"))
        everything = review.write(failures, [*self._unread, *self._notes]) if self._cases else []
        if own := [one for one in everything if one.case in self._cases]:
            say(f"Review {len(own)} case(s), {sum(bool(one.warnings) for one in own)} with warnings: {out / PAGE}")
        if self.settings.status:
            skipped = self._dicom.skipped if self._filter and self._dicom else {}
            cases: list[dict[str, object]] = [
                {"case": case, "state": "failed", "reason": why} for case, why in failures.items()
            ]
            cases += [review.status_of(one) | {"new": one.case not in self._current} for one in own]
            cases += [{"case": case, "state": "skipped", "reason": why} for case, why in skipped.items()]
            error = next(iter([*failures.values(), *self._unread]), None)
            write_status(self.settings.status, overall_state(cases, self._notes, error), cases, self._notes, error)

    @cached_property
    def _cases(self) -> set[str]:
        """All that this run was given, whether or not they needed a mask."""
        items = self.settings.config.get("dataset#data")
        return {item["case"] for item in self._found} if isinstance(items, _Pending) else set(map(item_name, items))

    @cached_property
    def _review(self) -> Review:
        others = len(self.settings.ensemble or ())
        name = self.settings.bundle_root.resolve().name + f" and {others} more" * bool(others)
        return Review(self.settings.output_dir, name)

    @cached_property
    def _common(self) -> dict[str, Any]:
        return {"training": training_facts(self.settings.bundle_root), "review": self._review}

    @property
    def _filter(self) -> dict[str, list[str]]:
        return {
            name: given for name in ("modality", "description", "body_part") if (given := getattr(self.settings, name))
        }

    def _require_no_scans_in(self, out: Path) -> None:
        """The output folder is not searched, so among the scans it may hold nothing but masks."""
        if not (self._skip and out.resolve().is_relative_to(self._source.resolve())):
            return
        masks = [path for path in walk(out) if self._is_mask(path)]
        if passed_over(out, masks, reads_dicom=bool(self._dicom)):
            raise VoxmixError(f"{out}: holds some of the scans, which would be left out. Choose another output folder.")

    def _is_mask(self, path: Path) -> bool:
        """Whether voxmix wrote it, or it is a label map named after a case, as a corrected mask is."""
        if path.name.endswith((".rtstruct.dcm", ".seg.dcm")) or (stem(path) and stamped_origin(path)):
            return True
        with suppress(VoxmixError):
            if stem(path) and any(path.name.startswith(item["case"]) for item in self._found):
                return read_mask(path) is not None
        return False

    @property
    def _source(self) -> Path:
        if self.settings.dataset_dir is None:
            raise VoxmixError("no scans were given. Pass --dataset_dir.")
        return self.settings.dataset_dir

    @property
    def _skip(self) -> Path | None:
        return None if self.settings.output_dir.resolve() == self._source.resolve() else self.settings.output_dir

    @cached_property
    def _dicom(self) -> DicomScans | None:
        found = DicomScans.find(self._source, self._skip, self._format, self.settings.phase)
        if found:
            found.choose(**self._filter)
        return found

    @cached_property
    def _found(self) -> list[dict[str, Any]]:
        if self._dicom:
            return self._dicom.items
        found = find_scans(self._source, self.plan.in_channels, skip=self._skip, names=self.plan.channels)
        if self._filter:
            raise VoxmixError(
                f"--{next(iter(self._filter))} chooses among DICOM series, but these scans are not DICOM. Leave it out."
            )
        out = self.settings.output_dir
        if any(path.parent.resolve() == out.resolve() for paths in found.values() for path in paths):
            raise VoxmixError(f"{out}: holds the scans, which masks of the same name would replace. Choose another.")
        return [{"case": case, "image": list(paths)} for case, paths in found.items()]

    @cached_property
    def _pending(self) -> list[dict[str, Any]]:
        settings, found = self.settings, self._found
        folders = settings.config.get("other_members").folders
        others = [member_config(one, settings, "cpu").get("settings") for one in folders]
        files = [one.bundle_root / name for one in (settings, *others) for name in (WEIGHTS, LOCATOR)]
        model = digest(
            [fingerprint(one, Affects.PREDICTION) for one in (settings, *others)],
            [file_digest(path) for path in files if path.is_file()],
            runtime_of(settings).identity(),
        )
        common = self._common | {"format": self._format}
        items = []
        for scan in progress(found, "looking for earlier masks", unit="scan"):
            item = scan | common | {"keep_probabilities": bool(settings.probabilities)}
            try:
                paths = [image.path for image in scan["series"].slices] if "series" in scan else scan["image"]
                origin = mask_origin(model, list(dict.fromkeys(paths)))  # frames share a file
            except VoxmixError:  # an unreadable scan is reported in its turn, like any other bad one
                items.append(item)
                continue
            if settings.overwrite or not self._is_done(scan["case"], origin):
                items.append(item | {"origin": origin})
            else:
                self._current[scan["case"]] = origin
        return items

    def _is_done(self, case: str, origin: str) -> bool:
        soft = probabilities_path(self.settings.output_dir, case)
        if not self.settings.probabilities or (written_from := stamped_origin(soft)) == origin:
            return self._is_current(case, origin)
        if written_from is None and soft.exists():
            raise in_the_way(soft, edited=False)
        return self._is_current(case, "another")  # the mask will be written again, so it must not have been edited

    def _is_current(self, case: str, origin: str) -> bool:
        path = mask_path(self.settings.output_dir, case, self._format)
        if self._format == "nifti":
            return is_current(path, origin)
        from ..dicom.output import is_current_dicom

        return is_current_dicom(path, origin)
