"""What runs a network on a CPU, and in which precision."""

import copy
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import VoxmixError
from ..nets.cost import count_parameters
from ..nets.hardware import has_bfloat16, has_int8
from ..nets.layers import is_as_built
from ..nets.mixer.network import MixerUNet
from ..nets.outputs import finest
from ..nets.unets.compact import CompactUNet
from ..nets.unets.nnunet import BaselineUNet, PlannedUNet
from ..transforms.cache import default_cache_dir
from ..util.console import say

#: ``auto`` leaves torch and float32 only for these networks, whose speed and accuracy have been measured,
UNETS = (PlannedUNet, CompactUNet, BaselineUNet)
#: and only where a scan repays compiling: from this product of the parameters and the voxels of all its passes.
LEAST_WORK = 1e11
PLAIN = ("torch", "float32")


def openvino_version() -> str | None:
    """``None`` unless a release that voxmix works with is installed. It is not imported."""
    with suppress(importlib.metadata.PackageNotFoundError):
        if (version := importlib.metadata.version("openvino")) >= "2026":
            return version
    return None


class Runtime:
    """Chooses by the network, the scan's size and the machine, so a scan's mask does not depend on other scans.

    Args:
        name: ``auto``, ``torch`` or ``openvino``.
        precision: ``auto``, ``float32``, ``bfloat16`` or ``int8``.
        device: that of the network. What it or the processor cannot do is refused.
        cache_dir: where compiled models are kept.

    Attributes:
        used: the name and the precision that the latest scan got.
    """

    def __init__(
        self,
        name: str = "torch",
        precision: str = "float32",
        device: str | torch.device = "cpu",
        cache_dir: Path | None = None,
    ) -> None:
        if name == "torch" and precision == "int8":
            raise VoxmixError("the precision int8 needs OpenVINO. Pass --runtime openvino.")
        self.name, self.precision = "openvino" if precision == "int8" else name, precision
        self.cache = (cache_dir or default_cache_dir()) / "compiled"
        self.used, self._said, self._unsupported = PLAIN, {PLAIN}, False
        self._compiled: Any = None
        self._weights: list[Any] = []
        self._require(torch.device(device))

    def _require(self, device: torch.device) -> None:
        if device.type != "cpu" and (self.name == "openvino" or self.precision == "bfloat16"):
            raise VoxmixError("runtime and precision are for a CPU. Pass --device cpu, or use --amp_dtype on a GPU.")
        if self.name == "openvino" and not openvino_version():
            raise VoxmixError(
                "OpenVINO 2026 or later is not installed. Install 'voxmix[openvino]', or leave the setting out."
            )
        lacking = {"bfloat16": not has_bfloat16(), "int8": not has_int8()}
        if lacking.get(self.precision):
            raise VoxmixError(f"this processor has no instructions for {self.precision}. Pass --precision float32.")

    def identity(self) -> list[Any]:
        """What decides a mask besides the settings: whether OpenVINO is there, and what the processor has."""
        return [self.name != "torch" and openvino_version(), self.precision != "float32" and has_bfloat16()]

    def choose(self, network: nn.Module, voxels: int) -> tuple[str, str]:
        """For a scan whose passes have this many voxels in all."""
        unet, mixer = isinstance(network, UNETS), isinstance(network, MixerUNet)
        pays = (unet or mixer) and count_parameters(network) * voxels >= LEAST_WORK and is_as_built(network)
        short = self.precision == "bfloat16" or (self.precision == "auto" and pays and has_bfloat16())
        name = self.name
        if name == "auto":  # in float32 the mixers' own kernels are faster
            name = "openvino" if pays and (unet or short) and not self._unsupported and openvino_version() else "torch"
        if self.precision != "auto":
            return name, self.precision
        return name, "bfloat16" if short and (unet or name == "openvino") else "float32"

    @contextmanager
    def running(self, network: Any, image: Tensor, window: Sequence[int], passes: int) -> Iterator[Callable[..., Any]]:
        """What to call in place of ``network`` for the windows of a scan, as :meth:`choose` says."""
        self.used = PLAIN
        predicting = isinstance(network, nn.Module) and not (network.training or torch.is_grad_enabled())
        if (self.name, self.precision) == PLAIN or not (image.is_cpu and predicting):
            yield network
            return
        forward = self._forward(network, (image.shape[1], *window), passes)
        if self.used not in self._said:
            self._said.add(self.used)
            say(f"The network runs in {self.used[0].replace('openvino', 'OpenVINO')} with {self.used[1]}.")
        try:
            yield forward
        finally:
            if self._compiled:
                self._compiled.rest()

    def _forward(self, network: nn.Module, shape: Sequence[int], passes: int) -> Callable[..., Any]:
        voxels = passes * torch.Size(shape[1:]).numel()
        self.used = name, precision = self.choose(network, voxels)
        if name == "torch":
            return network if precision == "float32" else _in_bfloat16(network)
        from .openvino_graph import Unsupported
        from .openvino_model import Compiled

        tensors = network.state_dict().values()
        weights = [precision, *((tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors)]
        if weights != self._weights:
            self._compiled, self._weights = Compiled(network, precision, self.cache), weights
        try:
            self._compiled.prepare(shape)
        except Unsupported as error:
            if self.name == "openvino":
                raise VoxmixError(
                    f"the network uses {error}, which voxmix cannot hand to OpenVINO. Pass --runtime torch."
                ) from None
            self._unsupported = True
            return self._forward(network, shape, passes)
        stand_in = copy.copy(network)  # it shares the network's hooks, so they are still called
        stand_in.forward = self._compiled
        return stand_in


def _in_bfloat16(forward: Callable[..., Any]) -> Callable[..., Tensor]:
    def short(*args: Any, **kwargs: Any) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return finest(forward(*args, **kwargs)).float()

    return short
