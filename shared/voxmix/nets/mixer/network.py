"""The thesis's U-shaped network, with the token mixer as an argument."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from ...errors import VoxmixError, unknown
from ..layers import Conv, Expand, Network, Site, Triples, as_switch, pad_to_multiple
from .blocks import Block, DecoderStage, Embedding, EncoderStage, absolute_position, embedding
from .mixers import MIXERS, MixerFactory


def per_stage(name: str, value: int | Sequence[int], stages: int) -> list[int]:
    """One value a stage: a single number doubles from stage to stage."""
    values = [value << stage for stage in range(stages)] if isinstance(value, int) else list(value)
    if len(values) != stages:
        raise VoxmixError(f"{name} is {value}, but there are {stages} stages. Give one number, or one for each stage.")
    return values


class MixerUNet(Network):
    """Maps (batch, in_channels, d, h, w), of any size, to logits of the same size. The defaults are the thesis's.

    In training mode it returns a list: those logits, then each further head's at the size of its stage.

    Args:
        mixer: a name in ``MIXERS``, or a class that is built from a :class:`Site`.
        position: ``relative`` (attention only), ``learned``, ``sinusoid`` or ``none``.
        norm: false leaves out every layer norm.
        embed_width: channels of the embedding. A 1×1×1 convolution follows if the first stage's width differs.
        width: channels of the first stage, doubling from there, or of each stage.
        heads: attention heads, given in the same way.
        depth: blocks in each stage.
        window: side of an attention window, in tokens.
        token_size: voxels to a token along each axis.
        strides: for each stage, a triple by which it divides the grid, the first (1, 1, 1). ``fixed`` halves all axes.
        kernels: a triple for each stage. Where it begins with 1, the stage mixes each slice by itself, and so does the
            embedding if the first stage does. ``fixed`` mixes along all axes.
        patch_size: the usual input size. It sizes the learned encoding, and shrinks windows larger than their grid.
        drop_path: the highest rate of stochastic depth, in the encoder and again in the decoder.
        outputs: how many decoder stages have a head, at most.
        checkpointing: save memory in training by computing the embedding and each block again in the backward pass.
        ablate: leave out every Transformer block. The embedding and the steps down and up stay.

    Example:
        >>> net = MixerUNet(mixer="conv", position="none", embed_width=8, width=8, stages=2).eval()
        >>> tuple(net(torch.zeros(1, 1, 17, 30, 45)).shape)
        (1, 5, 17, 30, 45)
    """

    roles = ("embed.conv1.",), ("embed.", "position.", "reduce.", "encoder."), ("heads.",)

    def __init__(
        self,
        *,
        in_channels: int = 1,
        out_channels: int = 5,
        mixer: str | MixerFactory = "attention",
        position: str = "relative",
        norm: bool = True,
        embed_width: int = 192,
        width: int | Sequence[int] = 192,
        heads: int | Sequence[int] = 6,
        stages: int = 4,
        depth: int = 2,
        window: int = 4,
        token_size: Sequence[int] = (2, 4, 4),
        strides: Triples | str = "fixed",
        kernels: Triples | str = "fixed",
        patch_size: Sequence[int] = (64, 128, 128),
        mlp_ratio: float = 4.0,
        drop_path: float = 0.2,
        outputs: int = 2,
        checkpointing: bool = False,
        ablate: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(mixer, str) and mixer not in MIXERS:
            raise unknown("mixer", mixer, MIXERS)
        norm, checkpointing = as_switch("norm", norm), as_switch("checkpointing", checkpointing)
        self.ablated = as_switch("ablate", ablate)
        if self.ablated and mixer != "attention":
            raise VoxmixError(
                "this network's mixer is not attention, so it has no Transformer to ablate. Leave ablate out, or "
                "name the modules to remove, as in --ablate 'encoder.*.blocks,decoder.*.blocks'."
            )
        if stages < 2 or len(token_size) != 3 or any(side != 1 and side % 2 for side in token_size):
            raise VoxmixError(
                f"{stages} stages with tokens of {token_size} cannot be built. "
                "Give at least 2 stages, and three token sides that are each 1 or even."
            )
        factory = MIXERS[mixer] if isinstance(mixer, str) else mixer
        widths, head_counts = per_stage("width", width, stages), per_stage("heads", heads, stages)
        self.token_size, self.encoder_widths = list(token_size), widths
        halving = [[1, 1, 1]] + [[2, 2, 2]] * (stages - 1)
        steps = halving if isinstance(strides, str) else [list(stride) for stride in strides]
        flat = [False] * stages if isinstance(kernels, str) else [kernel[0] == 1 for kernel in kernels]
        self.strides = steps
        scales = np.cumprod(steps, axis=0) * token_size
        self.multiple = scales[-1].tolist()
        grids = (np.ceil(patch_size / scales[-1]).astype(int) * scales[-1] // scales).tolist()

        def blocks(stage: int, first: int, total: int) -> list[Block]:
            """A stage's blocks, which are numbers ``first`` onwards of ``total`` in the ramp of drop rates."""
            side = min(window, *grids[stage][flat[stage] :])
            site = Site(widths[stage], head_counts[stage], side, False, position == "relative", norm, flat[stage])
            rates = [drop_path * (first + index) / max(total - 1, 1) for index in range(0 if self.ablated else depth)]
            return [Block(factory, replace(site, shifted=i % 2 == 1), mlp_ratio, rate) for i, rate in enumerate(rates)]

        self.embed = embedding(in_channels, embed_width, token_size, norm, flat[0])
        self.position = absolute_position(position, embed_width, grids[0])
        self.reduce = nn.Identity() if widths[0] == embed_width else Conv(embed_width, widths[0], 1)
        self.encoder = nn.ModuleList(
            EncoderStage(widths[i - 1] if i else None, widths[i], blocks(i, i * depth, stages * depth), norm, steps[i])
            for i in range(stages)
        )
        self.decoder = nn.ModuleList(  # in running order, the coarsest first
            DecoderStage(widths[i + 1], widths[i], blocks(i, order * depth, (stages - 1) * depth), norm, steps[i + 1])
            for order, i in enumerate(reversed(range(stages - 1)))
        )
        self.heads = nn.ModuleList(Expand(widths[i], out_channels, token_size) for i in range(min(outputs, stages - 1)))
        for part in self.modules():
            if isinstance(part, Embedding | Block):
                part.checkpointing = checkpointing

    def encode(self, image: Tensor) -> list[Tensor]:
        """Each encoder stage's skip, channels last, the finest first."""
        x = pad_to_multiple(image, self.multiple).permute(0, 2, 3, 4, 1)
        x = self.reduce(self.position(self.embed(x)))
        skips: list[Tensor] = []
        for stage in self.encoder:
            x, skip = stage(x)
            skips.append(skip)
        return skips

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        skips = self.encode(image)
        x = skips.pop()
        decoded: list[Tensor] = []
        for stage in self.decoder:
            x = stage(x, skips.pop())
            decoded.insert(0, x)

        logits: list[Tensor] = []
        d, h, w = image.shape[2:]
        for level, head in enumerate(self.heads):
            if level == 0 or self.training:
                logits.append(head(decoded[level])[:, :d, :h, :w].permute(0, 4, 1, 2, 3).contiguous())
            step = self.strides[level + 1]
            d, h, w = -(-d // step[0]), -(-h // step[1]), -(-w // step[2])
        if self.training:
            return logits
        return logits[0]
