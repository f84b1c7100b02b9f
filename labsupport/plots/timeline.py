"""A timeline plot of when each rank computes, communicates, and waits for communication."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from labsupport.plots import style
from labsupport.plots.figure import Figure, canvas, label_axis, label_bar
from labsupport.plots.lanes import COLORS, COMPUTE, EXPOSED, LAYERS, STRIPES, Lanes, legend_labels
from labsupport.plots.timeline_chart import MAX_BARS, chart, fits
from labsupport.plots.wording import counted, sentences
from labsupport.specs import Cluster

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from labsupport.trace import Trace
    from labsupport.trace.timeline import Timeline

_TOO_MANY_ARROWS = "there are too many messages to draw. Use window=(start, end) to zoom in"
_HATCH: dict[str, Any] = {"hatch": "//////", "edgecolor": STRIPES, "lw": 0}


def timeline(
    trace: Trace | Timeline | Mapping[str, Trace | Timeline],
    cluster: Cluster | str | None = None,
    *,
    ranks: Iterable[int] | None = None,
    window: tuple[float, float] | None = None,
    title: str = "",
) -> Figure:
    """Draw the timeline of a run, measured or projected, and return the `Figure`.

    Each rank has a lane for computation, coloured by the names of its spans. Below that is one lane
    for each process group in which it communicates. In JupyterLab and in the web book the timeline
    is interactive: point at a bar for its details, and zoom and pan. Elsewhere it is a picture.

    Args:

    - `trace`: A `Trace` or a `Timeline`. `{label: trace}` draws several runs on one time axis.
    - `cluster`: A `Cluster` or a preset's name to project the trace on. By default, the measured
      times are drawn.
    - `ranks`: The ranks to draw. The default is the first 16.
    - `window`: The `(start, end)` of the time axis in seconds, to zoom in.
    - `title`: The heading.
    """
    cluster = Cluster.preset(cluster) if isinstance(cluster, str) else cluster
    runs = trace if isinstance(trace, Mapping) else {"": trace}
    timelines = {str(label): _as_timeline(run, cluster) for label, run in runs.items()}
    if not timelines:
        raise ValueError("There is nothing to draw, because no trace was given.")
    window = window or (0, max(line.seconds for line in timelines.values()) or 1e-6)
    if not window[0] < window[1]:
        raise ValueError(
            f"`window` must be (start, end) in seconds with start < end, not {window}."
        )
    chosen = None if ranks is None else list(ranks)
    lanes = {label: Lanes(line, chosen, window) for label, line in timelines.items()}
    stacked = isinstance(trace, Mapping)
    origins = {_origin(line) for line in timelines.values()}
    notes = [note for each in lanes.values() for note in each.omissions]
    if cluster is None and any(getattr(run, "device", "") == "cpu" for run in runs.values()):
        notes.insert(0, "the ranks share the CPU's cores, which affects their times")
    if any(getattr(run, "dry_run", False) for run in runs.values()):
        notes.insert(0, "this is a dry run")
    if any(getattr(run, "truncated", False) for run in runs.values()):
        notes.append("only the start of this long run was recorded")
    notes = [*sorted(origins), *notes]
    if not (interactive := fits(lanes.values())):
        notes.append(
            f"with more than {MAX_BARS:,} bars and arrows, this timeline is not interactive. "
            "Select fewer with ranks= or window="
        )
    crowded = any(each.crowded for each in lanes.values())
    subtitle = sentences([*notes, _TOO_MANY_ARROWS] if crowded else notes)
    headings = {}
    for label, line in timelines.items() if stacked else ():
        origin = f", {_origin(line)}" if len(origins) > 1 else ""
        headings[label] = f"{label}: {style.format_seconds(line.seconds)}{origin}"
    if not stacked:
        line = timelines[""]
        title = title or f"{_rank_count(line)}, {style.format_seconds(line.seconds)}"
    heights = [each.height for each in lanes.values()]
    title_heights = 0.33 * len(lanes) if stacked else 0
    with canvas(
        title,
        subtitle,
        alt=" ".join(_describe(label, each) for label, each in lanes.items()),
        size=(8.5, sum(heights) + title_heights + 1.0),
        rows=len(lanes),
        sharex=True,
        height_ratios=heights,
    ) as figure:
        used: set[str] = set()
        for axes, (label, each) in zip(figure.axes, lanes.items(), strict=True):
            axes.set_xlim(window)
            used |= _draw(axes, each)
            if stacked:
                axes.set_title(headings[label])
        label_axis(figure.axes[-1].xaxis, "time", "seconds")
        figure.legend(_legend(legend_labels(used, lanes.values())))
    if interactive:
        panels = [(headings.get(label, ""), each) for label, each in lanes.items()]
        figure._add_chart(partial(chart, panels, title, notes, figure.alt))
    return figure


def _as_timeline(run: Any, cluster: Cluster | None) -> Timeline:
    if hasattr(run, "bars"):
        if cluster is not None:
            raise ValueError(
                "A `Timeline` cannot be projected on a cluster. Pass its trace instead."
            )
        return run
    if not hasattr(run, "project"):
        raise TypeError(f"Expected a trace, such as `run.trace`, not {type(run).__name__}.")
    return run.timeline() if cluster is None else run.project(cluster)


def _rank_count(line: Timeline) -> str:
    subset = f"{len(line.only)} of " if line.only else ""
    return subset + counted(line.world_size, "rank")


def _origin(line: Timeline) -> str:
    return (
        f"projected on the {line.cluster} cluster"
        if line.projected
        else "measured in wall-clock time"
    )


def _describe(label: str, lanes: Lanes) -> str:
    line, write = lanes.line, style.format_seconds
    worst = max(lanes.ranks, key=line.exposed)
    return (
        f"{label + ': t' if label else 'T'}imeline of {_rank_count(line)}, {_origin(line)}, "
        f"lasting {write(line.seconds)}. Rank {worst} has the most exposed communication: it waits "
        f"for {write(line.exposed(worst))} and computes for {write(line.compute(worst))}."
    )


def _draw(axes: Axes, lanes: Lanes) -> set[str]:
    """Draw one timeline, and return the roles that need an entry in the legend."""
    from matplotlib.collections import PolyCollection

    axes.set_ylim(lanes.height, 0)
    pixel = (lanes.window[1] - lanes.window[0]) / 1000
    boxes, edges, visible = defaultdict(list), defaultdict(list), set()
    for rank in lanes.ranks:
        for box in lanes.boxes(rank):
            role, bar, left = box
            top, bottom = lanes.extent[rank, bar.stream]
            # A call that is too short to see is drawn one pixel wide.
            right = max(bar.end, left + pixel) if bar.kind == "comm" else bar.end
            seconds = bar.end - left
            boxes[role].append([(left, top), (right, top), (right, bottom), (left, bottom)])
            if bar.kind == "comm" or seconds > 2 * pixel:
                visible.add(role)
            edges[role].append(0.5 if seconds > 4 * pixel else 0.0)
            if seconds > 8 * pixel:
                points = 7.5 if bar.kind == "compute" else 6.5
                label_bar(axes, box.labels, (left, right), (top + bottom) / 2, COLORS[role], points)
        _label_rank(axes, lanes, rank)
    for role in LAYERS:
        if role in boxes:
            edge = _HATCH if role == EXPOSED else {"edgecolor": style.PAPER, "lw": edges[role]}
            axes.add_collection(PolyCollection(boxes[role], facecolor=COLORS[role], **edge))
    if lanes.messages and not lanes.crowded:
        _draw_messages(axes, lanes)
        visible.add("message")
    middles = [top + COMPUTE / 2 for top, _ in lanes.rows.values()]
    axes.set_yticks(middles, [f"rank {rank}" for rank in lanes.rows])
    axes.tick_params(axis="y", length=0, labelcolor=style.INK)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return visible


def _label_rank(axes: Axes, lanes: Lanes, rank: int) -> None:
    text, color = lanes.waiting(rank)
    axes.text(
        1.012,
        lanes.rows[rank][0] + COMPUTE / 2,
        text,
        transform=axes.get_yaxis_transform(),
        va="center_baseline",
        size=8,
        color=color,
    )


def _draw_messages(axes: Axes, lanes: Lanes) -> None:
    from matplotlib.patches import FancyArrowPatch

    for message in lanes.messages:
        tail, head = lanes.arrow(message)
        arrow = FancyArrowPatch(
            (message.start, tail),
            (message.end, head),
            arrowstyle="-|>",
            mutation_scale=6,
            shrinkA=0,
            shrinkB=0,
            color=style.INK,
            linewidth=0.6,
            alpha=0.8 if len(lanes.messages) < 60 else 0.55,
            zorder=2.5,
            in_layout=False,
        )
        axes.add_artist(arrow)


def _legend(labels: dict[str, str]) -> dict[str, Any]:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    handles: dict[str, Any] = COLORS | {
        EXPOSED: Patch(facecolor=COLORS[EXPOSED], **_HATCH),
        "message": Line2D([], [], color=style.INK, lw=0.7, marker=">", markersize=3.5),
    }
    return {label: handles[role] for role, label in labels.items()}
