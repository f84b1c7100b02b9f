"""What a run needs from the notebook that starts it: its namespace, output area and defaults.

This works with or without `%load_ext labsupport`. IPython is looked up in `sys.modules` and never
imported: a running shell has already imported it, and scripts and ranks should not have to.
"""

import linecache
import sys
from typing import Any

from labsupport.launch.arguments import Parser, to_options
from labsupport.launch.cell import RANK_NAMES
from labsupport.launch.options import Options
from labsupport.launch.screen import Screen, Terminal, may_prompt
from labsupport.launch.serialization import Origin


class NotebookScreen(Screen):
    """The output area of the running cell."""

    truncates_output = True

    def __init__(self, kernel: Any) -> None:
        # nbval and nbclient do not allow stdin. They get no live preview and no timings, so that
        # the output they store and compare does not depend on the speed of the run.
        self.watched = self.keeps_timings = bool(
            kernel.get_parent().get("content", {}).get("allow_stdin")
        )
        self.display = sys.modules["IPython.display"].display
        self.panel: Any = None
        self.previewed: list[str] = []

    @property
    def can_ask(self) -> bool:
        return self.watched and may_prompt()

    def write(self, lines: list[str]) -> None:
        sys.stdout.write("\n".join([*lines, ""]))

    def show(self, bundle: dict[str, Any]) -> None:
        self.display(bundle, raw=True)

    def preview(self, lines: list[str]) -> None:
        if not self.watched or lines == self.previewed:
            return
        self.previewed = lines
        bundle = {"text/plain": "\n".join(lines)} if lines else {}
        if self.panel is None:
            self.panel = self.display(bundle, raw=True, display_id=True)
        else:
            self.panel.update(bundle, raw=True)


def caller_context() -> tuple[Origin, Screen]:
    """Return where the caller's code was written, and where a run's output should go.

    These are the namespace and the output area of the running IPython shell. Without a shell, they
    are the main module and the terminal.
    """
    shell = running_shell()
    if shell is None:
        return Origin(vars(sys.modules["__main__"])), Terminal()

    def label(filename: str) -> str | None:
        if not hasattr(shell.compile, "format_code_name"):  # IPython 7, which Colab pins
            text = "".join(linecache.getlines(filename)).strip()
            history = enumerate(shell.user_ns.get("_ih", []))
            counts = [count for count, cell in history if text and cell.strip() == text]
            return f"cell [{counts[-1]}]" if counts else None
        name = shell.compile.format_code_name(filename)  # ("Cell", "In[7]")
        return name and f"cell {name[1].removeprefix('In')}"

    namespace = shell.user_global_ns
    own = {name for name, value in shell.user_ns_hidden.items() if namespace.get(name) is value}
    own &= {"exit", "quit", "open", "get_ipython", "In", "Out"}
    origin = Origin(namespace, label, {*RANK_NAMES, *own, "__name__", "__builtins__"})
    kernel = getattr(shell, "kernel", None)
    return origin, NotebookScreen(kernel) if kernel else Terminal()


def notebook_defaults() -> Options:
    """The options in `TorchrunMagics.defaults`, or the built-in ones if the magic is not loaded."""
    shell = running_shell()
    magics = shell and shell.magics_manager.registry.get("TorchrunMagics")
    return to_options(Parser().parse(magics.defaults)) if magics else Options()


def running_shell() -> Any:
    """The IPython shell that this process runs, or None."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None
