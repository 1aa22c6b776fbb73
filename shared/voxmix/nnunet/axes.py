"""The axis order of a model's training files, which nnU-Net does not store: learning it, and adding it to a bundle."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from ..bundle.card import imported_card
from ..bundle.catalog import find_trained, read_config
from ..bundle.record import other_folds, read_record
from ..config.trained import plan_component
from ..config.tree import checksums, config_text
from ..dataset.layouts import find_scans
from ..dataset.survey import AXES
from ..errors import VoxmixError, some
from ..image.io import read_image
from ..image.volume import axis_indices
from ..transforms.plan import Plan
from ..util.console import progress, say
from ..util.files import child, write_text
from .plans import network_axes


def read_axes(given: str) -> str:
    axes = given.strip().upper().rstrip("+")
    if not {*axes} <= {*"RLAPSI"} or sorted(axis_indices(axes)) != [0, 1, 2]:
        raise VoxmixError(
            f"--axes is '{given}'. It must be the direction in which each of a file's three indices grows, as "
            "nibabel.aff2axcodes gives it: LPS or RAS, for example."
        )
    return axes


def read_training_scans(source: Path, channels: int) -> tuple[str, dict[str, str]]:
    """The usual axis order of the scans, and each one's content hash. ``source`` is a scan or a folder."""
    orders, hashes = Counter[str](), {}
    files = find_scans(child(source, "imagesTr", "images") or source, channels)
    for case, paths in progress(files.items(), "reading the training scans"):
        scan = read_image(paths)
        orders[scan.axes] += 1
        hashes[case] = scan.content_hash()
    if len(orders) > 1:
        counts = some(f"{count} are {axes}" for axes, count in orders.most_common())
        say(f"warning: the training scans differ in axis order: {counts}. The model may confuse left and right.")
    return orders.most_common(1)[0][0], hashes


def stored_axes(turned: str | None, given: str | None, seen: str | None) -> str | None:
    """The axis order of what nnU-Net read. If every scan was ``turned`` first, the files' own does not matter."""
    if turned and given not in (None, turned):
        raise VoxmixError(f"--axes is {given}, but this model saw every scan turned to {turned}. Leave --axes out.")
    if not turned and given and seen not in (None, given):
        raise VoxmixError(f"--axes is {given}, but the training scans are {seen}. Leave --axes out.")
    return turned or given or seen


def add_axes(name: str | Path, axes: str | None, training_scans: Path | None) -> str:
    """Give the axis order to a bundle and its folds, which voxmix 0.4 imported without it. Returns that order."""
    bundle = find_trained(name)
    plan = Plan(**read_record(bundle).plan)
    if "transpose" not in plan.nnunet:
        raise VoxmixError(f"{bundle}: knows its axis order already. To change that, import it again.")
    seen = read_training_scans(training_scans, plan.in_channels)[0] if training_scans else None
    stored = str(stored_axes(None, read_axes(axes) if axes else None, seen))
    for folder in (*other_folds(bundle), bundle):  # the bundle's own record is last, so this can be run again
        _orient(folder, stored)
    return stored


def _orient(bundle: Path, stored: str) -> None:
    """The plan's axes were those of an RAS file. The network keeps its array axes, which get their true names."""
    record = read_record(bundle)
    before, rules = Plan(**record.plan), dict(record.plan["nnunet"])
    if "transpose" not in rules:
        return
    axes = network_axes(stored, rules.pop("transpose"))
    mirrored = [name for name, axis in AXES.items() if axis_indices(axis, axes)[0] in before.mirror_dims]
    plan = replace(before, axes=axes, mirror_axes=mirrored, nnunet=rules).to_dict()
    for stem, name in (("train", "stored_plan"), ("inference", "plan")):
        tree = read_config(bundle, stem)
        changes = {name: plan_component(plan), **({"mirror_axes": mirrored} if "mirror_axes" in tree else {})}
        tree["checksums"] |= checksums(changes, changes)
        write_text(bundle / "configs" / f"{stem}.json", config_text(tree | changes))
    record = replace(record, plan=plan)
    if source := record.data.get("imported"):
        source["axes"] = stored
        write_text(bundle / "docs/README.md", imported_card(record))
    record.write(bundle)
