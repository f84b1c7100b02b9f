"""Puts on record the call that holds up a rank on a GPU, which its host may never notice.

The host returns from a wait at once, runs ahead, and blocks later in `.item()` or a full queue. So
a thread watches the stream. A call that holds the rank up is recorded as on a CPU: `waited` is
set, and `resumed` is not.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from labsupport.trace.clock import Clock
from labsupport.trace.log import Writer

POLL_SECONDS = 0.25


class StallWatch:
    def __init__(
        self,
        clock: Clock,
        writing: Callable[[], AbstractContextManager[Writer | None]],
        has_other_threads: Callable[[], bool],
    ) -> None:
        """`writing` locks the rank's record, and brings the GPU's times in it up to date."""
        self._clock, self._writing, self._has_other_threads = clock, writing, has_other_threads
        self._launching: int | None = None  # the key of the call that the backend is launching
        self._marked_launch = False
        self._marked_wait: int | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="labsupport-stalls", daemon=True)

    def start(self) -> None:
        if self._clock.gpu is not None:
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    @contextmanager
    def launching(self, key: int) -> Iterator[None]:
        """Even an asynchronous call blocks the host while NCCL connects to its peer."""
        self._launching = key
        try:
            yield
        finally:
            with self._writing() as writer:
                if writer and self._marked_launch:
                    writer.update(key, waited=None)
                self._launching, self._marked_launch = None, False

    def _watch(self) -> None:
        torch.cuda.set_device(self._clock.gpu)  # A new thread would otherwise open GPU 0.
        while not self._stopped.wait(POLL_SECONDS):
            with self._writing() as writer:
                if writer:
                    self.look(writer)

    def look(self, writer: Writer) -> None:
        """Record the stall, if there is one. The caller has locked the record."""
        if self._stopped.is_set():
            return
        match self._clock.next_stamp():
            case None if self._launching is not None:
                if not (self._marked_launch or self._has_other_threads()):
                    writer.update(self._launching, waited=time.monotonic())
                    self._marked_launch = True
            case (key, "resumed"):  # The stream has reached this call's wait, and not passed it.
                # Another stream or thread could still make the call that a peer needs.
                stalled = self._clock.has_one_stream and not self._has_other_threads()
                if stalled != (self._marked_wait == key):
                    writer.update(key, resumed=None if stalled else time.monotonic())
                    self._marked_wait = key if stalled else None
