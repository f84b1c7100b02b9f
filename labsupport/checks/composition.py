"""Checking a trainer under many layouts, and narrowing a failure down to the smallest of them."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from labsupport.checks.models import randomised
from labsupport.checks.one_device import StepComparison, StepRecord, record_step, train_alone
from labsupport.checks.reference_use import reachable
from labsupport.checks.trials import TIMEOUT_SECONDS, Result, run_cases, run_quietly
from labsupport.checks.verdict import Wrong
from labsupport.framework import Recipe, check_layout
from labsupport.model.decoder import IGNORE, Transformer, seeded
from labsupport.specs import Layout, ModelConfig, SpecError
from labsupport.trace.host_tensors import unwatched

NewTrainer = Callable[[Transformer, Layout, Recipe], Any]

# Two ranks divide neither the vocabulary, the MLP nor the layers.
CONFIG = ModelConfig(vocab=11, width=6, layers=3, heads=4, kv_heads=2, head_dim=4, mlp_width=5)
_DEGREES = {"ep": 1, "cp": 1, "tp": 1, "pp": 1, "dp": 1}
_DEFAULTS: dict[str, Any] = {"zero": 0, "schedule": "1f1b", "sequence_parallel": False} | _DEGREES
_FEATURES: dict[str, Any] = {"tied": False, "experts": 0}


@dataclass(frozen=True)
class TrainerCase:
    """A layout and a model to train under it. Create one with `of`."""

    layout: Layout
    config: ModelConfig

    @classmethod
    def of(cls, config: ModelConfig = CONFIG, **options: Any) -> "TrainerCase":
        """Build a case from fields of `Layout` and the model's `tied` and `experts`.

        By default each replica gets two micro-batches of two sequences.
        """
        features = {name: options.pop(name) for name in _FEATURES if name in options}
        batch = {"global_batch": 4 * options.get("dp", 1), "micro_batch": 2, "seq_len": 8}
        config = replace(config, balance_weight=0.5, **features)
        return cls(Layout(**batch | options), config)

    @property
    def options(self) -> dict[str, Any]:
        """The settings that differ from those of a plain model on one device."""
        found = {name: getattr(self.layout, name) for name in _DEFAULTS}
        found |= {name: getattr(self.config, name) for name in _FEATURES}
        return {name: x for name, x in found.items() if x != (_DEFAULTS | _FEATURES)[name]}

    def simpler(self) -> Iterator["TrainerCase"]:
        """Yield the valid cases that have no options or one option less, the cheapest first."""
        removals = [[name] for name in sorted(self.options, key=lambda name: name not in _DEGREES)]
        if len(removals) > 1:
            removals.insert(0, list(self.options))
        for names in removals:
            with suppress(SpecError):
                layout = replace(self.layout, **{n: x for n, x in _DEFAULTS.items() if n in names})
                config = replace(self.config, **{n: x for n, x in _FEATURES.items() if n in names})
                check_layout(config, layout)
                yield TrainerCase(layout, config)

    def model(self) -> Transformer:
        """Return the model in float64, with the same random weights in every process."""
        return randomised(Transformer(self.config), "composition")

    def batches(self) -> list[tuple[Tensor, Tensor]]:
        """Return two batches with padding. The second has one valid token, so its norm is large."""
        shape = 2, 2, self.layout.global_batch, self.layout.seq_len
        tokens, targets = torch.randint(self.config.vocab, shape, generator=seeded("composition"))
        targets[0, 0, 3:] = IGNORE
        targets[1].view(-1)[:-1] = IGNORE
        return list(zip(tokens, targets, strict=True))

    def __str__(self) -> str:
        named = (name if x is True else f"{name}={x!r}" for name, x in self.options.items())
        return ", ".join(reversed(list(named))) or "no parallelism"


def expect_single_device_result(
    new_trainer: NewTrainer, cases: Sequence[TrainerCase], *, record: str = "comm"
) -> list[Result[TrainerCase]]:
    """Raise `Wrong` unless `new_trainer(model, layout, recipe)` trains as one device does.

    Each case takes two steps, of which only the second is clipped. If one fails, its options are
    removed one at a time for as long as it still fails, and the message describes what remains.
    In the results' traces, the steps are the spans "step 1" and "step 2".
    """
    results: list[Result[TrainerCase]] = []
    ordered = sorted(cases, key=lambda case: (case.layout.world_size, len(case.options)))
    for size, same_size in groupby(ordered, key=lambda case: case.layout.world_size):
        pending, start = list(same_size), time.monotonic()
        try:
            for result in run_cases(
                _trial(new_trainer, pending), pending[:], [size], record=record
            ):
                _compare(result)
                results.append(result)
                pending.pop(0)
        except Wrong as wrong:
            # The cases may fail only together. And after a timeout, each attempt would be as slow.
            if not pending or time.monotonic() - start > TIMEOUT_SECONDS:
                raise
            passed = {result.case for result in results}
            raise _narrowed(new_trainer, pending[0], wrong, passed) from None
    return results


def _narrowed(
    new_trainer: NewTrainer, case: TrainerCase, wrong: Wrong, passed: set[TrainerCase]
) -> Wrong:
    """Return the verdict on a smallest case that fails. `passed` has the cases known to work."""
    for simpler in case.simpler():
        if simpler not in passed:
            trial, size = _trial(new_trainer, [simpler]), simpler.layout.world_size
            try:
                _compare(*run_quietly(trial, [simpler], size, "cpu"))
            except Wrong as still_wrong:
                return _narrowed(new_trainer, simpler, still_wrong, passed)
            passed.add(simpler)
    if not case.options:
        return Wrong(str(wrong), "", "It fails even on one rank, so start with that.")
    which = "that option" if len(case.options) == 1 else "any one of these options"
    return Wrong(str(wrong), "", f"Smallest layout that fails: {case}. It works without {which}.")


def _trial(
    new_trainer: NewTrainer, cases: Sequence[TrainerCase]
) -> Callable[[TrainerCase], list[StepRecord]]:
    with unwatched():
        recipes = {case: _alone(case)[0] for case in cases}

    def trial(case: TrainerCase) -> list[StepRecord]:
        trainer = new_trainer(case.model(), case.layout, recipes[case])
        first, second = case.batches()
        record = record_step(trainer, *first, "step 1")
        return [record, record_step(trainer, *second, "step 2", before=record.after)]

    return trial


def _compare(result: Result[TrainerCase]) -> None:
    case, (recipe, want) = result.case, _alone(result.case)
    for index, got in enumerate(zip(*result.values, strict=True)):
        label = f"{result}, step {index + 1}"
        step = StepComparison(got, want[index], case.config, case.layout, label)
        with unwatched():
            if not index:  # The second step starts from the weights that the first has checked.
                step.expect_weights("before", "Check which part of the model each rank keeps.")
            step.expect_gradients(recipe)
            step.expect_numbers()


@cache
def _alone(case: TrainerCase) -> tuple[Recipe, list[StepRecord]]:
    """Return a recipe that clips only the second step, and its result on one device."""
    # The weights' change under plain SGD shows the gradients, however they were sharded.
    recipe = Recipe(0.05, math.inf, torch.optim.SGD, loss_scale=4)
    (first,) = train_alone(case.model(), case.batches()[:1], recipe)
    recipe = recipe._replace(max_norm=1.1 * first.norm)
    return recipe, train_alone(case.model(), case.batches(), recipe)


def refuse_course_trainers(answer: Any) -> None:
    """Raise `Wrong` if `answer` uses the course's `Trainer`, or another project's reference."""
    for used in reachable(answer):
        is_ours = isinstance(used, type) and used.__module__.startswith("labsupport.")
        if is_ours and used is not answer and re.fullmatch(r"Trainer(\dD)?", used.__name__):
            hint = "Build the trainer from your own answers."
            raise Wrong(f"it uses the course's {used.__name__}", "", hint)
