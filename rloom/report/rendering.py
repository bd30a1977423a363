"""A page as one HTML file, with Plotly's charts. Jinja escapes every text, and the browser runs only our scripts.

Plotly reads its own subset of HTML, links included, in every text. So none reaches it but through `_label`, and none
becomes part of a template.
"""

import base64
import hashlib
import html
import math
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from rloom import __version__
from rloom.report.page import Chart, Numbers, Page, Series
from rloom.runs.terminal import escape_controls

_COLOURS = ("#3b6fe0", "#ee7d22", "#12a184", "#a45bdb", "#db4a6b", "#2aa7c9", "#b39b1b", "#8d6e55", "#7d8799")
_GREY, _LONGEST_LABEL, _MOST_MARKERS = "#8a93a3", 44, 40


def render(page: Page) -> str:
    """Render a page as one self-contained HTML document."""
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


def figure_of(chart: Chart) -> dict[str, Any]:
    """Convert a chart to Plotly's JSON. The script on the page adds the theme."""
    drawn = [series for series in chart.series if len(series.x)]
    # Of the series that share a name, the last stands in the legend and switches all of them.
    leaders = {series.name: series for series in drawn}
    named = {name for name, series in leaders.items() if series.style != "guide"}
    over_steps = chart.x == "step"
    layout: dict[str, Any] = {
        "xaxis": _axis(chart.x, "x" in chart.percent),
        "yaxis": _axis(chart.y, "y" in chart.percent),
        "showlegend": len(named) > 1 or chart.names_series,
        "hovermode": "x unified" if over_steps else "closest",
        "barmode": "overlay",
        "shapes": [
            {"type": "line", "x0": mark.step, "x1": mark.step, "y0": 0, "y1": 1, "yref": "paper"}
            | {"line": {"color": _GREY, "width": 1, "dash": "dot"}}
            for mark in chart.marks
        ],
        "annotations": [
            {"x": mark.step, "y": 0, "yref": "paper", "xanchor": "right", "yanchor": "bottom", "textangle": -90}
            | {"text": _label(mark.label), "showarrow": False, "font": {"size": 10}}
            for mark in chart.marks
        ],
    }
    if chart.x in ("step", "k") and max(max(series.x) for series in drawn) < 8:
        layout["xaxis"]["dtick"] = 1
    if chart.rows:
        ticks = {"tickvals": list(range(len(chart.rows))), "ticktext": list(map(_label, chart.rows))}
        layout["yaxis"] |= ticks | {"range": [len(chart.rows) - 0.5, -0.5], "showgrid": False, "zeroline": False}
        layout["xaxis"]["range"] = [-0.02, 1.02]
    traces = [_trace(series, chart, leaders[series.name] is series) for series in drawn]
    return {"data": traces, "layout": layout}


def _axis(title: str, percent: bool) -> dict[str, Any]:
    shares = {"tickformat": ".3~%", "hoverformat": ".1%", "rangemode": "nonnegative"}
    return {"title": {"text": _label(title)}, "type": "linear"} | (shares if percent else {"hoverformat": ",.5~g"})


def _trace(series: Series, chart: Chart, leads: bool) -> dict[str, Any]:
    colour, style = _COLOURS[series.colour % len(_COLOURS)], series.style
    marked = len(series.x) <= _MOST_MARKERS
    styles: dict[str, dict[str, Any]] = {
        "line": {"mode": "lines", "line": {"color": colour, "width": 2.2}},
        "faint": {"mode": "lines", "line": {"color": colour, "width": 1}, "opacity": 0.3},
        "points": {"mode": "lines+markers" if marked else "lines", "line": {"color": colour, "width": 1.8}},
        "dots": {"mode": "markers", "marker": {"color": colour, "size": 5, "opacity": 0.4}},
        "range": {"mode": "markers", "marker": {"color": colour, "size": 9}, "hoverinfo": "x+name"},
        "bars": {"type": "bar", "marker": {"color": colour, "line": {"width": 0}}, "opacity": 0.6},
        "stack": {"mode": "lines", "stackgroup": "all", "line": {"color": colour, "width": 0.5, "shape": "hvh"}},
        "guide": {"mode": "lines", "line": {"color": _GREY, "width": 1, "dash": "dash"}, "hoverinfo": "skip"},
    }
    # Before a smoothed line come the values as they were measured.
    name = _label(series.name) + " (unsmoothed)" * (style == "faint")
    trace: dict[str, Any] = {
        "type": "scatter",
        "name": name,
        "x": _rounded(series.x, 8),
        "y": _rounded(series.y),
    } | styles[style]
    trace |= {"legendgroup": _label(series.name), "showlegend": leads and style != "guide"}
    if style == "points" and len(series.x) == 2:  # nothing is known of the way between them
        trace["line"] |= {"dash": "dot", "width": 1.2}
    if series.notes:
        trace["text"] = list(map(_label, series.notes))
    if series.counts is not None:
        sizes = 4 + 16 * np.sqrt(np.divide(series.counts, np.max(series.counts)))
        trace |= {"marker": {"size": _rounded(sizes, 2), "opacity": 0.9}, "cliponaxis": False}
        trace["line"] |= {"width": 0.6}
    if series.interval:
        axis, centre = ("x", series.x) if style == "range" else ("y", series.y)
        below, above = (_rounded(np.abs(np.subtract(end, centre))) for end in series.interval)
        trace[f"error_{axis}"] = {"array": above, "arrayminus": below, "color": colour, "thickness": 1.5, "width": 3}
    return trace


def _label(text: str) -> str:
    text = escape_controls(text).replace("\n", " ")
    return html.escape(text if len(text) <= _LONGEST_LABEL else f"{text[:26]}…{text[-17:]}", quote=False)


def _rounded(values: Numbers, digits: int = 5) -> list[float | None]:
    rounded = (float(f"{value:.{digits}g}") for value in np.asarray(values, float).tolist())
    return [
        None if value != value else int(value) if value.is_integer() and abs(value) < 1e15 else value
        for value in rounded
    ]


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
    return escape_controls(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _script(name: str) -> tuple[Markup, str]:
    text = get_plotlyjs() if name == "plotly" else _asset(name)
    return Markup(text), base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _asset(name: str) -> str:
    return files("rloom.report").joinpath("assets", name).read_text("utf-8")
