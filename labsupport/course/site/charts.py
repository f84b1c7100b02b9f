"""A Sphinx extension that draws a notebook's interactive charts in place of their pictures.

Vega comes from the `vl-convert-python` package. It is written to the book once, and only the pages
that have a chart load it. Without JavaScript, the picture stays.
"""

import html
import json
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

from labsupport.plots.figure import CHART

_CLASS = "labsupport-chart"
_SCRIPT = "charts.js"
_DRAW = f"""
for (const element of document.querySelectorAll(".{_CLASS}"))
    vegaEmbed(element, JSON.parse(element.dataset.spec), {{mode: "vega"}})
        .then(() => element.classList.add("drawn"));
"""


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("html-page-context", _load_vega)
    return {"parallel_read_safe": True}


def after_their_pictures(outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Move each chart in a cell's `outputs` to an HTML output of its own, after its picture."""
    moved = []
    for output in outputs:
        moved.append(output)
        if chart := output.get("data", {}).pop(CHART, None):
            spec = html.escape(json.dumps(chart, separators=(",", ":"))).replace("$", "&#36;")
            # MathJax must not take dollar signs in the chart's labels for a formula.
            element = f'<div class="{_CLASS} mathjax_ignore" data-spec="{spec}"></div>'
            data = {"text/html": element}
            moved.append({"output_type": "display_data", "metadata": {}, "data": data})
    return moved


def _load_vega(app: Sphinx, page: str, template: str, context: dict[str, Any], tree: Any) -> None:
    if f'<div class="{_CLASS} ' not in context.get("body", ""):
        return
    script = Path(app.outdir, "_static", _SCRIPT)
    if not script.exists():
        import vl_convert

        script.parent.mkdir(parents=True, exist_ok=True)
        # The function keeps the bundle's names apart from those of the page's other scripts.
        script.write_text(f"(() => {{\n{vl_convert.javascript_bundle(_DRAW)}\n}})();", "utf-8")
    app.add_js_file(_SCRIPT, loading_method="defer")
