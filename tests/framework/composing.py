"""Training with the reference framework, or with other answers in it, against one device."""

import random
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations

import torch
from oracle import AWKWARD, CLIP, LR, STEPS, assert_same, batch, one_device

from labsupport.framework import Recipe, check_layout, gather_model
from labsupport.framework.layouts import SCHEDULE_NAMES
from labsupport.labs.lab22_project_5d import answers
from labsupport.launch import current_device
from labsupport.model import Transformer
from labsupport.specs import Layout, SpecError

# An axis and its own settings are one option, so that no setting is "covered" with its axis off.
OPTIONS = {
    "dp": [{}, {"dp": 2}],
    "zero": [{"zero": zero} for zero in range(4)],
    "tp": [{}, {"tp": 2}, {"tp": 2, "sequence_parallel": True}],
    "pp": [{}] + [{"pp": 2, "schedule": name} for name in SCHEDULE_NAMES],
    "cp": [{}, {"cp": 2}],
    "experts": [{}, {"experts": 2}, {"experts": 4, "ep": 2}],
    "tied": [{"tied": False}, {"tied": True}],
}


def build(*, m=3, layers=2, seq_len=8, **settings):
    """Return (config, layout), or raise SpecError. There are `m` micro-batches."""
    model = {name: settings.pop(name) for name in ("experts", "tied") if name in settings}
    dp = max(settings.pop("dp", 1), settings.get("ep", 1))
    layout = Layout(dp=dp, global_batch=m * dp, micro_batch=1, seq_len=seq_len, **settings)
    config = replace(AWKWARD, layers=layers, **model)
    check_layout(config, layout)
    return config, layout


def covering_cases():
    """Greedily, cases of up to 8 ranks until every valid pair of options has appeared."""
    draw, candidates = random.Random(0), []
    for _ in range(4000):
        choice = {name: draw.randrange(len(values)) for name, values in OPTIONS.items()}
        try:
            case = build(
                **{k: v for name, i in choice.items() for k, v in OPTIONS[name][i].items()}
            )
        except SpecError:
            continue
        if case[1].world_size <= 8:
            candidates.append((set(combinations(choice.items(), 2)), case))
    choices = [(name, i) for name, values in OPTIONS.items() for i in range(len(values))]
    wanted = {(a, b) for a, b in combinations(choices, 2) if a[0] != b[0]}
    wanted -= {(("zero", zero), ("pp", zero_bubble)) for zero in (2, 3) for zero_bubble in (3, 4)}
    chosen = []
    while wanted:
        pairs, case = max(candidates, key=lambda c: len(c[0] & wanted) / c[1][1].world_size ** 0.3)
        assert pairs & wanted, f"no layout has {wanted}"
        wanted -= pairs
        chosen.append(case)
    return chosen


@contextmanager
def using(others):
    """Make the labs' reference answers call `others`, a dictionary by exercise, in their place."""
    labs = [m for name, m in sys.modules.items() if name.startswith("labsupport.labs.")]
    replaced = [
        (module, name, vars(module)[name])
        for module in labs
        if module.__name__.endswith(".answers")
        for name in others.keys() & vars(module).keys()
    ]
    for module, name, _ in replaced:
        setattr(module, name, others[name])
    try:
        yield
    finally:
        for module, name, reference in replaced:
            setattr(module, name, reference)


def train(config, layout, others=None, dtype=torch.float64):
    """Run this on every rank. Returns each step's (loss, norm), and on rank 0 the weights."""
    with using(others or {}):
        model = Transformer(config).to(current_device(), dtype)
        trainer, steps = answers.Trainer5D(model, layout, Recipe(LR, CLIP)), []
        for step in range(STEPS):
            rows = batch(config, layout.global_batch, layout.seq_len, step)
            steps.append(trainer.step(*(x.to(current_device()) for x in rows)))
        full = gather_model(trainer.strategy, config, layout)
    return steps, full and {name: x.detach() for name, x in full.named_parameters()}


def assert_equal_one_device(launch, cases):
    """Train each (config, layout, ...), with one launch for each number of ranks."""
    assert cases
    for size in sorted({case[1].world_size for case in cases}):
        some = [case for case in cases if case[1].world_size == size]
        run = launch(lambda some=some: [train(*case) for case in some], size)
        for (config, layout, *_), by_rank in zip(some, zip(*run.values, strict=True), strict=True):
            losses, norms, _, weights = one_device(config, layout.global_batch, layout.seq_len)
            for steps, _ in by_rank:
                assert_same(steps, list(zip(losses, norms, strict=True)), label=layout)
            assert_same(by_rank[0][1], weights, label=layout)
