"""What a data set says about itself: its labels, its regions, and its channels with their scaling."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ..errors import VoxmixError, some
from ..image.io import MAX_LABEL_VALUE, MAX_ORGANS
from ..util.files import read_json, read_yaml
from ..util.names import plain
from .tasks import REGIONS

Regions = Mapping[str, Sequence[int]]


def task_regions(task: str | None, labels: Mapping[int, str]) -> dict[str, list[int]]:
    """The regions of a task for data with these ``labels``; none for most tasks.

    The paper takes label 2 for the enhancing tumour, but in the Decathlon's files that is 3, and BraTS numbers the
    oedema otherwise too. So where the labels' names tell which is which, they decide.
    """
    if task not in REGIONS:
        return {}
    whole, core, enhancing = REGIONS[task]
    if sorted(labels) != REGIONS[task][whole]:
        found = some(f"{value} ({name})" for value, name in labels.items())
        raise VoxmixError(f"{task} needs the label values 1, 2 and 3, but these data have {found}. Check --task.")

    def named(pattern: str) -> list[int]:
        return [value for value, name in labels.items() if re.fullmatch(pattern, re.sub(r"[\W_]", "", name.lower()))]

    regions = {name: list(values) for name, values in REGIONS[task].items()}
    if oedema := named(r".*o?edema.*|ed"):
        regions[core] = [value for value in regions[whole] if value not in oedema]
    if inner := named(r"(gd|contrast)?enhancing(tumou?r)?(core)?|et"):
        regions[enhancing] = inner
    nested = all(set(inside) < set(outside) for outside, inside in itertools.pairwise(regions.values()))
    if not nested or [len(values) for values in regions.values()] != [3, 2, 1]:
        raise VoxmixError(
            f"the labels {some(labels.values())} do not tell {task}'s regions apart. "
            "In dataset.json, call one 'edema' and one 'enhancing tumour'."
        )
    return regions


def own_values(regions: Regions) -> list[int]:
    """The number that stands for each region in tables: a label value that it has and the later regions lack.

    If one has no such value, the regions are counted from 1.
    """
    members = list(map(set, regions.values()))
    own = [one.difference(*members[at + 1 :]) for at, one in enumerate(members)]
    return list(map(min, own)) if all(own) else list(range(1, len(members) + 1))


def value_names(regions: Regions) -> dict[int, str]:
    """Name each label value after the smallest region that has it, without passing a part off as the whole."""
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


#: The least and greatest value that each way takes. The cache and a GPU hold scans as float16.
_RANGES = {"noNorm": (-65504, 65504), "rescale_to_0_1": (-np.inf, np.inf), "rgb_to_0_1": (0, 255)}


def scaling_of(channel: str) -> str:
    """The way that a channel's name asks for, in nnU-Net's spelling; empty for any other name."""
    return next((name for name in _RANGES if plain(name) == plain(channel)), "")


def scaled(channel: np.ndarray, scaling: str, name: object) -> np.ndarray:
    """One channel before resampling, which would move its extremes. ``name`` is the scan's, for errors."""
    low, high, (least, greatest) = float(channel.min()), float(channel.max()), _RANGES[scaling]
    if low < least or high > greatest:
        raise VoxmixError(
            f"{name}: has values from {low:g} to {high:g}, but a channel called {scaling} takes {least} to {greatest}. "
            "Scale the scan, or train with another channel name in dataset.json."
        )
    if scaling == "rescale_to_0_1":
        return (channel - low) / (high - low or 1.0)
    return channel / 255 if scaling == "rgb_to_0_1" else channel


@dataclass(frozen=True)
class Description:
    """A ``dataset.json``. Each part is empty where the file is silent.

    Attributes:
        labels: organ names by label value, without the background.
        channels: the channels' names, such as ``"CT"``.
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

    @property
    def mask_names(self) -> dict[int, str]:
        """Every value that a label may hold, with the name of a segment or a mask that gets it.

        A region comes after those round it, so that it keeps its voxels where it fills them.
        """
        pairs = zip(self.region_order, self.regions, strict=True)
        regions = dict(sorted(pairs, key=lambda pair: -len(self.regions[pair[1]])))
        others = {value: name for value, name in self.labels.items() if value not in regions}
        return others | regions | ({self.ignore: "ignore"} if self.ignore else {})


def default_names(values: Iterable[int]) -> dict[int, str]:
    """Names for label values that nobody has named."""
    return {int(value): f"label_{value}" for value in sorted(values) if value}


def numbering_clash(path: Path, own: Mapping[int, str], labels: Mapping[int, str]) -> str | None:
    """What is wrong if a file's ``own`` names give an organ another value than ``labels``. Slicer numbers by file."""
    values = {plain(name): value for value, name in labels.items()}
    for value, name in own.items():
        if (usual := values.get(plain(name), value)) != value:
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
    )


def _pairs(content: Mapping[str, Any], key: str, path: Path) -> tuple[tuple[str, str], ...]:
    """The (image, label) paths of one list. Only the list for training must give a label for each image."""
    pairs: list[tuple[str, str]] = []
    for item in listed if isinstance(listed := content.get(key), list) else []:
        entry = _lower_keys(item, path) if key == "training" or isinstance(item, Mapping) else {}
        images, label = entry.get("image"), entry.get("label")
        if isinstance(images, str | list) and isinstance(label, str):
            pairs += [
                (str(image).strip(), label.strip()) for image in ([images] if isinstance(images, str) else images)
            ]
        elif key == "training":
            raise VoxmixError(
                f"{path}: each entry of 'training' needs an 'image' and a 'label'. Correct or remove the list."
            )
    return tuple(pairs)


def read_labels(path: Path) -> dict[int, str]:
    """Read organ names from a ``dataset.json``, or from a JSON or YAML file of ``value: name`` or ``name: value``."""
    return read_label_description(path).labels


def read_label_description(path: Path) -> Description:
    """All that such a file says of the labels."""
    content = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path, yaml.BaseLoader)
    nested = isinstance(content, Mapping) and "labels" in map(plain, content)
    return _describe_labels(content if nested else {"labels": content}, path)


def _describe_labels(content: Mapping[str, Any], path: Path) -> Description:
    content = {plain(key): value for key, value in content.items()}
    given, ignore = _without_ignore(content["labels"], path)
    if isinstance(given, Mapping) and any(isinstance(one, list) and len(one) > 1 for one in given.values()):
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
        name, values = key.strip(), {_whole(one) for one in (given if isinstance(given, list) else [given])}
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
    order = tuple(_whole(one) or 0 for one in given) if isinstance(given, list) else ()
    if len(order) != len(regions) or any(one not in own for one, own in zip(order, regions.values(), strict=True)):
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
                return {other: one for other, one in labels.items() if other != key}, number
    return labels, None


def parse_labels(content: Any, path: Path) -> dict[int, str]:
    """Organ names by rising label value, from a mapping in either direction."""
    if not isinstance(content, Mapping) or not content:
        raise VoxmixError(f'{path}: the labels must map values to names, as in {{"1": "prostate"}}. Correct them.')
    labels: dict[int, str] = {}
    by_value = sum(_whole(key) is not None for key in content) >= sum(_whole(v) is not None for v in content.values())
    for key, value in content.items():
        number, name = (
            (_whole(key), value.strip() if isinstance(value, str) else "")
            if by_value
            else (_whole(value), str(key).strip())
        )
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
