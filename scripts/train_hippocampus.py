"""Train the weights of ``bundles/hippocampus`` on Decathlon Task04 and put them in place. A rerun resumes."""

import argparse
import shutil
from pathlib import Path
from typing import Any

from voxmix.bundle.launch import run_bundle
from voxmix.bundle.pack import shareable_files
from voxmix.util.files import read_json, read_text, write_json, write_text

BUNDLE = Path(__file__).parents[1] / "bundles" / "hippocampus"
TERMS = """
## Credit and terms

The scans and their labels are Task04 of the Medical Segmentation Decathlon, the work of Vanderbilt University Medical
Center (Simpson et al., arXiv:1902.09063), under [CC BY-SA 4.0](https://creativecommons.org/licenses/by-sa/4.0/).
These weights are shared under the same licence.

The model takes what that data set holds: an MRI cropped to one hippocampus, about 35 × 50 × 35 mm. It cannot find the
hippocampus in a whole head.
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the Task04_Hippocampus folder")
    parser.add_argument("run", nargs="?", type=Path, default=Path("runs", "hippocampus"), help="where to train")
    arguments = parser.parse_args()
    # These weights are for other people's scanners, so they pay the little that varying the contrast costs here.
    recipe: dict[str, Any] = {"preset": "auto", "max_steps": 3000, "appearance": 0.25, "compile": False}
    run_bundle("training", "unet", arguments.data, arguments.run, **recipe)

    for name, path in shareable_files(arguments.run).items():
        (BUNDLE / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, BUNDLE / name)
    metadata, card = BUNDLE / "configs" / "metadata.json", BUNDLE / "docs" / "README.md"
    source = "Medical Segmentation Decathlon, Task04; the data and the weights are CC BY-SA 4.0"
    write_json(metadata, read_json(metadata) | {"name": BUNDLE.name, "data_source": source})
    write_text(card, read_text(card).replace("# Model card", f"# {BUNDLE.name}") + TERMS)
