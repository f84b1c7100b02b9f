"""The Vega specification of an interactive timeline: its marks, its tooltip, and zoom and pan.

JupyterLab has a renderer for Vega 5, which needs neither a kernel nor a network. Times are in
nanoseconds, and lengths in pixels. A user's text goes only into data and values, never into an
expression, so it is always shown as text.
"""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import Any

from labsupport.plots import style
from labsupport.plots.lanes import COLORS, EXPOSED, MAX_ARROWS, STRIPES

Spec = dict[str, Any]

HELP = "Point at a bar for details. Ctrl+scroll zooms, dragging pans, and a double-click resets."

_LEFT, _RIGHT, _MARGIN, _LINE = 76, 76, 14, 17
_NARROWEST, _USUAL, _WIDEST = 600, 816, 1200
_MOST_SVG_BARS = 2000  # SVG is sharper and screen readers can read it, but a canvas is faster
_NUMBERS = {"start", "length", "end", "top", "bottom", "y", "tail", "head"}
_SWATCHES = {
    EXPOSED: "M-1.4 -.7h2.8v1.4h-2.8zM-1.4 .7l1.4 -1.4M-.7 .7l1.4 -1.4M0 .7l1.4 -1.4",
    "message": "M-1.4 0h2.8l-.9 -.4v.8l.9 -.4",
}
_SWATCH = "M-1.4 -.7h2.8v1.4h-2.8z"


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
            *_legend_scales(legend),
        ],
        "axes": [_time_axis()],
        "legends": [_legend()] if legend else [],
        "marks": [
            _mark(
                "text",
                fixed=heading
                | {"y": _MARGIN - top, "text": titles, "fontSize": 14.5, "fontWeight": "bold"},
            ),
            _mark(
                "text",
                fixed=heading
                | {
                    "y": -_LINE * len(notes) - 5,
                    "text": notes,
                    "fontSize": 12,
                    "fill": style.MUTED,
                },
            ),
            *_lane_marks(heading_height),
            *_bar_marks(),
            *_arrow_marks(),
            *_buttons(),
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


def _lane_marks(heading_height: int) -> list[Spec]:
    row = {"baseline": "middle", "align": "right", "fontSize": 11.5}
    return [
        _mark("text", "rows", row | {"x": -6}, y="datum.y", text="datum.name"),
        _mark(
            "text",
            "rows",
            row | {"align": "left", "fontSize": 11},
            x="width + 8",
            y="datum.y",
            text="datum.waits",
            fill="datum.ink",
        ),
        _mark(
            "rect",
            "headings",
            {"x": -1, "height": heading_height, "fill": style.PAPER},
            y="datum.y",
            width="width + 2",
        ),
        _mark(
            "text",
            "headings",
            {"fontSize": 12.5, "fontWeight": "bold"},
            y=f"datum.y + {heading_height - 4}",
            text="datum.text",
            limit=f"width + {_RIGHT}",
        ),
    ]


def _bar_marks() -> list[Spec]:
    def if_known(*keys: str) -> str:
        return ", ".join(f"datum.about['{k}'] ? {{'{k}': datum.about['{k}']}} : {{}}" for k in keys)

    start = "format(datum.start / pow(1000, power), ',.6~r') + unit"
    bars = _mark(
        "rect",
        "visible",
        x="datum.left",
        x2="datum.right",
        y="datum.at.top",
        y2="datum.at.bottom",
        fill="datum.about.fill",
        stroke=f"'{style.PAPER}'",
        strokeWidth="datum.pixels > 3 ? 0.6 : 0",
        description="'rank ' + datum.at.rank + ': ' + datum.about.operation",
        tooltip="merge({title: datum.about.operation, rank: datum.at.rank}, "
        f"{if_known('to', 'from', 'size')}, {{duration: datum.duration, start: {start}}}, "
        f"{if_known('group', 'source', 'code')})",
    )
    bars["encode"]["hover"] = {"stroke": {"value": style.INK}, "strokeWidth": {"value": 1}}
    names = (f"datum.about.label{index}" for index in range(3))
    return [
        # Without `sort`, bars that come back into view would be drawn on top.
        bars | {"interactive": True, "aria": True, "sort": {"field": "datum.order"}},
        _mark(
            "rule",
            "stripes",
            {"stroke": STRIPES},
            x="max(datum.foot, datum.left)",
            y="datum.at.bottom - max(0, datum.left - datum.foot)",
            x2="min(datum.foot + datum.rise, datum.right)",
            y2="datum.at.bottom - min(datum.rise, datum.right - datum.foot)",
        ),
        _mark(
            "text",
            "labelled",
            {"align": "center", "baseline": "middle"},
            x="(datum.left + datum.right) / 2",
            y="(datum.at.top + datum.at.bottom) / 2 + 0.5",
            fill="datum.about.ink",
            fontSize="datum.at.bottom - datum.at.top > 20 ? 10.5 : 9.5",
            text="".join(f"length({name}) <= datum.letters ? {name} : " for name in names) + "''",
        ),
    ]


def _arrow_marks() -> list[Spec]:
    tail, head = "scale('x', datum.start)", "scale('x', datum.end)"
    opacity = "datum.count < 60 ? 0.8 : 0.55"
    line = _mark(
        "rule",
        "arrows",
        {"stroke": style.INK, "strokeWidth": 0.8},
        x=tail,
        y="datum.tail",
        x2=head,
        y2="datum.head",
        opacity=opacity,
    )
    tip = _mark(
        "symbol",
        "arrows",
        {"shape": "M0 0l-2 -.8v1.6z", "size": 30, "fill": style.INK},
        x=head,
        y="datum.head",
        angle=f"atan2(datum.head - datum.tail, {head} - {tail}) * 180 / PI",
        opacity=opacity,
    )
    return [line | {"clip": True}, tip | {"clip": True}]


def _buttons() -> list[Spec]:
    look = {
        "align": "right",
        "fontSize": 11.5,
        "fill": COLORS["communication"],
        "cursor": "pointer",
    }
    buttons = _mark(
        "text", "buttons", look, x="width - datum.x", y="height + 35", text="datum.text"
    )
    return [buttons | {"name": "button", "interactive": True}]


def _time_axis() -> Spec:
    label = "datum.value ? format(datum.value / pow(1000, power), ',.9~f') + unit : '0'"
    return {
        "scale": "x",
        "orient": "bottom",
        "title": "time",
        "grid": True,
        "tickCount": {"signal": "width / 110"},
        "labelFontSize": 11.5,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "gridColor": style.GRID,
        **dict.fromkeys(["domainColor", "tickColor"], style.RULE),
        **dict.fromkeys(["labelColor", "titleColor"], style.MUTED),
        "encode": {"labels": {"update": {"text": {"signal": label}}}},
    }


def _legend_scales(legend: Mapping[str, str]) -> list[Spec]:
    fills = COLORS | {"message": style.INK}
    ranges = {
        "fill": [fills[role] for role in legend],
        "stroke": [STRIPES if role == EXPOSED else fills[role] for role in legend],
        "shape": [_SWATCHES.get(role, _SWATCH) for role in legend],
    }
    labels = list(legend.values())
    return [{"name": n, "type": "ordinal", "domain": labels, "range": r} for n, r in ranges.items()]


def _legend() -> Spec:
    return {
        **{channel: channel for channel in ("fill", "stroke", "shape")},
        "orient": "none",
        "legendX": 0,
        "legendY": {"signal": "height + 48"},
        "direction": "horizontal",
        "columns": {"signal": "columns"},
        "columnPadding": 16,
        "symbolSize": 150,
        "symbolStrokeWidth": 0.8,
        "labelOffset": 8,
        "labelFontSize": 11.5,
        "labelColor": style.INK,
    }


def _mark(kind: str, table: str = "", fixed: Spec | None = None, **expressions: str) -> Spec:
    """Return a mark for each row of `table`, with `fixed` properties and computed ones."""
    properties = {name: {"value": value} for name, value in (fixed or {}).items()}
    properties |= {name: {"signal": expression} for name, expression in expressions.items()}
    mark = {"type": kind, "interactive": False, "aria": False, "encode": {"update": properties}}
    return mark | {"from": {"data": table}} if table else mark


def _derived(name: str, source: str, *steps: Spec) -> Spec:
    return {"name": name, "source": source, "transform": list(steps)}


def _keep(condition: str) -> Spec:
    return {"type": "filter", "expr": condition}


def _formulas(**fields: str) -> list[Spec]:
    return [{"type": "formula", "as": name, "expr": value} for name, value in fields.items()]
