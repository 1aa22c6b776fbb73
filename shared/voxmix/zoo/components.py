"""The pieces from which the templates build their configs."""

from typing import Any

from ..config.trained import DEVICE, package
from ..config.tree import Tree, checksums, main_ids
from .networks import Network
from .variants import Variant

REGIONS = "$@plan.region_classes"
_ABOUT_CHECKSUMS = "Of each id as the bundle came with it. voxmix tells your edits by them, so leave them as they are."


def ours(name: str, about: str = "", needs: str = "", /, **arguments: Any) -> Tree:
    """A component of ``voxmix.parts`` or, with a dot in its ``name``, of ``voxmix``. ``needs`` is built first."""
    return stock(f"voxmix.{name}" if "." in name else f"voxmix.parts.{name}", about, needs, **arguments)


def stock(name: str, about: str = "", needs: str = "", /, **arguments: Any) -> Tree:
    notes = {"_desc_": about, "_requires_": needs and f"@{needs}"}
    return {"_target_": name, **{key: text for key, text in notes.items() if text}, **arguments}


def refs(*names: str) -> Tree:
    return {name: f"@{name}" for name in names}


def with_checksums(tree: Tree) -> Tree:
    listed = checksums(tree, [*main_ids(tree), "network_def#_target_"])
    return tree | {"checksums": {"_desc_": _ABOUT_CHECKSUMS, **listed}}


def start() -> Tree:
    return {
        "device": DEVICE,
        "initialize": ["$import os", "$import sys", "$sys.path.insert(0, os.path.abspath(str(@bundle_root)))"],
        "package": package(),
        "workflow": ours("find_workflow", "", "package"),
    }


def network_def(variant: Variant, needs: str, shape: Tree, architecture: Tree, ablate: Any) -> Tree:
    if isinstance(variant, Network):
        name, positional, ablatable = f"nets.published.{variant.target}", variant.positional, bool(variant.removed)
    else:
        name = "nets.MixerUNet" if variant.mixer else "nets.unet"
        positional = ablatable = bool(variant.mixer)
    lacking = {"parameter_ratio", "ablate", *["patch_size"] * (not positional)}
    arguments = {key: value for key, value in (shape | architecture).items() if key not in lacking}
    about = "The network. It returns logits, or a list of them with the finest first."
    return ours(name, about, needs, **arguments, **({"ablate": ablate} if ablatable else {}))
