"""The recipe of a run: its settings, plan and architecture, resolved once from a config and the training cases."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..bundle.record import Record, read_record
from ..config.settings import MIXING, Settings
from ..config.workflow import Config, Workflow, as_ids
from ..dataset.cases import Case, DataSet
from ..dataset.check import label_names
from ..dataset.layouts import is_dataset
from ..dataset.survey import Survey
from ..errors import VoxmixError
from ..transforms.cache import Cache
from ..transforms.plan import Plan
from ..util.names import plain
from .architecture import fit_architecture
from .auto import Choices, choose, choose_as_trained
from .cohort import Cohort, Items, NoCases
from .encoders import encoder_mixing, encoder_request, plan_for_scans, require_square
from .memory import fit_to_memory, fit_to_network
from .preprocessing import axis_order, in_plan_order, kept_plan, plan_for_cases, plan_without_data
from .request import Request, read_request
from .unlabelled import IMAGE_FOLDERS, UnlabelledCohort

#: The share of the usual learning rate at which a trained model is adapted.
_ADAPTING_RATE = 0.3


@dataclass(frozen=True)
class Recipe:
    """All that is decided before a run's first step.

    Attributes:
        settings: with the planner's choices. What is still ``auto`` there is fitted in ``plan`` or ``architecture``.
        data: the list of training cases.
        reasons: why the planner chose each value that it did.
    """

    request: Request
    settings: Settings
    plan: Plan
    architecture: Mapping[str, Any]
    cases: Cohort
    data: Items
    reasons: Mapping[str, str]

    @property
    def config(self) -> Config:
        return self.request.config

    @property
    def values(self) -> dict[str, Any]:
        """The value that each setting runs with."""
        geometry = {"spacing": list(self.plan.spacing), "patch_size": list(self.plan.patch_size)}
        solved = {"parameter_ratio": 0} if "parameter_ratio" in self.settings.values else {}
        return {**self.settings.values, **solved, **self.architecture, **geometry}

    @cached_property
    def dataset(self) -> DataSet:
        """The checked training cases."""
        return self.cases.dataset_of(self.data)

    @property
    def surveys(self) -> list[Survey]:
        return list(self.cases.surveyor.all(self.dataset.cases))

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.cases.cache_dir, self.plan, self.cases.surveyor)

    @cached_property
    def unlabelled_cohort(self) -> UnlabelledCohort:
        settings = self.settings.changed(dataset_dir=self.settings.unlabelled, splits=None)
        cohort = UnlabelledCohort(settings, plan=self.plan)
        cohort.surveyor.tick = self.cases.surveyor.tick
        return cohort

    @cached_property
    def unlabelled(self) -> dict[str, Case]:
        """The scans of the setting ``unlabelled`` that the run may learn from, by their content's hash."""
        if not self.settings.unlabelled:
            return {}
        if chosen := list(map(Case.from_item, self.request.unlabelled_cases)):
            return {self.unlabelled_cohort.surveyor(scan).scan_hash: scan for scan in chosen}
        known = _known(self.request, self.settings) | {"cases": self.cases}
        validated, cohort = self.config.value("validate#dataset#data", known), self.unlabelled_cohort
        held_out = list(map(Case.from_item, [*self.cases.kept_from_training, *validated]))
        if not (scans := cohort.apart_from(self.cases, held_out, self.dataset.cases)):
            raise VoxmixError(
                f"{self.settings.unlabelled}: each of its scans is a training case already, or of a held-out patient. "
                "Give other scans, or leave --unlabelled out."
            )
        return {cohort.surveyor(scan).scan_hash: scan for scan in scans}

    @property
    def unseen(self) -> Items:
        """The cases to evaluate on. For an untrained bundle, whose weights a federated server supplies, its fold."""
        if not self.config.trained or self.settings.dataset_dir is None:
            return self.cases.held_out
        unseen = self.cases.unseen(set(read_record(self.settings.bundle_root).scan_hashes))
        held_out = {item["case"] for item in (self.cases.held_out if self.settings.splits else unseen)}
        return [item for item in unseen if item["case"] in held_out]

    @property
    def ids(self) -> dict[str, Any]:
        """What ``@name`` gives to the parts of the config."""
        objects = {"recipe": self, "settings": self.settings, "plan": self.plan, "cases": self.cases}
        return _setting_ids(self.config, self.values) | objects

    def start(self, **other_ids: Any) -> Workflow:
        """A workflow that builds this recipe's parts anew."""
        return self.config.start(self.ids | other_ids)


def resolve(request: Request, cases: Cohort | None = None) -> Recipe:
    """Decide all that ``request`` leaves open. It reads the training cases, and trains nothing.

    Example:
        >>> config = open_config("unet", "training", {"preset": "auto", "dataset_dir": "data"})
        >>> resolve(read_request(config)).plan.patch_size
    """
    cases = cases or open_cases(request)
    data = training_list(request, cases)
    if request.pretrained and request.settings.unlabelled and _knows_the_organs(request.pretrained, cases, data):
        request = replace(request, given={"keep_plan": True, **request.given})
    keeps_axes = request.begun_earlier or request.settings.keep_plan
    if data and request.given.keys() & {"spacing", "patch_size"} and not keeps_axes:
        request = in_plan_order(request, cases.surveyor.all(cases.dataset_of(request.planned_on or data).cases))
    if request.family == "encoder":
        return _resolve_pretraining(request, cases, data)
    choices = _plan_undecided(request, cases, request.planned_on or data)
    settings = request.settings_with(choices.values)
    if request.adapts and "learning_rate" not in request.given:
        settings = settings.changed(learning_rate=_ADAPTING_RATE * settings.learning_rate)
        choices.reasons["learning_rate"] = "a trained model is adapted, and should keep what it knows"
    mixing = _mixing(request, settings)

    def recipe_for(plan: Plan) -> Recipe:
        architecture = fit_architecture(settings, plan, mixing, request.has_todays_rules)
        return Recipe(request, settings, plan, architecture, cases, data, choices.reasons)

    if fixed := _fixed_plan(request, settings, data):
        return recipe_for(fixed)
    if request.multiple and request.multiple[0] == 1 and settings.patch_size != "auto" and settings.patch_size[0] != 1:
        raise VoxmixError(
            f"patch_size is {settings.patch_size}, but this network is 2D. Begin it with 1, and see --slices."
        )
    if not data:
        return recipe_for(plan_without_data(request, settings))
    dataset = cases.dataset_of(data)
    surveys = cases.surveyor.all(dataset.cases)
    if not any(survey.organs for survey in surveys):
        raise VoxmixError("no training case has any organ in its label. Add such cases, or choose another --fold.")
    # Undeclared label values are those of all cases, so that a held-out case cannot bring an unknown one.
    everything = cases.dataset_of([*data, *cases.held_out]) if cases.held_out else dataset
    labels = label_names(dataset, cases.surveyor.all(everything.cases))
    plan = plan_for_cases(request, settings, dataset, surveys, labels)
    if request.planned_on:
        others = cases.dataset_of(request.planned_on)
        shared = plan_for_cases(request, settings, others, cases.surveyor.all(others.cases), labels)
        plan = replace(
            plan, axes=shared.axes, spacing=shared.spacing, patch_size=shared.patch_size, mirror_axes=shared.mirror_axes
        )

    def network_for(trial: Plan) -> torch.nn.Module:
        return recipe_for(trial).start().get("network_def")

    is_planned = "patch_size" in choices.values
    is_foreign = not str(request.config.value("network_def#_target_")).startswith("voxmix.")
    if is_foreign and (is_planned or settings.patch_size == "auto"):
        plan = fit_to_network(plan, network_for)
    if is_planned and not choices.fits_memory:
        plan = fit_to_memory(plan, network_for, settings, _device(request), request.multiple or (1, 1, 1))
        plan = fit_to_network(plan, network_for) if is_foreign else plan
    return recipe_for(plan)


def _knows_the_organs(pretrained: Record, cases: Cohort, data: Items) -> bool:
    """Whether a bundle segments what these cases show, from the same channels, so that it only needs adapting."""
    if pretrained.self_supervised or not data:
        return not pretrained.self_supervised
    dataset, plan = cases.dataset_of(data), Plan(**pretrained.plan)
    surveys = cases.surveyor.all(dataset.cases)
    labels = {value: plain(name) for value, name in label_names(dataset, surveys).items()}
    return labels == {value: plain(name) for value, name in plan.labels.items()} and (
        len(surveys[0].has_air) == plan.in_channels
    )


def _resolve_pretraining(request: Request, cases: Cohort, data: Items) -> Recipe:
    """The architecture is what the encoder's own bundle gets. Under ``auto``, so are the spacing and the patch."""
    settings = request.settings
    require_square(settings)
    encoder = replace(encoder_request(settings), begun_earlier=request.begun_earlier, begun_by_0_5=request.begun_by_0_5)
    labelled = _recipe_for_labels_beside(encoder, settings)
    if labelled:
        chosen = {name: labelled.values[name] for name in labelled.reasons}
    else:
        chosen = _plan_undecided(encoder, cases, data, _device(request)).values
    settings = settings.changed(**{name: chosen[name] for name in ("spacing", "patch_size") if name in chosen})
    plan = _fixed_plan(request, settings, data)
    if not plan and data:
        dataset = cases.dataset_of(data)
        scaled = settings.changed(suv_scale=chosen.get("suv_scale", False))
        surveys = cases.surveyor.all(dataset.cases)
        plan = plan_for_scans(scaled, dataset, surveys, axis_order(surveys, request.begun_earlier))
    plan = plan or plan_without_data(request, settings)
    mixing = encoder_mixing(settings.encoder, _mixing(request, settings))
    planned = labelled.plan if labelled else plan
    architecture = fit_architecture(encoder.settings_with(chosen), planned, mixing, request.has_todays_rules)
    return Recipe(request, settings, plan, architecture, cases, data, {})


def _recipe_for_labels_beside(encoder: Request, settings: Settings) -> Recipe | None:
    """What ``auto`` builds for the data set that the scans belong to, if they do. It goes by the organs' sizes."""
    scans = settings.dataset_dir
    if not (scans and encoder.undecided) or "patch_size" in settings.given:
        return None
    folder = scans.absolute().parent if scans.name.lower() in IMAGE_FOLDERS else scans
    request = read_request(encoder.config.override(dataset_dir=folder, cache_dir=settings.cache_dir))
    cases = Cohort(request.settings.changed(unlabelled=scans))  # some of them may have no label
    cases.use_cache()
    request = replace(request, begun_earlier=encoder.begun_earlier, begun_by_0_5=encoder.begun_by_0_5)
    return resolve(request, cases) if cases.training else None


def bind_recipe(workflow: Workflow, recipe: Recipe | None = None) -> Recipe:
    """Make the ids of ``workflow`` give the values of ``recipe``, which is by default resolved from its config."""
    recipe = recipe or resolve(read_request(workflow.config))
    workflow.provide(recipe.ids)
    return recipe


def open_cases(request: Request) -> Cohort:
    settings = request.settings
    if settings.unlabelled and (settings.dataset_dir or settings.unlabelled).resolve() == settings.unlabelled.resolve():
        has_labels = settings.dataset_dir and is_dataset(settings.dataset_dir)
        if request.pretrained and not request.pretrained.self_supervised and not has_labels:
            return NoCases(settings, request.pretrained)
    return (UnlabelledCohort if request.family == "encoder" else Cohort)(settings, request.pretrained)


def training_list(request: Request, cases: Cohort) -> Items:
    """The cohort's training cases, or the data list that the user has put in their place."""
    return request.config.value("train#dataset#data", _known(request, request.settings) | {"cases": cases})


def _plan_undecided(request: Request, cases: Cohort, data: Items, device: torch.device | None = None) -> Choices:
    """Nothing is decided without a case that shows an organ. The run then says what is missing."""
    if isinstance(cases, NoCases):
        return choose_as_trained(request)
    if not (request.undecided and data):
        return Choices()
    dataset = cases.dataset_of(data)
    surveys = cases.surveyor.all(dataset.cases)
    if not any(survey.organs for survey in surveys):
        return Choices()
    return choose(request, dataset, surveys, device or _device(request))


def _fixed_plan(request: Request, settings: Settings, data: Items) -> Plan | None:
    """The plan, if it is not to be made from the cases: the user's own, one that is kept, or a trained bundle's."""
    config = request.config
    if "plan" in config.changed:
        return config.value("plan", _known(request, settings))
    stored = config.value("stored_plan") if config.trained else None
    if request.family == "encoder":
        return stored if settings.keep_plan or not data else None
    if settings.keep_plan and (stored or settings.pretrained):
        return kept_plan(request, stored)
    return None if data else stored


def _mixing(request: Request, settings: Settings) -> dict[str, Any]:
    names = [name for name in MIXING if name in request.config.shipped]
    return {name: request.config.value(name, _known(request, settings)) for name in names}


def _device(request: Request) -> torch.device:
    return torch.device(request.config.value("device"))


def _known(request: Request, settings: Settings) -> dict[str, Any]:
    return _setting_ids(request.config, settings.values) | {"settings": settings}


def _setting_ids(config: Config, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: None for name in config.setting_names if name not in values} | as_ids(values)
