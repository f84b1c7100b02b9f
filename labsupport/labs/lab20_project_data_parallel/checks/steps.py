"""Two steps of a strategy on a small model, and what they must give under every ZeRO stage."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import record_function

from labsupport.checks import random_tensor
from labsupport.checks.groups import Group, SubgroupCase
from labsupport.checks.models import randomised
from labsupport.framework import MixedPrecisionOptimizer, Recipe, fsdp_units

NewStrategy = Callable[[nn.Module, int, Group], Any]
Values = dict[str, Any]  # nested lists by name, which a rank returns much faster than tensors

WIDTH, MICRO_BATCHES, STEPS = 5, 3, (1, 2)  # Two and three ranks divide none of the weights.
RECIPE = Recipe(lr=0.01, algorithm=torch.optim.SGD)
LAYERS = ("blocks.0.attention", "blocks.0.mlp", "blocks.1.attention", "blocks.1.mlp")


class _SkeletonBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.empty(WIDTH))
        self.attention, self.mlp = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.attention(x * self.gain).tanh())


class Skeleton(nn.Module):
    """A model that `fsdp_units` partitions as it does a transformer, with very few operations.

    Like a pipeline stage, it lacks most of the attributes of `Transformer`. Its first and last
    layers are tied.
    """

    def __init__(self, layers: int = 2) -> None:
        super().__init__()
        self.first, self.last = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.last.weight = self.first.weight
        self.offset = nn.Linear(1, 1, bias=False)
        self.blocks = nn.ModuleDict({str(layer): _SkeletonBlock() for layer in range(layers)})

    def forward(self, x: Tensor, postpone: bool = False) -> Tensor:
        """Return a loss. With `postpone`, its backward pass gives `offset` no gradient."""
        x = self.first(x) + (self.offset.weight.detach() if postpone else self.offset.weight)
        for block in self.blocks.values():
            x = block(x)
        return self.last(x).square().sum()


def new_model() -> Skeleton:
    return randomised(Skeleton(), "strategy", scale=0.8)


@dataclass(frozen=True)
class StrategyCase(SubgroupCase):
    """A ZeRO stage, and how the iterator of losses behaves.

    - `in_flight`: it runs all forward passes before it yields the first loss.
    - `late`: in step 2, `count` is None, and it adds to the gradients after its last loss.
    """

    zero: int
    in_flight: bool = False
    late: bool = False

    def is_late(self, step: int) -> bool:
        return self.late and step == STEPS[-1]

    def __str__(self) -> str:
        return self.describe(
            f"ZeRO stage {self.zero}" if self.zero else "DDP",
            "all forward passes run before the first backward pass" * self.in_flight,
            "count=None" * self.late,
        )


@dataclass
class StrategyStep:
    """What one rank observed during one step."""

    seeds: list[float] = field(default_factory=list)
    """The gradient with which each loss's backward pass started."""
    was_early: bool = False
    """Whether the strategy asked for a loss before the previous one's backward pass."""
    has_ended: bool = False
    updates: list[tuple[bool, Values]] = field(default_factory=list)
    """For each call of the optimizer: whether the iterator had ended, and the gradients."""
    left_over: list[str] = field(default_factory=list)
    """The shards and weights that have a gradient after the step."""
    unsharded: dict[str, list[str]] = field(default_factory=dict)
    """For each of `LAYERS`, those whose weights are in memory when its forward pass starts."""


def _losses(
    model: Any, case: StrategyCase, step: int, rank: int, seen: StrategyStep
) -> Iterator[Tensor]:
    is_late = case.is_late(step)
    inputs = random_tensor((MICRO_BATCHES + 1, 2, WIDTH), step, rank)
    losses = (model(x, is_late) for x in inputs[:MICRO_BATCHES])
    for number, loss in enumerate(list(losses) if case.in_flight else losses, start=1):
        loss.register_hook(lambda seed: seen.seeds.append(seed.item()))
        yield loss
        seen.was_early |= len(seen.seeds) < number
    if is_late:  # A postponed gradient may be added by autograd, or assigned directly.
        model(inputs[-1], True).backward()
        model.offset.weight.grad = inputs[-1, :1, :1].clone()
    seen.has_ended = True


def _values(tensors: Any) -> Values | None:
    """Return None unless `tensors` maps names to tensors. A freed tensor becomes None."""
    if not isinstance(tensors, Mapping) or not all(isinstance(x, Tensor) for x in tensors.values()):
        return None
    return {name: x.tolist() if _is_in_memory(x) else None for name, x in tensors.items()}


def _is_in_memory(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.untyped_storage().size() > 0


def unsharded(model: nn.Module, names: list[str]) -> list[str]:
    """Return those of the `names` whose full weights the model has in memory now."""
    found = []
    for name in names:
        with suppress(AttributeError):  # A unit has deleted it, and has not run yet.
            found += [name] * _is_in_memory(attrgetter(name)(model))
    return found


def observe(new_strategy: NewStrategy, case: StrategyCase, group: Group) -> dict[Any, Any]:
    """Take two steps on this rank. The result has a `StrategyStep` under each step's number."""
    model = new_model()
    names = [name for name, _ in model.named_parameters()]
    strategy = new_strategy(model, case.zero, group)
    found: dict[Any, Any] = {"shards": _values(getattr(strategy, "shards", None))}
    found["is_sharded"] = getattr(strategy, "is_sharded", None)
    if not found["shards"]:
        return found

    def finish(masters: dict[str, Tensor]) -> Tensor:
        gradients = _values({name: master.grad for name, master in masters.items()})
        seen.updates.append((seen.has_ended, gradients or {}))
        return torch.zeros(())

    def note_layers(layer: str) -> None:
        weights = unsharded(model, [f"{each}.weight" for each in LAYERS])
        seen.unsharded[layer] = [name.removesuffix(".weight") for name in weights]

    for layer in LAYERS:
        model.get_submodule(layer).register_forward_pre_hook(lambda *_, at=layer: note_layers(at))
    optimizer = MixedPrecisionOptimizer(strategy.shards, finish, RECIPE, torch.float64)
    first = strategy.weights()
    found["first weights"] = _values(first)
    for step in STEPS:
        seen = found[step] = StrategyStep()
        losses = _losses(model, case, step, dist.get_rank(), seen)
        with record_function(f"step {step}"):
            strategy.step(losses, optimizer, None if case.is_late(step) else MICRO_BATCHES)
        tensors = [*strategy.shards.items(), *model.named_parameters()]
        seen.left_over = [name for name, x in tensors if x.grad is not None]
    found["first weights, later"] = _values(first)
    found["needs grad"] = bool(found["first weights"]) and any(
        x.requires_grad for x in first.values()
    )
    found["last weights"] = _values(strategy.weights())
    found["unsharded"] = unsharded(model, names)
    return found


@cache
def on_one_device(late: bool, ranks: tuple[int, ...]) -> dict[Any, dict[str, Tensor]]:
    """Return the first and last weights, and each step's gradients, for the losses of `ranks`."""
    model = new_model()
    named = dict(model.named_parameters())
    found: dict[Any, Any] = {"first weights": {n: w.detach().clone() for n, w in named.items()}}
    for step in STEPS:
        found[step] = {name: torch.zeros_like(weight) for name, weight in named.items()}
        for rank in ranks:
            for loss in _losses(model, StrategyCase(0, late=late), step, rank, StrategyStep()):
                loss.backward()
            for name, weight in named.items():
                found[step][name] += weight.grad
            model.zero_grad()
        for name, weight in named.items():
            weight.detach().sub_(RECIPE.lr * found[step][name])
    return found | {"last weights": {name: weight.detach() for name, weight in named.items()}}


def shards_of(full: Mapping[str, Tensor], zero: int, rank: int, size: int) -> dict[str, Tensor]:
    """Return the part of the weights or gradients that `rank` of `size` updates under `zero`."""
    if zero == 0:
        return dict(full)
    parts = _unit_names() if zero == 3 else [[name] for name in full]
    flats = {names[0]: torch.cat([full[name].flatten() for name in names]) for names in parts}
    return {
        name: nn.functional.pad(flat, (0, -len(flat) % size)).view(size, -1)[rank]
        for name, flat in flats.items()
    }


@cache
def _unit_names() -> list[list[str]]:
    return [plan.names for plan in fsdp_units(Skeleton())]
