"""Write the untrained bundles from the variant table and the config template."""

from pathlib import Path

from voxmix.util.files import write_text
from voxmix.zoo.bundles import shipped_files

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    for bundle, files in shipped_files((ROOT / "LICENSE").read_text()).items():
        for name, text in files.items():
            write_text(ROOT / "bundles" / bundle / name, text)
