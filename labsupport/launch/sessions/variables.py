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


class SessionVariables:
    """What the ranks of one session already have."""

    def __init__(self) -> None:
        self.own: set[str] = set()
        self.needed: set[str] = set()  # every global name that the session's code may read
        self.sent: dict[str, tuple[Any, bytes | None]] = {}  # each value with its fingerprint
        self.definitions: dict[int, Any] = {}
        self.sources: dict[str, str] = {}

    def pack(self, cell: TorchrunCell, origin: Origin) -> SerializedProgram:
        """Serialize a cell with the variables that the ranks lack, or have an old version of."""
        notebook = origin.namespace
        self.sent = {
            name: (value, fingerprint)
            for name, (value, fingerprint) in self.sent.items()
            if name in notebook and notebook[name] is value
            if serialization.fingerprint(value) == fingerprint
        }
        kept = {*origin.local_names, *self.own, *self.sent}
        program = cell.pack(replace(origin, local_names=kept), also=self.needed)
        self.definitions |= program.definitions
        return replace(program, definitions=self.definitions)

    def update(
        self, cell: TorchrunCell, program: SerializedProgram, origin: Origin, present: set[str]
    ) -> None:
        """Take note of a cell that has run. `present` has the names that its ranks now have."""
        self.own = (self.own | cell.bound_names()) & present
        self.needed = self.needed.union(*map(names_read, program.code)) - self.own
        new = (self.needed & present & origin.namespace.keys()) - self.sent.keys()
        for name in new.difference(origin.local_names, program.omitted):
            value = origin.namespace[name]
            self.sent[name] = value, serialization.fingerprint(value)
        self.sent = {name: self.sent[name] for name in self.sent.keys() & present - self.own}
