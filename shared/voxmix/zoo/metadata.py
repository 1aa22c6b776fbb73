"""A bundle's ``metadata.json``."""

from collections.abc import Mapping
from typing import Any

from .. import __version__
from ..config.tree import literal
from ..transforms.plan import Plan
from .networks import NETWORKS, PRETRAINER, TANG

SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
THESIS = (
    "Y. Tan, Analyzing Components of a Transformer under Different Data Scales in 3D Prostate CT Segmentation, "
    "TU Delft, 2022"
)
#: What a packed bundle needs besides MONAI, torch and NumPy, at the versions that it is tested with.
REQUIRED_PACKAGES = {
    "einops": "0.8.2",
    "filelock": "4.7.0",
    "fire": "0.7.1",
    "highdicom": "0.28.2",
    "jinja2": "3.1.6",
    "matplotlib": "3.11.2",
    "nibabel": "5.5.0",
    "pydantic": "2.14.4",
    "pydicom": "3.0.2",
    "pytorch-ignite": "0.5.5",
    "pyyaml": "6.0.5",
    "scipy": "1.17.1",
    "SimpleITK": "2.6.0",
    "tensorboard": "2.22.0",
    "tqdm": "4.70.2",
}
_TESTED = {"monai": "1.6.2", "torch": "2.13.0", "numpy": "2.4.6"}


def metadata(
    name: str, description: str, plan: Mapping[str, Any], versions: Mapping[str, str] = _TESTED
) -> dict[str, Any]:
    def tensor(kind: str, form: str, channels: list[str]) -> dict[str, Any]:
        return {
            "type": "image",
            "format": form,
            "modality": kind,
            "num_channels": len(channels),
            "spatial_shape": plan["patch_size"],
            "dtype": "float32",
            "value_range": [],
            "is_patch_data": True,
            "channel_def": {str(index): channel for index, channel in enumerate(channels)},
        }

    modality = ", ".join(dict.fromkeys(plan["channels"]))
    image = tensor(modality, "hounsfield" if modality == "CT" else "magnitude", Plan(**plan).inputs)
    task, source = "3D segmentation of", NETWORKS[name].source if name in NETWORKS else THESIS
    output = tensor("n/a", "segmentation", Plan(**plan).outputs)
    # MONAI Label takes these keys for the values of the mask, which need not be the channels' numbers.
    output["channel_def"] = {str(value): name for value, name in {0: "background", **Plan(**plan).labels}.items()}
    if name == PRETRAINER:
        task, source, output = "Self-supervised pretraining on", TANG, image
    return literal(
        {
            "schema": SCHEMA,
            "name": name,
            "version": __version__,
            "changelog": {__version__: "written by the voxmix release of the same version"},
            "monai_version": versions["monai"],
            "pytorch_version": versions["torch"],
            "numpy_version": versions["numpy"],
            "required_packages_version": REQUIRED_PACKAGES,
            "task": f"{task} {modality}",
            "description": description,
            "authors": "The voxmix authors",
            "copyright": "Copyright (c) The voxmix authors",
            "intended_use": "Research only. This is not a medical device.",
            "references": [source],
            "network_data_format": {"inputs": {"image": image}, "outputs": {"pred": output}},
        }
    )
