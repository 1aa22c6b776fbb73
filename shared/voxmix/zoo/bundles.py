"""The files of each untrained bundle, and its page with its paper's scores."""

from ..config.tree import Tree, config_text
from . import pretraining_template, template
from .metadata import THESIS, metadata
from .networks import PRETRAINER, PRETRAINER_ABOUT, PRETRAINER_PLAN, SEGMENTERS, TANG, Baseline, Network, untrained_plan
from .variants import Variant

SCALES = ("A2", "A1", "A", "A2+B", "A1+B", "A+B", "B→A2", "B→A1", "B→A")

#: The thesis's mean Dice on clinic C, in percent (its Tables 1, 3, 5, 7, 9, 11, 13 and 15).
_DICE = {
    "transformer": "78.77 81.31 81.82 81.95 82.82 82.81 80.90 82.18 82.89",
    "conv": "77.90 80.51 81.73 82.68* 83.69* 83.95* 80.34 82.15 83.04",
    "pool_max": "80.05* 82.17* 82.38 81.66 82.46 82.17 79.76* 81.97 81.81*",
    "pool_avg": "78.10 80.26 80.92",
    "posenc_none": "79.16 81.21 81.98 82.15 82.62 82.64 81.11 82.32 82.57",
    "posenc_learned": "78.62 81.39 81.44 81.92 82.11 82.81 81.12 82.43 82.69",
    "posenc_sinusoid": "79.10 81.15 81.59 81.63 82.58 82.58 81.09 82.28 82.72",
    "transformer_s": "78.06 81.06 81.45 80.98 81.70 82.01 80.75 81.72 82.16",
    "conv_s": "77.69 80.28 81.31 82.44 83.53 83.51 80.27 82.36 83.07",
    "transformer_l": "79.52 81.11 81.75 82.31 83.41 83.42",
    "transformer_no_ln": "77.61 80.59 80.78 78.55 79.78 79.65",
}


def thesis_dice(variant: str) -> list[str]:
    """A variant's figure at each of ``SCALES``, blank where it was not run; nothing if it has no table."""
    figures = _DICE.get(variant, "").split()
    return figures and figures + [""] * (len(SCALES) - len(figures))


#: Roy et al.'s Table 2, as whole / ablated: millions of parameters, then Dice and surface Dice at 1 mm in percent on
#: KiTS21, and the same on their abdominal set.
ABLATION = {
    "unetr": ("93.0 / 7.5", "82.0 / 74.7", "68.9 / 59.0", "76.0 / 72.5", "64.6 / 59.5"),
    "swin_unetr_small": ("15.7 / 14.3", "84.3 / 84.3", "72.7 / 72.4", "79.8 / 78.7", "70.7 / 69.2"),
    "transbts": ("32.8 / 11.8", "83.1 / 86.0", "72.6 / 76.0", "81.8 / 81.9", "72.7 / 73.1"),
    "cotr": ("41.9 / 32.6", "88.6 / 88.0", "81.8 / 80.0", "84.2 / 83.1", "75.7 / 74.2"),
    "nnformer": ("37.6 / 6.1", "79.8 / 84.2", "67.0 / 72.4", "80.3 / 81.3", "70.6 / 72.1"),
    "transunet": ("105 / 20.9", "81.5 / 81.6", "68.0 / 68.4", "82.8 / 83.0", "73.7 / 74.1"),
    "transfuse": ("26.0 / 11.8", "81.7 / 82.5", "69.4 / 70.0", "81.7 / 83.6", "72.7 / 74.9"),
    "utnet": ("10.0 / 8.1", "81.4 / 81.4", "68.7 / 68.0", "82.9 / 82.4", "73.9 / 72.9"),
}


_STANDING = "It is one of the voxmix bundles for 3D medical segmentation: research software, not a medical device."
_USE = """## Use

This bundle has no weights and must be trained first. From this folder:

```
python -m monai.bundle run training --config_file configs/train.json --dataset_dir DATA --output_dir RUN
python -m monai.bundle run inference --config_file RUN/configs/inference.json --bundle_root RUN \\
    --dataset_dir SCANS --output_dir OUT
python -m monai.bundle run evaluation --config_file "['RUN/configs/train.json','RUN/configs/evaluate.json']" \\
    --bundle_root RUN --dataset_dir DATA --output_dir SCORES
```

`DATA` is a Decathlon, nnU-Net v2 or KiTS folder, or `images/` and `labels/`. """
_PUBLISHED = """The default is the published size and
recipe, which needs a GPU; `--preset cpu --max_minutes 10` trains a narrow version anywhere.
"""
_FITTED = """The default preset is `auto`: the
published size and optimiser on a GPU, and a narrow version on a CPU. `--preset thesis` has a fixed patch of 128³.
"""
_TUNING = """## Fine-tuning

`--pretrained` takes a run of `swin_unetr_pretrain`, or a file of encoder weights in the layout of MONAI's
`SwinUNETR.load_from`. `--task` selects the paper's preprocessing and augmentation: `BTCV`, or `Task01` to `Task10` of
the Medical Segmentation Decathlon. Where the paper gives no value, the plan supplies it.
"""
PRETRAINING_PAGE = f"""# swin_unetr_pretrain

This bundle trains an encoder on scans without labels, by three tasks at once: painting in what was cut out, telling by
how many quarter turns a view was turned, and matching two views of one crop. It does not segment.

{_STANDING}

Source: {TANG}.

## Use

```
python -m monai.bundle run training --config_file configs/train.json --dataset_dir SCANS --output_dir PRETRAINED
voxmix train swin_unetr DATA RUN --pretrained PRETRAINED
```

`SCANS` is a folder of NIfTI files or DICOM series. `--encoder transformer`, or any other variant of the thesis, trains
that bundle's encoder instead. `PRETRAINED/logs/restored.png` shows original, corrupted and restored slices. The default
is the paper's size and recipe, which needs a GPU; `--preset cpu` trains a narrow version anywhere.
"""


def page(variant: Variant) -> str:
    about = _network(variant) if isinstance(variant, Network) else _variant(variant)
    return f"# {variant.name}\n\n{about}\n{_USE}{_FITTED if isinstance(variant, Baseline) else _PUBLISHED}"


def _table(head: list[str], *rows: list[str]) -> str:
    return "".join("| " + " | ".join(row) + " |\n" for row in (head, ["---"] * len(head), *rows))


def _variant(variant: Variant) -> str:
    name, table = variant.name, ""
    intro = "This is" if name == "transformer" else "What it changes from `transformer`:"
    if thesis_dice(name):
        rows = [[f"`{row}`", *thesis_dice(row)] for row in dict.fromkeys([name, "transformer"])]
        table = (
            "\nMean Dice in percent over four pelvic organs, on 56 scans of a third clinic, one run each.\n"
            "A1 (94 scans) and A2 (85) are the halves of clinic A, and clinic B has 475. B→ is pretraining on B,\n"
            "then tuning. A star marks p < 0.05 against `transformer`, noted for `conv` and `pool_max` only.\n"
            "These are the thesis's figures on private data, and voxmix has not reproduced them.\n\n"
        ) + _table(["", *SCALES], *rows)
    text = f"{intro} {variant.change}.\n\n{_STANDING}\n"
    if variant.finding:
        text += f"\n## What the thesis found\n\n{variant.finding}\n{table}\nSource: {THESIS}.\n"
    return text


def _network(network: Network) -> str:
    slices = " It trains on slices, and predicts and is scored on whole volumes." * (network.multiple[0] == 1)
    text = f"This is {network.change}.{slices}\n\n{_STANDING}\n\n"
    if network.name in ABLATION:
        head = ["Parameters, M", "KiTS21 Dice", "KiTS21 surface Dice", "Abdominal Dice", "Abdominal surface Dice"]
        text += (
            f"## Ablation\n\n`--ablate True` removes {network.removed}.\n"
            "This is inferred from the paper's parameter counts, not taken from its code.\n"
            "The paper's figures, whole / ablated and in percent, which voxmix has not reproduced:\n\n"
        ) + _table(head, list(ABLATION[network.name]))
    elif isinstance(network, Baseline):
        text += "For patches of one slice it is built in 2D. It has no Transformer to ablate.\n"
    else:
        text += _TUNING
    return f"{text}\nSource: {network.source}.\n"


# Ignite would log each error before raising it, and MONAI every argument, paths included.
_LOGGING = """[loggers]
keys=root,ignite,monai_bundle,monai_workflows

[handlers]
keys=console

[formatters]
keys=plain

[logger_root]
level=WARNING
handlers=console

[logger_ignite]
level=CRITICAL
handlers=
qualname=ignite

[logger_monai_bundle]
level=WARNING
handlers=
qualname=monai.bundle.scripts

[logger_monai_workflows]
level=WARNING
handlers=
qualname=monai.bundle.workflows

[handler_console]
class=StreamHandler
formatter=plain
args=(sys.stderr,)

[formatter_plain]
format=%(levelname)s %(name)s: %(message)s
"""


def shipped_configs(name: str) -> dict[str, Tree]:
    """The configs of an untrained bundle, by the stems of their files."""
    if name == PRETRAINER:
        about = metadata(name, f"A bundle without weights for {PRETRAINER_ABOUT}.", PRETRAINER_PLAN)
        return {"metadata": about, **pretraining_template.configs()}
    variant = SEGMENTERS[name]
    about = metadata(name, f"A 3D segmentation network without weights: {variant.change}.", untrained_plan(variant))
    return {"metadata": about, **template.configs(variant)}


def bundle_files(name: str, licence: str) -> dict[str, str]:
    """The text of each file of an untrained bundle, by its path in the bundle."""
    files = {f"configs/{stem}.json": config_text(tree) for stem, tree in shipped_configs(name).items()}
    readme = PRETRAINING_PAGE if name == PRETRAINER else page(SEGMENTERS[name])
    return files | {"configs/logging.conf": _LOGGING, "docs/README.md": readme, "LICENSE": licence}


def shipped_files(licence: str) -> dict[str, dict[str, str]]:
    """The files of every bundle without weights, by its name."""
    return {name: bundle_files(name, licence) for name in (*SEGMENTERS, PRETRAINER)}
