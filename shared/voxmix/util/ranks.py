"""Working as one of several processes under ``torchrun``. Every function also works in a lone process."""

import copy
import inspect
import os
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.utils._pytree import tree_leaves


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def cores() -> int:
    """This process's share of the cores that it may use. A study gives each of its jobs one in ``VOXMIX_CORES``."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(os.environ.get("VOXMIX_CORES", allowed)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def join_ranks() -> torch.device:
    """Join the other ranks if ``torchrun`` started this process, and return this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ and not dist.is_initialized():
        # Ranks wait for one another while the slowest prepares its data.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6))
    return device


def leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def distribute(network: nn.Module) -> nn.Module:
    """Wrap a network so that its gradients are averaged over the ranks."""
    if count() == 1:
        return network
    wrapper: Any = nn.parallel.DistributedDataParallel
    is_renamed = "forward_sync_buffers" in inspect.signature(wrapper).parameters  # since torch 2.13
    return wrapper(network, **{"forward_sync_buffers" if is_renamed else "broadcast_buffers": False})


def gather(value: Any) -> list[Any]:
    """Every rank's ``value``, in rank order."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def from_first(value: Any) -> Any:
    """The first rank's ``value``. Its CPU tensors travel one by one, unpickled, so that no rank holds them twice."""
    if count() == 1:
        return value
    tensors = {id(leaf): leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and rank() == 0}
    blanks = {key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for key, tensor in tensors.items()}
    message: list[Any] = [(copy.deepcopy(value, dict(blanks)), blanks)]
    dist.broadcast_object_list(message, 0)
    (outline, blanks), filled = message[0], {}
    for key, blank in blanks.items():
        filled[id(blank)] = tensors[key].contiguous() if rank() == 0 else torch.empty(blank.shape, dtype=blank.dtype)
        dist.broadcast(filled[id(blank)], 0)
    return copy.deepcopy(outline, filled)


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
