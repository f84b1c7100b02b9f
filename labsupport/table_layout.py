"""Lays out a table of formatted cells, for `plots.table` and `Trace.summary`."""

import html
from collections.abc import Sequence

Cells = Sequence[str]


def as_text(columns: Cells, rows: Sequence[Cells], numeric: Sequence[bool], title: str) -> str:
    """Return the table as aligned text. The `numeric` columns are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(row, widths, numeric, strict=True)
        ).rstrip()
        for row in (columns, ["-" * width for width in widths], *rows)
    ]
    return "\n".join([title, *lines] if title else lines)


def as_html(columns: Cells, rows: Sequence[Cells], numeric: Sequence[bool], title: str) -> str:
    """Return the table as HTML, with all its text escaped."""

    def line(tag: str, row: Cells) -> str:
        cells = (
            f'<{tag} style="text-align:{"right" if right else "left"}">{html.escape(c)}</{tag}>'
            for c, right in zip(row, numeric, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    # The table sets no colours, so it follows the theme. The classes stop MathJax from
    # interpreting dollar signs.
    caption = f'<caption style="caption-side:top"><b>{html.escape(title)}</b></caption>'
    return (
        f'<table class="tex2jax_ignore mathjax_ignore">{caption if title else ""}'
        f"<thead>{line('th', columns)}</thead>"
        f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
    )
