"""Measuring batch norm's statistics anew, on patches that look as the scans to predict do.

Training leaves it a running mean over its last few batches. Those are augmented, and so unlike any real scan.
"""

import itertools
from collections.abc import Sequence

import torch
from monai.engines import SupervisedTrainer
from torch import nn
from torch.optim.swa_utils import update_bn

from ..transforms.patches import PatchDataset, PatchLoader, Source
from ..transforms.warp import SamplePatchd
from ..util import ranks

_BATCHES = 24


def measure_batch_norm(network: nn.Module, trainer: SupervisedTrainer, sources: Sequence[Source]) -> bool:
    """Take the statistics from plain patches of these scans. Returns whether the network has any."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    if not (layers and sources):
        return False
    usual: PatchDataset = trainer.data_loader.dataset
    plain = SamplePatchd(usual.cache.plan.patch_size, usual.cache.plan.spacing)
    patches = PatchDataset([], usual.cache, plain, usual.batch_size, usual.foreground_share, usual.seed)
    patches.sources = list(sources)
    with torch.random.fork_rng(devices=[]):
        images = (batch["image"] for batch in itertools.islice(PatchLoader(patches), _BATCHES))
        update_bn(images, network, trainer.state.device)
    for layer in layers:
        for statistic in filter(torch.is_floating_point, layer.buffers()):
            statistic.copy_(ranks.total(statistic) / ranks.count())
    return True
