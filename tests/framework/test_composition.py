"""The labs' answers, joined by the projects' glue, train exactly as one device does."""

import math
import random
from dataclasses import replace
from itertools import product

import pytest
import torch
from framework.composing import assert_equal_one_device, build, covering_cases, train
from mutation.mutants import lab_of, table_of
from oracle import AWKWARD, CLIP, LR, STEPS, batch, one_device

from labsupport.course.framework.sources import read_modules
from labsupport.framework import check_layout
from labsupport.framework.layouts import SCHEDULE_NAMES
from labsupport.launch import current_device
from labsupport.specs import Layout, SpecError
from labsupport.train import Trainer
from labsupport.train.compose import plan_stages

full = pytest.mark.full


@pytest.mark.parametrize("ranks", [(1, 2), pytest.param((4, 8), marks=full)], ids=str)
def test_every_pair_of_options_equals_one_device(launch, ranks):
    assert_equal_one_device(launch, [c for c in covering_cases() if c[1].world_size in ranks])


@pytest.mark.parametrize(
    "options", [{"zero": 3}, pytest.param({"zero": 1, "schedule": "zb-h2"}, marks=full)], ids=str
)
def test_all_five_axes_on_sixteen_ranks(launch, options):
    degrees = dict.fromkeys(["dp", "ep", "pp", "cp", "tp"], 2)
    case = build(**degrees, **options, sequence_parallel=True, experts=4, tied=True, m=2)
    assert_equal_one_device(launch, [case])


@full
@pytest.mark.parametrize("ranks", [3, 4, 5, 6])
def test_every_choice_of_degrees_that_the_trainer_accepts(launch, ranks):
    """The other options are random. Stages are uneven, and may outnumber the micro-batches."""
    draw, cases = random.Random(ranks), []
    for dp, ep, pp, cp, tp in product(range(1, ranks + 1), repeat=5):
        if dp * pp * cp * tp != ranks or dp % ep or AWKWARD.kv_heads % tp:
            continue
        schedule = draw.choice(SCHEDULE_NAMES)
        options = {
            "zero": draw.randrange(2 if schedule.startswith("zb") else 4),
            "sequence_parallel": tp > 1 and draw.random() < 0.5,
            "experts": max(ep, 2) if ep > 1 or draw.random() < 0.3 else 0,
            "tied": draw.random() < 0.5,
            "m": draw.choice([1, 2, 3]) + (dp == 1),
        }
        degrees = {"dp": dp, "ep": ep, "pp": pp, "cp": cp, "tp": tp}
        case = build(**degrees, **options, schedule=schedule, layers=pp + 1, seq_len=2 * ranks)
        plan_stages(*case)
        cases.append(case)
    assert_equal_one_device(launch, cases)


# Together these use every exercise that the framework uses, and each with its hardest partners.
ALL_PARTS = [
    {"dp": 2, "pp": 2, "schedule": "gpipe", "zero": 3, "tied": True},
    {"dp": 2, "pp": 2, "schedule": "1f1b", "zero": 0, "tied": True},
    {"ep": 2, "pp": 2, "schedule": "zb-h1", "zero": 0, "experts": 4},
    {"tp": 2, "pp": 2, "schedule": "zb-h2", "zero": 1, "sequence_parallel": True, "tied": True},
    {"tp": 2, "cp": 2, "zero": 3, "sequence_parallel": True, "experts": 2, "tied": True},
    {"ep": 2, "cp": 2, "zero": 2, "experts": 4},
    {"dp": 2, "tp": 2, "zero": 1, "schedule": "zb-h1", "tied": True},
]


def used():
    """The exercises that `Trainer5D` uses, and that trainer itself."""
    return [name for module in read_modules(None, ["Trainer5D"]) for name in module.answers]


def alternatives(name):
    return table_of(lab_of(name), "alternatives")[name]


@pytest.mark.parametrize(
    ("index", "labs"),
    [
        (0, "lab"),
        # With the reference glue, which calls the earlier answers by name and so uses all of them.
        *(pytest.param(index, ("lab0", "lab1"), marks=full) for index in range(3)),
    ],
)
def test_differently_written_right_answers_compose(launch, index, labs):
    choices = {name: alternatives(name) for name in used() if lab_of(name).startswith(labs)}
    assert len(choices) >= 30
    assert max(map(len, choices.values())) <= 3, "Add an index above, so that each one is tried."
    others = {name: each[index % len(each)] for name, each in choices.items()}
    assert_equal_one_device(launch, [(*build(**case, m=2), others) for case in ALL_PARTS])


def test_16_bit_training_follows_the_trainer(launch):
    """Both keep fp32 master weights, and in float16 both skip the steps that overflow."""
    cases = [(torch.bfloat16, 0), (torch.bfloat16, 3), (torch.float16, 1), (torch.float16, 2)]

    def both(dtype, zero):
        config, layout = build(dp=2, zero=zero)
        trainer = Trainer(config, layout, current_device(), dtype=dtype, lr=LR, clip=CLIP)
        theirs = [trainer.step(*batch(config, 6, 8, step)) for step in range(STEPS)]
        return train(config, layout, dtype=dtype)[0], theirs

    exact = one_device(build(dp=2)[0], 6, 8)[0]
    for ours, theirs in launch(lambda: [both(*case) for case in cases], 2).values[0]:
        assert [math.isfinite(norm) for _, norm in ours] == [math.isfinite(n) for _, n in theirs]
        assert [loss for loss, _ in ours] == pytest.approx([loss for loss, _ in theirs], rel=2e-3)
        if all(math.isfinite(norm) for _, norm in ours):
            assert [loss for loss, _ in ours] == pytest.approx(exact, rel=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp": 2, "schedule": "zb-h1", "zero": 2}, "ZeRO stage 0 or 1, or the 1f1b"),
        ({"pp": 2, "schedule": "zb-h2", "zero": 3}, "ZeRO stage 0 or 1, or the 1f1b"),
        ({"pp": 2, "schedule": "interleaved"}, "Choose from: gpipe, 1f1b, zb-h1, zb-h2"),
        ({"recompute": "full"}, "no `recompute` option"),
        ({"pp": 3}, "only 2 layers"),
        ({"tp": 5}, "12 key-value heads"),
    ],
)
def test_what_the_framework_cannot_run_is_refused_without_ranks(options, message):
    with pytest.raises(SpecError, match=message):
        check_layout(AWKWARD, Layout(**options))


def test_a_capacity_factor_is_refused():
    with pytest.raises(SpecError, match="drops no tokens"):
        check_layout(replace(AWKWARD, experts=2, capacity_factor=1.0), Layout())
