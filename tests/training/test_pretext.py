import math

import numpy as np
import pytest
import torch

from voxmix.nets.pretext import Answers, PretextNetwork
from voxmix.planning.encoders import ENCODERS, build_encoder
from voxmix.training.pretraining import CropInsided, CutOutd, PretextLoss, Truth, TwoTurnedViewsd, contrastive_loss


def test_each_loss_has_its_closed_form():
    original, turns = torch.randn(6, 1, 4, 4, 4), torch.tensor([0, 1, 2, 3, 1, 1])
    error = torch.zeros_like(original)
    error[:, :, 0], error[:, :, 1] = 0.8, -0.4
    # The two views of a crop point the same way, at any length, and the three crops at right angles.
    embedding = torch.eye(3).repeat_interleave(2, dim=0) * torch.arange(1, 7)[:, None]
    loss = PretextLoss(temperature=0.5)
    total = loss(Answers(3 * torch.eye(4)[turns], embedding, original + error), Truth(original, turns, error > 0))
    expected = {"inpainting": 1.2 / 4, "rotation": math.log(1 + 3 / math.e**3), "contrast": math.log(1 + 4 / math.e**2)}
    assert {name: part.item() for name, part in loss.parts.items()} == pytest.approx(expected, abs=1e-6)
    assert total.item() == pytest.approx(sum(expected.values()), abs=1e-6)
    assert contrastive_loss(torch.ones(8, 5)).item() == pytest.approx(math.log(7))


@pytest.mark.parametrize("shape", [(24, 32, 32), (16, 16, 16), (96, 96, 96)])
def test_three_tenths_of_every_view_are_cut_out(shape):
    original = np.random.default_rng(0).random((2, 1, *shape), np.float32)
    for seed in range(3):
        views = CutOutd().set_random_state(seed)({"image": original})
        changed = views["image"] != original
        assert (changed != views["cut"]).mean() < 1e-5 and views["original"] is original
        assert all(0.2999 < share < 0.3 + 1 / 64 for share in changed.mean((1, 2, 3, 4)))
        assert not np.array_equal(*changed)


def test_views_turn_in_the_slice_plane_by_their_own_labels():
    crop, transform, pairs = np.random.default_rng(0).random((2, 3, 5, 5)), TwoTurnedViewsd().set_random_state(0), set()
    for _ in range(200):
        views = transform({"image": crop})
        pairs.add(tuple(views["turns"]))
        for view, turns in zip(views["image"], views["turns"], strict=True):
            for _ in range(turns):
                view = view[:, :, ::-1].swapaxes(2, 3)  # a quarter turn back
            assert np.array_equal(view, crop)
    assert len(pairs) == 16


@pytest.mark.parametrize("seed", range(12))
def test_a_crop_holds_its_foreground_voxel_and_no_padding(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(6, 30, 3)
    image, voxel = np.ones((1, *shape), np.float16), random.integers(shape)
    image[0, *voxel] = 9
    crop = CropInsided([12, 16, 16])({"image": image, "positions": np.array([[1, *voxel]])})["image"]
    assert crop.shape == (1, 12, 16, 16)
    assert crop.min() > 0.999 and crop.max() > 2


@pytest.mark.slow
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("name", ["swin_unetr", "transformer", "posenc_learned", "conv", "pool_avg", "unet"])
def test_the_tasks_train_all_of_an_encoder_and_keep_nothing_else(name, skips):
    size = {"width": 12, "heads": 1, "window": 2} if name == "swin_unetr" else {"width": 4, "stages": 3}
    size |= {"embed_width": 8, "heads": 1, "drop_path": 0} if ENCODERS[name].mixer else {}
    whole = build_encoder(name, size, 2, (18, 34, 34))
    wanted = {f"encoder.{key}" for key in whole.state_dict() if key.startswith(whole.weight_roles()["encoder"])}
    network, image = PretextNetwork(whole, 2, skips), torch.randn(4, 2, 18, 34, 34)
    assert {key for key in network.state_dict() if key.startswith("encoder.")} == wanted
    PretextLoss()(network(image), Truth(image, torch.arange(4), image > 0)).backward()
    assert [key for key, one in network.named_parameters() if one.requires_grad and one.grad is None] == []
    assert network.eval()(image).shape == image.shape


def test_rotation_can_tell_turns_apart_where_the_encoder_only_moves_its_features():
    class Pixels(torch.nn.Module):
        encoder_widths, token_size = (2,), (1, 1, 1)

        def weight_roles(self):
            return {"encoder": ()}

        def encode(self, image):
            return [image.movedim(1, -1)]

    crop = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    answers = PretextNetwork(Pixels(), 2)(torch.stack([crop.rot90(turns, (2, 3)) for turns in range(4)]))
    assert torch.pdist(answers.rotation).min() > 1e-3
    assert torch.pdist(answers.embedding).max() < 1e-4
