"""Checks for the executor that yields losses, and for the choice of a schedule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from labsupport.checks import Wrong, allow_only, expect_close, explaining, judges, random_tensor
from labsupport.checks.groups import Group, GroupResult, SubgroupCase, group_argument, run_in_groups
from labsupport.checks.registry import exercises
from labsupport.checks.trials import limit_traffic, peak_growth
from labsupport.labs.lab11_zero_bubble.answers import Postponed, SplitLinear
from labsupport.labs.lab21_project_3d import answers
from labsupport.schedules import B, F, Schedule, W, named_schedule
from labsupport.specs import Layout
from labsupport.trace.host_tensors import unwatched

SHAPE = (2, 16, 3)  # of a message between stages
MESSAGE_BYTES = 8 * 2 * 16 * 3

_HANG_HINT = (
    "Call `receive` before each action and `send` after it. The input's gradient exists only "
    "after the `yield`."
)
_GRADIENT_HINT = (
    "B(i) must yield a scalar whose backward pass has both terms: that of the received gradient, "
    "and that of the stage's own loss. Do not call `backward` yourself."
)
_W_HINT = (
    "After B(i), move the entries of `postponed` to a list of their own, and empty `postponed` in "
    "place. W(i) computes exactly those entries."
)


@dataclass(frozen=True)
class ExecutorCase(SubgroupCase):
    """One step of `m` micro-batches, through stages that each have one weight."""

    name: str
    m: int
    every_loss: bool = False

    @property
    def is_split(self) -> bool:
        return self.name not in ("gpipe", "1f1b")

    def schedule(self, p: int) -> Schedule:
        if self.name == "an unusual order":
            return [[F(1), F(2), F(0), B(2), B(0), W(0), B(1), W(1), W(2)]] * p
        return named_schedule(self.name, p, self.m)

    def forward(
        self, stage: int, p: int, linear: Callable[[Tensor], Tensor], i: int, x: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        y = linear(random_tensor(SHAPE, "x", i) if stage == 0 else x).tanh()  # type: ignore[arg-type]
        loss = y.square().mean() * (i + 1) if self.every_loss or stage == p - 1 else None
        return None if stage == p - 1 else y, loss

    def __str__(self) -> str:
        losses = "a loss on every stage" if self.every_loss else ""
        return self.describe(f"{self.name} with m = {self.m}", losses)


def _weight(stage: int) -> Tensor:
    return random_tensor((3, 3), "weight", stage).requires_grad_()


def _run_step(answer: Any, case: ExecutorCase, group: Group) -> list[tuple[str, Any]]:
    """Act as the strategy. Return each F and B, and the end, with the gradient at that moment."""
    dist.barrier(group)
    stage, p = dist.get_rank(group), dist.get_world_size(group)
    weight, events = _weight(stage), []
    postponed: Postponed = []

    def note(event: str) -> None:
        with unwatched():  # Keep numbers, because tensors would count as the answer's memory.
            events.append((event, [[0] * 3] * 3 if weight.grad is None else weight.grad.tolist()))

    def linear(x: Tensor) -> Tensor:
        return SplitLinear.apply(x, weight, postponed) if case.is_split else x @ weight.T

    def forward(i: int, x: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        note(f"F{i}")
        return case.forward(stage, p, linear, i, x)

    like = torch.zeros(SHAPE, dtype=torch.float64)
    losses = answer(case.schedule(p), forward, like, postponed, *group_argument(group))
    if not isinstance(losses, Iterator):
        raise TypeError("`run_schedule` must be a generator. Use `yield`.")
    for loss in losses:
        note("B")
        loss.backward()
    note("the end")
    return events


def _one_device(case: ExecutorCase, p: int) -> list[tuple[Tensor, ...]]:
    """Return the gradient of each stage's weight, for each micro-batch."""
    weights, gradients = [_weight(stage) for stage in range(p)], []
    for i in range(case.m):
        x, losses = None, []
        for stage, weight in enumerate(weights):
            x, loss = case.forward(stage, p, partial(torch.matmul, other=weight.T), i, x)
            losses += [] if loss is None else [loss]
        gradients.append(torch.autograd.grad(losses, weights))
    return gradients


def _judge_step(result: GroupResult[ExecutorCase]) -> None:
    case, p = result.case, len(result.members)
    schedule, terms = case.schedule(p), _one_device(case, p)
    allow_only(result.trace, ("send", "recv", "barrier"), result, "Use only the mailbox.")
    for stage, events in reversed(list(enumerate(result.member_values))):
        actions, ran = schedule[stage], [event for event, _ in events[:-1]]
        if ran != (want := [f"F{i}" if k == "F" else k for k, i, _ in actions if k != "W"]):
            evidence = f"it ran {' '.join(ran) or 'nothing'}, and should run {' '.join(want)}"
            hint = "Call `forward` once for each F, and yield once for each B."
            raise Wrong(f"stage {stage} does not follow its actions", result, evidence, hint)
        seen = (torch.tensor(gradient, dtype=torch.float64) for _, gradient in events)
        total = torch.zeros(3, 3, dtype=torch.float64)
        # The split cases run after the others have passed, so W is the likely cause there.
        hint = case.hint_or(_W_HINT if case.is_split else _GRADIENT_HINT)
        for action in [*actions, None]:
            if action is None or action.kind != "W":
                when = f"at the start of {action}" if action else "at the end"
                name = f"stage {stage}'s weight gradient {when}"
                expect_close(name, [next(seen)], total, result, hint=hint)
            if action and action.kind == ("W" if case.is_split else "B"):
                total = total + terms[action.micro_batch][stage]
    if any(comm.waited is None for comm in result.trace.comms() if comm.op == "send"):
        hint = "Call the mailbox's `close()` after the last action."
        raise Wrong("the gradients are right, but it never waits for its last send", result, hint)
    allowed = {
        rank: case.m * MESSAGE_BYTES * ((stage > 0) + (stage < p - 1))
        for stage, rank in enumerate(result.members)
    }
    hint = "Only one activation and one gradient cross a boundary for each micro-batch."
    limit_traffic(result, allowed, "a pipeline", hint)


def _expect_labels(result: GroupResult[ExecutorCase]) -> None:
    trace = result.trace
    hint = 'Put each action, with its `yield`, inside `with record_function(f"{kind}{i}")`.'
    for rank, actions in enumerate(result.case.schedule(result.ranks)):
        labels = [f"{kind}{i}" for kind, i, _ in actions]
        if [span.name for span in trace.spans(rank) if span.name in labels] != labels:
            raise Wrong("the results are right, but not every action has one label", "", hint)
        if not all(trace.within(label).flops(rank) for label in labels if rank or "B" not in label):
            raise Wrong("the results are right, but it computes outside the labels", "", hint)


@judges(answers.run_schedule)
def _run_schedule(answer: Callable[..., Any]) -> str:
    cases = [
        ExecutorCase("1f1b", 4),
        ExecutorCase("gpipe", 2, every_loss=True),
        ExecutorCase("an unusual order", 3, every_loss=True),
        ExecutorCase("zb-h1", 4),
        ExecutorCase("zb-h1", 9),
        ExecutorCase("zb-h2", 3, group=(0, 2)),
        ExecutorCase("1f1b", 2, group=(1,)),
    ]
    hints, results = {"Deadlock": _HANG_HINT, "must send a tensor": _HANG_HINT}, []
    for result in run_in_groups(partial(_run_step, answer), {3: cases}, hints, record="full"):
        with unwatched():
            _judge_step(result)
        results.append(result)
    few, many = results[3:5]
    for rank in range(3):
        low, high = peak_growth(few.trace, rank), peak_growth(many.trace, rank)
        if high > low + 3 * MESSAGE_BYTES:
            raise Wrong(
                f"the gradients are right, but rank {rank}'s memory grows with m",
                many,
                f"its peak is {high:,} bytes, but only {low:,} with m = {few.case.m}",
                "Remove a micro-batch's tensors from your dictionaries when you use them.",
            )
    _expect_labels(few)
    return (
        "gives the single-device gradients under five schedules, runs each W at its place, "
        "frees finished micro-batches, and is safe on NCCL"
    )


@judges(answers.make_schedule)
def _make_schedule(answer: Callable[..., Any]) -> str:
    def schedule(name: str, p: int, m: int) -> Any:
        return answer(Layout(dp=3, tp=2, pp=p, schedule=name, global_batch=6 * m, micro_batch=2))

    generators = {"gpipe": "gpipe", "1f1b": "one_f_one_b", "zb-h1": "zb_h1", "zb-h2": "zb_h2"}
    for name, generator in generators.items():
        hint = f"For {name!r}, call `{generator}_schedule` with `pp` and `micro_batches`."
        with explaining("", hint):
            exercises()[f"{generator}_schedule"].judge(partial(schedule, name))
    return "passes the checks of labs 10 and 11 under all four names"
