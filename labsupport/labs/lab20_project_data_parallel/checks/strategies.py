"""Checks for the three strategies and `make_strategy`: results, promises and communication."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from labsupport.checks import Wrong, judges
from labsupport.checks.groups import Group, GroupResult, group_argument, run_in_groups
from labsupport.checks.models import expect_named, scaled
from labsupport.labs.lab20_project_data_parallel import answers
from labsupport.labs.lab20_project_data_parallel.checks.steps import (
    LAYERS,
    MICRO_BATCHES,
    STEPS,
    NewStrategy,
    StrategyCase,
    StrategyStep,
    observe,
    on_one_device,
    shards_of,
)
from labsupport.trace.host_tensors import unwatched

Run = GroupResult[StrategyCase]
RANKS, SUBGROUP = 3, (1, 2)

_WHOLE_WEIGHTS = "`shards` maps each name in `model.named_parameters()` to that weight."
_CHUNKS = "`shards` maps each name in `model.named_parameters()` to that weight's master chunk."
_UNITS = "`shards` maps `plan.names[0]` to the unit's shard, for each plan of `fsdp_units(model)`."
_SHARDS = (_WHOLE_WEIGHTS, _CHUNKS, _CHUNKS, _UNITS)
_PREFETCH = "Prefetch only the units whose plan has `is_layer`, in forward order."
_LATE = (
    "With count=None, the iterator adds to the gradients after its last loss. Reduce them only "
    "when it has ended."
)


@judges(answers.Replicated)
def _replicated(answer: Callable[..., Any]) -> str:
    _examine(lambda model, _, group: answer(model, *group_argument(group)), _cases(0))
    return "matches a single device, keeps the protocol's promises, and overlaps its all-reduces"


@judges(answers.ShardedOptimizer)
def _sharded_optimizer(answer: Callable[..., Any]) -> str:
    def new_strategy(model: nn.Module, zero: int, group: Group) -> Any:
        return answer(model) if zero == 1 and group is None else answer(model, group, zero)

    _examine(new_strategy, [*_cases(1), *_cases(2)])
    return "matches a single device at stages 1 and 2, and keeps the protocol's promises"


@judges(answers.FullySharded)
def _fully_sharded(answer: Callable[..., Any]) -> str:
    _examine(lambda model, _, group: answer(model, *group_argument(group)), _cases(3))
    return "matches a single device, keeps the protocol's promises, reshards and prefetches"


@judges(answers.make_strategy)
def _make_strategy(answer: Callable[..., Any]) -> str:
    cases = [StrategyCase(zero, group=group) for group in (None, SUBGROUP) for zero in range(4)]
    _examine(lambda model, zero, group: answer(model, zero, *group_argument(group)), cases)
    return "gives DDP and ZeRO stages 1, 2 and 3, on all ranks and in a subgroup"


def _cases(zero: int) -> list[StrategyCase]:
    late = [StrategyCase(zero, late=True)] if zero <= 1 else []
    in_subgroup = StrategyCase(zero, late=zero <= 1, group=SUBGROUP)
    return [StrategyCase(zero), StrategyCase(zero, in_flight=True), *late, in_subgroup]


def _examine(new_strategy: NewStrategy, cases: Sequence[StrategyCase]) -> None:
    hints = {
        "count=None": _LATE,
        "has no gradient": "`shards` must hold the very tensors that receive the gradients.",
        "stage 3)\n  A buffer was modified": f"An all-gather was never waited for. {_PREFETCH}",
    }
    for run in run_in_groups(partial(observe, new_strategy), {RANKS: cases}, hints):
        with unwatched():
            want = on_one_device(run.case.late, run.members)
            _expect_attributes(run, want["first weights"])
            _expect_weights(run, "first weights", want, "")
            _expect_copies(run)
            for step in STEPS:
                for found in run.member_values:
                    _expect_protocol(found[step], f"{run}, step {step}")
                _expect_gradients(run, step, want[step])
            _expect_weights(run, "last weights", want, "It must return the updated weights.")
            _EXPECT_STAGE[run.case.zero](run)


def _tensors(values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: torch.tensor(x or [], dtype=torch.float64) for name, x in values.items()}


def _by_rank(run: Run, full: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    size = len(run.members)
    return [shards_of(full, run.case.zero, rank, size) for rank in range(size)]


def _expect_names(what: str, got: Any, want: Mapping[str, Any], run: Run, hint: str) -> None:
    if got is None:
        raise Wrong(f"{what} must be a dictionary from names to tensors", run, hint)
    if got.keys() != want.keys():
        missing = [f"It has no {name!r}." for name in want if name not in got]
        extra = [f"It should not have {name!r}." for name in got if name not in want]
        raise Wrong(f"{what} has the wrong names", run, *missing[:1], *extra[:1], hint)


def _expect_attributes(run: Run, weights: Mapping[str, Tensor]) -> None:
    zero, want = run.case.zero, _by_rank(run, weights)
    for found in run.member_values:
        _expect_names("`shards`", found["shards"], want[0], run, _SHARDS[zero])
        if found["is_sharded"] is not bool(zero):
            raise Wrong(f"`is_sharded` must be {bool(zero)}", run)
    got = [_tensors(found["shards"]) for found in run.member_values]
    expect_named("shard", got, want, run, hint=run.case.hint_or(_SHARDS[zero]))


def _expect_weights(run: Run, key: str, want: Mapping[Any, Any], hint: str) -> None:
    for found in run.member_values:
        names = "Use the names of `model.named_parameters()`, in which a tied weight appears once."
        _expect_names("the result of `weights()`", found[key], want[key], run, names)
        if None in found[key].values():
            hint = "A view of a unit loses its values when the unit is freed. Copy it before that."
            raise Wrong("`weights()` returns a tensor whose memory has been freed", run, hint)
    got = [_tensors(found[key]) for found in run.member_values]
    expect_named("value that `weights()` gives", got, want[key], run, hint=hint)


def _expect_copies(run: Run) -> None:
    for found in run.member_values:
        if found["first weights, later"] != found["first weights"]:
            hint = "They changed during a later step. `detach()` alone does not copy."
            raise Wrong("the tensors from `weights()` are not copies", run, hint)
        if found["needs grad"]:
            hint = "`clone()` alone stays in the autograd graph."
            raise Wrong("the tensors from `weights()` are not detached", run, hint)


def _expect_protocol(seen: StrategyStep, case: str) -> None:
    if seen.was_early:
        hint = (
            "Call `backward()` on each loss first. `list(losses)` runs every forward pass, and "
            "keeps the activations of all of them."
        )
        raise Wrong("it asks for a loss before the backward pass of the previous one", case, hint)
    if len(seen.seeds) != MICRO_BATCHES:
        evidence = f"{len(seen.seeds)} backward passes for {MICRO_BATCHES} losses"
        raise Wrong("it must call `backward()` once on every loss", case, evidence)
    for seed in (seed for seed in seen.seeds if seed != 1):
        hint = "Call `backward()` on the loss unchanged. Scale the weights' gradients instead."
        raise Wrong(f"it multiplies a loss by {seed:.4g}", case, hint)
    if len(seen.updates) != 1:
        evidence = f"It was called {len(seen.updates)} times."
        raise Wrong("it must call `optimizer.step()` once", case, evidence)
    if not seen.updates[0][0]:
        hint = "The iterator has work to do after its last loss. Do not stop after `count` losses."
        raise Wrong("it updates the weights before the iterator has ended", case, hint)
    if seen.left_over:
        hint = "The next step would add to it. Every `.grad` must be None after the step."
        raise Wrong(f"{seen.left_over[0]} still has a gradient after the step", case, hint)


def _expect_gradients(run: Run, step: int, full: Mapping[str, Tensor]) -> None:
    got = [_tensors(found[step].updates[0][1]) for found in run.member_values]
    averaged = _by_rank(run, scaled(full, 1 / len(run.members)))
    mistakes = {"This is the mean over the ranks, but a strategy must give the sum.": averaged}
    hint = "At `optimizer.step()`, the gradients must be summed over all losses of all ranks."
    if run.case.is_late(step):
        hint = _LATE
    elif run.case.zero == 3 and step > STEPS[0]:
        hint = f"Step 1 was right, so a unit may have kept its old weights. {_PREFETCH}"
    case, hint = f"{run}, step {step}", run.case.hint_or(hint)
    expect_named("gradient", got, _by_rank(run, full), case, mistakes=mistakes, hint=hint)


def _calls_in_backward(run: Run) -> list[int]:
    """For each call that a rank made during a backward pass of step 1, the number of that pass."""
    comms = run.trace.within(f"step {STEPS[0]}").comms(run.members[0])
    return [comm.backward_passes for comm in comms if comm.in_backward]


def _expect_volume(run: Run, times: int, hint: str) -> None:
    """Allow each step to send the padded weights `times` times, as a ring does."""
    size = len(run.members)
    chunks = shards_of(on_one_device(False, run.members)["first weights"], 1, 0, size)
    allowed = times * (size - 1) * sum(chunk.nbytes for chunk in chunks.values())
    for step in STEPS:
        if (sent := run.trace.within(f"step {step}").bytes_sent(run.members[0])) > allowed:
            evidence = f"it sent {sent:,} bytes; {times}Ψ is {allowed:,} bytes"
            what = "the result is right, but it sends too much"
            raise Wrong(what, f"{run}, step {step}", evidence, hint)


def _expect_ddp(run: Run) -> None:
    _expect_volume(run, 2, "Reduce the gradients once per step, and not once per loss.")
    if (calls := len(_calls_in_backward(run))) < 2:
        hint = "Turn `sync` on for the last backward pass, when `count` tells you which that is."
        if calls:
            hint = "One bucket holds the entire model. Choose `bucket_bytes` from the model's size."
        raise Wrong("the all-reduces do not overlap with the last backward pass", run, hint)


def _expect_zero1(run: Run) -> None:
    _expect_volume(run, 2, "Stage 1 reduces the gradients once per step. Use `zero1_step`.")


def _expect_zero2(run: Run) -> None:
    if len(set(_calls_in_backward(run))) < MICRO_BATCHES:
        hint = "Stage 2 reduces and frees them during every backward pass. Use `zero2_step`."
        raise Wrong("the result is right, but it keeps the full gradients", run, hint)
    _expect_volume(run, MICRO_BATCHES + 1, "Stage 2 all-gathers the weights once per step.")


def _expect_zero3(run: Run) -> None:
    for found in run.member_values:
        if found["unsharded"]:
            what = f"{found['unsharded'][0]} stays unsharded after `weights()`"
            raise Wrong(what, run, "Free each unit when you have copied its weights.")
        for at, layer in enumerate(LAYERS):
            got, want = found[STEPS[-1]].unsharded[layer], list(LAYERS[at : at + 2])
            if got != want:
                evidence = f"when {layer} starts, the unsharded layers are {got}, and not {want}"
                what, hint = "it does not prefetch", "Give `prefetch` the layers' units, in order."
                if set(got) - set(want):
                    what, hint = "too many layers are unsharded", "Every unit must reshard."
                raise Wrong(what, run, evidence, hint)


_EXPECT_STAGE = (_expect_ddp, _expect_zero1, _expect_zero2, _expect_zero3)
