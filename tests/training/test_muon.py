import copy

import pytest
import torch

from voxmix.training.step import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(16, 144), (48, 12)])
def test_the_direction_is_near_the_orthogonal_factor_of_the_svd(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(
        u.T @ orthogonalised([matrix])[0] @ vh.T, 0.92 * torch.eye(min(shape)), atol=0.25, rtol=0
    )


def test_a_matrix_moves_as_under_torch_s_muon_and_the_rest_as_under_adamw():
    torch.manual_seed(0)
    ours = torch.nn.Linear(24, 16)
    theirs, start, common = copy.deepcopy(ours), ours.weight.detach().clone(), {"lr": 0.01, "weight_decay": 0.1}
    optimisers = [
        Muon(ours.parameters(), **common),
        torch.optim.Muon([theirs.weight], momentum=0.9, adjust_lr_fn="match_rms_adamw", **common),
        torch.optim.AdamW([theirs.bias], betas=(0.9, 0.99), eps=1e-7, **common),
    ]
    for _ in range(4):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours.bias, theirs.bias)
    assert (ours.weight - theirs.weight).norm() < 0.03 * (ours.weight - start).norm()  # torch's works in bfloat16


def test_matrices_that_are_taken_together_get_the_plain_iteration_s_result():
    torch.manual_seed(0)
    shapes = [(32, 144), (288, 32), (32, 32), (48, 12), (12, 90)]
    matrices = [torch.randn(shape) * torch.logspace(0, -4, shape[1]) for shape in shapes] + [torch.zeros(12, 20)]
    for matrix, found in zip(matrices, orthogonalised(matrices), strict=True):
        u, values, vh = torch.linalg.svd(matrix.double() / (matrix.norm() + 1e-7), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        torch.testing.assert_close(found.double(), u * values @ vh, atol=2e-3, rtol=0)
