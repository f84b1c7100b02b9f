"""Diagrams of how data, tensor and pipeline parallelism fit together in one training step."""

from itertools import pairwise, product

from labsupport.plots import drawing, style
from labsupport.plots.figure import Figure, canvas

_LINK = style.ACTION_COLORS["communication"]
_KINDS = {
    "F": style.ACTION_COLORS["forward"],
    "B": style.ACTION_COLORS["backward"],
    "W": style.ACTION_COLORS["weight gradient"],
}


def mesh() -> Figure:
    """Draw what each rank of a 2 × 2 × 2 mesh holds, and the three groups of rank 0."""
    alt = (
        "Ranks 0 to 3 process one half of the batch, and ranks 4 to 7 the other. In each replica, "
        "two ranks hold the embedding and blocks 0 and 1, and two hold block 2 and the output "
        "layer. Rank 0 is joined to rank 1 along tp, to rank 2 along pp and to rank 4 along dp."
    )
    title = "A 2 × 2 × 2 device mesh, for a model with three blocks"
    subtitle = "Each rank shows its (dp, pp, tp) coordinates. The lines are the groups of rank 0"
    with canvas(title, subtitle, alt=alt, size=(8, 3.3)) as figure:
        (axes,) = figure.axes
        for rank, (dp, pp, tp) in enumerate(product(range(2), repeat=3)):
            x, text = 3.1 * dp + 1.4 * tp, f"rank {rank}\n({dp}, {pp}, {tp})"
            drawing.box(axes, x, 1.3 * pp, 1, 0.8, style.rank_color(rank), text)
            if pp:
                drawing.label(axes, x + 0.5, 2.35, f"shard {tp} of\neach matrix", color=style.MUTED)
        for dp, half in enumerate(["first", "second"]):
            drawing.label(axes, 3.1 * dp + 1.2, 2.85, f"{half} half of the batch", weight="bold")
        for pp, held in enumerate(["embedding,\nblocks 0 and 1", "block 2, norm,\noutput layer"]):
            drawing.row_label(axes, -0.1, 1.3 * pp + 0.4, held)
        links = {
            "tp": ([1, 1.4], [0.4, 0.4], (1.2, 0.22)),
            "pp": ([0.5, 0.5], [0.8, 1.3], (0.68, 1.05)),
            "dp": ([0.5, 0.5, 3.6, 3.6], [0, -0.25, -0.25, 0], (2.05, -0.42)),
        }
        for name, (xs, ys, at) in links.items():
            axes.plot(xs, ys, color=style.INK, lw=2.5, solid_capstyle="butt")
            drawing.label(axes, *at, name, weight="bold")
        drawing.hide_axes(axes, xlim=(-1.25, 5.55), ylim=(3, -0.6))
    return figure


def hooks() -> Figure:
    """Draw an MLP between its two hooks, and name the technique that changes each part."""
    alt = (
        "An activation passes through a pre-hook, the MLP and a forward hook. The pre-hook applies "
        "CopyToGroup or GatherTokens. Inside the MLP, the linear layers have sharded weights, and "
        "zero bubble replaces their forward methods. The hook applies SumOverGroup or "
        "ScatterTokens."
    )
    steps = [
        ("pre-hook:\nenter the region", _LINK),
        ("gate, up\n(nn.Linear)", _KINDS["F"]),
        ("SwiGLU", style.RULE),
        ("down\n(nn.Linear)", _KINDS["F"]),
        ("hook:\nleave the region", _LINK),
    ]
    title = "Hooks add the communication, and the module keeps its structure"
    with canvas(title, alt=alt, size=(8.4, 2.6)) as figure:
        (axes,) = figure.axes
        drawing.box(axes, 1.85, -0.5, 5.9, 1.55, style.GRID, zorder=0)
        drawing.label(axes, 4.8, -0.26, "block.mlp, with sharded weights", weight="bold")
        for at, (text, color) in enumerate(steps):
            drawing.box(axes, 2 * at, 0, 1.6, 0.85, color, text)
        for left, right in pairwise(range(len(steps))):
            drawing.arrow(axes, (2 * left + 1.6, 0.42), (2 * right, 0.42))
        operators = {0.8: ("CopyToGroup", "GatherTokens"), 8.8: ("SumOverGroup", "ScatterTokens")}
        for x, (plain, sequence) in operators.items():
            drawing.label(axes, x, 1.5, f"{plain}, or\n{sequence} with\nsequence parallelism")
        drawing.label(axes, 4.8, 1.75, "Zero bubble replaces the forward\nmethod of these layers")
        for start, end in ((3.7, 2.8), (5.9, 6.8)):
            drawing.arrow(axes, (start, 1.5), (end, 0.87), style.MUTED)
        drawing.hide_axes(axes, xlim=(-0.3, 9.9), ylim=(2.1, -0.55))
    return figure


def generator() -> Figure:
    """Draw how control passes between the strategy and the executor on a middle stage."""
    alt = (
        "The strategy asks for a loss. The executor runs F0 and F1, receives the gradient for B0 "
        "and yields a loss. The strategy calls backward and asks for the next loss. The executor "
        "sends the input's gradient, runs W0, receives the gradient for B1 and yields again."
    )
    steps = [
        (0, "for loss\nin losses", style.RULE),
        (1, "F0, F1", _KINDS["F"]),
        (1, "receive\ndy", _LINK),
        (0, "loss\n.backward()", _KINDS["B"]),
        (1, "send\nx.grad", _LINK),
        (1, "W0", _KINDS["W"]),
        (1, "receive\ndy", _LINK),
        (0, "loss\n.backward()", _KINDS["B"]),
    ]
    title = "The executor pauses at each B, and the strategy runs the backward pass"
    subtitle = "The start of a step on a middle stage. Time runs from left to right"
    with canvas(title, subtitle, alt=alt, size=(8.6, 2.9)) as figure:
        (axes,) = figure.axes
        for at, (row, text, color) in enumerate(steps):
            drawing.box(axes, at, 1.4 * row, 0.94, 0.75, color, text, size=8.5)
        for at, ((row, _, _), (following, _, _)) in enumerate(pairwise(steps)):
            if row != following:
                start, end = (1.4, 0.75) if row else (0.75, 1.4)
                drawing.arrow(axes, (at + 0.7, start), (at + 1.24, end))
                drawing.label(axes, at + (0.62 if row else 1.32), 1.02, "yield" if row else "next")
        for row, name in enumerate(["strategy", "executor"]):
            drawing.row_label(axes, -0.1, 1.4 * row + 0.38, name)
        axes.plot([2, 2, 4.94, 4.94], [2.22, 2.35, 2.35, 2.22], color=style.MUTED, lw=1)
        drawing.label(axes, 3.47, 2.55, "the action B0", color=style.MUTED)
        drawing.hide_axes(axes, xlim=(-0.85, 8), ylim=(2.7, -0.05))
    return figure


def copies() -> Figure:
    """Draw, for each kind of weight and each dimension, whether ranks hold shards or copies."""
    alt = (
        "Along dp, all gradients are already summed. They are copies under DDP and shards under "
        "ZeRO. Along pp, only the tied embedding has copies, which hold different terms. Along "
        "tp, only the norm layers have copies, which hold different terms with sequence "
        "parallelism and are equal without it."
    )
    summed = "already summed:\ncopies (DDP) or shards (ZeRO)", style.GRID
    one_stage, shards = ("on one stage", style.GRID), ("shards", style.GRID)
    marked = style.tint(_KINDS["B"], 0.45)
    ends = "copies at both ends:\ndifferent terms", marked
    tokens = "copies: different terms only\nwith sequence parallelism", marked
    rows = {
        "tied embedding": [summed, ends, shards],
        "norm layers": [summed, one_stage, tokens],
        "other matrices": [summed, one_stage, shards],
    }
    title = "The gradients that the ranks hold after the strategy's reduction"
    with canvas(title, alt=alt, size=(8.4, 2.7)) as figure:
        (axes,) = figure.axes
        for y, (name, cells) in enumerate(rows.items()):
            drawing.row_label(axes, -0.04, y + 0.46, name)
            for x, (text, color) in enumerate(cells):
                drawing.box(axes, x, y, 0.98, 0.92, color, text)
        for x, axis in enumerate(["dp", "pp", "tp"]):
            drawing.column_label(axes, x + 0.49, -0.15, f"along {axis}", weight="bold")
        drawing.hide_axes(axes, xlim=(-0.55, 3), ylim=(3, -0.45))
    return figure


def overlap() -> Figure:
    """Draw the end of a step on one rank, with DDP's all-reduces, with and without W."""
    alt = (
        "Under 1F1B, three all-reduces start during the last backward pass, and only the last one "
        "is exposed. Under zero bubble, W3 follows the last B, and all three start after it."
    )
    rows = {
        "1F1B\ncount = m": ({"B2": 2, "F3": 1, "B3": 2}, 3 + 2 / 3),
        "zero bubble\ncount = None": ({"B2": 1, "F3": 1, "B3": 1, "W2": 1, "W3": 1}, 5),
    }
    title = "DDP can reduce a gradient only when it is complete"
    with canvas(title, "The end of a step on one rank", alt=alt, size=(8, 2.7)) as figure:
        (axes,) = figure.axes
        for row, (name, (actions, first)) in enumerate(rows.items()):
            x, y = 0, 1.5 * row
            for action, length in actions.items():
                drawing.box(axes, x, y, length, 0.6, _KINDS[action[0]], action, ec=style.PAPER)
                x += length
            for bucket in range(3):
                start = first + bucket * 2 / 3
                drawing.box(axes, start, y + 0.65, 2 / 3, 0.4, _LINK, ec=style.PAPER)
            drawing.row_label(axes, first - 0.08, y + 0.87, "all-reduces")
            drawing.row_label(axes, -0.1, y + 0.3, name)
        drawing.hide_axes(axes, xlim=(-1.2, 7.05), ylim=(2.65, -0.1))
    return figure
