"""Finding bundles by name or folder."""

from pathlib import Path
from typing import Any

from ..errors import VoxmixError, unknown
from ..util.files import read_json

WEIGHTS = Path("models", "model.pt")
LOCATOR = Path("models", "locator.pt")
#: It is there while the folds of an ensemble are being trained.
FOLDS_DONE = Path("checkpoints", "folds.json")
CONFIGS = tuple(f"configs/{name}.json" for name in ("metadata", "train", "inference", "evaluate", "multi_gpu_train"))
PACKAGE = Path(__file__).parents[1]


def shipped() -> dict[str, Path]:
    """The bundles that came with this package: inside it when it was installed, beside it in a checkout."""
    folder = PACKAGE / "bundles" if (PACKAGE / "bundles").is_dir() else PACKAGE.parents[1] / "bundles"
    return {config.parents[1].name: config.parents[1] for config in sorted(folder.glob("*/configs/train.json"))}


def find_bundle(name: str | Path) -> Path:
    """A bundle's folder. A folder of that name that holds a bundle comes before a shipped bundle."""
    folder = Path(name)
    if (folder / "configs" / "metadata.json").is_file():
        for config in CONFIGS:  # MONAI would not say which file is damaged
            if not isinstance(read_json(folder / config), dict):
                raise VoxmixError(f"{folder / config}: is not a config. Copy or download the bundle again.")
        return folder
    if str(name).lower() in shipped():
        return shipped()[str(name).lower()]
    if (folder / "checkpoints" / "last.pt").is_file() or (folder / FOLDS_DONE).is_file():
        raise VoxmixError(f"{folder}: its training has not finished. Run the same training command again.")
    if folder.exists() or len(folder.parts) > 1:
        unzip = " Unzip it first." if folder.suffix == ".zip" else " Give the folder that training wrote."
        raise VoxmixError(f"{folder}: not a bundle, for it has no configs/metadata.json.{unzip}")
    raise unknown("bundle", name, shipped())


def train_config(name: str | Path) -> dict[str, Any]:
    return read_json(find_bundle(name) / "configs" / "train.json")


def blank_config(variant: str, kind: str = "train") -> dict[str, Any]:
    """The config that a variant ships with. A user's own is measured against ``transformer``.

    A packed bundle's copy of this package comes with no bundle but that one.
    """
    bundles = shipped()
    return read_json(bundles.get(variant, bundles.get("transformer", PACKAGE.parent)) / "configs" / f"{kind}.json")


def find_trained(name: str | Path) -> Path:
    folder = find_bundle(name)
    if not (folder / WEIGHTS).is_file():
        raise untrained(folder)
    return folder


def untrained(folder: Path) -> VoxmixError:
    return VoxmixError(
        f"{folder}: has no trained weights. Train it with "
        f"'voxmix train {folder} DATA RUN', or 'python -m monai.bundle run training --config_file "
        f"{folder / 'configs' / 'train.json'} --dataset_dir DATA --output_dir RUN', and then use RUN."
    )
