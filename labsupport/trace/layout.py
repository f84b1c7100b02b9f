"""Builds a `Timeline` from the ranks' histories, using measured times or those of a replay."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from labsupport.specs.cluster import Cluster
from labsupport.trace import reports
from labsupport.trace.events import NEW_GROUP, Comm, History, HistoryStep, Source, Span
from labsupport.trace.matching import MatchedCalls, Matches
from labsupport.trace.network import ClusterCosts
from labsupport.trace.replay import Mode, Replay
from labsupport.trace.timeline import COMPUTE_STREAM, SPAN_STREAM, Bar, Message, Timeline

Interval = tuple[float, float]


def measured(histories: Sequence[History], matches: Matches) -> Timeline:
    """Return the timeline of the times that were recorded."""
    active = [history for history in histories if history.steps]
    # Each machine has its own monotonic clock. We align them by wall-clock time, which is only as
    # accurate as the machines' clock synchronisation.
    epochs = {history.host: history.epoch for history in active}
    shifts = {history.rank: epochs[history.host] - epochs[active[0].host] for history in active}
    origin = min((h.start + shifts[h.rank] for h in active), default=0.0)
    # A wait that never returned lasted until the run was stopped.
    last = max((h.end + shifts[h.rank] for h in active), default=0.0)

    bars: list[Bar] = []
    intervals: dict[Comm, Interval] = {}
    for history in active:
        zero, stop = origin - shifts[history.rank], last - shifts[history.rank]
        for comm in history.comms:
            hung = comm.waited is not None and comm.resumed is None
            done = stop if hung else comm.done or comm.posted
            intervals[comm] = (comm.posted - zero, max(comm.posted, done) - zero)
        times = ((reached - zero, left - zero) for reached, left in _measured_steps(history, stop))
        bars += _bars(history, history.start - zero, times, intervals)
    messages = [
        Message(send.rank, recv.rank, intervals[send][0], intervals[recv][1], send.bytes)
        for send, recv in _pairs(intervals, matches)
        if recv.done is not None
    ]
    return Timeline(len(histories), tuple(bars), tuple(messages), projected=False)


def _measured_steps(history: History, stop: float) -> Iterator[Interval]:
    """Yield, for each step, when the rank reached it and when it moved on."""
    time = history.start
    for step in history.steps:
        reached, left = _measured_step(step, history, time, stop)
        reached = max(reached, time)
        time = max(left, reached)
        yield reached, time


def _measured_step(step: HistoryStep, history: History, previous: float, stop: float) -> Interval:
    match step.action, step.subject:
        case "post", Comm(posted=time):
            return time, time
        case "wait", Comm(waited=float(time), resumed=resumed) if not step.thread:
            return time, resumed or stop
        case ("enter", Span(start=time)) | ("exit", Span(end=float(time))):
            return time, time
        case "end", _ if not history.truncated:
            return history.end, history.end
    return previous, previous


def projected(
    histories: Sequence[History], matches: Matches, cluster: Cluster, two_level: bool
) -> Timeline:
    """Return the timeline of a replay on `cluster`. Raises `ValueError` on a deadlock."""
    # A call that is not in this trace, or in this part of it, is assumed to be made on time.
    kept = {comm for history in histories for comm in history.comms}
    present = {m: MatchedCalls([c for c in m.calls if c in kept]) for m in set(matches.values())}
    matches = {comm: present[matched] for comm, matched in matches.items() if comm in kept}
    replay = Replay(histories, matches, Mode.EAGER, ClusterCosts(cluster, two_level))
    if blocked := replay.run():
        raise ValueError(
            reports.deadlock(blocked, "Cannot project this run, because NCCL would deadlock")
        )
    intervals = {comm: (replay.started[comm], replay.finished[comm]) for comm in replay.started}
    bars = [bar for h in histories for bar in _bars(h, 0.0, replay.times[h.rank], intervals)]
    messages = [
        Message(send.rank, recv.rank, replay.moved[matches[send]], intervals[recv][1], send.bytes)
        for send, recv in _pairs(intervals, matches)
    ]
    return Timeline(len(histories), tuple(bars), tuple(messages), True, cluster.name)


def _pairs(intervals: Mapping[Comm, Interval], matches: Matches) -> Iterator[tuple[Comm, Comm]]:
    """Yield each send with its matching receive."""
    for send in intervals:
        if send.op == "send" and send in matches:
            yield from ((send, c) for c in matches[send].calls if c.op == "recv" and c in intervals)


def _bars(
    history: History, start: float, times: Iterable[Interval], intervals: Mapping[Comm, Interval]
) -> list[Bar]:
    """Return one rank's bars, given the `times` of its steps and the `intervals` of its calls."""
    rank, time = history.rank, start
    busy: list[Bar] = []
    spans: list[Bar] = []
    entered: dict[Span, Bar] = {}
    for step, (reached, left) in zip(history.steps, times, strict=True):
        subject = step.subject
        if reached > time and not step.after_gap:
            span = next((s for s in reversed(entered) if not s.library), None)
            name, source = (span.name, span.source) if span else ("compute", None)
            if busy and _continues(busy[-1], name, source, time):
                time = busy.pop().start
            busy.append(Bar(rank, COMPUTE_STREAM, "compute", name, time, reached, source=source))
        if left > reached:
            if isinstance(subject, Comm):
                busy.append(_call_bar(subject, COMPUTE_STREAM, "wait", reached, left))
            else:
                busy.append(Bar(rank, COMPUTE_STREAM, "wait", "unfinished calls", reached, left))
        if isinstance(subject, Span) and step.action == "enter":
            entered[subject] = _span_bar(subject, left, len(entered))
        elif isinstance(subject, Span) and subject in entered:
            spans.append(replace(entered.pop(subject), end=left))
        time = left
    spans += [replace(bar, end=time) for bar in entered.values()]

    streams: dict[Hashable, str] = {}
    for comm in history.comms:
        if comm in intervals and comm.op != NEW_GROUP:
            name = f"comm {len(streams) + 1}" if streams else "comm"
            stream = streams.setdefault((comm.group_name, comm.group), name)
            busy.append(_call_bar(comm, stream, "comm", *intervals[comm]))
    return busy + sorted(spans, key=lambda bar: (bar.start, bar.depth))


def _continues(bar: Bar, name: str, source: Source | None, time: float) -> bool:
    """Whether computation in the span `name` that starts at `time` extends `bar`."""
    return (bar.kind, bar.name, bar.source, bar.end) == ("compute", name, source, time)


def _span_bar(span: Span, start: float, depth: int) -> Bar:
    return Bar(
        span.rank,
        SPAN_STREAM,
        "span",
        span.name,
        start,
        start,
        depth,
        span.library,
        source=span.source,
    )


def _call_bar(
    comm: Comm, stream: str, kind: Literal["comm", "wait"], start: float, end: float
) -> Bar:
    source = comm.source if comm.source.line else None
    return Bar(comm.rank, stream, kind, comm.op, start, end, comm=comm, source=source)
