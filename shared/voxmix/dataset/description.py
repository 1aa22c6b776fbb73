"""What a data set says about itself: labels, regions and channels in ``dataset.json``, and its ``cases.csv``."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ..errors import VoxmixError, some
from ..image.flatten import values_by_name
from ..image.io import MAX_LABEL_VALUE, MAX_ORGANS, stem
from ..util.files import read_json, read_text, read_yaml
from ..util.names import name_key, plain
from .channels import AS_STORED, SUV, read_channels

Regions = Mapping[str, Sequence[int]]

#: The least and greatest value that each scaling takes. The cache and a GPU hold scans as float16.
_RANGES = {"noNorm": (-65504, 65504), "rescale_to_0_1": (-np.inf, np.inf), "rgb_to_0_1": (0, 255)}
#: The columns of ``cases.csv`` that voxmix uses, by their usual spellings.
_COLUMNS = {
    **dict.fromkeys(("case", "caseid", "casename"), "case"),
    **dict.fromkeys(("patient", "patientid", "subject", "subjectid"), "patient"),
    **dict.fromkeys(("site", "siteid"), "site"),
    "notcontoured": "not_contoured",
}
#: Marks of a missing value, a spreadsheet's errors, and long numbers that it has rounded.
_NO_PATIENT = re.compile(r"nan|n/?a|null|none|unknown|[-?]+|#\D.*[!?]|#n/a|\d([.,]\d+)?e\+\d+")


@dataclass(frozen=True)
class Description:
    """A ``dataset.json``. Each part is empty where the file is silent.

    Attributes:
        labels: organ names by label value, without the background.
        channels: the channels' names, such as ``"CT"``.
        units: if any is stated, each channel's unit: ``SUV``, ``AS_STORED`` or blank.
        series, grid: the ``--channels`` of an import, and the place of the one whose grid the cases have.
        pairs: the (image, label) paths that a Decathlon file lists for training and validation.
        credit: the data set's name, reference and licence.
        validation, test: the pairs of those two lists alone.
        ignore: the label value of the voxels that nobody has annotated. It is no organ.
        regions: the label values of each region, in the order of nnU-Net's outputs, if the labels are regions.
            ``labels`` then has a name for each of those values.
        region_order: nnU-Net's ``regions_class_order``, the value that a mask gets for each region.
    """

    labels: dict[int, str] = field(default_factory=dict)
    channels: tuple[str, ...] = ()
    pairs: tuple[tuple[str, str], ...] = ()
    credit: dict[str, str] = field(default_factory=dict)
    validation: tuple[tuple[str, str], ...] = ()
    test: tuple[tuple[str, str], ...] = ()
    ignore: int | None = None
    regions: Regions = field(default_factory=dict)
    region_order: tuple[int, ...] = ()
    units: tuple[str, ...] = ()
    series: tuple[str, ...] = ()
    grid: int = 0

    @property
    def mask_names(self) -> dict[int, str]:
        """Every value that a label may hold, with the name of a segment or a mask that gets it.

        Inner regions come last, so that one wins where it has the same voxels as the region round it.
        """
        pairs = zip(self.region_order, self.regions, strict=True)
        regions = dict(sorted(pairs, key=lambda pair: -len(self.regions[pair[1]])))
        others = {value: name for value, name in self.labels.items() if value not in regions}
        return others | regions | ({self.ignore: "ignore"} if self.ignore else {})


def own_values(regions: Regions) -> list[int]:
    """The number that stands for each region in tables: a label value that it has and the later regions lack.

    If one has no such value, the regions are counted from 1.
    """
    members = list(map(set, regions.values()))
    exclusive = [values.difference(*members[index + 1 :]) for index, values in enumerate(members)]
    return list(map(min, exclusive)) if all(exclusive) else list(range(1, len(members) + 1))


def value_names(regions: Regions) -> dict[int, str]:
    """Name each label value after the smallest region that has it, as ``rest of`` or ``part 2 of`` a larger one."""
    values = sorted({value for members in regions.values() for value in members})
    by_size = sorted(regions, key=lambda name: len(regions[name]))
    homes = {value: next(name for name in by_size if value in regions[name]) for value in values}
    names = {}
    for value, home in homes.items():
        alone = list(homes.values()).count(home) == 1
        names[value] = home if len(regions[home]) == 1 else f"rest of {home}" if alone else f"part {value} of {home}"
    return names


def joined(regions: Regions) -> dict[str, set[int]]:
    """The label values of each group of regions that overlap, under the name of its largest."""
    groups: dict[str, set[int]] = {}
    for name in sorted(regions, key=lambda name: -len(regions[name])):
        first, *others = [*(other for other in groups if groups[other] & {*regions[name]}), name]
        groups[name] = set(regions[name])
        groups[first].update(*map(groups.pop, others))
    return groups


def scaling_of(channel: str) -> str:
    """The scaling that a channel's name asks for, in nnU-Net's spelling; empty for any other name."""
    return next((name for name in _RANGES if plain(name) == plain(channel)), "")


def scaled(channel: np.ndarray, scaling: str, name: object) -> np.ndarray:
    """Scale one channel. That comes before resampling, which would move its extremes. ``name`` is for errors."""
    if scaling == SUV:  # the same for every scan, and the bladder's hundreds do not drown a lesion's units
        return np.log1p(np.maximum(channel, 0))
    low, high, (least, greatest) = float(channel.min()), float(channel.max()), _RANGES[scaling]
    if low < least or high > greatest:
        raise VoxmixError(
            f"{name}: has values from {low:g} to {high:g}, but a channel called {scaling} takes {least} to {greatest}. "
            "Scale the scan, or train with another channel name in dataset.json."
        )
    if scaling == "rescale_to_0_1":
        return (channel - low) / (high - low or 1.0)
    return channel / 255 if scaling == "rgb_to_0_1" else channel


def default_names(values: Iterable[int]) -> dict[int, str]:
    """Names for label values that nobody has named."""
    return {int(value): f"label_{value}" for value in sorted(values) if value}


def numbering_clash(path: Path, named: Mapping[int, str], labels: Mapping[int, str]) -> str | None:
    """The error message if a file has an organ under another value than ``labels``, as happens with 3D Slicer."""
    values = values_by_name(labels, named.values())
    for value, name in named.items():
        if (usual := values.get(name_key(name), value)) != value:
            return f"{path}: has '{name}' as {value}, but elsewhere it is {usual}. Export it with the same values."
    return None


def read_description(path: Path) -> Description:
    """Read a Decathlon or nnU-Net v2 ``dataset.json``."""
    content = _lower_keys(read_json(path), path)
    channels = content.get("channel_names") or content.get("modality") or []
    if isinstance(channels, Mapping):
        if any(_whole(key) is None for key in channels):
            raise VoxmixError(f'{path}: channels need numbers as keys, as in {{"0": "CT"}}. Correct them.')
        channels = [channels[key] for key in sorted(channels, key=lambda key: _whole(key) or 0)]
    channels = channels if isinstance(channels, list) else [channels]
    if not all(isinstance(name, str) and name.strip() for name in channels):
        raise VoxmixError(f'{path}: a channel has no name. Name each, as in {{"0": "CT"}}.')
    training, validation = _pairs(content, "training", path), _pairs(content, "validation", path)
    return replace(
        _describe_labels(content, path) if "labels" in content else Description(),
        channels=tuple(name.strip() for name in channels),
        credit={
            key: str(content[key]).strip() for key in ("name", "reference", "licence", "license") if key in content
        },
        pairs=tuple(dict.fromkeys(training + validation)) if training else (),
        validation=validation,
        test=_pairs(content, "test", path),
        units=_units(content.get("channel_units") or {}, len(channels), path),
        **_series(content, len(channels), path),
    )


def _units(stated: Any, count: int, path: Path) -> tuple[str, ...]:
    if not isinstance(stated, Mapping) or any(_whole(key) not in range(count) for key in stated):
        raise VoxmixError(f'{path}: channel_units must go by the channels\' numbers, as in {{"0": "SUV"}}. Correct it.')
    units = {_whole(key): SUV if plain(unit) in ("suv", "suvbw") else AS_STORED for key, unit in stated.items()}
    return tuple(units.get(channel, "") for channel in range(count)) if units else ()


def _series(content: Mapping[str, Any], count: int, path: Path) -> dict[str, Any]:
    if not content.get("channel_series"):
        return {}
    with suppress(ValueError):
        series, grid = tuple(read_channels(content["channel_series"])), _whole(content.get("channel_grid", 0))
        if len(series) == count and grid in range(count):
            return {"series": series, "grid": grid}
    raise VoxmixError(
        f"{path}: channel_series must have an entry for each of the {count} channel(s), and channel_grid be the number "
        "of one. Correct or remove them."
    )


def _pairs(content: Mapping[str, Any], key: str, path: Path) -> tuple[tuple[str, str], ...]:
    """The (image, label) paths of one list. Only the list for training must give a label for each image."""
    pairs: list[tuple[str, str]] = []
    listed = content.get(key)
    for item in listed if isinstance(listed, list) else []:
        entry = _lower_keys(item, path) if key == "training" or isinstance(item, Mapping) else {}
        images, label = entry.get("image"), entry.get("label")
        images = [images] if isinstance(images, str) else images
        if isinstance(images, list) and isinstance(label, str):
            pairs += [(str(image).strip(), label.strip()) for image in images]
        elif key == "training":
            raise VoxmixError(
                f"{path}: each entry of 'training' needs an 'image' and a 'label'. Correct or remove the list."
            )
    return tuple(pairs)


def read_label_description(path: Path) -> Description:
    """Read the labels of a ``dataset.json``, or of a JSON or YAML file of ``value: name`` or ``name: value``."""
    content = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path, yaml.BaseLoader)
    return describe_labels(content, path)


def describe_labels(content: Any, path: Path) -> Description:
    """The labels in what such a file holds. ``path`` is for messages."""
    nested = isinstance(content, Mapping) and "labels" in map(plain, content)
    return _describe_labels(content if nested else {"labels": content}, path)


def _describe_labels(content: Mapping[str, Any], path: Path) -> Description:
    content = {plain(key): value for key, value in content.items()}
    given, ignore = _without_ignore(content["labels"], path)
    if isinstance(given, Mapping) and any(isinstance(values, list) and len(values) > 1 for values in given.values()):
        regions = _parse_regions(given, path)
        order = _parse_order(content.get("regionsclassorder"), regions, path)
        described = Description(parse_labels(value_names(regions), path), regions=regions, region_order=order)
    else:
        described = Description(parse_labels(given, path))
    if ignore in described.labels:
        raise VoxmixError(f"{path}: {ignore} is both an organ and 'ignore'. Give 'ignore' a value of its own.")
    return replace(described, ignore=ignore)


def _parse_regions(labels: Mapping[str, Any], path: Path) -> dict[str, list[int]]:
    regions: dict[str, list[int]] = {}
    for key, given in labels.items():
        name, values = key.strip(), {_whole(value) for value in (given if isinstance(given, list) else [given])}
        if values == {0}:
            continue
        members = sorted(value for value in values if value and 0 < value <= MAX_LABEL_VALUE)
        if not members or len(members) < len(values) or not name or plain(name) == "background":
            raise VoxmixError(
                f"{path}: the region '{key}: {given}' is not an organ's name with whole numbers from 1 to "
                f'{MAX_LABEL_VALUE}. Write it as in {{"kidney": [1, 2]}}; the background is 0 and in no region.'
            )
        if members in regions.values() or name.casefold() in map(str.casefold, regions):
            raise VoxmixError(f"{path}: the region '{key}: {given}' repeats a name or another's values. Remove one.")
        regions[name] = members
    return regions


def _parse_order(given: Any, regions: Regions, path: Path) -> tuple[int, ...]:
    order = tuple(_whole(value) or 0 for value in given) if isinstance(given, list) else ()
    fitting = (value in members for value, members in zip(order, regions.values(), strict=True))
    if len(order) != len(regions) or not all(fitting):
        raise VoxmixError(
            f"{path}: the labels are regions, but regions_class_order is {'missing' if given is None else given}. "
            f"List one value of each region there, in this order: {some(regions, 20)}."
        )
    return order


def _without_ignore(labels: Any, path: Path) -> tuple[Any, int | None]:
    """The other labels, and the value of the one that is called ``ignore``."""
    for key, value in labels.items() if isinstance(labels, Mapping) else ():
        if "ignore" in (plain(key), plain(value)):
            number = _whole(value if plain(key) == "ignore" else key)
            if number is None or not 0 <= number <= MAX_LABEL_VALUE:
                raise VoxmixError(
                    f"{path}: '{key}: {value}' cannot be ignored. Give one value up to {MAX_LABEL_VALUE}."
                )
            if number:
                return {other: entry for other, entry in labels.items() if other != key}, number
    return labels, None


def parse_labels(content: Any, path: Path) -> dict[int, str]:
    """Organ names by rising label value, from a mapping in either direction."""
    if not isinstance(content, Mapping) or not content:
        raise VoxmixError(f'{path}: the labels must map values to names, as in {{"1": "prostate"}}. Correct them.')
    labels: dict[int, str] = {}
    by_value = sum(_whole(key) is not None for key in content) >= sum(_whole(v) is not None for v in content.values())
    for key, value in content.items():
        if by_value:
            number, name = _whole(key), value.strip() if isinstance(value, str) else ""
        else:
            number, name = _whole(value), str(key).strip()
        if number is None or not 0 <= number <= MAX_LABEL_VALUE or not name:
            raise VoxmixError(
                f"{path}: the label '{key}: {value}' is not a name with one whole number from 0 to {MAX_LABEL_VALUE}. "
                "Give each organ one value."
            )
        if number in labels or name.casefold() in (other.casefold() for other in labels.values()):
            raise VoxmixError(f"{path}: the label '{key}: {value}' repeats a value or a name. Make each unique.")
        if number and plain(name) in ("background", "ignore"):
            raise VoxmixError(
                f"{path}: '{name}' has the value {number} and would be learnt as an organ. The background is 0; "
                "for organs that a case lacks, use the 'not_contoured' column of cases.csv."
            )
        labels[number] = name
    labels.pop(0, None)
    if not 0 < len(labels) <= MAX_ORGANS:
        raise VoxmixError(f"{path}: names {len(labels)} organs. Name from 1 to {MAX_ORGANS}.")
    return dict(sorted(labels.items()))


def _whole(value: Any) -> int | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        return int(float(value)) if float(value).is_integer() and not isinstance(value, bool) else None
    except (TypeError, ValueError):
        return None


def _lower_keys(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise VoxmixError(f"{path}: expected a JSON object but found '{str(content)[:40]}'. Correct the file.")
    return {key.strip().lower(): value for key, value in content.items()}


def read_case_table(path: Path) -> dict[str, dict[str, str]]:
    """Each case's other cells by column name, keyed by the case's name in lower case."""
    table: dict[str, dict[str, str]] = {}
    for line, cells in read_case_rows(path, "case,patient,site"):
        case = cells.pop("case")
        if table.setdefault((stem(Path(case)) or case).casefold(), cells) != cells:
            raise VoxmixError(f"{path}, line {line}: '{case}' has an earlier row that differs. Keep one.")
    if not table:
        raise VoxmixError(f"{path}: has a header but no rows. Fill it in or remove the file.")
    return table


def read_case_rows(path: Path, example: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells by column name. ``example`` is a header to suggest.

    The header is the first row with a ``case`` cell, and it decides the separator.
    """
    text = read_text(path)
    readings = []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise VoxmixError(f"{path}, line {reader.line_num}: {error}. Check its quotation marks.") from error
        headers = [index for index, (_, row) in enumerate(rows) if "case" in map(_column, row)]
        if headers:
            start = max(headers, key=lambda index: sum(map(bool, rows[index][1])))
            readings.append(rows[start:])
    if not readings:
        raise VoxmixError(f"{path}: no header with a 'case' column. Start the table with, say, '{example}'.")
    (_, titles), *rows = max(readings, key=lambda rows: len(rows[0][1]))
    header = [_column(title) for title in titles]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise VoxmixError(f"{path}: more than one column means {some(sorted(repeated))}. Keep one.")

    for line, row in rows:
        if not any(row) or [_column(cell) for cell in row] == header or (row[0].startswith("#") and not any(row[1:])):
            continue
        if any("\n" in cell for name, cell in zip(header, row, strict=False) if name in _COLUMNS.values()):
            raise VoxmixError(f"{path}, line {line}: a cell runs over several lines. Close its quotation mark.")
        if any(row[len(header) :]):
            raise VoxmixError(
                f"{path}, line {line}: more cells than the header has. Quote cells that hold a separator."
            )
        cells = {name: cell for name, cell in zip(header, row + [""] * len(header), strict=False) if name}
        if not cells["case"]:
            raise VoxmixError(f"{path}, line {line}: the case is blank. Fill it in or remove the row.")
        yield line, cells


def doubtful_patients(patients: Iterable[str]) -> list[str]:
    """Warnings about patient ids that a spreadsheet may have spoilt. They decide which scans share a fold."""
    distinct = sorted({patient.casefold() for patient in patients if patient})
    doubts = [
        f"all cases whose patient is '{patient}' count as one patient. Correct or empty those cells."
        for patient in filter(_NO_PATIENT.fullmatch, distinct)
    ]
    for alike in patients_spelt_alike(distinct):
        doubts.append(f"the patients {some(alike)} count as different ones. If they are one, spell them alike.")
    return doubts


def patients_spelt_alike(patients: Iterable[str]) -> list[list[str]]:
    """The groups of ids that differ only as 017, 17 and 17.0 do."""
    spellings = defaultdict(set)
    for patient in patients:
        text = unicodedata.normalize("NFKC", patient)
        number = re.fullmatch(r"0*(\d+)([.,]0+)?", text)
        spellings[number[1] if number else text].add(patient)
    return [sorted(group) for group in spellings.values() if len(group) > 1]


def _column(title: str) -> str:
    return _COLUMNS.get(plain(title), title)
