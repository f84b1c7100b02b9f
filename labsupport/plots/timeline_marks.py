"""The Vega marks of an interactive timeline. `timeline_vega.py` has their data and signals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from labsupport.plots import style
from labsupport.plots.lanes import COLORS, EXPOSED, STRIPES

Spec = dict[str, Any]

_SWATCHES = {
    EXPOSED: "M-1.4 -.7h2.8v1.4h-2.8zM-1.4 .7l1.4 -1.4M-.7 .7l1.4 -1.4M0 .7l1.4 -1.4",
    "message": "M-1.4 0h2.8l-.9 -.4v.8l.9 -.4",
}
_SWATCH = "M-1.4 -.7h2.8v1.4h-2.8z"


def lane_marks(heading_height: int, margin: int) -> list[Spec]:
    """Return the labels of the ranks and the panels. `margin` is the room to their right."""
    row = {"baseline": "middle", "align": "right", "fontSize": 11.5}
    return [
        mark("text", "rows", row | {"x": -6}, y="datum.y", text="datum.name"),
        mark(
            "text",
            "rows",
            row | {"align": "left", "fontSize": 11},
            x="width + 8",
            y="datum.y",
            text="datum.waits",
            fill="datum.ink",
        ),
        mark(
            "rect",
            "headings",
            {"x": -1, "height": heading_height, "fill": style.PAPER},
            y="datum.y",
            width="width + 2",
        ),
        mark(
            "text",
            "headings",
            {"fontSize": 12.5, "fontWeight": "bold"},
            y=f"datum.y + {heading_height - 4}",
            text="datum.text",
            limit=f"width + {margin}",
        ),
    ]


def bar_marks() -> list[Spec]:
    """Return the bars with their tooltips, their stripes and their labels."""

    def if_known(*keys: str) -> str:
        return ", ".join(f"datum.about['{k}'] ? {{'{k}': datum.about['{k}']}} : {{}}" for k in keys)

    start = "format(datum.start / pow(1000, power), ',.6~r') + unit"
    bars = mark(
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
        mark(
            "rule",
            "stripes",
            {"stroke": STRIPES},
            x="max(datum.foot, datum.left)",
            y="datum.at.bottom - max(0, datum.left - datum.foot)",
            x2="min(datum.foot + datum.rise, datum.right)",
            y2="datum.at.bottom - min(datum.rise, datum.right - datum.foot)",
        ),
        mark(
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


def arrow_marks() -> list[Spec]:
    """Return the lines and the tips of the messages' arrows."""
    tail, head = "scale('x', datum.start)", "scale('x', datum.end)"
    opacity = "datum.count < 60 ? 0.8 : 0.55"
    line = mark(
        "rule",
        "arrows",
        {"stroke": style.INK, "strokeWidth": 0.8},
        x=tail,
        y="datum.tail",
        x2=head,
        y2="datum.head",
        opacity=opacity,
    )
    tip = mark(
        "symbol",
        "arrows",
        {"shape": "M0 0l-2 -.8v1.6z", "size": 30, "fill": style.INK},
        x=head,
        y="datum.head",
        angle=f"atan2(datum.head - datum.tail, {head} - {tail}) * 180 / PI",
        opacity=opacity,
    )
    return [line | {"clip": True}, tip | {"clip": True}]


def buttons() -> list[Spec]:
    """Return the buttons that zoom, for a reader who has no scroll wheel."""
    look = {
        "align": "right",
        "fontSize": 11.5,
        "fill": COLORS["communication"],
        "cursor": "pointer",
    }
    buttons = mark("text", "buttons", look, x="width - datum.x", y="height + 35", text="datum.text")
    return [buttons | {"name": "button", "interactive": True}]


def time_axis() -> Spec:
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


def legend_scales(legend: Mapping[str, str]) -> list[Spec]:
    """Return the scales that `legend_box` reads. `legend` maps each role to its label."""
    fills = COLORS | {"message": style.INK}
    ranges = {
        "fill": [fills[role] for role in legend],
        "stroke": [STRIPES if role == EXPOSED else fills[role] for role in legend],
        "shape": [_SWATCHES.get(role, _SWATCH) for role in legend],
    }
    labels = list(legend.values())
    return [{"name": n, "type": "ordinal", "domain": labels, "range": r} for n, r in ranges.items()]


def legend_box() -> Spec:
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


def mark(kind: str, table: str = "", fixed: Spec | None = None, **expressions: str) -> Spec:
    """Return a mark for each row of `table`, with `fixed` properties and computed ones."""
    properties = {name: {"value": value} for name, value in (fixed or {}).items()}
    properties |= {name: {"signal": expression} for name, expression in expressions.items()}
    mark = {"type": kind, "interactive": False, "aria": False, "encode": {"update": properties}}
    return mark | {"from": {"data": table}} if table else mark
