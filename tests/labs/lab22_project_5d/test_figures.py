from labs.lab08_tensor_parallel.drawing import arrows, boxes
from matplotlib.colors import to_hex

from labsupport.labs.lab22_project_5d import figures, zigzag_positions
from labsupport.labs.lab22_project_5d.checks.mesh import ranks_along
from labsupport.plots import style
from labsupport.specs import Layout


def labels_in_row(figure, y):
    return [box.label for box in sorted(boxes(figure)) if box.y == y]


def test_the_marked_ranks_are_the_groups_that_the_check_expects():
    figure, layout = figures.mesh_groups(), Layout(dp=4, ep=2, cp=2)
    for y, axes in enumerate([["cp"], ["ep"], ["dp", "cp"]], start=4):
        marked = [int(label) for label in labels_in_row(figure, y) if label]
        assert marked == ranks_along(layout, 0, *axes)


def test_only_the_core_of_attention_is_new():
    drawn = [box for box in boxes(figures.block_parts()) if box.y == 0]
    assert [box.label[:4] for box in drawn if box.color != to_hex(style.RULE)] == ["core"]


def test_each_router_gets_half_of_a_zigzag_row():
    drawn = sorted(box for box in boxes(figures.split_sequence()) if box.y > 0)
    for rank, tokens in enumerate(zigzag_positions(8, 2).view(4, 2).tolist()):
        assert [int(b.label) for b in drawn if b.color == to_hex(style.rank_color(rank))] == tokens


def test_experts_are_not_summed_along_ep_and_only_the_embedding_along_pp():
    rows = [labels_in_row(figures.gradient_path(), y) for y in range(4)]
    assert [row[1] == "sum" for row in rows] == [True, True, False, True]
    assert [row[3] == "sum" for row in rows] == [False, False, False, True]


def test_every_stage_has_a_loss_and_only_the_last_has_the_cross_entropy():
    losses = {a.label: b.label for a, b in arrows(figures.stage_losses()) if "balance" in b.label}
    assert {stage: "cross-entropy" in loss for stage, loss in losses.items()} == {
        "stage 0": False,
        "stage 1": False,
        "stage 2": True,
    }
