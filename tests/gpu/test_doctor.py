"""``voxmix doctor`` without a GPU."""

import pytest
import torch

from helpers import NARROW, TINY, flags, make_dataset
from voxmix.cli import main
from voxmix.training import doctor


@pytest.mark.slow
def test_it_says_why_there_is_no_gpu_and_times_the_cpu(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", "--seconds", "0"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("No GPU is checked", "A step of unet on", "0 check(s) failed"))
    assert not any(tmp_path.iterdir())


def test_a_gpu_that_is_asked_for_must_be_there(capsys):
    assert main(["doctor", "--device", "cuda"]) == 1
    assert "the device 'cuda' is not available" in capsys.readouterr().err


def test_a_driver_that_torch_cannot_use_is_a_warning_and_a_full_memory_a_failure(data, capsys, monkeypatch):
    def fill(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(doctor.shutil, "which", lambda name: name)
    monkeypatch.setattr(doctor, "_time_steps", fill)
    assert main(["doctor", *flags(bundle="conv", data=data, **TINY | NARROW)]) == 1
    text = capsys.readouterr().out
    assert "does not fit in the memory" in text and "1 check(s) failed, 1 warning(s)" in text


@pytest.mark.slow
def test_it_takes_the_settings_of_a_cross_validation_and_names_a_faulty_case(tmp_path, capsys):
    command = ["doctor", *flags(bundle="conv", data=make_dataset(tmp_path, 2), seconds=0, fold="each", **TINY | NARROW)]
    assert main(command) == 0
    assert "waiting for the loader" in capsys.readouterr().out
    (tmp_path / "labelsTr" / "smith1.nii.gz").write_text("broken")
    assert main(command) == 1
    assert "smith1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("peak", "estimate", "grade"),
    [(8000, 10000, "ok"), (11400, 10000, "ok"), (11600, 10000, "warning"), (916, 728, "ok"), (990, 728, "warning")],
)
def test_a_peak_far_above_the_estimate_is_a_warning(peak, estimate, grade):
    assert doctor._judge_memory(peak * 2**20, estimate * 2**20)[0] == grade
