"""Export to the Chrome trace format, which https://ui.perfetto.dev opens."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labsupport.trace.timeline import Bar, Timeline

if TYPE_CHECKING:
    from labsupport.specs import Cluster
    from labsupport.trace import Trace

FORMAT_VERSION = 1

Event = dict[str, Any]


def export_perfetto(
    trace: Trace | Timeline, path: str | os.PathLike[str], cluster: Cluster | str | None = None
) -> Path:
    """Write a run's timeline as a JSON file that Perfetto opens, and return the file's path.

    Each rank is shown as a process, each of its streams as a track, and each message as an arrow.

    Args:

    - `trace`: A `Trace`, or a `Timeline` made from one.
    - `path`: The file to write.
    - `cluster`: A `Cluster` or a preset's name to project the trace on. By default, the measured
      times are written. It cannot be given with a `Timeline`.
    """
    if not isinstance(trace, Timeline):
        trace = trace.timeline() if cluster is None else trace.project(cluster)
    elif cluster is not None:
        raise ValueError(
            "A timeline cannot be projected. To project on a cluster, pass the trace instead."
        )
    origin = f"projected on {trace.cluster}" if trace.projected else "measured"
    document = {
        "traceEvents": list(_events(trace, origin)),
        "displayTimeUnit": "ms",
        "otherData": {"format": "labsupport", "version": FORMAT_VERSION, "times": origin},
    }
    path = Path(path)
    path.write_text(json.dumps(document, separators=(",", ":")), encoding="utf-8")
    return path


def _events(timeline: Timeline, origin: str) -> Iterator[Event]:
    for rank in timeline.ranks:
        yield _metadata("process_name", rank, 0, name=f"rank {rank} ({origin})")
        yield _metadata("process_sort_index", rank, 0, sort_index=rank)
    tracks: dict[tuple[int, str, int], int] = {}
    ends: defaultdict[tuple[int, str], list[list[int]]] = defaultdict(list)
    sides: dict[tuple[int, str, int | None], list[tuple[Bar, int]]] = {}
    for bar in sorted(timeline.bars, key=lambda bar: (bar.start, bar.depth)):
        start, end = _nanoseconds(bar.start), _nanoseconds(bar.end)
        # Slices on one track may nest but not overlap. The calls of a batch overlap, and so can the
        # spans of two threads, so they get separate tracks.
        lane = _free_lane(ends[bar.rank, bar.stream], start, end, nests=bar.kind == "span")
        if (key := (bar.rank, bar.stream, lane)) not in tracks:
            tracks[key] = len(tracks) + timeline.world_size  # no thread may have a process's id
            name = f"{bar.stream} ({lane + 1})" if lane else bar.stream
            yield _metadata("thread_name", bar.rank, tracks[key], name=name)
        if bar.kind == "comm" and bar.comm is not None:
            sides.setdefault((bar.rank, bar.comm.op, bar.comm.peer), []).append((bar, tracks[key]))
        yield {
            "ph": "X",
            "name": f"wait for {bar.name}" if bar.kind == "wait" else bar.name,
            "cat": bar.kind,
            "pid": bar.rank,
            "tid": tracks[key],
            "ts": start / 1000,
            "dur": (end - start) / 1000,
            "args": _details(bar),
        }
    yield from _arrows(sides)


def _arrows(sides: Mapping[tuple[int, str, int | None], list[tuple[Bar, int]]]) -> Iterator[Event]:
    """Yield a flow event from the n-th send between two ranks of a group to the n-th receive."""
    number = 0
    for (rank, op, peer), sends in sides.items():
        if op != "send" or peer is None:
            continue
        receives = {_match(bar): (bar, track) for bar, track in sides.get((peer, "recv", rank), ())}
        for send, send_track in sends:
            if (match := receives.get(_match(send))) is None:
                continue
            (receive, receive_track), number = match, number + 1
            # Each end must lie inside its slice, and the arrow must not point back in time.
            arrival = max(send.start, (receive.start + receive.end) / 2)
            flow = {"name": "message", "cat": "message", "id": number, "bp": "e"}
            for phase, pid, tid, at in (
                ("s", rank, send_track, send.start),
                ("f", peer, receive_track, min(arrival, receive.end)),
            ):
                yield flow | {"ph": phase, "pid": pid, "tid": tid, "ts": _nanoseconds(at) / 1000}


def _match(bar: Bar) -> object:
    return bar.comm and (bar.comm.channel, bar.comm.sequence)


def _free_lane(lanes: list[list[int]], start: int, end: int, nests: bool) -> int:
    """Reserve and return the first lane that is free or, if `nests`, that encloses the slice.

    Each lane is a stack with the ends of its open slices.
    """
    for lane, ends in enumerate(lanes):
        while ends and ends[-1] <= start:
            ends.pop()
        if not ends or (nests and end <= ends[-1]):
            ends.append(end)
            return lane
    lanes.append([end])
    return len(lanes) - 1


def _details(bar: Bar) -> dict[str, Any]:
    source = {"source": f"{bar.source}: {bar.source.text}"} if bar.source else {}
    if (comm := bar.comm) is None:
        return source
    group = comm.group
    listed = str(list(group)) if len(group) <= 64 else f"{len(group):,} ranks from {group[0]}"
    details = {"bytes": comm.bytes, "dtype": comm.dtype, "group": listed}
    peer = {} if comm.peer is None else {"peer": comm.peer}
    return details | peer | source


def _metadata(what: str, rank: int, track: int, **args: Any) -> Event:
    return {"ph": "M", "name": what, "pid": rank, "tid": track, "args": args}


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
