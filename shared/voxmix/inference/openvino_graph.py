"""A network's forward pass as an OpenVINO graph, for one input shape.

The network runs on a :class:`Symbol`, which records what is done to it. OpenVINO's own converter would run a real pass
first, which for a large window takes seconds and more memory than all the rest of a prediction.
"""

import hashlib
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..nets.kernels.convolution import FILTER_MAP, OUTPUT_MAP, TILE, is_same_size, slices_to_points

# Importing OpenVINO imports its converter, which writes a client id and reports to Google Analytics. This prevents it.
_CONVERTER = "openvino.tools.ovc"
sys.modules.setdefault(_CONVERTER, None)  # type: ignore[arg-type]
try:
    import openvino as ov
    from openvino import opset13 as ops
finally:
    if sys.modules[_CONVERTER] is None:
        del sys.modules[_CONVERTER]


class Unsupported(Exception):
    """The network uses an operation, named in the message, that has no counterpart here."""


class Graph:
    """The pass of ``network`` on an input of ``shape``, in the form that suits ``precision``.

    Attributes:
        model: what OpenVINO compiles. It shares the network's weights.
        key: a hash of every operation with its arguments and weights.
    """

    def __init__(self, network: nn.Module, shape: Sequence[int], precision: str = "float32") -> None:
        self.precision, self._hash, self._count = precision, hashlib.sha256(repr(list(shape)).encode()), 0
        image = ops.parameter(list(shape), np.float32)
        try:
            with torch.no_grad():
                logits = type(network).forward(network, Symbol(self, image.output(0), 0))
            logits = logits if isinstance(logits, Symbol) else logits[0]
        except (TypeError, AttributeError) as error:  # such as an operator that a symbol lacks
            raise Unsupported(f"an operation ({str(error).splitlines()[0]})") from error
        self.model = ov.Model([logits.output], [image])
        self.key = f"{self._hash.hexdigest()}{logits.number}"

    def add(self, kind: str, *inputs: Any, **attributes: Any) -> "Symbol":
        """Apply the OpenVINO operation ``kind`` to symbols, tensors and plain values."""
        self._hash.update(repr((kind, attributes)).encode())
        self._count += 1
        given = list(map(self._input, inputs))
        node = ops.concat(given, **attributes) if kind == "concat" else getattr(ops, kind)(*given, **attributes)
        return Symbol(self, node.output(0), self._count)

    def _input(self, value: Any) -> Any:
        if isinstance(value, Symbol):
            self._hash.update(f"symbol {value.number}".encode())
            return value.output
        array = value.detach().contiguous().numpy() if isinstance(value, Tensor) else np.array(value, order="C")
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        self._hash.update(f"{array.dtype} {array.shape}".encode())
        self._hash.update(array.reshape(-1).view(np.uint8).data)
        return ov.op.Constant(array, shared_memory=array.ndim > 0).output(0)


class Symbol:
    """Stands for a float32 tensor that depends on the image. Whatever does not is computed by torch, once."""

    dtype, device, is_cuda = torch.float32, torch.device("cpu"), False

    def __init__(self, graph: Graph, output: Any, number: int) -> None:
        self.graph, self.output, self.number = graph, output, number
        self.shape = torch.Size(output.get_shape())
        self.ndim = len(self.shape)

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in _FUNCTIONS:
            raise Unsupported(function.__name__)
        return _FUNCTIONS[function.__name__](*args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("_") else Unsupported)(name)

    def then(self, kind: str, *inputs: Any, **attributes: Any) -> "Symbol":
        return self.graph.add(kind, self, *inputs, **attributes)

    def become(self, other: "Symbol") -> "Symbol":
        """What an operation in place does."""
        vars(self).update(vars(other))
        return self

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def contiguous(self) -> "Symbol":
        return self

    def clone(self, memory_format: torch.memory_format | None = None) -> "Symbol":
        return Symbol(self.graph, self.output, self.number)

    def _reshaped(self, method: str, *args: Any) -> "Symbol":
        shape = getattr(torch.empty(self.shape, device="meta"), method)(*args).shape
        return self if shape == self.shape else self.then("reshape", list(shape), special_zero=False)

    def _permuted(self, method: str, *args: Any) -> "Symbol":
        return self.then("transpose", list(getattr(torch.empty(*range(self.ndim), device="meta"), method)(*args).shape))

    view = partialmethod(_reshaped, "view")
    reshape = partialmethod(_reshaped, "reshape")
    flatten = partialmethod(_reshaped, "flatten")
    unflatten = partialmethod(_reshaped, "unflatten")
    permute = partialmethod(_permuted, "permute")
    movedim = partialmethod(_permuted, "movedim")
    transpose = partialmethod(_permuted, "transpose")

    def __getitem__(self, index: Any) -> "Symbol":
        index = index if isinstance(index, tuple) else (index,)
        if not all(part is None or isinstance(part, slice) for part in index):
            raise Unsupported("indexing")
        x = self
        for axis, part in enumerate(part for part in index if part is not None):
            if (span := part.indices(x.shape[axis])) != (0, x.shape[axis], 1):
                x = x.then("slice", *([end] for end in span), [axis])
        return x.reshape(torch.empty(self.shape, device="meta")[index].shape)

    def unbind(self, dim: int) -> list["Symbol"]:
        return [self.then("gather", index, dim) for index in range(self.shape[dim])]

    def roll(self, shifts: list[int], dims: list[int]) -> "Symbol":
        return self.then("roll", shifts, dims)

    def __add__(self, other: Any) -> "Symbol":
        return self.then("add", other if isinstance(other, Symbol | Tensor) else float(other))

    def add_(self, other: Any) -> "Symbol":
        return self.become(self + other)

    __radd__, __iadd__ = __add__, add_


def _per_axis(value: int | Sequence[int], x: Symbol) -> list[int]:
    """One number for each spatial axis."""
    return [value] * (x.ndim - 2) if isinstance(value, int) else list(value)


def _by_channel(x: Symbol, scale: Tensor | None, shift: Tensor | None) -> Symbol:
    for kind, values in (("multiply", scale), ("add", shift)):
        if values is not None:
            x = x.then(kind, values.view(1, -1, *[1] * (x.ndim - 2)))
    return x


def _conv(
    x: Symbol, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Symbol:
    pads = _per_axis(padding, x)
    geometry = {
        "strides": _per_axis(stride, x),
        "pads_begin": pads,
        "pads_end": pads,
        "dilations": _per_axis(dilation, x),
    }
    if groups > 1:
        y = x.then("group_convolution", weight.unflatten(0, (groups, -1)), **geometry)
    elif x.graph.precision == "int8" and weight.shape[1] >= 16 and weight[0, 0].numel() > 1:
        y = _conv_in_int8(x, weight, geometry)
    elif x.graph.precision == "float32" and _pays_for_winograd(x, weight, geometry):
        y = _conv_by_winograd(x, weight)
    else:
        y = x.then("convolution", weight, **geometry)
    return _by_channel(y, None, bias)


def _pays_for_winograd(x: Symbol, weight: Tensor, geometry: dict[str, Any]) -> bool:
    """With few channels the transforms cost what it saves, and with few voxels its larger weights do."""
    plain = is_same_size(weight, geometry["strides"], geometry["pads_begin"]) and max(geometry["dilations"]) == 1
    return plain and len(x) == 1 and x.shape[2] >= 8 and 64 <= x.shape[1] <= math.prod(x.shape[2:]) / 32


def _conv_by_winograd(x: Symbol, weight: Tensor) -> Symbol:
    """The kernel ``winograd_along_depth`` in OpenVINO's operations. It halves the multiplications."""
    _, channels, d, h, w = x.shape
    tiles = -(-d // TILE)
    to_slices = np.einsum("sp,tu->tspu", OUTPUT_MAP, np.eye(tiles)).reshape(tiles * TILE, -1)[:d]
    filters = torch.einsum("pd,oidhw->poihw", weight.new_tensor(FILTER_MAP), weight)
    plain = {"transpose_a": False, "transpose_b": False}
    slices = x.movedim(1, -1).reshape(d, -1)
    products = []
    for spread, taps in zip(slices_to_points(d), filters, strict=True):
        planes = x.graph.add("matmul", spread, slices, **plain).view(-1, h, w, channels).movedim(-1, 1)
        products.append(_conv(planes, taps, padding=1).movedim(1, -1).flatten(1))
    return x.graph.add("matmul", to_slices, _cat(products), **plain).view(1, d, h, w, -1).movedim(-1, 1)


def _conv_in_int8(x: Symbol, weight: Tensor, geometry: dict[str, Any]) -> Symbol:
    """Each window is scaled by its own largest value, so no scans are needed to calibrate the network."""
    axes = list(range(x.ndim))
    top = x.then("abs").then("reduce_max", axes, keep_dims=True).then("maximum", 1e-6).then("multiply", 1 / 127)
    x = x.then("multiply", top.then("power", -1.0)).then("fake_quantize", -128.0, 127.0, -128.0, 127.0, levels=256)
    reach = weight.abs().amax(axes[1:], keepdim=True).clamp(min=1e-12)
    rounded = x.graph.add("fake_quantize", weight, -reach, reach, -reach, reach, levels=255)
    return x.then("convolution", rounded, **geometry).then("multiply", top)


def _conv_transpose(
    x: Symbol, weight: Tensor, bias: Any, stride: Any, padding: Any, output_padding: Any, groups: int, dilation: Any
) -> Symbol:
    kind = "group_convolution_backprop_data" if groups > 1 else "convolution_backprop_data"
    sides = {"strides": stride, "pads_begin": padding, "pads_end": padding, "dilations": dilation}
    sides = {name: _per_axis(value, x) for name, value in (sides | {"output_padding": output_padding}).items()}
    return _by_channel(x.then(kind, weight.unflatten(0, (groups, -1)) if groups > 1 else weight, **sides), None, bias)


def _linear(x: Symbol, weight: Tensor, bias: Tensor | None = None) -> Symbol:
    y = x.then("matmul", weight, transpose_a=False, transpose_b=True)
    return y if bias is None else y + bias


def _standardised(x: Symbol, first_axis: int, eps: float) -> Symbol:
    return x.then("mvn", list(range(first_axis, x.ndim)), normalize_variance=True, eps=eps, eps_mode="inside_sqrt")


def _layer_norm(x: Symbol, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Symbol:
    y = _standardised(x, x.ndim - len(shape), eps)
    y = y if weight is None else y.then("multiply", weight)
    return y if bias is None else y + bias


def _instance_norm(x: Symbol, use_input_stats: bool, weight: Any, bias: Any, eps: float, **running: Any) -> Symbol:
    if not use_input_stats:
        return _batch_norm(x, running["running_mean"], running["running_var"], weight, bias, eps=eps)
    return _by_channel(_standardised(x, 2, eps), weight, bias)


def _group_norm(x: Symbol, num_groups: int, weight: Any, bias: Any, eps: float) -> Symbol:
    groups = x if num_groups == x.shape[1] else x.reshape(len(x), num_groups, -1)
    return _by_channel(_standardised(groups, 2, eps).reshape(x.shape), weight, bias)


def _batch_norm(x: Symbol, mean: Any, variance: Any, weight: Any, bias: Any, eps: float, **others: Any) -> Symbol:
    if others.get("training"):
        raise Unsupported("batch_norm without running statistics")
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return _by_channel(x, scale, (0 if bias is None else bias) - mean * scale)


def _leaky_relu(x: Symbol, negative_slope: float = 0.01, inplace: bool = False) -> Symbol:
    y = x.then("prelu", [negative_slope]) if negative_slope else x.then("relu")
    return x.become(y) if inplace else y


def _pad(x: Symbol, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Symbol:
    if mode != "constant" or value:
        raise Unsupported("padding with other values than zero")
    before, after = ([0] * (x.ndim - len(pad) // 2) + list(pad[end::2])[::-1] for end in (0, 1))
    return x.then("pad", before, after, pad_mode="constant")


def _pool(kind: str, x: Symbol, kernel_size: Any, stride: Any, padding: Any, **more: Any) -> Symbol:
    pads, strides = _per_axis(padding, x), _per_axis(stride or kernel_size, x)
    return x.then(kind, kernel_shape=_per_axis(kernel_size, x), strides=strides, pads_begin=pads, pads_end=pads, **more)


def _avg_pool(x: Symbol, kernel_size: Any, stride: Any = None, padding: Any = 0, *unusual: Any) -> Symbol:
    if unusual not in ((), (False, True, None)):
        raise Unsupported("these arguments of avg_pool")
    return _pool("avg_pool", x, kernel_size, stride, padding, exclude_pad=False)


def _max_pool(
    x: Symbol, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, return_indices: bool
) -> Symbol:
    if ceil_mode or return_indices:
        raise Unsupported("these arguments of max_pool")
    return _pool("max_pool", x, kernel_size, stride, padding, dilations=_per_axis(dilation, x))


def _attention(q: Symbol, k: Symbol, v: Symbol, added: Tensor | None = None) -> Symbol:
    scores = q.then("multiply", 1 / math.sqrt(q.shape[-1])).then("matmul", k, transpose_a=False, transpose_b=True)
    weights = (scores if added is None else scores + added).then("softmax", axis=-1)
    return weights.then("matmul", v, transpose_a=False, transpose_b=False)


def _cat(tensors: Sequence[Any], dim: int = 0) -> Symbol:
    return next(tensor for tensor in tensors if isinstance(tensor, Symbol)).graph.add("concat", *tensors, axis=dim)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "avg_pool3d": _avg_pool,
    "batch_norm": _batch_norm,
    "cat": _cat,
    "conv2d": _conv,
    "conv3d": _conv,
    "conv_transpose2d": _conv_transpose,
    "conv_transpose3d": _conv_transpose,
    "gelu": lambda x, approximate="none": x.then("gelu", approximation_mode="erf" if approximate == "none" else "tanh"),
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "leaky_relu": _leaky_relu,
    "leaky_relu_": partial(_leaky_relu, inplace=True),
    "linear": _linear,
    "max_pool3d": _max_pool,
    "pad": _pad,
    "relu": lambda x, inplace=False: _leaky_relu(x, 0, inplace),
    "scaled_dot_product_attention": _attention,
    "zeros_like": lambda x: torch.zeros(x.shape),
}
