"""What is refused before the first step, so that nothing fails only when the hours have been spent."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from monai.engines import SupervisedTrainer
from torch import Tensor

from ..bundle.writing import source_bundle
from ..config.checks import check_config, find_target, unread_settings
from ..config.tree import part, target
from ..dataset.channels import SUV
from ..errors import VoxmixError, out_of_memory, root_cause, user_error
from ..inference.evaluator import ScanEvaluator
from ..inference.windows import SlidingWindows
from ..nets.mixer.mixers import MIXERS
from ..nets.outputs import finest
from ..planning.cohort import Cohort
from ..planning.encoders import ENCODERS
from ..planning.recipe import Recipe, training_list
from ..planning.request import Request
from ..transforms.patches import PatchDataset
from ..util import ranks
from ..util.console import say
from .losses import PartialLabels, is_for_classes, takes_partial_labels
from .run_folder import check_target

_PREDICTING = ("validate#preprocessing", "validate#inferer", "validate#postprocessing")


def check_request(request: Request, cases: Cohort) -> None:
    """Refuse bad settings and a folder that is not ours. No case is read."""
    config, settings = request.config, request.settings
    check_config(config, "training")
    if settings.batch_size % ranks.count():
        raise VoxmixError(f"{ranks.count()} ranks cannot share a batch of {settings.batch_size}. Set --batch_size.")
    keeps_split = cases.reads_split_in(settings.output_dir)
    check_target(settings.output_dir, source_bundle(config), settings.overwrite, keeps_split)
    if settings.memory_gb and settings.preset != "auto":
        raise VoxmixError(f"memory_gb has no effect on the preset {settings.preset}. Pass --preset auto too.")
    if settings.keep_plan and not (config.trained or (settings.pretrained and request.family != "encoder")):
        raise VoxmixError("--keep_plan needs a plan to keep. Pass --pretrained too, or train a trained bundle.")
    if request.pretrained and request.pretrained.plan.get("first_part"):
        raise VoxmixError(f"{settings.pretrained}: is merged from several networks. Import one part alone to tune it.")
    if settings.keep_plan and not settings.pretrained and part(config.tree, "stored_plan#nnunet#zoom"):
        raise VoxmixError("TotalSegmentator's plan cannot be trained with. Give its bundle as --pretrained.")
    kind = find_target(target(part(config.tree, "train#dataset")), "train#dataset#")
    if isinstance(kind, type) and not issubclass(kind, PatchDataset):
        raise VoxmixError(
            f"train#dataset cannot be a {kind.__name__}: resuming needs voxmix's stream of patches, which caches the "
            "prepared cases itself. Set train#dataset#data or train#preprocessing instead."
        )
    if settings.fold != "each":  # each fold's own run says these
        _mention_changes(request)


def _mention_changes(request: Request) -> None:
    config = request.config
    for name in (name for name in _PREDICTING if name in config.changed):
        say(f"warning: {name} is changed. Make the same change in the trained bundle's inference.json.")
    if config.trained and not request.settings.pretrained:
        say("note: this repeats the bundle's recipe from random weights. To start from its weights, pass --pretrained.")
    if config.overridden is None and config.tree["presets"][request.preset]:
        say(
            f"note: this launcher does not tell which ids it has set, so the preset {request.preset} replaces each "
            f"value that is still the config's own. To keep one, set it as presets#{request.preset}#NAME."
        )


def check_cases(request: Request, cases: Cohort) -> None:
    """Refuse faulty data, and a fold that cannot be held out."""
    cases.use_cache()
    cases.require_fold()
    items = training_list(request, cases)
    if not items or items == cases.training:
        cases.require_split()
    elif request.settings.splits:
        raise VoxmixError("--splits chooses the training cases, and so does your own data list. Give one of the two.")
    cases.mention_other_splits()


def refuse_idle_settings(recipe: Recipe, names: Collection[str]) -> None:
    """Refuse those of the given settings ``names`` that this recipe has no use for, although its bundle has them."""
    request, settings, tree = recipe.request, recipe.settings, recipe.config.tree
    mixer = tree.get("mixer") or (ENCODERS[settings.encoder].mixer if settings.encoder else None)
    is_shipped_network = "network_def" not in recipe.config.changed
    reasons: dict[str, str] = {}
    if not recipe.config.has_changed_parts:
        reasons |= dict.fromkeys(unread_settings(recipe.config), "no part of this bundle refers to it")
    is_shipped_mixer = isinstance(mixer, str) and mixer in MIXERS and is_shipped_network
    if is_shipped_mixer and mixer != "attention" and not settings.parameter_ratio:
        reasons |= dict.fromkeys(("heads", "window"), f"the mixer {mixer} has no attention")
    if recipe.architecture.get("layout", "thesis") != "thesis":
        reasons["token_size"] = f"the layout {recipe.architecture['layout']} has no tokens"
    if settings.parameter_ratio and isinstance(settings.width, int):
        reasons["width"] = "parameter_ratio solves the widths"
    if settings.patch_size != "auto" or settings.keep_plan:
        reasons["patch_voxels"] = "the patch's size is set otherwise"
    if recipe.plan.patch_size[0] == 1:
        reasons["in_plane"] = "a patch of one slice is always warped within it"
    if not any(recipe.plan.intensity):
        reasons["ct_window"] = "no channel is CT"
    if not settings.shading:
        reasons["local_shading"] = "shading is 0"
    if settings.fill_ignored and not any(survey.ignored for survey in recipe.surveys):
        reasons["fill_ignored"] = "no voxel has the ignore label"
    if settings.suv_scale and SUV not in recipe.plan.scaling:
        reasons["suv_scale"] = "no channel is PET in SUV"
    for name in (name for name in reasons if name in names and name in settings.given):
        is_inherited = recipe.config.trained and name not in (recipe.config.overridden or ())
        usual = tree["presets"][request.preset].get(name)
        is_true_anyway = name == "in_plane" and request.given[name] and usual == "auto"  # as the planner has it
        is_other = request.given[name] != usual and (name in recipe.config.changed or usual is not None)
        if is_other and not (is_inherited or is_true_anyway):
            raise VoxmixError(f"{name} has no effect here, because {reasons[name]}. Leave it out.")


def check_parts(recipe: Recipe, trainer: SupervisedTrainer, evaluator: ScanEvaluator, loss: Any) -> None:
    """If the user has changed a part, take one batch through the network and the loss, and one scan to its scores."""
    plan, network = recipe.plan, evaluator.network
    is_blind = isinstance(evaluator.inferer, SlidingWindows) and not evaluator.inferer.regions
    if plan.region_order and (is_blind or is_for_classes(loss)):
        raise VoxmixError(
            f"the labels are regions, but this config's {'inferer' if is_blind else 'loss'} is for classes. "
            "Keep the loss and the inferer of a shipped bundle, which take the plan's regions."
        )
    if not recipe.config.has_changed_parts:
        return
    is_partial = any(survey.ignored for survey in recipe.surveys)
    is_partial |= any(case.not_contoured(plan.labels) for case in recipe.dataset.cases)
    with torch.random.fork_rng(devices=[]), evaluator.mode(network):
        with _blamed("train#preprocessing or train#dataloader", "Each patch needs an image and a label of one size."):
            batch = next(trainer.data_loader)
            if is_partial:  # the first batch need not be
                batch["contoured"][0, -1] = False
            image, label = trainer.prepare_batch(batch, trainer.state.device)
        trainer.data_loader.restart(trainer.state.iteration)
        if is_partial and not (isinstance(label, PartialLabels) and takes_partial_labels(trainer.loss_function)):
            raise VoxmixError(
                "the data has uncontoured organs or the ignore label, which this trainer would learn as background. "
                "Keep the prepare_batch and the loss_function of train#trainer, and set your loss as 'loss'."
            )
        sides = "×".join(map(str, image.shape[2:]))
        if list(image.shape[2:]) != list(plan.patch_size):
            say(f"warning: training's patches are {sides}, but prediction's are {plan.patch_size}. Set --patch_size.")
        with torch.autocast("cuda", enabled=trainer.amp, **trainer.amp_kwargs):
            with _blamed(f"on a patch of {sides}, the network", "If it needs sides in multiples, set --patch_size."):
                outputs = network(image)
                shape = finest(outputs).shape
            if (shape[1], *shape[2:]) != (plan.out_channels, *image.shape[2:]):
                raise VoxmixError(
                    f"the network gives {shape[1]} maps of {list(shape[2:])} for a patch of {sides}. It must give "
                    f"{plan.out_channels}, one a class, of the patch's size. Set out_channels to '$@plan.out_channels'."
                )
            with _blamed("the loss", "It gets logits and class numbers, so MONAI's need to_onehot_y and softmax."):
                if math.prod(trainer.loss_function(outputs, label).shape) != 1:
                    raise VoxmixError("the loss gives several numbers for a batch. Set its reduction to 'mean'.")
        with _blamed("the validation", "Check what was changed under 'validate'."):
            _validate_one_scan(evaluator)


def _validate_one_scan(evaluator: ScanEvaluator) -> None:
    outputs: dict[torch.Size, Tensor] = {}

    def first_windows(windows: Tensor) -> Tensor:  # they stand in for the others, to save the time
        if windows.shape not in outputs:
            outputs[windows.shape] = evaluator.network(windows)
        return outputs[windows.shape]

    if len(evaluator.data_loader.dataset):
        predictor = replace(evaluator.predictor, network=first_windows)
        evaluator.try_metrics(predictor.finish(predictor.infer(evaluator.data_loader.dataset[0])))


@contextmanager
def _blamed(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if out_of_memory(error):
            raise
        cause = root_cause(error)
        raise user_error(error) or VoxmixError(
            f"{what} fails with {type(cause).__name__}: {cause}\n{remedy}"
        ) from error
