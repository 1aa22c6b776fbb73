"""Which devices can be used, what the processor can compute in, and the process-wide switches for speed."""

import ctypes
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda, cudnn
from torch.overrides import TorchFunctionMode

from ..errors import VoxmixError

#: The numbers of two options of glibc's ``mallopt``, and the highest threshold for ``mmap`` that it reaches by itself.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _LARGEST_FROM_HEAP = -1, -3, 2**25


def usable_device(name: Any, for_training: bool = True) -> torch.device:
    """The device of this name, once it has run a kernel. Training is planned only for a CPU and for CUDA."""
    remedy = "Use 'cpu', or 'cuda:0' if there is a GPU."
    try:
        if for_training and torch.device(name).type not in ("cpu", "cuda"):
            raise VoxmixError(f"the device '{name}' is not available for training. {remedy}")
        return torch.ones(1, device=name).add(1).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        if "no kernel image" not in str(error):
            raise VoxmixError(f"the device '{name}' is not available. {remedy}") from error
        major, minor = torch.cuda.get_device_capability(name)
        raise VoxmixError(
            f"torch {torch.__version__} has no code for the GPU '{name}', whose compute capability is {major}.{minor}. "
            "Install a build of torch that has (see pytorch.org), or use the device 'cpu'."
        ) from error


@contextmanager
def tuned(tf32: bool) -> Iterator[None]:
    """Let cuDNN find its fastest convolutions for a fixed patch, unless determinism has been asked for.

    By default torch gives TF32 to convolutions but not to matrix products, which would favour a convolutional network
    in any timing. Here both get it, or neither. On the host, freed memory is kept for the next step.
    """
    before = cudnn.benchmark, cudnn.allow_tf32, cuda.matmul.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32, cuda.matmul.allow_tf32 = not cudnn.deterministic, tf32, tf32
    try:
        with _reusing_memory():
            yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, cuda.matmul.allow_tf32 = before


@contextmanager
def _reusing_memory() -> Iterator[None]:
    """Otherwise glibc hands the freed tensors back to the kernel after each step, and faults them in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
    mallopt(_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_FROM_HEAP)


def has_bfloat16() -> bool:
    """Whether it has instructions for bfloat16. Without them that type is emulated, and slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def has_compiler() -> bool:
    """Whether ``torch.compile`` finds what it needs for a CPU: a C++ compiler, and Python's headers."""
    compiler = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
    return bool(shutil.which(compiler)) and Path(sysconfig.get_path("include"), "Python.h").is_file()


def has_int8() -> bool:
    """Whether it has VNNI, with AVX-512 or without. Older releases of torch can tell only of the first."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.cpu._is_vnni_supported() or bool(capabilities.get("avx_vnni"))


class _KernelSizes(TorchFunctionMode):
    """Notes whether a convolution's kernel is larger than its input along some axis."""

    overhang = False

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.conv2d, torch.conv3d):
            given = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
            sides = zip(given["input"].shape[2:], given["weight"].shape[2:], strict=True)
            self.overhang |= any(side < kernel for side, kernel in sides)
        return function(*args, **kwargs or {})


def trains_in_bfloat16(network: nn.Module, patch: Tensor) -> bool:
    """Whether the gradients for such patches can be trusted in bfloat16 on a CPU. The network is left as it was.

    Where a kernel is larger than its input, oneDNN (torch 2.13) reads past its buffers for the weights' gradient. That
    gives wrong values, NaN or a crash. The forward pass is not affected.
    """
    network = network.module if isinstance(network, nn.parallel.DistributedDataParallel) else network
    modes = {layer: layer.training for layer in network.modules()}
    try:
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16), _KernelSizes() as seen:
            network.eval()(patch)
    finally:
        for layer, training in modes.items():
            layer.training = training
    return not seen.overhang
