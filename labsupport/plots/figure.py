"""`Figure`, which every plot returns, and `canvas`, which plots are drawn on.

Nothing here uses pyplot, so there is no global state, and a figure is shown only on request.
Matplotlib is imported when the first figure is made, not when the package is imported.
"""

from __future__ import annotations

import base64
import io
import os
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labsupport.plots import style

if TYPE_CHECKING:
    import matplotlib.figure
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

CHART = "application/vnd.vega.v5+json"
"""The MIME type of an interactive chart. A viewer that does not know it shows the picture."""

_DPI = 160
_SCREEN_DPI = 96  # figures are shown smaller than they are drawn, for high-density screens
_MARGIN = 0.14  # inches


class Figure:
    """A plot with its alternative text. It is displayed if it is a cell's last expression.

    Args:

    - `drawing`: The matplotlib figure.
    - `alt`: A description of the plot for readers who cannot see it.
    """

    def __init__(self, drawing: matplotlib.figure.Figure, alt: str) -> None:
        self.drawing = drawing
        """The matplotlib figure, for changes that the plot's arguments do not offer."""
        self.alt = alt
        self._chart: Callable[[], dict[str, Any]] | None = None

    @property
    def axes(self) -> list[Axes]:
        """The matplotlib axes, one per panel."""
        return self.drawing.axes

    @property
    def width(self) -> int:
        """The displayed width, in CSS pixels."""
        return round(self.drawing.get_figwidth() * _SCREEN_DPI)

    def legend(self, entries: Mapping[str, str | Artist]) -> None:
        """Add a legend below the axes. `entries` maps each label to a colour or to an artist."""
        from matplotlib.patches import Patch

        if not entries:
            return
        handles = [Patch(facecolor=e) if isinstance(e, str) else e for e in entries.values()]
        inches = [0.45 + 0.068 * len(label) for label in entries]
        room = self.drawing.get_figwidth() - 2 * _MARGIN
        columns = len(inches) if sum(inches) <= room else max(1, int(room / max(inches)))
        self.drawing.legend(handles, list(entries), loc="outside lower center", ncols=columns)

    def png(self) -> bytes:
        """Return the plot as a 256-colour PNG, about half the size of a full-colour one."""
        import numpy as np
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from PIL import Image

        with self._rendering():
            surface = FigureCanvasAgg(self.drawing)
            surface.draw()
        image = Image.fromarray(np.asarray(surface.buffer_rgba())).convert("RGB")
        # Median cut keeps the colours of filled areas exact, and rounds only anti-aliased edges.
        # Pillow's other methods shift the fills, and even the white background.
        image = image.quantize(256, Image.Quantize.MEDIANCUT, dither=Image.Dither.NONE)
        file = io.BytesIO()
        image.save(file, "png")
        return file.getvalue()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the plot to a `.png`, `.svg` or `.pdf` file at `path`, and return the path."""
        path = Path(path)
        kind = path.suffix.lower()
        if kind not in (".png", ".svg", ".pdf"):
            raise ValueError(f"Cannot save a figure as {path.name!r}. Use .png, .svg or .pdf.")
        if kind == ".png":
            path.write_bytes(self.png())
        else:
            with self._rendering():
                self.drawing.savefig(path, format=kind[1:])
        return path

    def show(self) -> None:
        """Display the plot now. Use this in a loop or in the middle of a cell."""
        from IPython.display import display

        display(self)

    def _add_chart(self, chart: Callable[[], dict[str, Any]]) -> None:
        """Display the Vega specification that `chart` returns, until the drawing is changed."""
        self._chart, self.drawing.stale = chart, False

    @contextmanager
    def _rendering(self) -> Iterator[None]:
        if self.drawing.stale:  # The user has changed the drawing, and the chart would hide that.
            self._chart = None
        with _styled():
            yield
        self.drawing.stale = False

    def _repr_mimebundle_(
        self, *, exclude: Collection[str] | None = None, **_: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        data: dict[str, Any] = {"image/png": base64.b64encode(self.png()).decode()}
        data["text/plain"] = repr(self)
        if self._chart and CHART not in (exclude or ()):
            data[CHART] = self._chart()
        return data, {"image/png": {"width": self.width, "alt": self.alt}}

    def __repr__(self) -> str:
        return f"<Figure: {self.alt}>"


@contextmanager
def canvas(
    title: str = "",
    subtitle: str = "",
    *,
    alt: str,
    size: tuple[float, float] = (7.5, 3.2),
    rows: int = 1,
    columns: int = 1,
    **subplots: Any,
) -> Iterator[Figure]:
    """Yield an empty figure in the course's style. Draw on its `axes` inside the `with` block.

    Args:

    - `title`, `subtitle`: The heading.
    - `alt`: The alternative text.
    - `size`: The width and height in inches, not counting the heading.
    - `rows`, `columns`: The grid of panels.
    - `subplots`: Further arguments for matplotlib's `Figure.subplots`.
    """
    import matplotlib.figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    width, body = size
    room = width - 2 * _MARGIN
    heading = [(line, 11, "bold", style.INK) for line in textwrap.wrap(title, int(room * 10.3))]
    heading += [
        (line, 9, "normal", style.MUTED) for line in textwrap.wrap(subtitle, int(room * 15))
    ]
    height = body + sum(points * 1.5 / 72 for _, points, _, _ in heading) + _MARGIN
    with _styled():
        layout = ConstrainedLayoutEngine(w_pad=_MARGIN, h_pad=0.07, rect=(0, 0, 1, body / height))
        drawing = matplotlib.figure.Figure((width, height), dpi=_DPI, layout=layout)
        top = height - _MARGIN
        for line, points, weight, color in heading:
            font: dict[str, Any] = {"size": points, "weight": weight, "color": color}
            drawing.text(_MARGIN / width, top / height, line, va="top", **font)
            top -= points * 1.5 / 72
        drawing.subplots(rows, columns, **subplots)
        yield Figure(drawing, alt)


def label_axis(axis: Axis, label: str = "", unit: str | None = None, *, log: bool = False) -> None:
    """Label an axis and format its ticks in `unit`, which is a key of `style.UNITS`."""
    from matplotlib import ticker

    write = style.formatter(unit)
    axes = axis.axes
    if log:
        set_scale = axes.set_xscale if axis is axes.xaxis else axes.set_yscale
        set_scale("log", base=2 if unit == "binary bytes" else 10)
        low, high = sorted(axis.get_view_interval())
        if high < 100 * low and unit != "binary bytes":  # too few powers of ten to read a value
            narrow = high < 5 * low
            axis.set_major_locator(
                ticker.MaxNLocator(6) if narrow else ticker.LogLocator(subs=(1, 2, 5))
            )
        axis.set_minor_locator(ticker.NullLocator())
    else:
        axis.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(ticker.FuncFormatter(lambda tick, _: write(tick) if tick else "0"))
    axis.set_label_text(label)


def label_bar(
    axes: Axes,
    names: Iterable[str],
    x: tuple[float, float],
    y: float,
    color: str,
    points: float = 7.5,
) -> None:
    """Label a bar with the first of `names` that fits in it. Set the axes' x limits first.

    `x` is the bar's start and end, and `y` its middle. `color` is the bar's colour, which decides
    the text's. `points` is the font size.
    """
    low, high = axes.get_xlim()
    start, end = max(x[0], low), min(x[1], high)
    # This underestimates the width, because the layout has not been computed yet.
    inches = axes.get_position().width * axes.figure.bbox.width / _DPI
    room = (end - start) / (high - low) * inches * 72
    for name in names:
        if name and 0.6 * points * len(name) + 2 <= room:
            text = axes.text((start + end) / 2, y, name, ha="center", va="center_baseline")
            text.set(size=points, color=style.text_color_on(color), in_layout=False)
            return


def _styled() -> AbstractContextManager[None]:
    import matplotlib.style

    return matplotlib.style.context(["default", style.RC])
