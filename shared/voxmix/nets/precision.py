"""What the processor can compute in."""

import torch


def has_bfloat16() -> bool:
    """Whether it has instructions for bfloat16. Without them that type is emulated, and slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
