"""Reference answers for lab 20: one training loop for DDP and all three ZeRO stages.

The answers of labs 04 to 06 have different interfaces. `Replicated`, `ShardedOptimizer` and
`FullySharded` adapt them to one protocol, `Strategy`, in which a step consumes an iterator of
losses. `DataParallelTrainer` is a training loop that works with any of them.
"""

from collections.abc import Iterable, Iterator
from operator import attrgetter

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from labsupport.framework import MixedPrecisionOptimizer, Recipe, Strategy, fsdp_units
from labsupport.labs.lab04_data_parallel.answers import BucketedDDP, average_gradients, deal_batch
from labsupport.labs.lab05_zero_1_2.answers import (
    clip_sharded_gradients,
    master_chunks,
    zero1_step,
    zero2_step,
)
from labsupport.labs.lab06_zero_3.answers import Zero3Unit, prefetch
from labsupport.labs.lab20_project_data_parallel.challenge import CHALLENGE
from labsupport.model import IGNORE, Transformer, summed_loss
from labsupport.specs import Layout


class Replicated:
    """The strategy for DDP: every rank keeps all weights, gradients and optimizer state."""

    is_sharded = False

    def __init__(self, model: nn.Module, group: ProcessGroup | None = None) -> None:
        self.model, self.group, self.shards = model, group, dict(model.named_parameters())
        # A small model needs small buckets, or there would be nothing to overlap.
        total_bytes = sum(weight.nbytes for weight in self.shards.values())
        self.ddp = BucketedDDP(model, group, min(25 * 2**20, total_bytes // 8))

    def step(self, losses: Iterable[Tensor], optimizer: Optimizer, count: int | None) -> None:
        for number, loss in enumerate(losses, start=1):
            self.ddp.sync = number == count  # overlap the all-reduces with the last backward pass
            loss.backward()
        if count is None:
            average_gradients(self.model, self.group)
        else:
            self.ddp.finish()
        # DDP averages, but a strategy must sum. Scaling the losses instead would also scale the
        # gradients that a pipeline sends to the previous stage.
        for weight in self.shards.values():
            assert weight.grad is not None
            weight.grad *= dist.get_world_size(self.group)
        optimizer.step()
        optimizer.zero_grad()

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self.shards.items()}


class ShardedOptimizer:
    """The strategy for ZeRO stages 1 and 2: each rank updates one chunk of every weight."""

    is_sharded = True

    def __init__(self, model: nn.Module, group: ProcessGroup | None = None, zero: int = 1) -> None:
        self.model, self.group, self.masters = model, group, master_chunks(model, group)
        self.shards = {name: self.masters[weight] for name, weight in model.named_parameters()}
        self.zero_step = zero1_step if zero == 1 else zero2_step

    def step(self, losses: Iterable[Tensor], optimizer: Optimizer, count: int | None) -> None:
        self.zero_step(losses, self.masters, optimizer, self.group)

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self.model.named_parameters()}


class FullySharded:
    """The strategy for ZeRO stage 3: each rank stores only one shard of every FSDP unit."""

    is_sharded = True

    def __init__(self, model: nn.Module, group: ProcessGroup | None = None) -> None:
        self.model = model
        self.units = [(plan, Zero3Unit(plan.module, group)) for plan in fsdp_units(model)]
        self.shards = {plan.names[0]: unit.shard for plan, unit in self.units}
        prefetch([unit for plan, unit in self.units if plan.is_layer])

    def step(self, losses: Iterable[Tensor], optimizer: Optimizer, count: int | None) -> None:
        for loss in losses:
            loss.backward()  # the units' hooks all-gather the weights and reduce the gradients
        optimizer.step()
        optimizer.zero_grad()

    def weights(self) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for plan, unit in self.units:
            unit.before_forward()
            weights |= {name: attrgetter(name)(self.model).detach().clone() for name in plan.names}
            unit.free()
        return weights


def make_strategy(model: nn.Module, zero: int, group: ProcessGroup | None = None) -> Strategy:
    """Apply the strategy for ZeRO stage `zero` to `model`. Stage 0 is DDP."""
    if zero == 0:
        return Replicated(model, group)
    if zero == 3:
        return FullySharded(model, group)
    return ShardedOptimizer(model, group, zero)


class DataParallelTrainer:
    """Trains `model` on all ranks, with gradient accumulation and clipping, at any ZeRO stage."""

    def __init__(self, model: Transformer, layout: Layout, recipe: Recipe) -> None:
        self.model, self.layout, self.recipe = model, layout, recipe
        dtype = model.embedding.weight.dtype  # ZeRO-3 is about to remove the weights
        self.strategy = make_strategy(model, layout.zero)
        self.optimizer = MixedPrecisionOptimizer(self.strategy.shards, self.clip, recipe, dtype)

    def clip(self, masters: dict[str, Tensor]) -> Tensor:
        """Clip the gradients of `masters` in place, and return the global norm before clipping."""
        if self.strategy.is_sharded:
            return clip_sharded_gradients(list(masters.values()), self.recipe.max_norm)
        return nn.utils.clip_grad_norm_(masters.values(), self.recipe.max_norm)

    def step(self, tokens: Tensor, targets: Tensor) -> tuple[float, float]:
        """Train on one global batch. Return its mean loss, and the norm before clipping."""
        micro_batches = deal_batch(
            tokens, targets, self.layout.largest_pass, dist.get_rank(), self.layout.dp
        )
        # Every rank has the global batch, so it can count the valid tokens without communicating.
        valid, terms = (targets != IGNORE).sum().clamp(min=1), []

        def losses() -> Iterator[Tensor]:
            for inputs, labels in micro_batches:
                loss = summed_loss(self.model(inputs), labels) / valid
                terms.append(loss.detach())
                yield loss * self.optimizer.scale

        self.strategy.step(losses(), self.optimizer, len(micro_batches))
        total = torch.stack(terms).sum()
        dist.all_reduce(total)
        return total.item(), self.optimizer.norm


def data_parallel_entry(model: Transformer, recipe: Recipe) -> DataParallelTrainer:
    """Return a trainer whose layout reaches the challenge's gold target."""
    # At stage 1, accumulation saves memory and adds no communication.
    return DataParallelTrainer(model, CHALLENGE.layout(dp=4, zero=1, micro_batch=1), recipe)
