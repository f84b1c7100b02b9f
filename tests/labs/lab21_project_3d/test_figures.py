from labs.lab08_tensor_parallel.drawing import arrows, boxes

from labsupport.labs.lab21_project_3d import figures
from labsupport.schedules.catalogue import split_layers


def test_the_mesh_has_the_ranks_in_order_and_the_real_split_of_three_blocks():
    figure = figures.mesh()
    labels = [box.label for box in boxes(figure)]
    assert labels == [f"rank {r}\n({r // 4}, {r // 2 % 2}, {r % 2})" for r in range(8)]
    texts = " ".join(text.get_text() for text in figure.axes[0].texts)
    assert split_layers(3, 2) == [range(2), range(2, 3)] and "blocks 0 and 1" in texts


def test_control_passes_to_the_strategy_between_a_receive_and_a_send():
    steps = [(a.label.split()[0], b.label.split()[0]) for a, b in arrows(figures.generator())]
    assert steps == [("for", "F0,"), ("receive", "loss"), ("loss", "send"), ("receive", "loss")]


def test_only_the_tied_weight_and_the_norm_layers_have_different_terms():
    marked = [(box.x, box.y) for box in boxes(figures.copies()) if "different terms" in box.label]
    assert marked == [(1, 0), (2, 1)]  # the embedding along pp, and the norm layers along tp


def test_the_all_reduces_overlap_the_last_action_only_without_w():
    drawn = [patch.get_bbox() for patch in figures.overlap().axes[0].patches]
    (last_b, first), (last_w, late) = drawn[2:4], drawn[10:12]
    assert last_b.x0 < first.x0 < last_b.x1
    assert late.x0 == last_w.x1


def test_the_hooks_are_outside_the_module_and_the_linear_layers_inside():
    module, *steps = (patch.get_bbox() for patch in figures.hooks().axes[0].patches)
    assert [module.x0 < step.x0 < module.x1 for step in steps] == [False, True, True, True, False]
