"""Writes and reads a rank's log: files of JSON lines, called segments.

docs/traces.md describes the format. Each line is written with one system call before the rank
continues, so the log survives `kill -9`. A long run keeps its first segments, for plots and rule
checks, and its last two, for hang reports. Each segment starts with a header that summarises the
segments before it.
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

from labsupport.trace.events import Comm, ComputeWork, History, HistoryStep, Source, Span

FORMAT = 2
SEGMENT_LINES = 4_000
FIRST_SEGMENTS = 25
LAST_SEGMENTS = 2
MAX_OPEN_CALLS = 1_000
MAX_SPAN_PATHS = 1_000
OTHER_SPANS = ("(other spans)",)

# A site is the fields of a call that repeat from step to step. Each distinct site is written once
# per segment.
_SITE_FIELDS = (
    *("op", "group", "group_name", "peer", "bytes", "dtype", "source", "is_async", "spans"),
    *("in_backward", "library", "tag", "reduction", "send_splits", "recv_splits", "faults"),
    *("thread", "gloo"),
)
_NOT_IN_FORMAT_1: dict[str, Any] = {"thread": "", "gloo": False}
_site_of = attrgetter(*_SITE_FIELDS)
_encode = json.JSONEncoder(separators=(",", ":")).encode
_THE_RANK = -1  # the key of a line that is about neither a call nor a span
_NAME = re.compile(r"rank(\d+)\.(\d+)\.jsonl")


def memory_path(directory: Path, rank: int) -> Path:
    return directory / f"rank{rank}.memory"


def segment_name(rank: int, number: int) -> str:
    return f"rank{rank}.{number}.jsonl"


def segments(directory: Path) -> dict[int, dict[int, Path]]:
    """Return the segment files in `directory`, keyed by rank and then by number, in order."""
    names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    matches = map(_NAME.fullmatch, names)
    found: dict[int, dict[int, Path]] = {}
    for rank, number, name in sorted((int(m[1]), int(m[2]), m[0]) for m in matches if m):
        found.setdefault(rank, {})[number] = directory / name
    return found


class Writer:
    """Appends one rank's events to its log. It is not thread-safe: the caller must lock it."""

    def __init__(self, directory: Path, rank: int, **run: Any) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        for stale in segments(directory).get(rank, {}).values():  # left from before a restart
            stale.unlink()
        self._directory, self._rank = directory, rank
        self._header = {"format": FORMAT, "rank": rank, **run}
        self._counts: Counter[tuple[Hashable, bool]] = Counter()
        self._open: dict[int, Comm] = {}
        self._later_bytes: defaultdict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
        self._later_flops: Counter[tuple[str, ...]] = Counter()
        self._spans: tuple[str, ...] = ()
        self._work = ComputeWork()
        self.backward_passes = self._written_passes = 0
        self._number, self._file = -1, -1
        self._next_segment()

    def number(self, comm: Comm) -> None:
        """Set `comm.sequence`, the call's position on its channel."""
        key = (comm.channel, comm.op == "recv")
        comm.sequence = self._counts[key]
        self._counts[key] += 1

    def post(self, key: int, comm: Comm, work: ComputeWork) -> None:
        """Record a call. `key` identifies it in later lines, and `work` is the running total."""
        self._advance(work)
        site = _site_of(comm)
        if site not in self._sites:
            self._sites[site] = len(self._sites)
            self._write(["site", dict(zip(_SITE_FIELDS, site, strict=True))])
        self._write(["post", key, comm.posted, work, self._sites[site], comm.sequence, comm.batch])
        self._open[key] = comm
        if len(self._open) > MAX_OPEN_CALLS:
            del self._open[next(iter(self._open))]
        if self._number >= FIRST_SEGMENTS:
            self._later_bytes[self._path()].update(comm.sends())

    def step(self, action: str, key: int, time: float, work: ComputeWork, *details: Any) -> None:
        """Record a wait, the entry to or exit from a span, or the end of the run."""
        self._advance(work)
        self._write([action, key, time, work, *details])

    def threads(self, key: int | None, busy: tuple[str, ...]) -> None:
        """Record which other threads are busy. `key` is that of the main thread's latest wait."""
        self._write(["threads", key, busy])

    def set_spans(self, spans: tuple[str, ...]) -> None:
        self._spans = spans

    def update(self, key: int, **fields: Any) -> None:
        """Set fields of a call or a span that were not known when it began."""
        if fields.get("done") is not None:
            self._open.pop(key, None)
        self._write(["update", key, fields])

    def close(self) -> None:
        os.close(self._file)

    def _advance(self, work: ComputeWork) -> None:
        # Only a step starts a new segment, so that a wait and its outcome stay together.
        if self._lines >= SEGMENT_LINES:
            self._next_segment()
        if self.backward_passes != self._written_passes:
            self._written_passes = self.backward_passes
            self.update(_THE_RANK, backward_passes=self.backward_passes)
        if self._number >= FIRST_SEGMENTS:
            self._later_flops[self._path()] += work.flops - self._work.flops
        self._work = work

    def _path(self) -> tuple[str, ...]:
        known = self._spans in self._later_flops or len(self._later_flops) < MAX_SPAN_PATHS
        return self._spans if known else OTHER_SPANS

    def _next_segment(self) -> None:
        self._number += 1
        self._sites: dict[tuple[Any, ...], int] = {}
        self._lines = 0
        self._written_passes = 0
        previous, path = self._file, self._segment(self._number)
        draft = path.with_suffix(".new")
        self._file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        unfinished = [
            [key, dict(zip(_SITE_FIELDS, _site_of(c), strict=True)), c.posted, c.sequence, c.batch]
            for key, c in self._open.items()
        ]
        earlier = {
            "work": self._work,
            "spans": self._spans,
            "counts": list(self._counts.items()),
            "open": unfinished,
            "later_bytes": [[p, list(sent.items())] for p, sent in self._later_bytes.items()],
            "later_flops": list(self._later_flops.items()),
        }
        self._write(self._header | earlier)
        draft.replace(path)  # atomic, so that a reader never sees a segment without its header
        if previous >= 0:
            os.close(previous)
        if self._number - LAST_SEGMENTS >= FIRST_SEGMENTS:
            self._segment(self._number - LAST_SEGMENTS).unlink(missing_ok=True)

    def _segment(self, number: int) -> Path:
        return self._directory / segment_name(self._rank, number)

    def _write(self, record: Any) -> None:
        data = (_encode(record) + "\n").encode()
        while data:
            data = data[os.write(self._file, data) :]
        self._lines += 1


def read_start(directory: Path, rank: int, files: dict[int, Path]) -> History:
    """Read a rank's history from its start, with totals for the part that a long run dropped."""
    for listed in _listings(directory, rank, files):
        with suppress(FileNotFoundError):
            history = _Reader([listed[n] for n in listed if n < FIRST_SEGMENTS]).history
            if max(listed) >= FIRST_SEGMENTS:
                _add_totals(history, _Reader([listed[max(listed)]]))
            return history
    return History(rank)


def read_end(directory: Path, rank: int, files: dict[int, Path]) -> History:
    """Read a rank's latest steps, and any earlier calls that were still unfinished."""
    for listed in _listings(directory, rank, files):
        with suppress(FileNotFoundError):
            return _Reader(list(listed.values())[-LAST_SEGMENTS:]).history
    return History(rank)


def _listings(directory: Path, rank: int, files: dict[int, Path]) -> Iterator[dict[int, Path]]:
    # A live rank may delete a segment after we list it and before we read it, so retry.
    for _ in range(5):
        if not files:
            return
        yield files
        files = segments(directory).get(rank, {})


def read_header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return _header(path, file.readline())


def _header(path: Path, line: bytes) -> dict[str, Any]:
    try:
        header = json.loads(line)
        found = header["format"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path.name} is not part of a trace: it has no header.") from None
    if found not in (1, FORMAT):
        raise ValueError(
            f"{path.name} has trace format {found}, and this labsupport reads format 1 or "
            f"{FORMAT}. Load it with the version that wrote it, or record the run again."
        )
    return header


def _add_totals(history: History, last: "_Reader") -> None:
    history.truncated = True
    history.state, history.end = last.history.state, last.history.end
    sent: defaultdict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
    for path, counts in last.header["later_bytes"]:
        sent[tuple(path)].update(dict(counts))
    for comm in last.history.comms[len(last.header["open"]) :]:
        sent[comm.spans].update(comm.sends())
    history.later_bytes = {path: dict(counts) for path, counts in sent.items()}
    flops = Counter({tuple(path): count for path, count in last.header["later_flops"]})
    flops.update(last.flops_by_spans)
    history.later_flops = dict(flops)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _site(fields: dict[str, Any]) -> dict[str, Any]:
    fields = _NOT_IN_FORMAT_1 | fields
    return {name: _as_tuples(fields[name]) for name in _SITE_FIELDS} | {
        "source": Source(*fields["source"])
    }


class _Reader:
    """Builds a `History` from consecutive segments."""

    def __init__(self, paths: list[Path]) -> None:
        self.flops_by_spans: Counter[tuple[str, ...]] = Counter()
        self._items: dict[int, Any] = {}
        for index, path in enumerate(paths):
            # Anything after the last newline is a line that is still being written.
            *complete, unfinished = path.read_bytes().split(b"\n")
            first, *lines = complete or [b""]
            header = _header(path, first)
            if unfinished and path != paths[-1]:
                raise ValueError(f"{path.name} is cut short. Record the run again.")
            self._sites: list[dict[str, Any]] = []
            try:
                if index == 0:
                    self._begin(header)
                for kind, *details in json.loads(b"[" + b",".join(lines) + b"]"):
                    self._read(kind, details)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"{path.name} is damaged. Record the run again.") from error

    def _begin(self, header: dict[str, Any]) -> None:
        self.header = header
        self.history = History(header["rank"], header["start"], header["start"])
        self.history.host, self.history.epoch = header.get("host", ""), header.get("epoch", 0.0)
        self._items[_THE_RANK] = self.history
        self.history.earlier = dict(_as_tuples(header["counts"]))
        self._work, self._spans = ComputeWork(*header["work"]), tuple(header["spans"])
        for key, site, time, sequence, batch in header["open"]:
            comm = Comm(header["rank"], **_site(site), posted=time, sequence=sequence, batch=batch)
            self._post(key, comm, ComputeWork())

    def _post(self, key: int, comm: Comm, work: ComputeWork) -> None:
        self._items[key] = comm
        comm.backward_passes = self.history.backward_passes
        self.history.comms.append(comm)
        self.history.steps.append(HistoryStep("post", comm, work, thread=comm.thread))

    def _read(self, kind: str, details: list[Any]) -> None:
        if kind == "site":
            self._sites.append(_site(details[0]))
        elif kind == "update":
            key, fields = details
            if item := self._items.get(key):
                for name, value in fields.items():
                    setattr(item, name, _as_tuples(value))
        elif kind == "threads":
            key, busy = details
            self.history.busy_threads, self.history.may_wake = tuple(busy), bool(busy)
            self.history.last_wait = self._items.get(key, self.history.last_wait)
        else:
            key, time, totals, *rest = details
            work = ComputeWork(*(new - old for new, old in zip(totals, self._work, strict=True)))
            self._work, self.history.end = ComputeWork(*totals), time
            self.flops_by_spans[self._spans] += work.flops
            self._step(kind, key, time, work, rest)

    def _step(self, kind: str, key: int, time: float, work: ComputeWork, rest: list[Any]) -> None:
        history, item = self.history, self._items.get(key)
        if kind == "post":
            site, sequence, batch = rest
            fields = self._sites[site]
            comm = Comm(history.rank, **fields, posted=time, sequence=sequence, batch=batch)
            self._post(key, comm, work)
        elif kind == "wait":
            on_main_thread, history.may_wake, *named = rest
            thread, history.busy_threads = named[0] if named else "", ()
            if item:
                item.waited = time
                history.last_wait = item
            subject = item if on_main_thread or thread else None
            history.steps.append(HistoryStep("wait", subject, work, thread=thread))
        elif kind == "enter":
            name, library, *located = rest  # format 1 has no source
            item = self._items[key] = Span(history.rank, name, time, None, self._spans, library)
            item.on_host = (time, None)
            item.source = Source(*located[0]) if located and located[0] else None
            self._spans += (name,)
            history.spans.append(item)
            history.steps.append(HistoryStep("enter", item, work))
        elif kind == "exit":
            (position,) = rest
            self._spans = self._spans[:position] + self._spans[position + 1 :]
            if item:
                item.end, item.on_host = time, (item.on_host[0], time)
            history.steps.append(HistoryStep("exit", item, work))
        elif kind == "end":
            (history.state,) = rest
            history.steps.append(HistoryStep("end", None, work))
        else:
            raise ValueError(kind)
