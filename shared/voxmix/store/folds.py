"""A bundle that is the ensemble of a cross-validation.

It is its first fold's bundle with the record of all folds. Its ``inference.json`` names the other folds, which are
bundles inside it, each with the hash of its weights.
"""

from collections.abc import Mapping
from pathlib import Path

from ..errors import VoxmixError
from ..files import file_digest, read_json
from ..settings.source import part
from .catalog import WEIGHTS


def fold_name(number: int) -> str:
    return f"fold_{number}"


def listed_folds(bundle: Path) -> dict[str, str]:
    return part(read_json(bundle / "configs" / "inference.json"), "other_members#folds") or {}


def other_folds(bundle: Path, listed: Mapping[str, str] | None = None) -> list[Path]:
    """The folds that a bundle averages with its own weights. Any other bundle has none."""
    listed = listed_folds(bundle) if listed is None else listed
    if list(listed) != [fold_name(number + 1) for number in range(len(listed))]:
        raise VoxmixError(f"{bundle}: the list of folds in its inference.json is altered. Restore the file.")
    for name, weights in listed.items():
        if not (path := bundle / name / WEIGHTS).is_file() or file_digest(path) != weights:
            raise VoxmixError(
                f"{path}: is missing, or is not the fold that this ensemble was made of. "
                "Restore it, or run the same training command again."
            )
    return [bundle / name for name in listed]
