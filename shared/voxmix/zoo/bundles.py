"""The files of the untrained bundles."""

from ..config.tree import Tree, config_text
from . import pretraining_template, template
from .metadata import metadata
from .networks import PRETRAINER, PRETRAINER_ABOUT, PRETRAINER_PLAN, SEGMENTERS, untrained_plan
from .pages import PRETRAINING_PAGE, page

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
