from dataclasses import replace

from labsupport.framework import fsdp_units
from labsupport.labs.lab20_project_data_parallel import figures
from labsupport.model import Transformer
from labsupport.specs import TINY


def boxes(figure, name):
    """The smallest box around each text that starts with `name`, from the top down."""
    (axes,) = figure.axes
    found = []
    for text in (text for text in axes.texts if text.get_text().startswith(name)):
        around = [p.get_bbox() for p in axes.patches if p.get_bbox().contains(*text.get_position())]
        found.append(min(around, key=lambda box: box.width))
    return sorted(found, key=lambda box: box.y0)


def test_each_strategy_is_above_the_answers_that_it_uses():
    figure = figures.framework_parts()
    uses = {"Replicated": "BucketedDDP", "ShardedOptimizer": "zero1", "FullySharded": "Zero3Unit"}
    for strategy, answer in uses.items():
        (upper,), (lower,) = boxes(figure, strategy), boxes(figure, answer)
        assert upper.x0 == lower.x0 and upper.y1 < lower.y0


def test_a_backward_pass_comes_before_the_next_forward_pass():
    figure = figures.taking_turns(3)
    order = [f"{kind} {i}" for i in range(3) for kind in ("forward", "backward")]
    starts = [boxes(figure, name)[0].x0 for name in [*order, "code after", "update"]]
    assert starts == sorted(starts)


def test_the_all_reduces_overlap_only_when_the_count_is_known():
    figure = figures.when_to_reduce()
    early, late = boxes(figure, "all-reduces")
    last_pass = boxes(figure, "backward 1")[0]
    assert last_pass.x0 < early.x0 < last_pass.x1
    assert late.x0 >= boxes(figure, "late gradients")[0].x1


def test_the_units_are_numbered_and_nested_as_fsdp_units_plans_them():
    figure, plans = figures.nested_units(), fsdp_units(Transformer(replace(TINY, layers=1)))
    drawn = [boxes(figure, f"{number}:")[0] for number in range(1, len(plans) + 1)]
    for outer, outer_box in zip(plans, drawn, strict=True):
        for inner, box in zip(plans, drawn, strict=True):
            is_inside = outer_box.x0 <= box.x0 and box.x1 <= outer_box.x1
            assert is_inside == (inner.module in outer.module.modules())


def test_finish_comes_between_the_unscaling_and_the_update():
    figure = figures.optimizer_step()
    starts = [boxes(figure, name)[0].x0 for name in ("master.grad", "finish", "AdamW")]
    assert starts == sorted(starts)
