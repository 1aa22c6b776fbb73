"""The names of a run's folders: hashes of what the study file asks for, and of the data."""

import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..bundle.cohort import Cohort
from ..data.cases import Case
from ..files import digest, file_digest
from ..settings.row import Affects
from ..settings.source import part, walk
from ..settings.table import SETTINGS, affecting
from ..store.catalog import shipped, train_config
from ..store.pack import OWN_CODE
from .recipes import Recipe
from .task import RUN_FORMAT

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
