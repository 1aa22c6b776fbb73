"""What each arm trains with: the study's settings and its own, checked for fairness, with its widths solved."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from ..bundle.catalog import train_config
from ..bundle.fingerprint import fingerprint
from ..bundle.launch import open_workflow
from ..bundle.record import Record
from ..config.checks import check_config, find_target, unread_settings
from ..config.settings import ARCHITECTURE, DEFAULTS, MASKS, MIXING, PREDICTION, SETTINGS, WEIGHTS
from ..config.tree import checksum, literal, part
from ..dataset.cases import Case
from ..errors import VoxmixError, root_cause, some, user_error
from ..nets.cost import count_parameters, solve_widths
from ..nets.mixer.network import per_stage
from ..planning.cohort import Cohort
from ..planning.encoders import ENCODERS
from ..planning.recipe import bind_recipe, resolve
from ..planning.request import read_request
from ..training.initial_weights import ablated, lineage_of, output_biases
from ..training.preflight import refuse_idle_settings
from ..transforms.patches import PatchLoader
from ..util.files import digest
from ..zoo.networks import PRETRAINER
from ..zoo.variants import VARIANTS
from .arms import REFUSED, Arm
from .spec import Study, with_changes

#: The largest gap in parameters between a matched arm and the baseline.
MATCH = 0.02
_SIZES = {"width", "embed_width", "parameter_ratio"}
#: What comes with pretrained weights.
_INHERITED = ARCHITECTURE.keys() - {"drop_path"}
#: What self-supervised pretraining takes from an arm besides its architecture. The rest of its recipe is its own.
_TO_SELF_SUPERVISION = {"preset", "imports", *MIXING, *(name for name, row in SETTINGS.items() if row.to_encoder)}
#: A study's value for one of these passes over the bundles that lack it; for the second kind, only the default does.
_OPTIONAL = {*ARCHITECTURE, *(name for name, row in SETTINGS.items() if row.optional)}
_OPTIONAL_AT_DEFAULT = {"strides", "kernels", "layout", "ablate", "checkpointing"}


def with_channels(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Give the user's own network the plan's ``in_channels`` and ``out_channels``, if it takes them and lacks them."""
    network = changes.get("network_def")
    if not (isinstance(network, dict) and isinstance(name := network.get("_target_"), str)):
        return dict(changes)
    taken = inspect.signature(find_target(name, "network#")).parameters.keys() & {"in_channels", "out_channels"}
    return {**changes, "network_def": {name: f"$@plan.{name}" for name in sorted(taken)} | network}


@dataclass(frozen=True)
class ArmRecipe:
    """An arm on a list of cases: all of a run but the seed.

    Attributes:
        planned_on: the cases that its geometry and its network are fitted to, if not its own.
        begun_by_0_5: whether it belongs to a study that keeps the rules of planning of voxmix 0.5.
        unlabelled: the scans that it learns from without labels, by their hashes.
    """

    arm: Arm
    changes: Mapping[str, Any]
    data: Cohort
    cases: Sequence[Case]
    planned_on: Sequence[Case] = ()
    begun_by_0_5: bool = False
    unlabelled: Mapping[str, Case] = field(default_factory=dict)

    def blueprint(self, warn_of: Collection[str] = ()) -> "Blueprint":
        return Blueprint(self, warn_of)


class Blueprint:
    """What training a recipe would build. ``warn_of`` are the settings that get a warning if they have no effect."""

    def __init__(self, asked: ArmRecipe, warn_of: Collection[str] = ()) -> None:
        data, planned_on = ([case.to_item() for case in cases] for cases in (asked.cases, asked.planned_on))
        changes = {**asked.changes, "train#dataset#data": literal(data)}
        self.workflow = open_workflow(asked.arm.bundle, "training", changes)
        self.config = self.workflow.config
        self.workflow.get("package")
        request = replace(read_request(self.config), planned_on=planned_on, begun_by_0_5=asked.begun_by_0_5)
        check_config(self.config, "training", may_be_unused=request.given.keys() - {*warn_of}, runs_here=False)
        self.recipe = bind_recipe(self.workflow, resolve(request, asked.data))
        self.settings, self.plan = self.recipe.settings, self.recipe.plan

    def get(self, name: str, device: str = "meta") -> Any:
        try:
            with torch.device(device):
                return self.workflow.get(name)
        except Exception as error:
            cause = root_cause(error)
            raise user_error(error) or VoxmixError(f"its {name} fails with {type(cause).__name__}: {cause}") from error

    @property
    def steps(self) -> int:
        whole = self.get("train#trainer#max_epochs") * self.get("train#trainer#epoch_length")
        handlers = enumerate(part(self.config.tree, "train#handlers"))
        limits = [self.get(f"train#handlers#{index}#max_steps") for index, node in handlers if part(node, "max_steps")]
        return min(filter(None, [whole, *limits]))

    @property
    def batch_size(self) -> int:
        patches = PatchLoader.around(self.get("train#dataloader", "cpu")).dataset  # MONAI's draws a real seed
        return patches.patches_per_step // self.settings.slices

    @property
    def takes_rate(self) -> bool:
        return "learning_rate" not in unread_settings(self.config)

    @cached_property
    def parameters(self) -> int:
        return self._count(self.get("network_def"))

    def _count(self, network: torch.nn.Module) -> int:
        return count_parameters(ablated(network, self.settings.ablate, self.plan))

    def check(self) -> None:
        """Refuse a network that cannot learn, or cannot start as the other arms do."""
        if not self.parameters:
            raise VoxmixError("its network has no parameters to train. Check its _target_.")
        if self.plan.regions and not self.plan.region_order:
            raise VoxmixError(
                f"{self.settings.task} is scored by its own regions, and the other arms are not. "
                "Leave task out, and write the regions in dataset.json."
            )
        if self.settings.background_logit and not output_biases(self.get("network_def"), self.plan.out_channels):
            raise VoxmixError(
                f"its network has no output layer with {self.plan.out_channels} biases, one a class. Check its "
                "number of outputs, or set background_logit: 0 under 'train' so that all arms start alike."
            )

    def matched(self, target: int, strict: bool = True) -> dict[str, Any]:
        """The change of width that brings the network within ``MATCH`` of ``target`` parameters; none if it is.

        Unless ``strict``, the nearest widths will do.
        """
        if abs(self.parameters / target - 1) <= MATCH:
            return {}
        arguments = self.workflow.arguments("network_def")
        if "width" not in arguments:
            raise VoxmixError("its network is given no 'width' to solve. Give it one, or set match_parameters: false.")
        ours = self.config.tree["network_def"]["width"] == "@width" and "width" in self.recipe.architecture
        if ours and "stages" not in arguments:
            raise VoxmixError("a published network's width is not solved for. Set it, and match_parameters: false.")
        single = not ours and isinstance(arguments["width"], int)
        stages = arguments["stages"] if ours else 1 if single else len(arguments["width"])
        # A mixer of the user's own may split its channels among the heads too.
        split = ours and "heads" in arguments and (arguments["mixer"] == "attention" or callable(arguments["mixer"]))
        multiples = per_stage("heads", arguments["heads"], stages) if split else [1] * stages

        def parameters(widths: Sequence[int]) -> int:
            with torch.device("meta"):
                network = self.workflow.rebuild("network_def", width=widths[0] if single else list(widths))
            return self._count(network)

        fitted = ours and self.settings.preset == "auto" and isinstance(arguments["width"], list)
        widths = solve_widths(parameters, target, multiples, arguments["width"] if fitted else ())
        for stage in reversed(range(stages - 1)):  # each earlier stage holds fewer parameters, so its steps are finer
            if abs(parameters(widths) / target - 1) > MATCH:
                nearby = range(widths[stage] - 4 * multiples[stage], widths[stage] + 5 * multiples[stage])
                trials = [[*widths[:stage], n, *widths[stage + 1 :]] for n in nearby[:: multiples[stage]] if n > 0]
                widths = min(trials, key=lambda trial: abs(parameters(trial) - target))
        if abs(gap := parameters(widths) / target - 1) > MATCH and strict:
            raise VoxmixError(
                f"no widths bring it within {MATCH:.0%} of the baseline's {target:,} parameters; {widths} is "
                f"{gap:+.1%} off. Change its depth or heads, or set match_parameters: false."
            )
        return {"width": widths} if ours else {"network_def#width": widths[0] if single else widths}


@dataclass(frozen=True)
class Built:
    """What a recipe's config gives.

    Attributes:
        length: the steps, the batch size and the preset.
        training, testing: the fingerprints of its weights and of its scores.
        prediction: the values of the settings of prediction.
        refuse_idle: raises if a setting of the arm's own has no effect, so that it would be compared with itself.
    """

    length: tuple[int, int, str]
    training: dict[str, Any]
    testing: dict[str, Any]
    prediction: dict[str, Any]
    refuse_idle: Callable[[], None]


class Recipes:
    """In each method, ``extra`` are a pretraining's or the pilot's changes to the study's settings.

    Every run on ``data`` is fitted to the cases ``planned_on``. Without any, each is fitted to its own.
    """

    def __init__(self, study: Study, data: Cohort, planned_on: Sequence[Case]) -> None:
        self.data, self.planned_on = data, planned_on
        self.study, self.arms = study, [arm for arm in study.arms.values() if not arm.given]
        # Where the study's baseline is not trained here, the others are held against the first that is.
        baseline = study.arms[study.analysis.baseline]
        self.baseline = next(iter(self.arms), baseline) if baseline.given else baseline
        self._solved: dict[str, ArmRecipe] = {}
        self._encoder_changes: dict[str, dict[str, Any]] = {}
        self._built: dict[str, Built] = {}

    def refuse_unfair(self, cases: Sequence[Case]) -> None:
        """Refuse an arm whose bundle or overrides bring another length, batch size or preset than the baseline's."""
        for arm in self.arms:
            wanted, length = (self.built(self._plain(one, {}, self.data, cases)).length for one in (self.baseline, arm))
            if length != wanted:
                raise arm.entry.error(
                    "{} would take {} steps of {} patches at the preset {}, and the baseline {} of {} at {}. "
                    "Give max_steps, batch_size and preset under 'train' alone.".format(arm.name, *length, *wanted)
                )

    def built(self, recipe: ArmRecipe) -> Built:
        """The first call also shows that the network can be built."""
        fitted_to = recipe.planned_on or (recipe.cases if _is_auto(recipe.arm, recipe.changes) else ())
        key = digest(recipe.arm.bundle, recipe.changes, [case.label for case in fitted_to])
        if key not in self._built:
            with recipe.arm.blamed():
                # A setting for all arms may well pass one by, but the arm's own are meant to act.
                blueprint = recipe.blueprint(warn_of=recipe.arm.changes)
                settings = blueprint.settings
                for name in ("pretrained", "max_minutes", "unlabelled"):
                    if name in settings.given - recipe.changes.keys():
                        raise VoxmixError(f"its bundle sets {name}, which a study cannot take: {REFUSED[name]}.")
                blueprint.check()
                length = blueprint.steps, blueprint.batch_size, settings.preset
                training, testing = (fingerprint(blueprint.config, settings, what) for what in (WEIGHTS, MASKS))
                if recipe.planned_on:  # other cases than the run's own decide these
                    fitted = ("spacing", "patch_size", *blueprint.recipe.architecture)
                    training |= {name: blueprint.recipe.values[name] for name in fitted}
                prediction = {name: getattr(settings, name) for name in PREDICTION}
                refuse_idle = partial(refuse_idle_settings, blueprint.recipe, recipe.arm.changes)
                self._built[key] = Built(length, training, testing, prediction, refuse_idle)
        return self._built[key]

    def from_scratch(self, arm: Arm, extra: Mapping[str, Any], data: Cohort, cases: Sequence[Case]) -> ArmRecipe:
        recipe, target = self._plain(arm, extra, data, cases), 0
        key = digest(arm.name, extra, [case.label for case in recipe.planned_on or cases])
        if key not in self._solved:
            ratio = VARIANTS[arm.bundle].cpu.get("parameter_ratio") if arm.bundle in VARIANTS else None
            if strict := arm.match and arm is not self.baseline:
                target = self.from_scratch(self.baseline, extra, data, cases).blueprint().parameters
            elif ratio and recipe.changes.keys() & _SIZES and not arm.changes.keys() & _SIZES:
                # A width for all arms would erase the size that a variant has relative to transformer.
                plain = self._plain(replace(arm, bundle="transformer", changes={}), extra, data, cases)
                target = round(ratio * replace(plain, changes=_whole(plain.changes)).blueprint().parameters)
            with arm.blamed():
                sized = recipe if strict else replace(recipe, changes=_whole(recipe.changes))
                widths = sized.blueprint().matched(target, strict) if target else {}
            kept = {name: value for name, value in recipe.changes.items() if not (widths and name == "parameter_ratio")}
            self._solved[key] = replace(recipe, changes=kept | widths)
        return replace(self._solved[key], cases=cases)

    def self_supervised(
        self, scratch: ArmRecipe, extra: Mapping[str, Any], data: Cohort, cases: Sequence[Case]
    ) -> ArmRecipe:
        """Pretraining of the very encoder that ``scratch`` trains from random weights, on unlabelled ``cases``."""
        key = digest(scratch.arm.name, extra, [case.label for case in scratch.planned_on or scratch.cases])
        if key not in self._encoder_changes:
            arm, arm_changes = scratch.arm, scratch.changes
            if arm.bundle not in ENCODERS or any(name.lstrip("+").startswith("network") for name in arm_changes):
                raise arm.entry.error(
                    f"{arm.name} has no encoder that self-supervision can train: only Swin UNETR and the thesis's "
                    "variants do. List the pretraining's 'arms'."
                )
            taken = train_config(PRETRAINER).keys()
            extra = {
                name: value for name, value in extra.items() if name in taken or self.study.train.get(name) != value
            }
            changes = {name: value for name, value in arm_changes.items() if name in _TO_SELF_SUPERVISION}
            if isinstance(spacing := changes.get("spacing"), list):  # views turn in the slice plane
                changes["spacing"] = [spacing[0], *[max(spacing[1:])] * 2]
            changes = with_changes(changes, extra)
            planned = scratch.blueprint()
            if planned.settings.preset == "auto":  # the encoder sees what the network will see, made square
                (depth, *sides), (step, *pixel) = planned.plan.patch_size, planned.plan.spacing
                changes = {"patch_size": [depth, *[min(sides)] * 2], "spacing": [step, *[max(pixel)] * 2]} | changes
            self._encoder_changes[key] = changes | dict(planned.recipe.architecture) | {"encoder": arm.bundle}
        return ArmRecipe(replace(scratch.arm, bundle=PRETRAINER, changes={}), self._encoder_changes[key], data, cases)

    def tuning(
        self, arm: Arm, extra: Mapping[str, Any], data: Cohort, cases: Sequence[Case], start: ArmRecipe | Record
    ) -> ArmRecipe:
        """The recipe that goes on from a pretraining's recipe, or from a trained bundle's record."""
        recipe = self._plain(arm, extra, data, cases)
        changes = dict(recipe.changes)
        is_encoder = start.arm.bundle == PRETRAINER if isinstance(start, ArmRecipe) else start.self_supervised
        if is_encoder and _is_auto(arm, changes):  # whose network is that of the run from random weights
            return self.from_scratch(arm, extra, data, cases)
        if isinstance(start, ArmRecipe):
            changes |= {name: value for name, value in start.changes.items() if name.startswith("network_def")}
        else:
            asked = {name: value for name, value in arm.changes.items() if name in {*_INHERITED, *MIXING}}
            asked["ablate"] = changes.get("ablate") or False
            asked["variant"] = train_config(arm.bundle)["variant"]
            then = start.identity | lineage_of(start) | {"ablate": start.architecture.get("ablate", False)}
            other = [name for name, value in asked.items() if checksum(value) != checksum(then.get(name))]
            if other := other + ["match_parameters"] * (arm.match and arm is not self.baseline):
                raise arm.entry.error(
                    f"{arm.name} differs in {some(other)} from the pretrained {then['variant']}, so it cannot start "
                    "from that. List the pretraining's 'arms'."
                )
        return replace(recipe, changes={name: value for name, value in changes.items() if name not in _INHERITED})

    def _plain(self, arm: Arm, extra: Mapping[str, Any], data: Cohort, cases: Sequence[Case]) -> ArmRecipe:
        """The study's settings, less those that this arm's bundle has no use for, and then the arm's own."""
        lacking = (_OPTIONAL | _OPTIONAL_AT_DEFAULT) - train_config(arm.bundle).keys()
        common = {
            name: value
            for name, value in with_changes(self.study.train, extra).items()
            if name not in lacking or (name in _OPTIONAL_AT_DEFAULT and value != DEFAULTS[name])
        }
        if _is_auto(arm, common):  # auto would give bfloat16 to some arms only, and plan each for its own card
            common = {"cpu_bfloat16": False, **self.study.machine, **common}
        with arm.blamed():
            changes = with_channels(common | dict(arm.changes))
        return ArmRecipe(arm, changes, data, cases, self.planned_on if data is self.data else (), not self.planned_on)


def _is_auto(arm: Arm, changes: Mapping[str, Any]) -> bool:
    return changes.get("preset", train_config(arm.bundle).get("preset")) == "auto"


def _whole(changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if name != "ablate"}
