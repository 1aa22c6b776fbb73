"""Devices and processors that are not at hand, by what torch says of them."""

from contextlib import nullcontext

import pytest
import torch
from monai.bundle import ConfigParser

from helpers import BUNDLES
from voxmix.cli import main
from voxmix.errors import VoxmixError
from voxmix.nets.hardware import has_int8, usable_device
from voxmix.training import doctor


def test_a_card_that_torch_has_no_code_for_is_named(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", fail)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    with pytest.raises(VoxmixError, match=r"compute capability is 6\.1\. Install a build"):
        usable_device("cuda:0")


def test_training_and_the_doctor_refuse_mps_alike(data, tmp_path, capsys):
    assert main(["train", "unet", str(data), str(tmp_path), "--device", "mps"]) == 1
    assert main(["doctor", "--device", "mps"]) == 1
    assert capsys.readouterr().err.count("'mps' is not available for training") == 2


def test_emulated_bfloat16_does_not_count(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert "has no bfloat16" in next(doctor._compare(torch.device("cuda")))[1]


@pytest.mark.parametrize("avx_vnni", [True, False])
def test_int8_needs_no_avx_512(monkeypatch, avx_vnni):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx_vnni": avx_vnni}, raising=False)
    assert has_int8() == avx_vnni


def test_mednext_has_its_authors_epsilon():
    parser = ConfigParser(ConfigParser.load_config_file(BUNDLES / "mednext" / "configs" / "train.json"))
    assert parser.get_parsed_content("optimizer#eps") == 1e-4
