"""Fills in a template that extends page.html. Every value is shown as text."""

from pathlib import Path
from typing import Any

import jinja2

from lit_rl.terminal import response_of, visible


def render(template: str, **values: Any) -> str:
    """`template` is a path within the package."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else visible(value),
    )
    return environment.get_template(template).render(response_of=response_of, **values)
