"""The layout that a timeline's picture and its chart share: lanes, boxes and colours."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from labsupport.plots import style

if TYPE_CHECKING:
    from labsupport.trace.timeline import Bar, Message, Timeline

MAX_RANKS = 16
MAX_ARROWS = 200

# The heights of the lanes and of the gaps between them, in inches.
COMPUTE, _COMM, _BETWEEN_LANES, _BETWEEN_RANKS = 0.25, 0.14, 0.025, 0.15
EXPOSED = "exposed communication"
COLORS = style.ACTION_COLORS | {
    "receive": style.tint(style.ACTION_COLORS["communication"], 0.42),
    EXPOSED: style.tint(style.ALERT, 0.08),
}
_LEGEND_LABELS = {
    "forward": "forward pass",
    "backward": "backward pass",
    "optimizer": "optimizer step",
    "compute": "computation",
}
LAYERS = (EXPOSED, "receive", *style.ACTION_COLORS)
"""The roles, in the order in which they are drawn."""
STRIPES = style.tint(style.ALERT, 0.6)


class DrawnBar(NamedTuple):
    """A bar as it is drawn, from `start` to its end. Its `role` decides its colour."""

    role: str
    bar: Bar
    start: float

    @property
    def labels(self) -> list[str]:
        """The possible labels, longest first."""
        role, bar = self.role, self.bar
        if role == EXPOSED or (role == "receive" and bar.comm and bar.comm.is_async):
            return []  # a send may be drawn over a receive
        if bar.kind == "comm":
            name = bar.name.replace("_", "-")
            return [f"{name} {style.format_bytes(bar.comm.bytes)}", name] if bar.comm else [name]
        name = role if role == "optimizer" or bar.name == "compute" else bar.name
        return [] if name == "compute" else style.span_labels(name)


class Lanes:
    """The layout of one timeline's lanes. The y axis is in inches, and points down."""

    def __init__(
        self, line: Timeline, ranks: list[int] | None, window: tuple[float, float]
    ) -> None:
        self.line, self.window, self.omissions = line, window, []
        self.ranks = list(line.ranks[:MAX_RANKS]) if ranks is None else ranks
        if not self.ranks or not all(0 <= rank < line.world_size for rank in self.ranks):
            raise ValueError(f"Choose ranks from 0 to {line.world_size - 1}, not {self.ranks}.")
        if line.only and line.projected:
            self.omissions.append("the projection assumes that the other ranks are never late")
        if ranks is None and len(line.ranks) > MAX_RANKS:
            self.omissions.append(f"only the first {MAX_RANKS} ranks are shown")
        self.messages = [
            message
            for message in line.messages
            if {message.src, message.dst} <= set(self.ranks) and self._shows(message)
        ]
        self.crowded = len(self.messages) > MAX_ARROWS
        self.extent: dict[tuple[int, str], tuple[float, float]] = {}
        self.rows: dict[int, tuple[float, float]] = {}
        y = _BETWEEN_RANKS / 2
        for rank in self.ranks:
            top = y
            for stream in line.streams(rank):
                thickness = COMPUTE if y == top else _COMM
                self.extent[rank, stream] = (y, y + thickness)
                y += thickness + _BETWEEN_LANES
            self.rows[rank] = (top, y - _BETWEEN_LANES)
            y += _BETWEEN_RANKS
        self.height = y - _BETWEEN_RANKS / 2

    def _shows(self, interval: Any) -> bool:
        return interval.end >= self.window[0] and interval.start <= self.window[1]

    def boxes(self, rank: int, *, detailed: bool = False) -> list[DrawnBar]:
        """Return what is drawn for `rank`.

        Adjacent bars of computation in the same span are merged, and so are adjacent waits. With
        `detailed`, they stay apart if they come from different lines or wait for different calls.
        """
        own = [bar for bar in self.line.bars if bar.rank == rank and self._shows(bar)]
        return _calls(own) + _computation(own, detailed)

    def arrow(self, message: Message) -> tuple[float, float]:
        """Return the y at which a message's arrow starts, and the y at which it ends."""
        src_top, src_bottom = self.rows[message.src]
        dst_top, dst_bottom = self.rows[message.dst]
        return (src_bottom, dst_top) if src_top < dst_top else (src_top, dst_bottom)

    def waiting(self, rank: int) -> tuple[str, str]:
        """Return the text that gives `rank`'s share of exposed communication, and its colour."""
        share = self.line.exposed(rank) / (self.line.seconds or 1)
        return f"waits {share:.0%}", style.ALERT if share >= 0.005 else style.MUTED


def legend_labels(used: Collection[str], panels: Collection[Lanes]) -> dict[str, str]:
    """Return the legend's label for each of the `used` roles, in the legend's order."""
    calls = {bar.name for lanes in panels for bar in lanes.line.bars if bar.kind == "comm"}
    labels = _LEGEND_LABELS | ({"communication": "send"} if calls <= {"send", "recv"} else {})
    return {role: labels.get(role, role) for role in (*COLORS, "message") if role in used}


def _calls(bars: list[Bar]) -> list[DrawnBar]:
    drawn = []
    busy_until: dict[tuple[str, str], float] = {}
    for bar in sorted((b for b in bars if b.kind == "comm"), key=lambda b: b.start):
        # A call posted while another is in flight is drawn from where that one ends.
        role = "receive" if bar.name == "recv" else "communication"
        start = max(bar.start, busy_until.get((bar.stream, role), bar.start))
        if start <= bar.end:
            drawn.append(DrawnBar(role, bar, start))
            busy_until[bar.stream, role] = bar.end
    return drawn


def _computation(bars: list[Bar], detailed: bool) -> list[DrawnBar]:
    spans = [bar for bar in bars if bar.kind == "span" and style.action_of(bar.name)]
    spans.sort(key=lambda span: (span.start, span.depth), reverse=True)
    drawn: list[DrawnBar] = []
    enclosing: list[Bar] = []
    previous = None
    for bar in sorted((b for b in bars if b.kind in ("compute", "wait")), key=lambda b: b.start):
        if bar.seconds <= 0:
            continue
        middle = (bar.start + bar.end) / 2
        while spans and spans[-1].start <= middle:
            enclosing.append(spans.pop())
        while enclosing and enclosing[-1].end < middle:
            enclosing.pop()
        details = (bar.source, bar.comm) if detailed else None
        key = (bar.kind, bar.name, id(enclosing[-1]) if enclosing else None, details)
        if key == previous and bar.start - drawn[-1].bar.end < 1e-9:
            drawn[-1] = drawn[-1]._replace(bar=replace(drawn[-1].bar, end=bar.end))
        elif bar.kind == "wait":
            drawn.append(DrawnBar(EXPOSED, bar, bar.start))
        else:
            name = enclosing[-1].name if enclosing else bar.name
            drawn.append(DrawnBar(style.action_of(name) or "compute", bar, bar.start))
        previous = key
    return drawn
