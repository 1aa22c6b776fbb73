"""What ``inference.json`` runs around its evaluator: finding the scans that still need a mask."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ..console import say
from ..data.io import stem
from ..data.plan import Plan
from ..data.scans import find_scans
from ..errors import VoxmixError
from ..files import check_writable, digest, file_digest
from ..infer.stamps import is_current, mask_origin
from . import live
from .catalog import WEIGHTS, find_trained, untrained
from .guard import check_config
from .record import RECORD, read_record
from .settings import PREDICTION, SETTINGS, Settings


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
        if stem(out := self.settings.output_dir):
            raise VoxmixError(f"{out}: looks like a file's name. Give a folder for the masks.")
        check_writable(out)
        if live.config()["dataset"]["data"] != "$@scans.pending":
            if not live.parser().get_parsed_content("dataset#data"):
                raise VoxmixError("the data list is empty. Give at least one scan.")
        elif done := len(self._found) - len(self._pending):
            say(f"{done} of {len(self._found)} scans already have an up-to-date mask.")

    def report(self) -> None:
        say(f"The masks are in {self.settings.output_dir}")

    @cached_property
    def _found(self) -> dict[str, tuple[Path, ...]]:
        source, out = self.settings.dataset_dir, self.settings.output_dir
        if source is None:
            raise VoxmixError("no scans were given. Pass --dataset_dir.")
        found = find_scans(source, self.plan.in_channels, skip=None if out.resolve() == source.resolve() else out)
        if any(path.parent.resolve() == out.resolve() for paths in found.values() for path in paths):
            raise VoxmixError(f"{out}: holds the scans, which masks of the same name would replace. Choose another.")
        return found

    @cached_property
    def _pending(self) -> list[dict[str, Any]]:
        settings, config, found = self.settings, live.config(), self._found
        bundles = [settings.bundle_root, *map(find_trained, settings.ensemble or ())]
        model = digest(
            [file_digest(bundle / WEIGHTS) for bundle in bundles],
            [settings.values[name] for name in PREDICTION],
            {key: value for key, value in config.items() if key not in {*SETTINGS, "bundle_root", "device"}},
        )
        items = []
        for case, paths in found.items():
            try:
                origin = mask_origin(model, paths)
            except VoxmixError:  # an unreadable scan is reported in its turn, like any other bad one
                items.append({"case": case, "image": list(paths)})
                continue
            if settings.overwrite or not is_current(settings.output_dir / f"{case}.nii.gz", origin):
                items.append({"case": case, "image": list(paths), "origin": origin})
        return items
