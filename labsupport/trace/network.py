"""The cost model of a projection: a roofline for compute, and α-β links with contention."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from labsupport.specs.cluster import Cluster
from labsupport.trace.events import ROOTED, Comm, ComputeWork
from labsupport.trace.matching import MatchedCalls
from labsupport.trace.replay_costs import ReplayCosts

# A port is (rank, "fast" or "slow", "in" or "out"). Each GPU has a fast port for its own node and a
# slow one for the network, and each works in both directions independently.
Port = tuple[int, str, str]
_TransferCost = tuple[float, dict[Port, float]]  # the latency, and the seconds on each port

# The number of passes around the ring, each of N - 1 messages. NCCL's barrier is a tiny all-reduce.
_RING_PASSES = {"all_reduce": 2, "barrier": 2} | dict.fromkeys(
    ("reduce_scatter", "all_gather", "broadcast", "reduce"), 1
)


def _hops(comm: Comm) -> int:
    """Return the number of messages that are sent in sequence. Each adds the latency α."""
    if comm.op in _RING_PASSES:
        return _RING_PASSES[comm.op] * (len(comm.group) - 1)
    return min(len(comm.parties) - 1, 1)


def _node_layout(cluster: Cluster, group: tuple[int, ...]) -> tuple[int, int] | None:
    """Return the group's number of nodes and its ranks per node, if it can use two levels.

    That needs several nodes, each with the same number of ranks, and more than one rank each.
    """
    counts = Counter(map(cluster.node_of, group))
    nodes, per_node = len(counts), max(counts.values())
    is_even = nodes * per_node == len(group)
    return (nodes, per_node) if is_even and min(nodes, per_node) > 1 else None


@dataclass(slots=True, eq=False)
class _Transfer:
    demands: dict[Port, float]  # the seconds that it needs on each port, without contention
    finish: Callable[[], None]
    left: float = 1.0  # the fraction not yet moved at the time `since`
    since: float = 0.0
    duration: float = 0.0  # of the entire transfer, at its current rate
    version: int = 0  # incremented at each rescheduling, so that outdated end events are ignored


class ClusterCosts(ReplayCosts):
    """The time that computation and communication take on a `Cluster`.

    A transfer first waits for its latency, and then proceeds at the rate of its busiest port.
    Transfers that use a port at the same time share its bandwidth equally.
    """

    def __init__(self, cluster: Cluster, two_level: bool) -> None:
        super().__init__()
        self._cluster, self._two_level = cluster, two_level
        self._node_layout = cache(partial(_node_layout, cluster))
        self._users: defaultdict[Port, list[_Transfer]] = defaultdict(list)

    def compute(self, rank: int, work: ComputeWork) -> float:
        # Use two rooflines, so that a long matmul does not hide the elementwise work next to it.
        gpu = self._cluster.gpu_of(rank)
        elementwise = work.bytes_touched - work.matmul_bytes
        return gpu.seconds(work.flops, work.matmul_bytes) + gpu.seconds(0, elementwise)

    def transfer(self, matched: MatchedCalls, finish: Callable[[], None]) -> None:
        first = matched.calls[0]
        layout = self._two_level and first.op in _RING_PASSES and self._node_layout(first.group)
        latency, demands = self._hierarchical(matched, *layout) if layout else self._flat(matched)
        self.events.after(latency, partial(self._begin, _Transfer(demands, finish)))

    def _hierarchical(self, matched: MatchedCalls, nodes: int, per_node: int) -> _TransferCost:
        """Return the latency and the time on each port of a hierarchical collective.

        There is one ring within each node. Each GPU is also in a ring across the nodes, which
        carries that GPU's share. The two levels are pipelined, so all ports work at once.
        """
        fast, slow, first = self._cluster.fast, self._cluster.slow, matched.calls[0]
        passes = _RING_PASSES[first.op]
        # A chain forwards the entire message. A ring sends all but the next rank's own chunk.
        chain = first.op in ROOTED
        inside = first.bytes * (1 if chain else passes * (per_node - 1) / per_node)
        across = first.bytes / per_node * (1 if chain else passes * (nodes - 1) / nodes)
        demands = {
            (call.rank, kind, direction): seconds
            for call in matched.calls
            for kind, seconds in (("fast", inside * fast.beta), ("slow", across * slow.beta))
            for direction in ("in", "out")
        }
        return passes * ((per_node - 1) * fast.alpha + (nodes - 1) * slow.alpha), demands

    def _flat(self, matched: MatchedCalls) -> _TransferCost:
        """Return the latency and the time on each port of the messages in `Comm.sends`."""
        cluster, first = self._cluster, matched.calls[0]
        demands: defaultdict[Port, float] = defaultdict(float)
        slowest = cluster.group_link(first.parties)
        # A ring runs at the rate of its slowest link, even if the ranks at that link are not in
        # this trace.
        partial_ring = first.op in _RING_PASSES and len(matched.calls) < len(first.group)
        for call in matched.calls:
            flows = [(call.rank, dst, count) for dst, count in call.sends().items()]
            if call.op == "recv" and call.peer is not None and len(matched.calls) == 1:
                flows = [(call.peer, call.rank, call.bytes)]  # its send is not in this trace
            for src, dst, count in flows:
                kind = "fast" if cluster.node_of(src) == cluster.node_of(dst) else "slow"
                link = slowest if partial_ring else cluster.link(src, dst)
                for port in ((src, kind, "out"), (dst, kind, "in")):
                    demands[port] += count * link.beta
        return _hops(first) * slowest.alpha, demands

    def _begin(self, transfer: _Transfer) -> None:
        if not any(transfer.demands.values()):
            transfer.finish()
            return
        for port in transfer.demands:
            self._users[port].append(transfer)
        self._reschedule(transfer)

    def _end(self, transfer: _Transfer, version: int) -> None:
        if version == transfer.version:
            for port in transfer.demands:
                self._users[port].remove(transfer)
            self._reschedule(transfer)
            transfer.finish()

    def _reschedule(self, changed: _Transfer) -> None:
        """Recompute the end of every transfer on the ports that `changed` has joined or left."""
        now = self.events.now
        for transfer in dict.fromkeys(t for port in changed.demands for t in self._users[port]):
            if transfer.duration:
                transfer.left = max(transfer.left - (now - transfer.since) / transfer.duration, 0.0)
            transfer.duration = max(
                seconds * len(self._users[port]) for port, seconds in transfer.demands.items()
            )
            transfer.since, transfer.version = now, transfer.version + 1
            end = partial(self._end, transfer, transfer.version)
            self.events.after(transfer.left * transfer.duration, end)
