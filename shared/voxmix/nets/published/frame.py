"""What the published networks have in common: any input size, and for a 2D one, volumes taken slice by slice."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ..layers import crop_padding, pad_to_multiple


def by_slice(predict: Callable[[Tensor], list[Tensor]], image: Tensor) -> list[Tensor]:
    """What a 2D network makes of each slice of a batch of volumes, stacked again."""
    logits = predict(image.transpose(1, 2).flatten(0, 1))
    return [one.unflatten(0, (-1, image.shape[2])).transpose(1, 2) for one in logits]


class Network3D(nn.Module):
    """Pads its input to ``multiple``, and crops what :meth:`predict` makes of it.

    In training mode it returns a list of logits, the main head's first.
    """

    multiple: Sequence[int]
    #: The beginnings of the names of the stem's, the encoder's and the heads' parameters.
    roles: tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]

    def predict(self, image: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def padded(self, image: Tensor) -> Tensor:
        return pad_to_multiple(image, list(self.multiple))

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        padded = self.padded(image)
        logits = [crop_padding(one, image, padded) for one in self.predict(padded)]
        return logits if self.training else logits[0]

    def weight_roles(self) -> dict[str, tuple[str, ...]]:
        """Where the parameters that fine-tuning treats specially are, as prefixes of their names."""
        return dict(zip(("stem", "encoder", "heads"), self.roles, strict=True))


class Network2D(Network3D):
    """Takes each slice of a volume by itself. It also takes plain slices, (batch, channels, h, w)."""

    multiple = (1, 16, 16)

    def predict_slices(self, image: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def predict(self, image: Tensor) -> list[Tensor]:
        return by_slice(self.predict_slices, image)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        if image.ndim == 5:
            return super().forward(image)
        logits = super().forward(image[:, :, None])
        return logits[:, :, 0] if isinstance(logits, Tensor) else [one[:, :, 0] for one in logits]
