"""The handle that a recorded call returns in place of the backend's, to see the waits on it."""

import sys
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

# When only C++ holds a handle, its Python half dies, and a wait on the rest never returns. So one
# for C++ is kept until it is finished, and then, emptied, for as long as a second wait is likely.
# One for Python need only survive its way there: a program that drops it must get its memory back.
_unfinished: set["RecordedWork"] = set()
_on_the_way: deque["RecordedWork"] = deque(maxlen=16)
_finished: deque["RecordedWork"] = deque(maxlen=4096)


@dataclass(slots=True, eq=False)
class Posted:
    """A call in flight."""

    key: int
    comm: Comm
    buffers: Buffers | None = None
    completed: Stamp | None = None  # set by the backend's thread
    for_python: bool = False
    watched: bool = True
    waited: bool = False


class Listener(Protocol):
    times_completion: bool

    def now(self) -> Stamp: ...
    def time_completion(self, posted: Posted, future: torch.Future) -> None: ...
    def waiting(self, calls: list[Posted], timed: bool = False) -> AbstractContextManager[None]: ...
    def heard_from(self, posted: Posted, group_rank: int) -> None: ...
    def took_future(self, calls: list[Posted], future: torch.Future, by_ddp: bool) -> None: ...


class RecordedWork(dist.Work):
    """Stands for the backend's `work`, which serves one call or, on NCCL, a whole batch."""

    def __init__(self, work: dist.Work, calls: list[Posted], listener: Listener) -> None:
        super().__init__()
        self._work: dist.Work | None = work
        self._calls, self._listener = calls, listener
        self._outputs = [weakref.ref(x) for c in calls if c.buffers for x in c.buffers.outputs]
        self._finished_at: Stamp | None = None
        self._future: weakref.ref[torch.Future] | None = None
        (_on_the_way.append if calls[0].for_python else _unfinished.add)(self)
        comm = calls[0].comm
        if listener.times_completion and comm.is_async and comm.op not in ("send", "recv"):
            with suppress(RuntimeError):  # Gloo's reduce-scatter has no future
                listener.time_completion(calls[0], work.get_future())

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        with self._listener.waiting(self._calls, timed=timeout != NO_TIMEOUT):
            return self.block(timeout)

    def block(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        """The wait itself, for a caller that has already put it on record."""
        work = self._work
        if work is None:
            # Gloo would hang in a second wait for a receive. NCCL orders the calling stream.
            assert self._finished_at is not None
            self._finished_at.block_stream()
            return True
        with hooks.unobserved():  # Gloo's reduce-scatter copies from a buffer of its own here
            succeeded = work.wait(timeout)
        first = self._calls[0]
        if first.comm.op == "recv" and first.comm.peer is None:
            self._listener.heard_from(first, hooks.source_rank(work))
        self._finish()
        return succeeded

    def _finish(self, at: Stamp | None = None) -> None:
        for call in self._calls:
            buffers, call.buffers = call.buffers, None
            if buffers:
                buffers.deliver()
        self._finished_at = at or self._listener.now()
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
            # Callbacks may use the buffers at any moment, so there is no wait to compare them at.
            for call in self._calls:
                call.watched = False
            completed = self._calls[0].completed
            if completed and completed.event:  # NCCL's, which must get no callback: see `Clock`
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
            raise RuntimeError("Only a receive that has been waited for has a source.")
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
