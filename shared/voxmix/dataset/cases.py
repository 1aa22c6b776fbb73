"""Cases and data sets in any layout: their organs, their rows of ``cases.csv``, and what is wrong with them."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ..errors import VoxmixError, some
from ..image.flatten import values_by_name
from ..image.io import read_mask, stem
from ..image.volume import Volume
from ..util.files import child
from ..util.names import name_key, plain
from .case_folders import case_of
from .description import Description, doubtful_patients, read_case_table
from .numbering import number_organs
from .scans import channel_files, channel_groups

GRADES = ("error", "warning", "note")
#: The file that lies in a data set while an import is writing it.
UNFINISHED = ".import-unfinished"
UNLISTED = "left out: dataset.json does not list it under 'training' or 'validation'."
ABSENT = "dataset.json lists it, but it has no label file."
NO_LABEL = "file(s) of scans have no label of the same name"


@dataclass(frozen=True)
class Finding:
    """An ``error`` stops training, a ``warning`` may harm the model, and a ``note`` says what voxmix will do.

    ``case`` is empty for a finding about the whole data set.
    """

    case: str
    grade: Literal["error", "warning", "note"]
    message: str


def describe(findings: Sequence[Finding], limit: int | None = None) -> str:
    """One line a finding, the gravest first."""
    ordered = sorted(findings, key=lambda finding: (GRADES.index(finding.grade), finding.case))
    lines = [f"{finding.grade:<8}{finding.case or 'data set'}: {finding.message}" for finding in ordered[:limit]]
    if len(lines) < len(ordered):
        lines.append(f"... and {len(ordered) - len(lines)} more; 'voxmix check' lists them all.")
    return "\n".join(lines)


@dataclass(frozen=True)
class Case:
    """One scan, its label map, and its row of ``cases.csv``.

    ``organs`` are the data set's, if the label names its own: a file from 3D Slicer, or a folder of masks.
    ``ignore`` is the label value of the voxels that nobody has annotated, if the data set has one.
    """

    name: str
    images: tuple[Path, ...]
    label: Path
    columns: Mapping[str, str] = field(default_factory=dict)
    organs: Mapping[int, str] = field(default_factory=dict)
    ignore: int | None = None

    def read_label(self) -> Volume:
        """The label map on its own grid, with the data set's values."""
        return read_mask(self.label, self.organs)

    @property
    def patient(self) -> str:
        return (self.columns.get("patient") or self.name).casefold()

    def not_contoured(self, labels: Mapping[int, str]) -> tuple[int, ...]:
        """The label values of the organs that nobody drew in this case."""
        return parse_not_contoured(self.columns.get("not_contoured", ""), labels, f"cases.csv, case {self.name}")

    def to_item(self) -> dict[str, Any]:
        """The case as an entry of a MONAI data list."""
        images = [str(path) for path in self.images]
        item: dict[str, Any] = {"case": self.name, "image": images, "label": str(self.label)}
        item["columns"] = dict(self.columns)
        item |= {"ignore_label": self.ignore} if self.ignore else {}
        return item | ({"named_organs": [list(organ) for organ in self.organs.items()]} if self.organs else {})

    @classmethod
    def from_item(cls, item: Mapping[str, Any]) -> "Case":
        """Read an entry of a MONAI data list, which needs only ``image`` and, unless it is unlabelled, ``label``."""
        images, organs, ignore = item_images(item), item_organs(item), item.get("ignore_label")
        return cls(item_name(item), images, Path(item.get("label", "")), item.get("columns", {}), organs, ignore)


@dataclass(frozen=True)
class DataSet:
    """The cases of a folder, what was wrong with its layout, and the files of its ``unlabelled`` scans."""

    cases: tuple[Case, ...]
    description: Description = field(default_factory=Description)
    findings: tuple[Finding, ...] = ()
    unlabelled: tuple[Path, ...] = ()


def item_images(item: Mapping[str, Any]) -> tuple[Path, ...]:
    return tuple(map(Path, item["image"] if isinstance(item["image"], list | tuple) else [item["image"]]))


def item_organs(item: Mapping[str, Any]) -> dict[int, str]:
    return dict(item.get("named_organs", ()))


def item_name(item: Mapping[str, Any]) -> str:
    first = item_images(item)[0]
    return str(item.get("case") or case_of(first) or stem(first) or first.name)


def parse_not_contoured(cell: str, labels: Mapping[int, str], where: str) -> tuple[int, ...]:
    """Label values from organ names or values, separated by ``;``, ``,`` or ``|``."""
    exact = {spelling: value for value, name in labels.items() for spelling in (str(value), f"{value}.0", name)}
    values = set()
    for part in filter(None, map(str.strip, [cell] if cell in exact else re.split(r"[;,|]", cell))):
        value = exact.get(part) or values_by_name(labels, [part]).get(name_key(part))
        if value is None:
            raise VoxmixError(
                f"{where}: '{part}' under not_contoured is no organ. "
                f"Use {some(labels.values(), 20)}, or leave it blank."
            )
        values.add(value)
    return tuple(sorted(values))


def take_row(table: dict[str, dict[str, str]], case: str, images: Sequence[Path]) -> dict[str, str] | None:
    """Remove a case's row from ``table`` and return it. The row may be named after the label or after the scan."""
    return next((table.pop(name) for name in _row_names(case, images) if name in table), None)


def row_of(table: Mapping[str, dict[str, str]], case: Case) -> dict[str, str]:
    """The same row, which stays in ``table``. It is empty if there is none."""
    return next((table[name] for name in _row_names(case.name, case.images) if name in table), {})


def _row_names(case: str, images: Sequence[Path]) -> list[str]:
    return [case.casefold(), *(file_key(case_of(path) or path.name) for path in images[:1])]


def require_finished(root: Path) -> None:
    """Refuse what an interrupted import left, which lacks cases and does not say which organs nobody drew."""
    if (root / UNFINISHED).exists() or (child(root, "import.json") and not child(root, "cases.csv")):
        raise VoxmixError(
            f"{root}: This import did not finish. Run the same 'voxmix import-dicom' command again to complete it."
        )


def file_key(path: str) -> str:
    """The case that a path in ``dataset.json`` or ``cases.csv`` stands for, in lower case."""
    name = Path(path.replace("\\", "/"))
    return (stem(name) or name.name).casefold()


def complete(dataset: DataSet, warnings: Sequence[str], table: Path | None) -> DataSet:
    """Add ``warnings`` about the whole data set, and give the cases their organs and their rows of the ``table``."""
    findings = (*dataset.findings, *(Finding("", "warning", text) for text in warnings))
    dataset = _with_organs(replace(dataset, findings=findings))
    return _with_columns(dataset, table) if table else dataset


def _with_organs(dataset: DataSet) -> DataSet:
    """Give the labels that name their own organs one numbering, and each case the value to ignore."""
    described = dataset.description
    numbering = number_organs([case.label for case in dataset.cases], described.mask_names)
    numbering.require_names(case.label for case in dataset.cases)
    findings, clashes = list(dataset.findings), numbering.clashes
    findings += [Finding(case.name, "error", clashes[case.label]) for case in dataset.cases if case.label in clashes]
    if numbering.chosen:
        findings.append(Finding("", "note", f"{numbering.describe_chosen()} A dataset.json can choose others."))
    if unused := numbering.unused_masks():
        message = f"dataset.json does not name {some(unused, 20)}, so those masks are not read."
        findings.append(Finding("", "warning", message))
    cases = tuple(
        replace(case, organs=numbering.organs if case.label in numbering.named else {}, ignore=described.ignore)
        for case in dataset.cases
    )
    labels = described.labels or (numbering.organs if all(case.organs for case in cases) else {})
    return DataSet(cases, replace(described, labels=labels), tuple(findings), dataset.unlabelled)


def pair_by_name(images: dict[str, Path], labels: dict[str, Path], description: Description) -> DataSet:
    groups = {name.casefold(): group for name, group in channel_groups(images).items()}
    single = {name.casefold(): path for name, path in images.items()}
    labelled = {name.casefold() for name in labels}
    listed: dict[str, list[str]] = {}
    for image, label in description.pairs:
        listed.setdefault(file_key(label), []).append(file_key(image))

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
            findings.append(Finding(name, "warning", UNLISTED))
        else:
            cases.append(Case(name, files, path))
    unlabelled = tuple(path for path in images.values() if path not in used)
    if unlabelled:
        names, folder = some(path.name for path in unlabelled), unlabelled[0].parent
        remedy = f"To learn from them, pass --unlabelled {folder}. Or add the labels, or move the scans to imagesTs/."
        findings.append(Finding("", "error", f"{len(unlabelled)} {NO_LABEL}: {names}. {remedy}"))
    # Validation cases in folders of their own are named among the files that are not read.
    absent = listed.keys() - labelled - {file_key(label) for _, label in description.validation}
    findings += [Finding(name, "warning", ABSENT) for name in sorted(absent)]
    return DataSet(tuple(sorted(cases, key=lambda case: case.name)), description, tuple(findings), unlabelled)


def _with_columns(dataset: DataSet, path: Path) -> DataSet:
    table = read_case_table(path)
    # A case without a row could hide a repeat scan or a missing contour, so it matters if those columns are in use.
    vital = any(row.get("patient") or row.get("not_contoured") for row in table.values())
    patients = any(row.get("patient") for row in table.values())
    cases, findings = [], list(dataset.findings)
    doubts = doubtful_patients(row.get("patient", "") for row in table.values())
    findings += [Finding("", "warning", f"{path}: {doubt}") for doubt in doubts]
    columns = next(iter(table.values()), {})
    for wanted in sorted({"patient", "not_contoured"} - columns.keys()):
        for column in columns:
            if plain(wanted) in plain(column) or difflib.get_close_matches(plain(column), [plain(wanted)], cutoff=0.8):
                message = f"{path}: the column '{column}' has no effect. Is it '{wanted}'?"
                findings.append(Finding("", "warning", message))
    for case in dataset.cases:
        row = take_row(table, case.name, case.images)
        if row is None and vital:
            findings.append(Finding(case.name, "error", f"{path} has no row for it. Add one, named as its file is."))
        elif row is not None and patients and not row.get("patient"):
            findings.append(Finding(case.name, "warning", f"{path} gives no patient, so it counts as its own."))
        cases.append(replace(case, columns=row or {}))
    for scan in dataset.unlabelled:
        take_row(table, re.sub(r"_\d{4}$", "", file_key(scan.name)), [scan])
    if table and any(table.values()):
        findings.append(Finding("", "warning", f"{path} has rows that match no labelled case: {some(table)}."))
    return replace(dataset, cases=tuple(cases), findings=tuple(findings))
