"""One-line errors for the ways in which a machine fails a long run."""

import errno
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..errors import VoxmixError, out_of_memory


@contextmanager
def _late_signal() -> Iterator[None]:
    """A dying worker breaks its connection first. Torch raises the error that names the cause once it has gone."""
    try:
        yield
    except (EOFError, ConnectionError):
        time.sleep(2)
        raise


@contextmanager
def plain_failures(out: Path) -> Iterator[None]:
    """Say in one line that the disk is full, the memory is full or a loader worker has died."""
    again = "The last checkpoint is intact, and the same command goes on from it."
    try:
        with _late_signal():
            yield
    except torch.OutOfMemoryError as error:
        raise VoxmixError("the GPU ran out of memory. Lower --batch_size or --patch_size.") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise VoxmixError(f"{out}: the disk is full. Free some space. {again}") from error
    except (RuntimeError, MemoryError) as error:
        if out_of_memory(error):
            raise VoxmixError(
                "a training step does not fit in the memory. Lower --batch_size or --patch_size."
            ) from error
        if not re.search(r"^DataLoader worker|in DataLoader worker.*(shared memory|No space)", str(error), re.DOTALL):
            raise
        cause = "a loader worker died, most often for lack of memory or shared memory. Lower --num_workers."
        raise VoxmixError(f"{cause} {again}") from error
