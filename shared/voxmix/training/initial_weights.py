"""From a network as its config has it to one that is ready to train: seeded, ablated and pretrained."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..bundle.catalog import WEIGHTS
from ..bundle.record import UNKNOWN_SCANS, Record
from ..config.settings import DEFAULTS, MIXING, Settings
from ..config.tree import checksum
from ..dataset.channels import SUV
from ..errors import VoxmixError, some
from ..nets.ablation import remove_modules, transformer_modules
from ..planning.recipe import Recipe
from ..transforms.plan import Plan
from ..util.console import say
from ..util.files import digest
from ..util.names import are_reordered
from ..util.weights import load_tensors
from ..zoo.networks import NETWORKS, SEGMENTERS
from .transfer import freeze_encoder, read_swin_encoder, rescale_stem, transfer_weights

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Linear)


def start_network(network: Any, recipe: Recipe, device: str | torch.device) -> nn.Module:
    """``network`` on its device, ablated if that is asked for, and with the pretrained weights if there are any."""
    settings, plan, is_pretraining = recipe.settings, recipe.plan, recipe.request.family == "encoder"
    if not is_pretraining:
        ablated(network, settings.ablate, plan)
    if settings.background_logit:
        lean_to_background(network, plan.out_channels, settings.background_logit, bool(plan.regions))
    if settings.pretrained:  # in pretraining, the tasks' heads start afresh
        load_pretrained(network.encoder if is_pretraining else network, settings.pretrained, recipe)
    elif settings.freeze_encoder:
        raise VoxmixError("--freeze_encoder would freeze random weights. Pass --pretrained too.")
    return network.to(device)


def output_biases(network: nn.Module, classes: int) -> list[Tensor]:
    """The biases of the layers that ``weight_roles`` calls heads, or else of all with one output a class."""
    biases: list[Tensor | None]
    if roles := getattr(network, "weight_roles", None):
        heads = roles()["heads"]
        biases = [bias for name, bias in network.named_parameters() if name.startswith(heads) and name.endswith("bias")]
    else:
        biases = [layer.bias for layer in network.modules() if isinstance(layer, _CONVOLUTIONS)]
    return [bias for bias in biases if bias is not None and bias.shape == (classes,)]


def lean_to_background(network: nn.Module, classes: int, logit: float, regions: bool = False) -> None:
    """Set the output biases to ``logit`` for the background and to zero for the organs; for ``regions``, to minus it.

    A network that starts from even odds spends its first few hundred steps on learning that organs are rare.
    """
    with torch.no_grad():
        for bias in output_biases(network, classes):
            if regions:
                bias.fill_(-logit)
            else:
                bias.zero_()[0] = logit


def build_seeded(settings: Settings, build: Callable[[], nn.Module]) -> nn.Module:
    """The network from ``seed``. With ``weights_seed``, each layer is drawn from a stream of its own.

    A layer's stream follows from its kind, its shape and how many like it came before. So two networks with one seed
    start the layers that they share from the same weights, whatever lies between those.
    """
    torch.manual_seed(settings.seed)
    if settings.weights_seed is None:
        return build()
    counts = Counter[str]()

    def reseed(layer: nn.Module, name: str, new: Tensor) -> None:
        kind = digest(type(layer).__name__, name, [weight.shape for weight in (*layer.parameters(recurse=False), new)])
        counts[kind] += 1
        torch.manual_seed(int(digest(settings.seed, settings.weights_seed, kind, counts[kind])[:15], 16))

    with register_module_parameter_registration_hook(reseed):
        return build()


def ablated(network: nn.Module, ablate: bool | list[str] | None, plan: Plan) -> nn.Module:
    """``network`` without the modules that ``ablate`` names. If that is true, the network must have been built so."""
    if ablate is True and not getattr(network, "ablated", False):
        if names := transformer_modules(network):
            raise VoxmixError(
                "ablate does not know what to remove from this network. Name the modules, as in "
                f"--ablate '{','.join(names[:8])}'."
            )
        raise VoxmixError("this network has no Transformer to ablate. Leave ablate out, or name the modules to remove.")
    if isinstance(ablate, list):
        remove_modules(network, ablate, (1, plan.in_channels, *plan.patch_size))
    return network


def lineage(variant: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The variant and its mixing. For self-supervised pretraining they are the encoder's, unless ``given``."""
    mixing = {name: given[name] for name in MIXING if given.get(name) is not None}
    return {"variant": variant, **(SEGMENTERS[variant].mixing if variant in SEGMENTERS else {}), **mixing}


def lineage_of(record: Record) -> dict[str, Any]:
    return lineage(record.identity.get("encoder", record.variant), record.identity)


def load_pretrained(network: nn.Module, source: Path, recipe: Recipe) -> None:
    """Load a trained bundle, a self-supervised one, or a file with Swin UNETR's encoder."""
    settings, plan, old = recipe.settings, recipe.plan, recipe.request.pretrained
    if not old:
        weights = read_swin_encoder(source, network)
        channels = [""] * weights["swinViT.patch_embed.proj.weight"].shape[1]
        then = replace(plan, channels=channels)
        say(f"note: {source} does not say which scans it has seen. See to it that you do not test on them.")
        if any(plan.intensity) and settings.normalise != "unit":
            say("note: the published encoder knows CT as values from 0 to 1. Pass --normalise unit, or a --task.")
    else:
        tree = recipe.config.tree
        _require_kin(
            source, lineage_of(old), lineage(settings.encoder or tree["variant"], tree), bool(settings.encoder)
        )
        weights, then = load_tensors(source / WEIGHTS), Plan(**old.plan)
        if not old.knows_its_scans:
            say(f"note: {source}: {UNKNOWN_SCANS}")
        if old.self_supervised and recipe.request.undecided:
            _require_planned_network(source, old, recipe.architecture)
        if old.self_supervised or old.variant in NETWORKS:
            _require_heads(source, old, recipe.architecture)
        if old.self_supervised:  # the tasks' heads stay behind
            encoder = {
                key.removeprefix("encoder."): tensor for key, tensor in weights.items() if key.startswith("encoder.")
            }
            weights = rescale_stem(network, encoder, then, plan)
            _compare_scans(source, then, plan)
        elif (task := old.identity.get("task")) and not settings.task:
            say(f"note: {source} was trained with --task {task}, and this run is not. Pass that for the same settings.")
    try:
        say(f"{source}: {transfer_weights(network, weights, then, plan)}")
    except VoxmixError as error:
        raise VoxmixError(f"{source}: {error}") from None
    if settings.freeze_encoder:  # a frozen stem could never learn a new channel
        freeze_encoder(network, except_stem=plan.in_channels > then.in_channels)


def _require_kin(source: Path, then: Mapping[str, Any], now: Mapping[str, Any], pretraining: bool) -> None:
    if (old := then["variant"]) != now["variant"]:
        remedy = f"Pass --encoder {old}" if pretraining else f"Train {old} from it"
        raise VoxmixError(f"{source}: is the variant {old}, not {now['variant']}. {remedy}.")
    for name in MIXING:
        if checksum(then.get(name)) != checksum(now.get(name)):
            raise VoxmixError(f"{source}: was trained with {name} {then.get(name)}. Give this run the same {name}.")


def _require_planned_network(source: Path, old: Record, planned: Mapping[str, Any]) -> None:
    """Under ``auto`` the network is that of a run from random weights, so the encoder must be that network's."""
    then = {name: DEFAULTS[name] for name in ("layout", "strides", "kernels")} | old.architecture
    free = ("strides", "token_size") if "layout" in planned else ("drop_path", "window")  # no weight's shape has them
    shaping = [name for name in planned if name not in free]
    if other := [name for name in shaping if then.get(name) != planned[name]]:
        wanted = {name: planned[name] for name in (*other, "strides") if name in planned}
        flags = " ".join(f"--{name} '{value}'".replace(", ", ",") for name, value in wanted.items())
        raise VoxmixError(
            f"{source}: is not the encoder of the network that auto builds for these data. It differs in "
            f"{some(other)}, so a gain would not be the pretraining's. Pretrain with --preset auto {flags}, or "
            f"fine-tune with --preset {old.preset if old.preset != 'auto' else 'cpu'} to get the encoder's own network."
        )


def _require_heads(source: Path, old: Record, architecture: Mapping[str, Any]) -> None:
    """Without a bias table, another number of heads changes no weight's shape."""
    then, now = old.architecture.get("heads"), architecture.get("heads")
    if then != now:
        raise VoxmixError(f"{source}: was trained with heads {then}, not {now}. Leave heads out.")


def _compare_scans(source: Path, then: Plan, now: Plan) -> None:
    if are_reordered(then.channels, now.channels):
        raise VoxmixError(
            f"{source}: takes the channels {some(then.channels, 10)}, but these data have {some(now.channels, 10)}. "
            "Give them in the same order."
        )
    if any(then.intensity) != any(now.intensity) or (SUV in then.scaling) != (SUV in now.scaling):
        say(f"warning: {source} was pretrained on {some(then.inputs)}, but these scans are {some(now.inputs)}.")
    if not all(2 / 3 <= old / new <= 1.5 for old, new in zip(then.spacing, now.spacing, strict=True)):
        old, new = ("×".join(f"{side:.3g}" for side in plan.spacing) for plan in (then, now))
        say(f"note: {source} was pretrained at {old} mm, and this run is at {new} mm. --spacing sets either.")
