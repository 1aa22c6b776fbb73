"""Working as one of several processes under ``torchrun``. Alone, every function here does the obvious thing."""

import os
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def join() -> torch.device:
    """Join the other ranks if ``torchrun`` started this process, and return this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ and not dist.is_initialized():
        # Ranks wait for one another while the slowest prepares its data.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6))
    return device


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def distribute(network: nn.Module) -> nn.Module:
    """Wrap a network so that its gradients are averaged over the ranks."""
    return nn.parallel.DistributedDataParallel(network, broadcast_buffers=False) if count() > 1 else network


def gather(value: Any) -> list[Any]:
    """Every rank's ``value``, in rank order."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def largest(*values: float) -> list[float]:
    """Each value's maximum over the ranks."""
    if count() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def total(tensor: Tensor) -> Tensor:
    """The sum over the ranks. Its gradient is scaled so that averaging the ranks' gradients gives the true one."""
    if count() == 1:
        return tensor
    summed = tensor.detach().clone()
    dist.all_reduce(summed)
    return summed + count() * (tensor - tensor.detach())


def joined(tensor: Tensor) -> Tensor:
    """Every rank's rows, of which each has as many, in rank order. The gradient is as in :func:`total`."""
    return total(torch.cat([tensor if other == rank() else torch.zeros_like(tensor) for other in range(count())]))
