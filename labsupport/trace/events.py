"""The records of a trace: each rank's communication calls, its named spans, and their order."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

POINT_TO_POINT = ("send", "recv")
NEW_GROUP = "new_group"  # recorded only for hang reports
ROOTED = ("broadcast", "reduce", "gather", "scatter")


class Source(NamedTuple):
    """The line of code that made a call or entered a span."""

    file: str
    """A notebook cell's name or a short path. It is never an absolute path."""
    line: int
    """The line number, or 0 if it is unknown."""
    text: str
    """The code on that line."""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"line {self.line}"


@dataclass(slots=True, eq=False)
class Comm:
    """One rank's call of a collective or point-to-point operation.

    All ranks are global ranks, and all times are `time.monotonic()` values.
    """

    rank: int
    """The rank that made the call."""
    op: str
    """The operation, such as "send", "recv", "all_reduce", "all_gather" or "broadcast"."""
    group: tuple[int, ...]
    """The ranks of the process group."""
    peer: int | None
    """The other rank of a send or receive, or the root of a collective that has one."""
    bytes: int
    """The message size M.

    For a send, an all-reduce or a broadcast, this is the size of the tensor. For an all-gather,
    reduce-scatter, gather or scatter, it is the size of the unsharded side. For an all-to-all, it
    is the size of the input.
    """
    dtype: str
    """The name of the tensors' dtype, such as "float32"."""
    source: Source
    """The line of code that made the call."""
    posted: float = 0.0
    """When the call was made."""
    waited: float | None = None
    """When the rank began to wait for the call."""
    resumed: float | None = None
    """When that wait returned."""
    done: float | None = None
    """When the call was first known to be complete."""
    batch: int | None = None
    """A number shared by the calls of one `batch_isend_irecv`."""
    is_async: bool = False
    """Whether the call was an `isend`, an `irecv`, or had `async_op=True`."""
    spans: tuple[str, ...] = ()
    """The names of the enclosing spans, outermost first."""
    in_backward: bool = False
    """Whether the call was made during a backward pass."""
    library: bool = False
    """Whether PyTorch's own code, such as DDP, FSDP or DTensor, made the call."""
    has_future: bool = False
    """Whether the program took the call's future. A wait on a future may not be recorded."""
    group_name: str = "0"
    """PyTorch's name for the process group, which distinguishes groups with the same ranks."""
    sequence: int = 0
    """The number of earlier calls by this rank on the same `channel`."""
    tag: int = 0
    """The tag of a send or receive."""
    reduction: str | None = None
    """The reduction operator, such as "sum", "avg" or "max"."""
    send_splits: tuple[int, ...] = ()
    """For an all-to-all, the bytes sent to each rank of the group."""
    recv_splits: tuple[int, ...] = ()
    """For an all-to-all, the bytes received from each rank of the group."""
    faults: tuple[str, ...] = ()
    """The names of the NCCL rules that this call breaks, whatever the other ranks do."""
    thread: str = ""
    """The name of the thread that made the call, or "" for the main thread."""
    gloo: bool = False
    """Whether the call uses Gloo on GPUs too, as it does after `new_group(backend="gloo")`."""
    backward_passes: int = 0
    """The number of backward passes that the rank had begun when it made the call."""

    @property
    def _members(self) -> tuple[int, ...]:
        """For `new_group` on NCCL, the new group's ranks. `group` has all ranks that must call."""
        return self.send_splits if self.op == NEW_GROUP else ()

    @property
    def _groups_joined(self) -> int | None:
        """For `new_group` with local synchronization, the rank's number of earlier groups."""
        return self.recv_splits[0] if self.op == NEW_GROUP and self.recv_splits else None

    @property
    def channel(self) -> Hashable:
        """A key shared by calls that are matched in order: the n-th send with the n-th receive."""
        # A group can have two backends, and each matches its own calls.
        name = (self.group_name, "gloo") if self.gloo else self.group_name
        if self.op == "send":
            return (name, self.group, self.rank, self.peer, self.tag)
        if self.op == "recv":
            return (name, self.group, self.peer, self.rank, self.tag)
        return (name, self.group)

    @property
    def parties(self) -> tuple[int, ...]:
        """The ranks that must make a matching call, this one included."""
        if self.op not in POINT_TO_POINT:
            return self.group
        return (self.rank,) if self.peer in (None, self.rank) else (self.rank, self.peer)

    def sends(self) -> dict[int, int]:
        """Return the bytes that this rank sends, by destination rank.

        The count is exact for a send. A collective is counted as the ring algorithm would send it,
        whatever the backend really did.
        """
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
    """A `torch.profiler.record_function` block on one rank. Times are `time.monotonic()` values."""

    rank: int
    """The rank that ran the block."""
    name: str
    """The name given to `record_function`."""
    start: float
    """When the block was entered. On CUDA, this is when the GPU reached that point."""
    end: float | None = None
    """When the block was left, or None if the rank never left it."""
    spans: tuple[str, ...] = ()
    """The names of the enclosing spans, outermost first."""
    library: bool = False
    """Whether PyTorch's own code opened it, as it does "Optimizer.step#AdamW.step"."""
    on_host: tuple[float, float | None] = (0.0, None)
    """The start and end on the host's clock. They differ from `start` and `end` only on CUDA."""
    source: Source | None = None
    """The line of code that entered the block, or None if it is unknown."""

    @property
    def depth(self) -> int:
        """The number of enclosing spans."""
        return len(self.spans)


class ComputeWork(NamedTuple):
    """An amount of computation, as the meter counts it."""

    flops: int = 0
    bytes_touched: int = 0
    matmul_bytes: int = 0  # the part of `bytes_touched` that belongs to operations with FLOPs


class HistoryStep(NamedTuple):
    """One action of a rank. `work` is what the rank computed since its previous action."""

    action: Literal["post", "wait", "enter", "exit", "end"]
    subject: Comm | Span | None
    work: ComputeWork = ComputeWork()
    after_gap: bool = False  # `Trace.within` removed the steps just before this one
    thread: str = ""  # the thread that posts or waits, if it is not the main thread


@dataclass(slots=True, eq=False)
class History:
    """One rank's record. `steps` lists its actions in program order, for the replay to rerun."""

    rank: int
    start: float = 0.0
    end: float = 0.0
    host: str = ""
    epoch: float = 0.0  # the `time.time()` at which the host's `time.monotonic()` was zero
    # A rank that was killed stays "running", because it never recorded its end.
    state: Literal["running", "finished", "failed"] = "running"
    steps: list[HistoryStep] = field(default_factory=list)
    comms: list[Comm] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    backward_passes: int = 0
    last_wait: Comm | None = None
    may_wake: bool = False  # that wait has a timeout, or another thread may still communicate
    busy_threads: tuple[str, ...] = ()  # the other threads that were last seen to be busy
    # The number of calls made before `steps` begins, by channel and by whether they are receives.
    earlier: dict[tuple[Hashable, bool], int] = field(default_factory=dict)
    # A long run keeps only its first steps. Later steps are kept as totals, keyed by their
    # enclosing spans: bytes by destination, and FLOPs.
    truncated: bool = False
    later_bytes: dict[tuple[str, ...], dict[int, int]] = field(default_factory=dict)
    later_flops: dict[tuple[str, ...], int] = field(default_factory=dict)
