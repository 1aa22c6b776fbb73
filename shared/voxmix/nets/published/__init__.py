"""Published Transformer networks, each of which can be built without its Transformer.

All take (batch, channels, d, h, w) of any size, and their defaults are the published sizes. No ablation was published
as code, so each is the removal that gives the parameter count in Roy et al., arXiv 2304.04225.
"""

from .cotr import CoTr
from .nnformer import NNFormer
from .swin_unetr import SwinUNETR
from .transbts import TransBTS
from .transfuse import TransFuse
from .transunet import TransUNet
from .unetr import UNETR
from .utnet import UTNet

__all__ = ["UNETR", "CoTr", "NNFormer", "SwinUNETR", "TransBTS", "TransFuse", "TransUNet", "UTNet"]
