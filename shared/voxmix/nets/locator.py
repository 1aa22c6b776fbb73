"""A small network that says, on a coarse grid, where each organ is."""

from collections.abc import Sequence

import torch
from monai.networks.nets import UNet
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import pad_to_multiple


class Locator(nn.Module):
    """Maps an image in cells of ``cell_mm`` to one logit an organ: whether the cell holds any of it.

    Its batch norm makes the answer for a cell independent of how much else the scan shows.
    """

    cell_mm: Tensor

    def __init__(self, in_channels: int, organs: int, cell_mm: float = 8.0) -> None:
        super().__init__()
        self.register_buffer("cell_mm", torch.tensor(float(cell_mm)))
        self.net = UNet(3, in_channels, organs, channels=(12, 24, 48, 64), strides=(2, 2, 2), norm="batch")

    def cells(self, shape: Sequence[int], spacing: Sequence[float]) -> tuple[int, int, int]:
        d, h, w = (min(max(round(n * mm / float(self.cell_mm)), 1), n) for n, mm in zip(shape, spacing, strict=True))
        return d, h, w

    def shrink(self, image: Tensor, spacing: Sequence[float]) -> Tensor:
        """A (channels, d, h, w) image, averaged over each cell, and clipped so that air does not drown the tissues."""
        return F.adaptive_avg_pool3d(image.float(), self.cells(image.shape[1:], spacing)).clamp(-1.5, 1.5)

    def forward(self, cells: Tensor) -> Tensor:
        d, h, w = cells.shape[2:]
        return self.net(pad_to_multiple(cells, [8, 8, 8]))[:, :, :d, :h, :w] - 4  # organs are rare
