"""CUDA's process-wide switches."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.backends import cuda, cudnn


@contextmanager
def tuned(tf32: bool) -> Iterator[None]:
    """Let cuDNN find its fastest convolutions for a fixed patch, unless determinism has been asked for.

    By default torch gives TF32 to convolutions but not to matrix products, which would favour a convolutional network
    in any timing. Here both get it, or neither.
    """
    before = cudnn.benchmark, cudnn.allow_tf32, cuda.matmul.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32, cuda.matmul.allow_tf32 = not cudnn.deterministic, tf32, tf32
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, cuda.matmul.allow_tf32 = before
