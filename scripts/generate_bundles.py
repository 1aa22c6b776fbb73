"""Write the untrained bundles from the variant table and the config template."""

from pathlib import Path

from voxmix.bundle.generate import bundle_files
from voxmix.bundle.networks import SEGMENTERS
from voxmix.files import write_text

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    for variant in SEGMENTERS.values():
        for name, text in bundle_files(variant, (ROOT / "LICENSE").read_text()).items():
            write_text(ROOT / "bundles" / variant.name / name, text)
