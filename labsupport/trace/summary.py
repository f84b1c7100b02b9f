"""`Trace.summary`: a run's communication by operation, group and line."""

import html
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from labsupport import table_layout
from labsupport.trace.events import NEW_GROUP, POINT_TO_POINT, Comm, History, Source
from labsupport.trace.reports import shorten
from labsupport.trace.timeline import Timeline

MAX_ROWS = 30
LATER_CALLS = "later calls"

Group = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class SummaryRow:
    """The calls of one operation from one line, on one group or on parallel groups.

    The dictionaries are keyed by global rank, and have the recorded ranks that made these calls.
    """

    op: str
    """The operation, or "later calls" for the part of a truncated trace that has only totals."""
    groups: tuple[Group, ...]
    """The ranks of each group. All these groups have the same size."""
    source: Source | None
    """The line of code that made the calls, or None if it is unknown."""
    library: bool
    """Whether PyTorch's own code, such as DDP or FSDP, made all the calls."""
    calls: dict[int, int]
    """The number of calls that each rank made."""
    sizes: tuple[int, ...]
    """The distinct message sizes (`Comm.bytes`), in increasing order."""
    bytes_sent: dict[int, int]
    """The bytes that each rank sent in all its calls, counted as `Trace.bytes_sent` counts them."""
    waited: dict[int, float]
    """Each rank's exposed communication for these calls, in seconds. It is empty without times."""


@dataclass(frozen=True, repr=False)
class Summary:
    """A table of a run's communication. Print it, or make it a cell's last expression."""

    rows: tuple[SummaryRow, ...]
    """All the rows, in decreasing order of the total bytes sent."""
    _ranks: tuple[int, ...]
    _world_size: int
    _timed: bool
    _title: str
    _notes: tuple[str, ...]

    def __repr__(self) -> str:
        table = table_layout.as_text(*self._table(), self._title) if self.rows else self._title
        return "\n".join([table, *self._notes])

    def _repr_html_(self) -> str:
        lines = self._notes if self.rows else (self._title, *self._notes)
        table = table_layout.as_html(*self._table(), self._title) if self.rows else ""
        text = "<br>".join(map(html.escape, lines))
        return f'{table}<p class="tex2jax_ignore mathjax_ignore">{text}</p>'

    def _table(self) -> tuple[list[str], list[list[str]], list[bool]]:
        """Return the headings, the cells, and whether each column is numeric."""
        everyone = "in total" if len(self._ranks) == self._world_size else "by recorded ranks"
        numbers = ["ranks", "calls per rank", "bytes per call", "bytes sent per rank"]
        numbers += [f"bytes sent {everyone}"] + ["ms waited per rank"] * self._timed
        rows = list(self.rows)
        if len(rows) > MAX_ROWS:
            rest = rows[MAX_ROWS - 1 :]
            rows[MAX_ROWS - 1 :] = [_sum(f"{len(rest):,} more rows", rest)]
        if len(rows) > 1:
            rows.append(_sum("total", self.rows, self._ranks))
        numeric = [False, False, *[True] * len(numbers), False]
        return ["operation", "group", *numbers, "line"], list(map(self._cells, rows)), numeric

    def _cells(self, row: SummaryRow) -> list[str]:
        milliseconds = [1e3 * seconds for seconds in row.waited.values()]
        return [
            f"{row.op} (by PyTorch)" if row.library else row.op,
            _name_groups(row.groups, self._world_size),
            f"{len(row.bytes_sent):,}",
            _range(row.calls.values()),
            _range(row.sizes),
            _range(row.bytes_sent.values()),
            f"{sum(row.bytes_sent.values()):,}",
            *([_range(milliseconds, ",.2f")] if self._timed else []),
            f"{row.source}:  {shorten(row.source.text)}".removesuffix(":  ") if row.source else "",
        ]


def summarise(
    histories: Sequence[History], world_size: int, level: str, scope: str, timeline: Timeline | None
) -> Summary:
    """Summarise `histories`, which `scope` describes. The waits are those of `timeline`."""
    waits: defaultdict[Comm | None, float] = defaultdict(float)
    for bar in timeline.bars if timeline else ():
        if bar.kind == "wait":
            waits[bar.comm] += bar.seconds
    calls: defaultdict[tuple[str, Source], defaultdict[Group, list[Comm]]]
    calls = defaultdict(lambda: defaultdict(list))
    for comm in (c for history in histories for c in history.comms if c.op != NEW_GROUP):
        calls[comm.op, comm.source][comm.group].append(comm)
    rows = [
        _row(groups, [c for group in groups for c in by_group[group]], waits if timeline else None)
        for by_group in calls.values()
        for groups in _parallel_groups(by_group)
    ]
    if later := {h.rank: _later_bytes(h) for h in histories if h.truncated}:
        rows.append(SummaryRow(LATER_CALLS, (), None, False, {}, (), later, {}))
    # Ties stay in program order. The order never depends on times, which differ from run to run.
    rows.sort(key=lambda row: -sum(row.bytes_sent.values()))
    if level == "off":
        title = "No communication was recorded, because this run has --record off."
    else:
        title = f"Communication of {scope}" + ("" if rows else ": none.")
    ranks = tuple(history.rank for history in histories)
    notes = tuple(_notes(rows, histories, timeline))
    return Summary(tuple(rows), ranks, world_size, timeline is not None, title, notes)


def _parallel_groups(groups: Iterable[Group]) -> list[list[Group]]:
    """Partition `groups` into sets that play the same part, such as a mesh axis's groups.

    Groups are together if one is the other shifted by some ranks. Sets of equally large groups
    are then joined if they share no rank, which covers irregular groups such as mirrored pairs.
    """
    shifted: defaultdict[Group, list[Group]] = defaultdict(list)
    for group in groups:
        first = min(group)
        shifted[tuple(sorted(rank - first for rank in group))].append(group)
    found: list[tuple[list[Group], set[int]]] = []
    for alike in shifted.values():
        members = {rank for group in alike for rank in group}
        for others, taken in found:
            if len(others[0]) == len(alike[0]) and taken.isdisjoint(members):
                others += alike
                taken |= members
                break
        else:
            found.append((alike, members))
    return [sorted(alike) for alike, _ in found]


def _row(
    groups: list[Group], comms: list[Comm], waits: Mapping[Comm | None, float] | None
) -> SummaryRow:
    calls = dict(sorted(Counter(comm.rank for comm in comms).items()))
    sent = dict.fromkeys(calls, 0)
    waited = {} if waits is None else dict.fromkeys(calls, 0.0)
    for comm in comms:
        if "refused" not in comm.faults:
            sent[comm.rank] += sum(comm.sends().values())
        if waits is not None:
            waited[comm.rank] += waits.get(comm, 0.0)
    op, source = comms[0].op, comms[0].source if comms[0].source.line else None
    # A thread whose target is a collective has no line, and only looks like PyTorch's own.
    library = source is not None and all(comm.library for comm in comms)
    sizes = tuple(sorted({comm.bytes for comm in comms}))
    return SummaryRow(op, tuple(groups), source, library, calls, sizes, sent, waited)


def _later_bytes(history: History) -> int:
    return sum(sum(sent.values()) for sent in history.later_bytes.values())


def _sum(name: str, rows: Sequence[SummaryRow], ranks: Collection[int] = ()) -> SummaryRow:
    """Add up `rows` for each of `ranks`, which by default are the ranks in those rows."""
    ranks = ranks or {rank for row in rows for rank in row.bytes_sent}
    calls = {rank: sum(row.calls.get(rank, 0) for row in rows) for rank in ranks}
    sent = {rank: sum(row.bytes_sent.get(rank, 0) for row in rows) for rank in ranks}
    waited = {rank: sum(row.waited.get(rank, 0.0) for row in rows) for rank in ranks}
    return SummaryRow(name, (), None, False, calls, (), sent, waited)


def _notes(
    rows: Sequence[SummaryRow], histories: Sequence[History], timeline: Timeline | None
) -> Iterable[str]:
    if rows:
        yield "A range gives the smallest and largest value among a row's ranks or calls."
    if any(row.op not in POINT_TO_POINT and any(row.bytes_sent.values()) for row in rows):
        yield "Bytes per call is the full message size. Bytes sent are counted as by bytes_sent()."
    if rows and timeline:
        origin = f"projected on {timeline.cluster}" if timeline.projected else "measured"
        yield f"Waits are exposed communication, {origin}."
    if any(history.truncated for history in histories):
        yield "This run is long. Calls and waits cover its start, and later calls have only bytes."
    if rows and any(history.state != "finished" for history in histories):
        yield "The run did not finish. Calls that never completed are counted too."


def _range(values: Collection[float], spec: str = ",") -> str:
    """Format `values` as "3" if they all look the same, and otherwise as "1 to 3"."""
    ends = (min(values), max(values)) if values else ()
    return " to ".join(dict.fromkeys(format(end, spec) for end in ends))


def _name_groups(groups: Sequence[Group], world_size: int) -> str:
    """Name groups as "all ranks", "[0, 2]", "8 ranks: [0, 8, …, 56]" or "4 groups of 2: …"."""
    if not groups:
        return ""
    first = groups[0]
    if len(first) == world_size:
        return "all ranks"
    listed = str(list(first))
    if len(first) > 4:
        evenly_spaced = len({b - a for a, b in pairwise(first)}) == 1
        start = ", ".join(map(str, first[: 2 if evenly_spaced else 3]))
        listed = f"[{start}, …, {first[-1]}]"
    if len(groups) > 1:
        return f"{len(groups):,} groups of {len(first):,}: {listed}, …"
    return f"{len(first):,} ranks: {listed}" if len(first) > 4 else listed
