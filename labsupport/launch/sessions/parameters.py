"""Sending each of the notebook's parameters to a session only once.

A model and its optimizer may be first used in different cells, and so be pickled separately. They
must still share their parameters on the ranks. A parameter that the ranks already have is therefore
pickled as a key, until it changes in the notebook.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from labsupport.launch.serialization import fingerprint

_on_this_rank: WeakValueDictionary[int, Parameter] = WeakValueDictionary()


class SentParameters:
    """The launcher's record of the parameters that it has sent."""

    def __init__(self) -> None:
        self.on_ranks: set[int] = set()
        """The keys of those that every rank still has."""
        self.keys = itertools.count()
        self.sent = WeakIdKeyDictionary()  # each parameter's key, and its state when it was sent

    def reduce(self, obj: Any) -> Any:
        """Return how to pickle `obj` if it is a parameter, and otherwise None."""
        if type(obj) is not Parameter:
            return None
        state = obj._version, fingerprint(obj)
        key, before = self.sent.get(obj, (None, None))
        if key in self.on_ranks and state == before:
            return _recall, (key,)
        self.sent[obj] = (key := next(self.keys)), state
        return _receive, (key, *obj.__reduce_ex__(2))


def _receive(key: int, rebuild: Callable[..., Parameter], arguments: tuple[Any, ...]) -> Parameter:
    parameter = _on_this_rank[key] = rebuild(*arguments)
    return parameter


def _recall(key: int) -> Parameter:
    return _on_this_rank[key]


def received() -> dict[int, Parameter]:
    """In a rank, the parameters from the notebook that are still in use."""
    return dict(_on_this_rank)
