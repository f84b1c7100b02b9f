"""The handle that a recorded call returns in place of the backend's, so that waits are recorded.

It overrides the private `Work._source_rank`, which `dist.recv` calls.
"""

import sys
import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from labsupport.trace import hooks
from labsupport.trace.buffers import Buffers
from labsupport.trace.clock import Stamp
from labsupport.trace.events import Comm

NO_TIMEOUT = timedelta(0)

# If only C++ holds a handle, its Python object is garbage-collected, and a wait on what remains
# never returns. So we keep a handle made for C++ until it finishes, and then, without its tensors,
# for as long as a second wait is likely. A handle made for Python only has to survive until it gets
# there, because a program that drops it must get its memory back.
_unfinished: set["RecordedWork"] = set()
_returning_to_python: deque["RecordedWork"] = deque(maxlen=16)
_finished: deque["RecordedWork"] = deque(maxlen=4096)
_recent_recordings: deque["Listener"] = deque(maxlen=8)


def forget_old_handles(ended: "Listener") -> None:
    """Drop the finished handles of a session's older cells, as each keeps its recorder alive."""
    _recent_recordings.append(ended)
    while _finished and _finished[0]._listener not in _recent_recordings:
        _finished.popleft()


class _UnfinishedSends:
    """Keeps the backend's handles of the latest sends on a CPU, until they are waited for.

    Gloo cancels a send whose handle is dropped, and its receiver waits forever. NCCL delivers it.
    """

    MAX_BYTES = 64 * 2**20
    OVERHEAD = 16 * 2**10  # counted for each send, which limits their number

    def __init__(self) -> None:
        self._sends: dict[dist.Work, int] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(self, work: dist.Work, size: int) -> None:
        with self._lock:
            self._sends[work] = size + self.OVERHEAD
            self._bytes += self._sends[work]
            while self._bytes > self.MAX_BYTES:
                self._bytes -= self._sends.pop(next(iter(self._sends)))

    def release(self, work: dist.Work) -> None:
        with self._lock:
            self._bytes -= self._sends.pop(work, 0)


_sends = _UnfinishedSends()


@dataclass(slots=True, eq=False)
class Posted:
    """A call that has been posted and may not have completed."""

    key: int
    comm: Comm
    buffers: Buffers | None = None
    completed: Stamp | None = None  # set by the backend's thread
    for_python: bool = False
    watched: bool = True
    waited: bool = False


class Listener(Protocol):
    """The callbacks that a `RecordedWork` invokes. `Recorder` implements them."""

    times_completion: bool

    @property
    def on_gpu(self) -> bool: ...
    def now(self) -> Stamp: ...
    def time_completion(self, posted: Posted, future: torch.Future) -> None: ...
    def waiting(self, calls: list[Posted], timed: bool = False) -> AbstractContextManager[None]: ...
    def received_from(self, posted: Posted, group_rank: int) -> None: ...
    def took_future(self, calls: list[Posted], future: torch.Future, by_ddp: bool) -> None: ...


class RecordedWork(dist.Work):
    """Wraps the backend's `work`, which covers one call or, on NCCL, an entire batch."""

    def __init__(self, work: dist.Work, calls: list[Posted], listener: Listener) -> None:
        super().__init__()
        self._work: dist.Work | None = work
        self._calls, self._listener = calls, listener
        self._outputs = [weakref.ref(x) for c in calls if c.buffers for x in c.buffers.outputs]
        self._finished_at: Stamp | None = None
        self._future: weakref.ref[torch.Future] | None = None
        if calls[0].for_python:
            _returning_to_python.append(self)
        else:
            _unfinished.add(self)
        comm = calls[0].comm
        if comm.op == "send" and comm.is_async and not listener.on_gpu:
            _sends.keep(work, comm.bytes)
        if listener.times_completion and comm.is_async and comm.op not in ("send", "recv"):
            with suppress(RuntimeError):  # Gloo's reduce-scatter has no future
                listener.time_completion(calls[0], work.get_future())

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        with self._listener.waiting(self._calls, timed=timeout != NO_TIMEOUT):
            return self.block(timeout)

    def block(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        """Wait without recording the wait, for a caller that has already recorded it."""
        work = self._work
        if work is None:
            # This is a second wait. Gloo would hang in one for a receive. Do what NCCL does, and
            # order the calling stream after the call.
            assert self._finished_at is not None
            self._finished_at.block_stream()
            return True
        with hooks.unobserved():  # Gloo's reduce-scatter copies from a buffer of its own here
            succeeded = work.wait(timeout)
        first = self._calls[0]
        if first.comm.op == "recv" and first.comm.peer is None:
            self._listener.received_from(first, hooks.source_rank(work))
        self._finish()
        return succeeded

    def _finish(self, at: Stamp | None = None) -> None:
        for call in self._calls:
            buffers, call.buffers = call.buffers, None
            if buffers:
                buffers.deliver()
        self._finished_at = at or self._listener.now()
        if self._work is not None and self._calls[0].comm.op == "send":
            _sends.release(self._work)
        self._work = None
        _finished.append(self)
        _unfinished.discard(self)

    def get_future(self) -> Any:
        work, future = self._work, self._future and self._future()
        if work is None:
            self.wait()
            ready: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
            ready.set_result(self.result())
            return ready
        if future is None:
            source = work.get_future()
            # Callbacks may use the buffers at any time, so there is no wait at which to check them
            # for writes.
            for call in self._calls:
                call.watched = False
            completed = self._calls[0].completed
            # This is NCCL's future, which must not get a callback. See `Clock.on_completion`.
            if completed and completed.event:
                future = source
                self._finish(completed)
            else:
                future = source.then(self._resolve)
            self._future = weakref.ref(future)
            self._listener.took_future(self._calls, future, hooks.in_ddp_reducer(sys._getframe()))
        return future

    def _resolve(self, future: Any) -> Any:
        value, outputs = future.value(), self.result()
        self._finish()
        return outputs or value

    def is_completed(self) -> bool:
        work = self._work
        if work is not None and not work.is_completed():
            return False
        return self.wait()  # it returns at once, and the program may now use the result

    def result(self) -> list[torch.Tensor]:
        return [x for reference in self._outputs if (x := reference()) is not None]

    def source_rank(self) -> int:
        comm = self._calls[0].comm
        if comm.peer is None:
            raise RuntimeError(
                "The source rank is known only for a receive, after wait() has returned."
            )
        return comm.group.index(comm.peer)

    _source_rank = source_rank

    def is_success(self) -> bool:
        return self._work is None or self._work.is_success()

    def exception(self) -> Any:
        return self._work and self._work.exception()

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()
