"""Every top-level setting of the configs: what it accepts, what it means, and where its value comes from."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..data.tasks import TASKS, read_task
from ..errors import VoxmixError, unknown
from ..settings.parsing import Reader, either, flag, number, path, several, word
from ..store.catalog import find_trained
from ..store.record import Record, read_record
from .live import own_folder


class Setting(NamedTuple):
    read: Reader
    help: str


_COUNT, _AUTO, _POSITIVE = number(1, 10**9, whole=True), word("auto"), number(0, above=True)
_WIDTH = number(1, 2**14, whole=True)
_AXIS = word("left-right", "anterior-posterior", "superior-inferior")


def _none(value: Any) -> list[str]:
    word("none")(value)
    return []


def _window(value: Any) -> list[float]:
    low, high = several(number(-5000, 50000), 2)(value)
    if low >= high:
        raise ValueError("a list of 2, the lower first")
    return [low, high]


def _modules(value: Any) -> list[str] | bool:
    parts = value if isinstance(value, list | tuple) else re.findall(r"[^\s,;\[\]()'\"]+", str(value))
    if not all(re.fullmatch(r"[\w.*-]+", str(part)) for part in parts):
        raise ValueError("the names of the modules to remove")
    return [str(part) for part in parts if str(part).lower() != "none"] or False


def _name(value: Any) -> str:
    return str(value).strip().lower().replace("-", "_")


RUN = {
    "dataset_dir": Setting(path, "the data set, or the scans to segment"),
    "output_dir": Setting(path, "where the result goes"),
    "cache_dir": Setting(path, "where prepared cases are kept (default: $VOXMIX_CACHE or ~/.cache/voxmix)"),
    "fold": Setting(either(number(0, 4, whole=True), word("all")), "the held-out fifth of the patients, or 'all'"),
    "seed": Setting(number(0, 2**32 - 1, whole=True), "seeds the initial weights and the patches"),
    "max_minutes": Setting(_POSITIVE, "time for the whole command; replaces the preset's length"),
    "max_steps": Setting(_COUNT, "optimiser steps; replaces the preset's length"),
    "pretrained": Setting(path, "a trained bundle to start from, by name or folder, or a Swin encoder's file"),
    "freeze_encoder": Setting(flag, "with pretrained, train only the decoder and the heads"),
    "keep_plan": Setting(flag, "use the trained or pretrained bundle's plan instead of making a new one"),
    "keep": Setting(word("last", "best"), "the weights to publish: 'last', or 'best' by held-out Dice"),
    "repair": Setting(word("copy_header", "resample"), "for labels on another grid: copy_header or resample"),
    "checkpoint_minutes": Setting(number(0), "time between checkpoints"),
    "tolerance_mm": Setting(number(0), "the tolerance of surface Dice"),
    "overwrite": Setting(flag, "replace what is in output_dir"),
}
RECIPE = {
    "max_epochs": Setting(_COUNT, "the length of training"),
    "steps_per_epoch": Setting(_COUNT, "optimiser steps in an epoch"),
    "batch_size": Setting(number(1, 4096, whole=True), "patches in a step, over all ranks together"),
    "learning_rate": Setting(_POSITIVE, "the highest learning rate"),
    "weight_decay": Setting(number(0), "on every parameter"),
    "momentum": Setting(number(0, 0.9999), "SGD's momentum, or AdamW's first beta"),
    "beta2": Setting(number(0, 0.9999), "AdamW's second beta"),
    "warmup": Setting(number(0, 1), "the share of the run over which the rate rises"),
    "decay_per_epoch": Setting(flag, "lower the rate once an epoch instead of every step"),
    "clip_norm": Setting(_POSITIVE, "the largest L2 norm of the gradients"),
    "amp": Setting(flag, "mixed precision, on CUDA"),
    "amp_dtype": Setting(word("float16", "bfloat16"), "the short type of mixed precision: float16 or bfloat16"),
    "compile": Setting(flag, "compile the network with torch.compile"),
    "locator_steps": Setting(number(0, 10**6, whole=True), "steps for the coarse locator of large scans; 0 for none"),
    "spacing": Setting(either(_AUTO, several(_POSITIVE, 3)), "voxel size in mm, the slice axis first"),
    "patch_size": Setting(either(_AUTO, several(number(1, 1024, whole=True), 3)), "in voxels, the slice axis first"),
    "patch_voxels": Setting(_COUNT, "the most voxels in a patch whose size is 'auto'"),
    "ct_window": Setting(either(_AUTO, _window), "the lowest and highest HU kept; 'auto' spans the organs"),
    "background_logit": Setting(
        number(0, 20), "how far the untrained network leans to the background; 0 for not at all"
    ),
    "checkpointing": Setting(flag, "recompute activations in the backward pass: less memory, more time"),
    "foreground_share": Setting(number(0, 1), "the share of each batch that is centred on an organ"),
    "augment": Setting(number(0, 3), "multiplies every augmentation's probability except mirroring's"),
    "warp_order": Setting(either(number(1, 1, whole=True), number(3, 3, whole=True)), "1 linear or 3 cubic rotation"),
    "mirror_axes": Setting(
        either(_none, several(_AXIS)), "anatomical axes to mirror in training, unless a label has a side there"
    ),
    "monitor_batches": Setting(number(0, whole=True), "held-out batches scored after each epoch"),
    "val_interval": Setting(number(0, whole=True), "epochs between whole-scan validations; 0 for only at the end"),
    "num_workers": Setting(number(0, 256, whole=True), "processes that cut patches, at most one a core"),
}
ARCHITECTURE = {
    "embed_width": Setting(number(2, 2**14, whole=True), "channels of the embedding"),
    "width": Setting(either(_WIDTH, several(_WIDTH)), "channels of the first stage, or of each"),
    "parameter_ratio": Setting(number(0, 100), "if not 0, solve the widths for this multiple of transformer's size"),
    "heads": Setting(either(_WIDTH, several(_WIDTH)), "attention heads of the first stage, or of each"),
    "stages": Setting(either(_AUTO, number(2, 8, whole=True)), "levels of the U"),
    "depth": Setting(number(1, 64, whole=True), "blocks in each stage"),
    "window": Setting(number(2, 16, whole=True), "the side of an attention window"),
    "token_size": Setting(either(_AUTO, several(number(1, 16, whole=True), 3)), "voxels to a token"),
    "drop_path": Setting(number(0, 0.9), "the highest rate of stochastic depth"),
    "ablate": Setting(either(flag, _modules), "True removes the Transformer; a list of names removes those modules"),
}
_CHANCE = number(0, 1)
#: Settings that only some bundles have.
SPECIAL = {
    "slices": Setting(number(1, 1024, whole=True), "2D networks: the slices that stand for each patch of a batch"),
    "task": Setting(read_task, "swin_unetr: take the paper's settings for BTCV, or for Task01 to Task10"),
    "normalise": Setting(
        word("standard", "unit", "nonzero"),
        "swin_unetr: 'unit' maps CT to 0..1; 'nonzero' standardises MRI without zeros",
    ),
    "flip_prob": Setting(_CHANCE, "swin_unetr: the probability of mirroring, for each axis"),
    "rotate_prob": Setting(_CHANCE, "swin_unetr: the probability of a rotation"),
    "scale_intensity_prob": Setting(_CHANCE, "swin_unetr: the probability of scaling the intensities"),
    "shift_intensity_prob": Setting(_CHANCE, "swin_unetr: the probability of shifting the intensities"),
    "affine_prob": Setting(_CHANCE, "swin_unetr: the probability of turning and stretching in the slice plane"),
    "encoder": Setting(_name, "swin_unetr_pretrain: whose encoder to train, swin_unetr's or a thesis variant's"),
    "cutout": Setting(number(0.01, 0.9), "swin_unetr_pretrain: the share of each view that is cut out"),
    "temperature": Setting(_POSITIVE, "swin_unetr_pretrain: of the contrastive loss"),
    "skips": Setting(flag, "swin_unetr_pretrain: inpaint from every level of the encoder, not only the deepest"),
}
PREDICTION = {
    "search": Setting(
        word("fast", "located", "body", "exhaustive"), "fast, located, body or exhaustive: where to look"
    ),
    "mirror": Setting(flag, "average predictions over the mirrorings that training used"),
    "overlap": Setting(number(0, 0.95), "the least overlap of neighbouring windows"),
    "largest_component": Setting(either(_AUTO, flag), "keep one piece of each organ; 'auto': of those that were one"),
}
PRESET = RECIPE | ARCHITECTURE | PREDICTION | SPECIAL
#: What a trained bundle's ``inference.json`` takes over from its training.
INHERITED = (*PREDICTION, "amp", "amp_dtype")
SETTINGS = RUN | PRESET | {"ensemble": Setting(either(lambda v: [path(v)], several(path)), "more bundles to average")}
SETTINGS |= {"format": Setting(word("nifti", "rtstruct", "seg"), "nifti or, for DICOM series, rtstruct or seg")}

#: The settings that voxmix 0.1 lacked, with the values that do what its bundles do.
SINCE_0_2 = {"search": "exhaustive", "ct_window": "auto", "background_logit": 0, "locator_steps": 0}
SINCE_0_2 |= {"checkpointing": False, "amp_dtype": "float16", "compile": False}
#: Every setting that some trained bundle is too old to have.
ADDED = SINCE_0_2 | {"ablate": False}

_ENDLESS = 10**7


class Settings:
    """The checked settings, as attributes. One that is null takes its value from the preset.

    A ``task``'s values come before the preset's. But where the patch is fitted to the data, so is the spacing: the
    task's would leave a small patch a few millimetres. With ``pretrained``, the architecture's defaults are that
    bundle's instead.
    """

    def __init__(
        self,
        bundle_root: str | Path = ".",
        preset: str | None = None,
        presets: Mapping[str, Mapping[str, Any]] | None = None,
        **given: Any,
    ) -> None:
        root = path(bundle_root)
        self.bundle_root = own_folder() if root == Path() else root
        self.preset = str(preset).strip().lower()
        if presets and self.preset not in presets:
            raise unknown("preset", preset, presets)
        self.given = _read(given)
        defaults = _read(presets[self.preset]) if presets else {}
        if task := self.given.get("task"):
            fitted = (defaults | self.given).get("patch_size") == "auto"
            defaults |= _read(TASKS[task]) | ({"patch_size": "auto", "spacing": "auto"} if fitted else {})
        if "pretrained" in self.given and not _is_weights(self.given["pretrained"]):
            self.given["pretrained"] = find_trained(self.given["pretrained"])
            inherited = read_record(self.given["pretrained"]).architecture
            defaults |= {name: inherited[name] for name in defaults.keys() & inherited.keys() - {"drop_path"}}
        if self.given.keys() & {"width", "pretrained"} and "parameter_ratio" in defaults:
            defaults["parameter_ratio"] = 0
        self.values = defaults | self.given

    def __getattr__(self, name: str) -> Any:
        if name not in SETTINGS:
            raise AttributeError(name)
        return self.values.get(name)

    @property
    def pretraining(self) -> Record | None:
        """The record of ``pretrained``, if that is a bundle."""
        return read_record(self.pretrained) if self.pretrained and self.pretrained.is_dir() else None

    @property
    def epochs(self) -> int:
        """The trainer's ``max_epochs``. A limit in steps or minutes replaces the preset's length, not a given one."""
        if "max_epochs" in self.given or not (self.max_steps or self.max_minutes):
            return self.max_epochs
        return math.ceil(self.max_steps / self.steps_per_epoch) if self.max_steps else _ENDLESS


def _is_weights(source: Path) -> bool:
    named_so = source.suffix.lower() in (".pt", ".pth", ".ckpt") and not source.is_dir()
    if named_so and not source.is_file():
        raise VoxmixError(f"{source}: no such file. Check the path.")
    return named_so


def _read(values: Mapping[str, Any]) -> dict[str, Any]:
    result = {}
    for name, value in values.items():
        if name not in SETTINGS:
            raise unknown("setting", name, SETTINGS)
        if value is not None and value != "null":
            try:
                result[name] = SETTINGS[name].read(value)
            except ValueError as error:
                raise VoxmixError(f"the setting {name} is {value!r}. It must be {error}.") from None
    return result
