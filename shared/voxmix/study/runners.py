"""Running tasks on this machine, one per device, or as Slurm jobs."""

import getpass
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import PlainValidator, ValidationInfo

from ..bundle.catalog import PACKAGE
from ..config.readers import number
from ..errors import VoxmixError, some
from ..planning.memory import gpu_memory_gb
from ..util.console import say
from ..util.ranks import cores
from .entries import Entry, Section, checked
from .task import Task, read_stored, write_stored
from .worker import work

POLL_SECONDS, SLURM_POLL_SECONDS = 2, 10
#: How long a shared file system may take to show what a job wrote.
_LAG_SECONDS = 30
MACHINE = "machine.json"
#: A login node cannot see the GPUs, so runs are planned for nnU-Net's default, which any of them has.
CLUSTER_GB = 8
#: Windows does not tell Python's own modules.
_ASSUMED_MEMORY = 16 * 2**30


def find_devices(given: Sequence[str] = (), jobs: int = 1) -> list[str]:
    """``jobs`` places on each of the ``given`` devices; by default on each GPU, or else on the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [name.strip().lower() for name in given] or gpus or ["cpu"]
    if missing := [name for name in devices if name not in ("cpu", *gpus)]:
        raise VoxmixError(f"the device '{missing[0]}' is not available. Choose from: {some(['cpu', *gpus], 20)}.")
    if not 1 <= jobs <= 256:
        raise VoxmixError(f"--jobs is {jobs}. Give the number of runs that share a device, from 1 to 256.")
    return devices * jobs


def cpu_jobs(threads: int, run_bytes: float) -> int:
    """How many runs this machine's cores and three quarters of its memory can take side by side."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else _ASSUMED_MEMORY
    with suppress(OSError, ValueError):  # a container may have a limit
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="utf-8")))
    return max(min(cores() // threads, int(0.75 * memory / run_bytes)), 1)


def planned_machine(runs: Path, devices: Sequence[str], cluster: "Slurm | None", keep: bool) -> dict[str, Any]:
    """The ``device`` and, for a GPU, the ``memory_gb`` that ``auto`` plans all of a study's runs for.

    They are stored with the runs, and change only if the study goes to another kind of device, and not with ``keep``.
    Runs from before voxmix 0.5 each planned for themselves, and go on doing so.
    """
    stored = read_stored(runs / MACHINE)
    gpus = Counter(name for name in devices if name != "cpu")
    on_gpu = bool(cluster.options.keys() & {"gpus_per_node", "gres"} if cluster else gpus)
    if stored and (keep or (stored["device"] == "cuda") == on_gpu):
        return stored
    if not stored and any(runs.glob("*/model")):
        return {}
    if not on_gpu:
        return {"device": "cpu"}
    shares = [CLUSTER_GB] if cluster else [gpu_memory_gb(torch.device(name), jobs) for name, jobs in gpus.items()]
    return {"device": "cuda", "memory_gb": min(shares)}


class _Worker:
    """A process that does the tasks whose orders it is sent, and answers each with an exit code.

    Its answers go into ``answers``, and an empty one once it has ended.
    """

    def __init__(self, device: str, threads: int, answers: "queue.SimpleQueue[tuple[_Worker, str]]") -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = "".join(re.findall(r"\d+", device))
        counts = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "VOXMIX_CORES")
        environment = {**os.environ, **dict.fromkeys(counts, str(threads))}
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index)] if visible and index else index
        start = "import sys; sys.path.insert(0, sys.argv[1]); from voxmix.study.worker import serve; serve()"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", start, str(PACKAGE.parent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            env=environment,
            # Ctrl-C reaches the study alone, which then lets each run save.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self.process.stdin and self.process.stdout
        self.orders, output = self.process.stdin, self.process.stdout

        def listen() -> None:  # in a thread, because Windows cannot wait for several pipes at once
            with output:
                for line in output:
                    answers.put((self, line))
            answers.put((self, ""))

        threading.Thread(target=listen, daemon=True).start()


def _explain_silence(task: Task, code: int) -> None:
    """Give a reason to a task whose process has left neither a result nor a failure, but only an exit code."""
    if not (task.done or task.error):
        end = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"stopped early, with exit code {code}"
        task.fail(f"its process {end}.{' Did the memory run out?' * end.endswith('SIGKILL')}")


class Workers:
    """A process for each of ``devices``, started when it is first needed. Closing stops the runs, which save first.

    A run on the CPU has ``threads`` threads however many others there are, because their number changes its sums.
    """

    def __init__(self, devices: Sequence[str], threads: int = 1) -> None:
        self.devices, self.threads, self._workers = devices, threads, list[_Worker]()
        self._answers = queue.SimpleQueue[tuple[_Worker, str]]()

    def run(self, tasks: Sequence[Task]) -> Generator[Task | None, None, None]:
        """Yield each task as it ends, and ``None`` every few seconds."""
        waiting, busy, share = list(tasks), dict[_Worker, Task](), max(cores() // len(self.devices), 1)
        for device in self.devices[len(self._workers) : len(tasks)]:
            self._workers.append(_Worker(device, self.threads if device == "cpu" else share, self._answers))
        while waiting or busy:
            for worker in (worker for worker in self._workers if worker not in busy):
                unfinished = {task.home for task in (*waiting, *busy.values()) if not task.trained}
                taken = {task.home for task in busy.values()}
                ready = [task for task in waiting if task.needs not in unfinished and task.home not in taken]
                if ready:
                    busy[worker] = ready[0]
                    waiting.remove(ready[0])
                    with suppress(OSError):  # a dead worker is noticed by its missing answer
                        print(json.dumps(str(ready[0].orders)), file=worker.orders)
            try:
                worker, answer = self._answers.get(timeout=POLL_SECONDS)
            except queue.Empty:
                yield None
                continue
            if not answer:
                raise VoxmixError("a worker process has died. Run the same command to go on.")
            _explain_silence(busy[worker], int(answer))
            yield busy.pop(worker)

    def close(self) -> None:
        for worker in self._workers:
            with suppress(OSError):
                worker.orders.close()
        for worker in self._workers:
            worker.process.wait()


class Job:
    """What submitit calls. With ``checkpoint``, a job that is preempted or out of time is queued again.

    A training saves its step before submitit hears of the signal. See :meth:`Checkpoint.active`.
    """

    def __call__(self, orders: str) -> None:
        work(orders)

    def checkpoint(self, orders: str) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, orders)


def _one_word(entry: Entry, info: ValidationInfo) -> str:
    if re.search(r"\s", entry.text()):
        raise entry.error(f"{info.field_name} must be one word.")
    return entry.text()


def _lines(entry: Entry) -> list[str]:
    return list(map(str, entry.value())) if isinstance(entry.value(), list) else [entry.text()]


class _SlurmKeys(Section):
    minutes: Annotated[int, checked(number(3, whole=True))] = 24 * 60
    gpus: Annotated[int, checked(number(0, whole=True))] = 1
    cpus: Annotated[int, checked(number(1, whole=True))] = 8
    memory_gb: Annotated[int, checked(number(1, whole=True))] = 0
    partition: Annotated[str, PlainValidator(_one_word)] = ""
    account: Annotated[str, PlainValidator(_one_word)] = ""
    qos: Annotated[str, PlainValidator(_one_word)] = ""
    constraint: Annotated[str, PlainValidator(_one_word)] = ""
    gres: Annotated[str, PlainValidator(_one_word)] = ""
    setup: Annotated[Sequence[str], PlainValidator(_lines)] = ()


def read_options(entry: Entry | None) -> dict[str, Any]:
    """The study file's ``slurm`` section, as submitit's parameters."""
    keys = _SlurmKeys.model_validate(entry.fields("Slurm option", _SlurmKeys.model_fields) if entry else {})
    options = {name: getattr(keys, name) for name in ("partition", "account", "qos", "constraint", "gres", "setup")}
    options |= {"job_name": "voxmix", "time": keys.minutes, "cpus_per_task": keys.cpus}
    options["gpus_per_node"] = 0 if keys.gres else keys.gpus
    options["mem"] = f"{keys.memory_gb}G" if keys.memory_gb else ""
    options["signal_delay_s"] = min(15 * keys.minutes, 90)  # the time to save in, which must leave a short job some
    options["srun_args"] = [f"--cpus-per-task={keys.cpus}"]  # Slurm 22.05 to 23.02 do not hand it on
    return {name: value for name, value in options.items() if value}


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
        for index, task in enumerate(tasks):
            job = read_stored(task.folder / "slurm.json").get("job", "")
            before = [jobs[other.folder] for other in tasks[:index] if other.home in (task.needs, task.home)]
            jobs[task.folder] = job if job in queued else self._submit(task, before)
        say("The jobs go on if this command ends. Run it again to follow them; 'scancel --name voxmix' stops them.")
        waiting, gone = list(tasks), dict[str, float]()
        while waiting:
            time.sleep(SLURM_POLL_SECONDS)
            queued = _queue()
            for task in list(waiting):
                job = jobs[task.folder]
                lost = queued is not None and job not in queued
                silent = lost and not (task.done or task.error)
                if silent and time.time() - gone.setdefault(job, time.time()) > _LAG_SECONDS:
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
