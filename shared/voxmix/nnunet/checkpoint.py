"""Reading one of nnU-Net's checkpoints without running its pickle, and giving its weights our names."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import VoxmixError, some
from ..nets.unets.nnunet import PlannedUNet
from ..util.weights import load_tensors

#: Its log holds NumPy's numbers, under the module names of NumPy 1 or 2.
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
        theirs = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): one for name, one in self.weights.items()}
        theirs = {name: one for name, one in theirs.items() if not _ALIASES.search(name)}
        state, faults = {}, []
        for name, wanted in network.state_dict().items():
            own = their_name(name, residual, network)
            # Without conv_bias there is none.
            found = theirs.pop(
                own, torch.zeros(wanted.shape) if name.endswith(".bias") and ".norm." not in name else None
            )
            found = found[:, :, None] if isinstance(found, Tensor) and found.ndim == 4 else found
            if isinstance(found, Tensor) and found.shape == wanted.shape:
                state[name] = found.float().contiguous()
            else:
                faults.append(own)
        if faults := [*faults, *theirs]:
            raise VoxmixError(
                f"{self.path}: its weights do not fit the network of plans.json and dataset.json ({some(faults, 3)}). "
                f"If its trainer, {self.trainer}, builds a network of its own, that cannot be imported."
            )
        if broken := [name for name, one in state.items() if not one.isfinite().all()]:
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
        rules[r"^encoder\.(\d+)\.(\d+)"] = lambda at: f"encoder.stages.{at[1]}.blocks.{int(at[2]) - (at[1] == '0')}"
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
