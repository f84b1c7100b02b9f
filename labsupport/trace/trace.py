"""`Trace`, the record of a run. Checks, hang reports and plots all read the same record."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from labsupport.specs.cluster import Cluster
from labsupport.trace import integrity, layout, log, rules
from labsupport.trace.events import NEW_GROUP, Comm, History, HistoryStep, Span
from labsupport.trace.matching import MatchedCalls, match
from labsupport.trace.memory import Memory
from labsupport.trace.rules import Violation
from labsupport.trace.summary import Summary, summarise
from labsupport.trace.timeline import Timeline, require_rank


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What every rank of a run did. Get one from `run.trace`, or with `Trace.load`."""

    level: str
    """How much was recorded: "off", "comm" or "full"."""
    device: str
    """The type of device that the ranks ran on: "cpu" or "cuda"."""
    world_size: int
    """The number of ranks in the run."""
    dry_run: bool
    """Whether only `ranks` ran, on tensors without values."""
    _histories: Sequence[History]
    _memories: dict[int, Memory] = field(default_factory=dict)
    _outer: tuple[Trace, str] | None = None  # the trace and the name that `within` was given
    _files: dict[str, bytes] = field(default_factory=dict)  # what `save` writes

    @classmethod
    def load(
        cls,
        directory: str | os.PathLike[str],
        ranks: Iterable[int] | None = None,
        *,
        strict: bool = True,
    ) -> Trace:
        """Read the trace of a finished, crashed or live run.

        Args:

        - `directory`: The directory that the run recorded into. It is not needed afterwards.
        - `ranks`: If given, only these ranks are read, and the others are assumed to have made
          matching calls.
        - `strict`: If true, a file that is missing, cut short or from another run raises an error
          that names it. If false, a rank without a file counts as one that has not started.
        """
        directory = Path(directory)
        files = log.segments(directory)
        if not files:
            raise FileNotFoundError(f"There is no trace in {directory}: no rank started recording.")
        header = log.read_header(min(files[min(files)].items())[1])
        size, dry_run = header["world_size"], header.get("dry_run", False)
        alone = dry_run or header.get("alone", False)  # its calls complete without other ranks
        if ranks is None:
            ranks = files if alone else range(size)
        ranks = sorted(ranks)
        if strict:
            integrity.check_files(directory, files, ranks)
        histories = [log.read_start(directory, rank, files.get(rank, {})) for rank in ranks]
        paths = {rank: log.memory_path(directory, rank) for rank in files}
        memories = {rank: Memory.load(path) for rank, path in paths.items() if path.exists()}
        trace = cls(header["level"], header["device"], size, dry_run, histories, memories)
        for rank in files.keys() & set(ranks):
            for path in (*files[rank].values(), paths[rank]):
                with suppress(FileNotFoundError):  # A live rank deletes its later segments.
                    trace._files[path.name] = path.read_bytes()
        if strict and not alone:
            integrity.check_calls(directory, histories, on_gpu=trace.device == "cuda")
        return trace

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the record of the entire run into `directory`, from which `load` can read it.

        No file is overwritten: it raises `FileExistsError` if the directory has these ranks' files.
        """
        Path(directory).mkdir(parents=True, exist_ok=True)
        for name, content in sorted(self._files.items()):
            with Path(directory, name).open("xb") as file:
                file.write(content)

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """The recorded ranks: all of them, or only those of a dry run or of one node."""
        return tuple(history.rank for history in self._histories)

    @property
    def truncated(self) -> bool:
        """Whether the run was so long that only its start was kept, with totals for the rest."""
        return any(history.truncated for history in self._histories)

    def comms(self, rank: int | None = None) -> list[Comm]:
        """Return `rank`'s communication calls in program order, or by default every rank's."""
        return [c for history in self._select(rank) for c in history.comms if c.op != NEW_GROUP]

    def spans(self, rank: int | None = None) -> list[Span]:
        """Return `rank`'s spans in order of entry, or by default every rank's."""
        return [span for history in self._select(rank) for span in history.spans]

    def traffic(self) -> NDArray[np.int64]:
        """Return the communication volume in bytes, as a matrix indexed by `[sender, receiver]`.

        Sends are counted exactly, and collectives as the ring algorithm would send them. The trace
        must include every rank.
        """
        self._require_all_ranks("The matrix of bytes sent")
        matrix = np.zeros((self.world_size, self.world_size), dtype=np.int64)
        for (sender, receiver), count in self._traffic.items():
            matrix[sender, receiver] = count
        return matrix

    def bytes_sent(self, rank: int) -> int:
        """Return the total bytes that `rank` sent: the sum of its row of `traffic()`."""
        return sum(self.destinations(rank).values())

    def destinations(self, rank: int) -> dict[int, int]:
        """Return the bytes that `rank` sent, by receiving rank."""
        self._history(rank)
        return {to: count for (sender, to), count in self._traffic.items() if sender == rank}

    def bytes_received(self, rank: int) -> int:
        """Return the total bytes that `rank` received: the sum of its column of `traffic()`."""
        self._history(rank)
        self._require_all_ranks("Counting the bytes received")
        return sum(count for (_, receiver), count in self._traffic.items() if receiver == rank)

    def summary(self, cluster: Cluster | str | None = None, *, times: bool = True) -> Summary:
        """Return a table of the communication by operation, group and line, largest volume first.

        Args:

        - `cluster`: A `Cluster` or a preset's name. If given, the waits are projected on it, which
          needs `--record full`. By default they are measured, and a dry run has none.
        - `times`: If false, the waits are left out, so the table is the same on every run.
        """
        if cluster is not None and not times:
            raise ValueError("A cluster affects only the times. Drop the cluster or times=False.")
        timeline = None
        if cluster is not None:
            timeline = self.project(cluster)
        elif times and not self.dry_run:
            timeline = self.timeline()
        return summarise(self._histories, self.world_size, self.level, self._scope, timeline)

    def flops(self, rank: int) -> int:
        """Return the FLOPs of `rank`'s matmuls and attention. This needs `--record full`."""
        self._require_full("Counting FLOPs")
        history = self._history(rank)
        return sum(step.work.flops for step in history.steps) + sum(history.later_flops.values())

    def memory(self, rank: int) -> Memory:
        """Return `rank`'s memory use over time, by kind. This needs `--record full`."""
        self._require_full("Measuring memory")
        self._history(rank)
        if self._outer:
            outer, name = self._outer
            intervals = [span.on_host for span in self.spans(rank) if span.name == name]
            if not intervals:
                raise ValueError(f"Rank {rank} has no recorded span called {name!r}.")
            return outer.memory(rank).between(intervals)
        if rank not in self._memories:
            raise ValueError(f"Rank {rank} was stopped before it could save its memory record.")
        return self._memories[rank]

    def within(self, span: str) -> Trace:
        """Return a trace of what happened inside the `record_function` blocks named `span`.

        Raises `ValueError` if no block has that name.
        """
        paths = [path for history in self._histories for path in history.later_flops]
        if log.OTHER_SPANS in paths:
            raise ValueError(
                f"This long run has more than {log.MAX_SPAN_PATHS:,} differently named spans, so "
                "their totals were merged. Reuse names: 'step', not f'step {i}'."
            )
        names = [s.name for s in sorted(self.spans(), key=lambda s: s.library)]
        known = list(dict.fromkeys(names + [name for path in paths for name in path]))
        if span not in known:
            shown = ", ".join(map(repr, known[:10])) + (", …" if len(known) > 10 else "")
            raise ValueError(
                f"No span is called {span!r}. "
                + (f"This trace has {shown}." if known else "This trace has none.")
                + f" Mark one with `with torch.profiler.record_function({span!r}):`."
            )
        histories = [_within(history, span) for history in self._histories]
        return replace(self, _histories=histories, _memories={}, _outer=(self, span))

    def violations(self) -> list[Violation]:
        """Return everything in the run that would hang, raise or corrupt data on NCCL.

        Both eager initialisation (with `device_id=`) and lazy initialisation are checked.
        """
        kept = {comm for history in self._histories for comm in history.comms}
        return rules.summarise(f for f in self._outermost._findings if not kept.isdisjoint(f.comms))

    def timeline(self) -> Timeline:
        """Return the timeline of the measured times.

        On a CPU, it mostly shows the ranks competing for cores. A dry run has no measured times.
        """
        if self.dry_run:
            raise ValueError(
                "A dry run has no measured times. Project it on a cluster: "
                'trace.project("h100"), or plots.timeline(trace, "h100").'
            )
        return self._with_world_size(layout.measured(self._histories, self._outermost._matches))

    def project(self, cluster: Cluster | str, *, two_level: bool | None = None) -> Timeline:
        """Return the timeline that a cost model predicts for this run on other hardware.

        This needs `--record full`. Raises `ValueError` if the run would deadlock on NCCL.

        Args:

        - `cluster`: A `Cluster`, or the name of a preset.
        - `two_level`: If true, collectives are hierarchical, and use the network ports of all the
          group's GPUs in a node. If false, each is one flat ring, as `traffic()` counts it. The
          default is true for a dry run and false otherwise.
        """
        self._require_full("A projection")
        if not isinstance(cluster, Cluster):
            cluster = Cluster.preset(cluster)
        two_level = self.dry_run if two_level is None else two_level
        timeline = layout.projected(self._histories, self._outermost._matches, cluster, two_level)
        return self._with_world_size(timeline)

    def __repr__(self) -> str:
        calls = "1 call" if (number := len(self.comms())) == 1 else f"{number:,} calls"
        if self.truncated:
            calls = f"its first {calls}"
        sent = sum(self._traffic.values())
        return f"<Trace of {self._scope}: {calls}, {sent:,} bytes sent>"

    @property
    def _scope(self) -> str:
        """What the trace covers, as in "a dry run of 2 of 64 ranks within 'step'"."""
        part = f" within {self._outer[1]!r}" if self._outer else ""
        prefix = "a dry run of " if self.dry_run else ""
        if self._is_partial:
            prefix += f"{len(self.ranks)} of "
        ranks = "1 rank" if self.world_size == 1 else f"{self.world_size:,} ranks"
        return f"{prefix}{ranks}{part}"

    @property
    def _is_partial(self) -> bool:
        return len(self.ranks) < self.world_size

    def _with_world_size(self, timeline: Timeline) -> Timeline:
        only = self.ranks if self._is_partial else ()
        return replace(timeline, world_size=self.world_size, only=only)

    @property
    def _outermost(self) -> Trace:
        """The complete trace that this one was cut from by `within`, or else this trace."""
        return self._outer[0]._outermost if self._outer else self

    @cached_property
    def _matches(self) -> dict[Comm, MatchedCalls]:
        return match(self._histories)

    @cached_property
    def _findings(self) -> list[rules.Finding]:
        return rules.find(self._histories, self._matches)

    @cached_property
    def _traffic(self) -> dict[tuple[int, int], int]:
        traffic: Counter[tuple[int, int]] = Counter()
        for history in self._histories:
            sends = [comm.sends() for comm in history.comms if "refused" not in comm.faults]
            for sent in (*sends, *history.later_bytes.values()):
                for receiver, count in sent.items():
                    traffic[history.rank, receiver] += count
        return traffic

    def _select(self, rank: int | None) -> Sequence[History]:
        return self._histories if rank is None else [self._history(rank)]

    def _history(self, rank: int) -> History:
        require_rank(rank, self.ranks, self.world_size)
        return self._histories[self.ranks.index(rank)]

    def _require_all_ranks(self, what: str) -> None:
        if self._is_partial:
            raise ValueError(
                f"{what} needs every rank, and this trace has {len(self.ranks)} of "
                f"{self.world_size:,}. Ask for bytes_sent(rank) or destinations(rank)."
            )

    def _require_full(self, what: str) -> None:
        if self.level != "full":
            raise ValueError(
                f"{what} needs a full record, and this run has --record {self.level}. "
                'Run it again with --record full, or with torchrun(..., record="full").'
            )


def _within(history: History, name: str) -> History:
    """Return the part of `history` that lies inside spans called `name`."""
    steps: list[HistoryStep] = []
    depth = 0
    for step in history.steps:
        named = isinstance(step.subject, Span) and step.subject.name == name
        if depth:
            steps.append(step)
        elif named:
            steps.append(HistoryStep("enter", step.subject, after_gap=True))
        if named:
            depth += 1 if step.action == "enter" else -1
    comms = [s.subject for s in steps if s.action == "post" and isinstance(s.subject, Comm)]
    spans = [s.subject for s in steps if s.action == "enter" and isinstance(s.subject, Span)]
    later_flops = {path: count for path, count in history.later_flops.items() if name in path}
    ends = [span.end or history.end for span in spans]
    return replace(
        history,
        start=spans[0].start if spans else history.start,
        end=max(ends, default=history.start),
        steps=steps,
        comms=comms,
        spans=spans,
        truncated=bool(later_flops),
        later_bytes={path: sent for path, sent in history.later_bytes.items() if name in path},
        later_flops=later_flops,
    )
