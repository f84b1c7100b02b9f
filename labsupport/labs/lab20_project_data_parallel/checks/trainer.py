"""Checks for `DataParallelTrainer`, and for the entry to the challenge."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from labsupport.checks import Result, Wrong, judges, run_cases
from labsupport.checks.composition import (
    CONFIG,
    TrainerCase,
    expect_single_device_result,
    refuse_course_trainers,
)
from labsupport.framework import Recipe
from labsupport.labs.lab20_project_data_parallel import answers
from labsupport.labs.lab20_project_data_parallel.challenge import CHALLENGE
from labsupport.model import IGNORE

ONE_LAYER = replace(CONFIG, layers=1)
_FLOAT16_SCALE = 65_536


@judges(answers.DataParallelTrainer)
def _data_parallel_trainer(answer: Any) -> str:
    refuse_course_trainers(answer)
    stages = [TrainerCase.of(ONE_LAYER, dp=2, zero=zero, tied=zero % 2 == 1) for zero in range(4)]
    expect_single_device_result(
        answer, [*stages, TrainerCase.of(ONE_LAYER, dp=3, zero=1, micro_batch=None)]
    )
    for result in run_cases(lambda case: _observe(answer, case), stages, [2]):
        _expect_layout(result)
        _expect_edge_cases(result)
    return "equals one device with DDP and ZeRO stages 1, 2 and 3, with accumulation and clipping"


def _observe(answer: Any, case: TrainerCase) -> dict[str, Any]:
    """Take a step on a batch with no valid token, and note the order of the passes."""
    model, recipe, passes = case.model(), Recipe(0.1, algorithm=torch.optim.SGD), []

    def note(_module: Any, _inputs: Any, logits: Tensor) -> None:
        passes.append(f"forward on {len(logits)} sequences")
        logits.register_hook(lambda _: passes.append("backward"))

    model.register_forward_hook(note)
    trainer, (tokens, targets) = answer(model, case.layout, recipe), case.batches()[0]
    returned = trainer.step(tokens, torch.full_like(targets, IGNORE))
    in_float16 = answer(case.model().half(), case.layout, recipe)
    return {
        "passes": passes,
        "returned": returned,
        "has layout": getattr(trainer, "layout", None) == case.layout,
        "scale": getattr(getattr(in_float16, "optimizer", None), "scale", None),
        "is sharded": trainer.strategy.is_sharded,
        "has weights": any(True for _ in model.parameters()),
    }


def _expect_layout(result: Result[TrainerCase]) -> None:
    layout, found = result.case.layout, result.values[0]
    if not found["has layout"]:
        raise Wrong("`self.layout` must be the layout that it was given", result)
    want = [f"forward on {layout.largest_pass} sequences", "backward"] * layout.micro_batches
    if found["passes"] != want:
        evidence = f"rank 0 ran: {', '.join(found['passes'])}\nit should run: {', '.join(want)}"
        hint = "Give the strategy a generator over this rank's micro-batches, and not a list."
        raise Wrong("it does not run one micro-batch at a time", result, evidence, hint)
    in_backward = [comm for comm in result.trace.comms(0) if comm.in_backward]
    stage = 3 if not found["has weights"] else 2 if in_backward else 1
    if (stage := stage if found["is sharded"] else 0) != layout.zero:
        hint = "Pass `layout.zero` to `make_strategy`."
        raise Wrong(f"the result is right, but it uses ZeRO stage {stage}", result, hint)
    if stage == 0 and not in_backward:
        hint = "Pass the number of micro-batches as `count`."
        raise Wrong("the all-reduces do not overlap with the last backward pass", result, hint)


def _expect_edge_cases(result: Result[TrainerCase]) -> None:
    found = result.values[0]
    if found["returned"] != (0, 0):
        evidence = f"it returned {found['returned']}"
        hint = "Do not divide by zero." if any(map(math.isnan, found["returned"])) else ""
        what = "a batch with no valid token must have a loss and a norm of 0"
        raise Wrong(what, result, evidence, hint)
    if found["scale"] != _FLOAT16_SCALE:
        evidence = f"`self.optimizer.scale` is {found['scale']}, and should be {_FLOAT16_SCALE}"
        hint = "Give the optimizer the model's dtype. The shards may have a wider one."
        raise Wrong("a float16 model has no loss scale", result, evidence, hint)


@judges(answers.data_parallel_entry)
def _data_parallel_entry(answer: Any) -> str:
    return CHALLENGE.verdict(answer)
