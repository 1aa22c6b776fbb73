"""What a trained bundle remembers: ``models/training.json``, which names no case and no path, and its folds.

The ensemble of a cross-validation is its first fold's bundle with the record of all folds. Its ``inference.json`` names
the other folds, which are bundles inside it, each with the hash of its weights. A merged model names its other parts
in the same place.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import VoxmixError
from ..util.files import file_digest, read_json, write_json
from .catalog import WEIGHTS, read_config

RECORD = Path("models", "training.json")
RECORD_FORMAT = 3
UNKNOWN_SCANS = (
    "The model was imported without its training scans, so scores cannot leave them out. See to that yourself, or "
    "import it with its data set as --training_scans."
)


@dataclass(frozen=True, kw_only=True)
class Record:
    """One finished run.

    Attributes:
        identity: the settings and hashes by which a rerun knows this run.
        scan_hashes: the content hash of each scan that the weights were trained or pretrained on.
        data: counts and ranges that describe the training set, and its credit.
        history: the learning curve.
        validation: the held-out fold's scores by organ, or nothing if no case was held out.
        built: the network, loss, optimiser and patches as they were built. Format 1 lacks it.
    """

    variant: str
    preset: str
    plan: dict[str, Any]
    architecture: dict[str, Any]
    parameters: int
    identity: dict[str, Any]
    scan_hashes: list[str]
    data: dict[str, Any]
    steps: int
    minutes: float
    hardware: str
    history: list[dict[str, float]]
    validation: dict[str, dict[str, Any]]
    versions: dict[str, str]
    built: dict[str, Any] = field(default_factory=dict)

    @property
    def self_supervised(self) -> bool:
        """Whether the weights are an encoder with the heads of the pretext tasks, and cannot segment."""
        return "encoder" in self.identity

    @property
    def knows_its_scans(self) -> bool:
        """Whether ``scan_hashes`` is complete. That of a model from nnU-Net need not be."""
        return self.data.get("imported", {}).get("scans_known", True)

    @property
    def folds(self) -> list[dict[str, Any]]:
        """For the ensemble of a cross-validation, each fold's counts, Dice and plan.

        Its scans, data and validation are then those of all folds, and the rest is the first fold's.
        """
        return self.data.get("folds", [])

    def write(self, bundle: Path) -> None:
        write_json(bundle / RECORD, {"format": RECORD_FORMAT, **asdict(self)})


def read_record(bundle: Path) -> Record:
    path = bundle / RECORD
    content = read_json(path)
    if not isinstance(content, dict) or content.pop("format", None) not in range(1, RECORD_FORMAT + 1):
        raise VoxmixError(f"{path}: is not in format 1 to {RECORD_FORMAT}, which this voxmix reads. Upgrade voxmix.")
    try:
        return Record(**content)
    except TypeError as error:
        raise VoxmixError(f"{path}: is incomplete or altered. Copy or download the bundle again.") from error


def fold_name(number: int) -> str:
    return f"fold_{number}"


def part_name(number: int) -> str:
    """Of a merged model's member ``number``. The bundle itself is member 0 and part 1."""
    return f"part_{number + 1}"


def listed_folds(bundle: Path) -> dict[str, str]:
    return read_config(bundle, "inference")["folds"]


def other_folds(bundle: Path, listed: Mapping[str, str] | None = None) -> list[Path]:
    """The folds that a bundle averages with its own weights, or the parts that it merges with them, if any."""
    listed = listed_folds(bundle) if listed is None else listed
    if list(listed) not in ([name(number + 1) for number in range(len(listed))] for name in (fold_name, part_name)):
        raise VoxmixError(f"{bundle}: the list of folds in its inference.json is altered. Restore the file.")
    for name, weights in listed.items():
        if not (path := bundle / name / WEIGHTS).is_file() or file_digest(path) != weights:
            raise VoxmixError(
                f"{path}: is missing, or is not the fold that this ensemble was made of. "
                "Restore it, or run the same training command again."
            )
    return [bundle / name for name in listed]
