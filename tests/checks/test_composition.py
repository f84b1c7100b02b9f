"""What a student is told when a composed trainer differs from one device."""

import math
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from labsupport.checks import Wrong
from labsupport.checks.composition import (
    CONFIG,
    TrainerCase,
    expect_single_device_result,
    refuse_course_trainers,
)
from labsupport.checks.one_device import StepComparison, StepRecord, rank_part, train_alone
from labsupport.framework import Recipe
from labsupport.labs.lab21_project_3d import answers
from labsupport.labs.lab21_project_3d.answers import Trainer3D, finish_gradients_3d
from labsupport.train import Trainer

SMALL = replace(CONFIG, layers=2)
SGD = Recipe(0.05, math.inf, torch.optim.SGD)


def verdict(new_trainer, **options):
    with pytest.raises(Wrong) as raised:
        expect_single_device_result(new_trainer, [TrainerCase.of(SMALL, **options)])
    return str(raised.value)


def test_a_failure_is_narrowed_to_the_options_that_cause_it():
    def forgets_the_tie(masters, mesh, layout, tied, max_norm):
        return finish_gradients_3d(masters, mesh, layout, False, max_norm)

    def trainer(*arguments):
        answers.finish_gradients_3d = forgets_the_tie  # on a rank, so it need not be undone
        return Trainer3D(*arguments)

    message = verdict(trainer, dp=2, pp=2, schedule="gpipe", tied=True)
    assert message.startswith("the gradient of embedding.weight is wrong on every rank (2 ranks")
    assert "each compute one term of a tied weight" in message
    assert "Smallest layout that fails: tied, pp=2. It works without any one" in message


def test_a_crash_in_every_layout_is_reported_on_one_rank():
    message = verdict(lambda *_: 1 / 0, dp=2, zero=1)
    assert "(1 rank, no parallelism)" in message and "ZeroDivisionError" in message
    assert message.endswith("It fails even on one rank, so start with that.")


@pytest.mark.full
def test_a_hang_is_narrowed_from_the_case_that_has_it():
    def hangs_with_zero(model, layout, recipe):
        if layout.zero and layout.dp > 1:
            dist.recv(torch.zeros(1), 1 - dist.get_rank())
        return Trainer3D(model, layout, recipe)

    cases = [TrainerCase.of(SMALL, dp=2), TrainerCase.of(SMALL, dp=2, zero=1, tied=True)]
    with pytest.raises(Wrong, match=r"(?s)Deadlock.*fails: dp=2, zero=1\."):
        expect_single_device_result(hangs_with_zero, cases)


@pytest.mark.full
def test_cases_that_fail_only_together_are_not_narrowed():
    earlier = []  # Each launch gets its own copy.

    def works_once(model, layout, recipe):
        if earlier:
            raise RuntimeError("a second trainer")
        earlier.append(layout)
        return Trainer3D(model, layout, recipe)

    cases = [TrainerCase.of(SMALL), TrainerCase.of(SMALL, tied=True)]
    with pytest.raises(Wrong, match="a second trainer") as raised:
        expect_single_device_result(works_once, cases)
    assert "Smallest" not in str(raised.value)


def test_only_valid_layouts_are_tried_and_the_cheapest_first():
    case = TrainerCase.of(dp=2, tp=2, sequence_parallel=True, zero=1)
    assert list(map(str, case.simpler())) == [
        "no parallelism",
        "tp=2, sequence_parallel, zero=1",
        "dp=2, tp=2, sequence_parallel",
        "dp=2, tp=2, zero=1",
    ]


@pytest.mark.parametrize("options", [{}, {"dp": 2, "tied": True}, {"experts": 4}])
def test_the_second_batch_has_a_norm_that_gets_clipped(options):
    case = TrainerCase.of(**options)
    first, second = train_alone(case.model(), case.batches(), SGD)
    assert second.norm > 1.5 * first.norm


def test_a_trainer_may_not_wrap_one_of_the_course():
    refuse_course_trainers(Trainer3D)
    for wrapped in (Trainer, Trainer3D):
        with pytest.raises(Wrong, match=f"uses the course's {wrapped.__name__}"):
            refuse_course_trainers(lambda *args, wrapped=wrapped: wrapped(*args))


def compare(options, factor=lambda name, rank: 1, clipped=False, change=lambda record: record):
    """Compare a step in which each rank's update of each weight is `factor` times the right one."""
    case = TrainerCase.of(SMALL, **options)
    recipe = SGD._replace(max_norm=0.01) if clipped else SGD
    (want,) = train_alone(case.model(), case.batches()[:1], recipe)
    got = []
    for rank in range(case.layout.world_size):
        before, after = (rank_part(x, case.config, case.layout, rank) for x in want[2:])
        after = {name: x + factor(name, rank) * (after[name] - x) for name, x in before.items()}
        got.append(change(StepRecord(want.loss, want.norm, before, after)))
    step = StepComparison(got, want, case.config, case.layout, case)
    step.expect_weights("before", "")
    step.expect_gradients(recipe)
    step.expect_numbers()


def halved(*parts):
    return lambda name, rank: 0.5 if any(part in name for part in parts) else 1


SP = {"tp": 2, "sequence_parallel": True}
EP = {"dp": 2, "ep": 2, "experts": 4}
CAUSES = {
    "averaged": ({"dp": 2}, halved(""), "head.weight.*2 times too small.*same factor"),
    "no update": ({}, lambda *_: 0, "no weight has changed"),
    "a W is lost": ({"schedule": "zb-h1"}, halved("head", "attention.", "mlp."), "postponed"),
    "split without W": ({}, lambda name, _: "norm" in name, "only if the schedule has W"),
    "norms not summed": (SP, halved("norm"), "of norm.weight.*replicated along tp"),
    "experts not summed": (SP | {"experts": 4}, halved("norm", "experts"), "replicated along tp"),
    "tie": ({"pp": 2, "tied": True}, halved("embedding"), "Every other weight.*tied weight"),
    "embedding": (SP, halved("embedding"), "gradients of all tokens"),
    "experts summed": (EP, halved("experts"), "Do not sum it there"),
    "copies along ep": (EP, halved("head", "attention", "norm"), "replicated along ep"),
    "router": ({"experts": 4}, halved("router", "attention"), "1.mlp.router.*load-balancing"),
    "one replica": ({"dp": 2}, lambda name, rank: rank + 1, "missing from the sum"),
    "between stages": ({"pp": 2}, halved("s.0.", "embedding"), "0.mlp.down.*one stage sends"),
}


@pytest.mark.parametrize(("options", "factor", "message"), CAUSES.values(), ids=CAUSES)
def test_the_pattern_of_wrong_gradients_gives_the_likely_cause(options, factor, message):
    compare(options)
    with pytest.raises(Wrong, match=f"(?s){message}"):
        compare(options, factor)


def test_a_factor_of_each_rank_s_own_in_a_clipped_step_points_to_clipping():
    with pytest.raises(Wrong, match="with the global norm"):
        compare({"pp": 2}, lambda name, rank: 2 + rank, clipped=True)


def test_a_missing_clip_is_named():
    case = TrainerCase.of(SMALL)
    (step,) = train_alone(case.model(), case.batches()[:1], SGD)
    with pytest.raises(Wrong, match="were not clipped"):
        compare({}, lambda *_: (step.norm + 1e-6) / 0.01, clipped=True)


def test_a_wrong_loss_points_to_the_forward_pass():
    with pytest.raises(Wrong, match="look at the forward pass first"):
        compare({}, halved("head"), change=lambda record: record._replace(loss=1.0))


def with_head(record):
    return record._replace(before=record.before | {"head.weight": torch.zeros(1)})


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, lambda r: r._replace(norm=2 * r.norm), "gradient norm is wrong.*exactly once"),
        ({}, lambda r: r._replace(loss=2 * r.loss), "the loss is wrong.*Count a term once"),
        ({}, lambda r: r._replace(loss=torch.tensor(r.loss)), "as two floats"),
        ({}, lambda r: r._replace(before={}), "no weight called embedding.weight"),
        ({"pp": 2}, with_head, "rank 0 holds head.weight"),
        ({"tied": True}, with_head, "no longer tied"),
    ],
)
def test_a_right_update_does_not_hide_another_fault(options, change, message):
    with pytest.raises(Wrong, match=f"(?s){message}"):
        compare(options, clipped=True, change=change)
