"""Kill a run with SIGKILL at random moments and resume it, then let it finish. Prints the step after each kill.

The attempts are forked from this process, which spares importing MONAI for each.
"""

import multiprocessing
import random
import sys
import time
from pathlib import Path

import torch
import torch._dynamo

sys.path.insert(0, str(Path(__file__).parents[1]))
import voxmix.training.run  # noqa: F401
from helpers import train

data, out, steps = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
last, moments = out / "checkpoints" / "last.pt", random.Random(0)
settings = {"max_steps": steps, "drop_path": 0.2, "checkpoint_minutes": 0, "cache_dir": out.parent / "own_cache"}


def written():
    return last.stat().st_mtime_ns if last.exists() else 0


for attempt in range(21):
    before = written()
    child = multiprocessing.get_context("fork").Process(target=train, args=("transformer", data, out), kwargs=settings)
    child.start()
    if attempt == 20:
        child.join()
        sys.exit(child.exitcode)
    while attempt % 4 and written() == before and child.is_alive():  # one kill in four comes during start-up
        time.sleep(0.01)
    time.sleep(moments.uniform(0, 0.15))
    child.kill()
    child.join()
    print(torch.load(last, weights_only=True)["step"] if last.exists() else 0, child.exitcode, flush=True)
