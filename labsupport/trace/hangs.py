"""Tells a deadlock from a slow rank, in a run that is live or has just been stopped."""

import math
import os
import time
from dataclasses import replace
from pathlib import Path

from labsupport.trace import log, reports
from labsupport.trace.events import NEW_GROUP, Comm, History, Step
from labsupport.trace.matching import Meeting, match
from labsupport.trace.replay import Blocked, Mode, Replay

QUIET_SECONDS = 1.0


class Watchdog:
    """Watches a live run. Silence only makes it look: its verdict is a proof, not a timeout.

    On GPUs the host runs ahead of the device, and NCCL may buffer a small send. So the proof has
    two parts there: each rank was seen to be held up by a call, and by NCCL's rules those calls
    can never complete.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = Path(directory)
        self._seen: dict[int, tuple[tuple[int, int], float]] = {}  # by rank: state, and since when
        self._judged: object = None
        self._verdict: str | None = None
        self._not_before = -math.inf

    def poll(self) -> str | None:
        """A report, once some ranks can never proceed."""
        now, states = time.monotonic(), self._states()
        for rank, state in states.items():
            if rank not in self._seen or self._seen[rank][0] != state:
                self._seen[rank] = (state, now)
        quiet = {rank for rank in states if now - self._seen[rank][1] >= QUIET_SECONDS}
        if quiet and (states, quiet) != self._judged and now >= self._not_before:
            self._judged = (states, quiet)
            self._verdict = _Scene(self._directory).proven_hang(quiet)
            # While one rank is silent and another busy, spend a twentieth of the time looking.
            self._not_before = now + min(20 * (time.monotonic() - now), 2.0)
        return self._verdict

    def _states(self) -> dict[int, tuple[int, int]]:
        try:
            last = {r: max(files.items()) for r, files in log.segments(self._directory).items()}
            return {rank: (number, path.stat().st_size) for rank, (number, path) in last.items()}
        except FileNotFoundError:
            return {}


def explain_stop(directory: str | os.PathLike[str]) -> str | None:
    """Who waited for whom when a run was interrupted, timed out or aborted. None if nobody did."""
    return _Scene(Path(directory)).explain()


class _Scene:
    """Every rank's latest calls, matched."""

    def __init__(self, directory: Path) -> None:
        files = log.segments(directory)
        self._header = log.read_header(min(files[min(files)].items())[1]) if files else {}
        size = self._header.get("world_size", 0)
        self._histories = [log.read_end(directory, r, files.get(r, {})) for r in range(size)]
        self._meetings = match(self._histories)
        self._on_gpu = self._header.get("device") == "cuda"
        self._nccl_mode = Mode.EAGER if self._header.get("eager") else Mode.LAZY

    def proven_hang(self, quiet: set[int]) -> str | None:
        # The ranks' files are read one after another. Only a rank that has been silent for a while
        # is sure to have been in the same wait during all of that.
        silent = [
            history
            for history in self._histories
            if history.rank in quiet and history.state == "running" and not history.may_wake
        ]
        found = map(_held_up_by, silent) if self._on_gpu else (h.last_wait for h in silent)
        waits = [comm for comm in found if comm and comm.resumed is None]
        if not waits:
            return None
        return self._hang_on_gpus(waits) if self._on_gpu else self._hang_on_gloo(waits)

    def explain(self) -> str | None:
        if self._on_gpu:
            waits = [self._first_unanswered(history) for history in self._histories]
            hang = self._hang_on_nccl()
        else:  # a wait that raised counts too: Gloo raises when a peer has gone
            waits = [h.last_wait for h in self._histories if h.state != "finished"]
            waits = [comm for comm in waits if comm and comm.done is None]
            hang = self._hang_on_gloo([comm for comm in waits if comm])
            hang = hang or self._mismatch([c for h in self._histories for c in _unfinished(h)])
        return hang or self._still_waiting([comm for comm in waits if comm])

    def _hang_on_gloo(self, waits: list[Comm]) -> str | None:
        # Every other wait has returned, so only these can still hold a rank.
        waiting = {comm.rank: comm for comm in waits}
        programs = []
        for history in self._histories:
            steps = [Step("post", comm) for comm in history.comms]
            if history.rank in waiting:
                steps.append(Step("wait", waiting[history.rank]))
            programs.append(replace(history, steps=steps))
        blocked = Replay(programs, self._meetings, Mode.GLOO).run()
        mismatch = self._different_groups() or self._mismatch(waits)
        return mismatch or (reports.deadlock(blocked) if blocked else None)

    def _hang_on_gpus(self, waits: list[Comm]) -> str | None:
        waiting = {comm.rank: comm for comm in waits}
        # A send that nobody has waited for may have been buffered, and so hold up nothing. It is
        # blamed only if no rank is still at work: then nothing else explains the standstill.
        at_work = any(h.state == "running" and h.rank not in waiting for h in self._histories)
        blocked = self._replay_from(waiting, buffered_sends=at_work)
        return self._nccl_report(blocked, waits)

    def _replay_from(self, waiting: dict[int, Comm], buffered_sends: bool) -> list[Blocked]:
        """Who stays blocked, if each rank may do anything once it is past its wait."""
        programs, later = [], set()
        for history in self._histories:
            comms: list[Comm] = []
            steps: list[Step] = []
            if wait := waiting.get(history.rank):
                posted, passed = _before(wait, history)
                later |= set(history.comms) - set(posted)
                passed |= {c for c in posted if buffered_sends and _is_earlier_send(c, wait)}
                comms = [comm for comm in posted if comm not in passed]
                steps = [*(Step("post", comm) for comm in comms), Step("wait", wait)]
            programs.append(replace(history, steps=steps, comms=comms))
        # The host has run ahead and made more calls. They cannot start, so they count as unmade.
        started = {
            meeting: Meeting(
                [call for call in meeting.calls if call not in later],
                (*meeting.missing, *(call.rank for call in meeting.calls if call in later)),
            )
            for meeting in set(self._meetings.values())
        }
        meetings = {comm: started[m] for comm, m in self._meetings.items() if comm not in later}
        replay = Replay(programs, meetings, self._nccl_mode, connected=True)
        blocked = replay.run()
        stuck = any(waiting[item.comm.rank] not in replay.finished for item in blocked)
        return blocked if stuck else []

    def _hang_on_nccl(self) -> str | None:
        blocked = Replay(self._histories, self._meetings, self._nccl_mode).run()
        return self._nccl_report(blocked, list(self._meetings))

    def _nccl_report(self, blocked: list[Blocked], calls: list[Comm]) -> str | None:
        if not blocked:  # NCCL tolerates different groups: they only explain a hang.
            return self._mismatch(calls)
        return self._different_groups() or self._mismatch(calls) or reports.deadlock(blocked)

    def _different_groups(self) -> str | None:
        # Groups are named by counting them. Two of one name mix up their addresses, and then
        # ranks hang although each has made the calls that its peers expect.
        made: dict[str, list[Comm]] = {}
        for comm in (c for history in self._histories for c in history.comms if c.op == NEW_GROUP):
            made.setdefault(comm.group_name, []).append(comm)
        for namesakes in made.values():
            groups = {comm._members or comm.group for comm in namesakes}
            if sum(len(group) > 1 for group in groups) > 1:
                return reports.different_groups(namesakes)
        return None

    def _mismatch(self, calls: list[Comm]) -> str | None:
        meetings = dict.fromkeys(self._meetings[call] for call in calls if call in self._meetings)
        return next((reports.mismatch(m) for m in meetings if m.disagreement()), None)

    def _missing(self, comm: Comm) -> tuple[int, ...]:
        return self._meetings.get(comm, Meeting()).missing

    def _first_unanswered(self, history: History) -> Comm | None:
        return next((comm for comm in history.comms if self._missing(comm)), None)

    def _still_waiting(self, waits: list[Comm]) -> str | None:
        blocked = [Blocked(comm, self._missing(comm)) for comm in waits if self._missing(comm)]
        late = {rank for item in blocked for rank in item.ranks} - {b.comm.rank for b in blocked}
        if not late:
            return None
        return reports.report(
            f"No deadlock so far: {reports.name_ranks(late)} had not reached the call "
            f"that {'others wait' if len(blocked) > 1 else 'another waits'} in.",
            [(item.comm, reports.waits(item)) for item in blocked],
        )


def _held_up_by(history: History) -> Comm | None:
    """On a GPU: the first call that the stream stands still at, or that the host is blocked in."""
    waited_for = (step.subject for step in history.steps if step.action == "wait")
    for comm in (*waited_for, *history.comms):
        if isinstance(comm, Comm) and comm.waited is not None and comm.resumed is None:
            return comm
    return None


def _before(wait: Comm, history: History) -> tuple[list[Comm], set[Comm]]:
    """The calls that the rank made before it waited for `wait`, and those that it is past."""
    posted, passed = [], set()
    for action, subject, *_ in history.steps:
        if action == "wait" and subject is wait:
            break
        if isinstance(subject, Comm) and action == "post":
            posted.append(subject)
        elif isinstance(subject, Comm):
            passed.add(subject)
    return posted, passed


def _is_earlier_send(comm: Comm, wait: Comm) -> bool:
    return (
        comm.op == "send" and comm is not wait and (comm.batch is None or comm.batch != wait.batch)
    )


def _unfinished(history: History) -> list[Comm]:
    return [comm for comm in history.comms if comm.done is None]
