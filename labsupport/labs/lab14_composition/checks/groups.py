"""Checks for the process groups of a device mesh."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple
from unittest.mock import patch

import torch.distributed as dist

from labsupport.checks import (
    Wrong,
    calling,
    explaining,
    judges,
    run_cases,
)
from labsupport.checks.reference_use import own_code
from labsupport.checks.verdict import NOT_ON_GPUS
from labsupport.labs.lab14_composition import answers
from labsupport.parallel.grid import Grid

AXES = ("dp", "ep", "pp", "cp", "tp")


def all_coordinates(sizes: Mapping[str, int]) -> list[dict[str, int]]:
    """Return each rank's coordinates in a mesh of the given sizes."""
    indices = itertools.product(*map(range, sizes.values()))
    return [dict(zip(sizes, index, strict=True)) for index in indices]


def describe_mesh(sizes: Mapping[str, int]) -> str:
    return " × ".join(f"{axis} {size}" for axis, size in sizes.items())


class MeshCase(NamedTuple):
    """A mesh, and the axes along which its process groups extend."""

    sizes: dict[str, int]
    axes: tuple[str, ...]

    def groups(self) -> list[list[int]]:
        """Return the expected groups, by collecting the ranks that agree on all other axes."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank, place in enumerate(all_coordinates(self.sizes)):
            others = tuple(index for axis, index in place.items() if axis not in self.axes)
            groups.setdefault(others, []).append(rank)
        return list(groups.values())

    def __str__(self) -> str:
        return f"{describe_mesh(self.sizes)}, along {list(self.axes)}"


class _LaterMeshCase(MeshCase):
    """A call in a program whose ranks already belong to different numbers of groups."""

    def __str__(self) -> str:
        return f"{super().__str__()}, after the program has created the group [0, 5]"


@judges(answers.grid_lines)
def _grid_lines(answer: Callable[..., Any]) -> str:
    meshes = [{"dp": 2, "tp": 3}, {"tp": 2, "pp": 3, "dp": 2}]
    meshes.append(dict(zip(AXES, (3, 1, 4, 2, 2), strict=True)))
    meshes += [{"tp": 3, "dp": 2}, {"dp_outer": 2, "dp": 2, "node": 2}, {"cp": 4}, {"dp": 1}]
    containers = itertools.cycle([list, tuple, set])
    for sizes, count in itertools.product(meshes, (1, 2, 3, 0, 5)):
        innermost, reversed_mesh = list(sizes)[-1], dict(reversed(sizes.items()))
        for axes in itertools.permutations(reversed(sizes), count):
            case, given = MeshCase(sizes, axes), next(containers)(axes)
            with calling(f"{case}, given as a {type(given).__name__}"):
                got = answer(dict(sizes), given)
            if not isinstance(got, list) or not all(isinstance(line, list) for line in got):
                raise Wrong("it does not return a list of lists", case, "A tensor has `.tolist()`.")
            if not all(isinstance(rank, Integral) for line in got for rank in line):
                raise Wrong("its ranks are not integers", case, f"got {got}")
            if got == (want := case.groups()):
                continue
            hint = "The ranks of a group have equal coordinates in every dimension not in `axes`."
            if sorted(map(sorted, got)) == want:
                hint = "The members are right. Sort each group, and then the list of groups."
            elif axes == (innermost,) and got == MeshCase(reversed_mesh, axes).groups():
                hint = "The mesh is reversed. Consecutive ranks differ in the last dimension."
            raise Wrong("the groups are wrong", case, f"got {got}", f"expected {want}", hint)
    return "correct for 0 to 3 dimensions, in any order, on meshes of 6, 12 and 48 ranks"


@contextmanager
def matching_new_group_calls() -> Iterator[None]:
    """Patch `new_group` so that mismatched calls raise `Wrong` on every rank instead of hanging."""
    new_group = dist.new_group

    def compare(request: str) -> None:
        requests = [""] * dist.get_world_size()
        dist.all_gather_object(requests, request)
        for rank, other in enumerate(requests):
            if other != requests[0]:
                raise Wrong(f"rank 0 {requests[0]} while rank {rank} {other}")

    def checked_new_group(ranks: Any = None, *args: Any, **options: Any) -> Any:
        if not options.get("use_local_synchronization"):
            compare(f"creates the group {ranks}")
        return new_group(ranks, *args, **options)

    with patch.object(dist, "new_group", checked_new_group):
        yield
    compare("returns")


def _names_only_gloo(answer: Callable[..., Any]) -> bool:
    """Whether the answer's code chooses the backend Gloo, and never NCCL."""
    words = [word for code in own_code(answer) for word in (*code.co_consts, *code.co_names)]
    return {"gloo", "nccl"} & {str(word).lower() for word in words} == {"gloo"}


@judges(answers.grid_group)
def _grid_group(answer: Callable[..., Any]) -> str:
    def trial(case: MeshCase) -> tuple[list[int] | None, list[int]] | str:
        if case is last:
            dist.new_group([0, 5])  # such as the first and last stage, for a tied embedding
        try:
            with matching_new_group_calls():
                group = answer(dict(case.sizes), list(case.axes))
        except Wrong as wrong:
            return str(wrong)
        members = None
        if isinstance(group, dist.ProcessGroup):
            members = dist.get_process_group_ranks(group)
        return members, dist.get_process_group_ranks(Grid(**case.sizes).group(*case.axes))

    sizes, other = {"dp": 3, "pp": 1, "tp": 2}, {"tp": 2, "dp": 3}
    cases = [MeshCase(sizes, axes) for axes in (("tp",), ("dp", "pp"), ("tp", "dp"), ())]
    last = _LaterMeshCase(other, ("tp",))
    local = (
        "With `use_local_synchronization=True`, a group's members must already belong to the same "
        "number of groups. Leave it out, and create every group on every rank."
    )
    with explaining(f"{last})", local):
        results = list(run_cases(trial, [*cases, last], [6]))
    for result in results:
        if isinstance(result.values[0], str):
            hint = "Every rank must create every group, in the same order, or the run can hang."
            raise Wrong(result.values[0], result, hint)
        for rank, (got, want) in enumerate(result.values):
            if got != want:
                received = f"the group {got}" if got else "no group that contains it"
                raise Wrong(
                    f"rank {rank} gets {received}",
                    result,
                    f"the trainer's mesh puts it in {want}",
                    "Create all the groups, and return the group that contains this rank.",
                )
    if _names_only_gloo(answer):
        hint = "Leave out `backend`, so that the groups use NCCL wherever the default group does."
        raise Wrong(NOT_ON_GPUS, "", "It always creates Gloo groups.", hint)
    return "creates the same groups as the trainer on 6 ranks, and is safe on NCCL"
