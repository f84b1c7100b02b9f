"""Diagrams of the five-dimensional trainer: its mesh, its layers, its losses and its gradients."""

from labsupport.labs.lab14_composition.answers import gradient_axes
from labsupport.labs.lab14_composition.mesh import coordinates
from labsupport.plots import drawing, style
from labsupport.plots.figure import Figure, canvas

_NEW, _OLD = style.ACTION_COLORS["communication"], style.RULE
_SUM = style.ACTION_COLORS["backward"]


def mesh_groups() -> Figure:
    """Draw the coordinates of eight ranks with dp, ep and cp, and the groups of rank 0."""
    alt = (
        "Eight ranks with dp, ep and cp coordinates of 0 or 1. Rank 0's cp group is ranks 0 and 1, "
        "its ep group is ranks 0 and 2, and its replicas are ranks 0, 1, 4 and 5, which hold the "
        "same experts."
    )
    title = "Layout(dp=4, ep=2, cp=2) is a mesh of dp 2 × ep 2 × cp 2"
    sizes = {"dp": 2, "ep": 2, "cp": 2}
    groups = {"mesh.cp": ["cp"], "mesh.ep": ["ep"], "mesh.replicas": ["dp", "cp"]}
    with canvas(
        title, "The bottom rows mark the groups of rank 0", alt=alt, size=(8, 3.3)
    ) as figure:
        (axes,) = figure.axes
        for rank in range(8):
            at = coordinates(rank, sizes)
            drawing.box(axes, rank, 0, 0.94, 0.85, style.rank_color(rank), f"rank {rank}")
            facts = [
                f"({at['dp']}, {at['ep']}, {at['cp']})",
                f"quarter {2 * at['dp'] + at['ep']}",
                ["0 and 1", "2 and 3"][at["ep"]],
            ]
            for row, text in enumerate(facts, start=1):
                drawing.label(axes, rank + 0.47, row + 0.42, text)
            for row, along in enumerate(groups.values(), start=4):
                is_member = not any(at[axis] for axis in sizes if axis not in along)
                color, text = (style.INK, str(rank)) if is_member else (style.GRID, "")
                drawing.box(axes, rank, row, 0.94, 0.85, color, text)
        for row, name in enumerate(["(dp, ep, cp)", "batch", "experts", *groups], start=1):
            drawing.row_label(axes, -0.12, row + 0.42, name)
        drawing.hide_axes(axes, xlim=(-1.35, 8), ylim=(6.9, -0.05))
    return figure


def block_parts() -> Figure:
    """Draw the two branches of a block, and mark the parts that this project replaces."""
    alt = (
        "The attention branch is a norm, a gather along tp, the qkv projections with RoPE, the "
        "core, the output projection and a scatter along tp. Only the core is replaced, by ring "
        "attention along cp. The expert branch is a norm, the router, dispatch along ep, the local "
        "experts and combine along ep. All but its norm are replaced by ParallelExperts."
    )
    branches = {
        "attention": ["norm", "gather\nalong tp", "qkv,\nRoPE", "core: ring\nalong cp", "out"],
        "mlp": ["norm", "router", "dispatch\nalong ep", "local\nexperts", "combine\nalong ep"],
    }
    branches["attention"].append("scatter\nalong tp")
    title = "Each kind of parallelism changes a different part of a block"
    with canvas(title, alt=alt, size=(8, 2.5)) as figure:
        (axes,) = figure.axes
        for row, (name, steps) in enumerate(branches.items()):
            drawing.row_label(axes, -0.1, 1.2 * row + 0.4, name)
            for index, text in enumerate(steps):
                is_new = text.startswith("core") or (name == "mlp" and index > 0)
                drawing.box(axes, 1.3 * index, 1.2 * row, 1, 0.8, _NEW if is_new else _OLD, text)
                if index:
                    y = 1.2 * row + 0.4
                    drawing.arrow(axes, (1.3 * index - 0.3, y), (1.3 * index, y), gap=0)
        drawing.hide_axes(axes, xlim=(-0.9, 7.55), ylim=(2.05, -0.05))
        figure.legend({"as in project 21, with sequence parallelism": _OLD, "new": _NEW})
    return figure


def split_sequence() -> Figure:
    """Draw which of four ranks routes each token of a sequence, under cp and then tp."""
    alt = (
        "A sequence of eight tokens. The zigzag split gives tokens 0, 1, 6 and 7 to ranks 0 and 1, "
        "and tokens 2 to 5 to ranks 2 and 3. Sequence parallelism halves each part, so the routers "
        "of ranks 0, 1, 2 and 3 see tokens 0 and 1, 6 and 7, 2 and 3, and 4 and 5."
    )
    title = "Each router sees a quarter of the sequence"
    with canvas(
        title, "With cp = 2, tp = 2 and sequence parallelism", alt=alt, size=(8, 2.7)
    ) as figure:
        (axes,) = figure.axes
        for slot, token in enumerate([0, 1, 6, 7, 2, 3, 4, 5]):
            rank, color = slot // 2, style.rank_color(slot // 2)
            drawing.box(axes, 0.75 + token, 0, 0.94, 0.6, color, str(token))
            drawing.box(axes, slot + 0.5 * rank, 1.7, 0.94, 0.6, color, str(token))
            if slot % 2:
                middle = slot + 0.5 * rank - 0.03
                drawing.arrow(axes, (token + 0.72, 0.6), (middle, 1.7))
                text = f"rank {rank}: cp = {rank // 2}, tp = {rank % 2}"
                drawing.column_label(axes, middle, 2.65, text)
        drawing.row_label(axes, -0.15, 0.3, "positions")
        drawing.row_label(axes, -0.15, 2, "router's\ninput")
        drawing.hide_axes(axes, xlim=(-1.2, 9.6), ylim=(2.8, -0.05))
    return figure


def gradient_path() -> Figure:
    """Draw what happens to each kind of gradient along each dimension of the mesh."""
    alt = (
        "The strategy sums every gradient along dp and cp. Along ep, finish_gradients_5d sums all "
        "but the experts. Along tp, with sequence parallelism, it sums norms, routers and experts, "
        "while the other matrices are shards. Along pp, it sums only a tied embedding."
    )
    weights = {
        "attention, dense MLP": "blocks.0.attention.out.weight",
        "norm, router": "blocks.0.mlp.router.weight",
        "expert": "blocks.0.mlp.experts.0.down.weight",
        "tied embedding": "embedding.weight",
    }
    otherwise = {"ep": "on one rank", "tp": "shards", "pp": "on one stage"}
    title = "The strategy sums along dp and cp, and you finish the other dimensions"
    with canvas(title, "With sequence parallelism", alt=alt, size=(7.5, 3)) as figure:
        (axes,) = figure.axes
        for column, axis in enumerate(["dp", "ep", "tp", "pp"]):
            drawing.column_label(axes, column + 0.48, -0.2, axis if column else "dp and cp")
            for row, name in enumerate(weights.values()):
                if axis in gradient_axes(name, sequence_parallel=True, tied=True):
                    color, text = _SUM if column else _NEW, "sum"
                else:
                    color, text = style.GRID, otherwise[axis]
                drawing.box(axes, column, row, 0.96, 0.88, color, text)
        for row, kind in enumerate(weights):
            drawing.row_label(axes, -0.06, row + 0.44, kind)
        drawing.hide_axes(axes, xlim=(-1.1, 4), ylim=(3.95, -0.6))
        figure.legend({"by the strategy": _NEW, "by finish_gradients_5d": _SUM})
    return figure


def stage_losses() -> Figure:
    """Draw a pipeline of three stages, each of which has a loss of its own."""
    alt = (
        "Three stages pass activations to the right. Each stage has the load-balancing terms of "
        "its own blocks as its loss, and the last stage also has the cross-entropy."
    )
    with canvas("With experts, every stage has a loss", alt=alt, size=(7, 2.1)) as figure:
        (axes,) = figure.axes
        for stage in range(3):
            x, loss = 2.5 * stage, "its blocks' balance terms"
            drawing.box(axes, x, 0, 2, 0.6, style.rank_color(stage), f"stage {stage}")
            loss += "\n+ cross-entropy" if stage == 2 else ""
            drawing.box(axes, x, 1.1, 2, 0.7, style.GRID, loss)
            drawing.arrow(axes, (x + 1, 0.6), (x + 1, 1.1))
            if stage:
                drawing.arrow(axes, (x - 0.5, 0.3), (x, 0.3))
        drawing.row_label(axes, -0.1, 1.45, "loss")
        drawing.hide_axes(axes, xlim=(-0.5, 7.05), ylim=(1.85, -0.05))
    return figure
