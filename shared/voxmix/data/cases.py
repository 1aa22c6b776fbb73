"""Finding a data set's labelled cases, in the Decathlon, nnU-Net v2, plain and KiTS layouts."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import VoxmixError, some
from .description import Description, plain, read_description
from .findings import Finding
from .io import stem
from .kits import Kits, case_of, find_kits
from .scans import channel_files, channel_groups, child, contents, list_files
from .table import read_case_table

_UNLISTED = "left out: dataset.json does not list it under 'training'."
_ABSENT = "dataset.json lists it, but it has no label file."


@dataclass(frozen=True)
class Case:
    """One scan, its label map, and its row of ``cases.csv``."""

    name: str
    images: tuple[Path, ...]
    label: Path
    columns: Mapping[str, str] = field(default_factory=dict)

    @property
    def patient(self) -> str:
        return (self.columns.get("patient") or self.name).casefold()

    def not_contoured(self, labels: Mapping[int, str]) -> tuple[int, ...]:
        """The label values of the organs that nobody drew in this case."""
        return parse_not_contoured(self.columns.get("not_contoured", ""), labels, f"cases.csv, case {self.name}")

    def to_item(self) -> dict[str, Any]:
        """The case as an entry of a MONAI data list."""
        images = [str(path) for path in self.images]
        return {"case": self.name, "image": images, "label": str(self.label), "columns": dict(self.columns)}

    @classmethod
    def from_item(cls, item: Mapping[str, Any]) -> "Case":
        """Read an entry of a MONAI data list, which needs only ``image`` and, unless it is unlabelled, ``label``."""
        images = item_images(item)
        return cls(item_name(item), images, Path(item.get("label", "")), item.get("columns", {}))


@dataclass(frozen=True)
class DataSet:
    """The cases of a folder, and what was wrong with its layout."""

    cases: tuple[Case, ...]
    description: Description = field(default_factory=Description)
    findings: tuple[Finding, ...] = ()


def item_images(item: Mapping[str, Any]) -> tuple[Path, ...]:
    return tuple(map(Path, item["image"] if isinstance(item["image"], list | tuple) else [item["image"]]))


def item_name(item: Mapping[str, Any]) -> str:
    first = item_images(item)[0]
    return str(item.get("case") or case_of(first) or stem(first) or first.name)


def parse_not_contoured(cell: str, labels: Mapping[int, str], where: str) -> tuple[int, ...]:
    """Label values from organ names or values, separated by ``;``, ``,`` or ``|``."""
    known = {plain(name): value for value, name in labels.items()}
    exact = {spelling: value for value, name in labels.items() for spelling in (str(value), f"{value}.0", name)}
    values = set()
    for part in filter(None, map(str.strip, [cell] if cell in exact else re.split(r"[;,|]", cell))):
        value = exact.get(part) or known.get(plain(part))
        if value is None:
            raise VoxmixError(
                f"{where}: '{part}' under not_contoured is no organ. "
                f"Use {some(labels.values(), 20)}, or leave it blank."
            )
        values.add(value)
    return tuple(sorted(values))


def take_row(table: dict[str, dict[str, str]], case: str, images: Sequence[Path]) -> dict[str, str] | None:
    """Remove a case's row from ``table`` and return it. The row may be named after the label or after the scan."""
    names = [case.casefold(), *(_key(case_of(path) or path.name) for path in images[:1])]
    return next((table.pop(name) for name in names if name in table), None)


def find_cases(root: Path) -> DataSet:
    """Pair the scans of ``root`` with their labels. A scan or label without a partner becomes a finding.

    Raises:
        VoxmixError: if the folder is no data set, or its ``dataset.json`` or ``cases.csv`` cannot be read.
    """
    if not root.is_dir():
        raise VoxmixError(f"{root}: no such folder. Check the path.")
    image_folder, label_folder = child(root, "imagesTr", "images"), child(root, "labelsTr", "labels")
    if not (image_folder and label_folder):
        if kits := find_kits(root):
            dataset = _pair_kits(kits)
            return _with_columns(dataset, kits.table) if kits.table else dataset
        raise VoxmixError(
            f"{root}: no cases found. It holds {contents(root)}. "
            "Give a folder with imagesTr/ and labelsTr/, with images/ and labels/, "
            "or with KiTS's case_00000/imaging.nii.gz and segmentation.nii.gz."
        )
    described, table = child(root, "dataset.json"), child(root, "cases.csv")
    description = read_description(described) if described else Description()
    dataset = _pair(list_files(image_folder), list_files(label_folder), description)
    return _with_columns(dataset, table) if table else dataset


def _pair(images: dict[str, Path], labels: dict[str, Path], description: Description) -> DataSet:
    groups = {name.casefold(): group for name, group in channel_groups(images).items()}
    single = {name.casefold(): path for name, path in images.items()}
    labelled = {name.casefold() for name in labels}
    listed: dict[str, list[str]] = {}
    for image, label in description.pairs:
        listed.setdefault(_key(label), []).append(_key(image))

    listed_scans = {key for keys in listed.values() for key in keys}
    cases, findings, used = [], [], set()
    for name, path in labels.items():
        keys = listed.get(name.casefold(), [name.casefold()])
        if len(keys) == 1 and keys[0] not in labelled and keys[0].removesuffix("0000") + "0001" not in listed_scans:
            keys = [keys[0].removesuffix("_0000")]  # dataset.json may name a case by its first channel's file
        if all(key in single for key in keys):
            files = tuple(single[key] for key in keys)
        elif keys[0] in groups:
            files = channel_files(groups[keys[0]])
        else:
            findings.append(Finding(name, "error", f"{path} has no scan of the same name. Add it or remove the label."))
            continue
        used |= set(files)
        if listed and name.casefold() not in listed:
            findings.append(Finding(name, "warning", _UNLISTED))
        else:
            cases.append(Case(name, files, path))
    findings += [
        Finding(name, "error", f"{path} has no label of the same name. Add it, or move the scan to imagesTs/.")
        for name, path in images.items()
        if path not in used
    ]
    absent = listed.keys() - labelled
    findings += [Finding(name, "warning", _ABSENT) for name in sorted(absent)]
    return DataSet(tuple(sorted(cases, key=lambda case: case.name)), description, tuple(findings))


def _pair_kits(kits: Kits) -> DataSet:
    kits.require_scans()
    kits.require_labels()
    description, lacking = kits.description(), kits.lacking_scans()
    # A listed label gives its case by its folder, or by its own name if the list was made for another layout.
    known, listed = {name.casefold() for name in (*kits.labels, *kits.unlabelled)}, set()
    for path in (Path(label.replace("\\", "/")) for _, label in description.pairs):
        listed.add(_key(path.parent.name if path.parent.name.casefold() in known else case_of(path) or path.name))
    cases, findings = [], []
    for name, label in kits.labels.items():
        if listed and name.casefold() not in listed:
            findings.append(Finding(name, "warning", _UNLISTED))
        elif name in lacking:
            findings.append(Finding(name, "error", lacking[name]))
        else:
            cases.append(Case(name, (kits.scans[name],), label))
    findings += [Finding(name, "warning", _ABSENT) for name in sorted(listed - known)]
    if names := kits.unlabelled:
        findings.append(Finding("", "warning", f"{len(names)} case(s) have no label and are left out: {some(names)}."))
    return DataSet(tuple(cases), description, tuple(findings))


def _key(path: str) -> str:
    name = Path(path.replace("\\", "/"))
    return (stem(name) or name.name).casefold()


def _with_columns(dataset: DataSet, path: Path) -> DataSet:
    table = read_case_table(path)
    # A case without a row could hide a repeat scan or a missing contour, so it matters if those columns are in use.
    vital = any(row.get("patient") or row.get("not_contoured") for row in table.values())
    patients = any(row.get("patient") for row in table.values())
    cases, findings = [], list(dataset.findings)
    columns = next(iter(table.values()), {})
    for wanted in sorted({"patient", "not_contoured"} - columns.keys()):
        for column in columns:
            if plain(wanted) in plain(column) or difflib.get_close_matches(plain(column), [plain(wanted)], cutoff=0.8):
                findings.append(
                    Finding("", "warning", f"{path}: the column '{column}' has no effect. Is it '{wanted}'?")
                )
    for case in dataset.cases:
        row = take_row(table, case.name, case.images)
        if row is None and vital:
            findings.append(Finding(case.name, "error", f"{path} has no row for it. Add one, named as its file is."))
        elif row is not None and patients and not row.get("patient"):
            findings.append(Finding(case.name, "warning", f"{path} gives no patient, so it counts as its own."))
        cases.append(replace(case, columns=row or {}))
    if table and any(table.values()):
        findings.append(Finding("", "warning", f"{path} has rows that match no labelled case: {some(table)}."))
    return DataSet(tuple(cases), dataset.description, tuple(findings))
