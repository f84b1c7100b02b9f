"""Record what each rank does, replay it, check it against NCCL's rules, and explain hangs.

Start with `Trace`, which a run returns as `run.trace`. See docs/traces.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from labsupport.trace.events import Comm, Source, Span
from labsupport.trace.hangs import Watchdog, explain_stop
from labsupport.trace.memory import Memory
from labsupport.trace.perfetto import export_perfetto
from labsupport.trace.rules import Violation
from labsupport.trace.stragglers import find_straggler
from labsupport.trace.summary import Summary, SummaryRow
from labsupport.trace.timeline import Bar, Message, Timeline
from labsupport.trace.trace import Trace

if TYPE_CHECKING:
    from labsupport.trace.fake import has_values
    from labsupport.trace.meter import Meter
    from labsupport.trace.recorder import recording

__all__ = [
    "Bar",
    "Comm",
    "Memory",
    "Message",
    "Meter",
    "Source",
    "Span",
    "Summary",
    "SummaryRow",
    "Timeline",
    "Trace",
    "Violation",
    "Watchdog",
    "explain_stop",
    "export_perfetto",
    "find_straggler",
    "has_values",
    "recording",
    "warm_up",
]

# Reading a trace does not need torch, so the names that do are imported on first use.
_NEED_TORCH = {"Meter": "meter", "has_values": "fake", "recording": "recorder"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)


def warm_up() -> None:
    """Import and cache everything that recording needs.

    Call this before forking the ranks, so that each rank does not repeat the work.
    """
    from labsupport.trace import hooks

    for name in _NEED_TORCH:
        __getattr__(name)
    for name in hooks.OPERATORS:
        hooks.signature(name)
