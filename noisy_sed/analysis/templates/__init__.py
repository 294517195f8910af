"""HTML templates. Every value is escaped."""

import functools
from typing import Any

import jinja2


@functools.cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("noisy_sed.analysis", "templates")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def render_template(name: str, **context: Any) -> str:
    """Returns the template `name` rendered with `context`."""
    # File names that are not UTF-8 contain surrogates, which cannot be encoded.
    return _get_environment().get_template(name).render(context).encode(errors="replace").decode()
