"""Published networks: three convolutional baselines, and others that can be built without their Transformer.

All take (batch, channels, d, h, w) of any size, and their defaults are the published sizes. No ablation was published
as code, so each is the removal that gives the parameter count in Roy et al., arXiv 2304.04225.

Unlike their authors' code, all return logits, switch dropout off in prediction, build no layer that never trains, and
load no ImageNet weights. Of the eight, only Swin UNETR has checkpointing. Docstrings give other departures.
"""

from .convolutional import MedNeXt, ResEnc, SegResNet
from .cotr import CoTr
from .nnformer import NNFormer
from .resnet_vit import TransFuse, TransUNet
from .transbts import TransBTS
from .unetr import UNETR, SwinUNETR
from .utnet import UTNet

__all__ = [
    "UNETR",
    "CoTr",
    "MedNeXt",
    "NNFormer",
    "ResEnc",
    "SegResNet",
    "SwinUNETR",
    "TransBTS",
    "TransFuse",
    "TransUNet",
    "UTNet",
]
