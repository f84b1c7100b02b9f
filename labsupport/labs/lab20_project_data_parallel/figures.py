"""Diagrams of the framework: its parts, a step's control flow, its FSDP units and its optimizer."""

from itertools import pairwise

from labsupport.plots import drawing, style
from labsupport.plots.figure import Figure, canvas

_WRITTEN_HERE = style.tint(style.rank_color(0), 0.3)
_EARLIER = style.tint(style.rank_color(2), 0.3)
_GIVEN = style.GRID
_FORWARD, _BACKWARD, _UPDATE, _SENT = (
    style.ACTION_COLORS[action] for action in ("forward", "backward", "optimizer", "communication")
)


def framework_parts() -> Figure:
    """Draw which part of the framework uses which, from the trainer down to the earlier answers."""
    alt = (
        "DataParallelTrainer uses the given optimizer, and calls make_strategy, which returns one "
        "of three strategies. Replicated uses BucketedDDP, ShardedOptimizer uses zero1_step and "
        "zero2_step, and FullySharded uses Zero3Unit and prefetch."
    )
    strategies = {
        "Replicated": ("DDP", "BucketedDDP\naverage_gradients"),
        "ShardedOptimizer": ("stages 1 and 2", "zero1_step\nzero2_step"),
        "FullySharded": ("stage 3", "Zero3Unit\nprefetch"),
    }
    title = "One trainer works with any of three strategies"
    with canvas(title, "An arrow means “uses”", alt=alt, size=(8, 3.7)) as figure:
        (axes,) = figure.axes
        drawing.box(axes, 3, 0, 2.4, 0.6, _WRITTEN_HERE, "DataParallelTrainer")
        drawing.box(axes, 6, 0, 2.4, 0.6, _GIVEN, "MixedPrecisionOptimizer")
        drawing.box(axes, 0, 0, 2.4, 0.6, _EARLIER, "deal_batch\nclip_sharded_gradients")
        drawing.box(axes, 3, 1, 2.4, 0.5, _WRITTEN_HERE, "make_strategy")
        for start, end in (((5.4, 0.3), (6, 0.3)), ((3, 0.3), (2.4, 0.3)), ((4.2, 0.6), (4.2, 1))):
            drawing.arrow(axes, start, end)
        for column, (name, (technique, answers)) in enumerate(strategies.items()):
            left, centre = 3 * column, 3 * column + 1.2
            drawing.box(axes, left, 2, 2.4, 0.6, _WRITTEN_HERE, f"{name}\n({technique})")
            drawing.box(axes, left, 3, 2.4, 0.6, _EARLIER, answers)
            drawing.arrow(axes, (3.4 + 0.8 * column, 1.5), (centre, 2))
            drawing.arrow(axes, (centre, 2.6), (centre, 3))
        drawing.hide_axes(axes, xlim=(-0.1, 8.5), ylim=(3.7, -0.1))
        figure.legend({"this project": _WRITTEN_HERE, "labs 04 to 06": _EARLIER, "given": _GIVEN})
    return figure


def taking_turns(micro_batches: int = 2) -> Figure:
    """Draw how control passes between a generator of losses and the strategy that consumes it."""
    alt = (
        "The trainer's generator runs a forward pass and yields its loss. The strategy runs the "
        "backward pass, and asks for the next loss. After the last one, the generator finishes, "
        "and the strategy calls the optimizer."
    )
    turns = []  # the row, the text and colour of the box, and the label of the arrow after it
    for index in range(micro_batches):
        turns += [(0, f"forward {index}", _FORWARD, "yield loss")]
        turns += [(1, f"backward {index}", _BACKWARD, "next")]
    turns += [(0, "code after\nthe last yield", _GIVEN, "end"), (1, "update", _UPDATE, "")]
    title = "The generator and the strategy take turns"
    with canvas(title, "Time runs from left to right", alt=alt, size=(8.5, 2.4)) as figure:
        (axes,) = figure.axes
        for left, (row, text, color, message) in enumerate(turns):
            drawing.box(axes, left, 1.3 * row, 0.85, 0.65, color, text, size=8.5)
            if message:
                edges = (0.65, 1.3)
                drawing.arrow(axes, (left + 0.75, edges[row]), (left + 1.1, edges[1 - row]))
                drawing.row_label(axes, left + 0.8, 0.97, message, size=8.5)
        for row, name in enumerate(("the trainer's\ngenerator", "strategy.step")):
            drawing.row_label(axes, -0.1, 1.3 * row + 0.33, name, color=style.INK)
        drawing.hide_axes(axes, xlim=(-0.9, len(turns)), ylim=(2.05, -0.1))
    return figure


def when_to_reduce() -> Figure:
    """Draw a DDP step of two micro-batches, with `count` given and with `count=None`."""
    alt = (
        "With count=2, the buckets are all-reduced during the second backward pass. With "
        "count=None, the generator adds more gradients after that pass, and the all-reduce starts "
        "only when it has ended."
    )
    passes = [("forward 0", 0, 1.2, _FORWARD), ("backward 0", 1.2, 2, _BACKWARD)]
    passes += [("forward 1", 3.2, 1.2, _FORWARD), ("backward 1", 4.4, 2, _BACKWARD)]
    late = ("late gradients", 6.4, 1.6, style.ACTION_COLORS["weight gradient"])
    rows = {"count=2": (passes, 4.9), "count=None": ([*passes, late], 8)}
    title = "DDP can overlap only if it knows which backward pass completes the gradients"
    with canvas(title, "Time runs from left to right", alt=alt, size=(8.5, 2.6)) as figure:
        (axes,) = figure.axes
        for row, (name, (work, first_sent)) in enumerate(rows.items()):
            top, update = 1.5 * row, ("update", first_sent + 2, 1, _UPDATE)
            for text, left, width, color in [*work, update]:
                drawing.box(axes, left, top, width, 0.55, color, text, size=8.5, ec=style.PAPER)
            drawing.box(axes, first_sent, top + 0.6, 2, 0.5, _SENT, "all-reduces", size=8.5)
            drawing.row_label(axes, -0.15, top + 0.28, name, color=style.INK)
        drawing.hide_axes(axes, xlim=(-1.5, 11.1), ylim=(2.7, -0.1))
    return figure


def nested_units() -> Figure:
    """Draw the FSDP units of a model with one block, numbered in the order of `fsdp_units`."""
    alt = (
        "Five nested units. Attention is unit 1 and the MLP is unit 2. The block around them is "
        "unit 3, and takes only its two norms. The final norm is unit 4. The model is unit 5, and "
        "takes the embedding and the output layer."
    )
    layer, other = style.MEMORY_COLORS["parameters"], _WRITTEN_HERE
    title = "An outer unit takes the weights that its inner units have left"
    subtitle = "The units of a model with one block, numbered in the order of their creation"
    with canvas(title, subtitle, alt=alt, size=(8.5, 2.6)) as figure:
        (axes,) = figure.axes
        for text, left, top, width, height in (
            ("5: the model", 0, 0, 10.6, 2.2),
            ("3: the block", 1.6, 0.45, 6.3, 1.55),
        ):
            drawing.box(axes, left, top, width, height, other, ec=style.INK, lw=0.8)
            drawing.label(axes, left + 0.1, top + 0.23, text, ha="left")
        for text, left, width, color in (
            ("1: attention", 2.9, 1.8, layer),
            ("2: MLP", 5.9, 1.8, layer),
            ("4: final\nnorm", 8.15, 1.1, other),
        ):
            drawing.box(axes, left, 1, width, 0.8, color, text, ec=style.INK, lw=0.8)
        for text, x in (("embedding", 0.8), ("norm", 2.25), ("norm", 5.3), ("output\nlayer", 9.9)):
            drawing.label(axes, x, 1.4, text, style="italic")
        drawing.hide_axes(axes, xlim=(-0.1, 10.7), ylim=(2.3, -0.1))
        figure.legend({"is_layer: prefetched": layer, "other units": other})
    return figure


def optimizer_step() -> Figure:
    """Draw the four things that `MixedPrecisionOptimizer.step` does."""
    alt = (
        "The optimizer gives each master weight its shard's gradient, divided by the loss scale. "
        "It calls your finish function, which clips and returns the norm. If the norm is finite, "
        "it updates the master weights and copies them into the shards."
    )
    steps = {
        "master.grad =\nshard.grad / scale": _GIVEN,
        "finish(masters)\nclips, and returns\nthe global norm": _WRITTEN_HERE,
        "AdamW updates\nthe masters": _GIVEN,
        "the masters are copied\ninto the shards": _GIVEN,
    }
    title = "optimizer.step() calls your function before it updates"
    with canvas(title, alt=alt, size=(8.5, 1.8)) as figure:
        (axes,) = figure.axes
        lefts = [2.5 * index for index in range(len(steps))]
        for left, (text, color) in zip(lefts, steps.items(), strict=True):
            drawing.box(axes, left, 0, 2.05, 1, color, text)
        for left, following in pairwise(lefts):
            drawing.arrow(axes, (left + 2.05, 0.5), (following, 0.5))
        axes.plot([5, 9.55], [1.15, 1.15], color=style.MUTED, lw=1)
        drawing.column_label(axes, 7.3, 1.45, "skipped if the norm is infinite or NaN")
        drawing.hide_axes(axes, xlim=(-0.1, 9.7), ylim=(1.55, -0.1))
    return figure
