"""Running tasks on this machine, one per device, or as Slurm jobs."""

import getpass
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from ..bundle.catalog import PACKAGE
from ..config.readers import number
from ..errors import VoxmixError, some
from ..util.console import say
from ..util.ranks import cores
from .entries import Entry
from .task import Task, read_stored, write_stored
from .worker import work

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


SLURM_POLL_SECONDS = 10
#: How long a shared file system may take to show what a job wrote.
_LAG_SECONDS = 30
_NUMBERS = {"minutes": "time", "gpus": "gpus_per_node", "cpus": "cpus_per_task", "memory_gb": "mem"}
_WORDS = ("partition", "account", "qos", "constraint", "gres")


class Job:
    """What submitit calls. With ``checkpoint``, a job that is preempted or out of time is queued again."""

    def __call__(self, orders: str) -> None:
        work(orders)

    def checkpoint(self, orders: str) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, orders)


def read_options(entry: Entry | None) -> dict[str, Any]:
    """The study file's ``slurm`` section, as submitit's parameters."""
    options: dict[str, Any] = {"job_name": "voxmix", "time": 24 * 60, "gpus_per_node": 1, "cpus_per_task": 8}
    for name, field in entry.fields("Slurm option", (*_NUMBERS, *_WORDS, "setup")).items() if entry else ():
        if name == "setup":
            lines = field.value()
            options[name] = [str(line) for line in lines] if isinstance(lines, list) else [field.text()]
        elif name in _NUMBERS:
            count = field.read(name, number({"gpus": 0, "minutes": 3}.get(name, 1), whole=True))
            options[_NUMBERS[name]] = f"{count}G" if name == "memory_gb" else count
        elif re.search(r"\s", field.text()):
            raise field.error(f"{name} must be one word.")
        else:
            options[name] = field.text()
    if "gres" in options or not options["gpus_per_node"]:
        del options["gpus_per_node"]
    options["srun_args"] = [f"--cpus-per-task={options['cpus_per_task']}"]  # Slurm 22.05 to 23.02 do not hand it on
    return options


class Slurm:
    """``folder`` gets Slurm's scripts and output. It, the runs, the data and the cache must be on every node."""

    def __init__(self, entry: Entry | None, folder: Path) -> None:
        self.options, self.folder = read_options(entry), folder
        try:
            import submitit
        except ImportError:
            raise VoxmixError("--slurm needs submitit. Install the extra: pip install '.[slurm]'.") from None
        if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise VoxmixError("--slurm needs sbatch, srun and squeue. Run it on a cluster's login node.")
        self.submitit = submitit

    def run(self, tasks: Sequence[Task]) -> Generator[Task | None, None, None]:
        """Submit the tasks that have no job, and yield each as it ends, with ``None`` every few seconds."""
        if (queued := _queue()) is None:
            raise VoxmixError("squeue gives no answer, so nothing was submitted. Check that Slurm is running.")
        jobs: dict[Path, str] = {}
        for task in tasks:
            if (job := read_stored(task.folder / "slurm.json").get("job")) not in queued:
                before = [
                    jobs[one.folder] for one in tasks if one.folder in jobs and one.home in (task.needs, task.home)
                ]
                job = self._submit(task, before)
            jobs[task.folder] = job
        say("The jobs go on if this command ends. Run it again to follow them; 'scancel --name voxmix' stops them.")
        waiting, gone = list(tasks), dict[str, float]()
        while waiting:
            time.sleep(SLURM_POLL_SECONDS)
            queued = _queue()
            for task in list(waiting):
                job = jobs[task.folder]
                lost = queued is not None and job not in queued
                if (
                    lost
                    and not (task.done or task.error)
                    and time.time() - gone.setdefault(job, time.time()) > _LAG_SECONDS
                ):
                    task.fail(f"Slurm job {job} was cancelled or ran out of memory or time. See {self.folder}.")
                if task.done or (lost and task.error):
                    waiting.remove(task)
                    yield task
            yield None

    def _submit(self, task: Task, after: Sequence[str]) -> str:
        executor = self.submitit.SlurmExecutor(self.folder, max_num_timeout=100)
        dependency = f"afterany:{':'.join(after)}" if after else None
        executor.update_parameters(**self.options, dependency=dependency, wckey=None)
        try:
            job = executor.submit(Job(), str(task.orders)).job_id
        except self.submitit.core.utils.FailedJobError as error:
            cause = " ".join(str(error).split())
            raise VoxmixError(f"Slurm refused a job ({cause}). Check the study file's 'slurm' section.") from error
        write_stored(task.folder / "slurm.json", job=job)
        return job


def _queue() -> set[str] | None:
    """This user's waiting and running jobs, or ``None`` while the controller does not answer."""
    command = ["squeue", "--noheader", "--all", "--format=%i", f"--user={getpass.getuser()}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if answer.returncode else set(answer.stdout.split())
