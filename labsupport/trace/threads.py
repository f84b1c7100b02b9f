"""Tracks the program's threads: which one makes a call, and which ones might still make one.

A rank that waits in a call is not stuck while another of its threads is busy, because that thread
may make the call that a peer needs. Whether a thread is busy is read from its stack. This relies on
the names of private functions in Python's thread pools, which tests/trace/test_threads.py checks.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from labsupport.trace import hooks
from labsupport.trace.log import Writer
from labsupport.trace.source import Owner, callers, owner_of

POLL_SECONDS = 0.2
OWN_PREFIX = "labsupport-"  # of the names of the recorder's own threads
# Threads that outlived a recording. In a session's next cell, they still belong to the program.
_left_running: WeakSet[threading.Thread] = WeakSet()


class CallingThread(NamedTuple):
    """The thread of the program that a call or a wait belongs to."""

    name: str  # empty for the main thread, and for a backend's thread that runs a callback
    ident: int
    is_main: bool = False


class ThreadWatch:
    """The threads that a program starts while it is recorded.

    Once there is one, a background thread logs which of them are busy whenever the rank is quiet.
    """

    def __init__(self, writing: Callable[[], AbstractContextManager[Writer | None]]) -> None:
        """Call this on the main thread. `writing` locks the rank's log."""
        self._writing = writing
        self._main = CallingThread("", threading.get_ident(), is_main=True)
        self._before = set(threading.enumerate()).difference(_left_running)
        self._names: WeakKeyDictionary[threading.Thread, str] = WeakKeyDictionary()
        self._native_callers: set[int] = set()
        self._waits = 0
        self._main_wait: int | None = None  # the key of the main thread's latest wait
        self._main_wait_is_timed = False
        self._all_idle = False
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._watcher = threading.Thread(
            target=self._watch, name=f"{OWN_PREFIX}threads", daemon=True
        )

    def current(self) -> CallingThread:
        """Return the thread that the running code belongs to."""
        ident = threading.get_ident()
        if ident == self._main.ident:
            return self._main
        threads = {t.ident: t for t in threading.enumerate() if not is_native(t)}
        if ident not in threads:
            if not hooks.in_backward():  # a future's callback, which NCCL runs in the caller
                self._native_callers.add(ident)
                return self._main._replace(is_main=False)
            # On CUDA, autograd's threads work for the thread that called backward.
            ident = self._backward_caller()
            if ident == self._main.ident or ident not in threads:
                return self._main
        return CallingThread(self._name(threads[ident]), ident)

    def note_wait(self, thread: CallingThread, key: int, timed: bool) -> None:
        """Note that `thread` begins to wait for the call `key`. The log must be locked."""
        self._waits += 1
        self._all_idle = False
        if thread.is_main:
            self._main_wait, self._main_wait_is_timed = key, timed

    def exist(self) -> bool:
        """Whether the program has other threads. If so, they are watched from now on."""
        if not (self._others() or self._native_callers):
            return False
        with self._lock:
            if self._watcher.ident is None and not self._stopped.is_set():
                self._watcher.start()
        return True

    def may_communicate(self) -> bool:
        """Whether the program has other threads that are not known to be idle."""
        return self.exist() and not self._all_idle

    def busy(self) -> tuple[str, ...]:
        """Return the names of the threads that might communicate without being woken by another."""
        stacks = sys._current_frames()
        callbacks = ("(callback)",) if self._native_callers & stacks.keys() else ()
        return callbacks + tuple(
            self._names.get(thread, thread.name)
            for thread in self._others()
            if thread.ident in stacks
            if _is_busy(thread, stacks[thread.ident], has_communicated=thread in self._names)
        )

    def stop(self) -> None:
        _left_running.update(self._others())
        self._stopped.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def _others(self) -> list[threading.Thread]:
        return [
            thread
            for thread in threading.enumerate()
            if thread not in self._before
            if not (thread.name.startswith(OWN_PREFIX) or is_native(thread))
        ]

    def _name(self, thread: threading.Thread) -> str:
        """Return the thread's name, with a number added if another live thread has the same."""
        with self._lock:
            if thread not in self._names:
                taken = {name for other, name in self._names.items() if other.is_alive()}
                name, number = thread.name, 1
                while name in taken:
                    number += 1
                    name = f"{thread.name} #{number}"
                self._names[thread] = name
            return self._names[thread]

    def _backward_caller(self) -> int:
        stacks = sys._current_frames() if self._others() else {}
        in_backward = [
            ident
            for ident, stack in stacks.items()
            if ident != threading.get_ident()
            if any(frame.f_code.co_name == "_engine_run_backward" for frame in callers(stack))
        ]
        return in_backward[0] if len(in_backward) == 1 else self._main.ident

    def _watch(self) -> None:
        waits = -1
        seen: tuple[str, ...] | None = None
        logged: tuple[str, ...] | None = None
        while not self._stopped.wait(POLL_SECONDS):
            if waits != self._waits:  # the rank is making progress
                waits, seen, logged = self._waits, None, None
                continue
            busy, before = self.busy(), seen
            seen = busy
            # While one thread hands work to another, both look idle for a moment.
            if busy == logged or (not busy and before != ()):
                continue
            with self._writing() as writer:
                if writer and waits == self._waits and not self._main_wait_is_timed:
                    writer.threads(self._main_wait, busy)
                    self._all_idle, logged = not busy, busy


def is_native(thread: threading.Thread) -> bool:
    """Whether C++ started the thread. Python lists it only if some code has asked for its name."""
    return type(thread).__name__ == "_DummyThread"


def _is_busy(thread: threading.Thread, innermost: FrameType, has_communicated: bool) -> bool:
    stack = list(callers(innermost))
    if _waits_for_work(thread, stack):
        return False
    if has_communicated or not thread.daemon or isinstance(thread, threading.Timer):
        return True
    # Any other daemon thread that runs only a library's code, such as a progress bar's monitor or a
    # data loader's thread, is assumed never to communicate.
    return any(map(_runs_the_program, stack))


def _function(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def _waits_for_work(thread: threading.Thread, stack: list[FrameType]) -> bool:
    """Whether the thread is an idle worker, which only another of the program's threads wakes."""
    match _function(stack[0]):
        case "concurrent.futures.thread._worker":
            return True
        case "multiprocessing.pool.worker":
            return stack[0].f_locals.get("task") is None
        case "threading.wait" if stack[0].f_locals.get("timeout", 0) is None:
            # This is a wait for a queue or an event, unless it is for a call or a pool's result.
            modules = [frame.f_globals.get("__name__", "") for frame in stack]
            if any(name.startswith(f"{__package__}.") for name in modules):
                return False
            waiter = next((name for name in modules if name not in ("threading", "queue")), "")
            return not waiter.startswith(("concurrent.", "multiprocessing."))
    return not getattr(thread, "pending_work_items", True)  # a `ProcessPoolExecutor`'s manager


def _runs_the_program(frame: FrameType) -> bool:
    """Whether the frame is the program's code, or runs the tasks that the program has given it."""
    match _function(frame):
        case "multiprocessing.pool._handle_results":  # it runs the callbacks of unfinished tasks
            return bool(frame.f_locals.get("cache"))
        case "multiprocessing.pool.worker" | "concurrent.futures.thread._worker":
            return True
        case "asyncio.base_events.run_forever" | "sched.run":
            return True
    return owner_of(frame.f_code.co_filename) in (Owner.USER, Owner.COURSE)
