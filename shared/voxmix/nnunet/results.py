"""Reading nnU-Net's results: finding one model in a folder or a zip, and giving its weights voxmix's names.

A checkpoint's pickle is never run.
"""

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import VoxmixError, some
from ..nets.unets.nnunet import PlannedUNet
from ..util.console import say
from ..util.files import read_json
from ..util.weights import load_tensors

MAX_UNPACKED_BYTES = 8 * 2**30
#: How deep a file of interest may lie: results/data set/model/fold/validation/summary.json, in one more folder.
_DEPTH = 7
_FOLD = re.compile(r"fold_(\d+|all)")
#: A checkpoint's log holds NumPy's numbers, under the module names of NumPy 1 or 2.
_SCALAR = np.float64(0).__reduce__()[0]
_ALLOWED: list[Any] = [np.dtype, *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core"))]
_ALLOWED += [type(np.dtype(kind)) for kind in ("float16", "float32", "float64", "int32", "int64", "bool")]
#: The trainers that come with nnU-Net and build the network of the plans.
_STOCK = re.compile(
    r"nnUNetTrainer(_?(\d+ep(ochs?)?|NoMirroring|onlyMirror01|NoDA|DA5|(DA)?SegOrd0|ord0|noDummy2DDA|warmup|CosAnneal"
    r"|(Vanilla)?Ada[mn](\den\d)?|(Dice|CE|TopK10)+Loss(LS01|_noSmooth)?|NoDeepSupervision"
    r"|probabilisticOversampling(_\d+)?))*",
    re.I,
)
#: Names under which the weights appear a second time.
_ALIASES = re.compile(r"^decoder\.encoder\.|\.all_modules\.")


@dataclass(frozen=True)
class Results:
    """The files of a folder or a zip, by their paths in it. ``fetch`` gives one on disk."""

    source: Path
    names: Collection[PurePosixPath]
    fetch: Callable[[PurePosixPath], Path]

    def json(self, name: PurePosixPath) -> Any:
        """A JSON file's content, or ``None`` if there is no such file."""
        return read_json(self.fetch(name)) if name in self.names else None

    def models(self, configuration: str | None = None) -> list[PurePosixPath]:
        """The folders with ``plans.json``. ``configuration`` chooses among them by its whole name or its end."""
        models = sorted({name.parents[1] for name in self.names if _FOLD.fullmatch(name.parent.name)})
        if any(folder / "plans.pkl" in self.names for folder in models):
            raise VoxmixError(f"{self.source}: is a model of nnU-Net v1. Only those of v2 can be imported.")
        if not (models := [folder for folder in models if folder / "plans.json" in self.names]):
            raise VoxmixError(
                f"{self.source}: holds no model of nnU-Net v2. Give the folder with plans.json, dataset.json and "
                "fold_0, or the zip from nnUNetv2_export_model_to_zip."
            )
        full = {folder: (self.source.resolve() / folder).as_posix() for folder in models}
        ending = re.compile(rf".*(/|__){re.escape((configuration or '').strip('/'))}", re.I)
        return [folder for folder in models if not configuration or ending.fullmatch(full[folder])]

    def model(self, configuration: str | None) -> PurePosixPath:
        """The only one of :meth:`models`."""
        if len(chosen := self.models(configuration)) != 1:
            names = (folder.as_posix() if folder.name else self.source.name for folder in chosen or self.models())
            cause = f"holds {len(chosen)} models" if chosen else f"has no configuration {configuration}"
            raise VoxmixError(
                f"{self.source}: {cause}. Pass one of these, or its end, as --configuration: {some(names, 10)}."
            )
        return chosen[0]

    def checkpoints(self, model: PurePosixPath, folds: Sequence[str], file: str) -> dict[str, PurePosixPath]:
        """Each fold's checkpoint. Without ``folds``, those of the numbered folds, or else that of ``fold_all``."""
        in_folds = [name for name in self.names if name.parent.parent == model and _FOLD.fullmatch(name.parent.name)]
        numbers = {name.parent.name.removeprefix("fold_") for name in in_folds}
        present = sorted(numbers, key=lambda number: (len(number), number))
        files = {fold: model / f"fold_{fold}" / file for fold in present}
        ready = [fold for fold in present if files[fold] in in_folds]
        wanted = list(dict.fromkeys(folds)) or [fold for fold in ready if fold != "all"] or ready or present
        for fold in wanted:
            if fold not in present:
                raise VoxmixError(
                    f"{self.source / model}: has no fold {fold}. Choose --folds from {some(present, 10)}."
                )
            if fold not in ready:
                others = sorted(
                    name.name for name in in_folds if name.parent == files[fold].parent and name.suffix == ".pth"
                )
                remedy = f"Finish its training, or pass --checkpoint {others[0]}." if others else "Restore it."
                raise VoxmixError(f"{self.source / files[fold]}: no such file. {remedy}")
        if not folds and (unfinished := [fold for fold in present if fold not in ready]):
            say(f"warning: fold {some(unfinished)} has no {file}, and is left out.")
        return {fold: files[fold] for fold in wanted}

    def validation_cases(self, checkpoint: PurePosixPath) -> set[str]:
        """The names of the files that a fold was validated on, as far as nnU-Net has noted them."""
        summary = self.json(checkpoint.parent / "validation" / "summary.json")
        if checkpoint.parent.name == "fold_all" or not isinstance(summary, dict):
            return set()
        return {re.split(r"[/\\]", str(case.get("reference_file")))[-1] for case in summary.get("metric_per_case", ())}

    def postprocessing(self, model: PurePosixPath, folds: Collection[str]) -> PurePosixPath | None:
        """The ``postprocessing.json`` that was found for these folds, or else for the most."""
        steps = [name for name in self.names if model in (name.parent, name.parent.parent)]
        steps = [name for name in steps if name.stem == "postprocessing"]
        readable = sorted(name for name in steps if name.suffix == ".json")
        if steps and not readable:
            say(
                f"warning: {self.source / steps[0]} is a pickle, which is never read, so the post-processing is left "
                "out. Put nnU-Net's postprocessing.json beside it."
            )
        exact = "crossval_results_folds_" + "_".join(folds)
        return max(readable, key=lambda name: (name.parent.name == exact, len(name.parent.name)), default=None)


@contextmanager
def open_results(source: Path) -> Iterator[Results]:
    """Open a folder or a zip. Errors name a zip's files by their place in it, not by their unpacked copies."""
    if source.is_dir():
        paths = (path for depth in range(_DEPTH) for path in source.glob("*/" * depth + "*.*"))
        names = {PurePosixPath(path.relative_to(source).as_posix()) for path in paths}
        yield Results(source, _visible(names), lambda name: source / name)
        return
    if not zipfile.is_zipfile(source):
        cause = "is neither a folder nor a whole zip" if source.exists() else "no such folder or file"
        raise VoxmixError(f"{source}: {cause}. Give the folder with plans.json, dataset.json and fold_0, or its zip.")
    with tempfile.TemporaryDirectory() as temporary:
        try:
            with zipfile.ZipFile(source) as archive:
                members = {PurePosixPath(member.filename.replace("\\", "/")): member for member in archive.infolist()}

                def fetch(name: PurePosixPath) -> Path:
                    if members[name].flag_bits & 1:
                        raise zipfile.BadZipFile("it has a password")
                    if members[name].file_size > MAX_UNPACKED_BYTES:
                        raise VoxmixError(f"{source / name}: is past the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
                    path = Path(temporary, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(members[name]) as packed, path.open("wb") as stream:
                        shutil.copyfileobj(packed, stream)
                    return path

                yield Results(source, _visible(members), fetch)
        except (zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
            raise VoxmixError(f"{source}: cannot be unpacked ({error}). Download it again, or unzip it.") from None
        except VoxmixError as error:
            raise VoxmixError(str(error).replace(temporary, str(source))) from None


def _visible(names: Collection[PurePosixPath]) -> set[PurePosixPath]:
    """Without what macOS adds, and without a path that leads out of the folder."""
    return {name for name in names if not any(re.match(r"[./]|__MACOSX|.:", part) for part in name.parts)}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: Mapping[str, Tensor]
    trainer: str
    configuration: str
    mirrored: tuple[int, ...]
    epochs: int

    @property
    def has_stock_trainer(self) -> bool:
        return bool(_STOCK.fullmatch(self.trainer))

    def state_for(self, network: PlannedUNet, residual: bool) -> dict[str, Tensor]:
        """The state dict of ``network``, which may be on the meta device."""
        theirs = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in self.weights.items()}
        theirs = {name: tensor for name, tensor in theirs.items() if not _ALIASES.search(name)}
        state, faults = {}, []
        for name, wanted in network.state_dict().items():
            their_key = their_name(name, residual, network)
            is_conv_bias = name.endswith(".bias") and ".norm." not in name  # a network without conv_bias has none
            weight = theirs.pop(their_key, torch.zeros(wanted.shape) if is_conv_bias else None)
            weight = weight[:, :, None] if isinstance(weight, Tensor) and weight.ndim == 4 else weight
            if isinstance(weight, Tensor) and weight.shape == wanted.shape:
                state[name] = weight.float().contiguous()
            else:
                faults.append(their_key)
        if faults := [*faults, *theirs]:
            raise VoxmixError(
                f"{self.path}: its weights do not fit the network of plans.json and dataset.json ({some(faults, 3)}). "
                f"If its trainer, {self.trainer}, builds a network of its own, that cannot be imported."
            )
        if broken := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
            raise VoxmixError(f"{self.path}: its weights are not finite in {some(broken, 3)}. Use another checkpoint.")
        return state


def their_name(name: str, residual: bool, network: PlannedUNet) -> str:
    """nnU-Net's name for a weight of ``network``."""
    rules: dict[str, Any] = {
        r"^decoder\.(\d+)\.up": r"decoder.transpconvs.\1",
        r"^decoder\.(\d+)\.blocks": r"decoder.stages.\1.convs",
        r"^heads\.(\d+)": lambda match: f"decoder.seg_layers.{len(network.heads) - 1 - int(match[1])}",
    }
    if residual:
        block: Any = network.get_submodule(name.partition(".project")[0]) if ".project" in name else None
        pooled = block is not None and not isinstance(block.pool, torch.nn.Identity)
        rules[r"^encoder\.0\.0"] = "encoder.stem.convs.0"
        rules[r"^encoder\.(\d+)\.(\d+)"] = lambda m: f"encoder.stages.{m[1]}.blocks.{int(m[2]) - (m[1] == '0')}"
        rules |= {"first": "conv1", "second": "conv2", "project": f"skip.{int(pooled)}"}
    else:
        rules[r"^encoder\.(\d+)"] = r"encoder.stages.\1.0.convs"
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def read_checkpoint(path: Path) -> Checkpoint:
    with torch.serialization.safe_globals(_ALLOWED):
        foreign: list[str] = []
        with suppress(Exception):  # loading says what is wrong with a damaged file
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if foreign:
            raise VoxmixError(
                f"{path}: holds {some(sorted(foreign))}, which could run code and is never loaded. If you trust the "
                "file, save it again with only network_weights, trainer_name, init_args and the mirroring axes."
            )
        content = load_tensors(path)
    try:
        return Checkpoint(
            path,
            dict(content["network_weights"]),
            str(content["trainer_name"]),
            str(content["init_args"]["configuration"]),
            tuple(map(int, content.get("inference_allowed_mirroring_axes") or ())),
            int(content.get("current_epoch", 0)),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise VoxmixError(f"{path}: is not a checkpoint of nnU-Net v2 ({error!r}). Choose another.") from None
