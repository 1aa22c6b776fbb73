"""What ``inference.json`` runs: finding the scans that still need a mask, predicting them, and reporting."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bundle.catalog import LOCATOR, WEIGHTS, read_config
from ..bundle.fingerprint import fingerprint
from ..bundle.record import RECORD, read_record
from ..config.settings import Affects, Settings
from ..config.tree import part
from ..config.workflow import Config, Workflow
from ..dataset.cases import item_name
from ..dataset.layouts import find_scans, unsegmented
from ..dataset.scans import holds_images, passed_over
from ..dataset.structure_template import Template
from ..dicom.files import UNDECIDED, dicom_files, holds_dicom, require_libraries
from ..errors import VoxmixError
from ..image.io import read_mask, stem
from ..image.stamp import in_the_way, mask_origin, model_of, stamped_origin
from ..planning.series import dicom_cases, trained_modalities
from ..review.records import PAGE, Review
from ..transforms.plan import Plan
from ..util import ranks
from ..util.console import progress, say
from ..util.files import check_writable, clear_partial, digest, file_digest, walk
from .ensemble import member_config, member_folders
from .evaluator import ScansFailed
from .predictor import check_prediction, training_facts
from .privacy import PathHider, code_named_cases
from .runtime import Runtime
from .saving import is_up_to_date, mask_path, name_values, probabilities_path
from .status import overall_state, write_status

if TYPE_CHECKING:
    from ..dicom.joining import Joined


def predict(workflow: Workflow) -> None:
    """Write a mask for each scan that has no up-to-date one, then the review and the status."""
    settings: Settings = workflow.get("settings")
    if settings.status and ranks.rank() == 0:
        write_status(settings.status, "running")
    check_prediction(workflow)
    if stem(out := settings.output_dir):
        raise VoxmixError(f"{out}: looks like a file's name. Give a folder for the masks.")
    check_writable(out)
    clear_partial(out)
    scans: Scans = workflow.get("scans")
    if part(workflow.config.tree, "dataset#data") == "$@scans.pending":
        cases = scans.find()
    else:
        cases = scans.take(workflow.get("dataset").data)
    workflow.get("predictor").load_others()
    scans.begin()
    try:
        workflow.get("evaluator").run()
    except ScansFailed as error:
        scans.conclude(cases, error.failures)
        raise
    scans.conclude(cases, {})
    if cases:
        say(f"The masks are in {out}")
    if scans.unread:
        raise VoxmixError(f"{len(scans.unread)} file(s) were not read; the rest are done. {scans.unread[0]}")


class DicomScans:
    """An export's series. Building this reads every file's header.

    Attributes:
        unread: what is wrong with each file that belongs to no series.
        cases, skipped: the cases that :meth:`choose` has taken, and why it has left out each other series.
    """

    def __init__(self, source: Path, skip: Path | None, phase: float | None = None) -> None:
        require_libraries()
        from ..dicom.export import read_export, read_files

        if skip and skip.resolve().is_relative_to(source.resolve()):
            others = [path for path in dicom_files(skip) if not path.name.endswith((".rtstruct.dcm", ".seg.dcm"))]
            if read_files(others).series:
                raise VoxmixError("the output folder holds some of the scans, which would be left out. Choose another.")
        self.export = read_export(source, skip=skip, phase=None if phase is None else str(phase))
        claimed = {fault for series in self.export.series.values() for fault in series.faults}
        self.unread = [fault for fault in self.export.faults.values() if fault not in claimed]
        self.skipped: dict[str, str] = {}
        self.cases: list[Joined] = []

    @classmethod
    def find(cls, source: Path, skip: Path | None, kind: str, phase: float | None = None) -> "DicomScans | None":
        """The DICOM files, if DICOM is to be written or there are no other scans. ``kind`` is the masks' format."""
        if not source.exists() or (kind == "nifti" and holds_images(source, skip=skip)):
            return None
        if not holds_dicom(source, skip=skip):
            if kind == "nifti":
                return None
            raise VoxmixError(f"the format {kind} refers to DICOM slices, and the scans hold none. Give DICOM.")
        if kind == "nifti" and skip is None:
            raise VoxmixError("the output folder holds the scans, so masks would be taken for scans. Choose another.")
        return cls(source, skip, phase)

    def choose(self, cases: Sequence["Joined"], **wanted: Sequence[str]) -> None:
        """Take the ``cases`` of which a series passes the :class:`SeriesFilter` of ``wanted``."""
        from ..dicom.export import SeriesFilter

        objection = SeriesFilter(**wanted).objection
        self.cases = [case for case in cases if not all(map(objection, case.channels))]
        taken = {series for case in self.cases for series in case.channels}
        others = [series for series in self.export.series.values() if series not in taken]
        self.skipped = {series.case: objection(series) or "it is none of a case's channels." for series in others}

    @property
    def items(self) -> list[dict[str, Any]]:
        return [
            {
                "case": case.base.case,
                "image": [image.path for series in case.channels for image in series.images],
                "paths": [case.base.case],
                "series": case.base,
                "joined_series": case,
            }
            for case in self.cases
        ]

    def link_codes(self, out: Path, overwrite: bool = False) -> None:
        from ..dicom.identifiers import identifiers_beside, link_results, refuse_reused_uids

        if not overwrite and any(out.glob("case_*")):
            refuse_reused_uids(identifiers_beside(out), self.export)
        link_results(out, self.export)
        if not self.export.series:
            raise VoxmixError(" ".join(["the scans hold no CT, MR or PET series. Export series.", *self.unread[:1]]))


class Scans:
    """The scans to segment. Building this reads nothing.

    Attributes:
        unread: what is wrong with each DICOM file that belongs to no series.
    """

    def __init__(self, settings: Settings, plan: Plan, config: Config) -> None:
        self.settings, self.plan, self.config, self._format = settings, plan, config, settings.format
        self.unread: list[str] = []
        self._notes: list[str] = []
        self._started: list[str] = []
        self._current: dict[str, str] = {}  # the origin of each case whose mask is up to date

    @property
    def pending(self) -> list[dict[str, Any]]:
        """The data list: every scan without an up-to-date mask, or nothing while the input is faulty."""
        try:
            return self._pending
        except VoxmixError:
            return []

    def find(self) -> set[str]:
        """Refuse faulty input, and say what is left out. Returns all cases, whether or not they need a mask."""
        out = self.settings.output_dir
        self._require_no_scans_in(out)
        if self.settings.repair and (self.settings.repair != "resample" or self.plan.in_channels == 1):
            raise VoxmixError("in prediction, --repair can only resample a scan's further channels. Leave it out.")
        if self.settings.template:
            self._template.check(self.settings.template, self.plan.labels)
        if self._dicom:
            self._dicom.link_codes(out, self.settings.overwrite)
            self.unread = self._dicom.unread
            self._notes = passed_over(self._source, skip=self._skip, reads_dicom=True)  # the terminal has had them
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
        self._started = [item["case"] for item in self._pending]
        return {item["case"] for item in self._found}

    def take(self, items: Sequence[dict[str, Any]]) -> set[str]:
        """Make a data list of the user's own ready for prediction. Returns its cases."""
        if self._format != "nifti":
            raise VoxmixError(f"the format {self._format} does not go with your own data list. Use --dataset_dir.")
        if not items:
            raise VoxmixError("the data list is empty. Give at least one scan.")
        if self._filter:
            raise VoxmixError(f"--{next(iter(self._filter))} does not go with your own data list. Use --dataset_dir.")
        for item in items:
            item.update(self._common | ({"keep_probabilities": True} if self.settings.probabilities else {}))
        return set(map(item_name, items))

    def begin(self) -> None:
        """Have an earlier review say which masks are under way, so that it stays true if this run is killed."""
        if not ranks.rank():
            if self._started and self._format == "nifti":
                name_values(self.settings.output_dir, self.plan, self._started)
            self._review.begin(self._started)

    def conclude(self, cases: set[str], failures: Mapping[str, str]) -> None:
        """Write the review of all masks in the folder, and the status of this run's ``cases``."""
        out, review = self.settings.output_dir, self._review
        if ranks.rank():
            return
        hide = PathHider(self.settings.dataset_dir) if self.settings.dataset_dir else str
        failures, notes = {case: hide(why) for case, why in failures.items()}, list(map(hide, self._notes))
        skipped = self._dicom.skipped if self._dicom else {}
        for case, origin in self._current.items():
            review.keep(case, mask_path(out, case, self._format), origin, self._common["training"].get("calibration"))
        undecided = {
            case: f"{case}: was skipped, since {why}"
            for case, why in skipped.items()
            if UNDECIDED in why and not mask_path(out, case, self._format).exists()
        }
        review.note_outcomes(cases, {**failures, **undecided})
        everything = review.write([*self.unread, *notes]) if cases or undecided else []
        reviews = [entry for entry in everything if entry.case in cases]
        if reviews:
            warned = sum(bool(entry.warnings) for entry in reviews)
            say(f"Review {len(reviews)} case(s), {warned} with warnings: {out / PAGE}")
        if self.settings.status:
            states: list[dict[str, Any]] = [
                {"case": case, "state": "failed", "reason": why} for case, why in failures.items()
            ]
            states += [review.status_of(entry) | {"new": entry.case not in self._current} for entry in reviews]
            states += [{"case": case, "state": "skipped", "reason": why} for case, why in skipped.items()]
            error = next(iter([*failures.values(), *self.unread]), None)
            write_status(self.settings.status, overall_state(states, notes, error), states, notes, error)

    @cached_property
    def _review(self) -> Review:
        others = len(self.settings.ensemble or ())
        name = self.settings.bundle_root.resolve().name + f" and {others} more" * bool(others)
        return Review(self.settings.output_dir, name)

    @cached_property
    def _template(self) -> Template:
        """The user's, or the usual one. Unless it names the model, that is the bundle's folder and version."""
        path, bundle = self.settings.template, self.settings.bundle_root
        if self._format == "nifti":
            if path:
                raise VoxmixError("--template is for DICOM output. Add --format rtstruct or seg, or leave it out.")
            return Template()
        given = Template.read(path) if path else Template()
        version = given.version or str(read_config(bundle, "metadata").get("version", ""))
        return given.model_copy(update={"model": given.model or self._review.model, "version": version})

    @cached_property
    def _common(self) -> dict[str, Any]:
        bundles = [self.settings.bundle_root, *member_folders(self.settings, {})]
        scans = frozenset(
            scan for bundle in bundles if (bundle / RECORD).is_file() for scan in read_record(bundle).scan_hashes
        )
        return {"training": training_facts(bundles[0]), "training_scans": scans, "review": self._review}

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
            cases = dicom_cases(found.export, self.plan, self.settings)
            modality = self.settings.modality or trained_modalities(cases, self.plan)
            found.choose(cases, **self._filter | {"modality": modality})
        return found

    @cached_property
    def _found(self) -> list[dict[str, Any]]:
        if self._dicom:
            return self._dicom.items
        found = find_scans(self._source, self.plan.in_channels, skip=self._skip, names=self.plan.channels)
        of_dicom = (*self._filter, "channels", "grid", "pet_units")
        if given := [name for name in of_dicom if getattr(self.settings, name)]:
            raise VoxmixError(f"--{given[0]} is for DICOM series, but these scans are not DICOM. Leave it out.")
        out = self.settings.output_dir
        if any(path.parent.resolve() == out.resolve() for paths in found.values() for path in paths):
            raise VoxmixError(f"{out}: holds the scans, which masks of the same name would replace. Choose another.")
        codes = code_named_cases(found, self._source, self._skip, out)
        return [{"case": codes.get(case, case), "image": list(paths)} for case, paths in found.items()]

    def _model_keys(self) -> tuple[str, str]:
        """Hashes of the weights, and of all else that decides a mask apart from the scan."""
        settings = self.settings
        members = [
            member_config(folder, settings, "cpu") for folder in member_folders(settings, self.config.tree["folds"])
        ]
        bundles = [(self.config, settings), *((config, config.start().get("settings")) for config in members)]
        files = [config.bundle_root / name for config, _ in bundles for name in (WEIGHTS, LOCATOR)]
        weights = digest([file_digest(path) for path in files if path.is_file()])
        runtime = Runtime(settings.runtime, settings.precision).identity()
        template = [self._template.model_dump(exclude_unset=True)] if settings.template else []
        return weights, digest([fingerprint(*bundle, Affects.MASKS) for bundle in bundles], runtime, *template)

    @cached_property
    def _pending(self) -> list[dict[str, Any]]:
        settings, found, model = self.settings, self._found, self._model_keys()
        common = self._common | {"format": self._format, "template": self._template}
        items = []
        for scan in progress(found, "looking for earlier masks", unit="scan"):
            item = scan | common | {"keep_probabilities": settings.probabilities}
            try:
                origin = mask_origin(*model, scan["joined_series"].files if "series" in scan else scan["image"])
            except VoxmixError:  # an unreadable scan is reported in its turn, like any other bad one
                items.append(item)
                continue
            if settings.overwrite or not self._is_done(scan["case"], origin):
                items.append(item | {"origin": origin, "protect": not settings.overwrite})
            else:
                self._current[scan["case"]] = origin
        return items

    def _is_done(self, case: str, origin: str) -> bool:
        out, kind = self.settings.output_dir, self._format
        path, soft = mask_path(out, case, kind), probabilities_path(out, case)
        if not self.settings.probabilities or (written_from := stamped_origin(soft)) == origin:
            return is_up_to_date(path, kind, origin)
        if written_from is None and soft.exists():
            raise in_the_way(soft, edited=False)
        return is_up_to_date(path, kind, f"{model_of(origin)}.another")  # it is written again, so it must be unedited
