"""The data of an interactive timeline. `timeline_vega.py` says how Vega draws it.

Tables are CSV text, which a notebook stores on one line. Bars that differ only in their times and
their lane share one row of details.
"""

from __future__ import annotations

import csv
import io
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from labsupport.plots import style, timeline_vega
from labsupport.plots.lanes import COLORS, COMPUTE, EXPOSED, LAYERS, DrawnBar, Lanes, legend_labels
from labsupport.plots.wording import sentences

MAX_BARS = 20_000
"""The most bars and arrows in an interactive timeline. Each adds about 35 bytes to the notebook."""

_INCH = 108  # pixels
_HEADING = 26  # pixels
_LONGEST_TEXT = 200
_MOST_LISTED_RANKS = 16
_COLUMNS = {
    "details": "id role fill ink label0 label1 label2 operation size group to from source code",
    "bars": "detail lane start length duration",
    "lanes": "id rank top bottom",
    "rows": "y name waits ink",
    "headings": "y text",
    "messages": "panel start end tail head",
}


def fits(panels: Collection[Lanes]) -> bool:
    """Whether these timelines are small enough to be interactive."""
    room = MAX_BARS - sum(len(lanes.messages) for lanes in panels)
    if sum(len(lanes.line.bars) for lanes in panels) <= room:
        return True
    boxes = (lanes.boxes(rank, detailed=True) for lanes in panels for rank in lanes.ranks)
    return sum(map(len, boxes)) <= room


def chart(
    panels: Sequence[tuple[str, Lanes]], title: str, notes: list[str], alt: str
) -> dict[str, Any]:
    """Return the Vega specification for `panels`, each a heading and a timeline."""
    tables: dict[str, list[tuple[Any, ...]]] = {name: [] for name in _COLUMNS}
    details: dict[tuple[str, ...], int] = {}
    lane_ids: dict[tuple[int, int, int], int] = {}
    drawn: list[tuple[DrawnBar, int]] = []
    offset = 0
    for panel, (heading, lanes) in enumerate(panels):
        if heading:
            tables["headings"].append((offset, _text(heading)))
            offset += _HEADING
        for rank in lanes.ranks:
            middle = offset + _pixels(lanes.rows[rank][0] + COMPUTE / 2)
            tables["rows"].append((middle, f"rank {rank}", *lanes.waiting(rank)))
            boxes = lanes.boxes(rank, detailed=True)
            shared = {box.bar.stream for box in boxes if box.role == "receive" and _is_async(box)}
            for box in boxes:
                top, bottom = (offset + _pixels(y) for y in lanes.extent[rank, box.bar.stream])
                if box.bar.name == "send" and box.bar.stream in shared:
                    bottom -= 4  # so that a receive under it can be seen and pointed at
                drawn.append((box, lane_ids.setdefault((rank, top, bottom), len(lane_ids))))
        for message in lanes.messages:
            times = _nanoseconds(message.start), _nanoseconds(message.end)
            ends = (offset + _pixels(y) for y in lanes.arrow(message))
            tables["messages"].append((panel, *times, *ends))
        offset += _pixels(lanes.height)
    for box, lane in sorted(drawn, key=lambda each: LAYERS.index(each[0].role)):
        detail = details.setdefault(_details(box), len(details))
        start, duration = _nanoseconds(box.start), style.format_seconds(box.bar.seconds)
        tables["bars"].append((detail, lane, start, _nanoseconds(box.bar.end) - start, duration))
    tables["details"] = [(number, *row) for row, number in details.items()]
    tables["lanes"] = [(number, *row) for row, number in lane_ids.items()]

    timelines = [lanes for _, lanes in panels]
    used = {box.role for box, _ in drawn} | ({"message"} if tables["messages"] else set())
    if any(lanes.crowded for lanes in timelines):
        notes = [*notes, "zoom in to see the arrows of the messages"]
    start, end = map(_nanoseconds, timelines[0].window)
    return timeline_vega.specification(
        {name: _csv(_COLUMNS[name].split(), rows) for name, rows in tables.items()},
        title=title,
        subtitle=sentences(notes),
        alt=alt,
        legend=legend_labels(used, timelines),
        window=(start, max(end, start + 1)),
        height=offset,
        heading_height=_HEADING,
        bars=len(drawn),
    )


def _details(box: DrawnBar) -> tuple[str, ...]:
    """Return a box's row of the table "details", without its id."""
    bar, comm, fill = box.bar, box.bar.comm, COLORS[box.role]
    operation = bar.name
    if box.role == EXPOSED:
        operation = f"wait for {bar.name}"
    size = group = to = sender = source = code = ""
    if comm:
        size, group = f"{style.format_bytes(comm.bytes)}, {comm.dtype}", _group(comm.group)
        if comm.peer is not None and comm.op in ("send", "reduce", "gather"):
            to = f"rank {comm.peer}"
        elif comm.peer is not None:
            sender = f"rank {comm.peer}"
    if bar.source and bar.source.line:
        source, code = str(bar.source), bar.source.text
    elif bar.kind == "compute" and bar.name == "compute":
        source = "not inside a record_function span"
    labels = [*box.labels, "", "", ""][:3]
    texts = map(_text, (*labels, operation, size, group, to, sender, source, code))
    return (box.role, fill, style.text_color_on(fill), *texts)


def _is_async(box: DrawnBar) -> bool:
    return box.bar.comm is not None and box.bar.comm.is_async


def _group(ranks: tuple[int, ...]) -> str:
    if len(ranks) > _MOST_LISTED_RANKS:
        return f"{len(ranks):,} ranks: {ranks[0]}, {ranks[1]}, {ranks[2]}, …, {ranks[-1]}"
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _text(text: str) -> str:
    """Return a user's text as one line of limited length."""
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_TEXT else line[: _LONGEST_TEXT - 1] + "…"


def _pixels(inches: float) -> int:
    return round(inches * _INCH)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _csv(columns: list[str], rows: Iterable[tuple[Any, ...]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *rows])
    return text.getvalue()
