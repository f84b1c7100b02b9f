"""The replay engine: a discrete-event simulation of the ranks' recorded calls, as NCCL runs them.

Posting a call queues a kernel on a stream, and a batch of calls is one kernel. A kernel starts when
the kernels before it on its stream have ended. Data moves once the kernels of all participating
ranks have started, and is never buffered. A wait blocks the rank until the kernel has ended. If
some ranks are unfinished and no event is left, they are deadlocked.

A wait blocks only the thread that made it. A rank's threads share its streams, and their calls
enter each stream in the order in which they were recorded. A call that uses Gloo on GPUs too has no
stream to share.

With a cost model (`ReplayCosts`), the same simulation gives the projected times.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from labsupport.trace.events import POINT_TO_POINT, ROOTED, Comm, History, HistoryStep
from labsupport.trace.matching import MatchedCalls, Matches
from labsupport.trace.replay_costs import ReplayCosts
from labsupport.trace.replay_state import CommKernel, Mode, ReplayRank, ReplayThread


class Blocked(NamedTuple):
    """A rank that cannot continue, because its call `comm` is waiting for `ranks`."""

    comm: Comm
    ranks: tuple[int, ...]
    queued: Comm | None = None  # the next call on the stream that `comm` occupies
    connecting: bool = False  # `comm` is a first call, and waits for a communicator to be made


class Replay:
    """One simulation of `histories`.

    A rank whose history ends before its program did might still make any call. Once the replay
    reaches the end of that history, no other rank waits for it, so a slow rank is never reported as
    part of a deadlock.
    """

    def __init__(
        self,
        histories: Sequence[History],
        matches: Matches,
        mode: Mode,
        costs: ReplayCosts | None = None,
        *,
        connected: bool = False,
    ) -> None:
        """`connected` says that every communicator exists before `histories` begin."""
        self.started: dict[Comm, float] = {}
        self.finished: dict[Comm, float] = {}
        self.moved: dict[MatchedCalls, float] = {}  # when the data began to move
        # For each rank and step: when the rank reached the step, and when it moved on.
        self.times: dict[int, list[tuple[float, float]]] = {h.rank: [] for h in histories}
        self._matches, self._mode, self._costs = matches, mode, costs or ReplayCosts()
        self._events = self._costs.events
        self._ranks = {history.rank: ReplayRank(history) for history in histories}
        self._kernels: dict[Comm, CommKernel] = {}
        self._absent: dict[MatchedCalls, int] = {}  # calls not yet started, and ranks still missing
        self._missed_by: defaultdict[int, list[MatchedCalls]] = defaultdict(list)
        self._abandoned: set[MatchedCalls] = set()
        self._open_ended: set[int] = set()
        # Communicators are made at their first call only under lazy initialisation.
        connected = connected or any(history.earlier for history in histories)
        self._connects = mode is Mode.LAZY and not connected
        self._not_joined: dict[Hashable, set[int]] = {}
        for rank in self._ranks.values():
            self._plan(rank)
            self._events.after(0.0, partial(self._advance, rank))

    def run(self) -> list[Blocked]:
        """Simulate until no event is left, and return the ranks that are blocked."""
        self._events.run()
        # So far, threads have kept pace with their main thread, which gives their calls realistic
        # times. They do not depend on it, so they go on if it is blocked.
        for rank in self._ranks.values():
            for thread in rank.threads.values():
                self._release(rank, thread, len(thread.steps))
        self._events.run()
        return [blocked for rank in self._ranks.values() if (blocked := self._blocked(rank))]

    def abandon(self, blocked: Blocked) -> None:
        """Treat a blocked call as completed, so that `run` can find later deadlocks."""
        if blocked.connecting:
            self._join(self._mode.stream(blocked.comm), *blocked.ranks)
        else:
            matched = self._matches[blocked.comm]
            self._abandoned.add(matched)
            self._finish(matched)

    def _plan(self, rank: ReplayRank) -> None:
        """Group a rank's calls into kernels, and count the calls that each transfer waits for."""
        for step in rank.history.steps:
            if step.thread:
                rank.threads.setdefault(step.thread, ReplayThread()).steps.append(step)
        batches: dict[int | None, CommKernel] = {}
        last: dict[Hashable, CommKernel] = {}
        for comm in rank.history.comms:
            matched = self._matches.get(comm)
            if matched is None or self._is_dropped(comm):
                continue
            kernel = batches.get(comm.batch)
            if kernel is None:
                stream = self._mode.stream(comm)
                kernel = CommKernel(rank.streams.setdefault(stream, deque()))
                if rank.threads:
                    kernel.previous, last[stream] = last.get(stream), kernel
                if comm.batch is not None and self._mode is not Mode.GLOO and not comm.gloo:
                    batches[comm.batch] = kernel
            kernel.calls.append(comm)
            kernel.unfinished += 1
            self._kernels[comm] = kernel
            if matched not in self._absent:
                self._absent[matched] = min(len(matched.missing), self._needed(matched))
                for missing in matched.missing:
                    self._missed_by[missing].append(matched)
            self._absent[matched] += 1

    def _is_dropped(self, comm: Comm) -> bool:
        """Whether the replay skips this call.

        NCCL skips an empty collective. Creating a group matters only if it never returned.
        """
        if comm._members:
            return comm.done is not None
        keeps = (*POINT_TO_POINT, "barrier", "monitored_barrier", "all_to_all")
        return self._mode is not Mode.GLOO and comm.bytes == 0 and comm.op not in keeps

    def _needed(self, matched: MatchedCalls) -> int:
        """Return how many of the missing ranks must make their call before the others continue."""
        first = matched.calls[0]
        any_source = first.op == "recv" and first.peer is None
        # In Gloo's trees a rank may need only its parent.
        on_gloo = self._mode is Mode.GLOO or first.gloo
        return 1 if any_source or (on_gloo and first.op in ROOTED) else 2**31

    def _advance(self, rank: ReplayRank) -> None:
        """Run a rank's steps until it has to compute, is blocked, or reaches the end."""
        history = rank.history
        while rank.position < len(history.steps):
            step = history.steps[rank.position]
            if rank.reached is None:
                seconds = self._costs.compute(history.rank, step.work)
                rank.reached = self._events.now + seconds
                if seconds:
                    self._events.after(seconds, partial(self._advance, rank))
                    return
            if step.thread:
                thread = rank.threads[step.thread]
                self._release(rank, thread, thread.released + 1)
            elif step.action == "end" and history.state == "finished":
                rank.waits_for = rank.running_kernel()
            else:
                rank.waits_for = self._take(rank, step)
            if rank.waits_for is not None:
                return
            self.times[history.rank].append((rank.reached, self._events.now))
            rank.position, rank.reached = rank.position + 1, None
        if history.state != "finished" or history.truncated:
            self._stop_waiting_for(history.rank)
            if self._mode is not Mode.GLOO:  # its streams can be blocked even if its host is not
                rank.waits_for = rank.running_kernel()

    def _release(self, rank: ReplayRank, thread: ReplayThread, steps: int) -> None:
        thread.released = min(steps, len(thread.steps))
        self._advance_thread(rank, thread)

    def _advance_thread(self, rank: ReplayRank, thread: ReplayThread) -> None:
        while thread.waits_for is None and thread.position < thread.released:
            thread.waits_for = self._take(rank, thread.steps[thread.position])
            if thread.waits_for is None:
                thread.position += 1
            else:
                rank.sleepers.setdefault(thread.waits_for, []).append(thread)

    def _take(self, rank: ReplayRank, step: HistoryStep) -> object:
        """Post or wait as `step` says. Return what blocks the step, or None if it is complete."""
        kernel = self._kernels.get(step.subject) if isinstance(step.subject, Comm) else None
        if kernel and step.action == "post" and step.subject is kernel.calls[-1]:
            return self._post(rank, kernel)
        return kernel if kernel and step.action == "wait" and kernel.unfinished else None

    def _post(self, rank: ReplayRank, kernel: CommKernel) -> object:
        comm = kernel.calls[0]
        if kernel.previous and not kernel.previous.posted:
            return kernel.previous.calls[0]
        if self._connects and not comm.gloo:
            communicator = self._mode.stream(comm)
            if communicator not in self._not_joined:
                members = comm.group if comm.batch is not None else comm.parties
                self._not_joined[communicator] = (self._ranks.keys() & members) - self._open_ended
            self._join(communicator, comm.rank)
            if self._not_joined[communicator]:
                return communicator
        kernel.posted = True
        kernel.stream.append(kernel)
        if len(kernel.stream) == 1:
            self._start(kernel)
        if rank.threads:
            self._wake(rank, comm)
        return None

    def _join(self, communicator: Hashable, *ranks: int) -> None:
        if not_joined := self._not_joined[communicator]:
            not_joined.difference_update(ranks)
            if not not_joined:
                for rank in self._ranks.values():
                    self._wake(rank, communicator)

    def _start(self, kernel: CommKernel) -> None:
        for comm in kernel.calls:
            self.started[comm] = self._events.now
            self._arrive(self._matches[comm])

    def _arrive(self, matched: MatchedCalls) -> None:
        self._absent[matched] -= 1
        if matched in self._abandoned:
            self._events.after(0.0, partial(self._finish, matched))
        elif self._absent[matched] == 0:
            self.moved[matched] = self._events.now
            self._costs.transfer(matched, partial(self._finish, matched))

    def _finish(self, matched: MatchedCalls) -> None:
        for comm in matched.calls:
            if comm in self.started and comm not in self.finished:
                self.finished[comm] = self._events.now
                kernel = self._kernels[comm]
                kernel.unfinished -= 1
                if kernel.unfinished == 0:
                    kernel.stream.popleft()
                    self._wake(self._ranks[comm.rank], kernel)
                    if kernel.stream:
                        self._start(kernel.stream[0])

    def _wake(self, rank: ReplayRank, reason: object) -> None:
        if rank.waits_for == reason:
            rank.waits_for = None
            self._events.after(0.0, partial(self._advance, rank))
        for thread in rank.sleepers.pop(reason, ()):
            thread.waits_for = None
            self._events.after(0.0, partial(self._advance_thread, rank, thread))

    def _stop_waiting_for(self, rank: int) -> None:
        for matched in self._missed_by.pop(rank, ()):
            if len(self._open_ended.intersection(matched.missing)) < self._needed(matched):
                self._arrive(matched)
        self._open_ended.add(rank)
        for communicator in self._not_joined:
            self._join(communicator, rank)

    def _blocked(self, rank: ReplayRank) -> Blocked | None:
        """Return what blocks the main thread, or else the earliest call that blocks another."""
        if main := self._blocker(rank.waits_for, rank.history.steps, rank.position):
            return main
        others = (self._blocker(t.waits_for, t.steps, t.position) for t in rank.threads.values())
        return min(filter(None, others), key=lambda b: (b.comm.gloo, b.comm.posted), default=None)

    def _blocker(self, reason: object, steps: list[HistoryStep], position: int) -> Blocked | None:
        """Explain a thread's wait, unless it only waits for another thread to post a call."""
        if isinstance(reason, CommKernel):
            return self._explain(reason.stream) if reason.posted else None
        if reason not in self._not_joined:
            return None
        subject = steps[position].subject
        assert isinstance(subject, Comm)
        ranks = tuple(sorted(self._not_joined[reason]))
        return Blocked(self._kernels[subject].calls[0], ranks, connecting=True)

    def _explain(self, stream: deque[CommKernel]) -> Blocked:
        comm = next(call for call in stream[0].calls if call not in self.finished)
        matched = self._matches[comm]
        late = {c.rank for c in matched.calls if c in self._kernels and c not in self.started}
        ranks = tuple(sorted(late.union(matched.missing) - (self._open_ended - late)))
        return Blocked(comm, ranks, stream[1].calls[0] if len(stream) > 1 else None)
