"""The check of `finish_gradients_5d`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from labsupport.checks import expect_close, judges, random_tensor, run_cases
from labsupport.checks.composition import CONFIG, TrainerCase
from labsupport.labs.lab22_project_5d import answers
from labsupport.labs.lab22_project_5d.checks.mesh import places, ranks_along
from labsupport.specs import Layout

_SUMS = (
    "Sum over the dimensions that `gradient_axes` lists, apart from dp and cp, which the strategy "
    "has done. For pp, the group is `mesh.ends`."
)
_NORM = (
    "Count each value once. Under ZeRO, the ranks along dp and cp hold different shards, and "
    "otherwise copies. A weight that is replicated along tp has copies there with or without "
    "sequence parallelism."
)


class GradientSumsCase(NamedTuple):
    layout: Layout
    tied: bool = False
    max_norm: float = math.inf

    def names(self, rank: int) -> list[str]:
        place = places(self.layout)[rank]
        is_first, is_last = place["pp"] == 0, place["pp"] == self.layout.pp - 1
        parts = ["mlp_norm", "attention.out", "mlp.router", f"mlp.experts.{place['ep']}.down"]
        parts = [f"blocks.{place['pp']}.{part}" for part in [*parts, "mlp.down"]]
        parts += ["embedding"] if is_first or (is_last and self.tied) else []
        parts += ["norm", *([] if self.tied else ["head"])] if is_last else []
        return [f"{part}.weight" for part in parts]

    def sharded_along(self, name: str) -> list[str]:
        is_copied = any(word in name for word in ("norm", "router", "experts"))
        return [*(["dp", "cp"] if self.layout.zero else []), *([] if is_copied else ["tp"])]

    def summed_along(self, name: str) -> list[str]:
        has_terms = self.layout.sequence_parallel and "tp" not in self.sharded_along(name)
        return ["pp", "ep", *(["tp"] if has_terms else [])]  # on the ranks that have the name

    def key(self, name: str, rank: int, axes: list[str]) -> tuple[Any, ...]:
        return name, *(places(self.layout)[rank][axis] for axis in axes)

    def given(self, name: str, rank: int) -> Tensor:
        """Return the gradient as the strategy leaves it on `rank`."""
        key = self.key(name, rank, self.sharded_along(name) + self.summed_along(name))
        return random_tensor((6,) if self.layout.zero else (2, 3), *key)

    def summed(self, name: str, rank: int) -> Tensor:
        ranks = ranks_along(self.layout, rank, *self.summed_along(name))
        return torch.stack([self.given(name, r) for r in ranks if name in self.names(r)]).sum(0)

    def __str__(self) -> str:
        options = TrainerCase(self.layout, replace(CONFIG, tied=self.tied))
        return f"{options}, max_norm={self.max_norm:g}"


@judges(answers.finish_gradients_5d)
def _finish_gradients_5d(answer: Callable[..., Any]) -> str:
    mesh_of = None

    def trial(case: GradientSumsCase) -> tuple[Any, dict[str, Any]]:
        nonlocal mesh_of
        mesh_of = mesh_of or cache(answers.build_mesh)
        rank, masters = dist.get_rank(), {}
        for name in case.names(rank):
            masters[name] = torch.ones_like(gradient := case.given(name, rank))
            masters[name].grad = gradient
        mesh = mesh_of(replace(case.layout, zero=0, sequence_parallel=False))
        with torch.no_grad():
            norm = answer(dict(masters), mesh, case.layout, case.tied, case.max_norm)
        return norm, {name: master.grad for name, master in masters.items()}

    with_tp, replicas = Layout(dp=2, ep=2, tp=2), Layout(dp=2, cp=2)
    cases = [
        GradientSumsCase(replicas),
        GradientSumsCase(replace(replicas, zero=1), tied=True),
        GradientSumsCase(with_tp),
    ]
    cases += [GradientSumsCase(replace(with_tp, sequence_parallel=True, zero=3))]
    cases += [GradientSumsCase(Layout(cp=2, tp=2, zero=zero)) for zero in (0, 2)]
    cases += [GradientSumsCase(Layout(dp=4, ep=2, zero=zero)) for zero in (0, 1)]
    cases += [GradientSumsCase(Layout(pp=4), tied) for tied in (False, True)]
    cases += [
        GradientSumsCase(Layout(dp=2, ep=2, pp=2), True, limit) for limit in (math.inf, 1000, 0.5)
    ]
    for result in run_cases(trial, cases, [4]):
        case, ranks = result.case, range(result.ranks)
        norms, gradients = zip(*result.values, strict=True)
        want = [{name: case.summed(name, rank) for name in case.names(rank)} for rank in ranks]
        distinct = {
            case.key(name, rank, case.sharded_along(name)): gradient
            for rank in ranks
            for name, gradient in want[rank].items()
        }
        norm = torch.stack(list(distinct.values())).norm()
        factor, absent = (case.max_norm / (norm + 1e-6)).clamp(max=1), torch.zeros(())
        clipping = "Multiply every gradient by max_norm / (norm + 1e-6), if that is less than 1."
        for name in dict.fromkeys(name for each in want for name in each):
            got = [each.get(name, absent) for each in gradients]
            clipped = [factor * each[name] if name in each else absent for each in want]
            hint = _SUMS if case.max_norm == math.inf else clipping
            expect_close(f"the gradient of {name}", got, clipped, result, hint=hint)
        mistakes = {"Return the norm from before clipping.": factor * norm}
        expect_close("the norm", norms, norm, result, mistakes=mistakes, hint=_NORM)
    return "sums, measures and clips the gradients along all five dimensions, with and without ZeRO"
