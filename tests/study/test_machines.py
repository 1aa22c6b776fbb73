"""Studies on clusters, on shared GPUs, and without what only Unix has."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Events

from helpers import ROOT, rows
from studies import SMALL, plan, write
from voxmix.study import worker
from voxmix.study.matrix import Matrix
from voxmix.study.runners import MACHINE, Job, cpu_jobs, planned_machine, read_options
from voxmix.study.spec import read_study
from voxmix.study.task import write_stored


@pytest.mark.slow
def test_a_job_at_its_time_limit_saves_before_it_is_queued_again_and_goes_on_from_that_step(
    sites, tmp_path, monkeypatch
):
    task = plan(tmp_path, sites, train=SMALL | {"max_steps": 6, "num_workers": 1}).cells[0].task
    task.write()
    steps, saved = [], []

    def step(engine):
        steps.append(engine.state.iteration)
        if steps == [1, 2, 3]:  # Slurm signals every process of the job
            for process in (*multiprocessing.active_children(), multiprocessing.current_process()):
                os.kill(process.pid, signal.SIGUSR2)

    def requeue(*_):  # as submitit's handler, which never returns
        saved.append(torch.load(task.model / "checkpoints" / "last.pt", weights_only=True)["step"])
        sys.exit(-1)

    monkeypatch.setattr(worker._Meter, "attach", lambda _, engine: engine.on(Events.ITERATION_STARTED)(step))
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = signal.signal(signal.SIGUSR2, requeue)
    try:
        with pytest.raises(SystemExit):
            Job()(str(task.orders))
        assert saved == [3] and not task.error
        Job()(str(task.orders))
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert steps == [1, 2, 3, 4, 5, 6] and task.done


def test_runs_are_planned_for_their_share_of_the_smallest_card_and_that_is_kept(tmp_path, monkeypatch):
    cards = [SimpleNamespace(total_memory=size * 2**30) for size in (80, 23.6)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])

    def planned(*devices, keep=False):
        return planned_machine(tmp_path, devices, None, keep)

    assert planned("cuda:0", "cuda:0")["memory_gb"] == 24
    shared = planned(*["cuda:0", "cuda:1"] * 2)
    assert shared == {"device": "cuda", "memory_gb": 12}
    (tmp_path / "older_run" / "model").mkdir(parents=True)
    assert planned("cuda:1", "cuda:1") == {}
    write_stored(tmp_path / MACHINE, **shared)
    assert planned("cuda:0") == planned("cpu", keep=True) == shared and planned("cpu") == {"device": "cpu"}


def test_runs_fill_the_cores_as_far_as_the_memory_goes(monkeypatch):
    monkeypatch.setenv("VOXMIX_CORES", "64")
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1000, "SC_PAGE_SIZE": 4096}.get)
    assert [cpu_jobs(1, 4096), cpu_jobs(4, 4096), cpu_jobs(1, 100 * 4096), cpu_jobs(1, 1e12)] == [64, 16, 7, 1]


def test_a_login_node_without_a_gpu_plans_what_the_jobs_will_run(sites, tmp_path):
    study = read_study(write(tmp_path, sites, arms=["unet"], train={"preset": "auto"}))
    machine = planned_machine(tmp_path, ["cpu"], SimpleNamespace(options=read_options(None)), keep=False)
    task = Matrix(replace(study, machine=machine), tmp_path / "runs").cells[0].task
    assert (task.changes["device"], task.changes["memory_gb"], task.steps) == ("cuda", 8, 1000 * 250)


@pytest.mark.slow
def test_a_study_runs_with_spawn_and_without_unix_modules(sites, tmp_path):
    shutil.copy(ROOT / "tests" / "without_unix.py", tmp_path / "sitecustomize.py")
    file = write(tmp_path, sites, train=SMALL | {"num_workers": 1})
    path = os.pathsep.join([str(tmp_path), str(ROOT / "shared")])
    command = [sys.executable, "-m", "voxmix", "study", file, tmp_path / "out"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    (run,) = rows(tmp_path / "out" / "runs.csv")
    assert run["status"] == "done" and not run["memory_mib"]  # which only the module resource could have measured
