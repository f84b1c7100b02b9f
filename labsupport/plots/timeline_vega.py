"""The Vega specification of an interactive timeline: its layout, its data, and zoom and pan.

JupyterLab has a renderer for Vega 5, which needs neither a kernel nor a network. Times are in
nanoseconds, and lengths in pixels. A user's text goes only into data and values, never into an
expression, so it is always shown as text.
"""

from __future__ import annotations

import textwrap
from collections.abc import Mapping

from labsupport.plots import style
from labsupport.plots import timeline_marks as marks
from labsupport.plots.lanes import EXPOSED, MAX_ARROWS
from labsupport.plots.timeline_marks import Spec

HELP = "Point at a bar for details. Ctrl+scroll zooms, dragging pans, and a double-click resets."

_LEFT, _RIGHT, _MARGIN, _LINE = 76, 76, 14, 17
_NARROWEST, _USUAL, _WIDEST = 600, 816, 1200
_MOST_SVG_BARS = 600  # SVG is sharper and screen readers can read it, but a canvas is faster
_NUMBERS = {"start", "length", "end", "top", "bottom", "y", "tail", "head"}


def specification(
    tables: Mapping[str, str],
    *,
    title: str,
    subtitle: str,
    alt: str,
    legend: Mapping[str, str],
    window: tuple[int, int],
    height: int,
    heading_height: int,
    bars: int,
) -> Spec:
    """Return the specification for the CSV `tables`. `legend` maps each role to its label."""
    titles, notes = textwrap.wrap(title, 66), [*textwrap.wrap(subtitle, 92), HELP]
    top = _MARGIN + _LINE * (len(titles) + len(notes)) + 8
    legend_width = sum(42 + 6.5 * len(label) for label in legend.values())
    entries = max(len(legend), 1)
    bottom = f"48 + 18 * ceil({entries} / columns) + 6"
    heading = {"x": _MARGIN - _LEFT, "baseline": "top", "lineHeight": _LINE}
    return {
        "$schema": "https://vega.github.io/schema/vega/v5.json",
        "description": alt,
        # Without its default style, the chart's container is as wide as the output.
        "usermeta": {
            "embedOptions": {
                "actions": False,
                "defaultStyle": False,
                "renderer": "svg" if bars <= _MOST_SVG_BARS else "canvas",
            }
        },
        "background": style.PAPER,
        "autosize": "none",
        "width": _USUAL - _LEFT - _RIGHT,
        "height": height,
        "signals": [
            *_signals(window),
            {"name": "width", "update": f"room - {_LEFT + _RIGHT}"},
            {
                "name": "padding",
                "update": f"{{left: {_LEFT}, right: {_RIGHT}, top: {top}, bottom: {bottom}}}",
            },
            {
                "name": "columns",
                "update": f"width < {legend_width} ? floor(room / 180) : {entries}",
            },
        ],
        "data": _data(tables),
        "scales": [
            {"name": "x", "domain": {"signal": "shown"}, "range": "width", "zero": False},
            *marks.legend_scales(legend),
        ],
        "axes": [marks.time_axis()],
        "legends": [marks.legend_box()] if legend else [],
        "marks": [
            marks.mark(
                "text",
                fixed=heading
                | {"y": _MARGIN - top, "text": titles, "fontSize": 14.5, "fontWeight": "bold"},
            ),
            marks.mark(
                "text",
                fixed=heading
                | {
                    "y": -_LINE * len(notes) - 5,
                    "text": notes,
                    "fontSize": 12,
                    "fill": style.MUTED,
                },
            ),
            *marks.lane_marks(heading_height, _RIGHT),
            *marks.bar_marks(),
            *marks.arrow_marks(),
            *marks.buttons(),
        ],
        "config": {"text": {"fill": style.INK}},
    }


def _signals(window: tuple[int, int]) -> list[Spec]:
    """`room` is the chart's width, `shown` the visible times, and `unit` their unit."""

    def zoomed(factor: str, fraction: str) -> str:
        length = f"clamp(span(shown) * {factor}, min(100, span(whole)), span(whole))"
        start = f"shown[0] + {fraction} * (span(shown) - {length})"
        return f"clampRange([{start}, {start} + {length}], whole[0], whole[1])"

    # A plain scroll moves the page. A pinch on a touchpad arrives as a scroll with Ctrl.
    wheel = "view:wheel![event.ctrlKey || event.metaKey]"
    steps = "pow(1.003, clamp(event.deltaY * pow(16, event.deltaMode), -200, 200))"
    drag = "[view:mousedown![!event.button], window:mouseup] > window:mousemove!"
    panned = "panLinear(grip.shown, (x() - grip.x) / width)"
    return [
        {
            "name": "room",
            "init": f"clamp(containerSize()[0] || {_USUAL}, {_NARROWEST}, {_WIDEST})",
            # No event reports that a sidebar has opened, or that the output has become visible.
            "on": [
                {
                    "events": "window:resize, window:mousemove{300}, window:wheel{300}",
                    "update": f"clamp(containerSize()[0] || room, {_NARROWEST}, {_WIDEST})",
                }
            ],
        },
        {"name": "whole", "value": list(window)},
        {"name": "grip", "on": [{"events": "view:mousedown", "update": "{x: x(), shown: shown}"}]},
        {
            "name": "shown",
            "init": "whole",
            "on": [
                {"events": wheel, "update": zoomed(steps, "clamp(x() / width, 0, 1)")},
                {"events": drag, "update": f"clampRange({panned}, whole[0], whole[1])"},
                {"events": "@button:click", "update": zoomed("datum.factor", "0.5")},
                {
                    "events": "view:dblclick[!event.item || !event.item.datum.factor]",
                    "update": "whole",
                },
            ],
        },
        {"name": "power", "update": "clamp(floor(log(max(shown[1], 1)) / log(1000)), 0, 3)"},
        {"name": "unit", "update": "[' ns', ' µs', ' ms', ' s'][power]"},
    ]


def _data(tables: Mapping[str, str]) -> list[Spec]:
    sources = []
    for name, text in tables.items():
        parse = {c: "number" for c in text.partition("\n")[0].split(",") if c in _NUMBERS}
        sources.append({"name": name, "values": text, "format": {"type": "csv", "parse": parse}})
    is_call = "(datum.about.role == 'communication' || datum.about.role == 'receive')"
    return [
        *sources,
        _derived(
            "visible",
            "bars",
            {"type": "identifier", "as": "order"},
            _keep("datum.start <= shown[1] && datum.start + datum.length >= shown[0]"),
            {
                "type": "lookup",
                "from": "details",
                "key": "id",
                "fields": ["detail"],
                "as": ["about"],
            },
            {"type": "lookup", "from": "lanes", "key": "id", "fields": ["lane"], "as": ["at"]},
            *_formulas(
                left="max(0, scale('x', datum.start))",
                # A call that is too short to see is drawn wide enough to point at.
                right="max(min(width, scale('x', datum.start + datum.length)), "
                f"datum.left + ({is_call} ? 2 : 0))",
                pixels="datum.right - datum.left",
                letters="(datum.pixels - 3) / (datum.at.bottom - datum.at.top > 20 ? 6 : 5.4)",
            ),
        ),
        _derived("labelled", "visible", _keep("datum.letters >= 1 && datum.about.label0")),
        _derived(
            "stripes",
            "visible",
            _keep(f"datum.about.role == '{EXPOSED}' && datum.pixels > 0.5"),
            *_formulas(
                rise="datum.at.bottom - datum.at.top",
                feet="sequence(5 * ceil((datum.left - datum.rise) / 5), datum.right, 5)",
            ),
            {"type": "flatten", "fields": ["feet"], "as": ["foot"]},
        ),
        _derived(
            "arrows",
            "messages",
            _keep("datum.start <= shown[1] && datum.end >= shown[0]"),
            {"type": "joinaggregate", "groupby": ["panel"], "ops": ["count"], "as": ["count"]},
            _keep(f"datum.count <= {MAX_ARROWS}"),
        ),
        {
            "name": "buttons",
            "values": [
                {"text": "zoom in", "factor": 0.5, "x": 112},
                {"text": "zoom out", "factor": 2, "x": 46},
                {"text": "reset", "factor": 1e18, "x": 0},
            ],
        },
    ]


def _derived(name: str, source: str, *steps: Spec) -> Spec:
    return {"name": name, "source": source, "transform": list(steps)}


def _keep(condition: str) -> Spec:
    return {"type": "filter", "expr": condition}


def _formulas(**fields: str) -> list[Spec]:
    return [{"type": "formula", "as": name, "expr": value} for name, value in fields.items()]
