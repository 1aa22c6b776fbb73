"""Finding bundles by name or folder."""

from pathlib import Path

from ..config.tree import Tree
from ..errors import VoxmixError, unknown
from ..migrate.configs import is_old, migrate_config
from ..util.files import read_json
from ..util.outputs import settled

WEIGHTS = Path("models", "model.pt")
LOCATOR = Path("models", "locator.pt")
#: It is there while the folds of an ensemble are being trained.
FOLDS_DONE = Path("checkpoints", "folds.json")
#: Where ``voxmix upgrade`` leaves the configs that it has replaced.
OLD_CONFIGS = Path("configs", "before_upgrade")
CONFIGS = tuple(f"configs/{name}.json" for name in ("metadata", "train", "inference", "evaluate", "multi_gpu_train"))
PACKAGE = Path(__file__).parents[1]
#: The kind of output that a bundle's files are.
BUNDLE = "bundle"


def shipped() -> dict[str, Path]:
    """The bundles that came with this package: inside it when it was installed, beside it in a checkout."""
    folder = PACKAGE / "bundles" if (PACKAGE / "bundles").is_dir() else PACKAGE.parents[1] / "bundles"
    return {config.parents[1].name: config.parents[1] for config in sorted(folder.glob("*/configs/train.json"))}


def find_bundle(name: str | Path) -> Path:
    """A bundle's folder. A folder of that name that holds a bundle comes before a shipped bundle."""
    folder = Path(name)
    with settled(folder, BUNDLE):
        is_bundle = (folder / "configs" / "metadata.json").is_file()
    if is_bundle:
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


def read_config(bundle: Path, stem: str) -> Tree:
    """One of a bundle's configs, in today's format whichever release wrote it."""
    tree = read_json(bundle / "configs" / f"{stem}.json")
    return migrate_config(stem, tree, read_json(bundle / "configs" / "train.json")) if is_old(tree) else tree


def first_config(bundle: Path, stem: str) -> Path:
    """A config's file; but the old one, if the upgrade that replaced it is all that has changed.

    A study names its folders by this file's hash, and an upgrade must not rename them.
    """
    now, old = bundle / "configs" / f"{stem}.json", bundle / OLD_CONFIGS / f"{stem}.json"
    if old.is_file() and migrate_config(stem, read_json(old), read_json(old.with_stem("train"))) == read_json(now):
        return old
    return now


def train_config(name: str | Path) -> Tree:
    return read_config(find_bundle(name), "train")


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
