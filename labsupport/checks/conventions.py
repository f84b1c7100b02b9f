"""The conventions that every answer must follow, tested in the same way for all exercises.

A lab registers one typical use of each exercise with `usage`. After the exercise's own check has
passed, that use runs under every variation, once with the answer and once with the reference. The
answer must give the same results, change only the inputs that the reference changes, and return
memory of its own wherever the reference does. `docs/checks.md` states this for students.
"""

import inspect
import io
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from labsupport.checks.devices import current_watch, without_device_watch
from labsupport.checks.groups import Group
from labsupport.checks.trials import calling, is_unchanged, run_quietly
from labsupport.checks.variations import RANKS, VARIATIONS, Inputs, Partition, Variation
from labsupport.checks.verdict import DTYPE_HINT, NOT_ON_GPUS, Wrong, expect_close
from labsupport.launch.world import current_device
from labsupport.trace.host_tensors import DeviceMistake, Fault, host_origin, is_on_host, unwatched

Results = Mapping[str, Any]
Steps = Generator[None, None, Results]
Use = Callable[[Any, Inputs], Results | Steps]
Registered = TypeVar("Registered", bound=Use)

_CHANGED_HINT = (
    "`+=`, collectives, `recv` and methods that end in `_` all write in place. `flatten`, `chunk`, "
    "`contiguous`, `to` and indexing can return the input's own memory. Work on a copy."
)
_ALIAS_HINT = "A later change to either would change the other. Return a new tensor, or a clone."


@dataclass(frozen=True)
class Usage:
    """A typical use of an exercise, and the variations that apply to it."""

    reference: Any
    use: Use
    on_ranks: bool
    variations: tuple[Variation, ...]


USAGES: dict[Any, Usage] = {}  # by reference answer


def usage(
    reference: Any, *, on_ranks: bool = False, without: Collection[str] = ()
) -> Callable[[Registered], Registered]:
    """Register the decorated `use(answer, inputs)` as a typical use of an exercise.

    It creates all its inputs with `inputs`, calls `answer`, and returns a dictionary from a name
    such as "the output" to a result that the contract determines: a tensor, or plain data. It may
    `yield` between steps, such as forward and backward, so that two calls can be interleaved.

    Args:

    - `on_ranks`: whether the answer needs a process group.
    - `without`: the kinds of variation that the exercise's contract excludes.
    """
    if unknown := set(without) - {variation.kind for variation in VARIATIONS}:
        raise ValueError(f"No variation has the kind {sorted(unknown)}.")
    variations = tuple(
        variation
        for variation in VARIATIONS
        if variation.kind not in without and (on_ranks or not variation.needs_ranks)
    )

    def register(use: Registered) -> Registered:
        USAGES[reference] = Usage(reference, use, on_ranks, variations)
        return use

    return register


class _CallOutcome(NamedTuple):
    """What one call did on one rank."""

    results: dict[str, Any]
    changed: list[str]
    """The inputs whose values changed."""
    aliases: dict[str, str]
    """Maps a result to the input with which it shares memory."""
    on_host: dict[str, DeviceMistake]
    """The results that are, or on a GPU would be, on the CPU."""
    has_host_input: bool


Pairs = list[tuple[_CallOutcome, _CallOutcome]]  # the answer's and the reference's, for each call


def expect_conventions(answer: Any, typical: Usage, device: str = "cpu") -> None:
    """Raise `Wrong` unless `answer` behaves like the reference under every variation."""
    group_of = None

    def trial(variation: Variation) -> Pairs:
        nonlocal group_of
        group_of = group_of or cache(_own_group)  # each rank creates a group only once
        groups = [group_of(partition) for partition in variation.partitions]
        got = _run(answer, typical, variation, groups)
        # The watch finds no mistake in the reference, but it makes moving a host input a copy.
        with nullcontext() if got[0].has_host_input else without_device_watch():
            want = _run(typical.reference, typical, variation, groups)
        return list(zip(got, want, strict=True))

    try:
        if typical.on_ranks or device == "cuda":
            size = RANKS if typical.on_ranks else 1
            for result in run_quietly(trial, typical.variations, size, device):
                _compare(result.values, result.case, result)
            return
        for variation in typical.variations:
            with calling(variation), torch.random.fork_rng([]), redirect_stdout(io.StringIO()):
                pairs = trial(variation)
            _compare([pairs], variation, variation)
    except Wrong as wrong:
        if DTYPE_HINT in str(wrong):
            raise
        headline = str(wrong).partition("\n")[0]
        hints = [each.hint for each in typical.variations if headline.endswith(f"{each})")]
        raise Wrong(str(wrong), "", *hints) from None


def _own_group(partition: Partition | None) -> Group:
    if partition is None:
        return None
    group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition])
    dist.barrier(group)  # on NCCL, all ranks of a group must join its first operation
    return group


def _run(
    answer: Any, typical: Usage, variation: Variation, groups: list[Group]
) -> list[_CallOutcome]:
    """Make one call per group, and advance the calls in turn until all have returned."""
    device = current_device() if dist.is_initialized() else torch.device("cpu")
    torch.default_generator.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.manual_seed(0)
    calls = [Inputs(variation, device, group, call) for call, group in enumerate(groups)]
    states: list[Any] = [typical.use(answer, inputs) for inputs in calls]
    while running := [at for at, state in enumerate(states) if inspect.isgenerator(state)]:
        for at in running:
            try:
                next(states[at])
            except StopIteration as end:
                states[at] = end.value
    with unwatched():
        return [_outcome(results, inputs) for results, inputs in zip(states, calls, strict=True)]


def _outcome(results: Results, inputs: Inputs) -> _CallOutcome:
    given = inputs.given.items()
    changed = [name for name, (now, before) in given if not is_unchanged(now, before)]
    owners = {x.untyped_storage().data_ptr(): name for name, (x, _) in given if _has_values(x)}
    tensors = {name: x for name, x in results.items() if _has_values(x)}
    pointers = {name: x.untyped_storage().data_ptr() for name, x in tensors.items()}
    aliases = {name: owners[at] for name, at in pointers.items() if at in owners}
    on_host = {
        name: DeviceMistake(Fault.RESULT, host_origin(x), None)
        for name, x in tensors.items()
        if host_origin(x) or x.device.type != inputs.device.type
    }
    values = {name: x.detach() if isinstance(x, Tensor) else x for name, x in results.items()}
    # With no one to exchange with, returning the input is natural.
    is_alone = inputs.group is not None and inputs.size == 1
    has_host_input = any(isinstance(x, Tensor) and is_on_host(x) for _, (x, _) in given)
    return _CallOutcome(values, changed, {} if is_alone else aliases, on_host, has_host_input)


def _has_values(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > 0


def _compare(ranks: Sequence[Pairs], variation: Variation, case: object) -> None:
    for call in zip(*ranks, strict=True):
        for got, want in call:
            for name in (name for name in got.changed if name not in want.changed):
                raise Wrong(f"it changes {_quoted(name)}", case, _CHANGED_HINT)
        for name in dict.fromkeys(name for _, want in call for name in want.results):
            pairs = [(got.results.get(name), want.results.get(name)) for got, want in call]
            with unwatched():
                _expect_same(name, pairs, variation, case)
        for got, want in call:
            for name in got.aliases.keys() - want.aliases.keys():
                what = f"{name} shares memory with {_quoted(got.aliases[name])}"
                raise Wrong(what, case, _ALIAS_HINT)
            for name in got.on_host.keys() - want.on_host.keys():
                if not (watch := current_watch.get()):  # this run was on real GPUs
                    raise Wrong(NOT_ON_GPUS, case, f"On a GPU, {name} is left on the CPU.")
                watch.mistakes.append(got.on_host[name])


def _quoted(name: str) -> str:
    return name if " " in name else f"its input `{name}`"


def _expect_same(
    name: str, pairs: list[tuple[Any, Any]], variation: Variation, case: object
) -> None:
    """Compare one result. `pairs` has the answer's value and the reference's on each rank."""
    got, want = [], []
    for rank, (value, expected) in enumerate(pairs):
        if isinstance(expected, float) and isinstance(value, int | float):
            value, expected = (torch.tensor(x, dtype=torch.float64) for x in (value, expected))
        elif not isinstance(expected, Tensor):
            if isinstance(value, Tensor) or value != expected:
                where = f"on rank {rank}, " if len(pairs) > 1 else ""
                evidence = f"{where}it is {value!r:.200}, and should be {expected!r:.200}"
                raise Wrong(f"{name} is wrong", case, evidence)
            value = expected = torch.zeros(())
        elif isinstance(value, Tensor) and not value.ndim and expected.dtype == torch.bfloat16:
            # A loss or a norm of 16-bit values may be computed in float32.
            expected = expected.float() if value.dtype == torch.float32 else expected
        got.append(value)
        want.append(expected)
    expect_close(name, got, want, case, tolerance=variation.tolerance)
