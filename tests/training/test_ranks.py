import runpy
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from helpers import BUNDLES, NARROW, TINY, blobs, flags, make_dataset, python, record, save, train

ONE_STEP = Path(__file__).with_name("one_step.py")


@pytest.fixture
def torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = flags(master_addr="127.0.0.1", master_port=probe.getsockname()[1])

    def run(*arguments):
        result = python("-m", "torch.distributed.run", *address, *arguments)
        assert result.returncode == 0, result.stderr

    return run


@pytest.mark.slow
def test_two_ranks_compute_the_gradient_of_the_joined_batch(data, tmp_path, torchrun):
    data = shutil.copytree(data, tmp_path / "data")
    for index in range(0, 10, 2):
        save(data / "labelsTr" / f"smith{index}.nii.gz", blobs(index)[1] % 2)
    (data / "cases.csv").write_text(
        "case,not_contoured\n" + "".join(f"smith{i},{'' if i % 2 else 2}\n" for i in range(10))
    )
    torchrun("--nproc_per_node=2", ONE_STEP, data, tmp_path)
    alone = runpy.run_path(ONE_STEP)["gradients"](data, tmp_path)
    for rank in range(2):
        found = torch.load(tmp_path / f"rank{rank}.pt", weights_only=True)
        torch.testing.assert_close(found, alone, atol=1e-5, rtol=1e-3, check_device=False)


@pytest.mark.slow
def test_a_checkpoint_reaches_every_rank_whole_and_is_held_once(tmp_path, torchrun):
    torchrun("--nproc_per_node=2", ONE_STEP.with_name("share_state.py"), tmp_path)
    first, second = (float((tmp_path / f"growth{rank}").read_text()) for rank in range(2))
    assert first < 0.2 and second < 1.2


@pytest.mark.slow
def test_two_machines_with_their_own_disks_train_and_share_the_validation(data, tmp_path, torchrun):
    files = [str(BUNDLES / "conv" / "configs" / name) for name in ("train.json", "multi_gpu_train.json")]
    settings = TINY | {"max_steps": 4, "steps_per_epoch": 2, "val_interval": 1}

    def node(rank):
        own = {"output_dir": tmp_path / f"run{rank}", "cache_dir": tmp_path / f"cache{rank}"}
        bundle = flags(config_file=files, dataset_dir=data, **own, **settings)
        torchrun("--nnodes=2", f"--node_rank={rank}", "-m", "monai.bundle", "run", "training", *bundle)

    with ThreadPoolExecutor() as pool:
        list(pool.map(node, range(2)))
    together, alone = record(tmp_path / "run0"), record(train("conv", data, tmp_path / "alone", **settings))
    assert not (tmp_path / "run1").exists()
    assert together["data"]["validated"] == 2
    assert together["validation"]["ball"]["dice"] == pytest.approx(alone["validation"]["ball"]["dice"], abs=0.01)
    assert together["history"][-1]["val_loss"] == pytest.approx(alone["history"][-1]["val_loss"], abs=1e-3)
    assert "ranks" not in (tmp_path / "run0" / "configs" / "train.json").read_text()


@pytest.mark.slow
def test_two_ranks_train_every_fold(tmp_path, torchrun):
    files = [str(BUNDLES / "conv" / "configs" / name) for name in ("train.json", "multi_gpu_train.json")]
    folders = {"dataset_dir": make_dataset(tmp_path / "data", 2), "output_dir": tmp_path / "run"}
    bundle = flags(config_file=files, fold="each", max_steps=1, **folders, **TINY | NARROW)
    torchrun("--nproc_per_node=2", "-m", "monai.bundle", "run", "training", *bundle)
    assert [fold["validated"] for fold in record(tmp_path / "run")["data"]["folds"]] == [1, 1]
    assert record(tmp_path / "run" / "fold_1")["hardware"].startswith("2 × ")
