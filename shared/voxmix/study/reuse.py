"""The names of the runs' folders, and which earlier run stands for the one that a study asks for."""

import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..bundle.catalog import shipped, train_config
from ..bundle.config import part, walk
from ..bundle.table import RECIPE, SETTINGS, Affects, affecting
from ..dataset.cases import Case
from ..errors import VoxmixError, some
from ..planning.cohort import Cohort
from ..store.fingerprint import CODE, changed, in_code, in_request
from ..store.own_code import is_ours
from ..store.pack import OWN_CODE
from ..store.record import RECORD, read_record
from ..training.checkpoint import LAST
from ..training.run_folder import CHECKPOINTS
from ..util.console import say
from ..util.files import digest, file_digest
from .recipes import Recipe
from .task import RUN_FORMAT, read_stored, write_stored

_OF_THE_TEST = {name for name, row in SETTINGS.items() if row.affects is Affects.PREDICTION}
#: These change neither weights nor scores. They count only where an arm sets them, to measure what they cost.
_FREE = set(affecting(Affects.NOTHING))


def run_name(recipe: Recipe, seed: int, weights: str = "", own_files: bool = True) -> str:
    """``weights`` identifies the pretraining, if there is one. With ``own_files``, it is the name that 0.3 gave."""
    changes, description = recipe.changes, recipe.data.require().description
    name = recipe.arm.bundle if recipe.arm.bundle in shipped() else ""
    free = (_FREE - recipe.arm.changes.keys()) | _OF_THE_TEST
    deciding = {name: value for name, value in changes.items() if name not in free}
    if changes.get("search") in ("fast", "located"):  # only then is a locator trained
        deciding["locator"] = True
    data = [_fingerprint(recipe.data, case) for case in recipe.cases], description.labels, description.channels
    files = _own_files(recipe) if own_files else [] if name else [Path(recipe.arm.bundle, "configs", "train.json")]
    key = digest(RUN_FORMAT, name, deciding, list(map(file_digest, files)), data, seed, weights)
    return f"{name or 'own'}-{len(recipe.cases)}cases-seed{seed}-{key[:12]}"


def fold_seed(seed: int, fold: int) -> int:
    """Each fold draws its own weights and patches, so that a seed's luck is not counted once for every fold."""
    return int(digest(seed, fold)[:8], 16) if fold else seed


def test_name(recipe: Recipe, cases: Sequence[Case], tubular: Sequence[str]) -> str:
    scoring = {name: value for name, value in recipe.changes.items() if name in _OF_THE_TEST}
    return f"test-{digest([(case.name, _fingerprint(recipe.data, case)) for case in cases], scoring, tubular)[:12]}"


def _fingerprint(data: Cohort, case: Case) -> list[Any]:
    survey = data.surveyor(case)
    geometry = [round(side, 3) for side in survey.spacing]
    return [survey.scan_hash, survey.label_hash, geometry, case.columns.get("not_contoured", "")]


def _own_files(recipe: Recipe) -> list[Path]:
    """The user's own bundle, and each module or whole package that a ``_target_`` names, unless it is a library."""
    folder, files, config = Path(recipe.arm.bundle), [], {}
    if recipe.arm.bundle not in shipped():
        files, config = [folder / "configs" / "train.json", *sorted(folder.glob(OWN_CODE))], train_config(folder)
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    tops = {str(part(node, "_target_")).partition(".")[0] for node in walk([recipe.changes, config])}
    for module in filter(None, map(sys.modules.get, sorted(tops - {"voxmix", "monai", "torch", "ignite"}))):
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None) or libraries[0]]
        for place in map(Path, places):
            if not any(map(place.is_relative_to, libraries)):
                files += sorted(place.rglob("*.py")) if place.is_dir() else [place]
    return files


_FILE = "fingerprint.json"
_UNRECORDED = "were trained by voxmix 0.3 or earlier, which kept no hash of the code. Settings and data are the same"


class EarlierRuns:
    """The folder of runs. A run whose settings or own code have changed is trained anew, beside the old one.

    Where only voxmix's code or a shipped config has changed, the user decides: ``keep_old`` or ``retrain``.

    Attributes:
        kept: for each folder that is used although its fingerprint is not today's, what a reader must be told.
    """

    def __init__(self, folder: Path, keep_old: bool = False, retrain: bool = False) -> None:
        self.folder, self.keep_old, self.retrain = folder, keep_old, retrain
        self.kept: dict[Path, str] = {}
        self._claims: dict[Path, dict[str, Any]] = {}
        self._fresh: dict[str, Path] = {}
        self._outdated: dict[Path, str] = {}
        self._undecided: dict[Path, str] = {}

    def home(self, recipe: Recipe, seed: int, weights: str, now: Mapping[str, Any], title: str = "") -> Path:
        """The folder for this run, whose fingerprint is ``now``. It is found by its hash; a new one gets ``title``."""
        name, _, request = run_name(recipe, seed, weights, own_files=False).rpartition("-")
        key, arm = digest(now), recipe.arm.name
        folders = [*sorted(self.folder.glob(f"*-{request}-*")), self.folder / run_name(recipe, seed, weights)]
        earlier = {home: self._stored(home) for home in folders if _has_work(home)}
        for home, stored in earlier.items():
            if stored.get("fingerprint") == now and not stored.get("unrecorded"):
                return home
        fresh = self._fresh.setdefault(request + key, self.folder / f"{folder_name(title or name)}-{request}-{key[:8]}")
        while fresh in earlier:  # its code was edited between planning and training
            fresh = fresh.with_name(f"{fresh.name}x")
        for home, stored in sorted(earlier.items(), key=lambda pair: key not in pair[1].get("kept_for", ())):
            before = stored.get("fingerprint") or _as_far_as_recorded(home, now)
            asked, code = in_request(before, now), in_code(before, now)
            own = [module for module in changed(before[CODE], now[CODE]) if not is_ours(module)]
            if own and stored.get("arm") != arm:  # another arm's code under the same name
                continue
            agreed = self.keep_old or not code or key in stored.get("kept_for", ())
            if agreed and not asked and not self.retrain:
                unrecorded = stored.get("unrecorded", not stored)
                self.kept[home] = (
                    f"were kept at the user's wish after a change in {some(code)}" if code else _UNRECORDED
                )
                kept_for = sorted({*stored.get("kept_for", ()), key})
                self._claims[home] = {"fingerprint": before, "arm": arm, "unrecorded": unrecorded, "kept_for": kept_for}
                self._undecided.pop(fresh, None)
                self._outdated.pop(fresh, None)
                return home
            (self._outdated if asked or own or self.retrain else self._undecided)[fresh] = (
                some(asked + code) or "release"
            )
        self._claims[fresh] = {"fingerprint": now, "arm": arm}
        return fresh

    def is_from_0_3(self, recipe: Recipe, seed: int, weights: str = "") -> bool:
        """Whether voxmix 0.3 began this run. It gave all folds one seed, and drew all layers from one stream."""
        return not self.retrain and _has_work(self.folder / run_name(recipe, seed, weights))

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

    def write(self) -> None:
        for home, claim in self._claims.items():
            write_stored(home / _FILE, **claim)

    def _stored(self, home: Path) -> dict[str, Any]:
        """The run's own record of its code comes first, in case that was edited while the study ran."""
        stored = read_stored(home / _FILE)
        if stored and (home / "model" / RECORD).is_file() and not stored.get("kept_for"):
            stored["fingerprint"][CODE] = read_record(home / "model").identity.get(CODE, stored["fingerprint"][CODE])
        return stored


def folder_name(title: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", title).strip("_.-")[-100:] or "run"


def _has_work(home: Path) -> bool:
    return any((home / "model" / name).is_file() for name in (RECORD, Path(CHECKPOINTS, LAST)))


def _as_far_as_recorded(home: Path, now: Mapping[str, Any]) -> dict[str, Any]:
    """The fingerprint of a run from before fingerprints: its recipe's values, and otherwise today's."""
    recorded = read_record(home / "model").identity if (home / "model" / RECORD).is_file() else {}
    return {**now, **{name: recorded[name] for name in RECIPE.keys() & recorded.keys()}}
