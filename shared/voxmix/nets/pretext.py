"""An encoder with the three heads of Tang et al.'s self-supervised tasks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .layers import as_switch
from .published.parts import InstanceNorm, resized

TURNS = 4


class Answers(NamedTuple):
    """For each view: the logits of its quarter turns, its embedding, and the view with its cut-outs filled in."""

    rotation: Tensor
    embedding: Tensor
    restored: Tensor


class PretextNetwork(nn.Module):
    """Returns :class:`Answers` in training mode, and otherwise only the restored image.

    The embedding reads the mean of the deepest map. Rotation reads the mean of its first quadrant, because a turn
    changes what lies there and hardly changes the whole mean. The reference reads the first and the second token, and
    a small crop has only one.

    Args:
        encoder: a network with ``encode``, ``encoder_widths``, ``token_size`` and ``weight_roles``. All but its
            encoder is removed from it, so the weights that remain have the names that fine-tuning looks for.
        skips: the inpainting decoder also gets the encoder's finer maps. Tang et al.'s has the deepest alone.
    """

    def __init__(self, encoder: Any, in_channels: int = 1, skips: bool = False, embedding: int = 512) -> None:
        super().__init__()
        self.encoder, self.skips = encoder, as_switch("skips", skips)
        for name, _ in list(encoder.named_children()):
            if f"{name}." not in encoder.weight_roles()["encoder"]:
                delattr(encoder, name)
        norms = [layer for name, layer in encoder.named_modules() if name.endswith(".skip_norm")]
        for norm in () if self.skips else norms[:-1]:  # no task reads what they give
            norm.requires_grad_(False)
        widths: Sequence[int] = encoder.encoder_widths[::-1]
        self.rotation, self.embedding = nn.Linear(widths[0], TURNS), nn.Linear(widths[0], embedding)
        self.decoder = nn.ModuleList(
            nn.Sequential(nn.Conv3d(before, after, 3, padding=1, bias=False), InstanceNorm(after), nn.LeakyReLU())
            for before, after in zip(widths, [*widths[1:], widths[-1]], strict=True)
        )
        self.restore = nn.Conv3d(widths[-1], in_channels, 1)

    def answers(self, image: Tensor) -> Answers:
        maps = [skip.movedim(-1, 1) for skip in self.encoder.encode(image)]
        x = maps.pop()
        summary = x.mean((2, 3, 4))
        corner = x[..., : (x.shape[3] + 1) // 2, : (x.shape[4] + 1) // 2].mean((2, 3, 4))
        for step in self.decoder:
            x = step(x)
            if maps:
                finer = maps.pop()
                x = resized(x, finer.shape[2:])
                x = x + finer if self.skips else x
        size = [side * token for side, token in zip(x.shape[2:], self.encoder.token_size, strict=True)]
        d, h, w = image.shape[2:]
        restored = resized(self.restore(x), size)[:, :, :d, :h, :w]
        return Answers(self.rotation(corner), self.embedding(summary), restored)

    def forward(self, image: Tensor) -> Answers | Tensor:
        answers = self.answers(image)
        return answers if self.training else answers.restored
