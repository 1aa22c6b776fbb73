import gc
import importlib
import multiprocessing
import os
import sys
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores

import torch

from helpers import make_dataset, train

if os.name == "nt":  # these need Unix's signals or its limits on a process
    collect_ignore = ["train/test_recipe.py", "train/test_survival.py", "data/test_walking.py", "store/test_outputs.py"]


def pytest_configure(config):
    """``auto`` plans otherwise for a GPU, and runs do not repeat on it. So tests see one only under ``-m gpu``."""
    if "gpu" not in config.option.markexpr.replace("not gpu", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and 'scripts/test -m gpu'")


@pytest.fixture(scope="session")
def shared():
    """The folder of real scans and parity files."""
    if not os.environ.get("VOXMIX_SHARED"):
        pytest.skip("set VOXMIX_SHARED to the folder that holds data/ and reference/")
    return Path(os.environ["VOXMIX_SHARED"])


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOXMIX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def no_earlier_workers():
    """An abandoned loader keeps its workers until it is collected, and tests count, signal and kill their own."""
    if multiprocessing.active_children():
        gc.collect()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Ten tiny CTs, each with a bright ball and a dark cube. Do not change them."""
    return make_dataset(tmp_path_factory.mktemp("data") / "blobs", 10)


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A small conv bundle that has learnt ``data``. Do not change it."""
    return train("conv", data, tmp_path_factory.mktemp("trained") / "run", max_steps=150)


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """Writes a module of the user's, as a new process would find it."""
    folder, names = tmp_path / "code", set()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, text):
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(text)
        names.add(name)
        forget()

    def forget():
        importlib.invalidate_caches()
        for name in names:
            sys.modules.pop(name, None)

    yield write
    forget()
