"""What each arm trains with: the study's settings and its own, checked for fairness, with its widths solved."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..bundle.cohort import Cohort
from ..bundle.encoders import ENCODERS
from ..bundle.initial_weights import lineage_of
from ..data.cases import Case
from ..errors import VoxmixError, some
from ..files import digest
from ..settings.networks import PRETRAINER
from ..settings.row import Affects
from ..settings.table import ADDED, ARCHITECTURE, MIXING, SETTINGS
from ..settings.variants import VARIANTS
from ..store.catalog import train_config
from ..store.departures import same_config
from ..store.fingerprint import fingerprint
from ..store.record import Record
from .arms import REFUSED, Arm
from .network import Blueprint, with_channels
from .spec import Study, with_changes

_SIZES = {"width", "embed_width", "parameter_ratio"}
#: What comes with pretrained weights.
_INHERITED = ARCHITECTURE.keys() - {"drop_path"}
#: What self-supervised pretraining takes from an arm besides its architecture. The rest of its recipe is its own.
_TO_SELF_SUPERVISION = {"preset", "imports", *MIXING, *(name for name, row in SETTINGS.items() if row.to_encoder)}
#: A study's value for one of these passes over the bundles that lack it.
_OPTIONAL = {*ARCHITECTURE, *ADDED, *(name for name, row in SETTINGS.items() if row.optional)}


@dataclass(frozen=True)
class Recipe:
    """An arm on a list of cases: all of a run but the seed."""

    arm: Arm
    changes: Mapping[str, Any]
    data: Cohort
    cases: Sequence[Case]

    def blueprint(self, warn_of: Collection[str] = ()) -> Blueprint:
        return Blueprint(self.arm.bundle, self.changes, self.data, [case.to_item() for case in self.cases], warn_of)


@dataclass(frozen=True)
class Built:
    """What a recipe's config gives. Only under the preset ``auto`` does that depend on the cases.

    Attributes:
        length: the steps, the batch size and the preset.
        training, testing: the fingerprints of its weights and of its scores.
    """

    length: tuple[int, int, str]
    training: dict[str, Any]
    testing: dict[str, Any]


class Recipes:
    """In each method, ``extra`` are a pretraining's changes to the study's settings."""

    def __init__(self, study: Study) -> None:
        self.study, self.arms = study, [arm for arm in study.arms.values() if not arm.given]
        # Where the study's baseline is not trained here, the others are held against the first that is.
        baseline = study.arms[study.analysis.baseline]
        self.baseline = next(iter(self.arms), baseline) if baseline.given else baseline
        self._solved: dict[str, Recipe] = {}
        self._own: dict[str, dict[str, Any]] = {}
        self._built: dict[str, Built] = {}

    def refuse_unfair(self, data: Cohort, cases: Sequence[Case]) -> None:
        """Refuse an arm whose bundle or overrides bring another length, batch size or preset than the baseline's."""
        for arm in self.arms:
            wanted = self.length(self._plain(self.baseline, {}, data, cases))
            if (own := self.length(self._plain(arm, {}, data, cases))) != wanted:
                raise arm.entry.error(
                    "{} would take {} steps of {} patches at the preset {}, and the baseline {} of {} at {}. "
                    "Give max_steps, batch_size and preset under 'train' alone.".format(arm.name, *own, *wanted)
                )

    def length(self, recipe: Recipe) -> tuple[int, int, str]:
        return self.built(recipe).length

    def built(self, recipe: Recipe) -> Built:
        """The first call also shows that the network can be built."""
        fitted = _is_auto(recipe.arm, recipe.changes)
        key = digest(recipe.arm.bundle, recipe.changes, [case.label for case in recipe.cases if fitted])
        if key not in self._built:
            with recipe.arm.blamed():
                # A setting for all arms may well pass one by, but the arm's own are meant to act.
                blueprint = recipe.blueprint(warn_of=recipe.arm.changes)
                settings = blueprint.settings
                for name in ("pretrained", "max_minutes"):
                    if name in settings.given:
                        raise VoxmixError(f"its bundle sets {name}, which a study cannot take: {REFUSED[name]}.")
                blueprint.check()
                length = blueprint.steps, blueprint.batch_size, settings.preset
                self._built[key] = Built(length, fingerprint(settings), fingerprint(settings, Affects.PREDICTION))
        return self._built[key]

    def from_scratch(self, arm: Arm, extra: Mapping[str, Any], data: Cohort, cases: Sequence[Case]) -> Recipe:
        key = digest(arm.name, extra, [case.label for case in cases])
        if key not in self._solved:
            recipe, target = self._plain(arm, extra, data, cases), 0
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
        return self._solved[key]

    def self_supervised(self, scratch: Recipe, extra: Mapping[str, Any], data: Cohort, cases: Sequence[Case]) -> Recipe:
        """Pretraining of the very encoder that ``scratch`` trains from random weights, on unlabelled ``cases``."""
        if (key := digest(scratch.arm.name, extra, [case.label for case in scratch.cases], "encoder")) not in self._own:
            arm, own = scratch.arm, scratch.changes
            if arm.bundle not in ENCODERS or any(name.lstrip("+").startswith("network") for name in own):
                raise arm.entry.error(
                    f"{arm.name} has no encoder that self-supervision can train: only Swin UNETR and the thesis's "
                    "variants do. List the pretraining's 'arms'."
                )
            taken = train_config(PRETRAINER).keys()
            extra = {name: one for name, one in extra.items() if name in taken or self.study.train.get(name) != one}
            changes = {name: value for name, value in own.items() if name in _TO_SELF_SUPERVISION}
            if isinstance(spacing := changes.get("spacing"), list):  # views turn in the slice plane
                changes["spacing"] = [spacing[0], *[max(spacing[1:])] * 2]
            changes = with_changes(changes, extra)
            self._own[key] = changes | scratch.blueprint().get("architecture") | {"encoder": arm.bundle}
        return Recipe(replace(scratch.arm, bundle=PRETRAINER, changes={}), self._own[key], data, cases)

    def tuning(
        self, arm: Arm, extra: Mapping[str, Any], data: Cohort, cases: Sequence[Case], start: Recipe | Record
    ) -> Recipe:
        """The recipe that goes on from a pretraining's recipe, or from a trained bundle's record."""
        changes = dict(self._plain(arm, extra, data, cases).changes)
        if isinstance(start, Recipe):
            changes |= {name: value for name, value in start.changes.items() if name.startswith("network_def")}
        else:
            own = {name: value for name, value in arm.changes.items() if name in {*_INHERITED, *MIXING}}
            own["ablate"] = changes.get("ablate") or False
            own["variant"] = train_config(arm.bundle)["variant"]
            then = start.identity | lineage_of(start) | {"ablate": start.architecture.get("ablate", False)}
            other = [name for name, value in own.items() if not same_config(value, then.get(name))]
            if other := other + ["match_parameters"] * (arm.match and arm is not self.baseline):
                raise arm.entry.error(
                    f"{arm.name} differs in {some(other)} from the pretrained {then['variant']}, so it cannot start "
                    "from that. List the pretraining's 'arms'."
                )
        return Recipe(arm, {name: value for name, value in changes.items() if name not in _INHERITED}, data, cases)

    def _plain(self, arm: Arm, extra: Mapping[str, Any], data: Cohort, cases: Sequence[Case]) -> Recipe:
        """The study's settings, less those that this arm's bundle has no use for, and then the arm's own."""
        unused = _OPTIONAL - train_config(arm.bundle).keys()
        common = {
            name: value
            for name, value in with_changes(self.study.train, extra).items()
            if name not in unused or ADDED.get(name, value) != value
        }
        if _is_auto(arm, common) and "cpu_bfloat16" not in unused:  # auto would give it to some arms only
            common.setdefault("cpu_bfloat16", False)
        with arm.blamed():
            return Recipe(arm, with_channels(common | dict(arm.changes)), data, cases)


def _is_auto(arm: Arm, changes: Mapping[str, Any]) -> bool:
    return changes.get("preset", train_config(arm.bundle).get("preset")) == "auto"


def _whole(changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in changes.items() if name != "ablate"}
