"""The timeline of a run, measured or projected. Plots and exports are drawn from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from labsupport.trace.events import Comm, Source
from labsupport.trace.reports import name_ranks

COMPUTE_STREAM = "compute"
SPAN_STREAM = "spans"


def require_rank(rank: int, ranks: Sequence[int], world_size: int) -> None:
    """Raise `ValueError` unless `rank` is one of the recorded `ranks`."""
    if not isinstance(rank, Integral) or not 0 <= rank < world_size:
        raise ValueError(f"No rank {rank!r}: the ranks are 0 to {world_size - 1}.")
    if rank not in ranks:
        raise ValueError(f"Rank {rank} did not run here. This trace has {name_ranks(ranks)}.")


@dataclass(frozen=True, slots=True)
class Bar:
    """An interval on one stream of one rank. Times are seconds from the start of the timeline.

    There are four kinds of bar:

    - "compute": Computation, on the stream "compute". It is named after the user's innermost span,
      or "compute" if there is none.
    - "wait": Exposed communication, on the stream "compute". It is named after the operation that
      the rank waits for.
    - "comm": A communication call, named after its operation. Each process group that the rank uses
      has its own stream: "comm", "comm 2", and so on.
    - "span": A `record_function` block, on the stream "spans".

    Bars on the compute stream never overlap. The bars of one batch of sends and receives do.
    """

    rank: int
    stream: str
    kind: Literal["compute", "wait", "comm", "span"]
    name: str
    start: float
    end: float
    depth: int = 0
    """For a span, the number of enclosing spans."""
    library: bool = False
    """For a span, whether PyTorch's own code opened it."""
    comm: Comm | None = None
    """For a "comm" or "wait" bar, the call, which has the `bytes`, `group` and `peer`."""
    source: Source | None = None
    """The line that made the call or entered the span, or None if there is none.

    A "compute" bar has the line of the span that it is named after, and a "wait" bar has the line
    that made the call.
    """

    @property
    def seconds(self) -> float:
        """The duration of the interval."""
        return self.end - self.start


@dataclass(frozen=True, slots=True)
class Message:
    """A send together with its matching receive.

    The message of `bytes` bytes leaves rank `src` at `start` and has reached rank `dst` at `end`.
    Times are seconds from the start of the timeline.
    """

    src: int
    dst: int
    start: float
    end: float
    bytes: int


@dataclass(frozen=True, slots=True, repr=False)
class Timeline:
    """What each rank did when. Get one from `Trace.timeline` or `Trace.project`."""

    world_size: int
    """The number of ranks in the run."""
    bars: tuple[Bar, ...]
    """The intervals of computation, waiting, communication and spans, for all ranks."""
    messages: tuple[Message, ...]
    """The point-to-point messages between ranks."""
    projected: bool
    """True if the times come from a model of a cluster, and False if they were measured."""
    cluster: str | None = None
    """The name of the cluster that it is projected on."""
    only: tuple[int, ...] = ()
    """The recorded ranks, if only some were recorded. Otherwise it is empty."""

    @property
    def ranks(self) -> Sequence[int]:
        """The ranks that the timeline shows."""
        return self.only or range(self.world_size)

    @property
    def seconds(self) -> float:
        """The total duration, which is when the last bar ends."""
        return max((bar.end for bar in self.bars), default=0.0)

    def streams(self, rank: int) -> list[str]:
        """Return the names of `rank`'s streams: compute, then communication in order of use."""
        used = (bar.stream for bar in self.bars if bar.rank == rank and bar.kind == "comm")
        return [COMPUTE_STREAM, *dict.fromkeys(used)]

    def compute(self, rank: int) -> float:
        """Return the seconds that `rank` spent computing."""
        return self._total(rank, "compute")

    def exposed(self, rank: int) -> float:
        """Return `rank`'s exposed communication: the seconds that it waited and did not compute."""
        return self._total(rank, "wait")

    def _total(self, rank: int, kind: str) -> float:
        require_rank(rank, self.ranks, self.world_size)
        return sum((bar.seconds for bar in self.bars if bar.rank == rank and bar.kind == kind), 0.0)

    def __repr__(self) -> str:
        origin = f"projected on {self.cluster}" if self.projected else "measured"
        ranks = "1 rank" if self.world_size == 1 else f"{self.world_size} ranks"
        return f"<Timeline of {ranks}, {self.seconds * 1e3:.4g} ms, {origin}>"
