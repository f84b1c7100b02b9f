"""The simulated clock of a replay, and the base class of its cost models."""

import heapq
import itertools
from collections.abc import Callable

from labsupport.trace.events import ComputeWork
from labsupport.trace.matching import MatchedCalls


class EventQueue:
    """Runs actions in order of simulated time, with ties in order of insertion."""

    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._heap, (self.now + seconds, next(self._order), action))

    def run(self) -> None:
        while self._heap:
            self.now, _, action = heapq.heappop(self._heap)
            action()


class ReplayCosts:
    """The cost model of a replay. In this base class nothing takes time.

    That is enough to find deadlocks. `ClusterCosts` gives realistic times.
    """

    def __init__(self) -> None:
        self.events = EventQueue()

    def compute(self, rank: int, work: ComputeWork) -> float:
        """Return the seconds that `work` takes on `rank`."""
        return 0.0

    def transfer(self, matched: MatchedCalls, finish: Callable[[], None]) -> None:
        """Start moving the data of `matched`, and schedule `finish` for when it has arrived."""
        self.events.after(0.0, finish)
