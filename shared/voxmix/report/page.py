"""Rendering a template as one HTML file that needs no network and runs no script."""

import base64
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from .. import __version__
from ..files import write_text
from ..metrics.summary import figure


def write_page(path: Path, template: str, **content: Any) -> None:
    """Fill a file of ``templates/``. Every value is escaped, so names stay text."""
    write_text(path, _environment().get_template(template).render(version=__version__, **content))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = lambda value, form: figure(value, form).replace("-", "−")
    environment.filters["png"] = lambda data: f"data:image/png;base64,{base64.b64encode(data).decode()}"
    environment.filters["svg"] = lambda text: f"data:image/svg+xml;base64,{base64.b64encode(text.encode()).decode()}"
    return environment
