import pytest
import torch
from monai.losses import DiceCELoss

from voxmix.training.losses import DeepSupervision, DiceCrossEntropy, PartialLabels


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(2, 4, 4, 6, 8, requires_grad=True), torch.randint(0, 4, (2, 1, 4, 6, 8), dtype=torch.uint8)


def test_it_is_monai_s_batch_dice_and_cross_entropy_less_one(batch):
    theirs = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    torch.testing.assert_close(DiceCrossEntropy()(*batch), theirs(*batch) - 1)


def test_the_second_head_meets_the_odd_voxels(batch):
    (logits, label), loss, half = batch, DiceCrossEntropy(), torch.randn(2, 4, 2, 3, 4)
    expected = 4 / 7 * loss(logits, label) + 2 / 7 * loss(half, label[..., 1::2, 1::2, 1::2])
    torch.testing.assert_close(DeepSupervision(loss, [4 / 7, 2 / 7])([logits, half], label), expected)


def test_half_precision_logits_give_a_float32_loss():
    logits = torch.zeros(1, 2, 64, 64, 64, dtype=torch.float16)  # the sums overflow float16
    loss = DiceCrossEntropy()(logits, torch.ones(1, 1, 64, 64, 64))
    assert loss.item() == pytest.approx(0.693147 - 2 / 3, abs=1e-4)


def test_an_undrawn_organ_is_folded_into_the_background(batch):
    logits, label = batch[0], batch[1] % 3
    merged = torch.cat([logits[:, [0, 3]].logsumexp(1, keepdim=True), logits[:, 1:3]], dim=1)
    partial = PartialLabels(label, torch.tensor([[True, True, True, False]] * 2))
    torch.testing.assert_close(DiceCrossEntropy()(logits, partial), DiceCrossEntropy()(merged, label))
