"""Every setting: what it accepts, means and affects. Flags, study files and fingerprints all follow these models."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Flag
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from ..dataset.channels import read_channels
from ..dataset.tasks import read_task
from ..errors import VoxmixError, unknown
from . import readers
from .readers import count, either, flag, path, real, several, word


class Affects(Flag):
    """What another value of a setting changes, and so which stored results it outdates.

    ``WEIGHTS`` outdates a run, and ``MASKS`` its predictions. ``PATCHES`` is ``WEIGHTS`` for a setting that changes
    what the network is shown: a study reports it when its arms see other patches.
    """

    NOTHING = 0
    WEIGHTS = 1
    PATCHES = 3
    MASKS = 4


@dataclass(frozen=True)
class Setting:
    """What a field of the models below declares besides its type and its default.

    Attributes:
        read: turns the value as people write it into the field's type. See ``readers``.
        in_code: whether Python reads it. Otherwise it acts only through ``@name`` in a config.
        equal: whether it must be the same in all arms of a study.
        not_in_study: why a study cannot take it at all, and what to do instead.
        local: whether it says where or how this one run took place, so that the trained bundle forgets it.
        optional: whether a study's value for all arms passes over the bundles that lack it.
        to_encoder: whether a study hands an arm's value on to its self-supervised pretraining.
    """

    read: Callable[[Any], Any]
    affects: Affects
    help: str
    _: KW_ONLY
    in_code: bool = False
    equal: bool = False
    not_in_study: str = ""
    local: bool = False
    optional: bool = False
    to_encoder: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return BeforeValidator(self.read).__get_pydantic_core_schema__(source, handler)


Auto = Literal["auto"]
NOTHING, WEIGHTS, PATCHES, MASKS = Affects.NOTHING, Affects.WEIGHTS, Affects.PATCHES, Affects.MASKS
_COUNT, _POSITIVE, _SHARE, _AUTO, _SEED = count(1), real(0, above=True), real(0, 1), word("auto"), count(0, 2**32 - 1)
_PER_STAGE = either(count(1, 2**14), several(count(1, 2**14)))
_LEVELS, _ODD = word("fixed", "auto"), either(count(1, 1), count(3, 3))
_AXES = ["left-right", "anterior-posterior", "superior-inferior"]
_STUDY_SETS_IT, _NO_TEST_PATIENT = "the study sets it", "a run sees no test patient while it trains. Remove it"
_STUDY_SPLITS = "the study splits the patients. Use 'test' or 'folds'"
_SAME_EVERYWHERE = "a study scores with torch in float32, so that all machines agree. Remove it"
_NO_DICOM = "a study reads no DICOM. Give it to 'voxmix import-dicom'"
_ENDLESS = 10**7


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


# fmt: off
class RunSettings(_Frozen):
    """Where a run takes place, on which cases, and for how long."""

    dataset_dir: Annotated[Path | None, Setting(path, NOTHING,
        "the data set, or the scans to segment", local=True, not_in_study=_STUDY_SETS_IT)] = None
    output_dir: Annotated[Path, Setting(path, NOTHING,
        "where the result goes", local=True, not_in_study=_STUDY_SETS_IT)] = Path()
    cache_dir: Annotated[Path | None, Setting(path, NOTHING,
        "where prepared cases are kept (default: $VOXMIX_CACHE or ~/.cache/voxmix)",
        local=True, equal=True, to_encoder=True)] = None
    fold: Annotated[int | str, Setting(either(count(0, 9999), word("all", "each")), WEIGHTS,
        "the fold to hold out; 'all' trains on everything; 'each' trains every fold, for an ensemble",
        not_in_study=_STUDY_SPLITS)] = 0
    splits: Annotated[Path | None, Setting(path, NOTHING,  # the fingerprint has the training cases that it gives
        "your own folds: nnU-Net's splits_final.json, or a cases.csv with a fold column",
        local=True, not_in_study=_STUDY_SPLITS)] = None
    seed: Annotated[int, Setting(_SEED, PATCHES,
        "seeds the initial weights and the patches", not_in_study="each run gets its own. Use 'seeds'")] = 0
    weights_seed: Annotated[int | None, Setting(_SEED, WEIGHTS,
        "draw each layer's weights by itself, from seed and this number")] = None
    max_minutes: Annotated[float | None, Setting(_POSITIVE, WEIGHTS,
        "time for the whole command, or each fold; replaces the preset's length",
        local=True, not_in_study="it would give faster arms more steps. Use max_steps")] = None
    max_steps: Annotated[int | None, Setting(_COUNT, PATCHES,
        "optimiser steps; replaces the preset's length", local=True, equal=True, to_encoder=True)] = None
    memory_gb: Annotated[float | None, Setting(real(0.25, 1024), NOTHING,  # the fingerprint has what it leads to
        "preset auto: the memory that a training step may take (default: the GPU's)", local=True, equal=True)] = None
    dry_run: Annotated[bool, Setting(flag, NOTHING,
        "print the recipe with its reasons, memory and time, and do not train",
        local=True, not_in_study="pass --dry_run to the command")] = False
    pretrained: Annotated[Path | None, Setting(path, WEIGHTS,
        "a trained bundle to start from, by name or folder, or a Swin encoder's file",
        local=True, not_in_study="its data must be checked against the test patients. Use 'pretraining'")] = None
    unlabelled: Annotated[Path | None, Setting(path, PATCHES,
        "scans without labels to learn from as well; with pretrained, the scans of a new site to adapt to",
        local=True, not_in_study="it is given directly in an arm, as 'unlabelled: SCANS'")] = None
    freeze_encoder: Annotated[bool, Setting(flag, WEIGHTS,
        "with pretrained, train only the decoder and the heads", local=True)] = False
    keep_plan: Annotated[bool, Setting(flag, WEIGHTS,
        "use the trained or pretrained bundle's plan instead of making a new one", local=True)] = False
    keep: Annotated[str, Setting(word("last", "best"), WEIGHTS,
        "the weights to publish: 'last', or 'best' by held-out Dice",
        not_in_study="it would choose weights on the test patients. Remove it")] = "last"
    repair: Annotated[str | None, Setting(word("copy_header", "resample", "by_index", "by_direction"), WEIGHTS,
        "for labels on another grid: copy_header, resample, by_index or by_direction; for channels, resample",
        local=True, equal=True)] = None
    checkpoint_minutes: Annotated[float, Setting(real(0), NOTHING, "time between checkpoints", to_encoder=True)] = 5
    tolerance_mm: Annotated[float, Setting(real(0), MASKS, "the tolerance of surface Dice", equal=True)] = 2
    overwrite: Annotated[bool, Setting(flag, NOTHING,
        "replace what is in output_dir", local=True, not_in_study=_STUDY_SETS_IT)] = False
    keep_old: Annotated[bool, Setting(flag, NOTHING,
        "go on with the run in output_dir although the code or the config has changed since",
        local=True, not_in_study="pass --keep_old to the command")] = False


class RecipeSettings(_Frozen):
    """How to train. The defaults here and in the next two models are those of the thesis's ``transformer``."""

    max_epochs: Annotated[int, Setting(_COUNT, PATCHES, "the length of training", equal=True, to_encoder=True)] = 500
    steps_per_epoch: Annotated[int, Setting(_COUNT, PATCHES,
        "optimiser steps in an epoch", equal=True, to_encoder=True)] = 250
    batch_size: Annotated[int, Setting(count(1, 4096), PATCHES,
        "patches in a step, over all ranks together", equal=True)] = 4
    muon: Annotated[bool, Setting(flag, WEIGHTS,
        "use Muon, which learns more in a short run, in place of AdamW or SGD")] = False
    learning_rate: Annotated[float, Setting(_POSITIVE, WEIGHTS, "the highest learning rate")] = 1e-5
    weight_decay: Annotated[float, Setting(real(0), WEIGHTS, "on every parameter")] = 3e-5
    momentum: Annotated[float, Setting(real(0, 0.9999), WEIGHTS, "SGD's momentum, or AdamW's first beta")] = 0.9
    beta2: Annotated[float, Setting(real(0, 0.9999), WEIGHTS, "AdamW's second beta", optional=True)] = 0.999
    warmup: Annotated[float, Setting(_SHARE, WEIGHTS, "the share of the run over which the rate rises")] = 0.0
    decay_per_epoch: Annotated[bool, Setting(flag, WEIGHTS,
        "lower the rate once an epoch instead of every step")] = True
    clip_norm: Annotated[float, Setting(_POSITIVE, WEIGHTS, "the largest L2 norm of the gradients")] = 12.0
    amp: Annotated[bool, Setting(flag, WEIGHTS | MASKS, "mixed precision, on CUDA", to_encoder=True)] = True
    amp_dtype: Annotated[str, Setting(word("float16", "bfloat16"), WEIGHTS | MASKS,
        "the short type of mixed precision: float16 or bfloat16", to_encoder=True)] = "float16"
    cpu_bfloat16: Annotated[bool, Setting(flag, WEIGHTS,
        "train in mixed precision on a processor that has bfloat16")] = False
    compile: Annotated[bool, Setting(flag, NOTHING,
        "compile the network with torch.compile", in_code=True, local=True, to_encoder=True)] = False
    locator_steps: Annotated[int, Setting(count(0, 10**6), WEIGHTS,
        "steps for the coarse locator of large scans; 0 for none", in_code=True)] = 3000
    spacing: Annotated[list[float] | Auto, Setting(either(_AUTO, several(_POSITIVE, 3)), PATCHES,
        "voxel size in mm: superior, anterior, right", in_code=True, to_encoder=True)] = "auto"
    patch_size: Annotated[list[int] | Auto, Setting(either(_AUTO, several(count(1, 1024), 3)), PATCHES,
        "in voxels, in the order of spacing", in_code=True)] = [64, 128, 128]
    patch_voxels: Annotated[int, Setting(_COUNT, PATCHES,
        "the most voxels in a patch whose size is 'auto'", in_code=True)] = 64 * 128 * 128
    own_slices: Annotated[bool, Setting(flag, PATCHES,
        "leave each scan's slices as they are, for patches of one slice", in_code=True)] = False
    ct_window: Annotated[list[float] | Auto, Setting(either(_AUTO, readers.limits), PATCHES,
        "the lowest and highest HU kept; 'auto' spans the organs", in_code=True)] = "auto"
    suv_scale: Annotated[bool, Setting(flag, PATCHES,
        "give PET in SUV one scale for all scans, instead of standardising each", in_code=True)] = False
    background_logit: Annotated[float, Setting(real(0, 20), WEIGHTS,
        "how far the untrained network leans to the background; 0 for not at all", in_code=True)] = 0.0
    checkpointing: Annotated[bool, Setting(flag, NOTHING,
        "recompute activations in the backward pass: less memory, more time", to_encoder=True)] = False
    foreground_share: Annotated[float, Setting(_SHARE, PATCHES,
        "the share of each batch that is centred on an organ")] = 0.33
    augment: Annotated[float, Setting(real(0, 3), PATCHES,
        "multiplies every augmentation's probability except mirroring's")] = 1.0
    warp_prob: Annotated[float, Setting(_SHARE, PATCHES,
        "the probability of a rotation, and of a scaling, before augment multiplies it")] = 0.2
    scale_range: Annotated[list[float], Setting(several(real(0.25, 4), 2), PATCHES,
        "the smallest and the largest factor of that scaling")] = [0.7, 1.4]
    in_plane: Annotated[bool, Setting(flag, PATCHES, "rotate and scale within the slices only")] = False
    full_turn: Annotated[float, Setting(_SHARE, PATCHES,
        "the share of rotations that take any angle within the slices, not up to 30°")] = 0.0
    shading: Annotated[float, Setting(real(0, 2), PATCHES,
        "the strength of an MRI coil's uneven gain, given to half of the patches; 0 for none")] = 0.0
    local_shading: Annotated[bool, Setting(flag, PATCHES,
        "that gain varies over short distances, as near a surface coil")] = False
    appearance: Annotated[float, Setting(_SHARE, PATCHES,
        "the share of patches that get another MRI protocol's contrast and texture")] = 0.0
    foreign_bodies: Annotated[float, Setting(_SHARE, PATCHES,
        "the share of patches whose background gets a round object, such as a coil's balloon")] = 0.0
    warp_order: Annotated[int, Setting(_ODD, PATCHES, "1 linear or 3 cubic rotation")] = 3
    augment_on_device: Annotated[bool, Setting(flag, PATCHES,
        "warp and augment on the GPU instead of in the workers; the warp is then linear")] = False
    mirror_axes: Annotated[list[str], Setting(either(readers.none, several(word(*_AXES))), PATCHES,
        "anatomical axes to mirror in training, unless a label has a side there", in_code=True)] = _AXES
    batch_dice: Annotated[bool, Setting(flag, WEIGHTS,
        "the Dice loss pools the batch; False gives each patch its own")] = True
    fill_ignored: Annotated[bool, Setting(flag, PATCHES,
        "learn what scribbles and the ignore label leave open from the network's own masks", in_code=True)] = False
    set_aside: Annotated[float, Setting(real(0, 0.5), PATCHES,
        "the share of training patients on which clean-up and mirroring are tried", in_code=True)] = 0.0
    monitor_batches: Annotated[int, Setting(count(0, math.inf), WEIGHTS,
        "held-out batches scored after each epoch", not_in_study=_NO_TEST_PATIENT)] = 50
    val_interval: Annotated[int, Setting(count(0, math.inf), NOTHING,
        "epochs between whole-scan validations; 0 for only at the end", not_in_study=_NO_TEST_PATIENT)] = 0
    num_workers: Annotated[int, Setting(count(0, 256), NOTHING,
        "processes that cut patches, at most one a core", to_encoder=True)] = 8


class NetworkSettings(_Frozen):
    """The architecture. Each bundle has only those that its network takes."""

    embed_width: Annotated[int, Setting(count(2, 2**14), WEIGHTS, "channels of the embedding")] = 192
    width: Annotated[int | list[int], Setting(_PER_STAGE, WEIGHTS, "channels of the first stage, or of each")] = 192
    parameter_ratio: Annotated[float, Setting(real(0, 100), WEIGHTS,
        "if not 0, solve the widths for this multiple of transformer's size", in_code=True)] = 0
    heads: Annotated[int | list[int], Setting(_PER_STAGE, WEIGHTS,
        "attention heads of the first stage, or of each")] = 6
    stages: Annotated[int | Auto, Setting(either(_AUTO, count(2, 8)), WEIGHTS, "levels of the U")] = 4
    depth: Annotated[int, Setting(count(1, 64), WEIGHTS, "blocks in each stage")] = 2
    window: Annotated[int, Setting(count(2, 16), WEIGHTS, "the side of an attention window")] = 4
    token_size: Annotated[list[int] | Auto, Setting(either(_AUTO, several(count(1, 16), 3)), WEIGHTS,
        "voxels to a token")] = [2, 4, 4]
    strides: Annotated[list[list[int]] | str, Setting(either(_LEVELS, several(several(count(1, 2), 3))), WEIGHTS,
        "a triple a stage; 'auto' follows the spacing")] = "fixed"
    kernels: Annotated[list[list[int]] | str, Setting(either(_LEVELS, several(several(_ODD, 3))), WEIGHTS,
        "a triple a stage; 'auto' follows the spacing")] = "fixed"
    layout: Annotated[str, Setting(word("thesis", "planned", "compact"), WEIGHTS,
        "unet: the thesis's, nnU-Net's 'planned' or a 'compact' one")] = "thesis"
    drop_path: Annotated[float, Setting(real(0, 0.9), WEIGHTS, "the highest rate of stochastic depth")] = 0.2
    ablate: Annotated[bool | list[str], Setting(either(flag, readers.module_names), WEIGHTS,
        "True removes the Transformer; a list of names removes those modules", in_code=True)] = False


class PredictionSettings(_Frozen):
    """How a scan is covered, and its mask cleaned."""

    search: Annotated[str, Setting(word("fast", "located", "body", "exhaustive"), MASKS,
        "fast, located, body or exhaustive: where to look")] = "located"
    mirror: Annotated[bool, Setting(flag, MASKS, "average predictions over the mirrorings that training used")] = True
    overlap: Annotated[float, Setting(real(0, 0.95), MASKS, "the least overlap of neighbouring windows")] = 0.5
    window_scale: Annotated[float, Setting(real(1, 8), MASKS,
        "a window may be this many patches long, so that fewer cover a scan")] = 1.0
    largest_component: Annotated[bool | str, Setting(either(word("auto", "doubtful"), flag, readers.flags_as_text),
        MASKS, "keep one piece of each label; 'auto' spares lesions; by label: liver=True,tumour=False")] = False


class SpecialSettings(_Frozen):
    """Those that only some bundles have. Their rows in ``zoo`` give the values."""

    slices: Annotated[int, Setting(count(1, 1024), PATCHES,
        "2D networks: the slices that stand for each patch of a batch", optional=True)] = 1
    task: Annotated[str | None, Setting(read_task, PATCHES,
        "swin_unetr: take the paper's settings for BTCV, or for Task01 to Task10", in_code=True)] = None
    normalise: Annotated[str, Setting(word("standard", "unit", "nonzero"), PATCHES,
        "'unit' maps CT to 0..1; 'nonzero' standardises MRI without zeros", in_code=True)] = "standard"
    flip_prob: Annotated[float, Setting(_SHARE, PATCHES, "swin_unetr: the probability of mirroring, for each axis")] = 0
    rotate_prob: Annotated[float, Setting(_SHARE, PATCHES, "swin_unetr: the probability of a rotation")] = 0
    scale_intensity_prob: Annotated[float, Setting(_SHARE, PATCHES,
        "swin_unetr: the probability of scaling the intensities")] = 0
    shift_intensity_prob: Annotated[float, Setting(_SHARE, PATCHES,
        "swin_unetr: the probability of shifting the intensities")] = 0
    affine_prob: Annotated[float, Setting(_SHARE, PATCHES,
        "swin_unetr: the probability of turning and stretching in the slice plane")] = 0
    encoder: Annotated[str, Setting(readers.bundle_name, WEIGHTS,
        "swin_unetr_pretrain: whose encoder to train, swin_unetr's or a thesis variant's",
        not_in_study="each arm pretrains its own. Remove it")] = ""
    cutout: Annotated[float, Setting(real(0.01, 0.9), PATCHES,
        "swin_unetr_pretrain: the share of each view that is cut out")] = 0.3
    temperature: Annotated[float, Setting(_POSITIVE, WEIGHTS, "swin_unetr_pretrain: of the contrastive loss")] = 0.5
    skips: Annotated[bool, Setting(flag, WEIGHTS,
        "swin_unetr_pretrain: inpaint from every level of the encoder, not only the deepest")] = False


class OutputSettings(_Frozen):
    """Those that only ``inference.json`` has."""

    ensemble: Annotated[list[Path] | None, Setting(readers.paths, NOTHING,  # a mask's stamp has the members themselves
        "more bundles to average", not_in_study=_STUDY_SETS_IT)] = None
    runtime: Annotated[str, Setting(word("auto", "torch", "openvino"), MASKS,
        "auto, torch or openvino: what runs the network on a CPU", not_in_study=_SAME_EVERYWHERE)] = "auto"
    precision: Annotated[str, Setting(word("auto", "float32", "bfloat16", "int8"), MASKS,
        "auto, float32, bfloat16 or int8, on a CPU", not_in_study=_SAME_EVERYWHERE)] = "auto"
    format: Annotated[str, Setting(word("nifti", "rtstruct", "seg"), NOTHING,
        "nifti or, for DICOM series, rtstruct or seg")] = "nifti"
    template: Annotated[Path | None, Setting(path, NOTHING,  # a DICOM file's stamp has its content
        "your names, colours, types and codes for RTSTRUCT and SEG", not_in_study="it writes no DICOM")] = None
    modality: Annotated[list[str] | None, Setting(several(readers.modality), NOTHING,
        "segment only the DICOM series of these modalities: CT, MR or PET")] = None
    description: Annotated[list[str] | None, Setting(readers.patterns, NOTHING,
        "segment only the DICOM series whose description matches, such as '*pelvis*'")] = None
    body_part: Annotated[list[str] | None, Setting(readers.patterns, NOTHING,
        "segment only the DICOM series whose BodyPartExamined matches")] = None
    channels: Annotated[list[str] | None, Setting(read_channels, MASKS,
        "each channel's DICOM series, as in import-dicom (default: the bundle's)", not_in_study=_NO_DICOM)] = None
    grid: Annotated[str | None, Setting(str, MASKS,
        "the channel whose DICOM series gets the contours (default: the bundle's)", not_in_study=_NO_DICOM)] = None
    pet_units: Annotated[str | None, Setting(word("suv", "stored"), MASKS,
        "read DICOM PET as 'suv', or as it is 'stored' (default: as in training)", not_in_study=_NO_DICOM)] = None
    status: Annotated[Path | None, Setting(path, NOTHING,
        "a JSON file that tells a script what became of each scan")] = None
    probabilities: Annotated[bool, Setting(flag, NOTHING,
        "also save each class's probability, as <case>.probabilities.nii.gz")] = False
    phase: Annotated[float | None, Setting(readers.percentage, NOTHING,  # each phase is a case of its own
        "which phase of a 4D DICOM series, such as 50")] = None
    organs: Annotated[list[str] | None, Setting(readers.organ_names, MASKS,
        "segment only these organs, as in prostate,urinary_bladder",
        not_in_study="it scores every organ of its data")] = None
    locator: Annotated[Path | None, Setting(path, MASKS,
        "a coarse trained bundle that finds the organs, so that only their boxes are searched",
        not_in_study="it would be part of the arm. Predict first, and give the masks")] = None
# fmt: on


class Settings(RunSettings, RecipeSettings, NetworkSettings, PredictionSettings, SpecialSettings, OutputSettings):
    """The checked settings of one run. One that its bundle lacks has its default, and is not among :attr:`values`.

    Attributes:
        given: those that the user has set, by a flag, an overlay or an edit.
    """

    bundle_root: Path = Path()
    preset: str = ""
    given: frozenset[str] = frozenset()

    @property
    def values(self) -> dict[str, Any]:
        """Each setting that the bundle has and that is not null."""
        return {name: getattr(self, name) for name in SETTINGS if name in self.model_fields_set}

    @property
    def epochs(self) -> int:
        """The trainer's ``max_epochs``. A limit in steps or minutes replaces the preset's length, not a given one."""
        if "max_epochs" in self.given or not (self.max_steps or self.max_minutes):
            return self.max_epochs
        return math.ceil(self.max_steps / self.steps_per_epoch) if self.max_steps else _ENDLESS

    def changed(self, **values: Any) -> "Settings":
        return self.model_copy(update=values)


def _rows(model: type[BaseModel]) -> dict[str, Setting]:
    return {name: field.metadata[0] for name, field in model.model_fields.items()}


RUN, RECIPE, ARCHITECTURE = _rows(RunSettings), _rows(RecipeSettings), _rows(NetworkSettings)
PREDICTION, SPECIAL, OUTPUT = _rows(PredictionSettings), _rows(SpecialSettings), _rows(OutputSettings)
#: The settings that a preset gives values to.
PRESET = RECIPE | ARCHITECTURE | PREDICTION | SPECIAL
SETTINGS = RUN | PRESET | OUTPUT
DEFAULTS = {name: Settings.model_fields[name].default for name in SETTINGS}
#: What a trained bundle's ``inference.json`` takes over from its training.
INHERITED = tuple(name for name, row in (PREDICTION | RECIPE).items() if MASKS in row.affects)
PATHS = tuple(name for name, row in SETTINGS.items() if row.read is path)
#: The ids beside the settings that make a variant of ``MixerUNet``.
MIXING = ("mixer", "position", "norm")


def affecting(what: Affects) -> list[str]:
    return [name for name, row in SETTINGS.items() if (what in row.affects if what else not row.affects)]


def is_null(value: Any) -> bool:
    """MONAI's command line hands ``null`` over as text."""
    return value is None or (isinstance(value, str) and value == "null")


def read_settings(values: Mapping[str, Any], **context: Any) -> Settings:
    """Check ``values``, of which the null ones are left out. ``context`` are the other fields of :class:`Settings`."""
    for name in values.keys() - SETTINGS.keys():
        raise unknown("setting", name, SETTINGS)
    try:
        return Settings(**{name: value for name, value in values.items() if not is_null(value)}, **context)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        raise VoxmixError(f"the setting {name} is {values[name]!r}. It must be {fault['ctx']['error']}.") from None
