"""A simple table that displays as HTML in a notebook and as aligned text in a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from labsupport import table_layout
from labsupport.plots import style
from labsupport.plots.wording import counted


@dataclass(frozen=True, repr=False)
class Table:
    """A table of formatted cells. It is displayed if it is a cell's last expression."""

    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    numeric: tuple[bool, ...]
    title: str = ""

    def show(self) -> None:
        """Display the table now. Use this in a loop or in the middle of a cell."""
        from IPython.display import display

        display(self)

    def __repr__(self) -> str:
        return table_layout.as_text(self.columns, self.rows, self.numeric, self.title)

    def _repr_html_(self) -> str:
        return table_layout.as_html(self.columns, self.rows, self.numeric, self.title)


def table(
    rows: Iterable[Mapping[str, Any] | Sequence[Any]],
    columns: Sequence[str] | None = None,
    *,
    units: Mapping[str, str] | None = None,
    title: str = "",
) -> Table:
    """Format rows of values as a `Table`.

    Args:

    - `rows`: Each row is a dictionary from column names to values, or a sequence of values.
    - `columns`: The column names. They are required if the rows are sequences.
    - `units`: The unit of each column that has one, as in `{"sent": "bytes"}`. The units are those
      of `lines`. Integers without a unit are written in full, so that they can be checked to the
      byte.
    - `title`: The caption.
    """
    given = list(rows)
    if columns is None:
        if not all(isinstance(row, Mapping) for row in given):
            raise TypeError("Give each row as a dictionary, or name the columns with `columns`.")
        columns = list(dict.fromkeys(key for row in given for key in row))
    values = [[r.get(c) for c in columns] if isinstance(r, Mapping) else list(r) for r in given]
    for index, row in enumerate(values):
        if len(row) != len(columns):
            raise ValueError(
                f"Row {index} has {counted(len(row), 'value')}, but the table has "
                f"{counted(len(columns), 'column')}."
            )
    units = units or {}
    for name in units:
        if name not in columns:
            raise ValueError(f"`units` names {name!r}, but the columns are {list(columns)}.")
    values = [[_unwrap_scalar(value) for value in row] for row in values]
    return Table(
        columns=tuple(map(str, columns)),
        rows=tuple(
            tuple(_format(value, units.get(name)) for name, value in zip(columns, row, strict=True))
            for row in values
        ),
        numeric=tuple(any(_is_number(row[i]) for row in values) for i in range(len(columns))),
        title=title,
    )


def _unwrap_scalar(value: Any) -> Any:
    """Convert a zero-dimensional tensor or array to a Python number."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _format(value: Any, unit: str | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not _is_number(value):
        return "" if value is None else str(value)
    if unit is None and isinstance(value, Integral):
        return f"{value:,}"
    return style.formatter(unit)(float(value))
