import json
import re
import shutil
import sys
from types import ModuleType

import pytest
import torch
from torch import nn

from voxmix.bundle import listing
from voxmix.bundle.catalog import shipped
from voxmix.cli import main
from voxmix.errors import VoxmixError


class Small(nn.Module):
    """One weight a voxel, then a product of 1000×1000 weights for each slice unless ablated."""

    def __init__(self, size, ablate=False, quirk=None):
        super().__init__()
        if ablate and quirk == "plain":
            raise VoxmixError("it has no Transformer.")
        if quirk == "reads":
            torch.ones(1).item()
        self.quirk, self.gain = quirk, nn.Parameter(torch.ones(size))
        self.mix = nn.Identity() if ablate else nn.Linear(1000, 1000, bias=False)

    def forward(self, x):
        assert x.shape[2:] == self.gain.shape
        if self.quirk == "reads":
            x.sum().item()
        if self.quirk == "broken":
            raise NotImplementedError("no such operation\nand much more")
        if self.quirk == "greedy":
            x.new_empty(2**58)
        return self.mix(x.new_zeros(len(x) * x.shape[2] * 50, 1000))  # 0.1 GFLOP a slice


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """Makes bundles round ``Small``, which stand in for the shipped ones."""
    module, made = ModuleType("small_network"), {}
    module.Small = Small
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(listing, "shipped", lambda: made)

    def make(name, patch=(2, 3, 4), **arguments):
        made[name] = shutil.copytree(shipped()["conv"], tmp_path / name)
        path = made[name] / "configs" / "inference.json"
        config = json.loads(path.read_text())
        network = {"_target_": "small_network.Small", "size": patch, **arguments}
        plan = config["plan"] | {"patch_size": patch}
        path.write_text(json.dumps(config | {"ablate": False, "plan": plan, "network_def": network}))
        return made[name]

    return make


@pytest.fixture
def listed(capsys):
    def run(*words, status=0):
        assert main(["list", *words]) == status
        shown = capsys.readouterr()
        table, _, notes = shown.out.partition("\n\n")
        return shown.err if status else ([re.split(r"  +", line) for line in table.splitlines()[1:]], notes)

    return run


def test_each_bundle_has_its_own_patch_unless_one_is_given(bundle, listed):
    bundle("deep"), bundle("flat", (1, 8, 8))
    own = [["deep", "1,000,024", "0.2", "no", "2×3×4"], ["flat", "1,000,064", "0.1", "no", "1×8×8"]]
    assert listed() == listed("--patch_size", "auto") == (own, "")
    table, notes = listed("--patch_size", "4x5x6")
    assert table == [["deep", "1,000,120", "0.4", "no", "4×5×6"], ["flat", "1,000,030", "0.4", "no", "4×5×6"]]
    assert notes == "flat: is 2D, and takes the patch as a batch of 4 slices.\n"


def test_what_the_meta_device_cannot_do_is_counted_on_the_cpu_or_left_open(bundle, listed):
    assert listing.bundle_cost(bundle("reads", quirk="reads")) == (10**6 + 24, 2 * 10**8)
    bundle("broken", quirk="broken")
    table, notes = listed()
    assert [row[1:3] for row in table] == [["1,000,024", "0.2"], ["1,000,024", "?"]]
    assert notes == "broken: fails on a patch of 2×3×4: no such operation\n"


def test_time_adds_a_column_and_names_the_hardware(bundle, listed):
    bundle("greedy", quirk="greedy"), bundle("broken", quirk="broken"), bundle("fine", (1, 2, 2))
    table, notes = listed("--time", "--device", "cpu")
    assert [row[3] for row in table[:2]] == ["out of memory", "?"]
    assert re.fullmatch(r"\d+\.\d+", table[2][3])
    assert f"(cpu) with {torch.get_num_threads()} CPU thread" in notes.splitlines()[-1]


def test_ablate_lists_the_bundles_that_can_be_ablated(bundle, listed):
    bundle("hybrid", ablate="@ablate"), bundle("plain", ablate="@ablate", quirk="plain"), bundle("silent")
    assert [row[1] for row in listed("--ablate", "false")[0]] == ["1,000,024"] * 3
    models = bundle("done", ablate="@ablate") / "models"
    models.mkdir()
    (models / "model.pt").touch()
    assert listed("--ablate")[0] == listed("hybrid", "--ablate", "yes")[0] == [["hybrid", "24", "0.0", "no", "2×3×4"]]
    for name, cause in (("plain", "it has no Transformer"), ("silent", "no such setting"), ("done", "it is trained")):
        assert re.match(f"error: {name}: cannot be ablated: .*{cause}", listed("hybrid", name, "--ablate", status=1))


def test_bad_options_are_refused(listed, capsys):
    assert "patch_size is '96,96'. It must be" in listed("--patch_size", "96,96", status=1)
    assert "Add --time" in listed("--device", "cpu", status=1)
    for device in ("gpu", "meta", "cuda:99"):
        assert f"the device '{device}' is not available" in listed("--time", "--device", device, status=1)
    with pytest.raises(SystemExit):
        main(["list", "--ablate", "conv"])
    assert "Put the bundles before --ablate" in capsys.readouterr().err
