"""The transforms that call on other trained bundles: the members or parts of an ensemble, and a coarse locator."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import MapTransform, Transform

from ..bundle.catalog import find_trained
from ..bundle.launch import open_config
from ..bundle.record import other_folds
from ..config.settings import INHERITED, Settings
from ..config.workflow import Config
from ..dataset.channels import SUV
from ..errors import VoxmixError, some
from ..image.resample import apply_matrices, axis_matrices
from ..image.top_k import Scores, TopK, blocks, on_host, turned, winners
from ..image.volume import Box
from ..review.agreement import Agreement
from ..transforms.plan import Plan
from ..transforms.prepare import require_axes
from ..util.names import channel_key, plain
from .focus import Focus, named_values, narrowed
from .locating import whole
from .logits import mixed
from .predictor import Predictor, load_predictor, training_facts
from .preprocess import as_tensor
from .windows import FOCUS, with_findings

#: Agreement is measured among this many members at most, which takes a byte a voxel for each.
_VOTERS = 8
#: A part is passed over in a block where its background is at least this likely everywhere.
_CERTAIN = 0.999
_MERGED = "is merged from several networks, and cannot be averaged with others. Leave --ensemble out."


def member_folders(settings: Settings, folds: Mapping[str, str]) -> list[Path]:
    """The bundles that are averaged with the running one: its other ``folds``, and those of ``ensemble``."""
    added = [[folder, *other_folds(folder)] for folder in map(find_trained, settings.ensemble or ())]
    return [*other_folds(settings.bundle_root, folds), *(member for members in added for member in members)]


def member_config(folder: Path, settings: Settings, device: str | torch.device, **changes: Any) -> Config:
    """Another bundle's inference config, with every setting of prediction that the running one has.

    The exception is a ``window_scale`` that the user has not given, since it depends on the network.
    """
    shared = {name: getattr(settings, name) for name in (*INHERITED, "runtime", "precision")}
    is_fold = folder.parent.resolve() == settings.bundle_root.resolve()
    if not (is_fold or "window_scale" in settings.given):
        del shared["window_scale"]
    return open_config(folder, "inference", {"device": device, "compile": settings.compile, **shared, **changes})


@dataclass(frozen=True)
class Member:
    """Another bundle. ``training`` are the facts that it holds a scan against, to warn of the unusual."""

    predictor: Predictor
    plan: Plan
    training: Mapping[str, Any]

    def predict(self, data: Mapping[str, Any]) -> tuple[Scores, dict[str, Any]]:
        """Its probabilities, on its grid but in the axes of the item's ``trace``; and the item with its warnings."""
        item = {**data, "image": as_tensor(data["scan"]), "training": self.training}
        earlier = item.pop("cut_off", ())
        item = with_findings(self.predictor.infer(self.predictor.prepare(item)))
        cut_off = list(dict.fromkeys([*earlier, *item.get("cut_off", ())]))
        scores = turned(on_host(item["pred"]), item["trace"].axes, data["trace"].axes)
        return scores, {**data, "warnings": item.get("warnings", [])} | ({"cut_off": cut_off} if cut_off else {})


def _require_same_units(name: Path, plan: Plan, first: Plan) -> None:
    """A scan is read once, as the ``first`` bundle needs it."""
    if any(unit == SUV and not converted for unit, converted in zip(plan.units, first.takes_suv, strict=False)):
        raise VoxmixError(
            f"{name}: takes PET in SUV, which the first bundle does not ask for. Put it first, or omit it."
        )


class Focusd(Transform):
    """Tell the search which ``organs`` are wanted, and where the bundle ``locator`` sees them in a prepared item."""

    def __init__(self, settings: Settings, plan: Plan, device: torch.device) -> None:
        self.settings, self.device, self.kept = settings, device, narrowed(plan, settings.organs)
        self.plan = plan

    @cached_property
    def coarse(self) -> Member | None:
        if not self.settings.locator:
            return None
        name, fine = self.settings.locator, self.kept
        workflow = member_config(find_trained(name), self.settings, self.device, mirror=False).start()
        plan: Plan = workflow.get("plan")
        require_axes(plan, name)
        if plan.first_part:
            raise VoxmixError(f"{name}: is merged from several networks. Choose a single coarse one as the locator.")
        if lacking := [organ for organ in fine.label_names if plain(organ) not in named_values(plan)]:
            raise VoxmixError(
                f"{name}: has no organ called {some(lacking)}, so it cannot locate that. Name those that both models "
                "have with --organs, or choose another --locator."
            )
        if len({tuple(channel_key(channel) == "ct" for channel in model.channels) for model in (plan, fine)}) > 1:
            raise VoxmixError(
                f"{name}: takes {some(plan.channels)}, not {some(fine.channels)}. Choose another locator."
            )
        _require_same_units(name, plan, fine)
        return Member(load_predictor(workflow, with_others=False), plan, {})

    def load_bundles(self) -> None:
        self.coarse  # noqa: B018

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        item = dict(data)
        if self.settings.organs or self.settings.locator:
            located, item["warnings"] = self._located(data)
            item["focus"] = Focus(self.kept.label_values, located, data["trace"].axes)
        if "focus" in item:  # an ensemble's member takes that of the first
            item["image"].meta[FOCUS] = item["focus"].of_network(self.plan).turned(item["trace"].axes)
        return item

    def _located(self, data: Mapping[str, Any]) -> tuple[list[np.ndarray], list[str]]:
        """The map of each organ, and the item's warnings with the locator's."""
        if not self.coarse:
            return [], data.get("warnings", [])
        plan, (scores, warned) = self.coarse.plan, self.coarse.predict({**data, "keep_probabilities": False})
        classes, chances = winners(scores if isinstance(scores, TopK) else torch.from_numpy(scores.copy()))
        # The scores of regions need not be probabilities.
        chances, values = np.ones(1, np.float16) if plan.regions else chances.astype(np.float16), named_values(plan)
        maps = [np.isin(classes, plan.classes(values[plain(name)])) * chances for name in self.kept.label_names]
        return maps, warned["warnings"]


class AverageEnsembled(MapTransform):
    """Replace the probabilities in ``pred`` by their mean with the other ``folds`` and ``settings.ensemble``.

    The item's ``agreement`` becomes that of the members. It gains their warnings, and the ``other_models`` that its
    mask is to be held against.

    In a merged model, ``folds`` are the other parts. Each in turn is painted over the earlier ones, not averaged.
    """

    takes_top_k = True

    def __init__(self, settings: Settings, plan: Plan, device: torch.device, folds: Mapping[str, str]) -> None:
        super().__init__("pred")
        self.settings, self.plan, self.device, self.folds = settings, plan, device, folds

    @cached_property
    def members(self) -> list[Member]:
        members, first = [], self.settings.bundle_root
        added = list(map(find_trained, self.settings.ensemble or ()))
        for folder in member_folders(self.settings, self.folds):
            workflow = member_config(folder, self.settings, self.device).start()
            plan: Plan = workflow.get("plan")
            require_axes(plan, folder)
            if plan.first_part:
                raise VoxmixError(f"{folder}: {_MERGED}")
            if (plan.labels, plan.channels, plan.regions) != (self.plan.labels, self.plan.channels, self.plan.regions):
                raise VoxmixError(
                    f"{folder}: has other organs or channels than {first}. An ensemble's bundles must agree in both."
                )
            _require_same_units(folder, plan, self.plan)
            if self.plan.regions and plan.painted != self.plan.painted:
                raise VoxmixError(
                    f"{folder}: turns regions into labels in another way than {first}. "
                    "Average nnU-Net's models of regions only with each other."
                )
            facts = training_facts(folder if folder in added else folder.parent)  # a fold goes by those of all folds
            members.append(Member(load_predictor(workflow, with_others=False), plan, facts))
        return members

    @cached_property
    def parts(self) -> list[Member]:
        settings, parts = self.settings, []
        if settings.ensemble:
            raise VoxmixError(f"{settings.bundle_root}: {_MERGED}")
        for folder in member_folders(settings, self.folds):
            workflow = member_config(folder, settings, self.device).start()
            parts.append(Member(load_predictor(workflow, with_others=False), workflow.get("plan"), {}))
        values = [value for part in parts for value in part.plan.label_values]
        if values != list(self.plan.label_values[self.plan.first_part :]):
            raise VoxmixError(f"{settings.bundle_root}: its parts do not give its organs. Import it again.")
        return parts

    def _merged(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """The item with the probabilities of all parts' classes. A part that has no wanted organ is not run."""
        merged = _with_classes(on_host(data["pred"]), self.plan.class_count)
        for part in self.parts:
            if "focus" not in data or data["focus"].of_network(part.plan).values:
                theirs, data = part.predict(data)
                _paint(merged, theirs, self.plan.classes(part.plan.label_values), data["trace"].spacing)
                del theirs
        item = {key: value for key, value in data.items() if key != "agreement"}  # which is of the first part alone
        return item | {"pred": merged if isinstance(merged, TopK) else torch.from_numpy(merged)}

    def load_bundles(self) -> None:
        self.parts if self.plan.first_part else self.members  # noqa: B018

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if self.plan.first_part:
            return self._merged(with_findings(data))
        if not self.members:
            return dict(data)
        data = with_findings(data)
        mean = data["pred"] if isinstance(data["pred"], TopK) else np.array(on_host(data["pred"]))
        votes = [mean.classes[0].copy() if isinstance(mean, TopK) else _likeliest(mean)]
        for count, member in enumerate(self.members, start=1):
            painted = self.plan.painted if count <= len(self.folds) else None
            theirs, data = member.predict(data)
            vote = _include(mean, count, theirs, data["trace"].spacing, painted)
            del theirs  # or it would stay while the next member's are made
            votes = [*votes, vote][:_VOTERS]
        agreement = Agreement("ensemble")
        agreement.add(votes, mean.shape[0])
        added = self.members[len(self.folds) :]
        data["other_models"] = [(narrowed(member.plan, self.settings.organs), member.training) for member in added]
        return {**data, "pred": mean if isinstance(mean, TopK) else torch.from_numpy(mean), "agreement": agreement}


def _likeliest(scores: np.ndarray) -> np.ndarray:
    """As ``argmax``, which is slow across channels and copies them all."""
    best, classes = scores[0].copy(), np.zeros(scores.shape[1:], np.min_scalar_type(len(scores) - 1))
    for number, channel in enumerate(scores[1:], start=1):
        classes[channel > best] = number
        np.maximum(best, channel, out=best)
    return classes


def _on_grid(scores: Scores, shape: Sequence[int], spacing: Sequence[float]) -> Iterator[tuple[Box, np.ndarray]]:
    """Each block of a grid of ``shape``, with the probabilities resampled to it."""
    for target, source, cut in blocks(axis_matrices(scores.shape[1:], shape, spacing, order=1), whole(shape)):
        yield target, np.stack([apply_matrices(channel, cut) for channel in scores[:, *source]])


def _with_classes(scores: Scores, count: int) -> Scores:
    """The same probabilities among ``count`` classes."""
    if isinstance(scores, TopK):
        return replace(scores, count=count)
    return np.pad(scores, [(0, count - len(scores)), (0, 0), (0, 0), (0, 0)])


def _paint(merged: Scores, part: Scores, classes: Sequence[int], spacing: Sequence[float]) -> None:
    """Add a part, whose organs have these ``classes``, so that they win just where they beat its own background.

    For that, the likeliest class so far gets the background's probability, and the others keep their ratios to it.
    """
    for target, theirs in _on_grid(part, merged.shape[1:], spacing):
        if theirs[0].min() < _CERTAIN:
            block = merged[:, *target]
            block = block * (theirs[0] / block.max(axis=0))
            block[classes] = theirs[1:]
            merged[:, *target] = block / block.sum(axis=0)


def _include(
    mean: Scores, count: int, theirs: Scores, spacing: Sequence[float], painted: list[int] | None = None
) -> np.ndarray:
    """Make ``mean``, which is of ``count`` bundles, that of one more, whose grid may be another.

    Returns:
        That bundle's own classes, on the grid of ``mean``.
    """
    classes = np.zeros(mean.shape[1:], np.min_scalar_type(mean.shape[0] - 1))
    for target, resampled in _on_grid(theirs, mean.shape[1:], spacing):
        if painted is None:
            mean[:, *target] = (mean[:, *target] * count + resampled) / (count + 1)
        else:  # nnU-Net's folds, which share a grid
            mean[:, *target] = mixed(mean, count, theirs, target, painted)
        classes[target] = _likeliest(resampled)
    return classes
