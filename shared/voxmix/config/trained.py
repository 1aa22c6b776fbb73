"""The configs of a trained bundle: those that ran, with the values that ran and without all that was local."""

from collections.abc import Collection, Mapping
from typing import Any

from .. import __version__
from .settings import ARCHITECTURE, DEFAULTS, INHERITED, RUN, SETTINGS
from .tree import Tree, checksums, copied, literal, needed, part, references, target, walk

CONFIG_FORMAT = 2
DEVICE = "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')"
DATA_LISTS = {"train": "$@cases.training", "validate": "$@cases.held_out"}
#: Handlers that hold one run's server or starting weights.
_LOCAL_HANDLERS = ("MLFlowHandler", "CheckpointLoader")


def package() -> Tree:
    """The component that all others of ours need first, since it makes a packed bundle's copy importable.

    Every release has its target, so each can say that a config is too new or too old for it.
    """
    versions = {"version": __version__, "config_format": CONFIG_FORMAT}
    return {"_target_": "voxmix.bundle.guard.require", "_requires_": "@initialize", **versions}


def plan_component(plan: Mapping[str, Any]) -> Tree:
    about = "The preprocessing plan: how a scan becomes the network's input."
    return {"_target_": "voxmix.parts.Plan", "_desc_": about, "_requires_": "@package", **literal(dict(plan))}


def differences(values: Mapping[str, Any], base: Mapping[str, Any]) -> Tree:
    return {name: value for name, value in values.items() if name in base and value != base[name]}


def trained_config(ran: Tree, values: Mapping[str, Any], given: Collection[str], plan: Mapping[str, Any]) -> Tree:
    """``train.json`` for a run of the config ``ran``, whose settings came to ``values``.

    The presets become differences from those values. Training again therefore fits to its data whatever was
    ``"auto"``, and keeps what was ``given``. Outside the preset ``auto`` it also keeps the architecture.
    """
    tree, preset = copied(ran), str(ran["preset"]).strip().lower()
    names = [name for name in tree["checksums"] if name in SETTINGS]
    geometry = {name: plan[name] for name in ("spacing", "patch_size")}
    kept = {name: values.get(name) for name in names if not SETTINGS[name].local} | geometry
    given = [
        name for name in given if name in kept and name not in RUN and not (name in geometry and ran[name] == "auto")
    ]
    top = {name: tree[name] for name in kept if name not in given}
    top |= {name: part(tree, f"stored_plan#{name}") for name in geometry if references(top.get(name))}
    for name in tree["presets"].keys() - {"_desc_"}:
        layer = {key: value for key, value in (top | tree["presets"][name]).items() if key not in RUN}
        if name == "auto":
            planned = {key: "auto" for key in tree["presets"][name] if layer.get(key) == "auto"}
            tree["presets"][name] = differences(layer, kept) | planned
        elif name == preset:
            tree["presets"][name] = {key: "auto" for key in geometry if layer.get(key) == "auto"}
        else:
            tree["presets"][name] = differences(layer, kept)
    tree |= {name: DEFAULTS[name] for name in names} | literal(kept)
    tree |= {name: f"@stored_plan#{name}" for name in geometry}
    tree |= {"bundle_root": ".", "output_dir": literal(f"runs/{tree['variant']}"), "preset": preset, "trained": True}
    tree |= {"device": DEVICE, "parallel_network": "@network", "package": package(), "training": "%run"}
    tree["stored_plan"] = plan_component(plan)
    tree["_desc_"] = "A trained bundle. These are the values that ran."
    for section, data in DATA_LISTS.items():
        tree[section]["dataset"]["data"] = data
        if isinstance(handlers := tree[section].get("handlers"), list):
            handlers[:] = [handler for handler in handlers if not target(handler).endswith(_LOCAL_HANDLERS)]
    tree["checksums"] |= checksums(
        tree, [*names, "preset", "presets", "bundle_root", "package", "stored_plan", "trained"]
    )
    tree["checksums"] |= {name: "given" for name in given if preset == "auto" or name not in ARCHITECTURE}
    # The user's own ids may hold data lists. Only those that something still refers to are kept.
    shipped = {name.partition("#")[0] for name in tree["checksums"]} | {"checksums"}
    return _with_referenced({name: node for name, node in tree.items() if name in shipped}, tree)


def trained_inference(source: Tree, train: Tree, network: Tree, has_locator: bool) -> Tree:
    """The untrained bundle's ``inference.json``, for the trained ``train.json`` and its ``network`` with literals."""
    tree = copied(source) | {name: train[name] for name in INHERITED if name in train}
    tree |= {"package": package(), "trained": True, "folds": {}, "plan": train["stored_plan"]}
    network = {"_target_": network["_target_"], "_requires_": "@package"} | network
    if any(target(node).startswith("scripts.") for node in walk([network, train.get("mixer"), tree.get("mixer")])):
        network["_requires_"] = "@workflow"  # which makes the bundle's own code importable wherever MONAI loads it
    for node in (network, network.get("encoder", {})):
        if part(node, "patch_size") == tree["plan"]["patch_size"]:
            node["patch_size"] = "@plan#patch_size"
    if isinstance(train.get("ablate"), list):
        removal = {"_target_": "voxmix.nets.remove_modules", "_requires_": "@package"}
        network = removal | {"network": network, "names": train["ablate"]}
    tree["network_def"] = network
    if target(part(tree, "inferer#search")) == "voxmix.parts.Search":
        tree["inferer"]["search"]["expected"] = has_locator
    tree["checksums"] |= checksums(tree, [name for name in INHERITED if name in tree])
    geometry = {name: f"@plan#{name}" for name in ("spacing", "patch_size")}
    return _with_referenced(tree, train | geometry)


def _with_referenced(tree: Tree, others: Tree) -> Tree:
    """``tree``, with the imports of ``others`` and those of its ids that ``tree`` refers to. The checksums are last."""
    wanted = {name.partition("#")[0] for name in needed(others, ["imports", *references(tree)], stop=tree)}
    tree = tree | {name: node for name, node in others.items() if name in wanted}
    return {name: tree[name] for name in sorted(tree, key=lambda name: name == "checksums")}
