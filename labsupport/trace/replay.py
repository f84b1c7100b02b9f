"""The one replay engine: it runs the ranks' recorded programs again, as NCCL would run them.

Posting a call queues a kernel on a stream; a batch is one kernel. A kernel starts when those
before it on its stream have ended. Data moves once every party's kernel has started, and is never
buffered. A wait stops the rank until the kernel has ended. If ranks are left and nothing can
happen, that is a deadlock. With `Costs`, the same run also keeps time.
"""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from labsupport.trace.events import POINT_TO_POINT, ROOTED, Comm, History, Work
from labsupport.trace.matching import Meeting


class Mode(Enum):
    """Which of a rank's calls share a stream, and so run one after another."""

    EAGER = auto()  # NCCL with `device_id=`: the calls of a group
    LAZY = auto()  # NCCL without: likewise, but a plain send or receive has its pair's stream
    ORDERED = auto()  # the collectives of all groups, since a GPU need not run two at once
    GLOO = auto()  # none

    def stream(self, comm: Comm) -> Hashable:
        point_to_point = comm.op in POINT_TO_POINT
        if self is Mode.GLOO or (self is Mode.ORDERED and point_to_point):
            return comm
        if self is Mode.ORDERED:
            return None
        if self is Mode.LAZY and point_to_point and comm.batch is None:
            return (comm.group_name, tuple(sorted(comm.parties)), "pair")
        return (comm.group_name, comm.group, "group")


class Agenda:
    """Things to do, in order of simulated time and then of arrival: the same on every run."""

    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (self.now + seconds, next(self._order), action))

    def run(self) -> None:
        while self._heap:
            self.now, _, action = heapq.heappop(self._heap)
            action()


class Costs:
    """How long things take. Here nothing takes time, which is enough to find a deadlock."""

    def __init__(self) -> None:
        self.agenda = Agenda()

    def compute(self, rank: int, work: Work) -> float:
        return 0.0

    def transfer(self, meeting: Meeting, finish: Callable[[], None]) -> None:
        self.agenda.after(0.0, finish)


class Blocked(NamedTuple):
    """A rank that cannot go on, because `comm` needs `ranks`."""

    comm: Comm
    ranks: tuple[int, ...]
    queued: Comm | None = None  # the rank's next call on the stream that `comm` holds
    connecting: bool = False  # `comm` is a first call, and waits for a communicator to be made


@dataclass(slots=True, eq=False)
class _Kernel:
    stream: deque["_Kernel"]
    calls: list[Comm] = field(default_factory=list)
    unfinished: int = 0


@dataclass(slots=True, eq=False)
class _Rank:
    history: History
    position: int = 0
    reached: float | None = None  # when it had done the work before the step at `position`
    waits_for: object = None
    streams: dict[Hashable, deque[_Kernel]] = field(default_factory=dict)

    def running_kernel(self) -> _Kernel | None:
        return next((stream[0] for stream in self.streams.values() if stream), None)


class Replay:
    """One run of `histories`. A rank whose record stops short might yet do anything, so once it
    reaches that point nobody waits for it: a slow rank is never part of a deadlock."""

    def __init__(
        self,
        histories: Sequence[History],
        meetings: Mapping[Comm, Meeting],
        mode: Mode,
        costs: Costs | None = None,
        *,
        connected: bool = False,
    ) -> None:
        """`connected` says that every communicator exists before `histories` begin."""
        self.started: dict[Comm, float] = {}
        self.finished: dict[Comm, float] = {}
        self.moved: dict[Meeting, float] = {}  # when the data began to move
        # For each rank and step: when the rank reached it, and when it went on.
        self.times: dict[int, list[tuple[float, float]]] = {h.rank: [] for h in histories}
        self._meetings, self._mode, self._costs = meetings, mode, costs or Costs()
        self._agenda = self._costs.agenda
        self._ranks = {history.rank: _Rank(history) for history in histories}
        self._kernels: dict[Comm, _Kernel] = {}
        self._absent: dict[Meeting, int] = {}  # calls not yet started, and ranks still missing
        self._missed_by: defaultdict[int, list[Meeting]] = defaultdict(list)
        self._abandoned: set[Meeting] = set()
        self._open_ended: set[int] = set()
        # Communicators are made at their first call only under lazy initialisation.
        connected = connected or any(history.earlier for history in histories)
        self._connects = mode is Mode.LAZY and not connected
        self._not_joined: dict[Hashable, set[int]] = {}
        for rank in self._ranks.values():
            self._plan(rank)
            self._agenda.after(0.0, partial(self._advance, rank))

    def run(self) -> list[Blocked]:
        """Go on until nothing more can happen, and say who is stuck."""
        self._agenda.run()
        return [self._explain(r) for r in self._ranks.values() if r.waits_for is not None]

    def abandon(self, blocked: Blocked) -> None:
        """Pretend that a stuck call went through, so that `run` can look for later faults."""
        if blocked.connecting:
            self._join(self._mode.stream(blocked.comm), *blocked.ranks)
        else:
            meeting = self._meetings[blocked.comm]
            self._abandoned.add(meeting)
            self._finish(meeting)

    def _plan(self, rank: _Rank) -> None:
        batches: dict[int | None, _Kernel] = {}
        for comm in rank.history.comms:
            meeting = self._meetings.get(comm)
            if meeting is None or self._is_dropped(comm):
                continue
            kernel = batches.get(comm.batch)
            if kernel is None:
                kernel = _Kernel(rank.streams.setdefault(self._mode.stream(comm), deque()))
                if comm.batch is not None and self._mode is not Mode.GLOO:
                    batches[comm.batch] = kernel
            kernel.calls.append(comm)
            kernel.unfinished += 1
            self._kernels[comm] = kernel
            if meeting not in self._absent:
                self._absent[meeting] = min(len(meeting.missing), self._needed(meeting))
                for missing in meeting.missing:
                    self._missed_by[missing].append(meeting)
            self._absent[meeting] += 1

    def _is_dropped(self, comm: Comm) -> bool:
        """NCCL skips an empty collective. Creating a group matters only if it never returned."""
        if comm._members:
            return comm.done is not None
        keeps = (*POINT_TO_POINT, "barrier", "all_to_all")
        return self._mode is not Mode.GLOO and comm.bytes == 0 and comm.op not in keeps

    def _needed(self, meeting: Meeting) -> int:
        """How many of the missing ranks must come before a rank that is present may go on."""
        first = meeting.calls[0]
        any_source = first.op == "recv" and first.peer is None
        # In Gloo's trees a rank may need only its parent.
        return 1 if any_source or (self._mode is Mode.GLOO and first.op in ROOTED) else 2**31

    def _advance(self, rank: _Rank) -> None:
        history = rank.history
        while rank.position < len(history.steps):
            step = history.steps[rank.position]
            if rank.reached is None:
                seconds = self._costs.compute(history.rank, step.work)
                rank.reached = self._agenda.now + seconds
                if seconds:
                    self._agenda.after(seconds, partial(self._advance, rank))
                    return
            kernel = self._kernels.get(step.subject) if isinstance(step.subject, Comm) else None
            if kernel and step.action == "post" and step.subject is kernel.calls[-1]:
                self._post(rank, kernel)
            elif kernel and step.action == "wait" and kernel.unfinished:
                rank.waits_for = kernel
            elif step.action == "end" and history.state == "finished":
                rank.waits_for = rank.running_kernel()
            if rank.waits_for is not None:
                return
            self.times[history.rank].append((rank.reached, self._agenda.now))
            rank.position, rank.reached = rank.position + 1, None
        if history.state != "finished" or history.truncated:
            self._stop_waiting_for(history.rank)
            if self._mode is not Mode.GLOO:  # its host may be free, and its streams still stuck
                rank.waits_for = rank.running_kernel()

    def _post(self, rank: _Rank, kernel: _Kernel) -> None:
        if self._connects:
            comm = kernel.calls[0]
            communicator = self._mode.stream(comm)
            if communicator not in self._not_joined:
                members = comm.group if comm.batch is not None else comm.parties
                self._not_joined[communicator] = (self._ranks.keys() & members) - self._open_ended
            self._join(communicator, comm.rank)
            if self._not_joined[communicator]:
                rank.waits_for = communicator
                return
        kernel.stream.append(kernel)
        if len(kernel.stream) == 1:
            self._start(kernel)

    def _join(self, communicator: Hashable, *ranks: int) -> None:
        if not_joined := self._not_joined[communicator]:
            not_joined.difference_update(ranks)
            if not not_joined:
                for rank in self._ranks.values():
                    self._wake(rank, communicator)

    def _start(self, kernel: _Kernel) -> None:
        for comm in kernel.calls:
            self.started[comm] = self._agenda.now
            self._arrive(self._meetings[comm])

    def _arrive(self, meeting: Meeting) -> None:
        self._absent[meeting] -= 1
        if meeting in self._abandoned:
            self._agenda.after(0.0, partial(self._finish, meeting))
        elif self._absent[meeting] == 0:
            self.moved[meeting] = self._agenda.now
            self._costs.transfer(meeting, partial(self._finish, meeting))

    def _finish(self, meeting: Meeting) -> None:
        for comm in meeting.calls:
            if comm in self.started and comm not in self.finished:
                self.finished[comm] = self._agenda.now
                kernel = self._kernels[comm]
                kernel.unfinished -= 1
                if kernel.unfinished == 0:
                    kernel.stream.popleft()
                    self._wake(self._ranks[comm.rank], kernel)
                    if kernel.stream:
                        self._start(kernel.stream[0])

    def _wake(self, rank: _Rank, reason: object) -> None:
        if rank.waits_for == reason:
            rank.waits_for = None
            self._agenda.after(0.0, partial(self._advance, rank))

    def _stop_waiting_for(self, rank: int) -> None:
        for meeting in self._missed_by.pop(rank, ()):
            if len(self._open_ended.intersection(meeting.missing)) < self._needed(meeting):
                self._arrive(meeting)
        self._open_ended.add(rank)
        for communicator in self._not_joined:
            self._join(communicator, rank)

    def _explain(self, rank: _Rank) -> Blocked:
        if not isinstance(rank.waits_for, _Kernel):
            subject = rank.history.steps[rank.position].subject
            assert isinstance(subject, Comm)
            ranks = tuple(sorted(self._not_joined[rank.waits_for]))
            return Blocked(self._kernels[subject].calls[0], ranks, connecting=True)
        stream = rank.waits_for.stream
        comm = next(call for call in stream[0].calls if call not in self.finished)
        meeting = self._meetings[comm]
        late = {c.rank for c in meeting.calls if c in self._kernels and c not in self.started}
        ranks = tuple(sorted(late.union(meeting.missing) - (self._open_ended - late)))
        return Blocked(comm, ranks, stream[1].calls[0] if len(stream) > 1 else None)
