"""Renders a template with its style sheets and scripts into one HTML file that needs no network."""

import secrets
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from zoo.filesystem import write_atomically

ASSETS_DIRECTORY = Path(__file__).parent / "assets"


def render_page(template_name: str, **values: Any) -> str:
    """Return the page's HTML. All `values` are escaped, and only scripts with the page's nonce may run."""
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(ASSETS_DIRECTORY), autoescape=True)
    template = environment.get_template(template_name)
    return template.render(values, read_asset=_read_asset, nonce=secrets.token_hex(16))


def write_page(html: str, path: str | Path, overwrite: bool) -> Path:
    with write_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
    return Path(path)


def _read_asset(name: str) -> Markup:
    return Markup((ASSETS_DIRECTORY / name).read_text(encoding="utf-8"))
