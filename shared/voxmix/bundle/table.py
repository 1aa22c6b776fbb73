"""The table of settings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, Flag, auto
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..dataset.tasks import read_task
from ..errors import VoxmixError, unknown
from .config import RunConfig
from .readers import (
    bundle_name,
    count,
    either,
    flag,
    limits,
    module_names,
    none,
    organ_names,
    path,
    patterns,
    real,
    several,
    word,
)
from .readers import modality as modality_name

T = TypeVar("T")


class Affects(Flag):
    """What changes with a setting. Other patches give other weights."""

    NOTHING = 0
    WEIGHTS = 1
    PATCHES = 3
    PREDICTION = 4


class Group(Enum):
    """Where a setting stands. All but ``RUN`` and ``OUTPUT`` take their defaults from the preset."""

    RUN = auto()
    RECIPE = auto()
    ARCHITECTURE = auto()
    PREDICTION = auto()
    SPECIAL = auto()  # only some bundles have it, and their rows give its default
    OUTPUT = auto()  # only inference.json has it


@dataclass
class Setting(Generic[T]):
    """One row. As an attribute of the table it gives the setting's checked value.

    Attributes:
        default, cpu: its value in the ``thesis`` preset, and in the ``cpu`` preset if that has another.
        since: the release that added it, and the value that does what earlier ones did.
        equal: whether it must be the same in all arms of a study.
        not_in_study: why a study cannot take it at all, and what to do instead.
        local: whether it says where or how this one run took place, so that the trained bundle forgets it.
        at_end: whether it acts only once training has ended, so that a resumed run may change it.
        optional: whether a study's value for all arms passes over the bundles that lack it.
        to_encoder: whether a study hands an arm's value on to its self-supervised pretraining.
    """

    read: Callable[[Any], T]
    help: str
    group: Group = Group.RECIPE
    affects: Affects = Affects.WEIGHTS
    default: Any = None
    _: KW_ONLY
    cpu: Any = None
    since: tuple[str, Any] | None = None
    equal: bool = False
    not_in_study: str = ""
    local: bool = False
    at_end: bool = False
    optional: bool = False
    to_encoder: bool = False
    name: str = field(default="", init=False)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, settings: Any, owner: type | None = None) -> T:
        if settings is None:
            return self  # type: ignore[return-value]
        return settings.values.get(self.name, self.since and self.since[1])

    @property
    def is_path(self) -> bool:
        return self.read is path


_RUN, _RECIPE, _NETWORK, _PREDICT, _SPECIAL, _OUTPUT = Group
_NOTHING, _WEIGHTS, _PATCHES, _MASKS = Affects.NOTHING, Affects.WEIGHTS, Affects.PATCHES, Affects.PREDICTION
_COUNT, _POSITIVE, _SHARE, _AUTO, _WIDTH = count(1), real(0, above=True), real(0, 1), word("auto"), count(1, 2**14)
_AXES = ("left-right", "anterior-posterior", "superior-inferior")
_STUDY_SETS_IT, _NO_TEST_PATIENT = "the study sets it", "a run sees no test patient while it trains. Remove it"
_LEVELS, _ODD = word("fixed", "auto"), either(count(1, 1), count(3, 3))
_STUDY_SPLITS = "the study splits the patients. Use 'test' or 'folds'"
_SAME_EVERYWHERE = "a study scores with torch in float32, so that all machines agree. Remove it"
_ENDLESS = 10**7


class Table:
    """Each setting as an attribute. One that a run lacks is ``None``, or what it was before the setting came.

    Attributes:
        given, values: the settings that the config gives, and those over the preset's.
        chosen, reasons: what the preset ``auto`` chose for the data, and why.
        config, names: the config that they are part of, and those of its ids that are settings.
        next_round: whether the run goes on from its own bundle's weights, in that bundle, as MONAI Label asks.
    """

    given: dict[str, Any]
    values: dict[str, Any]
    chosen: dict[str, Any]
    reasons: dict[str, str]
    bundle_root: Path
    preset: str
    next_round: bool
    config: RunConfig
    names: list[str]

    # fmt: off
    dataset_dir = Setting(path, "the data set, or the scans to segment",
                          _RUN, _NOTHING, local=True, not_in_study=_STUDY_SETS_IT)
    output_dir = Setting(path, "where the result goes",
                         _RUN, _NOTHING, local=True, not_in_study=_STUDY_SETS_IT)
    cache_dir = Setting(path, "where prepared cases are kept (default: $VOXMIX_CACHE or ~/.cache/voxmix)",
                        _RUN, _NOTHING, local=True, equal=True, to_encoder=True)
    fold = Setting(either(count(0, 9999), word("all", "each")),
                   "the fold to hold out; 'all' trains on everything; 'each' trains every fold, for an ensemble",
                   _RUN, _WEIGHTS, 0, not_in_study=_STUDY_SPLITS)
    splits = Setting(path, "your own folds: nnU-Net's splits_final.json, or a cases.csv with a fold column",
                     _RUN, _NOTHING, local=True, not_in_study=_STUDY_SPLITS)  # the training cases count themselves
    seed = Setting(count(0, 2**32 - 1), "seeds the initial weights and the patches",
                   _RUN, _PATCHES, 0, not_in_study="each run gets its own. Use 'seeds'")
    weights_seed = Setting(count(0, 2**32 - 1), "draw each layer's weights by itself, from seed and this number",
                           _RUN, _WEIGHTS, since=("0.4", None))
    max_minutes = Setting(_POSITIVE, "time for the whole command, or each fold; replaces the preset's length",
                          _RUN, _WEIGHTS, local=True,
                          not_in_study="it would give faster arms more steps. Use max_steps")
    max_steps = Setting(_COUNT, "optimiser steps; replaces the preset's length",
                        _RUN, _PATCHES, local=True, equal=True, to_encoder=True)
    memory_gb = Setting(real(0.25, 1024), "preset auto: the memory that a training step may take (default: the GPU's)",
                        _RUN, _NOTHING, local=True, equal=True)  # what it chooses counts by itself
    dry_run = Setting(flag, "print the recipe with its reasons, memory and time, and do not train",
                      _RUN, _NOTHING, False, local=True, not_in_study="pass --dry_run to the command")
    pretrained = Setting(path, "a trained bundle to start from, by name or folder, or a Swin encoder's file",
                         _RUN, _WEIGHTS, local=True,
                         not_in_study="its data must be checked against the test patients. Use 'pretraining'")
    freeze_encoder = Setting(flag, "with pretrained, train only the decoder and the heads",
                             _RUN, _WEIGHTS, False, local=True)
    keep_plan = Setting(flag, "use the trained or pretrained bundle's plan instead of making a new one",
                        _RUN, _WEIGHTS, False, local=True)
    keep = Setting(word("last", "best"), "the weights to publish: 'last', or 'best' by held-out Dice",
                   _RUN, _WEIGHTS, "last", at_end=True,
                   not_in_study="it would choose weights on the test patients. Remove it")
    repair = Setting(word("copy_header", "resample"), "for labels on another grid: copy_header or resample",
                     _RUN, _WEIGHTS, local=True, equal=True)
    checkpoint_minutes = Setting(real(0), "time between checkpoints",
                                 _RUN, _NOTHING, 5, to_encoder=True)
    tolerance_mm = Setting(real(0), "the tolerance of surface Dice",
                           _RUN, _MASKS, 2, equal=True)
    overwrite = Setting(flag, "replace what is in output_dir",
                        _RUN, _NOTHING, False, local=True, not_in_study=_STUDY_SETS_IT)
    keep_old = Setting(flag, "go on with the run in output_dir although the code or the config has changed since",
                       _RUN, _NOTHING, False, local=True, not_in_study="pass --keep_old to the command")

    max_epochs = Setting(_COUNT, "the length of training",
                         _RECIPE, _PATCHES, 500, cpu=30, equal=True, to_encoder=True)
    steps_per_epoch = Setting(_COUNT, "optimiser steps in an epoch",
                              _RECIPE, _PATCHES, 250, cpu=50, equal=True, to_encoder=True)
    batch_size = Setting(count(1, 4096), "patches in a step, over all ranks together",
                         _RECIPE, _PATCHES, 4, cpu=2, equal=True)
    muon = Setting(flag, "use Muon, which learns more in a short run, in place of AdamW or SGD",
                   _RECIPE, _WEIGHTS, False, since=("0.4", False))
    learning_rate = Setting(_POSITIVE, "the highest learning rate",
                            _RECIPE, _WEIGHTS, 1e-5, cpu=3e-3)
    weight_decay = Setting(real(0), "on every parameter",
                           _RECIPE, _WEIGHTS, 3e-5)
    momentum = Setting(real(0, 0.9999), "SGD's momentum, or AdamW's first beta",
                       _RECIPE, _WEIGHTS, 0.9)
    beta2 = Setting(real(0, 0.9999), "AdamW's second beta",
                    _RECIPE, _WEIGHTS, 0.999, cpu=0.95, optional=True)
    warmup = Setting(_SHARE, "the share of the run over which the rate rises",
                     _RECIPE, _WEIGHTS, 0.0, cpu=0.03)
    decay_per_epoch = Setting(flag, "lower the rate once an epoch instead of every step",
                              _RECIPE, _WEIGHTS, True, cpu=False)
    clip_norm = Setting(_POSITIVE, "the largest L2 norm of the gradients",
                        _RECIPE, _WEIGHTS, 12.0, cpu=1.0)
    amp = Setting(flag, "mixed precision, on CUDA",
                  _RECIPE, _WEIGHTS | _MASKS, True, to_encoder=True)
    amp_dtype = Setting(word("float16", "bfloat16"), "the short type of mixed precision: float16 or bfloat16",
                        _RECIPE, _WEIGHTS | _MASKS, "float16", since=("0.2", "float16"), to_encoder=True)
    cpu_bfloat16 = Setting(flag, "train in mixed precision on a processor that has bfloat16",
                           _RECIPE, _WEIGHTS, False, since=("0.4", False))
    compile = Setting(flag, "compile the network with torch.compile",
                      _RECIPE, _NOTHING, False, since=("0.2", False), local=True, to_encoder=True)
    locator_steps = Setting(count(0, 10**6), "steps for the coarse locator of large scans; 0 for none",
                            _RECIPE, _WEIGHTS, 3000, cpu=500, since=("0.2", 0))
    spacing = Setting(either(_AUTO, several(_POSITIVE, 3)), "voxel size in mm: superior (or a much coarser axis) first",
                      _RECIPE, _PATCHES, "auto", to_encoder=True)
    patch_size = Setting(either(_AUTO, several(count(1, 1024), 3)), "in voxels, in the order of spacing",
                         _RECIPE, _PATCHES, [64, 128, 128], cpu="auto")
    patch_voxels = Setting(_COUNT, "the most voxels in a patch whose size is 'auto'",
                           _RECIPE, _PATCHES, 64 * 128 * 128, cpu=32 * 48 * 32)
    own_slices = Setting(flag, "leave each scan's slices as they are, for patches of one slice",
                         _RECIPE, _PATCHES, False, since=("0.4", False))
    ct_window = Setting(either(_AUTO, limits), "the lowest and highest HU kept; 'auto' spans the organs",
                        _RECIPE, _PATCHES, "auto", since=("0.2", "auto"))
    background_logit = Setting(real(0, 20), "how far the untrained network leans to the background; 0 for not at all",
                               _RECIPE, _WEIGHTS, 0.0, cpu=4.0, since=("0.2", 0))
    checkpointing = Setting(flag, "recompute activations in the backward pass: less memory, more time",
                            _RECIPE, _NOTHING, False, since=("0.2", False), to_encoder=True)
    foreground_share = Setting(_SHARE, "the share of each batch that is centred on an organ",
                               _RECIPE, _PATCHES, 0.33, cpu=0.5)
    augment = Setting(real(0, 3), "multiplies every augmentation's probability except mirroring's",
                      _RECIPE, _PATCHES, 1.0, cpu=0.5)
    warp_prob = Setting(_SHARE, "the probability of a rotation, and of a scaling, before augment multiplies it",
                        _RECIPE, _PATCHES, 0.2, since=("0.4", 0.2))
    scale_range = Setting(several(real(0.25, 4), 2), "the smallest and the largest factor of that scaling",
                          _RECIPE, _PATCHES, [0.7, 1.4], since=("0.4", [0.7, 1.4]))
    in_plane = Setting(flag, "rotate and scale within the slices only",
                       _RECIPE, _PATCHES, False, since=("0.4", False))
    full_turn = Setting(_SHARE, "the share of rotations that take any angle within the slices, not up to 30°",
                        _RECIPE, _PATCHES, 0.0, since=("0.4", 0))
    shading = Setting(real(0, 2), "the strength of an MRI coil's uneven gain, given to half of the patches; 0 for none",
                      _RECIPE, _PATCHES, 0.0, since=("0.4", 0))
    warp_order = Setting(_ODD, "1 linear or 3 cubic rotation",
                         _RECIPE, _PATCHES, 3, cpu=1)
    augment_on_device = Setting(flag, "warp and augment on the GPU instead of in the workers; the warp is then linear",
                                _RECIPE, _PATCHES, False, since=("0.4", False))
    mirror_axes = Setting(either(none, several(word(*_AXES))),
                          "anatomical axes to mirror in training, unless a label has a side there",
                          _RECIPE, _PATCHES, list(_AXES), cpu=["left-right"])
    batch_dice = Setting(flag, "the Dice loss pools the batch; False gives each patch its own",
                         _RECIPE, _WEIGHTS, True, since=("0.4", True))
    set_aside = Setting(real(0, 0.5), "the share of training patients on which clean-up and mirroring are tried",
                        _RECIPE, _PATCHES, 0.0, since=("0.4", 0))
    monitor_batches = Setting(count(0, math.inf), "held-out batches scored after each epoch",
                              _RECIPE, _WEIGHTS, 50, cpu=4, not_in_study=_NO_TEST_PATIENT)
    val_interval = Setting(count(0, math.inf), "epochs between whole-scan validations; 0 for only at the end",
                           _RECIPE, _NOTHING, 0, not_in_study=_NO_TEST_PATIENT)
    num_workers = Setting(count(0, 256), "processes that cut patches, at most one a core",
                          _RECIPE, _NOTHING, 8, cpu=0, to_encoder=True)

    embed_width = Setting(count(2, 2**14), "channels of the embedding",
                          _NETWORK, _WEIGHTS, 192, cpu=32)
    width = Setting(either(_WIDTH, several(_WIDTH)), "channels of the first stage, or of each",
                    _NETWORK, _WEIGHTS, 192, cpu=32)
    parameter_ratio = Setting(real(0, 100), "if not 0, solve the widths for this multiple of transformer's size",
                              _NETWORK, _WEIGHTS, 0)
    heads = Setting(either(_WIDTH, several(_WIDTH)), "attention heads of the first stage, or of each",
                    _NETWORK, _WEIGHTS, 6, cpu=2)
    stages = Setting(either(_AUTO, count(2, 8)), "levels of the U",
                     _NETWORK, _WEIGHTS, 4, cpu="auto")
    depth = Setting(count(1, 64), "blocks in each stage",
                    _NETWORK, _WEIGHTS, 2)
    window = Setting(count(2, 16), "the side of an attention window",
                     _NETWORK, _WEIGHTS, 4)
    token_size = Setting(either(_AUTO, several(count(1, 16), 3)), "voxels to a token",
                         _NETWORK, _WEIGHTS, [2, 4, 4], cpu="auto")
    strides = Setting(either(_LEVELS, several(several(count(1, 2), 3))), "a triple a stage; 'auto' follows the spacing",
                      _NETWORK, _WEIGHTS, "fixed", since=("0.4", "fixed"))
    kernels = Setting(either(_LEVELS, several(several(_ODD, 3))), "a triple a stage; 'auto' follows the spacing",
                      _NETWORK, _WEIGHTS, "fixed", since=("0.4", "fixed"))
    layout = Setting(word("thesis", "planned", "compact"), "unet: the thesis's, nnU-Net's 'planned' or a 'compact' one",
                     _NETWORK, _WEIGHTS, "thesis", since=("0.4", "thesis"), optional=True)
    drop_path = Setting(real(0, 0.9), "the highest rate of stochastic depth",
                        _NETWORK, _WEIGHTS, 0.2, cpu=0.0)
    ablate = Setting(either(flag, module_names), "True removes the Transformer; a list of names removes those modules",
                     _NETWORK, _WEIGHTS, False, since=("0.3", False))

    search = Setting(word("fast", "located", "body", "exhaustive"), "fast, located, body or exhaustive: where to look",
                     _PREDICT, _MASKS, "located", since=("0.2", "exhaustive"))
    mirror = Setting(flag, "average predictions over the mirrorings that training used",
                     _PREDICT, _MASKS, True)
    overlap = Setting(real(0, 0.95), "the least overlap of neighbouring windows",
                      _PREDICT, _MASKS, 0.5)
    window_scale = Setting(real(1, 8), "a window may be this many patches long, so that fewer cover a scan",
                           _PREDICT, _MASKS, 1.0, since=("0.4", 1))
    largest_component = Setting(either(word("auto", "doubtful"), flag),
                                "keep one piece of each organ; 'auto' and 'doubtful' spare sure pieces",
                                _PREDICT, _MASKS, False, cpu="auto")

    slices = Setting(count(1, 1024), "2D networks: the slices that stand for each patch of a batch",
                     _SPECIAL, _PATCHES, optional=True)
    task = Setting(read_task, "swin_unetr: take the paper's settings for BTCV, or for Task01 to Task10",
                   _SPECIAL, _PATCHES)
    normalise = Setting(word("standard", "unit", "nonzero"),
                        "swin_unetr: 'unit' maps CT to 0..1; 'nonzero' standardises MRI without zeros",
                        _SPECIAL, _PATCHES)
    flip_prob = Setting(_SHARE, "swin_unetr: the probability of mirroring, for each axis",
                        _SPECIAL, _PATCHES)
    rotate_prob = Setting(_SHARE, "swin_unetr: the probability of a rotation",
                          _SPECIAL, _PATCHES)
    scale_intensity_prob = Setting(_SHARE, "swin_unetr: the probability of scaling the intensities",
                                   _SPECIAL, _PATCHES)
    shift_intensity_prob = Setting(_SHARE, "swin_unetr: the probability of shifting the intensities",
                                   _SPECIAL, _PATCHES)
    affine_prob = Setting(_SHARE, "swin_unetr: the probability of turning and stretching in the slice plane",
                          _SPECIAL, _PATCHES)
    encoder = Setting(bundle_name, "swin_unetr_pretrain: whose encoder to train, swin_unetr's or a thesis variant's",
                      _SPECIAL, _WEIGHTS, not_in_study="each arm pretrains its own. Remove it")
    cutout = Setting(real(0.01, 0.9), "swin_unetr_pretrain: the share of each view that is cut out",
                     _SPECIAL, _PATCHES)
    temperature = Setting(_POSITIVE, "swin_unetr_pretrain: of the contrastive loss",
                          _SPECIAL, _WEIGHTS)
    skips = Setting(flag, "swin_unetr_pretrain: inpaint from every level of the encoder, not only the deepest",
                    _SPECIAL, _WEIGHTS)

    ensemble = Setting(either(lambda one: [path(one)], several(path)), "more bundles to average",
                       _OUTPUT, _NOTHING, not_in_study=_STUDY_SETS_IT)  # a mask's stamp covers the members themselves
    runtime = Setting(word("auto", "torch", "openvino"), "auto, torch or openvino: what runs the network on a CPU",
                      _OUTPUT, _MASKS, "auto", not_in_study=_SAME_EVERYWHERE)
    precision = Setting(word("auto", "float32", "bfloat16", "int8"), "auto, float32, bfloat16 or int8, on a CPU",
                        _OUTPUT, _MASKS, "auto", not_in_study=_SAME_EVERYWHERE)
    format = Setting(word("nifti", "rtstruct", "seg"), "nifti or, for DICOM series, rtstruct or seg",
                     _OUTPUT, _NOTHING, "nifti")
    modality = Setting(several(modality_name), "segment only the DICOM series of these modalities: CT, MR or PET",
                       _OUTPUT, _NOTHING)
    description = Setting(patterns, "segment only the DICOM series whose description matches, such as '*pelvis*'",
                          _OUTPUT, _NOTHING)
    body_part = Setting(patterns, "segment only the DICOM series whose BodyPartExamined matches",
                        _OUTPUT, _NOTHING)
    status = Setting(path, "a JSON file that tells a script what became of each scan",
                     _OUTPUT, _NOTHING)
    probabilities = Setting(flag, "also save each class's probability, as <case>.probabilities.nii.gz",
                            _OUTPUT, _NOTHING, False)
    phase = Setting(lambda one: real(0)(str(one).rstrip("% ")), "which phase of a 4D DICOM series, such as 50",
                    _OUTPUT, _NOTHING)  # each phase is a case of its own
    organs = Setting(organ_names, "segment only these organs, as in prostate,urinary_bladder",
                     _OUTPUT, _MASKS, not_in_study="it scores every organ of its data")
    locator = Setting(path, "a coarse trained bundle that finds the organs, so that only their boxes are searched",
                      _OUTPUT, _MASKS, not_in_study="it would be part of the arm. Predict first, and give the masks")
    # fmt: on

    @property
    def epochs(self) -> int:
        """The trainer's ``max_epochs``. A limit in steps or minutes replaces the preset's length, not a given one."""
        if "max_epochs" in self.given or not (self.max_steps or self.max_minutes):
            return self.max_epochs
        return math.ceil(self.max_steps / self.steps_per_epoch) if self.max_steps else _ENDLESS


SETTINGS: dict[str, Setting[Any]] = {name: row for name, row in vars(Table).items() if isinstance(row, Setting)}
RUN, RECIPE, ARCHITECTURE, PREDICTION, SPECIAL, OUTPUT = (
    {name: row for name, row in SETTINGS.items() if row.group is group} for group in Group
)
PRESET = RECIPE | ARCHITECTURE | PREDICTION | SPECIAL
#: What a trained bundle's ``inference.json`` takes over from its training.
INHERITED = tuple(name for name, row in (PREDICTION | RECIPE).items() if _MASKS in row.affects)
#: Every setting that some stored run is too old to have, with the value that does what that run did.
ADDED = {name: row.since[1] for name, row in SETTINGS.items() if row.since}
SINCE_0_2 = {name: row.since[1] for name, row in SETTINGS.items() if row.since and row.since[0] == "0.2"}
PATHS = tuple(name for name, row in SETTINGS.items() if row.is_path)
#: The ids beside the settings that make a variant of ``MixerUNet``.
MIXING = ("mixer", "position", "norm")


def affecting(what: Affects) -> list[str]:
    return [name for name, row in SETTINGS.items() if (what in row.affects if what else not row.affects)]


def read_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The checked values, without those that are null."""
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
