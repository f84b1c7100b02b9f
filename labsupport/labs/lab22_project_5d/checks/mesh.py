"""The check of `build_mesh`, and the mesh that the other checks expect."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from labsupport.checks import Wrong, judges, run_cases
from labsupport.checks.composition import TrainerCase
from labsupport.framework import Mesh
from labsupport.labs.lab14_composition.checks.groups import (
    all_coordinates,
    matching_new_group_calls,
)
from labsupport.labs.lab22_project_5d import answers
from labsupport.specs import Layout

_AXES = {"replicas": ("dp", "cp"), "pp": ("pp",), "ep": ("ep",), "cp": ("cp",), "tp": ("tp",)}
_PLACE = (
    "The order is dp, pp, ep, cp, tp, from the outermost dimension to the innermost. The size of "
    "the dp dimension is `layout.dp // layout.ep`."
)
_HINTS = {
    "replicas": "It extends along dp and cp, but not along ep, whose ranks hold different experts.",
    "ends": (
        "It has the first and the last stage of this rank's pipeline. It is None on the other "
        "stages, and if there is only one stage."
    ),
}
_ALONE = "Along a dimension of size 1, use a group of one rank. None would mean all ranks."
_ALL_GROUPS = "every rank must create every group, in the same order"
_BARRIER = "A pipeline's first messages involve only two stages. Call a barrier on `mesh.pp` first."


def places(layout: Layout) -> list[dict[str, int]]:
    """Return each rank's coordinates."""
    sizes = {"dp": layout.dp // layout.ep, "pp": layout.pp, "ep": layout.ep}
    return all_coordinates(sizes | {"cp": layout.cp, "tp": layout.tp})


def ranks_along(layout: Layout, rank: int, *axes: str) -> list[int]:
    """Return the ranks whose coordinates differ from those of `rank` only along `axes`."""
    every = places(layout)
    fixed = [axis for axis in every[rank] if axis not in axes]
    return [r for r, at in enumerate(every) if all(at[a] == every[rank][a] for a in fixed)]


def _expected(layout: Layout, rank: int) -> dict[str, Any]:
    groups = {name: ranks_along(layout, rank, *axes) for name, axes in _AXES.items()}
    ends = [groups["pp"][0], groups["pp"][-1]]
    has_ends = layout.pp > 1 and rank in ends
    return {"place": places(layout)[rank], **groups, "ends": ends if has_ends else None}


def _first_message(mesh: Mesh) -> None:
    """Send from the first stage to the second, as a pipeline does before the others take part."""
    if (stage := mesh.place["pp"]) < 2:
        op = dist.irecv if stage else dist.isend
        message = dist.P2POp(op, torch.zeros(1), group=mesh.pp, group_peer=1 - stage)
        for work in dist.batch_isend_irecv([message]):
            work.wait()


@judges(answers.build_mesh)
def _build_mesh(answer: Callable[..., Any]) -> str:
    mismatch: list[str] = []

    def trial(case: TrainerCase) -> dict[str, Any] | str:
        if mismatch:  # The remaining cases would hang.
            return mismatch[0]
        try:
            with matching_new_group_calls() if case.layout.pp == 3 else nullcontext():
                mesh = answer(case.layout)
        except Wrong as wrong:
            mismatch.append(f"{wrong}: {_ALL_GROUPS}")
            return mismatch[0]
        if not isinstance(mesh, Mesh):
            return "it does not return a `Mesh`"
        found = {
            name: dist.get_process_group_ranks(x) if isinstance(x, dist.ProcessGroup) else x
            for name, x in mesh._asdict().items()
        }
        is_right = torch.tensor(int(found == _expected(case.layout, dist.get_rank())))
        dist.all_reduce(is_right, dist.ReduceOp.MIN)
        if is_right and case.layout.pp > 2:
            _first_message(mesh)
        return found

    # Every two neighbouring dimensions appear together once, which determines their order.
    degrees: list[dict[str, Any]] = [{"dp": 2, "ep": 2, "pp": 3}, {"dp": 3, "pp": 2}]
    degrees += [{"dp": 3, "ep": 3, "cp": 2}, {"dp": 3, "cp": 2}, {"cp": 2, "tp": 3}]
    degrees += [{"dp": 6, "ep": 2}]
    try:
        results = list(run_cases(trial, [TrainerCase.of(**each) for each in degrees], [6]))
    except Wrong as wrong:
        # Ranks that skip a group hang in the answer's barrier, which is not their mistake.
        hints = {"to call all_gather": f"Remember that {_ALL_GROUPS}."}
        hints["barrier"] = _BARRIER
        hint = next((hints[symptom] for symptom in hints if symptom in str(wrong)), "")
        raise Wrong(str(wrong), "", hint) from None
    for result in results:
        for rank, found in enumerate(result.values):
            if isinstance(found, str):
                raise Wrong(found, result)
            for name, want in _expected(result.case.layout, rank).items():
                if found[name] != want:
                    is_alone = isinstance(want, list) and len(want) == 1 and found[name] is None
                    hint = _ALONE if is_alone else _HINTS.get(name, _PLACE)
                    evidence = f"it is {found[name]}, and should be {want}"
                    raise Wrong(f"`mesh.{name}` is wrong on rank {rank}", result, evidence, hint)
    return "gives every rank its coordinates and groups in 6 layouts, and is safe on NCCL"
