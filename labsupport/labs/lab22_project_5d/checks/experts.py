"""The check of `ParallelExperts`."""

import gc
import weakref
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from labsupport.checks import Wrong, expect_close, explaining, judges, random_tensor, run_cases
from labsupport.checks.composition import CONFIG, TrainerCase
from labsupport.checks.models import randomised
from labsupport.checks.trials import Result, source_line
from labsupport.labs.lab11_zero_bubble.answers import weight_pass
from labsupport.labs.lab20_project_data_parallel.answers import FullySharded
from labsupport.labs.lab21_project_3d.answers import split_backward
from labsupport.labs.lab22_project_5d import answers
from labsupport.labs.lab22_project_5d.checks.mesh import places, ranks_along
from labsupport.model.mlp import MixtureOfExperts
from labsupport.specs import Layout

_BATCH, _SEQ_LEN, _WIDTH, _EXPERTS = 2, 8, 24, 4
_UNUSED, _ZERO_3 = "no token chooses experts 2 and 3", "under ZeRO-3"
_SPLIT, _SECOND = "after `split_backward`", "in a second forward pass"
_NAMES = (
    "Keep only this rank's experts, under their numbers in the full layer. An `nn.ModuleList` "
    "would renumber them from 0."
)
_AS_MODULES = (
    "Call `self.router` and each expert as a module, and do not read their weights yourself. "
    "ZeRO-3 and `split_backward` act only when a module is called."
)
_OUTPUT = "Route, dispatch and combine along `mesh.ep`, and return the shape of the input."
_BALANCE = (
    "The loss is defined on full sequences, which cp splits, and tp too under sequence "
    "parallelism. The terms of the ranks that share a sequence must add up to it."
)
_GRADIENT = (
    "The output and the load-balancing loss are right, so look at the backward pass. If every rank "
    "backpropagates its own term, each logit must receive the gradient of the sum of the terms."
)


class ExpertLayerCase(NamedTuple):
    layout: Layout
    top_k: int = 2
    twist: str = ""

    def moe(self) -> MixtureOfExperts:
        config = replace(CONFIG, width=_WIDTH, experts=_EXPERTS, top_k=self.top_k)
        moe = randomised(MixtureOfExperts(config), "experts", scale=0.2)
        if self.twist == _UNUSED:
            moe.router.weight.detach()[2:, 0] = -8  # Feature 0 of every token is 1.
        return moe

    def full(self, name: str) -> Tensor:
        """Return the sequences of every data-parallel rank: (dp, b, s, h)."""
        values = random_tensor((self.layout.dp, _BATCH, _SEQ_LEN, _WIDTH), name)
        values[..., 0] = 1
        return values

    def sharing(self, rank: int) -> list[int]:
        """Return the ranks that hold different parts of the sequences that `rank` reads."""
        axes = ["cp", "tp"] if self.layout.sequence_parallel else ["cp"]
        return ranks_along(self.layout, rank, *axes)

    def reader(self, rank: int) -> int:
        place = places(self.layout)[rank]
        return place["dp"] * self.layout.ep + place["ep"]

    def part(self, full: Tensor, rank: int) -> Tensor:
        ranks = self.sharing(rank)
        return full[self.reader(rank)].chunk(len(ranks), dim=1)[ranks.index(rank)].clone()

    def __str__(self) -> str:
        details = [str(TrainerCase(self.layout, CONFIG)), f"top_k={self.top_k}", self.twist]
        return ", ".join(filter(None, details))


class ExpertLayerOutcome(NamedTuple):
    y: Tensor
    balance: Tensor
    x_grad: Tensor | None
    gradients: dict[str, Tensor | None]
    early: list[str]
    """The weights that had a gradient at the end of the backward pass."""
    keeps_others: bool


def _run(answer: Any, case: ExpertLayerCase, mesh: Any) -> ExpertLayerOutcome:
    rank, moe = dist.get_rank(), case.moe()
    absent = (mesh.place["ep"] + 1) * _EXPERTS // case.layout.ep % _EXPERTS
    other = weakref.ref(moe.get_parameter(f"experts.{absent}.down.weight"))
    layer = answer(moe, mesh, case.layout.sequence_parallel)
    del moe
    if case.layout.ep > 1 and other() is not None:
        gc.collect()
    keeps_others = case.layout.ep > 1 and other() is not None
    weights = dict(layer.named_parameters())
    postponed = split_backward(layer) if case.twist == _SPLIT else []
    if case.twist == _ZERO_3:
        FullySharded(nn.ModuleDict({"block": nn.ModuleDict({"mlp": layer})}), mesh.replicas)
    x = case.part(case.full("x"), rank).requires_grad_()
    if case.twist == _SECOND:
        layer(x.detach().flip(-1))
    y = layer(x)
    balance = layer.balance
    ((y * case.part(case.full("grad"), rank)).sum() + balance).backward()
    early = [name for name, weight in weights.items() if weight.grad is not None]
    weight_pass(postponed)
    gradients = {name: weight.grad for name, weight in weights.items()}
    return ExpertLayerOutcome(y.detach(), balance.detach(), x.grad, gradients, early, keeps_others)


def _expect_weights(result: Result[ExpertLayerCase]) -> None:
    layout, names = result.case.layout, [name for name, _ in result.case.moe().named_parameters()]
    for rank, (got, place) in enumerate(zip(result.values, places(layout), strict=True)):
        each = _EXPERTS // layout.ep
        local = [f"experts.{each * place['ep'] + index}." for index in range(each)]
        want = {name for name in names if name.startswith(("router.", *local))}
        for name in sorted(want - got.gradients.keys()):
            raise Wrong(f"rank {rank} has no weight called {name}", result, _NAMES)
        for name in sorted(got.gradients.keys() - want):
            raise Wrong(f"rank {rank} should not hold {name}", result, _NAMES)
        if got.keeps_others:
            hint = "Keep no reference to `moe` or to `moe.experts`, so that they can be freed."
            raise Wrong("the other ranks' experts stay in memory", result, hint)
        if result.case.twist == _SPLIT and got.early:
            raise Wrong(f"the gradient of {got.early[0]} is not postponed", result, _AS_MODULES)


def _expect_values(result: Result[ExpertLayerCase]) -> None:
    case, got, ranks = result.case, result.values, range(result.ranks)
    moe, x = case.moe(), case.full("x").requires_grad_()
    outputs, losses = [], []
    for sequences in x:
        outputs.append(moe(sequences))
        assert moe.routing
        losses.append(moe.routing.balance_loss(_SEQ_LEN, case.top_k) / _BATCH)
    y, balance = torch.stack(outputs), torch.stack(losses)
    ((y * case.full("grad")).sum() + balance.sum()).backward()
    assert x.grad is not None

    want = [case.part(y, rank) for rank in ranks]
    expect_close("the output", [each.y for each in got], want, result, hint=_OUTPUT)
    sums = [sum(got[other].balance for other in case.sharing(rank)) for rank in ranks]
    want = [balance[case.reader(rank)] for rank in ranks]
    expect_close("the sum of the `balance` terms", sums, want, result, hint=_BALANCE)
    want = [case.part(x.grad, rank) for rank in ranks]
    expect_close("the input's gradient", [g.x_grad for g in got], want, result, hint=_GRADIENT)
    if case.twist == _ZERO_3:  # The gradients are in the units' shards.
        return
    # Without sequence parallelism, the ranks along tp repeat each other's work.
    distinct = got if case.layout.sequence_parallel else got[:: case.layout.tp]
    for name, weight in moe.named_parameters():
        terms = [each.gradients[name] for each in distinct if name in each.gradients]
        if any(term is None for term in terms):
            hint = "Run every local expert, even on no rows. A strategy needs all the gradients."
            raise Wrong(f"{name} has no gradient", result, hint)
        assert weight.grad is not None
        expect_close(f"the summed gradient of {name}", [sum(terms)], weight.grad, result)


def _expect_little_communication(result: Result[ExpertLayerCase]) -> None:
    logits = _BATCH * _SEQ_LEN * _EXPERTS * 8
    for comm in result.trace.comms(0):
        is_along_ep = list(comm.group) == ranks_along(result.case.layout, 0, "ep")
        if not is_along_ep and comm.bytes > 2 * logits:
            hint = "The load-balancing loss needs only the router's logits, and not the tokens."
            raise Wrong("it sends too much along cp or tp", result, source_line(comm), hint)


@judges(answers.ParallelExperts)
def _parallel_experts(answer: Any) -> str:
    mesh_of = None

    def trial(case: ExpertLayerCase) -> ExpertLayerOutcome:
        nonlocal mesh_of
        mesh_of = mesh_of or cache(answers.build_mesh)
        return _run(answer, case, mesh_of(case.layout))

    with_cp, with_tp = Layout(dp=2, ep=2, cp=2), Layout(dp=2, ep=2, tp=2)
    cases = [ExpertLayerCase(Layout(dp=4, ep=2)), ExpertLayerCase(with_cp, twist=_SECOND)]
    cases += [
        ExpertLayerCase(Layout(cp=2, tp=2, sequence_parallel=True), top_k=3),
        ExpertLayerCase(with_tp, 1, _SPLIT),
    ]
    cases += [ExpertLayerCase(with_cp, twist=twist) for twist in (_UNUSED, _ZERO_3)]
    with explaining(_ZERO_3, _AS_MODULES):
        for result in run_cases(trial, cases, [4]):
            _expect_weights(result)
            _expect_values(result)
            if result.case.twist != _ZERO_3:
                _expect_little_communication(result)
    return "equals one device along ep, cp and tp, with unused experts, zero bubble and ZeRO-3"
