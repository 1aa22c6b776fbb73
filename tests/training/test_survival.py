import multiprocessing
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from ignite.engine import Events

from helpers import blobs, python, record, same_weights, save, train, weights
from voxmix.bundle.launch import run_bundle
from voxmix.errors import VoxmixError
from voxmix.nets.hardware import has_compiler
from voxmix.training import history
from voxmix.training import run_folder as folder
from voxmix.training.checkpoint import plain_failures
from voxmix.training.history import PatchMonitor

LAST = Path("checkpoints", "last.pt")
#: MONAI adds to sys.path with every workflow. After a thousand tests it is too long for the compiler's subprocesses.
PATH_AT_START = list(sys.path)


@pytest.fixture
def at_step(monkeypatch):
    """Do something once, as a step starts, without changing the config."""
    actions, attach = {}, history.History.attach

    def also(self, engine):
        attach(self, engine)
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: actions.pop(engine.state.iteration, int)())

    monkeypatch.setattr(history.History, "attach", also)
    return actions


def sigterm():
    for process in multiprocessing.active_children():  # as a scheduler does: the whole job
        python("-c", f"import os; os.kill({process.pid}, 15)")
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture
def stopped(data, tmp_path, at_step):
    at_step[3] = sigterm
    with pytest.raises(VoxmixError, match="saved at step 3"):
        train("conv", data, tmp_path / "run", max_steps=6)
    return tmp_path / "run"


@pytest.mark.slow
def test_a_seed_repeats_a_run_and_another_seed_does_not(data, tmp_path):
    first, again, other = (train("transformer", data, tmp_path / str(i), seed=seed) for i, seed in enumerate([1, 1, 2]))
    assert same_weights(first, again)
    assert (weights(first)["embed.conv2.weight"] - weights(other)["embed.conv2.weight"]).abs().mean() > 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("bundle", "workers"), [("conv", 0), ("pool_max", 2)])
def test_three_steps_and_three_more_equal_six(data, tmp_path, at_step, bundle, workers):
    settings = {"max_steps": 6, "steps_per_epoch": 2, "drop_path": 0.3, "num_workers": workers}
    straight = train(bundle, data, tmp_path / "straight", **settings)
    at_step[3] = sigterm
    with pytest.raises(VoxmixError, match="stopped by SIGTERM and saved at step 3"):
        train(bundle, data, tmp_path / "run", **settings)
    at_step[1] = lambda: pytest.fail("it started again")
    assert same_weights(train(bundle, data, tmp_path / "run", **settings), straight)
    assert record(tmp_path / "run")["history"] == record(straight)["history"]
    assert not multiprocessing.active_children()


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.slow
@pytest.mark.skipif(not has_compiler(), reason="torch.compile needs a C++ compiler and Python's headers")
def test_a_compiled_run_resumes_bit_for_bit(data, tmp_path, at_step, two_threads, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(PATH_AT_START))

    def run(out):
        run_bundle("training", "unet", data, out, preset="cpu", patch_size=[16] * 3, width=8, max_steps=6, compile=True)
        return out

    straight = run(tmp_path / "straight")
    at_step[3] = sigterm
    with pytest.raises(VoxmixError, match="saved at step 3"):
        run(tmp_path / "run")
    torch.compiler.reset()
    assert same_weights(run(tmp_path / "run"), straight)
    said = capsys.readouterr().err
    assert said.count("Compiled in") == 3, said


@pytest.mark.slow
def test_a_run_that_fails_to_compile_equals_a_plain_one(data, tmp_path, monkeypatch, capsys):
    def broken(forward, **_):
        def fail(*inputs):
            forward(*inputs)  # which uses up random numbers
            raise RuntimeError("no such instruction\nand pages of C++")

        return fail

    monkeypatch.setattr(torch, "compile", broken)
    fallen_back = train("conv", data, tmp_path / "compiled", drop_path=0.3, compile=True)
    assert "without torch.compile, which failed: no such instruction\n" in capsys.readouterr().err
    assert same_weights(fallen_back, train("conv", data, tmp_path / "plain", drop_path=0.3))


@pytest.mark.slow
def test_twenty_sigkills_change_no_bit(data, tmp_path):
    result = python(Path(__file__).with_name("killer.py"), data, tmp_path / "killed", 90)
    assert result.returncode == 0, result.stderr
    steps, codes = zip(
        *(map(int, line.split()) for line in result.stdout.splitlines() if line[0].isdigit() and len(line) < 9),
        strict=True,
    )
    assert codes == (-signal.SIGKILL,) * 20 and len(set(steps)) > 10
    assert same_weights(tmp_path / "killed", train("transformer", data, tmp_path / "calm", max_steps=90, drop_path=0.2))
    assert not list((tmp_path / "killed").rglob(".partial*"))


@pytest.mark.slow
def test_a_truncated_checkpoint_is_named_and_kept(stopped, data):
    (stopped / LAST).write_bytes((stopped / LAST).read_bytes()[:5000])
    with pytest.raises(VoxmixError, match=r"last.pt: truncated.*--overwrite True"):
        train("conv", data, stopped, max_steps=6)
    assert (stopped / LAST).stat().st_size == 5000
    assert record(train("conv", data, stopped, max_steps=6, overwrite=True))["steps"] == 6


@pytest.mark.slow
def test_changed_settings_and_data_are_refused_by_name(stopped, data, tmp_path):
    with pytest.raises(VoxmixError, match=r"learning_rate \(0.003 then, 0.1 now\), max_steps \(6 then, 9 now\)"):
        train("conv", data, stopped, max_steps=9, learning_rate=0.1)
    with pytest.raises(VoxmixError, match="differs in the config's loss"):
        train("conv", data, stopped, max_steps=6, **{"loss#weights": [1, 1]})
    moved = shutil.copytree(data, tmp_path / "moved")
    for index in range(10):
        save(moved / "labelsTr" / f"smith{index}.nii.gz", blobs(index + 1)[1])
    with pytest.raises(VoxmixError, match="the training cases"):
        train("conv", moved, stopped, max_steps=6)
    elsewhere = shutil.copytree(data, tmp_path / "elsewhere")
    assert record(train("conv", elsewhere, stopped, max_steps=6, num_workers=1))["steps"] == 6


@pytest.mark.slow
def test_the_best_score_outlives_a_restart(data, tmp_path, at_step, monkeypatch):
    scores = {1: 0.2, 2: 0.9, 3: 0.3, 4: 0.5}
    monkeypatch.setattr(PatchMonitor, "__call__", lambda _, engine: {"val_dice": scores[engine.state.iteration]})
    settings, at_step[3] = {"max_steps": 4, "steps_per_epoch": 1, "keep": "best"}, sigterm
    with pytest.raises(VoxmixError, match="SIGTERM"):
        train("conv", data, tmp_path, **settings)
    best = torch.load(train("conv", data, tmp_path, **settings) / "checkpoints" / "best.pt", weights_only=True)
    assert (best["step"], best["score"]) == (2, 0.9)
    assert all(torch.equal(tensor, best["network"][name]) for name, tensor in weights(tmp_path).items())


@pytest.mark.slow
def test_a_finished_run_is_not_overwritten_unasked(data, tmp_path):
    model = train("conv", data, tmp_path) / "models" / "model.pt"
    written = model.stat().st_mtime_ns
    train("conv", data, tmp_path)
    with pytest.raises(VoxmixError, match=r"finished run that differs in seed \(0 then, 1 now\)"):
        train("conv", data, tmp_path, seed=1, overwrite="false")
    assert model.stat().st_mtime_ns == written
    assert record(train("conv", data, tmp_path, seed=1, overwrite=True))["identity"]["seed"] == 1


@pytest.mark.parametrize("name", ["LICENSE", "checkpoints/best.pt", "logs/events.out.tfevents.1"])
def test_a_folder_with_files_of_its_own_is_refused(data, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(VoxmixError, match=f"has a {Path(name).name} of its own"):
        train("conv", data, tmp_path)


def test_two_runs_cannot_share_a_folder(data, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_PATIENCE", 0)
    with FileLock(tmp_path / ".lock"), pytest.raises(VoxmixError, match="another run is using it"):
        train("conv", data, tmp_path)


def test_a_failed_write_leaves_the_last_checkpoint_whole(data, tmp_path, at_step):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    at_step[3] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(VoxmixError, match=r"last.pt: cannot be written.*Free some space"):
            train("conv", data, tmp_path, max_steps=6, checkpoint_minutes=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.load(tmp_path / LAST, weights_only=True)["step"] == 2
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["last.pt"]


def test_a_dead_worker_is_a_clear_error(data, tmp_path, at_step):
    at_step[3] = lambda: multiprocessing.active_children()[0].kill()
    with pytest.raises(VoxmixError, match="a loader worker died"):
        train("conv", data, tmp_path, max_steps=50, checkpoint_minutes=0, num_workers=1)
    assert torch.load(tmp_path / LAST, weights_only=True)["step"] >= 2


def test_a_worker_that_breaks_its_connection_before_it_dies_is_the_same_error(tmp_path, monkeypatch):
    def signalled(_):
        raise RuntimeError("DataLoader worker (pid 1) is killed by signal: Killed.")

    monkeypatch.setattr("time.sleep", signalled)
    with pytest.raises(VoxmixError, match="a loader worker died"), plain_failures(tmp_path):
        raise ConnectionResetError


def test_ctrl_c_saves_first(data, tmp_path, at_step):
    at_step[2] = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(VoxmixError, match="stopped by SIGINT and saved at step 2"):
        train("conv", data, tmp_path)
    assert torch.load(tmp_path / LAST, weights_only=True)["step"] == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_logs_is_one_line(data, tmp_path, at_step):
    def fill():
        (events,) = (tmp_path / "logs").iterdir()
        events.unlink()
        events.symlink_to("/dev/full")

    at_step[3] = fill
    with pytest.raises(VoxmixError, match="the disk is full"):
        train("conv", data, tmp_path, steps_per_epoch=1, checkpoint_minutes=0)
    assert torch.load(tmp_path / LAST, weights_only=True)["step"] == 2
