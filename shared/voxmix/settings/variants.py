"""The table of variants, and the presets. A bundle is one row of this table put through the config template."""

from dataclasses import dataclass, field
from typing import Any

from ..bundle.settings import ARCHITECTURE

PRESETS: dict[str, dict[str, Any]] = {
    "thesis": {
        "max_epochs": 500, "steps_per_epoch": 250, "batch_size": 4,
        "learning_rate": 1e-5, "weight_decay": 3e-5, "momentum": 0.9, "beta2": 0.999,
        "warmup": 0.0, "decay_per_epoch": True, "clip_norm": 12.0, "amp": True,
        "spacing": "auto", "patch_size": [64, 128, 128], "patch_voxels": 64 * 128 * 128,
        "ct_window": "auto", "background_logit": 0.0, "checkpointing": False,
        "amp_dtype": "float16", "compile": False, "locator_steps": 3000,
        "foreground_share": 0.33, "augment": 1.0, "warp_order": 3,
        "mirror_axes": ["left-right", "anterior-posterior", "superior-inferior"],
        "monitor_batches": 50, "val_interval": 0, "num_workers": 8,
        "embed_width": 192, "width": 192, "parameter_ratio": 0, "heads": 6, "stages": 4, "depth": 2, "window": 4,
        "token_size": [2, 4, 4], "drop_path": 0.2, "ablate": False,
        "search": "located", "mirror": True, "overlap": 0.5, "largest_component": False,
    },
    "cpu": {
        "max_epochs": 30, "steps_per_epoch": 50, "batch_size": 2,
        "learning_rate": 3e-3, "weight_decay": 3e-5, "momentum": 0.9, "beta2": 0.95,
        "warmup": 0.03, "decay_per_epoch": False, "clip_norm": 1.0, "amp": True,
        "spacing": "auto", "patch_size": "auto", "patch_voxels": 32 * 48 * 32,
        "ct_window": "auto", "background_logit": 4.0, "checkpointing": False,
        "amp_dtype": "float16", "compile": False, "locator_steps": 500,
        "foreground_share": 0.5, "augment": 0.5, "warp_order": 1,
        "mirror_axes": ["left-right"],
        "monitor_batches": 4, "val_interval": 0, "num_workers": 0,
        "embed_width": 32, "width": 32, "parameter_ratio": 0, "heads": 2, "stages": "auto", "depth": 2, "window": 4,
        "token_size": "auto", "drop_path": 0.0, "ablate": False,
        "search": "located", "mirror": True, "overlap": 0.5, "largest_component": "auto",
    },
}  # fmt: skip

_UNET_ARCHITECTURE = ("width", "stages", "token_size", "ablate")


@dataclass(frozen=True)
class Variant:
    """One bundle.

    Attributes:
        change: what sets it apart from ``transformer``, as a phrase.
        finding: what the thesis found.
        mixer: a name in ``MIXERS``, or ``None`` for the nnU-Net baseline.
        thesis, cpu: where it departs from that preset.
    """

    name: str
    change: str
    finding: str
    mixer: str | None = "attention"
    position: str = "relative"
    norm: bool = True
    thesis: dict[str, Any] = field(default_factory=dict)
    cpu: dict[str, Any] = field(default_factory=dict)

    @property
    def mixing(self) -> dict[str, Any]:
        """The arguments of ``MixerUNet`` that make this variant; none for the baseline."""
        return {} if self.mixer is None else {"mixer": self.mixer, "position": self.position, "norm": self.norm}

    @property
    def presets(self) -> dict[str, dict[str, Any]]:
        unused = () if self.mixer else ("beta2", *(name for name in ARCHITECTURE if name not in _UNET_ARCHITECTURE))
        merged = {"thesis": PRESETS["thesis"] | self.thesis, "cpu": PRESETS["cpu"] | self.cpu}
        return {name: {key: one[key] for key in one if key not in unused} for name, one in merged.items()}


_POSITION = "The four position encodings lay within a point of each other at every scale."
_ROWS = (
    Variant(
        "transformer",
        "the thesis's base model: shifted-window attention with a relative position bias",
        "It was ahead of convolution on small training sets, though not significantly, and behind it on large ones.",
    ),
    Variant(
        "transformer_s",
        "half the parameters",
        "Halving the size cost the Transformer more than it cost convolution.",
        thesis={"width": 132},
        cpu={"parameter_ratio": 0.5},
    ),
    Variant(
        "transformer_l",
        "twice the parameters",
        "Doubling the size gained under a point, and on large training sets convolution was still ahead.",
        thesis={"width": 270},
        cpu={"parameter_ratio": 2.0},
    ),
    Variant(
        "transformer_no_ln",
        "no layer norm anywhere",
        "Removing layer norm hurt at every scale, and most on the largest training sets.",
        norm=False,
    ),
    Variant("posenc_none", "no position encoding", _POSITION, position="none"),
    Variant("posenc_learned", "a learned absolute position encoding", _POSITION, position="learned"),
    Variant(
        "posenc_sinusoid",
        "a fixed 3D sinusoid as position encoding",
        f"{_POSITION} But the sinusoid in the thesis's code varied along one axis only, so its figures say nothing "
        "about the true 3D sinusoid built here.",
        position="sinusoid",
    ),
    Variant(
        "conv",
        "a 3×3×3 convolution in place of attention and MLP",
        "It won significantly on large training sets and gained more from pretraining. Although it is a quarter "
        "narrower, it has 11.5% more live parameters than the Transformer; "
        "`conv_matched` removes that advantage.",
        mixer="conv",
        position="none",
        thesis={"width": 144},
        cpu={"width": 24},
    ),
    Variant(
        "conv_s",
        "convolution, with half the parameters of conv",
        "Convolution lost little from being halved.",
        mixer="conv",
        position="none",
        thesis={"width": 100},
        cpu={"parameter_ratio": 0.55},
    ),
    Variant(
        "conv_matched",
        "convolution, with as many live parameters as transformer",
        "The thesis did not run it. It matched its two main models by counts that include layers which never train.",
        mixer="conv",
        position="none",
        thesis={"width": 136},
        cpu={"parameter_ratio": 1.0},
    ),
    Variant(
        "pool_max",
        "3×3×3 max pooling in place of attention",
        "It was the best mixer on small training sets, with a quarter fewer parameters, but gained nothing from "
        "pretraining.",
        mixer="max_pool",
        position="none",
    ),
    Variant(
        "pool_avg",
        "3×3×3 average pooling in place of attention",
        "It was behind max pooling at each of the three scales that were tried.",
        mixer="avg_pool",
        position="none",
    ),
    Variant(
        "unet",
        "nnU-Net's plain U-Net, trained by SGD",
        "nnU-Net passed the Transformer only with more data. The thesis shows this as a plot, without figures.",
        mixer=None,
        thesis={"width": 32, "stages": 6, "learning_rate": 1e-2, "momentum": 0.99},
        cpu={"width": 12, "learning_rate": 5e-2, "momentum": 0.9},
    ),
)
VARIANTS = {variant.name: variant for variant in _ROWS}
