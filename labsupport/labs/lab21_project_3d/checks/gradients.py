"""The check for the sums that a strategy leaves out, the global norm and clipping."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from labsupport.checks import Result, Wrong, expect_close, judges, random_tensor, run_cases
from labsupport.checks.trials import limit_traffic
from labsupport.labs.lab21_project_3d import answers
from labsupport.labs.lab21_project_3d.mesh import mesh_3d
from labsupport.specs import Layout
from labsupport.trace.host_tensors import unwatched

RANKS = 4
TIED = "embedding.weight"


@dataclass(frozen=True)
class FinishCase:
    """Random gradients that are equal, or are terms of a sum, wherever real ones would be."""

    layout: Layout
    tied: bool = False
    max_norm: float = math.inf

    def place(self, rank: int) -> tuple[int, int, int]:
        return *divmod(rank // self.layout.tp, self.layout.pp), rank % self.layout.tp

    def shapes(self, stage: int) -> dict[str, tuple[int, ...]]:
        """The shards of one stage. Under ZeRO they are flat, and the norms' sizes can differ."""
        is_last, block = stage == self.layout.pp - 1, f"blocks.{stage}"
        shapes: dict[str, tuple[int, ...]] = {}
        if stage == 0 or (is_last and self.tied):
            shapes[TIED] = (5, 4)
        shapes |= {f"{block}.attention_norm.weight": (4,), f"{block}.attention.out.weight": (4, 9)}
        shapes |= {f"{block}.mlp_norm.weight": (4,), f"{block}.mlp.down.weight": (4, 7)}
        if is_last:
            shapes |= {"norm.weight": (4,)} | ({} if self.tied else {"head.weight": (5, 4)})
        if self.layout.zero:
            return {name: (math.prod(s) // 2 + ("mlp" in name),) for name, s in shapes.items()}
        return shapes

    def shard_id(self, name: str, rank: int) -> tuple[object, ...]:
        """Identify the values of the full gradient that `rank` has under `name`."""
        dp, _, tp = self.place(rank)
        return name, dp if self.layout.zero else 0, 0 if name.endswith("norm.weight") else tp

    def terms(self, rank: int) -> dict[str, tuple[tuple[object, ...], Tensor]]:
        """Map each of a rank's names to the identity and the values of its term of the gradient."""
        _, stage, tp = self.place(rank)
        terms: dict[str, tuple[tuple[object, ...], Tensor]] = {}
        for name, shape in self.shapes(stage).items():
            key = self.shard_id(name, rank), stage, tp if self.layout.sequence_parallel else 0
            terms[name] = key, random_tensor(shape, *key)
        return terms

    def __str__(self) -> str:
        layout = self.layout
        sizes = [f"{axis}={n}" for axis in ("dp", "pp", "tp") if (n := getattr(layout, axis)) > 1]
        flags = {f"zero={layout.zero}": layout.zero, "sequence_parallel": layout.sequence_parallel}
        flags |= {"tied": self.tied, f"max_norm={self.max_norm}": self.max_norm < math.inf}
        return ", ".join([*sizes, *filter(flags.get, flags)])


def _finish(answer: Any, case: FinishCase) -> tuple[Any, dict[str, Any]]:
    masters = {}
    for name, (_, term) in case.terms(dist.get_rank()).items():
        masters[name] = torch.ones_like(term)
        masters[name].grad = term
    norm = answer(dict(masters), mesh_3d(case.layout), case.layout, case.tied, case.max_norm)
    return norm, {name: master.grad for name, master in masters.items()}


def _sum_hint(name: str, case: FinishCase) -> str:
    if case.max_norm < math.inf:
        return "Multiply every gradient, in place, by min(1, max_norm / (norm + 1e-6))."
    if name.endswith("norm.weight"):
        return "Sum a norm layer's gradient over `mesh.tp` only with sequence parallelism."
    if name == TIED:
        return "Sum this gradient over `mesh.ends` only if it is tied and that group exists."
    return "This gradient is already complete, and the norm is within the limit. Do not change it."


def _judge_finish(result: Result[FinishCase]) -> None:
    case, (norms, got) = result.case, zip(*result.values, strict=True)
    terms = [case.terms(rank) for rank in range(RANKS)]
    full: dict[object, Any] = {}
    for (shard, *_), term in dict(each for named in terms for each in named.values()).items():
        full[shard] = full.get(shard, 0) + term
    norm = torch.stack([gradient.norm() for gradient in full.values()]).norm()
    factor = (case.max_norm / (norm + 1e-6)).clamp(max=1)
    for name in dict.fromkeys(name for named in terms for name in named):
        absent = torch.zeros(())
        values = [named.get(name, absent) for named in got]
        want = [
            factor * full[case.shard_id(name, rank)] if name in terms[rank] else absent
            for rank in range(RANKS)
        ]
        expect_close(f"the gradient of {name}", values, want, result, hint=_sum_hint(name, case))
    hint = "Count each value once. Norm layers have copies along tp, a tied weight along pp, and "
    hint += "without ZeRO every weight along dp. Sum the squares over all ranks."
    if not all(isinstance(each, Tensor) for each in norms):
        raise Wrong("it must return the norm as a tensor", result)
    expect_close("the norm", norms, norm, result, hint=hint)
    small = [x for name, (_, x) in terms[-1].items() if name.endswith(("norm.weight", TIED))]
    hint = "Send only the gradients that need a sum, and a few numbers for the norm."
    limit_traffic(result, 2 * sum(x.nbytes for x in small) + 64, "this layout", hint)


@judges(answers.finish_gradients_3d)
def _finish_gradients_3d(answer: Callable[..., Any]) -> str:
    cases = [
        FinishCase(Layout(pp=2, tp=2)),
        FinishCase(Layout(pp=4), tied=True),
        FinishCase(Layout(pp=2, tp=2, sequence_parallel=True), tied=True),
        FinishCase(Layout(dp=2, tp=2), tied=True),
        FinishCase(Layout(dp=2, pp=2, zero=1), tied=True),
        FinishCase(Layout(dp=2, tp=2, zero=3, sequence_parallel=True)),
        FinishCase(Layout(dp=2, pp=2, zero=2)),
        FinishCase(Layout(pp=2, tp=2, sequence_parallel=True), tied=True, max_norm=0.5),
    ]
    for result in run_cases(partial(_finish, answer), cases, [RANKS]):
        with unwatched():
            _judge_finish(result)
    return "completes the gradients, counts each value once and clips, under eight layouts"
