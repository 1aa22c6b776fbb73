"""A trained bundle's model card. It is made from the record alone, so it cannot name a case or a path."""

import re
import statistics
from pathlib import Path
from typing import Any

from ..dataset.label_words import has_organ_name
from ..metrics.table import HEADLINE, LESION_COUNTS, SHORT, figure
from ..transforms.plan import Plan
from ..zoo.networks import SEGMENTERS
from .fingerprint import KEPT, changed_parts
from .record import UNKNOWN_SCANS, Record

CURVE = Path("docs", "learning_curve.png")
_RECIPE = ("batch_size", "learning_rate", "weight_decay", "warmup", "clip_norm", "foreground_share", "augment", "seed")
_PREDICT = """voxmix predict BUNDLE SCANS OUT
python -m monai.bundle run inference --config_file BUNDLE/configs/inference.json --bundle_root BUNDLE \\
    --dataset_dir SCANS --output_dir OUT"""
_LIMITS = """\
- The model knows only scans like those above. Another scanner, protocol, field of view or patient group can make it
  fail without warning, so score it on your own cases first.
- The scores come from one run and one split of one data set.
- A qualified person must check every contour."""
ADAPTED = (
    "It is adapted to the site of its unlabelled scans, so use it only there. Its labelled cases, and any held-out "
    "scores, are those of the site that it first learnt from."
)
_OTHER_FOLDS = "The others are bundles in `fold_1` and so on, each with its own card."
_PRETEXT_LIMITS = """\
- It cannot segment until it is fine-tuned.
- Solving these tasks does not show that it helps segmentation. A study against training from scratch does."""


def text(value: object) -> str:
    """Users' words, as Markdown that shows them and does nothing else."""
    return re.sub(r"[\\`*\[\]<>|&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))


def _sides(values: list[float]) -> str:
    return " × ".join(f"{side:.3g}" for side in values)


def _table(*rows: tuple[object, ...]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def changed_ids(record: Record) -> list[str]:
    """The ids in which the run's config departed from its variant's, the recipe's settings aside."""
    usual = SEGMENTERS[record.variant].mixing if record.variant in SEGMENTERS else {}
    return [name for name, value in usual.items() if record.identity.get(name) != value] + changed_parts(
        record.identity
    )


def _what_ran(record: Record) -> str:
    """The network and the optimiser as they were built, since settings can make a variant another thing."""
    network = record.built.get("network", "").partition("(")[0]
    if network == "MixerUNet" and isinstance(mixer := record.identity.get("mixer"), str):
        network = f"a U with the token mixer {mixer}"
    elif network == "unet":
        network = "a compact U-Net" if record.architecture.get("layout") == "compact" else "nnU-Net's plain U-Net"
    return f"{network}, trained with {record.built['optimiser']}" if network and not record.self_supervised else ""


def model_card(record: Record) -> str:
    plan, data, identity = record.plan, record.data, record.identity
    built, ran = record.built, record.identity | record.built
    change = f" ({text(about)})" if (about := _what_ran(record)) else ""
    if changed := changed_ids(record):
        change += f" with its own {text(', '.join(changed))} (see `configs/train.json`)"
    if ablate := record.architecture.get("ablate"):
        change += ", ablated" + (f" ({text(', '.join(ablate))})" if isinstance(ablate, list) else "")
    regions = [f"{name} ({', '.join(map(str, values))})" for name, values in plan.get("regions", {}).items()]
    organs = ", ".join(f"{v} {text(n)}" for v, n in zip(plan["label_values"], plan["label_names"], strict=True))
    low, high = map(_sides, data["spacing_range"])
    fold = f"over {len(record.folds)} folds" if record.folds else f"fold {identity['fold']}"
    data_table = _table(
        ("Item", "Value"),
        *((key.capitalize(), text(value)) for key, value in data["credit"].items()),
        ("Training cases", f"{data['cases']}, of {data['patients']} patients"),
        *_self_training(data.get("self_training", {})),
        ("Held out", f"{data['held_out']} cases ({fold}{' of a given split' * ('given_split' in data)})"),
        ("Channels", text(", ".join(Plan(**plan).inputs))),
        *[("Labels", organs)] * (not record.self_supervised),
        *[("Ignore label", "Its voxels count in neither the loss nor the scores")] * ("ignore_label" in data),
        *[("Regions", text(", ".join(regions)))] * bool(regions),
        ("Voxel size, mm (superior, anterior, right)", low if low == high else f"{low} to {high}"),
    )
    sizes = [f"{name} {text(size) if name == 'ablate' else size}" for name, size in record.architecture.items() if size]
    whole = [
        plan["label_names"][plan["label_values"].index(value)] for body in plan.get("organs", ()) for value in body
    ]
    recipe_table = _table(
        ("Item", "Value"),
        ("Preset", text(record.preset)),
        ("Parameters", f"{record.parameters:,}"),
        ("Network", text(built["network"])) if built else ("Architecture", ", ".join(sizes)),
        ("Patch", f"{_sides(plan['patch_size'])} voxels of {_sides(plan['spacing'])} mm"),
        *[("Lost to resampling", text(data.get("erased", "")))] * ("erased" in data),
        *[("Organs of one piece", text(", ".join(whole)))] * bool(whole),
        ("Mirrored along", ", ".join(plan["mirror_axes"]) or "no axis"),
        *[("Set aside", _set_aside(record))] * bool(data.get("set_aside")),
        ("Start", "pretrained weights" if "the pretrained weights" in identity else "random weights"),
        ("Length", f"{record.steps:,} steps in {record.minutes:g} minutes on {text(record.hardware)}"),
        *((name.capitalize(), text(built[name])) for name in ("loss", "optimiser") if built),
        *((name.capitalize(), text(", ".join(built[name]))) for name in ("schedule", "transforms") if built),
        ("Settings", ", ".join(f"{name} {ran[name]:.10g}" for name in _RECIPE if ran.get(name) is not None)),
        *[("Resumed after a change in", text(", ".join(identity.get(KEPT, ()))))] * (KEPT in identity),
        ("Versions", ", ".join(f"{name} {version}" for name, version in record.versions.items())),
    )
    targets = ", ".join(plan.get("regions") or plan["label_names"])
    what = f"The voxmix variant `{record.variant}`{change}. It segments {text(targets)}."
    use, validation, limits = _PREDICT, _validation, _LIMITS
    if data.get("self_training", {}).get("adapted"):
        what += f"\n{ADAPTED}"
    if record.folds:
        what += f"\nIt is an ensemble: it averages the probabilities of {len(record.folds)} folds."
        recipe_table = f"This is fold 0, whose weights are `models/model.pt`. {_OTHER_FOLDS}\n\n{recipe_table}"
        validation, limits = _cross_validation, _LIMITS.replace("one run and one split", "one cross-validation")
    if record.self_supervised:
        what = f"The encoder of the voxmix bundle `{identity['encoder']}`{change}, trained on scans without labels."
        use = f"voxmix train {identity['encoder']} DATA RUN --pretrained BUNDLE"
        validation, limits = _pretext_validation, _PRETEXT_LIMITS
    return f"""# Model card

{what}
It is research software, not a medical device.

```
{use}
```

## Data

{data_table}

The data's own terms may also bind these weights. `LICENSE` covers the code and the configs.

## Validation

{validation(record)}

## Recipe

{recipe_table}

![Learning curve]({CURVE.name})

## Limits

{limits}
"""


def _self_training(facts: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if facts.get("refusal"):
        rows.append(("Unlabelled scans", f"None. The pretrained weights are kept, because {facts['refusal']}"))
    elif facts.get("offered"):
        rows.append(("Unlabelled scans", f"{facts['used']} of {facts['offered']}, with the network's own masks"))
    if facts.get("filled"):
        rows.append(("Voxels without a label", f"Filled in by the network's own masks in {facts['filled']} cases"))
    return rows


def _pretext_validation(record: Record) -> str:
    if not record.validation:
        return "None: no scan was held out. Use `voxmix evaluate` on scans that the encoder has not seen."
    rows = [(text(name), f"{value:.3f}") for name, value in record.validation["pretext"].items()]
    return f"Means over {record.data['views']} views of the held-out scans.\n\n{_table(('Measure', 'Value'), *rows)}"


def _cross_validation(record: Record) -> str:
    rows = [
        (
            *(number, fold["cases"], fold["validated"], figure(fold["dice"], ".3f")),
            *(_sides(fold["patch_size"]), _sides(fold["spacing"]), f"{fold['parameters']:,}", f"{fold['steps']:,}"),
        )
        for number, fold in enumerate(record.folds)
    ]
    folds = _table(("Fold", "Trained on", "Scored on", "Mean Dice", "Patch", "Voxel, mm", "Parameters", "Steps"), *rows)
    dice = [row["dice"] for row in record.validation.values() if row["dice"] is not None]
    mean = f"The cross-validated mean Dice is {statistics.fmean(dice):.3f}. " if dice else ""
    return (
        f"{mean}Each case was scored by the fold that held it out. The ensemble has seen those cases, so only new "
        f"ones can measure it.\n\n{_validation(record)}\n\n{folds}"
    )


def _validation(record: Record) -> str:
    if not record.validation:
        return "None: no held-out case was scored. Use `voxmix evaluate` on cases that the model has not seen."
    headings = {key: metric.heading for key, metric in HEADLINE.items()}
    headings["surface_dice"] += f" at {record.data['tolerance_mm']:g} mm"
    table = _table(
        ("Organ", "Cases", *headings.values(), "Missed", "False positive"),
        *(
            (text(organ), *(figure(row[key], form) for key, form in SHORT.items()))
            for organ, row in record.validation.items()
        ),
    )
    chosen = " These patients also chose the weights, which flatters the scores." * (record.data["kept"] == "best")
    return (
        f"Means over {record.data['validated']} of the {record.data['held_out']} held-out cases, "
        f"on each scan's own grid. HD95 is the larger one-way percentile.{chosen}\n\n{table}"
        + "".join(_lesions(organ, row) for organ, row in record.validation.items())
        + "".join(f"\n\n{text(name)}: {value:.4g}" for name, value in record.data.get("metrics", {}).items())
    )


def _lesions(organ: str, summary: dict[str, Any]) -> str:
    """A paragraph on a label that had more pieces than cases in the held-out references."""
    lesions, missed, false = (round((summary.get(key) or 0) * summary["n"]) for key in LESION_COUNTS)
    if lesions <= summary["n"] - summary["invented"] or has_organ_name(organ):
        return ""
    return f"\n\n{text(organ)} came in {lesions} pieces. The model missed {missed}, and added {false} false ones."


def _set_aside(record: Record) -> str:
    trial, whose = record.data.get("set_aside") or {}, "all folds'" if record.folds else "the"
    rows = sorted(trial.get("choices", ()), key=lambda row: -row["dice"])
    tried = [f"mirror {row['mirror']}, largest_component {row['largest_component']}: {row['dice']:.3f}" for row in rows]
    return f"{trial.get('cases')} of {whose} training cases, to choose the first of these by Dice. {'; '.join(tried)}"


def imported_card(record: Record) -> str:
    """The card of a model from nnU-Net."""
    plan, source = Plan(**record.plan), record.data["imported"]
    steps = "; ".join(" with ".join(plan.labels[value] for value in step) for step in plan.clean_up)
    regions = [f"{name} ({', '.join(map(str, values))})" for name, values in plan.regions.items()]
    table = _table(
        ("Item", "Value"),
        *((key.capitalize(), text(value)) for key, value in record.data["credit"].items()),
        ("Cases in the data set", record.data["cases"] or "unknown"),
        ("Channels", text(", ".join(plan.inputs))),
        ("Labels", ", ".join(f"{value} {text(name)}" for value, name in plan.labels.items())),
        *[("Regions", text(", ".join(regions)))] * bool(regions),
        *((key.capitalize(), text(source[key])) for key in ("trainer", "configuration", "checkpoint", "epochs")),
        ("Folds", ", ".join(source["folds"])),
        ("Network", f"nnU-Net's {'residual' if record.variant == 'resenc' else 'plain'} U-Net"),
        ("Parameters", f"{record.parameters:,}"),
        ("Patch", f"{_sides(record.plan['patch_size'])} voxels of {_sides(record.plan['spacing'])} mm"),
        ("Axis order of the training files", source["axes"]),
        ("Test-time mirroring along", ", ".join(() if source["totalsegmentator"] else plan.mirror_axes) or "no axis"),
        ("Organs cut to their largest piece", text(steps) or "none"),
    )
    limits = [
        "- voxmix has not scored it. Use `voxmix evaluate` on cases that it has not seen.",
        *[f"- {UNKNOWN_SCANS}"] * (not source["scans_known"]),
        *["- It follows TotalSegmentator's conventions, which are untested with its weights."]
        * source["totalsegmentator"],
        *(f"- {text(note)}" for note in source.get("notes", ())),
        *(line for line in _LIMITS.splitlines() if "one run" not in line),
    ]
    return f"""# Model card

A model that nnU-Net v2 trained on {text(source["dataset"])}, imported into voxmix.
It is research software, not a medical device.

```
{_PREDICT}
```

{table}

The terms of the original model and of its data bind these weights. `LICENSE` covers the code and the configs.

## Limits

{chr(10).join(limits)}
"""
