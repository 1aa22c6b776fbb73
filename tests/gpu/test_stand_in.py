"""Training, resuming and prediction on a stand-in whose tensors say cuda:0 and refuse what CUDA refuses."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import NARROW, TINY, flags, load, predict, python, record, same_weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stand_in(shared, tmp_path_factory):
    source, folder, root = shared / "pretend_gpu", tmp_path_factory.mktemp("stand_in"), Path(torch.__file__).parent
    if not source.is_dir():
        pytest.skip("VOXMIX_SHARED holds no pretend_gpu")
    if torch.version.cuda or sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the stand-in for a GPU needs Linux, g++ and a torch that is built without CUDA")
    shutil.copy(source / "pretend.py", folder)
    libraries = [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{root}/lib"]
    build = ["g++", "-std=c++20", "-shared", "-fPIC", source / "guard.cpp", *libraries, "-o", folder / "guard.so"]
    subprocess.run(build, check=True)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"LD_PRELOAD": str(folder / "guard.so"), "PYTHONPATH": paths}

    def run(jobs):
        script, results = Path(__file__).with_name("stand_in.py"), folder / "results.json"
        done = python(script, results, input=json.dumps(jobs), env=environment)
        assert done.returncode == 0, done.stderr
        return json.loads(results.read_text())

    return run


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("on_gpu")


@pytest.fixture(scope="module")
def scan(data):
    return data / "imagesTr" / "smith0.nii.gz"


@pytest.fixture(scope="module")
def jobs(stand_in, data, trained, scan, out):
    """All in one process, which spares importing MONAI for each."""

    def job(*words, **settings):
        return {"words": [*map(str, words), *flags(**settings)]}

    short = TINY | {"max_steps": 4, "steps_per_epoch": 2, "monitor_batches": 1, "mirror": False}
    mixer = short | NARROW | {"checkpoint_minutes": 0, "drop_path": 0.2, "augment_on_device": True, "augment": 3}
    return stand_in(
        {
            "whole": job("train", "transformer", data, out / "whole", **mixer),
            "stopped": job("train", "transformer", data, out / "resumed", **mixer) | {"stop": True},
            "resumed": job("train", "transformer", data, out / "resumed", **mixer),
            "bfloat16": job("train", "conv", data, out / "bfloat16", **short | NARROW, amp_dtype="bfloat16"),
            "predict": job("predict", trained, scan, out / "masks"),
            "ensemble": job("predict", trained, scan, out / "ensemble", ensemble=out / "whole", amp_dtype="bfloat16"),
            "doctor": job("doctor", bundle="conv", data=data, seconds=0, patch_size=[32] * 3, num_workers=0, **NARROW),
            "faulty": job("doctor", bundle="conv", data=data, seconds=0, **TINY | NARROW) | {"faulty": True},
        }
    )


def test_training_runs_in_mixed_precision(jobs, out):
    assert jobs["whole"]["status"] == 0, jobs["whole"]["text"]
    assert jobs["whole"]["dtypes"]["convolution"] == jobs["whole"]["dtypes"]["convolution_backward"] == ["float16"]
    assert "deprecated" not in jobs["whole"]["text"]
    assert record(out / "whole")["hardware"] == "pretend GPU"


def test_patches_are_warped_on_the_gpu_if_that_is_asked_for(jobs):
    assert jobs["whole"]["dtypes"]["grid_sampler_3d"] == ["float32"]
    assert "grid_sampler_3d" not in jobs["bfloat16"]["dtypes"]


def test_a_resumed_run_ends_with_the_same_weights(jobs, out):
    assert jobs["stopped"]["status"] == 1 and "Resuming from step 1" in jobs["resumed"]["text"]
    assert same_weights(out / "whole", out / "resumed")


def test_the_monitor_and_the_validation_use_the_chosen_short_type(jobs, out):
    assert "val_dice" in record(out / "bfloat16")["history"][0]
    assert jobs["bfloat16"]["dtypes"]["convolution"] == ["bfloat16"]


def test_every_member_of_an_ensemble_uses_the_chosen_short_type(jobs):
    assert jobs["ensemble"]["status"] == 0, jobs["ensemble"]["text"]
    assert jobs["ensemble"]["dtypes"]["convolution"] == ["bfloat16"]


def test_masks_are_those_of_a_cpu(jobs, trained, scan, out):
    assert jobs["predict"]["dtypes"]["convolution"] == ["float16"]
    found, expected = load(out / "masks" / scan.name), load(predict(trained, scan, out / "on_cpu") / scan.name)
    assert np.count_nonzero(found != expected) < 0.01 * np.count_nonzero(expected)


def test_the_doctor_passes_a_sound_gpu_whose_memory_is_as_estimated(jobs):
    text = jobs["doctor"]["text"]
    assert jobs["doctor"]["status"] == 0 and "pretend GPU" in text, text
    assert re.findall(r"^ok +In (\w+), logits", text, re.MULTILINE) == ["float32", "float16", "bfloat16"]
    assert "2 patches of 32×32×32 takes" in text and "waiting for the loader" in text
    assert abs(int(re.search(r"against an estimate of .* \((.*)%\)", text)[1])) <= 15, text


def test_the_doctor_fails_a_gpu_that_computes_wrongly(jobs):
    assert jobs["faulty"]["status"] == 1
    assert re.search(r"^FAILED +In float32", jobs["faulty"]["text"], re.MULTILINE)
