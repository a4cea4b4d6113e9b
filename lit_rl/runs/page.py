"""Fills in a template that extends page.html. Every value is shown as text."""

from pathlib import Path
from typing import Any

import jinja2

from lit_rl.terminal import observed_in, response_of, visible
from lit_rl.text.media import image_parts

MOST_IMAGES = 8  # in one cell


def render(template: str, **values: Any) -> str:
    """`template` is a path within the package."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else visible(value),
    )
    return environment.get_template(template).render(
        response_of=response_of, observed_in=observed_in, thumbnails=_thumbnails, **values
    )


def _thumbnails(messages: Any, run: Path | None = None) -> list[str]:
    """A data URI for each of the first images in these messages, which may be from the samples file of a `run`."""
    if not (parts := image_parts(messages)):
        return []
    from lit_rl.runs.thumbnails import embedded

    return list(filter(None, (embedded(part.get("image"), run) for part in parts[:MOST_IMAGES])))
