"""The files of an untrained bundle."""

from typing import Any

from ..bundle.config import config_text
from ..store.metadata import pretraining_metadata, untrained_metadata
from . import pretraining_template, template
from .networks import SEGMENTERS
from .pages import PRETRAINING_PAGE, page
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
    return _files(configs, page(variant), licence)


def shipped_files(licence: str) -> dict[str, dict[str, str]]:
    """The files of every bundle without weights, by its name."""
    configs = {
        "metadata": pretraining_metadata(),
        "train": pretraining_template.train(),
        "inference": pretraining_template.inference(),
        "evaluate": pretraining_template.evaluate(),
        "multi_gpu_train": template.multi_gpu_train(),
    }
    segmenters = {name: bundle_files(variant, licence) for name, variant in SEGMENTERS.items()}
    return segmenters | {pretraining_template.NAME: _files(configs, PRETRAINING_PAGE, licence)}


def _files(configs: dict[str, Any], readme: str, licence: str) -> dict[str, str]:
    files = {f"configs/{name}.json": config_text(config) for name, config in configs.items()}
    return files | {"configs/logging.conf": _LOGGING, "docs/README.md": readme, "LICENSE": licence}
