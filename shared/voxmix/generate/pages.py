"""The page of each untrained bundle."""

from ..settings.networks import TANG, Baseline, Network
from ..settings.variants import Variant
from ..store.metadata import THESIS
from .paper_scores import ABLATION, SCALES, thesis_dice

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
    found = f"## What the thesis found\n\n{variant.finding}\n{table}\nSource: {THESIS}.\n"
    return f"{intro} {variant.change}.\n\n{_STANDING}\n\n{found}"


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
