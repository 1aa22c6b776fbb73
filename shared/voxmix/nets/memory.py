"""The peak memory of a training step, found by taking the step on tensors that have shapes but no values."""

import copy
import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .kernels.pieces import meta_as_cpu
from .outputs import Outputs, heads

aten = torch.ops.aten
#: What CUDA's autocast computes in 16 bits, and what in 32; the CPU's does only the first. It leaves meta tensors
#: alone, so the casts are made here.
_SHORT = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "prelu"}
_SHORT |= {f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)}
_SHORT |= {"scaled_dot_product_attention", "multi_head_attention_forward"}
_LONG = {"layer_norm", "group_norm", "softmax", "log_softmax", "softplus", "interpolate", "grid_sample", "normalize"}
_LONG |= {"exp", "log", "pow", "__pow__", "rsqrt", "norm", "sum", "cumsum"}


def step_memory(
    network: nn.Module,
    batch_shape: Sequence[int],
    device_type: str,
    amp: bool = True,
    optimizer_states: int = 2,
    cpu_bfloat16: bool = False,
) -> int:
    """The most bytes that tensors hold at once in a training step with Dice plus cross-entropy on every head.

    That covers weights, gradients, the optimiser's state, the batch and activations. It leaves out what the process
    holds anyway, and on a GPU also CUDA's context, cuDNN's workspace and the allocator's unused blocks.

    Args:
        network: on any device, ``meta`` included. It is not changed.
        batch_shape: (batch, channels, depth, height, width).
        device_type: ``cpu`` or ``cuda``. No GPU is needed for the latter.
        amp: mixed precision, which as in training applies only to ``cuda``.
        optimizer_states: the values kept for each parameter: 2 by AdamW, 1 by SGD with momentum.
        cpu_bfloat16: mixed precision on the ``cpu``.

    Raises:
        RuntimeError: if the network refuses the shape, or if its steps depend on the values that pass through it.
    """
    on_cpu = device_type == "cpu"
    own_kernels = on_cpu and not cpu_bfloat16
    with _Ledger(on_cpu) as ledger, torch.enable_grad(), meta_as_cpu() if own_kernels else nullcontext():
        network = _without_values(network).train()
        states = optimizer_states * sum(weight.nbytes for weight in network.parameters() if weight.requires_grad)
        with torch.device("meta"), _AsOnDevice(on_cpu, cpu_bfloat16 if on_cpu else amp):
            image = torch.empty(*batch_shape)
            outputs = network(image)  # the trainer holds these two until the step ends
            # Tensor.backward would leave these contexts, which a checkpointed network needs for its second pass.
            _engine_run_backward((_loss(outputs),), (torch.ones(()),), False, False, (), True, True)
    return ledger.peak + states


def _without_values(network: nn.Module) -> nn.Module:
    twins: dict[int, Any] = {}
    for tensor in itertools.chain(network.parameters(), network.buffers()):
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        twins[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
    return copy.deepcopy(network, twins)


def _loss(outputs: Outputs) -> Tensor:
    """Not the loss's value, but the tensors that ``train.DiceCrossEntropy`` makes. A head may lack spatial axes."""
    total = torch.zeros(())
    for logits in heads(outputs):
        log_p = logits.reshape(*logits.shape[:2], -1).float().log_softmax(1)
        picked, p = log_p.gather(1, torch.empty_like(log_p[:, :1], dtype=torch.long)), log_p.exp()
        total = total + picked.mean() + (p * torch.empty_like(p)).sum() + p.sum()
    return total


class _AsOnDevice(TorchFunctionMode):
    """Does what a real device would and the meta device does not: mixed precision and fused attention."""

    def __init__(self, on_cpu: bool, amp: bool) -> None:
        super().__init__()
        self.on_cpu, self.amp = on_cpu, amp

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.amp and (name in _SHORT or (name in _LONG and not self.on_cpu)):
            dtype = torch.float16 if name in _SHORT else torch.float32
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
        if name == "scaled_dot_product_attention" and (fused := self._attend(*args, **kwargs)) is not None:
            return fused
        return func(*args, **kwargs)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0, *_: Any, **__: Any
    ) -> Tensor | None:
        """The form that keeps no scores, where the device has one."""
        if query.ndim != 4 or (self.on_cpu and (dropout_p or (attn_mask is not None and attn_mask.requires_grad))):
            return None
        bias = None if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
        return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]


class _Ledger(TorchDispatchMode):
    """Counts each meta tensor's bytes from the operation that makes it until it is freed."""

    def __init__(self, on_cpu: bool) -> None:
        super().__init__()
        self.on_cpu, self.peak, self._held = on_cpu, 0, 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._layouts: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        result = self._result(func, args, kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_meta and tensor.untyped_storage() not in self._counted:
                self._counted.add(storage := tensor.untyped_storage())
                self._held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._held + (_onednn_copies(func, args, result) if self.on_cpu else 0))
        return result

    def _free(self, size: int) -> None:
        self._held -= size

    def _result(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Torch works most shapes out in Python, slowly, and a network repeats itself. So they are remembered."""
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not tensors or not tensors[0].is_meta or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            in_place = torch.Tag.inplace_view not in func.tags and func.overloadpacket.__name__.endswith("_")
            return args[0] if in_place else func(*args, **kwargs)
        key = (func, *(_Layout(leaf).key if isinstance(leaf, Tensor) else (type(leaf), leaf) for leaf in leaves))
        if key not in self._layouts:
            result = func(*args, **kwargs)
            if func.overloadpacket in (aten.convolution, aten.convolution_backward):
                result = _in_layout_of(args[:2] if isinstance(result, Tensor) else args[1:3], result)
            self._layouts[key] = tree_map_only(Tensor, _Layout, result)
        return tree_map_only(_Layout, _Layout.tensor, self._layouts[key])


class _Layout:
    def __init__(self, tensor: Tensor) -> None:
        self.key = tensor.shape, tensor.stride(), tensor.dtype

    def tensor(self) -> Tensor:
        shape, stride, dtype = self.key
        return torch.empty_strided(shape, stride, dtype=dtype, device="meta")


def _channels_last(x: Tensor) -> bool:
    return x.ndim > 3 and x.stride(1) == 1 and not x.is_contiguous()


def _in_layout_of(inputs: Sequence[Tensor], result: Any) -> Any:
    """A real convolution keeps its channels last, which spares the next layer a copy."""
    if not any(map(_channels_last, inputs)):
        return result
    return tree_map_only(Tensor, lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 3 else x, result)


def _onednn_copies(func: Any, args: Any, result: Any) -> int:
    """On a CPU, a convolution with its channels first works on copies of its maps in another layout."""
    if func is aten.convolution.default:
        before, weight, after = args[0], args[1], result
    elif func is aten.convolution_backward.default:
        after, before, weight = args[:3]
    else:
        return 0
    return weight.nbytes + (0 if _channels_last(before) else before.nbytes + after.nbytes)
