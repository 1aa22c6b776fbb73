"""Running tasks on this machine, one a device."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import wait

import torch

from ..errors import VoxmixError, some
from ..ranks import cores
from ..store.catalog import PACKAGE
from .task import Task

POLL_SECONDS = 2


def find_devices(given: Sequence[str] = (), jobs: int = 1) -> list[str]:
    """``jobs`` places on each of the ``given`` devices; by default on each GPU, or else on the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [name.strip().lower() for name in given] or gpus or ["cpu"]
    if missing := [name for name in devices if name not in ("cpu", *gpus)]:
        raise VoxmixError(f"the device '{missing[0]}' is not available. Choose from: {some(['cpu', *gpus], 20)}.")
    if not 1 <= jobs <= 256:
        raise VoxmixError(f"--jobs is {jobs}. Give the number of runs that share a device, from 1 to 256.")
    return devices * jobs


class _Worker:
    def __init__(self, device: str, threads: int) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = "".join(re.findall(r"\d+", device))
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "VOXMIX_CORES": str(threads)}
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)] if visible and index else index
        start = "import sys; sys.path.insert(0, sys.argv[1]); from voxmix.study.worker import serve; serve()"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", start, str(PACKAGE.parent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches the study alone, which then lets each run save
        )
        assert self.process.stdin and self.process.stdout
        self.orders, self.answers = self.process.stdin, self.process.stdout

    def finish(self, task: Task) -> None:
        if not (answer := self.answers.readline()):
            raise VoxmixError("a worker process has died. Run the same command to go on.")
        if not (task.done or task.error):
            code = int(answer)
            end = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"stopped early, with exit code {code}"
            task.fail(f"its process {end}.{' Did the memory run out?' * (code == -signal.SIGKILL)}")


class Workers:
    """A process for each of ``devices``, started when it is first needed. Closing stops the runs, which save first."""

    def __init__(self, devices: Sequence[str]) -> None:
        self.devices, self._workers = devices, list[_Worker]()

    def run(self, tasks: Sequence[Task]) -> Generator[Task | None, None, None]:
        """Yield each task as it ends, and ``None`` every few seconds."""
        waiting, busy, threads = list(tasks), dict[_Worker, Task](), max(cores() // len(self.devices), 1)
        self._workers += [_Worker(device, threads) for device in self.devices[len(self._workers) : len(tasks)]]
        while waiting or busy:
            for worker in (worker for worker in self._workers if worker not in busy):
                unfinished = {task.home for task in (*waiting, *busy.values()) if not task.trained}
                taken = {task.home for task in busy.values()}
                if ready := next(
                    (one for one in waiting if one.needs not in unfinished and one.home not in taken), None
                ):
                    waiting.remove(ready)
                    busy[worker] = ready
                    with suppress(BrokenPipeError):  # a dead worker is noticed by its missing answer
                        print(json.dumps(str(ready.orders)), file=worker.orders)
            answered = wait([worker.answers.fileno() for worker in busy], POLL_SECONDS)
            for worker in [worker for worker in busy if worker.answers.fileno() in answered]:
                worker.finish(busy[worker])
                yield busy.pop(worker)
            yield None

    def close(self) -> None:
        for worker in self._workers:
            with suppress(BrokenPipeError):
                worker.orders.close()
        for worker in self._workers:
            worker.process.wait()
            worker.answers.close()


def run_locally(tasks: Sequence[Task], devices: Sequence[str]) -> Generator[Task | None, None, None]:
    """:meth:`Workers.run`, with workers that end when this is closed."""
    with closing(Workers(devices)) as workers:
        yield from workers.run(tasks)
