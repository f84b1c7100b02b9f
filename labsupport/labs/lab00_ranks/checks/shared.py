"""Tools for checking a function that communicates one tensor, used by labs 00, 01 and 02."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from labsupport.checks import (
    Wrong,
    allow_only,
    expect_close,
    random_tensor,
)
from labsupport.checks.groups import Group, GroupResult, SubgroupCase, group_argument, run_in_groups
from labsupport.checks.trials import call_on, source_line
from labsupport.checks.verdict import join_phrases
from labsupport.trace.host_tensors import shares_memory

SEND_RECV_HINT = "Use only point-to-point sends and receives in this exercise."
CONTIGUOUS_HINT = (
    "A message and its buffer must both be contiguous. `clone` and `empty_like` keep the memory "
    "layout of their argument. Start from `x.contiguous()`."
)


@dataclass(frozen=True)
class CollectiveCase(SubgroupCase):
    """A test case: the input tensor of each rank, and the process group that the answer runs in."""

    shape: tuple[int, ...]
    rows: bool = False  # if set, the input has one row of `shape` for each rank of the group
    dtype: torch.dtype = torch.float64
    strided: bool = False  # if set, the input is not contiguous

    def input(self, rank: int, size: int) -> Tensor:
        """Return the input of `rank` in a group of `size`. Any process can reproduce it."""
        shape = (size, *self.shape) if self.rows else self.shape
        # The values are small integers, so their sum is exact in any order and any dtype.
        x = (100 * random_tensor(shape, self.shape, rank)).round().to(self.dtype)
        if not self.strided:
            return x
        # Prefer a transpose to a slice, because `clone` and `empty_like` preserve its strides.
        return x.mT.contiguous().mT if x.ndim > 1 else torch.stack([x, x], dim=1)[:, 0]

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        if len(self.shape) == 1:
            text = f"{'rows of ' if self.rows else ''}{self.shape[0]:,} {dtype} values"
        else:
            text = f"{dtype} {'rows' if self.rows else 'tensor'} of shape {self.shape}"
        return self.describe(text, "not contiguous" if self.strided else "")


@dataclass(frozen=True)
class FewerRanksCase(CollectiveCase):
    """A case that runs on the first few ranks, to test another N without another launch.

    It follows a test of subgroups, so its verdict points to the number of ranks, not to `group`.
    """

    def describe(self, *phrases: str) -> str:
        return join_phrases(f"of which {len(self.group or ())} form the group", *phrases)

    def hint_or(self, default: str) -> str:
        return default


@dataclass(frozen=True)
class CollectiveRun:
    """The inputs and outputs of one test case, indexed by rank within the group."""

    result: GroupResult[CollectiveCase]
    inputs: Tensor
    outputs: list[Any]
    returns_view: bool = False  # whether a rank's output shares memory with its input

    def expect(self, want: Tensor | list[Tensor], mistakes: Any = None, hint: str = "") -> None:
        """Require the outputs to equal `want`. `mistakes` and `hint` are as for `expect_close`."""
        case = self.result.case
        mistakes, hint = None if case.group else mistakes, case.hint_or(hint)
        expect_close("the result", self.outputs, want, self.result, mistakes=mistakes, hint=hint)

    def expect_new_tensor(self) -> None:
        """Require that no output shares memory with its input, even in a group of one."""
        if self.returns_view:
            hint = "Return a new tensor, also when there is nothing to exchange."
            raise Wrong("the result shares memory with `x`", self.result, hint)

    def expect_volume(self, elements: int, algorithm: str, hint: str) -> None:
        """Require that no rank sends more than `elements` values, as `algorithm` would."""
        sent = [self.result.trace.bytes_sent(rank) for rank in self.result.members]
        allowed = elements * self.inputs.element_size()
        if max(sent) <= allowed or not self.inputs.numel():
            return
        sender, per_rank = "each rank", " per rank"
        if min(sent) < max(sent):
            sender, per_rank = f"rank {self.result.members[sent.index(max(sent))]}", ""
            hint = "One rank sends more than the others. Spread the messages evenly over the ranks."
        evidence = f"sent {max(sent):,} bytes{per_rank}; {algorithm} needs {allowed:,}"
        what = f"the result is correct, but {sender} sends too many bytes"
        raise Wrong(what, self.result, evidence, hint)

    def expect_hops(self, hops: int, elements: int) -> None:
        """Require that each rank sends at most `hops` messages, of at most `elements` values."""
        allowed = max(elements, 1) * self.inputs.element_size()
        for rank in self.result.members:
            sends = [comm for comm in self.result.trace.comms(rank) if comm.op == "send"]
            if len(sends) > hops:
                raise Wrong(
                    f"the result is correct, but rank {rank} sends too many messages",
                    self.result,
                    f"it sends {len(sends)}; a ring needs {hops}",
                    "Send one message in each hop.",
                )
            for comm in (comm for comm in sends if comm.bytes > allowed):
                raise Wrong(
                    f"the result is correct, but a message of rank {rank} is too large",
                    self.result,
                    f"it has {comm.bytes:,} bytes; a chunk may have {allowed:,}",
                    "A hop takes as long as its largest message. Split the values evenly.",
                )

    def expect_ring(self) -> None:
        """Require that every rank communicates only with its two neighbours in the ring."""
        members = self.result.members
        for comm in self.result.trace.comms():
            assert comm.peer is not None
            distance = members.index(comm.peer) - members.index(comm.rank)
            if distance % len(members) not in (1, len(members) - 1):
                raise Wrong(
                    f"rank {comm.rank} communicates with rank {comm.peer}, not with a neighbour",
                    self.result,
                    source_line(comm),
                    "In a ring, send only to the next rank and receive from the previous one.",
                )


def standard_cases(*, rows: bool = False) -> list[CollectiveCase]:
    """Return cases with several dtypes, memory layouts and numbers of dimensions."""
    return [
        CollectiveCase((250,), rows, torch.float32),
        CollectiveCase((2, 3), rows),
        CollectiveCase((5, 2), rows, strided=True),
        CollectiveCase((12,), rows, torch.int64, strided=True),
        CollectiveCase((), rows),
    ]


def any_shape_cases() -> list[CollectiveCase]:
    """Return the further cases for an answer that must accept a tensor of any shape."""
    return [
        CollectiveCase(()),
        CollectiveCase((0, 3)),
        CollectiveCase((12,), dtype=torch.int64, strided=True),
    ]


def run_collective(
    answer: Callable[..., Any],
    cases: list[CollectiveCase],
    ranks: tuple[int, ...] = (4, 3, 2, 1),
    group_sizes: Sequence[int] = (),
) -> Iterator[CollectiveRun]:
    """Run `answer(x)` on each case, for each world size in `ranks`.

    On four ranks, also run `answer(x, group)` in a subgroup of three. On the most ranks, also run
    the first case in groups of `group_sizes`. An answer is rejected here if it modifies its input,
    or if it communicates by anything other than send and receive.
    """

    def trial(case: CollectiveCase, group: Group) -> tuple[Any, bool, bool]:
        x = case.input(dist.get_rank(group), dist.get_world_size(group))
        output, is_unchanged = call_on(answer, [x], *group_argument(group))
        return output, is_unchanged, shares_memory(output, [x])

    subgroup = replace(cases[0], group=(0, 2, 3))
    launches = {size: [*cases, subgroup] if size == 4 else [*cases] for size in ranks}
    first = FewerRanksCase(**vars(cases[0]))
    launches[max(ranks)] += [replace(first, group=tuple(range(size))) for size in group_sizes]
    for result in run_in_groups(trial, launches, {"to be contiguous": CONTIGUOUS_HINT}):
        outputs, unchanged, views = zip(*result.member_values, strict=True)
        inputs = torch.stack([result.case.input(r, len(outputs)) for r in range(len(outputs))])
        allow_only(result.trace, ("send", "recv"), result, SEND_RECV_HINT)
        if not all(unchanged):
            hint = (
                "`flatten`, `chunk`, `contiguous` and indexing can all return views of `x`. "
                "Receive into new tensors, and clone before you add in place."
            )
            raise Wrong("it changes its input", result, hint)
        yield CollectiveRun(result, inputs, list(outputs), any(views))
