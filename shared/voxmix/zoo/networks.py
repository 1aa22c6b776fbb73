"""The table of published networks: the Transformer ablation's eight, Tang et al.'s Swin UNETR and three baselines."""

from dataclasses import dataclass
from typing import Any

from ..config.settings import ARCHITECTURE
from .variants import CPU, THESIS, VARIANTS, Variant

ROY = "S. Roy et al., Transformer Utilization in Medical Image Segmentation Networks, arXiv:2304.04225"
TANG = (
    "Y. Tang et al., Self-Supervised Pre-Training of Swin Transformers for 3D Medical Image Analysis, arXiv:2111.14791"
)
ISENSEE = (
    "F. Isensee et al., nnU-Net Revisited: A Call for Rigorous Validation in 3D Medical Image Segmentation, "
    "arXiv:2404.09556"
)
MEDNEXT = (
    "S. Roy et al., MedNeXt: Transformer-driven Scaling of ConvNets for Medical Image Segmentation, arXiv:2303.09975"
)
MYRONENKO = "A. Myronenko, 3D MRI Brain Tumor Segmentation Using Autoencoder Regularization, arXiv:1810.11654"

_BTCV = (
    *("spleen", "right_kidney", "left_kidney", "gallbladder", "oesophagus", "liver", "stomach", "aorta"),
    *("inferior_vena_cava", "portal_and_splenic_veins", "pancreas", "right_adrenal", "left_adrenal"),
)
#: Roy et al. train for nnU-Net's length with AdamW. The rate is ours.
_RECIPE = {"max_epochs": 1000, "batch_size": 2, "learning_rate": 1e-4, "patch_size": [128, 128, 128]}
_SLICES = {"patch_size": [1, 512, 512], "slices": 6}
_NARROW_VIT = {"embed_width": 96, "heads": 4, "depth": 4}
_NARROW_SWIN = {"width": 12, "heads": 1, "window": 4}
_SWIN = {"heads": 3, "depth": 2, "window": 7, "checkpointing": False}
#: What ``swin_unetr`` does without a task: the plan's normalisation, and the augmentation for BTCV.
_NO_TASK = {"task": None, "normalise": "standard", "flip_prob": 0.1, "rotate_prob": 0.1, "scale_intensity_prob": 0.0}
_NO_TASK |= {"shift_intensity_prob": 0.5, "affine_prob": 0.0}


@dataclass(frozen=True, kw_only=True)
class Network(Variant):
    """A bundle of a published network. ``change`` says what it is, and ``thesis`` holds its whole architecture.

    Attributes:
        target: its class in ``voxmix.nets.published``.
        multiple: what it pads its input to, and so what a fitted patch is a multiple of. A 2D network's starts with 1.
        positional: whether it is built for a ``patch_size``, as a position table is.
        removed: what ``ablate`` takes out, as a phrase.
        weights: of its heads' losses.
    """

    target: str
    multiple: tuple[int, int, int]
    removed: str
    finding: str = ""
    mixer: str | None = None
    positional: bool = False
    weights: tuple[float, ...] = (1.0,)
    organs: tuple[str, ...] = ("kidney", "tumour", "cyst")
    source: str = ROY

    @property
    def family(self) -> str:
        return "published"

    @property
    def presets(self) -> dict[str, dict[str, Any]]:
        lacking = {*ARCHITECTURE, "checkpointing"}
        lacking |= {"beta2"} if self.family == "resenc" else set()  # it has SGD
        usual = {name: value for name, value in THESIS.items() if name not in lacking}
        thesis = usual | _RECIPE | {"ablate": False} | self.thesis
        # The cpu preset keeps its own recipe, and takes only the rest from the full size.
        return {"thesis": thesis, "cpu": thesis | {name: CPU.get(name, usual[name]) for name in usual} | self.cpu}


@dataclass(frozen=True, kw_only=True)
class Baseline(Network):
    """A convolutional network with its own published recipe. It is built in 2D for a patch of one slice."""

    multiple: tuple[int, int, int] = (16, 16, 16)
    removed: str = ""
    weights: tuple[float, ...] = (8 / 15, 4 / 15, 2 / 15, 1 / 15)

    @property
    def family(self) -> str:
        return "resenc" if self.target == "ResEnc" else "baseline"

    @property
    def presets(self) -> dict[str, dict[str, Any]]:
        return {name: values | {"normalise": "standard"} for name, values in super().presets.items()}


_BY_SPACING = {"stages": "auto", "strides": "auto", "kernels": "auto"}
_NNUNET_SGD = {"learning_rate": 1e-2, "momentum": 0.99}
_AUTO3DSEG = {
    "learning_rate": 2e-4,
    "weight_decay": 1e-5,
    "warmup": 0.01,
    "decay_per_epoch": False,
    "batch_dice": False,
}
_ROWS = (
    Network(
        "unetr",
        "UNETR: a ViT on 16³ tokens with a convolutional decoder",
        target="UNETR",
        multiple=(16, 16, 16),
        positional=True,
        removed="the twelve ViT layers, their final norm and the position table",
        thesis={"width": 16, "embed_width": 768, "heads": 12},
        cpu={"width": 8, "embed_width": 96, "heads": 4},
    ),
    Network(
        "swin_unetr_small",
        "Swin UNETR at feature size 24",
        target="SwinUNETR",
        multiple=(32, 32, 32),
        removed="the eight Swin blocks",
        thesis={"width": 24, **_SWIN},
        cpu=_NARROW_SWIN,
    ),
    Network(
        "transbts",
        "TransBTS: a convolutional U with a ViT at its bottom",
        target="TransBTS",
        multiple=(8, 8, 8),
        positional=True,
        removed="the four ViT layers",
        thesis={"width": 16, "embed_width": 512, "heads": 8, "depth": 4},
        cpu={"width": 8, **_NARROW_VIT},
    ),
    Network(
        "cotr",
        "CoTr: a residual U with deformable attention on its two deepest maps",
        target="CoTr",
        multiple=(8, 16, 16),
        removed="the six deformable layers and the level vectors",
        weights=(8 / 15, 4 / 15, 2 / 15, 1 / 15),
        thesis={"width": 64, "heads": 6, "depth": 6},
        cpu={"width": 12, "depth": 3},
    ),
    Network(
        "nnformer",
        "nnFormer: window attention in encoder and decoder",
        target="NNFormer",
        multiple=(32, 32, 32),
        removed="all fourteen blocks; its stem and its steps down become a linear tokeniser and linear merging",
        thesis={"width": 96, "heads": 3, "depth": 2, "drop_path": 0.2},
        cpu={"width": 24, "heads": 1, "drop_path": 0.0},
    ),
    Network(
        "transunet",
        "TransUNet, in 2D: a ResNet with a ViT on its deepest map",
        target="TransUNet",
        multiple=(1, 16, 16),
        positional=True,
        removed="the twelve ViT layers and their final norm",
        thesis={"width": 64, "embed_width": 768, "heads": 12, "depth": 12, **_SLICES},
        cpu={"width": 16, **_NARROW_VIT, "slices": 8},
    ),
    Network(
        "transfuse",
        "TransFuse-S, in 2D: a ResNet and a ViT side by side",
        target="TransFuse",
        multiple=(1, 16, 16),
        positional=True,
        removed="the eight ViT layers and their final norm",
        weights=(0.5, 0.3, 0.2),
        thesis={"width": 64, "embed_width": 384, "heads": 6, "depth": 8, **_SLICES},
        cpu={"width": 16, **_NARROW_VIT, "slices": 8},
    ),
    Network(
        "utnet",
        "UTNet, in 2D: a U with attention to an 8×8 summary at four scales",
        target="UTNet",
        multiple=(1, 16, 16),
        removed="the seven attention operators and the norms before them",
        weights=(1.0, 0.4, 0.2, 0.1),
        thesis={"width": 32, "heads": 4, **_SLICES},
        cpu={"width": 8, "heads": 2, "slices": 8},
    ),
    Network(
        "swin_unetr",
        "Swin UNETR at feature size 48, with settings for BTCV and the Decathlon",
        target="SwinUNETR",
        multiple=(32, 32, 32),
        removed="the eight Swin blocks",
        organs=_BTCV,
        source=TANG,
        thesis={"width": 48, **_SWIN, "patch_size": [96, 96, 96], "weight_decay": 1e-5, **_NO_TASK},
        cpu=_NARROW_SWIN,
    ),
    Baseline(
        "resenc",
        "nnU-Net's U-Net with a residual encoder, ResEnc M or L",
        target="ResEnc",
        multiple=(8, 8, 8),
        source=ISENSEE,
        thesis={"width": 32, "depth": 6, **_BY_SPACING, **_NNUNET_SGD, "batch_dice": False, "checkpointing": False},
        cpu={"width": 12, "depth": 1, "learning_rate": 5e-2},
    ),
    Baseline(
        "mednext",
        "MedNeXt L: a U of ConvNeXt blocks with 3×3×3 kernels",
        target="MedNeXt",
        positional=True,
        source=MEDNEXT,
        thesis={"width": 32, "depth": 8, "learning_rate": 1e-3, "spacing": [1, 1, 1], "checkpointing": True},
        cpu={"width": 8, "depth": 1, "checkpointing": False},
    ),
    Baseline(
        "segresnet",
        "SegResNet: a residual U with deep supervision, as in MONAI's Auto3DSeg",
        target="SegResNet",
        positional=True,
        source=MYRONENKO,
        thesis={"width": 32, "depth": 4, **_AUTO3DSEG, "checkpointing": False},
        cpu={"width": 8, "depth": 1},
    ),
)
NETWORKS = {network.name: network for network in _ROWS}
#: Every untrained bundle that segments.
SEGMENTERS: dict[str, Variant] = {**VARIANTS, **NETWORKS}

#: The bundle that learns without labels.
PRETRAINER = "swin_unetr_pretrain"
PRETRAINER_ABOUT = "self-supervised pretraining of swin_unetr's encoder, or of any thesis variant's"


def untrained_plan(variant: Variant) -> dict[str, Any]:
    """What an untrained bundle's ``inference.json`` is built for. The thesis's own spacing is unpublished."""
    return {
        "label_values": list(range(1, len(variant.organs) + 1)),
        "label_names": list(variant.organs),
        "channels": ["CT"],
        "intensity": [{}],
        "axes": "SAR",
        "spacing": [1.0, 1.0, 1.0] if isinstance(variant, Baseline) else [3.0, 1.0, 1.0],
        "patch_size": variant.presets["thesis"]["patch_size"],
    }


PRETRAINER_PLAN = untrained_plan(NETWORKS["swin_unetr"]) | {"label_values": [1], "label_names": ["foreground"]}
