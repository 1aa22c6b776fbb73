"""Giving label values to the organs of labels that name them: 3D Slicer's files and folders of masks."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from ..errors import VoxmixError, some
from ..image.flatten import is_unnamed, values_by_name
from ..image.io import MAX_ORGANS, mask_files, read_grid
from ..util.names import name_key
from ..util.standard_names import organ_key


@dataclass(frozen=True)
class Numbering:
    """One numbering of the organs for all labels of a data set.

    Attributes:
        organs: the declared organs or, without those, all that the labels name.
        named: the organs that each label names, for those that do.
        chosen: the organs whose values neither a file nor a declaration gave.
        clashes: what is wrong with a label whose names and values contradict another's.
    """

    organs: dict[int, str]
    named: dict[Path, list[str]]
    chosen: dict[int, str]
    clashes: dict[Path, str]

    def unused_masks(self) -> list[str]:
        """The masks in folders that are none of the organs."""
        folders = [(names, values_by_name(self.organs, names)) for path, names in self.named.items() if path.is_dir()]
        return sorted({name for names, known in folders for name in names if name_key(name) not in known})

    def require_names(self, labels: Iterable[Path]) -> None:
        """Refuse plain label maps among ``labels`` if values were chosen, since theirs may mean anything."""
        if self.chosen and (plain_maps := [path for path in labels if path not in self.named]):
            raise VoxmixError(
                f"{plain_maps[0]}: has values without names, and {next(iter(self.named))} has names without values. "
                "Name the values in dataset.json or with --labels."
            )

    def describe_chosen(self) -> str:
        listed = some((f"{value} {name}" for value, name in self.chosen.items()), 20)
        return f"nothing gives these organs a value, so they are numbered {listed}."


def number_organs(labels: Iterable[Path], declared: Mapping[int, str]) -> Numbering:
    """Read the labels' headers. A ``declared`` name fixes its value; other names and values must pair one to one."""
    named: dict[Path, list[str]] = {}
    clashes: dict[Path, str] = {}
    by_value: dict[int, tuple[str, Path]] = {}
    by_name: dict[str, tuple[int, Path]] = {}
    layered: list[str] = []
    remedy = (
        "Call each segment as its organ is called."
        if declared
        else "Name the organs in dataset.json or with --labels, and segments are matched by name."
    )
    for path in labels:
        if path.is_dir():
            named[path] = list(mask_files(path))
        elif path.suffix.lower() in (".nrrd", ".nhdr", ".mha", ".mhd"):
            with suppress(VoxmixError):  # whoever reads the voxels reports that
                if (grid := read_grid(path)).segments:
                    named[path] = [segment.name for segment in grid.segments]
                layered += named.get(path, []) if len(grid.array) > 1 else []
                known = values_by_name(declared, named.get(path, ()))
                for name, stored, _ in grid.segments if len(grid.array) == 1 else ():
                    if declared and is_unnamed(name):
                        continue
                    value = known.get(name_key(name), stored)
                    usual, first = by_name.setdefault(name_key(name), (value, path))
                    other, where = by_value.setdefault(value, (name, path))
                    if usual != value:
                        clashes[path] = f"{path}: has '{name}' as {value}, but {first} has it as {usual}. {remedy}"
                    elif (key := organ_key if declared else name_key)(other) != key(name):
                        clashes[path] = f"{path}: {value} is '{name}' here, but '{other}' in {where}. {remedy}"
    if declared:
        return Numbering(dict(declared), named, {}, clashes)
    organs, chosen = {value: name for value, (name, _) in by_value.items() if value}, {}
    free, taken = (value for value in itertools.count(1) if value not in by_value), set(by_name)
    for name in (*layered, *sorted({name for names in named.values() for name in names}, key=str.casefold)):
        if name_key(name) not in taken:
            taken.add(name_key(name))
            chosen[next(free)] = name
    if len(organs | chosen) > MAX_ORGANS:
        raise VoxmixError(
            f"{next(iter(named))} and the other labels name {len(organs | chosen)} organs, past the limit of "
            f"{MAX_ORGANS}. Choose some in dataset.json or with --labels."
        )
    return Numbering(dict(sorted((organs | chosen).items())), named, chosen, clashes)


def mixed_values(values: Mapping[str, Collection[int]]) -> tuple[bool, str] | None:
    """Detect unnamed masks that fall into groups which share no value, as when an organ is 1 here and 255 there.

    Returns whether a group has only the value 255, which makes the mistake certain, and the message.
    """
    linked = DisjointSet({value for occurring in values.values() for value in occurring})
    for occurring in values.values():
        for value in occurring:
            linked.merge(value, min(occurring))
    groups = defaultdict(list)
    for mask, occurring in values.items():
        if occurring:
            groups[tuple(sorted(linked.subset(min(occurring))))].append(mask)
    if len(groups) < 2:
        return None
    listed = "; ".join(f"{some(group)} in {some(masks, 3)}" for group, masks in sorted(groups.items())[:5])
    return (255,) in groups, (
        f"the masks use different values: {listed}. If those mean one organ, save all masks with the same value. "
        "If not, name the values in dataset.json or with --labels."
    )
