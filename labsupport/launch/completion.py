"""Tab completion in a `%%torchrun` cell: the names that a rank is given, and the magic's options.

This wraps the shell's completer, because a custom matcher in IPython 7 sees only the current word,
and cannot tell which kind of cell it is in.
"""

import re
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from labsupport.launch.arguments import Parser
from labsupport.launch.options import CHOICES

_MAGIC_LINE = re.compile(r"\s*%%torchrun(?!\S)(.*)")
# Values of the right types, so that attributes complete too. A real device would need torch.
_EXAMPLES = {"rank": 0, "world_size": 1, "device": SimpleNamespace(type="cpu", index=0)}


def register(shell: Any) -> None:
    """Extend the completions of an IPython shell. A second call changes nothing."""
    if not isinstance(shell.Completer.completions, _CellCompletions):
        shell.Completer.completions = _CellCompletions(shell.Completer)


class _CellCompletions:
    """Replaces `IPCompleter.completions`, which a kernel calls with the cell and the cursor."""

    def __init__(self, completer: Any) -> None:
        self.completer, self.original = completer, completer.completions

    def __call__(self, text: str, offset: int) -> Iterator[Any]:
        magic = _MAGIC_LINE.match(text)
        if magic and offset > magic.end():
            # Make the magic's line a comment of the same length, because it is not Python.
            return self.in_body(re.sub(".", "#", magic[0]) + text[magic.end() :], offset)
        if magic and offset > magic.start(1) and (found := _options(text[:offset])):
            return iter(found)
        return self.original(text, offset)

    def in_body(self, code: str, offset: int) -> Iterator[Any]:
        """Let IPython complete the code as if the notebook had a rank's names."""
        completer = self.completer
        saved = completer.namespace, completer.global_namespace
        completer.namespace, completer.global_namespace = (names | _EXAMPLES for names in saved)
        try:
            return iter(list(self.original(code, offset)))
        finally:
            completer.namespace, completer.global_namespace = saved


def _options(line: str) -> list[Any]:
    """The completions of the last word of `line`: an option, or one of an option's choices."""
    *earlier, word = re.split(r"\s+", line)
    if "--" in earlier:
        return []
    flags = [flag for flag in Parser().flags if "_" not in flag] if word.startswith("-") else []
    choices = CHOICES.get(earlier[-1].removeprefix("--"), flags)
    completion = sys.modules["IPython.core.completer"].Completion
    return [
        completion(len(line) - len(word), len(line), choice, type="param")
        for choice in sorted(choices)
        if choice.startswith(word)
    ]
