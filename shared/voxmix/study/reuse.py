"""The names of the runs' folders, and which earlier run stands for the one that a study asks for."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..bundle.catalog import first_config, shipped, train_config
from ..bundle.fingerprint import CODE, changed, in_code, in_request
from ..bundle.pack import OWN_CODE
from ..bundle.record import RECORD, read_record
from ..config.settings import RECIPE, SETTINGS, Affects, affecting
from ..dataset.cases import Case
from ..errors import VoxmixError, some
from ..migrate.runs import files_in_old_run_name, migrate_fingerprint
from ..planning.cohort import Cohort
from ..training.checkpoint import LAST
from ..training.run_folder import CHECKPOINTS
from ..util.console import say
from ..util.files import digest, file_digest
from .recipes import ArmRecipe
from .task import RUN_FORMAT, read_stored, write_stored

_FILE = "fingerprint.json"
_UNRECORDED = "were trained by voxmix 0.3 or earlier, which kept no hash of the code. Settings and data are the same"
_OF_THE_TEST = {name for name, row in SETTINGS.items() if row.affects is Affects.MASKS}
#: These change neither weights nor scores. They count only where an arm sets them, to measure what they cost.
_FREE = {*affecting(Affects.NOTHING), "device"}


def run_name(recipe: ArmRecipe, seed: int, weights: str = "", as_in_0_3: bool = False) -> str:
    """A name that ends in the hash of what is asked for. ``weights`` identifies the pretraining, if there is one."""
    changes, description = recipe.changes, recipe.data.require().description
    name = recipe.arm.bundle if recipe.arm.bundle in shipped() else ""
    free = (_FREE - recipe.arm.changes.keys()) | _OF_THE_TEST
    deciding = {name: value for name, value in changes.items() if name not in free}
    if changes.get("search") in ("fast", "located"):  # only then is a locator trained
        deciding["locator"] = True
    if recipe.unlabelled:
        deciding["unlabelled"] = sorted(recipe.unlabelled)
    data = [_fingerprint(recipe.data, case) for case in recipe.cases], description.labels, description.channels
    files = [] if name else [first_config(Path(recipe.arm.bundle), "train")]
    if as_in_0_3:
        scripts = [] if name else sorted(Path(recipe.arm.bundle).glob(OWN_CODE))
        files += scripts + files_in_old_run_name([changes, train_config(recipe.arm.bundle)])
    key = digest(RUN_FORMAT, name, deciding, list(map(file_digest, files)), data, seed, weights)
    return f"{name or 'own'}-{len(recipe.cases)}cases-seed{seed}-{key[:12]}"


def fold_seed(seed: int, fold: int) -> int:
    """Each fold draws its own weights and patches, so that a seed's luck is not counted once for every fold."""
    return int(digest(seed, fold)[:8], 16) if fold else seed


def test_name(data: Cohort, cases: Sequence[Case], changes: Mapping[str, Any], *more: object) -> str:
    """``more`` is whatever else decides the scores."""
    scoring = {name: value for name, value in changes.items() if name in _OF_THE_TEST}
    return f"test-{digest([(case.name, _fingerprint(data, case)) for case in cases], scoring, *more)[:12]}"


def _fingerprint(data: Cohort, case: Case) -> list[Any]:
    survey = data.surveyor(case)
    geometry = [round(side, 3) for side in survey.spacing]
    return [survey.scan_hash, survey.label_hash, geometry, case.columns.get("not_contoured", "")]


class EarlierRuns:
    """The folder of runs. A run whose settings or own code have changed is trained anew, beside the old one.

    Where only voxmix's numerics or a part of the config has changed, the user decides: ``keep_old`` or ``retrain``.

    Attributes:
        kept: for each folder that is used although its fingerprint is not today's, what a reader must be told.
        plans_once: false for a study that voxmix 0.5 or earlier began, in which each run is planned for itself.
    """

    def __init__(self, folder: Path, keep_old: bool = False, retrain: bool = False) -> None:
        self.folder, self.keep_old, self.retrain = folder, keep_old, retrain
        is_marked = any(read_stored(path).get("planned_once") for path in folder.glob(f"*/{_FILE}"))
        self.plans_once = retrain or is_marked or not any(map(has_work, folder.glob("*")))
        self.kept: dict[Path, str] = {}
        self._claims: dict[Path, dict[str, Any]] = {}
        self._fresh: dict[str, Path] = {}
        self._outdated: dict[Path, str] = {}
        self._undecided: dict[Path, str] = {}

    def home(self, recipe: ArmRecipe, seed: int, weights: str, now: Mapping[str, Any], title: str = "") -> Path:
        """The folder for this run, whose fingerprint is ``now``. It is found by its hash; a new one gets ``title``."""
        name, _, request = run_name(recipe, seed, weights).rpartition("-")
        key, arm = digest(now), recipe.arm.name
        folders = [
            *sorted(self.folder.glob(f"*-{request}-*")),
            self.folder / run_name(recipe, seed, weights, as_in_0_3=True),
        ]
        earlier = {home: self._stored(home, now) for home in folders if has_work(home)}
        for home, stored in earlier.items():
            if stored.get("fingerprint") == now and not stored.get("unrecorded"):
                return home
        fresh = self._fresh.setdefault(request + key, self.folder / f"{folder_name(title or name)}-{request}-{key[:8]}")
        while fresh in earlier:  # its code was edited between planning and training
            fresh = fresh.with_name(f"{fresh.name}x")
        for home, stored in sorted(earlier.items(), key=lambda pair: key not in pair[1].get("kept_for", ())):
            before = stored["fingerprint"]
            asked, code = in_request(before, now), in_code(before, now)
            own_code = changed(before[CODE], now[CODE])
            if own_code and stored.get("arm") != arm:  # another arm's code under the same name
                continue
            agreed = self.keep_old or not code or key in stored.get("kept_for", ())
            if agreed and not asked and not self.retrain:
                unrecorded = stored.get("unrecorded", False)
                self.kept[home] = (
                    f"were kept at the user's wish after a change in {some(code)}" if code else _UNRECORDED
                )
                kept_for = sorted({*stored.get("kept_for", ()), key})
                self._claims[home] = {"fingerprint": before, "arm": arm, "unrecorded": unrecorded, "kept_for": kept_for}
                self._undecided.pop(fresh, None)
                self._outdated.pop(fresh, None)
                return home
            waiting = self._outdated if asked or own_code or self.retrain else self._undecided
            waiting[fresh] = some(asked + code) or "release"
        self._claims[fresh] = {"fingerprint": now, "arm": arm}
        return fresh

    def is_from_0_3(self, recipe: ArmRecipe, seed: int, weights: str = "") -> bool:
        """Whether voxmix 0.3 began this run. It gave all folds one seed, and drew all layers from one stream."""
        return not self.retrain and has_work(self.folder / run_name(recipe, seed, weights, as_in_0_3=True))

    def require_decision(self) -> None:
        if self._undecided:
            raise VoxmixError(
                f"{self.folder}: {len(self._undecided)} run(s) were trained before a change in "
                f"{some(dict.fromkeys(self._undecided.values()), 2)}. If that changes no number, pass --keep_old, and "
                "the report will say so. Otherwise pass --retrain; the old runs stay on disk."
            )
        for change, count in Counter(self._outdated.values()).items():
            say(f"note: {count} earlier run(s) no longer hold, after a change in {change}. They stay on disk.")
        self._outdated.clear()

    def notes(self) -> list[str]:
        return [f"{count} run(s) {why}." for why, count in Counter(self.kept.values()).items()]

    def write(self, homes: Collection[Path]) -> None:
        for home in self._claims.keys() & {*homes}:
            write_stored(home / _FILE, **self._claims[home], planned_once=self.plans_once)

    def _stored(self, home: Path, now: Mapping[str, Any]) -> dict[str, Any]:
        """What a folder says of its run, with a fingerprint that can be compared with ``now``."""
        stored = read_stored(home / _FILE)
        recorded = read_record(home / "model").identity if (home / "model" / RECORD).is_file() else {}
        if not stored:  # it is from before fingerprints, and only its record tells its recipe
            return {
                "fingerprint": {**now, **{name: recorded[name] for name in RECIPE if name in recorded}},
                "unrecorded": True,
            }
        fingerprint = stored["fingerprint"]
        if CODE in recorded and not stored.get("kept_for"):  # in case the code was edited while the study ran
            fingerprint[CODE] = {
                name: code for name, code in recorded[CODE].items() if name in fingerprint[CODE] or name in now[CODE]
            }
        return stored | {"fingerprint": migrate_fingerprint(fingerprint, now)}


def folder_name(title: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", title).strip("_.-")[-100:] or "run"


def has_work(home: Path) -> bool:
    return any((home / "model" / name).is_file() for name in (RECORD, Path(CHECKPOINTS, LAST)))
