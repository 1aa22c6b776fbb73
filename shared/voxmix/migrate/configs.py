"""Configs of format 1, which voxmix 0.1 to 0.4 wrote, in today's format and with the user's edits.

Each part is respelt, and gains the arguments that the shipped part has gained. The ids that only wired a run together
are replaced. A part that nobody has edited then equals today's, so the checksums tell the edits as in any other bundle.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..config.settings import DEFAULTS, INHERITED, MIXING, PATHS, PRESET, SETTINGS, is_null, read_settings
from ..config.trained import differences, plan_component, trained_config, trained_inference
from ..config.tree import Tree, checksums, copied, is_dynamic, part, target, walk
from ..dataset.tasks import TASKS
from ..zoo.bundles import shipped_configs
from ..zoo.networks import PRETRAINER, SEGMENTERS
from ..zoo.variants import FAMILIES, short_run

_LATER_SETTINGS = "muon amp_dtype cpu_bfloat16 compile own_slices ct_window background_logit normalise checkpointing"
_LATER_SETTINGS += " warp_prob scale_range in_plane full_turn shading augment_on_device batch_dice set_aside"
_LATER_SETTINGS += " strides kernels layout ablate window_scale"
#: For each setting that some old bundle or run lacks, the value that does what that one did.
BEFORE_THE_SETTING = {name: DEFAULTS[name] for name in _LATER_SETTINGS.split()}
BEFORE_THE_SETTING |= {"locator_steps": 0, "search": "exhaustive"}

_OLD_TARGET = re.compile(r"voxmix\.(train|infer|data|ranks|nets\.pretext|bundle\.(encoders|ensemble))\.")
_RENAMED = {"join": "join_ranks", "leave": "leave_ranks", "RegionDiceCrossEntropy": "DiceCrossEntropy"}
_RESPELT = {
    r"@architecture\['(\w+)'\]": r"@\1",
    r"^@architecture$": "$@recipe.architecture",
    r"@locator_path\b": "@trained_locator",
    r"@evaluation_run\.masks": "@settings.output_dir / 'predictions'",
    r"@evaluation_run\.unseen": "@recipe.unseen",
}
#: Ids that only wired a run together.
_WIRING = {"package", "settings", "budget", "cases", "cache", "architecture", "training_run", "scans", "presets"}
_WIRING |= {"evaluation_run", "other_members", "class_loss", "region_loss", "training", "inference", "evaluation"}
_OLD_STEP = re.compile(
    r"voxmix\.|manual_seed|@(training_run|scans|other_members|evaluation_run)|evaluator\.run|\.compile"
)
#: The arguments and the transforms that parts gained after 0.4, and those that they had gained by then.
_GAINED = {"_desc_", "_requires_", "batch_dice", "regions", "painted", "runtime", "settings", "plan", "folds"}
_GAINED |= {"voxmix.parts.Focusd", "voxmix.parts.OnlyOrgansd", "voxmix.parts.AverageEnsembled"}
_GAINED |= {"voxmix.parts.RandAppearanced", "voxmix.parts.RandForeignBodyd", "local"}
_GAINED_BY_0_4 = {
    "in_plane",
    "full_turn",
    "window_scale",
    "search",
    "device",
    "amp_kwargs",
    "voxmix.parts.RandShadingd",
}
_GAINED_BY_0_4 |= {"strides", "kernels", "layout", "ablate", "checkpointing"}
#: What format 1 had, where today's template has something else of the same meaning.
_EQUIVALENT = [
    ("$@plan.patch_size", "@patch_size"),
    ("$@plan.patch_size", "@plan#patch_size"),
    ("$@plan.spacing", "@spacing"),
    ("$0.2 * @augment", "$@warp_prob * @augment"),
    ("$(@momentum, @beta2)", ["@momentum", "@beta2"]),
    ("$@settings.ablate is True", False),
    ("$@settings.repair", "@repair"),
    (1e-7, "$1e-7 if @muon else 1e-4"),  # MedNeXt's eps was a slip. A checkpoint keeps its own.
    ("@loss", {"_target_": "voxmix.parts.for_any_batch", "loss": "@loss"}),
]


def is_old(tree: Tree) -> bool:
    """Whether a config has format 1. The overlays state no format, and are told by their targets."""
    if "package" in tree:
        return part(tree, "package#config_format") == 1
    return "evaluation_run" in tree or any(target(node).startswith("voxmix.ranks.") for node in tree.values())


def migrate_config(stem: str, old: Tree, old_train: Tree) -> Tree:
    """One config of a bundle, by the stem of its file. ``old_train`` is that bundle's ``train.json``."""
    configs = shipped_configs(_shipped_name(old_train))
    shipped, old = configs[stem], copied(old)
    is_0_4 = "muon" in old_train or "weights_seed" in old_train
    names = {*configs["inference" if stem == "inference" else "train"]} & SETTINGS.keys()
    merger = _Merger(names, names - {*old_train, *old_train["presets"]["thesis"]}, is_0_4)
    tree = copied(shipped)
    for name, node in old.items():
        name = "trained_locator" if name == "locator_path" else name
        if name in ("run", "finalize"):
            tree[name] = _steps(node, shipped.get(name, []))
        elif target(node) == "voxmix.data.plan.Plan":
            fields = {key: value for key, value in node.items() if not key.startswith("_")}
            tree[name] = plan_component({}) | fields if old["trained"] else shipped.get(name)
        elif not (name in _WIRING or target(node).startswith("voxmix.bundle.")):
            tree[name] = merger.merged(respelt(_inlined(node, old)), shipped.get(name))
    for section in (tree, tree.get("validate", {})):
        _split_evaluator(section)
    if stem == "train":
        tree = _with_presets(tree, old, shipped)
    elif stem == "inference":
        tree = _for_inference(tree, old)
    return {name: tree[name] for name in sorted(tree, key=lambda name: name.endswith("checksums"))}


def respelt(node: Any) -> Any:
    """A part of an old config, overlay or study file, with today's targets and ids."""
    if isinstance(node, list):
        return list(map(respelt, node))
    if isinstance(node, Mapping):
        new = {key: respelt(child) for key, child in node.items()}
        if _OLD_TARGET.match(target(node)):
            name = target(node).rpartition(".")[2]
            new["_target_"] = f"voxmix.parts.{_RENAMED.get(name, name)}"
        if target(node) == "voxmix.infer.Search" and "path" in node:
            new["locator"] = new.pop("path")
        return new
    for pattern, replacement in _RESPELT.items() if is_dynamic(node) else ():
        node = re.sub(pattern, replacement, node)
    return node


def _shipped_name(old_train: Tree) -> str:
    """The shipped bundle that a config is, or that it is most like if it has been renamed."""
    if old_train["variant"] in (*SEGMENTERS, PRETRAINER):
        return old_train["variant"]
    thesis = old_train["presets"]["thesis"] | {name: old_train[name] for name in MIXING if name in old_train}

    def likeness(name: str) -> int:
        variant = SEGMENTERS[name]
        values = variant.presets["thesis"] | variant.mixing
        same_class = target(old_train["network_def"]).endswith(f".{getattr(variant, 'target', '')}")
        return 100 * same_class + sum(1 + (thesis[key] == values[key]) if key in thesis else -1 for key in values)

    return PRETRAINER if "encoder" in thesis else max(SEGMENTERS, key=likeness)


def _inlined(node: Any, old: Tree) -> Any:
    """``node`` with the parts that format 1 kept at ids of their own."""
    if part(node, "loss") == "$@region_loss if @plan.regions else @class_loss":
        return node | {"loss": old["class_loss"]}
    if "@other_members" in (part(node, "transforms") or ()):
        members = {key: value for key, value in old["other_members"].items() if key != "folds"}
        return node | {"transforms": [members if step == "@other_members" else step for step in node["transforms"]]}
    return node


def _steps(old: list[Any], shipped: list[Any]) -> list[Any]:
    """The shipped steps in place of the last old one of ours, among those that the user had added."""
    ours = [index for index, step in enumerate(old) if _OLD_STEP.search(str(step))]
    steps = []
    for index, step in enumerate(old):
        steps += [respelt(step)] if index not in ours else shipped if index == ours[-1] else []
    return steps


def _split_evaluator(section: Tree) -> None:
    """The evaluator's arguments that say how a scan is predicted now go to the predictor."""
    if target(evaluator := section.get("evaluator", {})) == "voxmix.parts.ScanEvaluator":
        moved = {
            key: evaluator.pop(key) for key in ("network", "inferer", "postprocessing", "device") if key in evaluator
        }
        amp = {"amp": evaluator["amp"]} if isinstance(evaluator.get("amp"), bool) else {}
        section["predictor"] |= moved | amp
        section["evaluator"] = {key: value for key, value in evaluator.items() if key not in ("amp", "amp_kwargs")}
        section["evaluator"]["predictor"] = section["predictor"]["preprocessing"].replace("preprocessing", "predictor")


class _Merger:
    """Gives an old part, once it is respelt, what the shipped one has gained.

    ``settings`` are the bundle's, and ``new_settings`` are those of them that the old config lacks.
    """

    def __init__(self, settings: set[str], new_settings: set[str], is_0_4: bool) -> None:
        self.settings, self.is_0_4 = settings, is_0_4
        # Where a new setting has taken the place of a literal, its default is that literal.
        self.equivalent = _EQUIVALENT + [(DEFAULTS[name], f"@{name}") for name in new_settings]
        self.gained = _GAINED if is_0_4 else _GAINED | _GAINED_BY_0_4

    def merged(self, old: Any, shipped: Any) -> Any:
        if isinstance(old, dict):
            return self._merged_dictionary(old, shipped if isinstance(shipped, dict) else {})
        if isinstance(old, list) and (old, shipped) not in self.equivalent:
            return self._merged_list(old, shipped if isinstance(shipped, list) else [])
        if is_dynamic(old):
            old = re.sub(r"@settings\.(\w+)", self._as_reference, old)
            old = re.sub(r"^\$(@\w+)$", r"\1", old)
        return copied(shipped) if (old, shipped) in self.equivalent else old

    def _as_reference(self, match: re.Match[str]) -> str:
        return f"@{match[1]}" if match[1] in self.settings and match[1] not in PATHS else match[0]

    def _merged_dictionary(self, old: Tree, shipped: Tree) -> Tree:
        was, now = target(old), target(shipped)
        if now == "voxmix.parts.make_optimizer" and was.rstrip("'").endswith(f"torch.optim.{shipped['kind']}"):
            if is_dynamic(was) or not self.is_0_4:  # otherwise it is the user's own, and never Muon
                old = old | {key: shipped[key] for key in ("_target_", "kind", "muon") if key in shipped}
        elif (was, now) in (
            ("voxmix.nets.BaselineUNet", "voxmix.nets.unet"),
            ("SimpleInferer", "voxmix.parts.StepInferer"),
        ):
            old = (
                old
                if self.is_0_4
                else old | {"_target_": now} | {key: shipped[key] for key in {"cpu_bfloat16"} & {*shipped}}
            )
        elif (was, now) == ("voxmix.parts.StepInferer", "SimpleInferer"):  # pretraining has no cpu_bfloat16
            return dict(shipped)
        if target(old) != now:
            return {key: self.merged(value, None) for key, value in old.items()}
        idle = [("_requires_", "@package"), ("device", "$@device if @settings.augment_on_device else None")]
        idle += [("regions", "$@plan.region_classes")]
        kept = {key: self.merged(value, shipped.get(key)) for key, value in old.items() if (key, value) not in idle}
        is_section = not now and "dataset" in shipped
        regained = {key for key, value in idle if old.get(key) == value}
        gained = {key: value for key, value in shipped.items() if is_section or key in {*self.gained, *regained, *old}}
        return copied(gained) | kept

    def _merged_list(self, old: list[Any], shipped: list[Any]) -> list[Any]:
        by_target = {target(step): step for step in shipped if target(step)}
        steps = [self.merged(step, by_target.get(target(step))) for step in old]
        for index, step in enumerate(shipped):
            if target(step) in self.gained and target(step) not in map(target, steps):
                later = [place for place, other in enumerate(steps) if "SaveImage" in target(other)]
                later += [place for place, other in enumerate(steps) if "RandShading" in target(other)]
                steps.insert(min(later, default=len(steps)) if index else 0, copied(step))
        return steps


def _with_presets(tree: Tree, old: Tree, shipped: Tree) -> Tree:
    """Format 1 had every value in each preset, and at the top only those that were given."""
    names = [name for name in shipped if name in PRESET]
    given = {name: old[name] for name in names if not is_null(old.get(name)) and old[name] != f"$@settings.{name}"}
    later = {name: BEFORE_THE_SETTING.get(name, shipped[name]) for name in names if shipped[name] is not None}
    presets = {name: dict.fromkeys(names) | later | values for name, values in old["presets"].items()}
    top = {name: presets["thesis"][name] for name in names}
    tree["presets"] |= {name: differences(values, top) for name, values in presets.items() if name != "auto"}
    family = shipped["planner"]["family"]
    if "auto" in presets and family in FAMILIES and not (old["trained"] and old["preset"] == "auto"):
        as_shipped = short_run(family, {name: shipped[name] for name in names} | shipped["presets"]["cpu"])
        tree["presets"]["auto"] |= differences(presets["auto"], as_shipped)
    for name in SETTINGS.keys() - shipped.keys():
        if old.get(name) == f"$@settings.{name}" or (name in old and old[name] is None):
            del tree[name]
    tree["checksums"] |= checksums(top, names) | dict.fromkeys(given, "given")
    tree |= top | {name: tree[name] for name in given}
    if not old["trained"]:
        return tree
    expressions = {name: tree[name] for name in given if any(map(is_dynamic, walk(tree[name])))}
    literals = read_settings(
        {
            name: tree[name]
            for name in shipped
            if name in SETTINGS and name not in {*names} - {*given} and name not in expressions
        }
    ).values
    values = (
        read_settings({name: presets[old["preset"]][name] for name in names}).values
        | TASKS.get(literals.get("task", ""), {})
        | literals
    )
    plan = tree["stored_plan"]  # whose text is protected from MONAI's parser already
    return trained_config(tree, values, given, plan) | expressions | {"stored_plan": plan}


def _for_inference(tree: Tree, old: Tree) -> Tree:
    tree |= {name: BEFORE_THE_SETTING[name] for name in INHERITED if name not in old}
    tree.pop("ablate", None)
    if not old["trained"]:
        return tree
    values = {name: tree[name] for name in INHERITED} | {"stored_plan": tree["plan"]}
    has_locator = bool(part(old, "inferer#search#expected"))
    return trained_inference(tree, values, tree["network_def"], has_locator) | {
        "folds": old["other_members"].get("folds", {})
    }
