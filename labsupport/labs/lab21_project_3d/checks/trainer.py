"""Checks for the 3D trainer, and for the entry to the challenge."""

import gc
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from labsupport.checks import Result, Wrong, judges, run_cases
from labsupport.checks.composition import (
    CONFIG,
    TrainerCase,
    expect_single_device_result,
    refuse_course_trainers,
)
from labsupport.framework import Recipe, is_zero_bubble
from labsupport.labs.lab21_project_3d import answers
from labsupport.labs.lab21_project_3d.challenge import CHALLENGE
from labsupport.model import IGNORE
from labsupport.trace import Trace

_ONE, _TWO = replace(CONFIG, layers=1), replace(CONFIG, layers=2)
_OVERLAPPED = TrainerCase.of(_TWO, dp=2, pp=2)
_FULLY_SHARDED = TrainerCase.of(_ONE, dp=2, tp=2, zero=3, micro_batch=None)
_SEQUENCE = TrainerCase.of(_TWO, pp=2, tp=2, sequence_parallel=True, schedule="gpipe", tied=True)
_CASES = [
    TrainerCase.of(pp=3, tied=True, global_batch=2, micro_batch=None),
    _OVERLAPPED,
    _FULLY_SHARDED,
    _SEQUENCE,
    TrainerCase.of(_TWO, dp=2, pp=2, schedule="zb-h2"),
    TrainerCase.of(pp=2, tp=2, global_batch=2),  # The stages have two blocks and one.
]


def _actions(trace: Trace, rank: int) -> str:
    """Return the kinds of the actions that `rank` ran, such as "FFBB"."""
    return "".join(span.name[0] for span in trace.spans(rank) if span.name[1:].isdigit())


def _expect_parallel(results: dict[TrainerCase, Result[TrainerCase]]) -> None:
    """Require the options that change the time and the memory, but not the result."""
    steps = {case: result.trace.within("step 2") for case, result in results.items()}
    for case, trace in steps.items():
        ran, m = _actions(trace, case.layout.world_size - 1), case.layout.micro_batches
        orders = {"gpipe": "F" * m + "B" * m, "1f1b": "FB" * m}
        is_split = ran.count("F") == ran.count("W") == m
        if not (is_split if is_zero_bubble(case.layout) else ran == orders[case.layout.schedule]):
            evidence = f"the last rank ran {ran or 'no actions'}, with m = {m}"
            hint = "Give `run_schedule` the schedule from `make_schedule`."
            raise Wrong("it does not follow the schedule", results[case], evidence, hint)
    comms = steps[_OVERLAPPED].comms(0)
    replicas = [comm for comm in comms if comm.group == (0, 2) and comm.op == "all_reduce"]
    if not any(comm.in_backward for comm in replicas):
        what = "the result is right, but DDP does not overlap the last backward pass"
        hint = "Give the strategy the number of losses, unless the schedule has W."
        raise Wrong(what, results[_OVERLAPPED], hint)
    for case, option, group in (
        (_FULLY_SHARDED, "zero", (0, 2)),
        (_SEQUENCE, "sequence_parallel", (0, 1)),
    ):
        if not any(c.group == group and c.op != "all_reduce" for c in steps[case].comms(0)):
            raise Wrong(f"the result is right, but it ignores `layout.{option}`", results[case])


def _expect_savings(answer: Any) -> None:
    """Take a step without valid targets. A rank must free the other stage, and do work in W."""

    def trial(case: TrainerCase) -> tuple[bool, bool, Any]:
        model = case.model()
        other = weakref.ref(model.blocks[1 - dist.get_rank()])
        trainer = answer(model, case.layout, Recipe(lr=0.01))
        del model
        if other():
            gc.collect()
        tokens, targets = case.batches()[0]
        returned = trainer.step(tokens, targets.fill_(IGNORE))
        return other() is None, getattr(trainer, "layout", None) == case.layout, returned

    case = TrainerCase.of(_TWO, pp=2, schedule="zb-h1", global_batch=2)
    (result,) = run_cases(trial, [case], [2], record="full")
    for rank, (is_freed, has_layout, returned) in enumerate(result.values):
        if returned != (0, 0):
            what = f"with no valid target, it returns {returned}"
            raise Wrong(what, result, "The loss and the norm are 0. Do not divide by 0.")
        if not has_layout:
            raise Wrong("it must keep its layout as `self.layout`")
        if not is_freed:
            what = f"the result is right, but rank {rank} keeps the other stage in memory"
            raise Wrong(what, result, "Keep the `Stage`, and no reference to `model`.")
        if "W" not in _actions(result.trace, rank) or not result.trace.within("W0").flops(rank):
            hint = "Under zero bubble, call `split_backward`, and give `run_schedule` its list."
            raise Wrong("the result is right, but W computes nothing", result, hint)


@judges(answers.Trainer3D)
def _trainer_3d(answer: Any) -> str:
    refuse_course_trainers(answer)
    results = expect_single_device_result(answer, _CASES)
    _expect_parallel({result.case: result for result in results})
    _expect_savings(answer)
    return (
        "equals one device under six layouts, keeps only its own stage, postpones W, and overlaps "
        "DDP's all-reduces with the last backward pass"
    )


@judges(answers.entry_3d)
def _entry_3d(answer: Callable[..., Any]) -> str:
    return CHALLENGE.verdict(answer)
