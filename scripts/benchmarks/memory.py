"""Peak memory of checking, preparing and sampling full-size CTs, for few and for five times as many cases."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from voxmix.dataset.phantoms import make_phantom
from voxmix.image.io import write_volume

COUNTS = (2, 10)
# The thesis's patches and augmentation, through a network so narrow that the data take the memory.
SETTINGS = ("--embed_width=8", "--width=8", "--max_steps=5", "--batch_size=1", "--num_workers=0", "--fold=all")


def peak_gib(data: Path, scratch: Path) -> float:
    command = ["train", "conv", str(data), str(scratch / "run"), f"--cache_dir={scratch / 'cache'}", *SETTINGS]
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "voxmix", *command]).pid, 0)
    if status:
        sys.exit("the run failed")
    return usage.ru_maxrss / 2**20  # Linux counts in KiB


if __name__ == "__main__":
    peaks = []
    with tempfile.TemporaryDirectory() as temporary:
        data = Path(temporary, "data")
        for count in range(1, max(COUNTS) + 1):
            volumes = make_phantom("A", count, shape=(512, 512, 163), spacing=(1, 1, 3))
            for folder, volume in zip(("images", "labels"), volumes, strict=True):
                write_volume(data / folder / f"case{count}.nii", volume)
            if count in COUNTS:
                peaks.append(peak_gib(data, Path(temporary, str(count))))
    for count, peak in zip(COUNTS, peaks, strict=True):
        print(f"{count:3} cases: {peak:.2f} GiB, {peak / peaks[0]:.2f}×")
