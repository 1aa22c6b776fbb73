"""The files of an untrained bundle."""

import json

from . import template
from .metadata import THESIS, untrained_metadata
from .published import SCALES, thesis_dice
from .variants import Variant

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


def bundle_files(variant: Variant, licence: str) -> dict[str, str]:
    """Each file's text, by its path in the bundle."""
    configs = {
        "metadata": untrained_metadata(variant),
        "train": template.train(variant),
        "inference": template.inference(variant),
        "evaluate": template.evaluate(),
        "multi_gpu_train": template.multi_gpu_train(),
    }
    files = {f"configs/{name}.json": json.dumps(config, indent=2) + "\n" for name, config in configs.items()}
    return files | {"configs/logging.conf": _LOGGING, "docs/README.md": _page(variant), "LICENSE": licence}


def _page(variant: Variant) -> str:
    name = variant.name
    intro = (
        f"This is {variant.change}."
        if name == "transformer"
        else f"What it changes from `transformer`: {variant.change}."
    )
    table = ""
    if thesis_dice(name):
        rows = [[f"`{row}`", *thesis_dice(row)] for row in dict.fromkeys([name, "transformer"])]
        lines = ["| " + " | ".join(row) + " |" for row in (["", *SCALES], ["---"] * (len(SCALES) + 1), *rows)]
        table = (
            "\nMean Dice in percent over four pelvic organs, on 56 scans of a third clinic, one run each.\n"
            "A1 (94 scans) and A2 (85) are the halves of clinic A, and clinic B has 475. B→ is pretraining on B,\n"
            "then tuning. A star marks p < 0.05 against `transformer`, noted for `conv` and `pool_max` only.\n"
            "These are the thesis's figures on private data, and voxmix has not reproduced them.\n\n"
            + "\n".join(lines)
            + "\n"
        )
    return f"""# {name}

{intro}

It is one of the voxmix bundles for 3D medical segmentation: research software, not a medical device.

## What the thesis found

{variant.finding}
{table}
Source: {THESIS}.

## Use

The thesis's weights are unpublished, so this bundle has none and must be trained first. From this folder:

```
python -m monai.bundle run training --config_file configs/train.json --dataset_dir DATA --output_dir RUN
python -m monai.bundle run inference --config_file RUN/configs/inference.json --bundle_root RUN \\
    --dataset_dir SCANS --output_dir OUT
python -m monai.bundle run evaluation --config_file "['RUN/configs/train.json','RUN/configs/evaluate.json']" \\
    --bundle_root RUN --dataset_dir DATA --output_dir SCORES
```

`DATA` is a Decathlon folder, an nnU-Net v2 raw folder, or `images/` and `labels/`. The default is the thesis's size
and recipe, which needs a GPU; `--preset cpu --max_minutes 10` trains a narrow version anywhere.
"""
