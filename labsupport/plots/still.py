"""Display a widget together with a still picture, which replaces it when there is no kernel.

A saved notebook holds only a widget's id. When the notebook is reopened with a new kernel,
JupyterLab prints "model not found" and ignores any picture in the same output. We therefore display
two outputs, the widget and then the picture, and use CSS to show only one of them:

- The widget contains a rule that hides the picture. That rule exists only while the widget does.
- The picture contains a rule that hides the output above it, unless that output has a live widget.

A notebook that is not trusted renders neither the widget nor any CSS, so it shows the picture.
"""

from __future__ import annotations

import html
import zlib
from collections.abc import MutableMapping, Sequence
from itertools import pairwise
from typing import Any

from labsupport.plots.figure import CHART, Figure

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
NOTE = (
    "This is a still picture of a widget. To use its controls, run this cell and the cells above "
    "it in Jupyter."
)

_STILL = "labsupport-still"
_NOTE_HTML = f"<p><em>{NOTE}</em></p>"
# ipywidgets adds the second class when it closes the connection between a widget and its kernel.
_LIVE = ".labsupport-live:not(.jupyter-widgets-disconnected)"
_OUTPUT = ".jp-OutputArea-child"
_JUPYTERLAB_RULES = (
    f"{_OUTPUT}:has(+ {_OUTPUT} .{_STILL}):not(:has({_LIVE})) {{display: none}}"
    f"{_OUTPUT}:has({_LIVE}) + {_OUTPUT}:has(.{_STILL}) {{display: none}}"
    f"{_OUTPUT} .{_STILL} {{display: block}}"
)


def display_with_still(widget: Any, figure: Figure) -> None:
    """Display `widget`, and `figure` for a reader who has no kernel."""
    import ipywidgets as widgets
    from IPython.display import display

    data, metadata = figure._repr_mimebundle_(exclude=[CHART])
    # The class is not random, so that running a cell again gives the same output.
    own_class = f"{_STILL}-{zlib.crc32(figure.alt.encode()):08x}"
    data["text/html"] = (
        f'<div class="{_STILL} {own_class}"><style>{_JUPYTERLAB_RULES}</style>{_NOTE_HTML}'
        f'<img src="data:image/png;base64,{data["image/png"]}" width="{figure.width}" '
        f'alt="{html.escape(figure.alt)}"></div>'
    )
    rule = f"<style>.{own_class} {{display: none}}</style>"
    live = widgets.VBox([widget, widgets.HTML(rule, layout={"display": "none"})])
    live.add_class("labsupport-live")
    # We write the view out, because ipywidgets 7, which Colab pins, has no `_repr_mimebundle_`.
    view = {"version_major": 2, "version_minor": 0, "model_id": live.model_id}
    display({WIDGET_VIEW: view, "text/plain": ""}, raw=True)
    display(data, metadata=metadata, raw=True)


def keep_only_stills(outputs: Sequence[MutableMapping[str, Any]]) -> None:
    """Replace each widget in a cell's saved `outputs` with a note above its still picture.

    The picture is left as a plain PNG, which GitHub and the web book can show.
    """
    for widget, still in pairwise(outputs):
        if WIDGET_VIEW in widget.get("data", {}):
            picture = still.get("data", {})
            if _STILL in picture.get("text/html", ""):
                widget["data"] = {"text/html": _NOTE_HTML, "text/plain": NOTE}
                del picture["text/html"]
    for output in outputs:  # other widgets, such as progress bars
        output.get("data", {}).pop(WIDGET_VIEW, None)
