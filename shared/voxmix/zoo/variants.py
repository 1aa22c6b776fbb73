"""The table of variants, and the presets. A bundle is one row of this table put through the config template."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..config.settings import ARCHITECTURE, DEFAULTS, PREDICTION, RECIPE

THESIS = {name: DEFAULTS[name] for name in (*RECIPE, *ARCHITECTURE, *PREDICTION)}
#: Where the preset ``cpu`` differs.
CPU: dict[str, Any] = {
    "max_epochs": 30,
    "steps_per_epoch": 50,
    "batch_size": 2,
    "learning_rate": 3e-3,
    "beta2": 0.95,
    "warmup": 0.03,
    "decay_per_epoch": False,
    "clip_norm": 1.0,
    "locator_steps": 500,
    "patch_size": "auto",
    "patch_voxels": 32 * 48 * 32,
    "background_logit": 4.0,
    "foreground_share": 0.5,
    "augment": 0.5,
    "warp_order": 1,
    "mirror_axes": ["left-right"],
    "monitor_batches": 4,
    "num_workers": 0,
    "embed_width": 32,
    "width": 32,
    "heads": 2,
    "stages": "auto",
    "token_size": "auto",
    "drop_path": 0.0,
    "largest_component": "auto",
}
_SHORT_RUN: dict[str, Any] = {
    "max_epochs": 40,
    "steps_per_epoch": 100,
    "muon": True,
    "learning_rate": 0.01,
    "weight_decay": 0.02,
    "beta2": 0.99,
    "warp_prob": 1.0,
    "scale_range": [0.8, 1.25],
    "set_aside": 0.06,
    "monitor_batches": 2,
    "strides": "auto",
    "kernels": "auto",
}
#: The kinds of network that the planner tells apart, and where the short run of each differs.
FAMILIES: dict[str, dict[str, Any]] = {
    "mixer": {},
    "unet": {"width": 16, "layout": "compact"},
    "published": {"learning_rate": 2e-3},
    "baseline": {},
    "resenc": {},
}


def short_run(family: str, cpu: Mapping[str, Any]) -> dict[str, Any]:
    """What the planner starts from, for a bundle with these values at the preset ``cpu``."""
    changes = _SHORT_RUN | FAMILIES[family]
    return {name: changes.get(name, value) for name, value in cpu.items()}


_UNET_ARCHITECTURE = ("width", "stages", "token_size", "strides", "kernels", "layout", "ablate")


@dataclass(frozen=True)
class Variant:
    """One bundle.

    Attributes:
        change: what sets it apart from ``transformer``, as a phrase.
        finding: what the thesis found, if it tried this variant.
        mixer: a name in ``MIXERS``, or ``None`` for the nnU-Net baseline.
        thesis, cpu: where it differs from that preset's usual values.
        organs: what the untrained network is built for.
    """

    name: str
    change: str
    finding: str = ""
    mixer: str | None = "attention"
    position: str = "relative"
    norm: bool = True
    thesis: dict[str, Any] = field(default_factory=dict)
    cpu: dict[str, Any] = field(default_factory=dict)
    organs: tuple[str, ...] = ("prostate", "bladder", "rectum", "seminal_vesicles")

    @property
    def family(self) -> str:
        return "mixer" if self.mixer else "unet"

    @property
    def mixing(self) -> dict[str, Any]:
        """The arguments of ``MixerUNet`` that make this variant; none for the baseline."""
        return {} if self.mixer is None else {"mixer": self.mixer, "position": self.position, "norm": self.norm}

    @property
    def presets(self) -> dict[str, dict[str, Any]]:
        """The value of each setting that the bundle has, at the presets ``thesis`` and ``cpu``."""
        lacking = {"layout"} if self.mixer else {"beta2", *ARCHITECTURE} - {*_UNET_ARCHITECTURE}
        thesis = {name: value for name, value in (THESIS | self.thesis).items() if name not in lacking}
        cpu = thesis | THESIS | CPU | self.cpu
        return {"thesis": thesis, "cpu": {name: cpu[name] for name in thesis}}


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
        "narrower, it has 11.5% more parameters than the Transformer; "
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
        "convolution, with as many parameters as transformer",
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
        "nnU-Net's plain U-Net, or a compact U-Net for short runs",
        "nnU-Net passed the Transformer only with more data. The thesis shows this as a plot, without figures.",
        mixer=None,
        thesis={"width": 32, "stages": 6, "learning_rate": 1e-2, "momentum": 0.99, "normalise": "standard"},
        cpu={"width": 12, "learning_rate": 5e-2},
    ),
)
VARIANTS = {variant.name: variant for variant in _ROWS}
