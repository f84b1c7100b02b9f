"""The state of a rank during a replay: its threads, its streams and the kernels on them."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from labsupport.trace.events import POINT_TO_POINT, Comm, History, HistoryStep


class Mode(Enum):
    """Which of a rank's calls share a stream, and so run one after another."""

    EAGER = auto()  # NCCL with `device_id=`: one stream per group
    LAZY = auto()  # NCCL without it: also one stream per pair, for unbatched sends and receives
    ORDERED = auto()  # one stream for all collectives, since a GPU may not run two at once
    GLOO = auto()  # no calls share a stream

    def stream(self, comm: Comm) -> Hashable:
        """Return a key that identifies the stream that `comm` runs on."""
        point_to_point = comm.op in POINT_TO_POINT
        if self is Mode.GLOO or comm.gloo or (self is Mode.ORDERED and point_to_point):
            return comm
        if self is Mode.ORDERED:
            return None
        if self is Mode.LAZY and point_to_point and comm.batch is None:
            return (comm.group_name, tuple(sorted(comm.parties)), "pair")
        return (comm.group_name, comm.group, "group")


@dataclass(slots=True, eq=False)
class CommKernel:
    """One call, or one batch of calls, queued on a stream."""

    stream: deque["CommKernel"]
    calls: list[Comm] = field(default_factory=list)
    unfinished: int = 0
    posted: bool = False
    previous: "CommKernel | None" = None  # on its stream. It is set only if the rank has threads.


@dataclass(slots=True, eq=False)
class ReplayThread:
    """The state of one of a rank's other threads during a replay."""

    steps: list[HistoryStep] = field(default_factory=list)
    position: int = 0
    released: int = 0  # how many of its steps it may take so far
    waits_for: object = None


@dataclass(slots=True, eq=False)
class ReplayRank:
    """The state of one rank during a replay."""

    history: History
    position: int = 0
    reached: float | None = None  # when it finished the computation before the current step
    waits_for: object = None
    streams: dict[Hashable, deque[CommKernel]] = field(default_factory=dict)
    threads: dict[str, ReplayThread] = field(default_factory=dict)
    sleepers: dict[object, list[ReplayThread]] = field(default_factory=dict)  # by `waits_for`

    def running_kernel(self) -> CommKernel | None:
        return next((stream[0] for stream in self.streams.values() if stream), None)
