"""Write the untrained bundles from the variant table and the config template, and renew the trained ones' configs."""

from pathlib import Path
from typing import Any

from voxmix.bundle.catalog import read_config
from voxmix.config.settings import SETTINGS
from voxmix.config.trained import trained_config, trained_inference
from voxmix.config.tree import config_text
from voxmix.migrate.configs import BEFORE_THE_SETTING
from voxmix.util.files import write_text
from voxmix.zoo.bundles import shipped_configs, shipped_files

ROOT = Path(__file__).parents[1]


def renew_trained(bundle: Path, later_settings: dict[str, Any]) -> None:
    """Put a trained bundle's values, plan and network into today's template, with the settings that it predates."""
    train, inference = read_config(bundle, "train"), read_config(bundle, "inference")
    configs = shipped_configs(train["variant"])
    del configs["metadata"]
    earlier = {name: value for name, value in later_settings.items() if name in configs["train"]}
    template = configs["train"] | earlier | {"preset": train["preset"]}
    values = {name: value for name, value in (template | train).items() if name in SETTINGS}
    given = [name for name, checksum in train["checksums"].items() if checksum == "given"]
    plan = {key: value for key, value in train["stored_plan"].items() if not key.startswith("_")}
    configs["train"] = trained_config(template, values, given, plan)
    has_locator = inference["inferer"]["search"]["expected"]
    configs["inference"] = trained_inference(
        configs["inference"], configs["train"], inference["network_def"], has_locator
    )
    for stem, tree in configs.items():
        write_text(bundle / "configs" / f"{stem}.json", config_text(tree))


if __name__ == "__main__":
    for name, files in shipped_files((ROOT / "LICENSE").read_text()).items():
        for file, text in files.items():
            write_text(ROOT / "bundles" / name / file, text)
    renew_trained(ROOT / "bundles" / "hippocampus", {})
    # The tests compare the migration of this bundle's first configs with these.
    renew_trained(ROOT / "tests" / "released" / "hippocampus", BEFORE_THE_SETTING)
