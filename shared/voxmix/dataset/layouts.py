"""Opening a data set, or a part of one, in any of the ``LAYOUTS``, and listing its cases, scans or masks."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import VoxmixError, some
from ..image.io import stem, stems
from ..util.console import say
from ..util.files import child, entries, walk
from ..util.names import is_organ_name, plain
from .case_folders import CaseFolder, absolute, case_of, find_case_folders, find_kits, is_kits_2019, usual_channels
from .cases import ABSENT, UNLISTED, Case, DataSet, Finding, complete, file_key, pair_by_name, require_finished
from .description import Description, read_description, read_label_description
from .scans import channel_groups, contents, holds_images, list_files, passed_over

_LABELS = re.compile(r"labels(tr|ts|va|val)?", re.I)
_ANY_LABEL_MAP = re.compile(r"(seg|segmentation|label|labelmap|mask|gt|pred|prediction|out|output|result)s?")
_SERIES_CODE = re.compile(r"case_[0-9a-f]{10}(_phase.+)?", re.I)
_KITS_ORGANS = {1: "kidney", 2: "tumour"}
_DOWNLOAD = "Download the images, which KiTS gives out separately."


class Layout:
    """Loose files, each named after its case. Any other layout is a subclass with an entry in ``LAYOUTS``.

    Attributes:
        masks, images: the file or folder with the label maps, and that with the scans.
        tops, roots: where to look for ``dataset.json`` and ``cases.csv``: to train, and to describe the masks.
        folders: the cases that have a folder each.
    """

    folders: Sequence[CaseFolder] = ()

    def __init__(self, source: Path, skip: Path | None = None, channels: Sequence[str] = ()) -> None:
        self.source, self.skip, self.channels = source, skip, channels
        self.masks = child(source, "labelsTr", "labels") or source
        self.folder = self.masks.absolute().parent if self.masks.is_file() else self.masks.absolute()
        part = _LABELS.fullmatch(self.folder.name)
        self.images = child(self.folder.parent, f"images{part[1] or ''}") if part else None
        self.tops, self.roots = [source], [self.folder.parent] if part else []

    def detect(self) -> bool:
        """Whether ``source`` has this layout. If so, the attributes are set to suit."""
        return True

    @property
    def description(self) -> Path | None:
        described = _first("dataset.json", self.folder, *self.roots)
        return described if described or self.roots else _description_beside(self.folder)

    @property
    def table(self) -> Path | None:
        return _first("cases.csv", *self.roots)

    def described(self, labels: Path | None = None) -> Description:
        """What the data set says of its labels, unless the user gives a ``labels`` file."""
        return read_label_description(labels) if labels else self.read(self.description)

    def read(self, described: Path | None) -> Description:
        return read_description(described) if described else Description()

    def listed_pairs(self) -> tuple[tuple[str, str], ...]:
        """The (image, label) paths in the lists of ``dataset.json``."""
        lists = self.described()
        return (*lists.pairs, *lists.validation, *lists.test)

    def loose_files(self, folders: Collection[CaseFolder]) -> dict[str, Path]:
        """The image files outside these case folders, by name."""
        taken = {folder.path for folder in folders}
        files = list_files(self.source, skip=self.skip, taken=taken)
        return {name: path for name, path in files.items() if path not in taken}

    def folder_labels(self) -> dict[str, Path]:
        return {folder.name: folder.label for folder in self.folders if folder.label}

    def folder_masks(self) -> list[Path]:
        return [path for folder in self.folders if folder.label for path in (folder.label, *folder.other_masks)]

    def check_scans(self) -> list[str]:
        """Warnings about cases that lack their scan. A layout may also refuse here."""
        return []

    def pair(self, description: Description) -> tuple[DataSet, list[Path]]:
        """The labelled cases, and the files and folders that are accounted for."""
        raise VoxmixError(
            f"{self.source}: no cases found. It holds {contents(self.source)}. "
            "Give a folder with imagesTr/ and labelsTr/, with images/ and labels/, or with a folder for each case: "
            "as in KiTS, or with the scan beside seg.nii.gz or beside one mask per organ in segmentations/."
        )


class Decathlon(Layout):
    """A folder of scans beside one of labels: the Decathlon's, nnU-Net's, or plain ``images`` and ``labels``."""

    def detect(self) -> bool:
        self._scans = child(self.source, "imagesTr", "images") or self.source
        return self.source not in (self._scans, self.masks)

    def pair(self, description: Description) -> tuple[DataSet, list[Path]]:
        images = list_files(self._scans)
        names = {name.casefold() for name in (*images, *channel_groups(images))}
        named = [path for path in entries(self.masks) if path.name.casefold() in names and path.is_dir()]
        labels = list_files(self.masks, taken=[folder for folder in named if _is_one_case(folder, names, ())])
        dataset = pair_by_name(images, labels, description)
        tests = [path for name in ("imagesTs", "labelsTs") if (path := child(self.source, name)) and holds_images(path)]
        notes = [f"the test cases in {some(folder.name for folder in tests)} are not used."] if tests else []
        held_out = {file_key(label) for _, label in description.validation}
        if count := sum(case.name.casefold() in held_out for case in dataset.cases):
            notes.append(f"the {count} case(s) under 'validation' join the others, since voxmix makes its own folds.")
        findings = (*dataset.findings, *(Finding("", "note", note) for note in notes))
        return replace(dataset, findings=findings), [*images.values(), *labels.values(), *tests]


class Kits(Layout):
    """KiTS's repository, its folder of cases, or one case's folder."""

    def detect(self) -> bool:
        self.folders = find_kits(self.source)
        if self.folders:
            first = self.folders[0].path
            self.tops = self.roots = [first.parent] if first == absolute(self.source) else [self.source, first.parent]
            self.images = self.source if any(folder.scans for folder in self.folders) else None
        return bool(self.folders)

    def read(self, described: Path | None) -> Description:
        """KiTS's organs and channel apply where ``dataset.json`` is silent."""
        description = super().read(described)
        labels = description.labels or _KITS_ORGANS | ({} if is_kits_2019(self.roots[-1]) else {3: "cyst"})
        return replace(description, labels=labels, channels=description.channels or ("CT",))

    def listed_pairs(self) -> tuple[tuple[str, str], ...]:
        return ()

    def loose_files(self, folders: Collection[CaseFolder]) -> dict[str, Path]:
        return {}

    def folder_labels(self) -> dict[str, Path]:
        if labels := super().folder_labels():
            return labels
        raise VoxmixError(
            f"{self.roots[-1]}: has no label for {some((case.name for case in self.folders if case.scans), 3)}. "
            "Put a segmentation.nii.gz or aggregated_MAJ_seg.nii.gz beside each scan."
        )

    def check_scans(self) -> list[str]:
        if not self.images:
            raise VoxmixError(f"{self.roots[-1]}: has KiTS labels but no imaging.nii.gz. {_DOWNLOAD}")
        bare = [folder.name for folder in self.folders if folder.label and not folder.scans]
        warning = f"{len(bare)} case(s) have no imaging.nii.gz and get no mask: {some(bare)}. Download them."
        return [warning] if bare else []

    def pair(self, description: Description) -> tuple[DataSet, list[Path]]:
        self.check_scans()
        labels = self.folder_labels()
        # A listed label gives its case by its folder, or by its own name if the list was made for another layout.
        known, listed = {folder.name.casefold() for folder in self.folders}, set()
        for path in (Path(label.replace("\\", "/")) for _, label in description.pairs):
            in_folder = path.parent.name.casefold() in known
            listed.add(file_key(path.parent.name if in_folder else case_of(path) or path.name))
        scans = {folder.name: scan for folder in self.folders for scan in folder.scans.values()}
        cases, findings = [], []
        for name, label in labels.items():
            if listed and name.casefold() not in listed:
                findings.append(Finding(name, "warning", UNLISTED))
            elif name in scans:
                cases.append(Case(name, (scans[name],), label))
            else:
                findings.append(Finding(name, "error", f"{label} has no imaging.nii.gz beside it. {_DOWNLOAD}"))
        findings += [Finding(name, "warning", ABSENT) for name in sorted(listed - known)]
        dataset = DataSet(tuple(cases), description, (*findings, *_unlabelled(self.folders)))
        return dataset, [*scans.values(), *self.folder_masks()]


class FolderPerCase(Layout):
    """TotalSegmentator's and BraTS's layout, or one case's folder of it."""

    def detect(self) -> bool:
        self.folders = find_case_folders(self.source, self.channels, skip=self.skip)
        if not self.roots and (labelled := [folder for folder in self.folders if folder.label]):
            self.roots = [self.folder.parent if labelled[0].path == self.source else self.folder]
            self.images = self.source if any(folder.scans for folder in labelled) else None
        return bool(self.folders)

    def pair(self, description: Description) -> tuple[DataSet, list[Path]]:
        paired = [folder for folder in self.folders if folder.label and folder.scans]
        if not paired:
            return super().pair(description)
        channels = description.channels or usual_channels(paired)
        cases, findings, used = [], [], self.folder_masks()
        for folder in self.folders:
            try:
                if folder.label:
                    cases.append(Case(folder.name, folder.images(channels), folder.label))
                    used += cases[-1].images
                    continue
            except VoxmixError as error:
                findings.append(Finding(folder.name, "error", str(error)))
            used += folder.scans.values()
        findings += _unlabelled(self.folders)
        if len(channels) > 1 and not description.channels:
            findings.append(Finding("", "note", f"the channels are {some(channels, 20)}, in this order."))
        return DataSet(tuple(cases), replace(description, channels=channels), tuple(findings)), used


#: Tried in this order. The last fits anything.
LAYOUTS = (Decathlon, Kits, FolderPerCase, Layout)


def open_dataset(source: Path) -> Layout:
    """Accept a data set, its labels folder, one file in that folder, or any other file or folder."""
    layout = _detect(source)
    # The name of a KiTS file says too little, unless the case's scan is there.
    if source.is_file() and case_of(source) and (case := _detect(source.parent)).images:
        layout = case
        layout.masks = source
    for root in layout.roots:
        require_finished(root)
    return layout


def _detect(source: Path, skip: Path | None = None, channels: Sequence[str] = ()) -> Layout:
    """The first layout that fits, without the folder ``skip``. Files named after ``channels`` mark a case's folder."""
    return next(layout for kind in LAYOUTS if (layout := kind(source, skip, channels)).detect())


def is_dataset(folder: Path) -> bool:
    """Whether a folder is a data set, or the start of one, that no command may write its results into."""
    return bool(child(folder, "imagesTr", "labelsTr")) or Decathlon(folder).detect() or Kits(folder).detect()


def find_cases(root: Path) -> DataSet:
    """Pair the scans of ``root`` with their labels. A scan or label without a partner becomes a finding.

    Raises:
        VoxmixError: if the folder is no data set, or its ``dataset.json`` or ``cases.csv`` cannot be read.
    """
    if not root.is_dir():
        raise VoxmixError(f"{root}: no such folder. Check the path.")
    require_finished(root)
    layout = _detect(root)
    described, table = (_first(name, *layout.tops) for name in ("dataset.json", "cases.csv"))
    dataset, used = layout.pair(layout.read(described))
    return complete(dataset, passed_over(root, used), table)


def labels_by_case(
    source: Path, *, skip: Path | None = None, cases: Collection[str] = (), organs: Collection[str] = ()
) -> dict[str, Path]:
    """The label maps at or under ``source``, by their case's name. A folder with one mask per organ counts as one.

    Such a folder is ``source`` or lies directly in it, and has no mask that is named after one of the ``cases``. It is
    named after a case or a series, or has a mask that is named after an organ or as a mask of another subfolder is.
    ``organs`` are names to know besides the common ones. A lone file such as ``seg.nii.gz`` is a label map.
    """
    layout = _detect(source, skip)
    if labels := layout.folder_labels():
        return dict(sorted((layout.loose_files(layout.folders) | labels).items()))
    known, organ_keys = {name.casefold() for name in cases}, set(map(plain, organs))
    inside = [path for path in entries(source) if path.is_dir() and not (skip and path.resolve() == skip.resolve())]
    counts = Counter(name for folder in inside for name in set(stems(folder)))
    known |= {folder.name.casefold() for folder in inside if any(counts[name] > 1 for name in stems(folder))}
    holds_cases = any(_is_case_name(folder.name, known) for folder in inside)
    if stems(source) and not holds_cases and _is_one_case(source, known, organ_keys, skip):
        return {absolute(source).name: _label_in(source, organ_keys, skip)}
    taken = [folder for folder in inside if _is_one_case(folder, known, organ_keys, skip)]
    files = list_files(source, skip=skip, taken=taken)
    return files | {folder.name: _label_in(folder, organ_keys, skip) for folder in taken}


def find_scans(
    source: Path, channels: int = 1, *, skip: Path | None = None, names: Sequence[str] = ()
) -> dict[str, tuple[Path, ...]]:
    """The scans to segment, by case: one file, a folder, or a data set's ``imagesTs``, ``images`` or ``imagesTr``.

    A four-digit ending counts as a channel number if the model has several ``channels`` or all such endings are
    ``_0000``. Otherwise it is part of the name, as in ``scan_0017``. Where each case has a folder, it is named after
    that, and its files are put in the order of the channels' ``names``.
    """
    folders = [child(source, name) for name in ("imagesTs", "images", "imagesTr")]
    source = next((folder for folder in folders if folder and entries(folder)), source)
    layout = _detect(source, skip, names)
    for warning in layout.check_scans():
        say(f"WARNING: {warning}")
    cases = layout.folders if any(folder.scans for folder in layout.folders) else []
    files = layout.loose_files(cases)
    groups = channel_groups(files)
    if channels == 1 and any(set(group) != {0} for group in groups.values()):
        groups = {}
    groups = {name: group for name, group in groups.items() if set(group) <= set(range(channels))}
    grouped = {path for group in groups.values() for path in group.values()}
    scans: dict[str, tuple[Path, ...]] = {name: (path,) for name, path in files.items() if path not in grouped}
    wanted = names or usual_channels(cases)
    scans |= {folder.name: folder.images(wanted) for folder in cases if folder.scans}
    taken = {name.casefold(): paths[0] for name, paths in scans.items()}
    for name, group in groups.items():
        paths = tuple(group.values())
        if name.casefold() in taken:
            raise VoxmixError(f"{taken[name.casefold()]} and {paths[0]} would both be the case '{name}'. Rename one.")
        scans[name] = paths
    return dict(sorted(scans.items()))


def scans_by_case(source: Path) -> dict[str, tuple[Path, ...]]:
    """The scans under ``source``, by their case's name in lower case."""
    layout = _detect(child(source, "imagesTr", "images") or source)
    layout.check_scans()
    files = layout.loose_files(layout.folders)
    channels = {name.casefold(): tuple(group.values()) for name, group in channel_groups(files).items()}
    single = {name.casefold(): (path,) for name, path in files.items()}
    in_folders = {folder.name.casefold(): tuple(folder.scans.values()) for folder in layout.folders if folder.scans}
    return channels | single | in_folders


def unsegmented(source: Path, scans: Collection[Path], *, skip: Path | None = None) -> list[str]:
    """Warnings about the files under ``source`` that are neither among the ``scans`` nor a data set's labels."""
    labels = filter(None, (child(source, name) for name in ("labelsTr", "labelsTs", "labels")))
    return passed_over(source, [*scans, *labels, *_detect(source, skip).folder_masks()], skip=skip)


def _first(name: str, *folders: Path) -> Path | None:
    return next((path for folder in folders if (path := child(folder, name))), None)


def _description_beside(folder: Path) -> Path | None:
    """The ``dataset.json`` beside a folder, if that holds the masks of one case."""
    with suppress(VoxmixError):  # the folder above may be unreadable, or its file about something else
        if beside := child(folder.parent, "dataset.json"):
            organs = set(map(plain, read_label_description(beside).mask_names.values()))
            return beside if _is_one_case(folder, (), organs) else None
    return None


def _unlabelled(folders: Sequence[CaseFolder]) -> list[Finding]:
    names = [folder.name for folder in folders if not folder.label]
    message = f"{len(names)} case(s) have no label and are left out: {some(names)}."
    return [Finding("", "warning", message)] if names else []


def _is_case_name(name: str, cases: Collection[str]) -> bool:
    return name.casefold() in cases or bool(_SERIES_CODE.fullmatch(name))


def _is_organ(name: str, organs: Collection[str]) -> bool:
    return plain(name) in organs or is_organ_name(name)


def _is_one_case(folder: Path, cases: Collection[str], organs: Collection[str], skip: Path | None = None) -> bool:
    """Whether the masks in a folder belong to one case. ``cases`` are in lower case, and ``organs`` are ``plain``."""
    if not (_is_case_name(absolute(folder).name, cases) or any(_is_organ(name, organs) for name in stems(folder))):
        return False
    names = [name for name in map(stem, walk(folder, skip=skip)) if name]
    return bool(names) and not any(name.casefold() in cases for name in names)


def _label_in(folder: Path, organs: Collection[str], skip: Path | None) -> Path:
    """A case's folder of masks, or its only file if that is named after the case, or as a label map in general is."""
    masks = [path for path in walk(folder, skip=skip) if stem(path)]
    name = plain(stem(masks[0]))
    is_label_map = plain(absolute(folder).name) in name or _ANY_LABEL_MAP.fullmatch(name)
    return masks[0] if len(masks) == 1 and is_label_map and not _is_organ(str(stem(masks[0])), organs) else folder
