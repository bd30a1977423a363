"""A page as one HTML file. Jinja escapes every text, and the browser runs only the scripts whose hashes it is given."""

import base64
import hashlib
import math
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from rloom import __version__
from rloom.report.page import Page
from rloom.report.plotting import figure_of
from rloom.text.visible import visible


def render(page: Page) -> str:
    scripts = [_script("plotly"), _script("charts.js")] if any(page.charts()) else []
    scripts.append(_script("galleries.js"))
    return _template().render(
        page=page,
        scripts=[text for text, _ in scripts],
        hashes=" ".join(f"'sha256-{digest}'" for _, digest in scripts),
        style=Markup(_asset("report.css")),
        version=__version__,
        now=datetime.now(UTC),
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_finalize
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {
        "figure": figure_of,
        "ranks": lambda ranks: [r if math.isfinite(r) else None for r in ranks],
    }
    environment.tests["a"] = lambda value, kind: type(value).__name__ == kind
    return environment.from_string(_asset("report.html"))


def _finalize(value: Any) -> Any:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _script(name: str) -> tuple[Markup, str]:
    text = get_plotlyjs() if name == "plotly" else _asset(name)
    return Markup(text), base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _asset(name: str) -> str:
    return files("rloom.report").joinpath("assets", name).read_text("utf-8")
