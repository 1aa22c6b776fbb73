"""Predicting only some of a model's organs, and searching only where a coarse model has seen them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from monai.transforms import MapTransform

from ..config.readers import flags_by_label
from ..errors import unknown
from ..image.volume import Box, reorient
from ..transforms.plan import Plan
from ..util.names import plain
from ..util.standard_names import organ_key
from .locating import located_boxes


def named_values(plan: Plan) -> dict[str, list[int]]:
    """The label values of each organ and region, by its plain name."""
    organs = {plain(name): [value] for value, name in plan.labels.items()}
    return organs | {plain(name): list(values) for name, values in plan.regions.items()}


def narrowed(plan: Plan, organs: Sequence[str] | None) -> Plan:
    """``plan`` with only the labels of ``organs``, which are label values or any of their names."""
    if not organs:
        return plan
    known = {str(value): [value] for value in plan.label_values} | named_values(plan)
    standard = {organ_key(name): [value] for value, name in plan.labels.items()}
    known = {plain(name): standard[organ_key(name)] for name in organs if organ_key(name) in standard} | known
    for name in organs:
        if plain(name) not in known:
            raise unknown("organ", name, dict.fromkeys([*plan.regions, *plan.label_names]))
    return _with_values(plan, sorted({value for name in organs for value in known[plain(name)]}))


def stated_organs(plan: Plan, largest_component: bool | str) -> dict[int, bool]:
    """For each label value that the setting names, whether the user wants only its largest piece."""
    if largest_component in (True, False, "auto", "doubtful"):
        return {}
    stated = flags_by_label(largest_component)
    return {value: choice for name, choice in stated.items() for value in narrowed(plan, [name]).label_values}


def _with_values(plan: Plan, values: Sequence[int]) -> Plan:
    regions = {name: members for name, members in plan.regions.items() if {*members} <= {*values}}
    return replace(plan, label_values=values, label_names=[plan.labels[value] for value in values], regions=regions)


@dataclass(frozen=True, eq=False)
class Focus:
    """What is wanted of one scan.

    Attributes:
        values: the label values to keep.
        located: from a coarse model, for each of those a map of its probability, on any grid over the cropped scan.
        axes: those of the maps.
    """

    values: Sequence[int]
    located: Sequence[np.ndarray] = ()
    axes: str = ""

    def turned(self, axes: str) -> "Focus":
        return Focus(self.values, [reorient(organ, self.axes, axes) for organ in self.located], axes)

    def of_network(self, plan: Plan) -> "Focus":
        """What is wanted of the network of ``plan``. In a merged model, that gives only some of the organs."""
        given = plan.label_values[: plan.first_part or None]
        kept = [at for at, value in enumerate(self.values) if value in given]
        return Focus([self.values[at] for at in kept], [self.located[at] for at in kept if self.located], self.axes)

    def only(self, classes: np.ndarray, plan: Plan) -> np.ndarray:
        """A map of class numbers without the unwanted ones."""
        return classes * np.isin(classes, plan.classes(self.values))

    def boxes(self, shape: Sequence[int], plan: Plan) -> list[Box]:
        """Where the coarse model is sure of the organs, in a prepared image of ``shape``."""
        return located_boxes(self.located, shape, _with_values(plan, self.values))

    def among(self, cells: np.ndarray, shape: Sequence[int], plan: Plan) -> list[Box]:
        """The same, by the ``cells`` that the model's own locator gives for all organs."""
        return replace(self, located=[cells[index - 1] for index in plan.classes(self.values)]).boxes(shape, plan)


class OnlyOrgansd(MapTransform):
    """Clear all but ``organs`` from the mask ``pred``, and from what is written and warned of. None keeps all."""

    def __init__(self, plan: Plan, organs: Sequence[str] | None) -> None:
        super().__init__("pred")
        self.organs, self.kept = organs, narrowed(plan, organs)
        self.classes = plan.classes(self.kept.label_values)

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if not self.organs:
            return dict(data)
        pred = data["pred"].clone()
        array = pred.as_tensor().numpy()
        array *= np.isin(array, self.kept.label_values)
        if "probabilities" in data:
            kept = data["probabilities"][self.classes]
            data = {**data, "probabilities": np.concatenate([(1 - kept.sum(axis=0, keepdims=True)).clip(0), kept])}
        return {**data, "pred": pred, "plan": self.kept}
