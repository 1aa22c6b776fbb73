"""What runs a network on a CPU, and in which precision."""

import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import VoxmixError
from ..nets.cost import count_parameters
from ..nets.hardware import has_bfloat16
from ..nets.mixer.network import MixerUNet
from ..nets.outputs import finest
from ..nets.unets.compact import CompactUNet
from ..nets.unets.nnunet import BaselineUNet, PlannedUNet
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
        cache: the folder for compiled models.

    Attributes:
        used: the name and the precision that the latest scan got.
    """

    def __init__(self, name: str = "torch", precision: str = "float32", cache: Path | None = None) -> None:
        if name == "torch" and precision == "int8":
            raise VoxmixError("the precision int8 needs OpenVINO. Pass --runtime openvino.")
        self.name, self.precision, self.cache = "openvino" if precision == "int8" else name, precision, cache
        self.used, self._said, self._unsupported = PLAIN, {PLAIN}, False
        self._compiled: Any = None
        self._weights: list[Any] = []

    def require(self, device: torch.device) -> None:
        """Refuse what this machine cannot do."""
        if device.type != "cpu" and (self.name == "openvino" or self.precision == "bfloat16"):
            raise VoxmixError("runtime and precision are for a CPU. Pass --device cpu, or use --amp_dtype on a GPU.")
        if self.name == "openvino" and not openvino_version():
            raise VoxmixError(
                "OpenVINO 2026 or later is not installed. Install 'voxmix[openvino]', or leave the setting out."
            )
        lacking = {"bfloat16": not has_bfloat16(), "int8": not torch.cpu._is_vnni_supported()}
        if lacking.get(self.precision):
            raise VoxmixError(f"this processor has no instructions for {self.precision}. Pass --precision float32.")

    def identity(self) -> list[Any]:
        """What decides a mask besides the settings: whether OpenVINO is there, and what the processor has."""
        return [self.name != "torch" and openvino_version(), self.precision != "float32" and has_bfloat16()]

    def choose(self, network: nn.Module, voxels: int) -> tuple[str, str]:
        """For a scan whose passes have this many voxels in all."""
        unet, mixer = isinstance(network, UNETS), isinstance(network, MixerUNet)
        pays = (unet or mixer) and count_parameters(network) * voxels >= LEAST_WORK and _is_as_built(network)
        short = self.precision == "bfloat16" or (self.precision == "auto" and pays and has_bfloat16())
        name = self.name
        if name == "auto":  # in float32 the mixers' own kernels are faster
            name = "openvino" if pays and (unet or short) and not self._unsupported and openvino_version() else "torch"
        if self.precision != "auto":
            return name, self.precision
        return name, "bfloat16" if short and (unet or name == "openvino") else "float32"

    @contextmanager
    def running(self, network: Any, image: Tensor, window: Sequence[int], passes: int) -> Iterator[None]:
        """In this block, calls of ``network`` go where :meth:`choose` says. Hooks on it are still called."""
        self.used = PLAIN
        predicting = isinstance(network, nn.Module) and not (network.training or torch.is_grad_enabled())
        if (self.name, self.precision) == PLAIN or not (image.is_cpu and predicting):
            yield
            return
        forward = self._forward(network, (image.shape[1], *window), passes)
        if self.used not in self._said:
            self._said.add(self.used)
            say(f"The network runs in {self.used[0].replace('openvino', 'OpenVINO')} with {self.used[1]}.")
        own = vars(network).get("forward")
        network.forward = forward
        try:
            yield
        finally:
            del network.forward
            if own:
                network.forward = own
            if self._compiled:
                self._compiled.rest()

    def _forward(self, network: nn.Module, shape: Sequence[int], passes: int) -> Callable[..., Any]:
        voxels, plain = passes * torch.Size(shape[1:]).numel(), network.forward
        self.used = name, precision = self.choose(network, voxels)
        if name == "torch":
            return plain if precision == "float32" else _in_bfloat16(plain)
        from .openvino_model import Compiled, Unsupported

        tensors = network.state_dict().values()
        weights = [precision, *((one.data_ptr(), one.is_inference() or one._version) for one in tensors)]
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
        return self._compiled


def _is_as_built(network: nn.Module) -> bool:
    """Whether it has no layer of the user's own, no hook on a layer, and has not been through ``torch.compile``."""
    return network._compiled_call_impl is None and all(
        type(one).__module__.startswith(("torch.nn.", "monai.", "voxmix."))
        and "forward" not in vars(one)
        and (one is network or not (one._forward_hooks or one._forward_pre_hooks))
        for one in network.modules()
    )


def _in_bfloat16(forward: Callable[..., Any]) -> Callable[..., Tensor]:
    def short(*args: Any, **kwargs: Any) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return finest(forward(*args, **kwargs)).float()

    return short
