"""When something happened: on the host, and on a GPU's stream, which runs behind the host."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch

MAX_UNRESOLVED = 10_000


class Stamp(NamedTuple):
    """The host's time and, on CUDA, an event at the same point of the current stream."""

    host: float
    event: torch.cuda.Event | None = None

    def block_stream(self) -> None:
        """Make the current stream wait for this point. On a CPU it has already passed."""
        if self.event is not None:
            self.event.wait()


class Clock:
    """Gives stamps at once, and the GPU's times for them later, without making the host wait."""

    def __init__(self, device: torch.device) -> None:
        self.gpu: torch.device | None = None
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            self.gpu = torch.device("cuda", index)
        self._unresolved: deque[tuple[int, str, torch.cuda.Event]] = deque(maxlen=MAX_UNRESOLVED)
        self._streams_used: set[torch.cuda.Stream] = set()
        self._side_streams: dict[Hashable, torch.cuda.Stream] = {}
        # An event whose host time is known ties the GPU's clock to `time.monotonic()`.
        self._origin = self.now().event
        if self._origin is not None:
            self._origin.synchronize()
        self.start = time.monotonic()

    def now(self) -> Stamp:
        if not self._uses_events():
            return Stamp(time.monotonic())
        stream = torch.cuda.current_stream(self.gpu)
        self._streams_used.add(stream)
        return _stamp_on(stream)

    def on_completion(
        self, future: torch.Future, group: Hashable, note: Callable[[Stamp], None]
    ) -> None:
        """Give `note` the stamp at which the future of a call on `group` has its result."""
        if not (self._uses_events() and future.done()):
            future.add_done_callback(lambda _: note(Stamp(time.monotonic())))
            return
        # NCCL's future is done at once, and waiting for it only orders a stream. A callback would
        # take the next stream from PyTorch's pool, which may be one that NCCL is using. This
        # stream is from the high-priority pool, which NCCL's streams are not by default.
        if group not in self._side_streams:
            self._side_streams[group] = torch.cuda.Stream(self.gpu, priority=-1)
        with torch.cuda.stream(self._side_streams[group]):
            future.wait()
        note(_stamp_on(self._side_streams[group]))

    def follow(self, key: int, field: str, stamp: Stamp) -> float:
        """The host's time of `stamp`. `resolved` gives the GPU's once the stream has got there."""
        if stamp.event is not None:
            self._unresolved.append((key, field, stamp.event))
        return stamp.host

    def resolved(self) -> Iterator[tuple[int, str, float]]:
        if self._origin is None or not self._uses_events():
            return
        while self._unresolved and self._unresolved[0][2].query():
            key, field, event = self._unresolved.popleft()
            yield key, field, self.start + self._origin.elapsed_time(event) / 1e3

    def drain(self) -> None:
        """Wait for the GPU to reach every stamp."""
        for _, _, event in list(self._unresolved):  # Another thread may resolve some meanwhile.
            event.synchronize()

    @property
    def has_one_stream(self) -> bool:
        """Whether every stamp was on the same stream, so that a stall there stalls the rank."""
        return len(self._streams_used) == 1

    def next_stamp(self) -> tuple[int, str] | None:
        """The key and field of the first stamp that the GPU had not reached at `resolved`."""
        return self._unresolved[0][:2] if self._unresolved else None

    def _uses_events(self) -> bool:
        return self.gpu is not None and not torch.cuda.is_current_stream_capturing()


def _stamp_on(stream: torch.cuda.Stream) -> Stamp:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return Stamp(time.monotonic(), event)
