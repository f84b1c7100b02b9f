"""Which of the notebook's variables a session's cell must send.

A variable is sent when the session first needs it, and again whenever it has changed in the
notebook. Otherwise the ranks keep their copies, which they may have changed themselves. A name that
a session's cell has assigned belongs to the session, and hides the notebook's variable.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from labsupport.code_analysis import names_read
from labsupport.launch import serialization
from labsupport.launch.cell import TorchrunCell
from labsupport.launch.serialization import Origin, SerializedProgram
from labsupport.launch.sessions.parameters import SentParameters


class SessionVariables:
    """What the ranks of one session already have."""

    def __init__(self) -> None:
        self.own: set[str] = set()
        self.needed: set[str] = set()  # every global name that the session's code may read
        self.sent: dict[str, tuple[Any, bytes | None]] = {}  # each value with its fingerprint
        self.definitions: dict[int, Any] = {}
        self.sources: dict[str, str] = {}
        self.parameters = SentParameters()

    def changed(self, origin: Origin) -> list[str]:
        """The variables that were sent, and have since changed in the notebook."""
        now = origin.namespace
        return [
            name
            for name, (value, fingerprint) in self.sent.items()
            if name in now
            if now[name] is not value or serialization.fingerprint(value) != fingerprint
        ]

    def pack(self, cell: TorchrunCell, origin: Origin, changed: list[str]) -> SerializedProgram:
        """Serialize a cell with the variables that the ranks lack, or have an old version of."""
        kept = {*origin.local_names, *self.own, *self.sent}.difference(changed)
        origin = replace(origin, local_names=kept, reduce=self.parameters.reduce)
        program = cell.pack(origin, also=self.needed)
        self.definitions |= program.definitions
        for name in changed:
            del self.sent[name]
        return replace(program, definitions=self.definitions)

    def update(
        self,
        cell: TorchrunCell,
        program: SerializedProgram,
        origin: Origin,
        outcomes: list[dict[str, Any]],
    ) -> None:
        """Take note of a cell that has run, given what its ranks have reported."""
        present = {name for outcome in outcomes for name in outcome["names"]}
        self.parameters.on_ranks = set.intersection(*(set(o["parameters"]) for o in outcomes))
        self.needed = self.needed.union(*map(names_read, program.code))
        assigned = cell.bound_names()
        if any(outcome["kind"] != "finished" for outcome in outcomes):
            # It may not have got as far as assigning a variable that came from the notebook.
            assigned -= self.needed & origin.namespace.keys()
        self.own = (self.own | assigned) & present
        self.needed -= self.own
        new = (self.needed & present & origin.namespace.keys()) - self.sent.keys()
        for name in new.difference(origin.local_names, program.omitted):
            value = origin.namespace[name]
            self.sent[name] = value, serialization.fingerprint(value)
        self.sent = {name: self.sent[name] for name in self.sent.keys() & present - self.own}
