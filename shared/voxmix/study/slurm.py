"""Running tasks as Slurm jobs, one a run. The jobs outlive the command, and the same command finds them again."""

import getpass
import re
import shutil
import subprocess
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from ..console import say
from ..errors import VoxmixError
from ..settings.parsing import number
from .entries import Entry
from .task import Task, read_stored, write_stored
from .train_and_test import work

POLL_SECONDS = 10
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
            time.sleep(POLL_SECONDS)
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
