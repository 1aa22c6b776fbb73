"""What a mixer is told about its place in the network."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """One block's settings. Every mixer is built from this alone and uses what concerns it.

    Attributes:
        channels: the width of the tokens.
        heads: the number of attention heads.
        window: the side of an attention window, already shrunk to the stage's grid.
        shifted: whether this is one of the alternate blocks whose windows are shifted.
        relative_bias: whether position is encoded by a relative bias.
        norm: whether layer norms are built.
        flat: whether the slices are too thick to be neighbours here, so that each is mixed by itself.
    """

    channels: int
    heads: int = 1
    window: int = 4
    shifted: bool = False
    relative_bias: bool = False
    norm: bool = True
    flat: bool = False
