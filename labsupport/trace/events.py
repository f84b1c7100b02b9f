"""What a rank did: its communication calls, its named spans, and their order."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

POINT_TO_POINT = ("send", "recv")
NEW_GROUP = "new_group"  # on record for hang reports only
ROOTED = ("broadcast", "reduce", "gather", "scatter")


class Source(NamedTuple):
    """A line of code. `file` is a cell's name or a short path, never a path of the machine."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"line {self.line}"


@dataclass(slots=True, eq=False)
class Comm:
    """One rank's part in one communication. Ranks are global; times are `time.monotonic()`.

    `bytes` is the whole message M: the tensor of a send, all-reduce or broadcast, the full-size
    side of an all-gather, reduce-scatter, gather or scatter, and the input of an all-to-all.
    """

    rank: int
    op: str  # send, recv, all_reduce, reduce_scatter, all_gather, all_to_all, broadcast, ...
    group: tuple[int, ...]
    peer: int | None  # the other side of a send or recv, or the root of a collective
    bytes: int
    dtype: str
    source: Source
    posted: float = 0.0
    waited: float | None = None  # when the rank began to wait for it
    resumed: float | None = None  # when that wait returned
    done: float | None = None  # when it was first known to be complete
    batch: int | None = None  # shared by the calls of one `batch_isend_irecv`
    is_async: bool = False  # isend, irecv or async_op=True
    spans: tuple[str, ...] = ()  # the enclosing spans, outermost first
    in_backward: bool = False
    library: bool = False  # issued by PyTorch's own code, such as DDP, FSDP or DTensor
    has_future: bool = False  # the program took its future, and may wait out of sight
    group_name: str = "0"  # tells apart two groups of the same ranks
    sequence: int = 0  # how many calls this rank had made on the same channel
    tag: int = 0
    reduction: str | None = None  # sum, avg, max, ...
    send_splits: tuple[int, ...] = ()  # all-to-all: bytes for each rank of the group
    recv_splits: tuple[int, ...] = ()
    faults: tuple[str, ...] = ()  # names of the NCCL rules that this call breaks by itself

    @property
    def _members(self) -> tuple[int, ...]:
        """For new_group on NCCL, the new group's ranks: `group` has all who must call."""
        return self.send_splits if self.op == NEW_GROUP else ()

    @property
    def channel(self) -> Hashable:
        """Calls on one channel are matched in order: the n-th send with the n-th receive."""
        if self.op == "send":
            return (self.group_name, self.group, self.rank, self.peer, self.tag)
        if self.op == "recv":
            return (self.group_name, self.group, self.peer, self.rank, self.tag)
        return (self.group_name, self.group)

    @property
    def parties(self) -> tuple[int, ...]:
        """The ranks that must make a matching call, this one included."""
        if self.op not in POINT_TO_POINT:
            return self.group
        return (self.rank,) if self.peer in (None, self.rank) else (self.rank, self.peer)

    def sends(self) -> dict[int, int]:
        """Bytes by destination: exact for a send, by the ring's cost for a collective."""
        if self.op in POINT_TO_POINT:
            if self.op == "send" and self.peer is not None and self.peer != self.rank:
                return {self.peer: self.bytes}
            return {}
        size = len(self.group)
        successor = self.group[(self.group.index(self.rank) + 1) % size]
        sent: dict[int, int] = {}
        match self.op:
            case "all_reduce":
                sent = {successor: 2 * (size - 1) * self.bytes // size}
            case "reduce_scatter" | "all_gather":
                sent = {successor: (size - 1) * self.bytes // size}
            case "broadcast" if successor != self.peer:  # a chain that starts at the root
                sent = {successor: self.bytes}
            case "reduce" if self.rank != self.peer:  # a chain that ends at the root
                sent = {successor: self.bytes}
            case "gather" if self.peer is not None:
                sent = {self.peer: self.bytes // size}
            case "scatter" if self.rank == self.peer:
                sent = dict.fromkeys(self.group, self.bytes // size)
            case "all_to_all":
                sent = dict(zip(self.group, self.send_splits, strict=False))
        return {rank: count for rank, count in sent.items() if count and rank != self.rank}


@dataclass(slots=True, eq=False)
class Span:
    """A `torch.profiler.record_function` block. `end` is None if the rank never left it."""

    rank: int
    name: str
    start: float
    end: float | None = None
    spans: tuple[str, ...] = ()  # the enclosing spans, outermost first
    library: bool = False  # opened by PyTorch's own code, as "Optimizer.step#AdamW.step" is
    on_host: tuple[float, float | None] = (0.0, None)  # on CUDA, `start` and `end` are the GPU's

    @property
    def depth(self) -> int:
        return len(self.spans)


class Work(NamedTuple):
    """Computation, as the meter counts it."""

    flops: int = 0
    bytes_touched: int = 0
    matmul_bytes: int = 0  # the part of `bytes_touched` that belongs to operations with FLOPs


class Step(NamedTuple):
    """One thing that a rank did, after computing `work` since its previous step."""

    action: Literal["post", "wait", "enter", "exit", "end"]
    subject: Comm | Span | None
    work: Work = Work()
    after_gap: bool = False  # `Trace.within` left out what came before


@dataclass(slots=True, eq=False)
class History:
    """One rank's record. `steps` is its program, in order, which the replay runs again."""

    rank: int
    start: float = 0.0
    end: float = 0.0
    host: str = ""
    epoch: float = 0.0  # the `time.time()` at which the host's `time.monotonic()` was zero
    # "running" covers a rank that was killed: it never said otherwise.
    state: Literal["running", "finished", "failed"] = "running"
    steps: list[Step] = field(default_factory=list)
    comms: list[Comm] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    last_wait: Comm | None = None
    may_wake: bool = False  # that wait has a timeout, or another thread may still communicate
    # Calls made before `steps` begins, by channel and by whether they are receives.
    earlier: dict[tuple[Hashable, bool], int] = field(default_factory=dict)
    # A long run keeps only its first steps. What came later survives as totals, by enclosing
    # spans: bytes by destination, and FLOPs.
    truncated: bool = False
    later_bytes: dict[tuple[str, ...], dict[int, int]] = field(default_factory=dict)
    later_flops: dict[tuple[str, ...], int] = field(default_factory=dict)
