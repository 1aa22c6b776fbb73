"""The planner and its networks, against figures that scripts/nnunet/parity.py took from nnU-Net itself."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import blobs, save
from nnunet_probe import PROBES, probe
from voxmix.dataset.cases import Case
from voxmix.dataset.layouts import find_cases
from voxmix.dataset.survey import Survey, Surveyor
from voxmix.errors import VoxmixError
from voxmix.nets import PlannedUNet
from voxmix.planning.nnunet_plan import plan_like_nnunet
from voxmix.planning.preprocessing import make_plan

PARITY = json.loads(Path(__file__).with_name("nnunet_parity.json").read_text())
MADE_UP = [name for name in PARITY if "scans" in PARITY[name]]


def surveys_of(kinds):
    return [
        Survey("", "", "", shape, spacing, [1, 1, 1], [False], [], [], np.zeros((1, 0)), nonzero_shape=box or shape)
        for count, spacing, shape, box in kinds
        for _ in range(count)
    ]


def assert_parity(surveys, classes, plans):
    axes = make_plan(surveys, {}, ["MR"]).axes
    for theirs in plans:
        ours = plan_like_nnunet(surveys, 1, classes, theirs["memory_gb"], theirs["residual"])
        order = [theirs["axes"].index(axis) for axis in axes]
        assert ours.spacing == pytest.approx([theirs["spacing"][axis] for axis in order], rel=1e-6)
        assert ours.patch_size == [theirs["patch_size"][axis] for axis in order]
        for name in ("strides", "kernels"):
            assert getattr(ours, name) == [[int(stage[axis]) for axis in order] for stage in theirs[name]]
        assert (ours.batch_size, ours.batch_dice, ours.nonzero) == tuple(
            theirs[name] for name in ("batch_size", "batch_dice", "nonzero")
        )
        shape = {"strides": ours.strides, "kernels": ours.kernels, "residual": theirs["residual"]}
        with torch.device("meta"):
            network = PlannedUNet(in_channels=1, out_channels=classes, **shape)
        assert sum(one.numel() for one in network.parameters()) == theirs["parameters"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MADE_UP)
def test_made_up_scans_are_planned_as_nnunet_plans_them(name):
    assert_parity(surveys_of(PARITY[name]["scans"]), PARITY[name]["classes"], PARITY[name]["plans"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cardiac_mri", "hippocampus", "head_neck_ct", "prostate_mri"])
def test_real_scans_are_planned_as_nnunet_plans_them(shared, name):
    dataset = find_cases(shared / "data" / name)
    surveys = Surveyor().all(dataset.cases)
    assert_parity(surveys, 1 + len({organ.value for one in surveys for organ in one.organs}), PARITY[name]["plans"])


@pytest.mark.parametrize(("arguments", "logits"), list(zip(PROBES, PARITY["logits"], strict=True)))
def test_the_same_weights_give_nnunets_logits_without_its_coarsest_head(arguments, logits):
    network, image = probe(arguments)
    for head, theirs in zip(network(image), logits[:-1], strict=True):
        assert head.flatten()[:: head.numel() // 7 + 1].tolist() == pytest.approx(theirs, abs=1e-4)


def test_single_slices_get_a_flat_network():
    plan = plan_like_nnunet(surveys_of([(30, [1, 0.2, 0.2], [1, 4000, 3000], None)]), 1, 2, 8)
    assert plan.patch_size[0] == 1 < min(plan.patch_size[1:])
    assert {stage[0] for stage in [*plan.strides, *plan.kernels]} == {1}


def test_too_little_memory_is_refused():
    with pytest.raises(VoxmixError, match="larger --memory_gb"):
        plan_like_nnunet(surveys_of(PARITY["abdomen"]["scans"]), 1, 2, 1e-4)


def test_the_box_without_zeros_is_surveyed_and_cached(tmp_path):
    label = blobs(0)[1]
    image = np.zeros(label.shape, np.float32)
    image[2, 1, 3] = image[5, 7, 4] = -1  # along R, A and S
    case = Case("a", (save(tmp_path / "image.nii", image),), save(tmp_path / "label.nii", label))
    survey = Surveyor(folder=tmp_path)(case)
    assert survey.nonzero_shape == [2, 7, 4]
    assert Surveyor(folder=tmp_path)(case) == survey
