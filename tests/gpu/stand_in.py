"""Run jobs on the pretend GPU. Reads a list of them as JSON, and writes what each did to a file.

A job is a command line of voxmix. ``stop`` interrupts a training at its first checkpoint, and ``faulty`` gives the
GPU a wrong GELU.
"""

import io
import json
import sys
import weakref
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pretend
import torch

import voxmix.training.run  # noqa: F401  # the stand-in is installed after the imports
from voxmix.cli import main
from voxmix.errors import Stopped
from voxmix.training import checkpoint


class Memory:
    """CUDA's counters, which the stand-in lacks, from the storages behind its tensors."""

    def __init__(self):
        self.held, self.peak, self.seen, new = 0, 0, weakref.WeakSet(), pretend.OnGpu.__new__
        pretend.OnGpu.__new__ = staticmethod(lambda kind, tensor: new(kind, self.count(tensor)))
        torch.cuda.memory_allocated = lambda *_: self.held
        torch.cuda.max_memory_allocated = lambda *_: self.peak
        torch.cuda.reset_peak_memory_stats = lambda *_: setattr(self, "peak", self.held)
        torch.cuda.mem_get_info = lambda *_: (2**33 - self.held, 2**33)
        torch.cuda.get_device_properties = lambda *_: SimpleNamespace(total_memory=2**33)

    def count(self, tensor):
        if (storage := tensor.untyped_storage()) not in self.seen:
            self.seen.add(storage)
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self.free, storage.nbytes())
        return tensor

    def free(self, size):
        self.held -= size


def save_and_stop(path, content, save=checkpoint.save_tensors):
    save(path, content)
    raise Stopped("interrupted")


def with_wrong_gelu(func, args, kwargs, run=pretend.run):
    wrong = func is torch.ops.aten.gelu.default and isinstance(args[0], pretend.OnGpu)
    return run(torch.ops.aten.relu.default, args, {}) if wrong else run(func, args, kwargs)


def run(words, stop=False, faulty=False):
    pretend.OPS.clear()
    with (
        patch.object(checkpoint, "save_tensors", save_and_stop if stop else checkpoint.save_tensors),
        patch.object(pretend, "run", with_wrong_gelu if faulty else pretend.run),
        redirect_stdout(text := io.StringIO()),
        redirect_stderr(text),
    ):
        status = main(words)
    operations = {}
    for operation, dtype in pretend.OPS:
        operations.setdefault(operation.split(".")[1], set()).add(dtype.removeprefix("torch."))
    return {
        "status": status,
        "text": text.getvalue(),
        "dtypes": {name: sorted(own) for name, own in operations.items()},
    }


pretend.install()
torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: 0
Memory()
Path(sys.argv[1]).write_text(json.dumps({name: run(**job) for name, job in json.load(sys.stdin).items()}))
