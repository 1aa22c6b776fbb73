import itertools

import numpy as np
import pytest
import torch

from voxmix.inference.windows import SlidingWindows, window_starts


def test_the_thesis_s_average_scan_takes_1960_passes():
    assert SlidingWindows([64, 128, 128], mirror_dims=[0, 1, 2]).passes([164, 512, 512]) == 1960
    assert window_starts(164, 64, 0.5) == [0, 25, 50, 75, 100]


@pytest.mark.parametrize("seed", range(6))
def test_blending_agrees_with_a_direct_loop(seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    patch, shape = np.array([4, 6, 8]), random.integers(8, 17, 3)
    network, image = torch.nn.Conv3d(1, 3, 3, padding=1).requires_grad_(False), torch.randn(1, 1, *shape)
    bell = torch.from_numpy(np.exp(-0.5 * (((np.indices(patch).T - patch // 2) / (patch / 8)) ** 2).sum(-1)).T)
    total, weight = torch.zeros(1, 3, *shape, dtype=torch.float64), torch.zeros(*shape, dtype=torch.float64)
    for start in itertools.product(*(window_starts(n, p, 0.5) for n, p in zip(shape, patch, strict=True))):
        box = (..., *map(slice, start, start + patch))
        for dims in ([], [2], [4], [2, 4]):
            total[box] += network(image[box].flip(dims)).softmax(1).flip(dims) * bell
            weight[box] += bell
    inferer = SlidingWindows(patch, mirror_dims=[0, 2], batch_voxels=int(random.integers(1, 2000)))
    torch.testing.assert_close(inferer(image, network), (total / weight).float())


def test_a_scan_smaller_than_the_window_is_padded_and_cut_back():
    image = torch.randn(1, 2, 3, 20, 5)
    torch.testing.assert_close(SlidingWindows([8, 8, 8])(image, lambda x: x), image.softmax(1))
