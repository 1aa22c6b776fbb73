"""Run one step of a bundle's trainer, alone or under torchrun, and save this rank's gradients."""

import os
import sys
from pathlib import Path

import torch
from monai.bundle import ConfigWorkflow

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import BUNDLES, TINY
from voxmix.util import ranks

BUNDLE_SETTINGS = {"transformer": {}, "swin_unetr_pretrain": {"encoder": "transformer", "skips": False}}


def gradients(data, out):
    return {name: one_step(name, data, out, own) for name, own in BUNDLE_SETTINGS.items()}


def one_step(bundle, data, out, own):
    files = [str(BUNDLES / bundle / "configs" / name) for name in ("train.json", "multi_gpu_train.json")]
    settings = TINY | own | {"batch_size": 4, "max_steps": 1, "clip_norm": 1e9}
    flow = ConfigWorkflow(files, dataset_dir=str(data), output_dir=str(out), **settings)
    flow.initialize()
    torch.manual_seed(0)
    flow.trainer.run()
    found = {name: parameter.grad for name, parameter in flow.network_def.named_parameters() if parameter.requires_grad}
    return found


if __name__ == "__main__":
    torch.save(gradients(*sys.argv[1:]), Path(sys.argv[2], f"rank{os.environ['RANK']}.pt"))
    ranks.leave_ranks()
