"""Comparing a trainer's steps with those of a single device, and explaining the first difference.

A trainer is any object with `step(tokens, targets)`, which returns the loss and the gradient norm,
and a `strategy`, whose `weights()` returns this rank's part of the model.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from labsupport.checks.verdict import Wrong, close, expect_close, name_ranks
from labsupport.framework import Recipe, is_zero_bubble
from labsupport.model import IGNORE, Transformer, summed_loss
from labsupport.model.mlp import MixtureOfExperts
from labsupport.schedules.catalogue import split_layers
from labsupport.specs import Layout, ModelConfig
from labsupport.trace.host_tensors import unwatched

Weights = dict[str, Tensor]


class StepRecord(NamedTuple):
    """What one step did on one rank, or on the single device."""

    loss: Any
    norm: Any
    before: Weights
    after: Weights

    @classmethod
    def of(cls, returned: Any, trainer: Any = None) -> "StepRecord":
        """Record what `step` has just `returned`, and the weights of `trainer` if it is given."""
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        loss, norm = returned if is_pair else (None, None)
        after = _Snapshot.of({} if trainer is None else trainer.strategy.weights())
        return cls(loss, norm, {}, after)


class _Snapshot(Weights):
    """Weights that a rank returns as NumPy arrays, which load many times faster than tensors."""

    @classmethod
    def of(cls, weights: Any) -> "_Snapshot":
        if not (isinstance(weights, dict) and all(isinstance(x, Tensor) for x in weights.values())):
            raise TypeError("`weights()` must return a dictionary from names to tensors.")
        with unwatched():
            return cls({name: x.detach().clone() for name, x in weights.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_arrays, ({name: x.numpy() for name, x in self.items()},)


def _from_arrays(arrays: dict[str, Any]) -> Weights:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def record_step(
    trainer: Any, tokens: Tensor, targets: Tensor, span: str, before: Weights | None = None
) -> StepRecord:
    """Take one step with `trainer`, inside a span of the trace, and record it.

    `before` may give the weights from the previous step's record, to save reading them again.
    """
    before = before or _Snapshot.of(trainer.strategy.weights())
    with record_function(span):
        returned = trainer.step(tokens, targets)
    return StepRecord.of(returned, trainer)._replace(before=before)


@contextmanager
def _one_thread() -> Iterator[None]:
    """For tensors this small, more threads only wait for each other, above all on a busy hub."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def train_alone(
    model: Transformer, batches: Sequence[tuple[Tensor, Tensor]], recipe: Recipe
) -> list[StepRecord]:
    """Train `model` in this process, with plain PyTorch, and record each step."""
    config, records = model.config, []
    optimizer = recipe.algorithm(model.parameters(), lr=recipe.lr)
    for tokens, targets in batches:
        before = {name: x.detach().clone() for name, x in model.named_parameters()}
        loss = summed_loss(model(tokens), targets) / (targets != IGNORE).sum().clamp(min=1)
        for layer in model.modules():
            if isinstance(layer, MixtureOfExperts) and layer.routing:
                balance = layer.routing.balance_loss(tokens.shape[1], config.top_k) / len(tokens)
                loss = loss + config.balance_weight * balance / config.layers
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_norm)
        optimizer.step()
        optimizer.zero_grad()
        after = {name: x.detach().clone() for name, x in model.named_parameters()}
        records.append(StepRecord(loss.item(), norm.item(), before, after))
    return records


def rank_part(full: Weights, config: ModelConfig, layout: Layout, rank: int) -> Weights:
    """Return the part of a model's weights or gradients that `rank` holds, apart from ZeRO."""
    rank, tp = divmod(rank, layout.tp)
    rank, ep = divmod(rank // layout.cp, layout.ep)
    stage = rank % layout.pp
    layers, is_last = split_layers(config.layers, layout.pp)[stage], stage == layout.pp - 1
    part = {}
    for name, tensor in full.items():
        block, expert = (re.search(rf"{kind}\.(\d+)\.", name) for kind in ("blocks", "experts"))
        if block:
            is_here = int(block[1]) in layers
        elif name == "embedding.weight":
            is_here = stage == 0 or (is_last and config.tied)
        else:
            is_here = is_last
        if not is_here or (expert and int(expert[1]) * layout.ep // config.experts != ep):
            continue
        if not (expert or name.endswith(("norm.weight", "router.weight"))):
            dim = int(name.endswith((".out.weight", ".down.weight")))
            start, stop = (tensor.shape[dim] * at // layout.tp for at in (tp, tp + 1))
            tensor = tensor.narrow(dim, start, stop - start)
        part[name] = tensor
    return part


class StepComparison(NamedTuple):
    """One step of all ranks, `got`, and the same step on a single device, `want`."""

    got: Sequence[StepRecord]
    want: StepRecord
    config: ModelConfig
    layout: Layout
    case: object

    def expect_weights(self, when: str, hint: str) -> None:
        """Raise `Wrong` unless each rank has its part of the weights, "before" or "after"."""
        got = [getattr(record, when) for record in self.got]
        want = self._parts(getattr(self.want, when))
        for rank, (held, expected) in enumerate(zip(got, want, strict=True)):
            for name in (name for name in expected if name not in held):
                evidence = "Every weight must keep the name that it has in the full model."
                raise Wrong(f"rank {rank} has no weight called {name}", self.case, evidence)
            if self.config.tied and "head.weight" in held:
                what = f"on rank {rank}, the output layer is no longer tied to the embedding"
                raise Wrong(what, self.case, "Both modules must share one parameter object.")
            for name in (name for name in held if name not in expected):
                raise Wrong(f"rank {rank} holds {name}, which belongs elsewhere", self.case, hint)
        for name in getattr(self.want, when):
            self._expect(f"{name} {when} the step", name, got, want, hint=hint)

    def expect_numbers(self) -> None:
        """Raise `Wrong` unless every rank has returned the loss and the gradient norm."""
        self._expect_number("loss", _REPORTED_LOSS)
        self._expect_number("norm", _NORM)

    def expect_gradients(self, recipe: Recipe) -> None:
        """Raise `Wrong` unless a step of plain SGD has applied the right gradients."""
        for rank, (loss, norm, _, _) in enumerate(self.got):
            if not (isinstance(loss, float) and isinstance(norm, float)):
                what = f"on rank {rank}, `step` must return the loss and the norm as two floats"
                raise Wrong(what, self.case)

        def unclipped(record: StepRecord, norm: float) -> Weights:
            factor = min(1, recipe.max_norm / (norm + 1e-6)) if math.isfinite(norm) else 1
            changes = ((name, x - record.after[name]) for name, x in record.before.items())
            return {name: change / (recipe.lr * factor) for name, change in changes}

        got = [unclipped(record, record.norm) for record in self.got]
        want = self._parts(unclipped(self.want, self.want.norm))
        # In the order of the backward pass, because an error spreads to the layers before it.
        wrong = [
            name
            for name in reversed(self.want.before)
            if any(
                name in w and not close(g[name], w[name]) for g, w in zip(got, want, strict=True)
            )
        ]
        if not wrong:
            return
        applied = self._parts(unclipped(self.want, 0))
        changes = [unclipped(record, 0) for record in self.got]
        if all(close(g[n], w[n]) for g, w in zip(changes, applied, strict=True) for n in w):
            return  # The update is right, so only the norm that was returned is wrong.
        if all(close(g[n], w[n]) for g, w in zip(changes, want, strict=True) for n in w):
            evidence = f"the norm is {self.want.norm:.4g}, and the limit is {recipe.max_norm:.4g}"
            raise Wrong("the gradients were not clipped", self.case, evidence)
        count = "Every other weight has the right gradient."
        if len(wrong) > 1:
            count = f"{len(wrong)} of the {len(self.want.before)} weights have a wrong gradient. "
            count += "This is the first of them in the backward pass."
        is_clipped = self.want.norm > recipe.max_norm
        hint = f"{count}\nLikely cause: {self._cause(wrong, got, want, is_clipped)}"
        self._expect(f"the gradient of {wrong[0]}", wrong[0], got, want, hint=hint)

    def _cause(
        self, wrong: list[str], got: list[Weights], want: list[Weights], is_clipped: bool
    ) -> str:
        first, layout = wrong[0], self.layout
        ranks = [[(g[n], w[n]) for n in w] for g, w in zip(got, want, strict=True)]
        pairs = [pair for rank in ranks for pair in rank]
        losses = [torch.tensor(record.loss, dtype=torch.float64) for record in self.got]
        if not any(g.any() for g, _ in pairs):
            return _NO_UPDATE
        # Only the second step is clipped, and the first has passed.
        if is_clipped and all(map(_is_multiple, ranks)):
            return _CLIPPING
        if _is_multiple(pairs):
            return _SCALED
        if not any(close(loss, loss.new_tensor(self.want.loss)) for loss in losses):
            return _FORWARD
        if wrong == ["embedding.weight"]:
            return _TIED if self.config.tied and layout.pp > 1 else _EMBEDDING
        # The norm layers get their gradients in B, and the linear layers in W.
        if not any(name.endswith("norm.weight") for name in wrong):
            if is_zero_bubble(layout):
                return _NO_W
            if not any(g[first].any() for g in got if first in g):
                return _SPLIT
        along_tp = r"norm\.|router\." + (r"|experts\." if layout.ep == 1 else "")
        if layout.tp > 1 and all(re.search(along_tp, name) for name in wrong):
            return _COPIES_ON_TP
        if layout.ep > 1 and (expert_flags := {".experts." in name for name in wrong}) != {0, 1}:
            return _EXPERTS if True in expert_flags else _COPIES_ON_EP
        if first.endswith("router.weight"):
            return _ROUTER
        return _SUMS if first == next(reversed(self.want.before)) else _BACKWARD

    def _parts(self, full: Weights) -> list[Weights]:
        return [rank_part(full, self.config, self.layout, rank) for rank in range(len(self.got))]

    def _expect(
        self, what: str, name: str, got: list[Weights], want: list[Weights], *, hint: str
    ) -> None:
        absent = torch.zeros(())
        values = [g[name] if name in w else absent for g, w in zip(got, want, strict=True)]
        expect_close(what, values, [w.get(name, absent) for w in want], self.case, hint=hint)

    def _expect_number(self, field: str, hint: str) -> None:
        want = getattr(self.want, field)
        got = [getattr(record, field) for record in self.got]
        if ranks := [rank for rank, value in enumerate(got) if not isinstance(value, float)]:
            what = f"on {name_ranks(ranks)}, `step` must return the loss and the norm as two floats"
            raise Wrong(what, self.case)
        *values, expected = torch.tensor([*got, want], dtype=torch.float64)
        name = "the loss" if field == "loss" else "the gradient norm"
        expect_close(name, values, expected, self.case, hint=hint)


def _is_multiple(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """Whether one factor turns the second tensor of every pair into the first."""
    got, want = (torch.cat([x.flatten() for x in side]) for side in zip(*pairs, strict=True))
    return close(got, want * (got @ want) / (want @ want), 1e-8)


_REPORTED_LOSS = (
    "Return the loss of the global batch on every rank, without the loss scale. Count a term once "
    "if several ranks compute it."
)
_NORM = (
    "Each value of the gradient must be counted exactly once. Ask which ranks hold copies of it, "
    "and which hold different shards."
)
_SCALED = (
    "every gradient is off by the same factor. Strategies sum and do not average. Divide the loss "
    "by the valid tokens of the global batch, and multiply it by `optimizer.scale`."
)
_CLIPPING = (
    "this step is clipped, and the factor is wrong. Every rank must multiply its gradients by "
    "max_norm / (norm + 1e-6), with the global norm."
)
_NO_UPDATE = "no weight has changed. Check that the optimizer runs, and that the norm is finite."
_FORWARD = (
    "the loss is wrong too, so look at the forward pass first: the sequences and positions that "
    "each rank reads, the communication between layers, and what the loss is divided by."
)
_NO_W = "a postponed weight gradient was never computed, or W ran after the gradients were reduced."
_SPLIT = "only linear layers have no gradient. Split the backward pass only if the schedule has W."
_COPIES_ON_TP = (
    "this weight is replicated along tp. With sequence parallelism the copies see different "
    "tokens, so their gradients must be summed. Without it, they must not be."
)
_TIED = "the first and the last stage each compute one term of a tied weight's gradient. Sum them."
_EMBEDDING = (
    "the embedding does not receive the gradients of all tokens, or it is not tied to the output "
    "layer."
)
_EXPERTS = "an expert's gradient already has the tokens of all ranks along ep. Do not sum it there."
_COPIES_ON_EP = "the weights outside the experts are replicated along ep, and must be summed there."
_ROUTER = "the router's gradient comes from the routing weights and from the load-balancing loss."
_SUMS = (
    "the loss is right, but even the last layer's gradient is not. A micro-batch or a replica is "
    "missing from the sum, or gradients are left over from an earlier step."
)
_BACKWARD = (
    "the layers after this one are right. Look at the backward pass between them and this weight: "
    "a missing collective, or the gradient that one stage sends to another."
)
