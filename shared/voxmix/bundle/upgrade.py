"""``voxmix upgrade``: storing an older bundle's configs in today's format, for those who run it with MONAI directly."""

import shutil
from pathlib import Path

from ..config.tree import config_text
from ..migrate.configs import is_old
from ..util.files import atomic, check_writable, read_json, write_json, write_text
from ..zoo.metadata import REQUIRED_PACKAGES
from .catalog import OLD_CONFIGS, find_bundle, read_config
from .pack import requirements
from .record import fold_name, listed_folds
from .writing import new_bundle

_STEMS = ("evaluate", "multi_gpu_train", "inference", "train")


def upgrade(name: str | Path) -> list[Path]:
    """Upgrade a bundle and its folds in place. Returns those that were not up to date.

    The old configs stay in ``configs/before_upgrade``. Weights and records are not touched.
    """
    bundle = find_bundle(name)
    folds = [bundle / name for name in (fold_name(0), *listed_folds(bundle))]  # a pack has no copy of the first
    upgraded = [folder for fold in folds if (fold / "configs").is_dir() for folder in upgrade(fold)]
    if not is_old(read_json(bundle / "configs" / "train.json")):
        return upgraded
    check_writable(bundle / "configs")
    metadata = read_json(bundle / "configs" / "metadata.json")
    metadata["required_packages_version"] = REQUIRED_PACKAGES | metadata["required_packages_version"]
    with new_bundle(bundle, stale=lambda _: ()) as staged:
        for stem in (*_STEMS, "metadata"):
            if not (bundle / OLD_CONFIGS / f"{stem}.json").is_file():
                with atomic(staged / OLD_CONFIGS / f"{stem}.json") as copy:
                    shutil.copyfile(bundle / "configs" / f"{stem}.json", copy)
        write_json(staged / "configs" / "metadata.json", metadata)
        if (bundle / "requirements.txt").is_file():  # it was packed, and has a copy of the package
            write_text(staged / "requirements.txt", requirements(metadata))
        for stem in _STEMS:
            write_text(staged / "configs" / f"{stem}.json", config_text(read_config(bundle, stem)))
    return [*upgraded, bundle]
