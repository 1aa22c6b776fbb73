"""The one way from a scan to its mask, for the command, Python, validation, ensembles and studies.

A predictor is made of a config's ``preprocessing``, ``inferer`` and ``postprocessing``, and every setting acts through
those. MONAI Deploy and MONAI Label call the same three parts in the same order.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from monai.networks import eval_mode
from monai.transforms import Compose, SaveImaged
from torch import Tensor, nn

from ..bundle.catalog import WEIGHTS, untrained
from ..bundle.record import RECORD, read_record
from ..config.checks import check_config
from ..config.settings import Settings, read_settings
from ..config.tree import part, target
from ..config.workflow import Config, Workflow, as_ids
from ..errors import VoxmixError
from ..image.top_k import too_large
from ..transforms.prepare import require_axes
from ..util.weights import load_weights
from .postprocess import ToScanGridd
from .search import Search
from .windows import SlidingWindows

Item = Mapping[str, Any]


@dataclass(frozen=True)
class Predictor:
    """Calling it takes a data list's item to one whose ``pred`` is the mask, on the scan's own grid."""

    network: Any
    preprocessing: Callable[[Item], Item]
    inferer: Any
    postprocessing: Callable[[Item], Item]
    device: str | torch.device = "cpu"
    amp: bool = True
    amp_dtype: str = "float16"
    compile: bool = False

    def __post_init__(self) -> None:
        if self.compile:
            # In place, so the weights keep their names. The compiler fails on the padding of sizes that vary.
            self.network.compile(dynamic=False)

    def __call__(self, item: Item) -> Item:
        return self.finish(self.infer(self.prepare(item)))

    def prepare(self, item: Item) -> Item:
        """Read the scan, and bring it to the plan's grid."""
        return self.preprocessing(item)

    @torch.no_grad()
    def infer(self, item: Item) -> Item:
        """Add the probabilities of a prepared item as its ``pred``."""
        image = item["image"][None].to(self.device)
        in_amp = self.amp and torch.device(self.device).type == "cuda"
        evaluating = eval_mode(self.network) if isinstance(self.network, nn.Module) else nullcontext()
        with evaluating, torch.autocast("cuda", getattr(torch, self.amp_dtype), enabled=in_amp):
            if type(self.inferer) is SlidingWindows:
                scores, findings = self.inferer.predict(image, self.network, self._keeps_top_k(item))
            else:  # a subclass may override the call, and finds the focus in the image's metadata
                given = image if isinstance(self.inferer, SlidingWindows) else image.as_subclass(Tensor)
                scores, findings = self.inferer(given, self.network), {}
        return {**item, **findings, "pred": scores[0]}

    def finish(self, item: Item) -> Item:
        """Turn the probabilities into the mask, and do with it what the config says."""
        return self.postprocessing(item)

    @property
    def steps(self) -> Sequence[Any]:
        """The transforms of the postprocessing."""
        return getattr(self.postprocessing, "transforms", [self.postprocessing])

    def without_saving(self) -> "Predictor":
        return replace(self, postprocessing=Compose([step for step in self.steps if not isinstance(step, SaveImaged)]))

    def load_others(self) -> None:
        """Load the other bundles that the transforms call on, so that a bad one is refused before any scan is read."""
        for step in (*getattr(self.preprocessing, "transforms", ()), *self.steps):
            if load := getattr(step, "load_bundles", None):
                load()

    def _keeps_top_k(self, item: Item) -> bool:
        """Whether each voxel keeps only its likeliest classes: all would not fit, and nobody wants the rest.

        A user's search works on a tensor of them all. So does a transform before :class:`ToScanGridd`, unless its
        ``takes_top_k`` is true.
        """
        if self.inferer.search is not None and type(self.inferer.search) is not Search:
            return False
        taker = next((step for step in self.steps if not getattr(step, "takes_top_k", False)), None)
        if type(taker) is not ToScanGridd or item.get("keep_probabilities"):
            return False
        return too_large(taker.plan, item["image"].shape[1:])


def load_predictor(workflow: Workflow, with_others: bool = True) -> Predictor:
    """The predictor of a trained bundle's ``inference.json``, with its weights. It saves nothing."""
    predictor: Predictor = workflow.get("predictor")
    load_weights(predictor.network.eval(), workflow.config.bundle_root / WEIGHTS)
    if with_others:
        predictor.load_others()
    return predictor.without_saving()


def bind_settings(workflow: Workflow) -> Settings:
    """The checked settings of ``inference.json``. From here on, ``@name`` gives each one's checked value."""
    config = workflow.config
    values = {name: config.value(name) for name in config.setting_names}
    settings = read_settings(values, bundle_root=config.bundle_root, given=config.given)
    workflow.provide(as_ids({name: getattr(settings, name) for name in values}) | {"settings": settings})
    return settings


def check_prediction(workflow: Workflow) -> None:
    """Refuse an inference config that cannot predict as it is asked to."""
    config, settings = workflow.config, workflow.get("settings")
    check_config(config, "inference")
    root = config.bundle_root
    if target(config.tree["network_def"]) == "voxmix.parts.PretextNetwork":
        encoder = read_record(root).identity["encoder"] if config.trained else "swin_unetr"
        first, source = ("", root) if config.trained else ("pretrain it, and then ", "PRETRAINED")
        raise VoxmixError(
            f"{root}: learns from unlabelled scans, so it cannot segment. To use it, {first}run "
            f"'voxmix train {encoder} DATA RUN --pretrained {source}'."
        )
    require_trained(config)
    require_axes(workflow.get("plan"), root)
    require_our_windows(settings, config.tree["inferer"])


def require_trained(config: Config) -> None:
    root, own_folder = config.bundle_root, config.folder
    if not config.trained:
        raise untrained(root)
    if not (root / WEIGHTS).is_file():
        raise VoxmixError(f"{root / WEIGHTS}: no such file. Pass the bundle's folder as --bundle_root.")
    if own_folder != Path() and (own_folder / RECORD).is_file() and read_record(own_folder) != read_record(root):
        raise VoxmixError(f"{root}: is another run than the config in {own_folder}. Use its own configs.")


def require_our_windows(settings: Settings, inferer: Any) -> None:
    """Refuse the settings that the config's ``inferer`` would pass over."""
    if settings.locator and not part(inferer, "search"):
        raise VoxmixError("the locator steers voxmix's sliding windows, and the config has its own. Leave it out.")
    if not part(inferer, "runtime") and (settings.runtime == "openvino" or settings.precision in ("bfloat16", "int8")):
        raise VoxmixError("runtime and precision need voxmix's sliding windows, not the config's. Leave them out.")


def training_facts(bundle: Path) -> dict[str, Any]:
    """What a scan and its mask are held against, to warn of the unusual."""
    return read_record(bundle).data if (bundle / RECORD).is_file() else {}
