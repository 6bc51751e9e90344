"""Rendering a template that extends `page.html`: one file, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def render_page(template_path: Path, **variables: Any) -> str:
    """Every variable is escaped. The result is valid UTF-8, even if a file name is not."""
    environment = Environment(
        loader=FileSystemLoader([template_path.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template_path.name).render(variables)
    return page.encode(errors="backslashreplace").decode()
