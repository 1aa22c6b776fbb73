"""The CPU seconds that a worker spends on a patch of the thesis's recipe, with and without ``augment_on_device``."""

import tempfile
import time
from pathlib import Path

from voxmix.bundle.launch import open_config
from voxmix.dataset.phantoms import write_phantoms

BATCHES = 15
WAYS: dict[str, dict[str, object]] = {
    "workers, cubic": {},
    "workers, linear": {"warp_order": 1},
    "device": {"augment_on_device": True},
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_phantoms(data := Path(folder, "data"), {"A": 1})
        common = {"dataset_dir": data, "cache_dir": Path(folder, "cache"), "fold": "all", "spacing": [2, 1.5, 1.5]}
        for name, settings in WAYS.items():
            config = open_config("conv", "training", common | settings | {"num_workers": 0})
            loader = config.start().get("train#dataloader")
            loader.dataset.prepare()
            size, started = loader.dataset.batch_size, time.process_time()
            for _ in loader._loader([*range(step * size, (step + 1) * size)] for step in range(BATCHES)):
                pass
            print(f"{name}: {(time.process_time() - started) / BATCHES / size:.3f} s a patch")
